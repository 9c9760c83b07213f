"""Usage in any store. For one that keeps none, the host reads its logs and has the ledger."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date, timedelta
from functools import partial
from typing import TypeVar

from callboard.actors.ports import BillingStore, Listing, LogStore, UsageQuery, events_of
from callboard.host.host import Host
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import CallboardError
from callboard.messages.http import DailyUsage, DaysUsage
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo, Spending
from callboard.storage.accounts import BILLED, Account, account_of, daily, tags_of, total
from callboard.storage.ledger import Ledger

R = TypeVar("R")

KEYS_OFFERED = 50
_EPOCH = date(1970, 1, 1)


async def usage(host: Host, query: UsageQuery) -> Spending:
    if isinstance(host.store, BillingStore):
        return await host.store.total_usage(query)
    return await _from_logs(host, query, partial(total, query=query))


async def daily_usage(host: Host, query: UsageQuery, key: str | None) -> DailyUsage:
    """Accounts hold only hashes, so the values are taken from the sessions that still exist."""
    key = host.capacity.limits.tenant_key if key is None else key
    keys, values = Counter[str](), dict[str, object]()
    async for info in every_session(host.store, query.metadata):
        keys.update(info.metadata.keys())
        if (value := info.metadata.get(key)) is not None:
            values[tags_of({key: value})[0]] = value
    if key in query.metadata:
        values[tags_of({key: query.metadata[key]})[0]] = query.metadata[key]
    if isinstance(host.store, BillingStore):
        sums = await host.store.daily_usage(query, values)
    else:
        sums = await _from_logs(host, query, partial(daily, query=query, tags=values))
    rows = [
        DaysUsage(day=_EPOCH + timedelta(day), value=values.get(tag), usage=s.usage, cost=s.cost)
        for (day, tag), s in sorted(sums.items())
    ]
    return DailyUsage(key=key, keys=[name for name, _ in keys.most_common(KEYS_OFFERED)], rows=rows)


async def _from_logs(host: Host, query: UsageQuery, add_up: Callable[[Iterable[Account]], R]) -> R:
    accounts = [
        account
        async for info in every_session(host.store, query.metadata)
        for account in await _accounts_of(host.store, info.id)
    ]
    with _using_ledger(host) as ledger:
        return await host.threads.run(add_up, itertools.chain(accounts, ledger.accounts()))


async def keep_account(host: Host, session_id: str) -> None:
    """Call this before a session is deleted."""
    if not isinstance(host.store, BillingStore):
        accounts = await _accounts_of(host.store, session_id)
        with _using_ledger(host) as ledger:
            await host.threads.run(ledger.add, accounts)


async def every_session(store: LogStore, metadata: JsonObject) -> AsyncIterator[SessionInfo]:
    """Newest first. Some come twice if others are deleted meanwhile."""
    before = None
    while True:
        try:
            listing = Listing(limit=500, before=before, metadata=metadata, max_bytes=4 * 2**20)
            if not (page := await store.sessions(listing)):
                return
        except CallboardError as error:
            if not (before and error.code == "session.not_found"):
                raise
            before = None
            continue
        for info in page:
            yield info
        before = page[-1].id


async def _accounts_of(store: LogStore, session_id: str) -> list[Account]:
    """Its one account, or none if it is gone or cannot be read."""
    try:
        logged = [
            event
            async for event in events_of(store, session_id, 0, MAX_SEQ)
            if isinstance(event.payload, BILLED) or event.type.startswith("session.")
        ]
    except CallboardError as error:
        if error.code in ("session.not_found", "log.newer_format", "log.damaged"):
            return []
        raise
    return [account_of(session_id, logged)]


@contextmanager
def _using_ledger(host: Host) -> Iterator[Ledger]:
    try:
        yield Ledger(host.home, fsync=True)
    except OSError as error:
        text = f"Cannot use the record of usage in {host.home}: {error.strerror}."
        raise CallboardError("log.unavailable", text, retryable=True) from error
