"""The tools with which a model hands tasks to child sessions."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from functools import cache
from typing import Any

from callboard.actors.ports import Model
from callboard.api.session import opened
from callboard.host.config import SessionConfig
from callboard.host.delegation import Delegation
from callboard.host.open_session import OpenSession
from callboard.messages import commands, events
from callboard.messages.checks import checked_agent, checked_flag, checked_prompt
from callboard.messages.errors import ToolError
from callboard.messages.values import BackgroundTask, Permission, ToolResult
from callboard.rules.rule import Rules
from callboard.settings.settings import checked
from callboard.tools.context import CallContext
from callboard.tools.function import BuiltInTool, Tool, ToolLike

_DESCRIPTION = """\
Hand a task to a subagent, and get its answer. It sees none of this conversation, so put all that \
it needs in `prompt`. Calls in one reply run in parallel."""
_TASK = "task"  # the id of the child's prompt, so that a call which runs again does not repeat it
_IN_BACKGROUND = """\
Start a subagent on a task, and go on. It sees none of this conversation, so put all that it needs \
in `prompt`. You are told its answer when it has one, even if you have ended your turn. So do not \
wait or poll for it."""


def subagent(
    *,
    name: str | None = None,
    description: str | None = None,
    agent: str | None = None,
    background: bool = False,
    instructions: str | None = None,
    model: str | Model | None = None,
    tools: Iterable[ToolLike] | None = None,
    permission: Permission | None = None,
    rules: Rules | None = None,
) -> Tool:
    """Make a tool with which a model hands a task to a child session, and gets its answer.

    The child has its parent's settings but for those of `agent` and those given here. It never has
    a wider permission, and keeps its parent's rules, hooks and sandbox. `name` defaults to
    "subagent".
    With `background`, the call returns at once, and the answer comes later as a prompt.
    """

    async def delegate(context: CallContext, prompt: str) -> ToolResult:
        parent = opened(context.session)
        config = await parent.config()
        checked_prompt(prompt, parent.limits.max_prompt_chars)
        if config.depth >= parent.limits.max_subagent_depth:
            raise ToolError("Subagents may nest no deeper than this. Do the task yourself.")
        # The id follows from the call, so a run that a crash cut early still finds its child.
        child_id = f"sub-{hashlib.sha256(context.idempotency_key.encode()).hexdigest()[:24]}"
        # A subagent ends with its turn, so nothing could wake it.
        if background and not (config.is_subagent or context.earlier.child):
            await _assign(context, child_id, made.name, prompt)
            return ToolResult(f"Subagent {child_id} has started. You will be told its answer.")
        return await _wait_for(context, child_id, parent.host.agents.of_subagent(made), prompt)

    if description is None:
        description = _IN_BACKGROUND if checked_flag("background", background) else _DESCRIPTION
    made = BuiltInTool(delegate, name=name or "subagent", description=description, idempotent=True)
    made.companions = _companions() if background else ()
    made.agent = None if agent is None else checked_agent("agent", agent)
    made.child_settings = checked(
        {
            "instructions": instructions,
            "model": model,
            "tools": tools,
            "permission": permission,
            "rules": rules,
        }
    )
    return made


async def _wait_for(
    context: CallContext, child_id: str, own: dict[str, Any], prompt: str
) -> ToolResult:
    parent, running = opened(context.session), context.workspace.subagents
    started = context.earlier.child
    if len(running) >= parent.limits.max_subagents and not started:
        raise ToolError(f"{len(running)} subagents are running, which is the limit.")

    async def open_child() -> OpenSession:
        overrides = context.workspace.config.for_subagent(own, context.workspace.granted)
        wanted = SessionConfig(host=parent.host, session_id=child_id, overrides=overrides)
        child = await parent.opener.open_child(
            parent, wanted, may_create=not started, is_wanted=delegation.is_wanted
        )
        if not started:
            context.report(
                events.SubagentStarted(
                    tool_use_id=context.call_id, session_id=child.id, prompt_id=_TASK
                )
            )
        return child

    delegation: Delegation = Delegation(
        open_child=open_child,
        prefix=context.call_id,
        tell=parent.address.tell,
        report=context.report,
        idle_timeout=parent.host.idle_timeout,
        prompts={_TASK: prompt},
        spent_seq=context.earlier.child_seq,
    )
    running.add(context.call_id)
    try:
        return await delegation.run()
    finally:
        running.remove(context.call_id)


async def _assign(context: CallContext, child_id: str, tool_name: str, text: str) -> None:
    assigned = events.SubagentAssigned(
        session_id=child_id, tool_use_id=context.call_id, tool_name=tool_name, text=text
    )
    await opened(context.session).address.ask(commands.Assign, assigned)


async def list_subagents(context: CallContext) -> str:
    """List your background subagents, each with its id, its state and its task."""
    found = await _subagents(context)
    return "\n".join(f"{t.id} {t.status}: {t.command[:200]!r}" for t in found) or "There are none."


async def message_subagent(context: CallContext, id: str, text: str) -> str:
    """Send a background subagent a message. One that has finished goes on, and answers again."""
    checked_prompt(text, opened(context.session).limits.max_prompt_chars)
    await _assign(context, (await _find(context, id)).id, "message_subagent", text)
    return "It has the message. You will be told its answer."


async def stop_subagent(context: CallContext, id: str) -> str:
    """Stop a background subagent for good."""
    await context.session.stop_background_task((await _find(context, id)).id, reason="you")
    return "It is no longer running."


@cache
def _companions() -> tuple[Tool, ...]:
    functions = list_subagents, message_subagent, stop_subagent
    return tuple(BuiltInTool(each, idempotent=True) for each in functions)


async def _subagents(context: CallContext) -> list[BackgroundTask]:
    return [t for t in await context.session.list_background_tasks() if t.kind == "subagent"]


async def _find(context: CallContext, child_id: str) -> BackgroundTask:
    for task in await _subagents(context):
        if task.id == child_id:
            return task
    raise ToolError(f"You have no background subagent {child_id[:80]!r}. Use list_subagents.")
