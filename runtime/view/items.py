"""What a front end draws. As JSON, an item's `type` says which class it is.

An item with the `type` and the `id` of an earlier one is a later state of the same thing.
"""

from __future__ import annotations

from typing import Any, Literal

from attrs import field, frozen

from callboard.messages.errors import ErrorInfo
from callboard.messages.events import CompactionReason
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import (
    Document,
    Image,
    OutcomeKind,
    PendingApproval,
    PendingQuestion,
    PromptSource,
    Status,
    TaskStatus,
    Usage,
)

BlockKind = Literal["text", "thinking"]
CallState = Literal[
    "requested",
    "rewritten",
    "needs_approval",
    "needs_answer",
    "needs_result",
    "running",
    "suspended",
    "completed",
    "failed",
    "aborted",
    "cancelled",
]
NoticeKind = Literal[
    "agent", "command", "external", "forked", "limit", "paused", "quarantined", "rejected",
    "released", "repaired", "resumed", "rewound", "schedule", "subagent", "task",
]  # fmt: skip


@frozen(kw_only=True)
class UserMessage:
    """A prompt, which is queued and then delivered to the model or dropped.

    A dropped one has only its `id`.
    """

    type: Literal["user"] = "user"
    id: str
    state: Literal["queued", "delivered", "dropped"]
    text: str = ""
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    source: PromptSource = "user"


@frozen(kw_only=True)
class Delta:
    """More of the block that the model is writing. One block is written at a time.

    If a ReplyEnd or a TurnEnd comes before its Block, the block is lost, so stop showing it.
    """

    type: Literal["delta"] = "delta"
    id: str
    kind: BlockKind
    text: str
    offset: int  # the characters before `text`; with 0, forget any that came under this id


@frozen(kw_only=True)
class Block:
    """A whole piece of the model's text or thinking."""

    type: Literal["block"] = "block"
    id: str
    kind: BlockKind
    text: str
    streamed: int = 0  # how many of its first characters have come as deltas


@frozen(kw_only=True)
class ReplyEnd:
    """The end of one model request. If it is `void`, take back all that it showed."""

    type: Literal["reply_end"] = "reply_end"
    ids: tuple[str, ...] = ()  # of its blocks and its calls
    void: bool = False
    is_whole: bool = False  # the model ended it, and no failure or interrupt did


@frozen(kw_only=True)
class ToolCall:
    """A call, which comes again each time its state changes.

    It is `rewritten` when a hook changes its input, and `suspended` while no host runs it. If it
    was requested before the view's first event, it has no name and no input.
    """

    type: Literal["call"] = "call"
    id: str
    state: CallState = "requested"
    name: str = ""
    input: JsonObject = field(factory=dict)
    raw_input: str | None = None  # set if the arguments were not a whole JSON object
    output: str = ""  # once it has ended, what the model was told
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    reason: str | None = None  # why it was cancelled
    task_id: str | None = None  # the Task in which its work goes on, after the call has completed
    subagent: str | None = None  # the session that does its work

    @property
    def has_ended(self) -> bool:
        """Whether this is its last state."""
        return self.state in ("completed", "failed", "aborted", "cancelled")


@frozen(kw_only=True)
class ToolOutput:
    """More of a running call's live output."""

    type: Literal["output"] = "output"
    id: str
    text: str
    snapshot: bool = False  # this View's first; it replaces what an earlier View gave of the call


@frozen(kw_only=True)
class Approval:
    """A request for the user's consent. It is withdrawn if its call or its turn goes on without."""

    type: Literal["approval"] = "approval"
    id: str
    state: Literal["pending", "approved", "denied", "withdrawn"] = "pending"
    request: PendingApproval
    by: str | None = None  # who decided


@frozen(kw_only=True)
class Question:
    """A question for the user. It is withdrawn if its call or its turn goes on with no answer."""

    type: Literal["question"] = "question"
    id: str
    state: Literal["pending", "answered", "withdrawn"] = "pending"
    request: PendingQuestion
    answer: str = ""


@frozen(kw_only=True)
class Notice:
    """Something to tell the user that is neither their words nor the model's."""

    type: Literal["notice"] = "notice"
    kind: NoticeKind
    text: str  # ready to show
    level: str = "info"  # or "warning" or "error"
    detail: str = ""  # the id or name that it is about, a reason, or a task's whole report


@frozen(kw_only=True)
class Retry:
    """A model request failed, and will be made again after `delay` seconds."""

    type: Literal["retry"] = "retry"
    message: str
    delay: float


@frozen(kw_only=True)
class Compaction:
    """The start or the end of a compaction of the history."""

    type: Literal["compaction"] = "compaction"
    state: Literal["running", "done", "interrupted", "failed"]
    reason: CompactionReason | None = None  # only while it runs
    summary: str = ""
    tokens_before: int = 0
    tokens_after: int | None = None
    error: ErrorInfo | None = None


@frozen(kw_only=True)
class Task:
    """The start or the end of a background task. Only its start has `command` and `notify`."""

    type: Literal["task"] = "task"
    id: str
    state: TaskStatus
    command: str = ""
    notify: bool = False  # the model will be told when it ends
    exit_code: int | None = None


@frozen(kw_only=True)
class TurnStart:
    """The start of a turn."""

    type: Literal["turn_start"] = "turn_start"
    id: str | None = None


@frozen(kw_only=True)
class TurnEnd:
    """The end of a turn. No block or call stays open after it."""

    type: Literal["turn_end"] = "turn_end"
    id: str | None = None
    outcome: OutcomeKind
    prompt_ids: tuple[str, ...] = ()
    usage: Usage = Usage()
    cost: float = 0.0
    error: ErrorInfo | None = None
    limit: str | None = None  # the code of the limit that ended it, which a Notice has explained


@frozen(kw_only=True)
class Rewound:
    """Which turns a rewind has taken out of the conversation, and which it has brought back."""

    type: Literal["rewound"] = "rewound"
    id: str  # to undo it, rewind to this
    removed: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()
    files: bool = False


@frozen(kw_only=True)
class Span:
    """A stretch of a turn, in Unix times. Only a Timeline gives these.

    A tool's has its call's id. A model call's comes only once it has ended.
    """

    type: Literal["span"] = "span"
    id: str
    kind: Literal["turn", "model", "tool", "wait", "retry", "compaction"]
    label: str = ""
    start: float
    end: float | None = None
    outcome: Literal["done", "failed", "stopped", "cut"] = "done"  # a crash leaves no true `end`
    tokens: int = 0
    cost: float = 0.0


@frozen(kw_only=True)
class Rendered:
    """The Markdown of the item before it, or a call's diff. Only the server gives these.

    A node is a text, or a list of a tag, its attributes and its children. They follow the first
    `keep` nodes that came under this id.
    """

    type: Literal["rendered"] = "rendered"
    id: str
    nodes: tuple[Any, ...]
    keep: int = 0


@frozen(kw_only=True)
class Setting:
    """A value that the session has been given."""

    type: Literal["setting"] = "setting"
    name: Literal["model", "name", "work_dir"]
    value: str


@frozen(kw_only=True)
class StatusChange:
    """The session's status, each time it changes. A log has none."""

    type: Literal["status"] = "status"
    status: Status


Item = (
    UserMessage
    | Delta
    | Block
    | ReplyEnd
    | ToolCall
    | ToolOutput
    | Approval
    | Question
    | Notice
    | Retry
    | Compaction
    | Task
    | TurnStart
    | TurnEnd
    | Rewound
    | Span
    | Rendered
    | Setting
    | StatusChange
)
