"""Compares a run with an earlier one.

Neighbouring prompts share their luck, so single latencies are not independent samples. Each run is
cut into ten batches instead, and the batches' figures are compared by rank. Runs also differ in
ways that none shows within itself, so a difference must pass a tolerance as well.
"""

from __future__ import annotations

from pathlib import Path
from statistics import median

import msgspec
from attrs import frozen

from callboard.loadtest.figures import Difference, Report, Spread, Verdict
from callboard.loadtest.noise import FEWEST, SIGNIFICANT, p_value
from callboard.loadtest.plan import LoadPlan
from callboard.messages.errors import invalid_argument

_LEAST = 5  # milliseconds: a smaller difference is within any tolerance


@frozen(kw_only=True)
class Baseline:
    """The part of an earlier report that a comparison needs."""

    plan: LoadPlan
    stopped: bool
    prompts: dict[str, int]
    batches: dict[str, list[float]]
    first_token: Spread | None
    turn: Spread | None
    between_deltas: Spread | None


def baseline_in(text: str, path: Path, plan: LoadPlan) -> Baseline:
    try:
        found = msgspec.json.decode(text, type=Baseline)
    except msgspec.DecodeError as error:
        text = f"--baseline {path} is not a report of this version's `bench --json`: {error}."
        raise invalid_argument(text) from None
    if found.stopped or found.prompts.get("unfinished"):
        raise invalid_argument(f"--baseline {path} is of a run that did not finish.")
    if len(found.batches.get("turn.p50", ())) < FEWEST:
        raise invalid_argument(f"--baseline {path} is of a run with too few turns to compare.")
    before = _flags(found.plan)
    for flag, now in _flags(plan).items():
        if (then := before.get(flag)) != now:
            raise invalid_argument(
                f"--baseline {path} had another load: its {flag} was {then}, and now it is {now}."
            )
    return found


def _flags(plan: LoadPlan) -> dict[str, object]:
    """Histories grow as a run goes on, so its length matters too."""
    names = "users", "rate", "sessions", "think", "ramp", "duration", "warmup", "tools"
    return {f"--{n}": getattr(plan, n) for n in (*names, "interrupts")} | {**plan.conditions}


def compare(baseline: Baseline, report: Report, tolerance: float) -> list[Difference]:
    found = []
    for figure, now in report.batches.items():
        name, _, rank = figure.partition(".")
        if not ((then := baseline.batches.get(figure)) and getattr(baseline, name)):
            continue
        was, is_now = (getattr(getattr(run, name), rank) for run in (baseline, report))
        p = round(p_value(then, now), 6) if min(len(then), len(now)) >= FEWEST else None
        verdict: Verdict = "worse" if is_now > was else "better"
        if p is None:
            verdict = "too few samples"
        elif p >= SIGNIFICANT or (is_now > was) != (median(now) > median(then)):
            verdict = "within the noise"
        elif abs(is_now - was) <= max(_LEAST, tolerance * was):
            verdict = "within the tolerance"
        found.append(Difference(figure, was, is_now, p, verdict))
    was, is_now = (_refused(run.prompts) for run in (baseline, report))
    if is_now - was > 100 * tolerance:  # a host that refuses more is quicker with the rest
        found.append(Difference("refused, %", was, is_now, None, "worse"))
    return found


def _refused(prompts: dict[str, int]) -> float:
    return round(100 * prompts.get("refused", 0) / (prompts.get("offered") or 1), 3)
