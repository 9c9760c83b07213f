"""Joins a session's log to its snapshots, for the part of a rewind that concerns files."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import TypeVar

from attrs import evolve, frozen

from callboard.actors.mailbox import to_completion
from callboard.host.config import SessionConfig
from callboard.host.effects import Effects
from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.messages.json_safe import clean
from callboard.messages.values import Rewind
from callboard.snapshots import applying, diff, journal, planning
from callboard.snapshots.planning import Plan
from callboard.snapshots.store import SnapshotError, Store

R = TypeVar("R")

MAX_NOTES = 200
_HARMLESS = {"read", "glob", "grep", "skill", "ask_user", "list_subagents", "stop_subagent"}
_EDITS = {"write", "edit"}
_RECORDED = _EDITS | {"exec_command", "input_command", "kill_command"}
_MISSING = (
    "this host has no snapshot of {}. Snapshots stay on the host that took them, and none is "
    "taken while they are off"
)

logger = logging.getLogger("callboard")


async def share(source: SessionConfig, fork: Callable[[], Awaitable[SessionConfig]]) -> None:
    """Give a fork the snapshots of the calls in its log. Without them it is still of use."""
    host = source.host
    if not await host.threads.run(os.path.exists, _store(source).journal):
        return
    try:
        target = await fork()
        effects = await Effects.of_session(host.store, target.session_id)
        await host.threads.run(journal.copy, _store(source), _store(target), effects.has_step)
    except (OSError, SnapshotError, CallboardError) as error:
        logger.warning("A fork of %s is without its snapshots: %s", source.session_id, error)


@frozen
class FileRewinds:
    _config: SessionConfig

    async def preview(self, effects: Effects) -> Rewind:
        plan = await self._plan(effects)
        shown = await self._run(lambda store: diff.of(store, plan))
        return evolve(_outcome(plan), diff=shown)

    async def prepare(self, rewind_id: str, effects: Effects) -> tuple[str, ...]:
        """Keep a plan for `restore`, and return what it will not undo. No file changes yet."""
        plan = await self._plan(effects)
        await self._run(lambda store: planning.keep(store, rewind_id, plan))
        return _outcome(plan).not_undone

    async def restore(self, rewind_id: str) -> events.FilesRestored:
        """If it is cancelled it stops between two files, and the next load goes on."""
        stop = threading.Event()
        work = self._run(lambda store: applying.apply(store, rewind_id, stop.is_set))
        try:
            done = _outcome(await to_completion(work, stop.set))
        except CallboardError as error:
            done = Rewind(not_undone=(error.message,))
        return events.FilesRestored(
            rewind_id=rewind_id,
            restored=done.restored,
            conflicts=done.conflicts,
            not_undone=done.not_undone,
        )

    def lasting(self, effects: Effects) -> tuple[str, ...]:
        """What a rewind of the conversation alone leaves."""
        harmless = self._built_in(_HARMLESS | {"input_command", "kill_command"})
        calls = (_call(name, key) for key, name in effects.calls.items() if name not in harmless)
        return _bounded([*calls, *(_task(key) for key, runs in effects.tasks.items() if runs)])

    async def _plan(self, effects: Effects) -> Plan:
        settings = self._config.settings
        if not settings.snapshots:
            raise _unavailable("this session has snapshots=False")
        await effects.read_subagents(self._config.host.store)
        steps = [step for step in await self._run(journal.steps_in) if effects.has_step(step.name)]
        names = {step.name for step in steps}
        needed = self._built_in(_RECORDED)
        for key, name in effects.calls.items():
            if name in needed and key in effects.completed and key not in names:
                raise _unavailable(_MISSING.format(_call(name, key)))
        for key in effects.rewinds:
            if key not in names:
                raise _unavailable(_MISSING.format(key))
        top = str(settings.work_dir)
        plan = await self._run(lambda store: planning.plan(store, top, steps))
        plan.notes[:0] = self._unrecorded(effects, "", names)
        return plan

    def _unrecorded(self, effects: Effects, prefix: str, steps: Collection[str]) -> list[str]:
        """The calls that no step covers, with those of subagents."""
        notes = []
        for child in effects.first_prompts:
            if theirs := effects.subagents.get(child):
                inner = self._unrecorded(theirs, f"{prefix}{child}/", steps)
                notes += [f"{note}, of the subagent {child}" for note in inner]
            else:
                notes.append(f"any function calls of the subagent {child}, whose log is gone")
        harmless, edits = self._built_in(_HARMLESS), self._built_in(_EDITS)
        for key, name in effects.calls.items():
            was_refused = name in edits and key not in effects.completed
            if not (
                prefix + key in steps
                or key in effects.delegating
                or name in harmless
                or was_refused
            ):
                notes.append(_call(name, key))
        for key, runs in effects.tasks.items():
            notes.append(
                _task(key) if runs else f"what the background task {key} did between calls"
            )
        return notes

    def _built_in(self, names: set[str]) -> set[str]:
        return names - {
            k for k, tool in self._config.settings.tools.items() if not tool.is_built_in
        }

    async def _run(self, function: Callable[[Store], R]) -> R:
        store, threads = _store(self._config), self._config.host.threads
        try:
            job = threads.submit(lambda: function(store), is_disk_work=True)
            return await asyncio.wrap_future(job)
        except (OSError, SnapshotError) as error:
            raise _unavailable(str(error)) from error


def _store(config: SessionConfig) -> Store:
    return Store(str(config.steps[0]), str(config.settings.work_dir))


def _outcome(plan: Plan) -> Rewind:
    return Rewind(
        restored=tuple(map(clean, plan.files)),
        conflicts=tuple(map(clean, sorted(plan.conflicts))),
        not_undone=_bounded(plan.notes),
    )


def _bounded(notes: Iterable[str]) -> tuple[str, ...]:
    each = list(dict.fromkeys(map(clean, notes)))
    if len(each) > MAX_NOTES:
        return (*each[:MAX_NOTES], f"and {len(each) - MAX_NOTES:,} more")
    return tuple(each)


def _call(name: str, call_id: str) -> str:
    return f"{name} (call {call_id})"


def _task(task_id: str) -> str:
    return f"the background task {task_id}, which still runs"


def _unavailable(why: str) -> CallboardError:
    return CallboardError("rewind.files_unavailable", clean(f"Files cannot be rewound: {why}."))
