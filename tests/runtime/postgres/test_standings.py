"""The standings in the database: after an upgrade, beside hosts of schema 1, and under load."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from callboard import tool
from callboard.actors.ports import DueQuery
from callboard.actors.state.session_state import REPLICAS
from callboard.postgres import PostgresStore, statements
from callboard.stores import Batch, Create, Listing, Reopen
from callboard.testing import ScriptedModel
from tests.support import ROOT, echo, picture
from tests.support.postgres import query

STATES = {
    "idle": "idle",
    "forked": "idle",
    "failed": "failed",
    "busy": "unfinished",
    "parked": "unfinished",
    "waiting": "waiting",
    "parked-waiting": "waiting",
}
EVENTS = "SELECT session, seq, line FROM callboard_events ORDER BY session, seq"


@pytest.fixture
def schema_1(url):
    query(url, (ROOT / "tests/fixtures/schema-1.sql").read_text())


@pytest.fixture
async def store(url):
    async with AsyncExitStack() as stack:

        def make():
            stack.push_async_callback((made := PostgresStore(url)).close)
            return made

        yield make


async def due(store, *carriers, limit=100):
    asked = DueQuery(carriers=carriers or [REPLICAS], until=1e10, excluding={}, limit=limit)
    return [found.session_id for found in await store.due(asked)]


async def refolded(*stores):
    await asyncio.gather(*map(due, stores))
    await asyncio.gather(*(each._refolder._worker.wait() for each in stores))


async def states(store, **filters):
    listing = Listing(limit=1_000, before=None, metadata={}, **filters)
    return {info.id: info.state for info in await store.sessions(listing)}


def line(seq, kind, /, **payload):
    return json.dumps({"seq": seq, "ts": 1.0, "turn_id": None, "type": kind, "payload": payload})


def append_as_schema_1(url, session_id, kind, /, *, busy, **payload):
    update = "UPDATE callboard_sessions SET last_seq = last_seq + 1, busy = %s WHERE id = %s"
    [(key, seq)] = query(url, f"{update} RETURNING key, last_seq", busy, session_id)
    insert = "INSERT INTO callboard_events VALUES (%s, %s, %s)"
    query(url, insert, key, seq, line(seq, kind, **payload))


async def imported(store, session_id, **settings):
    lines = [
        line(1, "session.created", format=2, **settings),
        line(2, "prompt.queued", prompt_id="p", kind="follow_up", text="go"),
    ]
    batch = Batch(lines=[f"{text}\n".encode() for text in lines], last_seq=2)
    await (await store.create(Create(session_id=session_id, batch=batch))).log.close()


async def test_schema_1_opens_whole(schema_1, url, replica):
    before = query(url, EVENTS)
    model = ScriptedModel(default="ok")
    tools = [tool(echo, needs_approval=True)]
    harness = await replica(model, adopt=False, tools=tools, permission="ask")
    infos = {info.id: info for info in await harness.list_sessions(metadata={"tenant": "acme"})}
    assert {key: info.state for key, info in infos.items()} == STATES
    fork = infos["forked"]
    assert (fork.name, fork.preview, fork.forked_from) == (
        "Colours",
        "Describe this picture",
        "idle",
    )
    assert sum([len(await harness.read_history(key)) for key in infos]) == len(before)
    assert query(url, EVENTS) == before
    await (await harness.resume_session("forked")).run("again")
    request = model.requests[0]
    assert await request.read_image(request.messages[0].images[0]) == picture()
    waiting = await harness.resume_session("waiting")
    [approval] = (await waiting.status()).pending_approvals
    await waiting.resolve_approval(approval.tool_use_id, True)
    assert (await waiting.outcome("first")).text == "ok"
    assert (await (await harness.resume_session("busy")).outcome("first")).text == "ok"


@pytest.mark.parametrize("state", sorted({*STATES.values(), "running"}))
async def test_the_first_listing_of_schema_1_is_right(schema_1, store, state):
    assert await states(store(), state=state) == {k: v for k, v in STATES.items() if v == state}


async def test_the_subagents_of_schema_1_are_listed_under_their_parent(schema_1, store, url):
    adopt = """UPDATE callboard_events SET line = replace(line, '"format":1', %s) WHERE seq = 1
    AND session = (SELECT key FROM callboard_sessions WHERE id = 'failed')"""
    query(url, "UPDATE callboard_events SET line = replace(line, ',\"parent\":null', '')")
    query(url, adopt, '"format":1,"parent":"idle"')
    started = {"tool_use_id": "c", "session_id": "failed"}
    append_as_schema_1(url, "idle", "subagent.started", busy=False, **started)
    one = store()
    assert await states(one, parent="idle") == {"failed": "failed"}
    assert await states(one, agent="support") == {}
    infos = await one.sessions(Listing(limit=100, before=None, metadata={}))
    assert [info.id for info in infos if info.has_subagents] == ["idle"]


async def test_work_in_schema_1_becomes_due_unless_it_was_parked(schema_1, store, url):
    await refolded(one := store(), store(), store())
    assert await due(one) == ["busy", "waiting"]
    assert query(url, "SELECT id FROM callboard_sessions WHERE refold_rank IS NOT NULL") == []


async def test_an_append_by_a_host_of_schema_1_makes_the_standing_unknown(schema_1, store, url):
    await refolded(one := store())
    prompt = {"prompt_id": "p", "kind": "follow_up", "text": "more"}
    append_as_schema_1(url, "failed", "prompt.queued", busy=True, **prompt)
    append_as_schema_1(url, "idle", "session.name", busy=False, name="Shapes")
    assert await states(one, query="shapes") == {"idle": "idle"}
    assert await states(one, state="failed") == {}
    assert "failed" in await due(one)


async def test_a_refold_that_an_append_overtakes_is_not_stored(schema_1, store, url):
    async def overtaken(page):
        async for lines in pages(page):
            yield lines
        if page.session_id == "idle":
            append_as_schema_1(url, "idle", "session.name", busy=False, name="Shapes")

    one = store()
    pages, one._refolder._pages = one._refolder._pages, overtaken
    await refolded(one)
    assert await states(store(), query="shapes") == {"idle": "idle"}


async def test_a_log_that_cannot_be_read_holds_up_no_other(schema_1, store, url, caplog):
    append_as_schema_1(url, "idle", "session.created", busy=False, format=99, upgraded_from=1)
    query(url, "UPDATE callboard_events SET line = 'torn' WHERE session = 3 AND seq = 5")
    for each in [one := store()] * 2:
        await refolded(each)
    assert await states(one) == {key: state for key, state in STATES.items() if key != "idle"}
    assert caplog.text.count("Cannot read session idle") == 1


async def test_a_log_that_was_upgraded_is_listed(schema_1, store, url):
    append_as_schema_1(url, "idle", "session.created", busy=False, format=2, upgraded_from=1)
    [info] = await store().sessions(Listing(limit=1, before="forked", metadata={"tenant": "acme"}))
    assert (info.id, info.name, info.work_dir) == ("idle", "Colours", "/tmp")


async def test_imported_work_is_due_if_it_has_an_agent_and_is_not_parked(store):
    one = store()
    await imported(one, "no-agent")
    for name in ("due", "parked", "closed"):
        await imported(one, name, agent="a")
    assert await one.join_cluster().park("parked")
    opened = await one.open(Reopen(session_id="closed", visit=bool))
    opened.lease.park()
    await opened.log.close()
    await refolded(one)
    assert await due(one, "a", REPLICAS) == ["due"]


async def test_parking_leaves_a_deadline_alone(schema_1, store):
    await refolded(one := store())
    for name in ("busy", "waiting"):
        assert await one.join_cluster().park(name)
    assert await due(one) == ["waiting"]


async def test_a_claim_with_no_append_leaves_the_row_as_it_was(schema_1, store, url):
    await refolded(one := store())
    rows = "SELECT to_jsonb(s) - 'token' FROM callboard_sessions s ORDER BY key"
    before = query(url, rows)
    for name in STATES:
        opened = await one.open(Reopen(session_id=name, visit=bool))
        assert opened.lease.inherits_work == (name == "busy")
        await opened.log.close()
    assert query(url, rows) == before


async def test_the_sessions_of_a_host_that_is_reaped_are_due(schema_1, store, url):
    await refolded(one := store())
    await store().open(Reopen(session_id="busy", visit=bool))
    assert (await due(one), await states(one, state="running")) == (
        ["waiting"],
        {"busy": "running"},
    )
    query(url, "DELETE FROM callboard_hosts")
    assert (await due(one), await states(one, state="running")) == (["busy", "waiting"], {})


async def test_hosts_share_out_many_sessions(store):
    one, other = store(), store()
    await asyncio.gather(*(imported(one, f"s{number}", agent="a") for number in range(120)))
    await refolded(one, other)
    await refolded(one)
    assert len(await due(one, "a", limit=200)) == 120
    assert await due(one, "a", limit=20) != await due(other, "a", limit=20)


async def test_turns_change_no_indexed_column(replica, url):
    session = await (await replica(ScriptedModel(default="ok"))).create_session()
    await session.run("first")
    entries = """
        SELECT tuple_count + dead_tuple_count FROM public.pgstattuple('callboard_sessions_pkey')
    """
    query(url, "CREATE EXTENSION IF NOT EXISTS pgstattuple SCHEMA public")
    before = query(url, entries), query(url, "SELECT ctid FROM callboard_labels")
    for _ in range(5):
        await session.run("more")
    assert (query(url, entries), query(url, "SELECT ctid FROM callboard_labels")) == before


async def test_looking_for_due_sessions_reads_few_pages(store, url):
    await due(store())
    fill = """
        INSERT INTO callboard_sessions
            (id, created_at, tags, last_seq, standing_seq, carrier, busy, wake_at)
        SELECT n, n, '{}', 1, 1, chr(97 + n % 2), n % 2 = 1, 2e10
        FROM generate_series(1, 20000) AS n
    """
    query(url, f"{fill}; ANALYZE callboard_sessions")
    values = {"carriers": "'{a}'", "until": 1e10, "excluding": "'{}'", "pool": 1000, "limit": 64}
    [([plan],)] = query(url, f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statements.DUE % values}")
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 20
