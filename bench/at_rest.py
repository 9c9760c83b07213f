"""What stored and unloaded sessions cost: resuming, listing, memory, and the import."""

import asyncio
import gc
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Awaitable, Callable
from pathlib import Path

from attrs import evolve

from callboard import Harness, Session, Usage
from callboard.actors.ports import Batch, Create, DueQuery, Log
from callboard.messages import codec, events
from callboard.messages.json_safe import from_json
from callboard.model import ModelInfo, ModelRequest, UserMessage
from callboard.storage.describing import standing_of
from callboard.storage.file_store import FileStore
from callboard.testing import Reply, ScriptedModel, call
from callboard.threads.pools import Threads
from tests.support.long_logs import repeat_turn

PAIRS = 9
USAGE = Usage(input_tokens=10**6, output_tokens=50)
Step = Callable[[], Awaitable[object]]


async def echo(text: str) -> str:
    """Return the text."""
    return text


def reply(request: ModelRequest) -> Reply:
    MODEL.requests.clear()
    if isinstance(request.messages[-1], UserMessage):
        return Reply("word " * 20, calls=[call("echo", text="x" * 200)], usage=USAGE)
    return Reply("word " * 50, usage=USAGE)


MODEL = ScriptedModel(default=reply, info=ModelInfo(provider="p", id="m", context_window=10**9))


