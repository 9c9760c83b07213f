"""A page of sessions, from the index and the first line of each one's log. All of it blocks."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from sqlite3 import Connection
from typing import Any

import msgspec

from callboard.actors.ports import Listing, Standing
from callboard.messages.checks import SESSION_ID
from callboard.messages.errors import CallboardError, not_found, out_of_descriptors
from callboard.messages.values import SessionInfo
from callboard.storage import jsonl
from callboard.storage.describing import as_changed, as_created, page_of, with_standing, words
from callboard.storage.index import Claimed, Index
from callboard.storage.records import lines, records
from callboard.storage.rows import CHILD, parent_tag, tags

ROWS_AT_ONCE = 200  # so that a long search does not keep the connection from other threads
MAX_TAGS = 16  # in the SQL; all the metadata is checked on the sessions that it finds

_UNREADABLE = "SELECT id, token, holder FROM sessions WHERE created_at IS NULL AND holder IS NULL"


def listed(index: Index, listing: Listing) -> list[SessionInfo]:
    if not index.root.is_dir():
        return _nothing(listing)
    try:
        return _listed(index, listing)
    except OSError as error:  # a full or read-only disk can still be listed
        if out_of_descriptors(error):
            raise
    with closing(index.in_memory()) as in_memory:
        return _listed(in_memory, listing)


def _nothing(listing: Listing) -> list[SessionInfo]:
    if listing.before is not None:
        raise not_found(listing.before)
    return []


def _listed(index: Index, listing: Listing) -> list[SessionInfo]:
    unreadable = index.read(lambda db: list(map(Claimed._make, db.execute(_UNREADABLE))))
    index.refold([*unreadable, *index.abandoned()])
    outdated: list[Claimed] = []
    page = list(page_of(_sessions(index, listing, outdated), listing))
    if outdated:
        index.refold(outdated)
        page = list(page_of(_sessions(index, listing, []), listing))
    return page


def _sessions(index: Index, listing: Listing, outdated: list[Claimed]) -> Iterator[SessionInfo]:
    """It adds to `outdated` each row whose log has changed with no host holding it."""
    starts = [f" {word}" for word in words(listing.query or "")]
    place = index.read(partial(_place, listing))
    while found := index.read(partial(_rows, listing, place)):
        for time, session_id, token, holder, size, updated_at, standing, known in found:
            place = time, session_id
            if not all(start in known for start in starts):
                continue
            if listing.agent and listing.agent != _standing(standing).agent:
                continue
            info, size_now = _as_created(index, session_id, updated_at)
            if holder is None and size_now != size:
                outdated.append(Claimed(session_id, token, holder))
            info = info and with_standing(info, _standing(standing), is_held=bool(holder))
            if info and listing.admits(info):
                yield _caught_up(index, info, size) if holder and size_now > size else info


def _caught_up(index: Index, info: SessionInfo, known_size: int) -> SessionInfo:
    """A live host's row lags a little. Its name and the like are in the end of its log."""
    with suppress(FileNotFoundError), open(index.root / info.id / jsonl.NAME, "rb") as file:
        file.seek(known_size)
        return as_changed(info, lines(file))
    return info


def _place(listing: Listing, db: Connection) -> tuple[float, str]:
    """Where the listing begins, in its order."""
    before, column = listing.before, _column(listing)
    if before is None:
        return math.inf, ""
    if SESSION_ID.fullmatch(before):
        for table in ("sessions", "deleted"):
            statement = f"SELECT {column} FROM {table} WHERE id = ? ORDER BY rowid DESC"
            for (time,) in db.execute(statement, (before,)).fetchall():
                if time is not None:
                    return time, before
    raise not_found(before)


def _rows(listing: Listing, place: tuple[float, str], db: Connection) -> list[Any]:
    column = _column(listing)
    terms: list[str] = [f"({column}, id) < (?, ?)", "+created_at IS NOT NULL"]
    values: list[object] = [*place]
    if listing.state:
        terms.append("state = ?")
        values.append("unfinished" if listing.state == "running" else listing.state)
        if listing.state != "idle":
            terms.append("state != 'idle'")  # so that SQLite sees that it may use `by_state`
        if listing.state in ("running", "unfinished"):
            terms.append("(coalesce(holder, '') != '') = ?")
            values.append(listing.state == "running")
    if not listing.children:
        terms.append("NOT instr(tags, ?)")
        values.append(CHILD)
    if listing.parent is not None:
        terms.append("instr(tags, ?)")
        values.append(parent_tag(listing.parent))
    for tag in tags(listing.metadata)[:MAX_TAGS]:
        terms.append("instr(tags, ?)")
        values.append(tag.decode())
    statement = f"""SELECT {column}, id, token, holder, size, updated_at, standing, words
    FROM sessions WHERE {" AND ".join(terms)}
    ORDER BY {column} DESC, id DESC LIMIT {ROWS_AT_ONCE}"""
    return db.execute(statement, values).fetchall()


def _column(listing: Listing) -> str:
    return "updated_at" if listing.order == "updated" else "created_at"


def _standing(stored: bytes) -> Standing:
    return msgspec.json.decode(stored, type=Standing)


def _as_created(index: Index, session_id: str, updated_at: float) -> tuple[SessionInfo | None, int]:
    """With its log's size. None if the session is being made or deleted, or cannot be read."""
    try:
        with open(os.path.join(index.root, session_id, jsonl.NAME), "rb") as file:
            [first] = islice(filter(None, (r.event for r in records(lines(file), session_id))), 1)
            size = os.fstat(file.fileno()).st_size
    except (OSError, CallboardError, ValueError) as error:
        if out_of_descriptors(error):
            raise
        return None, -1
    return as_created(first, updated_at) if first.type == "session.created" else None, size
