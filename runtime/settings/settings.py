"""Every setting of a session, declared once: its default, its check, and what the log keeps of it.

To add one, give it a line in `Settings`, and its public type in `Defaults`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, TypedDict, get_args

from attrs import Factory, evolve, field, fields, frozen

from callboard.actors.ports import Model, Summarizer
from callboard.hooks import Hook
from callboard.mcp import grants
from callboard.mcp.config import McpServers, from_mapping
from callboard.messages.checks import checked_text
from callboard.messages.errors import invalid_argument
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import Budget, Limits, ModelSettings, Permission, Worktree
from callboard.process.launchers import Launcher, confines
from callboard.providers.config.credentials import KEY_HEADERS
from callboard.rules.policy import Policy
from callboard.rules.rule import Rules
from callboard.settings import models
from callboard.settings.models import Models, name_of as name_of
from callboard.tools.builtin.coding import has_coding_tools
from callboard.tools.function import Tool, ToolLike, by_name

PERMISSIONS: tuple[Permission, ...] = get_args(Permission)
NO_RULES = Rules()
HANDOFF = "handoff_to_"  # begins the name of each such tool. A subagent is given none.


class Defaults(TypedDict, total=False):
    """The settings that a Harness gives to its sessions. None means the same as leaving one out."""

    model: str | Model | Sequence[str | Model] | None
    model_settings: ModelSettings | None
    tools: Iterable[ToolLike] | None
    instructions: str | None
    permission: Permission | None
    rules: Rules | None
    env: Mapping[str, str] | None
    limits: Limits | None
    summarizer: Summarizer | None
    auto_name: bool | None
    agents_md: bool | None
    skills: bool | None
    snapshots: bool | None
    deps: object
    hooks: Sequence[Hook] | None
    launcher: Launcher | None
    mcp_servers: McpServers | None
    turn_budget: Budget | None
    session_budget: Budget | None


class Overrides(Defaults, total=False):
    """The settings that one session may have of its own, in place of the Harness's."""

    api_keys: Mapping[str, str] | None
    headers: Mapping[str, Mapping[str, str]] | None


Configure = Callable[[str, JsonObject], Awaitable[Overrides | None]]


class Logged(Enum):
    """What the log keeps of a setting."""

    FIELD = "its value, in a field of `session.created`"
    CHOICE = "its value, in `chosen`, if the session was given one; else it follows the Harness"
    GUARD = "only that the session had its own, so that it does no work without it"
    OTHERWISE = "`logged.py` has a rule of its own for it"


@frozen
class Rule:
    expected: str  # for the error
    accepts: Callable[[Any], object]
    logged: Logged
    convert: Callable[[Any], object] | None = None
    is_inherited: bool = True  # by subagents


def _setting(default: object, *rule: Any, **more: Any) -> Any:
    """No repr shows it, since it may hold a key."""
    return field(default=default, repr=False, metadata={"rule": Rule(*rule, **more)})


def _is(*kinds: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, kinds)


def _is_text_map(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(x, str) for x in (*value, *value.values()))


def _is_permission(value: object) -> bool:
    return isinstance(value, str) and value in PERMISSIONS


_EMPTY: object = Factory(dict)
_FLAG = "True or False", _is(bool), Logged.CHOICE
_BUDGET = "a Budget", _is(Budget), Logged.FIELD


