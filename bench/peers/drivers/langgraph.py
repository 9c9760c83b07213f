"""LangGraph: one compiled agent for all sessions, checkpointed to one SQLite file or PostgreSQL.

Durability is "exit", its cheapest: a checkpoint for each turn, where the default is for each step.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from . import INSTRUCTIONS, KEY, MODEL, STORE, Converse, echo
from .openai_client import shared_client


@asynccontextmanager
async def host(url: str, data: Path) -> AsyncIterator[Converse]:
    async def converse(name: str, prompts: Iterable[str]) -> AsyncIterator[int]:
        thread = {"configurable": {"thread_id": name}}
        for prompt in prompts:
            deltas = 0
            async for chunk, _ in agent.astream(
                {"messages": [prompt]}, thread, stream_mode="messages", durability="exit"
            ):
                deltas += chunk.type == "AIMessageChunk" and chunk.content != ""
            yield deltas

    saver, place = (AsyncPostgresSaver, STORE) if STORE else (AsyncSqliteSaver, data / "history.db")
    async with shared_client(url) as client, saver.from_conn_string(str(place)) as checkpointer:
        await checkpointer.setup()
        model = ChatOpenAI(
            model=MODEL,
            base_url=url,
            api_key=KEY,
            root_async_client=client,
            async_client=client.chat.completions,
            use_responses_api=False,
            stream_chunk_timeout=None,  # or it sets a timer for each delta
        )
        agent = create_agent(model, [echo], system_prompt=INSTRUCTIONS, checkpointer=checkpointer)
        yield converse
