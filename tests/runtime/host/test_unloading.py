import asyncio
import gc

import pytest

from callboard import Harness, coding_tools
from callboard.actors.session.supervisor import Supervisor
from callboard.model import ModelInfo
from callboard.testing import Reply, ScriptedModel, call
from tests.support import (
    all_unloaded,
    echo,
    fails,
    footprint,
    never,
    payloads,
    prompts,
    results,
    types,
    until,
)

BRIEF = 0.01


async def test_an_unloaded_session_keeps_its_handle_and_its_subscribers(host):
    harness = await host(model := ScriptedModel(default="ok"), idle_timeout=BRIEF)
    session = await harness.create_session(id="s")
    async with session.subscribe() as events:
        first = await session.prompt("one")
        await all_unloaded(harness)
        await session.run("two")
        seen = [*await until(events, "turn.ended"), *await until(events, "turn.ended")]
    await all_unloaded(harness)
    assert [event for event in seen if event.seq] == await session.history(after=1)
    assert (await session.outcome(first.id)).text == "ok"
    assert prompts(model.requests[-1]) == ["one", "two"]
    assert await harness.resume_session("s") is session


async def test_it_gives_up_its_lock_and_catches_up_with_whoever_took_it(host):
    harness = await host(ScriptedModel(default="ok"), idle_timeout=BRIEF)
    session = await harness.create_session(id="s")
    async with session.subscribe() as events:
        await all_unloaded(harness)
        elsewhere = await (await host(ScriptedModel("theirs"))).resume_session("s")
        await elsewhere.run("go")
        assert (await session.status()).message_count == 2
        with fails("session.locked"):
            await session.prompt("mine")
        await elsewhere.close()
        await session.status()
        assert (await until(events, "turn.ended"))[-1].payload.text == "theirs"


async def test_abandoned_sessions_leave_nothing_behind(host):
    async def abandon(count):
        for _ in range(count):
            await (await harness.create_session()).run("go")
        await all_unloaded(harness)
        _, _, files, children = footprint()
        return files, children, sum(type(x) is Supervisor for x in gc.get_objects())

    harness = await host(ScriptedModel(default="ok"), idle_timeout=BRIEF, durability="os")
    before, tasks = await abandon(1), footprint()[0]
    assert await abandon(200) == before
    while footprint()[0] > tasks:  # noqa: ASYNC110
        await asyncio.sleep(0.01)  # a search for work or a write to the index may be under way


async def test_tools_that_no_log_can_hold_outlast_the_last_handle(host):
    harness = await host(model := ScriptedModel(call("echo", text="hi"), "ok"), idle_timeout=BRIEF)
    await harness.create_session(id="s", tools=[echo])
    await all_unloaded(harness)
    gc.collect()
    await (await harness.resume_session("s")).run("go")
    assert results(model.requests[-1])[0].text == "hi"


@pytest.mark.parametrize(
    ("step", "sign"),
    [
        (Reply("Still", hold=never()), "text.delta"),
        (Reply("…", hold=never()), "text.delta"),
        (call("exec_command", cmd="sleep 60", yield_time_ms=0), "turn.ended"),
    ],
)
async def test_a_session_with_a_turn_or_a_process_stays_loaded(host, step, sign):
    harness = await host(ScriptedModel(step, "ok"), tools=coding_tools(), idle_timeout=BRIEF)
    busy = await harness.create_session()
    async with busy.stream("go") as events:
        await until(events, sign)
    for _ in range(3):
        await harness.create_session()
        await all_unloaded(harness, but=1)
    assert (await harness.stats()).open_sessions == 1
    assert {"user.interrupted", "background.ended"}.isdisjoint(types(await busy.history()))


async def test_an_unloaded_session_can_be_closed_or_deleted(host):
    harness = await host(idle_timeout=BRIEF)
    closed, deleted, left = [await harness.create_session(id=name) for name in "abc"]
    async with left.subscribe() as events:
        await all_unloaded(harness)
        await closed.close()
        await harness.delete_session("b")
        assert [info.id for info in await harness.list_sessions()] == ["c", "a"]
        for session in (closed, deleted):
            with fails("session.closed"):
                await session.status()
        await harness.close()
        assert [event async for event in events if event.seq] == []


@pytest.mark.parametrize("bad", [0, -1, "5", float("nan")])
def test_a_bad_idle_timeout_is_named(bad):
    with fails("argument.invalid", "idle_timeout"):
        Harness(idle_timeout=bad)


async def test_a_reload_keeps_what_another_process_narrowed(host):
    harness = await host(idle_timeout=BRIEF)
    session = await harness.create_session(id="s", permission="allow")
    await all_unloaded(harness)
    await (await (await host()).resume_session("s", permission="read_only")).close()
    log = await session.history()
    assert [p.permission for p in payloads(log, "session.configured")] == ["read_only"]


async def test_a_handle_never_wakes_in_a_later_session_with_the_same_id(host):
    harness, other = await host(idle_timeout=BRIEF), await host()
    session = await harness.create_session(id="s", metadata={"tenant": "a"})
    await all_unloaded(harness)
    await other.delete_session("s")
    await (await other.create_session(id="s", metadata={"tenant": "b"})).close()
    assert await harness._registry.find("s", loaded=True) is None
    with fails("session.not_found"):
        await session.history()
    assert (await harness.resume_session("s")).metadata == {"tenant": "b"}


async def test_a_model_that_is_set_while_unloaded_lasts(host):
    harness = await host(ScriptedModel(default="old"), idle_timeout=BRIEF)
    session = await harness.create_session()
    await all_unloaded(harness)
    await session.set_model(ScriptedModel(default="new", info=ModelInfo(provider="p", id="new")))
    assert (await (await session.fork()).run("go")).text == "new"


async def test_a_session_with_no_handle_counts_as_closed_before_it_is_collected(host):
    harness = await host(idle_timeout=BRIEF, tools=[echo])
    gc.disable()
    try:
        await (await harness.create_session(id="s")).fork(id="fork")
        await all_unloaded(harness)
        for name in ("s", "fork"):
            assert (await harness.resume_session(name, permission="read_only")).id == name
    finally:
        gc.enable()
