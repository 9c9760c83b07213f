"""McpConnection: an actor that keeps a client to one MCP server, and what that server offers.

    DOWN --a call, a load or a timer--> CONNECTING --> UP --a call fails--> SUSPECT
    SUSPECT --the next call--> CHECKING --> UP, or CONNECTING

Each call asks it for the client. After a call has failed, the next waits until the server has
listed its tools again: through the same client if it answers there, or else through a new one.

Once a server is known to ask questions that name no call, a session whose questions could be taken
for another's is served by a connection of its own, from its next call until it is unloaded.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable
from enum import Enum
from functools import partial
from typing import TypeVar, assert_never

import mcp
from attrs import frozen
from mcp.shared.dispatcher import ProgressFnT

from callboard.actors.backoff import backoff
from callboard.actors.mailbox import Actor, Dispatcher, Nobody, logger
from callboard.mcp import resources
from callboard.mcp.asking import AskingWorkspace, Caller, Users
from callboard.mcp.calls import UNKNOWN_ASKER
from callboard.mcp.client import McpClient, NotSent
from callboard.mcp.config import Server
from callboard.mcp.http import Logins
from callboard.mcp.listing import Listing
from callboard.mcp.prompts import Prompt
from callboard.mcp.translation import Operation, ServerTool, expansion_of, name_of
from callboard.messages.commands import Close, Reply
from callboard.messages.errors import CallboardError, ToolError
from callboard.messages.json_safe import JsonObject
from callboard.process.watchdog import Watchdog
from callboard.tools.context import CallContext
from callboard.tools.function import Tool

T = TypeVar("T")

FIRST_RETRY = 0.25  # seconds between tries of a server that has never answered
LAST_RETRY = 30.0
QUICK_FAILURE = 0.1  # seconds; after a try that failed sooner, a loading session tries again

Phase = Enum("Phase", "DOWN CONNECTING UP SUSPECT CHECKING")


@frozen
class AwaitTools:
    """Answered once they are known, or are not worth waiting for."""

    reply: Reply[None]


@frozen
class _GetClient:
    reply: Reply[McpClient]


@frozen
class _CallFailed:
    client: McpClient


@frozen
class _Listed:
    client: McpClient
    listing: Listing | BaseException


@frozen
class _Ended:
    client: McpClient
    error: BaseException | None


@frozen
class _Retry:
    """It is time to connect again."""


@frozen
class _WaitOver:
    """Sessions have waited long enough for the first list of tools."""


ConnectionMessage = (
    AwaitTools | Close | _GetClient | _CallFailed | _Listed | _Ended | _Retry | _WaitOver
)


class McpConnection(Actor[ConnectionMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        name: str,
        server: Server,
        watchdog: Watchdog,
        logins: Logins | None,
        another: Callable[[], McpConnection],
    ) -> None:
        super().__init__(dispatcher, Nobody())
        self.tools: dict[str, Tool] = {}  # sessions read it; it outlasts an outage
        self.prompts: dict[str, Prompt] = {}  # by their commands
        self.apart: dict[str, McpConnection] = {}  # by session; the Hub closes them
        self._another = another
        self._users = Users()
        self._logins = logins
        self._name = name
        self._server = server
        self._watchdog = watchdog
        self._phase = Phase.DOWN
        self._client: McpClient | None = None
        self._clients: set[McpClient] = set()  # with those that are finishing their calls
        self._callers: list[Reply[McpClient]] = []
        self._awaiting_tools: list[Reply[None]] = []
        self._closers: list[Reply[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._has_listed = False
        self._worth_waiting = True
        self._began = 0.0
        self._failures = 0

    def receive(self, message: ConnectionMessage) -> None:
        match message:
            case Close(reply):
                self._closers.append(reply)
                self._client = None
                self._cancel_timer()
                for client in self._clients:
                    client.close()
            case _Ended(client, error):
                self._clients.remove(client)
                if client is self._client:
                    self._on_ended(client.unavailable(error))
            case _ if self._closers:
                pass  # whoever asked is failed when this actor stops
            case AwaitTools(reply) if self._has_listed or not self._worth_waiting:
                reply.tell(None)
            case AwaitTools(reply):
                self._awaiting_tools.append(reply)
                self._make_ready()
            case _GetClient(reply):
                self._callers.append(reply)
                self._make_ready()
            case _Retry():
                self._make_ready()
            case _WaitOver():
                self._stop_waiting()
            case _CallFailed(client):
                if client is self._client and self._phase is Phase.UP:
                    self._phase = Phase.SUSPECT
            case _Listed(client, listing):
                if client is self._client:
                    self._on_listed(client, listing)
            case _:
                assert_never(message)
        if self._closers and not self._clients:
            for closer in self._closers:
                closer.tell(None)
            text = f"The connection to MCP server {self._name} is closed."
            self.stop(CallboardError("mcp.unavailable", text))

    async def expand(self, prompt: Prompt, text: str, caller: Caller) -> str:
        """This runs in the caller's task, as do the other coroutines here."""
        arguments = prompt.arguments(text)

        def get(client: mcp.Client) -> Awaitable[mcp.types.GetPromptResult]:
            return client.get_prompt(prompt.name, arguments)

        try:
            return expansion_of(await self.request(get, caller))
        except ToolError as error:
            why = str(error).removesuffix(" It may have run.")
            raise CallboardError("mcp.unavailable", why) from None

    async def is_up(self) -> bool:
        """Wait for the end of an attempt to connect."""
        try:
            return bool(await self.address.ask(_GetClient))
        except CallboardError:
            return False

    async def _call(
        self, operation: Operation, arguments: JsonObject, context: CallContext
    ) -> mcp.types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            count = f"{progress:g}" if total is None else f"{progress:g}/{total:g}"
            context.progress(f"{message or count}\n")

        async def send(client: mcp.Client) -> mcp.types.CallToolResult:
            refusals, is_shared = self._users.refusals, caller.session not in self.apart
            result = await operation(client, arguments, report)
            if is_shared and self._users.refusals > refusals:
                result.content.append(mcp.types.TextContent(text=UNKNOWN_ASKER))
            return result

        workspace = context.workspace
        assert isinstance(workspace, AskingWorkspace)
        ask = partial(workspace.ask, context.call_id)
        caller = Caller(workspace.session_id, workspace.created_at, ask)
        return await self.request(send, caller)

    async def request(self, send: Callable[[mcp.Client], Awaitable[T]], caller: Caller) -> T:
        """An interrupt of the caller's task cancels the request."""
        if caller.session not in self.apart and not self._users.admit(caller):
            self.apart[caller.session] = self._another()
        if own := self.apart.get(caller.session):
            return await own.request(send, caller)

        async def attempt() -> T:
            client = await self.address.ask(_GetClient)
            try:
                return await client.request(send, caller)
            except BaseException:
                self.address.tell(_CallFailed(client))
                raise

        try:
            return await attempt()
        except NotSent:
            return await attempt()

    def _make_ready(self) -> None:
        if self._client is None:
            self._connect()
        elif self._phase is Phase.SUSPECT:
            self._phase = Phase.CHECKING
            self.spawn(self._client.list_again(), partial(_Listed, self._client))
        elif self._phase is Phase.UP:
            while self._callers:
                self._callers.pop(0).tell(self._client)

    def _connect(self) -> None:
        self._phase = Phase.CONNECTING
        self._began = self.dispatcher.loop.time()
        self._client = client = McpClient(
            self._name, self._server, self._watchdog, self._logins, self._users
        )
        self._clients.add(client)
        running = client.run(lambda listing: self.address.tell(_Listed(client, listing)))
        self.spawn(running, partial(_Ended, client))
        if not self._has_listed:
            self._cancel_timer()
            self._timer = self.after(self._server.wait_seconds, _WaitOver())

    def _on_listed(self, client: McpClient, listing: Listing | BaseException) -> None:
        if isinstance(listing, BaseException):
            client.close_when_idle()
            self._connect()
            return
        self._offer(listing)
        self._phase = Phase.UP
        self._has_listed = True
        self._failures = 0
        self._cancel_timer()
        self._answer_awaiting()
        self._make_ready()

    def _offer(self, listing: Listing) -> None:
        if listing.unmatched and not self._has_listed:
            unmatched = ", ".join(listing.unmatched)
            logger.warning("MCP server %s has no tool that matches %s.", self._name, unmatched)
        offered = resources.tools(self._name) if listing.has_resources else []
        offered = [(spec, run) for spec, run in offered if self._server.allows(spec.name)]
        offered += ((spec, partial(_call_tool, spec.name)) for spec in listing.tools)
        tools = [ServerTool(self._name, s, partial(self._call, run)) for s, run in offered]
        self.tools.clear()
        self.tools.update((tool.name, tool) for tool in tools)
        if listing.prompts is not None:
            self.prompts = {f"/{name_of(self._name, each.name)}": each for each in listing.prompts}

    def _on_ended(self, error: CallboardError) -> None:
        was_up = self._phase is not Phase.CONNECTING
        self._phase = Phase.DOWN
        self._client = None
        if not self._failures:  # once for each outage
            logger.warning("%s", error)
        self._failures += 1
        if was_up and self._callers:
            self._connect()
            return
        while self._callers:
            self._callers.pop().fail(copy.copy(error))
        if not self._has_listed:  # with no tools to call, nothing else would try again
            self._worth_waiting = self.dispatcher.loop.time() - self._began < QUICK_FAILURE
            self._answer_awaiting()
            self._cancel_timer()
            self._timer = self.after(backoff(self._failures, FIRST_RETRY, LAST_RETRY), _Retry())

    def _stop_waiting(self) -> None:
        if self._awaiting_tools and self._server.wait_seconds:
            logger.warning("MCP server %s is slow to start. Its tools will follow.", self._name)
        self._worth_waiting = False
        self._answer_awaiting()

    def _answer_awaiting(self) -> None:
        while self._awaiting_tools:
            self._awaiting_tools.pop().tell(None)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


async def _call_tool(
    name: str, client: mcp.Client, arguments: JsonObject, report: ProgressFnT
) -> mcp.types.CallToolResult:
    return await client.call_tool(name, dict(arguments), None, report)
