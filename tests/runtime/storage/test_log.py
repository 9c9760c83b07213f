import errno
import itertools
import json
import os
import stat

import pytest

from callboard.testing import ScriptedModel, call
from tests.support import echo, fails, log_of, payloads, prompts, types


@pytest.fixture
async def log(scripted, home):
    session, _ = await scripted("ok")
    await session.run("first")
    await session.close()
    return log_of(home)


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def test_a_log_is_numbered_json_lines_that_only_its_owner_reads(log):
    assert all(list(r) == ["seq", "ts", "turn_id", "type", "payload"] for r in records(log))
    assert [record["seq"] for record in records(log)] == list(range(1, 9))
    assert records(log)[0]["payload"]["format"] == 2
    assert [stat.S_IMODE(path.stat().st_mode) for path in (log, log.parent)] == [0o600, 0o700]


@pytest.mark.parametrize("durability", ["fsync", "os"])
async def test_a_turn_syncs_at_its_three_points(scripted, home, monkeypatch, durability):
    session, _ = await scripted(call("echo", text="x"), "ok", tools=[echo], durability=durability)
    synced = []
    monkeypatch.setattr("callboard.actors.pending_writes.COMMIT_DELAY", 60)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(records(log_of(home))[-1]["type"]))
    await session.run("go")
    expected = ["message.append", "tool.started", "turn.ended"]
    assert synced == (expected if durability == "fsync" else [])


@pytest.mark.parametrize("tail", [b'{"t":"\xe2', b"\0" * 4096, b"garbage\nmore\n", b'{"seq":9}\n'])
async def test_a_damaged_tail_is_saved_cut_and_reported(log, scripted, tail):
    log.write_bytes(log.read_bytes() + tail)
    session, model = await scripted("ok")
    await session.run("second")
    [repair] = payloads(await session.history(), "log.repaired")
    assert (log.parent / repair.saved_as).read_bytes() == tail
    assert [record["seq"] for record in records(log)] == list(range(1, 17))
    assert prompts(model.requests[0]) == ["first", "second"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.rstrip(b"\n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n\n", 3),
    ],
)
async def test_a_log_saved_by_an_editor_loses_nothing(log, scripted, resave):
    log.write_bytes(resave(log.read_bytes()))
    session, _ = await scripted("ok")
    await session.run("second")
    assert [event.seq for event in await session.history()] == list(range(1, 16))


