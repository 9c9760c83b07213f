"""Work goes on after a restart with nobody asking, and only on a host that is fit for it."""

import asyncio
import json
import shutil

import pytest

from callboard import Agent, Harness, ToolContext, subagent, tool
from callboard.hooks import Deny, Hook
from callboard.model import ModelInfo
from callboard.settings.agents import Agents
from callboard.testing import Reply, ScriptedModel, call
from tests.support import (
    echo,
    fails,
    log_of,
    logged,
    never,
    payloads,
    prompts,
    results,
    types,
    until,
)

A = Agent("a")


def refunds():
    paid = []

    @tool(needs_approval=True)
    def refund() -> str:
        paid.append(1)
        return "paid"

    return paid, refund


async def leave_work(start, agent="a", **options):
    """A host closes in the first of three turns."""
    harness = await start(model := ScriptedModel(Reply("…", hold=never())), agents=[A], **options)
    session = await harness.create_session(id="s", agent=agent)
    for text in "123":
        await session.prompt(text, prompt_id=text)
    await model.asked()
    await harness.close()


async def has_looked(start, **options):
    """Start a host, and wait until it has carried on a session that was left after the others."""
    marker = Agent("marker", model=(model := ScriptedModel(Reply("", hold=never()), "Hi.")))
    hooks = options.get("hooks")
    leaving = await start(agents=[marker], hooks=hooks, recovery="agents")
    await (await leaving.create_session(id="marker", agent="marker")).prompt("Hi.")
    await model.asked()
    await leaving.close()
    harness = await start(**{**options, "agents": [marker, *options.get("agents", ())]})
    await logged(harness, "marker", "turn.ended")
    return harness


async def test_a_new_host_carries_on_the_turn_and_the_queue(start):
    await leave_work(start)
    assert [info.id for info in await (await start()).list_sessions(state="unfinished")] == ["s"]
    harness = await start(model := ScriptedModel(default="ok"), agents=[A])
    history = await logged(harness, "s", "turn.ended", 3)
    assert [ended.outcome for ended in payloads(history, "turn.ended")] == ["done"] * 3
    assert prompts(model.requests[-1]) == ["1", "2", "3"]
    assert [failed.kind for failed in payloads(history, "model.request-failed")] == ["handover"]


async def test_what_a_host_with_recovery_off_leaves_goes_on_only_when_somebody_asks(start):
    await leave_work(start, recovery="off")
    await (await (await start()).resume_session("s")).status()  # a look from a back office
    harness = await has_looked(start, model=(model := ScriptedModel(default="ok")), agents=[A])
    assert model.requests == []
    assert (await (await harness.resume_session("s")).outcome("3")).kind == "done"


async def test_a_resume_counts_even_while_a_back_office_has_the_parked_session(start, monkeypatch):
    monkeypatch.setattr("callboard.actors.session.supervisor.BLOCKED_FOR", 600)
    await leave_work(start, recovery="off")
    theirs = await (await start()).resume_session("s")
    session = await (await start(ScriptedModel(default="ok"), agents=[A])).resume_session("s")
    async with session.subscribe() as events:
        await session.set_name("Followed")
        await until(events, "session.name")
        await theirs.close()
        await until(events, "turn.ended")
    assert (await session.outcome("3")).kind == "done"


async def test_a_prompt_that_a_back_office_sends_again_undoes_a_close_between_owners(start):
    await leave_work(start)
    office = await start()
    await office._registry.close_session("s")
    assert (await (await office.resume_session("s")).prompt("3", prompt_id="3")).duplicate
    await office.close()
    await logged(await start(ScriptedModel(default="ok"), agents=[A]), "s", "turn.ended", 3)


