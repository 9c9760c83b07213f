"""What the Session accepts and reports, beyond the commands that it shares with other actors."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import Context
from enum import IntEnum
from typing import Any, Protocol

from attrs import frozen

from callboard.actors.fallbacks import Choice
from callboard.actors.feed import Feed, Weighed
from callboard.actors.mailbox import Address, Nobody
from callboard.actors.pending_writes import PendingWrites
from callboard.actors.ports import LogStore, OpenLog, ProcessStarter, Setup
from callboard.actors.process.process_table import TableMessage
from callboard.actors.session.subscribers import Backlog, Subscribers
from callboard.actors.state.session_state import REPLICAS, SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.actors.turn.messages import Expire
from callboard.messages import commands, events
from callboard.messages.commands import Recipient, Reply
from callboard.messages.conversation import Message
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, Payload
from callboard.messages.requests import LogRequest, ReadOutput, RewindSession, SessionRequest
from callboard.messages.values import Limits, Outcome, Rewind, Status


class Config(Protocol):
    """A session's settings, as a value that never changes. Actors pass it on unread."""

    @property
    def session_id(self) -> str: ...

    @property
    def is_in_its_log(self) -> bool:
        """Whether it can be forgotten, because a load would get all of it back from the log."""

    @property
    def is_subagent(self) -> bool:
        """If so, the call that opened the session will close it."""

    @property
    def is_awaited(self) -> bool:
        """Whether it is a subagent whose parent's call waits for it."""

    @property
    def is_in_use(self) -> bool:
        """Whether a caller on this host has opened it, and not only read it."""

    def restricted(self) -> Config: ...

    async def read_output(self, request: ReadOutput) -> str: ...


@frozen
class Opened:
    """What callers hold of a session. `config` is that of its first load."""

    address: Address[Any]
    config: Config


@frozen
class RewindPlan:
    rewound: events.SessionRewound
    messages: Sequence[Message]  # which the model had at that point


class Rewinder(Protocol):
    """Reads the log and the work folder for a rewind."""

    async def plan(self, request: RewindSession) -> RewindPlan | Rewind:
        """It changes nothing that a user sees. A rewind that is in the log gives its result."""

    async def preview(self, turn_id: str) -> Rewind: ...

    async def restore(self, rewound: events.SessionRewound) -> events.FilesRestored:
        """Put the files back as planned. It is safe to repeat, also after a crash."""


@frozen(kw_only=True)
class Assignment:
    """What a background subagent has been given since its last report."""

    session_id: str
    tool_name: str
    began_under: events.SessionCreated
    in_log: events.SessionCreated  # its parent's settings now
    prompts: Mapping[str, str]
    reported_seq: int
    spent_seq: int
    is_stopped: bool
    granted: tuple[str, ...]  # its parent's allow rules from answers with `always`


class SubagentRun(Protocol):
    """One stretch of a background subagent's work on this host."""

    async def report(self) -> events.SubagentReported | None:
        """Follow it to its end. None if it was left, or only waits."""

    def add(self, prompt_id: str, text: str) -> None:
        """Send it a message, unless it has had that one or its report is being made."""

    def stop(self, *, is_leaving: bool) -> None:
        """Interrupt it; or leave its turn open, for a later run."""


FromSubagent = commands.OpenWait | commands.CloseWait | events.SubagentSpent


class Wiring(Protocol):
    """Makes a loaded session's adapters from its settings."""

    @property
    def config(self) -> Config: ...

    @property
    def limits(self) -> Limits: ...

    def rewinder(self) -> Rewinder: ...

    def subagent_run(
        self, opened: Opened, assignment: Assignment, tell: Callable[[FromSubagent], None]
    ) -> SubagentRun: ...

    def binds_as(self, other: Wiring) -> bool:
        """Whether work that runs under the `other` has no rights that this has taken away."""

    def starter(self) -> ProcessStarter: ...

    def setup(self, opened: Opened, processes: Address[TableMessage]) -> Setup: ...

    async def changed(self, overrides: Mapping[str, Any], in_log: events.SessionCreated) -> Change:
        """Raises if the session cannot have these settings."""

    async def end_subagents(self, session_ids: Sequence[str]) -> None: ...


