"""What the Session knows, as a pure fold over events: logged settings, queue, totals and tasks."""

from __future__ import annotations

from collections.abc import Container
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from attrs import Factory, asdict, define, evolve

from callboard.actors.ports import Standing
from callboard.actors.state import notices
from callboard.actors.state.deaths import MODEL, Deaths
from callboard.actors.state.id_index import IdIndex
from callboard.actors.state.schedules import Schedules
from callboard.actors.state.subagents import Subagent, Subagents
from callboard.actors.state.waits import Waits, id_of, owner_of
from callboard.messages import events, requests
from callboard.messages.codec import FORMAT
from callboard.messages.errors import CallboardError
from callboard.messages.events import SESSION_CLOSED, Event
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import (
    BackgroundTask,
    ContextUsage,
    Limits,
    QueuedMessage,
    State,
    Status,
    Usage,
)

TENANT, DAMAGED = "tenant", "damaged"  # guards: marks in the log that bind every later load
BRIEF_ITEMS, BRIEF_CHARS = 16, 256
SEARCHED_CHARS = 2_000  # of the first prompt
# The carriers of a session that has no agent. No agent can have one of these names.
ANY_HOST, SERVERS, REPLICAS = "*any", "*servers", "*replicas"


class Span(NamedTuple):
    """Where a prompt's life stands in the log. Its text and outcome stay on disk."""

    queued: int
    ended: int | None = None


