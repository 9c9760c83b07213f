"""The commands that work on what is stored, and run no turn. Their docstrings are the help text."""

from __future__ import annotations

import sys
from contextlib import AsyncExitStack
from pathlib import Path

from callboard import Harness
from callboard.actors.ports import LogStore
from callboard.api.harness import host_of
from callboard.cli import listings, serving
from callboard.cli.flags import (
    Home,
    Json,
    Store,
)
from callboard.cli.migrate import migrate_all, store_for
from callboard.cli.release import release_session
from callboard.cli.screen import Screen
from callboard.messages.errors import invalid_argument
from callboard.messages.values import Order, State


def _reader(home: Path | None, store: LogStore | None = None) -> Harness:
    """One that takes up no session."""
    return Harness(home_dir=home, store=store, recovery="off")


async def sessions(
    query: str | None = None,
    *,
    state: State | None = None,
    order: Order = "created",
    limit: int = 50,
    children: bool = False,
    follow: bool = False,
    json: Json = False,
    store: Store = None,
    home: Home = None,
) -> None:
    """List sessions, newest first.

    Args:
        query: Words that must all be in the name or the first prompt.
        state: Only sessions in this state.
        order: With updated, those that were last active come first.
        limit: The most to list.
        children: Also list the sessions of subagents.
        follow: Then print each session that the running server creates, closes or deletes.
    """
    screen, is_search = Screen(as_json=json), bool(query or state)
    if follow and is_search:
        raise invalid_argument("--follow follows all sessions, so it takes no query or --state.")
    async with AsyncExitStack() as stack:
        harness = await stack.enter_async_context(_reader(home, store_for(store)))
        following = serving.changes(harness.home_dir)
        changes = await stack.enter_async_context(following) if follow else None
        found = await harness.list_sessions(
            limit=limit, state=state, query=query, order=order, children=children
        )
        listings.sessions(found, screen, is_search=is_search)
        if changes:
            sys.stdout.flush()
            async for event in changes:
                listings.change(event, screen)


async def release(session: str, /, *, store: Store = None, home: Home = None) -> None:
    """End a session's quarantine, so that a server carries on its work.

    Args:
        session: The session's id.
    """
    async with _reader(home, store_for(store)) as harness:
        await release_session(harness, session)


async def show(
    session: str, /, *, json: Json = False, store: Store = None, home: Home = None
) -> None:
    """Print a session's transcript. It may be open elsewhere.

    Args:
        session: The session's id.
    """
    async with _reader(home, store_for(store)) as harness:
        screen = Screen(as_json=json, replaying=True)
        for event in await harness.read_history(session):
            screen.show(event)
        screen.end_line()


async def export(
    session: str, /, *, redact: bool = False, store: Store = None, home: Home = None
) -> None:
    """Print a session's log, with its subagents' logs and its attachments, for `replay`.

    Args:
        session: The session's id.
        redact: Keep shapes, sizes and timing, but no text.
    """
    from callboard.testing.recordings import exported  # only this command pays for the import

    async with _reader(home, store_for(store)) as harness:
        screen = Screen(as_json=True)
        async for line in exported(host_of(harness).store, session, redact=redact):
            screen.print_json(line)


async def migrate(
    source: str,
    target: str,
    /,
    *,
    session: list[str] | None = None,
) -> int:
    """Copy sessions from one store to another, and verify them. It is safe to run again.

    Args:
        source: A home folder, or a postgresql:// URL. It keeps its sessions.
        target: The same.
        session: Copy only this one. Repeat the flag for more.
    """
    return await migrate_all(source, target, session or ())


async def models(*, json: Json = False, home: Home = None) -> None:
    """List the models that are configured and have their keys."""
    async with _reader(home) as harness:
        listings.models(await harness.available_models(), harness.home_dir, Screen(as_json=json))
