"""The socket, and uvicorn on it, with none of uvicorn's signal handlers or logging setup."""

from __future__ import annotations

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from callboard.server.limits import ServerLimits

T = TypeVar("T")

CLOSE_GRACE = 2.0  # seconds for the last replies to leave
_SPARE_SOCKETS = 1_024  # for short requests, beyond `max_connections`


async def listen_with_port_retry(
    listen: Callable[[str, int], Awaitable[T]], *, host: str, port: int, max_retries: int = 100
) -> T:
    """Return `await listen(host, port)`, trying the next port for as long as one is in use."""
    last = port and min(port + max_retries, 65_535)
    while True:
        try:
            return await listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port >= last:
                raise
        port += 1


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        pass


async def _run_on(
    transport: asyncio.Transport, app: Any, scope: Any, receive: Any, send: Any
) -> None:
    """uvicorn learns of a failed write a step later. Until then, asyncio warns of each new one."""

    async def send_if_there(message: Any) -> None:
        if transport.is_closing():
            await asyncio.sleep(0)
        await send(message)

    await app(scope, receive, send_if_there)


class _Http(H11Protocol):
    def __init__(self, stall_timeout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.access_log = False  # it has each query, where a client may have put its token
        self._stall_timeout = stall_timeout

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app = partial(_run_on, transport, self.app)
        self._expect_request()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._expect_request()

    def _expect_request(self) -> None:
        """uvicorn waits for ever for a request's head, and counts the socket against its limit."""
        is_idle = self in self.connections and (not self.cycle or self.cycle.response_complete)
        if is_idle and not self.timeout_keep_alive_task:
            self.timeout_keep_alive_task = self.loop.call_later(
                self._stall_timeout, self.timeout_keep_alive_handler
            )


class _WebSocket(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Below a warning, its logs have the handshake's query and headers.
        self.logger = self.conn.logger = _WARNINGS
        self.conn.debug = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app = partial(_run_on, transport, self.app)

    def shutdown(self) -> None:
        if not self.transport.is_closing():  # uvicorn would fail on a second Close frame
            super().shutdown()


_WARNINGS = logging.Logger("uvicorn.error", logging.WARNING)
_WARNINGS.parent = logging.getLogger("uvicorn.error")


class Listener:
    def __init__(self, app: Callable[..., Awaitable[None]], limits: ServerLimits) -> None:
        self._limits = limits
        self._server = uvicorn.Server(
            _Config(
                app,
                interface="asgi3",
                http=partial(_Http, limits.stall_timeout),  # type: ignore[arg-type]
                ws=_WebSocket,
                ws_max_size=limits.max_body_bytes,
                ws_ping_timeout=None,  # the heartbeat finds a stalled client
                ws_per_message_deflate=False,
                lifespan="off",
                proxy_headers=False,
                server_header=False,
                limit_concurrency=limits.max_connections + _SPARE_SOCKETS,
            )
        )
        self._ticking: asyncio.Task[None] | None = None

    async def listen(self, host: str, port: int) -> int:
        """Return the port that is bound."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listening = socket.create_server((host, port), family=family)
        if timeout := getattr(socket, "TCP_USER_TIMEOUT", None):
            # Else a socket that is closed with data unread stays for as long as its peer likes.
            milliseconds = min(1_000 * (self._limits.stall_timeout + 30), 2**31 - 1)
            listening.setsockopt(socket.IPPROTO_TCP, timeout, int(milliseconds))
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = self._server.config
        config.load()
        self._server.lifespan = config.lifespan_class(config)
        await self._server.startup([listening])
        self._ticking = asyncio.create_task(self._server.main_loop())
        bound: int = listening.getsockname()[1]
        return bound

    async def close(self) -> None:
        if not self._ticking:
            return
        self._ticking.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_GRACE):
                await self._server.shutdown()
        state = self._server.server_state
        for connection in list(state.connections):
            connection.transport.abort()
        _, stuck = await asyncio.wait([self._ticking, *state.tasks], timeout=CLOSE_GRACE)
        for task in stuck:
            task.cancel()