@define(repr=False)
class SessionState:
    session_id: str
    settings: events.SessionCreated = events.SessionCreated(format=FORMAT)
    name: str | None = None
    queued: dict[str, events.PromptQueued] = Factory(dict)
    tasks: dict[str, BackgroundTask] = Factory(dict)
    _open: dict[str, int] = Factory(dict)  # each prompt that has not ended, and its `seq`
    _ended: IdIndex = Factory(lambda: IdIndex(width=2))
    _owed: dict[str, str] = Factory(dict)  # the tasks whose notice is yet to be queued, by its id
    subagents: Subagents = Factory(Subagents)
    began_under: dict[str, events.SessionCreated] = Factory(dict)  # the settings, for each subagent
    _reports: dict[str, events.PromptQueued] = Factory(dict)  # theirs that are yet to be queued
    _parents_prompt: str | None = None  # if it is a subagent
    _compacting: bool = False
    waits: Waits = Factory(Waits)
    granted: tuple[str, ...] = ()  # allow rules, for its background subagents
    turn_id: str | None = None
    _messages: int = 0
    _usage: Usage = Usage()
    _cost: float = 0.0
    _context: ContextUsage | None = None
    schedules: Schedules = Factory(Schedules)
    deaths: Deaths = Factory(Deaths)
    restoring: events.SessionRewound | None = None  # a rewind whose files are not done
    quarantine: str | None = None  # its reason
    blocked: str | None = None  # why this host cannot run it; no log says that
    is_hosted: bool = False  # nor this: whether a host that can run it has it loaded
    _calls: dict[str, str] = Factory(dict)  # the tool of each open call
    _active: set[str] = Factory(set)  # those calls that run, or have an answer to act on
    _first_prompt: str = ""
    _has_failed: bool = False
    _is_paused: bool = False
    _has_subagents: bool = False

    def apply(self, event: Event) -> bool:
        """Fold in a durable event, and return whether clients should get a new status."""
        assert event.seq is not None
        match payload := event.payload:
            case events.ModelText() | events.TaskCompleted():
                return False  # the commonest come first, as a resume tries these cases in turn
            case events.RequestCompleted():
                self._messages += 1
                self._spend(payload.usage, payload.cost)
                self._context = payload.context_usage
                self.deaths.pop(MODEL, None)
            case events.ToolRequested():
                self._calls[payload.tool_use_id] = payload.tool_name
                return False
            case events.ToolCompleted() | events.ToolCancelled():
                if getattr(payload, "reason", None) != "request-failed":
                    self._messages += 1
                self._active.discard(payload.tool_use_id)
                tool = self._calls.pop(payload.tool_use_id, None)
                if tool and payload.type == "tool.completed":
                    self.deaths.pop(tool, None)
                return self.waits.apply(payload)
            case events.ToolStarted() | events.ToolResumed():
                self._active.add(payload.tool_use_id)
                return self.waits.apply(payload)
            case events.PromptQueued(prompt_id=prompt_id):
                self.queued[prompt_id] = payload
                self._open[prompt_id] = event.seq
                if payload.source == "parent":
                    self._parents_prompt = prompt_id
                elif payload.source != "task" and self._parents_prompt not in self._open:
                    self._parents_prompt = None  # a user has taken the session on
                self._settle(prompt_id)
                self._first_prompt = self._first_prompt or payload.text[:SEARCHED_CHARS]
                if payload.schedule_id:
                    self.schedules.fired(payload.schedule_id, payload)
            case events.MessageAppended() | events.CommandInvoked():
                self.queued.pop(payload.prompt_id, None)
                self._open.setdefault(payload.prompt_id, event.seq)  # if a line was lost
                self.turn_id = event.turn_id  # likewise
                self._settle(payload.prompt_id)
                self._messages += 1
            case events.TurnStarted():
                self.turn_id, self._is_paused = event.turn_id, False
            case events.TurnEnded():
                self.turn_id = None
                self._has_failed, self.quarantine = payload.outcome == "failed", None
                for turns_own in (self._calls, self._active, self.deaths):
                    turns_own.clear()
                self._end_unowned_waits()
                self._end(payload.prompt_ids, event.seq)
            case events.PromptDropped():
                self._end((payload.prompt_id,), event.seq)
            case events.CompactionStarted():
                self._compacting = True
            case events.CompactionEnded():
                self._compacting = False
                self._spend(payload.usage, payload.cost)
                self._context = payload.context_usage or self._context
            case events.SessionName():
                self.name = payload.name
                self._spend(payload.usage, payload.cost)
            case events.SubagentSpent() | events.RequestFailed() if payload.usage:
                self._spend(payload.usage, payload.cost)
                if child := self.subagents.about(payload):
                    self.subagents.apply(child, payload)
            case events.SubagentAssigned():
                self._has_subagents = True
                self.subagents.assign(payload, event.ts)
                self.began_under.setdefault(payload.session_id, self.settings)
            case events.SessionForked():
                self._usage, self._cost, self._owed = Usage(), 0.0, {}  # those are the source's
                self.schedules, self.restoring = Schedules(), None
                self.subagents, self._reports, self._has_subagents = Subagents(), {}, False
            case events.SessionCreated():
                self.settings = payload
            case events.LogUpgraded():
                self.settings = evolve(self.settings, format=payload.format)
            case events.SessionAgent():
                self.settings = self.settings.following(payload)
                self.granted = ()
            case events.RulesGranted():
                self.granted += payload.rules
            case events.SessionModel(model=model, context_window=window):
                if window or model != self.settings.model:
                    self._context = _within(self._context, window)
                self.settings = evolve(self.settings, model=model, own_model=payload.own_model)
            case events.SessionConfigured() | events.SessionRecovery():
                self.settings = evolve(self.settings, **asdict(payload, recurse=False))
            case events.SessionRestricted():
                self._guard(TENANT)
            case events.LogRepaired() if payload.lost_events:  # one may have narrowed its settings
                self._guard(DAMAGED)
                self.subagents.stop_for_damage()
            case events.BackgroundStarted(task_id=task_id, command=command):
                self.tasks[task_id] = BackgroundTask(
                    id=task_id, command=command, status="running", started_at=event.ts
                )
                if payload.notify:
                    self._owed[notices.prompt_id(task_id)] = task_id
                return False
            case events.BackgroundEnded(task_id=task_id) if task_id in self.tasks:
                self.tasks[task_id] = evolve(
                    self.tasks[task_id],
                    status=payload.status,
                    exit_code=payload.exit_code,
                    reason=payload.reason,
                    ended_at=event.ts,
                )
                if payload.reason == SESSION_CLOSED:
                    self._owed.pop(notices.prompt_id(task_id), None)
                return False
            case _ if self.subagents and (child := self.subagents.about(payload)):
                self._apply_to(child, payload, event.ts)
            case _:
                return self._apply_rare(payload)
        return True

    def _apply_to(self, child: Subagent, payload: events.Payload, now: float) -> None:
        self.waits.apply(payload)
        self.subagents.apply(child, payload, now)
        if isinstance(payload, events.SubagentReported):
            if not child.stopped_by:
                notice = notices.of_subagent(payload, None)
                self._reports[notice.prompt_id] = notice
            if child.id not in self.subagents.at_work:  # only damage to the log leaves one open
                self.waits.end_those(lambda wait: wait.owner == child.id)

    def _end_unowned_waits(self) -> None:
        if self.waits:
            self.waits.end_those(lambda wait: wait.owner not in self.subagents.at_work)

    def _settle(self, prompt_id: str) -> None:
        """If that prompt is a notice, it is no longer owed."""
        self._owed.pop(prompt_id, None)
        self._reports.pop(prompt_id, None)

    def _apply_rare(self, payload: events.Payload) -> bool:
        match payload:
            case events.ToolSuspended(ran=True) | events.ToolDeferred():
                self._active.discard(payload.tool_use_id)
            case _ if isinstance(payload, events.Answered):
                self._active |= self._calls.keys() & {owner_of(id_of(payload))}
            case events.SubagentStarted():
                self._has_subagents = True
            case events.ScheduleCreated():
                self.schedules.add(payload)
            case events.ScheduleCancelled():
                self.schedules.remove(payload.schedule_id)
            case events.MessageImported():
                self._messages += 1
            case events.SessionRewound():
                then, now = payload.context_usage, self._context
                self._messages = payload.message_count
                self._context = _within(then, now.window) if now else then
                self._has_failed, self.restoring = False, payload if payload.files else None
                return True
            case events.FilesRestored():
                self.restoring = None
            case events.TurnPaused():
                self._is_paused = True
            case events.TurnResumed():
                self._is_paused = False
                self.deaths.add(payload.cut)
            case events.SessionQuarantined() | events.SessionReleased():
                self.quarantine = getattr(payload, "reason", None)
                self.deaths.clear()
                return True
        return self.waits.apply(payload)

    def _guard(self, guard: str) -> None:
        if guard not in self.settings.guards:
            self.settings = evolve(self.settings, guards=(*self.settings.guards, guard))

    def _spend(self, usage: Usage, cost: float) -> None:
        self._usage += usage
        self._cost += cost

    def _end(self, prompt_ids: tuple[str, ...], seq: int) -> None:
        for prompt_id in prompt_ids:
            self.queued.pop(prompt_id, None)
            self._settle(prompt_id)
            self._ended.add(prompt_id, self._open.pop(prompt_id, seq), seq)

    def span(self, prompt_id: str) -> Span | None:
        if prompt_id in self._open:
            return Span(self._open[prompt_id])
        numbers = self._ended.get(prompt_id)
        return Span(*numbers) if numbers else None

    def has_ended(self, prompt_id: str) -> bool:
        return prompt_id not in self._open

    def original_of(
        self, prompt: events.PromptQueued, leaving: Container[str], *, by_text: bool
    ) -> str | None:
        """Return the id of the prompt that this one repeats, if any."""
        if self.span(prompt.prompt_id):
            return prompt.prompt_id
        if not by_text:
            return None
        content = attrgetter("kind", "text", "images", "documents", "output_schema")
        staying = (p for p in self.queued.values() if p.prompt_id not in leaving)
        return next((p.prompt_id for p in staying if content(p) == content(prompt)), None)

    def refusal_of(self, prompt: events.PromptQueued, limits: Limits) -> CallboardError | None:
        is_failed = self._has_failed and not (self.turn_id or self.queued or self._compacting)
        if prompt.source == "retry" and not is_failed:
            state = self._state(is_running=True)
            text = f"Only a failed turn can be retried, and this session is {state}."
            return CallboardError("retry.not_failed", text)
        waiting = sum(len(each.text) for each in self.queued.values())
        if waiting and waiting + len(prompt.text) > limits.max_queued_chars:
            why = f"The queue holds at most {limits.max_queued_chars:,} characters."
        elif len(self.queued) >= limits.max_queued_prompts:
            why = f"The session already has {limits.max_queued_prompts} prompts queued."
        else:
            return None
        text = f"{why} Wait, or clear the queue."
        return CallboardError("prompt.queue_full", text, retryable=True)

    def owed_notices(self, tail: str = "") -> list[events.PromptQueued]:
        tasks = (self.tasks[task_id] for task_id in self._owed.values())
        ended = (notices.of(task, tail) for task in tasks if task.status != "running")
        return [*ended, *self.owed_reports()]

    def owed_reports(self) -> list[events.PromptQueued]:
        return list(self._reports.values())

    def is_anothers(self, subagent: str) -> bool:
        """If so, a message to it could get round the hooks that bind the present agent."""
        then = self.began_under.get(subagent, self.settings)
        return then.passed_on() != self.settings.passed_on()

    def parking(self, parked: bool) -> events.SessionRecovery:
        return events.SessionRecovery(parked=parked, served=self.settings.served)

    def lost_tasks(self) -> list[events.BackgroundEnded]:
        """Return the events that end the tasks which a crash left running."""
        return [
            events.BackgroundEnded(task_id=task.id, status="lost")
            for task in self.tasks.values()
            if task.status == "running"
        ]

    @property
    def client_tools(self) -> list[JsonObject] | None:
        """None unless a chat client has used the session."""
        return self.settings.chosen.get("client_tools")

    @property
    def serves_parent(self) -> bool:
        return self._parents_prompt is not None

    @property
    def is_at_rest(self) -> bool:
        """Whether it has nothing to do until a request or a time comes, and so needs no host."""
        if self._compacting or any(task.status == "running" for task in self.tasks.values()):
            return False
        if self.subagents and (self._reports or not self.subagents.are_at_rest):
            return False
        if self.turn_id is None:
            return not (self.queued or self.restoring or self.owed_notices())
        return self.turn_only_waits

    @property
    def turn_only_waits(self) -> bool:
        all_wait = self._calls.keys() <= self.waits.lasting_owners()
        return bool(self._calls) and all_wait and not (self._active or self._is_paused)

    @property
    def work_in_hand(self) -> str | None:
        """What a rewind would have to wait for."""
        if self.turn_id:
            return "a turn is open"
        if self._compacting:
            return "a compaction is running"
        if self.subagents.at_work or self._reports:
            return "a background subagent is at work"
        if self.restoring:
            return "a rewind is restoring files"
        return "prompts are queued" if self.queued else None

    @property
    def carrier(self) -> str | None:
        """Which hosts take it up with nobody asking: those that define its agent, if it has one."""
        if self.serves_parent:
            return None  # its parent's call does
        if self.settings.agent:
            return self.settings.agent
        if self.schedules.used_ids:
            return ANY_HOST
        return SERVERS if self.settings.served else REPLICAS

    @property
    def next_firing(self) -> float | None:
        return self.schedules.next_at(self.queued) if self.schedules.active else None

    def standing(self) -> Standing:
        goes_on = not (self.settings.parked or self.quarantine)
        times = (goes_on and self.waits.first_deadline(), not self.quarantine and self.next_firing)
        return Standing(
            state=self._state(is_running=False),
            agent=self.settings.agent,
            carrier=self.carrier,
            is_busy=goes_on and not self.is_at_rest,
            wake_at=min(filter(None, times), default=None),
            name=self.name,
            first_prompt=self._first_prompt,
            work_dir=self.settings.work_dir,
            has_subagents=self._has_subagents,
        )

    def _state(self, *, is_running: bool) -> State:
        if self.quarantine:
            return "quarantined"
        if self.waits:
            return "waiting"
        if self.turn_id or self._compacting or self.queued or self.subagents.at_work:
            return "running" if is_running else "unfinished"
        return "failed" if self._has_failed else "idle"

    def answer(self, request: requests.LogRequest[Any]) -> object:
        match request:
            case requests.GetStatus():
                return self.status()
            case requests.ListTasks(active_only=active_only):
                commands = map(self._as_it_stands, self.tasks.values())
                tasks = *commands, *(child.task for child in self.subagents.values())
                return [task for task in tasks if task.status == "running" or not active_only]
            case requests.ListSchedules():
                return self.schedules.listed()
        raise NotImplementedError(type(request).__name__)

    def _as_it_stands(self, task: BackgroundTask) -> BackgroundTask:
        """A command does not outlive its host, though only the next load logs that."""
        is_lost = task.status == "running" and not self.is_hosted
        return evolve(task, status="lost") if is_lost else task

    def status(self) -> Status:
        return self._status(None)

    def status_update(self) -> events.StatusUpdate:
        """One follows most events, so it must not grow with the queue or with a batch of calls."""
        return events.StatusUpdate(status=self._status(BRIEF_ITEMS))

    def _status(self, most: int | None) -> Status:
        kinds = ("steer", "follow_up")
        prompts = (p for kind in kinds for p in self.queued.values() if p.kind == kind)
        queued = (
            QueuedMessage(id=p.prompt_id, kind=p.kind, text=_brief(p.text) if most else p.text)
            for p in islice(prompts, most)
        )
        return Status(
            session_id=self.session_id,
            worktree=self.settings.worktree,
            name=self.name,
            model=self.settings.model,
            is_streaming=self.turn_id is not None,
            is_compacting=self._compacting,
            pending_message_count=len(self.queued),
            queued_messages=tuple(queued),
            message_count=self._messages,
            pending_approvals=self.waits.pending("approval", most),
            pending_questions=self.waits.pending("question", most),
            pending_calls=self.waits.pending("result", most),
            usage=self._usage,
            cost=self._cost,
            context_usage=self._context,
            agent=self.settings.agent,
            state=self._state(is_running=self.is_hosted),
            blocked=self.blocked,
        )


def _within(context: ContextUsage | None, window: int | None) -> ContextUsage | None:
    """The same tokens in another model's window. If that is unknown, the next reply tells."""
    return evolve(context, window=window) if context and window else None


def _brief(text: str) -> str:
    return text if len(text) <= BRIEF_CHARS else text[: BRIEF_CHARS - 1] + "…"
