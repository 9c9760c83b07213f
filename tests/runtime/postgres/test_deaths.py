"""A host whose connections close is taken for dead only if nothing else can have closed them.

Every lease here is an hour long, so none decides anything.
"""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from subprocess import PIPE

import psycopg
import pytest

from callboard import Harness, coding_tools
from callboard.postgres import PostgresStore, deaths
from callboard.postgres.connection import Connection
from callboard.postgres.database import Database
from callboard.testing import ScriptedModel, call
from tests.support import gone, results, types, until
from tests.support.postgres import Cable, UnixCable, at_ports, query

pytestmark = pytest.mark.slow

HOUR = 3_600
ITS_BACKENDS = "FROM pg_stat_activity WHERE application_name = 'watched'"
FORKED = """
import asyncio, os, sys
from callboard import Harness
from callboard.postgres import PostgresStore

async def work():
    async with harness:
        if is_parent:
            os.read(started, 1)
            print(len(await store.join_cluster().others()), flush=True)
            os.write(finish, b".")
        else:
            os.write(start, b".")
            os.read(finished, 1)

store = PostgresStore(sys.argv[1])
harness = Harness(store=store, home_dir=sys.argv[2])
(started, start), (finished, finish) = os.pipe(), os.pipe()
if is_parent := os.fork():
    os.close(start)
else:
    os.close(finish)
asyncio.run(work())
"""


@pytest.fixture
def looked(monkeypatch):
    """Waits until the hosts have had time to judge whoever seems dead, and to act on that."""

    def dead(suspects, seem_dead):
        looks.put_nowait(None)
        return judge(suspects, seem_dead)

    async def wait():
        nonlocal looks
        looks = asyncio.Queue()
        for _ in range(16):  # a verdict takes six looks by one host, and two may be looking
            await looks.get()

    judge, looks = deaths.Suspects.dead, asyncio.Queue()
    monkeypatch.setattr(deaths.Suspects, "dead", dead)
    monkeypatch.setattr(deaths, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(deaths, "GRACE", 0.005)
    return wait


@pytest.mark.parametrize(
    "closer",
    ["itself", "a proxy", "a Unix proxy", "a pooler", "an operator", "a restart", "a crash"],
)
async def test_a_host_that_stays_away_keeps_its_lease_unless_it_closed_its_own_connections(
    postgres, url, pooled, looked, monkeypatch, closer
):
    async with AsyncExitStack() as stack:
        cable = UnixCable(postgres) if closer == "a Unix proxy" else Cable(postgres.port)
        await stack.enter_async_context(cable)
        via = f"{url}&application_name=watched"
        match closer:
            case "a proxy":
                via = at_ports(via, cable.port)
            case "a Unix proxy":
                via = cable.leading(via)
            case "a pooler":
                via = pooled(cable.port, via)
        watched, watching = (PostgresStore(each, lease=HOUR) for each in (via, url))
        stack.push_async_callback(watched.close)
        stack.push_async_callback(watched._presence._connection.close)  # a pooler may hold it
        stack.push_async_callback(watching.close)
        await watched.join_cluster().join()
        await looked()
        monkeypatch.setattr(watched._database, "connect", refused)
        match closer:
            case "itself":
                for connection in (watched._presence._connection, *watched._readers):
                    await connection.close()
            case "a proxy" | "a Unix proxy" | "a pooler":
                await cable.cut()
            case "an operator":
                query(url, f"SELECT pg_terminate_backend(pid) {ITS_BACKENDS}")
            case "a restart":
                postgres.process.send_signal(signal.SIGINT)  # a clean one keeps the statistics
                await asyncio.to_thread(postgres.process.wait)
                await asyncio.to_thread(postgres.start)
            case "a crash":
                os.kill(query(url, f"SELECT pid {ITS_BACKENDS}")[0][0], signal.SIGKILL)
        while await asyncio.to_thread(has_backends, url):
            pass
        await (member := watching.join_cluster()).join()
        await looked()
        assert len(await member.others()) == (closer != "itself")


async def test_a_host_that_lost_its_own_connection_takes_nobody_for_dead(url, looked, monkeypatch):
    """Hosts hang up on a server that turns read-only, and some come back sooner than others."""
    async with AsyncExitStack() as stack:
        slow, quick = (PostgresStore(url, lease=HOUR) for _ in range(2))
        for store in slow, quick:
            stack.push_async_callback(store.close)
            await (member := store.join_cluster()).join()
        await looked()
        monkeypatch.setattr(slow._database, "connect", refused)
        quick._database.leave()
        await looked()
        for connection in (slow._presence._connection, *slow._readers):
            await connection.close()
        await looked()
        assert len(await member.others()) == 1


async def test_a_server_does_not_hang_up_on_an_idle_host(url):
    connection = Connection(Database(url), 30)
    setting = "SELECT source FROM pg_settings WHERE name = 'idle_session_timeout'"
    assert await connection.run(setting) == [("session",)]  # so no later reload overrides it
    await connection.close()


def test_workers_forked_from_one_harness_each_have_a_lease(url, home):
    command = sys.executable, "-c", FORKED, url, home
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "1\n"


async def refused():
    raise psycopg.OperationalError


def has_backends(url):
    try:
        return bool(query(url, f"SELECT {ITS_BACKENDS}"))
    except psycopg.OperationalError:  # it is recovering
        return True


async def test_a_killed_host_is_replaced_unasked_and_its_command_is_not_run_again(
    replica, url, home, work
):
    heir = await replica(model := ScriptedModel("ok"), tools=coding_tools(), lease=HOUR)
    command = sys.executable, "-m", "tests.runtime.postgres.test_deaths", url, home, work
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        shell = (await process.stdout.readline()).decode()
        session = await heir.resume_session("s")
    finally:
        process.kill()
        await process.communicate()
    assert "may have had effects" in results(await model.asked())[0].text
    assert (await session.outcome("p")).text == "ok"
    assert types(await session.history()).count("tool.started") == 1
    await gone(shell)


async def run_a_command(url, home, work):
    model = ScriptedModel(call("exec_command", cmd="echo $$; sleep 60"))
    options = {"tools": coding_tools(), "permission": "allow", "home_dir": home}
    async with Harness(model=model, store=PostgresStore(url, lease=HOUR), **options) as harness:
        session = await harness.create_session(id="s", work_dir=work)
        async with session.stream("go", prompt_id="p") as turn:
            print((await until(turn, "tool.delta"))[-1].payload.text.strip(), flush=True)
            await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(run_a_command(*sys.argv[1:]))
