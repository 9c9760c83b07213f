"""Names each point at which a host could die, as the host passes it, and kills it at one.

It wraps the store and the tools of the whole process, so it is only for a forked host.

A write is named by an event in it, and not by its number, since timing decides which events share
a write. So a name means the same in each run.
"""

from __future__ import annotations

import inspect
import json
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

from callboard.actors.ports import Copy
from callboard.messages.values import ToolResult
from callboard.storage.file_store import FileStore
from callboard.storage.jsonl import JsonlFile
from callboard.tools.function import Tool

Tracer = Callable[[FrameType, str, Any], Any]


class Points:
    """`note` is given the names of each point, of which the first is the one to show."""

    def __init__(self, fatal: str | None, note: Callable[[list[str]], None]) -> None:
        self._fatal, self._note = fatal, note
        self._lock = threading.RLock()
        self._counts = Counter[str]()
        self._sessions: dict[str, int] = {}
        self._tools_of_calls: dict[str, str] = {}
        self._traced: dict[CodeType, str] = {}
        self.writes = 0
        self.tools_at_work = 0  # of the user's own

    def install(self) -> None:
        write, begin, copy, run = JsonlFile.write, JsonlFile.begin, FileStore.copy, Tool.run

        def writing(file: JsonlFile, data: bytes) -> None:
            with self._around(file.folder.name, data.splitlines()):
                write(file, data)

        def beginning(file: JsonlFile, data: bytes) -> None:
            if data.count(b"\n") == 1:  # which is an ordinary write
                return begin(file, data)
            with self._around(file.folder.name, data.splitlines()):
                return begin(file, data)

        async def copying(store: FileStore, asked: Copy) -> None:
            with self._around(asked.target, [*asked.first.lines, *asked.rest.lines]):
                await copy(store, asked)

        async def running(tool: Tool, *arguments: Any) -> ToolResult:
            is_own = not tool.is_built_in
            if is_own and (code := getattr(inspect.unwrap(tool.function), "__code__", None)):
                self._traced[code] = tool.name
            self.tools_at_work += is_own
            try:
                result = await run(tool, *arguments)
            except Exception:
                self._pass([self._numbered(f"after {tool.name} raised, before that was logged")])
                raise
            finally:
                self.tools_at_work -= is_own
            self._pass([self._numbered(f"after {tool.name} ran, before its result was logged")])
            return result

        patch.multiple(JsonlFile, write=writing, begin=beginning).start()
        patch.object(FileStore, "copy", copying).start()
        patch.object(Tool, "run", running).start()
        threading.settrace(self._trace)
        sys.settrace(self._trace)

    def end(self) -> None:
        """What follows is the test's own close of the host."""
        self._fatal, self._note = None, lambda names: None

    def _pass(self, names: list[str]) -> None:
        with self._lock:
            self._note(names)
            if self._fatal in names:
                os.kill(os.getpid(), signal.SIGKILL)

    def _numbered(self, name: str) -> str:
        with self._lock:
            self._counts[name] += 1
            return name if self._counts[name] == 1 else f"{name} (#{self._counts[name]})"

    @contextmanager
    def _around(self, session_id: str, lines: Sequence[bytes]) -> Iterator[None]:
        with self._lock:
            self.writes += 1
            number = self._sessions.setdefault(session_id, len(self._sessions) + 1)
            who = "the session" if number == 1 else f"session {number}"
            facts = [self._numbered(f"{who} logged {self._event(line)}") for line in lines]
        self._pass([f"before {fact}" for fact in facts])
        yield
        self._pass([f"after {fact}" for fact in reversed(facts)])

    def _event(self, line: bytes) -> str:
        record = json.loads(line)
        kind: str = record["type"]
        call_id, tool = map(record["payload"].get, ("tool_use_id", "tool_name"))
        if call_id and tool:
            self._tools_of_calls[call_id] = tool
        tool = self._tools_of_calls.get(call_id)
        return f"{kind} for {tool}" if tool else kind

    def _trace(self, frame: FrameType, event: str, argument: object) -> Tracer | None:
        """Each line of a tool is a point, once in a call, since its effects may lie either side."""
        if frame.f_code not in self._traced:
            return None
        tool, file = self._traced[frame.f_code], Path(frame.f_code.co_filename).name
        passed: set[int] = set()

        def on_line(frame: FrameType, event: str, argument: object) -> Tracer:
            if event == "line" and frame.f_lineno not in passed:
                if passed:  # before the first, nothing has happened since `tool.started`
                    name = f"in {tool}, before line {frame.f_lineno} of {file}"
                    self._pass([self._numbered(name)])
                passed.add(frame.f_lineno)
            return on_line

        return frame.f_trace or on_line  # a coroutine that goes on has one already
