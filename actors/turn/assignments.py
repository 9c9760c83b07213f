"""The kernel's say over background subagents: whether one may start, and when it must stop.

It only logs. The Session makes the subagents do what the log says.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from attrs import define

from callboard.actors.ports import TurnSettings
from callboard.actors.state.turn import Turn
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn.turn_limits import is_running_on, subagent_refusal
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
from callboard.messages.errors import CallboardError, ErrorInfo

MAX_MESSAGES = 100  # to one subagent, between its reports
_BY_INTERRUPT = "an interrupt"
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
                    if why := self._refusal_of(assigned, settings):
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

    def _refusal_of(self, assigned: events.SubagentAssigned, settings: TurnSettings) -> str | None:
        most = settings.limits.max_subagents
        state, subagents = self._state, self._state.subagents
        if not state.turn or state.turn.outcome or assigned.tool_use_id not in state.calls:
            return "The turn is ending."
        if is_running_on(state, settings):
            return "The work on this request has used its budget. Tell the user where it stands."
        child = subagents.get(assigned.session_id)
        if child and (child.stopped_by or child.task.status not in ("running", "completed")):
            return "That subagent was stopped, or has failed. Start another."
        if assigned.session_id not in subagents.at_work and len(subagents.at_work) >= most:
            return f"{most} subagents are running in the background, which is the limit."
        if child and len(child.prompts) >= MAX_MESSAGES:
            return f"That subagent has {MAX_MESSAGES} messages to answer, which is the limit."
        return None

    def interrupt(self, message: StopTurn) -> bool:
        """One that names a prompt stops only those of its turn. True if it stops them all."""
        turn, charged_to = self._state.turn, self._state.charged_to
        if message.prompt_id is None:
            self._stop(list(charged_to), _BY_INTERRUPT)
        elif turn and turn.prompt_ids[:1] == [message.prompt_id]:
            self.stop_those_of(turn, message.limit)
        return message.prompt_id is None and bool(charged_to)

    def stop_those_of(self, turn: Turn, limit: ErrorInfo | None) -> None:
        its_own = [key for key, its in self._state.charged_to.items() if its is turn]
        self._stop(its_own, _by_budget(limit) if limit else _BY_INTERRUPT)

    def stop_overspent(self, settings: TurnSettings) -> None:
        for key, turn in list(self._state.charged_to.items()):
            if overspent := subagent_refusal(self._state, turn, settings):
                self._stop([key], _by_budget(overspent))

    def _stop(self, session_ids: Iterable[str], reason: str) -> None:
        for key in session_ids:
            if (child := self._state.subagents.at_work.get(key)) and not child.stopped_by:
                self._record(events.SubagentStopped(session_id=key, reason=reason))

    def _record(self, payload: events.Payload, turn_id: str | None = None) -> None:
        """What a subagent does belongs to no turn, since it may outlast any."""
        self._state.apply(turn_id, payload)
        self._session.tell(Record(turn_id, [payload]))


def _by_budget(limit: ErrorInfo) -> str:
    return f"its budget ({limit.code})"
