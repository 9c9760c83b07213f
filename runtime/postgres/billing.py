"""Usage on PostgreSQL. Charges are copied out of the logs when they are asked for or must go.

So an append does nothing for them, and they are right whichever release wrote a log. Storing a
charge twice changes nothing, so any number of hosts can do this at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

import msgspec

from callboard.actors.ports import DAY, ByDay, UsageQuery
from callboard.messages.errors import CallboardError, not_found
from callboard.messages.json_safe import to_json
from callboard.messages.values import Spending, Usage
from callboard.postgres import listing
from callboard.storage.accounts import BILLED, Account, Charge, account_of, tags_of
from callboard.storage.records import records
from callboard.threads.pools import Threads

BATCH = 50  # sessions

_BILLED_TYPES = ", ".join(f"'{kind.type}'" for kind in BILLED)
_UNCOUNTED = f"""
SELECT key, s.id, last_seq, ARRAY (
    SELECT line FROM (
        SELECT seq, line FROM callboard_events WHERE session = key
        AND type LIKE 'session.%%' AND type IN ('session.created', 'session.forked')
        UNION ALL
        SELECT seq, line FROM callboard_events WHERE session = key
        AND seq > coalesce(counted_seq, 0) AND type IN ({_BILLED_TYPES})
    ) AS lines ORDER BY seq
) FROM callboard_sessions s LEFT JOIN callboard_accounts ON session = key
"""
_OF_MANY = f"""{_UNCOUNTED}
WHERE key > %(after)s AND s.tags @> %(tags)s::text[] AND last_seq > coalesce(counted_seq, 0)
ORDER BY key LIMIT {BATCH}
"""
_OF_ONE = f"{_UNCOUNTED} WHERE s.id = %(id)s"

# Rows are locked in the order of their ids, so two hosts cannot wait for each other.
_STORE = """
WITH given AS (
    SELECT * FROM json_to_recordset(%(accounts)s::json)
        AS a (id text, tags text[], session bigint, counted_seq bigint, charges json)
), kept AS (
    INSERT INTO callboard_accounts (id, tags, session, counted_seq)
    SELECT id, tags, session, counted_seq FROM given ORDER BY id
    ON CONFLICT (id) DO UPDATE SET session = excluded.session, counted_seq = excluded.counted_seq
    RETURNING id, number
)
INSERT INTO callboard_charges
SELECT number, (c ->> 0)::bigint, (c ->> 1)::float8, (c ->> 2)::float8, (c ->> 3)::numeric,
       (c ->> 4)::numeric, (c ->> 5)::numeric, (c ->> 6)::numeric, (c ->> 7)::boolean
FROM kept JOIN given USING (id), json_array_elements(charges) AS c
ON CONFLICT DO NOTHING
"""
_SUMS = """
sum(input_tokens), sum(output_tokens), sum(cache_read_tokens), sum(cache_write_tokens),
bool_or(estimated), sum(cost::numeric)
FROM callboard_accounts JOIN callboard_charges ON account = number
WHERE tags @> %(tags)s::text[] AND at >= %(since)s AND at < %(until)s
"""
_DAILY = f"""
SELECT floor(at / {DAY})::bigint, (
    SELECT coalesce(min(tag), '') FROM unnest(tags) AS tag WHERE %(groups)s::jsonb ? tag
), {_SUMS} GROUP BY 1, 2
"""
_OF_DELETED = f"""
SELECT number, id, tags, (
    SELECT json_agg(json_build_array(
        seq, at, cost, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, estimated
    ) ORDER BY seq)::text FROM callboard_charges WHERE account = number
) FROM callboard_accounts
WHERE number > %(after)s AND NOT EXISTS (SELECT FROM callboard_sessions WHERE key = session)
ORDER BY number LIMIT {BATCH}
"""


class Billing:
    def __init__(self, run: Callable[..., Awaitable[list[Any]]], threads: Threads) -> None:
        self._run, self._threads = run, threads

    async def usage(self, query: UsageQuery) -> Spending:
        [sums] = await self._add_up(f"SELECT {_SUMS}", query)
        return _spending(sums)

    async def daily(self, query: UsageQuery, tags: Collection[str]) -> ByDay:
        rows = await self._add_up(_DAILY, query, groups=to_json(dict.fromkeys(tags)).decode())
        return {(day, tag): _spending(sums) for day, tag, *sums in rows}

    async def _add_up(self, sql: str, query: UsageQuery, **values: object) -> list[Any]:
        after, tags = 0, listing.tags_of(query.metadata)
        while rows := await self._run(_OF_MANY, after=after, tags=tags):
            await self._count(rows)
            after = rows[-1][0]
        window = {"since": query.since, "until": query.until}
        return await self._run(sql, tags=tags_of(query.metadata), **window, **values)

    async def settle(self, session_id: str) -> tuple[int, int]:
        """Store all of a session's charges. Return its key, and the `seq` that they reach."""
        if not (rows := await self._run(_OF_ONE, id=session_id)):
            raise not_found(session_id)
        try:
            await self._count(rows)
        except CallboardError as error:
            if error.code != "log.newer_format":  # a log that cannot be read can still be deleted
                raise
        [(key, _, last_seq, _)] = rows
        return key, last_seq

    async def of_deleted(self) -> list[Account]:
        found, after = [], 0
        while rows := await self._run(_OF_DELETED, after=after):
            after = rows[-1][0]
            for _, account_id, tags, charges in rows:
                decoded = msgspec.json.decode(charges or "[]", type=list[Charge])
                found.append(Account(account_id, tags, decoded))
        return found

    async def add(self, accounts: Sequence[Account]) -> None:
        longest = {a.id: a for a in sorted(accounts, key=lambda account: len(account.charges))}
        rows = map(msgspec.structs.asdict, longest.values())
        while batch := list(itertools.islice(rows, BATCH)):
            await self._run(_STORE, accounts=to_json(batch).decode())

    async def _count(self, rows: list[Any]) -> None:
        await self._run(_STORE, accounts=await self._threads.run(_accounts_as_json, rows))


def _spending(sums: Sequence[Any]) -> Spending:
    *tokens, estimated, cost = sums
    sent, received, read, written = (int(each or 0) for each in tokens)
    usage = Usage(
        input_tokens=sent,
        output_tokens=received,
        cache_read_tokens=read,
        cache_write_tokens=written,
        estimated=bool(estimated),
    )
    return Spending(usage=usage, cost=float(cost or 0))


def _accounts_as_json(rows: list[Any]) -> str:
    accounts = []
    for key, session_id, last_seq, lines in rows:
        found = records((line.encode() + b"\n" for line in lines), session_id)
        account = account_of(session_id, (record.event for record in found if record.event))
        place = {"session": key, "counted_seq": last_seq}
        accounts.append(msgspec.structs.asdict(account) | place)
    return to_json(accounts).decode()
