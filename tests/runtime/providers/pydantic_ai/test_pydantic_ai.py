"""pydantic-ai's own models, with their real SDKs, against loopback servers."""

import json
import os
import sys
from base64 import b64encode
from contextlib import AsyncExitStack, asynccontextmanager

import psutil
import pytest
from aiohttp import ClientSession, web

from callboard import Harness, ModelSettings, ToolResult, Usage
from callboard.model import ModelRequest, Price, UserMessage
from callboard.server import start_server
from tests.runtime.providers.protocols import test_documents as documents
from tests.support import echo, fails, model_server as wire, payloads, picture, until
from tests.support.api import Api
from tests.support.model_server import Fail, Raw, Say

CHAT = "pydantic-ai/openai-chat:m"
CLAUDE = "pydantic-ai/anthropic:claude-haiku-4-5"
GEMINI = "pydantic-ai/google:gemini-3-flash-preview"
BOTH = pytest.mark.parametrize("name", [CHAT, CLAUDE])


@pytest.fixture(autouse=True)
def loopback_only(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "GEMINI_"))]:
        monkeypatch.delenv(name)
    for name, url in (("OPENAI", "/v1"), ("ANTHROPIC", ""), ("GOOGLE_GEMINI", "")):
        monkeypatch.setenv(f"{name}_BASE_URL", server.url + url)
        monkeypatch.setenv(f"{name.removesuffix('_GEMINI')}_API_KEY", "host-key")


@pytest.fixture
async def adapt():
    from callboard.pydantic_ai import PydanticAIModel  # only where it is used: it is slow

    async with AsyncExitStack() as stack:
        yield lambda model, **options: stack.enter_async_context(PydanticAIModel(model, **options))


@asynccontextmanager
async def gemini(monkeypatch, *replies):
    """Each reply is a list of chunks, or a status and an error. Yields the requests."""
    requests, left = [], iter(replies)

    async def answer(request):
        requests.append(await request.json())
        if isinstance(reply := next(left), tuple):
            return web.json_response({"error": {"code": reply[0], **reply[1]}}, status=reply[0])
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in reply)
        return web.Response(text=text, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1beta/models/{model}:streamGenerateContent", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", f"http://127.0.0.1:{runner.addresses[0][1]}")
    try:
        yield requests
    finally:
        await runner.cleanup()


def candidate(*parts, finish=None, **usage):
    content = {"role": "model", "parts": list(parts)}
    return {"candidates": [{"content": content, "finishReason": finish}], "usageMetadata": usage}


@pytest.mark.parametrize(
    ("name", "settings", "returned"),
    [
        ("openai-chat:m", {}, '"reasoning_content": "Hmm, é."'),
        ("anthropic:claude-haiku-4-5", {}, '"signature": "signed:Hmm, é."'),
        ("openai:gpt-5.4", {"openai_store": False}, '"encrypted_content": "signed:Hmm, é."'),
    ],
)
async def test_a_turn_streams_and_its_thinking_goes_back_after_a_resume(
    adapt, wired, server, monkeypatch, name, settings, returned
):
    def check(body):  # the protocol lets a message leave its type out
        items = [{"type": "message", **item} for item in body["input"]]
        return wire.steps_of_responses({**body, "input": items})

    def first(body):
        say = Say("Looking.", [("echo", {"text": "a"}), ("echo", {"text": "b"})], "Hmm, é.")
        return responses(say) if "input" in body else say

    def responses(say):
        start = {"id": "r", "model": "gpt-5.4", "created_at": 0, "status": "in_progress"}
        events = list(wire.play_responses(say, 5))
        events[0]["response"] |= start
        return Raw([{"summary_index": 0, "content_index": 0, **event} for event in events])

    ok = Say("ok", thinking=" So.")
    monkeypatch.setitem(wire.PROTOCOLS, "/v1/responses", (check, None))
    server.default = lambda body: responses(ok) if "input" in body else ok
    options = {"tools": [echo], "instructions": "Be brief."}
    session = await wired(await adapt(name, settings=settings), first, **options)
    async with session.stream("go") as stream:
        events = [event async for event in stream]
    assert [p.text for p in payloads(events, "text.delta")] == ["Look", "ing.", "o", "k"]
    assert "".join(p.text for p in payloads(events, "thinking.delta")) == "Hmm, é. So."
    assert sorted(p.output for p in payloads(events, "tool.completed")) == ["a", "b"]
    assert events[-1].payload.usage.output_tokens == 14
    await session.close()
    session = await wired(await adapt(name, settings=settings), **options)
    await session.run("again")
    for body in server.requests[1:]:
        assert returned in (text := json.dumps(body, ensure_ascii=False))
        assert text.count("Be brief.") == 1
    assert ('"id": "msg_' in text) == ("input" in body)
    await session.set_model("pydantic-ai/openai-chat:other")
    await session.run("and you?")
    assert "Hmm" not in json.dumps(server.requests[-1])


