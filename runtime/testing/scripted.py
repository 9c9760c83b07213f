"""A model that gives the replies that it was handed, in order, and records what it was asked."""

from __future__ import annotations

import asyncio
import heapq
import inspect
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, Self

from attrs import field, frozen

from callboard.messages import events
from callboard.messages.checks import StrPath
from callboard.messages.conversation import ModelInfo, ModelReply, ModelRequest, ToolCall
from callboard.messages.errors import CallboardError
from callboard.messages.events import TextDelta, ThinkingDelta
from callboard.messages.values import Usage
from callboard.testing.recordings import read_recording
from callboard.testing.replaying.steps import parts_of, said_in


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A step in which the model calls a tool, as in `call("read", file_path="a.py")`."""
    return ToolCall(name=name, arguments=json.dumps(arguments))


@frozen(kw_only=True)
class Reply:
    """A step with more than a text or one call: several `calls`, `thinking`, or token `usage`.

    With `hold`, its stream stays open until that event is set, so that a test can act mid-turn.
    """

    text: str = field(default="", kw_only=False)
    calls: Sequence[ToolCall] = ()
    thinking: str = ""
    usage: Usage = Usage()
    hold: asyncio.Event | None = None


Answer = str | ToolCall | Reply | Exception
Step = Answer | Callable[[ModelRequest], Answer | Awaitable[Answer]]


class ScriptedModel:
    """A model for tests. Pass it as `model=`, and each step answers one request, in order.

    A step is a text, a `call`, a `Reply`, an exception to raise, or a function of the request,
    sync or async, that returns one of those. `default` answers once the steps run out; without it,
    the turn fails with `model.script_exhausted`. `info` sets its name and its context window.
    `requests` lists what it has been asked.

    With `strict`, a call to a tool that is not offered fails the turn with `model.unknown_tool`.
    """

    def __init__(
        self,
        *steps: Step,
        default: Step | None = None,
        info: ModelInfo | None = None,
        strict: bool = False,
    ) -> None:
        self.info = info or ModelInfo(provider="scripted", id="model", input=("text", "image"))
        self.requests: list[ModelRequest] = []
        self.strict = strict
        self._steps = deque(steps)
        self._apart: dict[str, deque[Step]] = {}  # a log's answers to other purposes than a turn
        self._mistakes: list[str] = []
        self._default = default
        self._asked = asyncio.Condition()

    @classmethod
    def from_log(cls, path: StrPath, *, strict: bool = False) -> Self:
        """A model that gives the replies in a log, and in its subagents' logs, in their order.

        A request that failed is left out, unless its turn failed with it.
        """
        recording = read_recording(path)
        logs = recording.events, *recording.subagents.values()
        timed = heapq.merge(*map(_replies_in, logs), key=lambda each: each[0])
        model = cls(*(answer for _, answer in timed), strict=strict)
        payloads = [event.payload for log in logs for event in log]
        model._apart = {
            "summary": deque(p.summary for p in payloads if getattr(p, "summary", "")),
            "name": deque(p.name for p in payloads if isinstance(p, events.SessionName)),
        }
        return model

    def check(self) -> None:
        """Raise AssertionError if it called a tool that was not offered, or has a step left."""
        problems = list(self._mistakes)
        if self._steps:
            first = repr(self._steps[0])[:200]
            problems.append(f"The script has {len(self._steps)} unused step(s), from {first}.")
        if problems:
            raise AssertionError("\n".join(problems))

    async def asked(self, count: int = 1) -> ModelRequest:
        """Wait for the request with this number, from 1, and return it."""
        async with self._asked:
            await self._asked.wait_for(lambda: len(self.requests) >= count)
        return self.requests[count - 1]

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Record the request, and stream the next step word by word. The session calls this."""
        self.requests.append(request)
        steps = self._apart.get(request.purpose, self._steps)
        step = steps.popleft() if steps else self._default
        async with self._asked:
            self._asked.notify_all()
        if step is None:
            text = f"The script has no step left for request {len(self.requests)}."
            raise CallboardError("model.script_exhausted", text)
        answer = step(request) if callable(step) else step
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Exception):
            raise answer
        if not isinstance(answer, Reply):
            answer = Reply(answer) if isinstance(answer, str) else Reply(calls=[answer])
        self._check_calls(answer.calls, request)
        request.meter.usage = answer.usage
        request.emit([ThinkingDelta(text=word) for word in _words(answer.thinking)])
        request.emit([*(TextDelta(text=word) for word in _words(answer.text)), *answer.calls])
        if answer.hold:
            await answer.hold.wait()
        request.meter.is_final = True
        return ModelReply(stop_reason="tool_use" if answer.calls else "end", usage=answer.usage)

    def _check_calls(self, calls: Sequence[ToolCall], request: ModelRequest) -> None:
        offered = [tool.name for tool in request.tools]
        for name in (each.name for each in calls if each.name not in offered):
            text = f"The script calls {name!r}, but the tools are: {', '.join(offered) or 'none'}."
            self._mistakes.append(text)
            if self.strict:
                raise CallboardError("model.unknown_tool", text)


def _replies_in(log: Sequence[events.Event]) -> Iterator[tuple[float, Answer]]:
    blocks: list[events.Payload] = []
    for event in log:
        match payload := event.payload:
            case events.RequestCompleted():
                calls = [part for part in parts_of(blocks) if isinstance(part, ToolCall)]
                thinking = "".join(b.text for b in blocks if isinstance(b, events.ModelThinking))
                said = said_in(blocks)
                yield event.ts, Reply(said, calls=calls, thinking=thinking, usage=payload.usage)
            case events.TurnEnded(error=error) if error and error.code.startswith("model."):
                yield event.ts, CallboardError(error.code, error.message)
        blocks.append(payload)
        if event.type.startswith(("model.request-", "turn.ended")):
            blocks.clear()


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)
