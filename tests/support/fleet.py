"""A host whose sessions do what their prompt's first word says, to get them into any state."""

import asyncio
from dataclasses import dataclass

from callboard import Agent, CallboardError, Usage, ask_user, external_tool, subagent, tool
from callboard.actors.ports import Reopen
from callboard.actors.session.outbox import Outbox
from callboard.api.harness import host_of
from callboard.messages.conversation import ModelInfo, Price
from callboard.messages.events import SessionQuarantined
from callboard.testing import Reply, ScriptedModel, call

USED = Usage(input_tokens=1_000, output_tokens=100)  # by each request, for $0.25
INFO = ModelInfo(provider="scripted", id="model", cost=Price(input=200, output=500))


@dataclass
class Parcel:
    order: str


@tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded."


def step(request):
    last = request.messages[-1]
    word, _, rest = getattr(last, "text", "").partition(" ")
    if word == "Break":
        return CallboardError("model.invalid_request", "The provider refused it.")
    calls = {
        "Refund": [call("refund", order=rest)],
        "Ask": [call("ask_user", question=rest, options=["Yes", "No"])],
        "Weigh": [call("weigh", order=rest)],
        "Delegate": [call("research", prompt=part) for part in rest.split(" & ")],
    }.get(word, [])
    hold = asyncio.Event() if word == "Ponder" else None
    return Reply("" if calls else "Done.", calls=calls, usage=USED, hold=hold)


def options():
    """For a Harness."""
    weigh = external_tool("weigh", "Weigh a parcel.", Parcel)
    return {
        "model": ScriptedModel(default=step, info=INFO),
        "tools": [refund, ask_user, weigh, subagent(name="research")],
        "agents": [Agent("support"), Agent("billing")],
        "permission": "ask",
        "durability": "os",
    }


async def begin(harness, session_id, text, agent="support", **metadata):
    """Start a session, and return it once its turn has ended or waits."""
    session = await harness.create_session(id=session_id, agent=agent, metadata=metadata)
    ends = ("turn.ended", "approval.requested", "question.asked", "tool.deferred")
    async with session.subscribe() as events:
        await session.prompt(text)
        async for event in events:
            if event.type in ends:
                break
    return session


async def quarantine(harness, session):
    await session.close()
    opened = await host_of(harness).store.open(Reopen(session_id=session.id, visit=id))
    outbox = Outbox(session.id, opened.last_seq)
    outbox.stamp(None, SessionQuarantined(reason="Its hosts kept dying."))
    await opened.log.append(outbox.take_batch())
    await opened.log.close()
