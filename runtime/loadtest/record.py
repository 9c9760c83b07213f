"""What a run writes down as it goes. Times are seconds from its start."""

from __future__ import annotations

from array import array
from collections import Counter
from typing import Literal

from attrs import define, field

from callboard import CallboardError
from callboard.loadtest.gauges import Reading

Ending = Literal["done", "interrupted", "refused", "failed"]
ProblemKind = Literal["refusal", "error", "retry", "tool"]
Stage = Literal["queue", "model_wait", "streaming", "tools"]
# A host's own answers that it will not take more now.
_REFUSALS = ("host.overloaded", "prompt.queue_full", "server.busy")


@define
class TurnTiming:
    due: float
    interrupt: bool = False
    sent: float | None = None
    first_token: float | None = None
    ended: float | None = None
    ending: Ending | None = None
    gaps: array[float] = field(factory=lambda: array("f"))  # between the deltas of one reply


@define
class RunRecord:
    sessions: int = 0
    elapsed: float = 0
    cost: float = 0
    turns: list[TurnTiming] = field(factory=list)
    endings: Counter[Ending] = field(factory=Counter)
    problems: Counter[tuple[ProblemKind, str]] = field(factory=Counter)
    messages: dict[str, str] = field(factory=dict)  # the first one of each code
    readings: list[tuple[float, Reading]] = field(factory=list)
    generator: dict[str, list[tuple[float, Reading]]] = field(factory=dict)  # by its process
    stages: dict[Stage, float] = field(factory=dict)  # seconds, over the turns after the warm-up
    answered: Counter[str] = field(factory=Counter)
    accepted: dict[str, dict[str, None]] = field(factory=dict)  # the ids of prompts, by session

    @property
    def in_flight(self) -> int:
        return len(self.turns) - self.endings.total()

    def count(self, kind: ProblemKind, code: str, message: str) -> None:
        self.problems[kind, code] += 1
        self.messages.setdefault(code, message[:300])

    def count_error(self, error: CallboardError) -> Ending:
        """Returns how a prompt ends that got this error."""
        is_refusal = error.code in _REFUSALS
        self.count("refusal" if is_refusal else "error", error.code, error.message)
        return "refused" if is_refusal else "failed"
