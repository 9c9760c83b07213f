"""The LogStore that keeps sessions in PostgreSQL, each event as the line that a file would hold."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any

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
    LogStore,
    OpenLog,
    Page,
    Reopen,
    UsageQuery,
)
from callboard.actors.state.fold import Fold
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import (
    CallboardError,
    already_exists,
    invalid_argument,
    locked,
    not_found,
)
from callboard.messages.events import Event
from callboard.messages.json_safe import to_json
from callboard.messages.values import SessionInfo, Spending
from callboard.postgres import schema, standings, statements
from callboard.postgres.billing import Billing
from callboard.postgres.bookmarks import Bookmarks
from callboard.postgres.connection import Connection
from callboard.postgres.database import Database
from callboard.postgres.listing import sessions
from callboard.postgres.mail import Mail
from callboard.postgres.membership import PostgresMembership
from callboard.postgres.presence import Presence
from callboard.postgres.refolding import Refolder
from callboard.postgres.writer import Claim, Writer
from callboard.storage.accounts import Account, digest
from callboard.storage.bookmarks import KeepsBookmarks, Refold
from callboard.storage.records import creation, events_in
from callboard.storage.rows import session_tags
from callboard.threads.pools import Threads

READERS = 2
TIMEOUT = 30.0  # seconds for a statement, but for appends and the lease, which have the lease's
PAGE = 500  # events that are decoded without a pause for the loop
PAGE_BYTES = 2**20
SHUFFLED = 1_000  # due sessions, from which a host takes its share


class PostgresStore(LogStore, KeepsBookmarks):
    """One Harness's way to the database. The Harness starts it and closes it.

    A host's sessions are freed when it has been silent for `lease` seconds. Without `adopt`, this
    one takes up only the sessions that it is asked for.
    """

    def __init__(self, url: str, *, lease: float = 10, adopt: bool = True) -> None:
        if not (isinstance(lease, int | float) and 1 <= lease <= 3_600):
            raise invalid_argument(f"lease must be from 1 to 3,600 seconds, not {lease!r}.")
        self._database, self.adopts = Database(url), adopt
        self._readers = [Connection(self._database, TIMEOUT) for _ in range(READERS)]
        self._presence = Presence(Connection(self._database, lease / 3), lease)
        self._writer = Writer(Connection(self._database, lease), self._presence)
        self._refolder = Refolder(self._run, self._pages)
        self._threads = Threads()  # for work on a long log, which would hold up the loop
        self._bookmarks = Bookmarks(self._run, self._pages, self._threads)
        self._billing = Billing(self._run, self._threads)
        self._starting, self._has_schema = asyncio.Lock(), False

    async def create(self, create: Create, /) -> OpenLog:
        session_id, batch = create.session_id, create.batch
        async with self._claiming(session_id, already_exists(session_id)) as claim:
            values = {"owner": claim.host, "token": claim.token, **_new(session_id, batch, batch)}
            claim.standing = batch.standing
            statement = statements.CREATE_WITH_IMAGES if create.images else statements.CREATE
            values |= {"images": list(create.images), "data": list(create.images.values())}
            for claim.key, claim.last_seq in await self._run(statement, **values):
                return OpenLog(log=claim, last_seq=claim.last_seq, lease=claim, has_images=True)
            raise already_exists(session_id)

    async def open(self, reopen: Reopen, /) -> OpenLog:
        session_id = reopen.session_id
        async with self._claiming(session_id, locked(session_id)) as claim:
            values = {"id": session_id, "owner": claim.host, "token": claim.token}
            if not (rows := await self._run(statements.CLAIM, **values)):
                raise await self._refusal(session_id)
            [(claim.key, claim.last_seq, claim.inherits_work)] = rows
            if isinstance(reopen, Refold):
                await self._bookmarks.fold(reopen.fold, reopen.visit, claim.last_seq)
            else:
                async for page in self._pages(Page(session_id=session_id, until=claim.last_seq)):
                    for event in events_in(session_id, page.values()):
                        reopen.visit(event)
            return OpenLog(log=claim, last_seq=claim.last_seq, lease=claim)

    async def fold(self, session_id: str, until: int, *, is_durable: bool = False) -> Fold:
        """The Harness calls this, to read a session's state without all of its log."""
        fold = Fold(session_id)
        await self._bookmarks.fold(fold, fold.apply, until)
        return fold

    async def read(self, page: Page, /) -> list[Event]:
        events: list[Event] = []
        size = 0
        async for lines in self._pages(page):
            for line in lines.values():
                if page.is_full(len(events), size):
                    return events
                for event in events_in(page.session_id, [line]):
                    events.append(event)
                    size += len(line)
            if page.is_full(len(events), size):
                break
        return events

    async def sessions(self, listing: Listing, /) -> list[SessionInfo]:
        return await sessions(listing, self._run, self._refolder)

    async def due(self, query: DueQuery, /) -> list[Due]:
        """The sessions that need a host. It also starts to refold any unknown standings."""
        rows = await self._run(
            statements.DUE,
            carriers=list(set(query.carriers)),
            until=float(query.until),
            excluding=to_json(dict(query.excluding)).decode(),
            pool=max(query.limit, SHUFFLED),
            limit=query.limit,
        )
        found = [Due(*row) for row in rows if row[0]]
        if len(found) < len(rows):
            self._refolder.start()
        return found

    async def copy(self, copy: Copy, /) -> None:
        values = {"source": copy.source, "until": copy.until, "images": list(copy.images)}
        values |= {"rest": _texts(copy.rest), **_new(copy.target, copy.first, copy.rest)}
        if not await self._run(statements.COPY, **values):
            source_exists = await self._find(copy.source)
            raise already_exists(copy.target) if source_exists else not_found(copy.source)

    async def put_image(self, key: ImageKey, data: bytes, /) -> None:
        values = {"id": key.session_id, "image": key.image_id, "data": data}
        if not await self._run(statements.PUT_IMAGE, **values):
            raise not_found(key.session_id)

    async def get_image(self, key: ImageKey, /) -> bytes | None:
        rows = await self._run(statements.GET_IMAGE, id=key.session_id, image=key.image_id)
        return rows[0][0] if rows else None

    async def delete(self, session_id: str, /) -> None:
        key, last_seq = await self._billing.settle(session_id)
        values = {"key": key, "last_seq": last_seq, "hash": digest(session_id)}
        if not await self._run(statements.DELETE, **values):
            raise await self._refusal(session_id)

    async def total_usage(self, query: UsageQuery, /) -> Spending:
        """What model requests used and cost, those of deleted sessions too."""
        return await self._billing.usage(query)

    async def daily_usage(self, query: UsageQuery, tags: Collection[str], /) -> ByDay:
        """The same, for each day and for each of these tags."""
        return await self._billing.daily(query, tags)

    async def close(self) -> None:
        await asyncio.gather(self._writer.close(), *(reader.close() for reader in self._readers))
        await self._refolder.close()
        await self._presence.close()
        await self._threads.close()

    def join_cluster(self) -> Membership:
        """The Harness calls this, to work with the other hosts of the database."""
        connections = (Connection(self._database, self._presence.lease) for _ in range(2))
        return PostgresMembership(
            start=self._start,
            run=self._run,
            readers=self._readers,
            presence=self._presence,
            claims=self._writer.claims,
            mail=Mail(self._presence.address, *connections),
        )

    async def _start(self) -> None:
        async with self._starting:
            if not self._has_schema:
                await schema.bring_up(self._readers[0])
                self._has_schema = True

    async def _run(self, sql: str, **values: object) -> list[Any]:
        if not self._has_schema:
            await self._start()
        return await min(self._readers, key=attrgetter("users")).run(sql, values)

    @asynccontextmanager
    async def _claiming(self, session_id: str, if_ours: CallboardError) -> AsyncIterator[Claim]:
        """A claim that fails is released, since it may have been made all the same."""
        await self._start()
        claim = Claim(self._writer, session_id, await self._presence.join())
        if self._writer.claims.setdefault(session_id, claim) is not claim:
            raise if_ours
        try:
            yield claim
        except BaseException:
            await to_completion(claim.close())
            raise

    async def _pages(self, page: Page) -> AsyncIterator[dict[int, bytes]]:
        after, size = page.after, min(page.limit or PAGE, PAGE)
        until = MAX_SEQ if page.until is None else page.until
        while True:
            values = {"id": page.session_id, "after": after, "until": until, "limit": size}
            if not (rows := await self._run(statements.READ, **values, bytes=PAGE_BYTES)):
                raise not_found(page.session_id)
            yield {seq: line.encode() + b"\n" for seq, line, _ in rows if seq}
            after, _, taken = rows[-1]
            if after is None or after >= until or (len(rows) < size and taken < PAGE_BYTES):
                return

    async def _find(self, session_id: str) -> list[Any]:
        return await self._run(statements.FIND, id=session_id)

    async def _refusal(self, session_id: str) -> CallboardError:
        return locked(session_id) if await self._find(session_id) else not_found(session_id)

    async def all_ids(self) -> list[str]:
        """Every session's id, oldest first, for `callboard migrate`."""
        return [session_id for (session_id,) in await self._run(statements.IDS)]

    async def all_lines(self, session_id: str) -> dict[int, bytes]:
        """A log's lines by `seq`, as they are stored, for `callboard migrate`."""
        pages = self._pages(Page(session_id=session_id))
        return {seq: line async for page in pages for seq, line in page.items()}

    async def deleted_accounts(self) -> list[Account]:
        """The usage of the sessions that are gone, for `callboard migrate`."""
        return await self._billing.of_deleted()

    async def add_accounts(self, accounts: Sequence[Account]) -> None:
        """Take over the usage of another store's deleted sessions, for `callboard migrate`."""
        await self._billing.add(accounts)


def _new(session_id: str, first: Batch, last: Batch) -> dict[str, Any]:
    created = creation(session_id, first.lines[0])
    return {
        "id": session_id,
        "created_at": created.ts,
        "tags": session_tags(created.payload),
        "last_seq": last.last_seq,
        "lines": _texts(first),
        "standing": to_json(standings.as_record(last.standing)).decode(),
    }


def _texts(batch: Batch) -> list[str]:
    return [line[:-1].decode() for line in batch.lines]
