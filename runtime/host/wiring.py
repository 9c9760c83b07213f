"""Makes the adapters that a loaded session works with, from its settings."""

from __future__ import annotations

import asyncio
import copy
import logging
import secrets
import weakref
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve, frozen

from callboard.actors.mailbox import Address, Nobody, to_completion
from callboard.actors.ports import ImageKey, Lease, Respond, Setup
from callboard.actors.process.process_table import TableMessage
from callboard.actors.session.messages import Assignment, Change, FromSubagent, Opened, Rewinder
from callboard.actors.state import waits
from callboard.actors.turn import model_call
from callboard.host import fitness, worktrees
from callboard.host.background import BackgroundRun
from callboard.host.config import SessionConfig
from callboard.host.host import Host
from callboard.interface.session import HostedSession
from callboard.mcp.asking import AskingWorkspace
from callboard.mcp.hub import Attachment
from callboard.messages import commands, events
from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import CallboardError, session_closed
from callboard.messages.values import Limits
from callboard.middleware.hook_runner import HookRunner
from callboard.process.launchers import Confinement
from callboard.process.local import LocalProcesses
from callboard.rules.judge import Judge
from callboard.settings import logged
from callboard.settings.settings import narrowest
from callboard.snapshots.recorder import Recorder
from callboard.snapshots.store import Store
from callboard.tools.builtin.coding import default_instructions
from callboard.tools.builtin.skill import skill_tool
from callboard.tools.external import ClientTool
from callboard.tools.function import Tool
from callboard.tools.guidance import Guidance
from callboard.tools.toolbox import Toolbox, offered

_DAMAGED = (
    "Records are missing from this session's log, and they may have narrowed its settings. "
    "It has no tools until it is resumed with a `permission`."
)

logger = logging.getLogger("callboard")


