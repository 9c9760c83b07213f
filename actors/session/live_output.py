"""The live output of running calls: what a late subscriber is sent, and what of that is news."""

from __future__ import annotations

from typing import Any

from attrs import evolve

from callboard.messages import events
from callboard.messages.events import Event

SNAPSHOT_CHARS = 32_000  # of each running call
# A crash logs no end, so a call that is run again is also forgotten as it starts.
_BETWEEN_RUNS = (
    events.ToolStarted,
    events.ToolResumed,
    events.ToolSuspended,
    events.ToolCompleted,
    events.ToolCancelled,
)


class _ByCall:
    __slots__ = ("_calls",)

    def __init__(self) -> None:
        self._calls: dict[str, Any] = {}

    def settle(self, payload: object) -> None:
        """Forget the calls whose output this event ends."""
        if not self._calls:
            return
        if isinstance(payload, _BETWEEN_RUNS):
            self._calls.pop(payload.tool_use_id, None)
        elif isinstance(payload, events.TurnEnded):
            self._calls.clear()


class LiveOutput(_ByCall):
    """The publisher's side, which keeps the end of each call's output as one event."""

    __slots__ = ()
    _calls: dict[str, Event]

    def add(self, event: Event) -> None:
        delta: events.ToolDelta = event.payload
        text, end = delta.text, delta.offset + len(delta.text)
        kept = self._calls.get(delta.tool_use_id)
        if kept and kept.payload.offset + len(kept.payload.text) == delta.offset:
            text = kept.payload.text + text  # else a replica has missed some, or is sent them again
        text = text[-SNAPSHOT_CHARS:]
        so_far = evolve(delta, text=text, offset=end - len(text), snapshot=True)
        self._calls[delta.tool_use_id] = evolve(event, payload=so_far)

    def snapshots(self) -> list[Event]:
        return list(self._calls.values())


class OutputSeen(_ByCall):
    """The side of one who may subscribe again, and must show nothing twice."""

    __slots__ = ()
    _calls: dict[str, int]

    def news_in(self, delta: events.ToolDelta) -> events.ToolDelta | None:
        """It stays a snapshot only if nothing of its call was seen before."""
        seen, end = self._calls.get(delta.tool_use_id), delta.offset + len(delta.text)
        if delta.snapshot and seen is not None:
            if end <= seen:
                return None
            start = max(seen, delta.offset)
            delta = evolve(delta, text=delta.text[start - end :], offset=start, snapshot=False)
        self._calls[delta.tool_use_id] = end
        return delta