async def test_gemini_gets_its_thought_signatures_back_after_a_reload(host, monkeypatch):
    def ask(text, **fields):
        return {"functionCall": {"name": "echo", "args": {"text": text}}, **fields}

    first = [
        candidate({"text": "Hmm.", "thought": True}),
        candidate(ask("a", thoughtSignature="b25l"), ask("b"), finish="STOP"),
    ]
    counts = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 5}
    last = candidate({"text": "", "thoughtSignature": "dHdv"}, finish="STOP", **counts)
    second = [candidate({"text": "Done."}), last]
    async with gemini(monkeypatch, first, second, second) as requests:
        session = await (await host(tools=[echo])).create_session(model=GEMINI)
        outcome = await session.run("go")
        await session.close()
        session = await (await host(tools=[echo])).resume_session(session.id)
        await session.run("again")
    untold, told, _ = payloads(await session.history(), "model.request-completed")
    assert untold.usage.estimated
    assert told.usage == Usage(input_tokens=40, cache_read_tokens=60, output_tokens=5)
    assert outcome.cost > 0
    assert (await session.status()).context_usage.window > 500_000
    _, calls, results, done, _ = (content["parts"] for content in requests[2]["contents"])
    assert [p.get("thoughtSignature") for p in calls if "functionCall" in p] == ["b25l", None]
    assert [p["functionResponse"]["name"] for p in results] == ["echo", "echo"]
    assert done == [{"text": "Done.", "thoughtSignature": "dHdv"}]


async def test_geminis_failures_are_sorted(host, monkeypatch):
    bad_key = {"status": "INVALID_ARGUMENT", "message": "API key not valid: host-key"}
    bad_key["details"] = [{"reason": "API_KEY_INVALID"}]
    replies = (
        (503, {"status": "UNAVAILABLE", "message": "busy"}),
        [candidate({"text": "Cut"})],
        [candidate(finish="MALFORMED_FUNCTION_CALL")],
        [candidate(finish="SAFETY")],
        (400, bad_key),
    )
    async with gemini(monkeypatch, *replies):
        session = await (await host(GEMINI)).create_session()
        with fails("model.refused"):
            await session.run("go")
        with fails("model.auth", r"not valid: \*\*\*"):
            await session.run("go")
    failed = payloads(await session.history(), "model.request-failed")
    assert [p.kind for p in failed] == ["server", "network", "protocol", "refused", "auth"]


@BOTH
async def test_callboard_does_the_retries_and_heeds_retry_after(wired, server, name):
    steps = Fail(500), Raw([b": hello\n\n"], "drop"), Fail(429, headers={"Retry-After": "9999"})
    session = await wired(name, *steps, Fail(401, "Bad key host-key"))
    with fails("model.rate_limit"):
        await session.run("go")
    with fails("model.auth", r"Bad key \*\*\*"):
        await session.run("go")
    failed = payloads(await session.history(), "model.request-failed")
    assert [p.kind for p in failed] == ["server", "network", "rate_limit", "auth"]
    assert len(server.requests) == 4


