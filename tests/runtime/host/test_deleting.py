"""Deleting in bulk, and the usage that outlives it, on each kind of store."""

import shutil
import time
from datetime import UTC, datetime, timedelta

import pytest

from callboard import Usage, coding_tools, subagent
from callboard.client import Client
from callboard.model import ModelError, ModelInfo, Price
from callboard.server import Grant, start_server
from callboard.storage import folder
from callboard.storage.file_store import FileStore
from callboard.stores import LogStore
from callboard.testing import Reply, ScriptedModel, StoreConformance, call
from callboard.threads.pools import Threads
from tests.support import ROOT, fails, log_of, logged, never, picture, until
from tests.support.postgres import query

PRICED = ModelInfo(provider="p", id="m", input=("text", "image"), cost=Price(input=1e6))
ONE = Usage(input_tokens=1)


class PlainStore:
    """A user's store, which has only what LogStore asks for."""

    def __init__(self, inner):
        for name in ("close", *vars(LogStore)):
            if not name.startswith("_"):
                setattr(self, name, getattr(inner, name))


@pytest.fixture
async def plain_store(tmp_path):
    threads = Threads()
    yield lambda: PlainStore(FileStore(tmp_path / "own/sessions", threads, fsync=False))
    await threads.close()


class TestPlainStore:
    @pytest.fixture
    def make_store(self, plain_store):
        return plain_store

    test_usage = StoreConformance.test_usage_counts_each_request_once_and_outlives_it
    test_deleting = StoreConformance.test_sessions_are_deleted_by_metadata_and_age


def answer(request):
    """Each request costs 1. It makes the call that a prompt names."""
    text = request.messages[-1].text if request.purpose == "turn" else ""
    if text == "fail":
        request.meter.usage = ONE
        return ModelError("refused", "No.")
    calls = {
        "delegate": [call("subagent", prompt="SECRET task")],
        "print": [call("exec_command", cmd="yes SECRET | head -c 200000")],
    }
    return Reply("SECRET", calls=calls.get(text, ()), usage=ONE)


def priced():
    return ScriptedModel(default=answer, info=PRICED)


def files_with(text, root):
    return [path for path in root.rglob("*") if path.is_file() and text in path.read_bytes()]


@pytest.mark.parametrize("kind", ["files", "postgres"])
async def test_all_that_was_stored_goes_and_each_request_still_counts_once(
    kind, host, home, work, url
):
    model, store = priced(), url if kind == "postgres" else None
    harness = await host(model, store=store, tools=[subagent(), *coding_tools()])
    theirs = {"customer": "SECRET name"}
    session = await harness.create_session(work_dir=work, metadata=theirs, auto_name=True)
    await session.run("SECRET " * 50, images=[picture()], files=[b"SECRET file"])
    await logged(harness, session.id, "session.name")
    assert (await harness.usage()).cost == 2
    for text in ("delegate", "print", "fail"):
        await (await session.prompt(text)).outcome()
    await session.compact()
    await (await (await session.fork()).fork()).run("more")
    asked = len(model.requests)
    kept = await harness.create_session(id="kept", work_dir=work, metadata={"customer": "b"})
    await (await kept.prompt("fail")).outcome()
    before = await harness.usage(metadata=theirs)
    assert (before.cost, before.usage.input_tokens) == (asked, asked)
    assert list(home.glob("sessions/*/output/*"))

    assert await harness.delete_sessions(metadata=theirs) == 4
    assert [info.id for info in await harness.list_sessions()] == ["kept"]
    assert await harness.usage(metadata=theirs) == before
    assert files_with(b"SECRET", home) == []
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    for (table,) in query(url, tables):
        assert "SECRET" not in str(query(url, f"SELECT * FROM {table}")), table
    await harness.close()
    for path in home.glob("sessions.db*"):
        path.unlink()
    assert (await (await host(store=store)).usage()).cost == asked + 1


async def test_age_is_since_the_last_event_and_a_subagent_goes_with_its_parent(host):
    model = priced()
    harness = await host(model, tools=[subagent()])
    old, used = [await harness.create_session(id=name) for name in ("old", "used")]
    for session in (old, used):
        await session.run("delegate")
    busy = ScriptedModel(Reply(hold=never()))
    await (await harness.create_session(id="busy", model=busy)).prompt("Work.")
    await busy.asked()
    cutoff = datetime.now(UTC)
    await used.run("more")
    assert await harness.delete_sessions(older_than=timedelta(days=1)) == 0
    assert await harness.delete_sessions(older_than=cutoff) == 2
    assert sorted(info.parent or info.id for info in await harness.list_sessions()) == [
        "busy",
        "used",
        "used",
    ]


async def test_age_spares_a_session_with_a_schedule_but_erasure_does_not(host):
    harness = await host()
    for name in ("due", "called-off"):
        session = await harness.create_session(id=name, metadata={"customer": "7"})
        schedule = await session.schedule("Renew the contract.", after=365 * 86_400)
    await session.cancel_schedule(schedule.id)
    assert await harness.delete_sessions(older_than=datetime.now(UTC)) == 1
    assert [info.id for info in await harness.list_sessions()] == ["due"]
    assert await harness.delete_sessions(metadata={"customer": "7"}) == 1


