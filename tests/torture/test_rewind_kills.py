import asyncio
import sys

import pytest

from tests.support import ROOT, appears, gone
from tests.support.folders import last_turn, tree
from tests.torture import rewind_kills

pytestmark = pytest.mark.slow

HOST = """
import asyncio, pathlib, sys
from tests.torture.rewind_kills import Puppet, harness_in, run

async def main(folder):
    async with harness_in(folder, model := Puppet()) as harness:
        session = await harness.create_session(id="s", work_dir=folder / "work")
        await model.turn(session, run("echo $$ > pid; mv pid f; sleep 600"))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_a_kill_during_a_rewind_loses_nothing(tmp_path):
    assert (await rewind_kills.torture(tmp_path.resolve(), 2)).total() == 2


async def test_a_command_whose_host_was_killed_can_be_undone(tmp_path, work, home):
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, tmp_path, cwd=ROOT)
    await appears(work / "f")
    host.kill()
    await host.wait()
    await gone((work / "f").read_text())
    [journal] = home.glob("sessions/s/snapshots/*/journal.jsonl")
    while "changes" not in journal.read_text():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    async with rewind_kills.harness_in(tmp_path) as harness:
        session = await harness.resume_session("s")
        assert (await session.rewind(await last_turn(session), files=True)).restored == ("f",)
    assert tree(work) == {}
