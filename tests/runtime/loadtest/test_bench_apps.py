"""`bench` on a user's own Harness, which runs in a process of its own."""

import json

import pytest

from callboard import Agent, Harness
from callboard.testing import Reply, ScriptedModel, call
from tests.support import never
from tests.support.terminal import callboard

pytestmark = pytest.mark.slow

SHOP = '''
import os, shutil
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
'''
REFUND = {"name": "refund", "arguments": {"order": "7"}}
BRIEF = "--agent", "support", "--metadata", "tenant=north", "--users", "2", "--approvals", "allow"


@pytest.fixture
def bench(work, tmp_path, monkeypatch):
    async def run(*flags, calls=(REFUND,)):
        (work / "p.jsonl").write_text(json.dumps({"prompt": "Refund it.", "calls": calls}))
        if "--replay" not in flags:
            flags = "--prompts", "p.jsonl", "--delay", "0.001", *BRIEF, *flags
        done = await callboard("bench", "--json", *flags, cwd=work)
        assert done.out, done.err
        return done, json.loads(done.out)

    (work / "shop.py").write_text(SHOP)
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    yield run
    assert list(temp.iterdir()) == []


async def leave_unfinished_session(**where):
    model = ScriptedModel(Reply("Let me", hold=never()))
    async with Harness(agents=[Agent("support", model=model)], **where) as harness:
        await (await harness.create_session(id="real", agent="support")).prompt("Help.")
        await model.asked()


async def sessions(**where):
    async with Harness(recovery="off", **where) as harness:
        return {s.id: await harness.read_history(s.id) for s in await harness.list_sessions()}


async def test_real_tools_run_but_no_model_of_the_app_and_no_session_of_its_home(
    bench, server, work
):
    await leave_unfinished_session()
    before = await sessions()
    calls = [REFUND, {"name": "subagent", "arguments": {"prompt": "Check it."}}]
    flags = "--app", "shop:harness", "--duration", "0.2", "--fail-if", "turn.p50>1"
    done, report = await bench(*flags, calls=calls)
    assert "real tools of shop:harness will run" in done.err
    assert (done.code, report["thresholds"][0]["failed"], report["problems"]) == (1, True, [])
    assert (work / "refunds").read_text().count(" north 7\n") == report["prompts"]["done"] >= 2
    assert report["between_deltas"]["count"] > 0
    assert (server.requests, (work / "paid").exists(), await sessions()) == ([], False, before)


async def test_kills_lose_no_prompt_and_a_named_home_keeps_its_own_sessions(bench, server, home):
    await leave_unfinished_session()
    before = await sessions()
    flags = "--app", "shop:harness", "--home", home, "--duration", "0.6", "--kill-every", "0.3"
    done, report = await bench(*flags)
    clean = {"kills": 1, "lost": [], "repeated": [], "unfinished": []}
    assert report["audit"] == {**clean, "accepted": report["prompts"]["done"]}
    assert (done.code, server.requests, await sessions()) == (0, [], before)


async def test_a_named_store_keeps_its_own_sessions(bench, url):
    await leave_unfinished_session(store=url)
    before = await sessions(store=url)
    done, _ = await bench("--app", "shop:harness", "--store", url, "--duration", "0.6")
    assert (done.code, await sessions(store=url)) == (0, before)
    async with Harness(store=url, recovery="off") as harness:
        assert (await harness.usage(metadata={"tenant": "north"})).usage.output_tokens > 0


async def test_the_audit_fails_a_host_that_forgets_its_sessions(bench, home):
    flags = "--app", "shop:forgetful", "--home", home, "--duration", "1", "--kill-every", "0.5"
    done, report = await bench(*flags)
    assert (done.code, len(report["audit"]["lost"])) == (1, report["audit"]["accepted"])
    assert report["audit"]["accepted"] > 0


async def test_a_recorded_session_is_played_through_kills_and_to_an_app(bench, host, home, work):
    async def refund(order: str) -> str:
        """Refund an order."""
        return "refunded"

    model = ScriptedModel(call("refund", order="9"), "It is refunded.")
    harness = await host(model, agents=[Agent("support", tools=[refund])])
    session = await harness.create_session(id="s", agent="support", metadata={"tenant": "south"})
    await session.run("Refund order 9.")
    flags = "--replay", home / "sessions/s/log.jsonl", "--users", "1", "--duration", "0.4"
    done, report = await bench(*flags, "--kill-every", "0.2")
    assert (done.code, report["audit"]["kills"], report["audit"]["lost"]) == (0, 1, [])
    done, report = await bench(*flags, "--app", "shop:harness", "--approvals", "allow")
    assert (work / "refunds").read_text().count(" south 9\n") == report["prompts"]["done"] > 0
    assert (done.code, report["sessions"]) == (0, report["prompts"]["done"])
