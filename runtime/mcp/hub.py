"""The MCP connections of one Harness: those that its sessions share, and each session's own."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import Factory, asdict, define, evolve, frozen

from callboard.actors.mailbox import Dispatcher, logger, to_completion
from callboard.actors.ports import Batch, Log, OpenLog
from callboard.mcp import config_file
from callboard.mcp.config import Server
from callboard.mcp.config_file import FolderServer
from callboard.mcp.grants import Grant
from callboard.messages.commands import Close
from callboard.messages.errors import CallboardError, describe, harness_closed, how_to_install
from callboard.process.watchdog import Watchdog
from callboard.threads.shared_reads import SharedReads
from callboard.tools.function import Tool

if TYPE_CHECKING:
    from callboard.mcp.connection import McpConnection


@frozen(kw_only=True, repr=False)
class _OwnServer(Server):
    """A session's own entry. It gets none of the Harness's sign-ins, whatever URL it names."""


class Hub:
    def __init__(
        self, home: Path, given: Mapping[str, Server | bool], reads: SharedReads, watchdog: Watchdog
    ) -> None:
        self._home = home
        self._given = given
        self._reads = reads
        self._watchdog = watchdog
        self._servers: dict[str, Server] | None = None
        self._shared: dict[str, McpConnection] = {}
        self._open: set[McpConnection] = set()
        self.loaded: dict[str, _Connections] = {}  # of the sessions that have servers, by id
        self._imported = self._closed = False

    async def servers(self) -> Mapping[str, Server]:
        """The Harness's own, over those in mcp.json, which is read once."""
        if self._servers is None:
            found = await self._reads.run(config_file.read, self._home)
            merged = found | {name: s for name, s in self._given.items() if s is not True}
            self._servers = {name: s for name, s in merged.items() if isinstance(s, Server)}
        return self._servers

    async def wanted(self, grants: Mapping[str, Grant]) -> dict[str, Server]:
        """Return the servers that are granted. Raise if they need the `mcp` extra and lack it."""
        shared = await self.servers()
        wanted: dict[str, Server] = {}
        for name, grant in grants.items():
            if isinstance(grant, Server):
                wanted[name] = _OwnServer(**asdict(evolve(grant, per_session=True), recurse=False))
            elif grant is True and name in shared:
                wanted[name] = shared[name]
        if wanted and not self._imported:
            await self._reads.run(_import)
            self._imported = True
        return wanted

    async def in_folder(
        self, servers: Mapping[str, Server], work_dir: Path, for_tenant: bool
    ) -> dict[str, Server]:
        """Fill in the entries that name the work folder."""
        settled: dict[str, Server | None] = dict(servers)
        for name, server in servers.items():
            if isinstance(server, FolderServer) and for_tenant:  # whose files it might run
                logger.warning("MCP server %s names the work folder, so no tenant gets it.", name)
                settled[name] = None
            elif isinstance(server, FolderServer):
                settled[name] = await self._reads.run(server.in_folder, work_dir)
        return {name: server for name, server in settled.items() if server}

    def attach(self, opened: OpenLog) -> tuple[OpenLog, Attachment]:
        """Return a log whose close ends the session's own connections, and the way to make them."""
        attachment = Attachment(opened.log, self)
        return evolve(opened, log=attachment), attachment

    @asynccontextmanager
    async def borrowed(
        self, session_id: str, servers: Mapping[str, Server], work_dir: Path
    ) -> AsyncIterator[list[McpConnection]]:
        """A session's connections. Unless it is loaded here, its own end with the block."""
        passing = _Connections(self, session_id)
        try:
            yield await self.loaded.get(session_id, passing).ready(servers, work_dir)
        finally:
            await to_completion(passing.close())

    async def disconnect(self, connections: Sequence[McpConnection]) -> None:
        for closed in [connection.address.ask(Close, 0) for connection in connections]:
            with suppress(CallboardError):  # another caller was first
                await closed
        self._open.difference_update(connections)

    def take_apart(self, session_id: str) -> list[McpConnection]:
        """A session's own connections to shared servers, unless it has loaded again."""
        if session_id in self.loaded:
            return []
        found = (shared.apart.pop(session_id, None) for shared in self._shared.values())
        return [each for each in found if each]

    async def close(self) -> None:
        self._closed = True
        await self.disconnect(list(self._open))

    def connection(self, name: str, server: Server, work_dir: Path) -> McpConnection:
        if server.per_session:
            return self._connect(name, evolve(server, cwd=str(work_dir / server.cwd)))
        if name not in self._shared or self._closed:
            self._shared[name] = self._connect(name, server)
        return self._shared[name]

    def _connect(self, name: str, server: Server) -> McpConnection:
        from callboard.mcp.connection import McpConnection
        from callboard.mcp.http import Logins

        if self._closed:
            raise harness_closed()
        logins = None if isinstance(server, _OwnServer) else Logins(self._home, self._reads)
        another = partial(self._connect, name, server)
        # Not the Guardian's dispatcher, whose children are cancelled before resources close.
        connection = McpConnection(Dispatcher(), name, server, self._watchdog, logins, another)
        self._open.add(connection)
        return connection


