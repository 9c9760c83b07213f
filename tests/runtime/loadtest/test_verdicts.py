"""The search, the comparison and the audit, on hosts that are only arithmetic."""

import heapq
import random
from pathlib import Path

import pytest
from attrs import evolve

from callboard import CallboardError, Event, events
from callboard.cli.bench_flags import BenchFlags
from callboard.loadtest import search
from callboard.loadtest.audit import audit
from callboard.loadtest.baseline import baseline_in, compare
from callboard.loadtest.gauges import Reading
from callboard.loadtest.page import page
from callboard.loadtest.plan import LoadPlan
from callboard.loadtest.record import RunRecord, TurnTiming
from callboard.loadtest.report import summarise
from callboard.loadtest.thresholds import Threshold
from callboard.messages.json_safe import to_json
from tests.support import fails

PLAN = LoadPlan(sessions=50, rate=10, duration=5, warmup=1, tools={"none": 1})


def simulated(plan, slots, seconds, *thresholds, cpu=0.1, generator=0.1, jitter=0):
    """The report of a host with so many slots for model calls, each of which takes so long."""
    record, free, rng = RunRecord(sessions=plan.sessions), [0] * slots, random.Random(plan.seed)
    due = [arrival.due for arrival in plan.arrivals()] if plan.rate else [0] * plan.users
    while due:
        at = heapq.heappop(due)
        began = max(at, free[0])
        heapq.heapreplace(free, ended := began + seconds * rng.lognormvariate(0, jitter))
        record.turns.append(TurnTiming(at, sent=at, first_token=began, ended=ended, ending="done"))
        record.stages["model_wait"] = record.stages.get("model_wait", 0) + began - at
        if plan.users and ended < plan.end:
            heapq.heappush(due, ended)
    record.endings["done"], record.elapsed = len(record.turns), max(plan.end, *free)
    times = [*range(int(plan.end)), record.elapsed]
    record.readings = [(at, Reading(cpu * at)) for at in times]
    record.generator["driver"] = [(at, Reading(generator * at)) for at in times]
    report = summarise(plan, record, target="a model", notes=[], stopped=False)
    return evolve(report, thresholds=[Threshold.parse(text).check(report) for text in thresholds])


async def searched(host, plan=PLAN):
    async def measure(load):
        changes = {"rate": load, "is_exact": True} if plan.rate else {"users": load}
        return host(evolve(plan, **changes, sessions=plan.sessions if plan.rate else load))

    return await search.find_max(plan, measure)


@pytest.mark.parametrize("thresholds", [(), ("turn.p99>1s",)])
@pytest.mark.parametrize(("slots", "seconds"), [(1, 0.25), (4, 0.25), (30, 0.2)])
async def test_the_search_lands_near_a_known_limit_and_names_it(slots, seconds, thresholds):
    report = await searched(lambda plan: simulated(plan, slots, seconds, *thresholds))
    assert report.search.max_load == report.plan.rate == pytest.approx(slots / seconds, rel=0.15)
    assert ("Model calls gave out first" in report.search.gave_out, report.failed) == (True, False)


async def test_the_search_finds_the_most_users_and_the_page_marks_the_knee():
    users = evolve(PLAN, rate=None, users=1, sessions=1)
    report = await searched(lambda plan: simulated(plan, 16, 0.4, "turn.p50>1000"), users)
    assert report.search.max_load == pytest.approx(40, rel=0.1)  # 1 s holds 2.5 rounds of 16
    knee = search.knee(search.curve(await searched(lambda plan: simulated(plan, 10, 0.2))))
    assert 40 <= knee <= 55
    assert f"knee {knee:g}" in page(evolve(report, knee=knee))


async def test_one_hiccup_does_not_cap_the_search():
    hiccups = [20]

    def host(plan):
        is_slow = plan.rate in hiccups and hiccups.pop()
        return simulated(plan, 10, 2 if is_slow else 0.2, "turn.p99>1000")

    assert (await searched(host)).search.max_load == pytest.approx(50, rel=0.15)


