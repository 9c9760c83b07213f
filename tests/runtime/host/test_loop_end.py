"""A program that exits from a signal's handler has all its tasks cancelled by `asyncio.run`."""

import asyncio
import sys

import pytest

from callboard import Agent, Harness, coding_tools, subagent, tool
from callboard.actors.turn.turn_kernel import TurnKernel
from callboard.messages.commands import Crashed
from callboard.testing import Reply, ScriptedModel, call
from tests.support import logged, never, payloads

NAMES = "abcdefgh"  # several, since tasks are cancelled in no set order
COMMAND = call("exec_command", cmd="sleep 600", yield_time_ms=0)


@pytest.mark.parametrize("store", ["files", "postgres"])
@pytest.mark.parametrize(
    ("calls", "result", "kind"),
    [
        ([], "outcome", "turn.ended"),
        ([call("fetch")], "stop_reason", "tool.completed"),
        ([call("subagent", prompt="Help.")], "stop_reason", "tool.completed"),
        ([call("aside", prompt="Help.")], "status", "subagent.reported"),
        ([COMMAND], "outcome", "turn.ended"),
    ],
    ids=["a request", "a call", "a subagent", "a background subagent", "a command"],
)
def test_the_next_host_carries_on_what_an_exit_cut(calls, result, kind, store, request, caplog):
    async def stall_if_first_host():
        if stalled is not None:
            stalled.append(1)
            if len(stalled) == len(NAMES):
                asyncio.get_running_loop().call_soon(sys.exit)
            await never().wait()

    @tool(idempotent=True)
    async def fetch() -> None:
        await stall_if_first_host()

    async def step(asked):
        is_parent = calls and asked.messages[0].text == "Go."
        if is_parent and not asked.messages[1:]:
            return Reply(calls=calls)
        if not is_parent or COMMAND in calls:
            await stall_if_first_host()
        return Reply("Done.")

    def host():
        helpers = subagent(), subagent(name="aside", background=True)
        agents = [Agent("a", tools=[fetch, *helpers, *coding_tools()])]
        model = ScriptedModel(default=step)
        return Harness(model=model, agents=agents, permission="allow", store=url)

    async def first_host():
        async with host() as harness:
            for name in NAMES:
                await (await harness.create_session(id=name, agent="a")).prompt("Go.")
            await never().wait()

    async def next_host():
        async with host() as harness:
            return [payloads(await logged(harness, name, kind), kind)[0] for name in NAMES]

    url, stalled = request.getfixturevalue("url") if store == "postgres" else None, []
    with pytest.raises(SystemExit):
        asyncio.run(first_host())
    stalled = None
    assert {getattr(each, result) for each in asyncio.run(next_host())} <= {"done", "completed"}
    assert caplog.messages == []


def test_a_bug_that_follows_an_exit_does_not_park_the_session(url, monkeypatch, crashes):
    def fail_on_the_way_out(kernel, message, receive=TurnKernel.receive):
        if isinstance(message, Crashed):
            raise RuntimeError("a bug")
        receive(kernel, message)

    async def first_host():
        model = ScriptedModel(Reply(hold=never()))
        async with Harness(model=model, agents=[Agent("a")], store=url) as harness:
            await (await harness.create_session(id="s", agent="a")).prompt("Go.")
            await model.asked()
            asyncio.get_running_loop().call_soon(sys.exit)
            await never().wait()

    async def next_host():
        async with Harness(model=ScriptedModel("Done."), agents=[Agent("a")], store=url) as harness:
            return payloads(await logged(harness, "s", "turn.ended"), "turn.ended")[0].outcome

    monkeypatch.setattr(TurnKernel, "receive", fail_on_the_way_out)
    with pytest.raises(SystemExit):
        asyncio.run(first_host())
    assert asyncio.run(next_host()) == "done"


@pytest.mark.parametrize("store", ["files", "postgres"])
@pytest.mark.parametrize("steps", range(4))
def test_a_harness_that_is_left_open_closes_with_its_loop(steps, store, request, caplog):
    """Within so few steps, the store's own tasks are cancelled before they have begun."""

    async def leave():
        await (harness := Harness(model=ScriptedModel(default="Hi."), store=url)).start()
        session = await harness.create_session(id="s")
        await session.run("Hi.")
        left.extend(map(asyncio.create_task, [harness.list_sessions(), session.set_name("Left")]))
        for _ in range(steps):
            await asyncio.sleep(0)

    async def go_on():
        async with Harness(model=ScriptedModel("Again."), store=url) as harness:
            return (await (await harness.resume_session("s")).run("And?")).text

    url, left = request.getfixturevalue("url") if store == "postgres" else None, []
    asyncio.run(leave())
    assert caplog.messages == []
    assert asyncio.run(go_on()) == "Again."
