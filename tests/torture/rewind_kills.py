"""Kills a host with SIGKILL while it rewinds files, and checks that nothing is lost.

python -m tests.torture.rewind_kills [KILLS]

One turn turns a folder from BEFORE into AFTER. Each host then undoes the latest rewind, which flips
the folder, until it is killed: at a random point, or in every other round once files are changing.
At once each file must be whole. After the next load the folder must be the side that the log names.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from callboard import Harness, coding_tools
from tests.support import ROOT, logged, payloads, types
from tests.support.folders import Puppet, last_turn, run, shell, tree

BEFORE = """mkdir -p d/e swap; echo x > swap/x; echo f > file; ln -s file link
for n in $(seq 30); do seq $n 5000 > $n; echo $n > d/e/$n; done"""
AFTER = """rm -r d swap file; echo now > swap; mkdir -p file new; ln -sf swap link; chmod 700 1
for n in $(seq 30); do echo more >> $n; echo $n > new/$n; done; echo y > file/y"""


def harness_in(folder, model=None):
    return Harness(
        model=model or Puppet(), tools=coding_tools(), permission="allow", home_dir=folder / "home"
    )


async def flip(session):
    rewinds = payloads(await session.history(), "session.rewound")
    await session.rewind(rewinds[-1].rewind_id if rewinds else await last_turn(session), files=True)


async def doomed(folder):
    async with harness_in(folder) as harness:
        session = await harness.resume_session("s")
        started = time.monotonic()
        await flip(session)
        print(time.monotonic() - started, flush=True)
        while True:
            await flip(session)


async def torture(folder, kills):
    """Returns how many kills came at each stage."""
    (work := folder / "work").mkdir()
    shell(work, BEFORE)
    before, stages = tree(work), Counter()
    async with harness_in(folder, model := Puppet()) as harness:
        await model.turn(await harness.create_session(id="s", work_dir=work), run(AFTER))
    after = tree(work)
    for number in range(kills):
        host = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tests.torture.rewind_kills", "--doomed", folder),
            cwd=ROOT,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            await asyncio.sleep(float(await host.stdout.readline()) * random.random())
            with suppress(OSError):  # a file has gone while it was read
                while number % 2 and tree(work) in (before, after):  # noqa: ASYNC110
                    await asyncio.sleep(0)
        finally:
            host.kill()
            await host.wait()
        cut = tree(work)
        for path, (_, content) in cut.items():
            whole = [side[path][1] for side in (before, after) if path in side]
            assert content in whole or ".callboard-" in path, path
        async with harness_in(folder) as harness:
            kinds = types(await harness.read_history("s"))
            count = kinds.count("session.rewound")
            await harness.resume_session("s")
            history = await logged(harness, "s", "files.restored", count)
        assert tree(work) == (before if count % 2 else after)
        for done in payloads(history, "files.restored"):
            assert (len(done.restored), done.conflicts, done.not_undone) == (95, (), ())
        if cut not in (before, after):
            stages["among the files"] += 1
        else:
            stages["logged" if count > kinds.count("files.restored") else "not logged"] += 1
    return stages


if __name__ == "__main__":
    if sys.argv[1:2] == ["--doomed"]:
        asyncio.run(doomed(Path(sys.argv[2])))
    with tempfile.TemporaryDirectory() as name:
        kills = int(sys.argv[1]) if sys.argv[1:] else 200
        print("Nothing was lost. Kills:", dict(asyncio.run(torture(Path(name).resolve(), kills))))
