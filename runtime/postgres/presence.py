"""A host's lease: one row, whose expiry is by the database's clock, and which covers all it owns.

Whoever finds an expired row deletes it, which frees that host's sessions. The host itself gives
them up a little sooner, by its own clock, since it may not be able to ask. No lease is revived:
the host starts a new one, with nothing. The row of a host that has died is deleted early.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from callboard.messages.errors import CallboardError
from callboard.postgres import deaths
from callboard.postgres.connection import PAUSE, Connection

EVERYONE = "callboard"  # the channel on which a host says that it has left
TRUSTED = 0.9  # of the lease, counted from before the renewal was sent

_JOIN = f"""
WITH lapsed AS (
    DELETE FROM callboard_hosts WHERE address = %(address)s OR expires_at <= clock_timestamp()
)
INSERT INTO callboard_hosts
VALUES (%(id)s, %(address)s, clock_timestamp() + make_interval(secs => %(lease)s), {deaths.OWN_ERA})
"""
_RENEW = f"""
UPDATE callboard_hosts
SET expires_at = clock_timestamp() + make_interval(secs => %(lease)s), era = {deaths.OWN_ERA}
WHERE id = %(id)s AND expires_at > clock_timestamp()
RETURNING EXISTS (SELECT FROM callboard_hosts WHERE expires_at <= clock_timestamp())
"""
_SWEEP = (
    "DELETE FROM callboard_mail WHERE address NOT IN (SELECT address FROM callboard_hosts)",
    "UPDATE callboard_sessions SET token = NULL"
    " WHERE owner IS NULL AND token IS NOT NULL AND NOT busy",
    f"NOTIFY {EVERYONE}",
)
_REAP = ("DELETE FROM callboard_hosts WHERE expires_at <= clock_timestamp()", *_SWEEP)
_REAP_DEAD = (
    "DELETE FROM callboard_hosts"
    f" WHERE CASE WHEN id = ANY (%(dead)s::bigint[]) THEN {deaths.SEEMS_DEAD} END",
    *_SWEEP,
)

logger = logging.getLogger("callboard")


class Presence:
    def __init__(self, connection: Connection, lease: float) -> None:
        connection.database.life_sign.outlast(lease)
        self.lease = lease
        self.on_lapse: list[Callable[[], None]] = []
        self._connection = connection
        self._suspects = deaths.Suspects()
        self._id: int | None = None
        self._until = 0.0
        self._deadline: asyncio.TimerHandle | None = None
        self._joining = asyncio.Lock()
        self._renewing: asyncio.Task[None] | None = None

    @property
    def address(self) -> str:
        """Also for its mail. It outlasts a lease."""
        return self._connection.database.life_sign.address

    @property
    def id(self) -> int | None:
        """None if the lease has run out, even if a freeze has kept its timer from saying so."""
        return self._id if time.monotonic() < self._until else None

    async def join(self) -> int:
        """Return the id of this host's lease, after starting one if it has none."""
        async with self._joining:
            host = self.id
            if host is None:
                self._lapse()
                host = secrets.randbits(63)
                await self._extend(_JOIN, host)
                if not self._renewing:
                    self._renewing = asyncio.create_task(self._keep_renewing(), context=Context())
            return host

    async def close(self) -> None:
        if self._renewing:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])
            self._lapse(expected=True)
            with suppress(CallboardError):  # then its lease runs out instead
                leave = f"DELETE FROM callboard_hosts WHERE address = '{self.address}'"
                await self._connection.run((leave, *_SWEEP))
        await self._connection.close()

    async def _keep_renewing(self) -> None:
        """It looks for deaths in between, so that no look delays the retry of a renewal."""
        renew_at = 0.0
        while True:
            try:
                if time.monotonic() >= renew_at:
                    await self._renew()
                    renew_at = time.monotonic() + self.lease / 10
                await self._reap_dead()
                pause = min(self._suspects.pause, renew_at - time.monotonic())
            except CallboardError:
                renew_at, pause = 0, min(PAUSE, self.lease / 10)
            await asyncio.sleep(pause)

    async def _renew(self) -> None:
        match await self._extend(_RENEW, await self.join()):
            case [(True,)]:
                await self._connection.run(_REAP)
            case []:
                self._lapse()

    async def _reap_dead(self) -> None:
        rows = await self._connection.run(deaths.LOOK, {"address": self.address})
        may_judge = time.monotonic() - self._connection.came_back_at >= self.lease
        if dead := self._suspects.dead(dict(rows) if may_judge else {}):
            await self._connection.run(_REAP_DEAD, {"dead": dead})

    async def _extend(self, sql: str, host: int) -> list[tuple[bool]]:
        until = time.monotonic() + self.lease * TRUSTED
        values = {"id": host, "address": self.address, "lease": self.lease}
        rows = await self._connection.run(sql, values)
        if sql is _JOIN or (rows and self.id == host):
            if self._deadline:
                self._deadline.cancel()
            self._id = host
            self._until = until
            self._deadline = asyncio.get_running_loop().call_later(
                until - time.monotonic(), self._lapse, context=Context()
            )
        return rows

    def _lapse(self, *, expected: bool = False) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._id = self._deadline = None
            if not expected:
                logger.warning("This host's lease ran out, so it gives up its sessions")
            for call in self.on_lapse:
                call()
