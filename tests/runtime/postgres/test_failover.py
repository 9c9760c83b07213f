import asyncio
import time
from contextlib import suppress

import pytest

from callboard import CallboardError, coding_tools, find_dangling_tool_use_ids, subagent, tool
from callboard.postgres.connection import Connection
from callboard.postgres.database import Database
from callboard.testing import Reply, ScriptedModel, call
from tests.support import (
    echo,
    fails,
    gone,
    never,
    payloads,
    prompts,
    results,
    types,
    until,
)
from tests.support.postgres import Cable, at_ports, query


@pytest.fixture
async def cable(postgres, url):
    async with Cable(postgres.port) as cable:
        cable.url = at_ports(url, cable.port)
        yield cable


async def test_a_host_that_closes_hands_over_its_turn_its_queue_and_its_followers(replica, work):
    start = call("exec_command", cmd="sleep 60", yield_time_ms=0, notify_on_exit=True)
    leaving = await replica(ScriptedModel(start, Reply("Half", hold=never())), tools=coding_tools())
    await leaving.create_session(id="s", work_dir=work)
    staying = await replica(
        model := ScriptedModel(default="Whole"), tools=coding_tools(), lease=3_600
    )
    session = await staying.resume_session("s")
    async with session.subscribe() as events:
        first, second = await session.prompt("one"), await session.prompt("two")
        seen = await until(events, "text.delta")
        await leaving.close()
        assert [(await r.outcome()).text for r in (first, second)] == ["Whole", "Whole"]
        seen += [*await until(events, "turn.ended"), *await until(events, "turn.ended")]
    assert [event for event in seen if event.seq] == await session.history(after=1)
    assert payloads(seen, "model.request-failed")[0].kind == "handover"
    assert [task.status for task in await session.list_background_tasks()] == ["lost"]
    assert "was lost" in prompts(model.requests[0])[-1]


async def test_a_pending_approval_moves_with_its_session(replica):
    options = {"tools": [tool(echo, needs_approval=True)], "permission": "ask"}
    leaving = await replica(ScriptedModel(call("echo", text="ran")), **options)
    async with (await leaving.create_session(id="s")).stream("go", prompt_id="p") as turn:
        asked = (await until(turn, "approval.requested"))[-1].payload
    staying = await replica(model := ScriptedModel("ok"), **options)
    session = await staying.resume_session("s")
    await asyncio.gather(leaving.close(), session.resolve_approval(asked.tool_use_id, True))
    assert (await session.outcome("p")).kind == "done"
    assert len(results(model.requests[0])) == 1


async def test_a_host_that_is_cut_off_stops_its_commands_and_is_replaced_unasked(
    cable, replica, work
):
    start = call("exec_command", cmd="echo $$; sleep 60")
    lost = await replica(ScriptedModel(start), tools=coding_tools(), via=cable.url, lease=1)
    heir = await replica(model := ScriptedModel(default="heir"), tools=coding_tools(), lease=1)
    session = await lost.create_session(id="s", work_dir=work)
    async with session.subscribe() as events:
        await session.prompt("go", prompt_id="p")
        seen = await until(events, "tool.delta")
        cable.plugged.clear()
        with pytest.raises(CallboardError) as refused:
            await session.prompt("unsaved")
        assert refused.value.retryable
        await gone(seen[-1].payload.text)
        assert "may have had effects" in results(await model.asked())[0].text
        cable.plugged.set()
        seen += await until(events, "turn.ended")
    assert (await session.run("again")).text == "heir"
    log = await heir.read_history("s")
    assert [event for event in seen if event.seq] == log[1 : seen[-1].seq]
    assert (types(log).count("tool.started"), "unsaved" in str(log)) == (1, False)


async def test_a_host_that_wakes_with_a_start_in_hand_does_not_run_the_tool(replica):
    async def freeze() -> None:
        time.sleep(1)

    async def act() -> None:
        ran.append(True)

    ran, model = [], ScriptedModel(Reply(calls=[call("freeze"), call("act")]), default="ok")
    session = await (await replica(model, tools=[freeze, act], lease=1)).create_session()
    assert ((await session.run("go")).text, ran) == ("ok", [])


async def test_a_stall_of_the_host_is_not_held_against_the_database(url):
    def stall_after(*statement):
        send(*statement)
        asyncio.get_running_loop().call_soon(stall)

    def stall():
        while not connection._wire.has_input():
            pass
        time.sleep(0.01)

    connection = Connection(Database(url), 30)
    await connection.run("SELECT")
    send, connection._wire._send = connection._wire._send, stall_after
    with fails("store.unavailable"):
        await connection.run("SELECT pg_sleep(0.05)", seconds=0.01)
    assert await connection.run("SELECT 1") == [(1,)]
    await connection.close()


