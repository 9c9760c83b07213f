"""The kernel's requests to its model: making one, recording its end, and deciding what follows."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from attrs import frozen

from callboard.actors.fallbacks import Choice, Route, name_of
from callboard.actors.ports import Setup
from callboard.actors.state.compaction import Plan
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn import model_call, reply_builder
from callboard.actors.turn.reply_builder import ReplyBuilder
from callboard.messages import events
from callboard.messages.conversation import ModelReply, ModelRequest, Part
from callboard.messages.errors import CallboardError, ModelError
from callboard.messages.json_safe import clean


@frozen
class TryAgain:
    delay: float


@frozen
class CompactFirst:
    choice: Choice
    plan: Plan


class ModelRequests:
    def __init__(self, state: TurnState, record: Callable[..., None]) -> None:
        self.route: Route | None = None  # once the model is resolved
        self.reply: ReplyBuilder | None = None  # of the request in flight
        self._state, self._record = state, record
        self._failures = 0  # in a row
        self._warned: set[str] = set()

    def use(self, choice: Choice | None, is_own: bool) -> None:
        self.route = Route(choice) if choice else None
        self._state.transcript.cache = {}
        if self.route is None:
            return
        name, window = name_of(self.route.choice), self.route.first.info.context_window
        if (name, is_own) != (self._state.model, self._state.own_model):
            self._record(events.SessionModel(model=name, own_model=is_own, context_window=window))

    def make(
        self, setup: Setup, tokens: int, emit: Callable[[Sequence[Part]], None]
    ) -> Awaitable[ModelReply]:
        assert self.route
        self.reply = ReplyBuilder(self.route, self._state.used_call_ids, tokens)
        transcript, settings = self._state.transcript, setup.settings.model_settings
        request = ModelRequest(
            system=setup.system,
            messages=tuple(transcript.messages),
            tools=setup.toolbox.specs,
            emit=emit,
            read_image=setup.read_image,
            max_tokens=settings.max_tokens,
            settings=settings,
            cache=transcript.cache.setdefault(id(self.reply.model), {}),
            meter=self.reply.meter,
        )
        return setup.respond(self.reply.model, request, setup)

    def completed(self, ending: ModelReply, setup: Setup) -> ModelError | None:
        """Record the reply, or return what is wrong with it."""
        assert self.reply
        info, transcript = self.reply.model.info, self._state.transcript
        if ending.stop_reason == "tool_use" and not self._state.calls:
            return ModelError("protocol", f"{info} stopped for a tool call, but sent none.")
        self._record(*self.reply.settle())
        warnings = reply_builder.warnings(info, ending, transcript, self._warned)
        self._record(self.reply.completed(ending, transcript, setup.preamble_chars), *warnings)
        self.reply.route.answered()
        self.reply, self._failures = None, 0
        return None

    def failed(
        self, error: CallboardError, setup: Setup
    ) -> TryAgain | CompactFirst | CallboardError:
        """Record the failure. An error that is returned ends the turn."""
        assert self._state.turn
        reply, self.reply = self.reply, None
        delay: float | None = 0.0  # for the next model, if there is one
        if cause := reply.route.failed(error) if reply else error:
            self._failures += 1
            delay = model_call.retry_delay(cause, self._failures, setup.settings.limits)
        if cause is error and error.code == "model.context_overflow" and reply:
            route = self.route or reply.route
            gauge = self._state.gauge(route.model.info, setup.preamble_chars).refused()
            may_compact = self._state.turn.allowed("overflow")
            if may_compact and (plan := self._state.plan(gauge, "overflow")):
                self._record_failure(error, 0.0, reply)
                return CompactFirst(route.choice, plan)
            error = gauge.explain(error)
        self._record_failure(error, delay, reply)
        return error if delay is None else TryAgain(delay)

    def _record_failure(
        self, error: CallboardError, retry_in: float | None, reply: ReplyBuilder | None
    ) -> None:
        kind, message = error.code.removeprefix("model."), clean(error.message)
        failed = events.RequestFailed(kind=kind, message=message, retry_in=retry_in)
        self._record(
            *self._state.request_failed(reply.with_cost(failed, error) if reply else failed)
        )

    def stopped(self, kind: str) -> None:
        if self.reply:
            self._record(self.reply.with_cost(events.RequestFailed(kind=kind)))
        self.reply = None

    def turn_ended(self, *, has_failed: bool) -> None:
        self._failures = 0
        if has_failed:
            self.route = None  # the user may mend the configuration meanwhile
        elif self.route:
            self.route.restart()
