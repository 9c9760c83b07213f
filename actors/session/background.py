"""Makes a loaded session's background subagents do what its log says, and keeps their waits.

Each has at most one *run*, a child task that follows it. A run starts, gets a message or stops only
once the event that asks for that is durable. It ends in a report; or with none, if its subagent
only waits or the session is closing. The next run then reads the subagent's log again.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import Factory, define, frozen

from callboard.actors.faults import reported
from callboard.actors.mailbox import Actor, Nobody, Promise
from callboard.actors.session import messages as own
from callboard.actors.session.settings import LiveSettings
from callboard.actors.state import notices
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.subagents import Subagent
from callboard.actors.state.waits import Wait, id_of, kind_of, owner_of
from callboard.actors.turn.messages import Expire
from callboard.messages import commands, events
from callboard.messages.commands import Close, Recipient, Reply, SubagentNews
from callboard.messages.errors import CallboardError
from callboard.messages.events import Answered, Payload

_ORDERS = (events.SubagentAssigned, events.SubagentStopped, events.SubagentReported)


@define
class _Run:
    work: own.SubagentRun
    wiring: own.Wiring  # which it began with
    news: int  # its subagent's count then
    task: asyncio.Future[Any]  # if it is done, its report is on its way to the log


@frozen
class _Postponed:
    """A reply that is held back while a subagent is stopping."""

    _reply: Reply[Any]
    _hold: Callable[[Callable[[], None]], None]
    wanted = True

    def tell(self, value: object) -> None:
        self._hold(partial(self._reply.tell, value))

    def fail(self, error: BaseException) -> None:
        self._reply.fail(error)


@define
class Background:
    _session: Actor[own.SessionMessage]
    _state: SessionState
    _settings: LiveSettings
    _opened: own.Opened
    _kernel: Recipient[SubagentNews]
    _record: Callable[[Sequence[Payload]], None]
    _answer: Callable[[Recipient[Any], object], None]  # once all that is recorded is durable
    _runs: dict[str, _Run] = Factory(dict)
    _askers: dict[str, Recipient[Answered | None]] = Factory(dict)
    _after_stops: list[Callable[[], None]] = Factory(list)
    _timer: asyncio.TimerHandle | None = None
    _closed: Promise[None] | None = None
    _leave_at: float = math.inf  # on the loop's clock

    def begin(self) -> None:
        """The hooks that asked in an earlier load have ended with it."""
        if self._state.subagents.at_work:
            self._record([wait.unanswered() for wait in self._waits() if not wait.lasts])
            self._set_timer()
            self.look_again()

    def pass_on_dropped(self, payloads: Sequence[Payload]) -> None:
        """Call it before these are recorded. A report that leaves the queue is told later."""
        for payload in payloads:
            if isinstance(payload, events.PromptDropped):
                prompt = self._state.queued.get(payload.prompt_id)
                if prompt and notices.is_report(prompt):
                    self._kernel.tell(SubagentNews(events.SubagentUnheard(text=prompt.text)))

    def recorded(self, payloads: Sequence[Payload]) -> None:
        for payload in payloads:
            if isinstance(payload, events.SubagentReported):
                self._runs.pop(payload.session_id, None)
            if isinstance(payload, _ORDERS):
                self.look_again()

    def look_again(self) -> None:
        news = {key: child.news for key, child in self._state.subagents.at_work.items()}
        self._answer(_Call(partial(self._act, news)), None)

    def _act(self, durable_news: dict[str, int]) -> None:
        """One that has had news since is left for the look that follows that."""
        at_work = self._state.subagents.at_work
        for key, news in durable_news.items():
            if (child := at_work.get(key)) and child.news == news:
                self._drive(child)
        can_start = not (self._closed or self._settings.refusal)
        if not any(c.stopped_by and (can_start or c.id in self._runs) for c in at_work.values()):
            while self._after_stops:
                self._answer(_Call(self._after_stops.pop(0)), None)

    def _drive(self, child: Subagent) -> None:
        wiring = self._settings.wiring
        if (run := self._runs.get(child.id)) is None:
            if not (child.is_suspended or self._closed or self._settings.refusal):
                self._start(child, wiring)
        elif child.stopped_by:
            run.work.stop(is_leaving=False)
        elif not wiring.binds_as(run.wiring):
            run.work.stop(is_leaving=True)  # and start again, with fewer rights
            run.news = -1
        else:
            for prompt_id, text in child.prompts.items():
                run.work.add(prompt_id, text)

    def _start(self, child: Subagent, wiring: own.Wiring) -> None:
        assignment = own.Assignment(
            session_id=child.id,
            tool_name=child.tool_name,
            began_under=self._state.began_under[child.id],
            in_log=self._state.settings,
            prompts=dict(child.prompts),
            reported_seq=child.reported_seq,
            spent_seq=child.spent_seq,
            is_stopped=bool(child.stopped_by),
            granted=self._state.granted,
        )
        address = self._session.address
        work = wiring.subagent_run(
            self._opened, assignment, lambda news: address.tell(own.ForBackground(news))
        )
        task = self._session.spawn(
            work.report(), lambda report: own.ForBackground(own.RunEnded(child.id, report))
        )
        self._runs[child.id] = _Run(work, wiring, child.news, task)

    def receive(self, message: own.FromSubagent | own.RunEnded | Expire | Close) -> None:
        match message:
            case events.SubagentSpent():
                self._kernel.tell(SubagentNews(message))
            case commands.OpenWait():
                self._open(message)
            case commands.CloseWait(_, wait_id, answer):
                self._askers.pop(wait_id, None)
                wait = self._state.waits.get(wait_id)
                if wait and (answer is None or kind_of(answer) == wait.kind):
                    self._end(wait, answer)
            case own.RunEnded(session_id, report):
                self._run_ended(self._state.subagents[session_id], report)
            case Expire():
                for wait in self._waits():
                    if wait.deadline <= time.time():
                        self._end(wait, None)
                self._set_timer()
            case Close():
                for run in self._runs.values():
                    run.work.stop(is_leaving=True)

    def _run_ended(
        self, child: Subagent, report: events.SubagentReported | BaseException | None
    ) -> None:
        run = self._runs[child.id]
        if self._closed and isinstance(report, asyncio.CancelledError):  # the loop is ending
            report = None
        elif isinstance(report, BaseException):
            text = reported(f"The subagent {child.id}", report)
            report = events.SubagentReported(
                session_id=child.id, tool_use_ids=tuple(child.prompts), status="failed", text=text
            )
        waits = [wait for wait in self._waits() if wait.owner == child.id]
        for wait in waits:
            self._askers.pop(wait.id, None)
        ending = [wait.unanswered() for wait in waits if report or not wait.lasts]
        if report:
            self._record(ending)
            self._kernel.tell(SubagentNews(report))
        else:
            del self._runs[child.id]
            self._record(ending)
            if waits and child.news == run.news and not self._closed:
                self._record([events.SubagentSuspended(session_id=child.id)])
            self.look_again()
        self._check_closed()

    # Waits

    def takes(self, answer: Answered) -> bool:
        return bool(self._state.waits.answered_by(answer) and self._state.subagents.about(answer))

    def answer(self, reply: Reply[None], answer: Answered) -> None:
        wait = self._state.waits[id_of(answer)]
        try:
            grant = wait.grant(answer)
        except CallboardError as error:
            reply.fail(error)
            return
        if grant:
            self._kernel.tell(SubagentNews(grant))
        self._end(wait, answer)
        self._answer(reply, None)

    def _open(self, message: commands.OpenWait) -> None:
        wait_id = id_of(message.asked)
        child = self._state.subagents[owner_of(wait_id)]
        if answer := child.answers.get((wait_id, kind_of(message.asked))):
            self._answer(message.reply, None if answer.unanswered else answer)
            return
        self._askers[wait_id] = message.reply
        if wait_id not in self._state.waits:
            self._record([message.asked])
            self._set_timer()

    def _end(self, wait: Wait, answer: Answered | None) -> None:
        self._record([answer or wait.unanswered()])
        self._answer(self._askers.pop(wait.id, Nobody()), answer)
        self.look_again()

    def _waits(self) -> list[Wait]:
        at_work = self._state.subagents.at_work
        return [wait for wait in self._state.waits.values() if wait.owner in at_work]

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        first = min((wait.deadline for wait in self._waits()), default=math.inf)
        if first < math.inf and not self._closed:
            self._timer = self._session.after(first - time.time(), own.ForBackground(Expire()))

    # Stopping

    def after_stops(self, reply: Reply[Any]) -> Reply[Any]:
        """For the answer to a request that may stop a subagent: it waits until that has ended."""

        def hold(answer: Callable[[], None]) -> None:
            self._after_stops.append(answer)
            self.look_again()

        return _Postponed(reply, hold) if self._state.subagents else reply

    def close(self, drain: float) -> asyncio.Future[None]:
        """Let the runs go on for `drain` seconds at most. The result comes once all have ended."""
        self._closed = self._closed or Promise()
        self._leave_at = min(self._leave_at, self._session.dispatcher.loop.time() + drain)
        self._set_timer()
        if self._runs:
            self._session.after(drain, own.ForBackground(Close(Nobody())))
        self._check_closed()
        return self._closed.future

    @property
    def drain_left(self) -> float:
        return max(self._leave_at - self._session.dispatcher.loop.time(), 0)

    def _check_closed(self) -> None:
        """It goes by the tasks, since a crash of the Session may have taken a `RunEnded`."""
        if self._closed and all(run.task.done() for run in self._runs.values()):
            self._closed.tell(None)


@frozen
class _Call:
    action: Callable[[], None]

    def tell(self, _: object) -> None:
        self.action()
