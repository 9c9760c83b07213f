"""A list of models is tried in order, and a host remembers which of them are down."""

import asyncio

import pytest

from callboard import Agent, Limits, ModelSettings, Usage
from callboard.actors import fallbacks
from callboard.model import ModelError, ModelInfo, Price
from callboard.testing import Reply, ScriptedModel
from tests.support import fails, payloads
from tests.support.model_server import Fail

DOWN = ModelError("server", "It is down.")


def named(name, *steps, default=None, **info):
    provider, model_id = name.split("/")
    return ScriptedModel(
        *steps, default=default, info=ModelInfo(provider=provider, id=model_id, **info)
    )


async def answerers(session):
    return [each.model for each in payloads(await session.history(), "model.request-completed")]


async def ask(harness, **overrides):
    return (await (await harness.create_session(**overrides)).run("Hi.")).text


async def test_the_next_model_answers_at_once_and_at_its_own_price(host):
    reply = Reply("B", usage=Usage(input_tokens=1_000_000, output_tokens=1))
    a, b = named("a/x", DOWN, cost=Price(input=9)), named("b/y", reply, cost=Price(input=2))
    session = await (await host([a, b], limits=Limits(max_retries=0))).create_session()
    outcome = await session.run("Hi.")
    assert (outcome.text, outcome.cost, await answerers(session)) == ("B", 2, ["b/y"])
    assert payloads(await session.history(), "model.request-failed")[0].retry_in == 0
    assert (await session.status()).model == "a/x,b/y"


@pytest.mark.parametrize(
    ("kind", "asked"),
    [("server", 1), ("network", 1), ("quota", 1), ("stalled", 1), ("invalid_request", 3)],
)
async def test_other_sessions_skip_a_model_that_is_down(host, kind, asked):
    a, b = named("a/x", default=ModelError(kind, "No.")), named("b/y", default="B")
    harness = await host([a, b])
    assert [await ask(harness) for _ in range(3)] == ["B"] * 3
    assert len(a.requests) == asked


@pytest.mark.parametrize(("kind", "answer"), [("network", "B"), ("server", "Z")])
async def test_only_a_provider_that_is_out_of_reach_takes_its_other_models_along(
    host, kind, answer
):
    models = named("a/x", ModelError(kind, "No.")), named("a/z", "Z"), named("b/y", "B")
    assert await ask(await host(models)) == answer


async def test_after_the_pause_one_request_finds_out_that_it_is_back(host, monkeypatch):
    a = named("a/x", DOWN, Reply("A", hold=(back := asyncio.Event())), "A")
    harness = await host([a, named("b/y", default="B")])
    with monkeypatch.context() as patched:
        patched.setattr(fallbacks, "PAUSE", 0)
        assert await ask(harness) == "B"
    probe = asyncio.create_task(ask(harness))
    await a.asked(2)
    assert await ask(harness) == "B"
    back.set()
    assert [await probe, await ask(harness)] == ["A", "A"]


async def test_the_last_one_left_is_always_tried(host):
    a, b = named("a/x", default=DOWN), named("b/y", DOWN, "B", "B")
    harness = await host([a, b], limits=Limits(max_retries=0))
    with fails("model.server"):
        await ask(harness)
    assert (await ask(harness), len(a.requests)) == ("B", 1)
    assert await ask(harness, model=b) == "B"


async def test_the_whole_list_is_retried_while_one_of_its_failures_may_pass(host):
    a, b = named("a/x", DOWN, DOWN, "A"), named("b/y", default=ModelError("auth", "No key."))
    assert await ask(await host([a, b])) == "A"


async def test_a_refusal_is_taken_to_no_other_model(host):
    a, b = named("a/x", ModelError("refused", "No.")), named("b/y")
    with fails("model.refused"):
        await ask(await host([a, b]))
    assert b.requests == []


async def test_one_sessions_spent_key_does_not_turn_the_others_away(host):
    a, b = named("a/x", ModelError("quota", "Spent."), "A"), named("b/y", "B", free=True)
    harness = await host([a, b])
    assert [await ask(harness, api_keys={"a": "own"}), await ask(harness)] == ["B", "A"]


async def test_a_session_with_its_own_key_does_not_fall_back_onto_the_hosts(host, wired, server):
    await wired("chat/m")
    harness = await host(["chat/m", "messages/m"])
    server.script(Fail(401, "Revoked."))
    with fails("model.auth"):
        await ask(harness, api_keys={"chat": "own"})
    assert len(server.requests) == 1
    server.script(Fail(401, "Revoked."))
    assert await ask(harness, api_keys={"chat": "own", "messages": "lent"}) == "ok"


async def test_nor_does_that_of_a_sessions_own_model_object(host):
    harness, spare = await host(), named("b/y", default="B")
    assert await ask(harness, model=[named("a/x", ModelError("auth", "No.")), spare]) == "B"
    assert await ask(harness, model=[named("a/x", "A"), spare]) == "A"


@pytest.mark.parametrize("words", [10, 10_000])
async def test_a_fallback_that_is_too_small_is_passed_over_and_no_history_is_lost(host, words):
    small = named("b/y", default=ModelError("context_overflow", "No."), context_window=8_000)
    session = await (await host([named("a/x", "Hi.", DOWN, "A"), small])).create_session()
    await session.run("word " * words)
    assert (await session.run("Hi.")).text == "A"
    assert bool(small.requests) == (words == 10)
    assert payloads(await session.history(), "compaction.started") == []


async def test_a_summary_falls_back_too(host):
    a, b = named("a/x", "word " * 2_000, "Hi.", DOWN), named("b/y", "A note.")
    session = await (await host([a, b])).create_session()
    await session.run("One.")
    await session.run("Two.")
    assert (await session.compact()).summary == "A note."


async def test_a_list_of_names_outlasts_a_restart(server, host):
    harness = await host()
    await harness.create_session(id="s", model=["chat/m", "messages/m"])
    await harness.close()
    server.script(Fail(503), "Hi.", "Hi.")
    session = await (await host()).resume_session("s")
    await session.run("Hi.")
    await session.set_model(["responses/m", "chat/m"])
    await session.run("Hi.")
    assert await answerers(session) == ["messages/m", "responses/m"]
    with fails("model.not_found", "typo"):
        await session.set_model(["chat/m", "chat/typo"])


@pytest.mark.parametrize("model", [[], ["a/x", 5], "a/x,", [["a/x"]], ["a/x"] * 17])
async def test_a_bad_list_is_refused(host, model):
    with fails("argument.invalid", "model"):
        await host(model)


async def test_model_settings_reach_each_request_and_a_sessions_own_outlast_a_restart(host):
    own, agents = ModelSettings(temperature=0, max_tokens=50), ModelSettings(thinking="high")
    harness = await host(ScriptedModel(), agents=[Agent("a")])
    await harness.create_session(id="own", agent="a", model_settings=own)
    await harness.create_session(id="follows", agent="a")
    await harness.close()
    model = ScriptedModel(default="Hi.")
    harness = await host(model, agents=[Agent("a", model_settings=agents)])
    for name in ("own", "follows"):
        await (await harness.resume_session(name)).run("Hi.")
    assert [(r.settings, r.max_tokens) for r in model.requests] == [(own, 50), (agents, None)]


@pytest.mark.parametrize(
    "bad", [{"temperature": "1"}, {"top_p": 2}, {"max_tokens": 0}, {"thinking": True}]
)
def test_bad_model_settings_are_refused(bad):
    with fails("argument.invalid", next(iter(bad))):
        ModelSettings(**bad)
