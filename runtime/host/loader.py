"""Creates, locks or follows a session's log. A load that fails gives back all that it took."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from attrs import asdict, evolve

from callboard.actors.mailbox import to_completion
from callboard.actors.ports import Create, ImageKey, OpenLog, events_of
from callboard.actors.session.messages import Followed, Found, Loaded, Owner, Purpose
from callboard.actors.session.outbox import Outbox
from callboard.actors.state.session_state import DAMAGED
from callboard.host import worktrees
from callboard.host.config import SessionConfig
from callboard.host.host import Host
from callboard.host.importing import History
from callboard.host.reopening import Reopened, reopen
from callboard.host.stored import StoredSession
from callboard.host.unwatched import Unwatched
from callboard.host.wiring import Wiring
from callboard.messages import events
from callboard.messages.errors import CallboardError, locked, suppress_codes
from callboard.messages.json_safe import JsonObject
from callboard.settings import logged
from callboard.settings.folders import existing_folder
from callboard.settings.settings import Settings

LOCK_TRIES, LOCK_PAUSE = 10, 0.005  # for a log whose owner is just coming or going


async def create(config: SessionConfig, metadata: JsonObject, history: History | None) -> Loaded:
    if config.wants_worktree:
        return await worktrees.create_in_one(config, lambda own: create(own, metadata, history))
    host, stored = config.host, StoredSession(config, Purpose.USE)
    config = await _first_settings(stored.config, metadata)
    # These three come first, so that a mistake leaves no log.
    await host.mcp.wanted(config.settings.mcp_servers)
    await config.read_rules(is_new=True)
    guidance = await config.read_guidance()
    created = evolve(
        logged.creation(config.settings, config.base, config.choices),
        metadata=metadata,
        parent=config.parent,
        depth=config.depth,
        max_permission=config.settings.permission if config.parent else "allow",
        parked=host.recovery_mode == "off",
        served=host.recovery_mode == "all",
    )
    outbox = Outbox(stored.id, 0)
    stored.visit(creation := outbox.stamp(None, created)[0])
    stored.missed.add(creation)  # for the Harness's subscribers
    for message in history.messages if history else ():
        stored.visit(outbox.stamp(None, message)[0])
    batch = outbox.take_batch(stored.state.standing())
    first = Create(session_id=stored.id, batch=batch, images=history.attached if history else {})
    opened, mcp = host.mcp.attach(await _with_a_slot(host, partial(_write, host, first)))
    if first.images and not opened.has_images:
        await _keep_or_delete(config, opened, first)
    async with _closing_on_failure(host, opened):
        await stored.finish(unvisited=0)
        await stored.settle(config)
        wiring = await Wiring.of(stored.config, opened.lease, mcp, guidance)
        return _loaded(stored, opened, Reopened(wiring, None, [], is_orphan=False))


async def resume(
    config: SessionConfig,
    purpose: Purpose = Purpose.USE,
    published: float = math.inf,
    failure: CallboardError | None = None,
    *,
    metadata: JsonObject | None = None,
) -> Found:
    """Load a session, which must have `metadata` if that is given.

    `published` is the last `seq` that its subscribers were sent, if it had any.
    """
    host = config.host
    if config.created_at and (not failure or host.has_replicas):
        # The log has the first load's overrides, or newer ones from elsewhere.
        config = evolve(config, overrides=logged.unlogged(config.overrides))
    if config.refusal:  # it was running no turn that the failure could have cut
        failure = None
    stored = StoredSession(config, purpose, published, metadata)
    found = await (_watch(stored) if purpose is Purpose.READ else _lock(stored))
    if not isinstance(found, OpenLog):
        try:
            return await _follow(stored, found)
        except BaseException:
            found.close()
            raise
    opened, mcp = host.mcp.attach(found)
    async with _closing_on_failure(host, opened):
        await stored.finish(unvisited=stored.fold.skipped)
        if opened.repair and not stored.missed.events:
            stored.missed.add(opened.repair)
        return _loaded(stored, opened, await reopen(stored, opened.lease, mcp, failure))


async def create_or_resume(
    config: SessionConfig, metadata: JsonObject, history: History | None
) -> Found:
    async def existing() -> Found:
        found = await resume(config, metadata=metadata)
        if history and history.attached and isinstance(found, Loaded):
            async with _closing_on_failure(config.host, found.opened):
                await _keep_missing(config, history)
        return found

    with suppress_codes("session.not_found"):
        return await existing()
    with suppress_codes("session.exists"):  # another host may be first
        return await create(config, metadata, history)
    return await existing()


async def _keep_or_delete(config: SessionConfig, opened: OpenLog, first: Create) -> None:
    """For a store that does not take the images with the log."""
    try:
        async with _closing_on_failure(config.host, opened):
            await config.keep(first.images)
    except BaseException:
        with suppress(CallboardError):
            await to_completion(config.host.store.delete(first.session_id))
        raise


async def _keep_missing(config: SessionConfig, history: History) -> None:
    """Finish what a crash cut short on such a store. Only what the log itself names is stored."""
    store, session_id = config.host.store, config.session_id
    async for event in events_of(store, session_id, 1, 1 + len(history.messages)):
        for image_id in history.attached.keys() & events.attachment_ids(event.payload):
            key = ImageKey(session_id=session_id, image_id=image_id)
            if await store.get_image(key) is None:
                await store.put_image(key, history.attached[image_id])


async def _first_settings(config: SessionConfig, metadata: JsonObject) -> SessionConfig:
    host, overrides = config.host, config.overrides
    folder = overrides.get("work_dir") or await host.reads.run(_current_folder)
    supplied = await config.ask_configure(metadata)
    base = await config.base_for(events.SessionAgent(agent=config.agent))
    granted = base.mcp_servers or dict.fromkeys(await host.mcp.servers(), True)
    servers = {} if config.parent else {**granted, **supplied.get("mcp_servers", {})}
    settings = evolve(base, **{**supplied, "mcp_servers": servers}, work_dir=folder)
    worked_out = {
        "overriding": logged.overriding(supplied, overrides),
        "hook_guards": host.hook_names.first_guards(),
        "was_supplied": logged.supplied_names((), supplied),
    }
    settings = settings.overridden({**overrides, **worked_out})
    return evolve(config, settings=settings, base=base, supplied=supplied)


def _loaded(stored: StoredSession, opened: OpenLog, reopened: Reopened) -> Loaded:
    stored.state.is_hosted = not stored.config.refusal
    return Loaded(
        **stored.found(opened.last_seq),
        **asdict(reopened, recurse=False),
        reload=resume,
        opened=stored.host.bookmarker.watch(opened, stored.fold),
        turn_state=stored.turn_state,
        writes=stored.host.writes,
        free_slot=stored.host.capacity.free_slot,
    )


async def _lock(stored: StoredSession) -> OpenLog | Owner:
    """If another host has the session, return the way to that host."""
    host = stored.host
    take = partial(host.store.open, stored.reopening())
    may_follow = stored.purpose > Purpose.DUE and not stored.config.is_subagent
    for tries in range(1, LOCK_TRIES + 1):
        try:
            return await _with_a_slot(host, take)
        except CallboardError as error:
            if not (host.peers and may_follow and error.code == "session.locked"):
                raise
        if owner := await host.peers.link(stored.id):
            return owner
        await asyncio.sleep(LOCK_PAUSE * tries)
    raise locked(stored.id)


async def _watch(stored: StoredSession) -> Owner:
    if stored.host.peers:
        return await stored.host.peers.watch(stored.id)
    unwatched = Unwatched(stored.host.store, stored.id)
    await unwatched.latest()
    return unwatched


async def _follow(stored: StoredSession, owner: Owner) -> Followed:
    await stored.read(owner.last_seq)
    host, state = stored.host, stored.state
    is_carried = host.recovery.is_carried(state)
    forwards = owner.exists and (is_carried or host.has_replicas)
    if stored.purpose > Purpose.READ and not forwards:
        raise locked(stored.id)
    theirs = await stored.restored(state.settings)
    settings = theirs.settings.overridden(theirs.overrides)
    settings = evolve(settings, for_tenant=theirs.settings.for_tenant)  # the owner's to change
    if stored.purpose > Purpose.READ:
        _require_agreement(state.settings, theirs, settings)
    await stored.settle(evolve(theirs, settings=settings))
    goes_on = is_carried or stored.turn_state.awaits_user
    await stored.judge(state.settings, await stored.config_of_open_calls() if goes_on else None)
    state.is_hosted = owner.exists
    return Followed(**stored.found(owner.last_seq), reload=resume, owner=owner, forwards=forwards)


def _require_agreement(
    in_log: events.SessionCreated, theirs: SessionConfig, wanted: Settings
) -> None:
    """A session that is open on another host cannot be given other settings from here."""
    overrides = theirs.overrides
    unchecked = {*theirs.settings.conflicts(overrides)} - logged.NAMED
    if DAMAGED in in_log.guards and "permission" in overrides:
        unchecked.add("permission")
    if unchecked or (overrides and not logged.agree(in_log, wanted, theirs.base, overrides)):
        what = min(unchecked, default="other settings")
        text = f"Session {theirs.session_id} is open on another host, which cannot get {what}"
        raise CallboardError("session.conflict", f"{text}. Close it, or use `configure`.")


async def _write(host: Host, first: Create) -> OpenLog:
    """Only a new log is watched for a stall, since a long one may rightly be slow to open."""
    host.writes.begin(first.session_id)
    try:
        return await host.store.create(first)
    finally:
        host.writes.end(first.session_id)


async def _with_a_slot(host: Host, lock: Callable[[], Awaitable[OpenLog]]) -> OpenLog:
    async def attempt() -> OpenLog:
        host.capacity.take_slot()
        try:
            return await lock()
        except BaseException:
            host.capacity.free_slot()
            raise

    if host.descriptors and host.guardian:
        return await host.descriptors.opening(host.guardian, attempt)
    return await attempt()


@asynccontextmanager
async def _closing_on_failure(host: Host, opened: OpenLog) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        host.capacity.free_slot()
        await opened.log.close()
        raise


def _current_folder() -> Path:
    """It may have gone, which matters only to a session that needs a folder."""
    with suppress(CallboardError):
        return existing_folder(".")
    return Path(os.devnull)
