import asyncio
import json
import subprocess
import sys
from subprocess import PIPE

import pytest
import uvloop

from callboard.actors.capacity import Capacity
from callboard.providers.local import embedded

PROGRAM = """
import asyncio, collections, gc, json, sys, time, weakref
before = gc.get_threshold(), len(gc.callbacks)
from callboard import HostLimits, tune_process
from callboard.actors.capacity import Capacity
seen = {"importing changes nothing": before == (gc.get_threshold(), len(gc.callbacks))}

with asyncio.Runner(loop_factory=tune_process()) as runner:
    seen["loop"] = type(runner.get_loop()).__module__
tune_process()
seen["callbacks"] = len(gc.callbacks) - before[1]
now, time.monotonic = time.monotonic(), lambda: now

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

class Closed:  # a few blocks, which may hold any number of bytes
    pass

sessions.clear()
closed = Closed()
closed.itself, is_there = closed, weakref.ref(closed)
gc.collect()
del closed
now += 3_600
gc.set_threshold(500, 5)
for _ in range(1_000):  # the heap does not grow, though objects keep getting old
    sessions.append([[] for _ in range(1_000)])
    if len(sessions) > 10:
        sessions.popleft()
    if not is_there():
        break
seen["frees a small cycle in time"] = not is_there()
seen["own thresholds"] = gc.get_threshold()[:2]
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
        "frees a small cycle in time": True,
        "own thresholds": [500, 5],
    }


async def test_only_sessions_that_are_loaded_excuse_a_larger_heap(host):
    before = Capacity.loaded_in_process
    first, second = await host(), await host()
    sessions = [await harness.create_session() for harness in (first, first, second)]
    assert Capacity.loaded_in_process == before + 3
    await sessions[0].close()
    await second.close()
    assert Capacity.loaded_in_process == before + 1


def test_on_uvloop_an_embedded_model_that_has_died_is_stopped_without_an_error():
    async def stop_after_its_death():
        process = await asyncio.create_subprocess_exec("true", stdin=PIPE, stdout=PIPE)
        await process.wait()
        await process.stdin.wait_closed()
        await embedded._stop(process)
        return process.returncode

    assert uvloop.run(stop_after_its_death()) == 0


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
