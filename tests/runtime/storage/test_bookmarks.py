"""A bookmark saves a load work, and changes nothing else."""

import os
import pickle
import shutil
import sys
import threading
import zlib

import anyio
import psycopg
import pytest

from callboard import Harness
from callboard.actors.session.messages import Purpose
from callboard.actors.state.fold import Fold
from callboard.api.session import handle
from callboard.host.stored import StoredSession
from callboard.storage import bookmarks, jsonl, pickling, rows, scan
from callboard.storage.records import records
from callboard.storage.scan import Scan
from callboard.testing import ScriptedModel
from tests.support import ROOT, fails, prompts, types
from tests.support.folds import difference
from tests.support.postgres import query

TURNS = 6
PROMPTS = [f"secret {number}" for number in range(TURNS)]


@pytest.fixture(autouse=True)
def folded(monkeypatch):
    """The `seq` of each event that is folded. A log of a few turns counts as long."""
    seen, apply = [], Fold.apply
    monkeypatch.setattr(Fold, "apply", lambda fold, e: (seen.append(e.seq), apply(fold, e)))
    monkeypatch.setattr(bookmarks, "LONG", 20)
    monkeypatch.setattr(bookmarks, "FEW", 1)
    monkeypatch.setattr("callboard.host.bookmarking.PATIENCE", 30)
    return seen


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request):
    return request.getfixturevalue("url") if request.param == "postgres" else None


def harness_on(store=None, model=None):
    model = model or ScriptedModel(default="ok")
    return Harness(store=store, model=model, auto_name=False, durability="os", snapshots=False)


async def make_long(store=None, texts=PROMPTS):
    async with harness_on(store) as harness:
        session = await harness.create_session(id="s", metadata={"tenant": "north"})
        for number, text in enumerate(texts):
            await session.run(text, prompt_id=f"p{number}")
        return await session.status()


async def what_the_model_has(store=None, session_id="s"):
    async with harness_on(store, model := ScriptedModel(default="ok")) as harness:
        await (await harness.resume_session(session_id)).run("next")
    return prompts(model.requests[0])[:-1]


async def test_resumes_reads_and_forks_begin_at_the_bookmark(store, folded):
    status = await make_long(store)
    folded.clear()
    async with harness_on(store, model := ScriptedModel(default="ok")) as harness:
        config = await harness._registry.config("s", {})
        read = handle(await harness._registry.resume(config, Purpose.READ))
        assert await read.status() == status
        await read.close()
        with fails("session.conflict", "other metadata"):
            await harness.create_session(id="s", metadata={"tenant": "south"}, exist_ok=True)
        session = await harness.resume_session("s")
        assert (await session.run("again", prompt_id="p0")).text == "ok"
        assert not model.requests
        assert min(folded, default=99) > 20
        await (fork := await session.fork()).run("next")
        assert folded.count(2) == 1  # by the fork's own load
        assert prompts(model.requests[0]) == [*PROMPTS, "next"]
        assert types(await fork.history()).count("turn.ended") == TURNS + 1
        early = await session.fork(at=8)
        assert (await early.status()).message_count == 2

        # Subscribers that are behind the bookmark still get all that they have missed.
        await (stored := StoredSession(config, Purpose.READ, published=3)).read(10**6)
        assert stored.fold.skipped > 20
        assert [event for event, _ in stored.missed.events] == (await session.history())[3:]


async def test_a_live_sessions_bookmark_follows_it_and_shrinks_at_a_compaction(store):
    async def summarize(request):
        return "a note"

    async def bookmark():
        await harness._host.bookmarker._worker.wait()
        return await harness._host.store.fold("s", 10**6)

    async with harness_on(store) as harness:
        session = await harness.create_session(id="s", summarizer=summarize)
        await session.run("short")
        assert harness._host.bookmarker._worker._task is None
        for text in PROMPTS:
            await session.run(text * 3_000)
        assert (await bookmark()).skipped >= 20
        await session.compact()
        await session.close()
        fold = await bookmark()
        assert fold.skipped == fold.last_seq
        assert fold.bookmarked.messages < TURNS


def overwrite(path, old, new):
    """In place. A clock that ticks seldom may give the first try no new time of change."""
    before, data = path.stat().st_ctime_ns, path.read_bytes().replace(old, new)
    while path.stat().st_ctime_ns == before:
        path.write_bytes(data)


