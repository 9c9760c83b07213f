import email.utils
import itertools
import json
import socket
import time

import attrs
import pytest
from hypothesis import given, strategies as st

from callboard import Usage
from callboard.providers.http import transport
from callboard.providers.protocols import failures, sse
from tests.support import QUICK, echo, fails, payloads, types
from tests.support.model_server import (
    Fail,
    Raw,
    Say,
    called,
    chunk,
    closing,
    fragment,
    opening,
    said,
    used,
    wrote,
)

A, B = '{"text":"a"}', '{"text":"b"}'
USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 20},
}


def partial_reply(protocol):
    if protocol == "chat/m":
        return [chunk(content="discard me"), fragment(A, "echo", id="a")]
    if protocol == "responses/m":
        return [*wrote(0, "discard me"), *called(1, "echo", A)]
    return [opening(), *said(0, "discard me"), *used(1, "echo", A)]


async def failure_kinds(session):
    return [p.kind for p in payloads(await session.history(), "model.request-failed")]


@pytest.mark.parametrize(
    ("fragments", "outputs"),
    [
        ([fragment(A, "echo", id="a", index=0), fragment(B, "echo", id="b", index=0)], "ab"),
        (
            [fragment("", "echo", id="a"), fragment(A), fragment("", "echo", id="b"), fragment(B)],
            "ab",
        ),
        ([fragment(A, "echo", id=""), fragment(B, "echo", id="")], "ab"),
        ([fragment("", "echo", id="a", index=0), fragment(A, "", id="b", index=0)], "a"),
        ([fragment(A[:4], "echo", id="a", index=0), fragment(A[4:], "echo", id="a", index=0)], "a"),
        ([fragment("{}", "echo", id="a", index=0), fragment(A, index=0)], "a"),
        (
            [fragment("", "echo", id=""), fragment(A), fragment("", "echo", id=""), fragment(B)],
            "ab",
        ),
        ([fragment(A, "echo", id="a", index=0), fragment("", "echo", id="a", index=0)], "a"),
        (
            [fragment("{}", "nothing", id="", index=0), fragment(B, "echo", id="", index=0)],
            ["", "b"],
        ),
        ([fragment("{}", "nothing", id=""), fragment("{}", "nothing", id="")], ["", ""]),
        (
            [
                fragment(A[:4], "echo", id="a", index=0),
                fragment(B[:4], "echo", id="b", index=0),
                fragment(A[4:], id="a", index=0),
                fragment(B[4:], id="b", index=0),
            ],
            "ab",
        ),
        ([fragment({"text": "a"}, "echo", id="a", index=0)], "a"),
        (
            [
                fragment(A[:4], "echo", id="a", index=0),
                fragment(B, "echo", id="b", index=1),
                fragment(A[4:], index=0),
            ],
            "ab",
        ),
    ],
)
async def test_call_fragments_are_assembled_however_they_are_labelled(wired, fragments, outputs):
    async def nothing():
        pass

    reply = Raw([*fragments, chunk("stop"), "[DONE]"])
    session = await wired("chat/m", reply, tools=[echo, nothing])
    await session.run("go")
    assert [p.output for p in payloads(await session.history(), "tool.completed")] == list(outputs)


async def test_a_call_with_no_arguments_runs(wired):
    events = [opening(), *used(0, "ping", ""), *closing("end_turn")]

    def ping():
        return "pong"

    session = await wired("messages/m", Raw(events), tools=[ping])
    await session.run("go")
    assert payloads(await session.history(), "tool.completed")[0].output == "pong"


@pytest.mark.parametrize("protocol", ["chat/m", "messages/m"])  # the third has no such stop
async def test_a_tool_stop_with_no_call_is_retried_and_then_fails(wired, protocol, server):
    chat = [chunk(content="Hm."), chunk("tool_calls"), "[DONE]"]
    server.default = Raw(chat if protocol == "chat/m" else [opening(), *closing("tool_use")])
    session = await wired(protocol)
    with fails("model.protocol", "sent none"):
        await session.run("go")
    assert len(server.requests) == 5


async def test_empty_choices_are_accepted_and_usage_is_read_past_the_finish(wired):
    events = [{"choices": None}, {"choices": []}, chunk(content="hi"), chunk("stop")]
    session = await wired("chat/m", Raw([*events, {"choices": [], "usage": USAGE}, "[DONE]"]))
    outcome = await session.run("go")
    assert outcome.text == "hi"
    assert outcome.usage == Usage(input_tokens=10, output_tokens=5, cache_read_tokens=20)


