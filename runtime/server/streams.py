"""What SSE and the WebSocket share: subscriptions, their events on the wire, and their end.

A subscription reads from the runtime's own bounded feed. So a client that stalls blocks only its
own writes, until the feed overflows and ends with the cursor.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager

import msgspec
from attrs import asdict, define

from callboard.actors.ports import events_of
from callboard.api.harness import Harness, host_of
from callboard.host.descriptors import descriptor_limit
from callboard.host.open_session import OpenSession
from callboard.messages import codec, http
from callboard.messages.errors import CallboardError, harness_closed, session_closed
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject
from callboard.server import envelope
from callboard.server.limits import ServerLimits
from callboard.view import View
from callboard.view.fold import begins_afresh

_BURST = 64  # events sent before other tasks get a turn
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
    """Events in their wire form, which is the log's."""

    def encode(self, event: Event) -> bytes:
        return codec.encode(event)[:-1]

    def raw(self, events: Iterable[Event]) -> list[msgspec.Raw]:
        return [msgspec.Raw(self.encode(event)) for event in events]


@define
class Subscription:
    events: AsyncIterator[Event]
    cursor: int | None  # None if it spans sessions
    ended: Callable[[], CallboardError]  # why its feed ran out

    async def relay(self, send: Callable[[Event], Awaitable[None]]) -> http.StreamEnd:
        sent = 0
        try:
            async for event in self.events:
                await send(event)
                if self.cursor is not None:
                    self.cursor = event.seq or self.cursor
                sent += 1
                if sent % _BURST == 0:
                    await asyncio.sleep(0)
            why = self.ended()
        except CallboardError as error:
            why = error
        return http.StreamEnd(**asdict(envelope.failure(why)), cursor=self.cursor)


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

        async with session.subscribe(after) as (events, cursor):
            self.counts[session.id] += 1
            try:
                yield Subscription(events, cursor, ended)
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

        async def events() -> AsyncIterator[Event]:
            for event in now:
                yield event
            async for event in live:
                yield event

        async with self._harness.subscribe(types=types, metadata=metadata) as live:
            now = (
                await host_of(self._harness).statuses(metadata) if "status.update" in types else []
            )
            yield Subscription(events(), None, harness_closed)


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
