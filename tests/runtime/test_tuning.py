import json
import subprocess
import sys

import pytest

from callboard.actors.capacity import Capacity

PROGRAM = """
import asyncio, collections, gc, json, sys
before = gc.get_threshold(), len(gc.callbacks)
from callboard import HostLimits, tune_process
from callboard.actors.capacity import Capacity
seen = {"importing changes nothing": before == (gc.get_threshold(), len(gc.callbacks))}

with asyncio.Runner(loop_factory=tune_process()) as runner:
    seen["loop"] = type(runner.get_loop()).__module__
tune_process()
seen["callbacks"] = len(gc.callbacks) - before[1]

def ring(size):
    first = []
    first += [[first] for _ in range(size // 2)]  # each list is two blocks
    return first

def full_collections():
    return gc.get_stats()[2]["collections"]

start, count = sys.getallocatedblocks(), full_collections()
host, sessions = Capacity(HostLimits()), []
while sys.getallocatedblocks() < 2.5 * start:
    host.take_slot()
    sessions.append(ring(800))
seen["full collections in the ramp"] = full_collections() - count

live, peak, sessions = sys.getallocatedblocks(), 0, collections.deque(sessions)
for _ in range(4 * len(sessions)):  # each is old when another takes its place
    sessions.popleft()
    sessions.append(ring(800))
    peak = max(peak, sys.getallocatedblocks())
seen["is bounded"] = peak < 2 * live
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_a_tuned_process_skips_full_collections_in_a_ramp_and_still_frees_old_cycles():
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", PROGRAM])
    assert json.loads(printed) == {
        "importing changes nothing": True,
        "loop": "uvloop",
        "callbacks": 1,
        "full collections in the ramp": 0,
        "is bounded": True,
    }


async def test_only_sessions_that_are_loaded_excuse_a_larger_heap(host):
    before = Capacity.loaded_in_process
    first, second = await host(), await host()
    sessions = [await harness.create_session() for harness in (first, first, second)]
    assert Capacity.loaded_in_process == before + 3
    await sessions[0].close()
    await second.close()
    assert Capacity.loaded_in_process == before + 1


@pytest.mark.slow
def test_serve_tunes_its_process_before_it_loads_an_app(work):
    (work / "app.py").write_text(
        "import asyncio, gc, os\n"
        "loop, tuner = asyncio.get_running_loop(), gc.callbacks[0]\n"
        "print(type(loop).__module__, type(tuner).__module__, flush=True)\n"
        "os._exit(0)\n"
    )
    command = [sys.executable, "-m", "callboard.cli", "serve", "--app", "app:harness"]
    assert subprocess.check_output(command, cwd=work) == b"uvloop callboard.tuning\n"