@pytest.mark.parametrize(
    ("busy", "cause"), [({"cpu": 0.95}, "CPU gave out"), ({"generator": 0.95}, "load generator")]
)
async def test_a_full_core_is_named_and_a_host_that_holds_nothing_fails(busy, cause):
    report = await searched(lambda plan: simulated(plan, 10, 0.2, "turn.p99>100", **busy))
    assert (report.search.max_load, report.failed) == (None, True)
    assert cause in report.search.gave_out


def test_the_warm_up_is_left_out_of_the_latencies_and_an_unmeasured_figure_fails():
    report = simulated(PLAN, 99, 0.2, "turn.max>201", "turns_per_second < 100", "interrupt.p50>9")
    assert report.turn.count == sum(a.due >= 1 for a in PLAN.arrivals()) < report.prompts["done"]
    assert [check.failed for check in report.thresholds] == [False, True, True]


def test_a_baseline_tells_a_change_from_noise():
    def run(seed, seconds, jitter=0.3, plan=PLAN):
        return simulated(evolve(plan, seed=seed), 99, seconds, jitter=jitter)

    def verdict(then, now):
        baseline = baseline_in(to_json(then).decode(), Path("then.json"), PLAN)
        now = evolve(now, baseline=compare(baseline, now, 0.1))
        [found] = [each.verdict for each in now.baseline if each.figure == "turn.p50"]
        assert now.failed == (found in ("worse", "too few samples"))
        assert ">baseline</span>" in page(now, baseline)
        return found

    assert {verdict(run(0, 0.2), run(seed, 0.2)) for seed in range(1, 9)} == {"within the noise"}
    assert verdict(run(0, 0.2), run(1, 0.3)) == "worse"
    assert verdict(run(0, 0.3), run(1, 0.2)) == "better"
    assert verdict(run(0, 0.2, 0), run(1, 0.21, 0)) == "within the tolerance"
    assert verdict(run(0, 0.2), run(1, 9, plan=evolve(PLAN, duration=0.3))) == "too few samples"
    for text in (to_json(run(0, 0.2, plan=evolve(PLAN, rate=5))).decode(), "{}", "[1"):
        with fails("argument.invalid"):
            baseline_in(text, Path("then.json"), PLAN)


def test_a_baseline_is_of_a_whole_run_with_the_same_flags_and_prompts(tmp_path):
    for name, text in {"a": "One", "renamed": "One\r\n", "b": "Two"}.items():
        (tmp_path / name).write_text(text)
    flags, path = BenchFlags(prompts=tmp_path / "a"), tmp_path / "then.json"
    path.write_bytes(to_json(then := simulated(flags.experiment().plan, 99, 0.2)))
    flags = evolve(flags, baseline=path)
    baseline = evolve(flags, prompts=tmp_path / "renamed", seed=1).experiment().baseline
    changes = {"prompts": tmp_path / "b", "delay": 0, "duration": 2, "approvals": "allow"}
    for name, value in changes.items():
        with pytest.raises(CallboardError, match=f"another load: its --{name}"):
            evolve(flags, **{name: value}).experiment()
    now = evolve(then, prompts={**then.prompts, "refused": then.prompts["offered"] // 2})
    assert evolve(now, baseline=compare(baseline, now, 0.1)).failed
    path.write_bytes(to_json(evolve(then, stopped=True)))
    with pytest.raises(CallboardError, match="did not finish"):
        flags.experiment()


async def test_a_run_or_a_search_that_measures_no_turn_fails():
    def idle(plan):
        return summarise(plan, RunRecord(elapsed=plan.end), target="", notes=[], stopped=False)

    assert (idle(PLAN).failed, (await searched(idle)).failed) == (True, True)


async def test_the_audit_names_each_prompt_that_was_lost_repeated_or_left():
    def turn(id):
        return [
            events.PromptQueued(prompt_id=id, kind="follow_up", text="x"),
            events.MessageAppended(prompt_id=id, text="x"),
            events.TurnEnded(outcome="done", prompt_ids=(id,)),
        ]

    async def read(id):
        log = [*turn("fine"), *turn("twice"), *turn("twice")[1:], *turn("cut")[:2]]
        return [Event(session_id=id, seq=1, ts=0, turn_id=None, payload=each) for each in log]

    found = await audit({"s": ["fine", "twice", "gone", "cut"]}, read, 1)
    assert (found.lost, found.repeated, found.unfinished) == (["s/gone"], ["s/twice"], ["s/cut"])
