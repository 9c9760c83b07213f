"""A host whose connections close is taken for dead only if nothing else can have closed them.

Every lease here is an hour long, so none decides anything.
"""

import asyncio
import os
import signal
import sys
from contextlib import AsyncExitStack
from subprocess import PIPE

import psycopg
import pytest

from callboard import Harness, coding_tools
from callboard.postgres import PostgresStore, deaths
from callboard.testing import ScriptedModel, call
from tests.support import gone, results, types, until
from tests.support.postgres import Cable, at_ports, query

pytestmark = pytest.mark.slow

HOUR = 3_600
ITS_BACKENDS = "FROM pg_stat_activity WHERE application_name = 'watched'"


@pytest.fixture
def looked(monkeypatch):
    """Waits until the hosts have had time to judge whoever seems dead, and to act on that."""

    def dead(suspects, seem_dead):
        looks.put_nowait(None)
        return judge(suspects, seem_dead)

    async def wait():
        nonlocal looks
        looks = asyncio.Queue()
        for _ in range(4):
            await looks.get()

    judge, looks = deaths.Suspects.dead, asyncio.Queue()
    monkeypatch.setattr(deaths.Suspects, "dead", dead)
    monkeypatch.setattr(deaths, "LOOK_EVERY", 0.01)
    monkeypatch.setattr(deaths, "GRACE", 0.005)
    return wait


@pytest.mark.parametrize(
    "closer", ["itself", "a proxy", "a pooler", "an operator", "a restart", "a backend's crash"]
)
async def test_a_host_that_stays_away_keeps_its_lease_unless_it_closed_its_own_connections(
    postgres, url, pooled, looked, monkeypatch, closer
):
    async def refused():
        raise psycopg.OperationalError

    async with AsyncExitStack() as stack:
        cable = await stack.enter_async_context(Cable(postgres.port))
        via = f"{url}&application_name=watched"
        if closer in ("a proxy", "a pooler"):
            via = at_ports(via, cable.port) if closer == "a proxy" else pooled(cable.port, via)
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
            case "a proxy" | "a pooler":
                await cable.cut()
            case "an operator":
                query(url, f"SELECT pg_terminate_backend(pid) {ITS_BACKENDS}")
            case "a restart":
                postgres.process.send_signal(signal.SIGINT)  # a clean one keeps the statistics
                await asyncio.to_thread(postgres.process.wait)
                await asyncio.to_thread(postgres.start)
            case "a backend's crash":
                os.kill(query(url, f"SELECT pid {ITS_BACKENDS}")[0][0], signal.SIGKILL)
        while await asyncio.to_thread(has_backends, url):
            pass
        await (member := watching.join_cluster()).join()
        await looked()
        assert len(await member.others()) == (closer != "itself")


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
