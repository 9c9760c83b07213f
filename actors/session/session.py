"""Session: owns one log, its SessionState, and while it is loaded, the settings and subscribers.

It is the only appender to its log. Children send it `Record`, and `Acknowledge` when they must
know that their records are safe. No event, answer or outcome leaves it before it is durable.

    OPEN --Close, Unload or a failure--> DRAINING --> STOPPING --> FLUSHING --> UNLOCKING

Each closing phase waits for one thing: the kernel, the commands, the last write, and the lock.
After a failure it writes nothing more, and the next load repairs the log.

On a host that cannot run it, a Session is *blocked*. It logs prompts, answers and schedules, starts
no work, and leaves as soon as it can, so that a fit host can take it.
"""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, assert_never, get_args

from callboard.actors.mailbox import Actor, Dispatcher, Nobody, Promise
from callboard.actors.ports import Standing
from callboard.actors.process.process_table import ProcessTable
from callboard.actors.session import messages as own, titles
from callboard.actors.session.background import Background
from callboard.actors.session.commits import Commits
from callboard.actors.session.outbox import Outbox
from callboard.actors.session.performer import Performer
from callboard.actors.session.prompt_queue import PromptQueue
from callboard.actors.session.prompts import Prompts
from callboard.actors.session.rewinds import Rewinds
from callboard.actors.session.settings import LiveSettings
from callboard.actors.session.subscribers import Subscribers
from callboard.actors.session.trial import run_alone
from callboard.actors.session.wakes import Wakes
from callboard.actors.state import notices
from callboard.actors.turn.messages import Continue, Pause, Start, UseSetup
from callboard.actors.turn.turn_kernel import TurnKernel
from callboard.messages import commands, events, requests
from callboard.messages.codec import FORMAT
from callboard.messages.commands import Acknowledge, Close, Prompt, Recipient
from callboard.messages.errors import (
    CallboardError,
    describe,
    session_closed,
    session_moved,
)
from callboard.messages.events import SESSION_CLOSED, Payload

Phase = Enum("Phase", "OPEN DRAINING STOPPING FLUSHING UNLOCKING")
_WHILE_DRAINING = (  # a turn that is being drained can be watched, answered and stopped
    *(requests.GetStatus, requests.Interrupt, requests.Abort),
    *get_args(requests.Answer),
    *(commands.OpenWait, commands.AnswerWait, commands.CloseWait, own.ChangeSettings),
    *(requests.AddSchedule, requests.ListSchedules, requests.CancelSchedule),
    *(commands.Assign, requests.ListTasks, requests.StopTask),
)
_MENDING = (
    events.SessionReleased,
    events.SessionModel,
    events.SessionAgent,
    events.SubagentStopped,
    events.ToolCancelled,
    events.TurnEnded,
)


