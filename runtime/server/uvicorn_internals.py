"""All that depends on undocumented parts of uvicorn, whose version is capped for that reason.

Each class says what uvicorn's configuration cannot do. Check them when the cap is raised.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from callboard.server.limits import MAX_HEAD_BYTES

_INVALID = f"The request is not valid HTTP, or its head is over {MAX_HEAD_BYTES:,} bytes."
_WARNINGS = logging.Logger("uvicorn.error", logging.WARNING)
_WARNINGS.parent = logging.getLogger("uvicorn.error")


class EmbeddedServer(uvicorn.Server):
    """`serve()` would take over the host's signals, and leave stalled connections open."""

    _main_loop: asyncio.Task[None] | None = None

    async def start(self, listening: socket.socket) -> None:
        self.config.load()
        self.lifespan = self.config.lifespan_class(self.config)
        await self.startup([listening])
        self._main_loop = asyncio.create_task(self.main_loop())

    async def stop(self, grace: float) -> None:
        """Give connections `grace` seconds to end, and then their tasks as long again."""
        if not self._main_loop:
            return
        self._main_loop.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self.shutdown()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        _, stuck = await asyncio.wait([self._main_loop, *self.server_state.tasks], timeout=grace)
        for task in stuck:
            task.cancel()


class HttpProtocol(HttpToolsProtocol):
    """Adds the guards that uvicorn lacks on httptools.

    - A request's head has a deadline, since an idle socket takes a slot.
    - The head has a size limit and one Host. Trailers cannot add to it.
    - A pipelined request is not read: the connection closes after the reply to the one before.
      uvicorn would queue any number, and tell only the last that the client has gone.
    - An offer of another protocol, as Java's client makes of h2c, does not lose the body.
    - A client of HTTP/1.0, as many proxies are, gets a stream without chunks.
    """

    def __init__(self, stall_timeout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A query may hold a token. Config(access_log=False) would mute the host's own uvicorn too.
        self.access_log = False
        self._stall_timeout = stall_timeout
        self._held = 0  # bytes that have come since the parser last finished a head or gave a body
        self._is_in_head = self._is_pipelined = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app = partial(_run_app, transport, self.app)
        self._expect_request()

    def data_received(self, data: bytes) -> None:
        if self._is_pipelined:
            return
        self._unset_keepalive_if_required()
        self._held += len(data)
        try:
            while data:
                data = self._parse(data)
            if self._held > MAX_HEAD_BYTES:
                raise httptools.HttpParserError
        except httptools.HttpParserError:
            if not self._is_pipelined:
                self.logger.warning(_INVALID)
                self.send_400_response(_INVALID)
        self._expect_request()

    def _parse(self, data: bytes) -> bytes:
        """Returns what must be parsed next."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self._should_upgrade():
                return self._without_upgrade() + data[upgrade.args[0] :]
            self.handle_websocket_upgrade()
            del self.parser  # or the two would wait for the garbage collector
        return b""

    def _without_upgrade(self) -> bytes:
        """The head again, for a new parser, since the old one has taken the request as ended."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    # The parser calls these. Whatever they raise stops it with an HttpParserError.

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self._is_pipelined, self.cycle.keep_alive = True, False
            raise httptools.HttpParserError
        self._is_in_head = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._held, self._is_in_head = 0, False
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        hosts = [name for name, _ in self.headers].count(b"host")
        lacks_host = not hosts and self.parser.get_http_version() != "1.0"
        is_tunnel = self.parser.get_method() == b"CONNECT"
        if size > MAX_HEAD_BYTES or hosts > 1 or lacks_host or is_tunnel:
            raise httptools.HttpParserError
        if not self.parser.should_upgrade() or self._should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if cycle.scope["http_version"] == "1.0":
            app = partial(_run_without_chunks, cycle, app)
        super()._start_asgi_task(cycle, app)

    def _expect_request(self) -> None:
        is_idle = self in self.connections and (not self.cycle or self.cycle.response_complete)
        if is_idle and not self.timeout_keep_alive_task:
            self.timeout_keep_alive_task = self.loop.call_later(
                self._stall_timeout, self.timeout_keep_alive_handler
            )


class WebSocketProtocol(WebSocketsSansIOProtocol):
    """Logs only warnings, since the lower levels show the handshake's query and headers.

    Config(log_level=...) would set the level for the host's own uvicorn too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.logger = self.conn.logger = _WARNINGS
        self.conn.debug = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app = partial(_run_app, transport, self.app)

    def shutdown(self) -> None:
        if not self.transport.is_closing():  # uvicorn would fail on a second Close frame
            super().shutdown()


async def _run_app(
    transport: asyncio.Transport, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """uvicorn learns of a failed write a loop step later. Until then, asyncio warns of each."""

    async def yield_then_send(message: Any) -> None:
        await asyncio.sleep(0)
        await send(message)

    def send_with_care(message: Any) -> Any:
        return yield_then_send(message) if transport.is_closing() else send(message)

    await app(scope, receive, send_with_care)


async def _run_without_chunks(
    cycle: RequestResponseCycle, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """The reply ends with its connection. uvicorn wants a length, so it is given one that fits."""

    def send_with_length(message: Any) -> Any:
        is_last = not message.get("more_body")
        cycle.expected_content_length = len(message.get("body", b"")) if is_last else sys.maxsize
        return send(message)

    cycle.chunked_encoding = False
    await app(scope, receive, send_with_length)
