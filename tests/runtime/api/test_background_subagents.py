import asyncio

import pytest

from callboard import Agent, Budget, Limits, Usage, ask_user, coding_tools, handoff, subagent, tool
from callboard.actors.session.background import Background
from callboard.testing import Reply, ScriptedModel, call
from tests.support import (
    all_unloaded,
    echo,
    fails,
    log_of,
    logged,
    never,
    payloads,
    prompts,
    results,
)

START = call("subagent", prompt="Dig.")


def parent_model(*steps):
    return ScriptedModel(START, *steps, default="Ok.")


def worker(child, **settings):
    return subagent(background=True, model=child, **settings)


async def child_of(session):
    [task] = await session.list_background_tasks()
    return task


def notices(history):
    return [p.text for p in payloads(history, "prompt.queued") if p.source == "task"]


async def test_the_parent_goes_on_and_is_woken_once_with_the_result(host):
    done = asyncio.Event()
    child = ScriptedModel(Reply("Gold.", hold=done, usage=Usage(output_tokens=7)))
    harness = await host(model := parent_model(), tools=[worker(child)])
    session = await harness.create_session(id="s")
    assert (await session.run("Go.")).kind == "done"
    task = await child_of(session)
    assert (task.kind, task.status, task.command) == ("subagent", "running", "Dig.")
    assert (await session.status()).state == "running"
    assert [spec.name for spec in (await child.asked()).tools] == ["subagent"]
    done.set()
    history = await logged(harness, "s", "turn.ended", 2)
    assert notices(history) == prompts(model.requests[-1])[1:]
    assert notices(history)[0].endswith("\nGold.")
    assert (await child_of(session)).status == "completed"
    assert payloads(history, "subagent.spent")[0].usage.output_tokens == 7
    await harness.delete_session("s")
    assert await harness.list_sessions() == []


async def test_the_model_can_list_message_and_stop_them(host):
    def about(name, **more):
        return lambda request: call(name, id=results(request)[0].text.split()[1], **more)

    go_on = asyncio.Event()
    child = ScriptedModel(Reply("First.", hold=go_on), "Second.", Reply(hold=never()))

    async def steer(request):
        await child.asked()
        return about("message_subagent", text="Deeper.")(request)

    async def stop(request):
        await child.asked(3)
        return about("stop_subagent")(request)

    again = about("message_subagent", text="More.")
    model = parent_model(steer, call("list_subagents"), "Ok.", again, stop, again)
    harness = await host(model, tools=[worker(child)])
    session = await harness.create_session(id="s")
    await session.run("Go.")
    assert "running: 'Dig.'" in results(model.requests[-1])[-1].text
    await logged(harness, (await child_of(session)).id, "prompt.queued", 2)
    go_on.set()
    history = await logged(harness, "s", "turn.ended", 2)
    assert prompts(child.requests[-1]) == ["Dig.", "Deeper.", "More."]
    assert [text.splitlines()[-1] for text in notices(history)] == ["Second."]
    assert "was stopped" in results(model.requests[-1])[-1].text
    assert (await child_of(session)).status == "killed"


@pytest.mark.parametrize("agent", [None, "a"])
async def test_the_result_comes_once_after_a_restart(host, agent):
    async def start(model, child):
        tools = [worker(child)]
        return await host(model, tools=tools, agents=[Agent("a", tools=tools)])

    harness = await start(parent_model(), child := ScriptedModel(Reply(hold=never())))
    await (await harness.create_session(id="s", agent=agent)).run("Go.")
    await child.asked()
    await harness.close()
    for _ in range(2):
        harness = await start(ScriptedModel(default="Ok."), ScriptedModel("Gold."))
        if agent is None:
            await harness.resume_session("s")
        await logged(harness, "s", "turn.ended", 2)
        history = await (await harness.resume_session("s")).history()
        await harness.close()
    assert [text.splitlines()[-1] for text in notices(history)] == ["Gold."]


async def test_its_approval_shows_on_the_idle_root_and_costs_nothing_while_it_waits(host):
    paid = []

    @tool(needs_approval=True)
    async def pay() -> None:
        paid.append(1)

    async def start(model, child):
        agent = Agent("a", tools=[worker(child), pay], permission="ask")
        return await host(model, agents=[agent], idle_timeout=0.02)

    harness = await start(parent_model(), ScriptedModel(call("pay")))
    session = await harness.create_session(id="s", agent="a")
    await session.run("Go.")
    await logged(harness, "s", "approval.requested")
    await session.run("Meanwhile.")
    await all_unloaded(harness)
    assert [info.id for info in await harness.list_sessions(state="waiting")][-1] == "s"
    fork = await session.fork()
    assert (await fork.status()).state == "idle"
    await harness.close()

    office = await host(ScriptedModel())
    session = await office.resume_session("s")
    [approval] = (await session.status()).pending_approvals
    await session.resolve_approval(approval.tool_use_id, True)
    with fails("approval.not_pending"):
        await session.resolve_approval(approval.tool_use_id, True)
    harness = await start(ScriptedModel(default="Ok."), ScriptedModel("Paid."))
    assert notices(await logged(harness, "s", "turn.ended", 3))[0].endswith("Paid.")
    assert paid == [1]


