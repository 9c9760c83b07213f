import asyncio
import time
from contextlib import nullcontext

import pytest
from attrs import asdict

from callboard import (
    Budget,
    HostLimits,
    Limits,
    Session,
    ask_user,
    coding_tools,
    external_tool,
    tool,
)
from callboard.loadtest import driver, gauges, targets
from callboard.loadtest.answers import Policy
from callboard.loadtest.page import page
from callboard.loadtest.plan import LoadPlan
from callboard.loadtest.record import RunRecord, TurnTiming
from callboard.loadtest.report import spread, summarise
from callboard.loadtest.workload import Conversation, Turn
from callboard.model import ModelError
from callboard.server import start_server
from callboard.testing import Reply, ScriptedModel, call
from tests.support import ROOT, echo, fails, never


def plan_of(**load):
    return LoadPlan(**{"sessions": 2, "rate": 100, "duration": 0.1, "tools": {"none": 1}, **load})


async def drive(opening, stop=None, options=(), **load):
    plan, stop = plan_of(**load), stop or never()
    async with opening as target:
        await (running := driver.Driver(plan, target, **dict(options))).run(stop)
    return summarise(
        plan, running.record, target=target.name, notes=target.notes, stopped=stop.is_set()
    )


def counts(report):
    return {(problem.kind, problem.code): problem.count for problem in report.problems}


@pytest.fixture
async def local(host, work):
    async with gauges.this_process() as gauge:

        async def start(model, **options):
            harness = await host(model, **options)
            return nullcontext(targets.Target("<i>host</i>", [harness], gauge, work_dir=work))

        yield start


@pytest.fixture
async def served(host, work):
    running = []

    async def start(model, **options):
        harness = await host(model, **options)
        running.append(server := await start_server(harness, work_roots=[work]))
        return harness, server, targets.remote([server.address], server.token, None)

    yield start
    for server in running:
        await server.close()


async def test_latency_counts_from_when_a_prompt_was_due_not_from_when_it_was_sent(local):
    opening = await local(ScriptedModel(default="at once"))
    target, read = opening.enter_result, opening.enter_result.gauge

    async def freeze_as_the_clock_starts():
        target.gauge = read
        asyncio.get_running_loop().call_soon(time.sleep, 0.6)
        return await read()

    target.gauge = freeze_as_the_clock_starts
    report = await drive(opening, sessions=10)
    # Each prompt was due by 0.1 s and sent after 0.6 s. A clock begun then would miss the wait.
    assert report.prompts["done"] == report.prompts["offered"] > 5
    assert report.turn.p50 >= report.first_token.p50 >= report.send_delay.p50 >= 500
    assert report.loop_lag.max >= 500


async def test_a_stuck_host_is_still_offered_everything_and_its_backlog_counts(local, monkeypatch):
    monkeypatch.setattr(driver, "GRACE", 0.1)
    model = ScriptedModel(default=Reply("", hold=never()))
    report = await drive(await local(model))
    assert report.prompts["unfinished"] == report.turn.count == len(list(plan_of().arrivals()))
    assert report.turn.max >= 200
    assert report.failed


async def test_refusals_are_counted_by_code_and_the_run_goes_on(local):
    async def slow(request):
        await asyncio.sleep(0.2)
        return "ok"

    target = await local(ScriptedModel(slow, default="ok"), limits=Limits(max_queued_prompts=1))
    report = await drive(target, sessions=1)
    assert counts(report) == {("refusal", "prompt.queue_full"): report.prompts["refused"]}
    assert report.turn.count == report.prompts["offered"] - report.prompts["refused"] > 0
    assert not report.failed


