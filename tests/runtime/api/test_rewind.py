import asyncio

import pytest

from callboard import Budget, Limits, Usage
from callboard.messages import requests
from callboard.testing import Reply, ScriptedModel, call
from tests.support import echo, fails, logged, never, payloads, picture, prompts


async def turn_ids(session):
    return [event.turn_id for event in await session.history() if event.type == "turn.started"]


async def talk(session, *texts):
    return [(await session.run(text)).turn_id for text in texts]


async def test_an_edited_message_replaces_its_turn_and_the_later_ones(host):
    harness = await host(model := ScriptedModel(default="Ok."))
    session = await harness.create_session()
    turns = await talk(session, "one", "two", "three")
    rewind = await session.rewind(turns[1])
    assert (rewind.restored, rewind.conflicts, rewind.not_undone) == ((), (), ())
    assert (await session.status()).message_count == 2
    await session.run("deux")
    assert prompts(model.requests[-1]) == ["one", "deux"]
    [event] = payloads(await session.history(), "session.rewound")
    assert (event.removed_turns, event.restored) == (tuple(turns[1:]), ())


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_rewind_goes_back_across_a_compaction_and_can_be_undone(host, restarts):
    first = Reply("Let me see.", thinking="Hm.", calls=[call("echo", text="x")])
    model = ScriptedModel(first, default="Ok.")

    async def summarizer(request):
        return "Summary."

    settings = {"tools": [echo], "summarizer": summarizer}
    harness = await host(model, **settings)
    session = await harness.create_session(id="s")

    async def sent():
        nonlocal harness, session
        if restarts:
            await harness.close()
            harness = await host(model, **settings)
            session = await harness.resume_session("s")
        await session.run("probe")
        return model.requests[-1].messages[:-1]

    await session.run("one", images=[picture()])
    before = await sent()
    await talk(session, *["more " * 500] * 3)
    await session.compact()
    compacted = await sent()
    assert "Summary." in compacted[0].text
    turns = await turn_ids(session)
    await session.rewind(turns[-1])
    rewind = await session.rewind(turns[1])
    assert await sent() == before
    await session.rewind(rewind.id)
    assert await sent() == compacted


async def test_spending_and_used_ids_do_not_go_back(host):
    model = ScriptedModel(default=Reply("Ok.", usage=Usage(output_tokens=6)))
    session = await (await host(model)).create_session(session_budget=Budget(tokens=10))
    first = await session.run("one", prompt_id="p")
    await session.run("two")
    await session.rewind(first.turn_id)
    assert (await session.status()).usage.output_tokens == 12
    assert (await session.prompt("one", prompt_id="p")).duplicate
    assert (await session.run("again")).kind == "limit"


async def test_it_lists_the_calls_that_it_cannot_undo(host):
    model = ScriptedModel(call("echo", text="a"), "Ok.", call("echo", text="b"), default="Ok.")
    session = await (await host(model, tools=[echo])).create_session()
    rewind = await session.rewind((await talk(session, "one", "two"))[1])
    second = payloads(await session.history(), "tool.started")[1]
    assert rewind.not_undone == (f"echo (call {second.tool_use_id})",)


async def test_a_busy_session_or_an_unknown_turn_is_refused(host):
    harness = await host(ScriptedModel("Ok.", Reply(hold=never())))
    session = await harness.create_session(id="s")
    [turn] = await talk(session, "one")
    with fails("turn.not_found", "'nope'"):
        await session.rewind("nope")
    await session.prompt("two")
    await logged(harness, "s", "turn.started", 2)
    with fails("session.busy", "a turn is open"):
        await session.rewind(turn)
    assert not payloads(await session.history(), "session.rewound")


async def test_a_prompt_that_follows_a_rewind_waits_for_it(host):
    session = await (await host(model := ScriptedModel(default="Ok."))).create_session()
    [turn] = await talk(session, "one")
    await asyncio.gather(session.rewind(turn), session.run("uno"))
    assert prompts(model.requests[-1]) == ["uno"]


async def test_a_rewind_that_is_sent_again_takes_back_no_later_turn(host):
    session = await (await host(model := ScriptedModel(default="Ok."))).create_session()
    request = requests.RewindSession(turn_id=(await talk(session, "one"))[0], rewind_id="r")
    first = await session._send(request)
    await session.run("uno")
    assert await session._send(request) == first
    await session.run("dos")
    assert prompts(model.requests[-1]) == ["uno", "dos"]


async def test_a_failed_turn_that_is_rewound_leaves_nothing_to_retry(host):
    harness = await host(ScriptedModel(), limits=Limits(max_retries=0))
    session = await harness.create_session()
    assert (await (await session.prompt("one")).outcome()).kind == "failed"
    await session.rewind((await turn_ids(session))[0])
    assert (await session.status()).state == "idle"
    with fails("retry.not_failed"):
        await session.retry()
