"""Copies a session's log up to a point, and closes in the copy whatever was open there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from callboard.actors.ports import Batch, Copy, LogStore, events_of
from callboard.actors.session.outbox import Outbox
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.messages import events
from callboard.messages.codec import FORMAT
from callboard.messages.errors import invalid_argument
from callboard.messages.events import Payload


async def fork(
    store: LogStore,
    source: str,
    target: str,
    last: int,
    at: str | int | None,
    narrowed: Mapping[str, Any],
) -> int:
    """`at` is a turn's id or a `seq`, and `last` the source's latest `seq`. Returns the cut.

    No queued prompt, pending call or task is left to run in both sessions. Wherever the cut is,
    the fork gets the source's latest settings, as `narrowed` by the load that it has now.
    """
    if not (at is None or isinstance(at, str) or (type(at) is int and 1 <= at <= last)):
        raise invalid_argument(f"at must be a turn's id, or a seq from 1 to {last}, not {at!r}.")
    state, history, images = SessionState(target), TurnState(), set[str]()
    created, until, found = state.settings, 0, not isinstance(at, str)
    async for event in events_of(store, source, 0, at if isinstance(at, int) else last):
        state.apply(event)
        history.apply(event.turn_id, event.payload)
        images.update(events.attachment_ids(event.payload))
        created = event.payload if event.type == "session.created" else created
        until, found = event.seq or until, found or event.turn_id == at
        if event.type == "turn.ended" and event.turn_id == at:
            break
    if not found:
        raise invalid_argument(f"Session {source} has no turn with the id {at!r}.")
    latest = SessionState(source)
    latest.settings = state.settings
    async for event in events_of(store, source, until, last):
        latest.apply(event)
    loose: list[Payload] = [
        *(w.unanswered() for w in state.waits.values() if w.owner in state.subagents.at_work),
        events.SessionForked(source=source, at=until),
        *_changes(state.settings, evolve(latest.settings, **narrowed)),
        *state.lost_tasks(),
        *(events.PromptDropped(prompt_id=key, reason="forked") for key in state.queued),
    ]
    closing = [*((None, payload) for payload in loose), *history.recovery(abandon=True)]
    copy = Copy(
        source=source,
        target=target,
        until=until,
        first=_batch(
            target, 0, [(None, evolve(created, format=FORMAT, forked_from=source, parent=None))]
        ),
        rest=_batch(target, until, closing),
        images=images,
        tasks=list(state.tasks),
    )
    await store.copy(copy)
    return until


def _changes(before: events.SessionCreated, after: events.SessionCreated) -> Iterator[Payload]:
    if after.passed_on() != before.passed_on():
        yield after.passed_on()
    if after.configured() != before.configured():
        yield after.configured()
    if after.model and (after.model, after.own_model) != (before.model, before.own_model):
        yield events.SessionModel(model=after.model, own_model=after.own_model)


def _batch(session_id: str, after: int, records: list[tuple[str | None, Payload]]) -> Batch:
    outbox = Outbox(session_id, after)
    for turn_id, payload in records:
        outbox.stamp(turn_id, payload)
    return outbox.take_batch()
