"""Events: the facts that a session logs and publishes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from attrs import asdict, evolve, field, fields_dict, frozen

from callboard.messages.errors import ErrorInfo
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import (
    Budget,
    ContextUsage,
    Document,
    Image,
    ImportedCall,
    OutcomeKind,
    Permission,
    PromptKind,
    PromptSource,
    RestoredMessage,
    Rewind,
    SeenLines,
    Status,
    StopReason,
    TaskStatus,
    Usage,
    Worktree,
)

CANCELLED_RESULT_CONTENT = "The call was interrupted before it ran. It had no effect."
SESSION_CLOSED = "session closed"  # the reason of a task that its session stopped

CompactionReason = Literal["manual", "threshold", "overflow"]
EventType = Literal[
    "session.created", "session.configured", "session.model", "session.restricted",
    "session.name", "session.forked", "log.repaired", "prompt.queued", "prompt.dropped",
    "message.append", "command.invoked", "turn.started", "task.completed", "turn.ended",
    "output.rejected", "limit.reached", "model.text", "model.thinking",
    "model.request-completed", "model.request-failed", "tool.requested", "tool.screened",
    "tool.started", "tool.completed", "tool.cancelled", "user.interrupted",
    "approval.requested", "approval.resolved", "rules.granted",
    "question.asked", "question.answered",
    "compaction.started", "compaction.ended", "background.started", "background.ended",
    "subagent.started", "subagent.spent", "text.delta", "thinking.delta", "tool.delta",
    "status.update", "command.output", "session.agent", "session.recovery", "session.quarantined",
    "session.released", "session.closed", "session.deleted", "log.upgraded", "turn.paused",
    "turn.resumed", "tool.deferred", "tool.submitted", "tool.suspended", "tool.resumed",
    "schedule.created", "schedule.cancelled", "model.corrected", "message.imported",
    "session.rewound", "files.restored", "subagent.assigned", "subagent.suspended",
    "subagent.stopped", "subagent.reported", "subagent.unheard",
]  # fmt: skip


@frozen
class Payload:
    type: ClassVar[EventType]
    durable: ClassVar[bool] = True


@frozen(kw_only=True, slots=False)  # made for every delta, and frozen slots are slow to fill
class Event:
    """Something that happened. `seq` is its place in the session's log, or None if not logged."""

    session_id: str
    seq: int | None
    ts: float
    turn_id: str | None
    payload: Any  # a Payload; Any, so that a check of `type` is enough to read its fields

    @property
    def type(self) -> EventType:
        """Such as "text.delta". It says which class `payload` has."""
        name: EventType = self.payload.type
        return name


@frozen(kw_only=True)
class SessionCreated(Payload):
    """The first event of every log: the settings that the session began with."""

    type = "session.created"
    format: int
    work_dir: str = "."
    metadata: JsonObject = field(factory=dict)
    model: str | None = None
    instructions: str | None = None
    permission: Permission = "ask"
    tools: tuple[str, ...] = ()
    own_keys: tuple[str, ...] = ()  # the providers for which it must not use the host's key
    forked_from: str | None = None
    guards: tuple[str, ...] = ()  # what it must not run without, though no log can hold it
    turn_budget: Budget | None = None
    session_budget: Budget | None = None
    parent: str | None = None
    depth: int = 0
    chosen: JsonObject = field(factory=dict)  # its own choices, where others follow the Harness
    own_model: bool = False  # it is an object, and not the Harness's
    own: tuple[str, ...] = ()  # which of its instructions, tools and model are not its agent's
    agent: str | None = None
    earlier_agents: tuple[str, ...] = ()  # these five are as in `session.agent`
    bound_by: tuple[str, ...] = ()
    max_permission: Permission = "allow"
    last_turn_budget: Budget | None = None
    last_session_budget: Budget | None = None
    parked: bool = False  # these two are as in `session.recovery`
    served: bool = False
    worktree: Worktree | None = None

    def following(self, passed: SessionAgent) -> SessionCreated:
        """With that event's agents. A first one that the host gives replaces what was its own."""
        own = self.own if self.agent or passed.bound_by else ()
        return evolve(self, **asdict(passed, recurse=False), own=own)

    def passed_on(self) -> SessionAgent:
        """The part of it that says which agents the session follows."""
        return SessionAgent(**{key: getattr(self, key) for key in fields_dict(SessionAgent)})

    def configured(self) -> SessionConfigured:
        """The part of it that can change later."""
        return SessionConfigured(
            **{key: getattr(self, key) for key in fields_dict(SessionConfigured)}
        )


