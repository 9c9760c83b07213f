"""A session follows its agent's present definition, and can be passed to another."""

import pytest

from callboard import Agent, Budget, Harness, ToolContext, handoff, subagent, tool
from callboard.hooks import Deny, Hook
from callboard.sandbox import NoSandbox
from callboard.testing import Reply, ScriptedModel, call
from tests.support import echo, fails, offered, payloads, results, types, until

TO_B = call("handoff_to_b")


@tool(needs_approval=True)
def refund() -> str:
    return "paid"


async def test_a_deploy_reaches_an_old_session_and_its_log_shows_that(host):
    harness = await host(ScriptedModel("Hi."), agents=[Agent("a", instructions="Old.")])
    await (await harness.create_session(id="s", agent="a")).run("Hi.")
    await harness.close()
    model = ScriptedModel("Hi.")
    harness = await host(agents=[Agent("a", instructions="New.", tools=[echo], model=model)])
    await (session := await harness.resume_session("s")).run("Again.")
    assert offered(model.requests[0]) == ("New.", ["echo"])
    [changed] = payloads(await session.history(), "session.configured")
    assert (changed.instructions, changed.tools) == ("New.", ("echo",))
    await session.close()
    session = await harness.resume_session("s")
    assert len(payloads(await session.history(), "session.configured")) == 1
    assert (await session.status()).agent == (await harness.list_sessions())[0].agent == "a"


async def test_what_a_session_chose_for_itself_outlasts_a_deploy(host):
    harness = await host(ScriptedModel(), agents=[Agent("a", tools=[echo, refund])])
    own = {"instructions": "Mine.", "tools": [echo], "permission": "read_only"}
    await harness.create_session(id="s", agent="a", **own)
    await harness.close()
    agent = Agent("a", instructions="New.", tools=[echo, refund], permission="allow")
    harness = await host(model := ScriptedModel("Hi."), agents=[agent])
    await (session := await harness.resume_session("s")).run("Hi.")
    assert offered(model.requests[0]) == ("Mine.", ["echo"])
    assert payloads(await session.history(), "session.configured") == []


async def test_a_permission_from_configure_is_not_widened_by_a_host_that_lacks_it(host):
    async def configure(session_id, metadata):
        return {"permission": "read_only"}

    agents = [Agent("a", tools=[refund])]
    harness = await host(ScriptedModel(), agents=agents, configure=configure)
    await harness.create_session(id="s", agent="a")
    await harness.close()
    harness = await host(model := ScriptedModel("Hi."), agents=agents)
    await (await harness.resume_session("s")).run("Hi.")
    assert model.requests[0].tools == ()


@pytest.mark.parametrize("is_open", [True, False])
async def test_a_session_with_no_agent_can_be_given_one(host, is_open):
    model = ScriptedModel(default="Hi.")
    harness = await host(model, agents=[Agent("a", instructions="A.", tools=[echo])])
    session = await harness.create_session(id="s")
    if not is_open:
        await session.close()
    await (await harness.resume_session("s", agent="a")).run("Hi.")
    assert offered(model.requests[0]) == ("A.", ["echo"])


async def test_a_handoff_takes_effect_from_the_next_step_and_lasts(host):
    agents = [
        Agent("a", instructions="A.", tools=[handoff("b")]),
        Agent("b", instructions="B.", tools=[echo]),
    ]
    harness = await host(model := ScriptedModel(TO_B, default="Hi."), agents=agents)
    await (session := await harness.create_session(id="s", agent="a")).run("Hi.")
    await session.close()
    await (await harness.create_session(id="s", agent="a", exist_ok=True)).run("Again.")
    assert [*map(offered, model.requests)] == [("A.", ["handoff_to_b"]), *[("B.", ["echo"])] * 2]


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_models_handoff_sheds_nothing_that_bound_the_session(host, reloads):
    class Jail:
        def wrap(self, launch):
            return launch.argv

    def launcher(context: ToolContext) -> str:
        return type(context.workspace.confinement.launcher).__name__

    no_echo = Hook(before_tool=lambda asked: Deny("No echo.") if asked.name == "echo" else None)
    agents = [
        Agent("a", tools=[handoff("b")], permission="read_only", hooks=[no_echo], launcher=Jail()),
        Agent("b", tools=[echo, refund, launcher], permission="allow", launcher=NoSandbox()),
    ]
    tries = Reply(calls=[call("echo", text="x"), call("refund"), call("launcher")])
    harness = await host(model := ScriptedModel(TO_B, "Passed.", tries, "Done."), agents=agents)
    await (session := await harness.create_session(id="s", agent="a")).run("Hi.")
    if reloads:
        await session.close()
        session = await harness.resume_session("s")
    await session.run("Try.")
    denied, refused, jailed = (result.text for result in results(model.requests[-1])[1:])
    assert ("No echo." in denied, "read-only" in refused, jailed) == (True, True, "Jail")


