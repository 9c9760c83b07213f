"""Reads a store's journal as steps, and works out what a row of them did to each path."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import Factory, define

from callboard.snapshots.folder import State
from callboard.snapshots.store import Store

Changes = dict[str, tuple[State, State]]  # before and after


@define
class Step:
    """`began` and `ended` are places in the journal. One that was cut short has no end."""

    name: str  # a call's id, after those of the subagents that lead to it; or a rewind's id
    folder: str
    began: int
    ended: int | None = None
    changes: Changes = Factory(dict)
    notes: list[str] = Factory(list)  # what it changed that cannot be undone
    conflicts: list[str] = Factory(list)  # of a rewind
    error: str | None = None


def steps_in(store: Store) -> list[Step]:
    if not os.path.exists(store.journal):
        return []
    steps: dict[str, Step] = {}
    with store.locked():
        for place, record in enumerate(_records(store)):
            if "step" in record:
                steps[record["mark"]] = Step(record["step"], record["folder"], place)
            elif step := steps.get(record["mark"]):
                step.ended, step.error = place, record.get("error")
                step.notes, step.conflicts = record.get("notes", []), record.get("conflicts", [])
                if "conflicts" in record:  # a rewind, which replaces an attempt that was not logged
                    steps = {k: v for k, v in steps.items() if v is step or v.name != step.name}
                for path, (before, after) in record.get("changes", {}).items():
                    if before != after:
                        step.changes[path] = before and tuple(before), after and tuple(after)
    return list(steps.values())


def net_changes(steps: Iterable[Step]) -> tuple[Changes, set[str]]:
    """Also returns the paths that somebody else changed between two of the steps.

    Steps that overlap have seen each other's changes, so they count as one.
    """
    net: Changes = {}
    last_end: dict[str, int] = {}
    conflicts = set()
    for step in steps:  # in the order in which they began
        for path, (before, after) in step.changes.items():
            assert step.ended is not None
            first, latest = net.get(path, (before, before))
            if step.began > last_end.get(path, -1) and latest != before:
                if first == latest:  # the earlier ones came to nothing
                    first = before
                else:
                    conflicts.add(path)
            if step.ended > last_end.get(path, -1):
                net[path], last_end[path] = (first, after), step.ended
    return {k: v for k, v in net.items() if v[0] != v[1] and k not in conflicts}, conflicts


def copy(source: Store, target: Store, is_wanted: Callable[[str], bool]) -> None:
    """Give a fork some steps, by name. The two stores share packs, which never change."""
    with source.locked(), target.locked():
        target.prepare()
        for pack in Path(source.packs).glob("pack-*"):
            try:
                os.link(pack, Path(target.packs, pack.name))
            except OSError:
                shutil.copy(pack, target.packs)
        marks = set()
        for record in _records(source):
            if "step" in record and is_wanted(record["step"]):
                marks.add(record["mark"])
            if record["mark"] in marks:
                target.append(**record)


def _records(store: Store) -> Iterator[dict[str, Any]]:
    with open(store.journal, "rb") as file:
        for line in file:
            with suppress(ValueError):  # a crash has cut it
                yield json.loads(line)