@frozen(kw_only=True)
class SessionConfigured(Payload):
    """The session's settings from here on, as after a resume with overrides."""

    type = "session.configured"
    work_dir: str
    instructions: str | None
    permission: Permission
    tools: tuple[str, ...]
    own_keys: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()
    turn_budget: Budget | None = None
    session_budget: Budget | None = None
    chosen: JsonObject = field(factory=dict)
    own: tuple[str, ...] = ()


@frozen(kw_only=True)
class SessionAgent(Payload):
    """The session's agent from the next step on. In the two lists, "" stands for no agent."""

    type = "session.agent"
    agent: str | None = None
    earlier_agents: tuple[str, ...] = ()  # their budgets still apply
    bound_by: tuple[str, ...] = ()  # a model handed it on, so their hooks and sandbox still apply
    max_permission: Permission = "allow"  # what it had when a model handed it on
    last_turn_budget: Budget | None = None  # these two stand in for an earlier agent that is gone
    last_session_budget: Budget | None = None


@frozen(kw_only=True)
class SessionRecovery(Payload):
    """Who carries on the session's unfinished work from here on."""

    type = "session.recovery"
    parked: bool  # nobody, until a caller asks or a schedule fires
    served: bool  # a host with `recovery="all"`, even if the session has no agent


@frozen(kw_only=True)
class SessionQuarantined(Payload):
    """Its hosts kept dying under it, so no host runs it until it is released."""

    type = "session.quarantined"
    reason: str


@frozen(kw_only=True)
class SessionReleased(Payload):
    """The quarantine has ended."""

    type = "session.released"


@frozen(kw_only=True)
class SessionClosed(Payload):
    """The session was closed on this host. Only `Harness.subscribe` gets this."""

    type = "session.closed"
    durable = False


@frozen(kw_only=True)
class SessionDeleted(Payload):
    """This host has deleted the session. Only `Harness.subscribe` gets this."""

    type = "session.deleted"
    durable = False


@frozen(kw_only=True)
class SessionModel(Payload):
    """The model for every request from here on."""

    type = "session.model"
    model: str
    own_model: bool = False
    context_window: int | None = None  # None if the model is only known by its name so far


@frozen(kw_only=True)
class SessionRestricted(Payload):
    """A tenant has used the session, so from here on it has only a tenant's rights."""

    type = "session.restricted"


@frozen(kw_only=True)
class SessionName(Payload):
    """The session's name from here on, and what it cost if a model chose it."""

    type = "session.name"
    name: str
    usage: Usage = Usage()
    cost: float = 0.0


@frozen(kw_only=True)
class SessionForked(Payload):
    """The events before this one are a copy of another session's."""

    type = "session.forked"
    source: str
    at: int


