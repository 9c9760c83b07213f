"""Command output is in the home of the replica that ran the command, wherever it is deleted."""

import asyncio

import pytest

from callboard import coding_tools
from callboard.postgres import PostgresStore
from callboard.testing import ScriptedModel, call

PRINT = call("exec_command", cmd="yes | head -c 200000")


@pytest.fixture
def replica(host, url, home):
    async def start(name):
        model = ScriptedModel(default=lambda r: "ok" if r.messages[-1].results else PRINT)
        store = PostgresStore(url, lease=300)  # so that a busy machine's answer is waited for
        return await host(model, store=store, home_dir=home / name, tools=coding_tools())

    return start


def output(home):
    return sorted(path.parts[-5] + "/" + path.parts[-3] for path in home.glob("*/*/*/output/*"))


async def printed(harness, session_id, work):
    session = await harness.create_session(id=session_id, work_dir=work, exist_ok=True)
    await session.run("Print.")
    return session


async def test_a_deletion_reaches_the_owner_and_the_owners_before_it(replica, home, work):
    first, second, third = [await replica(name) for name in "abc"]
    await (await printed(first, "s", work)).close()
    await printed(second, "s", work)
    await printed(second, "t", work)
    assert output(home) == ["a/s", "b/s", "b/t"]
    assert len(list(home.glob("*/sessions/*/snapshots/*"))) == 3
    await third.delete_session("s")
    assert output(home) == ["b/t"]
    assert await third.delete_sessions(older_than=0) == 1
    assert list(home.glob("*/sessions/*")) == []


async def test_a_replica_that_was_down_removes_its_share_when_it_starts(replica, home, work):
    down, other = await replica("a"), await replica("b")
    for session_id in ("gone", "kept", "reused"):
        await printed(down, session_id, work)
    await down.close()
    for session_id in ("gone", "reused"):
        await other.delete_session(session_id)
    await other.create_session(id="reused", work_dir=work)
    (foreign := home / "a/sessions/of-another-store/output").mkdir(parents=True)
    (foreign / "1.log").touch()
    await replica("a")
    while output(home) != ["a/kept", "a/of-another-store"]:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
