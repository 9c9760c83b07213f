"""`ChangeSettings` changes the settings of an open session, from its next step on."""

import asyncio

import pytest

from callboard import tool
from callboard.actors.session.messages import ChangeSettings
from callboard.api.session import opened
from callboard.settings.settings import checked
from callboard.testing import Reply, ScriptedModel, call
from tests.support import all_unloaded, fails, offered, payloads, results


@tool(needs_approval=True)
async def old() -> str:
    return "old ran"


@tool(needs_approval=True)
async def new() -> str:
    return "new ran"


def configure(session, **overrides):
    return opened(session).address.ask(ChangeSettings, checked(overrides))


async def logged(session):
    changes = payloads(await session.history(), "session.configured")
    return [(each.instructions, each.tools, each.permission) for each in changes]


@pytest.fixture
def changed_within_a_step(scripted):
    """Runs two steps, each of which calls both tools, and makes a change during the first."""

    async def run(**change):
        hold, both = asyncio.Event(), [call("old"), call("new")]
        steps = Reply(calls=both, hold=hold), Reply(calls=both), "Done."
        session, model = await scripted(*steps, tools=[old], instructions="Old.")
        receipt = await session.prompt("Go.")
        await model.asked()
        await configure(session, **change)
        hold.set()
        assert (await receipt.outcome()).kind == "done"
        ran = [not result.is_error for result in results(model.requests[-1])]
        return [offered(request) for request in model.requests[:2]], [ran[:2], ran[2:]]

    return run


async def test_tools_change_from_the_next_step(changed_within_a_step):
    offers, ran = await changed_within_a_step(tools=[new])
    assert offers == [("Old.", ["old"]), ("Old.", ["new"])]
    assert ran == [[True, False], [False, True]]


async def test_instructions_change_from_the_next_step(changed_within_a_step):
    offers, _ = await changed_within_a_step(instructions="New.")
    assert offers == [("Old.", ["old"]), ("New.", ["old"])]


async def test_the_permission_changes_from_the_next_step(changed_within_a_step):
    offers, ran = await changed_within_a_step(permission="read_only")
    assert offers == [("Old.", ["old"]), ("Old.", [])]
    assert ran == [[True, False], [False, False]]


async def test_a_change_is_logged_before_it_is_answered_and_only_once(host):
    harness = await host(ScriptedModel(), tools=[old])
    session = await harness.create_session(id="s")
    for _ in range(2):
        await configure(session, tools=[new], instructions="New.", permission="ask")
        assert len(payloads(await harness.read_history("s"), "session.configured")) == 1
    assert await logged(session) == [("New.", ("new",), "ask")]


async def test_a_change_lasts_across_an_unload(host):
    model = ScriptedModel(call("new"), "Done.")
    harness = await host(model, tools=[old], permission="read_only", idle_timeout=0.01)
    session = await harness.create_session(id="s")
    await configure(session, tools=[new], instructions="New.", permission="allow")
    await all_unloaded(harness)
    await session.run("Go.")
    assert offered(model.requests[0]) == ("New.", ["new"])
    assert [result.text for result in results(model.requests[1])] == ["new ran"]


async def test_after_a_restart_changed_tools_must_be_given_again(scripted, host):
    session, model = await scripted("ok", tools=[old])
    await configure(session, tools=[new], instructions="New.")
    await session.close()
    harness = await host(model, tools=[old])
    with fails("session.incomplete", "own tools"):
        await (await harness.resume_session("s")).run("Go.")
    await (await harness.resume_session("s", tools=[new])).run("Go.")
    assert offered(model.requests[0]) == ("New.", ["new"])


async def test_two_changes_at_once_both_take_effect_in_order(scripted):
    session, model = await scripted("ok", tools=[old])
    await asyncio.gather(
        configure(session, instructions="First.", tools=[new]),
        configure(session, instructions="Second.", permission="ask"),
    )
    await session.run("Go.")
    assert offered(model.requests[0]) == ("Second.", ["new"])
    assert await logged(session) == [("First.", ("new",), "allow"), ("Second.", ("new",), "ask")]


async def test_a_change_that_fails_changes_nothing_and_holds_up_no_other(scripted):
    session, model = await scripted("ok", tools=[old], instructions="Old.")
    bad = configure(session, model="nobody/nothing", instructions="Bad.")
    good = configure(session, tools=[new])
    with fails("model.not_found"):
        await bad
    await good
    await session.run("Go.")
    assert offered(model.requests[0]) == ("Old.", ["new"])
    assert await logged(session) == [("Old.", ("new",), "allow")]
