"""What a tool can reach: its session, with its folder, processes and share of the threads."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVarTuple

from attrs import define
from typing_extensions import TypeVar

from callboard.actors.mailbox import Address
from callboard.actors.ports import Earlier, Lease, Report, Ruling
from callboard.actors.process.process_table import TableMessage
from callboard.interface.session import HostedSession
from callboard.messages.errors import CallboardError, ToolError
from callboard.messages.json_safe import JsonObject, clean
from callboard.messages.values import SeenLines
from callboard.process.launchers import Confinement
from callboard.snapshots.recorder import Recorder
from callboard.threads.pools import Threads
from callboard.tools.guidance import Guidance
from callboard.tools.overwriting import Known

Deps = TypeVar("Deps", default=Any, covariant=True)
R = TypeVar("R")
Args = TypeVarTuple("Args")

THREADS_PER_SESSION = 8
_FIRST_RUN = Earlier()


class Judge(Protocol):
    """A session's rules and permission. `study` and `hidden_from` block."""

    def opens(self, tool: str) -> bool: ...

    def must_study(self, tool: str, is_gated: bool) -> bool: ...

    def study(self, tool: str, arguments: JsonObject) -> object: ...

    def hidden_from(self, tool: str, top: Path) -> Callable[[Path], bool]: ...

    def ruling(
        self, tool: str, is_gated: bool, found: object, granted: Collection[str]
    ) -> Ruling: ...


@define(kw_only=True, slots=False)
class Workspace:
    work_dir: Path
    output_dir: Path
    env: Mapping[str, str]
    processes: Address[TableMessage]
    threads: Threads
    confinement: Confinement
    guidance: Guidance = Guidance()
    deps: Any = None
    judge: Judge | None = None  # None where every call may run
    granted: Sequence[str] = ()  # by "always", for its subagents
    known: Known | None = None  # None where no model calls the tools
    recorder: Recorder | None = None  # None where no snapshots are taken
    key_prefix: str = ""  # of idempotency keys
    lease: Lease | None = None
    session: Callable[[], HostedSession] | None = None
    config: Any = None  # the session's, as it was for the step that made the calls

    @cached_property
    def thread_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(THREADS_PER_SESSION)

    @cached_property
    def subagents(self) -> set[str]:
        """The ids of the calls that run one."""
        return set()

    @cached_property
    def file_order(self) -> asyncio.Lock:
        """Keeps the reads and writes of one batch in call order."""
        return asyncio.Lock()

    def require_owner(self) -> None:
        """A host that was frozen may wake with work in hand that is no longer its own."""
        if self.lease and not self.lease.is_held:
            raise ToolError("This host has lost the session.")

    async def in_thread(
        self, function: Callable[[*Args], R], *args: *Args, is_disk_work: bool = False
    ) -> R:
        """The slot stays taken until the thread is free, even if the call is cancelled first."""
        loop, slots = asyncio.get_running_loop(), self.thread_slots

        def call() -> R:
            self.require_owner()
            try:
                return function(*args)
            except StopIteration as error:  # which no asyncio future can carry
                raise RuntimeError("the tool raised StopIteration") from error

        def release(_: Future[R]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(slots.release)

        await slots.acquire()
        job = self.threads.submit(call, is_disk_work=is_disk_work)
        job.add_done_callback(release)
        return await asyncio.wrap_future(job)


class ToolContext(Generic[Deps]):
    """What a tool knows about its call.

    To get it, give the tool a parameter of this type. The model does not see that parameter.
    """

    def __init__(self, workspace: Workspace, call_id: str, report: Report) -> None:
        self.call_id = call_id
        self._workspace = workspace
        self._report = report
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    @property
    def session(self) -> HostedSession:
        """The session that made the call. Raises in an `Environment`, which has none."""
        if self._workspace.session is None:
            raise CallboardError("session.not_found", "An Environment has no session.")
        return self._workspace.session()

    @property
    def idempotency_key(self) -> str:
        """Unique to this call among all sessions. Pass it to a service that must not act twice."""
        return self._workspace.key_prefix + self.call_id

    @property
    def deps(self) -> Deps:
        """The session's `deps` setting, such as a database pool."""
        deps: Deps = self._workspace.deps
        return deps

    @property
    def work_dir(self) -> Path:
        """The session's work folder."""
        return self._workspace.work_dir

    def progress(self, text: str) -> None:
        """Publish a `tool.delta`, which the model does not see. Any thread may call this."""
        if threading.get_ident() == self._thread:
            self._report(clean(str(text)))
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report, clean(str(text)))


class CallContext(ToolContext):
    """The context as built-in tools see it, with the parts that are not public."""

    def __init__(
        self, workspace: Workspace, call_id: str, report: Report, earlier: Earlier = _FIRST_RUN
    ) -> None:
        super().__init__(workspace, call_id, report)
        self.workspace, self.report, self.earlier = workspace, report, earlier
        self.seen: SeenLines | None = None  # the lines that this call showed to the model
