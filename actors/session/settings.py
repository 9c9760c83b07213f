"""A loaded session's settings, and the changes to them, which are made one at a time.

Commands get new settings at once, and the kernel from its next step. A change is answered once the
kernel has logged it.
"""

from __future__ import annotations

from typing import Any

from callboard.actors.mailbox import Actor, Address
from callboard.actors.process.process_table import TableMessage, UseStarter
from callboard.actors.session import messages as own
from callboard.actors.state.session_state import SessionState
from callboard.actors.turn.messages import UseSetup
from callboard.messages.commands import Acknowledge, Recipient, Reply
from callboard.messages.errors import CallboardError


class LiveSettings:
    def __init__(
        self,
        session: Actor[own.SessionMessage],
        opened: own.Opened,
        loaded: own.Loaded,
        processes: Address[TableMessage],
    ) -> None:
        self._session, self._opened, self._processes = session, opened, processes
        self._state: SessionState = loaded.state
        self.wiring = loaded.wiring
        self.setup = self.wiring.setup(opened, processes)
        self.changes: list[own.ChangeSettings] = []  # the first is under way
        self.has_auth_problem = False

    @property
    def refusal(self) -> CallboardError | None:
        """Why this host cannot run the session, if it is blocked."""
        return self.setup.refusal

    def change(self, request: own.ChangeSettings) -> None:
        self.changes.append(request)
        if len(self.changes) == 1:
            self._start()

    def _start(self) -> None:
        work = self.wiring.changed(self.changes[0].overrides, self._state.settings)
        self._session.spawn(work, own.Changed)

    def apply(self, change: own.Change | BaseException, kernel: Recipient[UseSetup]) -> None:
        if isinstance(change, BaseException):
            self.end_change().fail(change)
            return
        if change.model:
            self.has_auth_problem = False
        self.wiring = change.wiring
        self.setup = self.wiring.setup(self._opened, self._processes)
        self._processes.tell(UseStarter(self.wiring.starter()))
        done = Acknowledge(self._session.address, own.ChangeLogged())
        kernel.tell(UseSetup(done, self.setup, change.model, change.is_own_model, change.to_log))

    def end_change(self) -> Reply[Any]:
        """Start the next change, and return who asked for this one."""
        ended = self.changes.pop(0)
        if self.changes:
            self._start()
        return ended.reply
