"""Tells when nothing is under way that takes real time: a thread, a write, a tool or a model.

A tool or a model that only sleeps, or waits for an event of the test, takes none.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from attrs import define, field

from callboard.actors.log_writer import Rounds
from callboard.actors.turn import model_call
from callboard.middleware.hook_runner import HookRunner
from callboard.threads.pools import Threads
from callboard.tools.function import Tool

PATIENCE = 30.0  # real seconds
_PAUSE = 0.0005
_WAITS = ("asyncio.locks", "asyncio.queues")
_DO_IO = ("aiohttp", "anyio", "callboard")  # their events and queues stand for sockets and pipes
_DO_NONE = ("callboard.testing", "callboard.actors.capacity", "callboard.api.subagents")


@define(eq=False)
class _Work:
    name: str
    task: asyncio.Task[Any]
    sleeps: list[asyncio.TimerHandle] = field(factory=list)

    def takes_real_time(self) -> bool:
        if any(not timer.cancelled() for timer in self.sleeps):  # `sleep` cancels one that is over
            return False
        modules = []
        step: Any = self.task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            modules.append(frame.f_globals.get("__name__", ""))
            step = step.cr_await
        waiter = next((each for each in reversed(modules) if each not in _WAITS), "")
        if waiter.startswith(_DO_NONE) or "callboard.host.delegation" in modules:
            return False
        return waiter.partition(".")[0] in _DO_IO or not modules or modules[-1] not in _WAITS


_current: ContextVar[_Work | None] = ContextVar("work", default=None)


class Activity:
    def __init__(self) -> None:
        self._jobs: set[Future[Any] | asyncio.Future[Any]] = set()
        self._work: set[_Work] = set()
        self._callbacks = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        call_soon = asyncio.BaseEventLoop.call_soon

        def counted(*arguments: Any, **options: Any) -> asyncio.Handle:
            self._callbacks += 1
            return call_soon(*arguments, **options)

        loops = asyncio.BaseEventLoop
        wrappers = {
            (loops, "call_soon"): counted,
            (loops, "run_in_executor"): self._job(loops.run_in_executor),
            (Threads, "submit"): self._job(Threads.submit),
            (Rounds, "submit"): self._job(Rounds.submit),
            (Tool, "run"): self._call(Tool.run, lambda tool: f"the tool {tool.name}"),
            (model_call, "respond"): self._call(model_call.respond, lambda model: "a model"),
            (HookRunner, "_decision"): self._call(HookRunner._decision, lambda _: "a hook"),  # noqa: SLF001
        }
        with ExitStack() as undo:
            for (owner, name), wrapper in wrappers.items():
                undo.enter_context(patch.object(owner, name, wrapper))
            yield

    def note_sleep(self, timer: asyncio.TimerHandle) -> None:
        if work := _current.get():
            work.sleeps = [timer, *(each for each in work.sleeps if not each.cancelled())]

    async def ended(self) -> None:
        """Let the loop run until it has nothing to do but wait for a timer, or for the test."""
        until, quiet_rounds = time.monotonic() + PATIENCE, 0
        while quiet_rounds < 2:  # a thread's last callback is seen a round after its job's end
            before = self._callbacks
            busy = self._busy()
            await asyncio.sleep(_PAUSE if busy else 0)
            quiet_rounds = 0 if busy or self._callbacks > before + 1 else quiet_rounds + 1
            if not quiet_rounds and time.monotonic() > until:
                what = busy or "a task that never waits"
                raise TimeoutError(f"The clock has waited {PATIENCE:g} real seconds for {what}.")

    def _busy(self) -> str | None:
        for work in list(self._work):
            if work.takes_real_time():
                return work.name
        return "a thread" if self._jobs else None

    def _job(self, submit: Callable[..., Any]) -> Callable[..., Any]:
        def submitting(*arguments: Any, **options: Any) -> Any:
            job = submit(*arguments, **options)
            loop = job.get_loop() if asyncio.isfuture(job) else asyncio.get_running_loop()

            def done(_: object) -> None:
                try:
                    loop.call_soon_threadsafe(self._jobs.discard, job)
                except RuntimeError:  # the loop has closed
                    self._jobs.discard(job)

            self._jobs.add(job)
            job.add_done_callback(done)
            return job

        return submitting

    def _call(
        self, function: Callable[..., Awaitable[Any]], name: Callable[[Any], str]
    ) -> Callable[..., Awaitable[Any]]:
        async def calling(first: Any, *rest: Any) -> Any:
            task = asyncio.current_task()
            assert task
            self._work.add(work := _Work(name(first), task))
            token = _current.set(work)
            try:
                return await function(first, *rest)
            finally:
                self._work.discard(work)
                _current.reset(token)

        return calling
