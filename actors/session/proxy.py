"""Proxy: stands in for a Session that another host has loaded, or that is only being read.

It folds the log for itself, so it answers reads and feeds subscribers as a Session would. It
sends the owner only what changes the session. Events come from the owner, with their deltas. Those
that do not are read from the store, so none is missed, and a read first waits for all that was
logged before it. With no owner, a change makes it leave, so that this host loads the session.
"""

from __future__ import annotations

import asyncio
import copy
import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from attrs import frozen

from callboard.actors.feed import Feed, Weighed
from callboard.actors.mailbox import Actor, Dispatcher, Nobody
from callboard.actors.ports import next_page
from callboard.actors.session import messages as own
from callboard.actors.session.outbox import weighed
from callboard.actors.session.subscribers import Subscribers, is_listening
from callboard.messages import commands, requests
from callboard.messages.commands import Close, Crashed, Recipient
from callboard.messages.errors import CallboardError, session_moved
from callboard.messages.events import Event

GRACE = 0.25  # seconds for the owner's own events to come: a read would miss their deltas


@frozen
class _Answered:
    number: int
    answer: Any


@frozen
class _Overdue:
    until: int


@frozen
class _WasRead:
    until: int
    page: list[Event] | BaseException


_News = own.Heard | own.Behind | own.OwnerLeft
ProxyMessage = own.SessionMessage | _News | _Answered | _Overdue | _WasRead


