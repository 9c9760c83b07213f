"""Asks the store who holds a session, in one question for all that are asked about at once."""

from __future__ import annotations

import asyncio
import copy

from callboard.actors.mailbox import Promise
from callboard.actors.membership import Holder, Membership
from callboard.actors.worker import Worker
from callboard.messages.errors import not_found


class Lookups:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._waiting: list[tuple[str, Promise[Holder]]] = []
        self._worker = Worker(self._work)

    def holder(self, session_id: str) -> asyncio.Future[Holder]:
        """It never joins a question that is under way, whose answer may be out of date."""
        self._waiting.append((session_id, answer := Promise[Holder]()))
        self._worker.start()
        return answer.future

    async def finish(self) -> None:
        await self._worker.wait()

    async def _work(self) -> None:
        while asked := self._waiting:
            self._waiting = []
            try:
                found = await self._membership.holders({session_id for session_id, _ in asked})
            except Exception as error:
                for _, answer in asked:
                    answer.fail(copy.copy(error))
                continue
            for session_id, answer in asked:
                if holder := found.get(session_id):
                    answer.tell(holder)
                else:
                    answer.fail(not_found(session_id))