async def test_a_bookmark_that_does_not_fit_is_passed_over(home, monkeypatch):
    folder, backup = home / "sessions/s", home.parent / "backup"
    log, mark = folder / "log.jsonl", folder / "bookmark"
    await make_long(texts=[text.upper() for text in PROMPTS])
    of_the_deleted = mark.read_bytes()
    async with harness_on() as harness:
        await harness.delete_session("s")
    assert not [path for path in home.rglob("*") if path.is_file() and "bookmark" in path.name]
    await make_long()
    assert mark.stat().st_mode == log.stat().st_mode
    shutil.copytree(folder, backup)
    good, lines = mark.read_bytes(), log.read_bytes().splitlines(keepends=True)
    two_turns = b"".join(lines[: [n for n, x in enumerate(lines) if b"turn.ended" in x][1] + 1])
    redacted = [text.replace("secret", "------") for text in PROMPTS]
    for spoil, expected in (
        (mark.unlink, PROMPTS),
        (lambda: mark.write_bytes(good[:-1]), PROMPTS),
        (lambda: mark.write_bytes(good.replace(b"secret", b"SECRET")), PROMPTS),
        (lambda: mark.write_bytes(of_the_deleted), PROMPTS),
        (lambda: overwrite(log, b"secret", b"------"), redacted),
        (lambda: log.write_bytes(two_turns), PROMPTS[:2]),
        (lambda: monkeypatch.setattr(bookmarks, "VERSION", bytes(16)), PROMPTS),
    ):
        shutil.copytree(backup, folder, dirs_exist_ok=True)
        assert jsonl.fold(
            folder, 10**6, None, threading.Event(), fsync=False
        ).skipped  # which stamps it
        spoil()
        assert await what_the_model_has() == expected
        assert mark.read_bytes() != good if mark.exists() else expected == PROMPTS[:2]

    shutil.copytree(folder, home / "sessions/copy")
    async with harness_on() as harness:
        assert (await (await harness.resume_session("copy")).status()).session_id == "copy"
    overwrite(log, lines[10], bytes(len(lines[10])))
    async with harness_on() as harness:
        assert (await (await harness.resume_session("s")).history())[-1].payload.lost_events == 1


async def test_only_a_log_that_may_have_changed_is_checked(home, monkeypatch):
    await make_long()
    folder, checks, check = home / "sessions/s", [], Scan._checksum_of
    monkeypatch.setattr(Scan, "_checksum_of", lambda *args: checks.append(1) or check(*args))
    await what_the_model_has()
    await what_the_model_has()
    assert not checks
    overwrite(folder / "log.jsonl", b"", b"")  # as after a kill
    row = rows.fold(folder, fsync=False)
    assert len(checks) == 1
    assert jsonl.fold(folder, 10**6, None, threading.Event(), fsync=False).skipped
    assert len(checks) == 1
    (folder / "bookmark").unlink()
    assert rows.fold(folder, fsync=False) == row


def replace(path, old, new):
    """As `sed -i` does. The old file and the new get the same time of change."""
    (edited := path.with_name("edited")).write_bytes(path.read_bytes().replace(old, new))
    edited.replace(path)


@pytest.mark.parametrize(("edit", "more"), [(replace, []), (overwrite, []), (overwrite, ["more"])])
async def test_a_log_that_is_edited_while_it_is_held_is_checked(home, edit, more):
    await make_long()
    async with harness_on() as harness:
        session = await harness.resume_session("s")
        edit(home / "sessions/s/log.jsonl", b"secret", b"------")
        for text in more:
            await session.run(text)
    redacted = [text.replace("secret", "------") for text in PROMPTS]
    assert await what_the_model_has() == [*redacted, *more]


@pytest.mark.parametrize("kept", [0, 1], ids=["made again", "cut short"])
async def test_text_that_has_left_the_log_leaves_the_folder(home, kept):
    await make_long()
    log = (folder := home / "sessions/s") / "log.jsonl"
    shutil.copy(folder / "bookmark", folder / scan.DRAFT)  # as a kill may leave it
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:kept]))
    async with harness_on() as harness:
        await (harness.resume_session("s") if kept else harness.create_session(id="s"))
    assert os.listdir(folder) == ["log.jsonl"]


async def test_no_bookmark_ends_within_a_damaged_line(home):
    await make_long()
    log = (folder := home / "sessions/s") / "log.jsonl"
    (folder / "bookmark").unlink()
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([*lines[:29], lines[29][:-1], b"\0", *lines[30:]]))
    jsonl.fold(folder, 30, None, threading.Event(), fsync=False)  # as for a fork at that event
    assert await what_the_model_has() == PROMPTS
    assert b'"lost_events":1' not in log.read_bytes()


