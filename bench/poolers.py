"""What a pooler costs: two replicas on one PostgreSQL, directly and through PgBouncer.

PgBouncer is in transaction mode. The model answers at once, so a turn's time is the runtime's own.
"""

import asyncio
import statistics
import tempfile
import time

from callboard import Harness
from callboard.testing import ScriptedModel
from tests.support import postgres

BUSY_TURNS, IDLE_TURNS = 100, 15
PAUSE, REST = 1, 10  # seconds before each idle turn, and of doing nothing


async def measure(home: str, url: str) -> tuple[float, float, float]:
    async def turn_ms(pause: float) -> float:
        await asyncio.sleep(pause)
        began = time.perf_counter()
        assert (await forwarded.run("Hi.")).text == "Hello."
        return 1000 * (time.perf_counter() - began)

    options = {"model": ScriptedModel(default="Hello."), "home_dir": home, "store": url}
    async with Harness(**options) as owner, Harness(**options) as other:
        forwarded = await other.resume_session((await owner.create_session()).id)
        busy = statistics.median([await turn_ms(0) for _ in range(BUSY_TURNS)])
        idle = statistics.median([await turn_ms(PAUSE) for _ in range(IDLE_TURNS)])
        before = time.process_time()
        await asyncio.sleep(REST)
        return busy, idle, (time.process_time() - before) / REST / 2


def main() -> None:
    print("| | A forwarded turn, on busy hosts | On idle hosts | An idle replica's CPU |")
    print("|---|--:|--:|--:|")
    with postgres.running("/var/tmp") as database, postgres.pgbouncer(database.port) as pooler:
        for name, port in ("Direct", database.port), ("Through PgBouncer", pooler):
            with tempfile.TemporaryDirectory() as home:
                url = postgres.at_ports(database.fresh(), port)
                busy, idle, cpu = asyncio.run(measure(home, url))
            print(f"| {name} | {busy:.1f} ms | {idle:.1f} ms | {cpu:.1%} |")


if __name__ == "__main__":
    main()
