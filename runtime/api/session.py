"""The public Session."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar, overload
from weakref import WeakValueDictionary

from callboard.actors.mailbox import Promise
from callboard.actors.ports import Model, Page
from callboard.actors.session.messages import Local
from callboard.actors.session.subscribers import Unawaited
from callboard.api.output_types import output_type_of
from callboard.host.open_session import OpenSession
from callboard.interface.files import Files
from callboard.interface.receipt import Receipt
from callboard.interface.session import HostedSession, Images
from callboard.messages import requests
from callboard.messages.checks import checked_count, checked_text
from callboard.messages.errors import invalid_argument, suppress_codes
from callboard.messages.events import Event
from callboard.messages.json_safe import plain
from callboard.messages.values import Outcome, PromptKind, PromptReceipt
from callboard.settings.settings import checked, name_of

T = TypeVar("T")


class Session(HostedSession):
    """One conversation. Get it from `Harness.create_session` or `Harness.resume_session`."""

    def __init__(self, session: OpenSession) -> None:
        self.id, self.metadata = session.id, plain(session.metadata)
        self._open = session

    async def prompt(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
    ) -> Receipt:
        async def outcome() -> Outcome:
            """`ending` has the outcome even after a close, but gets none from another host."""
            if ending.future.done() and not ending.future.exception():
                return ending.future.result()
            with suppress_codes("session.closed"):
                return await self.outcome(accepted.id)
            return await asyncio.shield(ending.future)

        request = requests.SendPrompt(text=text, mode=mode, prompt_id=prompt_id)
        ending = Unawaited()
        accepted = await (await self._open.submit(request, images, files, Local(watcher=ending)))
        return Receipt(accepted, outcome)

    @overload
    async def run(
        self,
        text: str,
        *,
        output_type: type[T],
        prompt_id: str | None = ...,
        images: Images = ...,
        files: Files = ...,
    ) -> Outcome[T]: ...

    @overload
    async def run(
        self,
        text: str,
        *,
        mode: PromptKind = ...,
        prompt_id: str | None = ...,
        images: Images = ...,
        files: Files = ...,
        output_type: object = ...,
    ) -> Outcome: ...

    async def run(
        self,
        text: str,
        *,
        mode: PromptKind = "follow_up",
        prompt_id: str | None = None,
        images: Images = (),
        files: Files = (),
        output_type: object = None,
    ) -> Outcome:
        """Prompt and wait. Raises if the turn failed. Cancelling withdraws or interrupts it.

        With an `output_type`, the outcome's `output` is the model's answer as that type.
        """

        def withdraw(done: asyncio.Future[PromptReceipt]) -> None:
            if not done.exception() and not done.result().duplicate:
                self._open.tell(requests.Interrupt(prompt_id=done.result().id))

        typed = None if output_type is None else output_type_of(output_type)
        if typed and mode == "steer":
            raise invalid_argument("A steer joins another turn, so it cannot have an output_type.")
        request = requests.SendPrompt(text=text, mode=mode, prompt_id=prompt_id)
        ending: Promise[Outcome] = Promise()
        local = Local(watcher=ending, must_run=True, validate=typed.validate if typed else None)
        schema = plain(typed.schema) if typed else None
        accepted = await self._open.submit(request, images, files, local, output_schema=schema)
        try:
            await asyncio.shield(accepted)
            outcome = await ending.future
        except asyncio.CancelledError:
            if accepted.done():
                withdraw(accepted)
            else:
                accepted.add_done_callback(withdraw)
            raise
        if outcome.kind == "failed" and outcome.error:
            raise outcome.error
        return typed.applied_to(outcome) if typed else outcome

    async def retry(self, *, output_type: object = None) -> Outcome:
        """Carry on after a failed turn with no new prompt, and wait. Raises if it fails again.

        If that turn had an `output_type`, pass it again, or else `output` is a JSON value.
        """
        if output_type is None:
            return await super().retry()
        typed = output_type_of(output_type)
        receipt = await self._open.send(requests.Retry(), Local(validate=typed.validate))
        return typed.applied_to(await self._outcome_or_error(receipt))

    async def outcome(self, prompt_id: str) -> Outcome:
        return await self._open.outcome(checked_text("prompt_id", prompt_id))

    async def history(self, *, after: int = 0, limit: int | None = None) -> list[Event]:
        after, limit = checked_count("after", after) or 0, checked_count("limit", limit)
        page = Page(session_id=self.id, after=after, until=await self._open.last_seq(), limit=limit)
        return await self._open.host.store.read(page)

    async def set_model(self, model: str | Model | Sequence[str | Model]) -> None:
        """Use this model, a name, an object or a list of fallbacks, from the next request on.

        If it cannot be used, nothing changes.
        """
        choice = checked({"model": model or False})["model"]
        await self._open.send(requests.SetModel(model=name_of(choice) or ""), Local(model=choice))

    async def fork(self, *, at: str | int | None = None, id: str | None = None) -> Session:
        return handle(await self._open.opener.fork(self._open, requests.ForkSession(at=at, id=id)))

    async def _send(self, request: requests.SessionRequest[T]) -> T:
        return await self._open.send(request)

    @asynccontextmanager
    async def _subscribe(
        self, after: int | None, *, statuses: bool
    ) -> AsyncIterator[AsyncIterator[Event]]:
        async with self._open.subscribe(after, statuses=statuses) as (events, _):
            yield events


_handles: WeakValueDictionary[int, Session] = WeakValueDictionary()  # by their OpenSession's id


def handle(session: OpenSession) -> Session:
    """The public Session for an open one: the same object, for as long as anybody holds it."""
    if (found := _handles.get(id(session))) is None:
        found = _handles[id(session)] = Session(session)
    return found


def opened(session: HostedSession) -> OpenSession:
    """How an adapter that was given a public Session reaches the rest of it."""
    assert isinstance(session, Session)
    return session._open  # noqa: SLF001
