"""The sessions that this host holds, and the changes to their rows that are yet to be written.

One write to the index is under way at a time, and the next takes all that has gathered meanwhile.
A take or a release is written at once. An append only notes its standing, which waits for DELAY.
"""

from __future__ import annotations

import asyncio
import secrets
from contextvars import Context

from attrs import define, field

from callboard.actors.mailbox import Promise
from callboard.actors.worker import Worker
from callboard.messages.errors import CallboardError
from callboard.storage.index import Index, Take, Update
from callboard.storage.rows import Folded, Progress, logger
from callboard.threads.pools import Threads

DELAY = 0.18  # seconds
RETRY = 1.0  # seconds, after a write has failed


@define(eq=False)
class Claim:
    session_id: str
    token: int = field(factory=lambda: secrets.randbits(62) + 1)
    progress: Progress | None = None
    must_fold: bool = False  # its row is not what its log says, and no standing has told us
    is_taken: bool = False  # the index may have its mark
    is_released: bool = False


class Claims:
    def __init__(self, index: Index, threads: Threads) -> None:
        self._index, self._threads = index, threads
        self.held: dict[str, Claim] = {}
        self.has_held = asyncio.Event()
        self._takes: list[tuple[Take, Promise[bool]]] = []
        self._changed: dict[Claim, None] = {}
        self._flushers: list[Promise[None]] = []
        self._worker = Worker(self._write_all)
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def take(self, claim: Claim, size: int, new: Folded | None = None) -> bool:
        """Mark its row durably. With `new`, that is done only if its folder was not there."""
        claim.is_taken, answer = True, Promise[bool]()
        self._takes.append((Take(claim.session_id, claim.token, size, new), answer))
        self._worker.start()
        is_right = await answer.future
        if not is_right:
            claim.must_fold, claim.is_taken = True, not new
        return is_right

    def hold(self, claim: Claim) -> None:
        self.held[claim.session_id] = claim
        self.has_held.set()
        if claim.must_fold:
            self.note(claim, None)

    def note(self, claim: Claim, progress: Progress | None) -> None:
        claim.progress = progress
        if progress is None:
            claim.must_fold = True
        self._changed[claim] = None
        self._write_later(DELAY)

    async def release(self, claim: Claim) -> None:
        if self.held.get(claim.session_id) is claim:
            del self.held[claim.session_id]
        if claim.is_taken:
            claim.is_released = True
            self._changed[claim] = None
            await self.flush()

    async def flush(self) -> None:
        """Wait for one try at writing all that is noted. What fails is tried again later."""
        if self._changed or self._worker.is_working:
            self._flushers.append(flushed := Promise[None]())
            self._worker.start()
            await flushed.future

    async def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        await self.flush()

    def _write_later(self, delay: float) -> None:
        if not (self._timer or self._is_closed):
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(delay, self._on_timer, context=Context())

    def _on_timer(self) -> None:
        self._timer = None
        if self._changed:
            self._flushers.append(Promise())
            self._worker.start()

    async def _write_all(self) -> None:
        while self._takes or self._flushers:
            await self._write()

    async def _write(self) -> None:
        takes = [(take, answer) for take, answer in self._takes if answer.wanted]
        changed, flushers = self._changed, self._flushers
        self._takes, self._changed, self._flushers = [], {}, []
        updates = [
            Update(c.session_id, c.token, c.progress, c.must_fold, c.is_released) for c in changed
        ]
        for claim in changed:
            claim.must_fold = claim.must_fold and claim.progress is None
        right: set[int] = set()
        try:
            if takes or updates:
                right = await self._threads.run(self._index.write, [t for t, _ in takes], updates)
        except Exception as error:
            if not isinstance(error, OSError | CallboardError):
                logger.exception("Could not write to the index")
            for _, answer in takes:
                answer.fail(error)
            for claim, update in zip(changed, updates, strict=True):
                claim.must_fold |= update.must_fold
                self._changed[claim] = None
            self._write_later(RETRY)
        else:
            for take, answer in takes:
                answer.tell(take.token in right)
        for flushed in flushers:
            flushed.tell(None)
