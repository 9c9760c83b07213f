import asyncio
import gc
import random
import sys
from abc import ABCMeta
from collections import Counter
from contextlib import suppress

import pytest

from callboard import Harness, coding_tools
from callboard.model import UserMessage
from callboard.testing import Reply, ScriptedModel, call
from tests.support import footprint, until
from tests.support.model_server import Say


def sync_tool() -> str:
    """Run on a thread."""
    return "ran"


TOOLS = [sync_tool, *coding_tools()]


@pytest.fixture(autouse=True)
def no_kill_grace(monkeypatch):
    """Its timer holds a command's actor for a second after the command is gone."""
    monkeypatch.setattr("callboard.actors.process.process_session.KILL_GRACE", 0)


def census():
    """Live objects by type, without what `isinstance` remembers.

    That is two objects for each abstract class, some 200 in all, whenever it meets a new type,
    and a rare path may bring one at any time.
    """
    for abstract in [found for found in gc.get_objects() if issubclass(type(found), ABCMeta)]:
        abstract._abc_caches_clear()
    gc.collect()
    return Counter(map(type, gc.get_objects()))


def piled_up(before, after):
    grown = (after - before).items()
    return [kind for kind, n in grown if n > 10 and kind.__module__.startswith("callboard")]


@pytest.mark.slow
async def test_a_thousand_cycles_leave_nothing_behind(work):
    """Every tenth cycle starts a command, and every third is cancelled at a random step."""
    rng = random.Random(0)

    def reply(request):
        if not isinstance(asked := request.messages[-1], UserMessage):
            return "Done."
        sleeper = [call("exec_command", cmd="sleep 300", yield_time_ms=0)]
        return Reply(calls=[call("sync_tool"), *sleeper * (asked.text == "0")])

    async def cycle(number):
        model = ScriptedModel(default=reply)
        options = {"permission": "allow", "durability": "os", "agents_md": False, "skills": False}
        async with Harness(model=model, tools=TOOLS, **options) as harness:
            session = await harness.create_session(work_dir=work)
            async with session.stream(str(number % 10)) as events:
                async for _ in events:
                    pass

    async def cycles(count):
        cancelled = 0
        for number in range(count):
            task = asyncio.create_task(cycle(number))
            if number % 3 == 0:
                await asyncio.wait([task], timeout=rng.random() * 0.005)
                cancelled += task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        await cycle(1)  # so that each count follows the same kind of cycle
        del task
        return cancelled, footprint(), census(), sys.getallocatedblocks()

    _, before, objects, blocks = await cycles(50)
    cancelled, after, more_objects, more_blocks = await cycles(1_000)
    assert cancelled
    assert after == before
    assert piled_up(objects, more_objects) == []
    # Well under one object a cycle. Cancelled timers, which asyncio drops in batches, add 200.
    assert more_objects.total() - objects.total() < 600
    assert more_blocks - blocks < 2_000


@pytest.mark.slow
async def test_sessions_that_come_and_go_leave_nothing_in_their_harness(host, server, work):
    """Over HTTP, each with a command, and closed in the middle of a reply."""
    harness = await host("chat/m", tools=TOOLS, durability="os", agents_md=False, skills=False)
    sleeper = ("exec_command", {"cmd": "sleep 300", "yield_time_ms": 0})

    async def cycles(count):
        for _ in range(count):
            server.script(Say(calls=[sleeper]), Say("Waiting", hang=True))
            session = await harness.create_session(work_dir=work)
            async with session.stream("go") as events:
                await until(events, "text.delta")
            await session.close()
            await server.hung_up.wait()
            for seen in (server.hung_up, server.requests, server.headers):
                seen.clear()
        tasks, _, files, children = footprint()  # threads are pooled, so they vary
        return (tasks, files, children), census()

    before, objects = await cycles(5)
    after, more_objects = await cycles(30)
    assert after == before
    assert piled_up(objects, more_objects) == []