async def test_errors_and_retries_are_counted_and_the_page_escapes_their_text(local):
    steps = ModelError("rate_limit", "slow down"), ModelError("auth", "<script>alert(1)</script>")
    report = await drive(await local(ScriptedModel(*steps, default="ok")), sessions=1)
    assert counts(report) == {("retry", "model.rate_limit"): 1, ("error", "model.auth"): 1}
    assert (report.prompts["failed"], report.failed) == (1, True)
    html = page(report)
    assert "&lt;script&gt;alert" in html
    assert [text for text in ("<script", "<i>", "://", "src=") if text in html] == []
    manual = (ROOT / "docs/reference/bench.md").read_text()
    assert [key for key in asdict(report) if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("bound", "code"),
    [
        ({"limits": Limits(max_steps=1)}, "limit.max_steps"),
        ({"turn_budget": Budget(steps=1)}, "limit.turn_steps"),
    ],
)
async def test_a_turn_that_reaches_a_limit_is_a_problem(local, bound, code):
    model = ScriptedModel(default=lambda _: call("echo", text="again"))
    report = await drive(await local(model, tools=[echo], **bound))
    assert counts(report) == {("error", code): report.prompts["offered"]}
    assert (report.prompts["done"], report.turn, report.failed) == (0, None, True)


async def test_an_interrupt_that_was_not_planned_is_a_problem(served):
    harness, _, target = await served(model := ScriptedModel(Reply("", hold=never()), default="ok"))
    driving = asyncio.create_task(drive(target, sessions=1))
    await model.asked(1)
    [info] = await harness.list_sessions()
    await (await harness.resume_session(info.id)).interrupt()
    report = await driving
    assert counts(report) == {("error", "turn.interrupted"): 1}
    assert (report.prompts["interrupted"], report.failed) == (0, True)


def test_a_run_in_which_every_prompt_was_refused_has_failed():
    record = RunRecord(elapsed=1, turns=[TurnTiming(0, ended=1, ending="refused")])
    record.endings["refused"] += 1
    assert summarise(plan_of(), record, target="", notes=[], stopped=False).failed


async def test_no_turn_is_lost_when_the_testers_own_subscription_falls_behind(local):
    target = await local(ScriptedModel(default="ok"), limits=Limits(subscriber_buffer_bytes=2000))
    report = await drive(target, sessions=1, rate=10_000, duration=0.002)
    assert report.prompts["offered"] == report.prompts["done"] == report.first_token.count > 9


async def test_interrupted_turns_are_timed_apart(local):
    model = ScriptedModel(default=Reply("word", hold=never()))
    report = await drive(await local(model), interrupts=1)
    assert report.interrupt.count == report.prompts["interrupted"] == report.prompts["offered"]
    assert (report.turn, report.problems) == (None, [])


async def test_a_server_gives_its_own_gauges_runs_no_command_and_keeps_no_session(served, work):
    steps = call("exec_command", cmd="touch ran"), call("ask_user", question="Which sea?")
    tools = [*coding_tools(), ask_user]
    harness, _, target = await served(
        ScriptedModel(*steps, default="ok"), tools=tools, permission="ask"
    )
    await harness.create_session(id="theirs")
    report = await drive(target, rate=30, duration=0.2)
    assert (report.prompts["done"], report.problems) == (report.prompts["offered"], [])
    assert None not in (report.loop_lag, report.cpu_percent, report.memory_peak_mib)
    assert [info.id for info in await harness.list_sessions()] == ["theirs"]
    assert list(work.iterdir()) == []


async def test_a_full_server_is_loaded_through_the_sessions_that_it_let_in(served):
    limits = HostLimits(max_open_sessions=2)
    harness, _, target = await served(ScriptedModel(default="ok"), host_limits=limits)
    report = await drive(target, sessions=5)
    assert (report.sessions, counts(report)) == (2, {("refusal", "host.overloaded"): 3})
    assert (report.failed, await harness.list_sessions()) == (False, [])


async def test_a_server_whose_model_has_a_free_shell_gets_no_prompt(served):
    harness, _, target = await served(model := ScriptedModel(), tools=coding_tools())
    with fails("bench.unattended_shell"):
        await drive(target)
    assert (await harness.list_sessions(), model.requests) == ([], [])


async def test_a_server_that_goes_away_is_reported_with_the_sessions_left_on_it(served):
    _, server, target = await served(model := ScriptedModel(default=Reply("", hold=never())))
    driving = asyncio.create_task(drive(target, stop := asyncio.Event(), duration=600))
    await model.asked(2)
    await server.close()
    stop.set()
    report = await driving
    assert "may be left" in report.notes[-1]