class Purpose(IntEnum):
    """Why a session is loaded. Each includes those before it."""

    READ = 1  # takes no lock, and changes nothing
    DUE = 2  # nobody asked, so it fails unless this host can run the session
    USE = 3
    CONTINUE = 4  # also carries on a turn that a crash cut, which only some sessions do unasked


@frozen(kw_only=True)
class Recovery:
    """What one host does about work that outlasts a load."""

    scheduler: Recipient[commands.WakeAt]
    carriers: Collection[str]  # of the sessions that it finds through the store's index
    has_replicas: bool
    one_suspect: asyncio.Lock  # held while a session runs that may be killing its hosts

    def is_carried(self, state: SessionState) -> bool:
        """Whether some host takes this session up with nobody asking, unless it is parked."""
        return state.carrier is not None and (state.carrier != REPLICAS or self.has_replicas)


@frozen
class Change:
    wiring: Wiring
    to_log: Sequence[Payload]
    model: Choice | None  # if the change names one
    is_own_model: bool


@frozen(kw_only=True)
class Found:
    """What a load found in the log."""

    store: LogStore
    state: SessionState
    config: Config
    last_seq: int
    # It takes the latest Config, why it is loaded, the last `seq` that was published, and why the
    # session stopped.
    reload: Callable[[Any, Purpose, int, CallboardError | None], Awaitable[Found]]
    recovery: Recovery
    stuck: CallboardError | None  # why no host will run it, until somebody mends it
    is_shared: bool  # this host can follow what other processes do to it
    missed: Backlog  # the end of the log, which subscribers have not been sent


@frozen(kw_only=True)
class Loaded(Found):
    """This host has locked the log, and runs a Session."""

    opened: OpenLog
    turn_state: TurnState  # it has folded `repairs` already
    wiring: Wiring
    writes: PendingWrites
    free_slot: Callable[[], None]
    step_wiring: Wiring | None = None  # for its open calls, if it has changed agents since them
    is_orphan: bool = False  # it is a subagent, and the call that it served has ended
    repairs: Sequence[tuple[str | None, Payload]] = ()  # to record first, each with its turn's id


@frozen(kw_only=True)
class Followed(Found):
    """Another host has locked the log, or this one only reads it. So it runs a Proxy."""

    owner: Owner
    forwards: bool  # changes go to the owner; else they need a Session on this host


@frozen(kw_only=True)
class Local:
    """What goes with a request only within this process."""

    context: Context | None = None  # a prompt's turn runs in copies of this
    validate: Callable[[str], object] | None = None  # a prompt's output, as JSON text
    watcher: Reply[Outcome] = Nobody()  # gets a prompt's outcome
    must_run: bool = False  # refuse a prompt that no host would run
    model: object = None  # what a SetModel's name stands for


@frozen
class Perform:
    """A request from the request table."""

    reply: Reply[Any]
    request: SessionRequest[Any]
    local: Local = Local()


@frozen
class ChangeSettings:
    """Change settings from the next step on. It is not forwarded, as objects cannot be sent."""

    reply: Reply[Status]
    overrides: Mapping[str, Any]


@frozen
class Heard:
    """Events from a session's owner, each with the `seq` that it follows."""

    events: Sequence[tuple[int, Weighed]]
    after: int  # none up to this one is still to come


@frozen
class Behind:
    """The log is known to reach this far."""

    seq: int


@frozen
class OwnerLeft:
    closed: bool  # on purpose, so that it is closed for all its holders


