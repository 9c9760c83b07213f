"""Puts a session's pending approvals to the editor, and withdraws those that end meanwhile."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import acp
from acp import schema

from callboard import CallboardError, PendingApproval, Session
from callboard.acp.updates import Updates
from callboard.view import Item, items

_ALLOW = schema.PermissionOption(option_id="allow", name="Allow", kind="allow_once")
_ALWAYS = "always"
_REJECT = schema.PermissionOption(option_id="reject", name="Reject", kind="reject_once")


class EditorApprovals:
    def __init__(
        self,
        session: Session,
        editor: acp.Client,
        updates: Updates,
        cancel_turn: Callable[[], Awaitable[None]],
    ) -> None:
        self._session = session
        self._editor = editor
        self._updates = updates
        self._cancel_turn = cancel_turn
        self._unasked: dict[str, PendingApproval] = {}
        self._asking: dict[str, asyncio.Task[None]] = {}

    def apply(self, item: Item) -> None:
        match item:
            case items.Approval(state="pending"):
                self._unasked[item.id] = item.request
            case items.Approval():
                self._unasked.pop(item.id, None)
                if task := self._asking.get(item.id):
                    task.cancel()

    def ask(self) -> None:
        for key, request in self._unasked.items():
            self._asking[key] = asyncio.create_task(self._settle(request), name=key)
            self._asking[key].add_done_callback(lambda task: self._asking.pop(task.get_name()))
        self._unasked.clear()

    def withdraw(self) -> list[asyncio.Task[None]]:
        """An answer that comes after this is ignored, so it cannot touch a later turn."""
        self._unasked.clear()
        others = (task for task in self._asking.values() if task is not asyncio.current_task())
        return [task for task in others if task.cancel()]

    async def _settle(self, request: PendingApproval) -> None:
        # With the editor gone, it stays pending for the next load.
        with suppress(ConnectionError, CallboardError):
            try:
                choice, feedback = await self._decide(request), None
            except (acp.RequestError, ValueError):
                choice, feedback = _REJECT.option_id, "The editor could not ask the user."
            if choice is None:
                await self._cancel_turn()
            else:
                always = choice == _ALWAYS and bool(request.suggested_rules)
                approved = always or choice == _ALLOW.option_id
                await self._session.resolve_approval(
                    request.tool_use_id, approved, feedback=feedback, always=always
                )

    async def _decide(self, request: PendingApproval) -> str | None:
        """Return the option that the user picks, or None if they cancel the turn."""
        name = request.tool_name
        card = self._updates.card(request.tool_use_id, name, request.input)
        card.input = request.input
        card.replaced = request.replaces
        options = [_ALLOW, _REJECT]
        if request.suggested_rules:
            label = f"Always allow {', '.join(request.suggested_rules)}"
            always = schema.PermissionOption(option_id=_ALWAYS, name=label, kind="allow_always")
            options.insert(1, always)
        content = card.in_full(request.reason)
        call = schema.ToolCallUpdate(**card.heading, status="pending", content=content)
        answer = await self._editor.request_permission(
            session_id=self._session.id, tool_call=call, options=options
        )
        if isinstance(answer.outcome, schema.DeniedOutcome):
            return None
        return answer.outcome.option_id
