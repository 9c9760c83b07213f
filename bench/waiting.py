"""What sessions cost while they wait: memory, descriptors, start-up, a wake, and lateness.

python -m bench.waiting [SCALE [files | postgres]]

A host makes one session for each way of waiting, and the store is filled with copies of their logs.
Each host whose memory or start-up is measured is a new process.
"""

import asyncio
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
from attrs import evolve, frozen

from callboard import Agent, Event, Harness, ask_user, external_tool, tool
from callboard.actors.ports import Batch, Create, LogStore
from callboard.api.harness import host_of
from callboard.messages import codec, events
from callboard.model import ModelRequest, ToolCall
from callboard.storage.describing import standing_of
from callboard.testing import ScriptedModel, call
from tests.support import postgres

PAIRS = 9
DAY = 86_400
SPREAD = 10  # seconds over which the timers are due
LONG = 500  # turns in the log that is woken


@tool(needs_approval=True)
async def refund() -> str:
    """Refund an order."""
    return "done"


TOOLS = [refund, ask_user, external_tool("fetch", "Fetch a page.", {})]
WAITS = {
    "approval": call("refund"),
    "answer": call("ask_user", question="Which?"),
    "result": call("fetch"),
}


def reply(request: ModelRequest) -> str | ToolCall:
    MODEL.requests.clear()
    return WAITS.get(request.messages[-1].text, "word " * 20)


MODEL = ScriptedModel(default=reply)


@frozen
class Place:
    home: Path
    url: str | None

    def host(self, *, is_fit: bool = True, **options: Any) -> Harness:
        agents = [Agent("app", model=MODEL, tools=TOOLS)] if is_fit else []
        return Harness(home_dir=self.home, store=self.url, agents=agents, **options)


def row(name: str, figure: str, ratio: float | None = None) -> None:
    print(f"| {name} | {figure} | {f'{ratio:.1f} ' if ratio else ''}|", flush=True)


