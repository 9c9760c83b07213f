"""Seconds from the SIGKILL of a host until its sessions run again on another, on default settings.

python -m bench.failover [SESSIONS [ROUNDS]]

Each session waits for its model when its host is killed. It runs again once the survivor, which
nobody asks for it, has repeated that request.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from subprocess import PIPE

from callboard import Agent, Harness
from callboard.testing import Reply, ScriptedModel
from tests.support import postgres


def host(home: str, url: str) -> tuple[Harness, ScriptedModel]:
    model = ScriptedModel(default=Reply("", hold=asyncio.Event()))
    return Harness(model=model, agents=[Agent(name="a")], home_dir=home, store=url or None), model


async def victim(home: str, url: str, sessions: int) -> None:
    harness, model = host(home, url)
    async with harness:
        for _ in range(sessions):
            await (await harness.create_session(agent="a")).prompt("go")
        await model.asked(sessions)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # it ends with whoever started it


async def measure(home: str, url: str, sessions: int) -> tuple[float, float]:
    """Until the first session runs, and until the last."""
    command = sys.executable, "-m", "bench.failover", "--victim", home, url, str(sessions)
    survivor, model = host(home, url)
    async with survivor:
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        assert await process.stdout.readline() == b"ready\n"
        await asyncio.sleep(random.uniform(0, 1))  # to fall anywhere between two looks
        assert not model.requests, "a live host's session was taken"
        process.kill()
        began = time.monotonic()
        await process.communicate()
        async with asyncio.timeout(60):
            await model.asked(1)
            first = time.monotonic() - began
            await model.asked(sessions)
        return first, time.monotonic() - began


def main(sessions: int = 20, rounds: int = 5) -> None:
    print("| Hosts that share | First session, s | Last session, s | Slowest round, s |")
    print("|---|--:|--:|--:|")
    with postgres.running("/var/tmp") as database:  # /tmp may be memory, where a sync is free
        for name, store in ("PostgreSQL", database.fresh), ("A home folder", str):
            runs = []
            for _ in range(rounds):
                with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
                    runs.append(asyncio.run(measure(home, store(), sessions)))
            firsts, lasts = zip(*runs, strict=True)
            figures = statistics.median(firsts), statistics.median(lasts), max(lasts)
            print(f"| {name} | {' | '.join(f'{each:.2f}' for each in figures)} |")
    print(f"\nMedians of {rounds}, with {sessions} sessions.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--victim"]:
        asyncio.run(victim(sys.argv[2], sys.argv[3], int(sys.argv[4])))
    else:
        main(*map(int, sys.argv[1:]))
