"""The messages that actors send one another.

A message that wants an answer has `reply` as its first field, so it can be forwarded or postponed
like any other, and the actor that finally knows the answer gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from attrs import field, frozen

from callboard.messages import events
from callboard.messages.errors import CallboardError, ErrorInfo
from callboard.messages.events import Payload
from callboard.messages.values import Interrupted, Outcome, Status

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class Recipient(Protocol[T_contra]):
    def tell(self, message: T_contra, /) -> None: ...


class Reply(Recipient[T_contra], Protocol[T_contra]):
    def fail(self, error: BaseException, /) -> None: ...

    @property
    def wanted(self) -> bool:
        """False once the asker has its answer or has given up."""


@frozen
class Crashed:
    """From a child whose handler raised, to its parent."""

    error: CallboardError


# Prompts


@frozen
class Prompt:
    queued: events.PromptQueued
    context: Context = field(factory=Context, eq=False)  # its turn runs in copies of this
    validate: Callable[[str], object] | None = None  # its output, as JSON text

    @property
    def id(self) -> str:
        return self.queued.prompt_id

    def entry(self) -> Payload:
        """The event with which it enters the transcript."""
        queued = self.queued
        if expansion := queued.expansion:
            return events.CommandInvoked(prompt_id=self.id, text=queued.text, expansion=expansion)
        return events.MessageAppended(
            prompt_id=self.id,
            text=queued.text,
            images=queued.images,
            documents=queued.documents,
            source=queued.source,
            output_schema=queued.output_schema,
        )


@frozen
class AwaitOutcome:
    reply: Reply[Outcome]
    prompt_id: str


@frozen
class HasEnded:
    """True of an unknown prompt too: either way, `AwaitOutcome` will not wait."""

    reply: Reply[bool]
    prompt_id: str


@frozen
class Enqueue:
    prompt: Prompt


@frozen
class Demand:
    """The kernel is idle. This stands until the queue answers with `Deliver`."""


@frozen
class TakeSteers:
    """The kernel is between steps. The queue answers at once with `Deliver`, which may be empty."""


@frozen
class Deliver:
    prompts: tuple[Prompt, ...]


@frozen
class Hold:
    """Deliver nothing until the matching `Release`."""


@frozen
class Release:
    pass


@frozen
class Withdraw:
    """Drop this prompt if it is still queued."""

    prompt_id: str
    reason: str


@frozen
class DropQueued:
    reply: Reply[Status]


@frozen
class Dropped:
    reply: Reply[Status]
    prompt_ids: tuple[str, ...]


# Turns


@frozen
class StopTurn:
    """Stop the running turn; or, given an id, withdraw that prompt or stop the turn it began."""

    reply: Reply[Interrupted]
    prompt_id: str | None = None
    limit: ErrorInfo | None = None  # if it comes from a budget, and not from the user


@frozen
class StartCompaction:
    """Sent behind a `Hold`, which the kernel releases."""

    reply: Reply[events.CompactionEnded]
    instructions: str | None


@frozen
class OpenWait:
    """Ask the user on behalf of a running hook or subagent. The reply is None if nobody answers."""

    reply: Reply[events.Answered | None]
    asked: events.Asked


@frozen
class AnswerWait:
    reply: Reply[None]
    answer: events.Answered


@frozen
class CloseWait:
    """End an `OpenWait`, unless the user has answered it. With no `answer`, as unanswered."""

    reply: Reply[None]
    wait_id: str
    answer: events.Answered | None = None


@frozen
class AuthChecked:
    """Whether the session's model can still be used: `problem` says why not."""

    reply: Reply[None]
    problem: str | None


@frozen
class Close:
    reply: Reply[None]
    drain: float = 0
    handover: bool = False  # the host is going: on a shared store, another carries the work on


# The log


@frozen
class Record:
    turn_id: str | None
    payloads: Sequence[Payload]


@frozen
class Publish:
    """A delta, for the subscribers alone. It stays behind all that was recorded before it."""

    turn_id: str | None
    delta: Payload


@frozen
class Acknowledge(Generic[T]):
    """Send `value` to `reply` once everything recorded before this message is durable."""

    reply: Recipient[T]
    value: T


# Processes


@frozen
class Command:
    line: str
    cwd: Path
    env: Mapping[str, str]
    tty: bool = False


@frozen
class Exit:
    code: int  # negative for death by that signal
    reason: str | None  # why Callboard stopped it, if it did
    tail: str = ""  # the end of its output


@frozen
class Collected:
    text: str
    skipped: int  # characters dropped from the middle of `text`
    exit: Exit | None


@frozen
class Collect:
    """A standing demand: answered when there is output, at the exit, or after `timeout`."""

    reply: Reply[Collected]
    timeout: float


@frozen
class Write:
    reply: Reply[None]
    text: str


@frozen
class SendInterrupt:
    """SIGINT to the process group."""


@frozen
class Terminate:
    """TERM, a short grace, KILL."""

    reason: str


@frozen
class Exited:
    process_id: str
    exit: Exit


@frozen
class Detach:
    """The command outlived its window, and is now a background task."""

    process_id: str
    notify: bool = False
    watch: bool = False


@frozen
class TaskEnded:
    event: events.BackgroundEnded
    tail: str


@frozen
class TaskCollected:
    """The model has seen this task's exit for itself, so it needs no notice."""

    task_id: str
    number: int = 0  # if not 0, what it has seen is the output in that notice


@frozen
class Matches:
    """What a task's watch has found since its previous notice."""

    task_id: str
    number: int  # of the notice, from 1
    lines: tuple[str, ...]
    more: int  # lines that matched too
    unsearched: int  # characters that came too fast
    ending: str | None  # why the watch ends with this


@frozen
class TaskMatched:
    """The reply says whether a notice was queued. The last one of a task always is."""

    reply: Reply[bool]
    matches: Matches
    is_last: bool


@frozen
class Discard:
    """Stop this command if it still runs, and forget it."""

    reply: Reply[None]
    process_id: str


@frozen
class StopProcess:
    reply: Reply[None]
    task_id: str
    reason: str


# Waking


@frozen
class WakeAt:
    """To the Scheduler: wake this session at this Unix time, or with None, not at all."""

    session_id: str
    at: float | None


@frozen
class EndSubagents:
    """Their calls ended while they were not running, so nothing has told them."""

    session_ids: Sequence[str]


# Background subagents


@frozen
class Assign:
    """From a running call. Answered once it is durable. A call that repeats it adds nothing."""

    reply: Reply[None]
    assigned: events.SubagentAssigned


@frozen
class StopSubagent:
    reply: Reply[None]
    session_id: str
    reason: str


@frozen
class SubagentNews:
    """For the kernel to log, since it keeps the budgets and the transcript."""

    event: (
        events.SubagentSpent
        | events.SubagentReported
        | events.SubagentUnheard
        | events.RulesGranted
    )
