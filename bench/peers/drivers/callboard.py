"""Callboard on its defaults, so with fsync, and a subscriber that reads every event.

With BENCH_FORWARD, each session is used through a second Harness, which does not own it.
"""

import json
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from callboard import Harness

from . import INSTRUCTIONS, KEY, MODEL, STORE, Converse, echo


@asynccontextmanager
async def host(url: str, data: Path) -> AsyncIterator[Converse]:
    async def converse(name: str, prompts: Iterable[str]) -> AsyncIterator[int]:
        session = await harness.create_session(id=name, work_dir=data)
        for other in others:
            session = await other.resume_session(name)
        for prompt in prompts:
            deltas = 0
            async with session.stream(prompt) as events:
                async for event in events:
                    deltas += event.type == "text.delta"
            assert event.payload.outcome == "done", event
            yield deltas

    models = [{"id": MODEL, "contextWindow": 10**9}]  # so that it never compacts
    provider = {"api": "openai-completions", "baseUrl": url, "apiKey": KEY, "models": models}
    (data / "models.json").write_text(json.dumps({"providers": {"bench": provider}}))
    options = {"home_dir": data, "tools": [echo], "instructions": INSTRUCTIONS, "store": STORE}
    async with AsyncExitStack() as stack:
        harness, *others = [
            await stack.enter_async_context(Harness(**options))
            for _ in range(2 if os.environ.get("BENCH_FORWARD") else 1)
        ]
        yield converse