async def test_bad_filters_delete_nothing(host):
    harness = await host()
    await harness.create_session()
    for filters in (
        {},
        {"metadata": {}},
        *({"older_than": age} for age in (-1, True, "30d", float("nan"), datetime.now())),
    ):
        with fails("argument.invalid", "older_than"):
            await harness.delete_sessions(**filters)
    with fails("argument.invalid", "since.*time zone"):
        await harness.usage(since=datetime.now())
    assert len(await harness.list_sessions()) == 1


async def test_a_session_that_another_process_holds_does_not_stop_the_rest(host):
    one, other = await host(ScriptedModel()), await host()
    await one.create_session(id="held", metadata={"a": 1})
    await other.create_session(id="free", metadata={"a": 1})
    with fails("session.locked", "Deleted 1, but not 1. Session held"):
        await other.delete_sessions(metadata={"a": 1})


@pytest.mark.parametrize("step", ["delete", "clear_scratch"])
async def test_a_deletion_that_is_cut_miscounts_nothing_and_can_be_finished(
    step, host, home, monkeypatch
):
    def cut(*_, **__):
        raise OSError(5, "Input/output error")

    harness = await host(priced())
    (home / "usage.jsonl").write_text('{"id":"torn')
    await (await harness.create_session(id="s", metadata={"a": 1})).run("one")
    with monkeypatch.context() as patch, fails("log.unavailable"):
        patch.setattr(folder, step, cut)
        await harness.delete_session("s")
    assert (await harness.usage()).cost == 1
    await (await harness.create_session(id="s", metadata={"a": 1}, exist_ok=True)).run("two")
    assert (await harness.usage()).cost == 2
    await harness.delete_sessions(metadata={"a": 1})
    assert ((await harness.usage()).cost, files_with(b"SECRET", home)) == (2, [])


async def test_a_log_that_cannot_be_read_is_reported_and_not_passed_over(host, home):
    harness = await host(ScriptedModel())
    await harness.create_session(id="good", metadata={"tenant": "a"})
    log_of(home).parent.mkdir()
    log_of(home).write_bytes(b"not a record\n")
    with fails("log.damaged", "Deleted 1, but not 1. Session s may match"):
        await harness.delete_sessions(metadata={"tenant": "a"})
    await harness.delete_session("s")
    assert await harness.delete_sessions(metadata={"tenant": "a"}) == 0


async def test_a_log_of_format_1_is_counted(host, home):
    log_of(home).parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests/fixtures/format-1.jsonl", log_of(home))
    harness = await host()
    requests = [e for e in await harness.read_history("s") if e.type == "model.request-completed"]
    expected = sum((event.payload.usage for event in requests), Usage())
    assert (await harness.usage()).usage == expected != Usage()


async def test_a_tenant_counts_and_deletes_only_its_own(host, work):
    async def authorize(access):
        if (access.action, access.session_id) == ("delete", "north-on-hold"):
            return False
        return Grant(metadata={"tenant": "north"})

    harness = await host(priced())
    for name in ("north", "north-on-hold", "south"):
        metadata = {"tenant": name[:5], "plan": "free"}
        await (await harness.create_session(id=name, metadata=metadata)).run("one")
    server = await start_server(harness, work_roots=[work], services={"auth": authorize})
    async with server, Client(server.address) as north:
        for method in (north.usage, north.delete_sessions):
            with fails("auth.forbidden"):
                await method(metadata={"tenant": "south"})
        with fails("argument.invalid", "which sessions"):
            await north.delete_sessions()
        assert await north.delete_sessions(older_than=timedelta(days=1)) == 0
        assert (
            await north.delete_sessions(metadata={"plan": "free"}, older_than=datetime.now(UTC))
            == 1
        )
        assert (await north.usage(until=time.time())).cost == 2
        assert (await north.usage(since=datetime.now(UTC))).cost == 0
        assert {info.id for info in await harness.list_sessions()} == {"north-on-hold", "south"}


async def test_a_title_counts_even_if_it_is_not_used(host):
    async def slow_title(request):
        if request.purpose != "name":
            return "ok"
        request.meter.usage = ONE
        await release.wait()
        return Reply("A title", usage=ONE)

    harness = await host(model := ScriptedModel(default=slow_title, info=PRICED), auto_name=True)
    for number, ending in enumerate(("renamed", "closed"), 1):
        release, session = never(), await harness.create_session()
        await session.run("Hello.")
        await model.asked(2 * number)
        if ending == "renamed":
            await session.set_name("Mine")
            async with session.subscribe() as events:
                release.set()
                assert (await until(events, "session.name"))[-1].payload.name == "Mine"
        await session.close()
        assert (await harness.usage()).cost == number
