"""A report in words and rows, as both the terminal and the page show it."""

from __future__ import annotations

from callboard.loadtest.figures import Report

LATENCY_COLUMNS = ("Milliseconds", "p50", "p95", "p99", "max", "samples")
PROBLEM_COLUMNS = ("Problem", "Code", "Count", "First message")
BASELINE_COLUMNS = ("Milliseconds", "Baseline", "Now", "Change", "p", "Verdict")
STEP_COLUMNS = ("Load", "Turns/s", "Turn p50", "Turn p99", "CPU", "Result")
NOT_MEASURED = "not measured"


def number(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def load(report: Report) -> str:
    plan = report.plan
    mix = ", ".join(f"{kind} {share:.0%}" for kind, share in plan.tools.items())
    parts = [
        f"Sessions {plan.sessions:,} · rate {plan.rate:g}/s for {plan.duration:g} s"
        if plan.rate
        else f"Users {plan.sessions:,} for {plan.duration:g} s",
        plan.think and f"think {plan.think:g} s",
        plan.ramp and f"ramp {plan.ramp:g} s",
        plan.warmup and f"warm-up {plan.warmup:g} s",
        plan.workload or f"tools {mix}",
        f"interrupts {plan.interrupts * 100:g}% · seed {plan.seed}",
    ]
    return " · ".join(str(part) for part in parts if part)


def verdicts(report: Report) -> list[tuple[bool, str]]:
    """Whether each is bad news, and its sentence."""
    found: list[tuple[bool, str]] = []
    if search := report.search:
        held = "No load" if search.max_load is None else f"{search.max_load:,g} {search.unit}"
        found.append((search.max_load is None, f"{held} kept the thresholds. {search.gave_out}"))
    if report.is_empty:
        found.append((True, "No turn was measured."))
    if failed := sum(problem.count for problem in report.problems if problem.kind == "tool"):
        found.append((True, f"Recorded calls that failed, and may have been quicker: {failed:,}."))
    if report.knee:
        found.append((False, f"The knee is at {report.knee:,g} {report.plan.unit}."))
    for check in report.thresholds:
        value = NOT_MEASURED if check.value is None else f"{check.value:,g}"
        how = "Failed" if check.failed else "Passed"
        found.append((check.failed, f"{how}: --fail-if {check.threshold}, and it was {value}."))
    if report.is_uncompared:
        found.append((True, "Failed: there were too few turns to compare with the baseline."))
    elif report.baseline:
        worse = ", ".join(each.figure for each in report.baseline if each.verdict == "worse")
        text = f"Worse than the baseline: {worse}." if worse else "No figure is shown to be worse."
        found.append((bool(worse), text))
    if audit := report.audit:
        text = f"Kills: {audit.kills:,}. Prompts accepted: {audit.accepted:,}."
        faults = {"Lost": audit.lost, "Repeated": audit.repeated, "Unfinished": audit.unfinished}
        for name, ids in faults.items():
            text += f" {name}: {len(ids):,}" + (f", such as {ids[0]}." if ids else ".")
        found.append((any(faults.values()), text))
    if report.backlog_growth and not report.plan.ramp and not report.audit:
        text = f"The host fell behind: each second added {report.backlog_growth:.2f} s to a turn."
        found.append((True, text))
    if own := report.generator_load:
        how = "kept up" if own.kept_up else "did not keep up, so the host may do better than this"
        facts = [
            own.cpu_percent is not None and f"{own.cpu_percent:.0f}% of a core",
            own.model_cpu_percent is not None and f"its model {own.model_cpu_percent:.0f}%",
            own.loop_lag and f"loop lag p99 {number(own.loop_lag.p99)} ms",
        ]
        text = f"The load generator {how}: {', '.join(str(fact) for fact in facts if fact)}."
        found.append((not own.kept_up, text))
    return found


def differences(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            d.figure,
            number(d.baseline),
            number(d.now),
            f"{d.now / d.baseline - 1:+.0%}" if d.baseline else "-",
            "-" if d.p_value is None else f"{d.p_value:.4f}",
            d.verdict,
        )
        for d in report.baseline or ()
    ]


def steps(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            f"{step.load:,g}",
            number(step.turns_per_second),
            *(map(number, (step.turn.p50, step.turn.p99)) if step.turn else "--"),
            "-" if step.cpu_percent is None else f"{step.cpu_percent:.0f}%",
            ", ".join(step.broke) or "held",
        )
        for step in (report.search.steps if report.search else ())
    ]


def headlines(report: Report) -> list[tuple[str, str, str]]:
    """Each has a label, a figure and a detail."""
    counts = dict(report.prompts)
    offered, cpu, per_turn = counts.pop("offered"), report.cpu_percent, report.cpu_ms_per_turn
    start, peak = report.memory_start_mib, report.memory_peak_mib
    return [
        (
            "Throughput",
            f"{number(report.turns_per_second)} turns/s",
            f"over {report.seconds:,.1f} s" + (f", for ${report.cost:.4f}" if report.cost else ""),
        ),
        ("Prompts", f"{offered:,}", ", ".join(f"{n:,} {how}" for how, n in counts.items() if n)),
        (
            "CPU",
            NOT_MEASURED if cpu is None else f"{cpu:.0f}% of a core",
            "" if per_turn is None else f"{number(per_turn)} ms a turn",
        ),
        (
            "Peak memory",
            NOT_MEASURED if peak is None else f"{peak:,.1f} MiB",
            "" if start is None else f"{start:,.1f} MiB with the sessions idle",
        ),
    ]


def latencies(report: Report) -> list[tuple[str, ...]]:
    spreads = {
        "First token": report.first_token,
        "Turn": report.turn,
        "Between deltas": report.between_deltas,
        "Interrupt": report.interrupt,
        "Send delay": report.send_delay,
        "Loop lag": report.loop_lag,
    }
    return [
        (name, *map(number, (s.p50, s.p95, s.p99, s.max)), f"{s.count:,}")
        if s
        else (name, *"----", NOT_MEASURED if name == "Loop lag" else "0")
        for name, s in spreads.items()
    ]


def problems(report: Report) -> list[tuple[str, ...]]:
    return [(p.kind, p.code, f"{p.count:,}", p.message) for p in report.problems]