async def compare(name: str, ours: Step, other: Step, pairs: int = PAIRS) -> None:
    async def timed(step: Step) -> float:
        gc.collect()
        start = time.perf_counter()
        await step()
        return 1000 * (time.perf_counter() - start)

    times = [(await timed(ours), await timed(other)) for _ in range(pairs)]
    a, b = map(statistics.median, zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    print(f"| {name} | {a:,.1f} ms against {b:,.1f} ms | {ratio:.1f} |", flush=True)


async def resuming(home: Path, size: int) -> None:
    async with Harness(home_dir=home, model=MODEL, tools=[echo], durability="os") as harness:
        session = await harness.create_session(id="s")
        for number in range(size // 12):
            await session.run(f"prompt {number}")
    log = home / "sessions/s/log.jsonl"

    async def resume() -> None:
        log.with_name("bookmark").unlink(missing_ok=True)
        await (await harness.resume_session("s")).close()

    async def parse() -> None:
        for line in log.read_bytes().splitlines():
            from_json(line)

    async with Harness(home_dir=home, model=MODEL, tools=[echo]) as harness:
        count = len(log.read_bytes().splitlines())
        await compare(f"Folding {count:,} events, against parsing them", resume, parse)


async def compacted(folder: Path, many: int) -> None:
    """Each log repeats one turn. Its session is then given a few more, compacted and closed."""

    async def session_of(turns: int) -> Step:
        async def resume() -> None:
            await (await harness.resume_session(key)).close()

        session = await harness.create_session(id=(key := f"s{turns}"))
        await session.run("prompt NUMBER")
        await session.close()
        repeat_turn(folder / "sessions" / key / "log.jsonl", turns - 5)
        session = await harness.resume_session(key)
        for number in range(5):
            await session.run(f"last {number}")
        await session.compact()
        await session.close()
        return resume

    async def summarize(request: object) -> str:
        return "word " * 500

    async def after_a_kill() -> None:
        """As then, the log has changed since its bookmark was last checked."""
        (folder / f"sessions/s{many}/log.jsonl").touch()
        await long()

    async def with_no_bookmark() -> None:
        (folder / f"sessions/s{many}/bookmark").unlink()
        await long()

    def answer(request: ModelRequest) -> Reply:
        model.requests.clear()
        return evolve(reply(request), usage=Usage())

    model = ScriptedModel(default=answer)  # its window has 128,000 tokens
    async with Harness(home_dir=folder, model=model, tools=[echo], summarizer=summarize) as harness:
        long, short = await session_of(many), await session_of(250)
        name = f"Resuming a compacted session of {many:,} turns, against one of 250"
        await compare(name, long, short)
        await compare("The same, when its bookmark must be checked", after_a_kill, short)
        await compare("The same, with no bookmark", with_no_bookmark, short, pairs=1)


async def listing(folder: Path, many: int) -> None:
    async def store(home: Path, count: int) -> Step:
        async def make() -> None:
            await (await harness.create_session()).close()

        async def first_page() -> None:
            async with Harness(home_dir=home) as harness:
                assert len(await harness.list_sessions()) == 100

        async with Harness(home_dir=home, durability="os") as harness:
            for _ in range(count // 100):
                await asyncio.gather(*(make() for _ in range(100)))
        return first_page

    name = f"Start-up and the first page of {many:,} sessions, against 100"
    await compare(name, await store(folder / "many", many), await store(folder / "few", 100))


async def stored(home: Path, count: int) -> None:
    """Each session has a reminder for tomorrow. The last hundred are left open."""

    async def make(session_id: str) -> Log:
        payloads = (
            events.SessionCreated(format=codec.FORMAT, agent="app"),
            events.SessionName(name=f"Order {session_id}"),
            events.ScheduleCreated(schedule_id="r", text="Remind", next_at=time.time() + 86_400),
        )
        logged = [
            events.Event(session_id=session_id, seq=seq, ts=time.time(), turn_id=None, payload=each)
            for seq, each in enumerate(payloads, 1)
        ]
        lines, standing = [*map(codec.encode, logged)], standing_of(session_id, logged)
        batch = Batch(lines=lines, last_seq=len(lines), standing=standing)
        return (await store.create(Create(session_id=session_id, batch=batch))).log

    store, logs = FileStore(home / "sessions", Threads(), fsync=False), list[Log]()
    for start in range(0, count, 100):
        await asyncio.gather(*(log.close() for log in logs))
        logs = await asyncio.gather(*(make(f"s{start + n}") for n in range(100)))


def store_and_die(home: Path, count: int) -> None:
    asyncio.new_event_loop().run_until_complete(stored(home, count))
    os.kill(os.getpid(), signal.SIGKILL)


async def scheduled(folder: Path, many: int) -> None:
    async def start(home: Path) -> tuple[float, int, int]:
        """Milliseconds to the first answer; and the KiB and descriptors that the store then has."""
        memory, descriptors = resident(), len(os.listdir("/dev/fd"))
        began = time.perf_counter()
        store = FileStore(home / "sessions", threads := Threads(), fsync=True)
        query = DueQuery(carriers=["app"], until=time.time() + 2 * 86_400, excluding={}, limit=50)
        assert len(await store.due(query)) == 50
        took = 1000 * (time.perf_counter() - began)
        used = resident() - memory, len(os.listdir("/dev/fd")) - descriptors
        await store.close()
        await threads.close()
        return took, *used

    def resident() -> int:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))

    homes = folder / "many", folder / "few"
    for home, count in zip(homes, (many, 100), strict=True):
        host = multiprocessing.get_context("spawn").Process(
            target=store_and_die, args=(home, count)
        )
        host.start()
        await asyncio.to_thread(host.join)
    (a, memory, descriptors), (b, _, _) = [await start(home) for home in homes]
    name = f"{many:,} scheduled sessions"
    print(f"| {name} | {memory / 1024:.1f} MiB and {descriptors} descriptors in all | |")
    name = f"Start-up and the first search for work among {name}, against 100"
    print(f"| {name}, after a kill | {a:,.0f} ms against {b:,.0f} ms | {a / b:.1f} |")
    a, b = [statistics.median([(await start(home))[0] for _ in range(PAIRS)]) for home in homes]
    print(f"| {name} | {a:,.1f} ms against {b:,.1f} ms | {a / b:.1f} |", flush=True)


async def unloaded(home: Path, count: int) -> None:
    async def use() -> Session:
        await (session := await harness.create_session()).run("go")
        return session

    async def traced(keep: list[Session] | None) -> int:
        for _ in range(count // 100):
            sessions = await asyncio.gather(*(use() for _ in range(100)))
            keep is None or keep.extend(sessions)
        del sessions
        while (await harness.stats()).open_sessions:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    options = {"model": MODEL, "tools": [echo], "durability": "os", "idle_timeout": 0.1}
    async with Harness(home_dir=home, **options) as harness:
        tracemalloc.start()
        warm, dropped, held = await traced(None), await traced(None), await traced(handles := [])
        tracemalloc.stop()
    each = f"{(dropped - warm) / count:,.0f} bytes; {(held - dropped) / len(handles):,.0f}"
    print(f"| Each of {count:,} unloaded sessions | {each} while its handle is held | |")


async def importing() -> None:
    def of(module: str) -> Step:
        return lambda: asyncio.to_thread(subprocess.check_call, [sys.executable, "-c", module])

    await compare(
        "`import callboard`, against aiohttp", of("import callboard"), of("import aiohttp")
    )


async def main(scale: float) -> None:
    print("| | Figure | Ratio |\n|---|---|---|")
    await importing()
    sizes = {resuming: 15_000, compacted: 25_000, unloaded: 2_000}
    sizes |= {listing: 100_000, scheduled: 100_000}
    for measure, size in sizes.items():
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as home:  # /tmp may be memory
            await measure(Path(home), int(size * scale))


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]) if sys.argv[1:] else 1))
