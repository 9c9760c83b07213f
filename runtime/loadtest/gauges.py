"""Reads a host's loop lag, CPU and memory: this process's own, or a server's from its metrics."""

from __future__ import annotations

import asyncio
import mmap
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from attrs import frozen

_PROBE = 0.02  # seconds between probes of the loop
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_SAMPLE = re.compile(r"^(\w+(?:\{.*\})?) (\d+(?:\.\d+)?(?:e[-+]?\d\d?)?)$", re.MULTILINE)
_BUCKET = re.compile(r'callboard_loop_lag_seconds_bucket\{le="(\d+(?:\.\d+)?|\+Inf)"\}')


@frozen
class Reading:
    """What could not be measured is None, or empty."""

    cpu: float | None = None  # seconds, since any fixed moment
    memory: float | None = None  # resident bytes
    lags: Sequence[float] = ()  # seconds, of each probe since the last reading


Gauge = Callable[[], Awaitable[Reading]]


@asynccontextmanager
async def this_process() -> AsyncIterator[Gauge]:
    lags: list[float] = []

    async def probe() -> None:
        while True:
            due = time.monotonic() + _PROBE
            await asyncio.sleep(_PROBE)
            lags.append(max(0, time.monotonic() - due))

    async def read() -> Reading:
        reading = Reading(time.process_time(), _resident(), tuple(lags))
        lags.clear()
        return reading

    probing = asyncio.create_task(probe())
    try:
        yield read
    finally:
        probing.cancel()


def together(gauges: Sequence[Gauge]) -> Gauge:
    """Several hosts' CPU and memory add up, if all of them are known."""

    def total(values: list[float | None]) -> float | None:
        return None if None in values else sum(filter(None, values))

    async def read() -> Reading:
        each = await asyncio.gather(*(gauge() for gauge in gauges))
        lags = [lag for reading in each for lag in reading.lags]
        return Reading(total([r.cpu for r in each]), total([r.memory for r in each]), lags)

    return read


def _resident() -> int | None:
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None


@asynccontextmanager
async def metrics_at(url: str, token: str | None) -> AsyncIterator[Gauge]:
    before: dict[str, float] = {}

    async def read() -> Reading:
        nonlocal before
        try:
            async with http.get(url, allow_redirects=False, raise_for_status=True) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError):
            return Reading()
        now = {name: float(value) for name, value in _SAMPLE.findall(text)}
        lags = _lags({name: now[name] - before[name] for name in now if name in before})
        before = now
        cpu, memory = "process_cpu_seconds_total", "process_resident_memory_bytes"
        return Reading(now.get(cpu), now.get(memory), lags)

    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT) as http:
        yield read


def _lags(grown: dict[str, float]) -> list[float]:
    """An upper bound for each probe that the histogram gained: its bucket's, or the sum of all."""
    lags: list[float] = []
    total = grown.get("callboard_loop_lag_seconds_sum", -1)
    for name, count in grown.items():
        if total >= 0 and (bucket := _BUCKET.fullmatch(name)):  # below 0, the server restarted
            lags += [min(float(bucket[1]), total)] * (int(count) - len(lags))
    return lags