async def test_anthropic_usage_counts_the_cache(wired):
    start = opening(input_tokens=3, cache_read_input_tokens=20, cache_creation_input_tokens=9)
    session = await wired("messages/m", Raw([start, *said(0, "hi"), *closing("end_turn")]))
    assert (await session.run("go")).usage == Usage(
        input_tokens=3, output_tokens=7, cache_read_tokens=20, cache_write_tokens=9
    )


@pytest.mark.parametrize("after_output", [False, True])
async def test_a_transient_error_in_a_stream_is_retried_and_its_output_discarded(
    wired, protocol, server, after_output
):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    before = partial_reply(protocol) if after_output else []
    session = await wired(protocol, Raw([*before, error]), "second try", tools=[echo])
    assert (await session.run("go")).text == "second try"
    await session.run("again")
    log = await session.history()
    [failure] = payloads(log, "model.request-failed")
    assert (failure.kind, failure.retry_in > 0) == ("server", True)
    assert "tool.started" not in types(log)
    assert "discard me" not in json.dumps(server.requests)


async def test_a_lasting_error_in_a_stream_is_not_retried(wired, protocol, server):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "No good"}}
    session = await wired(protocol, Raw([error]))
    with fails("model.invalid_request", "No good"):
        await session.run("go")
    assert len(server.requests) == 1


@pytest.mark.parametrize("how", ["end", "drop"])
async def test_a_stream_that_ends_with_no_marker_is_retried(wired, protocol, how):
    session = await wired(protocol, Raw(partial_reply(protocol), how), tools=[echo])
    assert (await session.run("go")).text == "ok"
    assert await failure_kinds(session) == ["network"]


@pytest.mark.parametrize(
    "step",
    [
        Raw([chunk(content="hi"), chunk("stop"), "[DONE]"], "hang"),
        Raw([chunk(content="hi"), chunk("stop")]),
        Raw([chunk(content="hi"), chunk("stop")], "drop"),
        Raw([chunk(content="hi"), chunk("stop"), b"data: [DONE]"]),
    ],
)
async def test_a_finish_reason_ends_a_stream_whatever_follows(wired, step):
    assert (await (await wired("chat/m", step)).run("go")).text == "hi"


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("chat/m", [chunk(content="Del"), {"choices": [], "usage": USAGE}, "[DONE]"]),
        ("messages/m", [opening(), *said(0, "Del"), *closing(None)]),
        ("responses/m", [*wrote(0, "Del"), "[DONE]"]),
    ],
)
async def test_a_reply_needs_a_finish_reason_unless_its_server_has_none(
    ask, declare, server, name, events
):
    server.default = Raw(events)
    declare()
    with fails("model.protocol", "no finish reason.*supportsFinishReason") as caught:
        await ask(name)
    assert caught.value.retryable
    declare({"compat": {"supportsFinishReason": False}})
    await ask(name, emit=(parts := []).extend)
    assert "".join(part for part in parts if isinstance(part, str)) == "Del"


async def test_done_alone_is_not_enough_for_a_call_that_does_not_parse(wired):
    session = await wired("chat/m", Raw([fragment(A[:5], "echo", id="a"), "[DONE]"]), tools=[echo])
    await session.run("go")
    assert await failure_kinds(session) == ["network"]


@pytest.mark.parametrize("junk", ["not json", "[1]", None])
async def test_a_malformed_event_is_a_retryable_failure(wired, protocol, junk):
    kind = "response.output_item.done" if protocol == "responses/m" else "message_delta"
    session = await wired(protocol, Raw([junk or {"choices": [7], "type": kind}]))
    await session.run("go")
    assert await failure_kinds(session) == ["protocol"]


@pytest.mark.parametrize("then", ["ping", "hang"])
@pytest.mark.parametrize("deadline", ["first_token_timeout", "stall_timeout"])
async def test_keep_alives_do_not_hold_a_dead_stream_open(wired, protocol, server, then, deadline):
    idle = [chunk(role="assistant", content=""), opening(), {"type": "response.in_progress"}]
    events = partial_reply(protocol) if deadline == "stall_timeout" else idle
    limits = attrs.evolve(QUICK, max_retries=0, **{deadline: 0.2})
    session = await wired(protocol, Raw(events, then), limits=limits, tools=[echo])
    with fails("model.stalled", "sent nothing for 0.2 s"):
        await session.run("go")
    await server.hung_up.wait()


