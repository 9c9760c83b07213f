"""Reads a pydantic-ai stream into parts, with what the provider wants back in their `opaque`.

A run of thinking ends with a list of the parts that it was made of: the length of each, and its
state. So does a run of text that has any state, as an empty thought after it. The list waits for
the run's end because a signature can come late, for any part of it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from attrs import evolve
from pydantic_ai import RequestUsage, messages as theirs
from pydantic_ai.models import StreamedResponse
from pydantic_core import to_jsonable_python

from callboard.actors.turn.model_call import SILENCE_AHEAD
from callboard.messages.conversation import ModelReply, ModelRequest, Part, ThinkingEnd, ToolCall
from callboard.messages.errors import ModelError
from callboard.messages.events import ThinkingDelta
from callboard.messages.json_safe import parse_object
from callboard.messages.values import Usage
from callboard.providers.protocols import endings
from callboard.providers.protocols.failures import MAX_PARTS, cut_short, refused, too_many_parts
from callboard.providers.protocols.protocol import NamedReply
from callboard.providers.protocols.usage import usage_of

MAX_REPLY_CHARS = 16 * 2**20
_HOLD_CALLS = ("ollama", "google", "google-cloud")  # these send a call only when it is whole
# The streams of the providers whose every whole reply has a finish reason. A test model's has none.
_GIVE_REASONS = {
    f"{name}StreamedResponse"
    for name in (
        "Anthropic",
        "Bedrock",
        "Gemini",
        "Groq",
        "HuggingFace",
        "Mistral",
        "OpenAIResponses",
    )
}
_STATE = ("id", "signature", "provider_name", "provider_details")


class ResponseReader:
    def __init__(self, request: ModelRequest, spent: Usage) -> None:
        """`spent` is what the same reply used before it was paused."""
        self.has_emitted = False
        self.paused: theirs.ModelResponse | None = None
        self._spent = spent
        self._expects_silence = False
        self._meter = request.meter
        self._emit = request.emit
        self._has_tools = bool(request.tools)
        self._parts: dict[int, Any] = {}  # by the stream's index, with their state and no content
        self._run: dict[int, int] = {}  # the characters so far of each part in it
        self._kind = ""
        self._calls_sent = 0
        self._size = 0

    async def read(self, stream: StreamedResponse) -> ModelReply:
        self._meter.usage = self._spent
        holds_calls = self._has_tools and stream.provider_name in _HOLD_CALLS
        async for event in stream:
            if not self.has_emitted:  # only the input can be known this early
                self._meter.usage = self._spent + evolve(
                    _usage(stream.get().usage), output_tokens=0
                )
            self._send(self._take(event, stream))
            if isinstance(event, theirs.PartStartEvent | theirs.PartEndEvent):
                is_call = isinstance(event.part, theirs.ToolCallPart)
                self._expects_silence = is_call and isinstance(event, theirs.PartStartEvent)
            if self._expects_silence or holds_calls:
                self._emit(SILENCE_AHEAD)
        reply = stream.get()
        self._meter.usage = self._spent + (usage := _usage(reply.usage))
        ending = "end" if reply.state == "suspended" else _ending(reply, stream)
        self._send([*self._end_run(), *self._calls(reply.tool_calls, cut=ending == "length")])
        if ending == "end" and self._calls_sent:
            ending = "tool_use"
        elif reply.state == "suspended":
            self.paused = reply
        names: dict[str, Any] = {"id": reply.provider_response_id, "model": reply.model_name}
        whole = NamedReply(stop_reason=ending, usage=usage, **names)
        return endings.after_pauses(whole, self._spent)

    def _send(self, parts: list[Part]) -> None:
        self.has_emitted = self.has_emitted or bool(parts)
        self._emit(parts)

    def _take(self, event: object, stream: StreamedResponse) -> list[Part]:
        match event:
            case theirs.PartStartEvent() if event.index >= MAX_PARTS:
                raise too_many_parts()
            case theirs.PartStartEvent(part=theirs.TextPart() | theirs.ThinkingPart() as part):
                self._parts[event.index] = replace(part, content="")
                # Calls wait, as their arguments can interleave. If whole, they keep their place.
                waiting = stream.get().tool_calls
                whole = all(parse_object(_arguments(call)) for call in waiting[self._calls_sent :])
                calls = self._calls(waiting, cut=False) if whole else []
                ahead = [*self._end_run(), *calls] if calls else []
                return ahead + self._extend(event.index, part.content)
            case theirs.PartDeltaEvent(delta=theirs.ToolCallPartDelta(args_delta=str() as text)):
                self._count_size(text)
            case theirs.PartDeltaEvent(
                delta=theirs.TextPartDelta() | theirs.ThinkingPartDelta() as delta
            ):
                self._parts[event.index] = replace(delta, content_delta="").apply(
                    self._parts[event.index]
                )
                return self._extend(event.index, delta.content_delta) if delta.content_delta else []
        return []

    def _extend(self, index: int, text: str) -> list[Part]:
        self._count_size(text)
        kind = self._parts[index].part_kind
        parts = self._end_run() if kind != self._kind else []
        self._kind = kind
        self._run[index] = self._run.get(index, 0) + len(text)
        if text:
            parts.append(text if kind == "text" else ThinkingDelta(text=text))
        return parts

    def _end_run(self) -> list[Part]:
        run, self._run = self._run, {}
        pieces = [(chars, _state(self._parts[index])) for index, chars in run.items()]
        if not pieces or (self._kind == "text" and not any(state for _, state in pieces)):
            return []
        return [ThinkingEnd(opaque=_json({self._kind: pieces}))]

    def _calls(self, calls: Sequence[theirs.ToolCallPart], *, cut: bool) -> list[Part]:
        fresh = calls[self._calls_sent :]
        self._calls_sent = len(calls)
        return [
            ToolCall(
                id=call.tool_call_id,
                name=call.tool_name,
                # No arguments is also what a cut leaves of the last call.
                arguments=_arguments(call) or ("" if cut and call is calls[-1] else "{}"),
                opaque=_json(state) if (state := _state(call)) else None,
            )
            for call in fresh
        ]

    def _count_size(self, text: str) -> None:
        self._size += len(text)
        if self._size > MAX_REPLY_CHARS:
            raise ModelError("invalid_request", f"The reply passed {MAX_REPLY_CHARS:,} characters.")


def _ending(reply: theirs.ModelResponse, stream: StreamedResponse) -> endings.Ending:
    """pydantic-ai gives no finish reason for one that it does not know."""
    given = (reply.provider_details or {}).get("finish_reason")
    if reply.finish_reason == "content_filter":
        raise refused(given)
    if reply.finish_reason == "error":
        raise ModelError("protocol", f"The reply ended with {given or 'an error'}.")
    kinds = {kind.__name__ for kind in type(stream).__mro__}
    is_chat = "OpenAIStreamedResponse" in kinds  # where it makes up "stop" if none was given
    if reply.state != "complete" or (is_chat and not (given or reply.usage.output_tokens)):
        raise cut_short()
    if not given and (is_chat or (kinds & _GIVE_REASONS and not reply.finish_reason)):
        raise endings.unexplained()
    return endings.ending(reply.finish_reason or given, upstream=given)


def _usage(usage: RequestUsage) -> Usage:
    cached = usage.cache_read_tokens, usage.cache_write_tokens
    return usage_of(usage.input_tokens, usage.output_tokens, *cached)


def _arguments(call: theirs.ToolCallPart) -> str:
    return _json(call.args) if call.args and isinstance(call.args, dict) else str(call.args or "")


def _state(part: object) -> dict[str, Any]:
    return {name: value for name in _STATE if (value := getattr(part, name, None))}


def _json(value: object) -> str:
    """Not `to_json`, which refuses lone surrogates and pydantic's types."""
    return json.dumps(value, separators=(",", ":"), default=to_jsonable_python)
