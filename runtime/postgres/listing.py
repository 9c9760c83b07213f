"""Lists sessions. The indexes give candidates in order, and each is then checked exactly.

A session whose standing is not known is always a candidate, and is refolded before it is checked.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from callboard.actors.ports import Listing, Standing
from callboard.messages.checks import SESSION_ID
from callboard.messages.errors import CallboardError, not_found
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo
from callboard.postgres import standings
from callboard.postgres.refolding import Refolder, Stale
from callboard.storage.describing import as_created, matches, page_of, size_of, with_standing
from callboard.storage.records import creation
from callboard.storage.rows import CHILD, tags

PAGE = 500  # sessions
PAGE_BYTES = 2**20

_PLACE = """
SELECT created_at, extract(epoch FROM updated_at)::float8, key
FROM callboard_sessions WHERE id = %(id)s
"""

_CANDIDATES = """(
    SELECT key, {time} AS time FROM {source}
    WHERE {condition} AND tags @> %(tags)s::text[] AND NOT tags && %(without)s::text[]
      AND ({time}, key) < ({before}, %(key)s)
    ORDER BY {time} DESC, key DESC LIMIT %(limit)s
)"""
_ALL = "callboard_sessions"
# The OFFSET keeps the planner from walking all sessions in order to find these few.
_OWNED = "(SELECT * FROM callboard_sessions WHERE owner IS NOT NULL OFFSET 0) AS owned"
_STALE = "(SELECT * FROM callboard_sessions WHERE refold_rank IS NOT NULL OFFSET 0) AS stale"
_FOUND = """(
    SELECT s.* FROM callboard_labels JOIN callboard_sessions s ON key = session
    WHERE words @@ %(search)s::tsquery OFFSET 0
) AS found"""
# The parent's log names them, whichever release wrote it.
_SUBAGENTS = """(
    SELECT * FROM callboard_sessions WHERE id IN (
        SELECT substring(line FROM '"session_id": *"([^"]+)"') FROM callboard_events
        WHERE session = (SELECT key FROM callboard_sessions WHERE id = %(parent)s)
          AND type IN ('subagent.started', 'subagent.assigned')
    ) OFFSET 0
) AS subagents"""
_OF_AGENT = """ AND (refold_rank IS NOT NULL OR (
    SELECT starts_with(labels, %(labels)s) FROM callboard_labels WHERE session = key
))"""

# The last row is the one that fills `bytes`.
_LIST = """
SELECT key, id, last_seq, created_at, extract(epoch FROM updated_at)::float8, owner IS NOT NULL,
       line, size, state, carrier, busy, wake_at,
       (SELECT labels FROM callboard_labels WHERE session = key AND standing_seq = last_seq)
FROM (
    SELECT *, sum(octet_length(line)) OVER (ORDER BY time DESC, key DESC) AS size FROM (
        SELECT *, (SELECT line FROM callboard_events WHERE session = key AND seq = 1)
        FROM ({candidates}) AS candidates ORDER BY time DESC, key DESC LIMIT %(limit)s
    ) AS page
) AS sized, LATERAL (
    SELECT id, last_seq, created_at, updated_at, owner, state, carrier, busy, wake_at, standing_seq
    FROM callboard_sessions s WHERE s.key = sized.key OFFSET 0
) AS own
WHERE coalesce(size - octet_length(line), 0) < %(bytes)s ORDER BY time DESC, key DESC
"""


class _Row(NamedTuple):
    key: int
    session_id: str
    last_seq: int
    created_at: float
    updated_at: float
    is_owned: bool
    first_line: str | None
    size: int | None  # of the first lines up to this one
    standing: Standing | None


async def sessions(
    listing: Listing, run: Callable[..., Awaitable[list[Any]]], refolder: Refolder
) -> list[SessionInfo]:
    created_at, updated_at, key = math.inf, math.inf, 0
    if (before := listing.before) is not None:
        if not (SESSION_ID.fullmatch(before) and (places := await run(_PLACE, id=before))):
            raise not_found(before)
        [(created_at, updated_at, key)] = places
    if listing.parent is not None and not SESSION_ID.fullmatch(listing.parent):
        return []
    search = standings.as_search(listing.query or "")
    sql = _LIST.format(candidates=" UNION ".join(_candidates(listing, search)))
    state = "unfinished" if listing.state == "running" else listing.state
    values = {"tags": tags_of(listing.metadata), "search": search, "state": state}
    values["without"] = [] if listing.children else [CHILD]
    values |= {"parent": listing.parent, "labels": standings.start_of_labels(listing.agent or "")}
    is_filtered = listing.metadata or state or search or listing.agent or listing.parent
    found: list[SessionInfo] = []
    while (wanted := min(listing.limit - len(found), PAGE)) > 0:
        if listing.max_bytes and sum(map(size_of, found)) >= listing.max_bytes:
            break
        size = max(wanted, 100) if is_filtered else wanted
        place = {"created_at": created_at, "updated_at": updated_at, "key": key}
        answer = await run(sql, **values, **place, limit=size, bytes=PAGE_BYTES)
        rows = [_Row._make((*r[:8], r[-1] and standings.from_row(*r[8:]))) for r in answer]
        refolded = await refolder.refold(Stale(*row[:3]) for row in rows if not row.standing)
        for row in rows:
            if info := _checked(listing, row, row.standing or refolded.get(row.key)):
                found.append(info)
        if not rows or (len(rows) < size and (rows[-1].size or 0) < PAGE_BYTES):
            break
        created_at, updated_at, key = rows[-1].created_at, rows[-1].updated_at, rows[-1].key
    return list(page_of(found, listing))


def tags_of(metadata: JsonObject) -> list[str]:
    return [tag.decode() for tag in tags(metadata)]


def _candidates(listing: Listing, search: str) -> Iterator[str]:
    """One query for each index. Only sessions with no owner are indexed by state and by update."""
    by_update = listing.order == "updated"
    time, time_if_free = ("updated_at", "free_updated_at") if by_update else ("created_at",) * 2
    before = "to_timestamp(%(updated_at)s)" if by_update else "%(created_at)s"

    def select(source: str, time: str, condition: str) -> str:
        condition += _OF_AGENT if listing.agent else ""
        return _CANDIDATES.format(source=source, time=time, condition=condition, before=before)

    if listing.parent:
        yield select(_SUBAGENTS, time, "true")
        return
    in_state = "state = %(state)s" if listing.state else "true"
    if listing.state in ("running", "unfinished"):
        in_state += " AND owner IS NOT NULL" if listing.state == "running" else " AND owner IS NULL"
    if search:
        yield select(_FOUND, time, in_state)
    elif listing.state or by_update:
        if listing.state != "running":
            free = "free_state = %(state)s" if listing.state else "free_updated_at IS NOT NULL"
            yield select(_ALL, time_if_free, free)
        if listing.state != "unfinished":
            yield select(_OWNED, time, in_state)
    else:
        yield select(_ALL, time, "true")
    if listing.state or search:
        yield select(_STALE, time, "true")


def _checked(listing: Listing, row: _Row, standing: Standing | None) -> SessionInfo | None:
    if not (standing and row.first_line):
        return None
    try:
        created = as_created(creation(row.session_id, row.first_line.encode()), row.updated_at)
    except (CallboardError, ValueError):  # it is from a newer release, or damaged
        return None
    info = with_standing(created, standing, is_held=row.is_owned)
    is_wanted = listing.admits(info) and (not listing.query or matches(listing.query, standing))
    return info if is_wanted else None
