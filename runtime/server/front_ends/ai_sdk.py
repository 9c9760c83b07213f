"""Writes a run as the Vercel AI SDK's UI message stream.

One exchange is one assistant message. A client that resumes builds that again from its start. One
that posts answers adds to the message that it has, so it is sent only what that message lacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from callboard.actors.state.waits import id_of
from callboard.messages import events, http
from callboard.messages.errors import invalid_argument
from callboard.messages.json_safe import JsonObject, from_json
from callboard.server.front_ends.ai_sdk_input import UiChatRequest, UiPart
from callboard.server.front_ends.conversation import Conversation, Exchange
from callboard.server.front_ends.following import Ending
from callboard.server.front_ends.inputs import File, shaped, text_of
from callboard.server.front_ends.recent import Deliveries
from callboard.view import items

_PREFIX = {"text": "text", "thinking": "reasoning"}
_FINISH = {None: "tool-calls", "done": "stop"}


class AiSdkRun:
    """One request, and the Writer for its answer."""

    run_id = None

    def __init__(self, body: JsonObject) -> None:
        self._request = request = shaped(body, UiChatRequest)
        self.chat, self._reply = request.chat(), request.reply()
        self.out: list[JsonObject] = []
        self._steps = self._held_steps = 0
        self._held: dict[str, UiPart] = {}  # the calls that the client has
        self._redoes_step = False  # the last one that the client has, which may be unfinished
        self._is_step_open = False
        self._open: str | None = None  # the id of a block
        self._announced: set[str] = set()

    def wants_again(self, log: Conversation, exchange: Exchange, sent: Deliveries) -> bool:
        """`regenerate` is also how a page tries again after it lost its connection."""
        named = log.of_reply(self._request.message_id)
        if self._request.trigger != "regenerate-message" or (named and named.removed_by):
            return False
        return bool(exchange.ending or named or (log.is_waiting and log.running is exchange))

    def followed(self, log: Conversation, about: Exchange | None) -> list[Exchange]:
        if about is None:
            raise invalid_argument("messages has no user message, and no reply of this chat.")
        return [about]

    def start(self, exchanges: Sequence[Exchange]) -> None:
        [exchange] = exchanges
        parts = self._reply.parts if self._reply and self._reply.id == exchange.reply_id else []
        for part in parts:
            if part.type == "step-start":
                self._held_steps += 1
                self._redoes_step = True
            elif part.tool_call_id:
                self._held[part.tool_call_id], self._redoes_step = part, False
        self._announced.update(self._held)
        self._emit("start", messageId=exchange.reply_id)

    def prompt(self, key: str, text: str) -> None:
        pass

    def step(self) -> None:
        self._steps += 1
        if self._steps > self._held_steps:
            self._finish_step()
            self._is_step_open = True
            self._emit("start-step")
        elif self._steps == self._held_steps and self._redoes_step:
            self._held_steps -= 1
            self._emit("reset-step")

    def _finish_step(self) -> None:
        if self._is_step_open:
            self._emit("finish-step")

    def text(self, block_id: str, kind: items.BlockKind, text: str, *, is_end: bool) -> None:
        if self._steps <= self._held_steps:
            return
        if self._open != block_id:
            self._emit(f"{_PREFIX[kind]}-start", id=block_id)
        if text:
            self._emit(f"{_PREFIX[kind]}-delta", id=block_id, delta=text)
        if is_end:
            self._emit(f"{_PREFIX[kind]}-end", id=block_id)
        self._open = None if is_end else block_id

    def take_back(self) -> None:
        self._open = None
        self._emit("reset-step")

    def call(self, call: items.ToolCall, files: Sequence[File]) -> None:
        if self._steps < self._held_steps:
            return
        self._announce(call.id, call.name, call.input)
        held = self._held.get(call.id) or UiPart("")
        if call.state == "completed":
            is_own = held.state == "output-available" and text_of(held.output) == call.output
            self._output(call.id, held.output if is_own else _value(call.output))
        elif call.reason == "denied" and held.approval and held.approval.approved is False:
            self._emit("tool-output-denied", toolCallId=call.id)
        elif call.has_ended:
            self._emit(
                "tool-output-error",
                toolCallId=call.id,
                errorText=call.output,
                providerExecuted=True,
            )
        if held.error_text != call.output and held.output != _value(call.output):
            for file in files:
                url = f"data:{file.media_type};base64,{file.base64}"
                self._emit("file", mediaType=file.media_type, url=url)

    def _announce(self, call_id: str, name: str, given: JsonObject) -> None:
        if call_id not in self._announced:
            self._announced.add(call_id)
            self._input(call_id, name, given, is_ours=True)

    def _input(self, call_id: str, name: str, given: JsonObject, *, is_ours: bool) -> None:
        """The client runs any call that is not marked as the provider's."""
        fields = {"toolCallId": call_id, "toolName": name, "providerExecuted": is_ours}
        self._emit("tool-input-available", **fields, input=given)

    def _output(self, call_id: str, output: object) -> None:
        self._emit(
            "tool-output-available", toolCallId=call_id, output=output, providerExecuted=True
        )

    def caught_up(self) -> None:
        pass

    def end(self, ending: Ending) -> None:
        waiting = {id_of(asked) for asked in ending.asked}
        for key, part in self._held.items():  # a subagent's wait is a part, but is no call of ours
            if "." in key and key not in waiting:
                self._settle(key, part)
        for call in ending.open_calls:
            if call.id not in waiting:  # a client sends nothing while any call has no output
                self._announce(call.id, call.name, call.input)
                self._output(call.id, "It waits for an answer.")
        for asked in ending.asked:
            self._ask(asked)
        self._finish_step()
        if problem := ending.problem:
            self._emit("error", errorText=problem[1])
        elif ending.outcome in _FINISH:
            self._emit("finish", finishReason=_FINISH[ending.outcome])
        else:
            self._emit("abort")

    def _settle(self, key: str, part: UiPart) -> None:
        if part.state == "approval-responded" and part.approval and not part.approval.approved:
            self._emit("tool-output-denied", toolCallId=key)
        elif part.state == "approval-responded":
            self._output(key, "Approved.")
        elif not part.provider_executed or part.state == "approval-requested":
            self._output(key, part.error_text or part.output or "It waits no longer.")

    def _ask(self, asked: events.Asked) -> None:
        key = id_of(asked)
        held = self._held.get(key) or UiPart("")
        if isinstance(asked, events.ApprovalRequested):
            if held.state != "approval-requested":
                self._input(key, asked.tool_name, asked.input, is_ours=True)
                reason = {"reason": asked.reason} if asked.reason else {}
                self._emit("tool-approval-request", approvalId=key, toolCallId=key, **reason)
        elif held.state == "input-available" and not held.provider_executed:
            return  # the client has been asked, and would run it again
        elif isinstance(asked, events.QuestionAsked):
            question = {"question": asked.question, "options": asked.options}
            self._input(key, "ask_user", question, is_ours=False)
        else:
            self._input(key, asked.tool_name, asked.input, is_ours=False)

    def fail(self, failure: http.Failure) -> None:
        self._emit("error", errorText=failure.msg)

    def _emit(self, kind: str, **fields: object) -> None:
        self.out.append({"type": kind, **fields})


def _value(output: str) -> object:
    """A page draws a tool's result from its fields, if it has any."""
    if output.startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(output)
    return output