DAMAGE = {  # what stands in place of the fifth line and its neighbours, and what is no record
    "noise": lambda a, b, c: (a + b"\xff\xfe\n" + c, b"\xff\xfe\n"),
    "torn and fused": lambda a, b, c: (a + b[:30] + c, b[:30]),
    "a hole": lambda a, b, c: (a + bytes(len(b)) + c, bytes(len(b))),
    "a hole from a line's end": lambda a, b, c: (a[:-1] + bytes(99) + c, bytes(99)),
    "written twice": lambda a, b, c: (a + a + c, a),
    "gone": lambda a, b, c: (a + c, b""),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_in_the_middle_costs_only_that_line(log, host, damage):
    lines = log.read_bytes().splitlines(keepends=True)
    stretch, unreadable = DAMAGE[damage](*lines[3:6])
    log.write_bytes(b"".join([*lines[:3], stretch, *lines[6:]]))
    harness = await host(ScriptedModel())
    assert [event.seq for event in await harness.read_history("s")] == [1, 2, 3, 4, 6, 7, 8]
    for _ in range(2):  # it is reported once
        await (await harness.resume_session("s")).close()
        assert log.read_bytes().splitlines(keepends=True)[:-1] == lines[:4] + lines[5:]
    [repair] = payloads(await harness.read_history("s"), "log.repaired")
    assert (repair.lost_events, repair.dropped_bytes) == (1, len(unreadable))
    assert (log.parent / repair.saved_as).read_bytes() == unreadable


async def test_a_repaired_log_is_still_locked(log, host):
    log.write_bytes(log.read_bytes() + b"torn")
    await (await host(ScriptedModel())).resume_session("s")
    with fails("session.locked"):
        await (await host()).resume_session("s")


@pytest.mark.parametrize("syncs", [0, 2])
async def test_a_repair_on_a_full_disk_leaves_the_log_as_it_was(log, host, monkeypatch, syncs):
    log.write_bytes(damaged := log.read_bytes() + b"torn")
    harness, room = await host(), iter(range(syncs))

    def sync(fd):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, fails("log.unavailable", "No space left"):
        patch.setattr("callboard.storage.jsonl.sync", sync)
        await harness.resume_session("s")
    assert (log.read_bytes(), list(log.parent.iterdir())) == (damaged, [log])
    assert types(await (await harness.resume_session("s")).history())[-1] == "log.repaired"


async def test_unknown_types_and_fields_are_skipped(log, scripted):
    future = {"seq": 9, "ts": 0, "turn_id": None, "type": "from.the.future", "payload": {}}
    data = log.read_bytes().replace(b'"payload":{"', b'"new":1,"payload":{"extra":[],"')
    log.write_bytes(data + json.dumps(future).encode() + b"\n")
    session, _ = await scripted("ok")
    await session.run("second")
    assert [event.seq for event in await session.history(after=7, limit=2)] == [8, 10]


async def test_a_newer_format_is_refused_untouched(log, host):
    log.write_bytes(data := log.read_bytes().replace(b'"format":2', b'"format":3') + b"torn")
    harness = await host()
    for attempt in (harness.resume_session("s"), harness.read_history("s", after=3)):
        with fails("log.newer_format", "format 3"):
            await attempt
    assert log.read_bytes() == data


async def test_a_second_writer_is_refused_while_readers_work(log, host):
    first, second = await host(ScriptedModel()), await host()
    session = await first.resume_session("s")
    for attempt in (second.resume_session, second.delete_session):
        with fails("session.locked"):
            await attempt("s")
    assert await second.read_history("s") == await session.history()
    assert [info.id for info in await second.list_sessions()] == ["s"]
    await session.close()
    assert (await second.resume_session("s")).id == "s"


async def test_every_page_of_history_is_a_slice_of_the_whole(scripted):
    session, _ = await scripted(default="é" * 300)
    for number in range(4):
        await session.run("x" * 10**number)
    whole = await session.history()
    for after in range(len(whole) + 2):
        assert await session.history(after=after, limit=3) == whole[after : after + 3]


@pytest.mark.parametrize("kept", list(itertools.product((True, False), repeat=3)), ids=str)
async def test_a_prompt_sent_again_after_a_power_loss_is_delivered_once(log, host, kept):
    """Its three lines share one sync, and the disk may have kept any of them."""
    created, *unsynced = log.read_bytes().splitlines(keepends=True)[:4]
    prompt_id = records(log)[1]["payload"]["prompt_id"]
    lines = (line if keep else bytes(len(line)) for line, keep in zip(unsynced, kept, strict=True))
    log.write_bytes(created + b"".join(lines))
    session = await (await host(ScriptedModel(default="ok"))).resume_session("s")
    await session.run("first", prompt_id=prompt_id)
    assert [p.text for p in payloads(await session.history(), "message.append")] == ["first"]


async def test_a_log_whose_creation_was_cut_can_be_created_again(log, host):
    log.write_bytes(log.read_bytes()[:20])
    harness = await host()
    assert await harness.list_sessions() == []
    assert types(await (await harness.create_session(id="s")).history()) == ["session.created"]


async def test_a_full_disk_acknowledges_nothing_and_leaves_the_log_whole(log, host, monkeypatch):
    harness = await host(model := ScriptedModel("ok"))
    session = await harness.resume_session("s")
    before, write = log.read_bytes(), os.write

    def short_then_full(fd, data):
        if log.read_bytes() != before:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[:10])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", short_then_full)
        with fails("log.write_failed", "No space left"):
            await session.prompt("lost, and said so")
    assert (log.read_bytes(), model.requests) == (before, [])
    await session.run("second")
    assert prompts(model.requests[0]) == ["first", "second"]
