"""The measured process: `measure PEER URL DATA SESSIONS TURNS [PASSES]` prints figures as JSON.

After one turn, which loads what is imported late, it runs the workload PASSES times with new
sessions. Memory is from the first pass, as later ones reuse the heap that it grew. Time is from the
last, so the others are its warm-up. The clock covers opening the sessions and their turns.
"""

import asyncio
import gc
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

from bench.model_server import AFTER, BEFORE, PAYLOAD, PROMPT

from .drivers import Converse, echoed


def kib(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


async def run(converse: Converse, name: str, sessions: int, turns: int) -> dict[str, float]:
    async def talk(number: int) -> None:
        prompts = (f"{PROMPT} {turn}" for turn in range(turns))
        async for deltas in converse(f"{os.getpid()}-{name}-{number}", prompts):
            assert deltas == BEFORE + AFTER, f"a turn had {deltas} text deltas"
            clock.append(time.process_time())

    began = time.perf_counter()
    clock = [time.process_time()]  # CPU time of all threads: at the start, and after each turn
    await asyncio.gather(*map(talk, range(sessions)))
    figures = {
        "cpu_ms": (time.process_time() - clock[0]) * 1000 / (sessions * turns),
        "wall_s": time.perf_counter() - began,
        "ended_at": time.time(),
    }
    if sessions == 1 and turns >= 20:
        figures["first_ms"] = (clock[10] - clock[0]) * 1000 / 10
        figures["last_ms"] = (clock[-1] - clock[-11]) * 1000 / 10
    return figures


async def measure(
    peer: str, url: str, data: Path, sessions: int, turns: int, passes: int = 1
) -> dict[str, object]:
    driver = importlib.import_module(f"{__package__}.drivers.{peer.replace('-', '_')}")
    async with driver.host(url, data) as converse:
        await run(converse, "first", 1, 1)
        gc.collect()  # or a run may pay for the garbage of its imports
        resident = kib("VmRSS")
        runs = [await run(converse, "0", sessions, turns)]
        memory = {"resident_kib": resident, "session_kib": (kib("VmHWM") - resident) / sessions}
        runs += [await run(converse, str(number), sessions, turns) for number in range(1, passes)]
    assert echoed == {PAYLOAD: passes * sessions * turns + 1}, f"{echoed.total()} calls of the tool"
    return runs[-1] | memory | {"passes_ms": [each["cpu_ms"] for each in runs]}


if __name__ == "__main__":
    peer, url, data, *size = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(peer, url, Path(data), *map(int, size)))))
