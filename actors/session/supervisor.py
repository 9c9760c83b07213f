"""Supervisor: owns the address that callers hold, and outlives the Session actor behind it.

    RUNNING --Failing, or idle--> LEAVING --Stopped--> ABSENT --a request--> LOADING --> RUNNING

Requests go to the Session, or wait here in order while there is none. The next Session starts from
the log, and takes over the subscribers. Crashes are counted, so that a loop of them stops. A log
that cannot be written is tried again for as long as it takes. An idle Session is let go, and then
nothing is loaded until somebody asks: the Supervisor sleeps. A Proxy takes the Session's place
while another host has the session, and for reads, which never lock it or change it.
"""

from __future__ import annotations

import asyncio
import copy
import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, assert_never

from attrs import frozen

from callboard.actors.backoff import backoff
from callboard.actors.faults import reported
from callboard.actors.feed import Feed, tell_watchers
from callboard.actors.mailbox import Actor, Address, Dispatcher, Nobody, logger
from callboard.actors.session import messages as session
from callboard.actors.session.messages import Opened, Purpose
from callboard.actors.session.proxy import Proxy
from callboard.actors.session.session import Session
from callboard.actors.session.subscribers import Subscribers
from callboard.messages.commands import AwaitOutcome, Close, Crashed, Recipient, Reply, WakeAt
from callboard.messages.errors import CallboardError, session_closed
from callboard.messages.events import SessionClosed
from callboard.messages.values import Status

MAX_RESTARTS = 5
RESTART_WINDOW = 60.0  # seconds
FIRST_RETRY, LAST_RETRY = 0.1, 10.0  # seconds between tries of a log that fails
BLOCKED_FOR = 0.05  # seconds for which a host that cannot run a session holds its lock
PROXY_FOR = 10.0  # and for which an unused Proxy stays

Phase = Enum("Phase", "RUNNING LEAVING ABSENT LOADING")


@frozen
class Awake:
    session_id: str
    opened: Opened


@frozen
class Asleep:
    session_id: str
    must_be_kept: bool  # its tools or keys would be lost with it


@frozen
class Closing:
    session_id: str


@frozen
class Closed:
    session_id: str


@frozen
class GetConfig:
    """Answered at once with the latest settings that are durable. It loads nothing."""

    reply: Reply[session.Config]


@frozen
class UnloadNow:
    """Let the Session go now, if it is idle. Answered with whether it went."""

    reply: Reply[bool]


@frozen
class _Retry:
    pass


@frozen
class _Idle:
    pass


@frozen
class _Reloaded:
    loaded: session.Found | BaseException


SupervisorMessage = (
    session.Request
    | session.UseWatchers
    | session.Peek
    | UnloadNow
    | GetConfig
    | Close
    | Crashed
    | session.ToSupervisor
    | _Retry
    | _Idle
    | _Reloaded
)


