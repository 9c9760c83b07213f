"""One authorised request, and the sessions and folders that it may reach."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from callboard.actors.ports import Page
from callboard.actors.session.messages import Purpose
from callboard.api.harness import Harness
from callboard.host.fitness import BLOCKED
from callboard.host.open_session import OpenSession
from callboard.host.port import HostPort
from callboard.messages import codec
from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError, invalid_argument, not_found
from callboard.messages.events import Event, SessionAgent, TaskCompleted, TextDelta
from callboard.messages.json_safe import JsonObject, from_json
from callboard.messages.requests import Action, Restrict
from callboard.providers.local import embedded
from callboard.server import tenants
from callboard.server.access import Access, Grant, decide
from callboard.server.limits import MAX_PATH_CHARS
from callboard.server.parts import Parts
from callboard.server.streams import Events
from callboard.settings.models import members


@frozen
class Caller:
    """The other end of a request or of a WebSocket."""

    services: Parts
    headers: Mapping[str, str]
    scope: Mapping[str, Any]

    async def admit(
        self,
        action: Action,
        session_id: str | None = None,
        asks: JsonObject | None = None,
        *,
        by_log: bool = False,
    ) -> Admitted:
        """Another tenant's session and one that does not exist give the same answer.

        `by_log` costs a read of the store, but does not wait for a session that is being loaded.
        """
        if session_id is None or action == "create":
            metadata = asks or {}
        else:
            metadata = await _metadata_of(self.services.host, session_id, by_log=by_log)
        access = Access(
            action=action,
            session_id=session_id,
            metadata=metadata,
            headers=self.headers,
            scope=self.scope,
        )
        grant = await decide(self.services.auth, access)
        if session_id is not None and action != "create" and not grant.covers(metadata):
            raise not_found(session_id)
        return Admitted(self, grant, session_id, metadata, action)


@frozen
class Admitted:
    caller: Caller
    grant: Grant
    session_id: str | None
    metadata: JsonObject  # on which it was authorised
    action: Action | None = None

    @property
    def services(self) -> Parts:
        return self.caller.services

    @property
    def harness(self) -> Harness:
        return self.services.harness

    @property
    def host(self) -> HostPort:
        return self.services.host

    async def session(
        self, *, continue_turn: bool = False, agent: str | None = None
    ) -> OpenSession:
        """A read leaves the session as it is. A tenant that changes it makes it a tenant's."""
        assert self.session_id is not None
        restricts = self.is_tenant and self.action != "read"
        overrides = {"for_tenant": True} if restricts else {}
        config = await self.host.config(self.session_id, overrides, agent=agent)
        purpose = Purpose.CONTINUE if continue_turn else Purpose.USE
        purpose = Purpose.READ if self.action == "read" else purpose
        session = await self.host.resume(config, purpose, self.metadata)
        if session.metadata != self.metadata:  # its id was taken again while the host decided
            raise not_found(session.id)
        if restricts:
            config = await session.config()
            settings, host = config.settings, config.host
            is_unknown = self.action == "drive" and getattr(config.refusal, "code", "") == BLOCKED
            if is_unknown or host.agents.may_need_folder(host.defaults, settings):
                await self._require_own(settings.work_dir)
            if not settings.for_tenant:
                await session.send(Restrict())
        return session

    async def _require_own(self, folder: Path) -> None:
        shared = self.services.work_roots if self.grant.work_roots is None else ()
        await self.host.threads.run(tenants.require_unshared, folder, self._roots, shared)

    async def require_change_of_agent(self, name: str | None) -> None:
        """Work that is queued or scheduled would use the new agent's tools, with no more checks."""
        self.require_agent(name)
        if name is not None and self.is_tenant:
            config = await (await evolve(self, action="read").session()).config()
            agents, defaults = config.host.agents, config.host.defaults
            theirs = agents.defaults(defaults, SessionAgent(agent=name))
            if name not in agents.by_name or agents.may_need_folder(defaults, theirs):
                await self._require_own(config.settings.work_dir)

    @property
    def is_tenant(self) -> bool:
        return bool(self.grant.metadata)

    def visible(self, event: Event) -> Event:
        if type(event.payload) is TextDelta:  # which most are
            return event
        if event.type == "session.rewound":  # its copies of old messages would escape redaction
            return evolve(event, payload=evolve(event.payload, restored=()))
        return tenants.without_instructions(event) if self.is_tenant else event

    def encoded(self, event: Event) -> bytes:
        return self.caller.services.events.encode(self.visible(event))

    def as_sent(self, event: Event) -> Event:
        """The event as the client would get it, since the host's `events` service may redact."""
        if getattr(self.services.events.encode, "__func__", None) is Events.encode:
            return self.visible(event)
        return codec.event_of(event.session_id, from_json(self.encoded(event))) or _nothing(event)

    async def may_see(self, session_id: str) -> bool:
        return self.grant.covers(await _metadata_of(self.host, session_id))

    async def may_delete(self, session_id: str) -> bool:
        """A client may delete in bulk only what it may delete one by one."""
        try:
            await self.caller.admit("delete", session_id)
        except CallboardError as error:
            if error.code not in ("auth.forbidden", "session.not_found"):
                raise
            return False
        return True

    def may_choose(self, agent: str) -> bool:
        """Another agent may have other tools, so a tenant picks only those that its Grant names."""
        return not self.is_tenant if self.grant.agents is None else agent in self.grant.agents

    def require_agent(self, name: str | None) -> None:
        if name is not None and not self.may_choose(name):
            raise CallboardError("auth.forbidden", f"You may not choose the agent {name!r}.")

    def within_scope(self, wanted: JsonObject) -> JsonObject:
        if any(wanted.get(key, value) != value for key, value in self.grant.metadata.items()):
            raise CallboardError("auth.forbidden", "That metadata is not yours to use.")
        return {**wanted, **self.grant.metadata}

    async def folder(self, work_dir: str | None) -> Path:
        run = self.host.threads.run
        if self.is_tenant and self.grant.work_roots is None and self._roots:
            await run(tenants.make, Path(self._roots[0]))
        return await run(_confined, work_dir or ".", self._roots)

    async def require_repository(self, folder: Path) -> None:
        """A worktree holds the whole repository, so its top must be within the roots too."""
        if self.is_tenant:  # it could mislead the host's git, or read other tenants' branches
            raise CallboardError("auth.forbidden", "A tenant cannot ask for a worktree.")
        await self.folder(str(await self.host.threads.run(_top_of_repository, folder)))

    @property
    def _roots(self) -> Sequence[StrPath]:
        if self.grant.work_roots is not None:
            return self.grant.work_roots
        if self.is_tenant and (parent := self.services.tenants_dir):
            return [tenants.own_folder(parent, self.grant.metadata)]
        return self.services.work_roots

    async def check_model(self, name: str | None) -> None:
        """An embedded model is a download or a local file, so only the host may choose one."""
        if name is None or name == self.host.defaults.model_name:
            return
        for each in map(str, members(name)):
            if each.startswith(f"{embedded.PROVIDER}/"):
                text = "Only the host can choose an embedded model."
                raise CallboardError("auth.forbidden", text)
            await self.host.catalog.require_known(each)


