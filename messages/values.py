"""The values that the public API takes and returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, get_args

from attrs import asdict, field, frozen
from attrs.validators import in_
from typing_extensions import TypeVar

from callboard.messages.errors import CallboardError, ErrorInfo, invalid_argument
from callboard.messages.json_safe import JsonObject

Output = TypeVar("Output", default=Any, covariant=True)

Permission = Literal["read_only", "ask", "allow"]  # from narrowest to widest
PromptKind = Literal["steer", "follow_up"]
PromptSource = Literal["user", "command", "task", "parent", "schedule", "retry"]
OutcomeKind = Literal["done", "interrupted", "failed", "dropped", "limit"]
StopReason = Literal["completed", "failed", "aborted"]
State = Literal["idle", "running", "waiting", "unfinished", "failed", "quarantined"]
Order = Literal["created", "updated"]
TaskStatus = Literal["running", "completed", "failed", "killed", "lost"]


@frozen(kw_only=True)
class Limits:
    """A session's bounds. Times are in seconds."""

    max_steps: int = 200
    max_retries: int = 4
    retry_delay: float = 0.5
    max_retry_delay: float = 120
    first_token_timeout: float = 600
    stall_timeout: float = 180
    max_prompt_chars: int = 1_000_000
    max_queued_prompts: int = 1_000
    max_queued_chars: int = 32_000_000
    max_processes: int = 32
    subscriber_buffer_bytes: int = 16 * 2**20
    approval_timeout: float | None = None
    question_timeout: float | None = None
    max_output_retries: int = 2
    max_repeats: int = 5
    max_subagent_depth: int = 2
    max_subagents: int = 8
    max_schedules: int = 100
    min_schedule_interval: float = 60

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is None and name in ("approval_timeout", "question_timeout"):
                continue
            zero_allowed = name.endswith(("_retries", "retry_delay", "_depth"))
            if not (isinstance(value, int | float) and (value > 0 or (zero_allowed and not value))):
                raise invalid_argument(f"Limits.{name} must be a positive number, not {value!r}.")


@frozen(kw_only=True)
class Budget:
    """What a turn or a session may spend, its subagents included. None sets no bound."""

    steps: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            kinds = (int,) if name in ("steps", "tokens") else (int, float)
            if value is not None and not (type(value) in kinds and 0 < value < 2**63):
                what = "number" if float in kinds else "whole number"
                raise invalid_argument(f"Budget.{name} must be a positive {what}, not {value!r}.")


Effort = Literal["off", "low", "medium", "high"]


@frozen(kw_only=True)
class ModelSettings:
    """How a model is asked to reply. None leaves a choice to models.json, or to the provider."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None  # of one reply
    thinking: Effort | None = None

    def __attrs_post_init__(self) -> None:
        def is_within(value: Any, kinds: tuple[type, ...], low: int, high: int) -> bool:
            return value is None or (type(value) in kinds and low <= value <= high)

        rules = {
            "temperature": (
                "a number from 0 to 2",
                is_within(self.temperature, (int, float), 0, 2),
            ),
            "top_p": ("a number from 0 to 1", is_within(self.top_p, (int, float), 0, 1)),
            "max_tokens": ("a positive whole number", is_within(self.max_tokens, (int,), 1, 2**31)),
            "thinking": (
                '"off", "low", "medium" or "high"',
                self.thinking in (None, *get_args(Effort)),
            ),
        }
        for name, (expected, holds) in rules.items():
            if not holds:
                value = getattr(self, name)
                raise invalid_argument(f"ModelSettings.{name} must be {expected}, not {value!r}.")


MAX_MODEL_CALLS = 10_000


@frozen(kw_only=True)
class HostLimits:
    """The bounds on all the sessions of one Harness together."""

    max_open_sessions: int = 100_000
    max_model_calls: int | Mapping[str, int] = MAX_MODEL_CALLS  # at once, for each provider
    max_waiting_calls: int = 1_000  # for each tenant
    tenant_key: str = "tenant"  # in a session's metadata

    def __attrs_post_init__(self) -> None:
        counts = asdict(self)
        if not isinstance(counts.pop("tenant_key"), str):
            raise invalid_argument("HostLimits.tenant_key must be a string.")
        for name, value in counts.items():
            by_provider = name == "max_model_calls" and isinstance(value, Mapping)
            if not all(
                type(n) is int and n > 0 for n in (value.values() if by_provider else [value])
            ):
                raise invalid_argument(f"HostLimits.{name} must count from 1, not {value!r}.")


@frozen(kw_only=True)
class Usage:
    """Token counts. `input_tokens` leaves out those read from or written to the cache."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    estimated: bool = False  # some of them are Callboard's estimate, as the provider gave none

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cache_read_tokens=self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            estimated=self.estimated or other.estimated,
        )

    @property
    def total_tokens(self) -> int:
        """Input, output and cached tokens together."""
        cached = self.cache_read_tokens + self.cache_write_tokens
        return self.input_tokens + cached + self.output_tokens


