"""The app that the real clients talk to. Its model goes by the history, so it can be restarted."""

import asyncio
from pathlib import Path

from callboard import Harness, Limits, tool
from callboard.messages.conversation import ModelInfo, ModelReply, UserMessage
from callboard.messages.events import TextDelta, ThinkingDelta
from callboard.model import ModelError
from callboard.testing import call


def note(line):
    with Path("ran.txt").open("a") as file:
        print(line, file=file)


def is_first(mark):
    return not Path(mark).exists() and not Path(mark).touch()


@tool(needs_approval=False)
async def lookup(order: str) -> dict:
    """Find an order."""
    note("lookup")
    return {"state": "lost"}


@tool(needs_approval=True)
async def refund(order: str) -> str:
    """Pay it back."""
    note("refund")
    return "paid"


class Model:
    info = ModelInfo(provider="scripted", id="shop")

    async def respond(self, request):
        said = [message.text for message in request.messages if isinstance(message, UserMessage)]
        results = [result.text for message in request.messages for result in message.results]
        if said != ["Refund 7"]:
            note("chat")
            request.emit([f"You said: {' / '.join(said)}"])
        elif not results:
            request.emit([ThinkingDelta(text="Hm."), "Looking.", call("lookup", order="7")])
        elif len(results) == 1 and is_first("failed"):
            request.emit(["Void."])
            await asyncio.sleep(0.05)
            raise ModelError("server", "It is overloaded.")
        elif len(results) == 1:
            request.emit(["Asking.", call("locate"), call("refund", order="7")])
        else:
            request.emit([TextDelta(text="Done")])
            if is_first("cut"):
                await asyncio.Event().wait()
            request.emit([f": {', '.join(results[1:])}."])
        return ModelReply()


def harness():
    return Harness(model=Model(), tools=[lookup, refund], limits=Limits(retry_delay=0.01))
