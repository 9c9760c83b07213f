import asyncio
import json
import os
import signal

import pytest

from callboard import CallboardError, subagent
from callboard.cli.output_schema import read_schema
from callboard.cli.run import run_task
from callboard.cli.screen import Screen
from callboard.testing import ScriptedModel, call
from tests.support import log_of, until
from tests.support.model_server import Say, runs
from tests.support.terminal import COMMAND, PIPE, callboard, on_terminal

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TYPED = ("--output-schema", "schema.json")


@pytest.fixture(autouse=True)
def schema(work, monkeypatch):
    (work / "schema.json").write_text(json.dumps(SCHEMA))
    monkeypatch.chdir(work)


def test_a_schema_reads_the_same_as_people_save_it(work):
    schema = {**SCHEMA, "default": None, "$defs": {"a": {}}, "items": {"$ref": "#/$defs/a"}}
    text = "\ufeff// mine\n\n" + json.dumps(schema, indent=1)
    (work / "saved").write_bytes(text.replace("\n", "\r\n").encode())
    assert read_schema(work / "saved") == schema


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (b"[]", "must be"),
        (b"{\n'a'", "line 2"),
        (b'{"type": "text"}', r"\$.type"),
        (b'{"items": {"$ref": "other.json"}}', "other.json"),
        ("{}".encode("utf-16"), "UTF-16"),
        pytest.param(b" " * 2**21, "1 MiB", id="large"),
    ],
)
def test_a_bad_schema_is_refused(work, data, said):
    (work / "bad").write_bytes(data)
    with pytest.raises(CallboardError, match=said):
        read_schema(work / "bad")


async def test_only_the_typed_answer_is_on_stdout_and_it_follows_the_wakeup(server):
    step = runs("read x < gate; echo up; sleep 600", yield_time_ms=0, notify_on_output="up")
    server.script(step, "No JSON", '{"n": 0}', "It is up.", '{"n": 1}')
    os.mkfifo("gate")
    flags = (*TYPED, "--permission=allow", "--instructions", "BE BRIEF")
    child = await asyncio.create_subprocess_exec(
        *COMMAND, "run", "go", *flags, stdout=PIPE, stderr=PIPE
    )
    await child.stderr.readuntil(b"Waiting for")
    await asyncio.to_thread(lambda: os.close(os.open("gate", os.O_WRONLY)))
    assert ((await child.communicate())[0], child.returncode) == (b'{"n":1}\n', 0)
    assert server.requests[0]["messages"][0]["content"].startswith("BE BRIEF")


@pytest.mark.slow
async def test_exit_codes_tell_a_budget_from_a_bad_answer(server, home):
    server.script(runs("true"), "a", "b", "c")
    flags = ("run", "go", "--session=s", "--permission=allow")
    assert (await callboard(*flags, "--max-steps=1", "--max-seconds=500")).code == 3
    done = await callboard(*flags, *TYPED, "--max-steps=9")
    assert (done.code, done.out) == (4, "")
    [changed] = [
        line for line in log_of(home).read_text().splitlines() if "session.configured" in line
    ]
    assert json.loads(changed)["payload"]["turn_budget"]["seconds"] == 500


@pytest.mark.slow
@pytest.mark.parametrize("where", ["files", "postgres"])
async def test_run_goes_on_with_a_session_that_a_server_holds(start, server, request, where):
    env = dict(os.environ)
    if where == "postgres":
        env["CALLBOARD_STORE"] = request.getfixturevalue("url")
    _, client = await start(env=env)
    session = await client.create_session(id="s")
    await session.set_name("Mine")
    refused = await callboard("run", "unheard", "--session=s", "--permission=allow", env=env)
    assert (refused.code, "Leave out --permission" in refused.err) == (2, True)

    server.script(runs("echo theirs"), "Theirs.", runs("touch ours"), '{"n": 2}')
    command = (*COMMAND, "run", "--session=s", *TYPED, "--model=chat/m")
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": PIPE, "stderr": PIPE, "env": env}
    async with session.subscribe() as events:
        await session.prompt("first")
        [*_, asked] = await until(events, "approval.requested")
        child = await asyncio.create_subprocess_exec(*command, "withdrawn", **pipes)
        await until(events, "prompt.queued")
        child.send_signal(signal.SIGINT)
        await child.communicate()
        assert (child.returncode, (await session.status()).queued_messages) == (130, ())
        child = await asyncio.create_subprocess_exec(*command, "second", **pipes)
        await until(events, "prompt.queued")
        await session.resolve_approval(asked.payload.tool_use_id, True)
        out, err = await child.communicate()
    assert (child.returncode, out) == (1, b'{"n":2}\n')
    assert (b"Refused exec_command" in err, b"heirs" in err) == (True, False)
    assert (await client.stats()).open_sessions == 1
    assert [info.id for info in await client.list_sessions(children=False)] == ["s"]


@pytest.mark.slow
async def test_an_approval_given_elsewhere_ends_the_question_here(shop, start, server):
    _, client = await start("--app=shop:harness", "--agent=billing")
    session = await client.create_session(id="s")
    server.script(Say(calls=[("refund", {})]), Say("Refunded so far", hang=True))
    async with session.subscribe() as events, on_terminal("run", "go", "--session=s") as terminal:
        await terminal.expect("Allow?")
        [asked] = (await session.status()).pending_approvals
        await session.resolve_approval(asked.tool_use_id, True)
        await terminal.expect("far")
        terminal.type("\x03")
        assert (await until(events, "turn.ended"))[-1].payload.outcome == "interrupted"
        assert await terminal.child.wait() == 130


async def test_run_waits_for_a_background_subagent(host, work, capsys, monkeypatch):
    monkeypatch.setattr("callboard.cli.run.cancel_on_signals", lambda: None)

    async def answer(request):
        await until(events, "turn.ended")
        return "Found."

    helper = subagent(model=ScriptedModel(answer), background=True)
    model = ScriptedModel(call("subagent", prompt="Look."), "Started.", "It was found.")
    session = await (await host(model, tools=[helper])).create_session(work_dir=work)
    async with session.subscribe() as events:
        assert await run_task("go", lambda: asyncio.sleep(0, session), Screen()) == 0
    assert capsys.readouterr().out == "Started.\nIt was found.\n"


@pytest.mark.slow
async def test_a_server_binds_run_by_its_rules_and_no_lockdown_is_ignored(start, server, home):
    echo, cat = "exec_command(echo *)", "exec_command(cat *)"
    flags = ("run", "go", "--session=s", "--permission=read_only")
    opened = (*flags, "--allow", echo, "--allow", cat)
    server.script("Hello.", runs("echo a"), runs("cat b"), "Done.")
    assert (await callboard(*opened)).code == 0
    _, client = await start("--deny", cat)
    session = await client.resume_session("s")
    await session.set_name("Mine")
    refused = await callboard(*flags)
    assert (refused.code, "Leave out --permission" in refused.err) == (2, True)
    done = await callboard(*opened)
    assert (done.code, f"because the rule {cat} denies it" in done.err) == (0, True)
    history = await session.history()
    decided = [(e.type, e.payload.rule) for e in history if hasattr(e.payload, "rule")]
    assert decided == [("tool.started", echo), ("tool.cancelled", cat)]
