"""What goes back to a provider. The server fails a test if it has to refuse any request."""

import json

import pytest

from callboard import coding_tools
from callboard.providers.protocols.anthropic import Anthropic
from callboard.providers.protocols.openai_chat import OpenAIChat
from callboard.providers.protocols.openai_responses import OpenAIResponses
from tests.support import echo, fails, log_of, payloads, until
from tests.support.model_server import (
    Fail,
    Raw,
    Say,
    block,
    chunk,
    closing,
    fragment,
    history,
    opening,
    said,
    thought,
)

ECHO = [("echo", {"text": "x"})]


def blocks(request, kind):
    return [b for message in request["messages"] for b in message["content"] if b["type"] == kind]


async def test_blank_replies_and_empty_results_are_never_replayed(wired, protocol, server):
    steps = [Say(thinking="Only this."), Say(" \n", [("echo", {"text": " "})]), Say(" ")]
    session = await wired(protocol, *steps, tools=[echo])
    for text in ("one", "two", "three"):
        assert (await session.run(text)).kind == "done"
    assert "(no output)" in json.dumps(server.requests[-1])


async def test_steers_wait_until_every_result_is_in(wired, protocol, server, work):
    waits = ("exec_command", {"cmd": "until [ -e go ]; do sleep 0.01; done"})
    session = await wired(protocol, Say(calls=[*ECHO, waits]), tools=[echo, *coding_tools()])
    async with session.stream("go") as events:
        await until(events, "tool.completed")
    steer = await session.prompt("a steer", mode="steer")
    (work / "go").touch()
    await steer.outcome()
    assert "a steer" in json.dumps(history(server.requests[1])[-1])


@pytest.mark.parametrize(
    ("events", "replayed"),
    [
        ([*thought(0, "cut")], []),
        ([*thought(0, "whole", "signed:whole"), *said(1, "and cut", stop=False)], ["whole"]),
    ],
)
async def test_only_signed_thinking_survives_an_interrupt(wired, server, events, replayed):
    session = await wired("messages/m", Raw([opening(), *events], "hang"))
    async with session.stream("go") as feed:
        await until(feed, "text.delta" if replayed else "thinking.delta")
    await session.interrupt()
    await session.run("again")
    assert [b["thinking"] for b in blocks(server.requests[1], "thinking")] == replayed


@pytest.mark.parametrize(
    "other",
    ["chat/m", "chat/other", "messages/m", "messages/other", "responses/m", "responses/other"],
)
async def test_thinking_goes_back_only_to_the_model_that_made_it(wired, server, protocol, other):
    session = await wired(protocol, Say("Hi.", ECHO, thinking="my reasons"), tools=[echo])
    await session.run("go")
    await session.close()
    await (await wired(other, tools=[echo])).run("again")
    assert ("my reasons" in json.dumps(server.requests[-1])) == (other == protocol)


async def test_redacted_thinking_is_replayed_unchanged(wired, server):
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    events = [opening(), *block(0, redacted), *said(1, "Hi."), *closing("end_turn")]
    session = await wired("messages/m", Raw(events))
    await session.run("one")
    await session.run("two")
    assert blocks(server.requests[1], "redacted_thinking") == [redacted]


async def test_a_refused_signature_is_retried_once_without_thinking(wired, server):
    refusal = Fail(400, "Invalid `signature` in `thinking` block")
    steps = [Say("a", thinking="old"), refusal, Say("b", thinking="new"), "c", refusal, refusal]
    session = await wired("messages/m", *steps)
    for text in "123":
        await session.run(text)
    sent = [[b["thinking"] for b in blocks(request, "thinking")] for request in server.requests]
    assert sent == [[], ["old"], [], ["new"]]
    with fails("model.invalid_request", "signature"):
        await session.run("4")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_state_goes_back_also_after_a_resume(wired, server, field):
    extra = {"google": {"thought_signature": "sig"}}
    details = [{"type": "reasoning.text", "index": 0, "text": t} for t in ("be", "cause")]
    events = [
        chunk(**{field: "because"}, reasoning_details=details),
        chunk(reasoning_details=[{"type": "reasoning.text", "index": 0, "signature": "s"}]),
        fragment('{"text":"x"}', "echo", index=0, id="a", extra_content=extra),
        chunk("tool_calls"),
    ]
    session = await wired("chat/m", Raw(events), tools=[echo])
    await session.run("go")
    await session.close()
    await (await wired("chat/m", tools=[echo])).run("again")
    for request in server.requests[1:]:
        reply = request["messages"][1]
        assert (reply[field], reply["tool_calls"][0]["extra_content"]) == ("because", extra)
        assert reply["reasoning_details"] == [{**details[0], "text": "because", "signature": "s"}]


async def test_call_ids_are_kept_only_if_usable_and_unique(wired):
    ids = ["good_1", "good_1", "list_dir:0", "list_dir:0", "", "x" * 41]
    steps = [Raw([fragment('{"text":"x"}', "echo", id=i), chunk("tool_calls")]) for i in ids]
    session = await wired("chat/m", *steps, tools=[echo])
    await session.run("go")
    kept = [p.tool_use_id for p in payloads(await session.history(), "tool.completed")]
    assert (kept[0], len(set(kept))) == ("good_1", len(ids))


@pytest.mark.parametrize(("arguments", "finish"), [('{"text":"a', "tool_calls"), ("", "length")])
async def test_a_cut_off_call_is_replayed_as_valid_json(wired, server, arguments, finish):
    session = await wired(
        "chat/m", Raw([fragment(arguments, "echo", id="a"), chunk(finish)]), tools=[echo]
    )
    await session.run("go")
    _, reply, result = server.requests[1]["messages"]
    assert reply["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "cut off" in result["content"]


async def test_lone_surrogates_are_replaced_wherever_they_enter(wired, protocol, server, home):
    def names(text: str):
        return text + "\udce9"

    session = await wired(protocol, Say("a \ud99c", [("names", {"text": "\ud99c"})]), tools=[names])
    await session.run("go \ud83d")
    assert json.dumps(server.requests[1], ensure_ascii=False).count("\ufffd") == 5
    assert "go \ufffd" in log_of(home).read_text()


async def test_each_message_is_encoded_once(wired, protocol, server, monkeypatch):
    encoded = []
    for wire in (OpenAIChat, OpenAIResponses, Anthropic):

        def counting(self, message, encode=wire.encode, **options):
            encoded.append(message)
            return encode(self, message, **options)

        monkeypatch.setattr(wire, "encode", counting)
    session = await wired(protocol)
    for number in range(10):
        await session.run(str(number))
    assert len(encoded) == len(history(server.requests[-1])) == 19


async def test_a_prompt_past_the_window_fails_alone(wired, protocol, server):
    server.window = 1000
    session = await wired(protocol)
    await session.run("before")
    with fails("model.context_overflow"):
        await session.run("x" * 8000)
    assert (await session.run("after")).kind == "done"
    assert "before" in json.dumps(server.requests[-1])
