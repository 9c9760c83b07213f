"""python -m tests.simulation.replays [--runs N] [--first SEED]: replays simulated runs' logs."""

import argparse
import asyncio
import itertools
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from callboard import CallboardError, Harness, Limits
from callboard.hooks import Hook
from callboard.storage.records import pieces
from callboard.testing import ReplayReport, replay
from tests.simulation import fakes
from tests.simulation.world import SCRATCH, simulate


def app_of(world, home):
    """The host of that world, with nothing lacking and no model."""

    async def decide(call):
        return fakes.steady_decision(call)

    nobody = SimpleNamespace(world=SimpleNamespace(referee=SimpleNamespace(guarded=id)))
    return Harness(
        home_dir=home,
        agents=fakes.agents(nobody, fakes.TOOLS) if world.has_agents else [],
        tools=[] if world.has_agents else fakes.TOOLS,
        permission=world.permission,
        hooks=[Hook(before_model=decide, before_tool=decide, after_tool=decide)] * world.hooked,
        limits=Limits(max_steps=6, approval_timeout=world.patience),
        **world.budgets,
    )


def replayed(seed, keep=None):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
        home, worlds = Path(keep or scratch), []

        def copy_logs(world):
            worlds.append(world)
            for log in world.life.home.glob("sessions/*/log.jsonl"):
                # A log that no host opened after a power loss still has its torn end.
                found = pieces(log.read_bytes().splitlines(keepends=True), log.parent.name)
                if whole := [p.line for p in itertools.takewhile(lambda p: p.seq, found)]:
                    (folder := home / log.parent.name).mkdir()
                    (folder / log.name).write_bytes(b"".join(whole))

        simulate(seed, afterwards=copy_logs)
        if not any(home.iterdir()):
            return ReplayReport()
        try:
            return asyncio.run(asyncio.wait_for(replay(home, app_of(worlds[0], home)), 60))
        except CallboardError as error:
            if error.code != "replay.nothing_checked":
                raise
            return ReplayReport()


def attempt(seed):
    try:
        report = replayed(seed)
    except Exception as error:
        return seed, repr(error), Counter()
    names = ("sessions", "turns", "replies", "calls")
    counts = Counter({f"{name} checked": getattr(report, name) for name in names})
    return seed, report.divergences and str(report.divergences[0]), counts + report.unchecked


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=1_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    failures, totals = 0, Counter()
    with ProcessPoolExecutor() as pool:
        seeds = range(options.first, options.first + options.runs)
        for seed, problem, counts in pool.map(attempt, seeds, chunksize=5):
            totals += counts
            if problem:
                failures += 1
                print(f"Seed {seed}: {problem}", flush=True)
    for name, count in totals.most_common():
        print(f"{count:>12,} {name}")
    print(f"{failures} of {options.runs:,} runs diverged")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
