"""The parts of a replay that reach the world, when it is asked to."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable

from attrs import evolve

from callboard.actors.fallbacks import Route
from callboard.actors.ports import Setup
from callboard.actors.turn import model_call
from callboard.host.config import SessionConfig
from callboard.messages.conversation import Meter, ModelRequest, Part, ToolCall
from callboard.messages.json_safe import parse_object
from callboard.testing.replaying.facts import Fact, as_text
from callboard.testing.replaying.stand_ins import AbsentTool
from callboard.tools.function import Tool


def can_run(tool: Tool | None) -> bool:
    """Handoffs, subagents and reminders act on sessions, and the log says what came of that."""
    if tool is None:  # an MCP server's
        return True
    acts_on_sessions = tool.is_built_in and tool.function.__module__.startswith("callboard.api.")
    return not (acts_on_sessions or isinstance(tool, AbsentTool))


def calls_in(parts: Iterable[Part]) -> Fact:
    """What is compared of a live model's reply: its calls, in any order, and not its words."""
    calls = sorted(
        f"{part.name} {as_text(parse_object(part.arguments) or {})}"
        for part in parts
        if isinstance(part, ToolCall)
    )
    return Fact("the model calls" if calls else "the model answers in words", "\n".join(calls))


async def calls_asked_for(config: SessionConfig, request: ModelRequest, setup: Setup) -> Fact:
    """Ask today's model, with its fallbacks and retries."""
    route, failures = Route(await config.usable_model(config.settings.model)), itertools.count(1)
    while True:
        parts: list[Part] = []
        own = evolve(request, emit=parts.extend, meter=Meter(), cache={})
        try:
            await model_call.respond(route.model, own, setup)
        except Exception as error:
            if cause := route.failed(model_call.as_model_error(error)):
                delay = model_call.retry_delay(cause, next(failures), setup.settings.limits)
                if delay is None:
                    raise cause from None
                await asyncio.sleep(delay)
        else:
            return calls_in(parts)
