"""The RemoteSession: a Session at the other end of a connection."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from attrs import evolve

from callboard.actors.mailbox import to_completion
from callboard.actors.session.live_output import OutputSeen
from callboard.actors.session.subscribers import SETTLING
from callboard.client.transport import Transport
from callboard.interface.files import Files, read_files
from callboard.interface.receipt import Receipt
from callboard.interface.session import Images, SessionLike
from callboard.messages import codec, events, requests
from callboard.messages.checks import checked_count, random_id
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import Event
from callboard.messages.values import Outcome, PromptKind
from callboard.tools import images as pictures

T = TypeVar("T")

_PAGE = 1_000
_WAIT = 50  # seconds that one request waits for an outcome
_WITHDRAW_GRACE = 5.0


class RemoteSession(SessionLike):
    """A session on a server, from a `Client`. Once closed, it loads again on its next use."""

    def __init__(self, transport: Transport, session_id: str) -> None:
        self.id = session_id
        self._transport = transport

    async def prompt(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> Receipt:
        own_id = random_id("prompt")  # so that a second try cannot queue it twice
        request = requests.SendPrompt(text=text, mode=mode, prompt_id=prompt_id, request_id=own_id)
        if images:
            request = evolve(request, images=await asyncio.to_thread(_read_all, images))
        if files:
            names, contents = zip(*await asyncio.to_thread(read_files, files), strict=True)
            request = evolve(request, files=contents, file_names=names)
        got = await self._send(request)
        got = evolve(got, duplicate=got.duplicate and got.id != own_id)
        return Receipt(got, lambda: self.outcome(got.id))

    async def run(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> Outcome:
        async def withdraw() -> None:
            with suppress(CallboardError, TimeoutError):
                async with asyncio.timeout(_WITHDRAW_GRACE):
                    if not (receipt := await sending).duplicate:
                        await self.cancel_prompt(receipt.id)

        sending = asyncio.ensure_future(
            self.prompt(text, mode=mode, prompt_id=prompt_id, images=images, files=files)
        )
        try:
            outcome = await (await asyncio.shield(sending)).outcome()
        except asyncio.CancelledError:
            await to_completion(withdraw())
            raise
        if outcome.kind == "failed" and outcome.error:
            raise outcome.error
        return outcome

    async def outcome(self, prompt_id: str) -> Outcome:
        while True:
            if ended := await self._send(requests.GetOutcome(prompt_id=prompt_id, wait=_WAIT)):
                return ended.outcome()

    async def history(self, *, after: int = 0, limit: int | None = None) -> list[Event]:
        await self.status()  # answered once all that came before is in the log
        return await read_history(self._transport, self.id, after, limit)

    async def fork(self, *, at: str | int | None = None, id: str | None = None) -> RemoteSession:
        status = await self._send(requests.ForkSession(at=at, id=id))
        return RemoteSession(self._transport, status.session_id)

    async def _send(self, request: requests.SessionRequest[T]) -> T:
        return await self._transport.send(request, self.id)

    @asynccontextmanager
    async def _subscribe(
        self, after: int | None, *, statuses: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        request = requests.ReadEvents(after=after or 0, live=after is None)
        async with aclosing(self._transport.events(request, self.id)) as received:
            await anext(received)
            async with aclosing(_without_repeats(received)) as seamless:
                yield seamless


async def read_history(
    transport: Transport, session_id: str, after: int, limit: int | None
) -> list[Event]:
    checked_count("limit", limit)
    found: list[Event] = []
    while True:
        wanted = _PAGE if limit is None else min(_PAGE, limit - len(found))
        request = requests.ReadEvents(after=checked_count("after", after) or 0, limit=wanted)
        page: list[Any] = await transport.send(request, session_id)
        found += filter(None, (codec.event_of(session_id, record) for record in page))
        if not page or len(found) == limit:  # a page may be short because its events are large
            return found
        after = page[-1]["seq"]


async def _without_repeats(received: AsyncIterator[Event | None]) -> AsyncGenerator[Event]:
    """After a reconnect, pass on only the part of a snapshot that is new."""
    seen = 0  # characters of the block in progress
    output = OutputSeen()
    async for event in received:
        assert event
        payload = event.payload
        if isinstance(payload, events.ToolDelta):
            if (news := output.news_in(payload)) is None:
                continue
            event = evolve(event, payload=news)
        output.settle(payload)
        if isinstance(payload, events.TextDelta | events.ThinkingDelta):
            if payload.snapshot and seen:
                event = evolve(event, payload=type(payload)(text=payload.text[seen:]))
            seen += len(event.payload.text)
        elif isinstance(payload, SETTLING):
            seen = 0
        yield event


def _read_all(images: Images) -> tuple[bytes, ...]:
    if not isinstance(images, list | tuple):
        raise invalid_argument("images must be a list of paths or of bytes.")
    if not all(isinstance(image, bytes | str | os.PathLike) for image in images):
        raise pictures.invalid("that value", "pass its bytes or its path")
    return tuple(
        image if isinstance(image, bytes) else pictures.checked(Path(image), str(image))[1]
        for image in images
    )
