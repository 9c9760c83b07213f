"""A `useChat` page, served beside Callboard's API in one FastAPI service.

    npm install && npm run build     # in this folder, with Node 22 or later
    uvicorn server:build --factory

Then open http://127.0.0.1:8000/#TOKEN, with the token in the home folder's `server.token`. In a
service of your own, give `create_app` an `authorize` that reads your users' cookies.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from callboard import Agent, Harness, tool
from callboard.server import create_app


@tool(needs_approval=False)
async def find_order(order_id: str) -> str:
    """Say where an order is."""
    return f"Order {order_id} is at customs."


@tool(needs_approval=True)
async def refund(order_id: str, euros: int) -> str:
    """Pay an order back."""
    return f"Refunded {euros} euros for order {order_id}."


SUPPORT = Agent(name="support", instructions="You help with orders.", tools=[find_order, refund])


def build(harness: Harness | None = None, page: Path = Path(__file__).parent / "public") -> FastAPI:
    harness = harness or Harness(agents=[SUPPORT])

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with harness:
            yield

    service = FastAPI(lifespan=lifespan)
    service.mount("/agents", create_app(harness, client_tools=True))
    service.mount("/", StaticFiles(directory=page, html=True))
    return service
