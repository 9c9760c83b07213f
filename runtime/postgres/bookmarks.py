"""Folds a log from its bookmark, which is a row of `callboard_bookmarks`.

The row goes with its session, and is emptied whenever one of that session's events is changed or
removed. A fold replaces only the *revision* of the row that it began with, so it cannot undo that.
The row also has a hash of the last line that it stands for, in case the tables were restored apart.
"""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from callboard.actors.ports import Page
from callboard.actors.state.fold import Fold
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.storage import bookmarks
from callboard.storage.records import events_in
from callboard.threads.pools import Threads

MAX_BYTES = 2**28  # as text it takes twice that, and a value may have 1 GB

_LAST_LINE = "SELECT sha256(convert_to(line, 'UTF8')) FROM callboard_events e WHERE e.session = key"
_GET = f"""
SELECT key, seq, CASE WHEN seq <= %(until)s THEN data END,
    (SELECT xmin::text FROM callboard_bookmarks WHERE session = key)
FROM callboard_sessions LEFT JOIN callboard_bookmarks b
    ON session = key AND seq <= last_seq AND substr(data, 1, 16) = %(version)b
    AND last_line = ({_LAST_LINE} AND e.seq = b.seq)
WHERE id = %(id)s
"""
# Nothing is lost with a bookmark, so it waits for no disk, and for nobody who is editing its log.
_PUT = f"""
INSERT INTO callboard_bookmarks
SELECT key, %(seq)s, %(last_line)b, %(data)b
FROM callboard_sessions, set_config('synchronous_commit', 'off', true) AS unsynced,
    set_config('lock_timeout', '50ms', true) AS impatient
WHERE key = %(key)s AND %(last_line)b = ({_LAST_LINE} AND e.seq = %(seq)s)
ON CONFLICT (session) DO UPDATE
SET seq = excluded.seq, last_line = excluded.last_line, data = excluded.data
WHERE callboard_bookmarks.xmin::text = %(revision)s
"""


class Bookmarks:
    def __init__(
        self,
        run: Callable[..., Awaitable[list[Any]]],
        pages: Callable[[Page], AsyncIterator[dict[int, bytes]]],
        threads: Threads,
    ) -> None:
        self._run, self._pages, self._threads = run, pages, threads

    async def fold(self, fold: Fold, visit: Callable[[Event], None], until: int) -> None:
        """`visit` applies each event that follows the bookmark to `fold`."""
        session_id, found = fold.session_id, []
        if until >= bookmarks.LONG:
            values = {"id": session_id, "until": until, "version": bookmarks.VERSION}
            with suppress(CallboardError):  # if the log cannot be read either, that says why
                found = await self._run(_GET, **values)
        key, marked, data, revision = found[0] if found else (None, None, None, None)
        if data:
            await self._threads.run(bookmarks.restore, fold, data)
        last_line = None
        async for page in self._pages(Page(session_id=session_id, after=fold.skipped, until=until)):
            for event in events_in(session_id, page.values()):
                visit(event)
            last_line = page.get(fold.last_seq, last_line)
        if key and last_line and (marked or 0) <= until and bookmarks.is_due(fold):
            with suppress(CallboardError):  # as for a role that may only read
                await self._save(key, revision, fold, hashlib.sha256(last_line[:-1]).digest())

    async def _save(self, key: int, revision: str | None, fold: Fold, last_line: bytes) -> None:
        data = await self._threads.run(bookmarks.pack, fold)
        if data and len(data) <= MAX_BYTES:
            row = {"key": key, "seq": fold.last_seq, "last_line": last_line, "data": data}
            await self._run(_PUT, **row, revision=revision)
