"""Whether a tool call may run: the events for its gate, the user's answer and its deadline."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from attrs import evolve

from callboard.actors.faults import reported
from callboard.actors.ports import Ruling, Toolbox, Unusable
from callboard.actors.state.calls import Call
from callboard.actors.state.turn_state import TurnState
from callboard.actors.state.waits import Wait, deadline, id_of, kind_of, owner_of
from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.messages.events import Payload
from callboard.messages.values import Limits

BY_RULE = "The call did not run: the rule "
_UNREADABLE = (
    "The call did not run: its arguments were cut off, or were not one valid JSON object. "
    "Send it again, in smaller parts if it was long."
)
_NO_RESULT = "No result came in time. The call may have had effects: check before repeating it."


def gate(call: Call, state: TurnState, toolbox: Toolbox, limits: Limits) -> Payload | None:
    """Return the event that starts the call, asks about it or ends it; None if it must wait."""
    waits = state.waits
    wait = waits.get(call.id)
    if call.request.raw_input is not None:
        return _failed(call.id, _UNREADABLE)
    if wait and wait.deadline <= time.time():
        return expired(call)
    if call.is_running or (wait and wait.kind != "approval"):
        return None
    if call.has_child and call.id in waits.lasting_owners() and not call.has_news:
        return None
    verdict = toolbox.verdict(call.request, call.shown, state.granted)
    if call.earlier.submitted:
        return events.ToolResumed(tool_use_id=call.id)
    screened = call.screened or events.ToolScreened(tool_use_id=call.id)
    if screened.ruling == "deny":
        return call.cancelled("denied", f"The call did not run: {screened.reason}")
    match verdict:
        case Unusable() if call.runs:
            return call.cancelled("resume-recovery")
        case Unusable(why) if not wait:  # else a later load may take its arguments again
            return _failed(call.id, why)
        case Ruling("deny", rule):
            denied = call.cancelled("denied", f"{BY_RULE}{rule} denies it.")
            return evolve(denied, rule=rule)
        case Ruling("refuse"):  # no hook or approval can widen a read-only session
            return call.cancelled("read-only", "The call did not run: this session is read-only.")
        case Ruling() if not _must_ask(call, verdict, screened):
            return _start(call, toolbox, verdict.rule if verdict.verdict == "run" else None)
        case Ruling() if not wait:
            by_hook = screened.ruling == "ask"  # which no allow rule would silence
            return evolve(
                toolbox.approval(call.id),
                deadline=deadline(limits.approval_timeout),
                reason=screened.reason or verdict.reason,
                rule=verdict.rule if verdict.verdict == "ask" else None,
                suggested_rules=() if by_hook else verdict.suggested_rules,
            )
        case events.QuestionAsked() as question:
            return evolve(question, deadline=deadline(limits.question_timeout))
    return None


def _must_ask(call: Call, ruling: Ruling, screened: events.ToolScreened) -> bool:
    if call.is_kept:
        return False
    if ruling.verdict == "ask":
        return bool(ruling.rule) or screened.ruling != "allow"
    return screened.ruling == "ask"


def _start(call: Call, toolbox: Toolbox, rule: str | None) -> Payload:
    start = toolbox.start(call.id)
    if call.runs and not (call.has_child or getattr(start, "idempotent", False)):
        return call.cancelled("resume-recovery")  # a deploy has made it unsafe to repeat
    was_suspended = call.runs or call.has_news
    if was_suspended and isinstance(start, events.ToolStarted):
        return events.ToolResumed(tool_use_id=call.id)
    return evolve(start, rule=rule) if rule else start


def _failed(call_id: str, why: str) -> events.ToolCompleted:
    return events.ToolCompleted(tool_use_id=call_id, output=why, stop_reason="failed")


def screened(calls: Iterable[Call], found: Sequence[Payload] | BaseException) -> Sequence[Payload]:
    if not isinstance(found, BaseException):
        return found
    reason = reported("A hook", found)
    ids = (call.id for call in calls if not call.runs)
    return [events.ToolScreened(tool_use_id=i, ruling="deny", reason=reason) for i in ids]


def wait_for(state: TurnState, answer: events.Answered) -> Wait:
    """The wait that this answers. Raises if it is not open."""
    if wait := state.waits.answered_by(answer):
        return wait
    wait_id, kind = id_of(answer), kind_of(answer)
    if owner_of(wait_id) not in state.used_call_ids and owner_of(wait_id) not in state.subagents:
        raise CallboardError(f"{kind}.not_found", f"There is no {kind} {wait_id[:80]!r}.")
    raise CallboardError(
        f"{kind}.not_pending",
        f"No {kind} {wait_id!r} is pending. It was answered or interrupted, or its time ran out.",
    )


def answered(call: Call, answer: events.Answered) -> Payload | None:
    """The event with which this answer ends the call. None if the call goes on to its gate."""
    match answer:
        case events.QuestionAnswered(answer=text):
            return events.ToolCompleted(tool_use_id=call.id, output=text, stop_reason="completed")
        case events.ApprovalResolved(approved=False):
            refusal = f"The call did not run: the user refused it. {answer.feedback or ''}"
            return call.cancelled("denied", refusal.rstrip())
    return None


def expired(call: Call) -> Payload:
    cancelled = call.cancelled("expired", "The call did not run: the user did not answer in time.")
    return evolve(cancelled, model_text=_NO_RESULT) if call.runs else cancelled


def stopped(state: TurnState, *, is_ending: bool) -> list[Payload]:
    """The events for the calls that are open once no tool runs.

    One that the log shows as running was never launched. If the turn stays open, it runs later.
    """
    payloads: list[Payload] = []
    for call in state.calls.values():
        if call.is_running and not is_ending:
            payloads.append(events.ToolSuspended(tool_use_id=call.id, ran=False))
        elif call.is_running:
            if call.has_child:  # which is ended only if its call is known not to be running
                payloads.append(events.ToolSuspended(tool_use_id=call.id, ran=False))
            payloads.append(evolve(call, runs=call.runs - 1).cancelled("interrupted"))
        elif is_ending or not (call.is_kept or call.id in state.waits):
            payloads.append(call.cancelled("interrupted"))
    return payloads
