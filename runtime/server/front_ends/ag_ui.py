"""Writes a run as AG-UI 1.0 events.

Messages have ids that follow from the log. So what the client already holds is not sent again, and
if it holds something that the log does not, a snapshot takes that back.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from callboard.actors.state.waits import id_of, owner_of
from callboard.messages import events, http
from callboard.messages.json_safe import JsonObject
from callboard.server.front_ends.ag_ui_input import SEEN, RunAgentInput
from callboard.server.front_ends.conversation import Conversation, Exchange
from callboard.server.front_ends.following import Ending
from callboard.server.front_ends.inputs import File, shaped, text_of
from callboard.server.front_ends.recent import Deliveries
from callboard.view import items

_PREFIX = {"text": "TEXT", "thinking": "REASONING"}
_APPROVAL = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


class AgUiRun:
    """One request, and the Writer for its answer."""

    def __init__(self, body: JsonObject) -> None:
        self._input = shaped(body, RunAgentInput)
        self.chat, self.run_id = self._input.chat(), self._input.run_id
        self.out: list[JsonObject] = []
        messages: list[JsonObject] = body["messages"]
        users = [n for n, message in enumerate(messages, 1) if message["role"] == "user"]
        self._earlier = messages[: users[-1]] if users else []  # which stay as the client has them
        self._held = {each["id"]: each for each in messages[len(self._earlier) :]}
        self._held_results = {m.get("toolCallId"): m for m in messages if m["role"] == "tool"}
        self._given = set(self._held)
        self._holders = _holders(messages)
        self._state, self._seen = self._input.state, set(self.chat.held or ())
        self._known = {said.key for said in self.chat.said}
        self._shown: dict[str, dict[str, Any]] = {}  # the messages after those, from the log
        self._open: tuple[str, items.BlockKind, list[str]] | None = None
        self._step: list[str] = []  # the ids of its messages
        self._calls: set[str] = set()
        self._is_wrong = False  # the client holds something that the log does not
        self._last: Exchange | None = None

    def wants_again(self, log: Conversation, exchange: Exchange, sent: Deliveries) -> bool:
        """To regenerate and to reconnect look alike, but for whether the client saw the reply."""
        if not exchange.ending or sent.went_to(exchange, self.run_id):
            return False
        if self.chat.held is None:
            return sent.has(exchange)
        saw = log.of_turn(self.chat.seen_turn)
        return bool(saw and (self.chat.seen_turn in exchange.turns[-1:] or saw.seq > exchange.seq))

    def followed(self, log: Conversation, about: Exchange | None) -> list[Exchange]:
        """A client with no messages gets the whole thread."""
        if about is None:
            return log.exchanges[-1:] if self.chat.answers else log.exchanges
        return [about, *(each for each in log.exchanges if each.seq > about.seq)]

    def start(self, exchanges: Sequence[Exchange]) -> None:
        self._last = exchanges[-1] if exchanges else None
        self._emit("RUN_STARTED", **self._ids(), protocolVersion="1.0")
        if exchanges:
            self._seen |= {*self._known, *(each.key for each in exchanges if each.digest)}
            self._note(self.chat.seen_turn)

    def _note(self, turn: str | None) -> None:
        """A delta leaves alone what the page has put in its state meanwhile."""
        seen = {"messages": sorted(self._seen), "turn": turn}
        if self._state is None:
            self._state = {}
            self._emit("STATE_SNAPSHOT", snapshot={SEEN: seen})
        elif isinstance(self._state, dict):
            self._emit("STATE_DELTA", delta=[{"op": "add", "path": f"/{SEEN}", "value": seen}])

    def prompt(self, key: str, text: str) -> None:
        if key not in self._known:
            self._shown[key] = {"id": key, "role": "user", "content": text}
            self._emit("TEXT_MESSAGE_START", messageId=key, role="user")
            self._emit("TEXT_MESSAGE_CONTENT", messageId=key, delta=text)
            self._emit("TEXT_MESSAGE_END", messageId=key)

    def step(self) -> None:
        self._step = []

    def text(self, block_id: str, kind: items.BlockKind, text: str, *, is_end: bool) -> None:
        if self._open is None:
            role = "assistant" if kind == "text" else "reasoning"
            held = self._held.get(block_id, {}).get("content") or ""
            self._step.append(block_id)
            self._shown[block_id] = {"id": block_id, "role": role, "content": text}
            if held and not (isinstance(held, str) and text.startswith(held) and text != held):
                self._is_wrong |= text != held
                return
            text, self._open = text[len(held) :], (block_id, kind, [held])
            if kind == "thinking":
                self._emit("REASONING_START", messageId=block_id)
            self._emit(f"{_PREFIX[kind]}_MESSAGE_START", messageId=block_id, role=role)
        if text:
            self._open[2].append(text)
            self._emit(f"{_PREFIX[kind]}_MESSAGE_CONTENT", messageId=block_id, delta=text)
        if is_end:
            self._close()

    def _close(self) -> None:
        if self._open:
            (key, kind, pieces), self._open = self._open, None
            self._shown[key]["content"] = "".join(pieces)
            self._emit(f"{_PREFIX[kind]}_MESSAGE_END", messageId=key)
            if kind == "thinking":
                self._emit("REASONING_END", messageId=key)

    def take_back(self) -> None:
        self._close()
        while self._step:
            del self._shown[self._step.pop()]
        self._snapshot()

    def call(self, call: items.ToolCall, files: Sequence[File]) -> None:
        self._announce(call.id, call.name, call.input)
        if call.has_ended:
            held = self._held_results.get(call.id, {})
            key = held.get("id", f"result:{call.id}")
            parts = [{"type": "text", "text": call.output}, *map(_part, files)]
            content = parts if files else call.output
            result = {"role": "tool", "toolCallId": call.id, "content": content}
            self._shown[key] = {"id": key, **result}
            if held.get("content") != content:
                self._emit("TOOL_CALL_RESULT", messageId=key, **result)

    def _announce(self, call_id: str, name: str, given: JsonObject) -> None:
        if call_id in self._calls:
            return
        self._calls.add(call_id)
        new = [key for key in self._step if key not in self._given]  # clients run only their calls
        spoken = [key for key in new if self._shown[key]["role"] == "assistant"]
        parent = self._holders.get(call_id) or (spoken[-1] if spoken else f"calls:{call_id}")
        if parent not in self._shown:
            self._step.append(parent)
        arguments = text_of(given)
        function = {"name": name, "arguments": arguments}
        message = self._shown.setdefault(parent, {"id": parent, "role": "assistant"})
        calls = message.setdefault("toolCalls", [])
        calls.append({"id": call_id, "type": "function", "function": function})
        if call_id not in self._holders:
            self._emit(
                "TOOL_CALL_START", toolCallId=call_id, toolCallName=name, parentMessageId=parent
            )
            self._emit("TOOL_CALL_ARGS", toolCallId=call_id, delta=arguments)
            self._emit("TOOL_CALL_END", toolCallId=call_id)

    def caught_up(self) -> None:
        """A block that is still being written is taken back too, and then comes from its start."""
        stale = (self._held[key] for key in self._held.keys() - self._shown.keys())
        if self._is_wrong or any(_is_logged_text(message) for message in stale):
            self._snapshot()

    def _snapshot(self) -> None:
        """The client keeps the messages that it made itself."""
        self._held = {k: m for k, m in self._held.items() if not _is_logged_text(m)}
        own = [message for key, message in self._held.items() if key not in self._shown]
        messages = [*self._earlier, *self._shown.values(), *own]
        self._holders = _holders(messages)
        self._emit("MESSAGES_SNAPSHOT", messages=[_copy(message) for message in messages])

    def end(self, ending: Ending) -> None:
        self._close()
        if (last := self._last) and last.ending and last.turns:
            self._note(last.turns[-1])
        if problem := ending.problem:
            self._emit("RUN_ERROR", code=problem[0], message=problem[1])
            return
        deferred = [each for each in ending.asked if isinstance(each, events.ToolDeferred)]
        asked = [each for each in ending.asked if not isinstance(each, events.ToolDeferred)]
        outcome: JsonObject = {"type": "success"}
        if asked:  # a client cannot send results until it has answered these, so its calls wait
            outcome = {
                "type": "interrupt",
                "interrupts": [self._interrupt(a, ending) for a in asked],
            }
        elif deferred:
            for each in deferred:
                self._announce(each.tool_use_id, each.tool_name, each.input)
            outcome = {**outcome, "pendingToolCallIds": [each.tool_use_id for each in deferred]}
        elif ending.outcome in ("interrupted", "dropped"):
            outcome = {"type": "cancelled"}
        self._emit("RUN_FINISHED", **self._ids(), outcome=outcome)

    def _interrupt(
        self, asked: events.ApprovalRequested | events.QuestionAsked, ending: Ending
    ) -> JsonObject:
        found: dict[str, Any] = {"id": id_of(asked)}
        if isinstance(asked, events.ApprovalRequested):
            found |= {
                "reason": "tool_call",
                "message": f"Allow {asked.tool_name}? {asked.reason or ''}".rstrip(),
                "responseSchema": _APPROVAL,
                "metadata": {"toolName": asked.tool_name, "input": asked.input},
            }
        else:
            answer = {"type": "string", "examples": asked.options}
            schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
            found |= {
                "reason": "input_required",
                "message": asked.question,
                "responseSchema": schema,
                "metadata": {"options": asked.options},
            }
        call = next((c for c in ending.open_calls if c.id == owner_of(id_of(asked))), None)
        # A client runs any call to a tool of its own that it is shown, approved or not.
        if call and all(call.name != tool["name"] for tool in self.chat.tools):
            is_own = isinstance(asked, events.ApprovalRequested) and asked.tool_use_id == call.id
            self._announce(call.id, call.name, found["metadata"]["input"] if is_own else call.input)
            found["toolCallId"] = call.id
        if asked.deadline:
            found["expiresAt"] = datetime.fromtimestamp(min(asked.deadline, 2**33), UTC).isoformat()
        return found

    def fail(self, failure: http.Failure) -> None:
        self._emit("RUN_ERROR", code=failure.error, message=failure.msg)

    def _ids(self) -> JsonObject:
        return {"threadId": self.chat.thread_id, "runId": self.run_id}

    def _emit(self, kind: str, **fields: object) -> None:
        self.out.append({"type": kind, **fields})


def _part(file: File) -> JsonObject:
    source = {"type": "data", "value": file.base64, "mimeType": file.media_type}
    if file.name is None:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "metadata": {"filename": file.name}}


def _is_logged_text(message: JsonObject) -> bool:
    return bool(message["id"].startswith(("text:", "thinking:")))


def _holders(messages: Sequence[JsonObject]) -> dict[str, str]:
    """For each call, the id of the message that has it."""
    return {call["id"]: each["id"] for each in messages for call in each.get("toolCalls") or ()}


def _copy(message: JsonObject) -> JsonObject:
    """Events are encoded later, by when the message may have more calls."""
    return {k: list(v) if k == "toolCalls" and v else v for k, v in message.items()}
