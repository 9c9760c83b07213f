"""The request table: all that a caller can ask of a host or of a session.

A request is a frozen value. Its class declares its fields and their checks, its result, and its
route. The HTTP routes, the WebSocket commands, both API documents, the client's calls and the
forwarding between hosts are all made from these classes. Each docstring is the route's summary.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, get_args, get_type_hints

from attrs import asdict, field, fields, frozen

from callboard.messages import checks, events, http
from callboard.messages.conversation import ModelInfo
from callboard.messages.errors import invalid_argument
from callboard.messages.events import CompactionEnded, Event, PromptQueued
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import (
    BackgroundTask,
    CommandInfo,
    Interrupted,
    Order,
    PromptKind,
    PromptReceipt,
    Rewind,
    Schedule,
    SessionInfo,
    Spending,
    State,
    Status,
)

R = TypeVar("R")
Action = Literal[
    "connect", "describe", "list", "watch", "create", "read", "drive", "answer", "fork", "delete",
    "admin",
]  # fmt: skip
Text = Annotated[str, checks.checked_text]
Flag = Annotated[bool, checks.checked_flag]
Count = Annotated[int, checks.required_count]
PromptText = Annotated[str, lambda _, text: checks.checked_prompt(text)]
PromptId = Annotated[str, checks.checked_prompt_id]
AgentName = Annotated[str, checks.checked_agent]
Moment = Annotated[float, checks.checked_moment]
TaskId = Annotated[str, checks.checked_task_id]


@frozen
class Route:
    method: Literal["GET", "POST", "PUT", "DELETE"]  # a GET changes nothing
    path: str  # a name in braces is a field of the request
    action: Action | None  # what `authorize` is asked; None if it is open to all
    repeatable: bool = False  # a second one does no harm, so a client may send it again
    frame: str | None = None  # its name on the WebSocket, if it has one

    @property
    def has_body(self) -> bool:
        return self.method in ("POST", "PUT")


@frozen
class Request(Generic[R]):
    """A request whose result is an R."""

    route: ClassVar[Route]

    def __attrs_post_init__(self) -> None:
        for name, check, is_optional in _checks(type(self)):  # type: ignore[arg-type]
            value = getattr(self, name)
            if not (value is None and is_optional):
                object.__setattr__(self, name, check(name, value))

    @property
    def is_repeatable(self) -> bool:
        return self.route.repeatable or self.route.method == "GET"

    @classmethod
    def result(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    @classmethod
    def path(cls) -> str:
        within = "/sessions/{session_id}" if issubclass(cls, SessionRequest) else ""
        return f"{http.API}{within}/{cls.route.path}".rstrip("/")

    @classmethod
    def path_names(cls) -> list[str]:
        return re.findall(r"{(\w+)}", cls.path())


class SessionRequest(Request[R]):
    """A request to one session. It works on any host, which forwards it if it must."""


class LogRequest(SessionRequest[R]):
    """A request that any host answers from its own fold of the log."""


class InternalRequest(SessionRequest[R]):
    """A request to one session that only a host makes. It is forwarded, and has no route."""


# The host


@frozen
class Health(Request[None]):
    """Whether the host takes work."""

    route = Route("GET", "healthz", None)


@frozen
class ListModels(Request[list[ModelInfo]]):
    """The models that are configured and have their keys."""

    route = Route("GET", "models", "describe")


@frozen
class ListAgents(Request[list[str]]):
    """The names of the agents that this client may choose for a new session."""

    route = Route("GET", "agents", "describe")


@frozen(kw_only=True)
class GetDefaultModel(Request[http.DefaultModel]):
    """The model of a new session that names none."""

    route = Route("GET", "default-model", "describe")
    agent: AgentName | None = None


@frozen
class GetStats(Request[http.HostStats]):
    """How busy the host is."""

    route = Route("GET", "stats", "admin")


@frozen
class RefreshAuth(Request[None]):
    """Reread the providers' credentials."""

    route = Route("POST", "refresh-auth", "admin", repeatable=True)


@frozen
class ShutDown(Request[None]):
    """Answer, and then stop the server. Queued prompts are kept."""

    route = Route("POST", "shutdown", "admin")


@frozen(kw_only=True)
class Watch(Request[None]):
    """Live events of some types from every session, each with its `session_id`."""

    route = Route("GET", "events", "watch", frame="watch")
    types: tuple[str, ...] = ("status.update",)
    metadata: str = "{}"  # JSON text, since it is part of a query


