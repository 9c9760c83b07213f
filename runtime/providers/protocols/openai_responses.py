"""OpenAI's Responses protocol, with no state on the server: reasoning items go back as input."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from attrs import Factory, define

from callboard.messages import conversation as ours
from callboard.messages.events import ThinkingDelta
from callboard.messages.json_safe import parse_object, to_json
from callboard.providers.config.endpoints import Endpoint
from callboard.providers.protocols import endings, failures, protocol, thinking
from callboard.providers.protocols.protocol import Loaded, Reader, WireProtocol

_LEAST_OUTPUT_TOKENS = 16
_REASONING_FIELDS = ("id", "summary", "content", "encrypted_content")


class OpenAIResponses(WireProtocol):
    path = "/responses"

    def __init__(
        self, endpoint: Endpoint, request: ours.ModelRequest, refused: frozenset[str]
    ) -> None:
        super().__init__(endpoint, request, refused)
        asked: dict[str, Any] = {}
        if self._effort:
            on, level = thinking.effort(endpoint, self._effort)
            asked["reasoning"] = {"effort": level or "none"}
            if on and not self._one_off:
                asked["reasoning"]["summary"] = "auto"
                asked["include"] = ["reasoning.encrypted_content"]
        self._options = {"store": False, **self._tuned(asked)}
        self._is_lax = self._compat.supports_strict_mode is not False and self._uses("strict")
        has_limit = self._compat.supports_max_output_tokens is not False
        self._has_limit = has_limit and self._uses("max_output_tokens")

    def head(self, system: str | None, tools: Sequence[ours.ToolSpec]) -> bytes:
        # Left to its default, strict makes every optional argument a required one.
        lax = {"strict": False} if self._is_lax else {}
        specs = [{"type": "function", **protocol.tool_fields(spec), **lax} for spec in tools]
        # From GPT-6.2 on, `instructions` come after the input, where they are never cached.
        found = re.search(r"gpt-(\d)(?:[.-](\d))?\b", self._model.id)
        if system and found and (int(found[1]), int(found[2] or 0)) >= (6, 2):
            first = {"type": "message", "role": "developer", "content": system}
            return self._open_body("input", tools=specs) + to_json(first) + b","
        return self._open_body("input", instructions=system, tools=specs)

    def body(self, head: bytes, messages: memoryview, max_tokens: int) -> bytes:
        rest = dict(self._options)
        if self._has_limit:
            rest["max_output_tokens"] = max(max_tokens, _LEAST_OUTPUT_TOKENS)
        return protocol.close_body(head, messages, rest)

    def encode(self, outgoing: protocol.Outgoing) -> bytes:
        message, files = outgoing.message, outgoing.files
        items: list[dict[str, Any]]
        match message:
            case ours.UserMessage():
                items = [{"type": "message", "role": "user", "content": _content(message, files)}]
            case ours.ToolMessage():
                kind = {"type": "function_call_output"}
                items = [
                    {**kind, "call_id": result.call_id, "output": _content(result, files)}
                    for result in message.results
                ]
            case ours.AssistantMessage():
                items = _output(message, outgoing.origin)
        return to_json(items)[1:-1]


def _content(holder: ours.UserMessage | ours.CallResult, files: Loaded) -> str | list[Any]:
    if not (holder.images or holder.documents):
        return holder.text
    kind = {"type": "input_image", "detail": "auto"}
    shown = ({**kind, "image_url": protocol.data_url(image, files)} for image in holder.images)
    pdfs = ({"type": "input_file", **protocol.pdf_fields(pdf, files)} for pdf in holder.documents)
    return [{"type": "input_text", "text": holder.text}, *shown, *pdfs]


def _output(message: ours.AssistantMessage, origin: str | None) -> list[dict[str, Any]]:
    """Items keep their ids only beside their reasoning: the server refuses either half alone."""
    items: list[dict[str, Any]] = []
    last_text: dict[str, Any] = {}
    place = None  # of thinking whose item came only after later blocks, as llama.cpp's does
    for block in message.blocks:
        if isinstance(block, ours.Text):
            last_text = {"type": "message", "role": "assistant", "content": block.text}
            items.append(last_text)
            continue
        state = protocol.state_for(origin, block)
        if isinstance(block, ours.ToolCall):
            call = {"call_id": block.id, "name": block.name, "arguments": block.arguments}
            items.append({"type": "function_call", **call, **state.get("labels", {})})
        elif item := state.get("reasoning"):
            items.insert(len(items) if place is None else place, item)
            place = None
        elif labels := state.get("labels"):
            last_text |= labels
        else:
            place = len(items)
    while items[-1]["type"] == "reasoning":  # it is refused with nothing after it
        items.pop()
    for item in items:
        if item["type"] == "message" and "id" in item:
            text = {"type": "output_text", "text": item["content"], "annotations": []}
            item |= {"status": "completed", "content": [text]}
    return items


@define(eq=False)
class _Item:
    fields: dict[str, Any]
    index: object = None
    pieces: list[str] = Factory(list)


class ResponsesReader(Reader):
    def __init__(self, *, needs_reason: bool = True) -> None:
        super().__init__(needs_reason=needs_reason)
        self._open: list[_Item] = []
        self._last: dict[str, Any] | None = None  # the item that was closed last
        self._reasoned = False
        self._response: dict[str, Any] = {}
        self._cut = False

    def read(self, event: Any, parts: list[ours.Part]) -> bool:
        match kind := event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                parts.append(self._add("message", event))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                parts.append(ThinkingDelta(text=self._add("reasoning", event)))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                parts.append(ThinkingDelta(text="\n\n"))
            case "response.function_call_arguments.delta":
                self._add("function_call", event)
            case "response.output_item.added":
                self._open.append(_Item(event["item"], event.get("output_index")))
                self.expects_silence = event["item"]["type"] != "message"
                return False
            case "response.output_item.done":
                self._close(event["item"], event.get("output_index"), parts)
                self.expects_silence = any(i.fields["type"] != "message" for i in self._open)
            case "response.completed" | "response.incomplete" | "response.failed":
                self.done = True
                self.expects_silence = False
                self._names = self._response = event.get("response") or {}
                self._counts.add(self._response.get("usage") or event.get("usage"))
                self.usage = self._counts.by_openai()
                status = self._response.get("status")
                if kind == "response.failed" or status == "failed":
                    raise failures.from_stream(self._response.get("error") or "the reply failed")
                self._cut = kind == "response.incomplete" or status == "incomplete"
            case "response.cancelled":
                raise failures.from_stream("the reply was cancelled")
            case _ if kind == "error" or event.get("error"):
                raise failures.from_stream(event.get("error") or event)
            case _:
                return False
        return True

    def finish(self, parts: list[ours.Part], *, saw_done: bool) -> ours.ModelReply:
        calls = (_arguments(item) for item in self._open if item.fields["type"] == "function_call")
        if not (self.done or (saw_done and all(parse_object(c) is not None for c in calls))):
            raise failures.cut_short()
        if self._needs_reason and not self.done:
            raise endings.unexplained()
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        ending = endings.ending(reason or ("length" if self._cut else self._response.get("status")))
        if self._last is None:  # some servers give whole items only here
            for index, fields in enumerate(self._response.get("output") or ()):
                self._close(fields, index, parts)
        for item in self._open:
            if item.fields["type"] == "function_call":
                parts.append(self._call(item))
        return self._reply(ending)

    def _find(self, kind: str, index: object, **labels: object) -> _Item | None:
        """Servers leave out, repeat or change each of an item's labels, so any one will do."""
        if len(self._open) > failures.MAX_PARTS:
            raise failures.too_many_parts()
        matches = [item for item in reversed(self._open) if item.fields["type"] == kind]
        for name, label in labels.items():
            labelled = [item for item in matches if label and item.fields.get(name) == label]
            matches = labelled or matches
        matches = [item for item in matches if item.index == index] or matches
        return matches[0] if matches else None

    def _add(self, kind: str, event: dict[str, Any]) -> str:
        index = event.get("output_index")
        piece = str(event["delta"] or "")
        item = self._find(kind, index, id=event.get("item_id"))
        if item is None:
            item = _Item({"type": kind}, index)
            self._open.append(item)
        item.pieces.append(piece)
        return piece

    def _close(self, fields: dict[str, Any], index: object, parts: list[ours.Part]) -> None:
        kind = fields["type"]
        if item := self._find(kind, index, call_id=fields.get("call_id"), id=fields.get("id")):
            self._open.remove(item)
        elif fields == self._last:
            return
        self._last = fields
        item = item or _Item({})
        item.fields = item.fields | {name: value for name, value in fields.items() if value}
        if kind == "function_call":
            parts.append(self._call(item))
        elif kind == "message":
            if not any(item.pieces) and (text := _text(fields.get("content"), "")):
                parts.append(text)
            if labels := self._labels(item):  # text has no place of its own for them
                parts.append(ours.ThinkingEnd(opaque=labels))
        elif kind == "reasoning":
            text = _text(fields.get("summary") or fields.get("content"), "\n\n")
            if text and not any(item.pieces):
                parts.append(ThinkingDelta(text=text))
            kept = {name: fields[name] for name in _REASONING_FIELDS if fields.get(name)}
            # Its id alone would name something that the server has not stored.
            self._reasoned = "encrypted_content" in kept or "content" in kept
            state = to_json({"reasoning": {"type": kind, "summary": [], **kept}}).decode()
            parts.append(ours.ThinkingEnd(opaque=state if self._reasoned else None))

    def _labels(self, item: _Item) -> str | None:
        names = ("id", "phase") if self._reasoned else ("phase",)
        labels = {name: item.fields[name] for name in names if item.fields.get(name)}
        return to_json({"labels": labels}).decode() if labels else None

    def _call(self, item: _Item) -> ours.ToolCall:
        cut = self._cut or item.fields.get("status") == "incomplete"
        return ours.ToolCall(
            id=str(item.fields.get("call_id") or ""),
            name=str(item.fields.get("name") or ""),
            arguments=_arguments(item) or ("" if cut else "{}"),
            opaque=self._labels(item),
        )


def _arguments(item: _Item) -> str:
    whole = item.fields.get("arguments") or ""
    whole = whole if isinstance(whole, str) else to_json(whole).decode()
    if whole in ("", "{}"):
        whole = "".join(item.pieces) or whole
    return whole.strip()


def _text(content: list[dict[str, Any]] | None, separator: str) -> str:
    return separator.join(part.get("text") or part.get("refusal") or "" for part in content or ())
