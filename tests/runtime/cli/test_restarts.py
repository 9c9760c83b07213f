"""`serve` carries on its work after a signal or a crash. No other command takes it up."""

import asyncio
import json
import os
import signal
from functools import partial

import pytest

from tests.support import log_of, until
from tests.support.model_server import Say
from tests.support.terminal import COMMAND, PIPE, callboard

APP = "--app=shop:harness"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shop")]


def calls(name, **arguments):
    return Say(calls=[(name, arguments)])


async def logs(home, kind, session_id="s"):
    """Read the file, since a request might be what wakes the session."""
    while f'"type":"{kind}"' not in log_of(home, session_id).read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def cut(child, client, number=signal.SIGKILL):
    """Stop the server in the middle of a reply."""
    session = await client.create_session(id="s")
    await session.set_name("Named")  # so that no request for a name takes a step of the script
    async with session.stream("go") as events:
        await until(events, "text.delta")
    child.send_signal(number)
    await child.wait()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
async def test_serve_carries_on_with_its_new_permission_and_no_shell_environment(
    start, server, home, number
):
    server.script(Say("So", hang=True), calls("exec_command", cmd="echo [$MINE]"), "Done.")
    await cut(*await start("--permission=allow"), number)
    _, client = await start(env=os.environ | {"MINE": "leaked"})
    await logs(home, "approval.requested")
    session = await client.resume_session("s")
    await session.resolve_approval((await session.status()).pending_approvals[0].tool_use_id, True)
    await logs(home, "turn.ended")
    assert "[]" in server.requests[-1]["messages"][-1]["content"]
    shown = (await callboard("show", "s")).out
    assert ("The turn was paused." if number == signal.SIGTERM else "was cut off") in shown


async def test_nothing_else_takes_up_or_changes_what_a_server_left(start, server, home):
    server.script(Say("So", hang=True))
    await cut(*await start(APP, "--agent=support"))
    before = log_of(home).read_bytes()
    server.script(calls("exec_command", cmd="true"))
    await start("--app=shop:quiet")
    assert (await callboard("serve", APP, "--port=0")).code == 1  # the lock is taken
    assert "unfinished" in (await callboard("sessions")).out
    for command in (("show", "s"), ("models",), ("run", "other", APP), ("release", "s")):
        await callboard(*command)
    assert log_of(home).read_bytes() == before


async def test_serve_leaves_what_run_left_until_somebody_asks(start, server, home):
    server.script(Say("So", hang=True))
    command = *COMMAND, "run", "go", APP, "--agent=support", "--session=s"
    child = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    await child.stdout.read(1)
    child.kill()
    await child.communicate()
    before = log_of(home).read_bytes()
    _, client = await start(APP)
    later = await client.create_session(id="later")
    await later.schedule("Wake up", after=1)  # by when the index has been polled
    await logs(home, "turn.ended", "later")
    assert log_of(home).read_bytes() == before
    assert "> [scheduled] Wake up" in (await callboard("show", "later")).out
    await client.resume_session("s", continue_turn=True)
    await logs(home, "task.completed")


async def test_run_changes_no_setting_of_a_session_that_the_server_has(start, server, home):
    server.script(Say("So", hang=True))
    _, client = await start(APP, "--agent=support")
    session = await client.create_session(id="s")
    async with session.stream("go") as events:
        await until(events, "text.delta")
    before = await session.history()
    for flags in (("--sandbox",), ("--max-cost=1",), (APP, "--agent=billing")):
        done = await callboard("run", "mine", "--session=s", *flags)
        assert (done.code, f"Leave out {flags[-1].split('=')[0]}," in done.err) == (2, True)
    assert (await session.history(), (await session.status()).state) == (before, "running")


async def test_a_subagents_approval_is_answered_after_a_kill(start, server, work):
    server.script(calls("subagent", prompt="Refund"), calls("refund"), "Refunded.", "All done.")
    child, client = await start(APP, "--agent=support")
    async with (await client.create_session(id="s")).stream("go", prompt_id="p") as events:
        asked = (await until(events, "approval.requested"))[-1].payload
    child.kill()
    await child.wait()
    _, client = await start(APP)
    session = await client.resume_session("s")
    await session.resolve_approval(asked.tool_use_id, True)
    assert (await session.outcome("p")).text == "All done."
    assert (work / "refunds").read_text() == "once"


async def test_a_session_that_kills_its_servers_waits_for_its_release(start, server, home, work):
    server.script(calls("crash"), "Recovered.")
    child, client = await start(APP, "--agent=support")
    await (await client.create_session(id="s")).schedule("go", after=0.2)
    assert await child.wait() == 9
    for _ in range(2):
        assert (await callboard("serve", APP, "--port=0")).code == 9
    child, _ = await start(APP)
    await logs(home, "session.quarantined")
    child.terminate()
    await child.wait()
    assert "quarantined" in (await callboard("sessions", "--state=quarantined")).out
    refused = await callboard("run", "more", APP, "--session=s")
    assert (refused.code, "callboard release s" in refused.err) == (1, True)
    (work / "mended").touch()
    assert (await callboard("release", "s")).code == 0
    await start(APP)
    await logs(home, "task.completed")
    assert server.requests[-1]["messages"][-1]["content"] == "mended"


async def test_sessions_follows_the_server(start):
    assert "No server is running" in (await callboard("sessions", "--follow")).err
    _, client = await start()
    await client.create_session(id="first")
    command = *COMMAND, "sessions", "--follow", "--json"
    # A shell's background job, as this run may be, ignores Ctrl-C and passes that on.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    child = await asyncio.create_subprocess_exec(*command, stdout=PIPE, preexec_fn=heeding)
    try:
        assert json.loads(await child.stdout.readline())["id"] == "first"
        await client.create_session(id="s")
        await client.delete_session("s")
        seen = [json.loads(await child.stdout.readline())["type"] for _ in range(3)]
    finally:
        child.send_signal(signal.SIGINT)
    assert seen == ["session.created", "session.closed", "session.deleted"]
    assert await child.wait() == 130