@frozen(kw_only=True)
class ListSessions(Request[list[SessionInfo]]):
    """Stored sessions, newest first. None is loaded."""

    route = Route("GET", "sessions", "list")
    limit: Count = 100
    before: Text | None = None
    metadata: str = "{}"
    state: Annotated[State, checks.one_of(State)] | None = None
    query: Text | None = None
    order: Annotated[Order, checks.one_of(Order)] = "created"
    children: Flag = True
    agent: AgentName | None = None
    parent: Text | None = None


@frozen(kw_only=True)
class CountSessions(Request[http.SessionCounts]):
    """How many sessions are in each state but idle. None is loaded."""

    route = Route("GET", "session-counts", "list")
    metadata: str = "{}"


@frozen(kw_only=True)
class CreateSession(Request[Status]):
    """Start a session. With `exist_ok`, one that exists is returned unchanged."""

    route = Route("POST", "sessions", "create")
    id: Text | None = None
    work_dir: Text | None = None
    model: Text | None = None
    agent: AgentName | None = None
    metadata: JsonObject = field(factory=dict)
    exist_ok: Flag = False
    history: tuple[JsonObject, ...] = ()  # earlier messages, in OpenAI's chat form
    worktree: Flag = False

    @property
    def is_repeatable(self) -> bool:
        return self.exist_ok


@frozen(kw_only=True)
class DeleteSessions(Request[int]):
    """Delete the sessions that match one filter or both. The result is how many."""

    # A POST, since a query would ignore a misspelt filter, and so delete more.
    route = Route("POST", "delete-sessions", "delete")
    metadata: JsonObject = field(factory=dict)
    older_than: Annotated[float | datetime, checks.checked_age] | None = None

    @classmethod
    def matching(
        cls, metadata: JsonObject | None, older_than: float | timedelta | datetime | None
    ) -> DeleteSessions:
        """The request for a caller's arguments."""
        age = None if older_than is None else checks.checked_age("older_than", older_than)
        return cls(metadata=checks.checked_metadata(metadata), older_than=age)

    def cutoff(self) -> float | None:
        """The Unix time after which a session must have no event. Raises if there is no filter."""
        if isinstance(self.older_than, datetime):
            return self.older_than.timestamp()
        if self.older_than is not None:
            return time.time() - self.older_than
        if not self.metadata:
            text = "Say which sessions to delete, with metadata, older_than or both."
            raise invalid_argument(text)
        return None


@frozen(kw_only=True)
class GetUsage(Request[Spending]):
    """What model requests used and cost, those of deleted sessions too. Times are Unix times."""

    route = Route("GET", "usage", "list")
    metadata: str = "{}"
    since: Moment | None = None
    until: Moment | None = None

    @classmethod
    def between(cls, since: Any, until: Any, metadata: str = "{}") -> GetUsage:
        """Each time may also be a datetime."""
        return cls(since=since, until=until, metadata=metadata)


@frozen(kw_only=True)
class GetDailyUsage(Request[http.DailyUsage]):
    """Usage for each day in UTC and each value of one `key` of the sessions' metadata."""

    route = Route("GET", "usage/daily", "list")
    key: Text | None = None  # by default, the host's `tenant_key`
    metadata: str = "{}"
    since: Moment | None = None
    until: Moment | None = None


# A session


@frozen
class GetStatus(LogRequest[Status]):
    """A session's status."""

    route = Route("GET", "", "read")


@frozen
class DeleteSession(SessionRequest[None]):
    """Close a session, and remove all that it stored."""

    route = Route("DELETE", "", "delete")


@frozen(kw_only=True)
class ResumeSession(SessionRequest[Status]):
    """Load a session, as any first use does. This one can carry on a turn that a crash cut."""

    route = Route("POST", "resume", "drive", repeatable=True)
    continue_turn: Flag = False
    agent: AgentName | None = None


@frozen
class CloseSession(SessionRequest[None]):
    """Interrupt the turn and unload the session. The queue waits for its next use."""

    route = Route("POST", "close", "drive", repeatable=True)


@frozen
class StopSession(SessionRequest[None]):
    """Abort, then close."""

    route = Route("POST", "stop", "drive")


@frozen(kw_only=True)
class ForkSession(SessionRequest[Status]):
    """Start a session from a copy of this one."""

    route = Route("POST", "fork", "fork")
    at: str | int | None = None
    id: str | None = None


@frozen(kw_only=True)
class SetModel(SessionRequest[Status]):
    """Use another model from the next request on."""

    route = Route("PUT", "model", "drive", repeatable=True)
    model: Text


