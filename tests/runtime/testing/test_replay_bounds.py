"""What a replay must not pass over, and what it must not reach."""

import json
import sys

import pytest

from callboard import Agent, CallboardError, Harness, Rules, coding_tools, subagent
from callboard.hooks import Hook, Rewrite
from callboard.testing import ScriptedModel, call, replay
from tests.runtime.testing.test_replay import RAN, lookup, places, record, refund, shop
from tests.support import ROOT


def looks_up():
    return ScriptedModel(call("lookup", order=1), "Done.")


async def test_a_tool_that_configure_no_longer_supplies_is_found():
    def app(*tools, **more):
        return Harness(configure=lambda *_: {"tools": tools}, **more)

    log = await record(app(lookup, model=looks_up()), "Go.")
    assert places(await replay(log, app(lookup))) == []
    assert "no tool named 'lookup'" in str(await replay(log, app(refund)))


async def test_a_sessions_own_tools_and_hooks_are_counted_as_not_compared():
    model = ScriptedModel(call("subagent", prompt="?"), call("lookup", order=1), default="Done.")
    own = [Hook(before_tool=lambda c: Rewrite(input={"order": 2}) if c.name == "lookup" else None)]
    helper = subagent()
    log = await record(shop(model=model, tools=[helper]), "Go.", tools=[helper, lookup], hooks=own)
    report = await replay(log, shop(tools=[helper]))
    assert (report.divergences, report.sessions) == ([], 2)
    assert "hooks that only this session had" in str(report)


async def test_a_subagents_lost_tool_or_hook_is_found_and_a_denied_one_runs_nothing():
    second = Hook(before_tool=lambda c: Rewrite(input={"order": 2}))

    def app(tools=(lookup,), hooks=(second,), **more):
        helper = Agent("helper", tools=tools, hooks=hooks, model=looks_up())
        model = ScriptedModel(call("subagent", prompt="?"), "Done.")
        return shop(model=model, tools=[subagent(agent="helper")], agents=[helper], **more)

    log = await record(app(), "Go.")
    assert places(await replay(log, app())) == []
    assert [d.tool_name for d in (await replay(log, app(tools=[refund]))).divergences] == ["lookup"]
    for changes, found in [
        ({"hooks": ()}, ("tool.screened", "lookup", "tool.started")),
        (
            {"rules": Rules(deny=["subagent"])},
            ("tool.started", "subagent", "tool.cancelled as denied"),
        ),
    ]:
        assert places(await replay(log, app(**changes), live_tools=True)) == [found]
        assert RAN == []


@pytest.mark.slow
async def test_a_real_mcp_server_runs_only_when_live_and_is_missed_when_removed(work):
    server = {"command": sys.executable, "args": [str(ROOT / "tests/runtime/mcp/shop.py")]}
    servers = {"shop": {**server, "waitSeconds": 60}}
    model = ScriptedModel(call("mcp__shop__add", a=1, b=2), "Done.")
    log = await record(shop(model=model, mcp_servers=servers), "Go.")
    log.write_text(log.read_text().replace('"output":"3"', '"output":"4"'))
    [found] = (await replay(log, shop(mcp_servers=servers), live_tools=True)).divergences
    assert (found.logged[-1], found.today[-1]) == ("4", "3")

    servers = {"shop": {"command": "touch", "args": [str(work / "started")]}}
    report = await replay(log, shop(mcp_servers=servers))
    assert not report.divergences
    assert "the schemas of calls to MCP servers" in str(report)
    report = await replay(log, shop(mcp_servers=servers, rules=Rules(deny=["mcp__shop__*"])))
    assert len(report.divergences) == 1
    for fewer in ({}, {"shop": {**servers["shop"], "excludeTools": ["add"]}}):
        assert "no tool named 'mcp__shop__add'" in str(await replay(log, shop(mcp_servers=fewer)))
    assert not (work / "started").exists()


