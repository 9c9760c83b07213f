"""`--app` and `--agent`, and what `run` and `chat` do with work that they cannot finish."""

import json
import os
import sys

import pytest

from callboard import Harness
from callboard.cli.apps import load_app
from tests.support import fails, log_of
from tests.support.model_server import Say
from tests.support.terminal import callboard, on_terminal

APP = "--app=shop:harness"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("shop")]


def calls(name, **arguments):
    return Say(calls=[(name, arguments)])


@pytest.mark.parametrize(
    ("source", "name", "code", "said"),
    [
        ("", "mine", "argument.invalid", "takes module:attribute"),
        ("", "mine.py:x", "argument.invalid", "takes module:attribute"),
        ("", "absent.inner:x", "argument.invalid", "no module absent.inner"),
        ("", "mine:x", "argument.invalid", "no attribute x"),
        ("import absent", "mine:x", "app.failed", "(?s)mine.py.*No module named 'absent'"),
        ("\n1 / 0", "mine:x", "app.failed", "(?s)line 2.*ZeroDivisionError"),
        ("def x(:", "mine:x", "app.failed", "SyntaxError"),
        ("raise SystemExit(0)", "mine:x", "app.failed", "SystemExit"),
        ("def x(a): ...", "mine:x", "app.failed", "(?s)Calling mine:x failed.*'a'"),
        ("x = 3", "mine:x", "argument.invalid", "is of type int"),
        ("def x(): ...", "mine:x", "argument.invalid", "is of type NoneType"),
        ("", "shop:started", "argument.invalid", "has been started"),
    ],
)
async def test_each_mistake_in_an_app_is_named(work, monkeypatch, source, name, code, said):
    monkeypatch.syspath_prepend(work / "restored afterwards")
    (work / "mine.py").write_text(source)
    try:
        with fails(code, said):
            await load_app(name)
    finally:
        for module in ("mine", "shop"):
            sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (("run", "go", APP, "--permission=ask"), "--permission cannot go with --app"),
        (("chat", APP, "--sandbox"), "--sandbox cannot go with --app"),
        (("serve", APP, "--idle-timeout=300"), "--idle-timeout cannot go with --app"),
        (("run", "go", "--agent=support"), "needs --app"),
        (("run", "go", APP, "--agent=sales"), "Its agents are: support, billing"),
        (("serve", APP, "--port=0", "--agent=sales"), "Its agents are: support, billing"),
    ],
)
async def test_a_flag_that_cannot_hold_is_refused(home, command, said):
    done = await callboard(*command)
    assert (done.code > 0, said in done.err, "Traceback" in done.err) == (True, True, False)
    assert not list(home.glob("sessions/*/log.jsonl"))


async def test_the_apps_home_permission_and_environment_hold(server, home, work):
    (work / "elsewhere").mkdir()
    (home / "models.json").rename(work / "elsewhere/models.json")
    server.script(calls("exec_command", cmd="echo [$MINE]"), "Done.")
    env = os.environ | {"MINE": "leaked", "CALLBOARD_MODEL": "chat/other"}
    done = await callboard("run", "go", "--app=shop:trusting", "--session=s", env=env)
    assert (done.code, "│ []" in done.err, server.requests[0]["model"]) == (0, True, "m")
    assert log_of(work / "elsewhere").exists()


async def test_a_handoff_is_shown_and_listed_and_the_flag_passes_the_session_back(server, home):
    server.script(calls("handoff_to_billing"), "Billing here.")
    done = await callboard("run", "Lost parcel", APP, "--agent=support", "--session=s")
    assert (done.code, "◆ The agent is now billing." in done.err) == (0, True)
    assert (await callboard("sessions")).out.splitlines()[1].split()[3:5] == ["idle", "billing"]
    without = await callboard("run", "unheard", "--session=s")
    assert (without.code, "lacks the agent" in without.err) == (1, True)
    assert "unheard" not in log_of(home).read_text()
    await callboard("run", "Again", APP, "--agent=support", "--session=s")
    assert "SUPPORT" in server.requests[-1]["messages"][0]["content"]


async def test_run_leaves_an_external_call_waiting_and_goes_on_with_its_result(server):
    server.script(calls("locate"), "In Porto.", "Welcome.")
    done = await callboard("run", "Where?", APP, "--agent=support", "--session=s")
    assert (done.code, "waits for the result of locate" in done.err) == (1, True)
    assert "callboard run --app shop:harness --session s" in done.err
    again = await callboard("run", "Well?", APP, "--session=s")
    assert (again.code, "Your prompt was not run." in again.err) == (1, True)
    async with Harness() as office:
        session = await office.resume_session("s")
        (pending,) = (await session.status()).pending_calls
        await session.submit_result(pending.tool_use_id, "Porto")
    done = await callboard("run", "Thanks", APP, "--session=s")
    assert (done.code, done.out) == (0, "In Porto.\nWelcome.\n")


async def test_run_does_not_wait_for_an_answer_that_it_cannot_give(server):
    server.script(calls("ask_user", question="Which?"))
    done = await callboard("run", "go", APP, "--agent=support")
    assert (done.code, "waits for an answer to 'Which?'" in done.err) == (1, True)


async def test_sessions_searches_filters_and_orders(host):
    harness = await host("chat/m")
    old, new = [await harness.create_session(id=name) for name in ("old", "new")]
    await new.run("green pears")
    await old.run("green apples")

    async def listed(*flags):
        lines = (await callboard("sessions", "--json", *flags)).out.splitlines()
        return [json.loads(line)["id"] for line in lines]

    await harness.close()
    assert await listed("apples") == ["old"]
    assert await listed("--query=green", "--order=updated", "--state=idle") == ["old", "new"]
    assert "No session matches." in (await callboard("sessions", "--state=failed")).err


async def test_chat_answers_a_question_and_says_what_it_waits_for(server, home):
    server.script(calls("ask_user", question="Which parcel?"), calls("locate"))
    async with on_terminal("chat", APP, "--agent=support", "--session=s") as terminal:
        await terminal.shows("support · chat/m", "Enter sends")
        terminal.type("Where?\r")
        await terminal.shows("? Which parcel?", "Enter answers")
        terminal.type("The red one\r")
        await terminal.shows("Waiting for locate, whose result cannot be given here")
        terminal.type("\x04")
        assert await terminal.child.wait() == 0
    assert server.requests[-1]["messages"][-1]["content"].endswith("The red one")
    async with on_terminal("chat", "--session=s") as terminal:
        await terminal.expect("lacks the agent 'support'")
        assert await terminal.child.wait() == 1
