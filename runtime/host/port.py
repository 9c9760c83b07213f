"""What the server, the cluster, the editor protocol and the command line may use of a host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from callboard.actors.ports import Listing, LogStore, Page, UsageQuery
from callboard.actors.session.messages import Purpose
from callboard.host.config import SessionConfig
from callboard.host.deleting import MayDelete
from callboard.host.host import RecoveryMode
from callboard.host.open_session import OpenSession
from callboard.messages.checks import StrPath
from callboard.messages.events import Event
from callboard.messages.http import DailyUsage
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo, Spending
from callboard.providers.catalog import Catalog
from callboard.settings.agents import Agents
from callboard.settings.models import StandIn
from callboard.settings.settings import Settings
from callboard.threads.pools import Threads


class HostPort(Protocol):
    store: LogStore
    catalog: Catalog
    threads: Threads
    defaults: Settings  # sessions that are loaded later see a change
    recovery_mode: RecoveryMode  # change it only before the start
    is_closed: bool

    @property
    def agents(self) -> Agents: ...

    @property
    def is_running(self) -> bool: ...

    @property
    def is_shared(self) -> bool:
        """Whether other hosts may use its store at the same time."""

    def replace_models(self, stand_in: StandIn) -> None:
        """Have it choose every session's model, whatever names one. Call it before the start."""

    def reserve_sessions(self, mark: str) -> None:
        """Make hosts without this mark unfit for the sessions that it creates from now on."""

    def require_healthy(self) -> None:
        """Raises unless it is running and its store answers."""

    async def config(
        self,
        session_id: str | None,
        overrides: Mapping[str, Any],
        work_dir: StrPath | None = None,
        agent: str | None = None,
    ) -> SessionConfig:
        """What to create or resume a session with. `overrides` are checked fields of Settings."""

    async def create(
        self, config: SessionConfig, metadata: JsonObject, *, exist_ok: bool, history: object = ()
    ) -> OpenSession:
        """It checks `history`, which is messages in OpenAI's chat form."""

    async def resume(
        self,
        config: SessionConfig,
        purpose: Purpose = Purpose.USE,
        metadata: JsonObject | None = None,
    ) -> OpenSession:
        """The session must have `metadata`, if that is given."""

    async def find(self, session_id: str, *, loaded: bool = False) -> OpenSession | None:
        """It loads nothing. With `loaded`, it passes over a session that sleeps."""

    async def close_session(self, session_id: str) -> None:
        """Close it on whichever host has it, and load nothing."""

    async def read(self, page: Page) -> list[Event]: ...

    async def sessions(self, listing: Listing) -> list[SessionInfo]: ...

    async def delete_matching(
        self, metadata: JsonObject, cutoff: float | None, may_delete: MayDelete | None = None
    ) -> int:
        """Those with no event after `cutoff`. `may_delete` is asked about each one that matches."""

    async def usage(self, query: UsageQuery) -> Spending: ...

    async def daily_usage(self, query: UsageQuery, key: str | None) -> DailyUsage: ...

    async def statuses(self, metadata: JsonObject) -> list[Event]:
        """A `status.update` for each loaded session that has this metadata."""
