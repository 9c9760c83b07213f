"""What is particular to the Responses protocol."""

import pytest

from callboard import Usage
from tests.support import echo, fails, payloads, until
from tests.support.model_server import Fail, Raw, Say, called, ended, event, reasoned, wrote

A, B = '{"text":"a"}', '{"text":"b"}'
MODEL = "responses/m"


def kinds(request):
    return [item.get("role") or item["type"] for item in request["input"]]


def without(events, *names):
    return [{key: value for key, value in e.items() if key not in names} for e in events]


def interleaved(first, second):
    return [e for pair in zip(first, second, strict=True) for e in pair]


def whole(*items):
    return [list(events)[-1]["item"] for events in items]


async def test_a_reply_goes_back_as_it_came_also_after_a_resume(wired, server):
    events = [*reasoned(0, "Hmm."), *wrote(1, "Hi.", phase="commentary"), *called(2, "echo", A)]
    session = await wired(MODEL, Raw([*events, ended()]), tools=[echo])
    await session.run("go")
    await session.close()
    await (await wired(MODEL, tools=[echo])).run("again")
    thought, text, call = (e["item"] for e in events if e["type"].endswith("item.done"))
    for request in server.requests[1:]:
        assert request["input"][1:4] == [thought, text | {"status": "completed"}, call]


@pytest.mark.parametrize(
    ("events", "replayed"),
    [
        ([*reasoned(0, "cut", stop=False)], []),
        ([*reasoned(0, "whole"), *wrote(1, "and cut", stop=False)], ["reasoning", "assistant"]),
    ],
)
async def test_only_whole_reasoning_survives_an_interrupt(wired, server, events, replayed):
    session = await wired(MODEL, Raw(events, "hang"))
    async with session.stream("go") as feed:
        await until(feed, "text.delta" if replayed else "thinking.delta")
    await session.interrupt()
    await session.run("again")
    assert kinds(server.requests[1]) == ["user", *replayed, "user"]


async def test_reasoning_that_would_be_refused_is_not_replayed(wired, server):
    unsealed = [event("output_item.done", item={"type": "reasoning", "id": "rs_1", "summary": []})]
    reply = Raw([*unsealed, *wrote(1, "Hi."), *reasoned(2, "with nothing after it"), ended()])
    session = await wired(MODEL, reply)
    for text in "12":
        await session.run(text)
    assert kinds(server.requests[1]) == ["user", "assistant", "user"]


async def test_refused_reasoning_is_retried_once_without_it(wired, server):
    refusal = Fail(400, "The encrypted content gAAA could not be verified.")
    session = await wired(MODEL, Say("a", thinking="old"), refusal, Say("b", thinking="new"))
    for text in "123":
        await session.run(text)
    assert [kinds(request).count("reasoning") for request in server.requests] == [0, 1, 0, 1]


async def test_llama_cpps_stream_has_no_indexes_and_closes_its_items_last(wired, server):
    thought = {"type": "reasoning", "id": "rs_1", "summary": []}
    plain = thought | {"content": [{"type": "reasoning_text", "text": "Hmm."}]}
    *text, text_done = wrote(1, "Hi.")
    *call, call_done = called(2, "echo", A)
    events = [
        event("output_item.added", item=thought),
        event("reasoning_text.delta", item_id="rs_1", delta="Hmm."),
        *text,
        *call,
        event("output_item.done", item=plain | {"encrypted_content": ""}),
        text_done,
        call_done,
        ended(),
    ]
    await (await wired(MODEL, Raw(without(events, "output_index")), tools=[echo])).run("go")
    assert server.requests[1]["input"][1] == plain
    assert kinds(server.requests[1])[2:] == ["assistant", "function_call", "function_call_output"]


@pytest.mark.parametrize(
    "events",
    [
        [*called(0, "echo", A), *called(0, "echo", B), ended()],
        [*called(0, "echo", A, call_id=""), *called(1, "echo", B, call_id=""), ended()],
        [
            *called(0, "echo", A, id="i", call_id="c"),
            *called(0, "echo", B, id="i", call_id="c"),
            ended(),
        ],
        [*interleaved(called(0, "echo", A, False), called(0, "echo", B, False)), ended()],
        [
            *without(
                interleaved(called(0, "echo", A, False), called(1, "echo", B, False)), "item_id"
            ),
            ended(),
        ],
        [*called(0, "echo", A), *called(1, "echo", B, stop=False), ended()],
        [*(first := list(called(0, "echo", A))), first[-1], *called(1, "echo", B), ended()],
        [ended(output=whole(called(0, "echo", A), called(1, "echo", B)))],
    ],
)
async def test_calls_are_assembled_however_they_are_labelled(wired, events):
    session = await wired(MODEL, Raw(events), tools=[echo])
    await session.run("go")
    assert [p.output for p in payloads(await session.history(), "tool.completed")] == ["a", "b"]


@pytest.mark.parametrize("arguments", [A[:5], ""])
@pytest.mark.parametrize("stop", [True, False])
async def test_a_cut_off_call_is_never_run(wired, server, arguments, stop):
    call = called(0, "echo", arguments, stop, status="incomplete")
    await (await wired(MODEL, Raw([*call, ended("incomplete")]), tools=[echo])).run("go")
    _, call, result = server.requests[1]["input"]
    assert (call["arguments"], "cut off" in result["output"]) == ("{}", True)


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([*called(0, "echo", A[:5], stop=False), "[DONE]"], "network"),
        ([ended("failed", error={"code": "server_error", "message": "Oops"})], "server"),
        ([{"type": "error", "code": "rate_limit_exceeded", "message": "Slow"}], "rate_limit"),
    ],
)
async def test_a_failure_in_the_stream_is_classified_and_retried(wired, events, kind):
    session = await wired(MODEL, Raw(events), tools=[echo])
    assert (await session.run("go")).text == "ok"
    assert [p.kind for p in payloads(await session.history(), "model.request-failed")] == [kind]


async def test_an_incomplete_reply_ends_as_limit_unless_it_was_filtered(wired):
    details = {"cached_tokens": 20}
    usage = {"input_tokens": 30, "output_tokens": 5, "input_tokens_details": details}
    cut = Raw([*wrote(0, "half"), ended("incomplete", usage=usage)], "hang")
    filtered = Raw([ended("incomplete", incomplete_details={"reason": "content_filter"})])
    session = await wired(MODEL, cut, filtered)
    outcome = await session.run("go")
    assert (outcome.kind, outcome.text) == ("limit", "half")
    assert outcome.usage == Usage(input_tokens=10, output_tokens=5, cache_read_tokens=20)
    with fails("model.refused"):
        await session.run("again")
