"""The public Harness: it wires the adapters to a Guardian, and hands out Sessions."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import platformdirs

from callboard._directory import Directory, valid_id
from callboard._fresh import FreshReads
from callboard._host import Host
from callboard._loading import Loader
from callboard._session import Session, require_counts
from callboard._settings import (
    Configure,
    Overrides,
    Settings,
    StrPath,
    checked,
    checked_metadata,
    existing_folder,
)
from callboard._stores import chosen_store, cluster_for
from callboard._threads import Threads
from callboard._tracer import Tracer
from callboard.actors.capacity import Capacity
from callboard.actors.feed import Feed
from callboard.actors.guardian import (
    AddWatcher,
    GetSessions,
    Guardian,
    GuardianMessage,
)
from callboard.actors.mailbox import Address, Dispatcher, Nobody, to_completion
from callboard.actors.ports import Listing, LogStore, Model, Page, Summarizer
from callboard.actors.supervisor import Opened, Peek
from callboard.hooks import Hook
from callboard.mcp.config import McpServers
from callboard.mcp.hub import Hub
from callboard.messages.codec import PAYLOADS
from callboard.messages.commands import AuthChecked, Close, GetStatus
from callboard.messages.conversation import ModelInfo
from callboard.messages.errors import CallboardError, harness_closed, invalid_argument
from callboard.messages.events import Event, StatusUpdate
from callboard.messages.plain import JsonObject
from callboard.messages.values import (
    Budget,
    HostLimits,
    Limits,
    Permission,
    SessionInfo,
    Stats,
    Status,
)
from callboard.providers.catalog import Catalog
from callboard.storage.file_store import FileStore
from callboard.tools.function import ToolLike
from callboard.tools.launching import Launcher
from callboard.tools.watchdog import Watchdog

_NEVER = 1e9  # seconds


class Harness:
    """Hosts sessions on the running event loop. Use it with `async with`."""

    def __init__(
        self,
        *,
        home_dir: StrPath | None = None,
        model: str | Model | None = None,
        tools: Iterable[ToolLike] = (),
        instructions: str | None = None,
        permission: Permission = "ask",
        durability: Literal["fsync", "os"] = "fsync",
        auto_name: bool = False,
        agents_md: bool = True,
        skills: bool = True,
        summarizer: Summarizer | None = None,
        env: Mapping[str, str] | None = None,
        limits: Limits | None = None,
        deps: object = None,
        hooks: Sequence[Hook] = (),
        launcher: Launcher | None = None,
        mcp_servers: McpServers | None = None,
        turn_budget: Budget | None = None,
        session_budget: Budget | None = None,
        configure: Configure | None = None,
        idle_timeout: float | None = 300,
        host_limits: HostLimits | None = None,
        tracing: Tracer | None = None,
        store: str | LogStore | None = None,
    ) -> None:
        if durability not in ("fsync", "os"):
            raise invalid_argument(f'durability must be "fsync" or "os", not {durability!r}.')
        if not (
            idle_timeout is None or (isinstance(idle_timeout, int | float) and idle_timeout > 0)
        ):
            raise invalid_argument(f"idle_timeout must be seconds or None, not {idle_timeout!r}.")
        if not isinstance(host_limits, HostLimits | None):
            raise invalid_argument("host_limits must be a HostLimits.")
        if not (tracing is None or (hasattr(tracing, "_turn") and not isinstance(tracing, type))):
            raise invalid_argument("tracing must be a callboard.otel.Tracing().")
        self._idle_timeout = min(idle_timeout or _NEVER, _NEVER)
        given = Overrides(
            model=model,
            tools=tools,
            instructions=instructions,
            permission=permission,
            env=env,
            limits=limits,
            auto_name=auto_name,
            agents_md=agents_md,
            skills=skills,
            summarizer=summarizer,
            deps=deps,
            launcher=launcher,
            turn_budget=turn_budget,
            session_budget=session_budget,
        )
        home = (
            home_dir or os.environ.get("CALLBOARD_HOME") or platformdirs.user_data_dir("callboard")
        )
        self.home_dir = Path(home).expanduser().absolute()
        threads, watchdog = Threads(), Watchdog()
        reads = FreshReads(threads)
        servers = checked({"mcp_servers": mcp_servers}).get("mcp_servers", {})
        files = FileStore(self.home_dir / "sessions", threads, fsync=durability == "fsync")
        self._host = Host(
            home=self.home_dir,
            defaults=Settings(**checked(given)),
            configure=configure,
            hooks=checked({"hooks": hooks or ()})["hooks"],
            tracer=tracing,
            store=files if store is None else chosen_store(store),
            catalog=Catalog(self.home_dir, threads),
            threads=threads,
            reads=reads,
            watchdog=watchdog,
            mcp=Hub(self.home_dir, servers, reads, watchdog),
            capacity=Capacity(host_limits or HostLimits()),
        )
        self._directory = Directory(self._host)
        self._directory.cluster = cluster_for(self._directory)

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def start(self) -> None:
        host, directory = self._host, self._directory
        if directory.closed:
            raise harness_closed()
        if directory.root is None:
            resources = [*host.resources, *filter(None, [directory.cluster])]
            guardian = Guardian(Dispatcher(), host.store, resources, self._idle_timeout)
            directory.root = guardian.address
        if directory.cluster:
            await directory.cluster.start()

    async def close(self, *, drain: float = 0) -> None:
        """Close every session, after up to `drain` seconds for running turns to finish.

        It completes even if the caller is cancelled, which only cuts the drain short.
        """
        if not (isinstance(drain, int | float) and drain >= 0):
            raise invalid_argument(f"drain must be a number of seconds, not {drain!r}.")
        self._directory.closed = True
        if root := self._directory.root:
            with suppress(CallboardError):
                await to_completion(root.ask(Close, drain), lambda: root.tell(Close(Nobody())))

    async def create_session(
        self,
        *,
        id: str | None = None,
        work_dir: StrPath | None = None,
        metadata: JsonObject | None = None,
        exist_ok: bool = False,
        **overrides: Unpack[Overrides],
    ) -> Session:
        """Start a session in `work_dir`, or the current folder. `exist_ok` may resume one."""
        fields = checked_metadata(metadata)
        loader = await self._loader(id, overrides, work_dir)
        load = loader.create_or_resume if exist_ok else loader.create
        return await self._directory.open(loader, lambda: load(fields), exist_ok=exist_ok)

    async def resume_session(
        self,
        id: str,
        *,
        continue_turn: bool = False,
        work_dir: StrPath | None = None,
        **overrides: Unpack[Overrides],
    ) -> Session:
        """Repair a session's log and deliver its queue. An open session is returned as it is."""
        loader = await self._loader(valid_id(id), overrides, work_dir)
        return await self._directory.open(
            loader, lambda: loader.resume(continue_turn=continue_turn)
        )

    async def list_sessions(
        self, *, limit: int = 100, before: str | None = None, metadata: JsonObject | None = None
    ) -> list[SessionInfo]:
        """Newest first. For the next page, pass the last id as `before`."""
        self._guardian()
        require_counts(limit=limit)
        listing = Listing(limit=limit, before=before, metadata=checked_metadata(metadata))
        return await self._host.store.sessions(listing)

    async def read_history(
        self, id: str, *, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """Read a session's log without locking or waking it."""
        self._guardian()
        require_counts(after=after, limit=limit)
        return await self._host.store.read(
            Page(session_id=valid_id(id), after=after or 0, limit=limit)
        )

    async def delete_session(self, id: str) -> None:
        """Close the session if it is open here, and remove all that it and its subagents stored."""
        await self._directory.delete(valid_id(id))

    async def available_models(self) -> list[ModelInfo]:
        """The configured models that have their credentials."""
        self._guardian()
        return await self._host.catalog.available()

    async def refresh_auth(self) -> None:
        """Reread the credentials. A session that has lost those of its model is told, once."""
        sessions = await self._guardian().ask(GetSessions)
        self._host.catalog.refresh()
        await self._host.catalog.config()  # a broken file is the caller's news, not the sessions'
        await asyncio.gather(*map(_check_auth, sessions))

    async def stats(self) -> Stats:
        statuses = [event.payload.status for event in await self._statuses({})]
        return Stats(
            open_sessions=len(statuses),
            running_turns=sum(status.is_streaming for status in statuses),
            queued_prompts=sum(status.pending_message_count for status in statuses),
        )

    @asynccontextmanager
    async def subscribe(
        self, *, types: Iterable[str] = ("status.update",), metadata: JsonObject | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Live events of these types from every session that has `metadata`, until the close."""
        wanted = frozenset([types] if isinstance(types, str) else types)
        if unknown := wanted - PAYLOADS.keys():
            raise invalid_argument(f"There is no event type {min(unknown)!r}.")
        capacity = self._host.defaults.limits.subscriber_buffer_bytes
        feed = Feed(capacity, wanted, checked_metadata(metadata))
        try:
            await self._guardian().ask(AddWatcher, feed)
            yield feed
        finally:
            feed.end()

    def _guardian(self) -> Address[GuardianMessage]:
        return self._directory.guardian()

    async def _loader(
        self, session_id: str | None, overrides: Mapping[str, Any], work_dir: StrPath | None
    ) -> Loader:
        self._guardian()
        loader = self._directory.loader(session_id, fields := checked(overrides))
        if work_dir is not None:
            run = (
                self._host.reads.run if isinstance(work_dir, str | Path) else self._host.threads.run
            )
            fields["work_dir"] = await run(existing_folder, work_dir)
        return loader

    async def _statuses(self, metadata: JsonObject) -> list[Event]:
        """A `status.update` for each open session that has this metadata."""
        asks = [
            opened.address.ask(Peek)
            for opened in await self._guardian().ask(GetSessions)
            if metadata.items() <= self._directory.handle(opened).metadata.items()
        ]
        return [
            Event(
                session_id=status.session_id,
                seq=None,
                ts=time.time(),
                turn_id=None,
                payload=StatusUpdate(status=status),
            )
            for status in await asyncio.gather(*asks, return_exceptions=True)
            if isinstance(status, Status)
        ]


async def _check_auth(session: Opened) -> None:
    assert isinstance(session.ticket, Loader)
    with suppress(CallboardError):  # it closed meanwhile
        name, problem = (await session.address.ask(GetStatus)).model, None
        try:
            if name:
                await session.ticket.resolve_model(name)
        except CallboardError as error:
            problem = error.message
        await session.address.ask(AuthChecked, problem)
