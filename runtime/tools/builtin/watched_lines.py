"""Finds the lines that `notify_on_output` asks for, on a thread and within a time limit."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from callboard.actors.process.output_watch import Found, Search
from callboard.actors.process.unsearched import Batch
from callboard.actors.state.screen import drawn, is_plain
from callboard.messages.errors import ToolError
from callboard.tools.builtin.search import MAX_LINE_CHARS, compile_regex
from callboard.tools.context import Workspace

if TYPE_CHECKING:
    import regex

TIME_LIMIT = 2.0  # seconds of CPU for one batch
_LEAD = 100  # characters before the match, in the excerpt of a long line


async def search_for(pattern: str, workspace: Workspace) -> Search:
    try:
        compiled = await workspace.in_thread(compile_regex, pattern)
    except ToolError as error:
        raise ToolError(f"the command was not started: notify_on_output: {error}") from None
    return lambda batch: workspace.in_thread(_matching, compiled, batch)


def _matching(compiled: regex.Pattern[str], batch: Batch) -> Found:
    began, found = time.thread_time(), []
    shown = set(batch.shown.split("\n"))
    for written in batch.text.split("\n"):
        line = written if is_plain(written) else drawn(written).replace("\n", "")
        if not line or line in shown:
            continue
        if (left := began + TIME_LIMIT - time.thread_time()) <= 0:
            raise TimeoutError
        if match := compiled.search(line, concurrent=True, timeout=left):
            found.append(_excerpt(line, match.start()))
    return Found(found, time.thread_time() - began)


def _excerpt(line: str, place: int) -> str:
    start = max(0, min(place - _LEAD, len(line) - MAX_LINE_CHARS))
    end = start + MAX_LINE_CHARS
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")
