from contextlib import suppress

import pytest

from callboard import Agent, CallboardError, Rules, coding_tools, handoff, subagent
from callboard.hooks import Allow, Hook, Rewrite
from callboard.rules import home_file
from callboard.testing import Reply, ScriptedModel, call
from tests.support import echo, fails, logged, payloads

ECHO, TOUCH = "exec_command(echo *)", "exec_command(touch *)"
CODING = coding_tools()


def sh(cmd):
    return call("exec_command", cmd=cmd)


async def fate(harness, session):
    """Prompt it, refuse what it asks, and return what became of its last call, and by what rule."""
    async with session.subscribe() as events:
        await session.prompt("Go.")
        found = None
        async for event in events:
            payload = event.payload
            if event.type == "approval.requested":
                await session.resolve_approval(payload.tool_use_id, False)
                found = "asked", payload.rule
            elif found == ASKED or found == ("asked", ECHO):
                if event.type == "turn.ended":
                    break
            elif event.type == "subagent.started":
                found = payload.session_id
            elif event.type in ("tool.started", "tool.cancelled"):
                found = getattr(payload, "reason", "ran"), payload.rule
            elif event.type == "turn.ended":
                break
    if isinstance(found, str):
        history = await harness.read_history(found)
        [last] = payloads(history, "tool.started") + payloads(history, "tool.cancelled")
        return getattr(last, "reason", "ran"), last.rule
    return found


async def pending(harness, count=1):
    return payloads(await logged(harness, "s", "approval.requested", count), "approval.requested")[
        -1
    ]


def given(permission=None, **rules):
    return {"permission": permission, "rules": Rules(**rules) if rules else None}


OPEN = given("read_only", allow=[ECHO])
RAN, ASKED, REFUSED, DENIED = ("ran", ECHO), ("asked", None), ("read-only", None), ("denied", ECHO)


@pytest.mark.parametrize(
    ("of_harness", "of_agent", "of_session", "wanted"),
    [
        (given("ask", allow=[ECHO]), given(deny=[TOUCH]), given(ask=[TOUCH]), RAN),
        (given("allow", deny=[ECHO]), given(allow=[ECHO]), given(allow=[ECHO]), DENIED),
        (given("allow"), given(ask=[ECHO]), given(allow=[ECHO]), ("asked", ECHO)),
        (OPEN, {}, {}, RAN),
        (given("ask"), OPEN, {}, RAN),
        (given("ask"), {}, OPEN, RAN),
        (OPEN, {}, given("read_only"), REFUSED),
        (OPEN, given("read_only"), {}, REFUSED),
        (given("read_only"), given(allow=[ECHO]), given(allow=[ECHO]), REFUSED),
    ],
)
async def test_levels_add_up_also_after_a_restart(
    host, work, of_harness, of_agent, of_session, wanted
):
    for own in (of_session, {}):
        model = ScriptedModel(sh("echo hi"), "Done.")
        harness = await host(model, tools=CODING, agents=[Agent("a", **of_agent)], **of_harness)
        session = await harness.create_session(
            id="s", exist_ok=True, agent="a", work_dir=work, **own
        )
        assert await fate(harness, session) == wanted
        offered = {tool.name for tool in model.requests[0].tools}
        assert ("exec_command" in offered) == (wanted != REFUSED)
        await harness.close()


@pytest.mark.parametrize("passes", [handoff("b"), subagent(agent="b")], ids=["handoff", "subagent"])
@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        (given("allow", deny=[ECHO]), given(allow=[ECHO]), DENIED),
        (given("allow"), given(deny=[ECHO]), DENIED),
        (given("ask"), given("ask", allow=[ECHO]), ASKED),
        (given("ask", allow=[ECHO]), given("read_only"), REFUSED),
        (given("read_only"), OPEN, REFUSED),
        (given("allow"), OPEN, RAN),
    ],
)
async def test_passing_work_on_sheds_nothing(host, work, passes, first, second, wanted):
    arguments = {"prompt": "Go."} if passes.name == "subagent" else {}
    model = ScriptedModel(call(passes.name, **arguments), sh("echo hi"), default="Done.")
    agents = [Agent("a", tools=[passes], **first), Agent("b", tools=CODING, **second)]
    harness = await host(model, agents=agents)
    assert await fate(harness, await harness.create_session(agent="a", work_dir=work)) == wanted


