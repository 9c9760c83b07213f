"""What a session's own requests used and cost, in a form that has no text and can outlive its log.

A request counts in the log of the session that made it. So a parent's record of what its subagent
spent is left out, and so are the events that a fork copied.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import msgspec

from callboard.actors.ports import DAY, ByDay, UsageQuery
from callboard.messages import events
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import Spending, Usage

K = TypeVar("K", bound=Hashable)

BILLED = (events.RequestCompleted, events.RequestFailed, events.CompactionEnded, events.SessionName)


class Charge(msgspec.Struct, array_like=True, frozen=True):
    seq: int
    at: float
    cost: float
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    estimated: bool


class Account(msgspec.Struct, frozen=True):
    id: str  # the same in every store, and another for a later session with the same id
    tags: list[str]
    charges: list[Charge]


def account_of(session_id: str, logged: Iterable[Event]) -> Account:
    """Of a log, it needs the first event, each `session.forked`, and the BILLED ones to count."""
    created, created_at = events.SessionCreated(format=0), 0.0
    charges: list[Charge] = []
    copied_from = None
    for event in logged:
        payload = event.payload
        if isinstance(payload, events.SessionCreated):
            created, created_at = payload, event.ts
        elif isinstance(payload, events.SessionForked):
            charges, copied_from = [], payload.source
        elif isinstance(payload, BILLED) and (used := payload.usage):
            tokens = used.input_tokens, used.output_tokens
            cached = used.cache_read_tokens, used.cache_write_tokens
            if used.total_tokens or payload.cost:
                when = event.seq or 0, event.ts
                charges.append(Charge(*when, payload.cost, *tokens, *cached, used.estimated))
    if copied_from != created.forked_from:  # damage or a cut migration took its `session.forked`
        charges = [charge for charge in charges if charge.at >= created_at]
    return Account(digest([session_id, created_at]), tags_of(created.metadata), charges)


def total(accounts: Iterable[Account], query: UsageQuery) -> Spending:
    return _grouped(accounts, query, lambda *_: None).get(None, Spending())


def daily(accounts: Iterable[Account], query: UsageQuery, tags: Collection[str]) -> ByDay:
    def group(account: Account, charge: Charge) -> tuple[int, str]:
        return int(charge.at // DAY), next((tag for tag in account.tags if tag in tags), "")

    return _grouped(accounts, query, group)


def _grouped(
    accounts: Iterable[Account], query: UsageQuery, group: Callable[[Account, Charge], K]
) -> dict[K, Spending]:
    """An account may come twice, from a log and from a ledger. The longer one is the later."""
    wanted = set(tags_of(query.metadata))
    found: dict[str, tuple[int, dict[K, Spending]]] = {}
    for account in accounts:
        known = found[account.id][0] if account.id in found else 0
        if len(account.charges) > known and wanted.issubset(account.tags):
            within = defaultdict[K, list[Charge]](list)
            for charge in account.charges:
                if query.since <= charge.at < query.until:
                    within[group(account, charge)].append(charge)
            found[account.id] = len(account.charges), {k: _sum(c) for k, c in within.items()}
    parts = defaultdict[K, list[Spending]](list)
    for _, sums in found.values():
        for key, part in sums.items():
            parts[key].append(part)
    return {key: _together(each) for key, each in parts.items()}


def _together(parts: list[Spending]) -> Spending:
    usage = sum((part.usage for part in parts), Usage())
    return Spending(usage=usage, cost=math.fsum(part.cost for part in parts))


def tags_of(metadata: JsonObject) -> list[str]:
    """A hash of each item, which is the same for items that are equal."""
    return [digest([key, _canonical(value)]) for key, value in metadata.items()]


def digest(value: object) -> str:
    encoded = msgspec.json.encode(value, enc_hook=str.__str__, order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:32]


def _canonical(value: object) -> object:
    match value:
        case dict():
            return {key: _canonical(item) for key, item in value.items()}
        case list():
            return [_canonical(item) for item in value]
        case int() | float() if value == int(value):
            return int(value)
    return value


def _sum(charges: list[Charge]) -> Spending:
    usage = Usage(
        input_tokens=sum(charge.input_tokens for charge in charges),
        output_tokens=sum(charge.output_tokens for charge in charges),
        cache_read_tokens=sum(charge.cache_read_tokens for charge in charges),
        cache_write_tokens=sum(charge.cache_write_tokens for charge in charges),
        estimated=any(charge.estimated for charge in charges),
    )
    return Spending(usage=usage, cost=math.fsum(charge.cost for charge in charges))
