"""Reads a stream of chat completions, however a server labels its calls and counts."""

from __future__ import annotations

from typing import Any

import msgspec
from attrs import Factory, define

from callboard.messages import conversation as ours
from callboard.messages.events import ThinkingDelta
from callboard.messages.json_safe import parse_object, to_json
from callboard.providers.protocols import endings, failures
from callboard.providers.protocols.protocol import Reader
from callboard.providers.protocols.usage import of_timings

_EAGER_PARSES = 20  # a call's text is parsed early this often at most, which keeps it linear
_DETAIL_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}


@define
class _Call:
    index: object
    id: str = ""
    name: str = ""
    pieces: list[str] = Factory(list)
    extra: Any = None
    parses: int = 0
    checks: int = 0  # of whether another call has begun, each of which parses this one
    may_be_repeat: bool = False  # of the call before it: real only if arguments come

    def is_followed_by(self, call_id: str | None, name: str, arguments: str) -> bool:
        """Whether a fragment with a name opens another call. Ids may be empty or all alike."""
        if not self.name:
            return False
        if call_id and self.id and call_id != self.id:
            return True
        if name != self.name:
            return bool(self.pieces) or not call_id
        if self.pieces == ["{}"]:
            return arguments == "{}"
        if arguments[:1] not in ("", "{") or not self.pieces:
            return False
        if self.pieces[-1].rstrip()[-1:] not in ("", "}"):
            return False
        self.checks += 1
        return self.checks <= failures.MAX_PARTS and bool(parse_object("".join(self.pieces)))

    def is_whole(self) -> bool:
        """Some servers open a call with `{}` and send the real arguments after it."""
        if self.parses >= _EAGER_PARSES or not (self.name and self.pieces):
            return False
        if not self.pieces[-1].rstrip().endswith("}"):
            return False
        self.parses += 1
        return bool(parse_object("".join(self.pieces)))

    def part(self, *, cut: bool = False) -> ours.ToolCall:
        pieces = self.pieces[1:] if self.pieces[:1] == ["{}"] else self.pieces
        arguments = "".join(pieces).strip() or ("" if cut and not self.pieces else "{}")
        opaque = to_json({"extra_content": self.extra}).decode() if self.extra else None
        return ours.ToolCall(id=self.id, name=self.name, arguments=arguments, opaque=opaque)


