"""The events that one model request becomes."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Container, Sequence
from typing import Any

from attrs import evolve

from callboard.actors.fallbacks import Route
from callboard.actors.feed import delta_of
from callboard.actors.state.billing import Bill, bill
from callboard.actors.state.transcript import CHARS_PER_TOKEN, Transcript
from callboard.messages import events, exact_json
from callboard.messages.checks import CALL_ID
from callboard.messages.conversation import (
    Meter,
    ModelInfo,
    ModelReply,
    Part,
    ThinkingEnd,
    ToolCall,
)
from callboard.messages.errors import CallboardError
from callboard.messages.events import Payload, TextDelta, ThinkingDelta
from callboard.messages.json_safe import JsonObject, clean, parse_object
from callboard.messages.values import ContextUsage, Usage

_FRACTION = re.compile(r"\d[.eE]")


class ReplyBuilder:
    """Turns a reply's parts into live deltas and settled blocks."""

    def __init__(self, route: Route, used_call_ids: Container[str], input_estimate: int) -> None:
        self.route, self.model, self.meter = route, route.model, Meter()
        self._input_estimate = input_estimate
        self._origin = str(self.model.info)
        self._used = used_call_ids
        self._own_ids: list[str] = []
        # The open block is in one of these. A list of its deltas would take ten times the memory.
        self._text, self._thinking = bytearray(), bytearray()
        self._to_take = 0  # offers that were declined, and have yet to come to `take`

    def offer(self, parts: Sequence[Any]) -> Payload | None:
        """Their delta, if these parts only lengthen the open block. Else they must go to `take`."""
        if not self._to_take:
            kinds = {*map(type, parts)}
            if self._text and kinds == {str}:
                return _lengthen(self._text, TextDelta, parts)
            if self._thinking and kinds == {ThinkingDelta}:
                return _lengthen(self._thinking, ThinkingDelta, [part.text for part in parts])
        self._to_take += 1
        return None

    def take(self, parts: Sequence[Part]) -> list[Payload]:
        self._to_take -= 1
        payloads: list[Payload] = []
        for kind, group in itertools.groupby(parts, type):
            run: list[Any] = list(group)
            if kind is str:
                payloads += self._extend(self._text, TextDelta, run)
            elif kind is TextDelta or kind is ThinkingDelta:
                block = self._text if kind is TextDelta else self._thinking
                payloads += self._extend(block, kind, [part.text for part in run])
            else:
                for part in run:
                    if kind is ThinkingEnd:
                        payloads += self.settle(part.opaque)
                    else:
                        payloads += (*self.settle(), self._request(part))
        return payloads

    def _extend(
        self, block: bytearray, kind: type[TextDelta | ThinkingDelta], pieces: list[str]
    ) -> list[Payload]:
        settled = [] if block else self.settle()
        return [*settled, _lengthen(block, kind, pieces)]

    def settle(self, opaque: str | None = None) -> list[Payload]:
        """Close the block that is being streamed."""
        payloads: list[Payload] = []
        if text := self._text.decode():
            payloads.append(events.ModelText(text=text))
        if (text := self._thinking.decode()) or opaque:
            payloads.append(events.ModelThinking(text=text, opaque=opaque, origin=self._origin))
        self._text.clear()
        self._thinking.clear()
        return payloads

    def completed(
        self, reply: ModelReply, transcript: Transcript, preamble_chars: int
    ) -> events.RequestCompleted:
        info, billed = self.model.info, self._bill()
        assert billed
        usage = reply.last_usage or reply.usage
        tokens = usage.total_tokens
        if tokens == usage.output_tokens or _looks_truncated(usage, transcript):
            tokens = (preamble_chars + transcript.weight_with_draft) // CHARS_PER_TOKEN
        return events.RequestCompleted(
            model=str(info),
            stop_reason=reply.stop_reason,
            usage=billed.usage,
            cost=billed.cost,
            context_usage=ContextUsage(tokens=tokens, window=info.context_window),
        )

    def with_cost(
        self, failed: events.RequestFailed, error: CallboardError | None = None
    ) -> events.RequestFailed:
        billed = self._bill(error)
        return evolve(failed, usage=billed.usage, cost=billed.cost) if billed else failed

    def _bill(self, error: CallboardError | None = None) -> Bill | None:
        return bill(self.model.info, self.meter, self._input_estimate, error)

    def _request(self, call: ToolCall) -> events.ToolRequested:
        call_id = call.id
        if not CALL_ID.fullmatch(call_id) or call_id in self._used or call_id in self._own_ids:
            call_id = f"call_{secrets.token_hex(12)}"
        self._own_ids.append(call_id)
        arguments = parse_object(call.arguments)
        return events.ToolRequested(
            tool_use_id=call_id,
            tool_name=clean(call.name),
            input=arguments or {},
            raw_input=clean(call.arguments) if arguments is None else None,
            exact_input=_with_all_digits(call.arguments, arguments) if arguments else None,
            opaque=call.opaque,
            origin=self._origin if call.opaque else None,
        )


def _lengthen(
    block: bytearray, kind: type[TextDelta | ThinkingDelta], pieces: Sequence[str]
) -> Payload:
    if not (text := "".join(pieces)).isascii():
        text = "".join(pieces := list(map(clean, pieces)))
    block += text.encode()
    return delta_of(kind, pieces, text)


def _with_all_digits(text: str, parsed: JsonObject) -> str | None:
    if not _FRACTION.search(text):
        return None
    written = exact_json.dumps(exact_json.loads(text))
    return None if written == exact_json.dumps(parsed) else written


def warnings(
    model: ModelInfo, reply: ModelReply, transcript: Transcript, given: set[str]
) -> list[events.CommandOutput]:
    """What may have gone wrong with no error. `given` keeps each from repeating."""
    found = set()
    if _looks_truncated(reply.last_usage or reply.usage, transcript):
        found.add(
            f"{model} counted far fewer tokens than were sent. "
            "Its server may be cutting the prompt short: raise the context length there."
        )
    if transcript.images and "image" not in model.input:
        found.add(f'{model} was not shown the images, since its `input` does not list "image".')
    found -= given
    given |= found
    return [events.CommandOutput(level="warning", message=text) for text in sorted(found)]


def _looks_truncated(usage: Usage, transcript: Transcript) -> bool:
    """Some servers drop what does not fit their window, and say so only through their count."""
    estimate = (transcript.weight - transcript.attached) // CHARS_PER_TOKEN
    reported = usage.total_tokens - usage.output_tokens
    return estimate > 2_000 and 0 < reported < estimate / 3