async def test_metrics_that_cannot_be_read_are_marked_as_not_measured(served, local):
    _, server, _ = await served(ScriptedModel())
    opening = await local(ScriptedModel(default="ok"))
    async with gauges.metrics_at(f"{server.address}/metrics", None) as opening.enter_result.gauge:
        report = await drive(opening)
    assert (report.loop_lag, report.cpu_percent, report.memory_peak_mib) == (None, None, None)
    assert page(report).lower().count("not measured") == 6


async def test_a_stop_before_the_first_prompt_still_gives_a_page_and_cleans_up(served):
    harness, _, target = await served(ScriptedModel())
    (stop := asyncio.Event()).set()
    report = await drive(target, stop)
    assert (report.prompts["offered"], await harness.list_sessions()) == (0, [])
    assert "stopped early" in page(report)


async def test_sessions_are_spread_over_servers_and_removed_from_each(host, work, tmp_path):
    models = [ScriptedModel(default="ok") for _ in range(2)]
    hosts = [await host(model, home_dir=tmp_path / str(n)) for n, model in enumerate(models)]
    options = {"work_roots": [work], "token": "a-token-that-both-servers-take"}
    a, b = [await start_server(each, **options) for each in hosts]
    async with a, b:
        report = await drive(targets.remote([a.address, b.address], a.token, None))
        assert [await each.list_sessions() for each in hosts] == [[], []]
    offered = report.prompts["offered"]
    assert sorted(len(model.requests) for model in models) == [offered // 2, -(-offered // 2)]
    assert report.generator_load.cpu_percent > 0


@pytest.mark.parametrize(
    ("policy", "ran", "result"),
    [
        (Policy(), False, "A load test runs nothing."),
        (Policy(approves=True, answer="Red", result="42"), True, "42"),
    ],
)
async def test_waits_are_answered_by_the_policy_and_a_real_model_gets_no_command(
    local, work, policy, ran, result
):
    calls = [call("echo", text="ran"), call("ask_user", question="Which?"), call("far")]
    model = ScriptedModel(Reply(calls=[*calls, call("exec_command", cmd="touch ran")]), "ok")
    far = external_tool("far", "Runs elsewhere.", {"type": "object"})
    tools = [tool(echo, needs_approval=True), ask_user, far, *coding_tools()]
    opening = await local(model, tools=tools, permission="ask")
    report = await drive(opening, options={"policy": policy}, rate=1, duration=0.001)
    echoed, answer, external, _ = (r.text for m in model.requests[1].messages for r in m.results)
    assert (echoed == "ran", policy.answer in answer, result in external) == (ran, True, True)
    assert report.answered == {"approval.requested": 2, "question.asked": 1, "tool.deferred": 1}
    assert (report.failed, list(work.iterdir())) == (False, [])


async def test_a_user_waits_for_each_reply_and_plays_a_recording_to_a_new_session(local):
    model, stop = ScriptedModel(default="one two three"), asyncio.Event()
    options = {"conversations": [Conversation([Turn("a"), Turn("b")], is_recorded=True)]}
    load = {"sessions": 1, "users": 1, "rate": None, "duration": 600}
    driving = asyncio.create_task(drive(await local(model), stop, options, **load))
    await model.asked(5)
    stop.set()
    report = await driving
    said = [[message.text for message in request.messages[::2]] for request in model.requests[:5]]
    assert said == [["a"], ["a", "b"], ["a"], ["a", "b"], ["a"]]
    assert report.prompts["unfinished"] <= 1


def test_percentiles_are_by_nearest_rank():
    found = spread(n / 1000 for n in range(200, 0, -1))
    assert asdict(found) == {"count": 200, "p50": 100, "p95": 190, "p99": 198, "max": 200}


async def test_a_prompt_whose_receipt_a_kill_holds_up_is_still_audited(local, monkeypatch):
    async def unanswered(session, text, **options):
        await prompt(session, text, **options)
        await never().wait()

    prompt = Session.prompt
    monkeypatch.setattr(Session, "prompt", unanswered)
    monkeypatch.setattr(targets.Target, "kill_and_restart", lambda _: asyncio.sleep(0))
    async with await local(ScriptedModel(default="ok")) as target:
        await (running := driver.Driver(plan_of(), target, kill_every=0.06)).run(never())
    record = running.record
    assert sum(map(len, record.accepted.values())) == record.endings["done"] > 0
