"""Many sessions streaming at once, a delta every 500 ms each: loop lag, memory and interrupts.

python -m bench.streams [SESSIONS ...]

The process is tuned as the docs say.
"""

import asyncio
import gc
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from callboard import Harness, Session, tune_process

RAMP = 150  # sessions that may be starting at once
HOLD = 20  # seconds
INTERRUPTS = 200


async def echo(text: str) -> str:
    """Return the text."""
    return text


def p99(seconds: list[float]) -> str:
    return f"{1000 * statistics.quantiles(seconds, n=100)[-1]:.1f} ms"


async def measure(count: int, url: str, home: Path) -> None:
    sessions: list[Session] = []
    asked: dict[str, float] = {}
    stops: list[float] = []
    lags: list[float] = []
    collections: list[float] = []
    deltas = 0

    async def converse(ramp: asyncio.Semaphore | None) -> None:
        nonlocal deltas
        sessions.append(session := await harness.create_session())
        while True:
            async with session.stream("Question") as events:
                async for event in events:
                    if event.type == "text.delta":
                        deltas += 1
                        ramp = ramp and ramp.release()
            assert event.payload.outcome != "failed", event
            if (since := asked.pop(session.id, None)) and event.payload.outcome == "interrupted":
                stops.append(time.perf_counter() - since)

    async def interrupt() -> None:
        for session in sessions[:: max(1, count // INTERRUPTS)]:
            await asyncio.sleep(HOLD / INTERRUPTS * 0.8)
            asked[session.id] = time.perf_counter()
            tasks.create_task(session.interrupt())

    async def probe() -> None:
        while True:
            due = time.perf_counter() + 0.01
            await asyncio.sleep(0.01)
            lags.append(time.perf_counter() - due)

    def time_collection(phase: str, info: object) -> None:
        now = time.thread_time()
        collections.append(now if phase == "start" else now - collections.pop())

    models = [{"id": "m", "contextWindow": 1_000_000}]
    provider = {"api": "openai-completions", "baseUrl": url, "models": models}
    (home / "models.json").write_text(json.dumps({"providers": {"bench": provider}}))
    async with Harness(home_dir=home, tools=[echo]) as harness, asyncio.TaskGroup() as tasks:
        await harness.available_models()
        memory, talkers = psutil.Process().memory_info().rss, []
        ramp, late = asyncio.Semaphore(RAMP), time.perf_counter() + 10 + count / 40
        probing = tasks.create_task(probe())
        gc.callbacks.append(time_collection)
        while len(talkers) < count and time.perf_counter() < late:
            await ramp.acquire()
            talkers.append(tasks.create_task(converse(ramp)))
        await asyncio.sleep(2)
        talkers.append(tasks.create_task(interrupt()))
        ramp_lag, cpu, deltas = max(lags), time.process_time(), 0
        lags.clear()
        await asyncio.sleep(HOLD)
        memory = (psutil.Process().memory_info().rss - memory) / len(sessions) / 1024
        busy = (time.process_time() - cpu) / HOLD
        print(
            f"| {len(sessions):,} of {count:,} | {deltas / HOLD:,.0f} | {busy:.0%} | {p99(lags)} "
            f"| {1000 * max(lags):.0f} ms | {1000 * ramp_lag:.0f} ms "
            f"| {1000 * max(collections):.0f} ms | {p99(stops)} | {memory:.0f} KiB |",
            flush=True,
        )
        for task in (probing, *talkers):
            task.cancel()


def main(counts: list[int]) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if len(counts) > 1:  # a process for each, so that none inherits another's memory
        print(
            "| Sessions | Deltas a second | CPU | Loop lag, p99 | At most | In the ramp "
            "| Longest collection | Interrupt, p99 | Each |"
        )
        print("|---|---|---|---|---|---|---|---|---|", flush=True)
        for count in counts:
            subprocess.run([sys.executable, "-m", "bench.streams", str(count)], check=True)
        return
    command = [sys.executable, Path(__file__).with_name("model_server.py"), "0.5", "2000", "1"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        tempfile.TemporaryDirectory(dir=Path(__file__).parent) as home,  # /tmp may be memory
        asyncio.Runner(loop_factory=tune_process()) as runner,
    ):
        assert server.stdout
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        runner.run(measure(counts[0], url, Path(home)))
        server.communicate()


if __name__ == "__main__":
    main([int(count) for count in sys.argv[1:]] or [500, 1_000, 5_000])