@frozen(kw_only=True)
class SessionRewound(Payload):
    """The conversation is again as it was just before `before`, a turn or an earlier rewind.

    The model keeps its first `kept_messages`, and gets the `restored` ones after them.
    """

    type = "session.rewound"
    rewind_id: str
    before: str
    files: bool = False  # `files.restored` follows
    removed_turns: tuple[str, ...] = ()
    returned_turns: tuple[str, ...] = ()  # which an earlier rewind had removed
    not_undone: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # for the next prompt: the ends of the kept turns' subagents
    kept_messages: int = 0
    restored: tuple[RestoredMessage, ...] = ()
    message_count: int = 0
    context_usage: ContextUsage | None = None

    def result(self, files: FilesRestored | None = None) -> Rewind:
        """What `rewind` returns, given the `files.restored` that followed."""
        files = files or FilesRestored(rewind_id=self.rewind_id)
        return Rewind(
            id=self.rewind_id,
            restored=files.restored,
            conflicts=files.conflicts,
            not_undone=self.not_undone + files.not_undone,
        )


@frozen(kw_only=True)
class FilesRestored(Payload):
    """A rewind has finished with the work folder."""

    type = "files.restored"
    rewind_id: str
    restored: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    not_undone: tuple[str, ...] = ()


@frozen(kw_only=True)
class LogRepaired(Payload):
    """Damaged bytes were taken out of the log, and kept in the file `saved_as`."""

    type = "log.repaired"
    dropped_bytes: int
    saved_as: str
    lost_events: int = 0  # the numbers that are missing between the records that were kept


@frozen(kw_only=True)
class LogUpgraded(Payload):
    """The events after this one have a newer format than the log began with."""

    type = "log.upgraded"
    format: int
    upgraded_from: int


@frozen(kw_only=True)
class ScheduleCreated(Payload):
    """`text` will be queued as a prompt at `next_at`, and then whenever `cron` says."""

    type = "schedule.created"
    schedule_id: str
    text: str
    next_at: float
    cron: str | None = None
    tz: str = "UTC"


@frozen(kw_only=True)
class ScheduleCancelled(Payload):
    """A schedule will fire no more."""

    type = "schedule.cancelled"
    schedule_id: str


@frozen(kw_only=True)
class PromptQueued(Payload):
    """A prompt was accepted. It will be delivered or dropped, once."""

    type = "prompt.queued"
    prompt_id: str
    kind: PromptKind
    text: str
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    source: PromptSource = "user"
    expansion: str | None = None
    output_schema: JsonObject | None = None
    # A firing and its prompt are one event, so that a crash cannot part them.
    schedule_id: str | None = None
    next_at: float | None = None  # when that schedule fires again


@frozen(kw_only=True)
class PromptDropped(Payload):
    """A queued prompt will never run."""

    type = "prompt.dropped"
    prompt_id: str
    reason: str


@frozen(kw_only=True)
class MessageAppended(Payload):
    """A prompt has left the queue and entered the conversation."""

    type = "message.append"
    prompt_id: str
    text: str
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    source: PromptSource = "user"
    output_schema: JsonObject | None = None


@frozen(kw_only=True)
class MessageImported(Payload):
    """One message of the history that the session was created with."""

    type = "message.imported"
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    calls: tuple[ImportedCall, ...] = ()  # an assistant's
    call_id: str = ""  # the call that a tool's message answers


@frozen(kw_only=True)
class CommandInvoked(Payload):
    """As MessageAppended, for a prompt that a skill's slash command made."""

    type = "command.invoked"
    prompt_id: str
    text: str
    expansion: str = ""  # what the model reads in place of `text`


@frozen(kw_only=True)
class TurnStarted(Payload):
    """A turn has begun. Its events have this one's `turn_id`."""

    type = "turn.started"
    prompt_id: str | None = None


@frozen(kw_only=True)
class TurnPaused(Payload):
    """This host leaves the turn open on purpose, for a later load to carry on."""

    type = "turn.paused"
    seconds: float = 0.0  # of work so far, less all waiting
    cut: tuple[str, ...] = ()  # as in `turn.resumed`, which will repeat it, if its host had died


@frozen(kw_only=True)
class TurnResumed(Payload):
    """A host carries on a turn that an earlier load left open."""

    type = "turn.resumed"
    seconds: float = 0.0
    cut: tuple[str, ...] = ()  # if its host died: the tools that were in use, or "" for the model


