"""A host's writes to logs: those that it has put off, and those that it is waiting for."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextvars import Context

from callboard.messages.errors import CallboardError

COMMIT_DELAY = 0.015  # seconds by which a write is put off if nobody waits for it
_EARLY = 0.002  # or by this much less, so that one firing of the timer serves several
PATIENCE = 5.0  # seconds, before the store is said to hang


class PendingWrites:
    def __init__(self) -> None:
        # Both are by session, oldest first.
        self._put_off: dict[str, tuple[float, Callable[[], None]]] = {}
        self._since: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def put_off(self, session_id: str, write: Callable[[], None]) -> None:
        """Call `write` in a while, unless a write begins first. Most do, so all share a timer."""
        loop = asyncio.get_running_loop()
        self._put_off[session_id] = loop.time() + COMMIT_DELAY, write
        if not self._timer:
            self._timer = loop.call_later(COMMIT_DELAY, self._write_due, context=Context())

    def _write_due(self) -> None:
        loop, self._timer = asyncio.get_running_loop(), None
        now = loop.time() + _EARLY
        for session_id, (at, write) in list(self._put_off.items()):
            if at > now:
                self._timer = loop.call_at(at, self._write_due)
                return
            del self._put_off[session_id]
            write()

    def begin(self, session_id: str) -> None:
        self._put_off.pop(session_id, None)
        self._since[session_id] = time.monotonic()

    def end(self, session_id: str) -> None:
        self._since.pop(session_id, None)

    def stall(self) -> CallboardError | None:
        now = time.monotonic()
        if (waited := now - next(iter(self._since.values()), now)) <= PATIENCE:
            return None
        text = (
            f"A write to a log has not finished in {waited:.0f} s. Check the disk or the database."
        )
        return CallboardError("host.stalled", text, retryable=True)
