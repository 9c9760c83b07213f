"""A report, as a value. Its fields are the keys of the JSON."""

from __future__ import annotations

from typing import Literal

from attrs import Factory, frozen

from callboard.loadtest.plan import LoadPlan
from callboard.loadtest.record import ProblemKind, Stage

Verdict = Literal["worse", "better", "within the noise", "within the tolerance", "too few samples"]


@frozen
class Spread:
    """In milliseconds. Percentiles are by nearest rank, so each is a value that was seen."""

    count: int
    p50: float
    p95: float
    p99: float
    max: float


@frozen
class Problem:
    kind: ProblemKind
    code: str
    count: int
    message: str


@frozen(kw_only=True)
class Moment:
    """The stretch of the run that ends `at` that second. Latencies are of the prompts due in it."""

    at: float
    load: float  # as planned
    offered_per_second: float
    turns_per_second: float
    in_flight: int
    first_token: Spread | None
    turn: Spread | None
    interrupt: Spread | None
    loop_lag: Spread | None
    cpu_percent: float | None
    memory_mib: float | None


@frozen(kw_only=True)
class GeneratorLoad:
    """How hard the bench's own processes worked."""

    cpu_percent: float | None
    model_cpu_percent: float | None
    loop_lag: Spread | None
    kept_up: bool


@frozen
class Check:
    threshold: str
    value: float | None
    failed: bool


@frozen
class Difference:
    figure: str
    baseline: float
    now: float
    p_value: float | None
    verdict: Verdict


@frozen(kw_only=True)
class Audit:
    """Prompts are named `session/prompt`."""

    kills: int
    accepted: int
    lost: list[str]
    repeated: list[str]
    unfinished: list[str]


@frozen(kw_only=True)
class Step:
    load: float
    turns_per_second: float
    turn: Spread | None
    cpu_percent: float | None
    broke: list[str]  # nothing, if the host held this load


@frozen(kw_only=True)
class Search:
    unit: str
    max_load: float | None
    gave_out: str
    steps: list[Step]  # in the order in which they ran


@frozen(kw_only=True)
class Report:
    """What was not measured is None."""

    target: str
    generator: str
    plan: LoadPlan
    stopped: bool
    sessions: int
    seconds: float
    prompts: dict[str, int]
    turns_per_second: float
    cost: float
    problems: list[Problem]
    first_token: Spread | None
    turn: Spread | None
    interrupt: Spread | None
    send_delay: Spread | None
    loop_lag: Spread | None
    cpu_percent: float | None
    cpu_ms_per_turn: float | None
    memory_start_mib: float | None
    memory_peak_mib: float | None
    notes: list[str]
    timeline: list[Moment]
    between_deltas: Spread | None
    hosts: int
    stages: dict[Stage, float]  # the mean milliseconds of a turn in each
    answered: dict[str, int]
    generator_load: GeneratorLoad | None
    backlog_growth: float | None  # seconds of latency gained each second, if that is beyond noise
    batches: dict[str, list[float]]  # figures of each tenth of the prompts, for a comparison
    thresholds: list[Check] = Factory(list)
    baseline: list[Difference] | None = None
    audit: Audit | None = None
    search: Search | None = None
    knee: float | None = None

    @property
    def failed(self) -> bool:
        if self.search:
            return self.search.max_load is None
        audit = self.audit
        return (
            self.has_errors
            or any(check.failed for check in self.thresholds)
            or self.is_uncompared
            or any(each.verdict == "worse" for each in self.baseline or ())
            or bool(audit and (audit.lost or audit.repeated or audit.unfinished))
        )

    @property
    def is_empty(self) -> bool:
        return not (self.turn or self.interrupt)

    @property
    def is_uncompared(self) -> bool:
        """It has a baseline, and too few turns to show that it is no worse."""
        tested = (each for each in self.baseline or () if each.p_value is not None)
        return self.baseline is not None and all(each.figure != "turn.p50" for each in tested)

    @property
    def has_errors(self) -> bool:
        if self.prompts["unfinished"] or self.is_empty:
            return True
        return any(problem.kind == "error" for problem in self.problems)