@frozen(kw_only=True)
class TaskCompleted(Payload):
    """The model has given its last reply. `turn.ended` follows."""

    type = "task.completed"


@frozen(kw_only=True)
class TurnEnded(Payload):
    """The turn's outcome, which is that of each of its `prompt_ids`, and its totals."""

    type = "turn.ended"
    outcome: OutcomeKind
    prompt_ids: tuple[str, ...] = ()
    text: str = ""
    usage: Usage = Usage()
    cost: float = 0.0
    error: ErrorInfo | None = None
    output: Any = None
    seconds: float = 0.0


@frozen(kw_only=True)
class OutputRejected(Payload):
    """A reply did not fit the `output_type`, so the model is asked again."""

    type = "output.rejected"
    reason: str


@frozen(kw_only=True)
class ModelCorrected(Payload):
    """The model repeated its calls, or wrote one as text. It is sent `text`, and asked again."""

    type = "model.corrected"
    reason: Literal["repeats", "call_as_text"]
    text: str


@frozen(kw_only=True)
class LimitReached(Payload):
    """A budget ran out while work was under way, which is now stopped."""

    type = "limit.reached"
    error: ErrorInfo


@frozen(kw_only=True)
class ModelText(Payload):
    """One whole block of a reply's text. It replaces the deltas before it."""

    type = "model.text"
    text: str


@frozen(kw_only=True)
class ModelThinking(Payload):
    """One whole block of the model's thinking."""

    type = "model.thinking"
    text: str
    opaque: str | None = None
    origin: str | None = None


@frozen(kw_only=True)
class RequestCompleted(Payload):
    """A model request has ended well. Its blocks came before this event."""

    type = "model.request-completed"
    model: str | None = None
    stop_reason: str = "end"
    usage: Usage = Usage()
    cost: float = 0.0
    context_usage: ContextUsage | None = None


@frozen(kw_only=True)
class RequestFailed(Payload):
    """Unless the kind is `cancelled`, the blocks and deltas of that request are void."""

    type = "model.request-failed"
    kind: str
    message: str = ""
    retry_in: float | None = None
    usage: Usage | None = None  # None if its provider did not take it on
    cost: float = 0.0

    @property
    def steps(self) -> int:
        """A step is a whole reply, even one that a hook then denied."""
        return int(self.kind == "hook.denied" and self.usage is not None)


@frozen(kw_only=True)
class ToolRequested(Payload):
    """The model has asked for a call. It ends in a ToolCompleted or a ToolCancelled."""

    type = "tool.requested"
    tool_use_id: str
    tool_name: str
    input: JsonObject
    raw_input: str | None = None  # set if the arguments were not a whole JSON object
    exact_input: str | None = None  # as JSON text, if a float in `input` has lost digits
    opaque: str | None = None
    origin: str | None = None


@frozen(kw_only=True)
class ToolScreened(Payload):
    """What the hooks made of a call. With no `ruling`, the session's permission decides."""

    type = "tool.screened"
    tool_use_id: str
    ruling: Literal["allow", "ask", "deny"] | None = None
    reason: str | None = None
    input: JsonObject | None = None  # in place of the model's


@frozen(kw_only=True)
class ToolStarted(Payload):
    """The call may have had effects from here on."""

    type = "tool.started"
    tool_use_id: str
    idempotent: bool = False
    rule: str | None = None  # the one that decided


@frozen(kw_only=True)
class ToolSuspended(Payload):
    """A call has stopped running, but stays open, since it is safe to run it again."""

    type = "tool.suspended"
    tool_use_id: str
    ran: bool = True  # False if its host left between its start and its running


@frozen(kw_only=True)
class ToolResumed(Payload):
    """A suspended call runs again."""

    type = "tool.resumed"
    tool_use_id: str


