"""A loaded session's rewinds, which are made one at a time, while the queue is held.

    plan --> log `session.rewound` --> restore the files --> log `files.restored`

No file changes before the first event is durable. A load that finds only that one goes on from it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from attrs import define

from callboard.actors.faults import reported
from callboard.actors.mailbox import Actor, Address, Nobody
from callboard.actors.session import messages as own
from callboard.actors.turn.messages import GoBack, KernelMessage
from callboard.messages import events
from callboard.messages.commands import Acknowledge, Hold, Recipient, Record, Release, Reply
from callboard.messages.errors import CallboardError, busy, session_closed
from callboard.messages.requests import RewindSession
from callboard.messages.values import Rewind


@define
class Rewinds:
    _id: str
    _session: Actor[own.SessionMessage]
    _kernel: Address[KernelMessage]
    _queue: Recipient[Hold | Release]
    work: asyncio.Future[Rewind] | None = None

    def start(self, reply: Reply[Rewind], request: RewindSession, rewinder: own.Rewinder) -> None:
        if self.work and not self.work.done():
            reply.fail(busy("another rewind is under way"))
        else:
            self._hold_for(reply, partial(self._rewind, request, rewinder))

    def finish(self, rewound: events.SessionRewound, rewinder: own.Rewinder) -> None:
        self._hold_for(Nobody(), partial(self._restore, rewound, rewinder))

    def _hold_for(self, reply: Reply[Rewind], work: Callable[[], Awaitable[Rewind]]) -> None:
        self._queue.tell(Hold())
        self.work = self._session.spawn(work(), partial(own.Finished, reply))
        self.work.add_done_callback(lambda _: self._queue.tell(Release()))

    async def _rewind(self, request: RewindSession, rewinder: own.Rewinder) -> Rewind:
        await self._session.address.ask(Acknowledge, None)  # since the plan reads the log
        if isinstance(plan := await rewinder.plan(request), Rewind):
            return plan
        try:
            await self._kernel.ask(GoBack, plan.rewound, plan.messages)
        except CallboardError as error:
            raise session_closed(self._id) if error.code == "actor.stopped" else error from None
        if request.files:
            return await self._restore(plan.rewound, rewinder)
        return plan.rewound.result()

    async def _restore(self, rewound: events.SessionRewound, rewinder: own.Rewinder) -> Rewind:
        try:
            restored = await rewinder.restore(rewound)
        except Exception as error:  # the session must not wait for ever
            why = reported("Restoring the files", error)
            restored = events.FilesRestored(rewind_id=rewound.rewind_id, not_undone=(why,))
        self._session.address.tell(Record(None, [restored]))
        await self._session.address.ask(Acknowledge, None)
        return rewound.result(restored)