class Owner(Protocol):
    """The way to the host that has a session loaded. What it sends may be lost, but not answers."""

    @property
    def exists(self) -> bool:
        """False if no host has it. Then this only tells when the log grows, or a host takes it."""

    @property
    def last_seq(self) -> int:
        """Of the log, when the owner was found."""

    def report_to(self, proxy: Recipient[Heard | Behind | OwnerLeft]) -> None: ...

    def follow(self, wanted: bool) -> None:
        """Whether it is to send the session's events."""

    def ask(self, request: SessionRequest[Any]) -> Awaitable[Any]:
        """Fails with `session.moved` if the owner leaves before it answers."""

    async def latest(self) -> int: ...

    def close(self) -> None: ...


@frozen
class Subscribe:
    """Answered with the `seq` after which the feed starts. Without a feed, just that `seq`."""

    reply: Reply[int]
    feed: Feed | None


@frozen
class Wake:
    """Load the session if it is not loaded, and do whatever is due. Answered with its `seq`."""

    reply: Reply[int]
    purpose: Purpose


@frozen
class UseWatchers:
    """The Harness-wide feeds to publish to from now on."""

    feeds: Sequence[Feed]


@frozen
class Peek:
    """Answered with the status, or with None if the session is not loaded on this host.

    It does not wait for the disk, so that a host whose disk hangs can still be watched.
    """

    reply: Reply[Status | None]


@frozen
class Begin:
    loaded: Loaded


@frozen
class Unload:
    """Stop if nothing has been logged for `idle_for` seconds, and there is nothing to do."""

    idle_for: float


@frozen
class Staying:
    """The answer to an `Unload` that is refused."""

    quiet_for: float | None = None  # seconds since its last event, if that was the reason


@frozen
class Reconfigured:
    """The settings have changed, durably. The next load starts from these."""

    config: Config


@frozen
class Failing:
    """The Session takes no more requests, and `Stopped` will follow."""


@frozen
class Stopped:
    """Its processes are gone, and its log is unlocked. It hands the subscribers back."""

    subscribers: Subscribers
    failure: CallboardError | None
    unanswered: Sequence[Request] = ()  # for whoever comes next


@frozen
class Moved:
    """The sender must be loaded afresh. It waits for `Unload`, so that no request is lost."""


@frozen
class Admitted:
    """No other suspect is running on this host."""


@frozen
class Flush:
    pass


@frozen
class Written:
    seq: int
    error: BaseException | None


@frozen
class Fetched:
    prompt_id: str
    ending: list[Event] | BaseException


@frozen
class Named:
    prompt: str
    name: events.SessionName | BaseException


@frozen
class Changed:
    change: Change | BaseException


@frozen
class ChangeLogged:
    pass


@frozen
class Finished:
    reply: Reply[Any]
    result: object


@frozen
class RunEnded:
    session_id: str
    report: events.SubagentReported | BaseException | None


@frozen
class ForBackground:
    message: FromSubagent | RunEnded | Expire | commands.Close


@frozen
class PhaseEnded:
    result: object


Request = (
    Perform
    | ChangeSettings
    | Subscribe
    | Wake
    | commands.AwaitOutcome
    | commands.HasEnded
    | commands.AuthChecked
    | commands.OpenWait
    | commands.AnswerWait
    | commands.CloseWait
    | commands.Assign
)
Report = (
    commands.Record
    | commands.Publish
    | commands.Acknowledge[Any]
    | commands.Dropped
    | commands.TaskEnded
    | commands.TaskCollected
    | commands.TaskMatched
    | commands.EndSubagents
    | commands.Crashed
)
ToSupervisor = Failing | Moved | Staying | Stopped | Reconfigured
Own = (
    Begin
    | Admitted
    | Flush
    | Written
    | Fetched
    | Named
    | Changed
    | ChangeLogged
    | Finished
    | ForBackground
    | PhaseEnded
)
SessionMessage = Request | Report | Own | UseWatchers | Peek | Unload | commands.Close


def purpose_of(request: Request) -> Purpose:
    match request:
        case Wake(purpose=purpose):
            return purpose
        case Perform(request=LogRequest() | ReadOutput()) | Subscribe():
            return Purpose.READ
        case commands.AwaitOutcome() | commands.HasEnded() | commands.AuthChecked():
            return Purpose.READ
    return Purpose.USE
