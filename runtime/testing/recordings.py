"""Reads the logs that `callboard export` writes, and those in a home folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from callboard.messages.events import Event
from callboard.storage.records import events_in


@frozen
class Recording:
    path: Path
    events: Sequence[Event]  # of the session itself, without those of its subagents


def read_recording(path: Path) -> Recording:
    """This blocks."""
    return Recording(path, events_in("recorded", path.read_bytes().splitlines(keepends=True)))
