import asyncio
import threading
import time
from datetime import timedelta

import pytest

from callboard import Agent, CallboardError, Limits, schedule_tools, tool
from callboard.model import ModelError
from callboard.testing import ScriptedModel, call
from pytest_callboard import callboard_clock  # noqa: F401
from tests.support.model_server import Say


@pytest.fixture
def clock(callboard_clock):  # noqa: F811
    return callboard_clock


@pytest.fixture
def anyio_backend():
    return "asyncio"  # and never uvloop


async def test_each_firing_of_three_days_comes_at_its_time_after_a_restart(clock, host):
    model = ScriptedModel(default="Done.")
    async with await host(model, agents=[Agent("a")]) as first:
        session = await first.create_session(id="s", agent="a")
        await clock.advance((0.5 - time.time() / 3600) % 1 * 3600)  # to half past
        due = (await session.schedule("Report.", cron="0 */12 * * *")).next_at.timestamp()
    second = await host(model, agents=[Agent("a")])
    await clock.advance(days=3)
    events = await second.read_history("s")
    ends = [event.ts - due for event in events if event.type == "turn.ended"]
    assert ends == pytest.approx([n * 43_200 for n in range(6)], abs=120)


async def test_retries_reminders_and_deadlines_follow_the_clock(clock, scripted):
    at = (clock.now() + timedelta(days=11)).isoformat()
    session, model = await scripted(
        ModelError("stalled", "Busy."),
        call("set_reminder", text="Pay.", at=at),
        "Later.",
        call("pay"),
        "Nobody approved.",
        tools=[tool(lambda: None, name="pay", needs_approval=True), *schedule_tools()],
        permission="ask",
        limits=Limits(retry_delay=100, approval_timeout=86_400),
    )
    await clock.advance(days=10)
    await session.prompt("Remind me.")
    for span, requests in ((0, 1), (3_600, 3), (86_400, 4), (72_000, 4), (14_400, 5)):
        await clock.advance(span)
        assert len(model.requests) == requests
    assert [e.payload.reason for e in await session.history() if e.type == "tool.cancelled"] == [
        "expired"
    ]


async def test_it_waits_for_threads_and_sockets_and_skips_sleeps(clock, wired):
    def blocks():
        threading.Event().wait(0.05)

    async def sleeps():
        await asyncio.gather(asyncio.sleep(3_600), asyncio.sleep(7_200))

    calls = [Say(calls=[("blocks", {})]), Say(calls=[("sleeps", {})])]
    session = await wired("chat/m", *calls, "Done.", tools=[blocks, sleeps])
    began = time.time()
    await session.prompt("Go.")
    await clock.advance(days=1)
    events = await session.history()
    ends = [e.ts - began for e in events if e.type in ("tool.completed", "turn.ended")]
    assert ends == pytest.approx([0, 7_200, 7_200], abs=120)
    assert "model.request-failed" not in [event.type for event in events]


async def test_it_names_a_tool_that_never_ends_and_does_not_go_back(clock, scripted, monkeypatch):
    started = asyncio.Event()

    async def hangs():
        started.set()
        await asyncio.Future()

    session, _ = await scripted(call("hangs"), tools=[hangs])
    await session.prompt("Go.")
    await started.wait()
    monkeypatch.setattr("callboard.testing.activity.PATIENCE", 0.01)
    with pytest.raises(TimeoutError, match="the tool hangs"):
        await clock.advance(1)
    with pytest.raises(CallboardError, match="back"):
        await clock.advance(-1)
