"""ProcessTable: owns the ProcessSessions of one session, or of one Environment.

It starts commands, finds them by id, logs those that become background tasks, and on `Close`
stops them all at once. A live process is never evicted: at the cap, a new one is refused.
"""

from __future__ import annotations

import secrets
from typing import Any, assert_never

from attrs import Factory, define, frozen

from callboard.actors.mailbox import Actor, Address, Dispatcher
from callboard.actors.ports import ProcessStarter
from callboard.actors.process.output_watch import Search
from callboard.actors.process.process_session import Forget, ProcessMessage, ProcessSession
from callboard.messages import events
from callboard.messages.commands import (
    Acknowledge,
    Close,
    Command,
    Crashed,
    Detach,
    Discard,
    Exit,
    Exited,
    Recipient,
    Record,
    Reply,
    StopProcess,
    TaskCollected,
    TaskEnded,
    TaskMatched,
    Terminate,
)
from callboard.messages.errors import CallboardError
from callboard.messages.values import Limits, TaskStatus

KEPT_AFTER_EXIT = 32  # finished tasks whose last output can still be collected
DISPOSED = "command session manager disposed"


@frozen
class Spawn:
    reply: Reply[tuple[str, Address[ProcessMessage]]]
    command: Command
    search: Search | None = None  # for the lines that are to wake the session


@frozen
class GetProcess:
    reply: Reply[Address[ProcessMessage]]
    process_id: str


@frozen
class UseStarter:
    """Start every later command with this."""

    starter: ProcessStarter


@define
class _Entry:
    address: Address[ProcessMessage]
    command: Command
    background: bool = False
    discarded: bool = False
    exit: Exit | None = None
    early: TaskMatched | None = None  # it came before the command was a task
    waiters: list[Reply[None]] = Factory(list)


_Request = Spawn | GetProcess | Detach | Discard | StopProcess | TaskCollected | UseStarter | Close
TableMessage = _Request | TaskMatched | Exited | Crashed


class ProcessTable(Actor[TableMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        session: Recipient[
            Record | Acknowledge[Any] | TaskEnded | TaskMatched | TaskCollected | Crashed
        ],
        starter: ProcessStarter,
        limits: Limits,
    ) -> None:
        super().__init__(dispatcher, session)
        self._session = session
        self._starter = starter
        self._limits = limits
        self._entries: dict[str, _Entry] = {}
        self._closers: list[Reply[None]] = []

    def receive(self, message: TableMessage) -> None:
        match message:
            case Spawn(reply, command, search):
                self._spawn(reply, command, search)
            case GetProcess(reply, process_id):
                if entry := self._entries.get(process_id):
                    reply.tell(entry.address)
                else:
                    reply.fail(
                        CallboardError("process.unknown", f"unknown process_id {process_id}")
                    )
            case Detach(process_id, notify, watch):
                self._detach(process_id, notify, watch)
            case TaskMatched(_, matches):
                entry = self._entries.get(matches.task_id)
                if entry and entry.background:
                    self._session.tell(message)
                elif entry:
                    entry.early = message
            case UseStarter(starter):
                self._starter = starter
            case TaskCollected():
                self._session.tell(message)
            case Discard(reply, process_id):
                if entry := self._entries.get(process_id):
                    entry.discarded = True
                self._terminate(reply, process_id, "interrupted")
            case StopProcess(reply, task_id, reason):
                self._terminate(reply, task_id, reason)
            case Exited(process_id, exit):
                self._entries[process_id].exit = exit
                self._ended(process_id)
            case Close(reply):
                self._closers.append(reply)
                for entry in self._entries.values():
                    entry.address.tell(Terminate(events.SESSION_CLOSED))
            case Crashed(error):
                self.crashed(error)
            case _:
                assert_never(message)
        if self._closers and not self._live():
            for closer in self._closers:
                closer.tell(None)
            self.stop(CallboardError("process.disposed", DISPOSED))

    def _spawn(
        self,
        reply: Reply[tuple[str, Address[ProcessMessage]]],
        command: Command,
        search: Search | None,
    ) -> None:
        if not reply.wanted:
            return
        process_id = f"proc-{secrets.token_hex(4)}"
        try:
            if self._closers:
                raise CallboardError("process.disposed", DISPOSED)
            if len(live := self._live()) >= self._limits.max_processes:
                text = f"too many live processes; stop one with kill_command: {', '.join(live)}"
                raise CallboardError("process.limit", text)
            process = self._starter.launch(process_id, command)
        except CallboardError as error:
            reply.fail(error)
            return
        address = ProcessSession(self.dispatcher, self.address, process_id, process, search).address
        self._entries[process_id] = _Entry(address, command)
        reply.tell((process_id, address))

    def _detach(self, process_id: str, notify: bool, watch: bool) -> None:
        entry = self._entries[process_id]
        entry.background = True
        started = events.BackgroundStarted(
            task_id=process_id, command=entry.command.line, notify=notify, watch=watch
        )
        self._session.tell(Record(None, [started]))
        if entry.early:
            self._session.tell(entry.early)
        if entry.exit:
            self._ended(process_id)

    def _terminate(self, reply: Reply[None], process_id: str, reason: str) -> None:
        entry = self._entries.get(process_id)
        if entry and not entry.exit:
            entry.waiters.append(reply)
            entry.address.tell(Terminate(reason))
        else:
            self._acknowledge(reply, entry)
            self._sweep()

    def _ended(self, process_id: str) -> None:
        entry = self._entries[process_id]
        assert entry.exit
        if entry.background:
            code, reason = entry.exit.code, entry.exit.reason
            status: TaskStatus = "killed" if reason else "failed" if code else "completed"
            ended = events.BackgroundEnded(
                task_id=process_id, status=status, exit_code=code, reason=reason
            )
            self._session.tell(TaskEnded(ended, entry.exit.tail))
        while entry.waiters:
            self._acknowledge(entry.waiters.pop(), entry)
        self._sweep()

    def _acknowledge(self, reply: Reply[None], entry: _Entry | None) -> None:
        if entry and not entry.background:
            reply.tell(None)
        else:  # an unknown task may be one that a restart has just logged as lost
            self._session.tell(Acknowledge(reply, None))

    def _sweep(self) -> None:
        ended = {key: entry for key, entry in self._entries.items() if entry.exit}
        tasks = [key for key, entry in ended.items() if entry.background]
        for key, entry in ended.items():
            if entry.discarded or key in tasks[:-KEPT_AFTER_EXIT]:
                self._entries.pop(key).address.tell(Forget())

    def _live(self) -> list[str]:
        return [key for key, entry in self._entries.items() if not entry.exit]

    def stop(self, error: CallboardError | None = None) -> None:
        super().stop(error)
        for entry in self._entries.values():
            entry.address.tell(Forget())