async def test_an_interrupt_stops_it_and_the_model_learns_that_with_the_next_prompt(host):
    child = ScriptedModel(Reply(hold=never()))
    harness = await host(model := parent_model(), tools=[worker(child)])
    session = await harness.create_session()
    await session.run("Go.")
    await child.asked()
    with fails("session.busy", "subagent"):
        await session.rewind("any")
    assert await session.interrupt()
    assert ((await child_of(session)).status, (await session.status()).state) == ("killed", "idle")
    assert not await session.interrupt()
    await session.run("Next.")
    _, note, last = prompts(model.requests[-1])
    assert ("stopped by an interrupt" in note, last) == (True, "Next.")


@pytest.mark.parametrize("scope", ["turn_budget", "session_budget"])
async def test_a_budget_binds_them_together_after_their_turn_has_ended(host, scope):
    go_on = asyncio.Event()
    step = Reply(calls=[call("echo", text="x")], hold=go_on, usage=Usage(output_tokens=6_000))

    def spend_once(request):
        return Reply(hold=never()) if results(request) else step

    model = ScriptedModel(Reply(calls=[START, START]), "Ok.")
    tools = [worker(ScriptedModel(default=spend_once)), echo]
    harness = await host(model, tools=tools, **{scope: Budget(tokens=10_000)})
    session = await harness.create_session(id="s")
    await session.run("Go.")
    go_on.set()
    history = await logged(harness, "s", "subagent.reported", 2)
    assert [task.status for task in await session.list_background_tasks()] == ["killed"] * 2
    assert (await session.status()).usage.output_tokens // 1_000 == 12
    assert notices(history) == []


async def test_their_number_is_limited(host):
    model = ScriptedModel(Reply(calls=[START] * 3), "Ok.")
    tools = [worker(ScriptedModel(default=Reply(hold=never())))]
    harness = await host(model, tools=tools, limits=Limits(max_subagents=2))
    await (await harness.create_session()).run("Go.")
    assert sorted(result.is_error for result in results(model.requests[-1])) == [False, False, True]


async def test_a_lockdown_binds_one_that_is_running(host):
    @tool(needs_approval=True)
    async def pay() -> None: ...

    child = ScriptedModel(Reply(hold=never()), call("pay"), "Could not.")
    agents = [
        Agent("a", tools=[worker(child), pay, handoff("b")], permission="allow"),
        Agent("b", permission="read_only"),
    ]
    harness = await host(parent_model(), agents=agents)
    session = await harness.create_session(id="s", agent="a")
    await session.run("Go.")
    await child.asked()
    await session.set_agent("b")
    await logged(harness, "s", "subagent.reported")
    assert "read-only" in results(child.requests[-1])[0].text


async def test_a_subagent_waits_for_its_own_subagents(host):
    child = ScriptedModel(START, "Deep.", "Done.")
    harness = await host(parent_model(), tools=[worker(child)])
    await (await harness.create_session(id="s")).run("Go.")
    await logged(harness, "s", "turn.ended")
    await logged(harness, "s", "subagent.reported")
    assert results(child.requests[-1])[0].text == "Deep."


async def test_an_interrupt_reaches_it_during_a_drain(host):
    child = ScriptedModel(Reply(hold=never()))
    harness = await host(parent_model(), tools=[worker(child)])
    session = await harness.create_session(id="s")
    await session.run("Go.")
    await child.asked()
    closing = asyncio.create_task(harness.close(drain=600))
    with fails("session.closed"):
        while True:
            await session.set_name("Until it drains")
    assert await session.interrupt()
    await closing
    history = await (await host(ScriptedModel())).read_history("s")
    assert [report.status for report in payloads(history, "subagent.reported")] == ["killed"]


async def test_an_interrupt_does_not_wait_for_a_child_that_another_host_has(host):
    def message(request):
        return call("message_subagent", id=task.id, text="More.")

    model = parent_model("Ok.", "Ok.", message)
    go_on = asyncio.Event()
    harness = await host(model, tools=[worker(ScriptedModel(Reply("Gold.", hold=go_on)))])
    session = await harness.create_session(id="s")
    await session.run("Go.")
    go_on.set()
    await logged(harness, "s", "turn.ended", 2)
    task, theirs = await child_of(session), ScriptedModel(default="Mine.")
    other = await host(theirs)
    await (await other.resume_session(task.id, model=theirs, tools=[])).run("Hello.")
    await session.run("Ask it.")
    assert await session.interrupt()
    assert (await child_of(session)).status == "killed"