@frozen(kw_only=True)
class Spending:
    """What model requests used and cost, in all."""

    usage: Usage = Usage()
    cost: float = 0.0


@frozen(kw_only=True)
class ContextUsage:
    """How full the model's window was after the latest reply or compaction."""

    tokens: int
    window: int


@frozen(kw_only=True)
class Outcome(Generic[Output]):
    """How a prompt ended."""

    kind: OutcomeKind
    text: str = ""
    output: Output | None = None
    usage: Usage = Usage()
    cost: float = 0.0
    error: CallboardError | None = field(default=None, eq=False)
    turn_id: str | None = field(default=None, eq=False)  # for `rewind` and `fork`


@frozen(kw_only=True)
class Image:
    """A checked picture. Its bytes are stored once, beside the log, under their hash, `id`."""

    id: str
    media_type: str


@frozen(kw_only=True)
class Document:
    """A checked PDF or text file. It is stored as a picture is. Text is stored as UTF-8."""

    id: str
    media_type: Literal["application/pdf", "text/plain"]
    name: str
    tokens: int  # an estimate of what it adds to a request


@frozen(kw_only=True)
class ImportedCall:
    """A tool call in a history that a session was created with. It is never run."""

    id: str
    name: str
    input: JsonObject


@frozen(kw_only=True)
class MessagePart:
    """A piece of a message that a rewind brings back. One of the role "user" has one part."""

    kind: Literal["text", "thinking", "call", "result"] = "text"
    text: str = ""  # a call's arguments, as JSON
    call_id: str = ""
    name: str = ""
    is_error: bool = False
    opaque: str | None = None
    origin: str | None = None
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()


