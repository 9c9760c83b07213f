import asyncio
import json
import os
import shlex
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import psutil
import pytest

from callboard import Harness
from callboard.mcp import calls, client as mcp_client, stdio
from tests.support import fails, footprint, gone, payloads, until

pytestmark = pytest.mark.slow


def behind(script, entry):
    """The entry's program, as `"$@"` in a shell script."""
    return entry | {"command": "sh", "args": ["-c", script, "sh", entry["command"], *entry["args"]]}


@pytest.mark.parametrize("wire", ["stdio", "http", "old-http", "sse"])
async def test_a_death_fails_the_calls_in_flight_and_the_next_reconnects(wire, shop, host, model):
    harness = await host(model, mcp_servers={"shop": shop(wire)})
    waiter, killer = await harness.create_session(), await harness.create_session()
    async with waiter.stream(model.prompt("wait")) as events:
        await until(events, "tool.delta")
        died = await model.use(killer, "die")
        waited = (await until(events, "tool.completed"))[-1].payload
    assert (died.stop_reason, waited.stop_reason) == ("failed", "failed")
    assert "may have run" in died.output
    shop.restart()
    assert (await model.use(killer, "add", a=1, b=2)).output == "3"
    assert shop.journal == ["die"]


@pytest.mark.parametrize("wire", ["stdio", "old-http", "sse"])
async def test_a_death_between_calls_fails_none(wire, shop, connect, model):
    session = await connect(shop(wire))
    first = await model.who(session)
    os.kill(first["fork"], 9)
    await gone(first["fork"])
    await gone(pid := first["pid"])
    shop.restart()
    assert (await model.who(session))["pid"] != pid


@pytest.fixture
def overdue(model, monkeypatch):
    """Makes a call whose deadline comes once it has reported progress, and `ready` is done."""
    made, make = [], calls._Call
    monkeypatch.setattr(calls, "_Call", lambda *args: made.append(make(*args)) or made[-1])

    async def use(session, tool, ready=None):
        async with session.stream(model.prompt(tool)) as events:
            await until(events, "tool.delta")
            if ready:
                await ready
            assert made[-1].clock.when() <= asyncio.get_running_loop().time() + 70
            made[-1].clock.reschedule(0)
            return payloads(await until(events, "turn.ended"), "tool.completed")[0].output

    return use


async def test_a_server_that_hangs_is_replaced(shop, connect, model, monkeypatch, overdue):
    monkeypatch.setattr(mcp_client, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(stdio, "EXIT_GRACE", 0.05)
    session = await connect(shop(callSeconds=70))
    pid = (await model.who(session))["pid"]
    assert "did not answer in 70 s" in await overdue(session, "freeze", shop.noted("freeze"))
    assert (await model.who(session))["pid"] != pid
    await gone(pid)
    assert shop.journal == ["freeze"]


async def test_one_slow_call_is_cancelled_and_its_server_kept(shop, connect, model, overdue):
    session = await connect(shop(callSeconds=70))
    pid = (await model.who(session))["pid"]
    assert "did not answer in 70 s" in await overdue(session, "wait")
    await shop.noted("cancelled")
    assert (await model.who(session))["pid"] == pid


@pytest.mark.parametrize("wire", ["http", "old-http"])
async def test_a_503_fails_only_its_own_call(wire, shop, host, model):
    harness = await host(model, mcp_servers={"shop": shop(wire)})
    waiter, other = await harness.create_session(), await harness.create_session()
    async with waiter.stream(model.prompt("wait")) as events:
        await until(events, "tool.delta")
        shop.outage.touch()
        assert "HTTP 503" in (await model.use(other, "die")).output
        shop.outage.unlink()
        assert (await model.use(other, "release")).output == "ok"
        rest = await until(events, "tool.completed")
    assert [delta.text for delta in payloads(rest, "tool.delta")] == ["nearly\n"]
    assert (rest[-1].payload.output, shop.journal) == ("released", [])


async def test_a_server_that_is_down_at_first_gives_its_tools_later(shop, connect, model, caplog):
    shop.outage.touch()
    session = await connect(shop("http"))
    assert await model.offered(session) == []
    assert "shop is not available: it answered HTTP 503" in caplog.text
    shop.outage.unlink()
    while not await model.offered(session):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert (await model.use(session, "add", a=1, b=2)).output == "3"


async def test_a_slow_start_delays_sessions_once(shop, host, model, work):
    os.mkfifo(gate := work / "gate")
    entry = behind(f'read go < {shlex.quote(str(gate))}; exec "$@"', shop(waitSeconds=0.2))
    harness = await host(model, mcp_servers={"shop": entry})
    session, *_ = await asyncio.gather(*(harness.create_session() for _ in range(20)))
    while True:  # it never ends if each session waits
        began = time.monotonic()
        await harness.create_session()
        if time.monotonic() - began < 0.2:
            break
    assert await model.offered(session) == []
    gate.write_text("go\n")
    while not await model.offered(session):  # noqa: ASYNC110
        await asyncio.sleep(0.05)


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"command": "no-such-program"}, "no-such-program: not found"),
        ({"command": "true", "cwd": "/no/such/folder"}, "/no/such/folder"),
        ({"command": "sh", "args": ["-c", "read x; read y"], "connectSeconds": 0.1}, "in 0.1 s"),
        (
            {
                "command": "sh",
                "args": ["-c", 'seq 9999 >&2; echo "bad key $KEY" >&2; exit 7'],
                "env": {"KEY": "secret-token"},
            },
            "9999\nbad key [redacted]",
        ),
    ],
)
async def test_a_failure_to_start_is_explained(entry, reason, connect, model, caplog):
    assert await model.offered(await connect(entry)) == []
    [warning] = [r.getMessage() for r in caplog.records if r.name == "callboard"]
    assert reason in warning
    assert len(warning) < 2_200


