"""Who runs, and on what."""

from typing import NamedTuple, Self

OPENAI = "openai[aiohttp]"

# What each one installs. The table gives the version of the first.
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
