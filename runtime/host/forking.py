"""Copies a session's log up to a point, and closes in the copy whatever was open there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from callboard.actors.ports import Batch, Copy, LogStore, events_of
from callboard.actors.session.outbox import Outbox
from callboard.actors.state.fold import Fold
from callboard.actors.state.session_state import SessionState
from callboard.messages import events
from callboard.messages.codec import FORMAT
from callboard.messages.errors import invalid_argument
from callboard.messages.events import Payload
from callboard.storage.folds import fold_of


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
    if isinstance(at, str):
        fold = await _through_turn(store, source, at, last)
    else:
        fold = await fold_of(store, source, at or last)
    state, history, until = fold.state, fold.turn_state, fold.last_seq
    created = events.SessionCreated(format=FORMAT)  # if damage took the source's own
    if fold.first and fold.first.type == "session.created":
        created = fold.first.payload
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
        images=fold.attachments,
        tasks=list(state.tasks),
    )
    await store.copy(copy)
    return until


async def _through_turn(store: LogStore, source: str, turn_id: str, last: int) -> Fold:
    """A bookmark does not say where each turn is, so this reads from the start."""
    fold, found = Fold(source), False
    async for event in events_of(store, source, 0, last):
        fold.apply(event)
        found = found or event.turn_id == turn_id
        if event.type == "turn.ended" and event.turn_id == turn_id:
            break
    if not found:
        raise invalid_argument(f"Session {source} has no turn with the id {turn_id!r}.")
    return fold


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
