"""The Client: a Harness at the other end of a connection."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime, timedelta
from typing import Self

from attrs import evolve, fields_dict

from callboard.client.session import RemoteSession, read_history
from callboard.client.transport import Transport, json_text
from callboard.messages import requests
from callboard.messages.checks import (
    StrPath,
    checked_metadata,
    model_name,
    new_id,
    valid_id,
)
from callboard.messages.conversation import ModelInfo
from callboard.messages.errors import invalid_argument
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import Order, SessionInfo, Spending, State, Stats
from callboard.storage.server_files import checked_token


class Client:
    """Use it with `async with`. Closing it leaves the server and its sessions running.

    `address` includes any prefix that the API is mounted under. Calls and subscriptions wait up
    to `reconnect_timeout` seconds for a server that has gone away.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        reconnect_timeout: float = 60,
    ) -> None:
        bearer = {} if token is None else {"Authorization": f"Bearer {checked_token(token)}"}
        self._transport = Transport(address, {**bearer, **(headers or {})}, reconnect_timeout)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Check once that there is a server, so that a wrong address fails at once."""
        try:
            await self._transport.send_once(requests.Health())
        except BaseException as error:
            if getattr(error, "code", None) != "host.stalled":  # it serves its other sessions
                await self._transport.disconnect()
                raise

    async def close(self) -> None:
        """End this client's calls and subscriptions."""
        await self._transport.close()

    async def create_session(
        self,
        *,
        id: str | None = None,
        work_dir: StrPath | None = None,
        metadata: JsonObject | None = None,
        exist_ok: bool = False,
        model: str | Sequence[str] | None = None,
        agent: str | None = None,
        history: Sequence[JsonObject] | None = None,
        worktree: bool = False,
    ) -> RemoteSession:
        """Start a session on the server. A relative `work_dir` starts at its first work root."""
        if not isinstance(history, list | tuple | None):
            raise invalid_argument("history must be a list of messages in OpenAI's chat form.")
        request = requests.CreateSession(
            id=new_id() if id is None else id,
            work_dir=os.fspath(work_dir) if isinstance(work_dir, os.PathLike) else work_dir,
            metadata=checked_metadata(metadata),
            exist_ok=exist_ok or id is None,  # with an id of our own, a second try is safe
            model=None if model is None else model_name(model),
            agent=agent,
            history=tuple(history or ()),
            worktree=worktree,
        )
        return RemoteSession(self._transport, (await self._transport.send(request)).session_id)

    async def resume_session(
        self, id: str, *, continue_turn: bool = False, agent: str | None = None
    ) -> RemoteSession:
        """Load a stored session. With `continue_turn`, a turn that a crash cut goes on."""
        await self._transport.send(
            requests.ResumeSession(continue_turn=continue_turn, agent=agent), valid_id(id)
        )
        return RemoteSession(self._transport, id)

    async def list_sessions(
        self,
        *,
        limit: int = 100,
        before: str | None = None,
        metadata: JsonObject | None = None,
        state: State | None = None,
        query: str | None = None,
        order: Order = "created",
        children: bool = True,
        agent: str | None = None,
        parent: str | None = None,
    ) -> list[SessionInfo]:
        """Stored sessions, newest first. For the next page, pass the last id as `before`."""
        request = requests.ListSessions(
            limit=limit,
            before=before,
            metadata=json_text(metadata),
            state=state,
            query=query,
            order=order,
            children=children,
            agent=agent,
            parent=parent,
        )
        found: list[SessionInfo] = []
        while True:
            found += (page := await self._transport.send(request))
            if not page or len(found) >= limit:  # a page may be short because it is large
                return found
            request = evolve(request, limit=limit - len(found), before=found[-1].id)

    async def read_history(
        self, id: str, *, after: int = 0, limit: int | None = None
    ) -> list[Event]:
        """Read a session's log without loading the session."""
        return await read_history(self._transport, valid_id(id), after, limit)

    async def delete_session(self, id: str) -> None:
        """Close a session, and remove all that it and its subagents stored."""
        await self._transport.send(requests.DeleteSession(), valid_id(id))

    async def delete_sessions(
        self,
        *,
        metadata: JsonObject | None = None,
        older_than: float | timedelta | datetime | None = None,
    ) -> int:
        """Delete the sessions that match, as `delete_session` does, and return how many.

        It needs a filter: all the items of `metadata`, or no event for `older_than` seconds.
        """
        return await self._transport.send(requests.DeleteSessions.matching(metadata, older_than))

    async def usage(
        self,
        *,
        metadata: JsonObject | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
    ) -> Spending:
        """What the requests of sessions with `metadata` used and cost, deleted sessions too.

        It counts those that ended from `since`, and before `until`.
        """
        request = requests.GetUsage.between(since, until, json_text(metadata))
        return await self._transport.send(request)

    async def available_models(self) -> list[ModelInfo]:
        """The server's models that have their credentials."""
        return await self._transport.send(requests.ListModels())

    async def refresh_auth(self) -> None:
        """Have the server reread its providers' credentials."""
        await self._transport.send(requests.RefreshAuth())

    async def stats(self) -> Stats:
        """How many sessions the server has loaded, and how busy they are."""
        stats = await self._transport.send(requests.GetStats())
        return Stats(**{name: getattr(stats, name) for name in fields_dict(Stats)})

    @asynccontextmanager
    async def subscribe(
        self, *, types: Iterable[str] = ("status.update",), metadata: JsonObject | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Live events of these types from every session. It misses any while disconnected."""
        wanted = (types,) if isinstance(types, str) else tuple(types)
        request = requests.Watch(types=wanted, metadata=json_text(metadata))
        async with aclosing(self._transport.events(request)) as events:
            await anext(events)
            yield (event async for event in events if event)
