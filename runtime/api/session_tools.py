"""Tools with which a model acts on its own session. Their docstrings are written for the model."""

from __future__ import annotations

import time
from datetime import UTC, datetime

from callboard.actors.session.messages import ChangeSettings
from callboard.api.session import opened
from callboard.messages.checks import checked_agent, checked_time
from callboard.messages.errors import ToolError
from callboard.messages.values import Schedule
from callboard.settings.settings import HANDOFF
from callboard.tools.context import CallContext
from callboard.tools.function import BuiltInTool, Tool


def handoff(agent: str, *, description: str | None = None) -> Tool:
    """Make the tool `handoff_to_<agent>`, with which a model passes the conversation on.

    That agent answers from the next step. The session keeps its budgets, its hooks and its sandbox,
    and its permission never widens.
    """

    async def hand_off(context: CallContext, reason: str = "") -> str:
        session = opened(context.session)
        await session.address.ask(ChangeSettings, {"agent": agent, "by_model": True})
        await session.config()  # for the new agent's limits
        return f"The conversation is now with the agent {agent}."

    name = HANDOFF + checked_agent("agent", agent)
    description = description or f"Pass this conversation to the agent {agent}, who answers next."
    made = BuiltInTool(hand_off, name=name, description=description, idempotent=True)
    made.agent = agent
    return made


def schedule_tools() -> list[Tool]:
    """Make `set_reminder`, `list_reminders` and `cancel_reminder`, for a model's own schedules."""
    functions = set_reminder, list_reminders, cancel_reminder
    return [BuiltInTool(function, idempotent=True) for function in functions]


async def set_reminder(
    context: CallContext,
    text: str,
    after_seconds: float | None = None,
    at: datetime | None = None,
    cron: str | None = None,
    tz: str = "UTC",
) -> str:
    """Have `text` sent to you later, as a new message in this conversation.

    Give one of: `after_seconds`; `at`, an ISO time with its offset; or `cron`, a five-field cron
    line that repeats, in the time zone `tz`. `list_reminders` tells the present time.
    """
    session, key = opened(context.session), _PREFIX + context.call_id
    if (await session.config()).is_subagent:
        raise ToolError("A subagent ends with its task, so it cannot set a reminder.")
    delay = (checked_time("at", at) - _time()).total_seconds() if at else after_seconds
    if delay is not None and delay < (least := session.limits.min_schedule_interval):
        raise ToolError(f"A reminder must be at least {least:g} seconds away. {_now()}")
    made = await context.session.schedule(
        text, at=at, after=after_seconds, cron=cron, tz=tz, schedule_id=key
    )
    return _described(made)


async def list_reminders(context: CallContext) -> str:
    """List the reminders that you have set and that are yet to come, and tell the present time."""
    own = [each for each in await context.session.list_schedules() if each.id.startswith(_PREFIX)]
    return "\n".join([_now(), *map(_described, own)]) if own else f"There are none. {_now()}"


async def cancel_reminder(context: CallContext, id: str) -> str:
    """Cancel a reminder that you have set."""
    if id.startswith(_PREFIX) and await context.session.cancel_schedule(id):
        return "It is cancelled."
    raise ToolError("You have no such reminder. It may have come already, or been cancelled.")


_PREFIX = "reminder_"  # a model sees and cancels only its own, and not the host's schedules


def _described(schedule: Schedule) -> str:
    when = schedule.next_at.isoformat(timespec="seconds") if schedule.next_at else "no later time"
    repeats = f", and then on {schedule.cron}" if schedule.cron else ""
    return f"{schedule.id} comes at {when}{repeats}: {schedule.text[:200]}"


def _now() -> str:
    return f"It is now {_time().isoformat(timespec='seconds')}."


def _time() -> datetime:
    """By the clock that the schedules read, which a test may have moved."""
    return datetime.fromtimestamp(time.time(), UTC)
