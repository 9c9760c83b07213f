"""Folds of a log that nobody has to lock or load."""

from __future__ import annotations

from callboard.actors.ports import LogStore, events_of
from callboard.actors.state.fold import Fold
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import suppress_codes
from callboard.storage.bookmarks import KeepsBookmarks


async def fold_of(store: LogStore, session_id: str, until: int = MAX_SEQ) -> Fold:
    if isinstance(store, KeepsBookmarks):
        return await store.fold(session_id, until)
    fold = Fold(session_id)
    async for event in events_of(store, session_id, 0, until):
        fold.apply(event)
    return fold


async def session_state_of(store: LogStore, session_id: str) -> SessionState:
    if isinstance(store, KeepsBookmarks):
        return (await store.fold(session_id, MAX_SEQ)).state
    state = SessionState(session_id)  # a listing of such a store needs this of every log
    async for event in events_of(store, session_id, 0, MAX_SEQ):
        state.apply(event)
    return state


async def turn_state_of(store: LogStore, session_id: str) -> TurnState:
    """That of a session that has been deleted is empty."""
    with suppress_codes("session.not_found"):
        return (await fold_of(store, session_id)).turn_state
    return TurnState()