async def test_guidance_comes_only_from_a_folder_that_the_caller_names(work):
    (work / "AGENTS.md").write_text("Private.")
    (skill := work / ".agents/skills/tidy").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidy.\n---\nTidy up.")
    model = ScriptedModel(call("load_skill", name="tidy"), "Done.")
    log = await record(Harness(model=model, tools=coding_tools()), "Go.", work_dir=work)
    for folder in (None, work):
        seen = set()
        hooks = [Hook(before_model=lambda c, seen=seen: seen.add("Private." in c.system))]
        report = await replay(log, Harness(tools=coding_tools(), hooks=hooks), work_dir=folder)
        assert (report.divergences, seen) == ([], {bool(folder)})


async def test_live_commands_and_rules_follow_the_work_folder_to_its_copy(work, monkeypatch):
    monkeypatch.setenv("HOME", str(work.parent))
    (work / "a").write_text(f"{work}/a\n")
    names = f"~/{work.name}/b $HOME/{work.name}/c {work}/d"
    touch = call("exec_command", cmd=f"touch {names}; test -e .git && touch $(cut -c9- .git)/e; :")
    model = ScriptedModel(call("read", file_path="a"), touch, "Done.")
    log = await record(shop(model=model, tools=coding_tools()), "Go.", work_dir=work)
    for name in "bcd":
        (work / name).unlink()
    (work / ".git").write_text(f"gitdir: {work}\n")
    report = await replay(log, shop(tools=coding_tools()), live_tools=True, work_dir=work)
    assert sorted(path.name for path in work.iterdir()) == [".git", "a"]
    assert (places(report), report.calls) == ([], 2)
    app = shop(tools=coding_tools(), rules=Rules(deny=[f"read({work}/a)"]))
    report = await replay(log, app, live_tools=True, work_dir=work)
    assert places(report)[0] == ("tool.started", "read", "tool.cancelled as denied")


@pytest.mark.parametrize("torn", [b'{"seq":99,"ts', b"\0" * 99, b'{"seq":9\0\0\n\0'], ids=range(3))
async def test_the_torn_end_of_a_log_is_left_out_as_its_host_would_do(torn, work):
    log = await record(shop(model=looks_up()), "Go.")
    whole = log.read_bytes()
    for path in (log, work / "copy.jsonl"):
        path.write_bytes(whole + torn)
        report = await replay(path, shop())
        assert (report.divergences, report.replies) == ([], 2)
        assert report.unchecked == {"torn ends of logs": 1}
        path.write_bytes(b"".join(whole.splitlines(keepends=True)[:-2]).rstrip())
        assert (await replay(path, shop())).replies == 2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("subagent.started", {"session_id": "../../other"}),
        ("session.created", {"chosen": {"rules": {"never": []}}}),
        ("session.created", {"work_dir": "\0"}),
        ("tool.completed", {"tool_use_id": "other"}),
    ],
    ids=range(4),
)
async def test_a_log_that_no_host_wrote_is_damaged(kind, changes):
    model = ScriptedModel(call("subagent", prompt="?"), default="Done.")
    log = await record(shop(model=model, tools=[subagent()]), "Go.")
    lines = [*map(json.loads, log.read_text().splitlines())]
    next(line for line in lines if line["type"] == kind)["payload"].update(changes)
    log.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with pytest.raises(CallboardError, match=r"log\.jsonl is damaged"):
        await replay(log, shop(tools=[subagent()]))


@pytest.mark.parametrize("before", ["prompt.queued", "turn.started", "message.append"])
async def test_a_turn_that_ends_before_its_prompt_is_damaged(before):
    log = await record(shop(model=ScriptedModel(default="Done.")), "Go.")
    lines = [*map(json.loads, log.read_text().splitlines())]
    kinds = [line["type"] for line in lines]
    lines.insert(kinds.index(before), lines.pop(kinds.index("turn.ended")))
    log.write_text("".join(f"{json.dumps(x | {'seq': n})}\n" for n, x in enumerate(lines, 1)))
    with pytest.raises(CallboardError, match=r"log\.jsonl is damaged"):
        await replay(log, shop())
