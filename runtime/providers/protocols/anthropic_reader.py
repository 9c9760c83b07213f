"""Reads a stream of Anthropic's messages protocol."""

from __future__ import annotations

from typing import Any

from attrs import Factory, define

from callboard.messages import conversation as ours
from callboard.messages.events import ThinkingDelta
from callboard.messages.json_safe import parse_object, to_json
from callboard.providers.protocols import endings, failures
from callboard.providers.protocols.protocol import Reader


@define
class _Block:
    start: dict[str, Any]
    texts: list[str] = Factory(list)
    pieces: list[str] = Factory(list)  # of its arguments, or of its signature

    def whole(self) -> dict[str, Any] | None:
        """As the server would have sent it with no stream. None if it would not take it back."""
        text, rest = "".join(self.texts), "".join(self.pieces)
        match self.start["type"]:
            case "text":
                return {"type": "text", "text": text} if text.strip() else None
            case "thinking":
                return self.start | {"thinking": text, "signature": rest} if rest else None
        return self.start | {"input": parse_object(rest) or {}} if rest else self.start


class MessagesReader(Reader):
    def __init__(self, *, needs_reason: bool = True) -> None:
        super().__init__(needs_reason=needs_reason)
        self._open: dict[int, _Block] = {}
        self._closed: list[_Block] = []
        # These calls wait: only what follows shows whether the token limit cut them short.
        self._without_arguments: list[dict[str, Any]] = []
        self._stop: dict[str, Any] = {}

    def read(self, event: Any, parts: list[ours.Part]) -> bool:
        match event.get("type"):
            case "content_block_delta":
                self._delta(event["index"], event["delta"], parts)
            case "content_block_start":
                self._release_calls(parts, "{}")
                block = event["content_block"]
                self._open[event["index"]] = _Block(block)
                self.expects_silence = block["type"] != "text"
                if block["type"] in ("text", "thinking"):
                    self._delta(event["index"], block, parts)
            case "content_block_stop" if event["index"] in self._open:
                self._close(event["index"], parts)
                self.expects_silence = False
            case "message_start":
                self._names = event["message"]
                # Its count of the output is only a placeholder.
                self._count({**(self._names.get("usage") or {}), "output_tokens": 0})
                return False
            case "message_delta":
                if event["delta"].get("stop_reason"):
                    self._stop = event["delta"]
                self._count(event.get("usage") or event["delta"].get("usage"))
            case "message_stop":
                self.done = True
                self._count(event.get("usage"))
            case _ if event.get("error"):
                raise failures.from_stream(event["error"])
            case _:
                return False
        return True

    def finish(self, parts: list[ours.Part], *, saw_done: bool) -> ours.ModelReply:
        reason = self._stop.get("stop_reason")
        if not (reason or self.done):
            raise failures.cut_short()
        if self._needs_reason and not reason:
            raise endings.unexplained()
        is_paused = reason == "pause_turn"
        why = (self._stop.get("stop_details") or {}).get("explanation")
        ending = "end" if is_paused else endings.ending(reason, why=why)
        for index in list(self._open):
            self._close(index, parts)
        self._release_calls(parts, "" if ending == "length" else "{}")
        if is_paused and any(block.start["type"] == "tool_use" for block in self._closed):
            return self._reply("tool_use")  # it goes on when it has their results
        if is_paused:
            self.paused = [whole for block in self._closed if (whole := block.whole())]
        return self._reply(ending)

    def _delta(self, index: int, delta: dict[str, Any], parts: list[ours.Part]) -> None:
        if text := delta.get("text"):
            parts.append(str(text))
        elif text := delta.get("thinking"):
            parts.append(ThinkingDelta(text=str(text)))
        if text and index in self._open:
            self._open[index].texts.append(str(text))
        if piece := delta.get("partial_json") or delta.get("signature"):
            self._open[index].pieces.append(piece)

    def _close(self, index: int, parts: list[ours.Part]) -> None:
        self._closed.append(closed := self._open.pop(index))
        block, text = closed.start, "".join(closed.pieces)
        match block["type"]:
            case "thinking":
                opaque = to_json({"signature": text}).decode() if text else None
                parts.append(ours.ThinkingEnd(opaque=opaque))
            case "redacted_thinking":
                parts.append(ours.ThinkingEnd(opaque=to_json({"redacted": block["data"]}).decode()))
            case "tool_use" if text or block.get("input"):
                parts.append(_call(block, text or to_json(block["input"]).decode()))
            case "tool_use":
                self._without_arguments.append(block)

    def _release_calls(self, parts: list[ours.Part], arguments: str) -> None:
        parts += (_call(block, arguments) for block in self._without_arguments)
        self._without_arguments.clear()

    def _count(self, report: Any) -> None:
        if report:
            self._counts.add(report)
            self.usage = self._counts.by_anthropic()


def _call(block: dict[str, Any], arguments: str) -> ours.ToolCall:
    call_id = str(block.get("id") or "")
    return ours.ToolCall(id=call_id, name=str(block["name"]), arguments=arguments)
