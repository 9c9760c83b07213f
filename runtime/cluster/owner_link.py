"""This host's way to one session that another host owns, for as long as that claim lasts.

For a session that no host owns, it only tells when the log grows or a host takes it.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callboard.actors.mailbox import Nobody, Promise
from callboard.actors.membership import Holder, Membership
from callboard.actors.session.messages import Behind, Heard, OwnerLeft
from callboard.cluster.news import events_in
from callboard.messages.commands import Recipient
from callboard.messages.errors import session_moved
from callboard.messages.letters import Answer, Ended, Follow, Forward, News
from callboard.messages.requests import REQUESTS, CloseSession, SessionRequest


class OwnerLink:
    def __init__(
        self,
        session_id: str,
        holder: Holder,
        membership: Membership,
        look: Callable[[str], Awaitable[Holder]],
        forget: Callable[[OwnerLink], None],
    ) -> None:
        self.exists = holder.address not in (None, membership.address)
        self.session_id, self.last_seq = session_id, holder.last_seq
        self._address, self._token = holder.address or "", holder.token
        self._membership, self._look, self._forget = membership, look, forget
        self._proxy: Recipient[Heard | Behind | OwnerLeft] | None = None
        self._asked: dict[int, tuple[Forward, Promise[Any]]] = {}
        self._overdue: set[int] = set()
        self._logged = holder.last_seq  # at the last round
        self._following = self._seemed_closed = self._is_over = False

    def report_to(self, proxy: Recipient[Heard | Behind | OwnerLeft]) -> None:
        self._proxy = proxy
        if self._is_over:
            proxy.tell(OwnerLeft(closed=False))

    def follow(self, wanted: bool) -> None:
        if wanted != self._following:
            self._following = wanted
            self._renew()

    def ask(self, request: SessionRequest[Any]) -> asyncio.Future[Any]:
        number, answer = secrets.randbits(63), Promise[Any]()
        name, sender = type(request).__name__, self._membership.address
        letter = Forward(self.session_id, self._token, sender, number, name, request)
        if self._is_over:
            answer.fail(session_moved(self.session_id))
        else:
            self._asked[number] = letter, answer
            self._membership.send(self._address, letter)
        return answer.future

    async def latest(self) -> int:
        holder = await self._look(self.session_id)
        if self._is_outdated_by(holder) and not (self.exists and self._following):
            self.end(closed=False)
            raise session_moved(self.session_id)
        return holder.last_seq

    def _is_outdated_by(self, holder: Holder) -> bool:
        if self.exists:
            return holder[:2] != (self._address, self._token)
        return holder.address not in (None, self._membership.address)

    def close(self) -> None:
        self._proxy = None
        self._forget(self)

    def receive(self, letter: Answer | News | Ended) -> None:
        match letter:
            case _ if letter.token != self._token:
                pass
            case Answer(number=number) if number in self._asked:
                asked, answer = self._asked.pop(number)
                if letter.error:
                    answer.fail(letter.error.exception())
                else:
                    answer.tell(msgspec.convert(letter.value, REQUESTS[asked.name].result()))
            case News() if self._proxy:
                self._proxy.tell(Heard(events_in(letter), letter.after))
            case Ended():
                self.end(closed=letter.closed)

    def round(self, holder: Holder | None) -> None:
        """Make up for whatever letters were lost."""
        if holder is None or self._is_outdated_by(holder):
            # If it was closed, the letter that says so may still be on its way.
            if (
                (holder and holder.token)
                or self._seemed_closed
                or not (self._following and self.exists)
            ):
                self.end(closed=False)
            self._seemed_closed = True
            return
        self._renew()
        for number, (letter, _) in self._asked.items():
            if number in self._overdue:
                self._membership.send(self._address, letter)
        self._overdue = set(self._asked)
        if self._proxy:  # what an owner has logged since the last round may be on its way
            self._proxy.tell(Behind(self._logged if self.exists else holder.last_seq))
        self._logged = holder.last_seq

    def end(self, *, closed: bool) -> None:
        if not self._is_over:
            self._is_over = True
            (self._proxy or Nobody()).tell(OwnerLeft(closed))
            while self._asked:
                _, (asked, answer) = self._asked.popitem()
                if closed and isinstance(asked.fields, CloseSession):
                    answer.tell(None)
                else:
                    answer.fail(session_moved(self.session_id))

    def _renew(self) -> None:
        if self._following and self.exists:
            follow = Follow(self.session_id, self._token, self._membership.address)
            self._membership.send(self._address, follow)
