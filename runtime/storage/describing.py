"""A session's entry in a listing, from its log or its Standing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import AsyncGenerator, Container, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import islice

from attrs import evolve

from callboard.actors.ports import Listing, LogStore, Standing
from callboard.actors.state.session_state import SessionState
from callboard.messages import codec, events
from callboard.messages.errors import CallboardError, not_found
from callboard.messages.events import Event
from callboard.messages.json_safe import to_json
from callboard.messages.values import SessionInfo
from callboard.storage.folds import session_state_of
from callboard.storage.records import creation

PREVIEW_CHARS = 200
SCANNED_AT_ONCE = 200  # sessions


def session_info(session_id: str, lines: Sequence[bytes], updated_at: float) -> SessionInfo:
    """Of a log's lines, it needs those of the types `session.*`, and the first `prompt.queued`."""
    return as_changed(as_created(creation(session_id, lines[0]), updated_at), lines[1:])


def as_created(first: Event, updated_at: float) -> SessionInfo:
    return SessionInfo(
        id=first.session_id,
        created_at=first.ts,
        updated_at=updated_at,
        work_dir=first.payload.work_dir,
        metadata=first.payload.metadata,
        preview="",
        parent=first.payload.parent,
        forked_from=first.payload.forked_from,
        agent=first.payload.agent,
    )


def as_changed(info: SessionInfo, lines: Iterable[bytes]) -> SessionInfo:
    """Add what later events say. Only the lines that may be such events are parsed."""
    for line in lines:
        if info.preview and b'"session.' not in line[:160]:
            continue
        with suppress(ValueError):
            _, event = codec.decode(info.id, line)
            match event and event.payload:
                case events.SessionName(name=name):
                    info = evolve(info, name=name)
                case events.SessionAgent(agent=agent):
                    info = evolve(info, agent=agent)
                case events.SessionConfigured(work_dir=work_dir):
                    info = evolve(info, work_dir=work_dir)
                case events.PromptQueued(text=text) if not info.preview:
                    info = evolve(info, preview=text[:PREVIEW_CHARS])
    return info


def standing_of(session_id: str, events: Iterable[Event]) -> Standing:
    state = SessionState(session_id)
    for event in events:
        state.apply(event)
    return state.standing()


def with_standing(info: SessionInfo, standing: Standing, *, is_held: bool) -> SessionInfo:
    """`is_held` says whether a live host has the session."""
    return evolve(
        info,
        name=standing.name,
        preview=standing.first_prompt[:PREVIEW_CHARS],
        work_dir=standing.work_dir,
        agent=standing.agent,
        has_subagents=standing.has_subagents,
        state="running" if is_held and standing.state == "unfinished" else standing.state,
    )


def words(text: str) -> list[str]:
    """Its runs of letters, marks and digits, in a form that ignores case."""
    if text.isascii():
        return re.findall("[a-z0-9]+", text.lower())
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded).split()


def matches(query: str, standing: Standing) -> bool:
    """Whether each word of the query begins a word of the name or the first prompt."""
    known = words(f"{standing.name or ''} {standing.first_prompt}")
    return all(any(word.startswith(start) for word in known) for start in words(query))


async def scanned(
    store: LogStore, listing: Listing, held: Container[str] = ()
) -> list[SessionInfo]:
    """List a store that has no index, by reading its logs. `held` has the sessions in use."""
    found: list[SessionInfo] = []
    async with aclosing(_in_order(store, listing)) as infos:
        while len(found) < listing.limit and (info := await anext(infos, None)):
            if (info.parent and not listing.children) or listing.parent not in (None, info.parent):
                continue
            if standing := await _read_standing(store, info.id):
                shown = with_standing(info, standing, is_held=info.id in held)
                if listing.admits(shown) and matches(listing.query or "", standing):
                    found.append(shown)
    return list(page_of(found, listing))


async def _in_order(store: LogStore, listing: Listing) -> AsyncGenerator[SessionInfo]:
    if listing.order == "updated":
        everything = Listing(limit=SCANNED_AT_ONCE, before=None, metadata=listing.metadata)
        infos = [info async for info in _in_order(store, everything)]
        infos.sort(key=lambda info: info.updated_at, reverse=True)
        ids: list[str | None] = [None, *(info.id for info in infos)]
        if listing.before not in ids:
            raise not_found(listing.before or "")
        for info in infos[ids.index(listing.before) :]:
            yield info
        return
    asked = Listing(
        limit=min(listing.limit, SCANNED_AT_ONCE),
        before=listing.before,
        metadata=listing.metadata,
        max_bytes=listing.max_bytes,
    )
    while page := await store.sessions(asked):
        for info in page:
            yield info
        asked = evolve(asked, before=page[-1].id)


async def _read_standing(store: LogStore, session_id: str) -> Standing | None:
    """None if the session was just deleted, or if this release cannot read its log."""
    try:
        state = await session_state_of(store, session_id)
    except CallboardError as error:
        if error.code in ("session.not_found", "log.newer_format", "log.damaged"):
            return None
        raise
    return state.standing()


def page_of(sessions: Iterable[SessionInfo], listing: Listing) -> Iterator[SessionInfo]:
    """The first of these, up to the listing's bounds."""
    size = 0
    for info in islice(sessions, listing.limit):
        yield info
        if listing.max_bytes:
            size += size_of(info)
            if size >= listing.max_bytes:
                return


def size_of(info: SessionInfo) -> int:
    return len(to_json(info.metadata))
