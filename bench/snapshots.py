"""What snapshots add to a turn in a large repository, beside the time of `git status` there.

python -m bench.snapshots [FILES]

Two sessions, with snapshots and without, take the same turns one after the other. It fails unless
reading records nothing, and an edit costs at most twice `git status`.
"""

import asyncio
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from callboard import Harness, Session, coding_tools
from callboard.model import ToolCall
from callboard.testing import ScriptedModel, call

ROUNDS = 9
NUMBERS = itertools.count()


def git(work: Path, *arguments: str) -> float:
    started = time.perf_counter()
    options = ["-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    subprocess.run(["git", *options, *arguments], cwd=work, check=True, capture_output=True)
    return time.perf_counter() - started


def make_repository(work: Path, files: int) -> None:
    for number in range(files):
        path = work / f"p{number // 2_500}/m{number // 50}/f{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {number * line}\n" for line in range(100)))
    (work / "edited.txt").write_text("start\n")
    git(work, "init")
    git(work, "-c", "core.bigFileThreshold=1", "add", ".")  # into one pack
    git(work, "commit", "-m", "Start")
    time.sleep(1)  # git reads again the files that are as new as its index
    git(work, "status")


def size_of_snapshots(home: Path) -> int:
    return sum(path.stat().st_size for path in home.glob("sessions/*/snapshots/**/*"))


def read() -> ToolCall:
    return call("read", file_path="edited.txt")


def edit() -> ToolCall:
    new = f"start {next(NUMBERS)}"
    return call("edit", file_path="edited.txt", old_string="start", new_string=new)


def command() -> ToolCall:
    return call("exec_command", cmd="echo more >> edited.txt")


async def measure(work: Path, home: Path, status: float) -> None:
    waiting: list[ToolCall] = []
    model = ScriptedModel(default=lambda _: waiting.pop() if waiting else "Done.")

    async def turn(session: Session, step: Callable[[], ToolCall]) -> float:
        waiting.append(step())
        started = time.perf_counter()
        await session.run("Go.")
        return time.perf_counter() - started

    async with Harness(
        model=model, tools=coding_tools(), permission="allow", home_dir=home
    ) as host:
        on = await host.create_session(work_dir=work)
        off = await host.create_session(work_dir=work, snapshots=False)
        await turn(off, read)
        for step in (read, edit, command):
            first, *rest = [await turn(on, step) - await turn(off, step) for _ in range(ROUNDS + 1)]
            later = statistics.median(rest)
            print(
                f"{step.__name__:<8} adds {first * 1000:6.0f} ms at first, and then "
                f"{later * 1000:5.0f} ms, or {later / status:.2f} of git status"
            )
            size = size_of_snapshots(home)
            if step is read and size:
                sys.exit("Reading made a snapshot.")
            if step is edit and max(first, later) > 2 * status:
                sys.exit("An edit cost more than twice git status.")
        await turn(on, command)
        last = [event.turn_id for event in await on.history() if event.type == "turn.started"][-1]
        started = time.perf_counter()
        rewind = await on.rewind(str(last), files=True)
        print(f"rewinding {rewind.restored} took {(time.perf_counter() - started) * 1000:.0f} ms")
        print(f"the snapshots take {size / 2**20:.0f} MiB")


def main(files: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name, "work")
        make_repository(work, files)
        status = statistics.median(git(work, "status") for _ in range(ROUNDS))
        print(f"{files:,} files: git status takes {status * 1000:.0f} ms")
        asyncio.run(measure(work, Path(name, "home"), status))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50_000)