async def test_set_agent_outwaits_a_back_office_that_has_a_quarantined_session(
    host, home, monkeypatch
):
    def noting(agents, name, *why):
        if name not in agents.by_name:
            refused.set()
        return require(agents, name, *why)

    refused, require = asyncio.Event(), Agents.require
    monkeypatch.setattr(Agents, "require", noting)
    monkeypatch.setattr("callboard.actors.session.supervisor.BLOCKED_FOR", 600)
    await leave_work(host, recovery="off")
    last = json.loads(log_of(home).read_text().splitlines()[-1])
    verdict = {"seq": last["seq"] + 1, "type": "session.quarantined", "payload": {"reason": "."}}
    log_of(home).write_text(log_of(home).read_text() + json.dumps(last | verdict) + "\n")
    theirs = await (await host()).resume_session("s")
    session = await (await host(ScriptedModel(), agents=[A, Agent("b")])).resume_session("s")
    setting = asyncio.create_task(session.set_agent("b"))
    await refused.wait()
    await theirs.set_name("Behind the refusal")
    await theirs.close()
    await setting
    assert (await session.status()).agent == "b"


async def test_a_queue_that_a_caller_closed_stays_parked(start):
    harness = await start(model := ScriptedModel(Reply("…", hold=never())), agents=[A])
    session = await harness.create_session(id="s", agent="a")
    for text in "12":
        await session.prompt(text)
    await model.asked()
    await session.close()
    await harness.close()
    await has_looked(start, model=model, agents=[A])
    assert len(model.requests) == 1


async def test_on_files_only_a_server_carries_on_a_session_with_no_agent(host):
    await leave_work(host, agent=None, recovery="all")
    await (await has_looked(host, model=(model := ScriptedModel(default="ok")))).close()
    assert model.requests == []
    await logged(await host(model, recovery="all"), "s", "turn.ended", 3)


def no_echo(asked):
    return Deny("No.")


OTHER = ModelInfo(provider="other", id="model")


@pytest.mark.parametrize(
    ("agent", "has", "lacking", "why"),
    [
        ("a", {}, {}, "the agent 'a'"),
        ("a", {"hooks": [Hook(before_tool=no_echo)]}, {"agents": [A]}, "the hook 'no_echo'"),
        (
            None,
            {"hooks": [Hook(before_tool=lambda _: Deny())]},
            {"hooks": [Hook(before_tool=lambda _: None)]},
            "the hook 'lambda_",
        ),
        (None, {}, {"info": OTHER}, "scripted/model"),
        (None, {"tools": [echo]}, {}, None),
    ],
)
async def test_an_unfit_host_leaves_a_session_alone(start, agent, has, lacking, why):
    await leave_work(start, agent, recovery="all", **has)
    lacking = dict(lacking)
    theirs = ScriptedModel(default="wrong", info=lacking.pop("info", None))
    before = await (reader := await start(recovery="off")).read_history("s")
    unfit = await has_looked(start, model=theirs, recovery="all", **lacking)
    assert await reader.read_history("s") == before
    if why:
        session = await unfit.resume_session("s")
        await session.prompt("4")
        status = await session.status()
        assert (why in status.blocked, status.state) == (True, "unfinished")
    fit = await start(ScriptedModel(default="ok"), agents=[A], recovery="all", **has)
    await logged(fit, "s", "turn.ended", 4 if why else 3)
    assert theirs.requests == []


async def test_a_retired_hook_blocks_no_more(start):
    await leave_work(start, hooks=[Hook(before_tool=no_echo)])
    harness = await start(ScriptedModel(default="ok"), agents=[A], hooks=[Hook(name="no_echo")])
    await logged(harness, "s", "turn.ended", 3)
    await harness.close()
    session = await (await start(ScriptedModel(), agents=[A])).resume_session("s")
    assert (await session.status()).blocked is None