@pytest.mark.parametrize("loss", ["abort", "rewind"])
async def test_a_report_that_is_taken_from_the_model_is_told_with_the_next_prompt(host, loss):
    done, go_on = asyncio.Event(), asyncio.Event()
    model = parent_model("Ok.", Reply("Busy.", hold=go_on))
    harness = await host(model, tools=[worker(ScriptedModel(Reply("Gold.", hold=done)))])
    session = await harness.create_session(id="s")
    await session.run("Go.")
    second = await session.prompt("Second.")
    await model.asked(3)
    done.set()
    await logged(harness, "s", "prompt.queued", 3)
    if loss == "abort":
        await session.abort()
    else:
        go_on.set()
        await session.rewind((await second.outcome()).turn_id)
    await session.run("Next.")
    told = [text for text in prompts(model.requests[-1]) if text.endswith("Gold.")]
    assert told == prompts(model.requests[-1])[-2:-1]


@pytest.mark.parametrize(
    "bound", [{"turn_budget": Budget(steps=7)}, {"limits": Limits(max_steps=5)}]
)
async def test_reports_cannot_keep_a_session_going_for_ever(host, bound):
    def start_another(request):
        return "Ok." if request.messages[-1].results else START

    model, tools = ScriptedModel(default=start_another), [worker(ScriptedModel(default="Gold."))]
    harness = await host(model, tools=tools, idle_timeout=0.01, **bound)
    await (await harness.create_session(id="s")).run("Go.")
    await all_unloaded(harness)
    assert 1 < len(payloads(await harness.read_history("s"), "subagent.assigned")) < 5


async def test_a_turn_that_runs_out_of_time_stops_its_subagents(host):
    """The child only waits, so it uses none of its own time."""
    tools = [worker(ScriptedModel(call("ask_user", question="Which?"))), ask_user]
    agents = [
        Agent("a", tools=tools),
        Agent("hurried", tools=tools, turn_budget=Budget(seconds=1e-3)),
    ]
    go_on = asyncio.Event()
    model = parent_model(Reply(calls=[call("list_subagents")], hold=go_on), Reply(hold=never()))
    harness = await host(model, agents=agents)
    session = await harness.create_session(id="s", agent="a")
    receipt = await session.prompt("Go.")
    await logged(harness, "s", "question.asked")
    await session.set_agent("hurried")
    go_on.set()
    assert (await receipt.outcome()).error.code == "limit.turn_seconds"
    await logged(harness, "s", "subagent.reported")
    assert "budget" in (await child_of(session)).reason


async def test_a_subagent_is_told_not_to_end_its_turn_to_wait_for_a_command(host, work):
    start = call("exec_command", cmd="sleep 600", yield_time_ms=0, notify_on_exit=True)
    child = ScriptedModel(start, "Done.")
    harness = await host(parent_model(), tools=[worker(child), *coding_tools()], snapshots=False)
    await (await harness.create_session(work_dir=work)).run("Go.")
    assert "wait for it with input_command" in results(await child.asked(2))[0].text


async def test_damage_to_its_parents_log_stops_it(host, home):
    harness = await host(
        parent_model(), tools=[worker(child := ScriptedModel(Reply(hold=never())))]
    )
    await (await harness.create_session(id="s")).run("Go.")
    await child.asked()
    await harness.close()
    lines = log_of(home).read_bytes().splitlines(keepends=True)
    log_of(home).write_bytes(b"".join([*lines[:-2], b"\0\0\n", lines[-1]]))
    harness = await host(ScriptedModel(), tools=[worker(child := ScriptedModel())])
    session = await harness.resume_session("s")
    await logged(harness, "s", "subagent.reported")
    assert ((await child_of(session)).status, child.requests) == ("killed", [])


async def test_its_result_survives_a_crash_of_the_session_that_was_taking_it(
    host, monkeypatch, crashes
):
    def crash_once(*_):
        monkeypatch.setattr(Background, "_run_ended", run_ended)
        raise RuntimeError("planted")

    run_ended, done = Background._run_ended, asyncio.Event()
    monkeypatch.setattr(Background, "_run_ended", crash_once)
    harness = await host(parent_model(), tools=[worker(ScriptedModel(Reply("Gold.", hold=done)))])
    await (await harness.create_session(id="s")).run("Go.")
    done.set()
    [notice] = notices(await logged(harness, "s", "turn.ended", 2))
    assert notice.endswith("Gold.")
