"""What the sessions of one host compete for: slots in memory, and slots at each provider.

A provider's freed slot goes to the waiting tenant that holds the fewest, and there to its oldest
call. So a tenant that floods the host waits behind itself, and only it is refused more work.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

from attrs import frozen

from callboard.messages.errors import CallboardError
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import MAX_MODEL_CALLS, HostLimits


class Capacity:
    loaded_in_process = 0  # by all hosts, for a tuned collector

    def __init__(self, limits: HostLimits) -> None:
        self.limits = limits
        self.loaded = 0  # sessions, with those that are being loaded
        self._providers: defaultdict[str, _Provider] = defaultdict(_Provider)

    def take_slot(self) -> None:
        if self.loaded >= (most := self.limits.max_open_sessions):
            raise _overloaded(f"The host has its limit of {most:,} sessions loaded")
        self.loaded += 1
        Capacity.loaded_in_process += 1

    def free_slot(self) -> None:
        self.loaded -= 1
        Capacity.loaded_in_process -= 1

    def share(self, metadata: JsonObject) -> Share:
        return Share(self.limits, self._providers, str(metadata.get(self.limits.tenant_key, "")))


@frozen
class Share:
    """One tenant's way to the model calls that all tenants compete for."""

    _limits: HostLimits
    _providers: defaultdict[str, _Provider]
    _tenant: str

    def refusal(self) -> CallboardError | None:
        providers, most = self._providers, self._limits.max_waiting_calls
        if sum(len(each.waiting.get(self._tenant, ())) for each in providers.values()) < most:
            return None
        return _overloaded(f"This tenant has its limit of {most:,} model calls waiting")

    async def acquire(self, provider: str) -> None:
        slots = self._limits.max_model_calls
        slots = slots.get(provider, MAX_MODEL_CALLS) if isinstance(slots, Mapping) else slots
        await self._providers[provider].acquire(self._tenant, slots)

    def release(self, provider: str) -> None:
        self._providers[provider].release(self._tenant)


class _Provider:
    def __init__(self) -> None:
        self.waiting: dict[str, dict[asyncio.Future[None], None]] = {}
        self._held: Counter[str] = Counter()
        self._total = 0

    async def acquire(self, tenant: str, slots: int) -> None:
        if self._total < slots:
            self._take(tenant)
            return
        granted = asyncio.get_running_loop().create_future()
        self.waiting.setdefault(tenant, {})[granted] = None
        try:
            await granted
        except asyncio.CancelledError:
            if granted.cancelled():
                self._leave(tenant, granted)
            else:
                self.release(tenant)
            raise

    def release(self, tenant: str) -> None:
        self._total -= 1
        self._held[tenant] -= 1
        if not self._held[tenant]:
            del self._held[tenant]
        while self.waiting:
            unserved = (name for name in self.waiting if name not in self._held)
            if (chosen := next(unserved, None)) is None:
                chosen = min(self.waiting, key=self._held.__getitem__)
            self._leave(chosen, granted := next(iter(self.waiting[chosen])))
            if not granted.cancelled():
                self._take(chosen)
                granted.set_result(None)
                return

    def _take(self, tenant: str) -> None:
        self._total += 1
        self._held[tenant] += 1

    def _leave(self, tenant: str, granted: asyncio.Future[None]) -> None:
        """The tenant also goes to the back of the line, which settles ties in turn."""
        line = self.waiting.pop(tenant, {})
        line.pop(granted, None)
        if line:
            self.waiting[tenant] = line


def _overloaded(why: str) -> CallboardError:
    return CallboardError("host.overloaded", f"{why}. Try again shortly.", retryable=True)