@pytest.mark.parametrize(
    ("decision", "rules", "wanted"),
    [
        (Allow(), Rules(deny=[ECHO]), DENIED),
        (Allow(), Rules(ask=[ECHO]), ("asked", ECHO)),
        (Rewrite(input={"cmd": "touch f"}), Rules(allow=[ECHO]), ASKED),
    ],
)
async def test_no_hook_gets_a_call_past_a_rule(host, work, decision, rules, wanted):
    hooks, model = [Hook(before_tool=lambda _: decision)], ScriptedModel(sh("echo hi"), "Done.")
    harness = await host(model, tools=CODING, permission="ask", rules=rules, hooks=hooks)
    assert await fate(harness, await harness.create_session(work_dir=work)) == wanted


async def test_always_lasts_through_a_restart_and_a_fork_but_not_a_lockdown(host, work):
    model = ScriptedModel(Reply(calls=[sh("echo a"), sh("echo b")]), "Done.")
    harness = await host(model, tools=CODING, permission="ask")
    await (await harness.create_session(id="s", work_dir=work)).prompt("Go.")
    asked = await pending(harness, 2)
    assert asked.suggested_rules == (ECHO,)
    await harness.close()

    harness = await host(model, tools=CODING, permission="ask")
    session = await harness.resume_session("s")
    with fails("argument.invalid", "refusal"):
        await session.resolve_approval(asked.tool_use_id, False, always=True)
    await session.resolve_approval(asked.tool_use_id, True, always=True)
    started = payloads(await logged(harness, "s", "turn.ended"), "tool.started")
    assert [each.rule for each in started] == [ECHO, ECHO]
    await harness.close()

    for permission, cmd, wanted in (
        ("ask", "echo c", RAN),
        ("ask", "touch f", ASKED),
        ("read_only", "echo c", REFUSED),
    ):
        harness = await host(ScriptedModel(sh(cmd), "Done."), tools=CODING, permission=permission)
        assert await fate(harness, await (await harness.resume_session("s")).fork()) == wanted
        await harness.close()


async def test_always_for_a_subagent_holds_for_the_next_but_not_for_a_read_only_one(host, work):
    tools = [*CODING, subagent(), subagent(name="reader", permission="read_only")]
    steps = [
        step
        for name in ("subagent", "subagent", "reader")
        for step in (call(name, prompt="Go."), sh("echo hi"), "Done.", "Done.")
    ]
    harness = await host(ScriptedModel(*steps), tools=tools, permission="ask")
    session = await harness.create_session(id="s", work_dir=work)
    await session.prompt("Go.")
    await session.resolve_approval((await pending(harness)).tool_use_id, True, always=True)
    await logged(harness, "s", "turn.ended")
    assert [await fate(harness, session), await fate(harness, session)] == [RAN, REFUSED]


async def test_a_deploy_that_adds_a_deny_rule_stops_a_call_that_was_waiting(host, work):
    model = ScriptedModel(sh("touch f"), "Done.")
    harness = await host(model, tools=CODING, permission="ask", rules=Rules(ask=[TOUCH]))
    session = await harness.create_session(id="s", work_dir=work)
    await session.prompt("Go.")
    with fails("argument.invalid", "suggests no rule"):
        await session.resolve_approval((await pending(harness)).tool_use_id, True, always=True)
    await harness.close()
    harness = await host(model, tools=CODING, permission="ask", rules=Rules(deny=[TOUCH]))
    await harness.resume_session("s", continue_turn=True)
    [cancelled] = payloads(await logged(harness, "s", "turn.ended"), "tool.cancelled")
    assert (cancelled.rule, (work / "f").exists()) == (TOUCH, False)


@pytest.mark.parametrize("background", [False, True])
async def test_it_also_stops_the_waiting_call_of_a_subagent(host, work, background):
    model = ScriptedModel(call("subagent", prompt="Go."), default="Done.")
    child = ScriptedModel(sh("touch f"), default="Done.")
    tools = [*CODING, subagent(model=child, background=background)]
    harness = await host(model, tools=tools, permission="ask")
    await (await harness.create_session(id="s", work_dir=work)).prompt("Go.")
    asked = await pending(harness)
    await harness.close()
    harness = await host(model, tools=tools, permission="ask", rules=Rules(deny=[TOUCH]))
    session = await harness.resume_session("s", continue_turn=True)
    with suppress(CallboardError):  # the rule may have ended it already
        await session.resolve_approval(asked.tool_use_id, True)
    await logged(harness, "s", "subagent.reported" if background else "turn.ended")
    [its_id] = [info.id for info in await harness.list_sessions() if info.parent]
    [cancelled] = payloads(await harness.read_history(its_id), "tool.cancelled")
    assert (cancelled.rule, (work / "f").exists()) == (TOUCH, False)


