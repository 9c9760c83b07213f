"""Scheduler: wakes each session when its time comes, or when it has work and no host.

It keeps a timer for each session that tells it a time. For the rest it keeps nothing: twice a
second it asks the store's index for those that are nearly due. It wakes a bounded number at once,
so a host that starts with a backlog is not swamped.

A wake is only a nudge. The session decides from its log what is due, so one too many does no harm.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol, assert_never

from attrs import frozen

from callboard.actors.backoff import backoff
from callboard.actors.mailbox import Actor, Dispatcher, logger
from callboard.actors.ports import Due
from callboard.messages.commands import Close, Crashed, Recipient, WakeAt
from callboard.messages.errors import CallboardError, describe

POLL = 0.5  # seconds
PAGE = 256  # sessions from one poll
AT_ONCE, SHORTEST_WAKE = 32, 0.1  # so at most 320 wakes a second
FIRST_RETRY, LAST_RETRY = 1.0, 300.0  # seconds between tries of a load that fails
SKIP = 600.0  # and for which a session that is not for this host is left, unless it changes
# The loop's clock stops while the machine sleeps, and the time of day does not.
LONGEST_TIMER = 600.0
_PASSING = (
    "session.locked",
    "session.moved",
    "session.closed",
    "store.unavailable",
    "host.overloaded",
)
_FINAL = ("session.not_found", "harness.closed")


class Sessions(Protocol):
    async def due(self, until: float, excluding: Mapping[str, int], limit: int) -> Sequence[Due]:
        """Those in the store's index that this host takes up."""

    async def wake(self, session_id: str) -> None:
        """Raises if this host cannot run it."""


@frozen
class Poll:
    """Ask the index now."""


@frozen
class _Polled:
    found: Sequence[Due] | BaseException


@frozen
class _Alarm:
    session_id: str
    at: float


@frozen
class _Woken:
    session_id: str
    error: BaseException | None


SchedulerMessage = WakeAt | Poll | Close | _Polled | _Alarm | _Woken


class Scheduler(Actor[SchedulerMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        guardian: Recipient[Crashed],
        sessions: Sessions,
        *,
        polls: bool,
    ) -> None:
        super().__init__(dispatcher, guardian)
        self._sessions, self._polls = sessions, polls
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._ready: dict[str, None] = {}
        self._waking: set[str] = set()
        self._found: dict[str, int] = {}  # from the index and not yet woken, with its `last_seq`
        self._failures: dict[str, int] = {}  # of the loads of each, in a row
        self._skipped: dict[str, tuple[int, float]] = {}  # its `last_seq`, and until when
        self._next_poll = self.after(0, Poll()) if polls else None  # None while one is under way

    def receive(self, message: SchedulerMessage) -> None:
        match message:
            case WakeAt(session_id, at):
                self._found.pop(session_id, None)
                self._set_timer(session_id, at)
            case _Alarm(session_id, at):
                self._ready_at(session_id, at)
            case Poll():
                self._poll()
            case _Polled(found):
                self._polled(found)
            case _Woken(session_id, error):
                self._woken(session_id, error)
            case Close():
                for timer in filter(None, (self._next_poll, *self._timers.values())):
                    timer.cancel()
                self.stop()
                return
            case _:
                assert_never(message)
        while len(self._waking) < AT_ONCE and (chosen := self._next_ready()):
            del self._ready[chosen]
            self._waking.add(chosen)
            self.spawn(self._wake(chosen), partial(_Woken, chosen))

    def crashed(self, error: CallboardError) -> None:
        """It stays, since stopping would end every timer, and makes up for the lost message."""
        if self.address.stopped:
            return
        self._waking.clear()
        self._found.clear()
        for session_id, timer in self._timers.items():
            # uvloop's timer has no `when` if it was due at once.
            if not hasattr(timer, "when") or timer.when() <= self.dispatcher.loop.time():
                self.address.tell(_Alarm(session_id, 0))
        if self._polls:
            self._poll_after(POLL)
        self._parent.tell(Crashed(error))  # the sessions that are loaded tell their times again

    def _next_ready(self) -> str | None:
        return next((each for each in self._ready if each not in self._waking), None)

    def _set_timer(self, session_id: str, at: float | None) -> None:
        if earlier := self._timers.pop(session_id, None):
            earlier.cancel()
        if at is not None:
            delay = min(at - time.time(), LONGEST_TIMER)
            self._timers[session_id] = self.after(delay, _Alarm(session_id, at))

    def _ready_at(self, session_id: str, at: float) -> None:
        if at > time.time():
            self._set_timer(session_id, at)
        else:
            self._set_timer(session_id, None)
            self._ready[session_id] = None

    def _poll_after(self, delay: float) -> None:
        if self._next_poll:
            self._next_poll.cancel()
        self._next_poll = self.after(delay, Poll())

    def _poll(self) -> None:
        if self._next_poll:
            self._next_poll.cancel()
            self._next_poll, now = None, self.dispatcher.loop.time()
            self._skipped = {key: each for key, each in self._skipped.items() if each[1] > now}
            excluding = {key: seq for key, (seq, _) in self._skipped.items()} | self._found
            room = max(2 * PAGE - len(self._ready), 0)
            until = time.time() + 2 * POLL
            self.spawn(self._sessions.due(until, excluding, min(room, PAGE)), _Polled)

    def _polled(self, found: Sequence[Due] | BaseException) -> None:
        if isinstance(found, BaseException):
            if not isinstance(found, CallboardError | asyncio.CancelledError):
                logger.error("Cannot look for unfinished sessions", exc_info=found)
            found = ()
        self._poll_after(SHORTEST_WAKE if len(found) == PAGE else POLL)
        for due in found:
            self._found[due.session_id] = due.last_seq
            self._ready_at(due.session_id, due.at)

    async def _wake(self, session_id: str) -> None:
        until = self.dispatcher.loop.time() + SHORTEST_WAKE
        try:
            await self._sessions.wake(session_id)
        except Exception as error:
            if (code := getattr(error, "code", None)) not in (*_PASSING, *_FINAL):
                level = logging.INFO if code == "session.blocked" else logging.WARNING
                logger.log(level, "Cannot carry on session %s: %s", session_id, describe(error))
            raise
        finally:
            await asyncio.sleep(until - self.dispatcher.loop.time())

    def _woken(self, session_id: str, error: BaseException | None) -> None:
        self._waking.discard(session_id)
        last_seq, code = self._found.pop(session_id, None), getattr(error, "code", None)
        failures = self._failures.pop(session_id, 0)
        if error is None or code in _FINAL:
            return
        if code in _PASSING:
            delay = POLL
        elif code == "session.blocked" and not getattr(error, "retryable", False):
            delay = SKIP
        else:
            self._failures[session_id] = failures + 1
            delay = backoff(failures + 1, FIRST_RETRY, LAST_RETRY)
        if last_seq is not None:
            self._skipped[session_id] = last_seq, self.dispatcher.loop.time() + delay
        elif session_id not in self._timers:
            self._set_timer(session_id, time.time() + delay)
