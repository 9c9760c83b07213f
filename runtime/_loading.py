"""Creates or reopens a log, and settles the settings that its session will have."""

from __future__ import annotations

import logging
import math
import os
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from attrs import Factory, define, evolve

from callboard._host import Host
from callboard._settings import Settings, StrPath, checked, existing_folder, same
from callboard._wiring import Wiring
from callboard.actors.audience import MAX_UNPUBLISHED
from callboard.actors.history import History
from callboard.actors.ledger import Ledger
from callboard.actors.outbox import Outbox
from callboard.actors.ports import Model, OpenLog
from callboard.actors.session_messages import Loaded
from callboard.actors.supervisor import Opened
from callboard.mcp import grants
from callboard.mcp.config import Server
from callboard.messages import codec, events
from callboard.messages.errors import CallboardError, session_closed
from callboard.messages.events import Event, Payload
from callboard.messages.plain import JsonObject, clean, plain
from callboard.messages.values import Image
from callboard.storage.jsonl import not_found
from callboard.tools import guidance, images
from callboard.tools.function import Tool
from callboard.tools.guidance import Guidance

if TYPE_CHECKING:
    from callboard._directory import Directory
    from callboard._session import Session

T = TypeVar("T")

_LOGGED = ("work_dir", "instructions", "permission", "turn_budget", "session_budget")

logger = logging.getLogger("callboard")