def run(step: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Any:
    return asyncio.run(step(*arguments))


async def in_new_process(*step: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["callboard.postgres", "callboard.testing", postgres.__name__])
    with ProcessPoolExecutor(1, context) as pool:
        return await asyncio.wrap_future(pool.submit(run, *step))


async def samples(place: Place) -> dict[str, list[Event]]:
    async with place.host() as harness:
        for name in (*WAITS, "time"):
            session = await harness.create_session(id=name, agent="app")
            await session.prompt(name)
            while (await session.status()).state not in ("waiting", "idle"):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        await session.schedule("Remind.", after=DAY)
    async with place.host(is_fit=False) as harness:
        return {name: await harness.read_history(name) for name in (*WAITS, "time")}


async def store(place: Place, logs: Callable[[int], list[Event]], name: str, count: int) -> None:
    async def copy(into: LogStore, number: int) -> None:
        log, session_id = logs(number), f"{name}{number}"
        lines, standing = [*map(codec.encode, log)], standing_of(session_id, log)
        batch = Batch(lines=lines, last_seq=len(lines), standing=standing)
        await (await into.create(Create(session_id=session_id, batch=batch))).log.close()

    async with place.host(is_fit=False, durability="os") as harness:
        into = host_of(harness).store
        for start in range(0, count, 100):
            await asyncio.gather(*(copy(into, n) for n in range(start, min(start + 100, count))))


def due_at(log: list[Event], at: float) -> list[Event]:
    return [
        evolve(event, payload=evolve(event.payload, next_at=at))
        if isinstance(event.payload, events.ScheduleCreated)
        else event
        for event in log
    ]


async def at_rest(place: Place) -> tuple[int, int]:
    """A host's bytes and descriptors, once it has looked for work a few times."""
    async with place.host() as harness:
        await harness.list_sessions(limit=1)
        await asyncio.sleep(3)
        assert (await harness.stats()).open_sessions == 0
        return psutil.Process().memory_info().rss, len(os.listdir("/dev/fd"))


async def start_up(place: Place) -> float:
    """Milliseconds until a new host has ended the turn that was left for it."""
    async with place.host(is_fit=False) as office:
        await (await office.resume_session("left0")).prompt("Go on.")
    began = time.perf_counter()
    async with place.host() as harness, harness.subscribe(types=["turn.ended"]) as ended:
        assert (await anext(ended)).payload.outcome == "done"
        return 1000 * (time.perf_counter() - began)


async def waking(place: Place) -> None:
    """Each is timed until its turn has ended."""

    async def unloaded() -> None:
        while (await harness.stats()).open_sessions:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        gc.collect()

    async def approved(*, is_closed: bool) -> float:
        session = await harness.resume_session("long")
        async with session.stream("approval") as turn:
            asked = await anext(e async for e in turn if e.type == "approval.requested")
        if is_closed:
            await session.close()
        await unloaded()
        async with harness.subscribe(types=["turn.ended"]) as ended:
            began = time.perf_counter()
            session = await harness.resume_session("long") if is_closed else session
            await session.resolve_approval(asked.payload.tool_use_id, True)
            assert (await anext(ended)).payload.outcome == "done"
            return 1000 * (time.perf_counter() - began)

    async with place.host(idle_timeout=0.2) as harness:
        session = await harness.create_session(id="long", agent="app")
        for _ in range(LONG):
            await session.run("Go.")
        count = len(await session.history())
        pairs = [
            (await approved(is_closed=False), await approved(is_closed=True)) for _ in range(PAIRS)
        ]
    compare(f"Waking {count:,} events for an approval, against resuming them for it", pairs)


def compare(name: str, pairs: list[tuple[float, float]]) -> None:
    a, b = map(statistics.median, zip(*pairs, strict=True))
    row(name, f"{a:,.0f} ms against {b:,.0f} ms", statistics.median(a / b for a, b in pairs))


async def timers(place: Place, sample: list[Event], count: int) -> None:
    first = time.time() + 3 + count / 100  # time enough to store them
    due = {f"timer{n}": first + SPREAD * n / count for n in range(count)}
    await store(place, lambda n: due_at(sample, due[f"timer{n}"]), "timer", count)
    async with place.host() as harness, harness.subscribe(types=["prompt.queued"]) as fired:
        assert time.time() < first, "the first timer was due before the host had started"
        late = []
        while due:
            session_id = (await anext(fired)).session_id
            late.append(1000 * (time.time() - due.pop(session_id)))
    cuts = statistics.quantiles(late, n=100, method="inclusive")
    name = f"From due to durable, of {count:,} schedules in {SPREAD} s on unloaded sessions"
    row(name, f"{cuts[49]:,.0f} ms at p50, {cuts[98]:,.0f} ms at p99")


async def measure(new_place: Callable[[], Place], scale: float) -> None:
    count, logs = int(100_000 * scale), await samples(new_place())
    kinds, (many, few, empty) = list(logs.values()), (new_place() for _ in range(3))
    for place, size in (many, count), (few, 100):
        await store(place, lambda number: kinds[number % len(kinds)], "s", size)
        await store(place, lambda _: logs["time"], "left", 1)
    name = f"{count:,} waiting or scheduled sessions"
    full, bare = [await in_new_process(at_rest, place) for place in (many, empty)]
    used = f"{(full[0] - bare[0]) / 2**20:.1f} MiB and {full[1] - bare[1]} descriptors in all"
    row(f"A host with {name}, above an empty one", used)
    pairs = [
        (await in_new_process(start_up, many), await in_new_process(start_up, few))
        for _ in range(PAIRS)
    ]
    compare(f"Start-up and one unfinished turn among {name}, against 100", pairs)
    await waking(many)
    await timers(many, logs["time"], max(int(1_000 * scale), 100))


def main(scale: float, stores: list[str]) -> None:
    for name in stores:
        if name == "postgres" and not postgres.programs():
            continue
        print(f"\n| On {name} | Figure | Ratio |\n|---|---|---|")
        with ExitStack() as stack:
            here = Path(__file__).parent  # /tmp may be memory
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=here))
            database = stack.enter_context(postgres.running()) if name == "postgres" else None

            def new_place(folder: str = folder, database: Any = database) -> Place:
                return Place(Path(tempfile.mkdtemp(dir=folder)), database and database.fresh())

            asyncio.run(measure(new_place, scale))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1, sys.argv[2:] or ["files", "postgres"])
