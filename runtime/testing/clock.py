"""Virtual time on an ordinary asyncio loop, with its real threads and sockets.

Time runs as usual, and `advance` adds jumps to it: from each timer to the next, and only when
nothing is under way. The host's polls get no jump of their own, since there are half a million of
them in three days, and they find nothing while nothing happens.
"""

from __future__ import annotations

import asyncio
import heapq
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import FrameType
from typing import Any
from unittest.mock import patch

from callboard.actors import scheduler
from callboard.actors.ports import Due
from callboard.cluster.cluster import Cluster
from callboard.host.recovery import DueSessions
from callboard.messages.errors import invalid_argument
from callboard.storage.membership import FileMembership
from callboard.testing.activity import Activity

_POLLS = (
    scheduler.Scheduler._poll_after.__code__,  # noqa: SLF001
    Cluster._rounds.__code__,  # noqa: SLF001
    FileMembership._carry.__code__,  # noqa: SLF001
)
_SET_TIMERS_FOR_OTHERS = ("asyncio.base_events", "asyncio.timeouts", "callboard.actors.mailbox")
_FOREVER = 1e9  # seconds


class Clock:
    """The `callboard_clock` fixture. It moves `time.time()` and the event loop's timers."""

    def __init__(self) -> None:
        self._skipped = 0.0
        self._activity = Activity()
        self._timers: dict[asyncio.AbstractEventLoop, list[asyncio.TimerHandle]] = {}  # heaps

    def now(self) -> datetime:
        """The time that Callboard reads. `datetime.now()` does not move with it."""
        return datetime.fromtimestamp(time.time(), UTC)

    async def advance(
        self, seconds: float = 0, *, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> None:
        """Let this much time pass. Each timer fires in its turn, and its work is done first."""
        span = timedelta(days, seconds, minutes=minutes, hours=hours).total_seconds()
        if span < 0:
            raise invalid_argument("The clock cannot go back.")
        loop = asyncio.get_running_loop()
        if not isinstance(loop, asyncio.BaseEventLoop):
            raise invalid_argument("The clock needs asyncio's own event loop, and not uvloop.")
        timers = self._timers.setdefault(loop, [])
        await self._activity.ended()
        end = loop.time() + span
        loop.call_later(scheduler.POLL, lambda: None)  # so that a poll finds what others have left
        while timers and timers[0].when() <= end:
            timer = heapq.heappop(timers)
            if not timer.cancelled():
                await self._jump(loop, timer.when())
        await self._jump(loop, end)

    async def _jump(self, loop: asyncio.BaseEventLoop, to: float) -> None:
        if (span := to - loop.time()) > 0:
            self._skipped += span
            ahead = to - time.monotonic()
            # This outlasts the test, since a loop that does so too must never see time go back.
            loop.time = lambda: time.monotonic() + ahead  # type: ignore[method-assign]
        await self._activity.ended()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Only timers that are set in this block are stopped at."""
        real_time, call_at, due = time.time, asyncio.BaseEventLoop.call_at, DueSessions.due

        def calling_at(loop: Any, *arguments: Any, **options: Any) -> asyncio.TimerHandle:
            timer = call_at(loop, *arguments, **options)
            setter: FrameType = sys._getframe(1)  # noqa: SLF001
            while setter.f_back and setter.f_globals.get("__name__") in _SET_TIMERS_FOR_OTHERS:
                setter = setter.f_back
            if setter.f_code is asyncio.sleep.__code__:
                if setter.f_back and setter.f_back.f_code is Activity.ended.__code__:
                    return timer
                self._activity.note_sleep(timer)
            if setter.f_code not in _POLLS:
                heapq.heappush(self._timers.setdefault(loop, []), timer)
            return timer

        async def ever_due(sessions: DueSessions, until: float, *rest: Any) -> list[Due]:
            """So that each sleeping session has a timer, and needs no later poll."""
            return list(await due(sessions, until + _FOREVER, *rest))

        with (
            self._activity.watching(),
            patch.object(time, "time", lambda: real_time() + self._skipped),
            patch.object(asyncio.BaseEventLoop, "call_at", calling_at),
            patch.object(DueSessions, "due", ever_due),
            patch.object(scheduler, "LONGEST_TIMER", math.inf),
        ):
            yield
