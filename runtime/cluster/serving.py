"""The owner's side: it does what other hosts ask, and sends them its sessions' events.

It does not answer for a session that it is giving up. The asker then sees the claim change, and
asks the next owner.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import msgspec
from attrs import define

from callboard.actors.membership import Membership
from callboard.actors.session.messages import Subscribe
from callboard.cluster.news import Pacer, Relay
from callboard.host.open_session import OpenSession
from callboard.host.port import HostPort
from callboard.messages.errors import CallboardError, ErrorInfo, describe, session_moved
from callboard.messages.letters import Answer, Ended, Follow, Forward
from callboard.messages.requests import REQUESTS

_LEAVING = ("session.moved", "session.closed", "harness.closed")

logger = logging.getLogger("callboard")


@define
class _Follower:
    feed: Relay
    heard: float


@define
class _Asked:
    heard: float
    answer: Answer | None = None


class Serving:
    def __init__(
        self,
        host: HostPort,
        membership: Membership,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._host, self._membership, self._spawn = host, membership, spawn
        self._followers: dict[tuple[str, int], _Follower] = {}
        self._pacer = Pacer()
        self._asked: dict[tuple[str, int], _Asked] = {}

    def receive(self, letter: Follow | Forward) -> None:
        now = asyncio.get_running_loop().time()
        if isinstance(letter, Follow):
            if follower := self._followers.get(key := (letter.sender, letter.token)):
                follower.heard = now
            elif self._owns(letter):
                feed = Relay(letter, self._membership, self._pacer)
                self._followers[key] = _Follower(feed, now)
                self._spawn(self._relay(letter, feed))
        elif asked := self._asked.get(key := (letter.sender, letter.number)):
            asked.heard = now
            if asked.answer:
                self._membership.send(letter.sender, asked.answer)
        elif self._owns(letter):
            self._asked[key] = _Asked(now)
            self._spawn(self._answer(letter, self._asked[key]))
        elif self._membership.token(letter.session_id) is None:
            self._membership.send(
                letter.sender, Ended(letter.session_id, letter.token, closed=False)
            )

    def forget(self, before: float) -> None:
        """Whoever has been silent for a whole lease has given up what it asked."""
        self._asked = {key: asked for key, asked in self._asked.items() if asked.heard > before}
        for follower in self._followers.values():
            if follower.heard <= before:
                follower.feed.cut_off()

    def _owns(self, letter: Follow | Forward) -> bool:
        return self._membership.token(letter.session_id) == letter.token

    async def _session(self, letter: Follow | Forward) -> OpenSession:
        if session := await self._host.find(letter.session_id, loaded=True):
            return session
        raise session_moved(letter.session_id)

    async def _answer(self, ask: Forward, asked: _Asked) -> None:
        answer = Answer(ask.session_id, ask.token, ask.number)
        try:
            request: Any = msgspec.convert(ask.fields, REQUESTS[ask.name])
            answer.value = await (await self._session(ask)).send(request)
        except CallboardError as error:
            if error.code in _LEAVING:
                self._asked.pop((ask.sender, ask.number), None)
                return
            answer.error = ErrorInfo.of(error)
        except Exception as error:
            logger.exception("Could not carry out another host's %s", ask.name)
            text = f"The session's owner could not do that ({describe(error)})."
            answer.error = ErrorInfo(code="actor.crashed", message=text, retryable=True)
        asked.answer = answer
        self._membership.send(ask.sender, answer)

    async def _relay(self, follow: Follow, feed: Relay) -> None:
        """If it fails or is cut off, the next `Follow` starts another."""
        about = follow.session_id, follow.token
        try:
            with suppress(CallboardError):
                session = await self._session(follow)
                subscribed = session.address.ask(Subscribe, feed)  # ahead of any later request
                is_fit = not (await session.config()).refusal  # else its close only lets go
                feed.start(await subscribed)
                await anext(feed, None)
                feed.post()
                closed = is_fit and not self._host.is_closed
                self._membership.send(follow.sender, Ended(*about, closed=closed))
        finally:
            feed.end()
            del self._followers[follow.sender, follow.token]