@frozen(kw_only=True)
class ToolDeferred(Payload):
    """A call to an external tool waits for `submit_result`. It may have effects from here on."""

    type = "tool.deferred"
    tool_use_id: str
    tool_name: str
    input: JsonObject
    deadline: float | None = None
    rule: str | None = None  # the one that decided


@frozen(kw_only=True)
class ToolSubmitted(Payload):
    """An external call's result has come. The model gets it in the `tool.completed`."""

    type = "tool.submitted"
    tool_use_id: str
    output: str = ""
    failed: bool = False
    unanswered: bool = False


@frozen(kw_only=True)
class ToolCompleted(Payload):
    """A call's result, as the model reads it. `stop_reason` says whether it failed."""

    type = "tool.completed"
    tool_use_id: str
    output: str
    stop_reason: StopReason
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    seen: SeenLines | None = None


@frozen(kw_only=True)
class ToolCancelled(Payload):
    """A call has ended with no result. The model reads `model_text` instead."""

    type = "tool.cancelled"
    tool_use_id: str
    reason: str
    model_text: str
    rule: str | None = None  # the one that decided


@frozen(kw_only=True)
class UserInterrupted(Payload):
    """The turn is being stopped, with these calls still open."""

    type = "user.interrupted"
    pending_tool_use_ids: tuple[str, ...] = ()


@frozen(kw_only=True)
class ApprovalRequested(Payload):
    """A call waits for `resolve_approval`. Show `input` to whoever decides."""

    type = "approval.requested"
    tool_use_id: str
    tool_name: str
    input: JsonObject
    deadline: float | None = None
    reason: str | None = None
    replaces: str | None = None
    rule: str | None = None  # the one that decided
    suggested_rules: tuple[str, ...] = ()  # what an answer with `always` would allow


@frozen(kw_only=True)
class ApprovalResolved(Payload):
    """An approval was given or refused."""

    type = "approval.resolved"
    tool_use_id: str
    approved: bool
    feedback: str | None = None
    by: str | None = None
    unanswered: bool = False  # nobody decided: its time ran out, or the work that asked has ended
    always: bool = False  # a `rules.granted` goes with it


@frozen(kw_only=True)
class RulesGranted(Payload):
    """An approval was answered with `always`. These allow rules hold until the agent changes."""

    type = "rules.granted"
    rules: tuple[str, ...]


@frozen(kw_only=True)
class QuestionAsked(Payload):
    """The model waits for `answer_question`."""

    type = "question.asked"
    id: str  # that of the call which asks
    question: str
    options: tuple[str, ...] = ()
    deadline: float | None = None


@frozen(kw_only=True)
class QuestionAnswered(Payload):
    """A question's answer, which the model gets as its call's result."""

    type = "question.answered"
    id: str
    answer: str
    unanswered: bool = False


@frozen(kw_only=True)
class CompactionStarted(Payload):
    """Older history is being summarised. Prompts wait until that has ended."""

    type = "compaction.started"
    reason: CompactionReason = "manual"


@frozen(kw_only=True)
class CompactionEnded(Payload):
    """If it is `done`, the summary stands for all but the last `kept_messages` of the history."""

    type = "compaction.ended"
    outcome: Literal["done", "interrupted", "failed"]
    summary: str = ""
    kept_messages: int = 0
    tokens_before: int = 0
    context_usage: ContextUsage | None = None
    usage: Usage = Usage()
    cost: float = 0.0
    error: ErrorInfo | None = None


@frozen(kw_only=True)
class BackgroundStarted(Payload):
    """A command goes on in the background, as the task `task_id`."""

    type = "background.started"
    task_id: str
    command: str
    notify: bool = False
    watch: bool = False  # lines of its output may wake the session


@frozen(kw_only=True)
class BackgroundEnded(Payload):
    """A background task has exited, was killed, or was lost with its host."""

    type = "background.ended"
    task_id: str
    status: TaskStatus
    exit_code: int | None = None
    reason: str | None = None


