"""Threads that last: through other tabs, attachments, deploys and work in the background."""

import asyncio
import base64
import io

import pytest
from PIL import Image

from callboard import Agent, ToolResult, subagent, tool
from callboard.server import ServerLimits
from callboard.server.front_ends.conversation import Conversation
from callboard.server.tenants import session_of_thread
from callboard.testing import Reply, ScriptedModel, call
from tests.support.chats import AgUi, AiSdk, approve, events_in, heard, results

both = pytest.mark.parametrize("kind", [AgUi, AiSdk])


@tool(needs_approval=True)
async def refund() -> str:
    """The host's."""
    return "paid"


@both
async def test_a_stale_tab_removes_nothing_that_another_sent(serve, kind):
    chat = kind(await serve(default=heard))
    one, two, three, four = (chat.said(key, key) for key in "1234")
    first = await chat.post(one)
    stale = {"state": first.state} if kind is AgUi else {}
    await chat.post(one, two, **stale)
    third = await chat.post(one, three, **stale)
    assert third.text == "1 / 2 / 3"
    if kind is AgUi:
        assert (await chat.refusal(one, again=True, **stale))[0] == 409
        assert (await chat.post(one, four, state=third.state)).text == "1 / 2 / 4"
    else:
        assert (await chat.post(four, metadata={})).text == "4"  # assistant-ui edits the first


@both
async def test_an_answer_to_a_replaced_turn_runs_nothing(serve, kind):
    api = await serve("Hi", call("refund"), "Fine", tools=[refund], permission="ask")
    chat = kind(api)
    one, two = chat.said("1", "One"), chat.said("2", "Pay")
    await chat.post(one)
    [key] = chat.waits(await chat.post(one, two))
    await chat.post(one, chat.said("3", "Stop"), metadata={})
    history, more = chat.approving([one, two], key)
    assert (await chat.refusal(*history, **more))[0] == 409
    assert len(api.model.requests) == 3


@both
async def test_pictures_come_back_and_old_ones_do_not_fill_the_body(serve, kind):
    Image.effect_noise((64, 64), 99).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()

    @tool(needs_approval=False)
    async def shoot() -> ToolResult:
        """Take a picture."""
        return ToolResult("Here", images=[png.getvalue()], documents=[("a.txt", b"abc")])

    limits = ServerLimits(max_body_bytes=2 * len(data))
    api = await serve(call("shoot"), default="Nice", tools=[shoot], server={"limits": limits})
    chat = kind(api)
    history = [chat.said(str(n), "See", url=f"data:image/png;base64,{data}") for n in range(33)]
    shown = str(await chat.post(history[0]))
    assert (shown.count(data), shown.count("YWJj")) == (1, 1)
    assert (await chat.post(*history[:12])).text == "Nice"
    status, text = await chat.refusal(*history)
    assert (status, f"{32 * len(data):,}" in text) == (413, True)


async def test_a_request_folds_only_new_events_and_never_a_deleted_threads(serve, monkeypatch):
    chat, folded, apply = AiSdk(api := await serve(default=heard)), [], Conversation.apply
    monkeypatch.setattr(Conversation, "apply", lambda *args: (folded.append(args), apply(*args)))
    counts = []
    for key in "12345":
        await chat.post(chat.said(key, key))
        counts.append(sum(bool(event.seq) for _, event in folded))
        folded.clear()
    assert counts[-1] < counts[1] + 4

    [session] = await api.ok("GET", "sessions")
    await api.ok("DELETE", f"sessions/{session['id']}")
    await api.ok("POST", "sessions", id=session["id"])
    assert (await chat.post(chat.said("5", "5"))).text == "5"


@both
async def test_a_deploy_that_takes_a_clients_name_gives_it_no_say_over_that_tool(serve, kind):
    server = {"client_tools": True, "default_agent": "desk"}
    chat = kind(api := await serve(call("refund"), agents=[Agent(name="desk")], server=server))
    one, two, tools = chat.said("1", "One"), chat.said("2", "Two"), ["refund"]
    [key] = chat.waits(await chat.post(one, tools=tools))
    await api.server.close()

    steps = results, call("refund"), results
    agents = [Agent(name="desk", tools=[refund])]
    chat.api = api = await serve(*steps, agents=agents, permission="ask", server=server)
    assert (await chat.post(one, chat.result(key, "Theirs"), tools=tools)).text == "Theirs"
    [key] = chat.waits(await chat.post(one, two, tools=tools))
    assert [each.description for each in api.model.requests[-1].tools] == ["The host's."]
    assert (await approve(chat, [one, two], key)).text == "Theirs / paid"


@both
async def test_a_background_subagents_wait_is_shown_and_answered(serve, kind):
    go = asyncio.Event()
    child = ScriptedModel(Reply(calls=[call("refund")], hold=go), results)
    helper = subagent(name="helper", background=True, model=child)
    steps = call("helper", prompt="Pay"), "Begun"
    api = await serve(*steps, default=heard, tools=[refund, helper], permission="ask")
    chat = kind(api)
    one = chat.said("1", "One")
    assert (await chat.post(one)).text == "Begun"
    path = f"sessions/{session_of_thread({}, chat.thread)}/events"
    async with api.request("GET", path, {"Accept": "text/event-stream"}) as feed:
        go.set()
        await feed.content.readuntil(b"approval.requested")
    [key] = chat.waits(await chat.post(one))
    await approve(chat, [one], key)
    await api.model.asked(3)
    if kind is AiSdk:
        async with api.request("GET", chat.stream) as response:
            assert "paid" in (await events_in(response)).text
    else:
        assert "paid" in (await chat.post(one)).text
