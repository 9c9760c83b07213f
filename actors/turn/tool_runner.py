"""ToolRunner: owns the tool calls that are running.

Each call that it is given ends in exactly one `Ran` that ends or suspends it. `Halt` cancels them
all, and is answered with `Halted` within a deadline, whatever the tools do.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from typing import assert_never

from attrs import define, frozen

from callboard.actors.faults import reported
from callboard.actors.mailbox import Actor, Dispatcher
from callboard.actors.ports import LEAVING, Earlier, Setup, Suspend
from callboard.actors.state.screen import drawn
from callboard.actors.state.transcript import MAY_HAVE_RUN
from callboard.messages import events
from callboard.messages.commands import Crashed, Recipient

HALT_DEADLINE = 3.0  # seconds that cancelled tools get to wind down
MAX_STREAMED_CHARS = 1_000_000  # so that a flood cannot fill every subscriber's buffer
_TAIL_CHARS = 2_000


@frozen
class Run:
    calls: Sequence[tuple[events.ToolRequested, Earlier]]
    setup: Setup
    context: Context


@frozen
class Halt:
    is_leaving: bool = False  # the turn stays open, for a later load


@frozen
class Ran:
    event: events.Payload


@frozen
class Halted:
    pass


@frozen
class _Progressed:
    call_id: str
    news: str | events.Payload


@frozen
class _Returned:
    call_id: str
    result: events.ToolCompleted | BaseException


@frozen
class _GiveUp:
    call_ids: Sequence[str]


@define
class _Running:
    child: asyncio.Future[events.ToolCompleted]
    is_shown: bool  # whether its live output is published
    streamed: int = 0
    tail: str = ""


RunnerMessage = Run | Halt | _Progressed | _Returned | _GiveUp


class ToolRunner(Actor[RunnerMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        kernel: Recipient[Ran | Halted | Crashed],
    ) -> None:
        super().__init__(dispatcher, kernel)
        self._kernel = kernel
        self._running: dict[str, _Running] = {}
        self._deadline: asyncio.TimerHandle | None = None  # set while halting

    def receive(self, message: RunnerMessage) -> None:
        match message:
            case Run(calls, setup, context):
                for call, earlier in calls:
                    self._start(call, earlier, setup, context)
            case _Progressed(call_id, _) | _Returned(call_id, _) if call_id not in self._running:
                pass  # it was given up on
            case _Progressed(call_id, news):
                if not isinstance(news, str):
                    self._kernel.tell(Ran(news))
                elif self._running[call_id].is_shown:
                    self._progressed(call_id, news)
            case _Returned(call_id, result):
                self._end(call_id, result)
            case Halt(is_leaving):
                for running in self._running.values():
                    running.child.cancel(LEAVING if is_leaving else None)
                self._deadline = self.after(HALT_DEADLINE, _GiveUp(list(self._running)))
            case _GiveUp(call_ids):
                for call_id in [c for c in call_ids if c in self._running]:
                    self._end(call_id, asyncio.CancelledError())
            case _:
                assert_never(message)
        if self._deadline and not self._running:
            self._deadline.cancel()
            self._deadline = None
            self._kernel.tell(Halted())

    def _start(
        self, call: events.ToolRequested, earlier: Earlier, setup: Setup, context: Context
    ) -> None:
        call_id = call.tool_use_id
        work = setup.toolbox.call(
            call, lambda news: self.address.tell(_Progressed(call_id, news)), earlier
        )
        child = self.spawn(work, partial(_Returned, call_id), context)
        self._running[call_id] = _Running(child, setup.shows_live_output)

    def _progressed(self, call_id: str, text: str) -> None:
        running = self._running[call_id]
        offset, room = running.streamed, MAX_STREAMED_CHARS - running.streamed
        running.streamed += len(text)
        running.tail = (running.tail + text[-_TAIL_CHARS:])[-_TAIL_CHARS:]
        if room >= 0:
            text = text[:room] + "\n[live output ends here]\n" if len(text) > room else text
            self._kernel.tell(Ran(events.ToolDelta(tool_use_id=call_id, text=text, offset=offset)))

    def _end(self, call_id: str, result: events.ToolCompleted | BaseException) -> None:
        tail = self._running.pop(call_id).tail
        event: events.Payload
        if not isinstance(result, BaseException):
            event = result
        elif isinstance(result, Suspend):
            event = events.ToolSuspended(tool_use_id=call_id)
        elif self._deadline:
            text = f"{MAY_HAVE_RUN} Its last output:\n{drawn(tail)}" if tail else MAY_HAVE_RUN
            event = events.ToolCancelled(tool_use_id=call_id, reason="interrupted", model_text=text)
        else:
            text = reported("The tool", result)
            event = events.ToolCompleted(tool_use_id=call_id, output=text, stop_reason="failed")
        self._kernel.tell(Ran(event))
