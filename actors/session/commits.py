"""When a Session's events are written: one batch at a time, and at once only if somebody waits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from callboard.actors.mailbox import Actor
from callboard.actors.ports import Standing
from callboard.actors.session.messages import Flush, Loaded, SessionMessage, Written
from callboard.actors.session.outbox import Outbox


class Commits:
    def __init__(self, session: Actor[SessionMessage], outbox: Outbox, loaded: Loaded) -> None:
        self._session, self._outbox = session, outbox
        self._log, self._writes = loaded.opened.log, loaded.writes
        self._is_put_off = False
        self._is_writing = False
        self.is_due = False

    def in_a_while(self) -> None:
        if self._outbox.unwritten and not (self._is_put_off or self.is_due):
            self._is_put_off = True
            write = partial(self._session.address.tell, Flush())
            self._writes.put_off(self._outbox.session_id, write)

    def at_once(self) -> None:
        if self._outbox.unwritten and not self.is_due:
            self.is_due = True
            self._session.when_quiet(Flush())

    def flush(self, standing: Callable[[], Standing] | None) -> None:
        """Start the write that is due, unless one is under way. With None, nothing is written."""
        if self._is_writing or not self.is_due:
            return
        self._is_put_off = self.is_due = False
        if self._outbox.unwritten and standing:
            self._is_writing = True
            self._writes.begin(self._outbox.session_id)
            batch = self._outbox.take_batch(standing())
            self._session.spawn(self._log.append(batch), partial(Written, batch.last_seq))

    def write_ended(self) -> None:
        self._is_writing = False
        self._writes.end(self._outbox.session_id)
