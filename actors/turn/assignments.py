"""The kernel's say over background subagents: whether one may start, and when it must stop.

It only logs. The Session makes the subagents do what the log says.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from attrs import define

from callboard.actors.ports import TurnSettings
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn.turn_limits import subagent_refusal
from callboard.messages import events
from callboard.messages.commands import (
    Acknowledge,
    Assign,
    Recipient,
    Record,
    StopSubagent,
    StopTurn,
    SubagentNews,
)
from callboard.messages.errors import CallboardError

MAX_MESSAGES = 100  # to one subagent, between its reports
AssignmentMessage = Assign | StopSubagent | SubagentNews


@define
class Assignments:
    _state: TurnState
    _session: Recipient[Record | Acknowledge[Any]]

    def receive(self, message: AssignmentMessage, settings: TurnSettings) -> None:
        match message:
            case Assign(reply, assigned):
                child = self._state.subagents.get(assigned.session_id)
                if not (child and assigned.tool_use_id in child.assigned_by):
                    if why := self._refusal_of(assigned, settings.limits.max_subagents):
                        reply.fail(CallboardError("subagent.refused", why))
                        return
                    assert self._state.turn
                    self._record(assigned, self._state.turn.id)
                self._session.tell(Acknowledge(reply, None))
            case StopSubagent(reply, session_id, reason):
                self._stop([session_id], reason)
                self._session.tell(Acknowledge(reply, None))
            case SubagentNews(event):
                self._record(event)
        self.stop_overspent(settings)

    def _refusal_of(self, assigned: events.SubagentAssigned, most: int) -> str | None:
        state, subagents = self._state, self._state.subagents
        if not state.turn or state.turn.outcome or assigned.tool_use_id not in state.calls:
            return "The turn is ending."
        child = subagents.get(assigned.session_id)
        if child and (child.stopped_by or child.task.status not in ("running", "completed")):
            return "That subagent was stopped, or has failed. Start another."
        if assigned.session_id not in subagents.at_work and len(subagents.at_work) >= most:
            return f"{most} subagents are running in the background, which is the limit."
        if child and len(child.prompts) >= MAX_MESSAGES:
            return f"That subagent has {MAX_MESSAGES} messages to answer, which is the limit."
        return None

    def interrupt(self, message: StopTurn) -> bool:
        """To cancel one prompt stops only those of its turn. Returns whether any is stopping."""
        state, turn = self._state, self._state.turn
        if message.limit or not state.charged_to:
            return False
        if message.prompt_id is None:
            stopping = list(state.charged_to)
        else:
            is_target = turn and turn.prompt_ids[:1] == [message.prompt_id]
            stopping = [key for key, its in state.charged_to.items() if is_target and its is turn]
        self._stop(stopping, "an interrupt")
        return bool(stopping)

    def stop_overspent(self, settings: TurnSettings) -> None:
        for key, turn in list(self._state.charged_to.items()):
            if overspent := subagent_refusal(self._state, turn, settings):
                self._stop([key], f"its budget ({overspent.code})")

    def _stop(self, session_ids: Iterable[str], reason: str) -> None:
        for key in session_ids:
            if (child := self._state.subagents.at_work.get(key)) and not child.stopped_by:
                self._record(events.SubagentStopped(session_id=key, reason=reason))

    def _record(self, payload: events.Payload, turn_id: str | None = None) -> None:
        """What a subagent does belongs to no turn, since it may outlast any."""
        self._state.apply(turn_id, payload)
        self._session.tell(Record(turn_id, [payload]))
