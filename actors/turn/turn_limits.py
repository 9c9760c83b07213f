"""What a running turn has beyond its log, and the rules that say when it must end.

Its clock counts only work. It stands still while the turn waits, and a load starts it from the
seconds that the log shows.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from contextvars import Context

from attrs import asdict

from callboard.actors.mailbox import Nobody
from callboard.actors.ports import Setup, TurnSettings
from callboard.actors.state import calls_as_text, typed_output
from callboard.actors.state.turn import Spent, Turn
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn.repeats import Repeats
from callboard.messages import events
from callboard.messages.commands import Prompt, Recipient, StopTurn
from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import CallboardError, ErrorInfo
from callboard.messages.values import Budget, OutcomeKind

MAX_CALLS_AS_TEXT = 2  # in a row, for which the model is asked again
_ON_A_CALL_AS_TEXT = (
    "[Nothing ran: you wrote a tool call as text. Make it as a real tool call, or answer in words.]"
)
_ON_REPEATS = (
    "[You are repeating calls, and their results have not changed. Do not make them again. "
    "Answer with what you have, or try something else.]"
)
_ADVICE = {"turn": "Prompt it to go on.", "session": "Resume it with a larger session_budget."}


class TurnLimits:
    def __init__(
        self, kernel: Recipient[StopTurn], state: TurnState, setup: Setup, prompt: Prompt | None
    ) -> None:
        assert state.turn
        self.turn = state.turn
        self.context = prompt.context if prompt else Context()
        self._validate = prompt.validate if prompt else None
        self._kernel, self._state = kernel, state
        self.settings = setup.settings
        self._loop = asyncio.get_running_loop()
        self._worked = self.turn.seconds
        self._since: float | None = self._loop.time()  # None while it waits
        self._alarm: asyncio.TimerHandle | None = None
        self._repeats, self._repeated = Repeats(), 0
        self._calls_began: float | None = None
        self._traced = setup.trace_turn and self.context.run(setup.trace_turn, self.turn.id or "")
        self._set_alarm()

    @property
    def seconds(self) -> float:
        return self._worked + (0 if self._since is None else self._loop.time() - self._since)

    def keep_time(self) -> None:
        """Stop the clock if the turn has begun to wait, and start it if the wait is over."""
        if self._state.is_waiting != (self._since is None):
            self._worked = self.seconds
            self._since = self._loop.time() if self._since is None else None
            self._set_alarm()

    def calls_begin(self) -> None:
        self._calls_began = self._loop.time()

    def review_calls(self) -> list[events.ModelCorrected]:
        """Judge a step whose calls have all ended."""
        began, self._calls_began = self._calls_began, None
        if began is None:
            return []
        messages, most = self._state.transcript.messages, self.settings.limits.max_repeats
        self._repeated = self._repeats.after(messages, self._loop.time() - began)
        if max(most // 2, 1) <= self._repeated < most:
            return [events.ModelCorrected(reason="repeats", text=_ON_REPEATS)]
        return []

    def review(self, tools: Sequence[ToolSpec]) -> events.Payload:
        """Judge a reply that the model means to be its last."""
        schema, text = self.turn.output_schema, self.turn.text
        fault = None if schema is None else typed_output.fault_in(text, schema, self._validate)
        is_valid_output = schema is not None and not fault
        if tools and not is_valid_output and calls_as_text.is_call(text, {t.name for t in tools}):
            return events.ModelCorrected(reason="call_as_text", text=_ON_A_CALL_AS_TEXT)
        return events.OutputRejected(reason=fault) if fault else events.TaskCompleted()

    @property
    def is_exhausted(self) -> bool:
        """Whether a steer would go unanswered, and so had better start the next turn."""
        return self.turn.steps >= self.settings.limits.max_steps or self._overspent() is not None

    def reason_to_end(self) -> tuple[OutcomeKind, ErrorInfo] | None:
        """Why the turn may not call the model again."""
        turn, limits = self.turn, self.settings.limits
        if turn.final == "length":
            text = "The reply was cut off at the model's token limit. Prompt it to go on."
            return "limit", ErrorInfo(code="limit.max_tokens", message=text)
        if (count := len(turn.rejections)) > limits.max_output_retries:
            text = f"No valid output came in {count} tries. Last: {turn.rejections[-1]}"
            return "failed", ErrorInfo(code="output.invalid", message=text)
        if turn.calls_as_text > MAX_CALLS_AS_TEXT:
            text = "The model keeps writing tool calls as text. Its server may not be parsing them."
            return "limit", ErrorInfo(code="limit.calls_as_text", message=text)
        if self._repeated >= limits.max_repeats:
            text = f"The model repeated its calls {self._repeated} times, with the same results."
            return "limit", ErrorInfo(code="limit.max_repeats", message=text)
        if overspent := self._overspent():
            return "limit", overspent
        if turn.steps >= limits.max_steps:
            text = f"The turn reached its limit of {turn.steps} model calls. Prompt it to go on."
            return "limit", ErrorInfo(code="limit.max_steps", message=text)
        return None

    def watch(self) -> None:
        """Stop the work under way if a budget has run out, or else look again when it may have."""
        if overspent := self._overspent():
            self._kernel.tell(StopTurn(Nobody(), self.turn.prompt_ids[0], overspent))
        else:
            self._set_alarm()

    def end(self, outcome: OutcomeKind, error: ErrorInfo | None) -> events.TurnEnded:
        ended = self.turn.ended(outcome, error, self.seconds)
        self.close(ended)
        return ended

    def close(self, ended: events.TurnEnded | None = None) -> None:
        self._cancel_alarm()
        if traced := self._traced:
            self._traced = None
            traced(ended)

    def _set_alarm(self) -> None:
        self._cancel_alarm()
        left = ((b.seconds or math.inf) - spent.seconds for _, b, spent in self._budgets())
        if (delay := min(left, default=math.inf)) < math.inf and self._since is not None:
            self._alarm = self._loop.call_later(delay, self.watch, context=Context())

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()

    def _budgets(self) -> list[tuple[str, Budget, Spent]]:
        for_turn, for_session = self.settings.turn_budget, self.settings.session_budget
        if not (for_turn or for_session):
            return []
        spent = self.turn.spent(self.seconds)
        both = ("session", for_session, self._state.spent + spent), ("turn", for_turn, spent)
        return [(scope, budget, used) for scope, budget, used in both if budget]

    def _overspent(self) -> ErrorInfo | None:
        return next(filter(None, (_overspent(*budget) for budget in self._budgets())), None)


def session_refusal(state: TurnState, setup: Setup) -> CallboardError | None:
    """Why a compaction between turns may not call the model."""
    if state.turn or not setup.settings.session_budget:
        return None
    overspent = _overspent("session", setup.settings.session_budget, state.spent)
    return overspent.exception() if overspent else None


def subagent_refusal(state: TurnState, turn: Turn, settings: TurnSettings) -> ErrorInfo | None:
    """Why a background subagent that this turn assigned must stop. It keeps its own time."""
    both = (
        ("session", settings.session_budget, state.spent_in_all),
        ("turn", settings.turn_budget, turn.spent(0)),
    )
    over = (_overspent(scope, budget, spent) for scope, budget, spent in both if budget)
    return next(filter(None, over), None)


def is_running_on(state: TurnState, settings: TurnSettings) -> bool:
    """Whether the work since the last prompt has passed the bounds of one turn.

    Each report begins a turn, so a model that answers it with another subagent would never end.
    """
    budget = settings.turn_budget
    is_overspent = budget and _overspent("turn", budget, state.spent_unprompted)
    return bool(is_overspent) or state.unprompted_steps >= settings.limits.max_steps


def _overspent(scope: str, budget: Budget, spent: Spent) -> ErrorInfo | None:
    for what, most in asdict(budget).items():
        if most is not None and getattr(spent, what) >= most:
            text = f"The {scope} has used its budget of {what}, {most:,g}. {_ADVICE[scope]}"
            return ErrorInfo(code=f"limit.{scope}_{what}", message=text)
    return None