@define
class Loader:
    """Opens one session, at first and after each restart. It keeps the session's `settings`."""

    host: Host
    session_id: str
    overrides: Mapping[str, Any]
    directory: Directory
    parent: str | None = None
    depth: int = 0
    settings: Settings = Settings()
    metadata: JsonObject = Factory(dict)
    _born: float | None = None  # tells its log from a later one with the same id
    _opened: weakref.ref[Opened] | None = None

    def attach(self, opened: Opened) -> None:
        self._opened = weakref.ref(opened)  # what a model or a tool keeps must not keep the session

    def session(self) -> Session:
        if opened := self._opened and self._opened():
            return self.directory.handle(opened)
        raise session_closed(self.session_id)

    @property
    def is_in_its_log(self) -> bool:
        """Whether the log holds all its overrides, so that a new Loader would do as well."""
        return all(same(v, getattr(self.host.defaults, k)) for k, v in self._unloggable.items())

    @property
    def _unloggable(self) -> dict[str, Any]:
        logged = (*_LOGGED, "model") if isinstance(self.overrides.get("model"), str) else _LOGGED
        return {name: value for name, value in self.overrides.items() if name not in logged}

    async def create(self, metadata: JsonObject) -> Loaded:
        folder = self.overrides.get("work_dir") or await self.host.reads.run(existing_folder, ".")
        supplied = await self._supplied(metadata)
        granted = dict.fromkeys(await self.host.mcp.servers(), True) | supplied.get(
            "mcp_servers", {}
        )
        supplied["mcp_servers"] = {} if self.parent else granted  # a subagent has its parent's
        base = evolve(self.host.defaults, **supplied, work_dir=folder)
        self.settings = settings = base.overridden(self.overrides)
        servers = await self._servers()
        created = events.SessionCreated(
            format=codec.FORMAT,
            work_dir=str(folder),
            metadata=metadata,
            model=settings.model_name,
            instructions=settings.instructions,
            permission=settings.permission,
            tools=tuple(settings.tools),
            own_keys=settings.own_keys,
            guards=settings.guards,
            turn_budget=self.overrides.get("turn_budget"),
            session_budget=self.overrides.get("session_budget"),
            parent=self.parent,
            depth=self.depth,
        )
        found = await self.read_guidance()
        outbox = Outbox(self.session_id, 0)
        event, _ = outbox.stamp(None, created)
        opened = await self._seated(self.host.store.create, outbox.take_batch())
        ledger, history, self._born = Ledger(self.session_id), History(), event.ts
        ledger.apply(event)
        history.apply(None, created)
        async with self._or_unseated(opened):
            loaded = await self._wire(opened, ledger, history, found, servers)
        return evolve(loaded, unpublished=[event])

    async def resume(
        self,
        published: float = math.inf,
        failure: CallboardError | None = None,
        *,
        continue_turn: bool = False,
    ) -> Loaded:
        """`published` is the last `seq` that subscribers were sent, if the session had any."""
        ledger, history = Ledger(self.session_id), History()
        unpublished = deque[Event](maxlen=MAX_UNPUBLISHED)

        if self._born and not failure:  # it was unloaded, and another process may have changed it
            self.overrides = self._unloggable

        def fold(event: Event) -> None:
            if event.seq == 1:
                if event.ts != (self._born or event.ts):
                    raise not_found(self.session_id)
                self._born = event.ts
            ledger.apply(event)
            history.apply(event.turn_id, event.payload)
            if event.seq and event.seq > published:
                unpublished.append(event)

        opened = await self._seated(self.host.store.open, fold)
        async with self._or_unseated(opened):
            logged = ledger.settings
            if logged.work_dir == "." and "work_dir" not in self.overrides:
                text = f"Damage took the settings of session {self.session_id}. Give its work_dir."
                raise CallboardError("session.invalid_work_dir", text)
            reloaded = self.host.defaults.reloaded(logged, await self._supplied(logged.metadata))
            self.settings = reloaded.overridden(self.overrides)
            found = await self.read_guidance()
            if "tools" not in self.overrides and (lost := set(logged.tools) - set(reloaded.tools)):
                names = ", ".join(sorted(lost))
                logger.warning("Session %s resumes without its tools %s", self.session_id, names)
            return evolve(
                await self._wire(opened, ledger, history, found, await self._servers()),
                changes=self._changes(logged),
                continue_turn=continue_turn,
                abandon=ledger.serves_parent,
                failure=failure,
                unpublished=unpublished or ([opened.repair] if opened.repair else ()),
            )

    async def create_or_resume(self, metadata: JsonObject) -> Loaded:
        try:
            return await self.resume()
        except CallboardError as error:
            if error.code != "session.not_found":
                raise
        return await self.create(metadata)

    async def _seated(self, lock: Callable[[str, T], Awaitable[OpenLog]], argument: T) -> OpenLog:
        self.host.capacity.take_seat()
        try:
            return await lock(self.session_id, argument)
        except BaseException:
            self.host.capacity.leave_seat()
            raise

    @asynccontextmanager
    async def _or_unseated(self, opened: OpenLog) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            self.host.capacity.leave_seat()
            await opened.log.close()
            raise

    async def _servers(self) -> dict[str, Server]:
        if not (granted := self.settings.mcp_servers):
            return {}
        if lost := ", ".join(grants.lost(granted, await self.host.mcp.servers())):
            logger.warning("Session %s is without its MCP servers %s", self.session_id, lost)
        return await self.host.mcp.wanted(granted)

    async def _supplied(self, metadata: JsonObject) -> dict[str, Any]:
        configure = self.host.configure
        return checked(await configure(self.session_id, metadata) or {}) if configure else {}

    def _changes(self, logged: events.SessionCreated) -> list[Payload]:
        """Overrides last, so they are logged. What `configure` narrows lasts for this load."""
        before = events.SessionConfigured(
            work_dir=logged.work_dir,
            instructions=logged.instructions,
            permission=logged.permission,
            tools=logged.tools,
            own_keys=logged.own_keys,
            guards=logged.guards,
            turn_budget=logged.turn_budget,
            session_budget=logged.session_budget,
        )
        now: dict[str, Any] = {
            "work_dir": str(self.settings.work_dir),
            "instructions": self.settings.instructions,
            "permission": self.settings.permission,
            "tools": tuple(self.settings.tools),
            "turn_budget": self.settings.turn_budget,
            "session_budget": self.settings.session_budget,
        }
        after = evolve(before, **{name: now[name] for name in now.keys() & self.overrides.keys()})
        after = evolve(after, own_keys=self.settings.own_keys, guards=self.settings.guards)
        changes: list[Payload] = [after] if after != before else []
        if (model := self.settings.model_name) and model != logged.model:
            changes.append(events.SessionModel(model=model))
        return changes

    async def resolve_model(self, name: str | None) -> Model:
        settings = self.settings
        if settings.model is None or isinstance(settings.model, str):
            return await self.find_model(name)
        return settings.model

    async def find_model(self, name: str | None) -> Model:
        keys, headers = self.settings.api_keys, self.settings.headers
        return await self.host.catalog.resolve(name, api_keys=keys, headers=headers)

    async def keep_images(self, sources: Sequence[bytes | StrPath]) -> tuple[Image, ...]:
        """Check them all, and then store them."""
        images.require_few(len(sources))
        checked = []
        for number, source in enumerate(sources, 1):
            if not isinstance(source, bytes | str | os.PathLike):
                raise images.invalid(f"image {number}", "pass its bytes or its path")
            given = source if isinstance(source, bytes) else Path(source)
            name = f"image {number}" if isinstance(given, bytes) else clean(str(given))[:200]
            checked.append(await self.host.threads.run(images.checked, given, name))
        for image, data in checked:
            await self.host.store.put_image(self.session_id, image.id, data)
        return tuple(image for image, _ in checked)

    async def read_guidance(self) -> Guidance:
        settings = self.settings
        wanted = self.host.home, settings.work_dir, settings.agents_md, settings.skills
        return await self.host.reads.run(_guidance, *wanted)

    async def _wire(
        self,
        opened: OpenLog,
        ledger: Ledger,
        history: History,
        guidance: Guidance,
        servers: Mapping[str, Server],
    ) -> Loaded:
        self.metadata, self.depth = plain(ledger.settings.metadata), ledger.settings.depth
        for problem in guidance.problems:
            logger.warning("%s", problem)
        served: list[dict[str, Tool]] = []
        if servers:
            opened, served = await self.host.mcp.attach(servers, self.settings.work_dir, opened)
        wiring = Wiring(self, guidance, served)
        return Loaded(
            opened=opened,
            store=self.host.store,
            ledger=ledger,
            history=history,
            reload=self.resume,
            release=self.host.capacity.leave_seat,
            limits=self.settings.limits,
            launcher=wiring.launcher(),
            equip=wiring.equip,
        )


def _guidance(home: Path, work_dir: Path, agents_md: bool, skills: bool) -> Guidance:
    return guidance.read(home, existing_folder(work_dir), agents_md=agents_md, skills=skills)
