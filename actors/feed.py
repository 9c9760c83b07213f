"""A subscriber's bounded buffer. Sessions push and never wait; one consumer iterates."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence

from attrs import field, frozen

from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, EventType, Payload, TextDelta, ThinkingDelta
from callboard.messages.json_safe import JsonObject


@frozen
class Deltas(Payload):
    """Deltas of one kind that came together. They become events only when somebody reads them."""

    durable = False
    kind: type[TextDelta | ThinkingDelta]
    pieces: Sequence[str]
    text: str
    events: list[Event] = field(factory=list, eq=False, repr=False)  # for `Feed.take`

    @property
    def type(self) -> EventType:  # type: ignore[override]
        return self.kind.type


def delta_of(kind: type[TextDelta | ThinkingDelta], pieces: Sequence[str], text: str) -> Payload:
    """`text` is the pieces, joined."""
    return Deltas(kind, pieces, text) if len(pieces) > 1 else kind(text=text)


Weighed = tuple[Event, int]  # with about how many bytes it holds


class SubscriberLagged(CallboardError):
    """The buffer filled. `cursor` is the `seq` of the last durable event that was delivered."""

    def __init__(self, cursor: int | None) -> None:
        advice = "Subscribe again" + ("." if cursor is None else f" with after={cursor}.")
        message = f"This subscriber fell too far behind and was cut off. {advice}"
        super().__init__("subscription.lagged", message, retryable=True)
        self.cursor = cursor


class Feed:
    """With `types`, a feed spans the sessions that have its `metadata`, so it has no cursor."""

    def __init__(
        self,
        capacity: int,
        types: Collection[str] | None = None,
        metadata: JsonObject | None = None,
        *,
        statuses: bool = True,
    ) -> None:
        self.metadata = metadata or {}
        self.is_open = True
        self.cursor: int | None = None
        self._capacity = capacity
        self._types = types
        self._statuses = statuses and (types is None or "status.update" in types)
        self.wants_deltas = types is None or "text.delta" in types or "thinking.delta" in types
        self._buffer: deque[Weighed] = deque()
        self._begun: Iterator[Event] = iter(())  # the rest of some Deltas
        self._size = 0
        self._burst = self._burst_size = self._largest_burst = 0
        self._lagged = False
        self._error: CallboardError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def wants_status(self) -> bool:
        """None is made unless some feed wants it."""
        return self.is_open and self._statuses

    def push(self, batch: Sequence[Weighed], burst: int) -> None:
        """No consumer can keep up within a burst, so the largest one is not held against it."""
        if self._types is not None:
            batch = [item for item in batch if item[0].type in self._types]
        if not batch or not self.is_open:
            return
        if not self._buffer:
            self._largest_burst = 0
        if burst != self._burst:
            self._burst, self._burst_size = burst, 0
            is_about_to_read = self._waiter is not None
            if self._size - self._largest_burst > self._capacity and not is_about_to_read:
                self.cut_off()
                return
        self._buffer.extend(batch)
        for _, size in batch:
            self._size += size
            self._burst_size += size
        if self._burst_size > self._largest_burst:
            self._largest_burst = self._burst_size
        self._wake()

    def cut_off(self) -> None:
        self._lagged = self._lagged or self.is_open
        self.end()

    def end(self, error: CallboardError | None = None) -> None:
        """Take no more events. The consumer still gets those that are buffered."""
        if self.is_open:
            self.is_open = self.wants_deltas = False
            self._error = error
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def __aiter__(self) -> Feed:
        return self

    async def __anext__(self) -> Event:
        for event in self._begun:
            return event
        if not (self._buffer or await self._wait()):
            raise StopAsyncIteration
        if type((item := self._pop()).payload) is Deltas:
            self._begun = _each(item)
            return next(self._begun)
        return item

    async def take(self, most: int) -> list[Event]:
        """The next event, and about `most` bytes of those that are ready. At the end, none.

        All who take a delta get the same object, so that a server can encode it once.
        """
        batch = list(self._begun)
        if batch or self._buffer or await self._wait():
            rest = self._size - most
            while self._buffer and (self._size > rest or not batch):
                if type(run := (item := self._pop()).payload) is not Deltas:
                    batch.append(item)
                    continue
                if not run.events:
                    run.events.extend(_each(item))
                batch += run.events
        return batch

    async def _wait(self) -> bool:
        """For an event. False at the end."""
        while not self._buffer:
            if self._lagged:
                raise SubscriberLagged(self.cursor if self._types is None else None)
            if self._error:
                raise self._error
            if not self.is_open:
                return False
            self._waiter = asyncio.get_running_loop().create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        return True

    def _pop(self) -> Event:
        item, size = self._buffer.popleft()
        self._size -= size
        self.cursor = item.seq or self.cursor
        return item


def _each(run: Event) -> Iterator[Event]:
    session_id, ts, turn_id, kind = run.session_id, run.ts, run.turn_id, run.payload.kind
    for text in run.payload.pieces:
        yield Event(
            session_id=session_id, seq=None, ts=ts, turn_id=turn_id, payload=kind(text=text)
        )


def tell_watchers(
    watchers: Iterable[Feed], session_id: str, metadata: JsonObject, payload: Payload
) -> None:
    """Publish what happens to a session as a whole, which is in no log."""
    event = Event(session_id=session_id, seq=None, ts=time.time(), turn_id=None, payload=payload)
    for feed in watchers:
        if feed.metadata.items() <= metadata.items():
            feed.push([(event, 256)], time.monotonic_ns())
