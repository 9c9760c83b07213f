"""An event loop on a thread of its own, on which other threads run coroutines and wait for them."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from callboard.messages.errors import CallboardError, harness_closed, suppress_codes
from callboard.threads.exit_watch import ExitWatch

T = TypeVar("T")

Async = Coroutine[Any, Any, T]

GRACE = 5.0  # seconds for a call to end, once it is cancelled or the loop is told to stop


class LoopThread:
    """`on_exit` is called if the loop still runs when the interpreter begins to exit."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self.before_stop: set[Callable[[], Awaitable[None]]] = set()  # the loop's last work
        self._on_exit = on_exit
        self._thread: threading.Thread | None = None
        self._pid = 0
        self._state = threading.Condition()
        self._calls = 0
        self._stopped = False

    @property
    def forked(self) -> bool:
        """Whether it was started in a parent process, whose threads a fork does not copy."""
        return self._pid not in (0, os.getpid())

    def start(self) -> None:
        """Does nothing if it has been started, or stopped, before."""
        self._check_caller()
        with self._state:
            if self._thread or self._stopped:
                return
            started = Future[BlockingPortal]()
            thread = threading.Thread(
                target=Context().run, args=(self._run, started), name="callboard-loop", daemon=True
            )
            thread.start()
            self._portal = started.result()
            self._exit_watch = ExitWatch(self._on_exit)
            self._pid = os.getpid()
            self._thread = thread

    def call(self, work: Callable[[], Async[T]]) -> T:
        """Run it in the caller's context. What ends the wait, such as Ctrl-C, cancels it."""
        context = copy_context()
        tasks: list[asyncio.Task[T]] = []

        async def run() -> None:
            tasks.append(asyncio.create_task(work(), context=context))
            await asyncio.wait(tasks)

        async def cancel() -> None:
            if tasks and tasks[0].cancel():
                await asyncio.wait(tasks, timeout=GRACE)

        with self._counting_call():
            try:
                self._portal.call(run)
            except CancelledError:
                raise harness_closed() from None
            except BaseException:
                self._portal.call(cancel)
                raise
        return tasks[0].result()

    def call_if_running(self, work: Callable[[], Async[object]]) -> None:
        """For closing things: with no loop in this process, there is nothing left to close."""
        with suppress_codes("harness.closed", "harness.not_started", "harness.forked"):
            self.call(work)

    def stop(self) -> None:
        """Refuse new calls, give those under way some time, and end the thread."""
        with self._state:
            was_stopped = self._stopped
            self._stopped = True
            if not self._thread:
                return
            try:
                self._state.wait_for(lambda: not self._calls, GRACE)
            finally:
                if not was_stopped:
                    self._portal.start_task_soon(self._portal.stop, True)
        self.join()
        self._exit_watch.cancel()

    def join(self) -> None:
        if self._thread:
            self._thread.join(2 * GRACE)

    def _check_caller(self) -> None:
        if self.forked:
            text = "This Harness was started before a fork. Call start() only in each worker."
            raise CallboardError("harness.forked", text)
        if threading.current_thread() is self._thread:
            raise CallboardError(
                "harness.would_deadlock",
                "An async tool, hook or model cannot call callboard.sync: it would block the loop "
                "that it waits for. Await the async Session, or use asyncio.to_thread.",
            )

    @contextmanager
    def _counting_call(self) -> Iterator[None]:
        self._check_caller()
        with self._state:
            if self._stopped:
                raise harness_closed()
            if not self._thread:
                text = "The Harness has not started. Use `with`, or call start()."
                raise CallboardError("harness.not_started", text)
            self._calls += 1
        try:
            yield
        finally:
            with self._state:
                self._calls -= 1
                self._state.notify_all()

    def _run(self, started: Future[BlockingPortal]) -> None:
        # Not start_blocking_portal: collecting that generator hangs a forked child at its exit.
        async def serve() -> None:
            async with BlockingPortal() as portal:
                started.set_result(portal)
                await portal.sleep_until_stopped()
            with anyio.move_on_after(GRACE):
                for work in list(self.before_stop):
                    await work()

        try:
            anyio.run(serve)
        except OSError as error:  # out of descriptors
            started.set_exception(error)
