"""Turns a run's record into figures."""

from __future__ import annotations

import math
import os
import platform
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from itertools import accumulate, pairwise
from statistics import median

from attrs import evolve

from callboard.loadtest.figures import GeneratorLoad, Moment, Problem, Report, Spread
from callboard.loadtest.gauges import Reading
from callboard.loadtest.noise import SIGNIFICANT, p_value
from callboard.loadtest.plan import MAX_PROMPTS, LoadPlan
from callboard.loadtest.record import RunRecord, TurnTiming

BUSY = 85  # percent of a core, from which one event loop is taken to be full
_BATCHES = 10
_GROWING = 0.05  # seconds of latency gained each second, which is 5% more load than is served


def spread(seconds: Iterable[float]) -> Spread | None:
    """It counts equal microseconds, so millions of gaps need little memory."""
    if not (counts := sorted(Counter(round(each * 1000, 3) for each in seconds).items())):
        return None
    ranks = list(accumulate(count for _, count in counts))
    picks = (bisect_left(ranks, math.ceil(ranks[-1] * rank / 100)) for rank in (50, 95, 99, 100))
    return Spread(ranks[-1], *(counts[pick][0] for pick in picks))


def summarise(
    plan: LoadPlan,
    record: RunRecord,
    *,
    target: str,
    notes: Sequence[str],
    stopped: bool,
    hosts: int = 1,
) -> Report:
    """Counts and problems cover the warm-up too, and latencies, rates and CPU do not."""
    end, endings = record.elapsed, record.endings
    turns = [turn for turn in record.turns if turn.due >= plan.warmup]
    ends = (t.ended or 0 for t in record.turns if t.ending in ("done", "interrupted"))
    served = sum(at >= plan.warmup for at in ends)
    readings = _after(plan.warmup, record.readings)
    memory = [reading.memory for _, reading in record.readings if reading.memory]
    report = Report(
        target=target,
        generator=f"Callboard {version('callboard')}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        plan=plan,
        stopped=stopped,
        sessions=record.sessions,
        seconds=round(end, 3),
        prompts={
            "offered": len(record.turns),
            **{name: endings[name] for name in ("done", "interrupted", "refused", "failed")},
            "unfinished": record.in_flight,
        },
        turns_per_second=round(served / (end - plan.warmup), 3) if end > plan.warmup else 0,
        cost=round(record.cost, 6),
        problems=[Problem(*key, n, record.messages[key[1]]) for key, n in record.problems.items()],
        first_token=_first_tokens(turns, end),
        turn=_whole_turns(turns, end),
        between_deltas=_gaps(turns, end),
        interrupt=_interrupts(turns, end),
        send_delay=spread(max(0, (t.sent or t.ended or end) - t.due) for t in turns),
        loop_lag=_lags(readings),
        cpu_percent=_cpu_percent(readings),
        cpu_ms_per_turn=_cpu_per_turn(readings, served),
        memory_start_mib=_mib(next(iter(memory), None)),
        memory_peak_mib=_mib(max(memory, default=None)),
        notes=[*_caveats(plan, record, stopped), *notes],
        timeline=list(_timeline(plan, record)),
        hosts=hosts,
        stages={name: round(1000 * s / max(1, len(turns)), 3) for name, s in record.stages.items()},
        answered=dict(record.answered),
        generator_load=None,
        backlog_growth=_backlog_growth(turns, end) if plan.rate else None,
        batches=_batches(turns, end),
    )
    return evolve(report, generator_load=_generator_load(record, report))


def _after(at: float, readings: Sequence[tuple[float, Reading]]) -> list[tuple[float, Reading]]:
    return [each for each in readings if each[0] >= at - 0.01]


def _generator_load(record: RunRecord, report: Report) -> GeneratorLoad | None:
    """It kept up if it had CPU to spare, and its lateness is a small part of a slow turn's time."""
    driver, model = (
        _after(report.plan.warmup, record.generator.get(name, ())) for name in ("driver", "model")
    )
    if not driver:  # it shares the host's process
        return None
    cpu, model_cpu, lag = _cpu_percent(driver), _cpu_percent(model), _lags(driver)
    is_late = lag and lag.p99 > max(50, report.turn.p99 / 4 if report.turn else 0)
    kept_up = max(cpu or 0, model_cpu or 0) < BUSY and not is_late
    return GeneratorLoad(
        cpu_percent=cpu, model_cpu_percent=model_cpu, loop_lag=lag, kept_up=kept_up
    )


