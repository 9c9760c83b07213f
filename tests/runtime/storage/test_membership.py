"""Hosts on one machine that share a home."""

import asyncio
import os
from contextlib import asynccontextmanager

from callboard.messages import events
from callboard.messages.letters import Follow, Line, News
from callboard.storage import jsonl, presence
from tests.runtime.storage.logs import begun, doomed_host, due, prompt, stored


@asynccontextmanager
async def joined(store):
    member, letters = store.join_cluster(), asyncio.Queue()
    await member.join()
    [duty] = member.duties(letters.put_nowait, lambda: None)
    task = asyncio.create_task(duty)
    try:
        yield member, letters
    finally:
        task.cancel()
        await asyncio.wait([task])
        await member.close()


async def test_letters_go_both_ways_in_order(stores, home):
    writer = await begun(store := stores(), "s")
    async with joined(store) as (owner, at_owner), joined(stores()) as (other, at_other):
        holders = await other.holders(["s", "missing", "../s"])
        token = owner.token("s")
        assert holders == {"s": (owner.address, token, 1)}
        other.send("a-host-that-has-gone", follow := Follow("s", token, other.address))
        other.send(owner.address, follow)
        assert await at_owner.get() == follow
        news = [News("s", token, n, [Line(n, 0, True, b"\n\0" * 4**n)]) for n in range(11)]
        for letter in news:
            owner.send(other.address, letter)
            await asyncio.sleep(0)
        assert [await at_other.get() for _ in news] == news
        assert {path.stat().st_size for path in (home / "sessions.hosts").iterdir()} == {0}
        await writer.log.close()
        assert (owner.token("s"), await other.holders(["s"])) == (None, {"s": (None, 0, 1)})


async def test_a_letter_that_was_cut_short_spoils_no_other(stores, home):
    writer = await begun(store := stores(), "s")
    async with joined(store) as (owner, letters), joined(stores()) as (other, _):
        (home / f"sessions.hosts/{owner.address}.mail").write_bytes(b"\nkYSkdHl")
        other.send(owner.address, follow := Follow("s", 1, other.address))
        assert await letters.get() == follow
    await writer.log.close()


async def test_a_mailbox_that_nobody_empties_stops_growing(stores, home, monkeypatch):
    monkeypatch.setattr(presence, "MAX_MAIL", 100)
    writer = await begun(store := stores(), "s")
    address, other = store.join_cluster().address, stores().join_cluster()
    for _ in range(20):
        other.send(address, Follow("s", 1, other.address))
        await other.close()
    assert 100 <= (home / f"sessions.hosts/{address}.mail").stat().st_size < 300
    await writer.log.close()


async def test_a_holder_is_known_until_it_is_killed(stores, home):
    member = (store := stores()).join_cluster()
    async with doomed_host(home):
        [(address, token, last_seq)] = (await member.holders(["s"])).values()
        assert (bool(address), last_seq, await member.park("s")) == (True, 2, False)
    assert await member.holders(["s"]) == {"s": (None, token, 2)}
    assert await member.park("s")
    assert (await member.holders(["s"]), await due(store)) == ({"s": (None, 0, 2)}, [])


async def test_a_logs_end_is_synced_once_and_then_remembered(stores, home, monkeypatch):
    await stored(store := stores(), "s", prompt(), events.ModelText(text="x" * 100_000))
    with (log := home / "sessions/s/log.jsonl").open("ab") as file:
        file.write(b'{"seq":4,"ts":1.0,"type":"later.kind"}\n{"seq":5,"ts')
    member, synced = store.join_cluster(), []
    monkeypatch.setattr(jsonl, "sync", lambda fd: synced.append(os.fstat(fd).st_ino))
    for _ in range(2):
        assert (await member.holders(["s"]))["s"].last_seq == 4
    assert synced.count(log.stat().st_ino) == 1


async def test_a_host_that_has_done_nothing_touches_nothing(stores, home):
    async with joined(stores()) as (member, _):
        assert (await member.holders(["s"]), await member.park("s")) == ({}, False)
    assert os.listdir(home) == []


async def test_closing_leaves_nothing_open(stores, home):
    before = len(os.listdir("/dev/fd")), asyncio.all_tasks()
    async with joined(store := stores()):
        await stored(store, "s", prompt())
    await store.close()
    assert (len(os.listdir("/dev/fd")), asyncio.all_tasks()) == before
    assert os.listdir(home / "sessions.hosts") == []
