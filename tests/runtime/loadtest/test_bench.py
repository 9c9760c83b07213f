import asyncio
import json

import psutil
import pytest

from callboard.cli import main
from tests.support.model_server import Raw, chunk
from tests.support.terminal import callboard, on_terminal

BRIEF = ("bench", "--sessions", "3", "--rate", "200", "--duration", "0.1")


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    (path := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    yield path
    assert list(path.iterdir()) == []


async def test_every_kind_of_tool_runs_on_the_loopback_model_outside_the_users_home(home, work):
    flags = "--tools", "none,async,sync,command", "--delay", "0", "--html", work / "load.html"
    done = await callboard(*BRIEF, *flags, "--json")
    report = json.loads(done.out)
    assert (done.code, done.err, report["problems"]) == (0, "", [])
    assert report["prompts"]["done"] == report["prompts"]["offered"] == report["turn"]["count"] > 9
    assert (work / "load.html").read_text().count("<svg") == 7
    assert list(home.iterdir()) == []


async def test_a_configured_model_comes_with_a_warning_and_gets_no_shell(server, home):
    done, wrong = await asyncio.gather(
        callboard(*BRIEF, "--model", "chat/m"), callboard(*BRIEF, "--model", "chat/typo")
    )
    assert (done.code, "costs money" in done.err, "First token" in done.out) == (0, True, True)
    offered = {tool["function"]["name"] for body in server.requests for tool in body["tools"]}
    assert offered == {"async_echo", "sync_echo"}
    assert [path.name for path in home.iterdir()] == ["models.json"]
    assert (wrong.code, wrong.out, str(home / "models.json") in wrong.err) == (1, "", True)


@pytest.mark.slow
async def test_replies_that_are_all_cut_off_exit_1(server):
    server.default = Raw([chunk(content="The sea"), chunk("length"), "[DONE]"])
    done = await callboard(*BRIEF, "--model", "chat/m")
    assert (done.code, "limit.max_tokens" in done.out) == (1, True)


async def test_ctrl_c_on_a_terminal_gives_a_report_and_leaves_no_process():
    flags = "--sessions", "3", "--duration", "600", "--delay", "0.002", "--tools", "command"
    async with on_terminal("bench", *flags) as terminal:
        await terminal.expect("/600 s")
        children = psutil.Process(terminal.child.pid).children(recursive=True)
        terminal.type("\x03\x03")
        await terminal.shows("First token", "stopped early", without=["in flight", "Traceback"])
        assert await terminal.child.wait() == 130
    assert children
    assert [child for child in children if child.is_running()] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sessions 0", "--sessions must be from 1"),
        ("--rate nan", "--rate must be from"),
        ("--rate 1000 --duration 5000", "5,000,000 prompts"),
        ("--interrupts 20", "--interrupts must be from 0 to 1"),
        ("--delay -1", "--delay must be from 0"),
        ("--tools shell", "'shell', which is not among none"),
        ("--tools sync=lots", "weight from 0 for sync"),
        ("--tools sync=0", "weight above 0"),
        ("--tools sync,sync", "sync twice"),
        ("--model a/b --tools command", "no shell"),
        ("--model a/b --delay 1", "--delay paces the loopback model"),
        ("--server nowhere --tools sync", "--tools must be none"),
        ("--server nowhere --token-file missing", "missing cannot be read"),
        ("--users 2 --rate 1", "--rate cannot go with --users"),
        ("--ramp 20 --duration 5", "--ramp must be from 0 to 5"),
        ("--server http://u:secret@nowhere --kill-every 1", "--kill-every cannot go with --server"),
        ("--kill-every 10", "below the run's 10 s"),
        ("--find-max --users 2", "needs a threshold"),
        ("--fail-if turn.p99", "in quotes"),
        ("--fail-if turn.p90>1", "turn.p50, turn.p95"),
        ("--fail-if cost>1", "needs a real model"),
        ("--agent a", "needs --app"),
        ("--prompts missing", "missing cannot be read"),
        ("--metadata tenant", "KEY=VALUE"),
        ("--token-file token", "needs --server"),
        ("--html missing/load.html", "--html must name a file"),
    ],
)
def test_a_bad_flag_is_named(flags, cause, capsys, monkeypatch, work, untuned):
    monkeypatch.chdir(work)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert cause in capsys.readouterr().err