def _backlog_growth(turns: Sequence[TurnTiming], end: float) -> float | None:
    """From the first third of the turns to the last.

    A burst slows some turns, for a while. A backlog slows the quickest too, and more and more.
    """
    whole = [turn for turn in turns if turn.ending in ("done", None)]
    if (third := len(whole) // 3) < 5:
        return None
    parts = whole[:third], whole[third:-third], whole[-third:]
    early, middle, late = (sorted((t.ended or end) - t.due for t in part) for part in parts)
    began, _, ended = (median(t.due for t in part) for part in parts)
    is_rising = median(early) < median(middle) < median(late)
    if ended == began or not is_rising or p_value(early, late) >= SIGNIFICANT:
        return None
    gained = min(median(late) - median(early), late[third // 10] - early[third // 10])
    growth = gained / (ended - began)
    return round(growth, 3) if growth > _GROWING else None


def _batches(turns: Sequence[TurnTiming], end: float) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for first, last in pairwise(len(turns) * n // _BATCHES for n in range(_BATCHES + 1)):
        measures = {"first_token": _first_tokens, "turn": _whole_turns, "between_deltas": _gaps}
        for name, measure in measures.items():
            if figures := measure(turns[first:last], end):
                if name != "between_deltas":  # whose median is the model's own pace
                    found.setdefault(f"{name}.p50", []).append(figures.p50)
                found.setdefault(f"{name}.p99", []).append(figures.p99)
    return found


def _gaps(turns: Sequence[TurnTiming], _: float) -> Spread | None:
    return spread(gap for turn in turns for gap in turn.gaps)


def _first_tokens(turns: Sequence[TurnTiming], end: float) -> Spread | None:
    return spread((t.first_token or end) - t.due for t in turns if t.first_token or not t.ending)


def _whole_turns(turns: Sequence[TurnTiming], end: float) -> Spread | None:
    """Leaving out those that never ended would hide the slowest."""
    return spread((t.ended or end) - t.due for t in turns if t.ending in ("done", None))


def _interrupts(turns: Sequence[TurnTiming], end: float) -> Spread | None:
    cut = (t for t in turns if t.interrupt and t.ending in ("interrupted", None))
    return spread((t.ended or end) - t.first_token for t in cut if t.first_token)


def _lags(readings: Sequence[tuple[float, Reading]]) -> Spread | None:
    return spread(lag for _, reading in readings[1:] for lag in reading.lags)


def _cpu_percent(readings: Sequence[tuple[float, Reading]]) -> float | None:
    known = [(at, reading.cpu) for at, reading in readings if reading.cpu is not None]
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(known) if b[1] >= a[1]]
    seconds = sum(wall for wall, _ in steps)
    return round(100 * sum(cpu for _, cpu in steps) / seconds, 3) if seconds else None


def _cpu_per_turn(readings: Sequence[tuple[float, Reading]], turns: int) -> float | None:
    """Only if the readings span the whole run, as the turns do."""
    known = [reading.cpu for _, reading in readings if reading.cpu is not None]
    if not (turns and readings) or None in (readings[0][1].cpu, readings[-1][1].cpu):
        return None
    if len(known) < 2 or known != sorted(known):  # or the host restarted
        return None
    return round(1000 * (known[-1] - known[0]) / turns, 3)


def _mib(size: float | None) -> float | None:
    return size and round(size / 2**20, 1)


def _caveats(plan: LoadPlan, record: RunRecord, stopped: bool) -> Iterator[str]:
    if stopped:
        yield "The run was stopped early."
    if record.sessions < plan.sessions:
        yield f"Only {record.sessions:,} of {plan.sessions:,} sessions were opened."
    if record.in_flight:
        yield "Unfinished prompts count with the time they had waited, so latencies may be higher."
    if plan.users and len(record.turns) == MAX_PROMPTS:
        yield f"The users stopped at the limit of {MAX_PROMPTS:,} prompts."
    if late := sum(turn.interrupt and turn.ending == "done" for turn in record.turns):
        yield f"Turns that ended before their interrupt came, and count as done: {late:,}."


def _timeline(plan: LoadPlan, record: RunRecord) -> Iterator[Moment]:
    readings, turns, end = record.readings, record.turns, record.elapsed
    marks = list(range(len(readings)))
    if len(marks) > 2 and end - readings[-2][0] < readings[1][0] / 2:
        del marks[-2]  # rates over so short a time are noise
    due = [turn.due for turn in turns]
    ended = sorted(turn.ended for turn in turns if turn.ended)
    served = sorted(t.ended for t in turns if t.ended and t.ending in ("done", "interrupted"))
    for first, last in pairwise(marks):
        within = readings[first : last + 1]
        since, _ = within[0]
        at, reading = within[-1]
        if at <= since:
            continue
        offered = turns[bisect_left(due, since) : bisect_left(due, at)]
        count = bisect_left(served, at) - bisect_left(served, since)
        yield Moment(
            at=round(at, 3),
            load=round(plan.load_at((since + at) / 2), 3),
            offered_per_second=round(len(offered) / (at - since), 3),
            turns_per_second=round(count / (at - since), 3),
            in_flight=bisect_left(due, at) - bisect_left(ended, at),
            first_token=_first_tokens(offered, end),
            turn=_whole_turns(offered, end),
            interrupt=_interrupts(offered, end),
            loop_lag=_lags(within),
            cpu_percent=_cpu_percent(within),
            memory_mib=_mib(reading.memory),
        )