async def _metadata_of(host: HostPort, session_id: str, *, by_log: bool = False) -> JsonObject:
    try:
        if not by_log and (session := await host.find(session_id, loaded=True)):
            return session.metadata
        for created in await host.read(Page(session_id=session_id, limit=1)):
            return getattr(created.payload, "metadata", {})
    except CallboardError as error:  # the operation will meet it again, once it is authorised
        if error.code == "store.unavailable":  # which must not pass for another tenant's session
            raise
    return {}


def _top_of_repository(folder: Path) -> Path:
    return next((top for top in (folder, *folder.parents) if (top / ".git").exists()), folder)


def _confined(work_dir: str, roots: Sequence[StrPath]) -> Path:
    """A relative path starts at the first root. Links are followed before the check."""
    if len(work_dir) > MAX_PATH_CHARS:
        raise invalid_argument(f"work_dir may have at most {MAX_PATH_CHARS:,} characters.")
    with suppress(OSError, ValueError, RuntimeError):
        real = [Path(root).expanduser().resolve() for root in roots]
        if real and any(map((folder := (real[0] / work_dir).resolve()).is_relative_to, real)):
            return folder
    listed = ", ".join(map(str, roots)) or "none"
    text = f"The work folder {work_dir[:200]!r} is not inside the server's roots: {listed}."
    raise CallboardError("session.outside_roots", text)


def _nothing(event: Event) -> Event:
    """In place of one that was given a type which clients do not know. It shows nothing."""
    return evolve(event, payload=TaskCompleted())
