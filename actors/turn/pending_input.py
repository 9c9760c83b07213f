"""The kernel's waits: it opens them, takes their answers and keeps their deadlines."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from attrs import Factory, define

from callboard.actors.mailbox import Nobody
from callboard.actors.state import tool_gate
from callboard.actors.state.turn_state import TurnState
from callboard.actors.state.waits import Wait, id_of, kind_of, owner_of
from callboard.messages.commands import Acknowledge, AnswerWait, CloseWait, OpenWait, Recipient
from callboard.messages.errors import CallboardError
from callboard.messages.events import Answered, Payload


@define
class PendingInput:
    _state: TurnState
    _session: Recipient[Acknowledge[Any]]
    _record: Callable[[Payload], None]
    _decided: Callable[[Sequence[Payload | None]], None]  # for events that start or end a call
    _gate: Callable[[Sequence[str]], None]  # for calls that may now go on
    _call_later: Callable[[float], asyncio.TimerHandle]  # which leads to `expire`
    _timer: asyncio.TimerHandle | None = None
    _askers: dict[str, Recipient[Answered | None]] = Factory(dict)  # running hooks and subagents

    def open(self, message: OpenWait) -> None:
        if self._state.turn is None:
            text = "The user can be asked only during a turn."
            message.reply.fail(CallboardError("approval.not_pending", text))
            return
        wait_id = id_of(message.asked)
        call = self._state.calls.get(owner_of(wait_id))
        if call and (answer := call.answer_to(message.asked)):  # it came while that was suspended
            self._session.tell(Acknowledge(message.reply, None if answer.unanswered else answer))
            return
        self._askers[wait_id] = message.reply
        if wait_id not in self._state.waits:
            self._record(message.asked)
            self.set_timer()

    def answer(self, message: AnswerWait) -> None:
        try:
            wait = tool_gate.wait_for(self._state, message.answer)
            grant = wait.grant(message.answer)
        except CallboardError as error:
            message.reply.fail(error)
        else:
            if grant:
                self._record(grant)
            self._end(wait, message.answer)
            if grant:  # which may allow others that wait
                self._gate([key for key in self._state.calls if key in self._state.waits])
            self._session.tell(Acknowledge(message.reply, None))

    def close(self, message: CloseWait) -> None:
        wait, answer = self._state.waits.get(message.wait_id), message.answer
        if wait and (answer is None or kind_of(answer) == wait.kind):
            if answer:  # it came from the asker's own side, which needs no telling
                self._askers.pop(wait.id, None)
            self._end(wait, answer)
        self._session.tell(Acknowledge(message.reply, None))

    def expire(self) -> None:
        for wait in self._state.waits.overdue():
            self._end(wait, None)
        self.set_timer()

    def end_orphans(self) -> None:
        """End the waits whose hook or subagent has ended. Call it only when no hook is running."""
        for wait in list(self._state.waits.values()):
            if not wait.holds_a_call and not (wait.lasts and wait.owner in self._state.calls):
                self._end(wait, None)

    def set_timer(self) -> None:
        self.cancel_timer()
        if first := self._state.waits.first_deadline():
            self._timer = self._call_later(first - time.time())

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _end(self, wait: Wait, answer: Answered | None) -> None:
        """With no `answer`, its time has run out, or its asker has gone."""
        if call := self._state.calls.get(wait.id):
            result = tool_gate.answered(call, answer) if answer else tool_gate.expired(call)
            self._decided([answer, result])
        else:
            self._record(answer or wait.unanswered())
            self._session.tell(Acknowledge(self._askers.pop(wait.id, Nobody()), answer))
        if wait.owner in self._state.calls:
            self._gate([wait.owner])
