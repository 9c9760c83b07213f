"""The requests in flight on one client, and which of them a server's question belongs to.

The newer protocol puts a question in its request's result, and streamable HTTP in its response. The
`mcp` package then calls back in that request's context. Otherwise a question does not say whose it
is, and may come from a call that ended long ago. So it is asked only if the connection has only
ever served one session. From then on, other sessions get connections of their own.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import anyio
from attrs import Factory, define
from mcp import types

from callboard.mcp import forms
from callboard.mcp.asking import Caller, Users
from callboard.mcp.config import Server

UNKNOWN_ASKER = (
    "The server asked a question on a connection that several sessions had used, and did not say "
    "whose it was, so nobody was asked. Each session now has a connection of its own. If this call "
    "needed the user's answer, make it again."
)


@define(eq=False)
class _Call:
    caller: Caller
    clock: asyncio.Timeout
    questions: set[anyio.CancelScope] = Factory(set)  # those that its user has before them
    pauses: int = 0  # of its clock, for the questions that may be its own


_current: ContextVar[_Call | None] = ContextVar("mcp_call", default=None)


class Calls:
    def __init__(self, name: str, server: Server, users: Users) -> None:
        self._name = name
        self._server = server
        self._running: dict[_Call, None] = {}  # in order
        self._users = users

    def __len__(self) -> int:
        return len(self._running)

    @asynccontextmanager
    async def running(self, caller: Caller) -> AsyncIterator[None]:
        """Raises TimeoutError after `callSeconds`, which start again with each answer."""
        async with asyncio.timeout(self._server.call_seconds) as clock:
            call = _Call(caller, clock)
            self._running[call] = None
            token = _current.set(call)
            try:
                yield
            finally:
                _current.reset(token)
                del self._running[call]
                for question in call.questions:
                    question.cancel()

    async def elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        own = _current.get()
        calls = [own] if own else list(self._running)
        if not own:
            self._users.asks_blindly = True
            if self._users.are_several:
                self._users.refusals += 1
                return types.ErrorData(code=types.INVALID_REQUEST, message=UNKNOWN_ASKER)
        for call in sorted(calls, key=lambda call: len(call.questions)):
            if call in self._running and call.caller.ask:  # if it ends, another was the asker
                with anyio.CancelScope() as question, self._asking(call, calls, question):
                    return await forms.filled(self._name, self._server, params, call.caller.ask)
        return types.ElicitResult(action="cancel")

    @contextmanager
    def _asking(
        self, call: _Call, suspects: list[_Call], question: anyio.CancelScope
    ) -> Iterator[None]:
        call.questions.add(question)
        self._count_pause(suspects, 1)
        try:
            yield
        finally:
            call.questions.remove(question)
            self._count_pause(suspects, -1)

    def _count_pause(self, calls: list[_Call], change: int) -> None:
        deadline = asyncio.get_running_loop().time() + self._server.call_seconds
        for call in calls:
            call.pauses += change
            if call in self._running and not call.clock.expired():
                call.clock.reschedule(None if call.pauses else deadline)
