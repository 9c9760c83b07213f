"""Where a turn's time and money went, from the times of its logged events.

No event marks the start of a model call. It is taken to begin when the step before it ended, so
it includes any wait for a free slot.
"""

from __future__ import annotations

from typing import Any

from attrs import evolve

from callboard.actors.state.waits import id_of
from callboard.messages import events
from callboard.messages.events import Event
from callboard.messages.values import Usage
from callboard.view.items import Span

_TURN, _COMPACTION = "turn:", "compaction:"  # no call's id has a colon
_WAITS = {
    "approval.requested": "Approval",
    "question.asked": "Answer",
    "tool.deferred": "External result",
}


class Timeline:
    """Folds one session's events into spans. Like a View, it may begin at the start of any turn."""

    def __init__(self) -> None:
        self._open: dict[str, Span] = {}
        self._names: dict[str, str] = {}  # of the tools that this turn has called
        self._children: dict[str, str] = {}  # the call that each subagent works for
        self._free_at = 0.0  # when the next model call can have begun

    def apply(self, event: Event) -> list[Span]:
        """Return the spans that this event begins or ends."""
        if event.seq is None or (event.turn_id is None and event.type != "subagent.spent"):
            return []
        now, own = event.ts, f"{event.type}:{event.seq}"
        match payload := event.payload:
            case events.TurnStarted():
                self._open, self._names, self._children, self._free_at = {}, {}, {}, now
                return self._begin(_TURN, Span(id=own, kind="turn", start=now))
            case events.TurnEnded():
                left = [key for key in self._open if key != _TURN]
                ended = [span for key in left for span in self._end(key, now, outcome="stopped")]
                return ended + self._end(_TURN, now, **_spent(payload.usage, payload.cost))
            case events.TurnResumed() | events.MessageAppended() | events.CommandInvoked():
                self._free_at = now
            case events.RequestCompleted():
                label, spent = payload.model or "Model", _spent(payload.usage, payload.cost)
                return [self._model_call(own, now, label=label, **spent)]
            case events.RequestFailed():
                return self._failed(own, now, payload)
            case events.CompactionStarted():
                span = Span(id=own, kind="compaction", label="Compaction", start=now)
                return self._begin(_COMPACTION, span)
            case events.CompactionEnded():
                outcome = "stopped" if payload.outcome == "interrupted" else payload.outcome
                spent = _spent(payload.usage, payload.cost)
                return self._end(_COMPACTION, now, outcome=outcome, **spent)
            case _ if isinstance(payload, events.Asked):
                key = _wait(id_of(payload))
                span = Span(id=own, kind="wait", label=_WAITS[event.type], start=now)
                return self._end(key, now) + self._begin(key, span)
            case _ if isinstance(payload, events.Answered):
                return self._end(_wait(id_of(payload)), now)
        return self._about_call(payload, now)

    def _about_call(self, payload: object, now: float) -> list[Span]:
        match payload:
            case events.ToolRequested(tool_use_id=key):
                self._names[key] = payload.tool_name
            case events.ToolStarted(tool_use_id=key):
                span = Span(id=key, kind="tool", label=self._names.get(key, ""), start=now)
                return self._end(_wait(key), now) + self._begin(key, span)
            case events.SubagentStarted():
                self._children[payload.session_id] = payload.tool_use_id
            case events.SubagentSpent() if self._children.get(payload.session_id) in self._open:
                span = self._open[self._children[payload.session_id]]
                tokens, cost = span.tokens + payload.usage.total_tokens, span.cost + payload.cost
                return self._begin(span.id, evolve(span, tokens=tokens, cost=cost))
            case events.ToolCompleted(tool_use_id=key, stop_reason=reason):
                outcome = {"completed": "done", "failed": "failed", "aborted": "stopped"}[reason]
                self._free_at = now  # even if its start was not seen
                return self._end(_wait(key), now) + self._end(key, now, outcome=outcome)
            case events.ToolCancelled(tool_use_id=key, reason=why):
                outcome = "cut" if why == "resume-recovery" else "stopped"
                waited = self._end(_wait(key), now, outcome="stopped")
                return waited + self._end(key, now, outcome=outcome)
        return []

    def _failed(self, key: str, now: float, failed: events.RequestFailed) -> list[Span]:
        outcome = "stopped" if failed.kind == "cancelled" else "failed"
        spent = _spent(failed.usage or Usage(), failed.cost)
        call = self._model_call(key, now, label="Model", outcome=outcome, **spent)
        if failed.retry_in is None:
            return [call]
        self._free_at = end = now + failed.retry_in
        return [call, Span(id=f"{key}:retry", kind="retry", label=failed.kind, start=now, end=end)]

    def _model_call(self, key: str, now: float, **fields: Any) -> Span:
        start, self._free_at = min(self._free_at or now, now), now
        return Span(id=key, kind="model", start=start, end=now, **fields)

    def _begin(self, key: str, span: Span) -> list[Span]:
        self._open[key] = span
        return [span]

    def _end(self, key: str, now: float, **changes: Any) -> list[Span]:
        if (span := self._open.pop(key, None)) is None:
            return []
        self._free_at = now
        return [evolve(span, end=now, **changes)]


def _wait(key: str) -> str:
    return f"wait:{key}"


def _spent(usage: Usage, cost: float) -> dict[str, Any]:
    return {"tokens": usage.total_tokens, "cost": cost}
