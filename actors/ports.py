"""What the actors need from the outside world. The runtime supplies the adapters."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Mapping, Sequence
from signal import Signals
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from attrs import asdict, field, frozen

from callboard.actors.capacity import Share
from callboard.actors.fallbacks import Choice
from callboard.messages.commands import Command
from callboard.messages.conversation import (
    Model as Model,
    ModelReply,
    ModelRequest,
    SummaryRequest,
    ToolSpec,
)
from callboard.messages.errors import CallboardError
from callboard.messages.events import (
    ApprovalRequested,
    Event,
    QuestionAsked,
    SubagentSpent,
    SubagentStarted,
    ToolCompleted,
    ToolDeferred,
    ToolRequested,
    ToolScreened,
    ToolStarted,
    ToolSubmitted,
    TurnEnded,
)
from callboard.messages.json_safe import JsonObject
from callboard.messages.requests import GetDailyUsage, GetUsage, ListSessions
from callboard.messages.values import (
    Budget,
    Document,
    Image,
    Limits,
    ModelSettings,
    Order,
    SeenLines,
    SessionInfo,
    Spending,
    State,
)


@frozen
class Unusable:
    """A call to no tool, or with arguments that its tool does not take."""

    reason: str


@frozen
class Ruling:
    """What the rules and the permission together say of a call."""

    verdict: Literal["run", "ask", "refuse", "deny"]
    rule: str | None = None  # the one that decided. If it asks, no hook can answer for the user.
    reason: str | None = None
    suggested_rules: tuple[str, ...] = ()


Verdict = Ruling | Unusable | QuestionAsked
Report = Callable[[str | SubagentStarted | SubagentSpent], object]  # a string is live output


class Resource(Protocol):
    async def close(self) -> None:
        """Give up all that it holds."""


@frozen(kw_only=True)
class Earlier:
    """What a call that runs again needs to know of its past."""

    submitted: ToolSubmitted | None = None
    child: SubagentStarted | None = None
    child_seq: int = 0  # of the last of that child's events whose spending is logged


class Suspend(BaseException):
    """A call raises this to stop running and stay open. It runs again when it has an answer."""


LEAVING = "leaving"  # the message of a cancellation after which the call may run again


class Toolbox(Protocol):
    """One session's tools, under its permission."""

    @property
    def specs(self) -> Sequence[ToolSpec]: ...

    def screen(
        self, calls: Sequence[ToolRequested], seen: Mapping[str, Sequence[SeenLines]]
    ) -> Awaitable[Sequence[ToolScreened]] | None:
        """Validate a new reply's calls, and return the hooks' work on them, if any."""

    def screen_again(
        self, calls: Sequence[ToolRequested]
    ) -> Awaitable[Sequence[ToolScreened]] | None:
        """The work of hooks and rules, if any, on calls that an earlier load left unstarted."""

    def verdict(
        self, call: ToolRequested, approving: JsonObject | None, granted: Sequence[str]
    ) -> Verdict:
        """`approving` is the input that a pending approval shows, which the call must keep.

        `granted` has the allow rules that the user gave by answering "always".
        A question is not run at all: the user's answer is its result.
        """

    def approval(self, call_id: str) -> ApprovalRequested:
        """What to show whoever must approve a call that has its verdict."""

    def start(self, call_id: str) -> ToolStarted | ToolDeferred:
        """The event with which a call that has its verdict begins."""

    async def call(self, call: ToolRequested, report: Report, earlier: Earlier) -> ToolCompleted:
        """A tool's failure is a result, never an exception."""


Summarizer = Callable[[SummaryRequest], Awaitable[str]]
Respond = Callable[[Model, ModelRequest, "Setup"], Awaitable[ModelReply]]
TraceTurn = Callable[[str], Callable[[TurnEnded | None], None]]


class TurnSettings(Protocol):
    """The settings that actors read. `callboard.settings` declares them."""

    @property
    def limits(self) -> Limits: ...

    @property
    def summarizer(self) -> Summarizer | None: ...

    @property
    def model_settings(self) -> ModelSettings: ...

    @property
    def auto_name(self) -> bool: ...

    @property
    def turn_budget(self) -> Budget | None: ...

    @property
    def session_budget(self) -> Budget | None: ...