@pytest.mark.parametrize("wire", ["stdio", "old-http", "json"])
async def test_an_oversized_result_fails_only_its_call(wire, shop, host, model, monkeypatch):
    monkeypatch.setattr(mcp_client, "MAX_MESSAGE_BYTES", 2**18)
    harness = await host(model, mcp_servers={"shop": shop(wire)})
    waiter, other = await harness.create_session(), await harness.create_session()
    pid = (await model.who(other))["pid"]
    waiting = asyncio.create_task(model.use(waiter, "wait"))
    tracemalloc.start()
    try:
        flood = await model.use(other, "big", size=20_000_000)
        assert tracemalloc.get_traced_memory()[1] < 12_000_000  # uvloop reads 8 MB at a time
    finally:
        tracemalloc.stop()
    assert flood.stop_reason == "failed"
    assert "262144" in flood.output.replace(",", "")
    await model.use(other, "release")
    assert (await waiting).output == "released"
    assert (await model.who(other))["pid"] == pid


async def test_other_servers_habits_on_stdout_are_borne(shop, connect, model, monkeypatch):
    """A banner, CRLF, the id after the result, and half of a surrogate pair."""
    monkeypatch.setattr(mcp_client, "MAX_MESSAGE_BYTES", 2**16)
    rewrite = r"""
import json, sys
print("Listening on stdio", flush=True)
for line in sys.stdin:
    message = json.loads(line.replace("xend", "\\ud83d"))
    print(json.dumps(dict(sorted(message.items(), reverse=True))), end="\r\n", flush=True)
"""
    script = f'"$@" | {shlex.join([sys.executable, "-I", "-S", "-c", rewrite])}'
    session = await connect(behind(script, shop()))
    assert "larger than" in (await model.use(session, "big", size=2**17)).output
    assert (await model.use(session, "big", size=2)).output == "x\ufffd"


@pytest.mark.parametrize("wire", ["stdio", "old-http"])
async def test_close_works_in_any_order_from_any_task_and_leaves_nothing(wire, shop, model):
    entry = shop(wire)
    async with Harness(mcp_servers={"shop": entry}) as first:  # uvloop keeps a descriptor from it
        await first.create_session()
    before = footprint()
    harness = Harness(model=model, permission="allow", mcp_servers={"shared": entry})
    await asyncio.create_task(harness.start())
    own = {"mcp_servers": {"shop": entry}}
    a, b, c = [await asyncio.create_task(harness.create_session(**own)) for _ in range(3)]
    await asyncio.create_task(a.close())
    assert (await model.use(b, "add", a=1, b=2)).output == "3"
    async with c.stream(model.prompt("wait")) as events:
        await until(events, "tool.delta")
    loading = asyncio.create_task(harness.create_session(**own))
    await b.close()
    await asyncio.gather(
        harness.close(), harness.close(), c.close(), loading, return_exceptions=True
    )
    assert footprint() == before


async def test_a_load_that_is_cut_short_ends_its_server(shop, model, work):
    entry = behind('echo started $$ > "$JOURNAL"; while read line; do :; done', shop())
    async with Harness(model=model) as harness:
        load = asyncio.create_task(harness.create_session(work_dir=work, mcp_servers={"s": entry}))
        await shop.noted("started")
    with fails("harness.closed"):
        await load
    assert not psutil.pid_exists(int(shop.journal[1]))


async def test_idle_sessions_give_up_their_servers_and_get_them_back(shop, host, model):
    harness = await host(model, mcp_servers={"shop": shop(perSession=True)}, idle_timeout=0.2)

    async def visit():
        session = await harness.create_session()
        return session, (await model.who(session))["pid"]

    tasks = len(asyncio.all_tasks())
    sessions, pids = zip(*await asyncio.gather(*(visit() for _ in range(5))), strict=True)
    assert len(set(pids)) == 5
    assert not [thread for thread in threading.enumerate() if "waitpid" in thread.name]
    for pid in pids:
        await gone(pid)
    while (await harness.stats()).open_sessions:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert (len(asyncio.all_tasks()), harness._host.mcp._open) == (tasks, set())
    assert (await model.who(sessions[0]))["pid"] not in pids


HOST = """
import asyncio, json, sys, threading
from callboard import Harness
from callboard.testing import ScriptedModel, call

on_the_loop = set()

def note(event, args):
    if event == "import" and threading.current_thread() is threading.main_thread():
        on_the_loop.add(args[0].partition(".")[0])

async def main():
    model = ScriptedModel(call("mcp__shop__freeze"))
    async with Harness(model=model, permission="allow", mcp_servers=json.loads(sys.argv[1])) as h:
        assert "mcp" not in sys.modules
        sys.addaudithook(note)
        session = await h.create_session()
        blocked = bool(on_the_loop & {"mcp", "mcp_types"})
        async with session.stream("Go.") as events:
            async for event in events:
                if event.type == "tool.delta":
                    print(blocked, event.payload.text, end="", flush=True)

asyncio.run(main())
"""


async def test_the_import_spares_the_loop_and_no_server_outlives_a_killed_host(shop):
    entry = shop(waitSeconds=30) | {"args": [str(Path(__file__).with_name("shop.py"))]}
    argv = sys.executable, "-c", HOST, json.dumps({"shop": entry})
    process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    try:
        blocked, pid = (await process.stdout.readline()).split()
        assert psutil.Process(int(pid)).ppid() == process.pid
    finally:
        process.kill()
        await process.communicate()
    await gone(pid)
    assert blocked == b"False"
