"""The public Harness: it wires the adapters to a Guardian, and hands out Sessions."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from attrs import evolve

from callboard.actors.capacity import Capacity
from callboard.actors.feed import Feed
from callboard.actors.guardian import (
    AddWatcher,
    Guardian,
)
from callboard.actors.mailbox import Dispatcher, Nobody, to_completion
from callboard.actors.membership import Replicas, SharedStore
from callboard.actors.pending_writes import PendingWrites
from callboard.actors.ports import Listing, LogStore, Page, UsageQuery
from callboard.actors.scheduler import Poll
from callboard.actors.session.messages import Purpose, Recovery
from callboard.api.session import Session, handle
from callboard.api.stores import chosen_store
from callboard.cluster.cluster import Cluster
from callboard.cluster.leftovers import Leftovers
from callboard.host import children
from callboard.host.descriptors import Descriptors
from callboard.host.host import Host, RecoveryMode
from callboard.host.open_session import OpenSession
from callboard.host.port import HostPort
from callboard.host.recovery import DueSessions
from callboard.host.registry import Registry
from callboard.mcp.hub import Hub
from callboard.messages.checks import (
    StrPath,
    checked_count,
    checked_flag,
    checked_metadata,
    checked_seconds,
    checked_text,
    one_of,
    valid_id,
)
from callboard.messages.codec import PAYLOADS
from callboard.messages.commands import AuthChecked, Close
from callboard.messages.conversation import ModelInfo
from callboard.messages.errors import CallboardError, harness_closed, invalid_argument
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject
from callboard.messages.requests import DeleteSessions, GetStatus, GetUsage, ListSessions
from callboard.messages.values import (
    HostLimits,
    Order,
    SessionInfo,
    Spending,
    State,
    Stats,
)
from callboard.middleware.tracer import Tracer
from callboard.process.secret_files import default_home
from callboard.process.watchdog import Watchdog
from callboard.providers.catalog import Catalog
from callboard.settings.agents import Agent, Agents
from callboard.settings.hook_names import HookNames
from callboard.settings.settings import Configure, Defaults, Overrides, Settings, checked
from callboard.storage.file_store import FileStore
from callboard.threads.pools import Threads
from callboard.threads.shared_reads import SharedReads

_NEVER = 1e9  # seconds


class Harness:
    """Hosts sessions on the running event loop. Use it with `async with`.

    It takes the settings of `Overrides` as its sessions' defaults, but for keys and headers. Logs
    go under `home_dir`, or to `store`. `configure` supplies a session's own settings at each load.
    A session is unloaded after `idle_timeout` seconds with nothing to do.

    With nobody asking, it carries on the unfinished sessions of its `agents`. With
    `recovery="all"` it also carries on those with no agent that such a host was running. With
    "off" it takes up nothing, and what it leaves goes on only when somebody asks.
    """

    def __init__(
        self,
        *,
        home_dir: StrPath | None = None,
        store: str | LogStore | None = None,
        durability: Literal["fsync", "os"] = "fsync",
        agents: Sequence[Agent] = (),
        recovery: RecoveryMode = "agents",
        configure: Configure | None = None,
        idle_timeout: float | None = 300,
        host_limits: HostLimits | None = None,
        tracing: Tracer | None = None,
        **defaults: Unpack[Defaults],
    ) -> None:
        if durability not in ("fsync", "os"):
            raise invalid_argument(f'durability must be "fsync" or "os", not {durability!r}.')
        if not (idle_timeout is None or (type(idle_timeout) in (int, float) and idle_timeout > 0)):
            raise invalid_argument(f"idle_timeout must be seconds or None, not {idle_timeout!r}.")
        if not isinstance(home_dir, str | os.PathLike | None) or "\0" in str(home_dir):
            raise invalid_argument("home_dir must be the path of a folder.")
        if not (configure is None or callable(configure)):
            raise invalid_argument("configure must be an async function of (session_id, metadata).")
        if not isinstance(host_limits, HostLimits | None):
            raise invalid_argument("host_limits must be a HostLimits.")
        if not (tracing is None or isinstance(tracing, Tracer)) or isinstance(tracing, type):
            raise invalid_argument("tracing must be a callboard.otel.Tracing().")
        self._arguments: dict[str, Any] = {
            "home_dir": home_dir,
            "store": store,
            "durability": durability,
            "agents": agents,
            "recovery": recovery,
            "configure": configure,
            "idle_timeout": idle_timeout,
            "host_limits": host_limits,
            "tracing": tracing,
            **defaults,
        }
        self.home_dir = Path(home_dir).expanduser().absolute() if home_dir else default_home()
        settings = checked(defaults, Defaults)
        hooks, servers = settings.pop("hooks", ()), settings.pop("mcp_servers", {})
        threads, watchdog = Threads(), Watchdog()
        reads = SharedReads(threads)
        files = FileStore(self.home_dir / "sessions", threads, fsync=durability == "fsync")
        capacity = Capacity(host_limits or HostLimits())
        descriptors = Descriptors(capacity, may_unload=idle_timeout is not None)
        chosen = files if store is None else chosen_store(store)
        hosts = Settings(**settings)
        self._host = host = Host(
            home=self.home_dir,
            defaults=hosts,
            agents=Agents(agents, hosts),
            hook_names=HookNames.of(hooks),
            recovery_mode=one_of(RecoveryMode)("recovery", recovery),
            has_replicas=store is not None and isinstance(chosen, SharedStore),
            configure=configure,
            hooks=hooks,
            tracer=tracing,
            store=chosen,
            catalog=Catalog(self.home_dir, threads, reads),
            threads=threads,
            reads=reads,
            watchdog=watchdog,
            mcp=Hub(self.home_dir, servers, reads, watchdog),
            capacity=capacity,
            descriptors=descriptors if store is None else None,
            writes=PendingWrites(),
            idle_timeout=min(idle_timeout or _NEVER, _NEVER),
        )
        self._registry = registry = Registry(host)
        host.session_of = lambda opened: handle(registry.session(opened))
        host.open_session = registry.session
        host.end_subagent = partial(children.end_child, registry)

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
        """Begin to host sessions. `async with` calls this, and `close` at its end."""
        host = self._host
        if self._registry.is_closed:
            raise harness_closed()
        if host.guardian is None:
            self._wire()
        if host.peers:
            await host.peers.start()

    def _wire(self) -> None:
        host, due = self._host, DueSessions(self._registry)
        if isinstance(host.store, SharedStore):
            membership = host.store.join_cluster()
            leftovers = Leftovers(host, membership) if isinstance(membership, Replicas) else None
            host.peers = Cluster(
                membership, self._registry, lambda: guardian.scheduler.tell(Poll()), leftovers
            )
        guardian = Guardian(
            Dispatcher(),
            host.store,
            host.resources,
            host.idle_timeout,
            due,
            polls=bool(due.carriers),
        )
        host.guardian = guardian.address
        host.recovery = Recovery(
            scheduler=guardian.scheduler,
            carriers=due.carriers,
            has_replicas=host.has_replicas,
            one_suspect=asyncio.Lock(),
        )

    async def close(self, *, drain: float = 0) -> None:
        """Close every session, after up to `drain` seconds for running turns to finish.

        It completes even if the caller is cancelled, which only cuts the drain short.
        """
        checked_seconds("drain", drain)
        was_closed, self._registry.is_closed = self._registry.is_closed, True
        if root := self._host.guardian:
            with suppress(CallboardError):
                await to_completion(root.ask(Close, drain), lambda: root.tell(Close(Nobody())))
        elif not was_closed:  # a front end may have used its models before the start
            for resource in reversed(self._host.resources):
                await to_completion(resource.close())

    async def create_session(
        self,
        *,
        id: str | None = None,
        work_dir: StrPath | None = None,
        metadata: JsonObject | None = None,
        exist_ok: bool = False,
        agent: str | None = None,
        history: Sequence[JsonObject] | None = None,
        worktree: bool = False,
        **overrides: Unpack[Overrides],
    ) -> Session:
        """Start a session in `work_dir`, or the current folder, with any settings of its own.

        With `exist_ok`, a session that has this `id` and this `metadata` is resumed instead, and
        keeps its agent if it has one. A new one starts from `history`, in OpenAI's chat form.
        With `worktree`, it works in a git worktree of that folder, on a branch of its own.
        """
        metadata, exist_ok = checked_metadata(metadata), checked_flag("exist_ok", exist_ok)
        config = await self._registry.config(id, checked(overrides), work_dir, agent)
        if checked_flag("worktree", worktree):
            config = evolve(config, wants_worktree=True)
        return handle(
            await self._registry.create(config, metadata, exist_ok=exist_ok, history=history)
        )

    async def resume_session(
        self,
        id: str,
        *,
        continue_turn: bool = False,
        agent: str | None = None,
        work_dir: StrPath | None = None,
        **overrides: Unpack[Overrides],
    ) -> Session:
        """Load a stored session, which then runs its queue. An open one is returned as it is.

        A turn that a crash cut goes on if the session has an agent, or `continue_turn` is true.
        Otherwise it ends as interrupted. With `agent`, the session follows that agent from now on.
        """
        purpose = Purpose.CONTINUE if checked_flag("continue_turn", continue_turn) else Purpose.USE
        config = await self._registry.config(valid_id(id), checked(overrides), work_dir, agent)
        return handle(await self._registry.resume(config, purpose))

    async def list_sessions(
        self,
        *,
        limit: int = 100,
        before: str | None = None,
        metadata: JsonObject | None = None,
        state: State | None = None,
        query: str | None = None,
        order: Order = "created",
        children: bool = True,
        agent: str | None = None,
        parent: str | None = None,
    ) -> list[SessionInfo]:
        """Stored sessions, newest first. For the next page, pass the last id as `before`.

        `query` matches words of the name and the first prompt. With `order="updated"`, those that
        were last active come first. `children=False` leaves out the sessions of subagents,
        and `parent` selects those of one session.
        """
        asked = ListSessions(
            limit=limit,
            before=before,
            state=state,
            query=query,
            order=order,
            children=children,
            agent=agent,
            parent=parent,
        )
        return await self._registry.sessions(Listing.of(asked, checked_metadata(metadata)))

    async def read_history(
        self, id: str, *, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """Read a session's log without locking or waking it."""
        after, limit = checked_count("after", after) or 0, checked_count("limit", limit)
        return await self._registry.read(Page(session_id=id, after=after, limit=limit))

    async def delete_session(self, id: str) -> None:
        """Close the session if it is open here, and remove all that it and its subagents stored."""
        await self._registry.delete(valid_id(id))

    async def delete_sessions(
        self,
        *,
        metadata: JsonObject | None = None,
        older_than: float | timedelta | datetime | None = None,
    ) -> int:
        """Delete the sessions that match, as `delete_session` does, and return how many.

        It needs a filter: all the items of `metadata`, or no event for `older_than` seconds.
        """
        asked = DeleteSessions.matching(metadata, older_than)
        return await self._registry.delete_matching(asked.metadata, asked.cutoff())

    async def usage(
        self,
        *,
        metadata: JsonObject | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> Spending:
        """What the requests of sessions with `metadata` used and cost, deleted sessions too.

        It counts those that ended from `since`, and before `until`.
        """
        asked = GetUsage.between(since, until)
        return await self._registry.usage(UsageQuery.of(asked, checked_metadata(metadata)))

    async def available_models(self) -> list[ModelInfo]:
        """The configured models that have their credentials."""
        self._registry.guardian()
        return await self._host.catalog.available()

    async def refresh_auth(self) -> None:
        """Reread the credentials. A session that has lost those of its model is told, once."""
        sessions = await self._registry.loaded()
        self._host.catalog.refresh()
        await self._host.catalog.config()  # a broken file fails this call, and no session
        await asyncio.gather(*map(_check_auth, sessions))

    async def stats(self) -> Stats:
        """How many sessions are loaded on this host, and how busy they are."""
        statuses = [event.payload.status for event in await self._registry.statuses({})]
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
        named = types if isinstance(types, Iterable) and not isinstance(types, str) else [types]
        wanted = frozenset(checked_text("types", name) for name in named)
        if unknown := wanted - PAYLOADS.keys():
            raise invalid_argument(f"There is no event type {min(unknown)!r}.")
        capacity = self._host.defaults.limits.subscriber_buffer_bytes
        feed = Feed(capacity, wanted, checked_metadata(metadata))
        try:
            await self._registry.guardian().ask(AddWatcher, feed)
            yield feed
        finally:
            feed.end()


def host_of(harness: Harness) -> HostPort:
    """How an adapter that was given a Harness reaches its host."""
    return harness._registry  # noqa: SLF001


def arguments_of(harness: Harness) -> dict[str, Any]:
    """What it was made with."""
    return dict(harness._arguments)  # noqa: SLF001


async def _check_auth(session: OpenSession) -> None:
    with suppress(CallboardError):  # it closed meanwhile
        name, config = (await session.send(GetStatus())).model, await session.config()
        problem = None
        try:
            if name:
                await config.resolve_model(name)
        except CallboardError as error:
            problem = error.message
        await session.address.ask(AuthChecked, problem)
