"""What SSE and the WebSocket share: subscriptions, their events on the wire, and their end.

A subscription reads from the runtime's own bounded feed. So a client that stalls blocks only its
own writes, until the feed overflows and ends with the cursor.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager

from attrs import asdict, define

from callboard.actors.feed import Feed
from callboard.actors.ports import events_of, next_page
from callboard.api.harness import Harness, host_of
from callboard.host.descriptors import descriptor_limit
from callboard.host.open_session import OpenSession, checked_cursor
from callboard.messages import codec, http
from callboard.messages.errors import CallboardError, harness_closed, session_closed
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject
from callboard.server import envelope
from callboard.server.limits import ServerLimits
from callboard.view import View
from callboard.view.fold import begins_afresh

SendEvents = Callable[[Sequence[Event]], Awaitable[None]]

_BURST = 64  # events sent before other tasks get a turn
_BATCH_BYTES = 16 * 2**10  # of live events in one write
_RECENT_BYTES = 2**20  # of encodings that are kept for a session's other clients
_LOOK_BACK = 256  # events that are read at first, to find where a turn began


class Connections:
    """Counts the streams, WebSockets and waiting requests, and finds those that are dead."""

    def __init__(self, limits: ServerLimits) -> None:
        self.count = 0
        self.stalled = 0
        self._limits = limits

    @contextmanager
    def hold(self) -> Iterator[None]:
        if self.count >= min(self._limits.max_connections, descriptor_limit() * 3 // 8):
            text = f"The server is at its limit of {self.count:,} connections. Try again later."
            raise CallboardError("server.busy", text, retryable=True)
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1

    async def keep_alive(self, beat: Callable[[], Awaitable[None]]) -> None:
        """Send heartbeats. Return once one cannot be sent."""
        while True:
            await asyncio.sleep(self._limits.heartbeat_interval)
            if not await self.deliver(beat()):
                return

    async def deliver(self, write: Awaitable[None]) -> bool:
        """False if the write was given up, because the client reads nothing."""
        try:
            async with asyncio.timeout(self._limits.stall_timeout):
                await write
        except TimeoutError:
            self.stalled += 1
            return False
        return True


class Events:
    """Events in their wire form, which is the log's. Each is encoded once for all its clients.

    Redaction is never shared: a tenant's copy of an event is another object, and a service that
    replaces this one is asked for each client.
    """

    _recent: dict[int, tuple[Event, bytes]] | None = None  # by id, which a held event keeps
    _size = 0

    def encode(self, event: Event) -> bytes:
        if self._recent and (known := self._recent.get(id(event))):
            return known[1]
        if not self._recent or len(self._recent) >= 2 * _BURST or self._size > _RECENT_BYTES:
            self._recent, self._size = {}, 0
        data = codec.encode(event)[:-1]
        self._recent[id(event)] = event, data
        self._size += len(data)
        return data


@define
class Subscription:
    """The events in `first`, and then those of the feed."""

    first: AsyncIterator[Sequence[Event]] | None
    feed: Feed
    cursor: int | None  # None if it spans sessions
    ended: Callable[[], CallboardError]  # why its feed ran out
    _taken: int = 0  # since other tasks had a turn

    async def take(self) -> Sequence[Event]:
        """Wait for an event, and return it with others that are ready. At the end, it raises."""
        if self._taken >= _BURST:
            self._taken = 0
            await asyncio.sleep(0)
        if not (self.first and (batch := await anext(self.first, None))):
            self.first, batch = None, await self.feed.take(_BATCH_BYTES)
        if not batch:
            raise self.ended()
        self._taken += len(batch)
        return batch

    async def relay(self, send: SendEvents) -> http.StreamEnd:
        try:
            while True:
                await send(batch := await self.take())
                self._move_past(batch)
        except CallboardError as why:
            return http.StreamEnd(**asdict(envelope.failure(why)), cursor=self.cursor)

    async def relay_each(self, send: Callable[[Event], Awaitable[None]]) -> http.StreamEnd:
        async def send_batch(batch: Sequence[Event]) -> None:
            for event in batch:
                await send(event)
                self._move_past([event])  # now, since the next may fail

        return await self.relay(send_batch)

    def _move_past(self, sent: Sequence[Event]) -> None:
        if self.cursor is not None:
            for event in sent:
                self.cursor = event.seq or self.cursor


class SessionStreams:
    """Opens and counts the subscriptions to single sessions."""

    def __init__(self, harness: Harness) -> None:
        self.counts: Counter[str] = Counter()
        self._host = host_of(harness)

    @asynccontextmanager
    async def subscribe(
        self, session: OpenSession, after: int | None
    ) -> AsyncIterator[Subscription]:
        def ended() -> CallboardError:
            return harness_closed() if self._host.is_closed else session_closed(session.id)

        async def logged() -> AsyncGenerator[Sequence[Event]]:
            seq, store = cursor, self._host.store
            while seq < last and (page := await store.read(next_page(session.id, seq, last))):
                seq = page[-1].seq or last
                for batch in _batches(page):
                    yield batch

        async with session.subscribe(None) as (feed, last), aclosing(logged()) as first:
            assert isinstance(feed, Feed)
            cursor = checked_cursor(after, last)
            self.counts[session.id] += 1
            try:
                yield Subscription(first, feed, cursor, ended)
            finally:
                self.counts[session.id] -= 1
                if not self.counts[session.id]:
                    del self.counts[session.id]

    async def view_at(self, session_id: str, seq: int, visible: Callable[[Event], Event]) -> View:
        """A View that has seen the log up to `seq`. It needs only the turn that `seq` is in."""
        span = _LOOK_BACK
        while True:
            view = View(max(seq - span, 0))
            has_whole_turn = view.seq == 0
            async with aclosing(events_of(self._host.store, session_id, view.seq, seq)) as logged:
                async for event in logged:
                    view.apply(visible(event))
                    if begins_afresh(event) or event.type == "turn.ended":
                        has_whole_turn = True
            if has_whole_turn:
                return view
            span *= 4


class Broadcaster:
    """Opens the subscriptions that span sessions, for dashboards."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness

    @asynccontextmanager
    async def watch(
        self, types: tuple[str, ...], metadata: JsonObject
    ) -> AsyncIterator[Subscription]:
        """A watch of `status.update` begins with that of each open session."""

        async def statuses() -> AsyncGenerator[Sequence[Event]]:
            for batch in _batches(now):
                yield batch

        async with self._harness.subscribe(types=types, metadata=metadata) as feed:
            assert isinstance(feed, Feed)
            now = (
                await host_of(self._harness).statuses(metadata) if "status.update" in types else []
            )
            async with aclosing(statuses()) as first:
                yield Subscription(first, feed, None, harness_closed)


def _batches(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    return (events[start : start + _BURST] for start in range(0, len(events), _BURST))


async def first_of(*works: Awaitable[object]) -> None:
    """Run these until one ends, and cancel the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
