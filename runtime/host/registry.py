"""Opens, finds and deletes sessions through the Guardian. It is the host behind `HostPort`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from attrs import evolve

from callboard.actors.guardian import Find, GetSessions, GuardianMessage, Open
from callboard.actors.mailbox import Address, to_completion
from callboard.actors.ports import IndexedStore, Listing, Page, UsageQuery
from callboard.actors.session.messages import Found, Opened, Peek, Purpose, Wake
from callboard.host import billing, children, forking, loader, worktrees
from callboard.host.config import SessionConfig
from callboard.host.deleting import Deletion, MayDelete
from callboard.host.fitness import BLOCKED
from callboard.host.host import Host, RecoveryMode
from callboard.host.importing import checked_history
from callboard.host.open_session import OpenSession
from callboard.host.stored import require_metadata
from callboard.messages import requests
from callboard.messages.checks import StrPath, checked_agent, new_id, valid_id
from callboard.messages.commands import Close
from callboard.messages.errors import CallboardError, already_exists, harness_closed, locked
from callboard.messages.events import Event, StatusUpdate
from callboard.messages.http import DailyUsage
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo, Spending
from callboard.settings.agents import Agents
from callboard.settings.folders import existing_folder
from callboard.settings.logged import unlogged
from callboard.settings.models import StandIn
from callboard.settings.settings import Settings
from callboard.storage.describing import scanned
from callboard.storage.folds import session_state_of

_PEEK_TIMEOUT = 2.0  # for a session that is loading or leaving, which a hung disk can hold up


class Registry:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.store, self.catalog, self.threads = host.store, host.catalog, host.threads
        self.is_closed = False
        self._in_use: WeakValueDictionary[str, OpenSession] = WeakValueDictionary()

    @property
    def agents(self) -> Agents:
        return self.host.agents

    def replace_models(self, stand_in: StandIn) -> None:
        self.host.stand_in = stand_in

    def reserve_sessions(self, mark: str) -> None:
        self.host.hook_names = evolve(self.host.hook_names, mark=mark)

    @property
    def defaults(self) -> Settings:
        return self.host.defaults

    @defaults.setter
    def defaults(self, settings: Settings) -> None:
        self.host.defaults = settings

    @property
    def recovery_mode(self) -> RecoveryMode:
        return self.host.recovery_mode

    @recovery_mode.setter
    def recovery_mode(self, mode: RecoveryMode) -> None:
        self.host.recovery_mode = mode

    @property
    def is_running(self) -> bool:
        return self.host.guardian is not None and not self.is_closed

    @property
    def is_shared(self) -> bool:
        return self.host.has_replicas

    def guardian(self, *, while_draining: bool = False) -> Address[GuardianMessage]:
        if self.is_closed and not (while_draining and self.host.guardian):
            raise harness_closed()
        if self.host.guardian is None:
            text = "The Harness has not started. Use `async with`, or await start()."
            raise CallboardError("harness.not_started", text)
        return self.host.guardian

    def require_healthy(self) -> None:
        self.guardian()
        if stall := self.host.writes.stall():
            raise stall

    # Opening

    async def config(
        self,
        session_id: str | None,
        overrides: Mapping[str, Any],
        work_dir: StrPath | None = None,
        agent: str | None = None,
    ) -> SessionConfig:
        self.guardian()
        if agent is not None:
            self.host.agents.require(checked_agent("agent", agent))
        session_id = valid_id(new_id() if session_id is None else session_id)
        if work_dir is not None:
            run = self.host.reads.run if isinstance(work_dir, str | Path) else self.threads.run
            overrides = {**overrides, "work_dir": await run(existing_folder, work_dir)}
        return SessionConfig(
            host=self.host, session_id=session_id, overrides=overrides, agent=agent
        )

    async def create(
        self, config: SessionConfig, metadata: JsonObject, *, exist_ok: bool, history: object = ()
    ) -> OpenSession:
        config = evolve(config, keeps_agent=True)  # it may have been handed on since its creation
        imported = (
            None if history in ((), None) else await self.threads.run(checked_history, history)
        )
        create = loader.create_or_resume if exist_ok else loader.create
        load = partial(create, config, metadata, imported)
        session = await self._open(config, load, Purpose.USE, metadata, exist_ok)
        if config.wants_worktree:
            worktrees.require_one(session.id, (await session.config()).settings.worktree)
        return session

    async def resume(
        self,
        config: SessionConfig,
        purpose: Purpose = Purpose.USE,
        metadata: JsonObject | None = None,
    ) -> OpenSession:
        load = partial(loader.resume, config, purpose, metadata=metadata)
        return await self._open(config, load, purpose)

    async def fork(self, source: OpenSession, request: requests.ForkSession) -> OpenSession:
        last, theirs = await source.last_seq(), await source.config()
        narrowed: dict[str, Any] = {"permission": theirs.settings.permission}
        if "tools" not in theirs.settings.lacks:
            narrowed["tools"] = tuple(theirs.settings.tools)
        if theirs.refusal and theirs.refusal.code == BLOCKED:
            # This host does not know its settings.
            narrowed = {}
        config = await self.config(request.id, unlogged(theirs.overrides))
        self.host.capacity.take_slot()  # so that a refusal comes before the copy
        try:
            target = config.session_id
            async with worktrees.sharing(theirs, target):
                cut = await forking.fork(self.store, source.id, target, last, request.at, narrowed)
        finally:
            self.host.capacity.free_slot()
        load = partial(loader.resume, evolve(config, is_fork=True), Purpose.USE, cut)
        fork = await self._open(config, load, Purpose.USE)
        if theirs.settings.snapshots:
            from callboard.host import file_rewinds  # few sessions need it

            await file_rewinds.share(theirs, fork.config)
        return fork

    async def open_child(
        self,
        parent: OpenSession,
        child: SessionConfig,
        *,
        may_create: bool,
        is_wanted: Callable[[], bool],
    ) -> OpenSession:
        return await children.open_child(
            self, parent, child, may_create=may_create, is_wanted=is_wanted
        )

    async def parent_of(self, config: SessionConfig) -> OpenSession:
        assert config.parents_call
        return await self.resume(await self.config(config.parents_call[0], {}))

    async def _open(
        self,
        config: SessionConfig,
        load: Callable[[], Awaitable[Found]],
        purpose: Purpose,
        metadata: JsonObject | None = None,
        exist_ok: bool = True,
    ) -> OpenSession:
        """Load the session, or join it if it is open and has what the caller asks for."""
        ours = None

        async def load_and_note() -> Found:
            nonlocal ours
            found = await load()
            ours = found.config
            return found

        while True:
            guardian = self.guardian(while_draining=config.is_subagent)
            opened = await guardian.ask(Open, config.session_id, load_and_note, config.is_subagent)
            is_ours = opened.config is ours
            try:
                if is_ours or await self._may_join(opened, config, metadata, exist_ok):
                    session = self.session(opened)
                    await session.address.ask(Wake, purpose)  # by then, any repairs are durable
                    if config.agent:
                        await _give_agent(session, config)
                    return session
            except CallboardError as error:
                if is_ours and config.is_subagent:  # no call will have it to close
                    await self.session(opened).close_here()
                # Else it was closing, or was deleted while it slept.
                if is_ours or error.code not in ("session.closed", "session.not_found"):
                    raise

    async def _may_join(
        self, opened: Opened, wanted: SessionConfig, metadata: JsonObject | None, exist_ok: bool
    ) -> bool:
        """False if it was closed so that it can be loaded as wanted. Raises if it cannot be."""
        if wanted.is_subagent and not opened.config.is_subagent:
            raise locked(wanted.session_id)
        if exist_ok and not (wanted.overrides or metadata):
            return True
        session_id, is_held = wanted.session_id, wanted.session_id in self._in_use
        session = self.session(opened)
        config = await session.config()
        given = wanted.overrides_for(config.settings)
        conflicts = config.settings.conflicts(given)
        is_lockdown = given.get("permission") == "read_only" and "rules" not in given
        if is_lockdown and config.policy().exceptions:
            conflicts.append("rules")  # given alone, it closes what allow rules have opened
        is_foreign = not (metadata or {}).items() <= config.metadata.items()
        is_in_the_way = conflicts or is_foreign or not exist_ok
        could_go = config.is_in_its_log and not is_held
        if is_in_the_way and could_go and not await opened.address.ask(Peek):
            await opened.address.ask(Close, 0)  # it slept, and only awaited the garbage collector
            return False
        if not exist_ok:
            raise already_exists(session_id)
        require_metadata(session_id, config.metadata, metadata)
        if config.settings.is_mended_by(wanted.overrides):
            await session.close_here(handover=True)
            return False
        if conflicts:
            other = "other rules" if conflicts[0] == "rules" else f"another {conflicts[0]}"
            text = f"Session {session_id} is open with {other}. Close it first."
            raise CallboardError("session.conflict", text)
        return True

    def session(self, opened: Opened) -> OpenSession:
        """The same object, for as long as anybody holds it."""
        session = self._in_use.get(opened.config.session_id)
        if session is None or session.address is not opened.address:
            session = self._in_use[opened.config.session_id] = OpenSession(opened, self)
        return session

    # Without loading

    async def find(self, session_id: str, *, loaded: bool = False) -> OpenSession | None:
        opened = await self.guardian(while_draining=loaded).ask(Find, session_id, loaded)
        return self.session(opened) if opened else None

    async def loaded(self) -> list[OpenSession]:
        return list(map(self.session, await self.guardian().ask(GetSessions)))

    async def statuses(self, metadata: JsonObject) -> list[Event]:
        sessions = (s for s in await self.loaded() if metadata.items() <= s.metadata.items())
        asks = [session.address.ask(Peek) for session in sessions]
        if asks:
            await asyncio.wait(asks, timeout=_PEEK_TIMEOUT)
        answers = [ask.result() for ask in asks if not (ask.cancel() or ask.exception())]
        return [
            Event(
                session_id=status.session_id,
                seq=None,
                ts=time.time(),
                turn_id=None,
                payload=StatusUpdate(status=status),
            )
            for status in filter(None, answers)
        ]

    async def read(self, page: Page) -> list[Event]:
        self.guardian()
        valid_id(page.session_id)
        return await self.store.read(page)

    async def sessions(self, listing: Listing) -> list[SessionInfo]:
        self.guardian()
        if isinstance(self.store, IndexedStore):
            return await self.store.sessions(listing)
        return await scanned(self.store, listing, [session.id for session in await self.loaded()])

    async def close_session(self, session_id: str) -> None:
        session, peers = await self.find(session_id), self.host.peers
        if peers and not peers.owns(session_id) and await self._is_shared(session_id):
            await to_completion(peers.close_at_owner(session_id))
        if session:
            await session.close_here()

    async def _is_shared(self, session_id: str) -> bool:
        """On files, a session that no host carries on belongs to the process that has it."""
        if self.host.has_replicas:
            return True
        with suppress(CallboardError):
            return self.host.recovery.is_carried(await session_state_of(self.store, session_id))
        return False

    async def delete(self, session_id: str) -> None:
        deletion = Deletion(self.host, self.guardian(), self.close_session)
        async with deletion.finishing():
            await deletion.one(session_id)

    async def delete_matching(
        self, metadata: JsonObject, cutoff: float | None, may_delete: MayDelete | None = None
    ) -> int:
        deletion = Deletion(self.host, self.guardian(), self.close_session)
        async with deletion.finishing():
            await deletion.matching(metadata, cutoff, may_delete)
        return len(deletion.deleted)

    async def usage(self, query: UsageQuery) -> Spending:
        self.guardian()
        return await billing.usage(self.host, query)

    async def daily_usage(self, query: UsageQuery, key: str | None) -> DailyUsage:
        self.guardian()
        return await billing.daily_usage(self.host, query, key)


async def _give_agent(session: OpenSession, wanted: SessionConfig) -> None:
    """To one that was open already, here or on another host."""
    present = (await session.send(requests.GetStatus())).agent
    if wanted.agent and present != wanted.agent and not (wanted.keeps_agent and present):
        await session.send(requests.SetAgent(agent=wanted.agent))
