import asyncio
import os
import subprocess
from contextlib import suppress

import pytest

from callboard import (
    Agent,
    CallboardError,
    Harness,
    ToolContext,
    external_tool,
    subagent,
    tool,
)
from callboard.testing import Reply, ScriptedModel, call, crash_test

UNLOGGED = "after refund ran, before its result was logged"


class Bank:
    def __init__(self, file):
        self.file = file

    def pay(self, key):
        with self.file.open("a") as ledger:
            ledger.write(f"{key}\n")

    def lines(self):
        return self.file.read_text().split()

    def reset(self):
        self.file.write_text("")

    def paid_once(self, events):
        assert len(set(self.lines())) == 1, f"paid {len(set(self.lines()))} times"


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path / "bank")


def keyed(context: ToolContext):
    context.deps.pay(context.idempotency_key)


def shop(bank, refund=keyed, idempotent=True, **options):
    tools = [tool(refund, name="refund", idempotent=idempotent)]
    model = ScriptedModel(call("refund"), "Refunded.")
    return Harness(model=model, tools=tools, agents=[Agent("a")], deps=bank, **options)


def asking(agent="a", prompt_id="p"):
    async def scenario(harness):
        session = await harness.create_session(id="s", agent=agent, exist_ok=True)
        await session.run("Refund me.", prompt_id=prompt_id)

    return scenario


async def failure(app, scenario, bank, check=None, **options):
    with pytest.raises(AssertionError) as raised:
        await crash_test(app, scenario, check or bank.paid_once, **{"reset": bank.reset, **options})
    return str(raised.value)


async def test_a_dead_host_runs_no_finally_block_and_the_real_home_is_not_touched(bank, home):
    async def refund():
        try:
            bank.pay("once")
            await asyncio.sleep(0)
        finally:
            bank.pay("finally")

    seen = []

    def check(events):
        seen.append((bank.lines(), [event.type for event in events]))
        assert bank.lines()

    point = f"in refund, before line {refund.__code__.co_firstlineno + 3} of test_crash_test.py"
    app = shop(bank, refund, idempotent=False)
    assert await crash_test(app, asking(), check, reset=bank.reset, only=point) == [point]
    lines, types = seen[-1]
    assert lines == ["once"]
    assert "tool.cancelled" in types
    assert "tool.completed" not in types
    assert list(home.iterdir()) == []


async def test_it_names_the_point_at_which_a_refund_is_never_paid_and_says_why(bank):
    point = "after the session logged tool.started for refund"
    text = await failure(shop(bank), asking(agent=None), bank, only=point)
    assert f"If the host dies:\n  - {point}\n" in text
    assert "paid 0 times" in text
    assert "Give its session an agent" in text


async def test_a_check_that_cannot_see_the_effects_is_refused(bank):
    in_memory = []

    def refund():
        in_memory.append(5)

    def at_most_once(events):
        assert events
        assert len(in_memory) <= 1

    app = shop(bank, refund)
    assert "right after `reset`" in await failure(app, asking(), bank, lambda events: None)
    assert "right after `reset`" in await failure(app, asking(), bank, at_most_once)
    assert "keeps in memory" in await failure(app, asking(), bank, lambda _: in_memory == [5])
    assert "right after `reset`" in await failure(shop(bank), asking(), bank, reset=lambda: None)


async def test_a_strict_script_with_a_step_left_fails(bank):
    model = ScriptedModel(call("keyed"), "Refunded.", "Spare.", strict=True)
    app = Harness(agents=[Agent("a", model=model, tools=[keyed])], deps=bank)
    text = await failure(app, asking(), bank, only=UNLOGGED)
    assert "1 unused step(s), from 'Spare.'" in text
    assert "keeps in memory" not in text


async def test_a_cancelled_test_leaves_neither_the_host_nor_what_it_started(bank):
    async def scenario(harness):
        subprocess.run(["sh", "-c", "echo; exec sleep 60"], stdout=writer, check=True)

    reader, writer = os.pipe()
    test = asyncio.create_task(crash_test(shop(bank), scenario, bank.paid_once, reset=bank.reset))
    with open(reader, "rb", buffering=0) as pipe:
        await asyncio.to_thread(pipe.read, 1)
        os.close(writer)
        test.cancel()
        await asyncio.wait([test])
        async with asyncio.timeout(30):
            assert await asyncio.to_thread(pipe.read) == b""  # nobody has the other end


