"""What a replayed session has in place of a store, a model, MCP servers and the clock."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import Factory, evolve, frozen

from callboard.actors.fallbacks import Choice
from callboard.actors.ports import Batch, ImageKey, Model, OpenLog, Page, Reopen
from callboard.hooks import Hook
from callboard.host.config import SessionConfig
from callboard.mcp import grants
from callboard.mcp.config import Server
from callboard.messages import events
from callboard.messages.conversation import ModelInfo, ModelReply, ModelRequest, ToolSpec
from callboard.messages.errors import CallboardError, not_found
from callboard.messages.events import Event
from callboard.messages.values import Budget
from callboard.rules.policy import Policy
from callboard.storage.records import events_in
from callboard.testing.replaying.moves import Move
from callboard.tools.arguments import Arguments
from callboard.tools.builtin.skill import skill_tool
from callboard.tools.external import ExternalTool
from callboard.tools.function import Tool
from callboard.tools.guidance import Guidance

_NEVER = 10**9


class OneLog:
    """A store with one log, in memory. It tells `on_event` of each new event, and of its close."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.on_event: Callable[[Event | None], None] = lambda _: None
        self.attachment: Callable[[ImageKey], bytes | None] = lambda _: None
        self._images: dict[str, bytes] = {}

    async def open(self, reopen: Reopen) -> OpenLog:
        for event in await self.read(Page(session_id=reopen.session_id)):
            reopen.visit(event)
        return OpenLog(log=_Log(self.events, self.on_event), last_seq=len(self.events))

    async def read(self, page: Page) -> list[Event]:
        if page.session_id != self.events[0].session_id:
            raise not_found(page.session_id)
        return self.events[page.after : page.until][: page.limit]

    async def sessions(self, _: object) -> list[Any]:
        return []

    async def put_image(self, key: ImageKey, data: bytes) -> None:
        self._images[key.image_id] = data

    async def get_image(self, key: ImageKey) -> bytes | None:
        return self._images.get(key.image_id) or self.attachment(key)

    async def create(self, _: object) -> OpenLog:
        raise CallboardError("replay.no_store", "A replay cannot make or delete sessions.")

    copy = delete = create

    async def close(self) -> None:
        self._images.clear()


@frozen
class _Log:
    _events: list[Event]
    _on_event: Callable[[Event | None], None]

    async def append(self, batch: Batch) -> None:
        for event in events_in(self._events[0].session_id, batch.lines):
            self._events.append(event)
            self._on_event(event)

    async def close(self) -> None:
        self._on_event(None)


@frozen
class LoggedModel:
    """It only has a name, since the Stage answers for it."""

    _reply: Callable[[], events.RequestCompleted | None]

    @property
    def info(self) -> ModelInfo:
        """Its window has no end, since the log says when history was compacted."""
        reply = self._reply()
        provider, _, name = ((reply and reply.model) or "logged/model").partition("/")
        return ModelInfo(
            provider=provider, id=name, input=("text", "image"), context_window=2**50, free=True
        )

    async def respond(self, request: ModelRequest) -> ModelReply:
        raise CallboardError("replay.no_model", "The log has no reply for this request.")


class AbsentTool(Tool):
    """One that the log shows, and that this replay does not have. It takes any arguments."""

    def __init__(self, name: str, *, needs_approval: bool, is_own: bool) -> None:
        self.is_own = is_own  # the session was given it, so today's app has no say
        self.function, self.name, self.needs_approval = print, name, needs_approval
        self.spec = ToolSpec(name=name, description="", parameters={"type": "object"})
        self.spec_chars = len(name)

    def check(self, given: Mapping[str, Any]) -> Arguments:
        return Arguments(dict(given), dict(given), {name: name for name in given})


@frozen(kw_only=True, eq=False)
class ReplayConfig(SessionConfig):
    """Today's settings, but for those that depend on the clock or reach the world."""

    logged_model: Model
    first_hook: Hook
    absent: Sequence[AbsentTool]
    shared_servers: Mapping[str, Server] = Factory(dict)
    move: Move | None
    live_tools: bool
    is_format_1: bool  # which does not say whether a permission was the session's own

    @property
    def hooks(self) -> tuple[Hook, ...]:
        return (self.first_hook, *super().hooks)

    async def restored(self, in_log: events.SessionCreated) -> SessionConfig:
        """With no agent to follow, it takes from the Harness what a new session would."""
        if not in_log.agent:
            today = evolve(self.host.defaults, **self.supplied)
            followed: dict[str, Any] = {
                "instructions": today.instructions,
                "tools": tuple(today.tools),
            }
            if not (self.is_format_1 or "permission" in in_log.chosen):
                followed["permission"] = today.permission
            in_log = evolve(in_log, **{k: v for k, v in followed.items() if k not in in_log.own})
        config = evolve(self, shared_servers=await self.host.mcp.servers())
        return await SessionConfig.restored(config, in_log)

    def overridden(self, overrides: Mapping[str, Any]) -> SessionConfig:
        config = super().overridden(overrides)
        settings = config.settings
        tools = {name: self._prepared(tool) for name, tool in settings.tools.items()}
        absent = (
            t for t in self.absent if t.is_own or self._would_have(t.name, settings.mcp_servers)
        )
        limits = evolve(
            settings.limits, approval_timeout=None, question_timeout=None, max_repeats=_NEVER
        )
        settings = evolve(
            settings,
            tools={**{tool.name: tool for tool in absent}, **tools},
            limits=limits,
            turn_budget=_timeless(settings.turn_budget),
            session_budget=_timeless(settings.session_budget),
            auto_name=False,
            snapshots=False,
        )
        return evolve(config, settings=settings)

    def _would_have(self, tool: str, granted: Mapping[str, grants.Grant]) -> bool:
        """Whether it may come from a skill or a server that this replay does without."""
        if tool == skill_tool().name:
            return not self.live_tools
        for name, grant in granted.items():
            server = self.shared_servers.get(name) if grant is True else grant
            if isinstance(server, Server):
                if not self.live_tools and _may_serve(name, server, tool):
                    return True
            elif server and grants.lost({name: grant}, {}) and _may_serve(name, Server(), tool):
                return True  # it was the session's own
        return False

    def policy(self) -> Policy:
        return self.move.policy(super().policy()) if self.move else super().policy()

    def _prepared(self, tool: Tool) -> Tool:
        tool = copy.copy(tool)
        if isinstance(tool, ExternalTool):
            tool.timeout = None
        if not self.live_tools:
            tool.replaces = None  # it looks at the file, which is not as it was
        return tool

    async def resolve_model(self, name: str | None) -> Choice:
        return self.logged_model

    async def servers(self) -> dict[str, Server]:
        return await super().servers() if self.live_tools else {}

    async def read_rules(self, *, is_new: bool) -> None:
        await super().read_rules(is_new=True)  # or a misspelt rule would pass every replay

    async def read_guidance(self) -> Guidance:
        """Never from the logged folder, or a log could have any AGENTS.md sent to a model."""
        folder = self.move.folder if self.move else self.host.home.resolve()
        moved = evolve(self, settings=evolve(self.settings, work_dir=folder))
        return await SessionConfig.read_guidance(moved)


def _may_serve(name: str, server: Server, tool: str) -> bool:
    """A name that was too long, or had other characters, is cut and ends in a digest."""
    if re.search(r"_[0-9a-f]{8}$", tool):
        return tool.startswith(f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', name[:16])}")
    own = tool.removeprefix(f"mcp__{name}__")
    return own != tool and server.allows(own)


def _timeless(budget: Budget | None) -> Budget | None:
    return budget and evolve(budget, seconds=None)
