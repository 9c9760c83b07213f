import asyncio
import json
import sys
from pathlib import Path

import pytest
from mcp import types

from callboard import Limits, subagent
from callboard.mcp import forms
from callboard.mcp.asking import Caller, Users
from callboard.mcp.calls import Calls
from callboard.mcp.config import Server
from tests.support import gone, greeter, payloads, until

NAME = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


async def next_of(events, kind):
    return (await until(events, kind))[-1].payload


@pytest.fixture
def pair(shop, host, model):
    """Opens two sessions that share a connection."""

    async def start(wire):
        harness = await host(model, mcp_servers={"shop": shop(wire)})
        return await harness.create_session(), await harness.create_session()

    return start


@pytest.mark.parametrize("wire", ["stdio", "http", "old-http"])
async def test_two_sessions_are_asked_at_once_and_each_its_own_question(wire, pair, model):
    a, b = await pair(wire)
    async with (
        a.stream(model.prompt("ask", form=NAME, message="For a?")) as of_a,
        b.stream(model.prompt("ask", form=NAME, message="For b?")) as of_b,
    ):
        first, second = [await next_of(each, "question.asked") for each in (of_a, of_b)]
        assert first.question == "MCP server shop asks: For a?\nname"
        assert "For b?" in second.question
        assert [each.id for each in (await a.status()).pending_questions] == [first.id]
        await b.answer_question(second.id, "Bo")
        await a.answer_question(first.id, "(decline)")
        assert (await next_of(of_b, "tool.completed")).output == '{"name": "Bo"}'
        assert (await next_of(of_a, "tool.completed")).output == '"decline"'


async def answered(model, session):
    async with session.stream(model.prompt("ask", form=NAME, message="Who?")) as events:
        await session.answer_question((await next_of(events, "question.asked")).id, "Al")
        return (await next_of(events, "tool.completed")).output == '{"name": "Al"}'


@pytest.mark.parametrize("wire", ["old-stdio", "sse"])
async def test_a_question_that_names_no_call_goes_to_the_only_caller(wire, pair, model):
    for session in await pair(wire):
        await session.run_command("/mcp__shop__review lamp")
        await session.run("null")
        assert await answered(model, session)


async def test_sessions_share_a_server_until_it_asks_and_then_each_has_its_own(pair, model):
    a, b = await pair("old-stdio")
    shared = (await model.who(a))["pid"]
    assert (await model.who(b))["pid"] == shared
    assert "make it again" in (await model.use(b, "ask", form=NAME, message="Whose?")).output
    assert [await answered(model, each) for each in (a, b)] == [True, True]
    of_a, of_b = [(await model.who(each))["pid"] for each in (a, b)]
    assert len({shared, of_a, of_b}) == 3

    await model.use(b, "learn")
    assert ["mcp__shop__learnt" in await model.offered(each) for each in (a, b)] == [False, True]
    await b.close()
    await gone(of_b)
    assert (await model.who(a))["pid"] == of_a


@pytest.mark.parametrize("second_id", ["b", "a"])
async def test_no_question_of_a_call_that_has_ended_reaches_another_session(second_id, host, model):
    args = ["-I", "-S", str(Path(__file__).with_name("careless.py"))]
    entry = {"command": sys.executable, "args": args, "waitSeconds": 60}
    harness = await host(model, mcp_servers={"shop": entry}, limits=Limits(question_timeout=0.05))
    await model.use(await harness.create_session(id="a"), "order", item="a ring")
    await harness.delete_session("a")
    second = await harness.create_session(id=second_id)
    assert "did not say whose" in (await model.use(second, "look")).output
    assert not payloads(await second.history(), "question.asked")


@pytest.mark.parametrize("wire", ["stdio", "old-stdio"])
async def test_an_interrupt_ends_the_question_and_the_server_can_ask_again(wire, pair, model):
    session, _ = await pair(wire)
    for _ in range(2):
        async with session.stream(model.prompt("ask", form=NAME, message="Who?")) as events:
            await until(events, "question.asked")
            await session.interrupt()
        assert (await session.status()).pending_questions == ()


async def test_a_subagents_question_is_answered_through_its_parent(host, model):
    harness = await host(model, tools=[subagent(name="a__b")], mcp_servers={"g": greeter.ENTRY})
    session = await harness.create_session()
    async with session.stream(model.prompt("a__b", prompt=model.prompt("mcp__g__greet"))) as events:
        await session.answer_question((await next_of(events, "question.asked")).id, "yes")
        await until(events, "turn.ended")
    assert '"formal": true' in model.requests[2].messages[-1].results[0].text


async def test_the_questions_deadline_holds_and_the_calls_does_not(shop, connect, model):
    session = await connect(shop(), limits=Limits(question_timeout=0.05))
    assert (await model.use(session, "ask", form=NAME, message="Who?")).output == '"cancel"'

    calls = Calls("shop", Server(call_seconds=0.01), Users())

    async def slowly(question, options):
        await asyncio.sleep(0.05)
        return "Al"

    async with calls.running(Caller("s", None, slowly)):
        answer = await calls.elicit(
            None, types.ElicitRequestFormParams(message="", requested_schema=NAME)
        )
    assert answer.content == {"name": "Al"}


SIZES = [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]


@pytest.mark.parametrize(
    ("field", "answers", "value"),
    [
        ({"type": "integer", "maximum": 9}, ["x", "1.5", "10", " 7 "], 7),
        ({"type": "number"}, ["nan", "2.5"], 2.5),
        ({"type": "boolean"}, ["maybe", "N"], False),
        ({"type": "string", "format": "email"}, ["(skip)", "me", "me@a.example"], "me@a.example"),
        ({"type": "string", "default": "eu"}, ["(skip)"], "eu"),
        ({"type": "string", "oneOf": SIZES}, ["Huge", "large"], "l"),
        ({"type": "string", "enum": ["a", "b"], "enumNames": ["Ant", "Bee"]}, ["Bee"], "b"),
        (
            {"type": "array", "items": {"anyOf": SIZES}, "minItems": 2},
            ["s", "Small, l"],
            ["s", "l"],
        ),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, ["3"], 3),
    ],
)
async def test_a_field_is_asked_until_its_answer_fits(field, answers, value):
    asked = []

    async def ask(question, options):
        asked.append(question)
        return answers[len(asked) - 1]

    form = {"type": "object", "properties": {"it": field}, "required": ["it"]}
    params = types.ElicitRequestFormParams(message="Say.", requested_schema=form)
    result = await forms.filled("shop", Server(), params, ask)
    assert json.dumps(result.content) == json.dumps({"it": value})
    assert ["does not fit" in each for each in asked] == [False] + [True] * (len(answers) - 1)


@pytest.mark.parametrize(("answer", "action"), [("yes", "accept"), ("no", "decline")])
async def test_a_link_is_shown_and_never_opened(answer, action):
    async def ask(question, options):
        assert "Open https://pay.example/1 if" in question
        return answer

    params = types.ElicitRequestURLParams(message="Pay.", url="https://pay.example/1")
    assert (await forms.filled("shop", Server(), params, ask)).action == action
