"""A task that runs only while there is work for it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context


class Worker:
    """Runs `work` once at a time, so `work` must also do what is added while it runs."""

    def __init__(self, work: Callable[[], Coroutine[object, None, None]]) -> None:
        self._work = work
        self._task: asyncio.Task[None] | None = None

    @property
    def is_working(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work(), context=Context())  # not one caller's
        elif self._task.cancelling():  # by a loop that is ending, so it will not see the new work
            self._task.add_done_callback(self._start_again)

    def _start_again(self, _: object) -> None:
        self.start()

    def cancel(self) -> None:
        if self._task:
            self._task.remove_done_callback(self._start_again)
            self._task.cancel()

    async def wait(self, seconds: float | None = None) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=seconds)