async def test_an_overflow_compacts_with_no_thinking_or_caching(adapt, wired, server):
    settings = {"thinking": "low", "max_tokens": 9_000}
    model = await adapt("anthropic:claude-haiku-4-5", settings=settings)
    session = await wired(model, "long " * 4_000, Fail(400, "prompt is too long"), "A note.")
    await session.run("one")
    assert (await session.run("two")).text == "ok"
    turn, _, summary, *_ = server.requests
    assert (turn["max_tokens"], turn["thinking"]["type"]) == (9_000, "enabled")
    assert summary["max_tokens"] < 9_000
    assert "budget_tokens" not in json.dumps(summary)
    assert ["cache_control" in json.dumps(body) for body in (turn, summary)] == [True, False]


async def respond(model, *messages, **fields):
    messages = messages or [UserMessage(text="go")]
    fields = {"system": None, "tools": (), "emit": list, **fields}
    return await model.respond(ModelRequest(messages=messages, **fields))


async def test_a_sessions_settings_outrank_the_models_own(adapt, server):
    from pydantic_ai.models.anthropic import AnthropicModel

    own = {"anthropic_thinking": {"type": "enabled", "budget_tokens": 2000}, "max_tokens": 3000}
    model = await adapt(AnthropicModel("claude-haiku-4-5", settings=own | {"temperature": 1}))
    await respond(model, settings=ModelSettings(temperature=0.2, max_tokens=5000, thinking="off"))
    await respond(model, settings=ModelSettings(max_tokens=30_000, thinking="high"))
    off, high = server.requests
    assert (off["temperature"], off["max_tokens"]) == (0.2, 5000)
    assert "budget_tokens" not in json.dumps(off)
    assert high["thinking"]["budget_tokens"] > 10_000


@pytest.mark.parametrize(
    "name", ["anthropic:claude-opus-4-7", "openai-chat:gpt-5.4", "openai-chat:m"]
)
async def test_a_temperature_that_a_model_refuses_is_left_out(adapt, server, name):
    refusal = Fail(400, "Unsupported parameter: 'temperature'")
    server.default = lambda body: refusal if "temperature" in body else Say("ok")
    model = await adapt(name)
    for _ in "12":
        await respond(model, settings=ModelSettings(temperature=0.2, thinking="low"))
    assert len(server.requests) == 2 + name.endswith(":m")


@pytest.mark.parametrize("name", ["openai-chat:m", "anthropic:claude-haiku-4-5"])
async def test_pdfs_go_whole_until_they_are_refused(adapt, server, name):
    server.script(Fail(400, "The PDF specified was not valid."))
    await respond(await adapt(name), *documents.HISTORY, read_image=documents.read)
    assert list(map(documents.forms, server.requests)) == [(2, 0), (0, 2)]
    assert "Caf" in json.dumps(server.requests[0])


async def test_a_paused_reply_goes_on(adapt, server, pausing):
    events = [wire.opening(input_tokens=10), *wire.said(0, "So far,"), *wire.closing("pause_turn")]
    server.script(Raw(events), Say(" so good.", input_tokens=20))
    parts = []
    reply = await respond(await adapt("anthropic:claude-haiku-4-5"), emit=parts.extend)
    assert "".join(part for part in parts if isinstance(part, str)) == "So far, so good."
    assert reply.usage == Usage(input_tokens=30, output_tokens=14)
    assert reply.last_usage == Usage(input_tokens=20, output_tokens=7)
    assert "So far," in json.dumps(server.requests[1]["messages"][-1])


async def test_a_reply_with_no_finish_reason_fails(adapt, server):
    counts = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
    for name, events in {
        "openai-chat:m": [wire.chunk(content="Del") | {"usage": counts}, "[DONE]"],
        "anthropic:claude-haiku-4-5": [
            wire.opening(input_tokens=5),
            *wire.said(0, "Del"),
            *wire.closing(None),
        ],
    }.items():
        server.script(Raw(events))
        with fails("model.protocol", "no finish reason"):
            await respond(await adapt(name))


