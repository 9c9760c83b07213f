"""Sessions under which two hosts have died run one at a time, and none is left behind."""

import shutil

import pytest

from callboard import Agent, subagent, tool
from callboard.testing import Reply, ScriptedModel, call
from tests.support import all_unloaded, logged, never, payloads


@tool(needs_approval=True)
def refund() -> str:
    return "paid"


TOOLS = [subagent(), subagent(name="aside", background=True), refund]
AGENTS = [Agent("a", tools=TOOLS, permission="ask")]
HELP, WATCH = call("subagent", prompt="Help."), call("aside", prompt="Watch.")


@pytest.fixture
def third_host(host, home):
    """Starts a host on sessions whose subagents have twice been cut in a model request."""

    async def start(names, calls, model):
        def delegate(request):
            return Reply(calls=calls) if request.messages[0].text == "Go." else Reply(hold=never())

        folder = home
        for life, each in (1, len(calls) + 1), (2, len(calls)):
            cut = ScriptedModel(default=delegate)
            doomed = await host(cut, agents=AGENTS, home_dir=folder)
            for name in names if life == 1 else ():
                await (await doomed.create_session(id=name, agent="a")).prompt("Go.")
            await cut.asked(each * len(names))
            shutil.copytree(folder / "sessions", (folder := home.with_name(f"{life}")) / "sessions")
            await doomed.close()
        return await host(model, agents=AGENTS, home_dir=folder, idle_timeout=0.01)

    return start


@pytest.mark.parametrize(
    "wake", [lambda s: s.prompt("More."), lambda s: s.schedule(".", after=9e3)]
)
async def test_one_that_is_woken_in_a_wait_goes_on_at_the_answer(third_host, wake):
    harness = await third_host("s", [HELP], ScriptedModel(call("refund"), default="Done."))
    [asked] = payloads(await logged(harness, "s", "approval.requested"), "approval.requested")
    session = await harness.resume_session("s")
    await all_unloaded(harness)
    await wake(session)
    await session.resolve_approval(asked.tool_use_id, True)
    assert payloads(await logged(harness, "s", "turn.ended"), "turn.ended")[0].outcome == "done"


async def test_one_that_waits_lets_the_next_run_even_with_work_in_the_background(third_host):
    def step(request):
        return Reply(hold=never()) if request.messages[0].text == "Watch." else call("refund")

    harness = await third_host("pq", [HELP, WATCH], ScriptedModel(default=step))
    for name in "pq":
        [asked] = payloads(await logged(harness, name, "approval.requested"), "approval.requested")
        assert asked.tool_name == "refund"
