"""Reads a log backwards, as far as a point from which a new View can show it."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from callboard.actors.ports import LogStore, events_of
from callboard.messages.events import Event
from callboard.view.fold import begins_afresh

ENOUGH = 400  # events, with which a stretch ends at the start of the turn that it is in
TOO_MANY = 1_000  # and with which it ends between two steps of that turn
_STRIDE = 200  # events that are read at once


class Stretch(NamedTuple):
    """If it begins inside a turn, it is led by that turn's start and by the event `after`."""

    after: int
    events: list[Event]


async def stretch_until(store: LogStore, session_id: str, seq: int, *, turns: int) -> Stretch:
    """The last `turns` up to `seq`, or fewer if they are long."""
    found: list[Event] = []
    cut, reply_follows = 0, False
    async with aclosing(_backwards(store, session_id, seq)) as logged:
        async for event in logged:
            if begins_afresh(event):
                found.append(event)
                turns, reply_follows = turns - 1, False
                if cut or not turns or len(found) >= ENOUGH:
                    return Stretch(cut or (event.seq or 1) - 1, found[::-1])
            elif not cut:
                if event.type in ("tool.completed", "tool.cancelled"):
                    is_step = reply_follows and event.type == "tool.completed"  # no call is open
                    cut = (event.seq or 0) if is_step and len(found) >= TOO_MANY else 0
                    reply_follows = False
                reply_follows |= event.type == "model.request-completed"
                found.append(event)
    return Stretch(cut, found[::-1])


async def _backwards(store: LogStore, session_id: str, seq: int) -> AsyncGenerator[Event]:
    while seq > 0:
        after = max(seq - _STRIDE, 0)
        for event in reversed([each async for each in events_of(store, session_id, after, seq)]):
            yield event
        seq = after
