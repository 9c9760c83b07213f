"""Harness, Session and Receipt without `await`, for Django, Flask and scripts.

Each method takes its signature from the async one, and runs it on the Harness's own loop.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from callboard.api import harness, session
from callboard.interface import receipt
from callboard.interface.files import Files
from callboard.interface.session import Images
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.values import Outcome, PromptKind
from callboard.threads.loop_thread import Async, LoopThread

__all__ = ["Harness", "Receipt", "Session"]

P = ParamSpec("P")
T = TypeVar("T")

_Subscription = AbstractAsyncContextManager[AsyncIterator[Event]]


class _Events:
    """A subscription as an iterator. Its last events can be read after the loop has stopped."""

    def __init__(self, loop: LoopThread, subscription: _Subscription) -> None:
        self._loop = loop
        self._subscription = subscription
        self._unread: deque[Event | Exception] = deque()

    async def open(self) -> None:
        self._events = await self._subscription.__aenter__()
        self._loop.before_stop.add(self._save_unread)

    async def close(self) -> None:
        if self._save_unread in self._loop.before_stop:
            self._loop.before_stop.remove(self._save_unread)
            await self._subscription.__aexit__(None, None, None)

    async def _save_unread(self) -> None:
        while (item := await self._take()) is not None:
            self._unread.append(item)
            if isinstance(item, Exception):
                break
        await self.close()

    async def _take(self) -> Event | Exception | None:
        """The subscription's error is returned, so that it is not taken for the loop's own."""
        try:
            return await anext(self._events, None)
        except Exception as error:
            return error

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            item = self._loop.call(self._take)
        except CallboardError as error:
            if error.code != "harness.closed":
                raise
            self._loop.join()
            item = self._unread.popleft() if self._unread else None
        if isinstance(item, Event):
            return item
        raise item or StopIteration


class _Wrapper:
    """Holds an async object, and the loop that it lives on. Two are equal if they hold the same."""

    def __init__(self, inner: Any, loop: LoopThread) -> None:
        self._inner = inner
        self._loop = loop

    def __repr__(self) -> str:
        return repr(self._inner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Wrapper) and other._inner is self._inner

    def __hash__(self) -> int:
        return id(self._inner)


def _with_signature_of(
    method: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """A decorator that copies `method`'s name, docstring and parameters, also for type checkers."""
    return functools.wraps(method, ("__name__", "__qualname__", "__doc__"))


def _blocking(method: Callable[Concatenate[Any, P], Async[T]]) -> Callable[Concatenate[Any, P], T]:
    """A method that runs the async one on the loop, and waits for its result."""
    return _blocking_as(lambda result, _: result, method)


def _blocking_as(
    wrap: Callable[[Any, LoopThread], T], method: Callable[Concatenate[Any, P], Async[object]]
) -> Callable[Concatenate[Any, P], T]:
    """The same, for a result that has async methods of its own: `wrap` makes those block too."""

    @_with_signature_of(method)
    def call(self: _Wrapper, /, *args: Any, **options: Any) -> T:
        result = self._loop.call(lambda: method(self._inner, *args, **options))
        return wrap(result, self._loop)

    call.__doc__ = inspect.getdoc(method)  # it may be a base class's
    return call


def _blocking_events(
    method: Callable[Concatenate[Any, P], _Subscription],
) -> Callable[Concatenate[Any, P], AbstractContextManager[Iterator[Event]]]:
    """A method for `with` and `for`, from one for `async with` and `async for`."""

    @_with_signature_of(method)
    @contextmanager
    def subscribe(self: _Wrapper, /, *args: Any, **options: Any) -> Iterator[Iterator[Event]]:
        events = _Events(self._loop, method(self._inner, *args, **options))
        try:
            self._loop.call(events.open)
            yield events
        finally:
            self._loop.call_if_running(events.close)

    return subscribe


class Receipt(_Wrapper):
    """Proof that a prompt is on disk. Call `outcome()` to wait for its turn to end."""

    def __init__(self, inner: receipt.Receipt, loop: LoopThread) -> None:
        super().__init__(inner, loop)
        self.id = inner.id
        self.duplicate, self.seq, self.stuck = inner.duplicate, inner.seq, inner.stuck

    outcome = _blocking(receipt.Receipt.outcome)


