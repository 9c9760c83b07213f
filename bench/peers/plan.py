"""Who runs, and on what."""

import math
from typing import NamedTuple, Self

OPENAI = "openai[aiohttp]"
PI = ["@earendil-works/pi-ai", "@earendil-works/pi-schema"]

# What each one installs, with npm or pip. The table gives the version of the first.
ON_NODE = {
    "pi-agent-core": ["@earendil-works/pi-agent-core", *PI],
    "pi-durable": ["@earendil-works/pi-durable", "@earendil-works/chord", *PI],
    "ai-sdk": ["ai", "@ai-sdk/openai-compatible", "zod"],
}
PEERS = {
    "floor": ["aiohttp", "orjson"],
    "callboard": ["callboard"],
    "strands": ["strands-agents[openai]", OPENAI],
    "openai-agents": ["openai-agents", OPENAI],
    "langgraph": [
        "langgraph",
        "langgraph-checkpoint-sqlite",
        "langgraph-checkpoint-postgres",
        "psycopg[binary]",
        "langchain",
        "langchain-openai",
        OPENAI,
    ],
    "pydantic-ai": ["pydantic-ai-slim[openai]", OPENAI],
    "agno": ["agno[openai,sqlite]", OPENAI],
    **ON_NODE,
}


class Workload(NamedTuple):
    sessions: int
    turns: int  # in each session
    pause: float = 0  # seconds before each delta

    def scaled(self, scale: float) -> Self:
        grows = "turns" if self.sessions == 1 else "sessions"
        return self._replace(**{grows: max(1, round(getattr(self, grows) * scale))})

    def __str__(self) -> str:
        sessions = f"{self.sessions:,} session" + "s" * (self.sessions > 1)
        turns = f"{self.turns:,} turn" + "s" * (self.turns > 1)
        pace = f", a delta every {self.pause * 1000:g} ms" if self.pause else ""
        return f"{sessions} of {turns}{pace}"


WORKLOADS = {"A": Workload(100, 5), "B": Workload(1, 200), "C": Workload(500, 1, 0.02)}
WARM_UP = 1000  # turns


def passes(peer: str, load: Workload) -> int:
    """How often one process runs the workload. The last pass is timed, and the rest warm it up.

    Node's compiler settles within WARM_UP turns. Python needs only one, so it gets more just where
    a pass takes a few seconds.
    """
    turns = load.sessions * load.turns
    if peer in ON_NODE or (peer in ("floor", "callboard") and turns <= WARM_UP):
        return 1 + min(math.ceil(WARM_UP / turns), 5)  # the limit keeps a small --scale quick
    return 1
