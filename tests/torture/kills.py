"""python -m tests.torture.kills COUNT: kill a real host at random moments, and check what is left.

Each host is a fork of this process, so that the time goes on work and not on imports. It is
killed after a random number of model requests, so that a slow machine gets as far as a fast one.
The sessions here have no agent, and go on when they are asked. `agent_work` has those that do.
"""

import asyncio
import logging
import os
import random
import secrets
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import jsonschema  # noqa: F401  # so that no host spends its short life on the import
import psutil

from callboard import Harness, coding_tools
from callboard.model import ModelInfo
from callboard.testing import Reply, ScriptedModel, call
from tests.simulation.referee import Referee
from tests.support import log_of
from tests.torture import agent_work

SESSIONS = ("a", "b", "c")
KILLS_PER_HOME = 10
MOST_REQUESTS = 60  # before a kill
HUNG = 60  # seconds; it only ends a run that would otherwise never end
TAKEN_UP = b"!"  # the host has carried on the agents' sessions
MARK = "KILLED_BY"  # in the environment of what this run's hosts start
TOOLS = coding_tools()
COMMANDS = (
    "true",
    "sleep 0.03",
    "sleep 600",
    "trap '' TERM HUP; sleep 600 & sleep 600",
    "timeout 600 sleep 600; true",  # in a process group of its own
)


def report(root, name, line):
    with open(root / name, "a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


async def host(root, progress):
    """With no pipe to report its progress on, it finishes what is queued and ends."""
    calm = progress is None
    referee = Referee(None, time.time)

    def reply(request):
        referee.requested(request)
        if not calm:
            os.write(progress, b".")
        while referee.problems:
            report(root, "problems", referee.problems.pop())
        calls = [command() for _ in range(random.choice((0, 0, 1, 2)))]
        return Reply("Working.", calls=calls if request.purpose == "turn" and not calm else ())

    def command():
        cmd = f"echo {secrets.token_hex(8)} >> ../ran; {random.choice(COMMANDS)}"
        notify, tty = random.random() < 0.3, random.random() < 0.2
        return call("exec_command", cmd=cmd, yield_time_ms=20, notify_on_exit=notify, tty=tty)

    async def use(session_id):
        session = await harness.create_session(id=session_id, work_dir=root / "work", exist_ok=True)
        while not calm:
            prompt_id = f"prompt-{secrets.token_hex(8)}"
            mode = random.choice(("steer", "follow_up"))
            receipt = await session.prompt(prompt_id, mode=mode, prompt_id=prompt_id)
            report(root, "accepted", f"{session_id} {prompt_id}")
            await random.choice((receipt.outcome, receipt.outcome, session.interrupt))()
        for queued in (await session.status()).queued_messages:
            await session.outcome(queued.id)
        assert (await session.run("The end.")).kind == "done"

    def note(*words):
        report(root, "notes", " ".join(words))

    async def use_agents():
        if calm:
            return await agent_work.finish(root, note)
        await agent_work.taken_up(harness)
        os.write(progress, TAKEN_UP)
        uses = (agent_work.use(harness, each, root / "work", note) for each in agent_work.SESSIONS)
        return await asyncio.gather(*uses)

    model = ScriptedModel(default=reply, info=ModelInfo(provider="p", id="m", context_window=4_000))
    async with Harness(
        home_dir=root,
        model=model,
        tools=TOOLS,
        permission="allow",
        agents=agent_work.agents(note),
        idle_timeout=random.choice((0.02, 300)),  # so that some hosts unload what waits
    ) as harness:
        await asyncio.wait_for(asyncio.gather(use_agents(), *map(use, SESSIONS)), HUNG)


def start(root, progress=None):
    if pid := os.fork():
        return pid
    try:
        asyncio.run(host(root, progress))
    except BaseException:
        report(root, "problems", traceback.format_exc())
    os._exit(0)


def commands_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]


def wait_for_snapshots():
    """The process that records a command outlives a killed host, for as long as that takes."""
    for process in psutil.process_iter(["cmdline"]):
        with suppress(psutil.Error):
            is_watcher = any("snapshots.watcher" in word for word in process.info["cmdline"] or ())
            if is_watcher and process.environ().get(MARK) == str(os.getpid()):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)


def kill_one(root, rng, totals):
    reading, writing = os.pipe()
    pid = start(root, writing)
    os.close(writing)
    with open(reading, "rb") as progress:
        if rng.random() < 0.8:  # the rest die as they start, or as they recover from the last kill
            seen = progress.read(rng.randint(1, MOST_REQUESTS))
            while TAKEN_UP not in seen and (seen := progress.read(1)):
                pass
        time.sleep(rng.random() * 0.03)  # so that it is not always at a request
        totals["command processes alive at a kill"] += len(commands_in(root / "work"))
        os.kill(pid, signal.SIGKILL)
        killed = time.monotonic()
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, lines(root / "problems")
    while orphans := commands_in(root / "work"):
        assert time.monotonic() - killed < HUNG, f"orphans: {orphans}"
        time.sleep(0.005)
    slowest = "ms to the last orphan's death, at most"
    totals[slowest] = max(totals[slowest], round(1000 * (time.monotonic() - killed)))
    totals["kills"] += 1


def audit(root, totals):
    os.waitpid(start(root), 0)
    referee = Referee(lambda session_id: log_of(root, session_id).read_bytes(), time.time)
    referee.close_books(SESSIONS)
    for session_id, prompt_id in map(str.split, accepted := lines(root / "accepted")):
        referee.synced(session_id, ("outcome", prompt_id))
    ran = lines(root / "ran")
    referee.require(len(ran) == len(set(ran)), "a command ran twice")
    started = {
        call["input"]["cmd"].split()[1]
        for book in referee.books.values()
        for call in book.calls.values()
        if ("tool.started", call["tool_use_id"]) in book.facts
    }
    referee.require(started.issuperset(ran), "a command ran with no tool.started")
    assert not (problems := referee.problems + lines(root / "problems")), "\n".join(problems)
    agent_work.audit(root, lines(root / "notes"), totals)
    totals["accepted prompts"] += len(accepted)
    totals["commands run"] += len(ran)
    totals["compactions"] += referee.counts["compaction.started"]


def main(count):
    logging.getLogger("callboard").addFilter(lambda r: "is quarantined" not in r.getMessage())
    os.environ[MARK] = str(os.getpid())
    rng, totals = random.Random(0), Counter()
    while totals["kills"] < count:
        (root := Path(tempfile.mkdtemp(prefix="kills-")).resolve()).joinpath("work").mkdir()
        try:
            for _ in range(KILLS_PER_HOME):
                kill_one(root, rng, totals)
            audit(root, totals)
        except AssertionError as error:
            error.add_note(f"The logs are kept in {root}")
            raise
        wait_for_snapshots()
        shutil.rmtree(root)
    for name, value in totals.items():
        print(f"{value:>8,} {name}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
