"""`replay`: moves the app to a temporary home, and plays each file's sessions there."""

from __future__ import annotations

import asyncio
import inspect
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from attrs import evolve

from callboard.api.harness import Harness, host_of
from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.settings.folders import existing_folder
from callboard.testing.recordings import Recording, log_files, read_recording
from callboard.testing.replaying import live
from callboard.testing.replaying.report import ReplayReport
from callboard.testing.replaying.sessions import Child, SessionReplay
from callboard.testing.replaying.stage import Stage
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
    for path in paths:  # before anything live has cost or done something
        await asyncio.to_thread(_check, path)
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
                recording = await asyncio.to_thread(read_recording, path)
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
                    work_dir=None,
                )
                await _replay_file(recording, session, source)
    if alone - subagents:
        report.unchecked["logs of subagents, given without their parents'"] = len(alone - subagents)
    if not (report.turns or report.divergences):
        raise CallboardError("replay.nothing_checked", f"The logs have no step to check. {report}")
    return report


def _check(path: Path) -> None:
    if read_recording(path).is_redacted:
        text = f"{path} is redacted, so it has no text to replay. Export it in full."
        raise CallboardError("log.redacted", text)


async def _replay_file(recording: Recording, session: SessionReplay, source: Path | None) -> None:
    session.stage.store.attachment = recording.attachment
    root = recording.events[0].session_id
    logs = {root: recording.events, **recording.subagents}
    with ExitStack() as stack:
        if session.live_tools or source:
            made = stack.enter_context(tempfile.TemporaryDirectory(prefix="callboard-work-"))
            folder = await asyncio.to_thread(Path(made).resolve)
            session = evolve(session, work_dir=folder)
            olds = {e.payload.work_dir for e in logs[root] if hasattr(e.payload, "work_dir")}
            logs = {key: live.relocated(log, olds, folder) for key, log in logs.items()}
            if source:
                await asyncio.to_thread(live.copy_folder, source, folder)
        waiting: list[tuple[str, Child | None]] = [(root, None)]
        for key, child in waiting:
            if log := logs.pop(key, None):
                waiting += (await session.run(log, child)).items()
            elif key not in recording.subagents:
                session.report.unchecked["subagents whose logs are not there"] += 1
    if logs:
        session.report.unchecked["subagents whose calls were not replayed"] += len(logs)
