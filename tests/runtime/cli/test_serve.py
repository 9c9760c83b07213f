import asyncio
import json
import os
import signal

import pytest

from callboard import coding_tools
from tests.support import until
from tests.support.model_server import Say
from tests.support.terminal import callboard, on_terminal

pytestmark = pytest.mark.slow


async def test_sigterm_keeps_the_queue(start, server, host):
    server.default = Say(calls=[("exec_command", {"cmd": "true"})])
    child, client = await start("--log-level", "debug")
    session = await client.create_session(id="s")
    async with session.stream("First") as events:
        asked = (await until(events, "approval.requested"))[-1].payload  # it waits for ever
    await session.prompt("Second", prompt_id="kept")
    child.send_signal(signal.SIGTERM)
    log = (await child.communicate())[1].decode()
    assert child.returncode == 0
    assert "Shutting down (SIGTERM)" in [json.loads(line)["msg"] for line in log.splitlines()]
    server.default = Say("later")
    session = await (await host(tools=coding_tools(), permission="ask")).resume_session("s")
    await session.resolve_approval(asked.tool_use_id, False)
    assert (await session.outcome("kept")).text == "later"


async def test_status_and_a_second_serve_find_the_server(start):
    child, client = await start()
    await client.create_session()
    second = asyncio.create_task(callboard("serve"))
    while not (found := json.loads((await callboard("status", "--json")).out))["stats"]:
        assert found["running"]  # but too busy to answer in time
    assert (found["pid"], found["stats"]["open_sessions"]) == (child.pid, 1)
    assert ((await second).code, found["address"] in (await second).err) == (1, True)


async def test_kill_stops_the_server_and_its_token_is_in_none_of_its_output(start, home):
    child, _ = await start("--log-level", "debug", env=os.environ | {"CALLBOARD_MODEL": ""})
    assert (await callboard("kill")).code == 0
    out, err = map(bytes.decode, await child.communicate())
    assert (child.returncode, (home / "server.lock").exists()) == (0, False)
    assert out == f"The token is in {home / 'server.token'}.\n"
    assert (home / "server.token").read_text().strip() not in err


async def test_a_token_from_the_environment_is_printed_only_on_a_terminal(start, work):
    given = {"CALLBOARD_TOKEN": "a/secret"}
    async with on_terminal("serve", "--port", "0", env=given, cwd=work) as terminal:
        await terminal.expect("/#token=a%2Fsecret")
    child, _ = await start(env=os.environ | given)
    assert await child.stdout.readline() == b"The token is in $CALLBOARD_TOKEN.\n"


async def test_after_a_crash_the_lock_fools_nobody(start, home):
    child, _ = await start()
    assert (await callboard("kill", "--force")).code == 0
    assert await child.wait() == -signal.SIGKILL
    lock = home / "server.lock"
    lock.write_text(json.dumps({**json.loads(lock.read_text()), "pid": os.getpid()}))
    status, kill = await asyncio.gather(callboard("status"), callboard("kill"))
    assert (status.code, kill.code) == (1, 1)
    assert "No server is running" in status.out
