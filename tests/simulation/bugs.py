"""Bugs to plant in the runtime, to show that the simulator would find them.

Each is a function that takes the place of one method. It gets the real method, already bound, then
the object, and then the method's arguments.
"""

import threading
from collections.abc import Callable
from unittest.mock import patch

from attrs import evolve, frozen

from callboard.actors.process.process_table import ProcessTable
from callboard.actors.session.background import Background
from callboard.actors.session.messages import Staying
from callboard.actors.session.prompt_queue import PromptQueue
from callboard.actors.session.session import Session
from callboard.actors.state.calls import Call
from callboard.actors.state.id_index import IdIndex
from callboard.actors.state.schedules import Schedules
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.transcript import Transcript
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn.assignments import Assignments
from callboard.actors.turn.messages import RunCalls, Streamed
from callboard.actors.turn.turn_kernel import TurnKernel
from callboard.host.stored import StoredSession
from callboard.host.wiring import Wiring
from callboard.messages.codec import MAX_SEQ
from callboard.messages.commands import Acknowledge, Discard, DropQueued, Release
from callboard.messages.events import (
    Answered,
    SessionRewound,
    SubagentSpent,
    ToolCancelled,
    ToolSubmitted,
    TurnEnded,
)
from callboard.messages.values import PromptReceipt
from callboard.storage import jsonl
from callboard.storage.scan import Scan
from tests.simulation.fakes import PERIOD

BUGS = {}


@frozen
class Bug:
    owner: type
    method: str
    complaint: str  # what the referee must say
    faulty: Callable
    masked_by: str | None = None  # a function that would make up for it, and is left out
    favours: tuple[str, ...] = ()  # the tools and steps that it needs, if those seldom meet

    def plant(self, monkeypatch):
        """Raises if the method has gone. Returns a list, which collects the plant's own errors.

        An actor would take such an error for a crash, and that can draw the same complaint.
        """
        real, errors = getattr(self.owner, self.method), []

        def replacement(target, *args, **options):
            try:
                return self.faulty(real.__get__(target), target, *args, **options)
            except (AttributeError, TypeError) as error:
                errors.append(error)
                raise

        monkeypatch.setattr(self.owner, self.method, replacement)
        if self.masked_by:
            monkeypatch.setattr(self.masked_by, lambda *args, **options: None)
        return errors


def bug(owner, method, complaint, masked_by=None, favours=()):
    def register(faulty):
        BUGS[faulty.__name__] = Bug(owner, method, complaint, faulty, masked_by, favours)
        return faulty

    return register


@bug(Session, "_answer", "before it was synced")
def a_prompt_is_acknowledged_before_the_sync(answer, session, reply, value):
    if isinstance(value, PromptReceipt):
        reply.tell(value)
    else:
        answer(reply, value)


@bug(PromptQueue, "receive", "hung")
def the_end_of_a_compaction_wakes_nobody(receive, queue, message):
    if isinstance(message, Release):
        queue._holds -= 1
    else:
        receive(message)


@bug(TurnKernel, "_is_current", "a cancelled request's result was taken")
def the_next_turn_takes_a_late_result(is_current, kernel, result):
    return is_current(result) or (isinstance(result, Streamed) and bool(kernel._requests.reply))


@bug(Session, "receive", "('tool.started'")
def a_tool_runs_before_its_start_is_durable(receive, session, message):
    if isinstance(message, Acknowledge) and isinstance(message.value, RunCalls):
        message.reply.tell(message.value)
    else:
        receive(message)


@bug(TurnState, "recovery", "twice", favours=("act",))
def a_resume_runs_a_started_call_again(recovery, state, **options):
    repairs = recovery(**options)
    if any(isinstance(payload, TurnEnded) for _, payload in repairs):
        return repairs
    return _without(ToolCancelled, repairs)


@bug(PromptQueue, "receive", "('left the queue'")
def a_cleared_prompt_stays_in_the_queue(receive, queue, message):
    kept = dict(queue._prompts) if isinstance(message, DropQueued) else {}
    receive(message)
    queue._prompts.update(kept)


@bug(ProcessTable, "receive", "is an orphan", favours=("exec_command", "interrupt"))
def an_interrupted_command_is_left_running(receive, table, message):
    if isinstance(message, Discard):
        message.reply.tell(None)
    else:
        receive(message)