@pytest.mark.parametrize("service_is", ["down", "loaded", "unloaded"])
async def test_a_back_office_with_no_tools_approves_and_the_service_runs_the_call(
    start, service_is
):
    paid, refund = refunds()
    model = ScriptedModel(call("refund"), "Refunded.")
    options = {"agents": [Agent("a", tools=[refund], permission="ask")]}
    service = await start(model, **options, idle_timeout=0.01 if service_is == "unloaded" else 300)
    session = await service.create_session(id="s", agent="a")
    async with session.subscribe() as events:
        running = asyncio.ensure_future(session.run("Refund me.", prompt_id="p"))
        await until(events, "approval.requested")
    if service_is == "down":
        await service.close()
        await asyncio.wait([running])
        running.exception()

    office = await start()
    [waiting] = await office.list_sessions(state="waiting")
    theirs = await office.resume_session(waiting.id)
    [pending] = (await theirs.status()).pending_approvals
    await theirs.resolve_approval(pending.tool_use_id, True, by="ops")
    with fails("approval.not_pending"):
        await theirs.resolve_approval(pending.tool_use_id, False)
    await theirs.close()

    if service_is == "down":
        assert paid == []
        service = await start(model, **options)
    else:
        assert (await running).text == "Refunded."
    history = await logged(service, "s", "turn.ended")
    assert (paid, payloads(history, "approval.resolved")[0].by) == ([1], "ops")
    assert payloads(history, "turn.ended")[0].outcome == "done"


async def test_a_back_office_that_lacks_only_the_model_stops_nothing_when_it_closes(start):
    model = ScriptedModel(Reply("One.", hold=(go := asyncio.Event())), "Two.")
    service = await start(model, agents=[A])
    await (await service.create_session(id="s", agent="a")).prompt("1")
    await model.asked()
    session = await (await start(agents=[A])).resume_session("s")
    await session.prompt("2")
    await session.close()
    go.set()
    ended = payloads(await logged(service, "s", "turn.ended", 2), "turn.ended")
    assert [each.text for each in ended if each.outcome == "done"] == ["One.", "Two."]


async def test_a_back_office_can_wait_for_a_turn_that_the_service_runs(start):
    service = await start(ScriptedModel("From the service."), agents=[A])
    await (await service.create_session(id="s", agent="a")).close()
    session = await (await start()).resume_session("s")
    assert (await session.run("Hi.")).text == "From the service."


async def test_an_approval_for_a_session_with_no_agent_waits_for_a_host_that_has_the_tool(host):
    paid, refund = refunds()
    model = ScriptedModel(call("refund"), "Refunded.")
    service = await host(model, tools=[refund], permission="ask")
    async with (await service.create_session(id="s")).stream("Go.", prompt_id="p") as turn:
        call_id = (await until(turn, "approval.requested"))[-1].payload.tool_use_id
    await service.close()
    office = await host(model, permission="ask")
    await (await office.resume_session("s")).resolve_approval(call_id, True)
    await office.close()
    session = await (await host(model, tools=[refund], permission="ask")).resume_session("s")
    assert ((await session.outcome("p")).text, paid) == ("Refunded.", [1])


async def test_a_call_to_a_tool_that_is_gone_for_good_can_be_refused(start):
    model = ScriptedModel(call("refund"), "Sorry.")
    service = await start(model, agents=[Agent("a", tools=[refunds()[1]], permission="ask")])
    async with (await service.create_session(id="s", agent="a")).stream(
        "Go.", prompt_id="p"
    ) as turn:
        call_id = (await until(turn, "approval.requested"))[-1].payload.tool_use_id
    await service.close()
    session = await (await start(model, agents=[A])).resume_session("s")
    assert "the tool 'refund'" in (await session.status()).blocked
    await session.resolve_approval(call_id, False)
    assert (await session.outcome("p")).text == "Sorry."


