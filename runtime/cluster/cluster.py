"""What one Harness does as one of several: follow the others' sessions, and serve its own to them.

Ten times in a lease, and when a host leaves, it makes a round: it checks who owns the sessions that
it follows, and looks for letters. So a lost notification costs only time.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Coroutine
from contextlib import closing, suppress
from contextvars import Context
from typing import Any

from callboard.actors.membership import Holder, Membership
from callboard.cluster.leftovers import Leftovers
from callboard.cluster.lookups import Lookups
from callboard.cluster.owner_link import OwnerLink
from callboard.cluster.serving import Serving
from callboard.host.port import HostPort
from callboard.messages.errors import CallboardError, harness_closed, locked
from callboard.messages.letters import Follow, Forward, Letter, OutputRemoved, RemoveOutput
from callboard.messages.requests import CloseSession

CLOSE_GRACE = 1.0  # seconds for the statements that are under way


class Cluster:
    def __init__(
        self,
        membership: Membership,
        host: HostPort,
        on_departure: Callable[[], None],
        leftovers: Leftovers | None,
    ) -> None:
        self._membership = membership
        self._serving = Serving(host, membership, self._spawn)
        self._leftovers = leftovers
        self._lookups = Lookups(membership)
        self._links: dict[str, list[OwnerLink]] = {}
        self._on_departure = on_departure
        self._hurry = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        membership.on_lapse(self._cut_links)

    async def start(self) -> None:
        await self._membership.join()
        if not self._tasks:
            for work in (*self._membership.duties(self._deliver, self._departed), self._rounds()):
                self._spawn(work)
            if self._leftovers:
                self._spawn(self._leftovers.keep_checking())

    async def close(self) -> None:
        self._is_closed = True
        self._cut_links()
        for task in self._tasks:
            task.cancel()
        deadline = asyncio.get_running_loop().call_later(CLOSE_GRACE, self._membership.cut)
        await asyncio.gather(*self._tasks, self._lookups.finish(), return_exceptions=True)
        await self._membership.close()
        deadline.cancel()

    def owns(self, session_id: str) -> bool:
        return bool(self._membership.token(session_id))

    async def link(self, session_id: str) -> OwnerLink | None:
        holder = await self._lookups.holder(session_id)
        if holder.address == self._membership.address:
            raise locked(session_id)
        return self._link(session_id, holder) if holder.address else None

    async def watch(self, session_id: str) -> OwnerLink:
        return self._link(session_id, await self._lookups.holder(session_id))

    def _link(self, session_id: str, holder: Holder) -> OwnerLink:
        if self._is_closed:  # no answer would be read
            raise harness_closed()
        link = OwnerLink(session_id, holder, self._membership, self._lookups.holder, self._forget)
        self._links.setdefault(session_id, []).append(link)
        return link

    async def close_at_owner(self, session_id: str) -> None:
        """One that is between owners is parked, so that nobody carries it on."""
        has_asked = False
        while True:
            try:
                if await self._membership.park(session_id):
                    return
                if link := await self.link(session_id):
                    has_asked = True
                    with closing(link):
                        await link.ask(CloseSession())
            except CallboardError as error:
                if error.code == "harness.closed" and has_asked:
                    raise  # the owner may close it yet, so this cannot say that it has
                if error.code in ("session.locked", "session.not_found", "harness.closed"):
                    return  # it is this host's own, or it is gone
                if error.code != "session.moved":
                    raise

    async def remove_output_elsewhere(self, session_ids: Collection[str]) -> None:
        if self._leftovers and not self._is_closed:
            await self._leftovers.remove_elsewhere(session_ids)

    def _forget(self, link: OwnerLink) -> None:
        if rest := [other for other in self._links.pop(link.session_id, ()) if other is not link]:
            self._links[link.session_id] = rest

    def _every_link(self) -> list[OwnerLink]:
        return [link for links in self._links.values() for link in links]

    def _departed(self) -> None:
        self._hurry.set()
        self._on_departure()

    def _cut_links(self) -> None:
        for link in self._every_link():
            link.end(closed=False)

    def _deliver(self, letter: Letter) -> None:
        if isinstance(letter, Follow | Forward):
            self._serving.receive(letter)
        elif isinstance(letter, RemoveOutput | OutputRemoved):
            if self._leftovers:
                self._spawn(self._leftovers.receive(letter))
        else:
            for link in self._links.get(letter.session_id, ()):
                link.receive(letter)

    async def _rounds(self) -> None:
        lease, loop = self._membership.lease, asyncio.get_running_loop()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(lease / 10):
                    await self._hurry.wait()
            self._hurry.clear()
            self._membership.look_for_letters()
            self._serving.forget(loop.time() - lease)
            with suppress(CallboardError):
                links = self._every_link()  # one made later may know more than this answer
                holders = await self._membership.holders(list(self._links)) if links else {}
                for link in links:
                    link.round(holders.get(link.session_id))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work, context=Context()))
        task.add_done_callback(self._tasks.discard)
