"""Letters between hosts. They go through a table, in order, and a failure may lose some.

NOTIFY only says to look now, so a letter has any size, and the host also looks on every round.
Through a pooler it cannot listen, so it polls: often while letters come and go, and then less.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import msgspec

from callboard.messages.errors import CallboardError
from callboard.messages.letters import Letter
from callboard.postgres.connection import PAUSE, Connection
from callboard.postgres.presence import EVERYONE, logger

SHORTEST_POLL, LONGEST_POLL = 0.005, 0.05  # seconds

# A sender's transactions are numbered in order. The table's own sequence is unlogged, and so can be
# unreadable for good on a standby that was promoted soon after it was made.
_SWAP = """
WITH sent AS (
    INSERT INTO callboard_mail (number, address, body) OVERRIDING SYSTEM VALUE
    SELECT txid_current(), * FROM unnest(%(addresses)s::text[], %(bodies)b::bytea[]) AS m (address)
    WHERE address IN (SELECT address FROM callboard_hosts)  -- or nobody would ever take it
    RETURNING address
), taken AS (
    DELETE FROM callboard_mail WHERE address = %(own)s RETURNING number, body
)
SELECT ARRAY (SELECT body FROM taken ORDER BY number),
       (SELECT count(pg_notify(address, '')) FROM sent)
"""


_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode  # a caller's text may be a subclass
_decode = msgspec.msgpack.Decoder(list[Letter]).decode


class Mail:
    def __init__(self, address: str, swapping: Connection, listening: Connection) -> None:
        self.address = address
        self._swapping, self._listening = swapping, listening
        self._outbox: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
        self._due = asyncio.Event()
        self._poll: float | None = None  # seconds to the next look, if it cannot listen

    def send(self, address: str, letter: Letter) -> None:
        """It is encoded here, so that a fault in it is its sender's alone."""
        encoded = msgspec.Raw(_encode(letter))
        self._outbox[address].append(encoded)
        self._due.set()

    def look(self) -> None:
        self._due.set()

    async def carry(self, deliver: Callable[[Letter], None]) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll):
                    await self._due.wait()
            self._due.clear()
            is_sending = bool(self._outbox)
            bodies = await self._swap()
            if self._poll:
                longer = min(self._poll * 1.2, LONGEST_POLL)
                self._poll = SHORTEST_POLL if is_sending or bodies else longer
            for body in bodies:
                try:
                    for letter in _decode(body):
                        deliver(letter)
                except Exception:  # such as from a newer release
                    logger.exception("Could not read another host's mail")

    async def listen(self, on_departure: Callable[[], None]) -> None:
        def heard(channel: str) -> None:
            if channel == EVERYONE:
                on_departure()
            else:
                self.look()

        while not self._poll:
            try:
                await self._listening.listen((self.address, EVERYONE), heard)
            except CallboardError:
                await asyncio.sleep(PAUSE)
            else:
                self._poll = SHORTEST_POLL
                self.look()

    def cut(self) -> None:
        self._swapping.cut()
        self._listening.cut()

    async def close(self) -> None:
        if self._outbox:
            await self._swap()
        await asyncio.gather(self._swapping.close(), self._listening.close())

    async def _swap(self) -> list[bytes]:
        outbox, self._outbox = self._outbox, defaultdict(list)
        bodies = [_encode(letters) for letters in outbox.values()]
        values = {"addresses": list(outbox), "bodies": bodies, "own": self.address}
        with suppress(CallboardError):
            return list((await self._swapping.run(_SWAP, values))[0][0])
        return []
