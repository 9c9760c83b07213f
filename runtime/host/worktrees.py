"""Ties a worktree to the sessions that work in it: their creation, forks and deletion."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

from attrs import evolve

from callboard.actors.mailbox import to_completion
from callboard.actors.ports import Page
from callboard.actors.session.messages import Loaded
from callboard.git import claims, worktrees
from callboard.git.quarantine import Quarantine
from callboard.host.config import SessionConfig
from callboard.host.host import Host
from callboard.messages import events
from callboard.messages.errors import CallboardError, already_exists, suppress_codes
from callboard.messages.values import Worktree
from callboard.process.launchers import confines
from callboard.settings.folders import existing_folder
from callboard.settings.settings import Settings

logger = logging.getLogger("callboard")


async def create_in_one(
    config: SessionConfig, create: Callable[[SessionConfig], Awaitable[Loaded]]
) -> Loaded:
    """Make a worktree, and then the session. If no log comes to name it, it is removed again."""
    host, session_id, given = config.host, config.session_id, config.overrides
    if await _creation(host, session_id):
        raise already_exists(session_id)
    origin = await host.threads.run(existing_folder, given.get("work_dir", "."))
    await to_completion(_clear_up(host))
    claim = claims.Claim()
    adding = asyncio.ensure_future(
        host.threads.run(worktrees.add, origin, host.home, session_id, claim)
    )
    try:
        made, work_dir = await asyncio.shield(adding)
        overrides = {**given, "work_dir": work_dir, "worktree": made}
        return await create(evolve(config, overrides=overrides, wants_worktree=False))
    except BaseException:

        async def undo() -> None:
            with suppress(CallboardError):
                await _leave_unless_logged(host, (await adding)[0], session_id)

        await to_completion(undo())
        raise
    finally:
        claim.settle()
        claim.close()


async def _clear_up(host: Host) -> None:
    """Remove the worktrees whose host was killed before a log named them."""
    for claim in await host.threads.run(claims.abandoned, host.home / "worktrees"):
        with closing(claim), suppress(CallboardError):
            if made := claim.facts.get("made"):
                await _leave_unless_logged(host, Worktree(**made), claim.facts["session_id"])
            elif claim.facts:
                await host.threads.run(partial(worktrees.remove_half_made, **claim.facts))
            claim.settle()


@asynccontextmanager
async def sharing(source: SessionConfig, fork_id: str) -> AsyncIterator[None]:
    """Around a fork's creation, so that the worktree outlasts the source."""
    host, worktree = source.host, source.settings.worktree
    has_joined = worktree is not None and await host.threads.run(worktrees.join, worktree, fork_id)
    try:
        yield
    except BaseException:
        if worktree and has_joined:
            with suppress(CallboardError):
                await _leave_unless_logged(host, worktree, fork_id)
        raise


async def leave(host: Host, worktree: Worktree, session_id: str) -> None:
    """What cannot be shown to hold no work is kept."""
    try:
        kept = await host.threads.run(worktrees.leave, worktree, session_id)
    except CallboardError as error:
        kept = f"what is left of {worktree.folder} and {worktree.branch}: {error.message}"
    if kept:
        logger.warning("Session %s is gone. Kept %s", session_id, kept)


def require_one(session_id: str, worktree: Worktree | None) -> None:
    if worktree is None:
        text = f"Session {session_id} exists, and has no worktree. Only a new session can get one."
        raise CallboardError("session.conflict", text)


def for_sandbox(settings: Settings) -> Quarantine | None:
    worktree = settings.worktree
    if (
        worktree
        and confines(settings.launcher)
        and settings.work_dir.is_relative_to(worktree.folder)
    ):
        return Quarantine(worktree)
    return None


async def _leave_unless_logged(host: Host, worktree: Worktree, session_id: str) -> None:
    created = await _creation(host, session_id)
    if not (created and created.worktree == worktree):
        await leave(host, worktree, session_id)


async def _creation(host: Host, session_id: str) -> events.SessionCreated | None:
    with suppress_codes("session.not_found"):
        first = await host.store.read(Page(session_id=session_id, limit=1))
        return next((event.payload for event in first if event.type == "session.created"), None)
    return None
