"""Numbers a session's events, and holds back whatever follows from them until they are durable.

The Session stamps each event here, and writes them in batches. To publish an event or answer a
caller, it passes the action to `when_durable`. The action runs once every event stamped before it
is on disk, and actions run in the order in which they were passed. So nobody is ever told
something that a crash could undo.
"""

from __future__ import annotations

import time
from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar

from callboard.actors.feed import Deltas, Weighed
from callboard.actors.ports import Batch, Standing
from callboard.messages import codec
from callboard.messages.events import Event, Payload, StatusUpdate

T = TypeVar("T")

_OVERHEAD = 256  # bytes that an event takes beyond its text


class Outbox:
    def __init__(self, session_id: str, seq: int) -> None:
        self.session_id = session_id
        self.seq = seq
        self.unwritten: list[bytes] = []
        self._committed = seq
        self._held: list[tuple[int, Callable[[Any], None], object]] = []

    def stamp(self, turn_id: str | None, payload: Payload) -> Weighed:
        """Make an event. A durable one takes the next number and joins the next batch."""
        seq = self.seq + 1 if payload.durable else None
        event = Event(
            session_id=self.session_id, seq=seq, ts=time.time(), turn_id=turn_id, payload=payload
        )
        if seq is None:
            return weighed(event)
        line = codec.line_of(event)
        self.seq = seq
        self.unwritten.append(line)
        return event, _OVERHEAD + len(line)

    def when_durable(self, action: Callable[[T], None], value: T) -> None:
        """Call `action(value)` once all events stamped so far are committed, in order of asking."""
        if self._committed == self.seq:
            action(value)
        else:
            self._held.append((self.seq, action, value))

    def take_batch(self, standing: Standing | None = None) -> Batch:
        batch = Batch(lines=self.unwritten, last_seq=self.seq, standing=standing)
        self.unwritten = []
        return batch

    def committed(self, seq: int) -> None:
        self._committed = seq
        cut = bisect_right(self._held, seq, key=itemgetter(0))
        due, self._held = self._held[:cut], self._held[cut:]
        for _, action, value in due:
            action(value)


def weighed(event: Event) -> Weighed:
    if event.seq:
        return event, _OVERHEAD + len(codec.encode(event))
    if (kind := type(payload := event.payload)) is StatusUpdate:
        return event, _OVERHEAD * (1 + 2 * len(payload.status.queued_messages))
    parts = len(payload.pieces) if kind is Deltas else 1
    return event, _OVERHEAD * parts + len(getattr(payload, "text", ""))