@frozen(kw_only=True)
class SubagentStarted(Payload):
    """A call has started the child session `session_id`."""

    type = "subagent.started"
    tool_use_id: str
    session_id: str
    prompt_id: str | None = None  # of the child's task; format 1 has none


@frozen(kw_only=True)
class SubagentSpent(Payload):
    """What a child session has spent, which counts against this one's budgets."""

    type = "subagent.spent"
    session_id: str
    child_seq: int = 0  # of the child's event that this repeats
    steps: int = 0
    usage: Usage = Usage()
    cost: float = 0.0


@frozen(kw_only=True)
class SubagentAssigned(Payload):
    """A call has given the background subagent `session_id` its task, or a later message."""

    type = "subagent.assigned"
    session_id: str
    tool_use_id: str  # which is also the id of the child's prompt
    tool_name: str
    text: str


@frozen(kw_only=True)
class SubagentSuspended(Payload):
    """A background subagent only waits, and needs no host until it has an answer or a message."""

    type = "subagent.suspended"
    session_id: str


@frozen(kw_only=True)
class SubagentStopped(Payload):
    """A background subagent is to do no more work. Its report will not wake the session."""

    type = "subagent.stopped"
    session_id: str
    reason: str


@frozen(kw_only=True)
class SubagentReported(Payload):
    """A background subagent's result, for what the calls `tool_use_ids` assigned to it."""

    type = "subagent.reported"
    session_id: str
    tool_use_ids: tuple[str, ...]
    status: TaskStatus
    text: str = ""
    child_seq: int = 0  # how far its log has been read


@frozen(kw_only=True)
class SubagentUnheard(Payload):
    """A report was dropped from the queue. The model gets its `text` with the next prompt."""

    type = "subagent.unheard"
    text: str


@frozen(kw_only=True)
class TextDelta(Payload):
    """The next piece of a reply's text. It is never logged."""

    type = "text.delta"
    durable = False
    text: str
    snapshot: bool = False  # all of the block so far, for a subscriber who has just joined


@frozen(kw_only=True)
class ThinkingDelta(Payload):
    """The next piece of the model's thinking. It is never logged."""

    type = "thinking.delta"
    durable = False
    text: str
    snapshot: bool = False


@frozen(kw_only=True)
class ToolDelta(Payload):
    """Live output from a running call. It is never logged."""

    type = "tool.delta"
    durable = False
    tool_use_id: str
    text: str
    offset: int = 0  # the characters of this run's output that came before `text`
    snapshot: bool = False  # the end of the output so far, for a subscriber who has just joined


@frozen(kw_only=True)
class StatusUpdate(Payload):
    """The status after a change, with long lists cut short. It is never logged."""

    type = "status.update"
    durable = False
    status: Status


@frozen(kw_only=True)
class CommandOutput(Payload):
    """A slash command's answer, or a warning, for the user. It is never logged."""

    type = "command.output"
    durable = False
    level: str
    message: str


Asked = ApprovalRequested | QuestionAsked | ToolDeferred
Answered = ApprovalResolved | QuestionAnswered | ToolSubmitted


def attachment_ids(payload: Payload) -> list[str]:
    """The ids of its images and documents, which are stored beside the log."""
    attached = (*getattr(payload, "images", ()), *getattr(payload, "documents", ()))
    return [each.id for each in attached]


def find_dangling_tool_use_ids(events: Iterable[Event]) -> list[str]:
    """Return the ids of the calls that were requested and have no terminal event, in order."""
    dangling: dict[str, None] = {}
    for event in events:
        match event.payload:
            case ToolRequested(tool_use_id=call_id):
                dangling[call_id] = None
            case ToolCompleted(tool_use_id=call_id) | ToolCancelled(tool_use_id=call_id):
                dangling.pop(call_id, None)
    return list(dangling)