async def test_a_reply_cut_by_the_token_limit_ends_as_limit(wired):
    session = await wired("chat/m", Raw([chunk(content="half"), chunk("length")]))
    outcome = await session.run("go")
    assert (outcome.kind, outcome.text, outcome.error.code) == ("limit", "half", "limit.max_tokens")


async def test_a_server_that_drops_most_of_the_prompt_is_reported_and_not_believed(wired):
    session = await wired("chat/m", Say("ok", input_tokens=2051))
    async with session.stream("word " * 12_000) as events:
        [warning] = payloads([event async for event in events], "command.output")
    assert warning.level == "warning"
    assert (await session.status()).context_usage.tokens >= 15_000


async def test_a_rate_limit_waits_as_long_as_the_server_asks(wired, protocol):
    session = await wired(protocol, Fail(429, headers={"Retry-After": "0.05"}), Fail(503))
    assert (await session.run("go")).text == "ok"
    limited, down = payloads(await session.history(), "model.request-failed")
    assert (limited.kind, down.kind) == ("rate_limit", "server")
    assert 0.05 <= limited.retry_in <= 0.051


def test_retry_after_may_be_a_date():
    when = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 900 < failures.from_response(429, {"Retry-After": when}, b"").retry_after <= 1000
    assert failures.from_response(429, {"Retry-After": "soon"}, b"").retry_after is None


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (Fail(401, "Incorrect API key: secret-key"), "model.auth"),
        (Fail(404, "no such model"), "model.invalid_request"),
        (Fail(429, "Pay up", code="insufficient_quota"), "model.quota"),
        (Fail(307, "moved", {"Location": "/elsewhere"}), "model.invalid_request"),
        (Fail(200, "as JSON", code="invalid_request_error"), "model.invalid_request"),
    ],
)
async def test_a_lasting_http_error_is_named_at_once_without_the_key(wired, server, step, code):
    session = await wired("chat/m", step)
    with fails(code, f"chat/m: .*{step.message[:7]}") as caught:
        await session.run("go")
    assert len(server.requests) == 1
    assert "secret-key" not in caught.value.message


async def test_an_unreachable_server_is_named_and_the_prompt_is_kept(wired, server, home):
    good = (home / "models.json").read_text()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (home / "models.json").write_text(good.replace(server.url, url))
        session = await wired("chat/m")
        with fails("model.network", f"Cannot reach {url}"):
            await session.run("kept")
    (home / "models.json").write_text(good)
    await session.run("again")
    assert [m["content"] for m in server.requests[0]["messages"]] == ["kept", "again"]


async def test_a_request_of_many_megabytes_is_sent(wired, server):
    session = await wired("chat/m")
    for _ in range(2):
        await session.run("x" * 900_000)
    assert len(server.requests[1]["messages"]) == 3


@given(
    st.lists(st.text("aé{ :", min_size=1).map(str.strip).filter(bool), max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sets(st.integers(0, 150)),
)
def test_events_are_the_same_however_the_bytes_are_split(texts, ending, cuts):
    lines = (f": note{ending}event: x{ending}data:{t}{ending}data: 2{ending * 2}" for t in texts)
    data, decoder = "".join(lines).encode(), sse.SseDecoder()
    edges = [0, *sorted(cuts), 10**6]
    chunks = filter(None, (data[a:b] for a, b in itertools.pairwise(edges)))
    assert [e.decode() for c in chunks for e in decoder.feed(c)] == [f"{t}\n2" for t in texts]


@given(st.lists(st.sampled_from([b"data: {}", b"data:  [DONE] ", b": x", b"\n", b"\n\n", b"\r"])))
def test_a_whole_chunk_reads_as_its_bytes_do(pieces):
    data, decoder = b"data: {" + b"".join(pieces) + b"\n\n", sse.SseDecoder()
    singly = [event for byte in data for event in decoder.feed(bytes([byte]))]
    assert sse.SseDecoder().feed(data) == singly


async def test_an_endless_reply_is_refused_and_not_retried(wired, server, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 10_000)
    session = await wired("chat/m", Raw([chunk(content="x" * 1_000)] * 20, "hang"))
    with fails("model.invalid_request", "10,000 bytes"):
        await session.run("go")
    await server.hung_up.wait()


def test_an_endless_event_is_refused():
    decoder = sse.SseDecoder()
    with fails("model.protocol", "16 MiB"):
        for _ in range(17):
            decoder.feed(b"x" * 2**20)
