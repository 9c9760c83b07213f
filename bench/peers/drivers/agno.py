"""Agno: one agent for all sessions, stored in one SQLite file, with telemetry off.

SQLite runs with a write-ahead log, and fsyncs each commit. SqliteDb does that on the event loop,
but takes less CPU than AsyncSqliteDb. An agent a session, with cache_session, takes no less.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing
from pathlib import Path

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat

from . import INSTRUCTIONS, MODEL, Converse, echo
from .openai_client import shared_client


@asynccontextmanager
async def host(url: str, data: Path) -> AsyncIterator[Converse]:
    async def converse(name: str, prompts: Iterable[str]) -> AsyncIterator[int]:
        for prompt in prompts:
            deltas = 0
            async for event in agent.arun(prompt, session_id=name, stream=True):
                deltas += event.event == "RunContent" and bool(event.content)
            yield deltas

    async with shared_client(url) as client:
        with closing(SqliteDb(db_file=str(data / "history.db"))) as db:
            agent = Agent(
                model=OpenAIChat(id=MODEL, async_client=client),
                instructions=INSTRUCTIONS,
                tools=[echo],
                db=db,
                add_history_to_context=True,
                num_history_runs=10**6,  # by default, it sends only the last three turns
                telemetry=False,
            )
            yield converse