async def test_a_caller_on_an_old_replica_waits_for_one_that_has_the_tool(start):
    async def configure(session_id, metadata):
        loads.release()

    loads, model = asyncio.Semaphore(0), ScriptedModel(call("refund"), "Refunded.")
    agents = [Agent("a", tools=[refunds()[1]], permission="ask")]
    new = await start(model, agents=agents)
    async with (await new.create_session(id="s", agent="a")).stream("Go.", prompt_id="p") as turn:
        call_id = (await until(turn, "approval.requested"))[-1].payload.tool_use_id
    await new.close()
    session = await (await start(model, agents=[A], configure=configure)).resume_session("s")
    await session.resolve_approval(call_id, True)
    waiting = asyncio.ensure_future(session.outcome("p"))
    for _ in range(4):  # the answer, the wait, its own try at running it, and the wait again
        await loads.acquire()
    await start(model, agents=agents)
    assert (await waiting).text == "Refunded."


async def test_a_prompt_that_no_host_would_run_is_refused_by_run_and_mended_by_set_model(host):
    await (await (await host(ScriptedModel())).create_session(id="s")).close()
    session = await (await host(other := ScriptedModel("Hi.", info=OTHER))).resume_session("s")
    with fails("model.not_found"):
        await session.run("Lost?")
    await session.set_model(other)
    await session.run("Hi.")
    assert prompts(other.requests[0]) == ["Hi."]


@pytest.mark.parametrize("idempotent", [True, False])
async def test_only_an_idempotent_call_is_run_again_and_with_the_same_key(start, idempotent):
    keys, began = [], asyncio.Event()

    async def charge(context: ToolContext) -> str:
        keys.append(context.idempotency_key)
        if not began.is_set():
            began.set()
            await never().wait()
        return "charged"

    model = ScriptedModel(call("charge"), "Done.")
    agents = [Agent("a", tools=[tool(charge, idempotent=idempotent)])]
    harness = await start(model, agents=agents)
    await (await harness.create_session(id="s", agent="a")).prompt("Go.")
    await began.wait()
    await harness.close()
    history = await logged(await start(model, agents=agents), "s", "turn.ended")
    [result] = results(model.requests[1])
    assert keys == [keys[0]] * (2 if idempotent else 1)
    assert ("charged" if idempotent else "may have had effects") in result.text
    assert types(history).count("tool.started") == 1


async def test_the_host_is_told_of_sessions_that_come_and_go(start):
    harness = await start(ScriptedModel())
    kinds = ["session.created", "session.closed", "session.deleted"]
    async with harness.subscribe(types=kinds, metadata={"team": "a"}) as events:
        for name, team in (("other", "b"), ("s", "a")):
            session = await harness.create_session(id=name, metadata={"team": team})
            if team == "a":
                await session.fork(id="fork")
            await harness.delete_session(name)
        seen = [(event.session_id, event.type) for event in await until(events, "session.deleted")]
    assert seen == [("s", kinds[0]), ("fork", kinds[0]), ("s", kinds[1]), ("s", kinds[2])]


async def test_sessions_are_found_by_state_by_words_and_by_last_activity(start):
    harness = await start(ScriptedModel("Hi.", ValueError("down"), "Hi."))
    first = await harness.create_session(id="first")
    await first.run("Where is my Größe 40 parcel?")
    await (await (await harness.create_session(id="second")).prompt("Cancel it.")).outcome()
    await first.set_name("Late delivery")

    async def ids(**filters):
        return [info.id for info in await harness.list_sessions(**filters)]

    assert (await ids(), await ids(order="updated")) == (["second", "first"], ["first", "second"])
    assert (await ids(state="failed"), await ids(state="idle")) == (["second"], ["first"])
    assert (await ids(query="GRÖSSE late"), await ids(query='cancel "parcel')) == (["first"], [])
    with fails("argument.invalid", "state must be one of"):
        await ids(state="busy")


async def as_a_crash_leaves_it(harness, home, child_has, count):
    """Return a copy of its logs, taken once the subagent has logged so many such events."""
    [started] = payloads(await logged(harness, "s", "subagent.started"), "subagent.started")
    await logged(harness, started.session_id, child_has, count)
    copy = home.with_name(f"{home.name}+")
    shutil.copytree(home / "sessions", copy / "sessions")
    await harness.close()
    return copy


