import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from callboard.storage import listing


@pytest.fixture
async def harness(host):
    running = await host(durability="os")
    for name in "abcde":
        await (await running.create_session(id=name, metadata={"tenant": name})).close()
    return running


async def listed(harness, **options):
    return "".join(info.id for info in await harness.list_sessions(**options))


async def test_a_page_reads_only_its_own_logs(harness, host, monkeypatch):
    await (await (await harness.resume_session("a")).fork(id="f")).close()
    await harness.delete_session("e")
    opened, read = [], listing.records
    monkeypatch.setattr(listing, "records", lambda *args: opened.append(args[1]) or read(*args))
    later = await host()
    assert await listed(later, limit=2) == "fd"
    assert await listed(later, limit=1, before="d") == "c"
    assert await listed(later, metadata={"tenant": "a"}) == "fa"
    assert "".join(opened) == "fdcfa"


async def test_an_id_that_is_used_again_is_listed_once_as_its_new_session(harness):
    await harness.delete_session("b")
    await harness.create_session(id="b", metadata={"tenant": "new"})
    assert await listed(harness) == "bedca"
    assert await listed(harness, metadata={"tenant": "b"}) == ""


async def test_folders_that_are_moved_by_hand_are_noticed(harness, home):
    shutil.move(home / "sessions/b", home / "b")
    assert await listed(harness) == "edca"
    shutil.move(home / "b", home / "sessions/b")
    await harness.create_session(id="f")
    assert await listed(harness) == "fedcba"


def another_version(index):
    with closing(sqlite3.connect(index)) as db:
        db.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    "spoil",
    [
        os.unlink,
        another_version,
        lambda index: os.truncate(index, 0),
        lambda index: os.truncate(index, 9_000),
        lambda index: index.write_bytes(b"x" * 9_000),
        lambda index: index.write_bytes(index.read_bytes()[:4_096].ljust(50_000, b"x")),
    ],
)
async def test_an_index_that_is_damaged_or_gone_is_made_again(harness, host, home, spoil):
    await harness.close()
    spoil(home / "sessions.db")
    later = await host()
    assert await listed(later, metadata={"tenant": "e"}) == "e"
    await later.create_session(id="f")
    assert await listed(later) == "fedcba"


async def test_a_home_that_cannot_be_written_is_listed(harness, host, home):
    await harness.close()
    (home / "sessions.db").unlink()
    (home / "sessions.db").mkdir()  # as good as a disk that cannot be written
    later = await host()
    await later.delete_session("c")
    assert await listed(later) == "edba"


async def test_the_index_of_an_earlier_release_is_removed(host, home):
    (home / "sessions.index").touch()
    await (await host()).create_session()
    assert not (home / "sessions.index").exists()


async def test_only_its_owner_reads_the_index_and_the_mail(harness, home):
    files = [*home.glob("sessions.db*"), *home.glob("sessions.hosts/*")]
    assert [path.stat().st_mode & 0o777 for path in files] == [0o600] * 5


async def test_a_listing_goes_on_from_a_deleted_session(harness):
    await harness.delete_session("c")
    assert await listed(harness, before="c") == "ba"
