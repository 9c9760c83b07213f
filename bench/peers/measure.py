"""The measured process: `measure PEER URL DATA SESSIONS TURNS` prints its figures as JSON.

The clock covers opening the sessions and their turns. It leaves out imports, one warm-up turn in a
session of its own, and shutdown.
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

from .drivers import echoed


def kib(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


async def measure(peer: str, url: str, data: Path, sessions: int, turns: int) -> dict[str, float]:
    async def talk(name: str, turns: int) -> None:
        async for deltas in converse(name, (f"{PROMPT} {n}" for n in range(turns))):
            assert deltas == BEFORE + AFTER, f"a turn had {deltas} text deltas"
            clock.append(time.process_time())

    driver = importlib.import_module(f"{__package__}.drivers.{peer.replace('-', '_')}")
    clock: list[float] = []  # CPU time of all threads: at the start, and after each turn
    async with driver.host(url, data) as converse:
        await talk(f"{os.getpid()}-warm-up", 1)
        gc.collect()  # or a run may pay for the garbage of its imports
        resident, began = kib("VmRSS"), time.perf_counter()
        clock[:] = [time.process_time()]
        await asyncio.gather(*(talk(f"{os.getpid()}-{n}", turns) for n in range(sessions)))
        figures = {
            "cpu_ms": (time.process_time() - clock[0]) * 1000 / (sessions * turns),
            "wall_s": time.perf_counter() - began,
            "ended_at": time.time(),
            "resident_kib": resident,
            "session_kib": (kib("VmHWM") - resident) / sessions,
        }
    if sessions == 1 and turns >= 20:
        figures["first_ms"] = (clock[10] - clock[0]) * 1000 / 10
        figures["last_ms"] = (clock[-1] - clock[-11]) * 1000 / 10
    assert echoed == {PAYLOAD: sessions * turns + 1}, f"the tool ran {echoed.total()} times"
    return figures


if __name__ == "__main__":
    peer, url, data, *size = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(peer, url, Path(data), *map(int, size)))))
