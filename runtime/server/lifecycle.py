"""A server from start to close: lock, token, socket, and the order in which they end."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import Context
from logging import Logger
from pathlib import Path
from typing import Any, Self

from callboard.actors.mailbox import to_completion
from callboard.api.harness import Harness
from callboard.messages.checks import StrPath, checked_flag, checked_seconds
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.server.access import TokenAuth
from callboard.server.app import build, names_in, token_for
from callboard.server.gate import Hosts
from callboard.server.limits import ServerLimits
from callboard.server.listener import Listener, listen_with_port_retry
from callboard.server.services import Services, assemble
from callboard.storage.server_files import LOCK_NAME, LockHolder, ServerLock

_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}  # for each wildcard


class Server:
    """A running server. Get it from `start_server`."""

    address: str
    token: str
    services: Services

    def __init__(self, drain: float, held: AsyncExitStack) -> None:
        self._drain = drain
        self._held = held
        self._closing: asyncio.Task[None] | None = None
        self._closed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def request_shutdown(self, reason: str, /) -> None:
        """Begin to close, and return at once."""
        if not self._closing:
            self.services.log.info("Shutting down (%s)", reason)
            self._closing = asyncio.create_task(self._close(), context=Context())

    async def close(self) -> None:
        """Close the Harness, the connections and the lock. It completes even if cancelled."""
        await self.request_shutdown("close")
        assert self._closing
        await to_completion(self._closing)

    async def wait_closed(self) -> None:
        """Wait until the server has closed, whoever closes it."""
        await self._closed.wait()

    async def _close(self) -> None:
        """The Harness goes first, so that clients see their turns end."""
        try:
            async with self._held:
                await self.services.harness.close(drain=self._drain)
                await self.services.monitor.stopped()
        finally:
            self._closed.set()


async def start_server(
    harness: Harness,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    lock_path: StrPath | None = None,
    token: str | None = None,
    default_agent: str | None = None,
    client_tools: bool = False,
    web_assets_dir: StrPath | None = None,
    work_roots: Sequence[StrPath] | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    limits: ServerLimits | None = None,
    drain: float = 0,
    logger: Logger | None = None,
    services: Mapping[str, Any] | None = None,
) -> Server:
    """Serve a Harness on the running loop, and start it if need be. The server then owns it.

    If this raises, the Harness is left open.
    """
    if not (type(port) is int and 0 <= port <= 65_535):
        raise invalid_argument(f"port must be from 0 to 65535, not {port!r}.")
    held = AsyncExitStack()
    server = Server(checked_seconds("drain", drain), held)
    names = ["localhost", host.lower(), *names_in(allowed_hosts)]
    hosts = Hosts(names=names, any_address=host in _LOOPBACK)
    try:
        async with AsyncExitStack() as taken:
            lock = ServerLock(Path(lock_path or harness.home_dir / LOCK_NAME))
            taken.callback(lock.release)
            server.token = token_for(harness, token)
            own = {
                "harness": harness,
                "log": logger,
                "shutdown": server,
                "default_agent": default_agent,
                "client_tools": checked_flag("client_tools", client_tools),
            }
            given = {**own, "auth": TokenAuth(server.token), **(services or {})}
            server.services = parts = assemble(given, work_roots, limits)
            listener = Listener(build(parts, web_assets_dir, hosts, allowed_origins), parts.limits)
            taken.push_async_callback(listener.close)
            await parts.harness.start()
            await parts.host.config(None, {}, agent=parts.default_agent)  # which must exist
            bound = await listen_with_port_retry(listener.listen, host=host, port=port)
            name = _LOOPBACK.get(host, host)
            server.address = f"http://[{name}]:{bound}" if ":" in name else f"http://{name}:{bound}"
            lock.write(
                LockHolder(pid=os.getpid(), host=host, port=port and bound, address=server.address)
            )
            held.push_async_exit(taken.pop_all())
    except OSError as error:
        raise CallboardError(
            "server.start_failed", f"Cannot serve on {host}:{port}: {error}"
        ) from error
    parts.monitor.start()
    parts.log.info("Listening on %s", server.address)
    return server
