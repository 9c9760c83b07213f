"""Guardian: the root. It owns every session's Supervisor, the Scheduler, and the shared resources.

A session id is busy while it is being loaded, closed or deleted, and messages about it are
postponed until it settles. `Close` stops all sessions at once, each with its subagents, and then
the resources in reverse.
A session that sleeps is held weakly: once no handle to it is left, it costs nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import assert_never
from weakref import WeakValueDictionary

import anyio
from attrs import frozen

from callboard.actors.feed import Feed, tell_watchers
from callboard.actors.mailbox import Actor, Dispatcher, Nobody, logger
from callboard.actors.ports import LogStore, Resource
from callboard.actors.scheduler import Scheduler, Sessions
from callboard.actors.session.messages import Found, Opened, Purpose, UseWatchers, Wake
from callboard.actors.session.supervisor import (
    Asleep,
    Awake,
    Closed,
    Closing,
    Supervisor,
)
from callboard.messages.commands import Close, Crashed, Reply
from callboard.messages.errors import CallboardError, harness_closed
from callboard.messages.events import SessionDeleted
from callboard.messages.json_safe import JsonObject

CLOSE_DEADLINE = 10.0  # seconds for the sessions, past the drain, and then for each resource
CLOSE_EACH = 0.005  # and more for each session, since they share one core
STRAGGLER_DEADLINE = 1.0


@frozen
class Open:
    """Answer with the session if it is open; otherwise call `load` and start it."""

    reply: Reply[Opened]
    session_id: str
    load: Callable[[], Awaitable[Found]]
    is_subagent: bool


@frozen
class Delete:
    reply: Reply[None]
    session_id: str
    metadata: JsonObject


@frozen
class GetSessions:
    """Those that are awake."""

    reply: Reply[Sequence[Opened]]


@frozen
class NextAwake:
    """Each session that is awake in turn, from the one that was loaded first."""

    reply: Reply[Opened | None]


@frozen
class Find:
    """Answer with the session if it is open, and load nothing."""

    reply: Reply[Opened | None]
    session_id: str
    only_awake: bool


@frozen
class AddWatcher:
    reply: Reply[None]
    feed: Feed


@frozen
class _Loaded:
    request: Open
    loaded: Found | BaseException


@frozen
class _Deleted:
    request: Delete
    error: BaseException | None


@frozen
class _Overdue:
    pass


@frozen
class _ShutDown:
    error: BaseException | None


_Request = Open | Find | Delete | GetSessions | NextAwake | AddWatcher
_Report = Awake | Asleep | Closing | Closed | Crashed
GuardianMessage = _Request | _Report | Close | _Loaded | _Deleted | _Overdue | _ShutDown


class Guardian(Actor[GuardianMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        store: LogStore,
        resources: Sequence[Resource],
        idle_timeout: float,
        sessions: Sessions,
        *,
        polls: bool,
    ) -> None:
        super().__init__(dispatcher, Nobody())
        self.scheduler = Scheduler(dispatcher, self.address, sessions, polls=polls).address
        self._store = store
        self._resources = resources
        self._idle_timeout = idle_timeout
        self._sessions: WeakValueDictionary[str, Opened] = WeakValueDictionary()
        self._awake: dict[str, Opened] = {}
        self._kept: dict[str, Opened] = {}  # asleep, and not to be collected
        self._busy: dict[str, list[Open | Find | Delete]] = {}
        self._loads: dict[str, asyncio.Future[Found]] = {}
        self._watchers: tuple[Feed, ...] = ()
        self._closers: list[Reply[None]] = []
        self._deadlines: list[asyncio.TimerHandle] = []
        self._shutdown: asyncio.Future[None] | None = None
        self._is_shutting_down = asyncio.Event()
        self._lookout = dispatcher.loop.create_task(self._close_with_loop(), context=Context())

    def receive(self, message: GuardianMessage) -> None:
        match message:
            case Open() if message.is_subagent and not self._shutdown:
                self._open(message)  # its id is new, and its parent may be draining
            case Find(reply, session_id, True) if self._closers:
                reply.tell(self._awake.get(session_id))  # a turn that is draining can be stopped
            case Open() | Find() | Delete() | GetSessions() | AddWatcher() if self._closers:
                message.reply.fail(harness_closed())
            case Open() | Find() | Delete() if message.session_id in self._busy:
                self._busy[message.session_id].append(message)
            case Open():
                self._open(message)
            case Find(reply, session_id, only_awake):
                reply.tell((self._awake if only_awake else self._sessions).get(session_id))
            case Delete():
                self._delete(message)
            case GetSessions(reply):
                reply.tell(list(self._awake.values()))
            case NextAwake(reply):
                if (first := next(iter(self._awake), None)) is not None:
                    self._awake[first] = self._awake.pop(first)
                reply.tell(self._awake.get(first or ""))
            case AddWatcher(reply, feed):
                self._watchers = (*(other for other in self._watchers if other.is_open), feed)
                for session in self._sessions.values():
                    session.address.tell(UseWatchers(self._watchers))
                reply.tell(None)
            case _Loaded(request, loaded):
                self._loaded(request, loaded)
            case _Deleted(request, error):
                if error:
                    request.reply.fail(error)
                else:
                    tell_watchers(
                        self._watchers, request.session_id, request.metadata, SessionDeleted()
                    )
                    request.reply.tell(None)
                self._settle(request.session_id)
            case Awake(session_id, opened):
                self._awake[session_id] = opened
            case Asleep(session_id, must_be_kept):
                opened = self._awake.pop(session_id)
                if must_be_kept:
                    self._kept[session_id] = opened
            case Closing(session_id):
                self._busy.setdefault(session_id, [])
            case Closed(session_id):
                del self._sessions[session_id], self._awake[session_id]
                self._kept.pop(session_id, None)
                self._settle(session_id)
            case Crashed():  # the Scheduler has, and may have lost a session's time
                for session in self._awake.values():
                    session.address.tell(Wake(Nobody(), Purpose.READ))
            case Close(reply, drain):
                self._close(reply, drain)
            case _Overdue():
                logger.error(
                    "Gave up on %d sessions, such as %s", len(self._busy), [*self._busy][:3]
                )
                self._shut_down()
            case _ShutDown():
                for feed in self._watchers:
                    feed.end()
                for closer in self._closers:
                    closer.tell(None)
                self.stop(harness_closed())
            case _:
                assert_never(message)
        if self._closers and not (self._sessions or self._busy):
            self._shut_down()

    def crashed(self, error: CallboardError) -> None:
        """Only that message's asker hears of it: stopping would abandon every session."""

    def _open(self, request: Open) -> None:
        if session := self._sessions.get(request.session_id):
            request.reply.tell(session)
        else:
            self._busy[request.session_id] = []
            self._loads[request.session_id] = self.spawn(request.load(), partial(_Loaded, request))

    def _loaded(self, request: Open, loaded: Found | BaseException) -> None:
        del self._loads[request.session_id]
        if isinstance(loaded, BaseException):
            request.reply.fail(harness_closed() if self._closers else loaded)
        else:
            opened = Supervisor(
                self.dispatcher, self.address, loaded, self._watchers, self._idle_timeout
            ).opened
            self._sessions[request.session_id] = self._awake[request.session_id] = opened
            if self._closers and (self._shutdown or not request.is_subagent):
                opened.address.tell(Close(Nobody(), handover=True))
                request.reply.fail(harness_closed())
            else:
                request.reply.tell(opened)
        self._settle(request.session_id)

    def _delete(self, request: Delete) -> None:
        if session := self._sessions.get(request.session_id):
            session.address.tell(Close(Nobody()))
            self._busy[request.session_id] = [request]
        else:
            self._busy[request.session_id] = []
            self.spawn(self._store.delete(request.session_id), partial(_Deleted, request))

    def _settle(self, session_id: str) -> None:
        for postponed in self._busy.pop(session_id, ()):
            self.receive(postponed)

    def _close(self, reply: Reply[None], drain: float) -> None:
        self._closers.append(reply)
        self.scheduler.tell(Close(Nobody()))
        for load in self._loads.values():
            load.cancel()
        for session in self._sessions.values():
            if not session.config.is_subagent:
                session.address.tell(Close(Nobody(), drain, handover=True))
        patience = drain + CLOSE_DEADLINE + CLOSE_EACH * len(self._sessions)
        self._deadlines.append(self.after(patience, _Overdue()))

    async def _close_with_loop(self) -> None:
        """A loop that ends, as at `sys.exit`, cancels every task. The sessions would log that as
        failures of their models and tools, so first they must stop writing, as if the host died.
        """
        try:
            await self._is_shutting_down.wait()
        except asyncio.CancelledError:
            for session in self._sessions.values():
                session.address.tell(Crashed(harness_closed()))
                session.address.tell(Close(Nobody(), handover=True))
            closed = self.address.ask(Close, 0)
            self.dispatcher.hurry()
            await asyncio.wait([closed])
            raise

    def _shut_down(self) -> None:
        while self._deadlines:
            self._deadlines.pop().cancel()
        if not self._shutdown:
            self._is_shutting_down.set()
            self._shutdown = self.spawn(self._release(), _ShutDown)

    async def _release(self) -> None:
        if stragglers := [c for c in self.dispatcher.children if c is not asyncio.current_task()]:
            for child in stragglers:  # a model or a tool that ignored its cancellation
                child.cancel()
            await asyncio.wait(stragglers, timeout=STRAGGLER_DEADLINE)
        for resource in reversed(self._resources):
            try:
                with anyio.fail_after(CLOSE_DEADLINE):
                    await resource.close()
            except Exception:
                logger.exception("Could not close %s", type(resource).__name__)
