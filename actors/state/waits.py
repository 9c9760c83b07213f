"""What a session waits for from outside: approvals, answers and results, as a pure fold.

A wait is wholly in the log, so it lasts through restarts. So does a parent's copy of its subagent's
wait. One that a running hook opened ends when that hook does.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, TypeVar, cast

from attrs import asdict, evolve, frozen

from callboard.messages import events
from callboard.messages.errors import invalid_argument
from callboard.messages.events import Answered, Asked, Payload
from callboard.messages.values import PendingApproval, PendingCall, PendingQuestion

E = TypeVar("E", bound=Asked | Answered)
Kind = Literal["approval", "question", "result"]
HOOK = "hook"  # a hook names its waits `hook.<id>`, after its call's id if it has one


@frozen(kw_only=True)
class Wait:
    id: str
    kind: Kind
    owner: str  # the id of the call that waits, or "hook" for a hook on a model call
    deadline: float  # a time of day, so that a restart does not move it
    asked: Asked

    @property
    def holds_a_call(self) -> bool:
        return self.owner == self.id

    @property
    def lasts(self) -> bool:
        return HOOK not in self.id.split(".")[:-1]

    def unanswered(self) -> Answered:
        if self.kind == "question":
            return events.QuestionAnswered(id=self.id, answer="", unanswered=True)
        if self.kind == "result":
            return events.ToolSubmitted(tool_use_id=self.id, failed=True, unanswered=True)
        return events.ApprovalResolved(tool_use_id=self.id, approved=False, unanswered=True)

    def grant(self, answer: Answered) -> events.RulesGranted | None:
        """What an answer with `always` adds. Raises unless this wait has rules to offer."""
        if not (isinstance(answer, events.ApprovalResolved) and answer.always):
            return None
        if not answer.approved:
            raise invalid_argument("always goes only with an approval, not with a refusal.")
        if not (isinstance(self.asked, events.ApprovalRequested) and self.asked.suggested_rules):
            raise invalid_argument("This approval suggests no rule, so it cannot be always.")
        return events.RulesGranted(rules=self.asked.suggested_rules)

    def pending(self) -> PendingApproval | PendingQuestion | PendingCall:
        """Its entry in a status, which the caller is free to change."""
        return _SHOWN[self.kind](**deepcopy(asdict(self.asked, recurse=False)))


class Waits(dict[str, Wait]):
    """The open waits, by id."""

    __slots__ = ("has_deadlines",)

    def __init__(self) -> None:
        self.has_deadlines = True  # not in a subagent, whose parent keeps the time

    def apply(self, payload: Payload) -> bool:
        """Return whether the event opened or ended a wait."""
        match payload:
            case events.ToolStarted() | events.ToolCompleted() | events.ToolCancelled():
                return self.pop(payload.tool_use_id, None) is not None
            case _ if isinstance(payload, Answered):
                return self.pop(id_of(payload), None) is not None
            case _ if isinstance(payload, Asked):
                wait_id = id_of(payload)
                self[wait_id] = Wait(
                    id=wait_id,
                    kind=kind_of(payload),
                    owner=owner_of(wait_id),
                    deadline=(self.has_deadlines and payload.deadline) or math.inf,
                    asked=deepcopy(payload),  # a subscriber could change the event's own input
                )
                return True
        return False

    def end_those(self, has_ended: Callable[[Wait], bool]) -> None:
        for wait in list(filter(has_ended, self.values())):
            del self[wait.id]

    def answered_by(self, answer: Answered) -> Wait | None:
        """The wait that this would end, if that is open and its time has not run out."""
        wait = self.get(id_of(answer))
        return (
            wait if wait and wait.kind == kind_of(answer) and wait.deadline > time.time() else None
        )

    def overdue(self) -> list[Wait]:
        return [wait for wait in self.values() if wait.deadline <= time.time()]

    def first_deadline(self) -> float | None:
        return min((w.deadline for w in self.values() if w.deadline < math.inf), default=None)

    def lasting_owners(self) -> set[str]:
        return {wait.owner for wait in self.values() if wait.lasts}

    def pending(self, kind: Kind, most: int | None) -> tuple[Any, ...]:
        return tuple(wait.pending() for wait in [w for w in self.values() if w.kind == kind][:most])


_SHOWN: dict[Kind, Callable[..., PendingApproval | PendingQuestion | PendingCall]] = {
    "approval": PendingApproval,
    "question": PendingQuestion,
    "result": PendingCall,
}


def id_of(event: Asked | Answered) -> str:
    if isinstance(event, events.QuestionAsked | events.QuestionAnswered):
        return event.id
    return event.tool_use_id


def with_id(event: E, wait_id: str) -> E:
    changes: dict[str, Any] = {"id" if kind_of(event) == "question" else "tool_use_id": wait_id}
    return evolve(cast(Any, event), **changes)  # type: ignore[no-any-return]


def kind_of(event: Asked | Answered) -> Kind:
    if isinstance(event, events.QuestionAsked | events.QuestionAnswered):
        return "question"
    return "result" if isinstance(event, events.ToolDeferred | events.ToolSubmitted) else "approval"


def owner_of(wait_id: str) -> str:
    """Running work names its waits `<its call's id>.<its own id for the wait>`."""
    return wait_id.partition(".")[0]


def deadline(timeout: float | None) -> float | None:
    return None if timeout is None or timeout == math.inf else time.time() + timeout
