"""Letters between hosts. They go through a table, in order, and a failure may lose some.

NOTIFY only says to look now, so a letter has any size, and the host also looks on every round.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from callboard.messages.errors import CallboardError, ErrorInfo
from callboard.postgres.connection import PAUSE, Connection
from callboard.postgres.presence import EVERYONE, logger

_SWAP = """
WITH sent AS (
    INSERT INTO callboard_mail (address, body)
    SELECT * FROM unnest(%(addresses)s::text[], %(bodies)b::bytea[]) RETURNING address
), taken AS (
    DELETE FROM callboard_mail WHERE address = %(own)s RETURNING number, body
)
SELECT ARRAY (SELECT body FROM taken ORDER BY number),
       (SELECT count(pg_notify(address, '')) FROM sent)
"""


class _Letter(msgspec.Struct, tag=True):
    session_id: str
    token: int  # of the claim that it is about: under any other, it is ignored


class Follow(_Letter):
    """Send me this session's events for a while. It is repeated on every round."""

    sender: str


class Ask(_Letter):
    """It is repeated on every round until it is answered, and carried out once."""

    sender: str
    number: int
    verb: str
    arguments: list[Any]


class Answer(_Letter):
    number: int
    value: Any = None
    error: ErrorInfo | None = None


class News(_Letter):
    after: int
    line: bytes


class Ended(_Letter):
    closed: bool


Letter = Follow | Ask | Answer | News | Ended
_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode  # a caller's text may be a subclass
_decode = msgspec.msgpack.Decoder(list[Letter]).decode


class Mail:
    def __init__(self, address: str, swapping: Connection, listening: Connection) -> None:
        self.address = address
        self._swapping, self._listening = swapping, listening
        self._outbox: defaultdict[str, list[msgspec.Raw]] = defaultdict(list)
        self._due = asyncio.Event()

    def send(self, address: str, letter: Letter) -> None:
        """It is encoded here, so that a fault in it is its sender's alone."""
        encoded = msgspec.Raw(_encode(letter))
        self._outbox[address].append(encoded)
        self._due.set()

    def look(self) -> None:
        self._due.set()

    async def carry(self, deliver: Callable[[Letter], None]) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            for body in await self._swap():
                try:
                    for letter in _decode(body):
                        deliver(letter)
                except Exception:  # such as from a newer release
                    logger.exception("Could not read another host's mail")

    async def listen(self, on_departure: Callable[[], None]) -> None:
        while True:
            with suppress(CallboardError):
                async for channel in self._listening.listen(self.address, EVERYONE):
                    on_departure() if channel == EVERYONE else self.look()
            await asyncio.sleep(PAUSE)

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