@frozen(kw_only=True)
class Setup:
    """What a session's steps are made with. A change of settings makes a new one."""

    session_id: str
    settings: TurnSettings
    toolbox: Toolbox
    resolve_model: Callable[[str | None], Awaitable[Choice]]
    read_image: Callable[[Image | Document], Awaitable[bytes | None]]
    system: str | None
    preamble_chars: int  # of the system prompt and the tools' specs
    share: Share
    respond: Respond  # `model_call.respond`, inside any hooks and tracing
    shows_live_output: bool = True  # of calls and tasks, which no hook has seen
    trace_turn: TraceTurn | None = None  # run in the turn's context; what it returns ends it
    refusal: CallboardError | None = None  # why this host cannot run the session
    warning: str | None = None  # for each turn


class Process(Protocol):
    async def run(self, on_output: Callable[[str], None]) -> int:
        """Stream the output, and return the exit code once the whole group is gone."""

    def write(self, text: str) -> None: ...

    def interrupt(self) -> None:
        """Do what Ctrl-C would."""

    def signal(self, signal: Signals) -> None: ...

    def close(self) -> None:
        """Kill whatever is left and release its descriptors. Safe to repeat."""


class ProcessStarter(Protocol):
    def launch(self, process_id: str, command: Command) -> Process: ...


@frozen(kw_only=True)
class Standing:
    """What a store's index keeps of a session, so that it can be found without reading its log."""

    state: State  # never "running": that is an "unfinished" session that a live host has
    agent: str | None
    carrier: str | None  # which hosts take it up with nobody asking; see `SessionState.carrier`
    is_busy: bool  # it has work that needs a host now
    wake_at: float | None  # when a deadline or a schedule next needs one
    name: str | None
    first_prompt: str  # its start
    work_dir: str
    has_subagents: bool = False


@frozen(kw_only=True)
class Batch:
    """Consecutive events, each encoded as one line."""

    lines: Sequence[bytes]
    last_seq: int
    standing: Standing | None = None  # after these events; None if only the log can tell


class Log(Resource, Protocol):
    """The right to append to one session. It lasts until `close`, or until its holder dies."""

    def append(self, batch: Batch, /) -> Awaitable[None]:
        """Completes once the batch is durable. One append is in flight at a time."""


class Lease(Protocol):
    """On a store that hosts share, a Log lasts only while its host is known to be alive."""

    @property
    def inherits_work(self) -> bool:
        """Whether the last owner left work unfinished, and not on purpose."""

    @property
    def is_held(self) -> bool: ...

    def on_loss(self, call: Callable[[], None]) -> None: ...

    def park(self) -> None:
        """Mark the session so that, once this log is closed, no host adopts its work."""


@frozen(kw_only=True)
class OpenLog:
    """What `create` and `open` return: the locked log, and its last `seq`."""

    log: Log
    last_seq: int
    repair: Event | None = None  # the `log.repaired` that opening it added
    lease: Lease | None = None
    has_images: bool = False  # `create` stored `Create.images`; else they follow by `put_image`


@frozen(kw_only=True)
class Create:
    """A new session, and its first events. A store should keep the images in the same step."""

    session_id: str
    batch: Batch
    images: Mapping[str, bytes] = field(factory=dict, repr=False)  # that the events name, by id


@frozen(kw_only=True)
class Reopen:
    """The session to lock. Call `visit` with each of its events."""

    session_id: str
    visit: Callable[[Event], None]


@frozen(kw_only=True)
class ImageKey:
    """Names an image or a document among those that are stored beside one log."""

    session_id: str
    image_id: str


@frozen(kw_only=True)
class Page:
    """Asks for the events whose `seq` is above `after`, and at most `until`."""

    session_id: str
    after: int = 0
    until: int | None = None
    limit: int | None = None
    max_bytes: int | None = None  # it ends with the line that reaches this size

    def is_full(self, count: int, size: int) -> bool:
        """Whether to stop, after `count` events whose lines have `size` bytes in all."""
        by_size = self.max_bytes is not None and size >= self.max_bytes
        return by_size or (self.limit is not None and count >= self.limit)


def next_page(session_id: str, after: int, until: int | None) -> Page:
    """A page of bounded size. A short one is not the end of the log; only an empty one is."""
    return Page(session_id=session_id, after=after, until=until, limit=500, max_bytes=2**20)


