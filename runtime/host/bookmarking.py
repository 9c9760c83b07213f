"""Keeps the bookmarks of long sessions near the ends of their logs, off the path of any turn."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial

from attrs import define, evolve

from callboard.actors.ports import Batch, Log, LogStore, OpenLog
from callboard.actors.state.fold import Extent, Fold
from callboard.actors.state.transcript import Transcript
from callboard.actors.worker import Worker
from callboard.storage import bookmarks
from callboard.storage.bookmarks import KeepsBookmarks

PATIENCE = 0.5  # seconds for which a closing host lets the work go on

logger = logging.getLogger("callboard")


class Bookmarker:
    """It moves one bookmark at a time."""

    def __init__(self, store: LogStore) -> None:
        self._store = store
        self._wanted: dict[str, int] = {}  # how far each session's log is durable
        self._worker = Worker(self._work)

    def watch(self, opened: OpenLog, fold: Fold) -> OpenLog:
        if not isinstance(self._store, KeepsBookmarks):
            return opened
        transcript = fold.turn_state.transcript
        log = _Watched(opened.log, self, fold.session_id, transcript, fold.bookmarked, fold.extent)
        return evolve(opened, log=log)

    def move(self, session_id: str, until: int) -> None:
        self._wanted[session_id] = until
        self._worker.start()

    async def close(self) -> None:
        try:
            await self._worker.wait(PATIENCE)
        finally:
            self._worker.cancel()
        await self._worker.wait(PATIENCE)  # else the store's close ends it

    async def _work(self) -> None:
        assert isinstance(self._store, KeepsBookmarks)
        while self._wanted:
            until = self._wanted.pop(session_id := next(iter(self._wanted)))
            try:
                await self._store.fold(session_id, until, is_durable=True)
            except Exception as error:  # if it matters, the next load meets it too
                logger.debug("Cannot move the bookmark of session %s: %r", session_id, error)


@define(weakref_slot=False)
class _Watched:
    """A Log that asks for its bookmark to be moved as it grows, and when it is closed."""

    _log: Log
    _bookmarker: Bookmarker
    _session_id: str
    _transcript: Transcript  # only its length is read, to judge when a move pays
    _bookmarked: Extent
    _durable: Extent

    def append(self, batch: Batch, /) -> Awaitable[None]:
        written = self._log.append(batch)
        if batch.last_seq >= bookmarks.LONG:
            extent = Extent(batch.last_seq, len(self._transcript.messages))
            written = asyncio.ensure_future(written)
            written.add_done_callback(partial(self._written, extent))
        return written

    async def close(self) -> None:
        await self._log.close()
        self._move_if_it_saves(bookmarks.FEW)

    def _written(self, extent: Extent, written: asyncio.Future[None]) -> None:
        if not written.cancelled() and not written.exception():
            self._durable = extent
            self._move_if_it_saves(bookmarks.LONG)

    def _move_if_it_saves(self, events: int) -> None:
        if bookmarks.is_worth_moving(self._bookmarked, self._durable, events):
            self._bookmarked = self._durable
            self._bookmarker.move(self._session_id, self._durable.seq)