class _TextDelta(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    content: str
    role: str | None = None
    reasoning_content: None = None


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta
    finish_reason: None = None
    usage: None = None
    error: None = None


class _TextEvent(msgspec.Struct, gc=False):
    """An event with text and no other news. Most are such, and a typed decoder is quicker."""

    choices: tuple[_TextChoice]
    x_groq: None = None
    usage: None = None
    error: None = None


_decode_text_event = msgspec.json.Decoder(_TextEvent).decode


class ChatReader(Reader):
    """It is never `done`. Only `[DONE]` ends the stream, as usage follows the finish reason."""

    def __init__(self, *, needs_reason: bool = True) -> None:
        super().__init__(needs_reason=needs_reason)
        self._calls: list[_Call] = []
        self._calls_sent = 0
        self._reasoning_field: str | None = None
        self._details: list[dict[str, Any]] = []
        self._detail_text: list[str] = []  # not yet joined to the last of them
        self._finish_reason: str | None = None
        self._upstream_reason: str | None = None
        self._is_counted = False

    def read_json(self, data: bytes, parts: list[ours.Part]) -> bool:
        try:
            text = _decode_text_event(data).choices[0].delta.content
        except ValueError:
            text = ""
        if not text or self._reasoning_field:
            return super().read_json(data, parts)
        parts.append(text)
        return True

    def read(self, event: Any, parts: list[ours.Part]) -> bool:
        choice = (event.get("choices") or [{}])[0]
        self._count(event, choice)
        if error := event.get("error") or choice.get("error"):
            raise failures.from_stream(error)
        if event.get("object") == "error":  # vLLM's
            raise failures.from_stream(event)
        if event.get("id"):
            self._names = event
        delta = choice.get("delta") or {}
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self._upstream_reason = choice.get("native_finish_reason") or self._upstream_reason
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if reasoning := delta.get(name):
            self._reasoning_field = name
            parts.append(ThinkingDelta(text=_text(reasoning)))
        if details := delta.get("reasoning_details"):
            self._add_details(details)
        text = delta.get("content") or delta.get("refusal")
        calls = delta.get("tool_calls")
        if self._reasoning_field and (text or calls):
            self._end_thinking(parts)
        if text:
            parts.append(_text(text))
        for fragment in calls or ():
            self._add_fragment(fragment)
            while self._calls_sent < len(self._calls) and self._calls[self._calls_sent].is_whole():
                parts.append(self._calls[self._calls_sent].part())
                self._calls_sent += 1
        self.expects_silence = self._calls_sent < len(self._calls) and not self._finish_reason
        return bool(text or calls or reasoning or details)

    def finish(self, parts: list[ours.Part], *, saw_done: bool) -> ours.ModelReply:
        reason = self._finish_reason
        ending = endings.ending(reason, upstream=self._upstream_reason)
        rest = (c for c in self._calls[self._calls_sent :] if c.pieces or not c.may_be_repeat)
        calls = [call.part(cut=ending == "length") for call in rest]
        if not (reason or (saw_done and all(parse_object(c.arguments) is not None for c in calls))):
            raise failures.cut_short()
        if self._needs_reason and not reason:
            raise endings.unexplained()
        self._end_thinking(parts)
        if self._details:
            self._join_detail()
            extra = {"extra": {"reasoning_details": self._details}}
            parts.append(ours.ThinkingEnd(opaque=to_json(extra).decode()))
        parts += calls
        return self._reply(ending)

    def _count(self, event: Any, choice: Any) -> None:
        for place in (event.get("x_groq"), choice.get("delta"), choice, event):
            if place and (report := place.get("usage")):
                self._counts.add(report)
                self.usage = self._counts.by_openai()
                self._is_counted = bool(self.usage.total_tokens)
        if not self._is_counted and (timings := event.get("timings")):
            self.usage = of_timings(timings)

    def _end_thinking(self, parts: list[ours.Part]) -> None:
        if self._reasoning_field:
            parts.append(ours.ThinkingEnd(opaque=f'{{"field":"{self._reasoning_field}"}}'))
            self._reasoning_field = None

    def _add_details(self, details: list[dict[str, Any]]) -> None:
        """OpenRouter streams one signed block as many items, and wants it back as one."""
        for item in details:
            last = self._details[-1] if self._details else {}
            key = _DETAIL_KEYS.get(item["type"])
            if key and (last.get("type"), last.get("index")) == (item["type"], item.get("index")):
                self._detail_text.append(item.get(key) or "")
                last.update({name: value for name, value in item.items() if value and name != key})
            else:
                self._join_detail()
                self._details.append(item)

    def _join_detail(self) -> None:
        if self._detail_text:
            last = self._details[-1]
            key = _DETAIL_KEYS[last["type"]]
            last[key] = (last.get(key) or "") + "".join(self._detail_text)
            self._detail_text.clear()

    def _add_fragment(self, fragment: dict[str, Any]) -> None:
        """A fragment continues the call with its id, or else the last with its index."""
        function = fragment.get("function") or {}
        index, call_id, name = fragment.get("index"), fragment.get("id"), function.get("name")
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = to_json(arguments).decode()
        if len(self._calls) > failures.MAX_PARTS:
            raise failures.too_many_parts()
        matches = [call for call in reversed(self._calls) if index in (None, call.index)]
        matches = [call for call in matches if call_id and call.id == call_id] or matches
        call = matches[0] if matches else None
        if call is None or (name and call.is_followed_by(call_id, name, arguments)):
            repeats = call is not None and name == call.name and call_id in (None, "", call.id)
            call = _Call(index, may_be_repeat=repeats)
            self._calls.append(call)
        call.id = call.id or str(call_id or "")
        call.name = call.name or str(name or "")
        call.extra = fragment.get("extra_content") or call.extra
        if arguments:
            call.pieces.append(arguments)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")
