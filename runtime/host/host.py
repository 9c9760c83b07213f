"""What all the sessions of one Harness share."""

from __future__ import annotations

import shutil
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from attrs import Factory, define, field

from callboard.actors.capacity import Capacity
from callboard.actors.fallbacks import Outages
from callboard.actors.guardian import GuardianMessage
from callboard.actors.mailbox import Address
from callboard.actors.pending_writes import PendingWrites
from callboard.actors.ports import LogStore, Resource
from callboard.actors.session.messages import Opened, Owner, Recovery
from callboard.hooks import Hook
from callboard.host.bookmarking import Bookmarker
from callboard.host.descriptors import Descriptors
from callboard.interface.session import HostedSession
from callboard.mcp.hub import Hub
from callboard.messages.errors import CallboardError
from callboard.middleware.tracer import Tracer
from callboard.process.watchdog import Watchdog
from callboard.providers.catalog import Catalog
from callboard.rules.home_file import HomeRules
from callboard.settings.agents import Agents
from callboard.settings.hook_names import HookNames
from callboard.settings.models import StandIn
from callboard.settings.settings import Configure, Settings
from callboard.threads.pools import Threads
from callboard.threads.shared_reads import SharedReads

RecoveryMode = Literal["agents", "all", "off"]


class Peers(Resource, Protocol):
    """The other hosts of a shared store."""

    async def start(self) -> None: ...

    def owns(self, session_id: str) -> bool:
        """Whether it is this host that has the session."""

    async def link(self, session_id: str) -> Owner | None:
        """The way to the host that has the session. None if none has."""

    async def watch(self, session_id: str) -> Owner:
        """As `link`, but also for a session that no host has."""

    async def close_at_owner(self, session_id: str) -> None: ...

    async def remove_output_elsewhere(self, session_ids: Collection[str]) -> None:
        """Have the other hosts remove the command output of sessions that were deleted."""


@define(kw_only=True)
class Host:
    home: Path
    defaults: Settings
    agents: Agents
    configure: Configure | None
    hooks: tuple[Hook, ...]
    hook_names: HookNames
    recovery_mode: RecoveryMode
    has_replicas: bool  # its store is a database, whose hosts all serve all its sessions
    tracer: Tracer | None
    store: LogStore
    catalog: Catalog
    threads: Threads
    reads: SharedReads
    watchdog: Watchdog
    mcp: Hub
    capacity: Capacity
    descriptors: Descriptors | None  # None if a loaded session holds none
    writes: PendingWrites
    idle_timeout: float
    bookmarker: Bookmarker = Factory(lambda host: Bookmarker(host.store), takes_self=True)
    outages: Outages = field(factory=Outages)
    home_rules: HomeRules | None = None  # as they were last read
    peers: Peers | None = None
    stand_in: StandIn | None = None
    guardian: Address[GuardianMessage] | None = None  # once it has started
    session_of: Callable[[Opened], HostedSession] = field(init=False)  # for tools and hooks
    open_session: Callable[[Opened], Any] = field(init=False)  # its OpenSession
    end_subagent: Callable[[str], Awaitable[None]] = field(init=False)
    recovery: Recovery = field(init=False)  # once it has started

    @property
    def resources(self) -> list[Resource]:
        """They are closed in reverse."""
        own: list[Resource] = [self.threads, self.store, self.bookmarker]
        own += (self.catalog, self.watchdog, self.mcp)
        return [*own, self.peers] if self.peers else own

    def output_dir(self, session_id: str) -> Path:
        return self.home / "sessions" / session_id / "output"

    def snapshots_dir(self, session_id: str) -> Path:
        """It has a store for each log that has had this id."""
        return self.home / "sessions" / session_id / "snapshots"

    def ids_with_output(self) -> list[str]:
        """Or with snapshots. This blocks."""
        found = (self.home.glob(f"sessions/*/{name}") for name in ("output", "snapshots"))
        return list({path.parent.name for paths in found for path in paths})

    def remove_output(self, session_id: str, before: float | None = None) -> None:
        """All of it and the snapshots, or what was last written before a time. This blocks."""
        folder, snapshots = self.output_dir(session_id), self.snapshots_dir(session_id)
        if before is None:
            shutil.rmtree(snapshots, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
            return
        for path in folder.glob("*"):
            with suppress(OSError):
                if path.stat().st_mtime < before:
                    path.unlink()
        for store in snapshots.glob("*"):
            with suppress(OSError):
                if max(path.stat().st_mtime for path in (store, *store.iterdir())) < before:
                    shutil.rmtree(store)

    async def is_elsewhere(self, session_id: str) -> bool:
        """Whether another process has this session loaded."""
        owner = None
        if self.peers and not self.peers.owns(session_id):
            with suppress(CallboardError):  # this host is just letting go of it
                owner = await self.peers.link(session_id)
        if owner:
            owner.close()
        return bool(owner)
