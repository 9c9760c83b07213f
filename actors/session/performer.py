"""Does each request of the request table for a loaded session, or passes it to a part that can."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from attrs import define

from callboard.actors.mailbox import Actor, Address, Nobody
from callboard.actors.process.process_table import TableMessage
from callboard.actors.session import messages as own
from callboard.actors.session.background import Background
from callboard.actors.session.prompt_queue import QueueMessage
from callboard.actors.session.prompts import Prompts
from callboard.actors.session.rewinds import Rewinds
from callboard.actors.session.settings import LiveSettings
from callboard.actors.state.session_state import SessionState
from callboard.actors.turn.messages import KernelMessage
from callboard.messages import commands, events, requests
from callboard.messages.commands import Recipient, Reply
from callboard.messages.errors import (
    CallboardError,
    busy,
)
from callboard.messages.events import Payload
from callboard.messages.values import Schedule

_ASKING = (requests.QueuePrompt, requests.ReleaseSession, *get_args(requests.Answer))


@define(kw_only=True)
class Performer:
    _session: Actor[own.SessionMessage]
    _state: SessionState
    _settings: LiveSettings
    _prompts: Prompts
    _rewinds: Rewinds
    _background: Background
    _queue: Address[QueueMessage]
    _kernel: Address[KernelMessage]
    _processes: Address[TableMessage]
    _record: Callable[[Sequence[Payload]], None]
    _answer: Callable[[Recipient[Any], object], None]  # once all that is recorded is durable

    def carry_out(self, reply: Reply[Any], request: object, local: own.Local) -> None:
        if self._settings.refusal and self._state.settings.parked and isinstance(request, _ASKING):
            # A host that can run it does this when it loads it.
            self._record([self._state.parking(False)])
        match request:
            case requests.QueuePrompt():
                self._prompts.accept(reply, request, local)
            case requests.LogRequest():
                self._answer(reply, self._state.answer(request))
            case requests.Interrupt(prompt_id=prompt_id):
                self._prompts.interrupt(self._background.after_stops(reply), prompt_id)
            case requests.ClearQueue():
                self._prompts.clear(reply)
            case requests.Abort():
                self._prompts.clear(Nobody())
                self._queue.tell(commands.StopTurn(self._background.after_stops(reply)))
            case (
                requests.Compact() | requests.RewindSession(files=True) | requests.PreviewRewind()
            ) if self._settings.refusal:
                reply.fail(copy.copy(self._settings.refusal))
            case requests.Compact(instructions=instructions):
                self._queue.tell(commands.Hold())
                self._queue.tell(commands.StartCompaction(reply, instructions))
            case requests.RewindSession() if why := self._state.work_in_hand:
                reply.fail(busy(why))
            case requests.RewindSession():
                self._rewinds.start(reply, request, self._settings.wiring.rewinder())
            case requests.PreviewRewind(turn_id=turn_id):
                preview = self._settings.wiring.rewinder().preview(turn_id)
                self._session.spawn(preview, partial(own.Finished, reply))
            case _ if isinstance(request, requests.Answer):
                if self._background.takes(answer := request.event()):
                    self._background.answer(reply, answer)
                else:
                    self._kernel.tell(commands.AnswerWait(reply, answer))
            case requests.SetModel(model=name):
                self._settings.change(own.ChangeSettings(reply, {"model": local.model or name}))
            case requests.SetAgent(agent=name):
                self._settings.change(own.ChangeSettings(reply, {"agent": name}))
            case requests.ReleaseSession():
                self._record([events.SessionReleased()] if self._state.quarantine else [])
                self._answer(reply, self._state.status())
            case requests.AddSchedule():
                self._add_schedule(reply, request)
            case requests.CancelSchedule(schedule_id=key):
                is_active = key in self._state.schedules.active
                self._record([events.ScheduleCancelled(schedule_id=key)] if is_active else [])
                self._answer(reply, is_active)
            case requests.Restrict():
                self._settings.change(own.ChangeSettings(reply, {"for_tenant": True}))
            case requests.SetClientTools(tools=tools):
                self._settings.change(own.ChangeSettings(reply, {"client_tools": list(tools)}))
            case requests.SetName(name=name):
                self._record([events.SessionName(name=name)])
                self._answer(reply, self._state.status())
            case requests.Say(text=text):
                self._record([events.CommandOutput(level="info", message=text)])
                self._answer(reply, None)
            case requests.ReadOutput(task_id=task_id) if task_id in self._state.tasks:
                self._session.spawn(
                    self._settings.wiring.config.read_output(request), partial(own.Finished, reply)
                )
            case requests.ReadOutput():
                self._answer(reply, "")
            case requests.StopTask(task_id=key, reason=reason) if key in self._state.subagents:
                stopped = self._background.after_stops(reply)
                self._kernel.tell(commands.StopSubagent(stopped, key, reason or "the host"))
            case requests.StopTask(task_id=task_id, reason=reason):
                self._processes.tell(commands.StopProcess(reply, task_id, reason or "the host"))
            case _:
                reply.fail(NotImplementedError(f"Session cannot do {type(request).__name__}"))

    def _add_schedule(self, reply: Reply[Schedule], request: requests.AddSchedule) -> None:
        schedules, key = self._state.schedules, request.schedule_id
        assert key
        if key not in schedules.used_ids:
            try:
                created = schedules.creation(
                    key, request, self._settings.wiring.limits, time.time()
                )
            except CallboardError as error:
                reply.fail(error)
                return
            self._record([created])
        self._answer(reply, schedules.shown(key))
