"""A session's background subagents, as a pure fold.

One is at work from an assignment until a report has answered all its assignments. It may then be
assigned more. Its waits are copied to its parent's log, under its id, a dot, and their own.
"""

from __future__ import annotations

from attrs import Factory, define, evolve

from callboard.actors.state.waits import Kind, id_of, kind_of, owner_of
from callboard.messages import events
from callboard.messages.events import Answered, Asked, Payload
from callboard.messages.values import BackgroundTask

COMMAND_CHARS = 500
Own = (
    events.SubagentAssigned
    | events.SubagentSuspended
    | events.SubagentStopped
    | events.SubagentReported
    | events.SubagentSpent
)


@define(kw_only=True)
class Subagent:
    task: BackgroundTask
    tool_name: str  # of the call that made it
    prompts: dict[str, str] = Factory(dict)  # those that have no report yet, by their call's id
    assigned_by: set[str] = Factory(set)  # all such calls
    answers: dict[tuple[str, Kind], Answered] = Factory(dict)  # to its waits, since its last report
    reported_seq: int = 0  # in its own log, as is the next
    spent_seq: int = 0
    stopped_by: str | None = None
    is_suspended: bool = False
    news: int = 0  # counts the events that it must act on

    @property
    def id(self) -> str:
        return self.task.id


class Subagents(dict[str, Subagent]):
    """By the ids of their sessions."""

    __slots__ = ("at_work",)

    def __init__(self) -> None:
        self.at_work: dict[str, Subagent] = {}

    def about(self, payload: Payload) -> Subagent | None:
        """The one at work that this event is about."""
        if isinstance(payload, Own):
            return self.at_work.get(payload.session_id)
        if isinstance(payload, Asked | Answered) and "." in (wait_id := id_of(payload)):
            return self.at_work.get(owner_of(wait_id))
        return None

    def assign(self, assigned: events.SubagentAssigned, now: float = 0) -> Subagent:
        key, command = assigned.session_id, assigned.text[:COMMAND_CHARS]
        task = BackgroundTask(
            id=key, command=command, status="running", started_at=now, kind="subagent"
        )
        child = self.setdefault(key, Subagent(task=task, tool_name=assigned.tool_name))
        child.task = evolve(child.task, status="running", ended_at=None, reason=None)
        child.prompts[assigned.tool_use_id] = assigned.text
        child.assigned_by.add(assigned.tool_use_id)
        child.is_suspended, child.news = False, child.news + 1
        self.at_work[key] = child
        return child

    def apply(self, child: Subagent, payload: Payload, now: float = 0) -> None:
        match payload:
            case events.SubagentSpent():
                child.spent_seq = payload.child_seq
            case events.SubagentSuspended():
                child.is_suspended = True
            case events.SubagentStopped():
                child.stopped_by = payload.reason
                child.is_suspended, child.news = False, child.news + 1
            case events.SubagentReported():
                self._reported(child, payload, now)
            case _ if isinstance(payload, Answered):
                child.answers[id_of(payload), kind_of(payload)] = payload
                child.is_suspended, child.news = False, child.news + 1

    def stop_for_damage(self) -> None:
        """A record that is lost may have stopped one, or narrowed its settings."""
        for child in self.at_work.values():
            self.apply(
                child, events.SubagentStopped(session_id=child.id, reason="damage to the log")
            )

    def _reported(self, child: Subagent, report: events.SubagentReported, now: float) -> None:
        child.reported_seq, child.answers = report.child_seq, {}
        for key in report.tool_use_ids:
            child.prompts.pop(key, None)
        if child.stopped_by or report.status != "completed":
            child.prompts.clear()
        if not child.prompts:
            del self.at_work[child.id]
            reason = child.stopped_by
            child.task = evolve(child.task, status=report.status, ended_at=now, reason=reason)

    @property
    def are_at_rest(self) -> bool:
        return all(child.is_suspended for child in self.at_work.values())
