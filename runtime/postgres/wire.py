"""One open libpq connection, which is safe through a pooler in any mode.

Through a pooler, each transaction may run on another server connection, which other clients use
too. So nothing is left there or expected there: each transaction brings its own settings, and no
statement is prepared.

psycopg's cursors cannot do that. They number prepared statements, so that one client's name means
another's statement, and they return to the event loop in the middle of a pipeline, where a host
that stalled would hold its locks. Here a whole transaction is handed to libpq in one go.
"""

from __future__ import annotations

import asyncio
import functools
import hashlib
import os
import re
import select
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import PyFormat, Transformer
from psycopg.conninfo import make_conninfo
from psycopg.errors import ReadOnlySqlTransaction
from psycopg.pq.abc import PGresult

from callboard.messages.json_safe import to_json

Statement = tuple[str, Mapping[str, Any] | None]

_BEGIN: Statement = "BEGIN ISOLATION LEVEL READ COMMITTED", None
_COMMIT: Statement = "COMMIT", None
_THEIR_SETTINGS = "SELECT set_config(key, value, true) FROM json_each_text(%(settings)s::json)"
_OUR_SETTINGS = """
SELECT set_config('default_transaction_isolation', 'read committed', %(local)s),
       set_config('jit', 'off', %(local)s),
       set_config('synchronous_commit', replace(waits, 'off', 'on'), %(local)s)
FROM current_setting('synchronous_commit') AS waits
"""


class Wire:
    """After any error or cancellation, it can only be closed."""

    def __init__(self, parameters: Mapping[str, str]) -> None:
        self.is_pooled = True  # until it is known not to be
        self._libpq = pq.PGconn.connect_start(make_conninfo("", **parameters).encode())
        self._opening = [_BEGIN]
        self._prepared: set[bytes] = set()
        self._adapter = Transformer()

    async def connect(self) -> None:
        step: int = pq.PollingStatus.WRITING
        while step != pq.PollingStatus.OK:
            if step == pq.PollingStatus.FAILED or self._libpq.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError(self._libpq.error_message.decode(errors="replace"))
            reading = step == pq.PollingStatus.READING
            await self._ready(read=reading, write=not reading)
            step = self._libpq.connect_poll()
        self._libpq.nonblocking = 1
        self._libpq.enter_pipeline_mode()

    async def is_direct(self) -> bool:
        """A pooler makes up the process id that it gives a client, to route its cancellations."""
        [(pid,)] = await self.run(["SELECT pg_backend_pid()"])
        return bool(pid == self._libpq.backend_pid)

    def own_port(self) -> int | None:
        """None for a Unix socket."""
        with socket.socket(fileno=os.dup(self._libpq.socket)) as same:
            return None if same.family == socket.AF_UNIX else int(same.getsockname()[1])

    async def set_up_direct(self) -> None:
        self.is_pooled = False
        await self.run([_OUR_SETTINGS], {"local": False})

    def set_up_pooled(self, settings: Mapping[str, str]) -> None:
        if settings:
            self._opening.append((_THEIR_SETTINGS, {"settings": to_json(settings).decode()}))
        self._opening.append((_OUR_SETTINGS, {"local": True}))

    async def run(self, sql: Sequence[str], values: Mapping[str, Any] | None = None) -> list[Any]:
        """Run these as one transaction, in one round trip. Return the rows of the last."""
        statements: list[Statement] = [(each, values) for each in sql]
        if self.is_pooled:
            statements = [*self._opening, *statements, _COMMIT]
        for statement in statements:
            self._send(*statement)
        self._libpq.pipeline_sync()
        result = (await self._results())[-2 if self.is_pooled else -1]
        self._notified()  # another client may have left a pooled connection listening
        self._adapter.set_pgresult(result)
        rows = self._adapter.load_rows(0, result.ntuples, tuple)
        self._adapter.set_pgresult(None)  # or an idle connection would keep it
        return rows

    async def notified(self) -> list[str]:
        """Wait for the server to say something. Return the channels that it named."""
        await self._ready(read=True, write=False)
        self._libpq.consume_input()
        return self._notified()

    def has_input(self) -> bool:
        """An idle connection has nothing to read, unless the server has restarted."""
        waiting = select.poll()
        waiting.register(self._libpq.socket, select.POLLIN)
        return bool(waiting.poll(0))

    def close(self) -> None:
        self._libpq.finish()

    def _send(self, sql: str, values: Mapping[str, Any] | None) -> None:
        if values is None:
            self._libpq.send_query_params(sql.encode(), None)
            return
        command, names, formats = _numbered(sql)
        dumper = self._adapter
        dumped = dumper.dump_sequence([values[name] for name in names], formats)
        if self.is_pooled:
            self._libpq.send_query_params(command, dumped, dumper.types, dumper.formats)
            return
        name = _name(command, dumper.types)
        if name not in self._prepared:
            self._libpq.send_prepare(name, command, dumper.types)
            self._prepared.add(name)
        self._libpq.send_query_prepared(name, dumped, dumper.formats)

    async def _results(self) -> list[PGresult]:
        results: list[PGresult] = []
        while True:
            while (unsent := self._libpq.flush()) or self._libpq.is_busy():
                await self._ready(read=True, write=bool(unsent))
                self._libpq.consume_input()
            if (result := self._libpq.get_result()) is None:  # between two statements
                if self._libpq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                raise _error(result)
            else:
                results.append(result)

    def _notified(self) -> list[str]:
        return [notice.relname.decode() for notice in iter(self._libpq.notifies, None)]

    async def _ready(self, *, read: bool, write: bool) -> None:
        """libpq may close or change its socket in any call, so it is watched only between calls."""
        loop = asyncio.get_running_loop()
        fd = self._libpq.socket
        ready = asyncio.Event()
        if read:
            loop.add_reader(fd, ready.set)
        if write:
            loop.add_writer(fd, ready.set)
        try:
            await ready.wait()
        finally:
            if read:
                loop.remove_reader(fd)
            if write:
                loop.remove_writer(fd)


@functools.cache
def _numbered(sql: str) -> tuple[bytes, list[str], list[PyFormat]]:
    """Turn each %(name)s, or %(name)b for binary, into libpq's $1, $2 and so on."""
    formats = dict(re.findall(r"%\((\w+)\)([sb])", sql))
    numbers = {name: f"${number}" for number, name in enumerate(formats, 1)}
    command = re.sub(r"(%\(\w+\))b", r"\1s", sql) % numbers
    return command.encode(), list(formats), [PyFormat(each) for each in formats.values()]


@functools.cache
def _name(command: bytes, types: tuple[int, ...] | None) -> bytes:
    """From its content, so that it is no other statement even if a pooler went unnoticed."""
    return hashlib.sha224(command + repr(types).encode()).hexdigest().encode()


def _error(result: PGresult) -> psycopg.Error:
    text = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    is_read_only = result.error_field(pq.DiagnosticField.SQLSTATE) == b"25006"
    kind = ReadOnlySqlTransaction if is_read_only else psycopg.DatabaseError
    return kind(text.decode(errors="replace"))
