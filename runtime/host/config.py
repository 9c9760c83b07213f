"""One session's settings and identity, as a value, and what follows from them alone."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from attrs import Factory, evolve, field, frozen

from callboard.actors.fallbacks import Choice, Fallbacks
from callboard.actors.ports import ImageKey, Model
from callboard.hooks import Hook
from callboard.host.host import Host
from callboard.interface.files import Files, read_files
from callboard.mcp import grants
from callboard.mcp.config import Server
from callboard.messages import documents, events
from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import JsonObject, clean
from callboard.messages.requests import ReadOutput
from callboard.messages.values import Document, Image
from callboard.process.spool import Spool
from callboard.rules import home_file, spelling
from callboard.rules.policy import Policy
from callboard.settings import logged
from callboard.settings.folders import existing_folder
from callboard.settings.models import Models, members, name_of
from callboard.settings.policies import policy_of
from callboard.settings.settings import NO_RULES, Settings, checked, narrowest, same
from callboard.tools import guidance, images
from callboard.tools.guidance import Guidance

logger = logging.getLogger("callboard")


@frozen(kw_only=True, eq=False)
class SessionConfig:
    """A caller gives the fields up to `settings`. A load makes a copy that has the rest."""

    host: Host = field(repr=False)
    session_id: str
    overrides: Mapping[str, Any] = field(repr=False)
    parent: str | None = None  # only while the call that made this subagent has it open
    in_background: bool = False  # or while its parent does, since that call has ended
    depth: int = 0
    parents_steps: tuple[Path, str] | None = None  # the `steps` of that parent
    agent: str | None = None  # to give it
    keeps_agent: bool = False  # if it has one already
    wants_worktree: bool = False  # if it is new
    is_fork: bool = False  # and new, so that the Harness's subscribers are told of its creation
    settings: Settings = Settings()
    metadata: JsonObject = Factory(dict)
    created_at: float | None = None  # tells its log from a later one with the same id
    base: Settings = Settings()  # its agent's, or else the Harness's
    supplied: Mapping[str, Any] = field(factory=dict, repr=False)  # by `configure`
    in_log: events.SessionCreated | None = field(default=None, repr=False)  # at its load
    is_in_use: bool = False
    is_carried: bool = False
    refusal: CallboardError | None = None  # why this host cannot run it
    parents_call: tuple[str, str] | None = None  # a subagent's parent and call, if that is open

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return (
            self.host.hooks
            + self.settings.agent_hooks
            + self.settings.supplied_hooks
            + self.settings.hooks
        )

    @cached_property
    def output_dir(self) -> Path:
        return self.host.output_dir(self.session_id)

    @property
    def steps(self) -> tuple[Path, str]:
        """The store of its snapshots, which is its root's, and the prefix of its steps there."""
        if self.parents_steps:
            store, prefix = self.parents_steps
            return store, f"{prefix}{self.session_id}/"
        return self.host.snapshots_dir(self.session_id) / f"{self.created_at or 0:.6f}", ""

    @property
    def is_subagent(self) -> bool:
        return self.parent is not None

    @property
    def is_awaited(self) -> bool:
        return self.is_subagent and not self.in_background

    @property
    def is_in_its_log(self) -> bool:
        rest = logged.unlogged(self.overrides).items()
        return all(same(value, getattr(self.base, name)) for name, value in rest)

    @property
    def choices(self) -> Mapping[str, Any]:
        """Its overrides, but for a subagent's permission, which is its parent's choice."""
        return {k: v for k, v in self.overrides.items() if not (self.parent and k == "permission")}

    def overridden(self, overrides: Mapping[str, Any]) -> SessionConfig:
        settings = self.settings.overridden(overrides)
        return evolve(self, settings=settings, overrides={**self.overrides, **overrides})

    def overrides_for(self, found: Settings) -> Mapping[str, Any]:
        """Those of a get-or-create describe a new session, so they do not undo a handoff.

        Nor does the folder that a worktree was made from take a session out of that worktree.
        """
        overrides = self.overrides
        if found.worktree and overrides.get("work_dir") == found.given_folder:
            overrides = {**overrides, "work_dir": found.work_dir}
        wanted = overrides.get("permission")
        is_wider = wanted and narrowest(wanted, found.permission) != wanted
        if is_wider and self.keeps_agent and found.was_handed_on:
            return {k: v for k, v in overrides.items() if k != "permission"}
        return overrides

    async def ask_configure(self, metadata: JsonObject) -> dict[str, Any]:
        configure = self.host.configure
        asking = configure(self.session_id, metadata) if configure else None
        given = await asking if inspect.isawaitable(asking) else asking
        if not isinstance(given, Mapping | None):
            raise invalid_argument("configure must return a mapping of overrides, or None.")
        return {"supplied_hooks" if k == "hooks" else k: v for k, v in checked(given or {}).items()}

    async def base_for(self, passed: events.SessionAgent) -> Settings:
        base = self.host.agents.defaults(self.host.defaults, passed)
        if base.agent is None:
            return base
        shared = dict.fromkeys(await self.host.mcp.servers(), True)
        return evolve(base, mcp_servers={**shared, **base.mcp_servers})

    async def restored(self, in_log: events.SessionCreated) -> SessionConfig:
        """With the settings that this log gives, before the overrides."""
        base = await self.base_for(in_log.passed_on())
        settings = logged.restored(in_log, base, self.supplied, self.overrides)
        guards = self.host.hook_names.guards(in_log.guards)
        return evolve(self, base=base, in_log=in_log, settings=evolve(settings, hook_guards=guards))

    async def as_of(self, then: events.SessionCreated, now: events.SessionCreated) -> SessionConfig:
        """With the agent that it had earlier, for work which that agent began."""
        earlier = await self.restored(evolve(then, guards=now.guards))
        return earlier.overridden(self.overrides)

    def changes_to(self, in_log: events.SessionCreated) -> list[events.Payload]:
        """The events that bring the log up to these settings."""
        return [
            *logged.configured(in_log, self.settings, self.base, self.choices),
            *logged.switched(in_log, self.settings, self.base),
        ]

    async def servers(self) -> dict[str, Server]:
        settings, hub = self.settings, self.host.mcp
        if settings.is_damaged or not settings.mcp_servers:
            return {}
        if lost := ", ".join(grants.lost(settings.mcp_servers, await hub.servers())):
            logger.warning("Session %s is without its MCP servers %s", self.session_id, lost)
        return await hub.wanted(settings.mcp_servers)

    async def read_output(self, request: ReadOutput) -> str:
        spool = Spool(self.output_dir, request.task_id)
        return await self.host.threads.run(spool.read, request.offset, request.limit)

    def restricted(self) -> SessionConfig:
        return self.overridden({"for_tenant": True})

    async def resolve_model(self, name: str | None) -> Choice:
        chosen = self.settings.model
        return await self.usable_model(name if isinstance(chosen, str | None) else chosen)

    async def usable_model(self, choice: Models | None) -> Choice:
        """Of several, a session with keys of its own does without those that it has none for.

        It never falls back onto the host's key, or the host would pay whenever its own was spent.
        """
        first, *rest = members(choice) if choice else [None]
        if not rest:
            return await self._usable(first)
        found, unpaid = [], []
        for place, each in enumerate((first, *rest)):
            try:
                found.append(await self._usable(each, is_fallback=place > 0))
            except CallboardError as error:
                if not (error.code == "model.no_credentials" and self.settings.own_keys):
                    raise
                unpaid.append(error)
        if not found:
            raise unpaid[0]
        objects = (each for each in (first, *rest) if not isinstance(each, str | None))
        has_own_objects = not all(map(self._is_hosts, objects))
        return Fallbacks(
            name=name_of(choice) or "",
            models=tuple(found),
            outages=self.host.outages,
            account=self.session_id if self.settings.own_keys or has_own_objects else "",
        )

    async def _usable(self, choice: str | Model | None, *, is_fallback: bool = False) -> Model:
        """Raises unless the session has a key for it, and its budgets can bind it."""
        settings, stand_in = self.settings, self.host.stand_in
        model = await stand_in(choice) if stand_in else choice
        only_own_keys = (settings.for_tenant or is_fallback) and bool(settings.own_keys)
        if isinstance(model, str | None):
            model = await self.host.catalog.resolve(
                model,
                api_keys=settings.api_keys,
                headers=settings.headers,
                only_own_keys=only_own_keys,
            )
        elif only_own_keys and self._is_hosts(model) and not model.info.free:
            text = f"This session has keys of its own, and {model.info} would use the host's."
            raise CallboardError("model.no_credentials", text)
        budgets = filter(None, (settings.turn_budget, settings.session_budget))
        if any(b.cost for b in budgets) and model.info.cost.is_zero and not model.info.free:
            raise CallboardError(
                "model.no_price",
                f"{model.info} has no price, so a budget of cost cannot bind it. Give it a `cost` "
                "in models.json or in its ModelInfo, or set a budget of tokens.",
            )
        return model

    def _is_hosts(self, model: Model) -> bool:
        is_default = any(model is each for each in members(self.host.defaults.model or ()))
        return is_default or self.host.agents.has_model(model)

    def for_subagent(self, given: Mapping[str, Any], granted: Sequence[str] = ()) -> dict[str, Any]:
        """A child's overrides. What this session has of its own outranks the child's agent's."""
        settings, given = self.settings, dict(given)
        for name in (
            "deps",
            "env",
            "headers",
            "api_keys",
            "limits",
            "turn_budget",
            "session_budget",
        ):
            if not same(getattr(settings, name), getattr(self.base, name)):
                given.pop(name, None)
        is_restricted = "mcp_servers" in (*self.overrides, *settings.was_supplied) or (
            settings.agent and settings.mcp_servers != self.base.mcp_servers
        )
        if is_restricted and "mcp_servers" in given:
            servers = settings.mcp_servers
            given["mcp_servers"] = {
                k: servers[k] for k, v in given["mcp_servers"].items() if v and k in servers
            }
        own = given.get("permission", "allow"), given.get("rules", NO_RULES)
        inherited = self.policy().for_subagent(*own, granted)
        # Its log keeps what restricts it, for whoever opens or forks it without its parent.
        rules = evolve(inherited.rules, allow=()) if inherited else NO_RULES
        return {**settings.for_subagent(given), "inherited": inherited, "rules": rules}

    def policy(self) -> Policy:
        host, settings, in_log = self.host, self.settings, self.in_log
        home, agents = host.home_rules, host.agents.by_name
        folder = Path(settings.worktree.origin) if settings.worktree else settings.work_dir
        names = (*(in_log.bound_by if in_log else ()), settings.agent or "")
        return policy_of(
            settings,
            home=home.for_session(folder, settings.for_tenant) if home else NO_RULES,
            harness=host.defaults,
            agents=[agents[name].settings if name in agents else {} for name in names],
            supplied=self.supplied,
            chosen=logged.chosen_after(in_log.chosen if in_log else {}, self.choices),
        )

    async def read_rules(self, *, is_new: bool) -> None:
        """Read the home's, and refuse misspelt ones. A stored session loads whatever it has."""
        host, settings = self.host, self.settings
        has_tools = settings.tools or settings.mcp_servers
        if settings.needs_folder or (has_tools and host.home_rules is None):
            host.home_rules = await host.reads.run(home_file.read, host.home)
        own = self.overrides.get("rules", NO_RULES)
        if (is_new or own) and not self.parent and (shared := self.policy().rules):
            theirs = [agent.settings for agent in host.agents.by_name.values()]
            tools = [settings.tools, host.defaults.tools, *(a.get("tools", {}) for a in theirs)]
            servers = {*settings.mcp_servers, *await host.mcp.servers()}
            servers.update(name for agent in theirs for name in agent.get("mcp_servers", ()))
            spelling.check(own, shared, tools, servers)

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
        await self.keep({image.id: data for image, data in checked})
        return tuple(image for image, _ in checked)

    async def keep_documents(self, files: Files) -> tuple[Document, ...]:
        """Check them all, and then store them."""
        run = self.host.threads.run
        named = await run(read_files, files)
        checked = [await run(documents.checked, data, name) for name, data in named]
        await self.keep({document.id: data for document, data in checked})
        return tuple(document for document, _ in checked)

    async def keep(self, attached: Mapping[str, bytes]) -> None:
        for key, data in attached.items():
            await self.host.store.put_image(
                ImageKey(session_id=self.session_id, image_id=key), data
            )

    async def read_guidance(self) -> Guidance:
        settings = self.settings
        if not settings.needs_folder:
            return Guidance()
        wanted = self.host.home, settings.work_dir, *settings.wanted_guidance, settings.for_tenant
        return await self.host.reads.run(_guidance, *wanted)


def _guidance(
    home: Path, work_dir: Path, agents_md: bool, skills: bool, for_tenant: bool
) -> Guidance:
    folder = existing_folder(work_dir)
    if for_tenant and folder != work_dir:
        text = f"The work folder {work_dir} has been replaced with a link."
        raise CallboardError("session.invalid_work_dir", text)
    return guidance.read(home, folder, agents_md=agents_md, skills=skills, for_tenant=for_tenant)
