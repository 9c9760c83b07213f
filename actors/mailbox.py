"""The mailbox core: actors on the host's asyncio loop.

An actor is an object with a `receive` method, and others hold only its Address. Sending a message
puts it in a queue. One loop callback empties that queue, and calls `receive` for each message in
turn. So an actor needs no task and no lock, and it gets messages in the order of their sending.

`receive` never waits. Slow work is spawned as a child task, whose result comes back as a message.
A message that wants an answer carries a `reply`, which any actor that knows the answer can use.
"""

from __future__ import annotations

import asyncio
import copy
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, Generic, TypeVar, TypeVarTuple

import anyio

from callboard.messages.commands import Crashed, Recipient, Reply
from callboard.messages.errors import CallboardError, describe

M = TypeVar("M")
R = TypeVar("R")
Fields = TypeVarTuple("Fields")

logger = logging.getLogger("callboard")


class Dispatcher:
    """Runs the handlers of one actor tree, all that are ready in a single loop callback.

    One queue serves as every mailbox. Actors may rely only on the order of their own messages.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = Context()  # a sender's context variables must not leak into handlers
        self.children: dict[asyncio.Future[Any], None] = {}
        self._ready: deque[tuple[Address[Any], object]] = deque()
        self._last: deque[tuple[Address[Any], object]] = deque()
        self._scheduled = False
        self.rounds = 0  # of handlers; no other task runs within one

    def post(self, address: Address[M], message: M, *, last: bool = False) -> None:
        (self._last if last else self._ready).append((address, message))
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._drain, context=self.context)

    def deliver(self, address: Address[M], message: M) -> None:
        """Send a message from a loop callback, and handle it without waiting for another."""
        idle = not self._scheduled
        self._scheduled = True
        address.tell(message)
        if idle:
            self._drain()

    def hurry(self) -> None:
        """Handle all that is ready now, ahead of the loop's other callbacks. Not for a handler."""
        self._drain()

    def _drain(self) -> None:
        self.rounds += 1
        try:
            while queue := self._ready or self._last:
                address, message = queue.popleft()
                address.handle(message)
        finally:
            self._scheduled = False


class Promise(Generic[R]):
    """The asker's end of a reply."""

    __slots__ = ("future",)

    def __init__(self) -> None:
        self.future: asyncio.Future[R] = asyncio.get_running_loop().create_future()

    @property
    def wanted(self) -> bool:
        return not self.future.done()

    def tell(self, value: R) -> None:
        if not self.future.done():
            self.future.set_result(value)

    def fail(self, error: BaseException) -> None:
        if not self.future.done():
            self.future.set_exception(error)
            self.future.exception()  # an answer that nobody awaits is not a fault


class Nobody:
    """Stands in for an asker or a parent that does not care."""

    __slots__ = ()
    wanted = False

    def tell(self, value: object) -> None:
        pass

    def fail(self, error: BaseException) -> None:
        pass


class Address(Generic[M]):
    """All that one actor may hold of another."""

    __slots__ = ("_askers", "_dispatcher", "_stopped", "handle")

    def __init__(self, dispatcher: Dispatcher, receive: Callable[[M], None]) -> None:
        self._dispatcher = dispatcher
        self.handle = receive  # only the Dispatcher calls this
        self._askers: dict[asyncio.Future[Any], Promise[Any]] = {}
        self._stopped: CallboardError | None = None

    @property
    def stopped(self) -> bool:
        return self._stopped is not None

    @property
    def is_asked(self) -> bool:
        return any(promise.wanted for promise in self._askers.values())

    def tell(self, message: M) -> None:
        if self._stopped is None:
            self._dispatcher.post(self, message)

    def ask(self, make: Callable[[Reply[R], *Fields], M], *fields: *Fields) -> asyncio.Future[R]:
        """Send `make(reply, *fields)` now. The answer fails as soon as the actor stops."""
        promise: Promise[R] = Promise()
        self.forward(make(promise, *fields), promise)
        return promise.future

    def forward(self, question: M, reply: Reply[Any]) -> None:
        """Pass a question on, so that it fails as soon as this actor stops, too."""
        if self._stopped:
            reply.fail(copy.copy(self._stopped))
            return
        if isinstance(reply, Promise) and reply.wanted:
            self._askers[reply.future] = reply
            reply.future.add_done_callback(self._askers.pop)
        self._dispatcher.post(self, question)

    def close(self, error: CallboardError) -> None:
        """Only its actor calls this."""
        self._stopped = error
        self.handle = Nobody().tell  # a stale address must not keep the actor's state alive
        for promise in self._askers.values():
            promise.fail(copy.copy(error))


class Actor(Generic[M]):
    __slots__ = ("_children", "_parent", "address", "dispatcher")

    def __init__(self, dispatcher: Dispatcher, parent: Recipient[Crashed]) -> None:
        self.dispatcher = dispatcher
        self.address: Address[M] = Address(dispatcher, self._handle)
        self._parent = parent
        self._children: dict[asyncio.Future[Any], None] = {}

    def receive(self, message: M) -> None:
        raise NotImplementedError

    def spawn(
        self,
        work: Awaitable[R],
        then: Callable[[R | BaseException], M],
        context: Context | None = None,
    ) -> asyncio.Future[R]:
        """Run `work` as a child. However it ends, `then` makes a message of its result."""

        def report(child: asyncio.Future[R]) -> None:
            del self._children[child], self.dispatcher.children[child]
            result: R | BaseException
            try:
                result = child.result()
            except BaseException as error:
                result = error
            self.dispatcher.deliver(self.address, then(result))

        child: asyncio.Future[R]
        if asyncio.iscoroutine(work):
            child = self.dispatcher.loop.create_task(
                work, context=context.copy() if context else Context()
            )
        else:
            child = asyncio.ensure_future(work)
        self._children[child] = self.dispatcher.children[child] = None
        child.add_done_callback(report, context=self.dispatcher.context)
        return child

    def after(self, delay: float, message: M) -> asyncio.TimerHandle:
        return self.dispatcher.loop.call_later(
            delay, self.address.tell, message, context=self.dispatcher.context
        )

    def when_quiet(self, message: M) -> None:
        """Send this actor a message once every mailbox is empty, to batch what they set off."""
        self.dispatcher.post(self.address, message, last=True)

    def stop(self, error: CallboardError | None = None) -> None:
        """Cancel the children, and fail present and future askers with `error`."""
        name = type(self).__name__
        self.address.close(error or CallboardError("actor.stopped", f"{name} has stopped."))
        for child in self._children:
            child.cancel()

    def crashed(self, error: CallboardError) -> None:
        self.stop(error)
        self._parent.tell(Crashed(error))

    def _handle(self, message: M) -> None:
        try:
            self.receive(message)
        except Exception as error:
            name = type(self).__name__
            logger.exception("%s crashed on %s", name, type(message).__name__)
            text = f"{name} crashed ({describe(error)}). This is a bug in Callboard."
            failure = CallboardError("actor.crashed", text, retryable=True)
            self.crashed(failure)
            if isinstance(reply := getattr(message, "reply", None), Promise):
                reply.fail(copy.copy(failure))


async def to_completion(work: Awaitable[R], on_cancel: Callable[[], object] | None = None) -> R:
    """Wait for `work` even if cancelled, by asyncio or by anyio; then pass the cancellation on."""
    future = asyncio.ensure_future(work)
    cancelled: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
                if on_cancel:
                    on_cancel()
    if cancelled is None:
        return future.result()
    if not future.cancelled():
        future.exception()
    raise cancelled
