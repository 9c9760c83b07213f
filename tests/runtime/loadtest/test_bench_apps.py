"""`bench` on a user's own Harness, which runs in a process of its own."""

import asyncio
import json
from pathlib import Path

import pytest

from callboard import Agent, CallboardError, Harness
from callboard.cli.bench_flags import BenchFlags
from callboard.testing import Reply, ScriptedModel, call
from tests.support import never
from tests.support.terminal import callboard

pytestmark = pytest.mark.slow

SHOP = '''
import os, shutil, socket, subprocess
from callboard import *
from callboard.testing import ScriptedModel

print("An app may print.")

@tool(needs_approval=True)
def refund(context: ToolContext, order: str) -> str:
    """Refund an order."""
    with open("refunds", "a") as file:
        print(context.session.id, context.session.metadata["tenant"], order, file=file)
    return "refunded"

async def configure(session_id, metadata):
    return {"model": ["chat/m", "chat/m"]} if session_id.endswith("1") else None

paid = ScriptedModel(default=lambda _: open("paid", "w").close() or "paid")
tools = [refund, subagent(agent="expert")]
agents = [Agent("support", model=["chat/m", paid], tools=tools), Agent("expert", model=paid)]
harness = Harness(model="chat/m", agents=agents, configure=configure, auto_name=True)

def forgetful():
    shutil.rmtree(os.path.join(os.environ["CALLBOARD_HOME"], "sessions"), ignore_errors=True)
    return harness

def stuck():
    with socket.create_connection(("127.0.0.1", int(os.environ["TEST_PORT"]))) as held:
        child = subprocess.Popen(["sleep", "600"], stdin=held)
        held.sendall(b"!")
        child.wait()
'''
REFUND = {"name": "refund", "arguments": {"order": "7"}}
BRIEF = {"agent": "support", "metadata": ["tenant=north"], "prompts": Path("p.jsonl"), "delay": 0}


@pytest.fixture(autouse=True)
def shop(work, tmp_path, monkeypatch):
    (work / "shop.py").write_text(SHOP)
    (work / "p.jsonl").write_text(json.dumps({"prompt": "Refund it.", "calls": [REFUND]}))
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setattr("tempfile.tempdir", str(temp))
    monkeypatch.chdir(work)
    yield
    assert list(temp.iterdir()) == []


async def bench(app, stop=None, **flags):
    experiment = BenchFlags(app=f"shop:{app}", users=1, approvals="allow", **flags).experiment()
    return await experiment.run(stop or never(), lambda _: None)


async def leave_unfinished_session(**where):
    model = ScriptedModel(Reply("Let me", hold=never()))
    async with Harness(agents=[Agent("support", model=model)], **where) as harness:
        await (await harness.create_session(id="real", agent="support")).prompt("Help.")
        await model.asked()


async def sessions(**where):
    async with Harness(recovery="off", **where) as harness:
        return {s.id: await harness.read_history(s.id) for s in await harness.list_sessions()}


async def test_real_tools_run_but_no_model_of_the_app_and_no_session_of_its_home(server, work):
    await leave_unfinished_session()
    before = await sessions()
    calls = [REFUND, {"name": "subagent", "arguments": {"prompt": "Check it."}}]
    (work / "p.jsonl").write_text(json.dumps({"prompt": "Refund it.", "calls": calls}))
    flags = (
        "--app shop:harness --agent support --metadata tenant=north --prompts p.jsonl --delay 0 "
        "--users 2 --approvals allow --duration 0.1 --fail-if turn.p50>0 --json"
    )
    done = await callboard("bench", *flags.split(), cwd=work)
    assert "real tools of shop:harness will run" in done.err
    report = json.loads(done.out)
    assert (done.code, report["thresholds"][0]["failed"], report["problems"]) == (1, True, [])
    assert (work / "refunds").read_text().count(" north 7\n") == report["prompts"]["done"] >= 2
    assert (server.requests, (work / "paid").exists(), await sessions()) == ([], False, before)


async def test_kills_lose_no_prompt_and_a_named_home_keeps_its_own_sessions(server, home):
    await leave_unfinished_session()
    before = await sessions()
    report = await bench("harness", **BRIEF, home=home, duration=0.4, kill_every=0.2)
    assert (report.audit.kills, report.audit.accepted) == (1, report.prompts["done"])
    assert (report.failed, server.requests, await sessions()) == (False, [], before)


async def test_the_audit_fails_a_host_that_forgets_its_sessions(home):
    report = await bench("forgetful", **BRIEF, home=home, duration=0.4, kill_every=0.2)
    assert report.failed
    assert len(report.audit.lost) == report.audit.accepted > 0


async def test_a_recording_is_played_to_an_app_on_a_store_that_keeps_its_own_sessions(
    host, home, work, url
):
    async def refund(order: str) -> str:
        """Refund an order."""
        return "refunded"

    model = ScriptedModel(call("refund", order="9"), "It is refunded.")
    harness = await host(model, agents=[Agent("support", tools=[refund])])
    session = await harness.create_session(id="s", agent="support", metadata={"tenant": "south"})
    await session.run("Refund order 9.")
    await leave_unfinished_session(store=url)
    before = await sessions(store=url)
    report = await bench("harness", replay=[home], store=url, duration=0.1)
    assert (work / "refunds").read_text().count(" south 9\n") == report.prompts["done"] > 0
    assert (report.failed, report.sessions) == (False, report.prompts["done"])
    assert await sessions(store=url) == before
    async with Harness(store=url, recovery="off") as harness:
        assert (await harness.usage(metadata={"tenant": "south"})).usage.output_tokens > 0


async def test_a_stop_ends_an_app_that_never_loads_and_what_it_started(monkeypatch):
    async def hold(reader, writer):
        await reader.readexactly(1)
        stop.set()
        await reader.read()  # it ends when no process has the socket
        writer.close()
        gone.set()

    stop, gone = asyncio.Event(), asyncio.Event()
    async with await asyncio.start_server(hold, "127.0.0.1", 0) as listener:
        monkeypatch.setenv("TEST_PORT", str(listener.sockets[0].getsockname()[1]))
        with pytest.raises(CallboardError, match="stopped before"):
            await bench("stuck", stop)
        await gone.wait()