@frozen(kw_only=True)
class SetAgent(SessionRequest[Status]):
    """Pass the conversation to another agent, from the next step on."""

    route = Route("PUT", "agent", "drive", repeatable=True)
    agent: AgentName


@frozen
class ReleaseSession(SessionRequest[Status]):
    """End a quarantine, so that the session's work goes on."""

    route = Route("POST", "release", "admin")


@frozen(kw_only=True)
class SetName(SessionRequest[Status]):
    """Name a session."""

    route = Route("PUT", "name", "drive", repeatable=True)
    name: Annotated[str, checks.checked_name]


@frozen(kw_only=True)
class ReadEvents(SessionRequest[list[Event]]):
    """A page of the log. With `Accept: text/event-stream`, a replay and then live events."""

    route = Route("GET", "events", "read")
    after: Count = 0
    limit: Count = 1_000
    live: bool = False  # a stream with no replay


# Prompts and turns


@frozen(kw_only=True)
class SendPrompt(SessionRequest[PromptReceipt]):
    """Queue a prompt. The reply comes once it is durable."""

    route = Route("POST", "prompts", "drive", frame="prompt")
    text: PromptText
    mode: Annotated[PromptKind, checks.checked_mode] = "follow_up"
    prompt_id: PromptId | None = None
    request_id: PromptId | None = None  # a `prompt_id` that also lets the same text be a duplicate
    images: tuple[bytes, ...] = ()
    files: tuple[bytes, ...] = ()  # PDFs and text files
    file_names: tuple[str, ...] = ()  # for the model, in the order of `files`

    @property
    def named_files(self) -> list[tuple[str, bytes]]:
        if self.file_names and len(self.file_names) != len(self.files):
            raise invalid_argument("file_names must have one name for each of the files.")
        return list(zip(self.file_names or ("",) * len(self.files), self.files, strict=True))

    @property
    def is_repeatable(self) -> bool:
        return bool(self.prompt_id or self.request_id)


@frozen(kw_only=True)
class Retry(SessionRequest[PromptReceipt]):
    """Carry on after a failed turn, with no new prompt. Its outcome is found as a prompt's is."""

    route = Route("POST", "retry", "drive")
    prompt_id: PromptId | None = None

    @property
    def is_repeatable(self) -> bool:
        return bool(self.prompt_id)


@frozen(kw_only=True)
class GetOutcome(SessionRequest[http.PromptOutcome | None]):
    """A prompt's outcome, or null if it has none after `wait` seconds."""

    route = Route("GET", "outcome", "read")
    prompt_id: Text
    wait: float = 0


@frozen(kw_only=True)
class Interrupt(SessionRequest[Interrupted]):
    """Stop the running turn. With `prompt_id`, withdraw that prompt or stop the turn it began."""

    route = Route("POST", "interrupt", "drive", frame="interrupt")
    prompt_id: Text | None = None


@frozen
class Abort(SessionRequest[Interrupted]):
    """Clear the queue and interrupt, as one step."""

    route = Route("POST", "abort", "drive")


@frozen
class ClearQueue(SessionRequest[Status]):
    """Drop the queued prompts."""

    route = Route("DELETE", "queue", "drive")


@frozen(kw_only=True)
class Compact(SessionRequest[CompactionEnded]):
    """Replace older history with a summary. The reply comes when that has ended."""

    route = Route("POST", "compact", "drive")
    instructions: Text | None = None


@frozen(kw_only=True)
class RewindSession(SessionRequest[Rewind]):
    """Go back to just before a turn, or an earlier rewind. With `files`, in the work folder too."""

    route = Route("POST", "rewind", "drive")
    turn_id: Text
    files: Flag = False
    rewind_id: PromptId | None = None  # one that the session has had before changes nothing

    @property
    def is_repeatable(self) -> bool:
        return self.rewind_id is not None


@frozen(kw_only=True)
class PreviewRewind(SessionRequest[Rewind]):
    """What a rewind with `files` would do, and its diff. It changes nothing."""

    route = Route("POST", "rewind/preview", "drive", repeatable=True)
    turn_id: Text


@frozen
class ListCommands(SessionRequest[list[CommandInfo]]):
    """The slash commands that the session knows."""

    route = Route("GET", "commands", "read")


@frozen(kw_only=True)
class RunCommand(SessionRequest[PromptReceipt | None]):
    """Run a slash command. A skill is a prompt; the rest answer with `command.output`."""

    route = Route("POST", "commands", "drive")
    text: PromptText


