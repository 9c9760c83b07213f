"""TurnKernel: owns the running turn, and the TurnState that it adds to.

A turn is a loop of steps. A step asks the model, runs the calls in its reply, and takes any steers.
The kernel starts each piece of work as a child, and goes on when the result comes back. Whatever
it decides, it records as an event and folds into its state, just as a resume folds the log. So a
turn that is loaded again is in the state that it was in.

    IDLE --Deliver--> MODEL --reply with calls--> TOOLS --last result--> STEERS
     ^               ^  | `------reply with none-------------------------^ ^ | |
     |               |  `--asked for, or window full--> COMPACTING --------' | |
     |               `-----------------steers, or results to answer----------' |
     `--------------------------------nothing left to answer-------------------'

A compaction that is asked for between turns goes from IDLE and back. The queue is held while one
runs or waits. An interrupt ends any phase, by way of STOPPING. It is postponed in STEERS and
STOPPING, which always end promptly.

A turn that is found open in the log is PAUSED until the Session says that this host may run it, and
so is one that is left open at a close. A paused turn takes answers and interrupts, and no more.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from enum import Enum
from functools import partial
from typing import Any, assert_never

from attrs import evolve

from callboard.actors.fallbacks import Choice
from callboard.actors.mailbox import Actor, Dispatcher, Nobody
from callboard.actors.ports import Setup
from callboard.actors.state import compaction, restoring, tool_gate
from callboard.actors.state.turn import Turn
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn import messages as own, model_call, summary, turn_limits
from callboard.actors.turn.assignments import AssignmentMessage, Assignments
from callboard.actors.turn.compactions import Compactions
from callboard.actors.turn.model_requests import CompactFirst, ModelRequests, TryAgain
from callboard.actors.turn.pending_input import PendingInput
from callboard.actors.turn.tool_runner import Halt, Halted, Ran, Run, ToolRunner
from callboard.actors.turn.turn_limits import TurnLimits
from callboard.messages import commands, events
from callboard.messages.checks import random_id
from callboard.messages.commands import (
    Acknowledge,
    Close,
    Crashed,
    Publish,
    Recipient,
    Record,
    Reply,
)
from callboard.messages.conversation import ModelReply, Part
from callboard.messages.errors import CallboardError, ErrorInfo, busy
from callboard.messages.events import Payload
from callboard.messages.values import Interrupted, OutcomeKind

Phase = Enum("Phase", "IDLE MODEL TOOLS STEERS COMPACTING STOPPING PAUSED")  # TOOLS includes waits
_LAUNCHING = (events.ToolStarted, events.ToolResumed)


class TurnKernel(Actor[own.KernelMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        session: Recipient[Record | Publish | Acknowledge[Any] | commands.EndSubagents | Crashed],
        state: TurnState,
        setup: Setup,
        next_setup: Setup,
    ) -> None:
        super().__init__(dispatcher, session)
        self._session = session
        self._queue: Recipient[own.ToQueue] = Nobody()
        self._runner = ToolRunner(dispatcher, self.address).address
        self._state = state
        self._setup, self._next_setup = setup, next_setup  # a step keeps the one that it began with
        self._phase = Phase.IDLE
        self._step_number = 0
        self._limits: TurnLimits | None = None
        self._validate: Callable[[str], object] | None = None  # the last turn's, for a retry
        self._requests = ModelRequests(state, self._record)
        self._compactions = Compactions(session, self._record)
        self._assignments = Assignments(state, session)
        self._input = PendingInput(
            state,
            session,
            self._record,
            self._decided,
            self._gate,
            partial(self.after, message=own.Expire()),
        )
        self._pending: asyncio.Future[Any] | asyncio.TimerHandle | None = None
        self._postponed: list[own.Control] = []
        self._interrupter: Reply[Interrupted] = Nobody()
        self._closers: list[Reply[None]] = []

    def receive(self, message: own.KernelMessage) -> None:
        match message:
            case _ if isinstance(message, own.Result):
                if self._is_current(message):
                    self._take_result(message)
            case commands.Deliver(prompts):
                self._deliver(prompts)
            case Ran(event) if event.durable and self._phase is Phase.TOOLS:
                self._decided([event])
                if isinstance(event, events.ToolSuspended):
                    self._gate([event.tool_use_id])  # an answer may have come meanwhile
                elif isinstance(event, events.SubagentStarted | events.SubagentSpent):
                    self._running.watch()
                    # Sync now: the next host must find the child, and an ancestor what it spent.
                    self._session.tell(Acknowledge(Nobody(), None))
            case Ran(events.ToolCancelled(tool_use_id=key)) if self._can_repeat_later(key):
                self._record(events.ToolSuspended(tool_use_id=key))
            case Ran(event):
                self._record(event)
            case Halted():
                self._stopped()
            case commands.OpenWait():
                self._input.open(message)
            case commands.CloseWait() if message.wait_id not in self._state.calls:
                self._input.close(message)
            case own.UseSetup(done, setup, model, is_own, changes):
                self._next_setup = setup
                self._record(*changes)
                self._requests.use(model, is_own)
                self._session.tell(done)
            case own.Start(queue):
                self._start(queue)
            case own.Pause():
                self._log_pause()
            case own.Continue(prompt):
                self._continue(prompt)
            case _ if isinstance(message, AssignmentMessage):
                self._assignments.receive(message, self._next_setup.settings)
                if self._limits and self._phase is Phase.TOOLS:
                    self._limits.watch()
            case Crashed(error):
                self.crashed(error)
            case _:
                self._postponed.append(message)
        while self._postponed and self._phase not in (Phase.STEERS, Phase.STOPPING):
            if self._closers and self._at_rest:
                break  # a late answer would set the turn going again
            self._handle_control(self._postponed.pop(0))
        if self._limits:
            self._limits.keep_time()
        if self._state.abandoned:
            self._end_abandoned()
        if self._closers and self._at_rest:
            for closer in self._closers:
                closer.tell(None)
            self.stop()
        elif self._compactions.wanted and self._phase is Phase.IDLE:
            self._step()

    def _handle_control(self, control: own.Control) -> None:
        match control:
            case commands.StopTurn():
                self._interrupt(control, self._assignments.interrupt(control))
            case commands.AnswerWait():
                self._log_pause()
                self._input.answer(control)
            case commands.CloseWait():
                self._input.close(control)
            case own.Expire():
                self._input.expire()
            case commands.StartCompaction():
                self._compactions.wanted.append(control)
            case own.GoBack(reply) if self._phase is not Phase.IDLE or self._compactions.wanted:
                reply.fail(busy("a compaction is running"))
            case own.GoBack(reply, rewound, wanted):
                self._record(restoring.going_back(rewound, self._state.transcript.messages, wanted))
                self._session.tell(Acknowledge(reply, None))
            case Close():
                self._close(control)
            case _:
                assert_never(control)

    def _is_current(self, result: own.Result) -> bool:
        return result.step == self._step_number

    def _take_result(self, result: own.Result) -> None:
        match result:
            case own.Streamed(_, parts):
                assert self._requests.reply
                self._record(*self._requests.reply.take(parts))
            case own.Proceed():
                self._continue_turn()
            case own.Replied(_, ModelReply() as reply):
                self._request_completed(reply)
            case own.Replied(_, error) | own.Resolved(_, BaseException() as error):
                assert isinstance(error, BaseException)
                self._request_failed(model_call.as_model_error(error))
            case own.Resolved(_, model):
                assert not isinstance(model, BaseException)
                if self._setup is self._next_setup:  # else it was found with outdated settings
                    self._requests.use(model, self._state.own_model)
                self._step()
            case own.RunCalls(_, call_ids):
                calls = (self._state.calls[call_id] for call_id in call_ids)
                runs = [(call.request, call.earlier) for call in calls]
                self._runner.tell(Run(runs, self._setup, self._context))
            case own.Screened(_, rulings):
                self._pending = None
                self._record(*tool_gate.screened(self._state.calls.values(), rulings))
                self._gate([*self._state.calls])
            case own.Summarised(_, ended):
                self._compacted(
                    summary.failed(ended) if isinstance(ended, BaseException) else ended
                )
            case _:
                assert_never(result)

    # The turn

    def _start(self, queue: Recipient[own.ToQueue]) -> None:
        self._queue = self._compactions.queue = queue
        self._assignments.stop_overspent(self._next_setup.settings)
        if self._state.turn:
            self._enter(Phase.PAUSED)
        else:
            queue.tell(commands.Demand())

    def _continue(self, prompt: commands.Prompt | None) -> None:
        if self._phase is not Phase.PAUSED or self._closers:
            return
        if self._turn.is_paused:  # a death counts only if the log shows the turn as running
            self._record(events.TurnResumed(seconds=self._turn.seconds))
            self._session.tell(Acknowledge(self.address, own.Continue(prompt)))
        else:
            self._limits = TurnLimits(self.address, self._state, self._setup, prompt)
            unstarted = [call.request for call in self._state.calls.values() if not call.runs]
            self._setup.toolbox.screen([], self._state.seen.files)
            self._begin_tools(self._setup.toolbox.screen_again(unstarted))

    def _log_pause(self) -> None:
        if self._phase is Phase.PAUSED and not self._turn.is_paused:
            seconds = self._limits.seconds if self._limits else self._turn.seconds
            cut = self._state.work_under_way() if self._setup.refusal else ()
            self._record(events.TurnPaused(seconds=round(seconds, 3), cut=cut))

    def _enter(self, phase: Phase) -> int:
        """Cancel what the last phase waited for, and return a new step number."""
        self._cancel_pending()
        self._phase = phase
        self._step_number += 1
        return self._step_number

    def _cancel_pending(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._pending = None

    def _deliver(self, prompts: tuple[commands.Prompt, ...]) -> None:
        entries = [prompt.entry() for prompt in prompts]
        if self._phase is Phase.IDLE:
            self._setup = self._next_setup
            started = events.TurnStarted(prompt_id=prompts[0].id)
            self._record(started, *entries, turn_id=random_id("turn"))
            if self._setup.warning:
                self._record(events.CommandOutput(level="warning", message=self._setup.warning))
            first = prompts[0]
            if first.queued.source == "retry":
                first = evolve(first, validate=first.validate or self._validate)
            self._validate = first.validate
            self._limits = TurnLimits(self.address, self._state, self._setup, first)
            self._session.tell(Acknowledge(self.address, own.Proceed(self._enter(Phase.MODEL))))
        else:
            self._record(*entries)
            self._continue_turn()

    def _take_steers(self) -> None:
        if self._running.is_exhausted:
            self._continue_turn()
        else:
            self._enter(Phase.STEERS)
            self._queue.tell(commands.TakeSteers())

    def _continue_turn(self) -> None:
        if self._turn.final == "end":
            self._record(self._running.review(self._setup.toolbox.specs))
        else:
            self._record(*self._running.review_calls())
        if self._turn.outcome == "done":
            self._end("done")
        else:
            self._step()

    def _step(self) -> None:
        """Do the next thing that takes the model: a compaction, or else a request."""
        self._setup = self._next_setup
        if self._limits:
            self._limits.settings = self._setup.settings
            if ending := self._limits.reason_to_end():
                self._end(*ending)
                return
        step = self._enter(Phase.MODEL)
        if refusal := turn_limits.session_refusal(self._state, self._setup):
            self._request_failed(refusal)
            return
        if (route := self._requests.route) is None:
            work = self._setup.resolve_model(self._state.model)
            self._pending = self.spawn(work, partial(own.Resolved, step))
            return
        route.tokens = self._state.transcript.tokens(self._setup.preamble_chars)
        gauge = self._state.gauge(route.model.info, self._setup.preamble_chars)
        reason = "manual" if self._compactions.wanted else self._turn.allowed(gauge.pressure)
        if reason and (plan := self._state.plan(gauge, reason)):
            self._compact(route.choice, plan)
        else:
            self._request(step, gauge.tokens)

    def _end(self, outcome: OutcomeKind, error: ErrorInfo | None = None) -> None:
        self._input.end_orphans()
        if error and error.code.startswith(("limit.turn_", "limit.session_")):
            self._assignments.stop_those_of(self._turn, error)
        self._record(self._running.end(outcome, error))
        self._ended(outcome)

    def _ended(self, outcome: OutcomeKind) -> None:
        self._session.tell(Acknowledge(Nobody(), None))  # its outcome is awaited: sync now
        self._enter(Phase.IDLE)
        self._limits = None
        self._assignments.stop_overspent(self._next_setup.settings)
        self._requests.turn_ended(has_failed=outcome == "failed")
        if not self._closers:
            self._queue.tell(commands.Demand())

    # The model

    def _request(self, step: int, tokens: int) -> None:
        work = self._requests.make(self._setup, tokens, partial(self._pass_on, step))
        self._pending = self.spawn(work, partial(own.Replied, step), self._context)

    def _pass_on(self, step: int, parts: Sequence[Part]) -> None:
        """The model calls this. More of an open block decides nothing, so it skips this mailbox."""
        reply = self._requests.reply if step == self._step_number else None
        if reply and (delta := reply.offer(parts)):
            self._session.tell(Publish(self._turn.id, delta))
        else:
            self.address.tell(own.Streamed(step, parts))

    def _request_completed(self, reply: ModelReply) -> None:
        if error := self._requests.completed(reply, self._setup):
            self._request_failed(error)
            return
        if self._state.calls:
            self._running.calls_begin()
        calls = [call.request for call in self._state.calls.values()]
        self._begin_tools(
            self._context.run(self._setup.toolbox.screen, calls, self._state.seen.files)
        )

    def _request_failed(self, error: CallboardError) -> None:
        if self._state.turn is None:  # there is no model to compact with
            self._compactions.refuse(error)
            self._enter(Phase.IDLE)
            if self._compactions.wanted:
                self._step()
            return
        match self._requests.failed(error, self._setup):
            case TryAgain(delay):
                self._pending = self.after(delay, own.Proceed(self._enter(Phase.MODEL)))
            case CompactFirst(choice, plan):
                self._compact(choice, plan)
            case CallboardError() as final:
                self._end("failed", ErrorInfo.of(final))

    def _compact(self, choice: Choice, plan: compaction.Plan) -> None:
        work = self._compactions.begin(choice, plan, self._setup)
        then = partial(own.Summarised, self._enter(Phase.COMPACTING))
        self._pending = self.spawn(work, then, self._context)

    def _compacted(self, ended: events.CompactionEnded) -> None:
        reason = self._state.compacting
        self._compactions.end(ended)
        if self._state.turn is None:
            self._enter(Phase.IDLE)
        elif ended.error and reason == "overflow":
            self._end("failed", ended.error)
        else:
            self._take_steers()

    # Tools

    def _begin_tools(self, screening: Awaitable[Sequence[events.ToolScreened]] | None) -> None:
        step = self._enter(Phase.TOOLS)
        if screening:
            self._pending = self.spawn(screening, partial(own.Screened, step), self._context)
        else:
            self._gate([*self._state.calls])

    def _gate(self, call_ids: Sequence[str]) -> None:
        if self._phase is Phase.TOOLS and not self._pending:  # else the hooks are still at work
            state, toolbox, limits = self._state, self._setup.toolbox, self._setup.settings.limits
            calls = (state.calls[key] for key in call_ids)
            self._decided([tool_gate.gate(call, state, toolbox, limits) for call in calls])
            self._input.set_timer()

    def _decided(self, decisions: Sequence[Payload | None]) -> None:
        """Record what was decided for some calls, and launch those that it starts."""
        self._record(*filter(None, decisions))
        if started := [d.tool_use_id for d in decisions if isinstance(d, _LAUNCHING)]:
            self._launch_when_durable(started)
        if not self._state.calls and self._phase is Phase.TOOLS:
            self._input.end_orphans()
            self._take_steers()

    def _end_abandoned(self) -> None:
        """Each reads this log to learn that its call has ended, so that must be durable first."""
        ending = commands.EndSubagents(tuple(self._state.abandoned))
        self._state.abandoned.clear()
        self._session.tell(Acknowledge(self._session, ending))

    def _launch_when_durable(self, call_ids: Sequence[str]) -> None:
        self._session.tell(Acknowledge(self.address, own.RunCalls(self._step_number, call_ids)))

    # Stopping

    def _interrupt(self, message: commands.StopTurn, stops_subagents: bool = False) -> None:
        turn = self._state.turn
        targets = (None, *(turn.prompt_ids[:1] if turn else ()))
        if not (turn or self._compactions.wanted) or message.prompt_id not in targets:
            self._session.tell(Acknowledge(message.reply, Interrupted(interrupted=stops_subagents)))
            return
        if self._phase is Phase.PAUSED:
            self._record(self._state.interruption(message.limit))
            for turn_id, payload in self._state.recovery(abandon=True):
                self._record(payload, turn_id=turn_id)
            self._ended("interrupted")
            self._session.tell(Acknowledge(message.reply, Interrupted(interrupted=True)))
            return
        self._interrupter = message.reply
        if turn:
            reply, why = self._requests.reply, self._state.interruption(message.limit)
            self._record(*(reply.settle() if reply else ()), why)
        self._stop_work()

    def _close(self, message: Close) -> None:
        self._closers.append(message.reply)
        if self._at_rest:
            if not (self._setup.refusal or self._state.is_at_rest):
                self._log_pause()
            return
        if message.drain > 0:
            self.after(message.drain, Close(Nobody(), 0, message.handover))
        elif message.handover or self._state.awaits_user:
            self._stop_work()
        else:
            self._interrupt(commands.StopTurn(Nobody()))

    def _stop_work(self) -> None:
        self._enter(Phase.STOPPING)
        self._runner.tell(Halt(is_leaving=not (self._state.turn and self._turn.outcome)))

    def _can_repeat_later(self, call_id: str) -> bool:
        return not self._turn.outcome and self._state.calls[call_id].can_repeat

    def _stopped(self) -> None:
        """Close what is open. Unless the turn was interrupted, it and its waits stay open."""
        turn = self._state.turn
        ending = turn and turn.outcome
        self._record(*tool_gate.stopped(self._state, is_ending=bool(ending)))
        self._input.end_orphans()
        self._requests.stopped("cancelled" if ending else "handover")
        self._compactions.interrupt()
        if ending:
            self._end(ending, self._turn.limit)
        else:
            self._enter(Phase.PAUSED if turn else Phase.IDLE)
            self._log_pause()
        self._session.tell(Acknowledge(self._interrupter, Interrupted(interrupted=True)))
        self._interrupter = Nobody()

    def stop(self, error: CallboardError | None = None) -> None:
        super().stop(error)
        self._cancel_pending()
        self._input.cancel_timer()
        self._runner.tell(Halt(is_leaving=True))  # the next load decides what becomes of each call
        if self._limits and error:
            self._limits.end("failed", ErrorInfo.of(error))
        elif self._limits:
            self._limits.close()

    # State

    def _record(self, *payloads: Payload, turn_id: str | None = None) -> None:
        if payloads:
            turn_id = turn_id or (self._turn.id if self._state.turn else None)
            for payload in payloads:
                if payload.durable:
                    self._state.apply(turn_id, payload)
            self._session.tell(Record(turn_id, payloads))

    @property
    def _turn(self) -> Turn:
        assert self._state.turn
        return self._state.turn

    @property
    def _running(self) -> TurnLimits:
        assert self._limits
        return self._limits

    @property
    def _context(self) -> Context:
        return self._limits.context if self._limits else Context()

    @property
    def _at_rest(self) -> bool:
        is_waiting = self._phase is Phase.TOOLS and self._state.is_at_rest
        return is_waiting or self._phase in (Phase.IDLE, Phase.PAUSED)
