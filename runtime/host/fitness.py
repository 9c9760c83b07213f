"""Whether this host can run a stored session. Each check returns the reason why not, or None."""

from __future__ import annotations

from collections.abc import Container

from attrs import evolve

from callboard.actors.ports import LogStore
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.host.config import SessionConfig
from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.process.launchers import Missing
from callboard.providers.local import embedded
from callboard.settings import logged
from callboard.settings.settings import Settings, narrowest
from callboard.storage.folds import session_state_of, turn_state_of
from callboard.tools.builtin.skill import skill_tool
from callboard.tools.function import Tool

BLOCKED = "session.blocked"  # this host is not the one for it; other codes ask for a repair


def of_definition(
    config: SessionConfig, state: SessionState, in_log: events.SessionCreated
) -> CallboardError | None:
    host = config.host
    if state.quarantine:
        return quarantined(config.session_id, state.quarantine)
    if missing := host.agents.missing(in_log.passed_on()):
        return _lacks(config, f"the agent {missing[0]!r}")
    if missing := host.hook_names.missing(in_log.guards):
        retire = f"If it is gone for good, give the Harness Hook(name={missing[0]!r})."
        return _lacks(config, f"the hook {missing[0]!r}", retire)
    return logged.incomplete(config.session_id, config.settings)


def to_adopt(config: SessionConfig, in_log: events.SessionCreated) -> CallboardError | None:
    """With no agent's name to go by, only these tell another app's session from this one's."""
    if in_log.agent or config.settings.is_damaged:
        return None
    if missing := {*in_log.tools} - {*config.settings.tools}:
        return _lacks(config, f"the tool {min(missing)!r}")
    return _lacks(config, "the sandbox") if isinstance(config.settings.launcher, Missing) else None


async def of_model(config: SessionConfig, in_log: events.SessionCreated) -> CallboardError | None:
    name = config.settings.model_name or in_log.model
    try:
        if f",{embedded.PROVIDER}/" not in f",{name}":  # which would start a server
            await config.resolve_model(name)
    except CallboardError as error:
        return error
    return None


async def of_calls(
    config: SessionConfig, turn: TurnState, had: Container[str], served: Container[str] | None
) -> CallboardError | None:
    """`had` names the tools that it was offered. `served` has those from MCP and skills too."""
    for call in turn.calls.values():
        name, child = call.request.tool_name, call.earlier.child
        is_served = name.startswith("mcp__") or name == skill_tool().name
        is_real = call.is_kept or call.id in turn.waits or name in had  # else the model made it up
        if tool := config.settings.tools.get(name):
            if (
                child
                and call.has_child
                and (refusal := await _of_child(config, tool, child.session_id))
            ):
                return refusal
        elif config.settings.has_tool(name):
            continue
        elif is_real and not (is_served and (served is None or name in served)):
            advice = "Refuse the call or interrupt the turn, if that tool is gone for good."
            text = _lacks(config, f"the tool {name!r}, which has a call open", advice).message
            return CallboardError(BLOCKED, text, retryable=is_served)  # it may come up
    return None


async def of_subagents(config: SessionConfig, state: SessionState) -> CallboardError | None:
    """Any host can end one that has been stopped."""
    for key, child in state.subagents.at_work.items():
        if not child.stopped_by:
            name = child.tool_name
            maker = await maker_of(config, name, state.began_under[key], state.settings)
            if not (tool := maker.settings.tools.get(name)):
                advice = "Interrupt the session, if that tool is gone for good."
                return _lacks(config, f"the tool {name!r}, whose subagent is at work", advice)
            if refusal := await _of_child(maker, tool, key):
                return refusal
    return None


async def maker_of(
    config: SessionConfig, tool_name: str, then: events.SessionCreated, now: events.SessionCreated
) -> SessionConfig:
    """The settings that a background subagent inherits, even if its parent has another agent."""
    if then.agent == now.agent or config.host.agents.missing(then.passed_on()):
        return config
    earlier = await config.as_of(then, now)
    if tool_name not in earlier.settings.tools:
        return config
    permission = narrowest(earlier.settings.permission, config.settings.permission)
    return evolve(earlier, settings=evolve(earlier.settings, permission=permission))


async def _of_child(parent: SessionConfig, tool: Tool, child: str) -> CallboardError | None:
    host = parent.host
    turn = await turn_state_of(host.store, child)
    if turn.turn is None:
        return None
    in_log = (await session_state_of(host.store, child)).settings
    settings = Settings(**parent.for_subagent(host.agents.of_subagent(tool)))
    config = evolve(parent, settings=settings)
    return await of_calls(config, turn, in_log.tools, None) or await of_model(config, in_log)


async def verdict_on_deaths(
    store: LogStore, state: SessionState, turn: TurnState
) -> events.SessionQuarantined | None:
    """For a log that ends where its host died. A subagent's progress is that of its call too."""
    for work in turn.work_under_way():
        if verdict := state.deaths.verdict([work]):
            calls = (c for c in turn.calls.values() if c.request.tool_name == work and c.has_child)
            children = [call.earlier.child.session_id for call in calls if call.earlier.child]
            if not children or any([await verdict_on(store, child) for child in children]):
                return verdict
    return None


async def verdict_on(store: LogStore, child: str) -> events.SessionQuarantined | None:
    turn = await turn_state_of(store, child)
    if turn.turn is None:
        return None
    return await verdict_on_deaths(store, await session_state_of(store, child), turn)


def quarantined(session_id: str, reason: str) -> CallboardError:
    text = f"Session {session_id} is quarantined. {reason} Call release(), or interrupt its turn."
    return CallboardError("session.quarantined", text)


def _lacks(config: SessionConfig, what: str, advice: str = "") -> CallboardError:
    text = f"This host cannot run session {config.session_id}: it lacks {what}. {advice}"
    return CallboardError(BLOCKED, text.rstrip())
