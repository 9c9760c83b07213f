"""Works out how to undo some steps, and keeps that plan. All of it blocks.

What a rewind replaces is in the store before any file changes. So a kill loses nothing, and the
rewind is a step that can be undone like any other.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from contextlib import suppress

from attrs import Factory, define

from callboard.snapshots import folder, journal
from callboard.snapshots.folder import State, is_folder
from callboard.snapshots.journal import Changes, Step
from callboard.snapshots.store import SnapshotError, Store


@define
class Plan:
    top: str
    changes: Changes = Factory(dict)  # from the present state to the one that comes back
    conflicts: set[str] = Factory(set)
    notes: list[str] = Factory(list)  # what is not undone

    @property
    def files(self) -> list[str]:
        """The paths that change, but for mere folders."""
        return sorted(path for path, states in self.changes.items() if has_file(*states))

    def leave(self, path: str) -> None:
        """Somebody else has changed it. A folder that merely stays is not worth a report."""
        if has_file(*self.changes.pop(path)):
            self.conflicts.add(path)


def plan(store: Store, top: str, steps: Sequence[Step]) -> Plan:
    """Raises SnapshotError unless each step was recorded, and its contents are there."""
    with store.locked():
        store.prepare()
    made = Plan(top)
    for step in steps:
        if step.error:
            raise SnapshotError(step.error)
        if step.ended is None:
            made.notes.append(f"whatever call {step.name} changed, as its record was cut short")
        elif step.changes and step.folder != top:
            raise SnapshotError(f"the session worked in another folder then, {step.folder}")
        made.notes += step.notes
    net, conflicts = journal.net_changes(steps)
    files = {path for step in steps for path, each in step.changes.items() if has_file(*each)}
    made.conflicts = conflicts & files
    for path, (first, last) in sorted(net.items()):  # a folder comes before what is in it
        made.changes[path] = last, first
        try:
            present, _ = folder.read(top, path)
        except OSError:
            made.leave(path)
            continue
        if present == first:
            del made.changes[path]
        elif present != last or (first and not _can_have_parents(made, path)):
            made.leave(path)
    for path, (present, wanted) in reversed(list(made.changes.items())):
        if is_folder(present) and not is_folder(wanted):
            with folder.opened(top, path) as fd:
                if any(f"{path}/{name}" not in made.changes for name in os.listdir(fd)):
                    made.leave(path)
    if ids := ids_of([wanted for _, wanted in made.changes.values()]):
        store.sizes(ids)
    return made


def keep(store: Store, rewind_id: str, made: Plan) -> None:
    """Put the plan on disk, with the present content of all that it will change."""
    with store.locked():
        with store.adding() as add:
            for path in made.files:
                present, data = folder.read(made.top, path)
                if present == made.changes[path][0]:
                    add(data)
                else:
                    made.leave(path)
        mark, conflicts = store.begin(rewind_id, made.top), sorted(made.conflicts)
        store.append(mark=mark, changes=made.changes, conflicts=conflicts, sync=True)


def has_file(*states: State) -> bool:
    return any(state and not is_folder(state) for state in states)


def ids_of(states: Sequence[State]) -> list[str]:
    return [state[1] for state in states if state and state[1]]


def _can_have_parents(made: Plan, path: str) -> bool:
    """Not if a file or a link that will stay has taken the place of one."""
    for parent in folder.parents(path):
        if parent in made.changes:
            return is_folder(made.changes[parent][1])
        with suppress(FileNotFoundError, NotADirectoryError):
            if not stat.S_ISDIR(os.lstat(f"{made.top}/{parent}").st_mode):
                return False
    return True
