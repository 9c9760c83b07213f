"""The LogStore that keeps each session in `<root>/<id>/log.jsonl`."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import time
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from callboard.actors.log_writer import LogWriter, Rounds
from callboard.actors.mailbox import to_completion
from callboard.actors.membership import Membership
from callboard.actors.ports import (
    Batch,
    ByDay,
    Copy,
    Create,
    Due,
    DueQuery,
    ImageKey,
    Listing,
    OpenLog,
    Page,
    Reopen,
    Standing,
    UsageQuery,
)
from callboard.actors.state.fold import Fold
from callboard.messages.checks import SESSION_ID
from callboard.messages.errors import CallboardError, not_found, out_of_descriptors
from callboard.messages.events import Event
from callboard.messages.values import SessionInfo, Spending
from callboard.storage import folder, jsonl
from callboard.storage.accounts import Account, daily, total
from callboard.storage.bookmarks import KeepsBookmarks, Refold
from callboard.storage.claims import Claim, Claims
from callboard.storage.describing import standing_of
from callboard.storage.index import Index
from callboard.storage.jsonl import JsonlFile
from callboard.storage.ledger import Ledger, accounts_in
from callboard.storage.listing import listed
from callboard.storage.membership import FileMembership
from callboard.storage.presence import Presence
from callboard.storage.records import creation
from callboard.storage.rows import Folded, Progress
from callboard.threads.pools import Threads

WRITERS = 4
Held = dict[str, JsonlFile]  # the open logs, by their sessions' ids


class FileLog:
    def __init__(
        self, file: JsonlFile, writer: Rounds, claim: Claim, claims: Claims, held: Held
    ) -> None:
        self._file, self._writer, self._held = file, writer, held
        self._claim, self._claims = claim, claims

    def append(self, batch: Batch) -> Awaitable[None]:
        written = self._writer.submit(self._file, b"".join(batch.lines))
        written.add_done_callback(partial(self._note, batch.standing, batch.last_seq))
        is_waiting = batch.standing and batch.standing.state == "waiting"
        return self._listed(written) if is_waiting else written

    async def _listed(self, written: Awaitable[None]) -> None:
        """Whoever is told of a wait may ask another process for the waiting sessions at once."""
        await written
        await self._claims.flush()

    async def close(self) -> None:
        self._held.pop(self._claim.session_id, None)
        try:
            await self._writer.submit(self._file, None)
        finally:
            await self._claims.release(self._claim)

    def _note(self, standing: Standing | None, seq: int, written: asyncio.Future[None]) -> None:
        if standing and not written.cancelled() and not written.exception():
            self._claims.note(self._claim, Progress(standing, self._file.size, seq, time.time()))
        else:
            self._claims.note(self._claim, None)


class FileStore(KeepsBookmarks):
    adopts = True

    def __init__(self, root: Path, threads: Threads, *, fsync: bool) -> None:
        self._root = root
        self._threads = threads
        self._fsync = fsync
        self._index = Index(root, Presence(root), fsync=fsync)
        self._claims = Claims(self._index, threads)
        self._ledger = Ledger(root.parent, fsync=fsync)
        self._synced_root: int | None = None
        self._rounds: dict[int, Rounds] = {}
        self._held = Held()

    async def create(self, create: Create) -> OpenLog:
        batch, data = create.batch, b"".join(create.batch.lines)

        def begin(file: JsonlFile) -> tuple[int, None]:
            folder.begin(file, data, create.images, fsync=self._fsync)
            return batch.last_seq, None

        first = creation(create.session_id, batch.lines[0])
        standing = batch.standing or standing_of(create.session_id, [first])
        new = Folded(first, Progress(standing, len(data), batch.last_seq, first.ts))
        claim = Claim(create.session_id, must_fold=not batch.standing and len(batch.lines) > 1)
        return await self._lock(claim, begin, new)

    async def open(self, reopen: Reopen) -> OpenLog:
        fold = reopen.fold if isinstance(reopen, Refold) else None
        return await self._lock(
            Claim(reopen.session_id), lambda log: log.replay(reopen.visit, fold)
        )

    async def fold(self, session_id: str, until: int, *, is_durable: bool = False) -> Fold:
        work = partial(jsonl.fold, self._root / session_id, fsync=self._fsync and not is_durable)
        stop = threading.Event()
        try:
            with self._translating_errors(session_id):
                return await self._threads.run(work, until, self._held.get(session_id), stop)
        finally:
            stop.set()

    async def read(self, page: Page) -> list[Event]:
        with self._translating_errors(page.session_id):
            return await self._threads.run(jsonl.read, self._root / page.session_id, page)

    async def sessions(self, listing: Listing) -> list[SessionInfo]:
        await self._claims.flush()
        with self._translating_errors(""):
            return await self._threads.run(listed, self._index, listing)

    async def due(self, query: DueQuery) -> list[Due]:
        with self._translating_errors(""):
            return await self._threads.run(self._index.due, query)

    def join_cluster(self) -> Membership:
        return FileMembership(self._index, self._claims, self._threads, self._translating_errors)

    async def copy(self, copy: Copy) -> None:
        with self._translating_errors(copy.source):
            work = partial(folder.copy, self._root, copy, self._index, fsync=self._fsync)
            await to_completion(self._threads.run(work))

    async def put_image(self, key: ImageKey, data: bytes) -> None:
        put = partial(folder.put_image, self._root / key.session_id, fsync=self._fsync)
        with self._translating_errors(key.session_id):
            await self._threads.run(put, key.image_id, data)

    async def get_image(self, key: ImageKey) -> bytes | None:
        get = partial(folder.get_image, self._root / key.session_id)
        with self._translating_errors(key.session_id):
            return await self._threads.run(get, key.image_id)

    async def delete(self, session_id: str) -> None:
        def remove() -> None:
            with closing(JsonlFile(self._root / session_id, fsync=self._fsync)):
                with suppress(CallboardError):  # a log that cannot be read can still be deleted
                    self._ledger.add(accounts_in([self._root / session_id]))
                folder.delete(self._root / session_id, self._index, fsync=self._fsync)

        with self._translating_errors(session_id):
            await self._threads.run(remove)

    async def finish_deletions(self) -> None:
        """Remove what is left of those that a crash cut short, and of creations too."""
        if await self._threads.run(self._root.is_dir):
            with self._translating_errors(""):
                await self._threads.run(folder.clear_scratch, self._root, self._index)
                await self._threads.run(folder.clear_unborn, self._root)

    async def total_usage(self, query: UsageQuery) -> Spending:
        with self._translating_errors(""):
            return await self._threads.run(total, self._accounts(query), query)

    async def daily_usage(self, query: UsageQuery, tags: Collection[str]) -> ByDay:
        with self._translating_errors(""):
            return await self._threads.run(daily, self._accounts(query), query, tags)

    def _accounts(self, query: UsageQuery) -> Iterator[Account]:
        """It blocks as it is read."""
        if query.metadata:
            listing = Listing(limit=sys.maxsize, before=None, metadata=query.metadata)
            folders = [self._root / info.id for info in listed(self._index, listing)]
        else:
            folders = [path for path in self._root.glob("*") if SESSION_ID.fullmatch(path.name)]
        yield from accounts_in(folders)
        yield from self._ledger.accounts()

    async def close(self) -> None:
        def stop() -> None:
            for writer in idle:
                thread = writer.proxy().thread().get()
                writer.stop()
                thread.join()
            self._index.close()
            self._index.presence.leave()

        await self._claims.close()
        retired = [rounds.retire() for rounds in self._rounds.values()]
        idle = [writer for writer in retired if writer]
        self._rounds.clear()
        await self._threads.run(stop)

    async def all_ids(self) -> list[str]:
        """Oldest first, and then those that a listing leaves out because it cannot read them."""

        everything = Listing(limit=sys.maxsize, before=None, metadata={})

        def find() -> list[str]:
            logs = {path.parent.name for path in self._root.glob(f"*/{jsonl.NAME}")}
            readable = [info.id for info in listed(self._index, everything)]
            return [*readable[::-1], *sorted(filter(SESSION_ID.fullmatch, logs - {*readable}))]

        with self._translating_errors(""):
            return await self._threads.run(find)

    async def unreadable(self) -> list[str]:
        """The sessions that have a log, which a listing leaves out since it cannot be read."""

        def find() -> list[str]:
            if not self._root.is_dir():
                return []
            logs = (self._root / each / jsonl.NAME for each in self._index.unlisted())
            return [log.parent.name for log in logs if log.is_file() and log.stat().st_size]

        with self._translating_errors(""):
            return await self._threads.run(find)

    async def all_lines(self, session_id: str) -> dict[int, bytes]:
        """By `seq`, and as they are stored: a newer release may know more of them."""

        def read() -> dict[int, bytes]:
            return {record.seq: record.line for record in jsonl.records_in(self._root / session_id)}

        with self._translating_errors(session_id):
            return await self._threads.run(read)

    async def deleted_accounts(self) -> list[Account]:
        with self._translating_errors(""):
            return await self._threads.run(lambda: list(self._ledger.accounts()))

    async def add_accounts(self, accounts: Sequence[Account]) -> None:
        with self._translating_errors(""):
            await self._threads.run(self._ledger.add_missing, accounts)

    async def _lock(
        self,
        claim: Claim,
        prepare: Callable[[JsonlFile], tuple[int, Event | None]],
        new: Folded | None = None,
    ) -> OpenLog:
        """Lock a log and `prepare` it, on a thread. With `new`, its folder is made first."""
        session_id = claim.session_id

        def lock(undo: ExitStack) -> tuple[JsonlFile, int, Event | None]:
            self._sync_root()
            file = JsonlFile(self._root / session_id, fsync=self._fsync, create=new is not None)
            undo.callback(file.close)
            return file, *prepare(file)

        try:
            with self._translating_errors(session_id), ExitStack() as undo:
                is_marked = new and await self._claims.take(claim, 0, new)
                file, last_seq, repair = await to_completion(self._threads.run(lock, undo))
                if not is_marked:  # a mark that outlasted the lock could replace the next holder's
                    await to_completion(self._claims.take(claim, file.size))
                log = FileLog(file, self._writer(session_id), claim, self._claims, self._held)
                undo.pop_all()
        except BaseException:
            claim.must_fold = True
            await to_completion(self._claims.release(claim))
            raise
        self._claims.hold(claim)
        self._held[session_id] = file
        return OpenLog(log=log, last_seq=last_seq, repair=repair, has_images=bool(new))

    def _sync_root(self) -> None:
        """The sessions folder is safe only once the home lists it. A user may have replaced it."""
        if self._fsync and (inode := os.stat(self._root).st_ino) != self._synced_root:
            jsonl.sync_folders(self._root.parent, fsync=True)
            self._synced_root = inode

    def _writer(self, session_id: str) -> Rounds:
        shard = zlib.crc32(session_id.encode()) % WRITERS
        if shard not in self._rounds:
            self._rounds[shard] = Rounds(partial(LogWriter.start, asyncio.get_running_loop()))
        return self._rounds[shard]

    @contextmanager
    def _translating_errors(self, session_id: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise not_found(session_id) from None
        except OSError as error:
            text = f"Cannot use the log in {self._root / session_id}: {error.strerror}."
            unavailable = CallboardError("log.unavailable", text, retryable=True)
            raise out_of_descriptors(error) or unavailable from error