async def test_errors_and_endings_are_sorted_as_on_the_built_in_protocols(adapt, server):
    model = await adapt("openai-chat:m")
    for step, code, retryable in [
        (Raw([wire.chunk(content="a"), wire.chunk("network_error")]), "model.protocol", True),
        (Raw([wire.chunk(content="a")]), "model.network", True),
        (Raw([{"error": {"code": "bio_policy", "message": "No."}}]), "model.refused", False),
        (Fail(500, headers={"x-should-retry": "false"}), "model.server", False),
        (Fail(400, "Range of input length should be [1, 30720]"), "model.context_overflow", False),
    ]:
        server.script(step)
        with fails(code) as caught:
            await respond(model)
        assert caught.value.retryable == retryable
    assert model.info.context_window == 30_720


async def test_interleaved_calls_are_whole_and_cut_ones_do_not_run(wired):
    pieces = [
        wire.fragment('{"text":', "echo", index=0, id="a"),
        wire.fragment('{"text": "cu', "echo", index=1, id="b"),
        wire.chunk(content="Meanwhile."),
        wire.fragment('"whole"}', index=0),
        wire.fragment("", "echo", index=2, id="c"),
    ]
    steps = Raw([*pieces, wire.chunk("length")]), Raw([wire.chunk("length", content="So")])
    session = await wired(CHAT, *steps, tools=[echo])
    assert (await session.run("go")).error.code == "limit.max_tokens"
    history = await session.history()
    assert [p.raw_input for p in payloads(history, "tool.requested")] == [None, '{"text": "cu', ""]
    assert [p.tool_use_id for p in payloads(history, "tool.started")] == ["a"]


async def test_blocks_keep_their_order_and_refused_thinking_is_left_out(wired, server):
    events = [
        wire.opening(input_tokens=3, cache_read_input_tokens=20, cache_creation_input_tokens=100),
        *wire.thought(0, "One.", "signed:One."),
        *wire.block(1, {"type": "redacted_thinking", "data": "hidden"}),
        *wire.used(2, "echo", '{"text": "a"}'),
        *wire.thought(3, "Two.", "signed:Two."),
        *wire.used(4, "echo", ""),
        *wire.closing("tool_use"),
    ]
    session = await wired(CLAUDE, Raw(events), Fail(400, "Invalid signature"), tools=[echo])
    await session.run("go")
    kinds = [[b["type"] for b in body["messages"][1]["content"]] for body in server.requests[1:]]
    assert kinds == [
        ["thinking", "redacted_thinking", "tool_use", "thinking", "tool_use"],
        ["tool_use", "tool_use"],
    ]
    assert payloads(await session.history(), "model.request-completed")[0].usage == Usage(
        input_tokens=3, output_tokens=7, cache_read_tokens=20, cache_write_tokens=100
    )


@BOTH
async def test_images_are_read_once_and_left_out_if_refused(wired, server, home, name):
    def shoot() -> ToolResult:
        return ToolResult("A shot.", images=[picture()])

    steps = Say(calls=[("shoot", {})]), "Red.", "Still red.", Fail(400, "image not supported")
    session = await wired(name, *steps, tools=[shoot])
    await session.run("look", images=[picture()])
    for path in (stored := list(home.glob("sessions/s/images/*"))):
        path.unlink()
    assert stored
    await session.run("again")
    await session.run("once more")
    data = b64encode(picture()).decode()
    assert [json.dumps(body).count(data) for body in server.requests] == [1, 2, 2, 2, 0]


@BOTH
async def test_an_interrupt_closes_the_request(wired, server, name):
    session = await wired(name, Say("So far", hang=True))
    async with session.stream("go") as events:
        await until(events, "text.delta")
        await session.interrupt()
    await server.hung_up.wait()
    assert (await session.run("go on")).text == "ok"