async def test_a_subagent_goes_on_under_its_call_on_another_replica(replica):
    held = ScriptedModel(Reply("", hold=never()))
    leaving = await replica(
        ScriptedModel(call("subagent", prompt="x")), tools=[subagent(model=held)]
    )
    await (await leaving.create_session(id="s")).prompt("go", prompt_id="p")
    await held.asked()
    staying = await replica(model := ScriptedModel("found", "ok"), tools=[subagent()], lease=1)
    await leaving.close()
    await model.asked()
    assert (await (await staying.resume_session("s")).outcome("p")).text == "ok"
    assert [result.text for result in results(model.requests[1])] == ["found"]
    for info in await staying.list_sessions():
        assert find_dangling_tool_use_ids(await staying.read_history(info.id)) == []


async def test_a_replica_that_cannot_load_an_orphan_leaves_it_to_one_that_can(replica, caplog):
    async def broken(session_id, metadata):
        tried.set()
        raise OSError("no keys here")

    leaving, tried = await replica(ScriptedModel(Reply("", hold=never()))), asyncio.Event()
    await (await leaving.create_session(id="s")).prompt("go")
    await replica(idle := ScriptedModel(), adopt=False, lease=1)
    await replica(configure=broken, lease=1)
    await leaving.close()
    await tried.wait()
    await replica(model := ScriptedModel("ok"), lease=1)
    await model.asked()
    assert (idle.requests, "Cannot carry on session s: OSError: no keys here" in caplog.text) == (
        [],
        True,
    )


async def test_a_short_outage_is_only_a_pause(postgres, replica):
    model = ScriptedModel(Reply("ok", hold=(go_on := asyncio.Event())))
    session = await (await replica(model)).create_session()
    receipt = await session.prompt("go")
    await model.asked()
    await asyncio.to_thread(postgres.stop)
    go_on.set()
    await asyncio.to_thread(postgres.start)
    assert ((await receipt.outcome()).text, len(model.requests)) == ("ok", 1)


async def test_a_long_outage_is_a_retryable_error_and_then_work_goes_on(postgres, replica, url):
    model = ScriptedModel(Reply("", hold=never()), default="ok")
    session = await (harness := await replica(model, lease=1)).create_session()
    receipt = await session.prompt("go")
    await asyncio.to_thread(postgres.stop)
    try:
        for attempt in (
            receipt.outcome,
            harness.create_session,
            harness.list_sessions,
            session.status,
        ):
            with fails("store.unavailable") as caught:
                await attempt()
            assert caught.value.retryable
    finally:
        await asyncio.to_thread(postgres.start)
    await model.asked(2)
    assert (await receipt.outcome()).text == "ok"
    assert query(url, "SELECT count(*) FROM callboard_sessions") == [(1,)]


async def test_a_host_that_is_draining_can_be_interrupted_from_another(replica):
    leaving = await replica(model := ScriptedModel(Reply("", hold=never())))
    await leaving.create_session(id="s")
    session = await (await replica()).resume_session("s")
    receipt = await session.prompt("go")
    await model.asked()
    await asyncio.gather(leaving.close(drain=600), session.interrupt())
    assert (await receipt.outcome()).kind == "interrupted"


async def test_a_session_that_is_closed_between_owners_is_not_carried_on(replica, url):
    leaving = await replica(model := ScriptedModel(Reply("", hold=never())))
    await (await leaving.create_session(id="s")).prompt("go")
    await model.asked()
    session = await (await replica(model, adopt=False)).resume_session("s")
    await leaving.close()
    assert query(url, "SELECT busy FROM callboard_sessions") == [(True,)]
    await session.close()
    assert query(url, "SELECT busy, owner FROM callboard_sessions") == [(False, None)]


async def test_a_close_that_cannot_reach_the_owner_says_so(postgres, replica):
    owned = await (await replica(ScriptedModel())).create_session(id="s")
    remote = await (await replica(ScriptedModel())).resume_session("s")
    await asyncio.to_thread(postgres.stop)
    try:
        with fails("store.unavailable"):
            await remote.close()
    finally:
        await asyncio.to_thread(postgres.start)
    async with owned.subscribe() as events:
        while not remote._open.address.stopped:
            with suppress(CallboardError):  # until it has reconnected
                await remote.close()
            await asyncio.sleep(0)
        assert [event async for event in events if event.seq] == []


async def test_a_harness_closes_though_the_database_is_silent(cable, replica):
    harness = await replica(via=cable.url, lease=1)
    cable.plugged.clear()
    listing = asyncio.ensure_future(harness.list_sessions())
    await asyncio.sleep(0)
    await harness.close()
    with fails("store.unavailable"):
        await listing
    assert [task for task in asyncio.all_tasks() if "callboard/postgres" in repr(task)] == []
