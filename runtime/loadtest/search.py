"""`--find-max`: searches for the highest load that a host holds, and says what stops it there."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence

from attrs import evolve

from callboard.loadtest.figures import Report, Search, Step
from callboard.loadtest.plan import MAX_PROMPTS, MAX_RATE, MAX_SESSIONS, LoadPlan
from callboard.loadtest.record import Stage
from callboard.loadtest.report import BUSY

_CLOSE = 1.07  # the search ends when the load that failed is this near to the one that held
_MAX_STEPS = 24
_HALVINGS = 6  # of the first load, if nothing holds
_STAGES: dict[Stage, str] = {
    "model_wait": "Model calls gave out first. Turns waited {} longer for the model to begin: see "
    "HostLimits.max_model_calls, and the provider's own limit.",
    "streaming": "The model's streams gave out first. They took {} longer a turn.",
    "tools": "The tools gave out first. They took {} longer a turn.",
    "queue": "The queue before a turn gave out first. Prompts waited {} longer to start: for the "
    "store, or behind others in their session, which more --sessions would mend.",
}


async def find_max(plan: LoadPlan, measure: Callable[[float], Awaitable[Report]]) -> Report:
    """Double or halve the load, and then bisect. It returns the report of the best step.

    One hiccup would cap the search, so the lowest load that failed is tried a second time.
    """
    most = min(MAX_RATE, MAX_PROMPTS // plan.end) if plan.rate else MAX_SESSIONS
    least = max(0.001, plan.load / 2**_HALVINGS) if plan.rate else 1
    runs: list[Report] = []
    latest: dict[float, Report] = {}
    load: float | None = plan.load
    while load and len(runs) < _MAX_STEPS:
        if (report := await measure(load)).stopped:
            break
        runs.append(report)
        latest[load] = report
        held, failed = _bounds(latest)
        load = _next_load(held, failed, least, most, is_whole=not plan.rate)
        if not load and held and failed and sum(run.plan.load == failed for run in runs) == 1:
            load = failed
    held, failed = _bounds(latest)
    gave_out = "Nothing gave out, so the host may hold more."
    if failed:
        lightest = latest[min(latest)] if held else None
        gave_out = f"At {failed:,g}: {', '.join(broke(latest[failed]))}. "
        gave_out += _cause(latest[failed], lightest)
    if load:
        gave_out = f"The search was not finished. {gave_out}"
    steps = [_step(run) for run in runs]
    best = latest.get(held or failed or 0, report)
    search = Search(unit=plan.unit, max_load=held, gave_out=gave_out, steps=steps)
    return evolve(best, search=search, stopped=report.stopped)


def _bounds(latest: dict[float, Report]) -> tuple[float | None, float | None]:
    """The highest load that held, and the lowest that did not."""
    failed = min((load for load, run in latest.items() if broke(run)), default=None)
    return max((load for load in latest if load < (failed or math.inf)), default=None), failed


def _next_load(
    held: float | None, failed: float | None, least: float, most: float, *, is_whole: bool
) -> float | None:
    if held and failed and failed / held <= _CLOSE:
        return None
    load = math.sqrt(held * failed) if held and failed else 2 * (held or 0) or (failed or 0) / 2
    load = min(most, max(least, round(load) if is_whole else float(f"{load:.3g}")))
    return None if load in (held, failed) else load


def broke(report: Report) -> list[str]:
    """Whatever the thresholds, a host does not hold a load that it refuses or falls behind."""
    found = [check.threshold for check in report.thresholds if check.failed]
    found += [p.code for p in report.problems if p.kind in ("error", "refusal")]
    if report.prompts["unfinished"]:
        found.append("unfinished prompts")
    if report.is_empty and not found:
        found.append("no turn to measure")
    return [*found, "a growing backlog"] if report.backlog_growth else found


def _cause(failed: Report, lightest: Report | None) -> str:
    if failed.generator_load and not failed.generator_load.kept_up:
        return "The load generator gave out first, or this machine did, so the host may hold more."
    if (cpu := (failed.cpu_percent or 0) / failed.hosts) >= BUSY:
        return f"The host's CPU gave out first, at {cpu:.0f}% of a core."
    for kind, what in (("refusal", "The host refused work"), ("error", "There were errors")):
        if problem := next((p for p in failed.problems if p.kind == kind), None):
            return f"{what}: {problem.message}"
    before = lightest.stages if lightest else {}
    grown = {stage: failed.stages.get(stage, 0) - before.get(stage, 0) for stage in _STAGES}
    if not lightest:
        return f"Most of a turn's time was in the stage {max(grown, key=grown.__getitem__)}."
    if failed.loop_lag and failed.loop_lag.p95 >= max(50, sum(grown.values()) / 4):
        return (
            f"The host's event loop gave out first, with {failed.loop_lag.p95:,.0f} ms of lag "
            f"at {cpu:.0f}% of a core. Something blocks it, or the machine has no core to spare."
        )
    grown["queue"] /= 10  # any slow stage also makes prompts queue in their sessions
    stage = max(grown, key=grown.__getitem__)
    longer = failed.stages.get(stage, 0) - before.get(stage, 0)
    return _STAGES[stage].format(f"{longer:,.0f} ms") if longer >= 1 else "No stage slowed down."


def _step(run: Report) -> Step:
    return Step(
        load=run.plan.load,
        turns_per_second=run.turns_per_second,
        turn=run.turn,
        cpu_percent=run.cpu_percent,
        broke=broke(run),
    )


def curve(report: Report) -> list[Step]:
    """Latency by rising load: the steps of a search, or the seconds of a ramp."""
    if report.search:
        return sorted({s.load: s for s in report.search.steps}.values(), key=lambda s: s.load)
    return [
        Step(
            load=moment.load,
            turns_per_second=moment.turns_per_second,
            turn=moment.turn,
            cpu_percent=moment.cpu_percent,
            broke=[],
        )
        for moment in report.timeline
        if report.plan.warmup + 0.5 < moment.at < report.plan.ramp + 0.5
    ]


def knee(points: Sequence[Step]) -> float | None:
    """The load at which p99 lies furthest below the line from the first point to the last.

    A curve that does not rise by half, or is nearly straight, has none.
    """
    known = [(point.load, point.turn.p99) for point in points if point.turn]
    if len(known) < 3:
        return None
    (x0, y0), (x1, y1) = known[0], known[-1]
    if y1 <= 1.5 * y0 or x1 == x0:
        return None
    below, load = max(((x - x0) / (x1 - x0) - (y - y0) / (y1 - y0), x) for x, y in known)
    return load if below > 0.1 else None
