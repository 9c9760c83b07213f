import pytest

from callboard.loadtest.plan import LoadPlan, tool_mix


def arrivals(seed=0, tools="none=3, command", **load):
    plan = LoadPlan(sessions=1, rate=100, duration=50, tools=tool_mix(tools), seed=seed, **load)
    return list(plan.arrivals())


def test_a_seed_fixes_the_schedule_and_the_mix_does_not_move_it():
    assert arrivals(1) == arrivals(1) != arrivals(2)
    assert [a.due for a in arrivals(tools="sync", interrupts=1)] == [a.due for a in arrivals()]


def test_the_schedule_has_the_rate_and_the_shares_asked_for():
    sent = arrivals(interrupts=0.1)
    assert len(sent) == pytest.approx(5000, rel=0.05)
    assert sum(a.tool == "command" for a in sent) == pytest.approx(1250, rel=0.1)
    assert sum(a.interrupt for a in sent) == pytest.approx(500, rel=0.15)
    assert sent[-1].due < 50


def test_a_ramp_rises_in_a_line_and_an_exact_plan_fills_each_second():
    rising = [a.due for a in arrivals(ramp=40)]
    counts = [sum(start <= due < start + 10 for due in rising) for start in range(0, 50, 10)]
    assert counts == pytest.approx([125, 375, 625, 875, 1000], rel=0.15)
    assert [int(a.due) for a in arrivals(is_exact=True)] == sorted([*range(50)] * 100)
