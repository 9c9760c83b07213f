"""A session's events on their way to a host that follows it: many in a letter, and in order."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence

from callboard.actors.feed import Deltas, Feed, Weighed, delta_of
from callboard.actors.membership import Membership
from callboard.messages import codec
from callboard.messages.events import Event, StatusUpdate, TextDelta, ThinkingDelta
from callboard.messages.json_safe import from_json
from callboard.messages.letters import Follow, Line, News, Pieces

PACE = 0.015  # seconds between posts of deltas alone, since each costs both hosts a statement


class Pacer:
    """Has all of a host's relays post their deltas together. After a lull, they go at once."""

    def __init__(self) -> None:
        self._waiting: list[Relay] = []
        self._posted_at = -math.inf

    def add(self, relay: Relay) -> None:
        if not self._waiting:
            loop = asyncio.get_running_loop()
            loop.call_at(max(self._posted_at + PACE, loop.time()), self._post)
        self._waiting.append(relay)

    def _post(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._posted_at = asyncio.get_running_loop().time()
        for relay in waiting:
            relay.post()


class Relay(Feed):
    """A feed that posts what it is pushed, so deltas that came together stay together.

    Iterating over it only waits for its end.
    """

    def __init__(self, follow: Follow, membership: Membership, pacer: Pacer) -> None:
        super().__init__(0, statuses=False)
        self._follow, self._membership, self._pacer = follow, membership, pacer
        self._unsent: list[Weighed] = []
        self._after: int | None = None

    def start(self, after: int) -> None:
        """The first letter goes even if it is empty, to say what must be read from the log."""
        self._after = after
        self._send(after, [])
        self.post()

    def push(self, batch: Sequence[Weighed], burst: int) -> None:
        """A status that was made for a subscriber here is left out: the follower makes its own."""
        batch = [item for item in batch if type(item[0].payload) is not StatusUpdate]
        if not (batch and self.is_open):
            return
        if any(event.seq for event, _ in batch):
            asyncio.get_running_loop().call_soon(self.post)
        elif not self._unsent:
            self._pacer.add(self)
        self._unsent += batch

    def post(self) -> None:
        if self._after is None or not self._unsent:
            return
        unsent, self._unsent = self._unsent, []
        items: list[Line | Pieces] = []
        for event, size in unsent:
            after = event.seq - 1 if event.seq else self._after
            self._after = event.seq or after
            items.append(_item(after, size, event))
        self._send(items[0].after, items)

    def _send(self, after: int, items: list[Line | Pieces]) -> None:
        follow = self._follow
        self._membership.send(follow.sender, News(follow.session_id, follow.token, after, items))


def events_in(news: News) -> list[tuple[int, Weighed]]:
    """Each with the `seq` that it follows. Types that this release does not know are left out."""
    events = ((item, _event(news.session_id, item)) for item in news.items)
    return [(item.after, (event, item.size)) for item, event in events if event]


def _item(after: int, size: int, event: Event) -> Line | Pieces:
    payload = event.payload
    if type(payload) is Deltas:
        kind, pieces = payload.kind, payload.pieces
    elif type(payload) in (TextDelta, ThinkingDelta) and not payload.snapshot:
        kind, pieces = type(payload), [payload.text]
    else:
        return Line(after, size, bool(event.seq), codec.encode(event))
    return Pieces(after, size, event.ts, event.turn_id, kind is ThinkingDelta, pieces)


def _event(session_id: str, item: Line | Pieces) -> Event | None:
    if isinstance(item, Pieces):
        kind = ThinkingDelta if item.is_thinking else TextDelta
        run = delta_of(kind, item.pieces, "".join(item.pieces))
        return Event(session_id=session_id, seq=None, ts=item.ts, turn_id=item.turn_id, payload=run)
    if item.is_durable:
        return codec.decode(session_id, item.line)[1]
    return codec.event_of(session_id, from_json(item.line))