class Proxy(Actor[ProxyMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        supervisor: Recipient[own.ToSupervisor | Close],
        followed: own.Followed,
        subscribers: Subscribers,
    ) -> None:
        super().__init__(dispatcher, Nobody())
        self._supervisor = supervisor
        self._owner, self._store, self._config = followed.owner, followed.store, followed.config
        self._id, self._state = followed.state.session_id, followed.state
        self._forwards = followed.forwards
        self._stuck = None if self._owner.exists else followed.stuck
        self._scheduler = followed.recovery.scheduler
        self._takes_up = followed.config.is_in_use and not followed.recovery.is_carried(self._state)
        self._subscribers = subscribers
        self._requests: dict[int, own.Request] = {}  # unanswered, by number
        self._reads: dict[int, int] = {}  # the `seq` that each read among those waits for
        self._numbers = itertools.count()
        self._early: deque[tuple[int, Weighed]] = deque()  # what came ahead of a gap
        self._wanted = followed.last_seq
        self._missed = 0  # what the owner has not sent up to here is read from the store
        self._reading: asyncio.Future[list[Event]] | None = None
        self._grace: asyncio.TimerHandle | None = None
        self._is_asked_for = False  # it is parked, and its owner may be a host that only looks
        self._must_leave = self._following = False
        self._crash: CallboardError | None = None
        subscribers.watch(())  # the owner's host reports it, and a second report would count twice
        subscribers.catch_up(followed.missed, followed.last_seq)
        for prompt_id in subscribers.awaited:
            self._look_up(prompt_id)
        subscribers.fail_unended(self._state, self._stuck)
        self._owner.report_to(self.address)
        self._follow(subscribers.has_listeners)
        if followed.missed.events:
            self._take_up_work()

    def receive(self, message: ProxyMessage) -> None:
        match message:
            case own.Heard(events, after):
                self._early.extend(events)
                self._missed = max(self._missed, after)
            case own.Behind(seq):
                asking = any(map(_wants_events, self._requests.values()))
                self._follow(asking or self._subscribers.has_listeners)
                self._wanted = max(self._wanted, seq if self._following else 0)
            case _Answered(number, answer):
                self._answered(number, answer)
            case _Overdue(until):
                self._grace, self._missed = None, max(self._missed, until)
            case _WasRead(until, found):
                self._was_read(until, found)
            case own.Fetched(prompt_id, ending):
                self._subscribers.settle_from(prompt_id, ending)
            case own.OwnerLeft(closed):
                self._must_leave = True
                if self._is_asked_for and not closed:
                    self._requests[next(self._numbers)] = own.Wake(Nobody(), own.Purpose.USE)
                self._supervisor.tell(Close(Nobody()) if closed else own.Moved())
            case own.Unload(idle_for):
                self._unload(idle_for)
            case Close():
                self._leave(None)
            case Crashed(error):
                self.crashed(error)
            case own.UseWatchers():
                pass
            case commands.AuthChecked(reply):
                reply.tell(None)  # that is for the owner's keys to say
            case own.Finished(_, BaseException() as error):
                message.reply.fail(error)
            case own.Finished(_, result):
                message.reply.tell(result)
            case _ if isinstance(message, own.Request) and self._needs_a_session(message):
                self._requests[next(self._numbers)] = message
                self._must_leave = True
                self._supervisor.tell(own.Moved())
            case (
                commands.OpenWait(reply)
                | commands.AnswerWait(reply)
                | commands.CloseWait(reply)
                | commands.Assign(reply)
                | own.ChangeSettings(reply)
            ):
                reply.fail(session_moved(self._id))  # from work that this host has lost
            case _:
                assert isinstance(message, own.Request)
                self._send(message)
        if not self.address.stopped:
            self._advance()

    def _needs_a_session(self, request: own.Request) -> bool:
        return not self._forwards and own.purpose_of(request) > own.Purpose.READ

    def _take_up_work(self) -> None:
        """Another process has left work, as by an answer, that no host would find by itself."""
        is_ours = self._takes_up and not (self._owner.exists or self._state.blocked)
        if is_ours and self._state.standing().is_busy:
            self._scheduler.tell(commands.WakeAt(self._id, 0))

    def _follow(self, wanted: bool) -> None:
        """Get the owner's events only while somebody here listens."""
        self._following = wanted
        self._owner.follow(wanted)

    def _send(self, request: own.Request) -> None:
        if _wants_events(request):
            self._follow(True)
        number = next(self._numbers)
        self._requests[number] = request
        change = self._change_in(request)
        work = self._owner.ask(change) if change else self._owner.latest()
        self.spawn(work, partial(_Answered, number))

    def _change_in(self, request: own.Request) -> requests.SessionRequest[Any] | None:
        """What to send to the owner. None for a read that this host can answer from the log."""
        if not isinstance(request, own.Perform) or isinstance(request.request, requests.LogRequest):
            return None
        return request.request if self._forwards else None

    def _answered(self, number: int, answer: Any) -> None:
        if isinstance(answer, CallboardError) and self._is_for_next_owner(answer):
            return
        if isinstance(answer, BaseException):
            self._requests.pop(number).reply.fail(answer)
        elif self._change_in(self._requests[number]) is None:
            self._reads[number] = answer
            self._wanted = max(self._wanted, answer)
        else:
            request = self._requests.pop(number)
            match request:
                case own.Perform(_, requests.QueuePrompt(), local):
                    self._subscribers.wait(answer.id, local.watcher)
                    if answer.stuck:
                        self._subscribers.fail_waiters(answer.id, answer.stuck.exception())
                    if answer.seq <= self._subscribers.seq:
                        self._look_up(answer.id)
                case own.Perform(_, requests.Restrict()):
                    self._supervisor.tell(own.Reconfigured(self._config.restricted()))
            request.reply.tell(answer)

    def _is_for_next_owner(self, error: CallboardError) -> bool:
        """An owner that cannot run the session soon lets go of it."""
        if error.code == "agent.not_found":
            return error.retryable
        is_ours_to_run = error.code == "session.blocked" and not self._state.blocked
        return is_ours_to_run or error.code == "session.moved"

    def _advance(self) -> None:
        if self._early:
            self._publish(self._next_in_order())
        for number in [t for t, seq in self._reads.items() if seq <= self._subscribers.seq]:
            del self._reads[number]
            self._answer(self._requests.pop(number))
        seq = self._subscribers.seq
        until = self._early[0][0] if self._early else self._missed
        if until > seq and not self._reading:
            reading = self._store.read(next_page(self._id, seq, until))
            self._reading = self.spawn(reading, partial(_WasRead, until))
        if self._wanted > max(seq, self._missed) and not self._grace:
            is_sent = self._following and self._owner.exists
            self._grace = self.after(GRACE if is_sent else 0, _Overdue(self._wanted))

    def _next_in_order(self) -> Iterator[Weighed]:
        """Take from `_early` as far as the first gap, and drop what the log has overtaken."""
        seq = self._subscribers.seq
        while self._early and self._early[0][0] <= seq:
            after, item = self._early.popleft()
            if after == seq:
                seq = item[0].seq or seq
                yield item

    def _was_read(self, until: int, page: list[Event] | BaseException) -> None:
        self._reading = None
        if isinstance(page, BaseException):  # the owner's next sign sets off another read
            self._wanted = self._missed = self._subscribers.seq
            self._early.clear()
            while self._reads:
                self._requests.pop(self._reads.popitem()[0]).reply.fail(copy.copy(page))
            return
        self._publish(weighed(each) for each in page if (each.seq or 0) > self._subscribers.seq)
        if not page:  # any that are left are of types that this release does not know
            self._subscribers.seq = max(self._subscribers.seq, until)
        self._take_up_work()

    def _publish(self, items: Iterable[Weighed]) -> None:
        batch, wants_status = [], self._subscribers.wants_status
        for item in items:
            batch.append(item)
            if item[0].seq and self._state.apply(item[0]) and wants_status:
                update, now = self._state.status_update(), time.time()
                event = Event(session_id=self._id, seq=None, ts=now, turn_id=None, payload=update)
                batch.append(weighed(event))
        self._subscribers.publish(batch)

    def _answer(self, read: own.Request) -> None:
        match read:
            case own.Subscribe(reply, feed):
                if feed:
                    self._subscribers.subscribe(feed)
                reply.tell(self._subscribers.seq)
            case own.Perform(_, requests.LogRequest() as query):
                read.reply.tell(self._state.answer(query))
            case own.Perform(_, requests.ReadOutput() as wanted):
                if wanted.task_id in self._state.tasks:
                    self.spawn(self._config.read_output(wanted), partial(own.Finished, read.reply))
                else:
                    read.reply.tell("")
            case own.Wake(reply, purpose):
                if purpose >= own.Purpose.USE and self._state.settings.parked:
                    self._is_asked_for = not self._state.blocked
                reply.tell(self._subscribers.seq)
            case commands.HasEnded(reply, prompt_id):
                reply.tell(self._state.has_ended(prompt_id))
            case commands.AwaitOutcome(reply, prompt_id):
                self._subscribers.wait(prompt_id, reply)
                self._subscribers.fail_unended(self._state, self._stuck)
                self._look_up(prompt_id)

    def _look_up(self, prompt_id: str) -> None:
        if page := self._subscribers.ending_to_fetch(prompt_id, self._state):
            self.spawn(self._store.read(page), partial(own.Fetched, prompt_id))

    def _unload(self, idle_for: float) -> None:
        is_used = self._requests or self._subscribers.has_listeners
        if self._must_leave:
            self._leave(self._crash or (session_moved(self._id) if is_used else None))
        elif (quiet_for := self._subscribers.quiet_for) < idle_for:
            self._supervisor.tell(own.Staying(quiet_for))
        elif is_used:
            self._supervisor.tell(own.Staying())
        else:
            self._leave(None)

    def crashed(self, error: CallboardError) -> None:
        """Leave as for a move, since requests may be on their way here."""
        if not self.address.stopped:
            self._must_leave, self._crash = True, error
            self._supervisor.tell(own.Failing())

    def _leave(self, failure: CallboardError | None) -> None:
        self._supervisor.tell(
            own.Stopped(self._subscribers, failure, list(self._requests.values()))
        )
        self.stop()
        self._owner.close()


def _wants_events(request: own.Request) -> bool:
    match request:
        case own.Subscribe(feed=Feed()) | commands.AwaitOutcome():
            return True
    return isinstance(request, own.Perform) and is_listening(request.local.watcher)
