"""`replay`: moves the app to a temporary home, and plays each file's sessions there."""

from __future__ import annotations

import asyncio
import inspect
import os
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from attrs import evolve

from callboard.api.harness import Harness, host_of
from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.settings import logged
from callboard.settings.folders import existing_folder
from callboard.settings.settings import Settings
from callboard.testing.recordings import Recording, log_files, read_recording
from callboard.testing.replaying.moves import Move, copy_folder
from callboard.testing.replaying.report import ReplayReport
from callboard.testing.replaying.sessions import Child, SessionReplay
from callboard.testing.replaying.stage import Stage
from callboard.testing.replaying.steps import Script
from callboard.testing.scratch import moved, scratch_home


async def replay(
    logs: StrPath | Iterable[StrPath],
    app: Harness | Callable[[], Harness | Awaitable[Harness]],
    *,
    agent: str | None = None,
    live_tools: bool = False,
    live_model: bool = False,
    work_dir: StrPath | None = None,
) -> ReplayReport:
    """Run logs, or folders of them, against an app that has not started, in a temporary home.

    The model and the tools answer from the log, unless `live_model` or `live_tools` is set. Live
    tools work in a temporary copy of `work_dir`, or else in an empty folder. `agent` takes the
    place of the one that each session began with. Raises if a file cannot be replayed, or if the
    logs have nothing to check.
    """
    paths = await asyncio.to_thread(log_files, logs)
    piped: dict[Path, Recording] = {}  # which can be read only once
    for path in paths:  # before anything live has cost or done something
        recording = await asyncio.to_thread(_checked, path)
        if not await asyncio.to_thread(path.is_file):
            piped[path] = recording
    source = None if work_dir is None else await asyncio.to_thread(existing_folder, work_dir)
    made = app() if callable(app) else app
    harness = await made if inspect.isawaitable(made) else made
    if not isinstance(harness, Harness):
        raise invalid_argument("app must be a Harness, or a function that returns one.")
    if agent is not None:
        host_of(harness).agents.require(agent)
    stage, report = Stage(live_tools=live_tools, live_model=live_model), ReplayReport()
    changes = {"store": stage.store, "tracing": stage, "recovery": "off", "idle_timeout": None}
    subagents, alone = set[str](), set[str]()
    with scratch_home(harness.home_dir) as home, moved(harness, home, **changes):
        async with harness:
            for path in paths:
                recording = piped.get(path) or await asyncio.to_thread(read_recording, path)
                if recording.events[0].payload.parent:
                    alone.add(recording.events[0].session_id)
                    continue
                subagents.update(recording.subagents)
                session = SessionReplay(
                    host=host_of(harness),
                    stage=stage,
                    report=report,
                    path=path,
                    agent=agent,
                    live_tools=live_tools,
                    move=None,
                )
                await _replay_file(recording, session, source)
    if alone - subagents:
        report.unchecked["logs of subagents, given without their parents'"] = len(alone - subagents)
    if not (report.turns or report.divergences):
        raise CallboardError("replay.nothing_checked", f"The logs have no step to check. {report}")
    return report


def _checked(path: Path) -> Recording:
    """This blocks."""
    recording = read_recording(path)
    if recording.is_redacted:
        text = f"{path} is redacted, so it has no text to replay. Export it in full."
        raise CallboardError("log.redacted", text)
    try:
        for log in (recording.events, *recording.subagents.values()):
            starts = (point for step in Script(log).steps for point in step.starts)
            for then in {id(point.settings): point.settings for point in starts}.values():
                os.path.realpath(logged.restored(then, Settings(), {}, {}).work_dir)
    except Exception as error:
        text = f"{path} is damaged: no host could have logged these events ({error!r:.200})."
        raise CallboardError("log.damaged", text) from error
    return recording


async def _replay_file(recording: Recording, session: SessionReplay, source: Path | None) -> None:
    session.stage.store.attachment = recording.attachment
    root = recording.events[0].session_id
    logs = {root: recording.events, **recording.subagents}
    with ExitStack() as stack:
        if session.live_tools or source:
            made = stack.enter_context(tempfile.TemporaryDirectory(prefix="callboard-work-"))
            folder = await asyncio.to_thread(Path(made).resolve)
            session.stage.move = move = Move(logs.values(), source, folder)
            session = evolve(session, move=move)
            logs = {key: move.log(log) for key, log in logs.items()}
            if source:
                await asyncio.to_thread(copy_folder, source, folder)
        waiting: list[tuple[str, Child | None]] = [(root, None)]
        for key, child in waiting:
            if log := logs.pop(key, None):
                waiting += (await session.run(log, child)).items()
            elif key not in recording.subagents:
                session.report.unchecked["subagents whose logs are not there"] += 1
    session.report.unchecked += Counter({"torn ends of logs": recording.torn_ends})
    if logs:
        session.report.unchecked["subagents whose calls were not replayed"] += len(logs)