@pytest.mark.slow
async def test_a_script_neither_repeats_a_step_for_another_session_nor_hides_a_repeat(bank):
    async def alike(harness):
        for id in "ab":
            session = await harness.create_session(id=id, agent="a", exist_ok=True)
            await session.run("Refund me.", prompt_id="p")

    def check(events):
        assert bank.lines()
        assert [e.payload.text for e in events if e.type == "turn.ended"] == ["A", "B"]

    async def careless(harness):
        await (await harness.create_session(agent="a")).prompt("Refund me.")

    point = "after the session logged turn.ended"
    model = ScriptedModel(call("keyed"), "A", "B")
    app = Harness(model=model, agents=[Agent("a", tools=[keyed])], deps=bank)
    await crash_test(app, alike, check, reset=bank.reset, only=point)
    text = await failure(shop(bank), careless, bank, only=point)
    assert "ran out of steps" in text
    assert "made twice" in text


async def test_bad_arguments_are_named(bank, host):
    for app, options, name in (
        (await host(), {}, "app"),
        (shop(bank), {"recover": 3}, "recover"),
        (shop(bank), {"timeout": 0}, "timeout"),
    ):
        with pytest.raises(CallboardError, match=name):
            await crash_test(app, asking(), bank.paid_once, reset=bank.reset, **options)


@pytest.mark.slow
async def test_a_scenario_that_is_too_long_or_never_ends_or_misses_its_point_fails(bank):
    async def forever(harness):
        await asyncio.Event().wait()

    app = shop(bank)
    assert "raise max_points" in await failure(app, asking(), bank, max_points=3)
    assert f"  - {UNLOGGED}" in await failure(app, asking(), bank, only="no such point")
    assert "did not end within" in await failure(app, forever, bank, timeout=0.1)
    text = await failure(app, asking(), bank, only=UNLOGGED, recover=lambda harness: os._exit(3))
    assert "ended by itself, with code 3" in text
    assert "`prompt_id`" in await failure(app, asking(prompt_id=None), bank, only=UNLOGGED)


@pytest.mark.slow
async def test_work_that_nobody_waits_for_is_carried_on_before_the_check(bank):
    async def nobody(harness):
        pass

    options = {"reset": bank.reset, "recover": nobody, "only": UNLOGGED}
    await crash_test(shop(bank), asking(), bank.paid_once, **options)
    assert len(bank.lines()) == 2  # it ran again, with the same key


@pytest.mark.slow
async def test_points_that_only_later_runs_have_are_tried_and_lost_ones_are_reported(bank):
    resets = []

    async def scenario(harness):
        session = await harness.create_session(id="s", exist_ok=True)
        await (session.set_name("n") if len(resets) == 1 else session.schedule("x", after=99))
        bank.pay("once")

    def reset():
        resets.append(bank.reset())

    with pytest.warns(UserWarning, match="before the session logged session.name"):
        tried = await crash_test(shop(bank), scenario, bank.paid_once, reset=reset)
    assert [point for point in tried if "schedule" in point]


@pytest.mark.slow
async def test_a_subagent_with_parallel_calls_an_approval_and_an_external_result_survives(bank):
    refund = tool(keyed, name="refund", idempotent=True, needs_approval=True)
    weigh = external_tool("weigh", "Weigh it.", {"type": "object"})
    clerk = ScriptedModel(Reply(calls=[call("refund"), call("weigh")]), "Paid.")
    app = Harness(
        model=ScriptedModel(call("subagent", prompt="Pay."), "Done."),
        agents=[
            Agent("a", tools=[subagent(agent="clerk")]),
            Agent("clerk", model=clerk, tools=[refund, weigh]),
        ],
        deps=bank,
    )

    async def scenario(harness):
        session = await harness.create_session(id="s", agent="a", exist_ok=True)
        async with session.stream("Refund me.", prompt_id="p") as turn:
            async for event in turn:
                with suppress(CallboardError):  # it was answered before the crash
                    if event.type == "approval.requested":
                        await session.resolve_approval(event.payload.tool_use_id, True)
                    if event.type == "tool.deferred":
                        await session.submit_result(event.payload.tool_use_id, "2 kg")

    def check(events):
        bank.paid_once(events)
        assert [e.payload.text for e in events if e.type == "turn.ended"] == ["Done.", "Paid."]

    for point in (
        "before session 2 logged tool.requested for refund",
        "after session 2 logged approval.resolved for refund",
        "before session 2 logged tool.submitted for weigh",
        UNLOGGED,
    ):
        assert await crash_test(app, scenario, check, reset=bank.reset, only=point) == [point]