@pytest.mark.slow
async def test_no_bookmark_in_postgres_outlasts_an_edit_that_it_missed(url, monkeypatch):
    def redacting(old):
        editor.execute("UPDATE callboard_events SET line = replace(line, %s, '-')", [old])

    def packing(fold):
        redacting("secret 1")
        editor.commit()
        return pack(fold)

    await make_long(url)
    pack = bookmarks.pack
    with psycopg.connect(url) as editor:
        async with harness_on(url) as harness:
            query(url, "DELETE FROM callboard_bookmarks")
            with monkeypatch.context() as patch:
                patch.setattr(bookmarks, "pack", packing)
                await harness._host.store.fold("s", 10**6)
            assert not (await harness._host.store.fold("s", 10**6)).skipped
            query(url, "DELETE FROM callboard_bookmarks")
            redacting("secret 2")  # its commit comes after the next fold
            await harness._host.store.fold("s", 10**6)
    assert await what_the_model_has(url) == [PROMPTS[0], "-", "-", *PROMPTS[3:]]


@pytest.mark.slow
async def test_a_database_whose_tables_were_dropped_starts_afresh(url):
    await make_long(url)
    tables = query(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema")
    query(url, f"DROP TABLE {', '.join(name for (name,) in tables)}")
    await make_long(url, ["new"])
    assert await what_the_model_has(url) == ["new"]


@pytest.mark.slow
async def test_a_bookmark_in_postgres_goes_when_its_log_is_changed(url):
    def count():
        return query(url, "SELECT count(*) FROM callboard_bookmarks WHERE data <> ''")[0][0]

    await make_long(url)
    assert count() == 1
    query(url, "UPDATE callboard_events SET line = replace(line, 'secret 1', '-') WHERE seq < 20")
    assert count() == 0
    expected = [text.replace("secret 1", "-") for text in PROMPTS]
    assert await what_the_model_has(url) == expected
    query(url, "UPDATE callboard_bookmarks SET data = substr(data, 1, 99)")
    assert await what_the_model_has(url) == [*expected, "next"]
    # As a restore does, this fires no trigger.
    other = "UPDATE callboard_events SET line = replace(line || ' ', 'next', 'last')"
    query(url, f"SET session_replication_role = replica; {other}")
    assert await what_the_model_has(url) == [*expected, "last", "last"]
    async with harness_on(url) as harness:
        await harness.delete_session("s")
    assert count() == 0


def test_a_bookmark_after_any_kind_of_event_gives_the_full_fold():
    full, hopping = Fold("s"), Fold("s")
    lines = (ROOT / "tests/fixtures/format-2-every-event.jsonl").read_bytes().splitlines()
    for record in records(lines, "s"):
        full.apply(record.event)
        hopping.apply(record.event)
        data = bookmarks.pack(hopping)
        hopping = Fold("s")
        assert bookmarks.restore(hopping, data)
        assert difference(hopping, full) is None
    assert hopping.skipped == len(lines)


def test_a_bookmark_runs_no_code(tmp_path):
    for module, name in (
        ("os", "mkdir"),
        ("callboard.messages.checks", "random_id"),
        ("callboard.messages.json_safe", "Decimal"),
        ("callboard.storage.jsonl", "JsonlFile"),
    ):
        with pytest.raises(pickle.UnpicklingError, match="is not data"):
            pickling.loads(f"c{module}\n{name}\n.".encode())
    body = f"cos\nmkdir\n(V{tmp_path / 'made'}\ntR.".encode()
    data = bookmarks.VERSION + zlib.crc32(body).to_bytes(4, "little") + body
    assert not bookmarks.restore(Fold("s"), data)
    assert not (tmp_path / "made").exists()


def test_the_version_follows_the_code(tmp_path):
    assert bookmarks.version_of(tmp_path) != bookmarks.version_of(tmp_path)
    (tmp_path / "state").mkdir()
    (tmp_path / "state/fold.py").write_text("a = 1")
    before = bookmarks.version_of(tmp_path)
    (tmp_path / "state/.#fold.py").symlink_to("nowhere")  # an editor's lock
    assert bookmarks.version_of(tmp_path) == before
    (tmp_path / "state/fold.py").write_text("a = 2")
    assert bookmarks.version_of(tmp_path) != before


@pytest.mark.slow
async def test_another_process_knows_the_ids_in_a_bookmark(home):
    await make_long()
    program = """
import pathlib, sys, threading
from callboard.storage import jsonl
fold = jsonl.fold(pathlib.Path(sys.argv[1]), 10**6, None, threading.Event(), fsync=False)
assert fold.skipped and fold.state.span("p0") and not fold.state.span("other")
"""
    command = [sys.executable, "-c", program, home / "sessions/s"]
    await anyio.run_process(command, env={**os.environ, "PYTHONHASHSEED": "random"})
