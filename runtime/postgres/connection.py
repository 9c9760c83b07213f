"""One connection to the database, which comes back after a failure and never waits for long.

Every statement is its own transaction. So a host that freezes holds no lock in the database.
"""

from __future__ import annotations

import asyncio
import math
import os
import re
import select
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from callboard.actors.mailbox import to_completion
from callboard.messages.errors import CallboardError, harness_closed

CONNECT_TIMEOUT = 5
PAUSE = 0.25  # seconds after a failure to connect, in which every statement fails at once

_DEFAULTS = {
    "application_name": "callboard",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "5",
}
_SETTINGS = """
SELECT set_config('default_transaction_isolation', 'read committed', false),
       set_config('jit', 'off', false),
       set_config('synchronous_commit', replace(waits, 'off', 'on'), false)
FROM current_setting('synchronous_commit') AS waits
"""
# With a bare @ or / in its password, libpq would take a piece of it for the host, and print that.
_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@]*")


def parse(url: object) -> dict[str, Any]:
    """No error here quotes the URL, or libpq's own message, which does."""
    if isinstance(url, str) and _URL.fullmatch(url := url.strip()):
        with suppress(psycopg.Error, ValueError):
            return {**_DEFAULTS, **conninfo_to_dict(url), "client_encoding": "UTF8"}
    raise CallboardError(
        "store.invalid_url",
        "The store's URL is not valid. Write it as postgresql://user:password@host:5432/database, "
        "with only libpq's parameters, and percent-encode any @, / or % in the password.",
    )


class Connection:
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self.users = 0
        self._options = options
        self._timeout = timeout
        self._open: psycopg.AsyncConnection[Any] | None = None
        self._turn = asyncio.Lock()
        self._failure: tuple[float, BaseException] = (-math.inf, Exception())
        self._closed = False

    async def run(self, sql: str, values: Mapping[str, Any] | None = None) -> list[Any]:
        """Return the rows. A statement that has begun is seen to its end, even if cancelled."""
        self.users += 1
        try:
            async with self._turn:
                return await to_completion(self._run(sql, values))
        finally:
            self.users -= 1

    async def listen(self, *channels: str) -> AsyncIterator[str]:
        """Yield each channel as soon as it is listened to, and whenever it is notified."""
        await self.run("".join(f"LISTEN {channel};" for channel in channels))
        assert self._open
        for channel in channels:
            yield channel
        try:
            async for notice in self._open.notifies():
                yield notice.channel
        except psycopg.Error as error:
            raise self._unavailable(error) from None

    async def close(self) -> None:
        self._closed = True
        self.cut()
        async with self._turn:
            await self._drop()

    def cut(self) -> None:
        """End the statement under way. A cancellation would wait for a server that is silent."""
        if self._open and self._turn.locked():
            self._failure = asyncio.get_running_loop().time(), TimeoutError()
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(self._open.fileno())) as end,
            ):
                end.shutdown(socket.SHUT_RDWR)

    async def _run(self, sql: str, values: Mapping[str, Any] | None) -> list[Any]:
        loop = asyncio.get_running_loop()
        if self._closed:
            raise harness_closed()
        if loop.time() < self._failure[0] + PAUSE:
            raise self._unavailable(self._failure[1])
        if self._open and self._was_hung_up():
            await self._drop()
        deadline = loop.call_later(self._timeout, self.cut)
        try:
            cursor = await (self._open or await self._connect()).execute(sql.encode(), values)
            return await cursor.fetchall() if cursor.rownumber is not None else []
        except (psycopg.Error, TimeoutError) as error:
            if self._open is None:
                self._failure = loop.time(), error
            if self._open and self._open.closed:
                await self._drop()
            raise self._unavailable(error) from None
        finally:
            deadline.cancel()

    async def _connect(self) -> psycopg.AsyncConnection[Any]:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            self._open = await psycopg.AsyncConnection.connect(autocommit=True, **self._options)
        try:
            await self._open.execute(_SETTINGS)
        except psycopg.Error:
            await self._drop()
            raise
        return self._open

    def _was_hung_up(self) -> bool:
        """An idle connection has nothing to read, unless the server has restarted."""
        assert self._open
        if self._open.closed:
            return True
        waiting = select.poll()
        waiting.register(self._open.fileno(), select.POLLIN)
        return bool(waiting.poll(0))

    async def _drop(self) -> None:
        if connection := self._open:
            self._open = None
            await connection.close()

    def _unavailable(self, error: BaseException) -> CallboardError:
        why = " ".join(str(error).partition("\n")[0].split()).rstrip(".") or "it did not answer"
        if password := self._options.get("password"):
            why = why.replace(password, "***")
        return CallboardError("store.unavailable", f"Cannot use PostgreSQL: {why}.", retryable=True)