async def test_the_hosts_set_agent_gives_the_new_agents_own_permission(host):
    agents = [Agent("a", permission="read_only"), Agent("b", tools=[refund])]
    harness = await host(model := ScriptedModel(call("refund"), "Done."), agents=agents)
    await (session := await harness.create_session(agent="a")).set_agent("b")
    await session.run("Refund.")
    assert results(model.requests[-1])[0].text == "paid"


async def test_a_handoff_stays_within_the_budget(host):
    agents = [
        Agent("a", tools=[handoff("b")], turn_budget=Budget(steps=3)),
        Agent("b", tools=[echo], turn_budget=Budget(steps=50)),
    ]
    model = ScriptedModel(TO_B, default=call("echo", text="x"))
    outcome = await (await (await host(model, agents=agents)).create_session(agent="a")).run("Go.")
    assert (outcome.error.code, len(model.requests)) == ("limit.turn_steps", 3)


async def test_a_call_that_waits_beside_a_handoff_keeps_its_own_agents_tool(host):
    agents = [Agent("a", tools=[handoff("b"), refund]), Agent("b", instructions="B.")]
    model = ScriptedModel(Reply(calls=[TO_B, call("refund")]), "Done.")
    harness = await host(model, agents=agents, permission="ask")
    session = await harness.create_session(id="s", agent="a")
    async with session.stream("Go.", prompt_id="p") as turn:
        await until(turn, "tool.completed")
    await harness.close()
    session = await (await host(model, agents=agents, permission="ask")).resume_session("s")
    await session.resolve_approval((await session.status()).pending_approvals[0].tool_use_id, True)
    await session.outcome("p")
    assert (results(model.requests[1])[1].text, offered(model.requests[1])) == ("paid", ("B.", []))


async def test_an_agent_runs_as_a_child_with_no_wider_permission_and_no_handoff(host):
    agents = [
        Agent("a", instructions="A.", tools=[subagent(agent="b")], permission="read_only"),
        Agent("b", instructions="B.", tools=[echo, refund, handoff("a")], permission="allow"),
    ]
    model = ScriptedModel(call("subagent", prompt="x"), "Found.", "Done.")
    harness = await host(model, agents=agents)
    await (await harness.create_session(agent="a")).run("Go.")
    assert offered(model.requests[1]) == ("B.", ["echo"])
    assert [info.agent for info in await harness.list_sessions()] == ["b", "a"]


async def test_a_child_that_is_an_agent_is_no_wider_after_a_reload_or_in_a_fork(host):
    agents = [Agent("a", tools=[subagent(agent="b")], permission="ask"), Agent("b", tools=[refund])]
    model = ScriptedModel(call("subagent", prompt="x"), "Found.", "Done.", default=call("refund"))
    harness = await host(model, agents=agents)
    await (await harness.create_session(agent="a")).run("Go.")
    child = await harness.resume_session((await harness.list_sessions())[0].id, tools=[refund])
    for session in (child, await child.fork()):
        async with session.stream("Refund.") as turn:
            assert "tool.started" not in types(await until(turn, "approval.requested"))


async def test_a_fork_has_its_sources_agent(host):
    agents = [Agent("a", tools=[handoff("b")]), Agent("b")]
    harness = await host(ScriptedModel(TO_B, "Hi."), agents=agents)
    await (session := await harness.create_session(id="s", agent="a")).run("Hi.")
    assert (await (await session.fork(at=1)).status()).agent == "b"
    assert (await harness.list_sessions())[0].forked_from == "s"