async def test_a_lockdown_closes_what_an_earlier_one_opened(host, work):
    for own, wanted in ((OPEN, RAN), (given("read_only"), REFUSED), (given(allow=[ECHO]), REFUSED)):
        harness = await host(ScriptedModel(sh("echo hi"), "Done."), tools=CODING)
        session = await harness.create_session(id="s", exist_ok=True, work_dir=work, **own)
        assert await fate(harness, session) == wanted
        await harness.close()


async def test_no_file_tool_shows_what_may_not_be_read(scripted, work):
    (work / ".env").write_text("KEY=secret")
    (work / "notes").write_text("KEY=public")
    calls = [call("grep", pattern="KEY"), call("glob", pattern="*"), call("echo", text="secret")]
    calls += call("read", file_path=".env"), call("grep", pattern="KEY", path=".env")
    rules = Rules(deny=["read(.env)", "ec*"])
    session, _ = await scripted(Reply(calls=calls), "Done.", tools=[*CODING, echo], rules=rules)
    await session.run("Go.")
    history = await session.history()
    outputs = {each.output for each in payloads(history, "tool.completed")}
    assert outputs == {"notes:1:KEY=public", "notes"}
    assert len(payloads(history, "tool.cancelled")) == 3


async def test_a_misspelt_rule_is_refused(host):
    harness = await host(ScriptedModel(), tools=[echo], rules=Rules(deny=["exec_comand"]))
    with fails("argument.invalid", "Did you mean exec_command"):
        await harness.create_session()
    harness = await host(ScriptedModel(), tools=[echo])
    for rule in ("Bash", "mcp__crm__*"):
        with fails("argument.invalid", "names no tool"):
            await harness.create_session(rules=Rules(deny=[rule]))
    assert await harness.list_sessions() == []


async def test_the_home_file_allows_nothing_from_inside_the_work_folder(host, home, work):
    text = f'\ufeff// Mine\r\n\r\n{{"allow": [" {ECHO} ",],\r\n"deny": ["{TOUCH}"]}}'
    (home / "rules.json").write_text(text)
    steps = sh("echo hi"), "Done.", sh("echo hi"), "Done.", sh("touch f"), "Done."
    harness = await host(ScriptedModel(*steps), tools=CODING, permission="ask")
    for folder, wanted in ((work, RAN), (home.parent, ASKED), (home.parent, ("denied", TOUCH))):
        assert await fate(harness, await harness.create_session(work_dir=folder)) == wanted
    for text, why in (
        ('{"denny": []}', "'denny' is not"),
        ('{"deny": "edit"}', "a list"),
        ("[]", ""),
    ):
        (home / "rules.json").write_text(text)
        with fails("config.invalid", f"rules.json.*{why}"):
            await harness.create_session(work_dir=work)


def test_the_home_file_allows_nothing_to_a_tenant(home, work):
    (home / "rules.json").write_text(f'{{"allow": ["{ECHO}"], "deny": ["{TOUCH}"]}}')
    assert home_file.read(home).for_session(work, for_tenant=True) == Rules(deny=[TOUCH])


async def test_always_for_a_background_subagent_holds_for_its_parent_and_the_next(host, work):
    child = ScriptedModel(sh("echo a"), "Done.", sh("echo b"), "Done.")
    start = call("subagent", prompt="Go.")
    model = ScriptedModel(start, "Started.", sh("echo c"), start, default="Ok.")
    tools = [*CODING, subagent(background=True, model=child)]
    harness = await host(model, tools=tools, permission="ask")
    session = await harness.create_session(id="s", work_dir=work)
    await session.run("Go.")
    await session.resolve_approval((await pending(harness)).tool_use_id, True, always=True)
    history = await logged(harness, "s", "subagent.reported", 2)
    assert len(payloads(history, "approval.requested")) == 1
    assert [each.rules for each in payloads(history, "rules.granted")] == [(ECHO,)]
