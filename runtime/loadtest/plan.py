"""What load to offer, and the schedule of prompts that follows from it."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping

from attrs import Factory, frozen

from callboard.messages.errors import invalid_argument

MAX_PROMPTS = 1_000_000  # each one's timings stay in memory until the report
MAX_SESSIONS = MAX_RATE = 100_000
PROMPTS = {
    "none": "Describe the sea in two sentences. Use no tool.",
    "async": "Call async_echo once with any text. Then describe the sea in two sentences.",
    "sync": "Call sync_echo once with any text. Then describe the sea in two sentences.",
    "command": "Call exec_command once to echo a word. Then describe the sea in two sentences.",
}


@frozen
class Arrival:
    number: int
    due: float  # seconds from the start
    tool: str
    interrupt: bool


@frozen(kw_only=True)
class LoadPlan:
    """Prompts come at a `rate`, answered or not, or from `users` who each wait for the reply."""

    sessions: int
    rate: float | None
    duration: float
    tools: Mapping[str, float]
    interrupts: float = 0
    seed: int = 0
    users: int | None = None
    think: float | None = None  # seconds between a reply and a user's next prompt, on average
    ramp: float = 0  # seconds from the start, in which the load rises from nothing
    warmup: float = 0  # seconds before the duration, whose latencies do not count
    workload: str | None = None  # the flag and the files that stand in for `tools`
    is_exact: bool = False  # each second has its share of the prompts, so a short run has its rate
    conditions: Mapping[str, str] = Factory(dict)  # the other flags that a baseline must share

    def __attrs_post_init__(self) -> None:
        require("--users" if self.rate is None else "--sessions", self.sessions, 1, MAX_SESSIONS)
        require("--warmup", self.warmup, 0, 86_400)
        require("--duration", self.duration, 0.001, 86_400)
        require("--ramp", self.ramp, 0, self.end)
        require("--think", self.think or 0, 0, 86_400)
        require("--interrupts", self.interrupts, 0, 1)
        require("--seed", self.seed, 0, 2**32 - 1)
        if self.rate is None:
            return
        require("--rate", self.rate, 0.001, MAX_RATE)
        if (prompts := self.rate * self.end) > MAX_PROMPTS:
            raise invalid_argument(
                f"--rate times --duration is {prompts:,.0f} prompts. The most is {MAX_PROMPTS:,}."
            )

    @property
    def end(self) -> float:
        """When the sending ends."""
        return self.warmup + self.duration

    @property
    def load(self) -> float:
        return self.rate or self.sessions

    @property
    def unit(self) -> str:
        return "prompts/s" if self.rate else "users"

    def load_at(self, at: float) -> float:
        return self.load * at / self.ramp if at < self.ramp else self.load

    def arrivals(self) -> Iterator[Arrival]:
        """A Poisson process from time 0. A seed gives the same times whatever the mix.

        Users take the tools and the interrupts from these, and keep their own times.
        """
        rng = random.Random(self.seed)
        kinds, weights = list(self.tools), list(self.tools.values())
        for number, due in enumerate(self._times(rng)):
            if due >= self.end:
                return
            [tool] = rng.choices(kinds, weights)
            yield Arrival(number, due, tool, rng.random() < self.interrupts)

    def _times(self, rng: random.Random) -> Iterator[float]:
        if self.rate is None:
            yield from itertools.repeat(0, MAX_PROMPTS)
            return
        at, count = 0.0, max(1, round(self.rate))
        while self.is_exact:
            span = count / self.rate
            yield from sorted(rng.uniform(at, at + span) for _ in range(count))
            at += span
        while True:  # a ramp takes twice as long as the full rate would for the same prompts
            yield math.sqrt(2 * self.ramp * at) if at < self.ramp / 2 else at + self.ramp / 2
            at += rng.expovariate(self.rate)


def require(flag: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise invalid_argument(f"{flag} must be from {least:,} to {most:,}, not {value}.")


def tool_mix(text: str) -> dict[str, float]:
    """Read a mix such as `none=3,command` into shares that add up to 1."""
    weights: dict[str, float] = {}
    for item in text.split(","):
        kind, equals, number = (part.strip() for part in item.partition("="))
        if kind not in PROMPTS:
            raise invalid_argument(
                f"--tools has {kind!r}, which is not among {', '.join(PROMPTS)}."
            )
        if kind in weights:
            raise invalid_argument(f"--tools has {kind} twice.")
        try:
            weights[kind] = float(number) if equals else 1
        except ValueError:
            weights[kind] = math.nan
        if not 0 <= weights[kind] <= 1e9:
            raise invalid_argument(f"--tools needs a weight from 0 for {kind}, not {number!r}.")
    if not (total := sum(weights.values())):
        raise invalid_argument("--tools needs a weight above 0.")
    return {kind: weight / total for kind, weight in weights.items() if weight}