@frozen(kw_only=True)
class Settings:
    model: Models | None = _setting(
        None,
        '"provider/id", an object with `info` and `respond`, or a list of those',
        models.is_valid,
        Logged.OTHERWISE,
        models.normal,
    )
    model_settings: ModelSettings = _setting(
        ModelSettings(), "a ModelSettings", _is(ModelSettings), Logged.CHOICE
    )
    tools: Mapping[str, Tool] = _setting(
        _EMPTY, "a list of functions", _is(Iterable), Logged.GUARD, by_name
    )
    instructions: str | None = _setting(None, "a string", _is(str), Logged.FIELD)
    permission: Permission = _setting(
        "ask", '"ask", "allow" or "read_only"', _is_permission, Logged.CHOICE
    )
    rules: Rules = _setting(NO_RULES, "a Rules", _is(Rules), Logged.CHOICE)  # of one level
    limits: Limits = _setting(Limits(), "a Limits", _is(Limits), Logged.CHOICE)
    auto_name: bool = _setting(False, *_FLAG, is_inherited=False)
    agents_md: bool | None = _setting(None, *_FLAG)
    skills: bool | None = _setting(None, *_FLAG)
    snapshots: bool = _setting(True, *_FLAG)
    turn_budget: Budget | None = _setting(None, *_BUDGET)
    session_budget: Budget | None = _setting(None, *_BUDGET)
    deps: object = _setting(None, "any object", _is(object), Logged.GUARD)
    env: Mapping[str, str] = _setting(
        _EMPTY, "a mapping of strings to strings", _is_text_map, Logged.GUARD, dict
    )
    api_keys: Mapping[str, str] = _setting(
        _EMPTY, "a mapping of providers to keys", _is_text_map, Logged.OTHERWISE, dict
    )
    headers: Mapping[str, Mapping[str, str]] = _setting(
        _EMPTY,
        "a mapping of providers to their headers",
        lambda value: isinstance(value, Mapping) and all(map(_is_text_map, value.values())),
        Logged.GUARD,
        lambda value: {provider: dict(headers) for provider, headers in value.items()},
    )
    summarizer: Summarizer | None = _setting(None, "an async function", callable, Logged.GUARD)
    hooks: tuple[Hook, ...] = _setting(
        (),
        "a list of callboard.hooks.Hook",
        lambda value: isinstance(value, list | tuple) and all(map(_is(Hook), value)),
        Logged.OTHERWISE,
        tuple,
    )
    launcher: Launcher | None = _setting(
        None,
        "an object with a `wrap` method",
        lambda value: hasattr(value, "wrap") and not isinstance(value, type),
        Logged.GUARD,
    )
    mcp_servers: Mapping[str, grants.Grant] = _setting(
        _EMPTY,
        "a mapping of names to servers",
        _is(Mapping),
        Logged.OTHERWISE,
        lambda value: from_mapping(value) if value else {},
    )

    # These are not overrides. A load works them out.
    work_dir: Path = Path()
    worktree: Worktree | None = None
    agent: str | None = None
    inherited: Policy | None = None  # what binds a subagent, if there are any rules
    was_handed_on: bool = False  # by a model
    agent_hooks: tuple[Hook, ...] = ()  # after the Harness's
    hook_guards: tuple[str, ...] = ()  # the names of the Harness's hooks, for the log
    was_supplied: tuple[str, ...] = ()  # what `configure` gave it, on this load or an earlier one
    supplied_hooks: tuple[Hook, ...] = ()  # from `configure`: after those, before `hooks`
    for_tenant: bool = False
    client_tools: Sequence[JsonObject] = field(default=(), repr=False)  # a chat client's specs
    is_damaged: bool = False  # records are missing from its log, so it is offered no tools
    lacks: tuple[str, ...] = ()  # those of its own settings that this load was not given
    overriding: tuple[str, ...] = ()  # those that it has in place of what `configure` supplies

    def for_subagent(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """A child's overrides. What it has of its `own` never loosens what binds its parent."""
        values = {each.name: getattr(self, each.name) for each in fields(Settings)}
        reset = (name for name, rule in RULES.items() if not rule.is_inherited)
        values |= {name: getattr(Settings(), name) for name in reset}
        values |= {
            "agent": None,
            "agent_hooks": (),
            "client_tools": (),
            **({"mcp_servers": {}} if "tools" in own else {}),
        }
        hooks = self.agent_hooks + self.hooks + own.get("hooks", ())
        tools: Mapping[str, Tool] = own.get("tools", self.tools)
        companions = {each.name for tool in tools.values() for each in tool.companions}
        tools = {name: tool for name, tool in tools.items() if name not in companions}
        return {
            **values,
            **own,
            "tools": {k: v for k, v in tools.items() if not (v.agent and k.startswith(HANDOFF))},
            "permission": narrowest(self.permission, own.get("permission", "allow")),
            "hooks": tuple({id(hook): hook for hook in hooks}.values()),
            "launcher": self.launcher
            if confines(self.launcher)
            else own.get("launcher", self.launcher),
            "api_keys": {**own.get("api_keys", {}), **self.api_keys},
        }

    def has_tool(self, name: str) -> bool:
        return name in self.tools or any(name == each["name"] for each in self.client_tools)

    @property
    def model_name(self) -> str | None:
        return name_of(self.model)

    @property
    def own_keys(self) -> tuple[str, ...]:
        by_header = (p for p, own in self.headers.items() if KEY_HEADERS & set(map(str.lower, own)))
        return tuple(dict.fromkeys((*self.api_keys, *by_header)))

    @property
    def wanted_guidance(self) -> tuple[bool, bool]:
        """Whether to read AGENTS.md, and whether to read skills."""
        coding = has_coding_tools(self.tools)
        return (
            coding if self.agents_md is None else self.agents_md,
            coding if self.skills is None else self.skills,
        )

    @property
    def given_folder(self) -> Path:
        """The work folder, or the one that its worktree was made from."""
        if self.worktree and self.work_dir.is_relative_to(self.worktree.folder):
            return Path(self.worktree.origin)
        return self.work_dir

    @property
    def needs_folder(self) -> bool:
        return has_coding_tools(self.tools) or any(self.wanted_guidance)

    def overridden(self, overrides: Mapping[str, Any]) -> Settings:
        """Each replaces a setting, but MCP servers are replaced one by one."""
        if servers := self.mcp_servers:
            overrides = {
                **overrides,
                "mcp_servers": {**servers, **overrides.get("mcp_servers", {})},
            }
        return evolve(self, **overrides)

    def is_mended_by(self, overrides: Mapping[str, Any]) -> bool:
        """Whether these are what the session waits for, before it can do its work."""
        return bool(overrides.keys() & {*self.lacks, *(["permission"] if self.is_damaged else [])})

    def conflicts(self, overrides: Mapping[str, Any]) -> list[str]:
        def comparable(name: str, value: Any) -> object:
            if name == "mcp_servers":
                return {server: grant for server, grant in value.items() if grant}
            return set(value) if name == "tools" else name_of(value) if name == "model" else value

        wanted = self.overridden(overrides)
        return [
            name
            for name in overrides
            if name != "for_tenant"  # an open session can become one
            if not same(*(comparable(name, getattr(each, name)) for each in (wanted, self)))
        ]


def narrowest(*permissions: Permission) -> Permission:
    return min(permissions, key=PERMISSIONS.index)


def same(one: object, other: object) -> bool:
    """`deps` can be anything, such as an array, whose `==` gives no truth value."""
    return one is other or (one == other) is True


RULES: dict[str, Rule] = {f.name: f.metadata["rule"] for f in fields(Settings) if f.metadata}


def logged_as(way: Logged) -> tuple[str, ...]:
    return tuple(name for name, rule in RULES.items() if rule.logged is way)


def checked(overrides: Mapping[str, Any], kind: Any = Overrides) -> dict[str, Any]:
    """Return overrides as the fields of Settings, or say what is wrong with them."""
    if unknown := overrides.keys() - kind.__optional_keys__:
        known = ", ".join(kind.__annotations__)
        raise TypeError(f"Unknown session setting {min(unknown)!r}. The settings are: {known}.")
    return {name: _checked(name, value) for name, value in overrides.items() if value is not None}


def _checked(name: str, value: object) -> object:
    rule = RULES[name]
    if not rule.accepts(value):
        raise invalid_argument(f"{name} must be {rule.expected}.")
    if rule.convert:
        return rule.convert(value)
    return checked_text(name, value) if isinstance(value, str) and name != "deps" else value
