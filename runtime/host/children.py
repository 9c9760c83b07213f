"""Opens and ends the sessions of subagents."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from attrs import evolve

from callboard.actors.ports import Page
from callboard.actors.session.messages import Purpose
from callboard.actors.session.supervisor import BLOCKED_FOR
from callboard.host.config import SessionConfig
from callboard.host.open_session import OpenSession
from callboard.host.port import HostPort
from callboard.messages import requests
from callboard.messages.errors import CallboardError, already_exists, suppress_codes
from callboard.settings.settings import narrowest
from callboard.storage.folds import session_state_of, turn_state_of


async def open_child(
    host: HostPort,
    parent: OpenSession,
    child: SessionConfig,
    *,
    may_create: bool,
    is_wanted: Callable[[], bool],
) -> OpenSession:
    """Start a subagent, or go on with it if it exists."""
    theirs, session_id = await parent.config(), child.session_id
    overrides = {**child.overrides, "for_tenant": theirs.settings.for_tenant}
    overrides["model"] = overrides["model"] or (await parent.send(requests.GetStatus())).model
    config = evolve(child, overrides=overrides, parent=parent.id, depth=theirs.depth + 1)
    config = evolve(config, parents_steps=theirs.steps)
    with suppress_codes("session.exists", "session.locked"):
        if may_create:
            return await host.create(config, parent.metadata, exist_ok=False)
    while True:  # a host that has it without its parent soon lets go, unless a user has taken it on
        try:
            if not host.is_closed and (reader := await host.find(session_id)):
                await reader.close_here(handover=True)
            return await _resume(host, config)
        except CallboardError as error:
            if error.code not in ("session.locked", "session.conflict") or not is_wanted():
                raise
        await asyncio.sleep(BLOCKED_FOR)


async def _resume(host: HostPort, config: SessionConfig) -> OpenSession:
    [first] = await host.store.read(Page(session_id=config.session_id, limit=1))
    if getattr(first.payload, "parent", config.parent) != config.parent:
        raise already_exists(config.session_id)  # a caller foresaw its id, and took it
    # Its parent may have been given a wider agent since.
    began_with: Any = getattr(first.payload, "permission", "read_only")
    permission = narrowest(config.overrides["permission"], began_with)
    overrides = {**config.overrides, "permission": permission}
    return await host.resume(evolve(config, overrides=overrides), Purpose.CONTINUE)


async def end_child(host: HostPort, session_id: str) -> None:
    """Load one whose call has ended. The load ends its work, if it had any left."""
    with suppress(CallboardError):
        state = await session_state_of(host.store, session_id)
        if state.serves_parent and (state.turn_id or state.queued):
            reader = await host.find(session_id)
            if reader and (await reader.config()).parents_call:  # from before the call ended
                await reader.close_here()
            session = await host.resume(await host.config(session_id, {}))
            await session.close_here()
        for child in (await turn_state_of(host.store, session_id)).abandoned:
            await end_child(host, child)