@define
class _Connections:
    """Those of one session: its own, and the shared ones."""

    _hub: Hub
    _session_id: str
    _own: list[tuple[str, Server, McpConnection]] = Factory(list)

    async def ready(self, servers: Mapping[str, Server], work_dir: Path) -> list[McpConnection]:
        from callboard.mcp.connection import AwaitTools

        used = [self._connection(name, server, work_dir) for name, server in servers.items()]
        await asyncio.gather(*(connection.address.ask(AwaitTools) for connection in used))
        return used

    async def close(self) -> None:
        own = [connection for *_, connection in self._own]
        await self._hub.disconnect(own + self._hub.take_apart(self._session_id))

    def _connection(self, name: str, server: Server, work_dir: Path) -> McpConnection:
        for *known, connection in self._own:
            if known == [name, server]:
                return connection
        connection = self._hub.connection(name, server, work_dir)
        if server.per_session:
            self._own.append((name, server, connection))
        return connection


@define(eq=False)
class _Tools(Mapping[str, Tool]):
    """A server's tools, as the connection that serves one session lists them."""

    _connection: McpConnection
    _session_id: str

    def _listed(self) -> dict[str, Tool]:
        own = self._connection.apart.get(self._session_id)
        return own.tools if own and own.tools else self._connection.tools

    def __getitem__(self, name: str) -> Tool:
        return self._listed()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())


@define
class Attachment:
    """One load's connections. It stands in for the log, as a session that unloads closes that."""

    _log: Log
    _hub: Hub
    _session_id: str = ""
    _connections: _Connections | None = None

    async def tools(
        self, session_id: str, servers: Mapping[str, Server], work_dir: Path
    ) -> list[Mapping[str, Tool]]:
        """Each server's tools. They change in place, as when a server that was down comes up."""
        if not servers:
            return []
        self._session_id = session_id
        self._connections = self._connections or _Connections(self._hub, session_id)
        self._hub.loaded[session_id] = self._connections
        ready = await self._connections.ready(servers, work_dir)
        return [_Tools(each, session_id) for each in ready]

    def append(self, batch: Batch) -> Awaitable[None]:
        return self._log.append(batch)

    async def close(self) -> None:
        if self._connections and self._hub.loaded.get(self._session_id) is self._connections:
            del self._hub.loaded[self._session_id]
        try:
            await self._log.close()
        finally:
            if self._connections:
                await self._connections.close()


def _import() -> None:
    """This blocks, for about a second."""
    try:
        importlib.import_module("mcp.client.client")
        importlib.import_module("callboard.mcp.connection")
    except ImportError as error:
        text = f"MCP servers need an extra ({describe(error)}). {how_to_install('mcp')}"
        raise CallboardError("mcp.extra_missing", text) from None
    importlib.import_module("callboard.mcp.http").prepare()