async def test_mistakes_are_named_and_leave_nothing(host):
    with fails("agent.not_found", "handoff_to_b"):
        Harness(agents=[Agent("a", tools=[handoff("b")])])
    with fails("argument.invalid", "Two agents"):
        Harness(agents=[Agent("a"), Agent("a")])
    with fails("argument.invalid", "name"):
        Agent("a b")
    harness = await host(ScriptedModel(), agents=[Agent("a")])
    with fails("agent.not_found", "Its agents are: a"):
        await harness.create_session(agent="b")
    assert await harness.list_sessions() == []
    with fails("agent.not_found"):
        await (await harness.create_session()).set_agent("b")


async def test_a_handoff_to_a_narrower_agent_binds_a_sessions_own_permission(host):
    agents = [Agent("a", tools=[handoff("b")]), Agent("b", tools=[refund], permission="read_only")]
    harness = await host(model := ScriptedModel(TO_B, default="Hi."), agents=agents)
    await (session := await harness.create_session(id="s", agent="a", permission="allow")).run(
        "Hi."
    )
    await session.close()
    await (await harness.resume_session("s")).run("Again.")
    assert [request.tools for request in model.requests[1:]] == [(), ()]


async def test_what_configure_gives_outranks_a_subagents_agent_and_outlasts_configure(host):
    def whose(context: ToolContext) -> str:
        return context.deps

    async def configure(session_id, metadata):
        return {"deps": "tenant's", "tools": tools[:2]} if session_id == "s" else None

    tools = [whose, subagent(agent="a"), refund]
    agents = [Agent("a", tools=tools, deps="host's")]
    model = ScriptedModel(call("subagent", prompt="x"), call("whose"), default="Done.")
    harness = await host(model, agents=agents, configure=configure)
    await (await harness.create_session(id="s", agent="a")).run("Go.")
    assert results(model.requests[2])[0].text == "tenant's"
    await harness.close()
    await (await (await host(model, agents=agents)).resume_session("s", deps="given")).run("Go.")
    assert offered(model.requests[-1])[1] == ["whose", "subagent"]


async def test_a_budget_outlasts_the_agent_that_set_it(host):
    model = ScriptedModel(default=call("echo", text="x"))
    agents = [Agent("a", turn_budget=Budget(steps=2)), Agent("b", tools=[echo])]
    harness = await host(model, agents=agents)
    await (await harness.create_session(id="s", agent="a")).set_agent("b")
    await harness.close()
    await (await (await host(model, agents=agents[1:])).resume_session("s")).run("Go.")
    assert len(model.requests) == 2


async def test_a_waiting_call_goes_on_when_its_tool_moves_into_an_agent(host):
    model = ScriptedModel(call("refund"), "Done.")
    harness = await host(model, tools=[refund], permission="ask")
    async with (await harness.create_session(id="s")).stream("Go.", prompt_id="p") as turn:
        call_id = (await until(turn, "approval.requested"))[-1].payload.tool_use_id
    await harness.close()
    harness = await host(model, agents=[Agent("a", tools=[refund])], permission="ask")
    await (session := await harness.resume_session("s", agent="a")).resolve_approval(call_id, True)
    await session.outcome("p")
    assert results(model.requests[1])[0].text == "paid"


@pytest.mark.parametrize("restarts", [False, True])
async def test_get_or_create_does_not_widen_what_a_handoff_narrowed(host, restarts):
    agents = [Agent("a", tools=[handoff("b")]), Agent("b", tools=[refund], permission="read_only")]
    model, wanted = ScriptedModel(TO_B, default="Hi."), {"agent": "a", "permission": "allow"}
    harness = await host(model, agents=agents)
    session = await harness.create_session(id="s", exist_ok=True, **wanted)
    await session.run("Go.")
    if restarts:
        await harness.close()
        harness = await host(model, agents=agents)
    await (await harness.create_session(id="s", exist_ok=True, **wanted)).run("Again.")
    assert offered(model.requests[-1])[1] == []
