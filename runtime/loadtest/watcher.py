"""Sends prompts to one session, follows its events, and records what becomes of each prompt."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

from callboard import CallboardError, Session, SubscriberLagged, events
from callboard.client import RemoteSession
from callboard.loadtest.answers import Policy
from callboard.loadtest.plan import LoadPlan
from callboard.loadtest.record import Ending, RunRecord, Stage, TurnTiming
from callboard.messages.errors import session_closed
from callboard.messages.events import Payload

# A replay has no deltas, so whole text counts too.
_BLOCKS = (events.ModelText, events.ToolRequested)
_DELTAS = (events.TextDelta, events.ThinkingDelta)
_RESTARTING = ("client.unreachable", "session.locked")


class Run(Protocol):
    """What a Watcher needs of its Driver."""

    plan: LoadPlan
    policy: Policy
    record: RunRecord
    kill_every: float | None

    def now(self) -> float: ...

    def spawn(
        self, work: Callable[..., Coroutine[Any, Any, object]], *arguments: object
    ) -> None: ...

    def end(self, turn: TurnTiming, ending: Ending) -> None: ...


class Watcher:
    def __init__(self, run: Run, session: Session | RemoteSession, *, is_recorded: bool) -> None:
        self.lost: CallboardError | None = None  # why its events stopped coming
        self.ready = asyncio.Event()
        self._run, self._session, self._is_recorded = run, session, is_recorded
        self._waiting: dict[str, TurnTiming] = {}  # by prompt id
        self._idle = asyncio.Event()
        self._running = ""
        self._stage: Stage = "queue"
        self._since = 0.0  # when that stage began
        self._last_delta: float | None = None
        self._external: set[str] = set()

    async def send(self, prompt_id: str, text: str, turn: TurnTiming) -> None:
        self._waiting[prompt_id] = turn
        self._idle.clear()
        if self.lost:
            self._fail(prompt_id, self.lost)
            return
        turn.sent = self._run.now()
        try:
            await self._session.prompt(text, prompt_id=prompt_id)
        except CallboardError as error:
            self._fail(prompt_id, error)
        else:
            self._note_accepted(prompt_id)

    def _note_accepted(self, prompt_id: str) -> None:
        """By its receipt or its event. A kill can put off either until the run is over."""
        if self._run.kill_every:
            self._run.record.accepted.setdefault(self._session.id, {})[prompt_id] = None

    async def idle(self) -> None:
        await self._idle.wait()

    async def watch(self) -> None:
        """One subscription serves all of a session's turns, so a backlog adds no work here."""
        cursor = None
        while not self.lost:
            try:
                async with self._session.subscribe(after=cursor) as feed:
                    self.ready.set()
                    async for event in feed:
                        self._time(event.payload)
                        self._handle(event.payload)
                self.lost = session_closed(self._session.id)
            except SubscriberLagged as lag:
                cursor = lag.cursor
            except CallboardError as error:
                self.lost = error
        self.ready.set()
        for prompt_id in list(self._waiting):
            self._fail(prompt_id, self.lost)

    def _time(self, payload: Payload) -> None:
        if isinstance(payload, events.TurnStarted):
            self._running = payload.prompt_id or ""
        if not (turn := self._waiting.get(self._running)):
            return
        now = self._run.now()
        if isinstance(payload, _DELTAS):
            if self._last_delta is not None:
                turn.gaps.append(now - self._last_delta)
            self._last_delta = now
        match payload:
            case _ if isinstance(payload, _DELTAS + _BLOCKS):
                if self._stage != "streaming":
                    self._enter("streaming", turn, now)
                if turn.first_token is None:
                    turn.first_token = now
                    if turn.interrupt:
                        prompt_id = self._running
                        self._run.spawn(self._try, lambda: self._session.cancel_prompt(prompt_id))
            case events.TurnStarted():
                self._stage, self._since = "queue", turn.due
                self._enter("model_wait", turn, now)
            case events.RequestCompleted(stop_reason="tool_use"):
                self._enter("tools", turn, now)
            case events.ToolCompleted() | events.ToolCancelled():
                self._stage = "tools"  # what has passed since another call of its step ended
                self._enter("model_wait", turn, now)
            case events.RequestFailed() | events.TurnEnded():
                self._enter("model_wait", turn, now)

    def _enter(self, stage: Stage, turn: TurnTiming, now: float) -> None:
        stages = self._run.record.stages
        if turn.due >= self._run.plan.warmup:
            stages[self._stage] = stages.get(self._stage, 0) + now - self._since
        self._stage, self._since = stage, now
        if stage != "streaming":
            self._last_delta = None

    def _handle(self, payload: Payload) -> None:
        record = self._run.record
        match payload:
            case events.PromptQueued(prompt_id=prompt_id) if prompt_id in self._waiting:
                self._note_accepted(prompt_id)
            case events.TurnEnded():
                record.cost += payload.cost
                self._turn_ended(payload)
            case events.PromptDropped():
                error = CallboardError("prompt.dropped", f"It was {payload.reason}.")
                self._fail(payload.prompt_id, error)
            case events.RequestFailed(retry_in=float() | int()):
                record.count("retry", f"model.{payload.kind}", payload.message)
            case events.ToolCompleted() if payload.tool_use_id in self._external:
                self._external.remove(payload.tool_use_id)  # it ended as the policy says
            case events.ToolCompleted(stop_reason="failed"):
                # A recording's arguments may name what is no longer there.
                record.count(
                    "tool" if self._is_recorded else "error", "tool.failed", payload.output
                )
            case events.ApprovalRequested() | events.QuestionAsked() | events.ToolDeferred():
                if isinstance(payload, events.ToolDeferred):
                    self._external.add(payload.tool_use_id)
                record.answered[payload.type] += 1
                self._run.spawn(self._try, lambda: self._run.policy.respond(self._session, payload))

    def _turn_ended(self, ended: events.TurnEnded) -> None:
        turn, how = self._waiting.get(self._running), ended.outcome
        if how == "done" or (how == "interrupted" and turn and turn.interrupt and turn.first_token):
            self._end(self._running, how)
        elif ended.error:
            self._fail(self._running, ended.error.exception())
        else:
            text = f"The turn ended as {how}, which was not planned."
            self._fail(self._running, CallboardError(f"turn.{how}", text))

    async def _try(self, call: Callable[[], Awaitable[object]]) -> None:
        while True:
            try:
                await call()
            except CallboardError as error:
                if self._run.kill_every and error.code in _RESTARTING:
                    await asyncio.sleep(0.1)
                    continue
                if not error.code.endswith(".not_pending"):  # an interrupt got there first
                    self._run.record.count_error(error)
            return

    def _fail(self, prompt_id: str, error: CallboardError) -> None:
        if prompt_id in self._waiting:
            self._end(prompt_id, self._run.record.count_error(error))

    def _end(self, prompt_id: str, ending: Ending) -> None:
        if turn := self._waiting.pop(prompt_id, None):
            self._run.end(turn, ending)
            if not self._waiting:
                self._idle.set()
