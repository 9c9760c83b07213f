"""All that a load takes from a log. A bookmark keeps the whole of it, so add to it freely."""

from __future__ import annotations

from typing import NamedTuple

from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.messages import events


class Extent(NamedTuple):
    """How far a log went, and how many messages its transcript then had."""

    seq: int = 0
    messages: int = 0


class Fold:
    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.state, self.turn_state = SessionState(session_id), TurnState()
        self.first: events.Event | None = None
        self.last_seq, self.updated_at = 0, 0.0
        self.at_last_call = self.state.settings
        self.attachments: set[str] = set()
        # No log says these two.
        self.skipped = 0  # the events up to this one came from a bookmark
        self.bookmarked = Extent()  # by the bookmark that it came from, or has been saved as

    def apply(self, event: events.Event) -> None:
        self.state.apply(event)
        self.turn_state.replay(event)
        self.first = self.first or event
        self.last_seq, self.updated_at = event.seq or self.last_seq, event.ts
        if type(event.payload) is events.ToolRequested:
            self.at_last_call = self.state.settings
        self.attachments.update(events.attachment_ids(event.payload))

    @property
    def extent(self) -> Extent:
        return Extent(self.last_seq, len(self.turn_state.transcript.messages))