@frozen
class Wiring:
    config: SessionConfig
    _guidance: Guidance
    _served: Sequence[Mapping[str, Tool]]  # MCP servers' tools, which change in place
    _lease: Lease | None
    _attachment: Attachment

    @classmethod
    async def of(
        cls,
        config: SessionConfig,
        lease: Lease | None,
        mcp: Attachment,
        guidance: Guidance | None = None,
    ) -> Wiring:
        """A blocked session runs nothing, so it needs neither its folder nor its servers."""
        if config.refusal:
            return cls(config, Guidance(), (), lease, mcp)
        if guidance is None:
            await config.read_rules(is_new=False)
            guidance = await config.read_guidance()
        for problem in guidance.problems:
            logger.warning("%s", problem)
        served: Sequence[Mapping[str, Tool]] = ()
        if servers := await config.servers():
            folder, for_tenant = config.settings.work_dir, config.settings.for_tenant
            servers = await config.host.mcp.in_folder(servers, folder, for_tenant)
            served = await mcp.tools(config.session_id, servers, folder)
        return cls(config, guidance, served, lease, mcp)

    @property
    def limits(self) -> Limits:
        return self.config.settings.limits

    def rewinder(self) -> Rewinder:
        from callboard.host import rewinding  # few sessions need it

        return rewinding.Rewinder(self.config)

    def subagent_run(
        self, opened: Opened, assignment: Assignment, tell: Callable[[FromSubagent], None]
    ) -> BackgroundRun:
        return BackgroundRun(self.config.host.open_session(opened), self.config, assignment, tell)

    def binds_as(self, other: object) -> bool:
        assert isinstance(other, Wiring)
        mine, theirs = self.config.settings, other.config.settings
        is_as_wide = narrowest(mine.permission, theirs.permission) == theirs.permission
        before, now = other.config.policy(), self.config.policy()
        has_same_rules = before == now or not (before.rules or now.rules)
        return is_as_wide and has_same_rules and mine.for_tenant == theirs.for_tenant

    def starter(self) -> LocalProcesses:
        host, output_dir = self.config.host, self.config.output_dir
        return LocalProcesses(output_dir, host.threads, host.watchdog, self._confinement())

    def setup(self, opened: Opened, processes: Address[TableMessage]) -> Setup:
        config, host, settings = self.config, self.config.host, self.config.settings
        session_id, tools = config.session_id, self.tools()
        policy = config.policy()
        is_free = settings.permission == "allow" and not policy.rules
        judge = None if is_free else Judge(policy, settings.work_dir)
        workspace = AskingWorkspace(
            session_id=session_id,
            created_at=config.created_at,
            ask=partial(_ask, weakref.ref(opened), self.limits),
            work_dir=settings.work_dir,
            output_dir=config.output_dir,
            recorder=self._recorder(),
            env=settings.env,
            processes=processes,
            threads=host.threads,
            guidance=self._guidance,
            deps=settings.deps,
            judge=judge,
            lease=self._lease,
            session=partial(_session, host, session_id, weakref.ref(opened)),
            config=config,
            confinement=self._confinement(),
            key_prefix=f"{session_id}:{config.created_at or 0:.6f}:",
        )
        # The hooks go outside the tracing, so that a span is of the call that was really made.
        tracer = host.tracer.for_session(session_id) if host.tracer else None
        respond: Respond = tracer.respond if tracer else model_call.respond
        hooks = None
        if config.hooks:
            hooks = HookRunner(config.hooks, workspace, respond, weakref.ref(opened), self.limits)
            respond = hooks.respond
        system = self._system(tools, policy.exceptions)
        specs = sum(tool.spec_chars for tool in offered(tools, settings.permission, judge))
        trace = tracer.tool if tracer else None
        toolbox = Toolbox(
            tools,
            settings.permission,
            workspace,
            config.keep_images,
            hooks,
            trace,
            config.keep_documents,
        )
        return Setup(
            session_id=session_id,
            settings=settings,
            toolbox=toolbox,
            resolve_model=config.resolve_model,
            read_image=lambda image: host.store.get_image(
                ImageKey(session_id=session_id, image_id=image.id)
            ),
            system=system or None,
            preamble_chars=len(system.encode()) + specs,
            share=host.capacity.share(config.metadata),
            respond=respond,
            shows_live_output=not any(hook.after_tool for hook in config.hooks),
            trace_turn=tracer.turn if tracer else None,
            refusal=config.refusal,
            warning=_DAMAGED if settings.is_damaged else None,
        )

    async def changed(self, overrides: Mapping[str, Any], in_log: events.SessionCreated) -> Change:
        if "agent" in overrides:
            return await self._passed_on(overrides["agent"], in_log, "by_model" in overrides)
        if "client_tools" in overrides:  # even a host that cannot run the session may log these
            config = evolve(self.config, settings=self.config.settings.overridden(overrides))
            configured = evolve(in_log.configured(), chosen={**in_log.chosen, **overrides})
            return Change(evolve(self, config=config), [configured], None, False)
        config, base, model = self.config, self.config.base, None
        if choice := overrides.get("model"):
            if config.refusal and not config.refusal.code.startswith("model."):
                raise copy.copy(config.refusal)
            model = await config.usable_model(choice)
        config = config.overridden(overrides)
        to_log: list[events.Payload] = []
        if config.settings.for_tenant and not self.config.settings.for_tenant:
            to_log.append(events.SessionRestricted())
        with_own_events = {"for_tenant"} if config.settings.agent else {"for_tenant", "model"}
        if overrides.keys() - with_own_events:
            to_log += logged.configured(in_log, config.settings, base, overrides)
        is_own = not (isinstance(choice, str) or choice is base.model)
        return Change(evolve(self, config=config), to_log, model, is_own)

    async def end_subagents(self, session_ids: Sequence[str]) -> None:
        """It goes on if the parent closes, which would else leave one unended or loaded."""

        async def end_each() -> None:
            for session_id in session_ids:
                await self.config.host.end_subagent(session_id)

        await to_completion(end_each())

    async def _passed_on(self, name: str, in_log: events.SessionCreated, by_model: bool) -> Change:
        config = evolve(self.config, overrides=logged.unlogged(self.config.overrides))
        try:
            config.host.agents.require(name)
        except CallboardError as error:
            error.retryable = bool(config.refusal)  # this host soon lets go, for one that has it
            raise
        if name == in_log.agent and (by_model or not in_log.bound_by):
            return Change(self, [], None, False)
        if config.is_subagent:
            raise CallboardError("agent.not_allowed", "A subagent cannot pass its task on.")
        passed = config.host.agents.passed_on(
            in_log.passed_on(), config.settings, name, by_model=by_model
        )
        if config.refusal:  # the load that can run it will log the rest
            return Change(self, [passed], None, False)
        in_log = in_log.following(passed)
        config = await config.restored(in_log)
        config = config.overridden(config.overrides)
        if refusal := await fitness.of_model(config, in_log):
            raise refusal
        wiring = await Wiring.of(config, self._lease, self._attachment)
        return Change(wiring, [passed, *config.changes_to(in_log)], None, False)

    def _recorder(self) -> Recorder | None:
        settings = self.config.settings
        if not (settings.snapshots and settings.needs_folder):
            return None
        path, prefix = self.config.steps
        store = Store(str(path), str(settings.work_dir))
        return Recorder(store, settings.work_dir, prefix, self.config.host.threads)

    def _confinement(self) -> Confinement:
        settings, home = self.config.settings, self.config.host.home
        return Confinement(
            settings.launcher,
            settings.work_dir,
            home,
            settings.for_tenant,
            worktrees.for_sandbox(settings),
        )

    def tools(self) -> Mapping[str, Tool]:
        """Of two with one name, the first wins. So a client's never shadows the host's."""
        settings = self.config.settings
        tools = {} if settings.is_damaged else settings.tools
        if self._guidance.offered:
            tools = {skill_tool().name: skill_tool(), **tools}
        served: Any = self._served  # a ChainMap writes only to its first map
        if settings.client_tools and not settings.is_damaged:
            theirs = {each["name"]: ClientTool(ToolSpec(**each)) for each in settings.client_tools}
            served = (*served, theirs)
        return ChainMap(dict(tools), *served) if served else tools

    def _system(self, tools: Mapping[str, Tool], exceptions: Sequence[str]) -> str:
        settings, system = self.config.settings, self.config.settings.instructions
        if system is None:
            system = default_instructions(tools, settings.work_dir, settings.permission)
            if system and exceptions:
                system += f"\n\nThough the session is read-only, it allows: {', '.join(exceptions)}"
        parts = system, self._guidance.text()
        return "\n\n".join(part for part in parts if part and part.strip())


async def _ask(
    opened: weakref.ref[Opened], limits: Limits, call_id: str, question: str, options: Sequence[str]
) -> str | None:
    """Ask for a running call. As with a hook's wait, the question ends if that call is cut."""
    if (alive := opened()) is None:
        return None
    asked = events.QuestionAsked(
        id=f"{call_id}.{waits.HOOK}.{secrets.token_hex(6)}",
        question=question,
        options=tuple(options),
        deadline=waits.deadline(limits.question_timeout),
    )
    try:
        answer = await alive.address.ask(commands.OpenWait, asked)
    except asyncio.CancelledError:
        alive.address.tell(commands.CloseWait(Nobody(), asked.id))
        raise
    except CallboardError:  # the turn or the session has ended
        return None
    return answer.answer if isinstance(answer, events.QuestionAnswered) else None


def _session(host: Host, session_id: str, opened: weakref.ref[Opened]) -> HostedSession:
    """The reference is weak, so that a context which a tool keeps does not keep the session."""
    if alive := opened():
        return host.session_of(alive)
    raise session_closed(session_id)
