"""Replies that exist only over HTTP. The others are the runtime's own values and events."""

from __future__ import annotations

from datetime import date
from typing import Any

from attrs import asdict, frozen

from callboard.messages.errors import ErrorInfo
from callboard.messages.values import Outcome, OutcomeKind, Spending, Stats, Usage

API = "/api/v1"
CURSOR_HEADER = "Callboard-Cursor"  # on an event stream: the `seq` after which it starts


@frozen(kw_only=True)
class Done:
    ok: bool = True


@frozen(kw_only=True)
class PromptOutcome:
    kind: OutcomeKind
    text: str
    output: Any
    usage: Usage
    cost: float
    error: ErrorInfo | None
    turn_id: str | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> PromptOutcome:
        error = ErrorInfo.of(outcome.error) if outcome.error else None
        fields: dict[str, Any] = asdict(outcome, recurse=False) | {"error": error}
        return cls(**fields)

    def outcome(self) -> Outcome:
        error = self.error.exception() if self.error else None
        fields: dict[str, Any] = asdict(self, recurse=False) | {"error": error}
        return Outcome(**fields)


@frozen(kw_only=True)
class Subscribed:
    cursor: int | None


@frozen(kw_only=True)
class HostStats(Stats):
    turns_total: int
    turns_failed: int
    model_requests_failed: int
    tool_calls_failed: int
    connections: int
    loop_lag: float  # the worst of the last second, in seconds


@frozen(kw_only=True)
class DefaultModel:
    name: str | None
    is_missing: bool  # there is none, and the host has no `configure` that could supply one


@frozen(kw_only=True)
class SessionCounts:
    waiting: int
    running: int
    unfinished: int
    failed: int
    quarantined: int
    limit: int  # at which each count stops


@frozen(kw_only=True)
class DaysUsage(Spending):
    day: date
    value: Any  # null if the sessions lack the key, or if all that had this value are deleted


@frozen(kw_only=True)
class DailyUsage:
    key: str
    keys: list[str]  # the commonest in the sessions' metadata
    rows: list[DaysUsage]  # oldest first


@frozen(kw_only=True)
class Failure:
    code: int  # the HTTP status
    msg: str
    error: str  # the stable code
    retryable: bool
    data: None = None


@frozen(kw_only=True)
class StreamEnd(Failure):
    cursor: int | None
