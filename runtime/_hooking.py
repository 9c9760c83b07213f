"""Runs a session's hooks around its calls. Whatever goes wrong in one is a denial."""

from __future__ import annotations

import asyncio
import inspect
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, Literal, TypeVar, get_args

from attrs import Factory, asdict, evolve, frozen

from callboard import hooks
from callboard.actors import calls, desk
from callboard.actors.attempt import DeniedReply
from callboard.actors.clip import clipped
from callboard.actors.mailbox import Nobody
from callboard.actors.ports import Model, Respond, Setup
from callboard.messages import commands, events
from callboard.messages.conversation import (
    Message,
    ModelReply,
    ModelRequest,
    Part,
    ToolCall,
    UserMessage,
)
from callboard.messages.errors import CallboardError
from callboard.messages.plain import JsonObject, clean, plain
from callboard.messages.values import ToolResult
from callboard.tools.context import Workspace
from callboard.tools.toolbox import Around, RunTool, bounded

Call = TypeVar("Call", hooks.BeforeModel, hooks.AfterModel, hooks.BeforeTool, hooks.AfterTool)
Ruling = Literal["allow", "ask", "deny"] | None

MAX_REASON_CHARS = 10_000
_REWRITABLE = {
    "before_model": {"system", "messages"},
    "after_model": {"text"},
    "before_tool": {"input"},
    "after_tool": {"output"},
}

logger = logging.getLogger("callboard")


@frozen
class _Judged(Generic[Call]):
    call: Call  # as it was rewritten
    ruling: Ruling = None
    reason: str | None = None