@frozen(kw_only=True)
class RestoredMessage:
    """A message that a compaction or an earlier rewind took from the model, and that comes back."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[MessagePart, ...]


@frozen(kw_only=True)
class Rewind:
    """What a rewind did, or would do. Paths are relative to the work folder.

    To undo it, pass its `id` to `rewind`. A preview has no `id`, and only a preview has a `diff`.
    """

    id: str | None = None
    restored: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()  # somebody else has changed these, so they are left alone
    not_undone: tuple[str, ...] = ()  # in words: calls that may have had effects, and the like
    diff: str = ""


@frozen(kw_only=True)
class SeenLines:
    """Lines of a file that a call showed to the model, or wrote for it."""

    path: str
    digest: str  # of all the file's bytes
    start: int  # from 0
    stop: int | None  # None if they reach the end


@frozen(kw_only=True)
class QueuedMessage:
    """A prompt that waits for its turn. Pass its `id` to `cancel_prompt` to withdraw it."""

    id: str
    kind: PromptKind
    text: str


@frozen(kw_only=True)
class PendingApproval:
    """A call that waits. Pass its `tool_use_id` to `resolve_approval`."""

    tool_use_id: str
    tool_name: str
    input: JsonObject
    deadline: float | None = None
    reason: str | None = None
    replaces: str | None = None  # the present text of the file that a `write` would replace
    rule: str | None = None  # the one that asks
    suggested_rules: tuple[str, ...] = ()  # what an answer with `always` would allow


@frozen(kw_only=True)
class PendingQuestion:
    """A question that waits. Pass its `id` to `answer_question`."""

    id: str
    question: str
    options: tuple[str, ...] = ()
    deadline: float | None = None


@frozen(kw_only=True)
class PendingCall:
    """A call to an external tool. Run it, and pass its `tool_use_id` to `submit_result`."""

    tool_use_id: str
    tool_name: str
    input: JsonObject
    deadline: float | None = None
    rule: str | None = None  # the one that allowed it


@frozen(kw_only=True)
class Schedule:
    """A prompt that is queued at a time. `next_at` is None once it will fire no more."""

    id: str
    text: str = ""
    next_at: datetime | None = None
    cron: str | None = None
    tz: str = "UTC"


@frozen(kw_only=True)
class Worktree:
    """A session's git worktree. `origin` is the folder that it was made from."""

    folder: str
    branch: str
    origin: str
    git_dir: str


@frozen(kw_only=True)
class Status:
    """A session at one moment. `is_streaming` means that a turn is open.

    `blocked` says why the host that answered cannot run the session, or is None if it can.
    """

    session_id: str
    name: str | None
    model: str | None
    is_streaming: bool
    is_compacting: bool
    pending_message_count: int
    queued_messages: tuple[QueuedMessage, ...]
    message_count: int
    pending_approvals: tuple[PendingApproval, ...]
    pending_questions: tuple[PendingQuestion, ...]
    usage: Usage
    cost: float
    context_usage: ContextUsage | None
    pending_calls: tuple[PendingCall, ...] = ()
    agent: str | None = None
    state: State = "idle"
    blocked: str | None = None
    worktree: Worktree | None = None


@frozen(kw_only=True)
class BackgroundTask:
    """A command or a subagent that went on in the background. Times are Unix times.

    A subagent's `id` is that of its session, and its `command` is the start of its task.
    """

    id: str
    command: str
    status: TaskStatus
    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None
    reason: str | None = None
    kind: Literal["command", "subagent"] = "command"


@frozen
class ToolResult:
    """Return this from a tool to mark the call as failed, or to add images or documents.

    Each of `documents` is a PDF or a text file: its bytes, or a pair of its name and its bytes.
    """

    output: str
    stop_reason: StopReason = field(default="completed", validator=in_(get_args(StopReason)))
    images: Sequence[bytes] = field(default=(), kw_only=True, repr=False)
    documents: Sequence[bytes | tuple[str, bytes]] = field(default=(), kw_only=True, repr=False)


@frozen(kw_only=True)
class SessionInfo:
    """A stored session, as `list_sessions` shows it."""

    id: str
    created_at: float
    updated_at: float
    work_dir: str
    metadata: JsonObject
    preview: str
    name: str | None = None
    parent: str | None = None
    forked_from: str | None = None
    agent: str | None = None
    state: State = "idle"
    has_subagents: bool = False


@frozen(kw_only=True)
class CommandInfo:
    """A command that `run_command` knows."""

    name: str
    description: str


@frozen(kw_only=True)
class Stats:
    """Totals over the sessions that one host has loaded."""

    open_sessions: int
    running_turns: int
    queued_prompts: int


@frozen(kw_only=True)
class PromptReceipt:
    id: str
    duplicate: bool
    seq: int  # of its `prompt.queued`
    stuck: ErrorInfo | None = None  # why no host will run it, until somebody mends the session


@frozen(kw_only=True)
class Interrupted:
    interrupted: bool
