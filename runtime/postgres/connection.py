"""One connection to the database, which comes back after a failure and never waits for long.

Every transaction is sent whole. So a host that freezes holds no lock in the database.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from psycopg.errors import ReadOnlySqlTransaction

from callboard.actors.mailbox import to_completion
from callboard.messages.errors import CallboardError, harness_closed
from callboard.postgres.database import Database, reason_for
from callboard.postgres.wire import Wire

PAUSE = 0.25  # seconds after a failure to connect, in which every statement fails at once


class Connection:
    def __init__(self, database: Database, timeout: float) -> None:
        self.users = 0
        self.database = database
        self.came_back_at = -math.inf  # when it last connected again, by `time.monotonic`
        self._timeout = timeout
        self._wire: Wire | None = None
        self._lock = asyncio.Lock()
        self._current_timeout: asyncio.Timeout | None = None
        self._paused_until = -math.inf
        self._pause_reason = ""
        self._closed = self._must_leave = self._has_connected = False
        database.on_leave.append(self._leave)

    async def run(
        self,
        sql: str | Sequence[str],
        values: Mapping[str, Any] | None = None,
        *,
        seconds: float | None = None,
    ) -> list[Any]:
        """Run one transaction, and return the rows of its last statement.

        One that has begun runs to its end, even if the caller is cancelled. `seconds` replaces
        the connection's timeout.
        """
        statements = [sql] if isinstance(sql, str) else sql
        self.users += 1
        try:
            async with self._lock:
                return await to_completion(self._run(statements, values, seconds or self._timeout))
        finally:
            self.users -= 1

    async def listen(self, channels: Sequence[str], heard: Callable[[str], None]) -> None:
        """Report each channel as soon as it is listened to, and whenever it is notified.

        It returns only if it finds a pooler, whose other clients would get the notifications.
        """
        async with self._lock, self._in_use() as wire:
            if not wire.is_pooled:
                async with asyncio.timeout(self._timeout):
                    await wire.run([f"LISTEN {channel}" for channel in channels])
                while True:
                    for channel in channels:
                        heard(channel)
                    channels = await wire.notified()
            self._drop()

    async def close(self) -> None:
        self._closed = True
        self.cut()
        async with self._lock:
            self._drop()

    def cut(self) -> None:
        """Fail the statement under way, and those that wait for it."""
        if self._lock.locked():
            self._pause(reason_for(TimeoutError()))
        if self._current_timeout and not self._current_timeout.expired():
            self._current_timeout.reschedule(asyncio.get_running_loop().time())

    async def _run(
        self, sql: Sequence[str], values: Mapping[str, Any] | None, seconds: float
    ) -> list[Any]:
        async with self._in_use() as wire, asyncio.timeout(seconds):
            return await wire.run(sql, values)

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[Wire]:
        if self._closed:
            raise harness_closed()
        if asyncio.get_running_loop().time() < self._paused_until:
            raise self._unavailable(self._pause_reason)
        try:
            async with asyncio.timeout(None) as self._current_timeout:
                if self._wire and (self._must_leave or self._wire.has_input()):  # it hung up
                    self._drop()
                if not self._wire:
                    self._wire = await self.database.connect()
                    if self._has_connected:
                        self.came_back_at = time.monotonic()
                    self._has_connected = True
                yield self._wire
            return
        except (psycopg.Error, TimeoutError) as error:
            reason = reason_for(error)
            # If the answer is there, it was this host that stalled.
            if not self._wire or (isinstance(error, TimeoutError) and not self._wire.has_input()):
                self._pause(reason)
            self._drop()
            if isinstance(error, ReadOnlySqlTransaction):
                self.database.leave()
        except BaseException:
            self._drop()
            raise
        finally:
            self._current_timeout = None
        raise self._unavailable(reason)  # out here, it does not carry an error that quotes the URL

    def _leave(self) -> None:
        if self._wire:
            self._must_leave = True
            self.cut()

    def _pause(self, reason: str) -> None:
        self._paused_until = asyncio.get_running_loop().time() + PAUSE
        self._pause_reason = reason

    def _drop(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None
        self._must_leave = False

    def _unavailable(self, reason: str) -> CallboardError:
        text = f"Cannot use PostgreSQL: {self.database.url.hidden_in(reason)}."
        return CallboardError("store.unavailable", text, retryable=True)
