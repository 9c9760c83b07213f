"""What is compared of an event: the decision in it, without ids, times or wording."""

from __future__ import annotations

import json
import re

from attrs import field, frozen

from callboard.actors.state.waits import HOOK, Kind, id_of, kind_of, owner_of
from callboard.messages import events
from callboard.messages.events import Answered, Asked, Event

WaitKey = tuple[str, Kind]
HEAD = ""  # in place of a call's id, for what a step decides before it has calls
ASKS_THE_MODEL = "model.request"
_BY_THE_CLOCK = ("limit.turn_seconds", "limit.session_seconds", "limit.max_repeats")
_NUMBER = re.compile(r"\d+")


@frozen
class Fact:
    kind: str
    text: str = ""
    wording: str = field(default="", eq=False)
    event: Event | None = field(default=None, eq=False)

    def __str__(self) -> str:
        headline = f"{self.kind}: {self.wording}" if self.wording else self.kind
        return f"{headline}\n{self.text}" if self.text else headline

    @property
    def type(self) -> str:
        return self.kind.partition(" ")[0]


def fact_in(event: Event, said: str) -> tuple[str, Fact] | None:
    """The fact and whose it is, if this event is a decision. `said` is the reply's text so far."""

    def fact(whose: str, detail: str = "", text: str = "", wording: str = "") -> tuple[str, Fact]:
        return whose, Fact(f"{event.type} {detail}".rstrip(), text, wording, event)

    match payload := event.payload:
        case events.RequestCompleted():
            return fact(HEAD, text=said)
        case events.RequestFailed(kind="hook.denied"):
            return fact(HEAD, payload.kind, wording=payload.message)
        case events.TaskCompleted() | events.ModelCorrected(reason="call_as_text"):
            return fact(HEAD)
        case events.OutputRejected():
            return fact(HEAD, wording=payload.reason)
        case events.TurnEnded(error=error) if error and _is_decided(error.code):
            return fact(HEAD, error.code, wording=error.message)
        case events.ToolScreened() if payload.input is not None:
            return fact(payload.tool_use_id, "with other input", as_text(payload.input))
        case events.ToolStarted():
            return fact(payload.tool_use_id)
        case events.ToolCompleted():
            return fact(payload.tool_use_id, f"as {payload.stop_reason}", payload.output)
        case events.ToolCancelled(reason="denied" | "read-only"):
            return fact(payload.tool_use_id, f"as {payload.reason}", wording=payload.model_text)
        case events.ApprovalRequested(tool_use_id=key) if "." not in key:
            return fact(key, wording=payload.reason or payload.rule or "")
        case events.ApprovalRequested(tool_use_id=key) if _is_of_a_hook(payload):
            whose = HEAD if owner_of(key) == HOOK else owner_of(key)
            return fact(whose, f"for the {payload.tool_name}", wording=payload.reason or "")
        case events.ToolDeferred(tool_use_id=key) if "." not in key:
            return fact(key, text=as_text(payload.input))
        case events.QuestionAsked(id=key) if "." not in key:
            return fact(key, text=payload.question)
    return None


def _is_decided(code: str) -> bool:
    return code == "output.invalid" or (code.startswith("limit.") and code not in _BY_THE_CLOCK)


def _is_of_a_hook(asked: events.ApprovalRequested) -> bool:
    """One of the session's own hooks, and not of a subagent's."""
    parts = asked.tool_use_id.split(".")
    return parts[-2] == HOOK and len(parts) == (3 if asked.tool_name == "tool result" else 2)


def wait_of(payload: Asked | Answered) -> WaitKey:
    """One call may wait for an approval and then for a result, under the same id."""
    return id_of(payload), kind_of(payload)


def wait_in(fact: Fact) -> WaitKey | None:
    payload = fact.event and fact.event.payload
    return wait_of(payload) if isinstance(payload, Asked) else None


def is_wait(payload: object) -> bool:
    return isinstance(payload, Asked | Answered)


def is_wrapped_again(logged: str, today: str) -> bool:
    """Whether a hook has added to a text what it had added before the text was logged."""
    before, found, after = (_NUMBER.sub("0", part) for part in today.partition(logged or "\0"))
    return bool(found) and found.startswith(before) and found.endswith(after)


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