@frozen(kw_only=True)
class ResolveApproval(SessionRequest[None]):
    """Approve or refuse a call. A second answer is a 409."""

    route = Route("POST", "approvals/{tool_use_id}", "answer", frame="approve")
    tool_use_id: Text
    approved: Flag
    feedback: Text | None = None
    by: Text | None = None
    always: Flag = False

    def event(self) -> events.ApprovalResolved:
        return events.ApprovalResolved(**asdict(self))


@frozen(kw_only=True)
class AnswerQuestion(SessionRequest[None]):
    """Answer a question. A second answer is a 409."""

    route = Route("POST", "questions/{question_id}", "answer", frame="answer")
    question_id: Text
    answer: Annotated[str, checks.checked_answer]

    def event(self) -> events.QuestionAnswered:
        return events.QuestionAnswered(id=self.question_id, answer=self.answer)


@frozen(kw_only=True)
class SubmitResult(SessionRequest[None]):
    """Give a call to an external tool its result. A second result is a 409."""

    route = Route("POST", "calls/{tool_use_id}", "answer", frame="submit")
    tool_use_id: Text
    output: Text
    failed: Flag = False

    def event(self) -> events.ToolSubmitted:
        return events.ToolSubmitted(**asdict(self))


Answer = ResolveApproval | AnswerQuestion | SubmitResult


# Schedules


@frozen(kw_only=True)
class AddSchedule(SessionRequest[Schedule]):
    """Queue a prompt later: `at` a time, `after` some seconds, or whenever a `cron` line says."""

    route = Route("POST", "schedules", "drive")
    text: PromptText
    at: Annotated[datetime, checks.checked_time] | None = None
    after: Annotated[float, checks.checked_seconds] | None = None
    cron: Text | None = None
    tz: Text = "UTC"
    schedule_id: PromptId | None = None

    @property
    def is_repeatable(self) -> bool:
        return self.schedule_id is not None


@frozen
class ListSchedules(LogRequest[list[Schedule]]):
    """The schedules that have yet to fire, soonest first."""

    route = Route("GET", "schedules", "read")


@frozen(kw_only=True)
class CancelSchedule(SessionRequest[bool]):
    """Stop a schedule from firing again. The result is false if it would not have."""

    route = Route("POST", "schedules/cancel", "drive", repeatable=True)
    schedule_id: Text


# Background tasks


@frozen(kw_only=True)
class ListTasks(LogRequest[list[BackgroundTask]]):
    """The session's background tasks."""

    route = Route("GET", "tasks", "read")
    active_only: bool = False


@frozen(kw_only=True)
class ReadOutput(SessionRequest[str]):
    """A task's output. `offset` and `limit` count characters."""

    route = Route("GET", "tasks/{task_id}/output", "read")
    task_id: TaskId
    offset: Count = 0
    limit: Count | None = None


@frozen(kw_only=True)
class StopTask(SessionRequest[None]):
    """Stop a task. The reply comes once it has exited."""

    route = Route("POST", "tasks/{task_id}/stop", "drive", repeatable=True)
    task_id: TaskId
    reason: Text | None = None


# Between hosts


@frozen(kw_only=True)
class QueuePrompt(InternalRequest[PromptReceipt]):
    """A SendPrompt whose images and files are stored."""

    queued: PromptQueued
    by_text: bool  # the same content as a queued prompt makes it a duplicate, as the same id does


@frozen(kw_only=True)
class Say(InternalRequest[None]):
    """Publish a slash command's answer."""

    text: str


@frozen
class Restrict(InternalRequest[Status]):
    """Give the session only a tenant's rights, from now on and on every host."""


@frozen(kw_only=True)
class SetClientTools(InternalRequest[Status]):
    """Offer the model the tools that a chat client runs, in place of its earlier ones."""

    tools: tuple[JsonObject, ...]  # each has the fields of a ToolSpec


REQUESTS: dict[str, type[Request[Any]]] = {
    name: kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and issubclass(kind, Request) and not name.endswith("Request")
}
ROUTED = [kind for kind in REQUESTS.values() if not issubclass(kind, InternalRequest)]


@cache
def _checks(kind: type[Request[Any]]) -> list[tuple[str, Callable[[str, Any], object], bool]]:
    """Each field that has a check in its annotation, the check, and whether it may be None."""
    hints = get_type_hints(kind, include_extras=True)
    return [
        (each.name, check, each.default is None)
        for each in fields(kind)
        for hint in (hints[each.name], *get_args(hints[each.name]))
        for check in getattr(hint, "__metadata__", ())
    ]