class Session(Actor[own.SessionMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        opened: own.Opened,
        loaded: own.Loaded,
        subscribers: Subscribers,
    ) -> None:
        super().__init__(dispatcher, Nobody())
        self._supervisor: Recipient[own.ToSupervisor]
        self._supervisor = opened.address
        self._id, self._state = loaded.state.session_id, loaded.state
        self._log, self._lease = loaded.opened.log, loaded.opened.lease
        self._free_slot = loaded.free_slot
        self._outbox = Outbox(self._id, loaded.last_seq)
        self._subscribers = subscribers
        self._commits = Commits(self, self._outbox, loaded)
        self._recovery = loaded.recovery
        self._wakes = Wakes(self._state, self._recovery)
        self._trial: asyncio.Future[None] | None = None  # it waits or runs as a suspect
        self._has_begun = False
        self._may_be_mended = False  # it is blocked, and what blocked it may have changed
        self._go_on: Continue | None = None  # for the turn that was found open, until it is sent

        self._phase = Phase.OPEN
        self._phase_work: asyncio.Future[Any] | None = None
        self._failure: CallboardError | None = None
        self._is_unloading = False
        self._hands_over = False  # another host is to carry its work on
        if self._lease:
            lost = commands.Crashed(session_moved(self._id))
            self._lease.on_loss(partial(self.address.tell, lost))

        starter, limits = loaded.wiring.starter(), loaded.wiring.limits
        self._processes = ProcessTable(dispatcher, self.address, starter, limits).address
        self._settings = LiveSettings(self, opened, loaded, self._processes)
        first = loaded.step_wiring.setup(opened, self._processes) if loaded.step_wiring else None
        self._kernel = TurnKernel(
            dispatcher,
            self.address,
            loaded.turn_state,
            first or self._settings.setup,
            self._settings.setup,
        ).address
        queued = (subscribers.prompts.get(k) or Prompt(p) for k, p in self._state.queued.items())
        self._queue = PromptQueue(dispatcher, self.address, self._kernel, queued).address
        self._rewinds = Rewinds(self._id, self, self._kernel, self._queue)
        shared: dict[str, Any] = {
            "session": self,
            "state": self._state,
            "settings": self._settings,
            "record": partial(self._record, None),
            "answer": self._answer,
        }
        self._background = Background(**shared, opened=opened, kernel=self._kernel)
        self._prompts = Prompts(
            **shared,
            subscribers=subscribers,
            outbox=self._outbox,
            store=loaded.store,
            queue=self._queue,
            stuck=loaded.stuck,
        )
        self._performer = Performer(
            **shared,
            prompts=self._prompts,
            rewinds=self._rewinds,
            background=self._background,
            queue=self._queue,
            kernel=self._kernel,
            processes=self._processes,
        )
        self.address.tell(own.Begin(loaded))

    def _begin(self, loaded: own.Loaded) -> None:
        """Close what the last writer left open, and only then let the kernel work."""
        self._subscribers.catch_up(loaded.missed, loaded.last_seq)
        for prompt_id in self._subscribers.awaited:
            self._prompts.look_up(prompt_id)
        for turn_id, payload in loaded.repairs:
            self._record(turn_id, [payload])
        if loaded.is_orphan or not self._settings.refusal:
            for prompt in (
                *self._state.owed_notices(),
                *self._wakes.firings(self._settings.wiring.limits),
            ):
                self._prompts.enqueue(Prompt(prompt))
        for prompt in self._state.queued.values():
            if loaded.is_orphan and prompt.source in ("parent", "task"):
                self._queue.tell(commands.Withdraw(prompt.prompt_id, "orphaned"))
        turn = loaded.turn_state.turn
        began_with = (
            self._subscribers.prompts.get(turn.prompt_ids[0]) if turn and turn.prompt_ids else None
        )
        if self._settings.refusal:  # the queue waits for a load that can do the work
            self._queue.tell(commands.Hold())
        elif self._state.restoring:
            self._rewinds.finish(self._state.restoring, self._settings.wiring.rewinder())
        self._subscribers.fail_unended(self._state, loaded.stuck)
        self._record(None, [], with_status=True)
        self._has_begun = True
        self._kernel.tell(Start(self._queue))
        if turn and not self._settings.refusal:
            self._continue_turn(began_with)
        self._background.begin()
        self._wakes.update()

    def _continue_turn(self, began_with: Prompt | None) -> None:
        self._go_on = Continue(began_with)
        if self._state.deaths.is_suspect and not self._settings.wiring.config.is_awaited:
            self._kernel.tell(Pause())
            alone = run_alone(
                self._recovery.one_suspect, partial(self.address.tell, own.Admitted())
            )
            self._trial = self.spawn(alone, partial(own.Finished, Nobody()))
        else:
            self._admit()

    def _admit(self) -> None:
        """The repairs count its host's death, so they must be durable before it can cause one."""
        if self._go_on:
            self._answer(self._kernel, self._go_on)
        self._go_on = None

    def _end_trial(self) -> None:
        if self._trial:
            self._trial.cancel()
        self._trial = None

    def receive(self, message: own.SessionMessage) -> None:
        match message:
            case commands.Publish():
                if not self._failure:
                    delta = self._outbox.stamp(message.turn_id, message.delta)
                    self._outbox.when_durable(self._subscribers.publish_delta, delta)
            case commands.Record(turn_id, payloads):
                self._record(turn_id, payloads)
                if self._state.subagents and not self._failure:
                    for notice in self._state.owed_reports():
                        self._prompts.enqueue(Prompt(notice))
                    self._background.recorded(payloads)
            case Acknowledge(reply, value):
                self._answer(reply, value)
            case own.Flush():
                self._commits.is_due = True
                self._flush()
            case own.Written():
                self._written(message)
            case _ if isinstance(message, own.Request):
                if self._takes(message):
                    self._serve(message)
                else:
                    message.reply.fail(copy.copy(self._failure) or session_closed(self._id))
            case commands.Dropped(reply, ids):
                dropped = [events.PromptDropped(prompt_id=i, reason="cleared") for i in ids]
                self._record(None, dropped, with_status=True)
                self._answer(reply, self._state.status())
            case commands.TaskEnded(event) if self._hands_over and event.reason == SESSION_CLOSED:
                pass  # the next owner finds it lost, and tells the model
            case commands.TaskEnded(event, tail):
                self._record(None, [event])
                shown = tail if self._settings.setup.shows_live_output else ""
                for notice in self._state.owed_notices(shown):
                    self._prompts.enqueue(Prompt(notice))
            case commands.TaskMatched():
                self._prompts.accept_matches(message)
            case commands.TaskCollected(task_id, number):
                self._queue.tell(commands.Withdraw(notices.prompt_id(task_id, number), "collected"))
            case own.Fetched(prompt_id, found):
                self._subscribers.settle_from(prompt_id, found)
            case own.Finished(_, asyncio.CancelledError()):
                message.reply.fail(copy.copy(self._failure) or session_closed(self._id))
            case own.Finished(_, BaseException() as error):
                message.reply.fail(error)
            case own.Finished(_, result):
                message.reply.tell(result)
            case own.Named():
                if names := titles.to_log(message, self._state.name):
                    self._record(None, names)
            case own.Changed(change):
                self._settings.apply(change, self._kernel)
            case own.ChangeLogged():
                self._supervisor.tell(own.Reconfigured(self._settings.wiring.config))
                self._background.look_again()
                self._answer(self._settings.end_change(), self._state.status())
            case own.ForBackground(news):
                self._background.receive(news)
            case own.UseWatchers(feeds):
                self._subscribers.watch(feeds)
            case own.Peek(reply):
                reply.tell(self._state.status_update().status)
            case own.Begin(loaded):
                self._begin(loaded)
            case own.Admitted():
                self._admit()
            case commands.EndSubagents(session_ids):
                self.spawn(
                    self._settings.wiring.end_subagents(session_ids),
                    partial(own.Finished, Nobody()),
                )
            case own.Unload(idle_for):
                self._unload(idle_for)
            case Close(_, drain, handover):
                self._prepare_close(handover)
                self._close(drain)
            case commands.Crashed(error):
                self.crashed(error)
            case own.PhaseEnded(result):
                self._next_phase(is_overdue=isinstance(result, asyncio.CancelledError))
            case _:
                assert_never(message)

    def _takes(self, request: own.Request) -> bool:
        if self._phase is Phase.DRAINING and not self._failure:
            return isinstance(getattr(request, "request", request), _WHILE_DRAINING)
        return self._phase is Phase.OPEN

    def _serve(self, request: own.Request) -> None:
        match request:
            case own.Perform(reply, asked, local):
                self._performer.carry_out(reply, asked, local)
            case own.Subscribe(reply, feed):
                if feed:
                    self._outbox.when_durable(self._subscribers.subscribe, feed)
                self._answer(reply, self._outbox.seq)
            case own.Wake(reply, own.Purpose.DUE) if self._settings.refusal:
                reply.fail(copy.copy(self._settings.refusal))
            case own.Wake(reply):
                for prompt in self._wakes.firings(self._settings.wiring.limits):
                    self._prompts.enqueue(Prompt(prompt))
                self._wakes.update(even_if_same=True)
                self._answer(reply, self._outbox.seq)
            case commands.AwaitOutcome(reply, prompt_id):
                self._prompts.await_outcome(reply, prompt_id)
            case commands.HasEnded(reply, prompt_id):
                self._answer(reply, self._state.has_ended(prompt_id))
            case commands.Assign(reply, assigned) if self._state.is_anothers(assigned.session_id):
                reply.fail(
                    CallboardError("subagent.refused", "That one is from before a change of agent.")
                )
            case (
                commands.OpenWait()
                | commands.AnswerWait()
                | commands.CloseWait()
                | commands.Assign()
            ):
                self._kernel.tell(request)
            case own.ChangeSettings():
                self._settings.change(request)
            case commands.AuthChecked():
                self._auth_checked(request)
            case _:
                assert_never(request)

    # The settings

    def _auth_checked(self, checked: commands.AuthChecked) -> None:
        if self._settings.has_auth_problem != bool(checked.problem):
            self._settings.has_auth_problem = bool(checked.problem)
            error = events.CommandOutput(level="error", message=checked.problem or "")
            self._record(None, [error] if checked.problem else [], with_status=True)
        self._kernel.tell(UseSetup(Acknowledge(checked.reply, None), self._settings.setup))

    # The log

    def _record(
        self, turn_id: str | None, payloads: Sequence[Payload], *, with_status: bool = False
    ) -> None:
        if self._failure:
            return
        if self._state.subagents:
            self._background.pass_on_dropped(payloads)
        batch = []
        if (found := self._state.settings.format) < FORMAT and any(p.durable for p in payloads):
            upgraded = events.LogUpgraded(format=FORMAT, upgraded_from=found)
            batch.append(self._outbox.stamp(None, upgraded))
        batch += [self._outbox.stamp(turn_id, payload) for payload in payloads]
        for event, _ in batch:
            if event.seq:
                with_status |= self._state.apply(event)
        if self._trial and (self._state.turn_only_waits or not self._state.deaths.is_suspect):
            self._end_trial()
            self._admit()  # it may not have had its go
        if (
            self._settings.refusal
            and self._has_begun
            and any(type(p) in _MENDING for p in payloads)
        ):
            self._may_be_mended = True
            self._supervisor.tell(own.Moved())
        if with_status and self._subscribers.wants_status:
            batch.append(self._outbox.stamp(None, self._state.status_update()))
        self._outbox.when_durable(self._subscribers.publish, batch)
        self._commits.in_a_while()

    def _answer(self, reply: Recipient[Any], value: object) -> None:
        if not self._failure:
            self._outbox.when_durable(reply.tell, value)
            self._commits.at_once()

    def _flush(self) -> None:
        if self._phase is not Phase.UNLOCKING:
            self._commits.flush(None if self._failure else self._standing)

    def _standing(self) -> Standing:
        self._wakes.update()
        return self._state.standing()

    def _written(self, written: own.Written) -> None:
        self._commits.write_ended()
        if self._lease and not self._lease.is_held:  # written or not, it is not ours to act on
            self.crashed(session_moved(self._id))
            return
        if written.error:
            text = (
                f"Cannot write the log of session {self._id} ({describe(written.error)}). "
                "It goes on by itself once that is mended."
            )
            self.crashed(CallboardError("log.write_failed", text, retryable=True))
            return
        self._outbox.committed(written.seq)
        self._flush()

    # Closing

    def crashed(self, error: CallboardError) -> None:
        if self.address.stopped:
            return
        self._failure = self._failure or error
        if self._lease and self._failure.code == "actor.crashed":  # it would crash the next host
            self._lease.park()
        self._supervisor.tell(own.Failing())
        self._kernel.tell(commands.Crashed(error))  # it may be waiting for a dead queue
        self._close(0)
        self._next_phase()  # the crash may have taken a `PhaseEnded`

    def _unload(self, idle_for: float) -> None:
        """Only what is logged counts as use, so polling for status keeps no session loaded."""
        if self._phase is not Phase.OPEN:
            return
        is_free = self._state.is_at_rest or self._settings.refusal
        is_held_up = self._state.waits and self._state.queued  # and so is a name that awaits output
        work = self._children.keys() - ({self._prompts.naming} if is_held_up else set())
        if (quiet_for := self._subscribers.quiet_for) < idle_for:
            self._supervisor.tell(own.Staying(quiet_for))
        elif self._may_be_mended or (
            is_free and not (self.address.is_asked or work or self._settings.changes)
        ):
            self._is_unloading = True
            self._close(0)
        else:
            self._supervisor.tell(own.Staying())

    def _prepare_close(self, is_handover: bool) -> None:
        """What a closing host leaves goes on elsewhere. What a caller closes is parked."""
        state = self._state
        if self._settings.refusal:
            return
        goes_on = self._recovery.is_carried(state) and not state.settings.parked
        is_awaited = self._settings.wiring.config.is_subagent or state.client_tools is not None
        self._hands_over = is_handover and (goes_on or is_awaited)
        if not is_handover and self._phase in (Phase.OPEN, Phase.DRAINING):
            if self._lease:
                self._lease.park()
            is_at_work = (state.turn_id or state.subagents.at_work) and not state.is_at_rest
            if goes_on and (state.queued or is_at_work):
                self._record(None, [state.parking(True)])

    def _close(self, drain: float) -> None:
        """While subagents are drained, the kernel stays, to keep their budgets and stop them."""
        subagents_left = self._background.close(drain)
        keeps_kernel = drain > 0 and not subagents_left.done()
        if self._phase is not Phase.OPEN:
            if not keeps_kernel:  # a shorter drain wins
                self._kernel.tell(Close(Nobody(), drain, self._hands_over))
        elif keeps_kernel:
            self._queue.tell(commands.Hold())
            self._enter(Phase.DRAINING, self._close_kernel_after(subagents_left))
        else:
            turn_left = self._kernel.ask(Close, drain, self._hands_over)
            both = asyncio.gather(turn_left, subagents_left, return_exceptions=True)
            self._enter(Phase.DRAINING, both)

    async def _close_kernel_after(self, subagents_left: Awaitable[None]) -> None:
        await subagents_left
        await self._kernel.ask(Close, self._background.drain_left, self._hands_over)

    def _enter(self, phase: Phase, work: Awaitable[Any]) -> None:
        self._phase = phase
        self._phase_work = self.spawn(work, own.PhaseEnded)

    def _next_phase(self, *, is_overdue: bool = False) -> None:
        """`is_overdue` means that the Guardian has given up waiting."""
        assert self._phase_work
        no_write_will_end = self._failure and self._phase is Phase.FLUSHING
        if not (self._phase_work.done() or no_write_will_end):
            return
        if self._phase is Phase.UNLOCKING:
            self._commits.write_ended()
            self._wakes.leave(stays_open=self._is_unloading)
            again = [own.Wake(Nobody(), own.Purpose.USE)] if self._may_be_mended else []
            self._supervisor.tell(own.Stopped(self._subscribers, self._failure, again))
            self.stop(self._failure or session_closed(self._id))
        elif self._phase is Phase.DRAINING and not is_overdue:
            self._enter(Phase.STOPPING, self._stop_children())
        elif self._phase is Phase.STOPPING and not (is_overdue or self._failure):
            flushed = Promise[None]()
            self.address.tell(Acknowledge(flushed, None))
            self._enter(Phase.FLUSHING, flushed.future)
        else:
            self._free_slot()
            self._enter(Phase.UNLOCKING, self._log.close())

    async def _stop_children(self) -> None:
        self._end_trial()
        with suppress(CallboardError):  # the table may be what crashed
            await self._processes.ask(Close, 0)
        if self._prompts.naming and self._prompts.naming.cancel():
            await asyncio.wait([self._prompts.naming], timeout=1)
        if self._rewinds.work and self._rewinds.work.cancel():
            await asyncio.wait([self._rewinds.work])  # it may be writing files
