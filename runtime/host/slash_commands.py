"""The slash commands of `Session.run_command`."""

from __future__ import annotations

import difflib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from attrs import frozen

from callboard.host.config import SessionConfig
from callboard.mcp.asking import Caller
from callboard.mcp.prompts import PREFIX
from callboard.messages import requests
from callboard.messages.checks import checked_prompt
from callboard.messages.errors import CallboardError
from callboard.messages.values import CommandInfo
from callboard.providers.catalog import Catalog
from callboard.tools.guidance import Guidance, Skill

if TYPE_CHECKING:
    from callboard.mcp.connection import McpConnection

BUILT_IN = (
    CommandInfo(name="/compact", description="Summarise older history. Add what to focus on."),
    CommandInfo(name="/model", description="Show the models, or switch to provider/id."),
    CommandInfo(name="/name", description="Show the session's name, or set it."),
)


@frozen
class Invocation:
    name: str
    argument: str
    expansion: str | None  # the prompt that it stands for; None if it is built in


async def known(config: SessionConfig) -> list[CommandInfo]:
    commands = _with_skills(await config.read_guidance())
    async with _connections(config) as connections:
        return commands + _of_servers(connections)


async def parse(text: str, config: SessionConfig) -> Invocation:
    name, argument = [*re.split(r"\s+", text.strip(), maxsplit=1), ""][:2]
    if name.startswith(PREFIX):
        return Invocation(name, argument, await _prompt(config, name, argument))
    guidance = await config.read_guidance()
    if name not in [command.name for command in _with_skills(guidance)]:
        problems = guidance.problems if name.startswith("/skill:") else ()
        raise _unknown(name, _with_skills(guidance), problems)
    if (skill := _by_command(guidance).get(name)) is None:
        return Invocation(name, argument, None)
    body = await config.host.threads.run(skill.instructions)
    text = f"{body}\n\n{argument or 'Follow this skill now.'}"
    return Invocation(name, argument, text)


async def run(
    send: Callable[[Any], Awaitable[Any]], catalog: Catalog, name: str, argument: str
) -> str:
    """Run a built-in command, by sending requests to its session. Return what it has to say."""
    if argument and name == "/name":
        await send(requests.SetName(name=argument))
    elif argument and name == "/model":
        await send(requests.SetModel(model=argument))
    status = await send(requests.GetStatus())
    if name == "/name":
        return f"Name: {status.name or '(none yet)'}"
    if name == "/model":
        others = [] if argument else await catalog.available()
        return "\n  ".join([f"Model: {status.model or '(the first available)'}", *map(str, others)])
    if status.is_streaming:
        await send(requests.Say(text="The compaction will come before the turn's next model call."))
    ended = await send(requests.Compact(instructions=argument or None))
    if not ended.context_usage:
        return "The compaction was interrupted."
    return f"Compacted {ended.tokens_before:,} tokens to about {ended.context_usage.tokens:,}."


async def _prompt(config: SessionConfig, name: str, argument: str) -> str:
    async with _connections(config) as connections:
        for connection in connections:
            if prompt := connection.prompts.get(name):
                caller = Caller(config.session_id, config.created_at)
                expansion = await connection.expand(prompt, argument, caller)
                return checked_prompt(expansion, config.settings.limits.max_prompt_chars)
        raise _unknown(name, _of_servers(connections) or BUILT_IN, ())


@asynccontextmanager
async def _connections(config: SessionConfig) -> AsyncIterator[Sequence[McpConnection]]:
    """To the MCP servers that the session may use."""
    hub, settings = config.host.mcp, config.settings
    granted = {} if settings.is_damaged or config.refusal else settings.mcp_servers
    if not (granted and (servers := await hub.wanted(granted))):
        yield ()
        return
    servers = await hub.in_folder(servers, settings.work_dir, settings.for_tenant)
    async with hub.borrowed(config.session_id, servers, settings.work_dir) as connections:
        yield connections


def _of_servers(connections: Sequence[McpConnection]) -> list[CommandInfo]:
    return [
        CommandInfo(name=name, description=f"{prompt.description} {prompt.usage}".strip())
        for connection in connections
        for name, prompt in connection.prompts.items()
    ]


def _with_skills(guidance: Guidance) -> list[CommandInfo]:
    skills = _by_command(guidance).items()
    return [*BUILT_IN, *(CommandInfo(name=name, description=s.description) for name, s in skills)]


def _unknown(name: str, commands: Sequence[CommandInfo], problems: Sequence[str]) -> CallboardError:
    near = difflib.get_close_matches(name[:80], [each.name for each in commands], n=8, cutoff=0)
    message = f"Unknown command {name[:80]!r}. Try: {', '.join(near)}."
    return CallboardError("command.unknown", " ".join([message, *problems]))


def _by_command(guidance: Guidance) -> Mapping[str, Skill]:
    return {f"/skill:{name}": skill for name, skill in guidance.skills.items()}