async def test_a_subagent_that_gets_on_between_deaths_is_not_quarantined(host, home):
    agents = [Agent("a", tools=[subagent(), echo])]
    for life in range(1, 5):
        steps = call("subagent", prompt="x"), call("echo", text=str(life)), Reply(hold=never())
        harness = await host(ScriptedModel(*steps[life > 1 :]), agents=agents, home_dir=home)
        if life == 1:
            await (await harness.create_session(id="s", agent="a")).prompt("Go.")
        home = await as_a_crash_leaves_it(harness, home, "tool.completed", life)
    harness = await host(ScriptedModel(default="Done."), agents=agents, home_dir=home)
    history = await logged(harness, "s", "turn.ended")
    assert sum("subagent" in each.cut for each in payloads(history, "turn.resumed")) == 4


async def test_a_host_that_lacks_the_tool_which_a_subagent_was_running_is_unfit(host, home):
    @tool(idempotent=True)
    async def charge() -> None:
        await never().wait()

    model = ScriptedModel(call("subagent", prompt="x"), call("charge"))
    harness = await host(model, agents=[Agent("a", tools=[subagent(), charge])])
    await (await harness.create_session(id="s", agent="a")).prompt("Go.")
    home = await as_a_crash_leaves_it(harness, home, "tool.started", 1)
    unfit = await host(model, agents=[Agent("a", tools=[subagent()])], home_dir=home)
    assert "the tool 'charge'" in (await (await unfit.resume_session("s")).status()).blocked


@pytest.mark.parametrize("office_is_first", [False, True])
async def test_a_turn_whose_start_a_power_loss_took_is_ended_with_nobody_asking(
    host, home, office_is_first
):
    await leave_work(host)
    lines = log_of(home).read_bytes().splitlines(keepends=True)
    created, queued, started, appended = (
        next(line for line in lines if f'"type":"{kind}"'.encode() in line)
        for kind in ("session.created", "prompt.queued", "turn.started", "message.append")
    )
    log_of(home).write_bytes(created + queued + bytes(len(started)) + appended)
    for path in home.glob("sessions.db*"):
        path.unlink()
    if office_is_first:
        async with Harness() as office:
            await office.resume_session("s")
    [ended] = payloads(
        await logged(await host(ScriptedModel(), agents=[A]), "s", "turn.ended"), "turn.ended"
    )
    assert (ended.prompt_ids, ended.outcome) == (("1",), "interrupted")


async def test_a_death_still_counts_if_a_back_office_has_the_log_next(host, home):
    harness = await host(model := ScriptedModel(Reply(hold=never())), agents=[A])
    await (await harness.create_session(id="s", agent="a")).prompt("Go.")
    await model.asked()
    shutil.copytree(home / "sessions", (copy := home.with_name("copy")) / "sessions")
    office = await host(home_dir=copy)
    await office.resume_session("s", continue_turn=True)
    await office.close()
    service = await host(ScriptedModel("Hi."), agents=[A], home_dir=copy)
    history = await logged(service, "s", "turn.ended")
    assert "turn.paused" in types(history)
    assert [each.cut for each in payloads(history, "turn.resumed")] == [("",)]


async def test_three_deaths_in_a_model_request_make_a_quarantine_that_survives_a_torn_write(
    host, home
):
    for life in range(4):
        harness = await host(model := ScriptedModel(Reply(hold=never())), agents=[A], home_dir=home)
        if life == 0:
            await (await harness.create_session(id="s", agent="a")).prompt("Go.")
        await (model.asked() if life < 3 else logged(harness, "s", "session.quarantined"))
        shutil.copytree(home / "sessions", (home := home.with_name(f"{life}")) / "sessions")
        await harness.close()
    lines = log_of(home).read_bytes().splitlines(keepends=True)
    log_of(home).write_bytes(b"".join(lines[:-1]))
    harness = await host(ScriptedModel(), agents=[A], home_dir=home)
    assert (await (await harness.resume_session("s")).status()).state == "quarantined"
