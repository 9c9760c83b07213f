"""Hands a response's bytes to a callback, without waking the task that made the request.

A loop over `readany()` is simpler, but waking the task for each delta costs a tenth more CPU with
1,000 slow streams. It also lets an overload fill the event loop's queue, so that interrupts wait
for seconds. Here only a few streams are read in each step of the loop, and the rest wait as bytes.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import cast

import aiohttp

STREAMS_PER_STEP = 24

Take = Callable[[bytes], bool]


class Pump:
    def __init__(self) -> None:
        self._waiting: deque[_Relay] = deque()
        self._read = 0  # streams, in this step of the loop

    async def run(self, response: aiohttp.ClientResponse, take: Take) -> None:
        """Give `take` the body's bytes, until it returns True or they end or break off."""
        if _drain(response.content, take):
            return
        transport = response.connection.transport if response.connection else None
        if transport is None or transport.is_closing():
            return
        relay = _Relay(transport, response.content, take, self)
        transport.set_protocol(relay)
        response.content.on_eof(relay.detach)  # aiohttp then gives the connection to its pool
        try:
            await relay.finished
        finally:
            relay.detach()

    def schedule(self, relay: _Relay) -> None:
        """Drain it now, or in a later step if this one has had its share."""
        if self._read >= STREAMS_PER_STEP:
            self._waiting.append(relay)
            return
        self._read += 1
        relay.drain()
        if self._read == 1:
            relay.finished.get_loop().call_soon(self._next_step)

    def _next_step(self) -> None:
        self._read = 0
        for _ in range(min(len(self._waiting), STREAMS_PER_STEP)):
            self.schedule(self._waiting.popleft())


class _Relay(asyncio.Protocol):
    """Passes a transport's calls on to aiohttp's protocol, and so learns when to read the body."""

    def __init__(
        self, transport: asyncio.Transport, content: aiohttp.StreamReader, take: Take, pump: Pump
    ) -> None:
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._transport = transport
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        self._content = content
        self._take = take
        self._pump = pump
        self._is_attached = True
        self._is_scheduled = False

    def detach(self) -> None:
        if self._is_attached and not self._transport.is_closing():
            self._transport.set_protocol(self._inner)
        self._is_attached = False

    def drain(self) -> None:
        self._is_scheduled = False
        try:
            if not self.finished.done() and _drain(self._content, self._take):
                self.finished.set_result(None)
        except Exception as error:
            self.finished.set_exception(error)

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._pump.schedule(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.drain()  # first, since aiohttp withholds the bytes of a body that has broken off
        self._inner.connection_lost(error)
        self.drain()
        if not self.finished.done():
            self.finished.set_result(None)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


def _drain(content: aiohttp.StreamReader, take: Take) -> bool:
    """Return whether there is no more to do. A read can decompress more, hence the loop."""
    while not content.exception():
        chunk = content.read_nowait()
        if not chunk:
            return content.is_eof()
        if take(chunk):
            return True
    return True
