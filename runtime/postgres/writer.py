"""Appends for all the sessions of one host: whatever is waiting goes in one statement.

That statement stores a batch only if the session is still under this claim, and the claim's host
is within its lease. So a former owner cannot write. It can be repeated if its answer is lost.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable

from attrs import frozen

from callboard.actors.mailbox import Promise
from callboard.actors.ports import Batch, Standing
from callboard.actors.worker import Worker
from callboard.messages.errors import CallboardError, session_moved
from callboard.messages.json_safe import to_json
from callboard.postgres import standings
from callboard.postgres.connection import PAUSE, Connection
from callboard.postgres.presence import Presence

ROUND_BYTES = 8 * 2**20

# The last condition is not a plain equality, or the planner might walk all that the host owns.
_APPEND = f"""
WITH fenced AS (
    UPDATE callboard_sessions s
    SET last_seq = b.last, updated_at = now(), busy = b.busy, state = b.state, carrier = b.carrier,
        wake_at = b.wake_at, standing_seq = CASE WHEN b.state IS NOT NULL THEN b.last END,
        imported = b.state IS NULL
    FROM json_to_recordset(%(batches)s::json) AS b (
        key bigint, token bigint, after bigint, first bigint, last bigint, lines text,
        {standings.RECORD}
    )
    WHERE s.key = b.key AND s.token = b.token AND s.last_seq IN (b.after, b.last)
      AND s.owner + 0 = (
          SELECT id FROM callboard_hosts WHERE id = %(host)s AND expires_at > clock_timestamp()
      )
    RETURNING b.key, b.token, b.first, b.lines, b.labels, b.words
), stored AS (
    INSERT INTO callboard_events (session, seq, line)
    SELECT key, first + n - 1, line
    FROM fenced, unnest(string_to_array(lines, E'\\n')) WITH ORDINALITY AS l (line, n)
    ON CONFLICT DO NOTHING
), labelled AS ({standings.store_labels("fenced")})
SELECT token FROM fenced
"""
_RELEASE = """
UPDATE callboard_sessions s
SET owner = NULL, busy = busy AND NOT parked, imported = imported AND NOT parked,
    token = CASE WHEN busy AND NOT parked THEN s.token END
FROM json_to_recordset(%(claims)s::json) AS c (id text, token bigint, parked boolean)
WHERE s.id = c.id AND s.token = c.token
"""


class Claim:
    """One session's Log, and its Lease."""

    def __init__(self, writer: Writer, session_id: str, host: int) -> None:
        self.session_id = session_id
        self.host = host
        self.token = secrets.randbits(63)
        self.key = self.last_seq = 0
        self.inherits_work = self.is_parked = False
        self.standing: Standing | None = None  # the last that it stored
        self._writer = writer
        self._lost = False
        self._on_loss: Callable[[], None] | None = None

    @property
    def is_held(self) -> bool:
        return not self._lost and self._writer.presence.id == self.host

    def on_loss(self, call: Callable[[], None]) -> None:
        self._on_loss = call
        if self._lost:
            call()

    def park(self) -> None:
        self.is_parked = True

    def lose(self) -> None:
        self._lost = True
        if self._on_loss:
            self._on_loss()

    def append(self, batch: Batch) -> asyncio.Future[None]:
        return self._writer.add(self, batch)

    async def close(self) -> None:
        self._on_loss = None
        await self._writer.add(self, None)


@frozen(eq=False)
class _Job:
    claim: Claim
    batch: Batch | None  # None releases the claim
    done: Promise[None]
    since: float


class Writer:
    def __init__(self, connection: Connection, presence: Presence) -> None:
        self.presence = presence
        self.claims: dict[str, Claim] = {}
        self._connection = connection
        self._jobs: list[_Job] = []
        self._worker = Worker(self._work)
        presence.on_lapse.append(self._lapsed)

    def add(self, claim: Claim, batch: Batch | None) -> asyncio.Future[None]:
        if batch is None and self.claims.get(claim.session_id) is claim:
            del self.claims[claim.session_id]
        loop = asyncio.get_running_loop()
        job = _Job(claim, batch, Promise(), loop.time())
        self._jobs.append(job)
        self._worker.start()
        return job.done.future

    async def close(self) -> None:
        await self._connection.close()
        await self._worker.wait()

    def _lapsed(self) -> None:
        self._connection.cut()
        for claim in list(self.claims.values()):
            claim.lose()

    async def _work(self) -> None:
        while jobs := self._round():
            try:
                if jobs[0].batch:
                    await self._append(jobs)
                else:
                    await self._release(jobs)
            except CallboardError as error:
                self._jobs[:0] = [job for job in jobs if self._is_retried(job, error)]
                await asyncio.sleep(PAUSE if error.retryable else 0)

    def _round(self) -> list[_Job]:
        """The oldest job and others of its kind. A release never passes its claim's append."""
        waiting, self._jobs = self._jobs, []
        taken: list[_Job] = []
        size = 0
        passed_over: set[Claim] = set()
        for job in waiting:
            is_other_kind = taken and bool(job.batch) != bool(taken[0].batch)
            if job.claim.host != self.presence.id:
                if job.batch:
                    job.done.fail(session_moved(job.claim.session_id))
                else:
                    job.done.tell(None)
            elif is_other_kind or size > ROUND_BYTES or job.claim in passed_over:
                self._jobs.append(job)
                passed_over.add(job.claim)
            else:
                taken.append(job)
                size += sum(map(len, job.batch.lines)) if job.batch else 0
        return taken

    def _is_retried(self, job: _Job, error: CallboardError) -> bool:
        """An append outlasts a short outage. Nobody need wait for a release, but it must come."""
        if job.batch is None:
            job.done.tell(None)
            return error.retryable
        if error.retryable and asyncio.get_running_loop().time() < job.since + self.presence.lease:
            return True
        job.done.fail(error)
        return False

    async def _append(self, jobs: list[_Job]) -> None:
        batches = [
            {
                "key": job.claim.key,
                "token": job.claim.token,
                "after": job.claim.last_seq,
                "first": batch.last_seq - len(batch.lines) + 1,
                "last": batch.last_seq,
                "lines": b"".join(batch.lines)[:-1].decode(),
                **standings.as_record(batch.standing, job.claim.standing),
            }
            for job in jobs
            if (batch := job.batch)
        ]
        values = {"batches": to_json(batches).decode(), "host": jobs[0].claim.host}
        stored = {token for (token,) in await self._connection.run(_APPEND, values)}
        for job in jobs:
            if job.batch and job.claim.token in stored:
                job.claim.last_seq, job.claim.standing = job.batch.last_seq, job.batch.standing
                job.done.tell(None)
            else:
                job.claim.lose()
                job.done.fail(session_moved(job.claim.session_id))

    async def _release(self, jobs: list[_Job]) -> None:
        claims = [job.claim for job in jobs]
        rows = [{"id": c.session_id, "token": c.token, "parked": c.is_parked} for c in claims]
        await self._connection.run(_RELEASE, {"claims": to_json(rows).decode()})
        for job in jobs:
            job.done.tell(None)