class Supervisor(Actor[SupervisorMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        guardian: Recipient[Awake | Asleep | Closing | Closed],
        loaded: session.Found,
        watchers: Sequence[Feed],
        idle_timeout: float,
    ) -> None:
        super().__init__(dispatcher, Nobody())
        self.opened = Opened(self.address, loaded.config)
        self._guardian = guardian
        self._session_timeout = idle_timeout
        self._id = loaded.state.session_id
        self._reload, self._is_shared = loaded.reload, loaded.is_shared
        self._metadata, self._scheduler = loaded.state.settings.metadata, loaded.recovery.scheduler
        self._watchers = watchers
        self._subscribers = Subscribers(loaded.state.settings.metadata, dispatcher)
        self._postponed: list[session.Request] = []
        self._peeks: list[Reply[Status | None]] = []
        self._closers: list[Close] = []
        self._unloader: Reply[bool] = Nobody()
        self._pending: asyncio.Future[session.Found] | asyncio.TimerHandle | None = None
        self._failure: CallboardError | None = None
        self._crashes: tuple[float, ...] = ()
        self._log_failures = 0
        self._is_proxy = self._is_blocked = False
        self._idle_timeout = idle_timeout  # of the present Session or Proxy
        self._purpose = Purpose.READ  # of the latest reload
        self._start(loaded)

    def receive(self, message: SupervisorMessage) -> None:
        match message:
            case session.Failing() if self._is_proxy:
                self._let_go(0)  # even if it has been told to, since the crash may have taken that
            case session.Failing():
                self._phase = Phase.LEAVING
            case session.Staying(quiet_for):
                self._unloader.tell(False)
                self._run(quiet_for or 0)
            case _Idle() | session.Moved():
                if self._phase is Phase.RUNNING:
                    self._let_go(0 if self._is_blocked else self._idle_timeout)
            case session.Reconfigured(config):
                self._config = config
            case GetConfig(reply):
                reply.tell(self._config)
            case session.Stopped(subscribers, failure, unanswered):
                self._subscribers = subscribers
                self._postponed[:0] = unanswered
                self._unloader.tell(True)
                self._stopped(failure)
            case _Retry():
                self._load()
            case _Reloaded(BaseException() as error):
                self._not_loaded(error)
            case _Reloaded(loaded):
                assert isinstance(loaded, session.Found)
                self._start(loaded)
            case session.UseWatchers(feeds):
                self._watchers = feeds
                self._session.tell(message)
            case session.Peek(reply):
                self._peeks.append(reply)
            case UnloadNow(reply) if self._phase is Phase.RUNNING and not (
                self._closers or self._is_proxy
            ):
                self._unloader = reply
                self._let_go(0)
            case UnloadNow(reply):
                reply.tell(False)
            case Close():
                self._close(message)
            case Crashed(error):
                self.crashed(error)
            case _ if isinstance(message, session.Request):
                self._serve(message)
            case _:
                assert_never(message)
        while self._peeks and self._phase in (Phase.RUNNING, Phase.ABSENT):
            peek = self._peeks.pop()
            if self._phase is Phase.RUNNING and not self._is_proxy:
                self._session.forward(session.Peek(peek), peek)
            else:
                peek.tell(None)
        if self._closers and self._phase is Phase.ABSENT:
            self._end(session_closed(self._id))

    def _serve(self, request: session.Request) -> None:
        if self._phase is Phase.RUNNING and (self._is_proxy or isinstance(request, AwaitOutcome)):
            self._session.tell(request)  # it hands back what it has not answered
        elif self._phase is Phase.RUNNING:
            self._session.forward(request, request.reply)
        else:
            self._postponed.append(request)
            self._load()

    def _start(self, loaded: session.Found) -> None:
        subscribers = self._subscribers
        del self._subscribers  # until `Stopped` hands them back
        self._config, self._loaded_at = loaded.config, loaded.last_seq
        self._failure = None
        self._is_proxy = isinstance(loaded, session.Followed)
        self._is_blocked = loaded.state.blocked is not None and not self._is_proxy
        most = BLOCKED_FOR if self._is_blocked else PROXY_FOR if self._is_proxy else math.inf
        self._idle_timeout = min(self._session_timeout, most)
        self._session: Address[Any]
        if isinstance(loaded, session.Loaded):
            subscribers.watch(self._watchers)
            self._session = Session(self.dispatcher, self.opened, loaded, subscribers).address
        elif isinstance(loaded, session.Followed):
            self._session = Proxy(self.dispatcher, self.address, loaded, subscribers).address
        if self._closers:
            self._session.tell(Close(Nobody(), 0, self._closers[0].handover))
        self._run(0)

    def _run(self, quiet_for: float) -> None:
        self._phase = Phase.RUNNING
        self._set_timer(self._idle_timeout - quiet_for, _Idle())
        postponed, self._postponed = self._postponed, []
        for request in postponed:
            self._serve(request)

    def _let_go(self, idle_for: float) -> None:
        """Requests are postponed until the Session answers, so none is lost if it stops."""
        self._phase = Phase.LEAVING
        self._session.tell(session.Unload(idle_for))

    def _stopped(self, failure: CallboardError | None) -> None:
        self._phase, self._failure = Phase.ABSENT, failure
        self._cancel_pending()
        if self._closers:
            return
        if failure is None:
            self._load_or_sleep()
            return
        if self._subscribers.seq > self._loaded_at:
            self._log_failures = 0
        if failure.code == "session.moved":
            self._load()
            return
        if failure.code != "actor.crashed":
            self._wait_for_log(failure)
            if self._postponed:
                self._load()
            return
        now = self.dispatcher.loop.time()
        self._crashes = (*(at for at in self._crashes if at > now - RESTART_WINDOW), now)
        if len(self._crashes) <= MAX_RESTARTS:
            self._load()
            return
        text = (
            f"Session {self._id} was closed after {len(self._crashes)} crashes in "
            f"{RESTART_WINDOW:g} s. Its log is whole, and can be resumed. Last: {failure}"
        )
        logger.error("%s", text)
        self._give_up(CallboardError("session.crash_loop", text))

    def _load_or_sleep(self) -> None:
        """Its listeners get a Proxy, since another host may take the session up."""
        if self._postponed or (self._is_shared and self._subscribers.has_listeners):
            self._load()
        else:
            self._sleep()

    def _load(self) -> None:
        if self._phase is Phase.ABSENT:
            self._cancel_pending()
            self._phase = Phase.LOADING
            self._guardian.tell(Awake(self._id, self.opened))
            least = Purpose.USE if self._failure and not self._is_proxy else Purpose.READ
            self._purpose = max([least, *map(session.purpose_of, self._postponed)])
            failure = None if self._is_proxy else self._failure
            loading = self._reload(self._config, self._purpose, self._subscribers.seq, failure)
            self._pending = self.spawn(loading, _Reloaded)

    def _not_loaded(self, error: BaseException) -> None:
        self._phase = Phase.ABSENT
        if self._closers:
            return
        if not isinstance(error, CallboardError):
            text = reported(f"Loading session {self._id} again", error)
            error = CallboardError("session.load_failed", text, retryable=True)
        if error.code == "session.not_found":
            self._give_up(error)
            return
        requests, self._postponed = self._postponed, []
        for request in requests:  # a wake that nobody asked for must fail no caller
            if self._purpose is Purpose.DUE and session.purpose_of(request) is not Purpose.DUE:
                self._postponed.append(request)
            else:
                request.reply.fail(copy.copy(error))
        if self._failure and not (self._is_proxy or self._postponed):
            self._wait_for_log(error)
        elif self._purpose > Purpose.READ:
            self._load_or_sleep()
        elif self._subscribers.has_listeners and (self._is_shared or self._failure):
            self._wait_for_log(error)
        else:
            self._sleep()

    def _sleep(self) -> None:
        self._guardian.tell(Asleep(self._id, must_be_kept=not self._config.is_in_its_log))

    def _wait_for_log(self, error: CallboardError) -> None:
        """Nobody knows how long this will take, so no caller is kept waiting."""
        if not self._log_failures:
            logger.warning("%s", error)
        self._subscribers.fail_all_waiters(error)
        self._log_failures += 1
        self._set_timer(backoff(self._log_failures, FIRST_RETRY, LAST_RETRY), _Retry())

    def _close(self, message: Close) -> None:
        self._closers.append(message)
        self._guardian.tell(Awake(self._id, self.opened))
        self._guardian.tell(Closing(self._id))
        self._session.tell(Close(Nobody(), message.drain, message.handover))
        self._cancel_pending()

    def _set_timer(self, delay: float, message: _Retry | _Idle) -> None:
        self._cancel_pending()
        self._pending = self.after(delay, message)

    def _cancel_pending(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = None

    def crashed(self, error: CallboardError) -> None:
        """This actor only routes, so it stays. The Session starts afresh, as for its own crash."""
        self._session.tell(Crashed(error))

    def _give_up(self, error: CallboardError) -> None:
        self._failure = error
        self._end(error)

    def _end(self, refusal: CallboardError) -> None:
        self._cancel_pending()
        failure = None if self._is_proxy and self._closers else self._failure
        self._subscribers.close(failure or refusal, failed=failure is not None)
        self._scheduler.tell(WakeAt(self._id, None))
        tell_watchers(self._watchers, self._id, self._metadata, SessionClosed())
        self._guardian.tell(Closed(self._id))
        for closer in self._closers:
            closer.reply.tell(None)
        self.stop(refusal)
