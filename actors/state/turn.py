"""What one turn has done and spent so far. TurnState folds events into it."""

from __future__ import annotations

from contextlib import suppress

from attrs import Factory, define

from callboard.actors.state import compaction, typed_output
from callboard.messages import events
from callboard.messages.conversation import Message
from callboard.messages.errors import CallboardError, ErrorInfo
from callboard.messages.events import CompactionReason
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import OutcomeKind, Usage


@define
class Spent:
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0
    seconds: float = 0.0

    def __add__(self, more: Spent) -> Spent:
        steps, tokens = self.steps + more.steps, self.tokens + more.tokens
        return Spent(steps, tokens, self.cost + more.cost, self.seconds + more.seconds)

    def __sub__(self, less: Spent) -> Spent:
        steps, tokens = self.steps - less.steps, self.tokens - less.tokens
        return Spent(steps, tokens, self.cost - less.cost, self.seconds - less.seconds)


@define
class Turn:
    id: str | None
    prompt_ids: list[str] = Factory(list)
    unanswered: int = 0  # its prompts since the last request that completed
    steps: int = 0
    delegated_steps: int = 0  # those of its subagents
    usage: Usage = Usage()
    cost: float = 0.0
    text: str = ""  # of the latest reply
    said: list[str] = Factory(list)  # by the request in flight
    final: str | None = None  # the stop reason, if the latest reply leaves nothing to answer
    outcome: OutcomeKind | None = None  # already decided by an event in the log
    compactions: int = 0  # since the latest reply
    compaction_failed: bool = False
    limit: ErrorInfo | None = None  # the reason for that outcome
    output_schema: JsonObject | None = None
    rejections: tuple[str, ...] = ()
    seconds: float = 0.0  # of work, in earlier loads
    is_paused: bool = False
    cut: tuple[str, ...] = ()  # by the death of a host, before an unfit one paused it
    first: Message | None = None  # in the transcript
    calls_as_text: int = 0  # since its latest real call

    def allowed(self, reason: CompactionReason | None) -> CompactionReason | None:
        """Bound the compactions, so that none can loop. A precaution is not tried twice."""
        if reason == "threshold":
            return None if self.compactions or self.compaction_failed else reason
        return reason if self.compactions < compaction.MAX_TRIES else None

    def delegate(self, spent: events.SubagentSpent) -> None:
        self.delegated_steps += spent.steps
        self.usage += spent.usage
        self.cost += spent.cost

    def spent(self, seconds: float) -> Spent:
        return Spent(self.steps + self.delegated_steps, self.usage.total_tokens, self.cost, seconds)

    def ended(
        self, outcome: OutcomeKind, error: ErrorInfo | None = None, seconds: float = 0.0
    ) -> events.TurnEnded:
        value = None
        if outcome == "done" and self.output_schema is not None:
            with suppress(ValueError):  # only if damage to the log took the reply
                value = typed_output.value_in(self.text, self.output_schema)
        return events.TurnEnded(
            outcome=outcome,
            prompt_ids=tuple(self.prompt_ids),
            text="".join(self.said) or self.text,
            usage=self.usage,
            cost=self.cost,
            error=error,
            output=value,
            seconds=round(seconds, 3),
        )

    def cut_short(self, failure: CallboardError | None) -> events.TurnEnded:
        if failure and not self.outcome:
            return self.ended("failed", ErrorInfo.of(failure), self.seconds)
        return self.ended(self.outcome or "interrupted", self.limit, self.seconds)
