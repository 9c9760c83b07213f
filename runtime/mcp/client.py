"""One client of the `mcp` package, from its connection to its end, with a deadline on each step."""

from __future__ import annotations

import asyncio
import math
import shlex
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import mcp
from mcp.client import Transport
from mcp.client.oauth import AuthorizationRequiredError, OAuthError

from callboard.mcp import http, listing
from callboard.mcp.asking import Caller, Users
from callboard.mcp.calls import Calls
from callboard.mcp.changes import Changes
from callboard.mcp.config import Server
from callboard.mcp.listing import Listing
from callboard.mcp.stdio import Program
from callboard.messages.errors import CallboardError, ToolError, describe, out_of_descriptors
from callboard.process.watchdog import Watchdog

T = TypeVar("T")

MAX_MESSAGE_BYTES = 16 * 2**20
CHECK_SECONDS = 5.0


class NotSent(ToolError):
    """The server is known not to have taken the call."""


class McpClient:
    """It connects once. An McpConnection makes a new one for each attempt."""

    def __init__(
        self,
        name: str,
        server: Server,
        watchdog: Watchdog,
        logins: http.Logins | None,
        users: Users,
    ) -> None:
        self._name = name
        self._server = server
        self._watchdog = watchdog
        self._scope: anyio.CancelScope | None = None  # only a task can make one
        self._client: mcp.Client | None = None
        self._program: Program | None = None
        self._closing = asyncio.Event()
        self._endpoint = http.Endpoint(server, MAX_MESSAGE_BYTES, logins, self._closing.set)
        self._calls = Calls(name, server, users)
        self._users = users
        self._changes = Changes()
        self._closes_when_idle = False

    async def run(self, on_listing: Callable[[Listing], None]) -> None:
        """Connect, and return when closed. anyio needs one task to enter and leave the scopes."""
        if self._closing.is_set():
            return
        with anyio.move_on_after(self._server.connect_seconds) as self._scope:
            if self._server.command:
                await self._run_program(on_listing)
            else:
                await self._run_http(on_listing)
        if self._client is None:
            raise TimeoutError(f"it did not answer in {self._server.connect_seconds:g} s")

    async def list_again(self) -> Listing:
        assert self._client
        async with asyncio.timeout(min(CHECK_SECONDS, self._server.call_seconds)):
            return await listing.of(self._client, self._server)

    async def request(self, send: Callable[[mcp.Client], Awaitable[T]], caller: Caller) -> T:
        if self._client is None or self._closing.is_set():
            raise NotSent(f"MCP server {self._name} has gone. The call did not run.")
        seconds = self._server.call_seconds
        try:
            async with self._calls.running(caller):
                result = await send(self._client)
        except mcp.SessionNotFoundError:
            raise NotSent(f"MCP server {self._name} forgets its sessions.") from None
        except Exception as error:
            timed_out = isinstance(error, TimeoutError)
            why = f"it did not answer in {seconds:g} s" if timed_out else self._reason(error)
            text = f"The call to MCP server {self._name} failed: {why}. It may have run."
            raise ToolError(text) from None
        finally:
            if self._closes_when_idle:
                self.close_when_idle()
        await self._changes.catch_up(CHECK_SECONDS)
        return result

    def close_when_idle(self) -> None:
        """Let the calls in flight end first: the server may only be busy with them."""
        self._closes_when_idle = True
        if not self._calls:
            self.close()

    def close(self) -> None:
        self._closing.set()
        if self._scope and self._client is None:
            self._scope.cancel()

    def unavailable(self, error: BaseException | None) -> CallboardError:
        text = f"MCP server {self._name} is not available: {self._reason(error)}."
        if self._program and (errors := self._program.errors):
            text += f" Its last output:\n{self._server.redact(errors)}"
        return CallboardError("mcp.unavailable", text, retryable=True)

    async def _run_program(self, on_listing: Callable[[Listing], None]) -> None:
        def start() -> Transport:
            self._closing.clear()
            self._program = Program(self._server, MAX_MESSAGE_BYTES, self._closing.set)
            return self._program.run(self._watchdog)

        try:
            await self._stay_connected(start(), "auto", on_listing)
        except* mcp.ConnectionClosedError:
            if self._client:
                raise
            # Some older servers exit if the first request is not `initialize`.
            await self._stay_connected(start(), "legacy", on_listing)

    async def _run_http(self, on_listing: Callable[[Listing], None]) -> None:
        if self._server.type != "sse":
            try:
                return await self._stay_connected(self._endpoint.streamable(), "auto", on_listing)
            except Exception:
                if self._client or not self._endpoint.may_be_sse:
                    raise
        return await self._stay_connected(self._endpoint.sse(), "legacy", on_listing)

    async def _stay_connected(
        self, transport: Transport, mode: str, on_listing: Callable[[Listing], None]
    ) -> None:
        async def list_again() -> None:
            async with asyncio.timeout(self._server.connect_seconds):
                on_listing(await listing.of(client, self._server, is_awaited=False))

        assert self._scope
        client = mcp.Client(
            transport,
            mode=mode,
            cache=None,
            validate_tool_results=False,
            elicitation_callback=self._calls.elicit,
            message_handler=self._changes.on_message,
        )
        async with client, anyio.create_task_group() as group:
            first = await listing.of(client, self._server)
            has_one_stream = bool(self._program) or mode == "legacy"
            if has_one_stream and client.protocol_version < "2026" and _speaks_of_asking(first):
                self._users.asks_blindly = True
            self._client = client
            self._scope.deadline = math.inf
            on_listing(first)
            if first.prompts is None:
                self._changes.list_soon()
            group.start_soon(self._changes.follow, list_again)
            group.start_soon(self._changes.subscribe, client)
            await self._closing.wait()
            # No request may outlast its reader. The transports shield their own shutdown.
            self._scope.cancel()

    def _reason(self, error: BaseException | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error is None or isinstance(error, mcp.ConnectionClosedError):
            if self._program:
                return self._program.ending
            error = (error and error.__cause__) or error
        if error is None:
            return "the connection closed"
        error = out_of_descriptors(error) or error
        readable = mcp.MCPError, http.Refused, OAuthError, TimeoutError, CallboardError
        text = str(error) if isinstance(error, readable) else describe(error)
        text = self._server.redact(text)[:2_000].rstrip(".")
        if isinstance(error, http.Unauthorized | AuthorizationRequiredError):
            text += f". To sign in, run `callboard mcp login {shlex.quote(self._name)}`"
        return text


def _speaks_of_asking(offered: Listing) -> bool:
    """No server declares that it asks. Where one says so in words, no question need be refused."""
    return any("elicit" in f"{tool.name} {tool.description}".lower() for tool in offered.tools)
