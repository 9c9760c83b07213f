import pytest

from callboard import (
    Agent,
    Budget,
    CallboardError,
    Harness,
    Rules,
    Usage,
    ask_user,
    coding_tools,
    external_tool,
    handoff,
    subagent,
    tool,
)
from callboard.hooks import Allow, Ask, Deny, Hook, Rewrite
from callboard.model import ModelError, ModelInfo, Price
from callboard.testing import Reply, ScriptedModel, call, replay
from callboard.testing.recordings import read_recording
from tests.support import QUICK, ROOT

RAN = []


async def lookup(order: int) -> str:
    """Find an order."""
    RAN.append(order)
    return f"order {order}\nby ann@example.com"


async def refund(order: int, euros: int) -> str:
    """Pay back."""
    RAN.append(order)
    return "paid"


def shop(**changes):
    tools = [lookup, tool(refund, needs_approval=True)]
    return Harness(**{"tools": tools, "permission": "allow", **changes})


async def record(app, *prompts, **options):
    async with app:
        session = await app.create_session(id="s", **options)
        for prompt in prompts:
            await session.run(prompt)
    RAN.clear()
    return app.home_dir / "sessions/s/log.jsonl"


def places(report):
    return [(d.type, d.tool_name, d.today.partition(":")[0]) for d in report.divergences]


@pytest.fixture
async def log():
    both = Reply(calls=[call("refund", order=1, euros=5), call("refund", order=2, euros=500)])
    first = Reply(calls=[call("lookup", order=1)], usage=Usage(input_tokens=900, output_tokens=100))
    info = ModelInfo(provider="p", id="m", cost=Price(input=1_000, output=1_000))
    model = ScriptedModel(first, both, "Done.", call("lookup", order=3), "Bye.", info=info)
    return await record(shop(model=model), "Refund.", "More.")


