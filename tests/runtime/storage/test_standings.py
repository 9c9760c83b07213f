"""Finding sessions and their work through the index."""

import asyncio
import errno
import os
import random
import re
import threading

import pytest

from callboard.actors.ports import Copy, Listing, Reopen
from callboard.messages import events
from callboard.storage import jsonl, rows
from callboard.storage.describing import scanned
from callboard.storage.file_store import FileStore
from callboard.storage.migration import migrate
from callboard.threads.pools import Threads
from tests.runtime.storage.logs import DONE, Writer, begun, doomed_host, due, listed, prompt, stored
from tests.support import fails


async def test_sessions_are_found_by_state_words_and_last_activity(stores, monkeypatch):
    store, other = stores(), stores()
    first = await begun(store, "a", prompt("Refund order 42"))
    await stored(store, "b", prompt("Where is my order?"))
    await stored(store, "c", prompt("100% \0 'sure'"), DONE)
    await first.append(events.SessionName(name="Straße"))
    monkeypatch.setattr(rows, "fold", None)
    for reader in (store, other):
        states = [await listed(reader, state=s) for s in ("running", "unfinished", "idle")]
        assert states == ["a", "b", "c"]
        queries = ("ORD", "strass ref", "der", "'sure", " ".join(map(str, range(2_000))))
        assert [await listed(reader, query=q) for q in queries] == ["ba", "a", "", "c", ""]
        assert await listed(reader, order="updated") == "acb"
        assert await listed(reader, order="updated", before="a", query="order") == "b"
    await first.log.close()


async def test_a_scan_finds_what_the_index_does(stores):
    store = stores()
    await stored(store, "a", prompt("one two"))
    await stored(store, "b", prompt("two"), DONE)
    await stored(store, "c")
    for options in ({"state": "idle"}, {"query": "tw"}, {"order": "updated"}):
        for before in (None, "b"):
            listing = Listing(limit=2, before=before, metadata={}, **options)
            assert await scanned(store, listing) == await store.sessions(listing)


async def test_another_host_soon_sees_a_standing_unasked(stores):
    writer, other = await begun(stores(), "s", prompt()), stores()
    while not await listed(other, state="running"):
        pass
    await writer.log.close()


async def test_work_is_due_once_no_host_holds_it(stores, home):
    store = stores()
    assert (await due(store), list(home.iterdir())) == ([], [])
    writer = await begun(store, "s", prompt())
    await stored(store, "idle")
    await stored(store, "theirs", prompt(), agent="another")
    assert await due(store) == await due(stores()) == []
    await writer.log.close()
    assert await due(stores()) == await due(store, excluding={"s": 1}) == [("s", 0, 2)]
    assert await due(store, excluding={"s": 2}) == []


async def test_schedules_are_due_at_their_time_soonest_first(stores):
    store = stores()
    for name, at in (("a", 30.0), ("b", 10.0), ("c", 20.0)):
        await stored(store, name, events.ScheduleCreated(schedule_id="r", text="go", next_at=at))
    assert await due(store, until=25) == [("b", 10, 2), ("c", 20, 2)]
    assert await due(store, until=99, limit=1, excluding={"b": 2}) == [("c", 20, 2)]


async def test_a_killed_hosts_work_is_found_in_its_logs(stores, home):
    store = stores()
    async with doomed_host(home):
        assert await due(store) == []
    assert await due(store) == [("s", 0, 2)]
    assert await listed(store, state="unfinished") == "s"
    assert os.listdir(home / "sessions.hosts") == []


async def test_a_batch_with_no_standing_is_folded(stores):
    writer = await begun(store := stores(), "s")
    await writer.append(prompt(), tells=False)
    assert await listed(store, state="running") == "s"
    await writer.append(DONE, tells=False)
    await writer.log.close()
    assert await due(store) == []


async def test_a_failed_append_is_not_indexed(stores, monkeypatch):
    def sync(fd):
        raise OSError(errno.EIO, "Input/output error")

    writer = await begun(store := stores(), "s", prompt())
    with monkeypatch.context() as patch:
        patch.setattr(jsonl, "sync", sync)
        with pytest.raises(OSError, match="Input/output"):
            await writer.append(DONE)
        await writer.log.close()
    assert await due(store) == [("s", 0, 2)]


async def test_a_log_that_was_changed_by_hand_is_folded_again(stores, home):
    await stored(store := stores(), "s", prompt(), DONE)
    log = home / "sessions/s/log.jsonl"
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:2]))
    assert await listed(store, state="idle") == ""
    assert await due(store) == [("s", 0, 2)]


async def test_a_host_marks_its_sessions_again_in_a_new_index(stores, home):
    writer, other = await begun(store := stores(), "s", prompt()), stores()
    (home / "sessions.db").unlink()
    await listed(other)
    assert await due(store) == await due(other) == []
    await writer.log.close()
    assert await due(other) == [("s", 0, 2)]


async def test_copies_and_migrated_sessions_have_their_standing(stores, tmp_path):
    await stored(store := stores(), "s", prompt(), DONE)
    first = Writer("t").batch(events.SessionCreated(format=2, agent="app"))
    rest = Writer("t").batch()
    await store.copy(
        Copy(source="s", target="t", until=2, first=first, rest=rest, images=[], tasks=[])
    )
    assert await due(store) == [("t", 0, 2)]
    target = FileStore(tmp_path / "sessions", threads := Threads(), fsync=False)
    for name in "st":
        await migrate(store, target, name)
    assert await due(target) == [("t", 0, 2)]
    await target.close()
    await threads.close()


@pytest.mark.parametrize("steps", range(1, 12))
async def test_a_cancelled_open_leaves_no_mark(stores, steps):
    await stored(store := stores(), "s", prompt())
    opening = asyncio.ensure_future(store.open(Reopen(session_id="s", visit=id)))
    for _ in range(steps):
        await asyncio.sleep(0.0002)
    if opening.cancel():
        await asyncio.wait([opening])
    else:
        await opening.result().log.close()
    assert await due(store) == [("s", 0, 2)]


async def test_a_cancelled_open_keeps_its_lock_until_its_mark_is_written(stores, monkeypatch):
    def slow_write(takes, updates):
        loop.call_soon_threadsafe(is_writing.set)
        may_write.wait()
        return write(takes, updates)

    leaving, rival, loop = stores(), stores(), asyncio.get_running_loop()
    await stored(rival, "a")
    is_writing, may_write, write = asyncio.Event(), threading.Event(), leaving._index.write
    monkeypatch.setattr(leaving._index, "write", slow_write)
    opening = asyncio.create_task(leaving.open(Reopen(session_id="a", visit=id)))
    await is_writing.wait()
    opening.cancel()
    try:
        with fails("session.locked"):  # or that mark would replace the rival's, and hide its work
            await rival.open(Reopen(session_id="a", visit=id))
    finally:
        may_write.set()
        await asyncio.wait([opening])


async def test_what_a_deleted_session_said_is_not_left_in_the_index(stores, home):
    store, rng = stores(), random.Random(0)
    writers = await asyncio.gather(*(begun(store, f"s{number}") for number in range(200)))
    for number, writer in rng.sample(list(enumerate(writers)), len(writers)):
        await writer.append(prompt(f"secret{number}x " + "and so on " * rng.randrange(20)))
        await writer.append(events.SessionName(name=f"secret{number}x"))
        await writer.log.close()
    for number in range(0, 200, 2):
        await store.delete(f"s{number}")
    data = b"".join(path.read_bytes() for path in home.glob("sessions.db*"))
    assert {int(n) for n in re.findall(rb"secret(\d+)x", data)} == set(range(1, 200, 2))