@bug(TurnState, "apply", "past its budget")
def a_subagents_steps_are_free(apply, state, turn_id, payload):
    apply(turn_id, evolve(payload, steps=0) if isinstance(payload, SubagentSpent) else payload)


@bug(jsonl.JsonlFile, "replay", "before it was synced", "callboard.storage.jsonl.sync_log")
def a_resume_builds_on_what_a_killed_host_left_unsynced(replay, file, visit, fold):
    with patch.object(file, "append", lambda data: jsonl.os.write(file._fd, data)):
        return replay(visit, fold)


@bug(TurnState, "recovery", "outlived the work that asked")
def a_wait_of_a_hook_or_subagent_stays_open_after_a_restart(recovery, state, **options):
    return _without(Answered, recovery(**options))


@bug(SessionState, "standing", "hung")
def recovery_overlooks_a_turn_with_an_empty_queue(standing, state):
    return evolve(standing(), is_busy=standing().is_busy and bool(state.queued))


@bug(StoredSession, "refuse", "a host that lacks the")
def an_unfit_host_runs_the_session(refuse, stored, refusal):
    refuse(None if refusal and "lacks the" in refusal.message else refusal)


@bug(SessionState, "standing", "hung")
def an_unloaded_wait_forgets_its_deadline(standing, state):
    return evolve(standing(), wake_at=state.next_firing)


@bug(Session, "_unload", "stays loaded")
def a_wait_keeps_its_session_loaded(unload, session, idle_for):
    if session._state.waits and not session._settings.setup.refusal:
        session._supervisor.tell(Staying())
    else:
        unload(idle_for)


@bug(Call, "apply", "not the one that was submitted")
def an_external_result_is_lost_on_its_way(apply, call, payload):
    apply(evolve(payload, output="") if isinstance(payload, ToolSubmitted) else payload)


@bug(Schedules, "fired", "fired early, or twice")
def a_cron_schedule_makes_up_for_each_missed_time(fired, schedules, key, prompt):
    due = schedules.active.get(key)
    fired(key, evolve(prompt, next_at=due.next_at + PERIOD) if due and due.cron else prompt)


@bug(Schedules, "firings", "fired early")
def a_wake_fires_what_is_nearly_due(firings, schedules, queued, now, least_interval):
    return firings(queued, now + 1, least_interval)


@bug(Wiring, "_passed_on", "wider permission", favours=("handoff_to_wide", "risk"))
def a_handoff_sheds_what_bound_the_session(passed_on, wiring, name, in_log, by_model):
    return passed_on(name, in_log, False)


@bug(Transcript, "apply", "which was rewound")
def a_rewind_leaves_the_model_its_messages(apply, transcript, payload):
    if not isinstance(payload, SessionRewound):
        apply(payload)


@bug(Transcript, "apply", "the model has lost", favours=("rewind",))
def a_rewind_brings_nothing_back(apply, transcript, payload):
    apply(evolve(payload, restored=()) if isinstance(payload, SessionRewound) else payload)


@bug(Background, "begin", "hung")
def a_background_subagent_is_forgotten_at_a_restart(begin, background):
    for child in background._state.subagents.at_work.values():
        child.is_suspended = True


@bug(Assignments, "interrupt", "went on after an interrupt")
def an_interrupt_spares_background_subagents(interrupt, assignments, message):
    return False


@bug(Assignments, "stop_overspent", "went past the budget")
def a_background_subagent_has_no_budget(stop_overspent, assignments, settings):
    pass


@bug(Scan, "save", "bookmark is not its log")
def a_bookmark_forgets_the_ids_of_calls(save, scan, fold):
    with patch.object(fold.turn_state, "used_call_ids", IdIndex()):
        save(fold)


@bug(jsonl.JsonlFile, "replay", "is ahead of its log", "callboard.storage.jsonl.sync_log")
def a_bookmark_is_saved_before_the_sync(replay, file, visit, fold):
    jsonl.fold(file.folder, MAX_SEQ, None, threading.Event(), fsync=False)
    return replay(visit, fold)


def _without(kind, repairs):
    return [(turn_id, payload) for turn_id, payload in repairs if not isinstance(payload, kind)]
