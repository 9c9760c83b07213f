"""The `mcp` package's HTTP transports, with the sign-in, and a bound on every response."""

from __future__ import annotations

import os
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import httpx2
from attrs import frozen
from mcp.client.oauth import Challenge
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from callboard.mcp.config import Server
from callboard.mcp.oauth import FOLDER, Login
from callboard.threads.shared_reads import SharedReads

# The package would hide these statuses. It needs the others, to tell a server's protocol.
_REFUSALS = (401, 403, 429, 502, 503, 504)
_UNPROXIED = ("all://localhost", "all://127.0.0.1", "all://[::1]")
_COMPRESSIONS = frozenset(("gzip", "deflate", "br", "zstd"))


class Refused(httpx2.RequestError):
    """Fails one request, and leaves the others alone."""


class Unauthorized(Refused):
    """A sign-in may help."""


@frozen
class Logins:
    """Where the Harness's tokens are. Only a connection to one of its own servers gets this."""

    home: Path
    reads: SharedReads

    async def exist(self) -> bool:
        """Opening the store would create it, and add a read to every request."""
        return await self.reads.run(os.path.isdir, self.home / FOLDER)


@cache
def prepare() -> ssl.SSLContext:
    """Load the certificates, and what httpx2 imports for its first client. This blocks."""
    context = httpx2.create_ssl_context()
    httpx2.AsyncHTTPTransport(verify=context)
    return context


class Endpoint:
    def __init__(
        self, server: Server, max_bytes: int, logins: Logins | None, on_end: Callable[[], None]
    ) -> None:
        self.may_be_sse = False  # it refused the last POST, as a server of the older kind does
        self._server = server
        self._max_bytes = max_bytes
        self._logins = logins if server.can_sign_in else None
        self._on_end = on_end

    @asynccontextmanager
    async def streamable(self) -> AsyncIterator[tuple[Any, Any]]:
        async with (
            await self._client(is_sse=False) as client,
            streamable_http_client(
                self._server.url,
                http_client=client,
                max_sse_event_size=self._max_bytes,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def sse(self) -> AsyncIterator[tuple[Any, Any]]:
        client = await self._client(is_sse=True)
        async with sse_client(
            self._server.url,
            httpx_client_factory=lambda headers=None, timeout=None, auth=None: client,
            max_sse_event_size=self._max_bytes,
        ) as streams:
            yield streams

    async def _client(self, *, is_sse: bool) -> httpx2.AsyncClient:
        async def inspect(response: httpx2.Response) -> None:
            if client.auth is None or not Challenge.from_response(response, self._server.url):
                if response.status_code == 401 and self._logins:  # the user may yet sign in
                    client.auth = await Login(self._logins.home, self._server, prepare()).auth()
                self._check(response, is_sse)
            self._bound(response, is_sse)

        auth = None
        if (logins := self._logins) and await logins.exist():
            auth = await Login(logins.home, self._server, prepare()).auth()
        headers = httpx2.Headers(self._server.headers)
        headers["accept-encoding"] = "identity"  # the bound is on the bytes that arrive
        client = httpx2.AsyncClient(
            auth=auth,
            headers=headers,
            verify=prepare(),
            mounts=dict.fromkeys(_UNPROXIED),
            timeout=None,  # McpClient has the deadlines
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"response": [inspect]},
        )
        return client

    def _check(self, response: httpx2.Response, is_sse: bool) -> None:
        status, is_post = response.status_code, response.request.method == "POST"
        if is_post:
            self.may_be_sse = status in (400, 404, 405)
        if status in _REFUSALS or (is_sse and response.is_error):
            if is_sse and is_post:  # the package sends nothing more, and tells no caller
                self._on_end()
            kind = Unauthorized if status == 401 and self._logins else Refused
            raise kind(f"it answered HTTP {status}")

    def _bound(self, response: httpx2.Response, is_sse: bool) -> None:
        encodings = response.headers.get_list("content-encoding", split_commas=True)
        if _COMPRESSIONS.intersection(map(str.lower, encodings)):
            raise Refused("it compressed its answer, though it was asked not to")
        events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        streamed = ("GET",) if is_sse else ("GET", "POST")
        # The package reads any other answer whole, whatever its type.
        if not (events and response.is_success and response.request.method in streamed):
            response.stream = _Capped(response.stream, self._max_bytes)
        elif is_sse:
            response.stream = _Watched(response.stream, self._on_end)


class _Watched(httpx2.AsyncByteStream):
    """An HTTP+SSE session ends with its stream."""

    def __init__(self, stream: httpx2.AsyncByteStream, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._on_end = on_end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with suppress(httpx2.TransportError):  # for which the package would log a traceback
            async for chunk in self._stream:
                yield chunk

    async def aclose(self) -> None:
        self._on_end()
        await self._stream.aclose()


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > self._max_bytes:
                raise Refused(f"its answer is larger than {self._max_bytes:,} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
