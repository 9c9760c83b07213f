"""A session that is made from a history has all its attachments, or is not made."""

import errno
import subprocess
import sys

import pytest
from attrs import evolve

from callboard import CallboardError
from callboard.postgres import PostgresStore
from callboard.storage import folder
from callboard.storage.file_store import FileStore
from callboard.testing import ScriptedModel
from callboard.threads.pools import Threads
from tests.runtime.host.test_importing import as_url, image, user
from tests.support import fails, pdf, picture

BILL = pdf("Total: 42")
FILE = {"type": "file", "file": {"filename": "bill.pdf", "file_data": as_url(BILL)}}
HISTORY = [user([image(as_url(picture())), FILE])]


async def unavailable(*_):
    raise CallboardError("store.unavailable", "It is down.")


async def bill_of(harness, model):
    session = await harness.create_session(id="s", exist_ok=True, history=HISTORY)
    await session.run("Pay.")
    request = model.requests[-1]
    return await request.read_image(request.messages[0].documents[0])


class ImagesApart(FileStore):
    """A user's store, whose `create` knows nothing of images."""

    async def create(self, create):
        return evolve(await super().create(evolve(create, images={})), has_images=False)


@pytest.fixture
async def apart(home):
    """Ask for it before `host`, which needs its threads to close it."""
    threads = Threads()
    yield ImagesApart(home / "sessions", threads, fsync=False)
    await threads.close()


async def test_a_full_disk_leaves_neither_a_session_nor_its_files(host, home, monkeypatch):
    def put_one(*args, **options):
        if any(home.glob("sessions/s/images/*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(*args, **options)

    harness, put = await host(model := ScriptedModel("ok")), folder.put_image
    with monkeypatch.context() as patch, fails("log.unavailable"):
        patch.setattr(folder, "put_image", put_one)
        await harness.create_session(id="s", history=HISTORY)
    assert (await harness.list_sessions(), list(home.glob("sessions/s/images/*"))) == ([], [])
    assert await bill_of(harness, model) == BILL


DYING = f"""
import asyncio, os
from callboard import Harness
from callboard.storage import folder

async def main():
    put = folder.put_image
    folder.put_image = lambda *args, **options: (put(*args, **options), os._exit(9))
    async with Harness() as harness:
        await harness.create_session(id="s", history={HISTORY!r})

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("then", ["import", "create", "delete"])
async def test_a_crash_leaves_no_session_and_nothing_that_stays(host, home, then):
    assert subprocess.run([sys.executable, "-c", DYING]).returncode == 9
    harness = await host(model := ScriptedModel("ok"))
    assert await harness.list_sessions() == []
    if then == "import":
        assert await bill_of(harness, model) == BILL
        return
    await (
        harness.create_session(id="s")
        if then == "create"
        else harness.delete_sessions(older_than=60)
    )
    assert list(home.glob("sessions/s/images/*")) == []


async def test_postgresql_stores_them_with_the_log(host, url, monkeypatch):
    monkeypatch.setattr(PostgresStore, "put_image", unavailable)
    harness = await host(model := ScriptedModel("ok"), store=PostgresStore(url))
    assert await bill_of(harness, model) == BILL


@pytest.mark.parametrize("is_cleared", [True, False])
async def test_a_store_that_takes_them_apart_loses_none(apart, host, monkeypatch, is_cleared):
    harness = await host(model := ScriptedModel("ok"), store=apart)
    with monkeypatch.context() as patch, fails("store.unavailable"):
        patch.setattr(apart, "put_image", unavailable)
        if not is_cleared:  # as after a crash
            patch.setattr(apart, "delete", unavailable)
        await harness.create_session(id="s", history=HISTORY)
    assert len(await harness.list_sessions()) == (0 if is_cleared else 1)
    assert await bill_of(harness, model) == BILL


async def test_another_session_with_the_same_id_gets_none(apart, host, home):
    harness = await host(ScriptedModel(), store=apart)
    await (await harness.create_session(id="s", history=[user()])).close()
    await harness.create_session(id="s", exist_ok=True, history=HISTORY)
    assert list(home.glob("sessions/s/images/*")) == []
