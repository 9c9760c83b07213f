"""Works out from their logs the standings that the database does not know.

Those are of sessions that were copied or migrated, or last written by a release that kept none. A
standing is stored only if its log has not grown meanwhile, so any number of hosts can do this.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from callboard.actors.ports import Page, Standing
from callboard.actors.state.session_state import REPLICAS, SessionState
from callboard.actors.worker import Worker
from callboard.messages.errors import CallboardError, describe
from callboard.messages.json_safe import to_json
from callboard.postgres import standings
from callboard.storage.records import records

BATCH = 50  # sessions

# Busy ones first, and at random, so that hosts share them out.
_PICK = f"""
SELECT key, id, last_seq FROM (
    SELECT key, id, last_seq, refold_rank FROM callboard_sessions
    WHERE refold_rank < 2 AND NOT %(unreadable)s::jsonb ? key::text
    ORDER BY refold_rank LIMIT {20 * BATCH}
) AS soonest ORDER BY refold_rank, random() LIMIT {BATCH}
"""

# A row that is not busy was parked, and stays so, unless it was imported. Even then, a session
# that only replicas carry on was left alone where it came from, and moving it must not start it.
_STORE = f"""
WITH free AS (
    SELECT r.* FROM json_to_recordset(%(records)s::json)
        AS r (key bigint, last bigint, {standings.RECORD})
    JOIN callboard_sessions s ON s.key = r.key
    WHERE s.last_seq = r.last AND s.standing_seq IS DISTINCT FROM r.last
    FOR NO KEY UPDATE OF s SKIP LOCKED
), labelled AS ({standings.store_labels("free")})
UPDATE callboard_sessions s
SET standing_seq = f.last, state = f.state, carrier = f.carrier, imported = false,
    busy = f.busy AND (s.busy OR s.imported AND f.carrier IS DISTINCT FROM '{REPLICAS}'),
    wake_at = CASE WHEN s.busy OR f.carrier IS DISTINCT FROM '{REPLICAS}' THEN f.wake_at END
FROM free f WHERE s.key = f.key
"""

logger = logging.getLogger("callboard")


class Stale(NamedTuple):
    key: int
    session_id: str
    last_seq: int


class Refolder:
    def __init__(
        self,
        run: Callable[..., Awaitable[list[Any]]],
        pages: Callable[[Page], AsyncIterator[dict[int, bytes]]],
    ) -> None:
        self._run, self._pages = run, pages
        self._unreadable: set[int] = set()  # keys, left for a host that can read their logs
        self._worker = Worker(self._work)

    def start(self) -> None:
        """Refold in the background, a batch at a time, all the sessions that no host has."""
        self._worker.start()

    async def close(self) -> None:
        self._worker.cancel()
        await self._worker.wait()

    async def refold(self, sessions: Iterable[Stale]) -> dict[int, Standing]:
        """Return their standings by key, but for those that are gone or cannot be read."""
        folded = [(stale, found) for stale in sessions if (found := await self._fold(stale))]
        if folded:
            rows = [{"key": s.key, "last": s.last_seq, **standings.as_record(f)} for s, f in folded]
            await self._run(_STORE, records=to_json(rows).decode())
        return {stale.key: found for stale, found in folded}

    async def _work(self) -> None:
        with suppress(CallboardError):  # the next `start` tries again
            while True:
                unreadable = to_json(dict.fromkeys(self._unreadable)).decode()
                rows = await self._run(_PICK, unreadable=unreadable)
                await self.refold(map(Stale._make, rows))
                if len(rows) < BATCH:
                    return

    async def _fold(self, stale: Stale) -> Standing | None:
        if stale.key in self._unreadable:
            return None
        state = SessionState(stale.session_id)
        try:
            async for page in self._pages(Page(session_id=stale.session_id, until=stale.last_seq)):
                for record in records(page.values(), stale.session_id):
                    if record.event:
                        state.apply(record.event)
            return state.standing()
        except Exception as error:
            code = getattr(error, "code", None)
            if code in ("store.unavailable", "harness.closed"):
                raise
            if code != "session.not_found":
                logger.warning("Cannot read session %s: %s", stale.session_id, describe(error))
                self._unreadable.add(stale.key)
            return None