@frozen
class Hooked:
    _hooks: Sequence[hooks.Hook]
    _workspace: Workspace
    _respond: Respond
    _around: Around | None
    _screened: set[str] = Factory(set)  # the ids of the latest reply's calls

    def has(self, point: str) -> bool:
        return any(getattr(hook, point) for hook in self._hooks)

    async def respond(self, model: Model, request: ModelRequest, setup: Setup) -> ModelReply:
        about: dict[str, Any] = {**self._about(), "model": model.info, "purpose": request.purpose}
        asking = hooks.BeforeModel(
            **about, system=request.system, messages=request.messages, tools=request.tools
        )
        before = await self._judge("before_model", asking)
        await self._require(before, "model request", {"model": str(model.info)})
        if before.call is not asking:
            messages = before.call.messages
            cache = request.cache if messages is request.messages else {}
            request = evolve(request, system=before.call.system, messages=messages, cache=cache)
        if not self.has("after_model"):
            return await self._respond(model, request, setup)

        parts: list[Part] = []  # nothing is published or logged until the hooks have seen it
        reply = await self._respond(model, evolve(request, emit=parts.extend), setup)
        text = clean("".join(filter(None, map(_text_of, parts))))
        requested = tuple(part for part in parts if isinstance(part, ToolCall))
        answer = hooks.AfterModel(**about, text=text, calls=requested, usage=reply.usage)
        after = await self._judge("after_model", answer)
        try:
            await self._require(after, "model reply", {"text": after.call.text})
        except CallboardError as error:
            raise DeniedReply(error, reply.usage, model.info.cost.of(reply.usage)) from None
        if after.call.text != text:
            thinking = [p for p in parts if _text_of(p) is None and not isinstance(p, ToolCall)]
            parts = [*thinking, after.call.text, *requested]
        request.emit(parts)
        return reply

    async def screen(self, requests: Sequence[events.ToolRequested]) -> list[events.ToolScreened]:
        async def one(request: events.ToolRequested) -> events.ToolScreened | None:
            judged = await self._judge("before_tool", hooks.BeforeTool(**self._about(request)))
            rewritten = judged.call.input if judged.call.input != request.input else None
            if judged.ruling is None and rewritten is None:
                return None
            return events.ToolScreened(
                tool_use_id=request.tool_use_id,
                ruling=judged.ruling,
                reason=judged.reason,
                input=rewritten,
            )

        self._screened.clear()
        self._screened.update(request.tool_use_id for request in requests)
        rulings = [await one(request) for request in requests if request.raw_input is None]
        return list(filter(None, rulings))

    async def around(self, request: events.ToolRequested, run: RunTool) -> ToolResult:
        if request.tool_use_id not in self._screened:  # it has waited since an earlier load
            before = await self._judge("before_tool", hooks.BeforeTool(**self._about(request)))
            if before.ruling == "deny":
                return ToolResult(f"The call did not run: {before.reason}", "failed")
        result = await (self._around(request, run) if self._around else run())
        about = self._about(request)
        ran = hooks.AfterTool(**about, output=result.output, stop_reason=result.stop_reason)
        after = await self._judge("after_tool", ran)
        try:
            shown = {"tool": request.tool_name, "output": after.call.output}
            await self._require(after, "tool result", shown, request.tool_use_id)
        except CallboardError as error:
            return ToolResult(f"The call ran. {error}", "failed")
        if after.call.output == result.output:
            return result
        return bounded(ToolResult(after.call.output, result.stop_reason))  # images may show it too

    def _about(self, request: events.ToolRequested | None = None) -> dict[str, Any]:
        assert self._workspace.session
        about = {"session": self._workspace.session(), "deps": self._workspace.deps}
        if request is None:
            return about
        call = {"call_id": request.tool_use_id, "name": request.tool_name}
        return {**about, **call, "input": plain(request.input)}

    async def _judge(self, point: str, call: Call) -> _Judged[Call]:
        """Each hook sees the rewrites before it. A denial ends it, and Ask outranks Allow."""
        ruling: Ruling = None
        reason = None
        for function in filter(None, (getattr(hook, point) for hook in self._hooks)):
            try:
                earlier = plain(getattr(call, "input", None))
                decision = await self._decision(function, call)
                if isinstance(decision, hooks.Rewrite):
                    call = evolve(call, **_changes(decision, point))
                if (now := getattr(call, "input", None)) != earlier:  # even if edited in place
                    call = evolve(call, **_changes(hooks.Rewrite(input=now), point))
                    ruling = None if ruling == "allow" else ruling  # that was for another call
            except (Exception, SystemExit) as error:
                logger.warning("A %s hook failed, which denies the call", point, exc_info=True)
                # Its text may hold what the hook was there to keep from the model.
                return _Judged(call, "deny", f"A {point} hook raised {type(error).__name__}.")
            match decision:
                case hooks.Deny():
                    return _Judged(call, "deny", _shown(decision.reason) or "A hook denied it.")
                case hooks.Ask():
                    ruling, reason = "ask", _shown(decision.reason)
                case hooks.Allow():
                    ruling = ruling or "allow"
        return _Judged(call, ruling, reason)

    async def _decision(self, function: Any, call: object) -> hooks.Decision:
        is_async = inspect.iscoroutinefunction(function)
        decision = function(call) if is_async else await self._workspace.in_thread(function, call)
        decision = await decision if inspect.isawaitable(decision) else decision
        if not isinstance(decision, hooks.Decision):
            raise TypeError(f"a hook returns a decision or None, not {type(decision).__name__}")
        return decision

    async def _require(
        self, judged: _Judged[Any], what: str, shown: JsonObject, call_id: str = "hook"
    ) -> None:
        why = judged.reason if judged.ruling == "deny" else None
        if judged.ruling == "ask":
            why = await self._refusal(judged, what, shown, f"{call_id}.{secrets.token_hex(6)}")
        if why:
            raise CallboardError("hook.denied", f"The {what} was denied. {why}")

    async def _refusal(
        self, judged: _Judged[Any], what: str, shown: JsonObject, key: str
    ) -> str | None:
        if (task := asyncio.current_task()) and task.cancelling():
            return "The turn was interrupted before the user could be asked."
        session = judged.call.session
        timeout = session._limits.approval_timeout
        asked = events.ApprovalRequested(
            tool_use_id=key,
            tool_name=what,
            input=plain(shown),
            deadline=calls.deadline(timeout),
            reason=judged.reason,
        )
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    answer = await session._actor.ask(commands.Consult, asked)
                refusal = f"The user refused it. {answer.feedback or ''}".rstrip()
                return None if answer.approved else refusal
            return "The user did not answer in time."
        finally:
            session._actor.tell(commands.Retract(Nobody(), desk.unanswered(key, asked)))


def _changes(rewrite: hooks.Rewrite, point: str) -> dict[str, Any]:
    changes = {k: v for k, v in asdict(rewrite, recurse=False).items() if v is not None}
    if odd := changes.keys() - _REWRITABLE[point]:
        raise TypeError(f"a {point} hook cannot rewrite {min(odd)}")
    for name, value in changes.items():
        match name:
            case "messages":
                changes[name] = _paired(tuple(value))
            case "input":
                changes[name] = plain(dict(value))
            case _:
                changes[name] = clean(value)
    return changes


def _paired(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    if not (messages and isinstance(messages[0], UserMessage)):
        raise ValueError("the messages must begin with the user's")
    awaited: list[str] = []
    for message in (*messages, UserMessage(text="")):
        if not isinstance(message, get_args(Message)):
            raise TypeError(f"{type(message).__name__} is not a message")
        if [result.call_id for result in getattr(message, "results", ())] != awaited:
            raise ValueError("the messages must pair each tool call with one result")
        awaited = [b.id for b in getattr(message, "blocks", ()) if isinstance(b, ToolCall)]
    return messages


def _text_of(part: Part) -> str | None:
    return part.text if isinstance(part, events.TextDelta) else part if type(part) is str else None


def _shown(reason: str) -> str | None:
    return clean(clipped(reason, MAX_REASON_CHARS)).strip() or None