@frozen(kw_only=True)
class Listing:
    """Asks for the sessions that have all of `metadata`, and come after the id `before`.

    Only an IndexedStore is given `state`, `query`, `order`, `children`, `agent` or `parent`.
    """

    limit: int
    before: str | None
    metadata: JsonObject
    max_bytes: int | None = None  # it ends with the session whose metadata reaches this size
    state: State | None = None
    query: str | None = None  # each of its words begins one in the name or the first prompt
    order: Order = "created"
    children: bool = True  # False leaves out the sessions that have a parent
    agent: str | None = None  # the one that a session has now
    parent: str | None = None  # selects that session's own subagents

    def admits(self, info: SessionInfo) -> bool:
        """Whether the session passes every filter but `query`."""
        return (
            self.metadata.items() <= info.metadata.items()
            and (self.children or not info.parent)
            and self.state in (None, info.state)
            and self.agent in (None, info.agent)
            and self.parent in (None, info.parent)
        )

    @classmethod
    def of(cls, request: ListSessions, metadata: JsonObject) -> Listing:
        """The listing that a caller's request asks for."""
        return cls(**{**asdict(request), "metadata": metadata})


@frozen(kw_only=True)
class Copy:
    """A new log: `first`, the source's events from the second to `until`, and then `rest`."""

    source: str
    target: str
    until: int
    first: Batch
    rest: Batch
    images: Collection[str]
    tasks: Collection[str]


class LogStore(Resource, Protocol):
    """Where logs are kept. A method raises `session.not_found` if its session is not there."""

    async def create(self, create: Create, /) -> OpenLog:
        """Start a log with these events, or raise `session.exists`."""

    async def open(self, reopen: Reopen, /) -> OpenLog:
        """Lock a log, or raise `session.locked`. Visit each event in order, on any thread."""

    async def read(self, page: Page, /) -> list[Event]:
        """Return a page of events, in order. It takes no lock."""

    async def sessions(self, listing: Listing, /) -> list[SessionInfo]:
        """Return a page of sessions, newest first. It takes no lock."""

    async def copy(self, copy: Copy, /) -> None:
        """Make the new log, whole or not at all. Raises `session.exists` if the target does."""

    async def put_image(self, key: ImageKey, data: bytes, /) -> None:
        """Store an image, and return once it is durable."""

    async def get_image(self, key: ImageKey, /) -> bytes | None:
        """Return an image, or None if it or its session is not there."""

    async def delete(self, session_id: str, /) -> None:
        """Remove a session and its images, or raise `session.locked` if it is open."""


class Due(NamedTuple):
    session_id: str
    at: float  # 0 if it is busy
    last_seq: int


@frozen(kw_only=True)
class DueQuery:
    """Asks for sessions that no live host has, and that are busy or must wake by `until`."""

    carriers: Collection[str]
    until: float
    excluding: Mapping[str, int]  # each is left out for as long as it has this `last_seq`
    limit: int


@runtime_checkable
class IndexedStore(Protocol):
    """A store that keeps each session's Standing. Hosts find their work through it."""

    adopts: bool  # False if this host is to take up only the sessions that it is asked for

    async def due(self, query: DueQuery, /) -> list[Due]:
        """Return the soonest. It takes no lock."""


@frozen(kw_only=True)
class UsageQuery:
    """Asks for the requests of sessions with all of `metadata`, from `since` to before `until`."""

    metadata: JsonObject
    since: float = -math.inf
    until: float = math.inf

    @classmethod
    def of(cls, request: GetUsage | GetDailyUsage, metadata: JsonObject) -> UsageQuery:
        """The query that a caller's request asks for."""
        since = -math.inf if request.since is None else request.since
        until = math.inf if request.until is None else request.until
        return cls(metadata=metadata, since=since, until=until)


DAY = 86_400  # seconds
ByDay = dict[tuple[int, str], Spending]  # by days since 1970 and by tag, which is "" for the rest


@runtime_checkable
class BillingStore(Protocol):
    """A store that adds up usage itself, and keeps that of the sessions which it deletes."""

    async def total_usage(self, query: UsageQuery, /) -> Spending:
        """Count each request once, for the session that made it. It takes no lock."""

    async def daily_usage(self, query: UsageQuery, tags: Collection[str], /) -> ByDay:
        """The same, for each day and for each of these tags. No account has two of them."""


async def events_of(
    store: LogStore, session_id: str, after: int, until: int
) -> AsyncGenerator[Event]:
    """A stretch of a log, a page at a time."""
    while after < until and (page := await store.read(next_page(session_id, after, until))):
        for event in page:
            yield event
        after = page[-1].seq or until