async def test_the_same_code_agrees_with_no_model_tool_or_trace_in_the_home(log, home):
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    seen = []

    async def watch(call):
        seen.append((call.session.id, len(call.messages), str(call.model)))

    report = await replay(log, lambda: shop(model="no/key", hooks=[Hook(before_model=watch)]))
    assert str(report) == (
        "No divergence in 1 session: 2 turns, 5 model requests and 4 calls checked."
    )
    assert seen == [("s", count, "p/m") for count in (1, 3, 5, 7, 9)]
    assert RAN == []
    assert before == {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


async def test_a_changed_tool_schema_hook_rule_and_budget_are_found_at_their_events(log):
    async def other_lookup(order: int) -> str:
        return f"order {order}\nby \x1b[2Jbob" if order == 3 else await lookup(order)

    async def other_refund(order: int, euros: int, reason: str) -> str: ...

    async def cap(call):
        return Deny("Too much.") if call.input.get("euros", 0) > 100 else None

    async def mask(call):
        return Rewrite(output=call.output.replace("ann@", "*@"))

    logged = read_recording(log).events
    starts, ends, replies = (
        [event.seq for event in logged if event.type == kind]
        for kind in ("tool.started", "tool.completed", "model.request-completed")
    )
    changed = tool(other_lookup, name="lookup")
    for changes, live, seqs, today in [
        ({"tools": [changed, refund]}, True, ends[3:], "tool.completed as completed"),
        ({"tools": [lookup, tool(other_refund, name="refund")]}, False, starts[1:3], "as failed"),
        ({"tools": [refund]}, False, starts[::3], "There is no tool named 'lookup'"),
        ({"hooks": [Hook(before_tool=cap)]}, False, starts[2:3], "Too much."),
        ({"hooks": [Hook(after_tool=mask)]}, False, ends[::3], "by *@example.com"),
        ({"rules": Rules(deny=["lookup"])}, False, starts[::3], "the rule lookup denies"),
        ({"permission": "ask"}, False, starts[1:3], "approval.requested"),
        ({"turn_budget": Budget(steps=2)}, False, replies[2:3], "limit.turn_steps"),
        ({"turn_budget": Budget(cost=0.99)}, False, replies[1:3], "limit.turn_cost"),
    ]:
        report = await replay([log], shop(**changes), live_tools=live)
        assert [each.seq for each in report.divergences] == seqs, report
        assert all(today in each.today for each in report.divergences), report
        assert all(f"s #{seq}" in str(report) for seq in seqs)
        if live:
            assert "  order 3\n- by ann@example.com\n+ by \\x1b[2Jbob\n" in str(report)
    with pytest.raises(CallboardError, match="lokup"):
        await replay(log, shop(rules=Rules(deny=["lokup"])))


async def test_a_live_model_diverges_by_its_calls_and_not_by_their_order_or_its_words(log):
    both = Reply(calls=[call("refund", euros=500, order=2), call("refund", order=1, euros=5)])
    busy = ModelError("server", "Busy.", retry_after=0)
    model = ScriptedModel(
        busy, call("lookup", order=1), both, "Other.", call("lookup", order=4), ""
    )
    app = shop(model=model, instructions="New.", limits=QUICK)
    [found] = (await replay(log, app, live_model=True)).divergences
    assert found.today == 'the model calls\nlookup {"order": 4}'
    assert {request.system for request in model.requests} == {"New."}
    assert "order 3" in model.requests[-1].messages[-1].results[0].text
    assert RAN == []
    with pytest.raises(CallboardError, match="no step left"):
        await replay(log, app, live_model=True)


async def test_answers_results_and_what_hooks_made_of_them_come_from_the_log():
    async def wrap(call):
        return Rewrite(output=f"<data size={len(call.output)}>{call.output}</data>")

    async def review(call):
        return Ask() if call.text == "Done." else None

    far = external_tool("far", "", {}, needs_approval=True)

    def app(hook=wrap, **more):
        tools = [lookup, tool(refund, needs_approval=True), ask_user, far]
        hooks = [Hook(after_tool=hook, after_model=review)]
        return shop(tools=tools, permission="ask", hooks=hooks, **more)

    calls = [call("refund", order=n, euros=1) for n in (1, 2)]
    calls += [call("ask_user", question="Which?"), call("far"), call("lookup", order=1)]
    async with app(model=ScriptedModel(Reply(calls=calls), "Done.")) as harness:
        session = await harness.create_session(id="s")
        async with session.subscribe() as feed:
            await session.prompt("Go.")
            async for event in feed:
                asked = event.payload
                if event.type == "approval.requested":
                    await session.resolve_approval(asked.tool_use_id, asked.input.get("order") != 2)
                elif event.type == "question.asked":
                    await session.answer_question(asked.id, "That.")
                elif event.type == "tool.deferred":
                    await session.submit_result(asked.tool_use_id, "here")
                elif event.type == "turn.ended":
                    break
    report = await replay(harness.home_dir, app())
    assert (report.divergences, report.calls) == ([], 5)
    assert report.unchecked == {"texts to which a hook adds what they already have": 2}
    report = await replay(harness.home_dir, app(), live_tools=True)
    assert (report.divergences, report.unchecked) == ([], {})
    assert [d.tool_name for d in (await replay(harness.home_dir, app(None))).divergences] == ["far"]


@pytest.mark.parametrize("background", [False, True])
async def test_handoffs_and_subagents_follow_todays_agents(background):
    def app(front="front", model=None, **helpers):
        desk = [subagent(agent="helper", background=background)]
        agents = [
            Agent(front, tools=[handoff("desk")]),
            Agent("desk", tools=desk),
            Agent("helper", tools=[lookup], model=model, **helpers),
        ]
        script = ScriptedModel(call("handoff_to_desk"), call("subagent", prompt="?"), default="Ok.")
        return Harness(model=script, agents=agents)

    async with app(model=ScriptedModel(call("lookup", order=1), "Found.")) as harness:
        session = await harness.create_session(id="s", agent="front")
        async with session.subscribe() as feed:
            await session.prompt("Go.")
            awaited = ["subagent.reported"] * background + ["turn.ended"]
            async for event in feed:
                awaited = awaited[event.type == awaited[0] :]
                if not awaited:
                    break
    home = harness.home_dir
    report = await replay(home, app(), live_tools=True)
    assert (report.divergences, report.sessions, report.calls) == ([], 2, 3)
    [found] = (await replay(home, app(rules=Rules(deny=["lookup"])))).divergences
    assert (found.session_id[:4], found.tool_name) == ("sub-", "lookup")
    assert "lacks the agent 'front'" in str(await replay(home, app("door")))
    assert not (await replay(home, app("door"), agent="door")).divergences
    with pytest.raises(CallboardError, match="without their parents"):
        await replay(next(home.glob("sessions/sub-*")), app())


async def test_live_tools_work_in_a_copy_and_path_rules_need_no_folder(work):
    (work / "a").write_text("old\n")
    (work / "link").symlink_to(work / "a")
    edit = call("edit", file_path=str(work / "link"), old_string="old", new_string="new")
    model = ScriptedModel(call("read", file_path="a"), edit, call("read", file_path="a"), "Done.")
    log = await record(shop(model=model, tools=coding_tools()), "Edit.", work_dir=work)
    (work / "a").write_text("old\n")
    report = await replay(log, shop(tools=coding_tools()), live_tools=True, work_dir=work)
    assert (report.divergences, report.calls) == ([], 3)
    assert len((await replay(log, shop(tools=coding_tools()), live_tools=True)).divergences) == 3
    assert (work / "a").read_text() == "old\n"
    work.rename(work.with_name("gone"))
    report = await replay(log, shop(tools=coding_tools(), rules=Rules(deny=["edit(link)"])))
    assert places(report) == [("tool.started", "edit", "tool.cancelled as denied")]


async def test_the_logs_of_format_1_replay():
    async def trust(call):
        return Allow() if call.name == "subagent" else None

    tools = [*coding_tools(), ask_user, subagent()]
    app = Harness(tools=tools, permission="allow", hooks=[Hook(before_tool=trust)])
    report = await replay(sorted(ROOT.glob("tests/fixtures/format-1*.jsonl")), app)
    assert (report.divergences, report.turns, report.replies, report.calls) == ([], 4, 7, 6)


async def test_a_script_from_a_log_gives_its_replies(log):
    model = ScriptedModel.from_log(log, strict=True)
    async with shop(model=model) as harness:
        session = await harness.create_session()
        assert (await session.run("Refund.")).text == "Done."
        with pytest.raises(AssertionError, match="2 unused step"):
            model.check()
        assert (await session.run("More.")).text == "Bye."
    assert RAN == [1, 1, 2, 3]
    model.check()


async def test_a_strict_script_fails_on_a_tool_that_is_not_offered():
    model = ScriptedModel(call("lokup", order=1), strict=True)
    async with shop(model=model) as harness:
        with pytest.raises(CallboardError, match="'lokup', but the tools are: lookup, refund"):
            await (await harness.create_session()).run("Go.")
    with pytest.raises(AssertionError, match="lokup"):
        model.check()