class Session(_Wrapper):
    """One conversation. Get it from `Harness.create_session` or `Harness.resume_session`.

    It has the methods of `callboard.Session`, and each blocks. Any thread may call them.
    """

    def __init__(self, inner: session.Session, loop: LoopThread) -> None:
        super().__init__(inner, loop)
        self.id = inner.id
        self.metadata = inner.metadata

    @overload
    def run(
        self,
        text: str,
        *,
        output_type: type[T],
        prompt_id: str | None = ...,
        images: Images = ...,
        files: Files = ...,
    ) -> Outcome[T]: ...

    @overload
    def run(
        self,
        text: str,
        *,
        mode: PromptKind = ...,
        prompt_id: str | None = ...,
        images: Images = ...,
        files: Files = ...,
        output_type: object = ...,
    ) -> Outcome: ...

    def run(self, text: str, **options: Any) -> Outcome:
        """Prompt and wait. Raises if the turn failed. Ctrl-C withdraws or interrupts it."""
        outcome: Outcome = self._loop.call(lambda: self._inner.run(text, **options))
        return outcome

    def run_command(self, text: str) -> Receipt | None:
        """Run a slash command. A skill is a prompt; the rest answer with `command.output`."""
        receipt = self._loop.call(lambda: self._inner.run_command(text))
        return Receipt(receipt, self._loop) if receipt else None

    def close(self) -> None:
        """Interrupt the turn and stop the processes. The queue and approvals wait for a resume."""
        self._loop.call_if_running(self._inner.close)

    def stop(self) -> None:
        """Interrupt the turn, drop the queued prompts, and close."""
        self._loop.call_if_running(self._inner.stop)

    prompt = _blocking_as(Receipt, session.Session.prompt)
    fork = _blocking_as(lambda inner, loop: Session(inner, loop), session.Session.fork)
    stream = _blocking_events(session.Session.stream)
    subscribe = _blocking_events(session.Session.subscribe)
    outcome = _blocking(session.Session.outcome)
    retry = _blocking(session.Session.retry)
    cancel_prompt = _blocking(session.Session.cancel_prompt)
    history = _blocking(session.Session.history)
    status = _blocking(session.Session.status)
    interrupt = _blocking(session.Session.interrupt)
    clear_queue = _blocking(session.Session.clear_queue)
    abort = _blocking(session.Session.abort)
    compact = _blocking(session.Session.compact)
    set_model = _blocking(session.Session.set_model)
    set_name = _blocking(session.Session.set_name)
    list_commands = _blocking(session.Session.list_commands)
    resolve_approval = _blocking(session.Session.resolve_approval)
    set_agent = _blocking(session.Session.set_agent)
    release = _blocking(session.Session.release)
    submit_result = _blocking(session.Session.submit_result)
    rewind = _blocking(session.Session.rewind)
    preview_rewind = _blocking(session.Session.preview_rewind)
    schedule = _blocking(session.Session.schedule)
    list_schedules = _blocking(session.Session.list_schedules)
    cancel_schedule = _blocking(session.Session.cancel_schedule)
    answer_question = _blocking(session.Session.answer_question)
    list_background_tasks = _blocking(session.Session.list_background_tasks)
    get_background_task_output = _blocking(session.Session.get_background_task_output)
    stop_background_task = _blocking(session.Session.stop_background_task)


class Harness(_Wrapper):
    """Hosts sessions on a thread of its own. Use it with `with`, or call `start` and `close`.

    It has the options and methods of `callboard.Harness`, and any thread may call them. If it is
    still open when the main thread ends, it is closed then.
    """

    @_with_signature_of(harness.Harness.__init__)
    def __init__(self, **options: Any) -> None:
        inner = harness.Harness(**options)
        super().__init__(inner, LoopThread(on_exit=self.close))
        self.home_dir = inner.home_dir

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> None:
        """Start its thread. A second call does nothing. If the program forks, call it after."""
        self._loop.start()
        self._loop.call(self._inner.start)

    def close(self, *, drain: float = 0) -> None:
        """Close every session, after up to `drain` seconds for running turns to finish."""
        if self._loop.forked:
            return
        try:
            self._loop.call_if_running(lambda: self._inner.close(drain=drain))
        except CallboardError:  # it refused the call, and is still open
            raise
        except BaseException:  # Ctrl-C only cuts the drain short
            self._loop.call_if_running(self._inner.close)
            self._loop.stop()
            raise
        self._loop.stop()

    create_session = _blocking_as(Session, harness.Harness.create_session)
    resume_session = _blocking_as(Session, harness.Harness.resume_session)
    subscribe = _blocking_events(harness.Harness.subscribe)
    list_sessions = _blocking(harness.Harness.list_sessions)
    read_history = _blocking(harness.Harness.read_history)
    delete_session = _blocking(harness.Harness.delete_session)
    delete_sessions = _blocking(harness.Harness.delete_sessions)
    usage = _blocking(harness.Harness.usage)
    available_models = _blocking(harness.Harness.available_models)
    refresh_auth = _blocking(harness.Harness.refresh_auth)
    stats = _blocking(harness.Harness.stats)
