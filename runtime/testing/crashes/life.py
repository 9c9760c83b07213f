"""One life of a host: a forked process that runs a scenario until it is done, or is killed.

It notes what it passes in a journal, at once, since it may have no later chance.
"""

from __future__ import annotations

import asyncio
import gc
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, nullcontext
from contextvars import Context
from functools import partial
from io import FileIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NoReturn

from attrs import frozen

from callboard.api.harness import Harness, host_of
from callboard.host.recovery import DueSessions
from callboard.host.registry import Registry
from callboard.process.reaper import signal_sessions
from callboard.process.watchdog import exit_descriptor
from callboard.testing.crashes.points import Points
from callboard.testing.crashes.scripts import Taken, carry_on_scripts
from callboard.testing.harnesses import Harnesses

Scenario = Callable[[Harness], Awaitable[object]]
_Note = Callable[[str, object], None]

_PAUSE = 0.02  # seconds between looks at a host; longer than it puts off a write
# What one host imports of these is then imported here, or each later host would do it again.
_LAZY = ("aiohttp", "anyio", "callboard", "jsonschema", "pydantic")


@frozen(kw_only=True)
class Plan:
    app: Harness
    home: Path
    scenario: Scenario
    timeout: float
    fatal: str | None = None  # the point at which it dies
    earlier_steps: Sequence[Taken] = ()
    checks_scripts: bool = False  # the strict ones, which a crash may rightly leave unfinished


@frozen(kw_only=True)
class Life:
    points: list[list[str]]  # that it passed, each with all its names
    steps: list[Taken]
    was_killed: bool  # at its fatal point
    problem: str | None


async def live(plan: Plan) -> Life:
    reader, writer = os.pipe()
    with TemporaryFile() as journal, FileIO(reader) as lifeline, FileIO(writer, "w") as held:
        _flush()
        with warnings.catch_warnings():  # of other threads; `timeout` ends a child that they block
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            pid = os.fork()
        if not pid:
            held.close()
            _be_host(plan, journal.fileno(), lifeline)
        code = await _exit_code(pid)
        journal.seek(0)
        notes = defaultdict[str, list[Any]](list)
        for line in journal:
            if line.endswith(b"\n"):
                kind, value = json.loads(line)
                notes[kind].append(value)
    for name in notes["import"]:
        importlib.import_module(name)
    was_killed = code == -signal.SIGKILL and any(plan.fatal in each for each in notes["point"])
    problem = None
    if notes["error"]:
        problem = f"The scenario raised:\n{notes['error'][0]}"
    elif code == -signal.SIGALRM:
        what = "The host's work" if notes["done"] else "The scenario"
        problem = f"{what} did not end within the timeout of {plan.timeout:g} s."
    elif not was_killed and (code or not notes["done"]):
        problem = f"The host's process ended by itself, with code {code}."
    return Life(points=notes["point"], steps=notes["step"], was_killed=was_killed, problem=problem)


async def _exit_code(pid: int) -> int:
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    try:
        with ExitStack() as undo:
            loop.add_reader(descriptor := exit_descriptor(pid, undo), exited.set)
            undo.callback(loop.remove_reader, descriptor)
            await exited.wait()
    finally:
        os.kill(pid, signal.SIGKILL)  # if the test was cancelled
        signal_sessions([pid], signal.SIGKILL)  # what its tools started would act on a later run
        _, status = os.waitpid(pid, 0)  # noqa: ASYNC222 (it is dead)
    return os.waitstatus_to_exitcode(status)


def _be_host(plan: Plan, journal: int, lifeline: FileIO) -> NoReturn:
    def end_with_the_test() -> None:
        lifeline.read()  # until the test's process is gone, which may have had no chance to kill us
        os.killpg(os.getpid(), signal.SIGKILL)

    def note(kind: str, value: object) -> None:
        os.write(journal, json.dumps([kind, value]).encode() + b"\n")

    try:
        os.setsid()
        threading.Thread(target=end_with_the_test, daemon=True).start()
        gc.freeze()  # the test's own objects are not this process's to finalize
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, plan.timeout)
        os.environ["CALLBOARD_HOME"] = str(plan.home)  # for any other Harness of the scenario
        Context().run(asyncio.SelectorEventLoop().run_until_complete, _host(plan, note))
    except BaseException as error:
        note("error", described(error))
    finally:
        try:
            _flush()
        finally:
            os._exit(0)


async def _host(plan: Plan, note: _Note) -> None:
    imported = set(sys.modules)
    points = Points(plan.fatal, partial(note, "point"))
    points.install()
    carry_on_scripts(plan.earlier_steps, partial(note, "step"))
    harnesses = Harnesses(plan.home)  # with no fsync: a kill loses nothing that was written
    with harnesses.checking_scripts() if plan.checks_scripts else nullcontext():
        async with harnesses(plan.app):
            try:
                await plan.scenario(plan.app)
                note("done", True)
                await _at_rest(plan.app, points)
            finally:
                points.end()
    for name in list(sys.modules):
        if name not in imported and name.partition(".")[0] in _LAZY:
            note("import", name)


async def _at_rest(app: Harness, points: Points) -> None:
    """Wait until the host has no work that it would do now, with nobody asking."""
    registry = host_of(app)
    assert isinstance(registry, Registry)
    sessions, rested_at = DueSessions(registry), None
    while not registry.is_closed:
        writes = points.writes
        is_due = sessions.carriers and await sessions.due(time.time(), {}, 1)
        if is_due or points.tools_at_work or await app.list_sessions(state="running", limit=1):
            rested_at = None
        elif rested_at == points.writes:
            return
        else:
            rested_at = writes
        await asyncio.sleep(_PAUSE)


def described(error: BaseException) -> str:
    """Its traceback, without the frames of Callboard and asyncio."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("callboard", "asyncio")
    ]
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(described, error.exceptions))
    lines = traceback.StackSummary.extract(iter(frames)).format()
    return "".join([*lines, *traceback.format_exception_only(error)]).rstrip()


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