@BOTH
async def test_a_session_with_its_own_keys_never_gets_the_hosts(host, server, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "host-token")
    harness, provider = await host(name), name.split("/")[1].split(":")[0]
    session = await harness.create_session(api_keys={provider: "own-key"})
    await session.run("go")
    await session.close()
    others = [
        await harness.resume_session(session.id),
        await harness.create_session(api_keys={"google": "own-key"}),
        await harness.create_session(headers={"chat": {"Authorization": "own-key"}}),
        await harness.create_session(headers={provider: {"x-goog-api-key": "own-key"}}),
    ]
    for session in others:
        with fails("model.no_credentials"):
            await session.run("go")
    [sent] = [" ".join(headers.values()) for headers in server.headers]
    assert "own-key" in sent
    assert "host-" not in sent


async def test_clients_are_shared_bounded_refreshed_and_closed(server, monkeypatch):
    def connections():
        port = int(server.url.rpartition(":")[2])
        return sum(c.raddr[1:] == (port,) for c in psutil.Process().net_connections())

    monkeypatch.setattr("callboard.providers.pydantic_ai.pool.MAX_OPEN", 2)
    server.default = Fail(400)  # whose body is read to its end, so that the connection is kept
    async with Harness(model=CHAT) as harness:
        keys = [None, None, {"openai-chat": "key-a"}, {"openai-chat": "key-b"}]
        sessions = [await harness.create_session(api_keys=own) for own in keys]
        for session, expected in zip(sessions, (1, 1, 2, 2), strict=True):
            await (await session.prompt("go")).outcome()
            assert connections() == expected
        await (await sessions[0].prompt("go")).outcome()  # on a model that was pushed out
        await (await (await harness.create_session()).prompt("go")).outcome()
        monkeypatch.setenv("OPENAI_API_KEY", "new-key")
        await harness.refresh_auth()
        await (await sessions[0].prompt("go")).outcome()
    assert server.headers[-1]["Authorization"] == "Bearer new-key"
    assert connections() == 0


async def test_a_reload_does_not_trade_a_model_object_for_a_default_endpoint(adapt, host, server):
    harness = await host()
    session = await harness.create_session(model=await adapt("openai-chat:m"))
    await session.close()
    with fails("session.incomplete", "own model"):
        await (await harness.resume_session(session.id)).run("go")
    assert server.requests == []


async def test_a_fallback_model_with_clients_of_its_own(adapt, wired, server):
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="own-key")
    pair = [OpenAIChatModel(name, provider=provider, settings={"seed": 7}) for name in "ab"]
    model = await adapt(FallbackModel(*pair), context_window=5_000, cost=Price(output=1e6))
    session = await wired(model, Fail(400), Fail(503), Fail(400))
    assert (await session.run("go")).cost == 7
    assert [(body["model"], body["seed"]) for body in server.requests] == [("a", 7), ("b", 7)] * 2
    assert (await session.status()).context_usage.window == 5_000


async def test_a_servers_clients_may_name_only_the_hosts_model(host, work):
    running = await start_server(await host(CHAT), work_roots=[work])
    async with running, ClientSession() as http:
        api = Api(http, running.address, running.token, running, None)
        assert (await api.ok("POST", "sessions", id="s", model=CHAT))["model"] == CHAT
        refusal = await api.error("PUT", "sessions/s/model", json={"model": CLAUDE})
    assert refusal == (403, "auth.forbidden")


async def test_mistakes_say_what_is_wrong(adapt, scripted, monkeypatch):
    session, _ = await scripted()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setitem(sys.modules, "groq", None)
    for name, code, text in (
        ("pydantic-ai/test", "model.not_found", "provider:id"),
        ("pydantic-ai/gogle:m", "model.not_found", "no provider 'gogle'"),
        (CLAUDE, "model.no_credentials", "ANTHROPIC_API_KEY"),
        ("pydantic-ai/groq:m", "model.extra_missing", r"pydantic-ai-slim\[groq\]"),
    ):
        with fails(code, text):
            await session.set_model(name)
    for options in ({"context_window": 0}, {"cost": 3}, {"settings": "hot"}):
        with fails("argument.invalid", next(iter(options))):
            adapt("openai-chat:m", **options)
    monkeypatch.delitem(sys.modules, "callboard.providers.pydantic_ai.model")
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with fails("model.extra_missing", r"\.\[pydantic-ai\]"):
        await session.set_model(CHAT)
