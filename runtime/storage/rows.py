"""What the index keeps of one session, and how that is folded from its log. All of it blocks."""

from __future__ import annotations

import logging
import os
import sqlite3
import zlib
from pathlib import Path
from typing import NamedTuple

from attrs import asdict, evolve

from callboard.actors.ports import Standing
from callboard.actors.state.fold import Fold
from callboard.messages.errors import CallboardError, out_of_descriptors
from callboard.messages.events import Event, SessionCreated
from callboard.messages.json_safe import JsonObject, to_json
from callboard.storage import jsonl
from callboard.storage.database import PAGE_SIZE
from callboard.storage.describing import PREVIEW_CHARS, words
from callboard.storage.scan import Scan

UNFOLDED = ""  # in place of a holder: no host has this address, so the row counts as a dead host's
CHILD = "child"  # the tag of a session that has a parent. No hash has these letters.

logger = logging.getLogger("callboard")


class Progress(NamedTuple):
    """How a session stood when its log had this size."""

    standing: Standing
    size: int
    last_seq: int
    updated_at: float


class Folded(NamedTuple):
    first: Event | None = None
    progress: Progress | None = None  # None if the log cannot be read
    is_final: bool = True  # False if the disk failed, so that it must be folded again


def fold(folder: Path, *, fsync: bool) -> Folded:
    """The log is synced too, so that a power loss cannot leave it behind its row."""
    found, start = Folded(), Fold(folder.name)
    try:
        with open(folder / jsonl.NAME, "rb") as file:
            size, scan = os.fstat(file.fileno()).st_size, Scan(folder, file)
            scan.restore(start)
            state, first, updated_at = start.state, start.first, start.updated_at
            for event in scan.events():
                first, updated_at = first or event, event.ts
                state.apply(event)
        if first and first.type == "session.created":
            standing = state.standing()
            if scan.missing > 0 and not (state.settings.parked or state.quarantine):
                standing = evolve(standing, is_busy=True)  # only a load can tell what is unfinished
            found = Folded(first, Progress(standing, size, scan.last_seq, updated_at))
            jsonl.sync_log(folder, fsync=fsync)
    except (FileNotFoundError, NotADirectoryError, PermissionError, CallboardError):
        pass  # it is being made or deleted, or it is not for this user or this release
    except OSError as error:
        if out_of_descriptors(error):
            raise
        return found._replace(is_final=False)
    except Exception:  # one log must not hide all the others
        logger.exception("Could not index the log in %s", folder)
    return found


def write_folded(db: sqlite3.Connection, session_id: str, token: int, folded: Folded) -> None:
    """Each write names a claim, and does nothing once the session has had a later one."""
    first = folded.first
    hashes = ",".join(session_tags(first.payload)) if first else None
    db.execute(
        "UPDATE sessions SET created_at = ?, tags = ?, due_at = NULL WHERE id = ? AND token = ?",
        (first.ts if first else None, hashes, session_id, token),
    )
    if folded.progress:
        write_progress(db, session_id, token, folded.progress)


def write_progress(db: sqlite3.Connection, session_id: str, token: int, progress: Progress) -> None:
    standing = progress.standing
    brief = asdict(standing, recurse=False)
    brief["first_prompt"] = standing.first_prompt[:PREVIEW_CHARS]
    searched = dict.fromkeys(words(f"{standing.name or ''} {standing.first_prompt}"))
    db.execute(
        """UPDATE sessions SET size = ?, last_seq = ?, updated_at = ?, state = ?, carrier = ?,
        wake_at = ?, due_at = ?, padding = zeroblob(?), standing = ?, words = ?
        WHERE id = ? AND token = ?""",
        (
            *(progress.size, progress.last_seq, progress.updated_at),
            *(standing.state, standing.carrier, standing.wake_at),
            0 if standing.is_busy else standing.wake_at,
            PAGE_SIZE if standing.name or standing.first_prompt else 0,
            *(to_json(brief), " " + " ".join(searched), session_id, token),
        ),
    )


def write_holder(db: sqlite3.Connection, session_id: str, token: int, holder: str | None) -> None:
    db.execute(
        "UPDATE sessions SET holder = ?1 WHERE id = ?2 AND token = ?3 AND holder IS NOT ?1",
        (holder, session_id, token),
    )


def session_tags(created: SessionCreated) -> list[str]:
    """What an index can select a session by, without reading its log."""
    hashes = [tag.decode() for tag in tags(created.metadata)]
    return [*hashes, CHILD, parent_tag(created.parent)] if created.parent else hashes


def parent_tag(parent: str) -> str:
    return f"p{zlib.crc32(parent.encode()):08x}"


def tags(metadata: JsonObject) -> list[bytes]:
    """A hash of each text item. Numbers are left out, since 1 equals 1.0 but hashes otherwise."""
    texts = (f"{key}={value}" for key, value in metadata.items() if isinstance(value, str))
    return [b"%08x" % zlib.crc32(text.encode()) for text in texts]
