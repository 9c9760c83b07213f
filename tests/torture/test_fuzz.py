"""Mutates real streams and records. Whatever comes of them, the session must go on."""

import copy
import json
import random

import pytest

from callboard import Limits
from callboard.testing import ScriptedModel
from tests.support import ROOT, echo, log_of
from tests.support.model_server import Raw, Say, play_chat, play_messages, play_responses

pytestmark = pytest.mark.slow
PLAYS = {"chat/m": play_chat, "messages/m": play_messages, "responses/m": play_responses}
ODD = (None, True, -1, 0, 1.5, 2**63, 1e308, "", " ", "x", "\ud800", [], [[]], [7], {}, {"a": 1})


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(rng, values):
    values = copy.deepcopy(values)
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice(list(places(values)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD))
    return values


async def test_a_mangled_stream_fails_as_the_providers_fault_or_not_at_all(wired, server, protocol):
    rng, outcomes = random.Random(protocol), set()
    say = Say("Both.", [("echo", {"text": "a"}), ("echo", {"text": "b"})], thinking="Hmm.")
    if protocol != "chat/m":  # the server would refuse a signed thought that was altered
        say.thinking = ""
    session = await wired(protocol, tools=[echo], limits=Limits(max_retries=0), durability="os")
    for _ in range(200):
        events = mutated(rng, list(PLAYS[protocol](say, 100)))
        texts = (event if event == "[DONE]" else json.dumps(event) for event in events)
        data = "".join(f"data: {text}\n\n" for text in texts).encode()
        at = rng.randrange(len(data))
        server.script(Raw([data[:at], rng.choice((b"", b"", b"", b"\xff", b"\n")), data[at:]]))
        outcome = await (await session.prompt("go")).outcome()
        outcomes.add(outcome.error.code if outcome.error else outcome.kind)
        assert outcomes <= {"done", "model.protocol", "model.network"}, events
    assert outcomes >= {"done", "model.protocol"}
    assert (await session.run("last")).kind == "done"


async def test_a_mangled_record_never_stops_a_session(host, home, work):
    rng = random.Random(0)
    sample = ROOT / "tests/fixtures/format-1-every-event.jsonl"
    first, *records = map(json.loads, sample.read_bytes().splitlines())
    harness = await host(model := ScriptedModel(default="ok"), durability="os")
    for number in range(300):
        lines = [json.dumps(record) for record in (first, *mutated(rng, records))]
        (log := log_of(home, f"s{number}")).parent.mkdir(parents=True)
        log.write_text("\n".join(lines) + "\n")
        try:
            session = await harness.resume_session(f"s{number}", work_dir=work, model=model)
            await session.abort()
            assert (await session.run("last")).kind == "done"
        except Exception as error:
            raise AssertionError(set(lines) - set(map(json.dumps, records))) from error
        await session.close()
