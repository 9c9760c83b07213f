"""An open session, as the public Session and the adapters use it.

It passes most requests straight to the session's actors. It does the few itself that must first
wait for a file or for another request, since an actor never waits.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

from attrs import evolve

from callboard.actors.feed import Feed
from callboard.actors.mailbox import Address, Nobody, to_completion
from callboard.actors.ports import events_of
from callboard.actors.session.messages import Local, Opened, Perform, Subscribe
from callboard.actors.session.supervisor import GetConfig, SupervisorMessage
from callboard.host import slash_commands
from callboard.host.config import SessionConfig
from callboard.interface.files import Files
from callboard.interface.session import Images
from callboard.messages import commands, events, requests
from callboard.messages.checks import checked_count, checked_prompt, random_id
from callboard.messages.errors import CallboardError, invalid_argument, locked
from callboard.messages.events import Event
from callboard.messages.requests import SessionRequest
from callboard.messages.values import Outcome, PromptReceipt
from callboard.settings.settings import name_of

R = TypeVar("R")
_NOTHING_LOCAL = Local()


class Opener(Protocol):
    async def fork(self, source: OpenSession, request: requests.ForkSession) -> OpenSession: ...

    async def open_child(
        self,
        parent: OpenSession,
        child: SessionConfig,
        *,
        may_create: bool,
        is_wanted: Callable[[], bool],
    ) -> OpenSession: ...

    async def parent_of(self, config: SessionConfig) -> OpenSession: ...


def checked_cursor(after: int | None, last: int) -> int:
    """The `seq` after which a subscription starts, in a log that ends at `last`."""
    checked_count("after", after)
    if after is not None and after > last:
        raise invalid_argument(f"after={after} is past the last event, {last}.")
    return last if after is None else after


class OpenSession:
    def __init__(self, opened: Opened, opener: Opener) -> None:
        config = opened.config
        assert isinstance(config, SessionConfig)
        self.address: Address[SupervisorMessage] = opened.address
        self.id, self.metadata, self.host = config.session_id, config.metadata, config.host
        self.limits = config.settings.limits
        self.opener = opener

    async def config(self) -> SessionConfig:
        """Its settings as they are now."""
        config = await self.address.ask(GetConfig)
        assert isinstance(config, SessionConfig)
        self.limits = config.settings.limits
        return config

    async def send(self, request: SessionRequest[R], local: Local = _NOTHING_LOCAL) -> R:
        result: R = await self._carry_out(request, local)
        return result

    def tell(self, request: SessionRequest[Any]) -> None:
        """Send the actors a request, and do not wait for its result."""
        self.address.tell(Perform(Nobody(), request))

    async def _carry_out(self, request: SessionRequest[Any], local: Local) -> Any:
        match request:
            case requests.SendPrompt():
                return await (await self.submit(request, request.images, request.named_files))
            case requests.Retry(prompt_id=key):
                key = key or random_id("prompt")
                empty = events.PromptQueued(
                    prompt_id=key, kind="follow_up", text="", source="retry"
                )
                retry = requests.QueuePrompt(queued=empty, by_text=False)
                return await self.address.ask(Perform, retry, evolve(local, context=copy_context()))
            case requests.SetModel(model=name) if local.model is None:
                # Over HTTP or from another host, a model object can only be named.
                config = await self.config()
                known = config.settings.model, config.base.model
                model = next((each for each in known if name_of(each) == name), name)
                return await self.address.ask(Perform, request, Local(model=model))
            case requests.SetAgent():
                status = await self.address.ask(Perform, request, local)
                await self.config()  # for the new agent's limits
                return status
            case requests.AddSchedule():
                checked_prompt(request.text, self.limits.max_prompt_chars)
                key = request.schedule_id or random_id("schedule")
                return await self.address.ask(Perform, evolve(request, schedule_id=key), local)
            case requests.RewindSession(rewind_id=None):
                return await self.send(evolve(request, rewind_id=random_id("rewind")))
            case _ if isinstance(request, requests.Answer):
                return await self._answer(request)
            case requests.Compact():
                ended = await self.address.ask(Perform, request, local)
                if ended.error:
                    raise ended.error.exception()
                return ended
            case requests.ListCommands():
                return await slash_commands.known(await self.config())
            case requests.RunCommand(text=text):
                return await self._run_command(text)
            case requests.ForkSession():
                return await (await self.opener.fork(self, request)).send(requests.GetStatus())
            case requests.StopSession():
                try:
                    with suppress(CallboardError):
                        await self.send(requests.Abort())
                finally:
                    await self.send(requests.CloseSession())
            case requests.CloseSession():
                if self.host.peers and await self._is_closed_everywhere():
                    # If this fails, the session stays open here too.
                    await to_completion(self.host.peers.close_at_owner(self.id))
                await self.close_here()
            case _:
                return await self.address.ask(Perform, request, local)
        return None

    async def _answer(self, answer: requests.Answer) -> None:
        """A subagent whose call is not running gets its answers through its parent's log."""
        config = await self.config()
        if config.parents_call is None:
            await self.address.ask(Perform, answer)
            return
        name = "question_id" if isinstance(answer, requests.AnswerQuestion) else "tool_use_id"
        changes: dict[str, Any] = {name: f"{config.parents_call[1]}.{getattr(answer, name)}"}
        await (await self.opener.parent_of(config)).send(evolve(answer, **changes))

    async def _is_closed_everywhere(self) -> bool:
        """A host that cannot run the session only lets go of it, and stops nobody else's work."""
        if self.address.stopped or (self.host.peers and self.host.peers.owns(self.id)):
            return False
        with suppress(CallboardError):
            config = await to_completion(self.config())
            return config.is_carried and not config.refusal
        return False

    async def submit(
        self,
        prompt: requests.SendPrompt,
        images: Images = (),
        files: Files = (),
        local: Local = _NOTHING_LOCAL,
        **more: Any,
    ) -> asyncio.Future[PromptReceipt]:
        """Send a prompt, and return its receipt to await. `more` are fields of its event.

        With no images or files it never yields, so prompts keep the order of their calls.
        """
        checked_prompt(prompt.text, self.limits.max_prompt_chars)
        for name, given in (("images", images), ("files", files)):
            if not isinstance(given, list | tuple):
                raise invalid_argument(f"{name} must be a list of paths or of bytes.")
        if images or files:
            await self.last_seq()  # a closed session stores nothing
            config = await self.config()
            more["documents"] = await config.keep_documents(files)
            more["images"] = await config.keep_images(images)
        prompt_id = prompt.prompt_id or prompt.request_id or random_id("prompt")
        queued = events.PromptQueued(
            prompt_id=prompt_id, kind=prompt.mode, text=prompt.text, **more
        )
        request = requests.QueuePrompt(queued=queued, by_text=prompt.prompt_id is None)
        local = evolve(local, context=copy_context())
        return self.address.ask(Perform, request, local)

    async def outcome(self, prompt_id: str) -> Outcome:
        return await self.address.ask(commands.AwaitOutcome, prompt_id)

    async def has_ended(self, prompt_id: str) -> bool:
        return await self.address.ask(commands.HasEnded, prompt_id)

    async def last_seq(self) -> int:
        """It returns once every event up to that one is durable."""
        return await self.address.ask(Subscribe, None)

    @asynccontextmanager
    async def subscribe(
        self, after: int | None, *, statuses: bool = True
    ) -> AsyncIterator[tuple[AsyncIterator[Event], int]]:
        """Gives the events, and the `seq` after which they start."""
        feed = Feed(self.limits.subscriber_buffer_bytes, statuses=statuses)
        try:
            feed.cursor = start = await self.address.ask(Subscribe, feed)
            if (after := checked_cursor(after, start)) == start:
                yield feed, start
            else:
                async with aclosing(self._replay(after, start, feed)) as replay:
                    yield replay, after
        finally:
            feed.end()

    async def is_elsewhere(self) -> bool:
        return await self.host.is_elsewhere(self.id)

    async def require_ours(self) -> None:
        """Raises if another process has it, since that would run it with its own settings."""
        if await self.is_elsewhere():
            raise locked(self.id)

    async def close_here(self, *, handover: bool = False) -> None:
        """Close it on this host. If another host has it, it stays open there."""
        with suppress(CallboardError):
            await to_completion(self.address.ask(commands.Close, 0, handover))

    async def run_built_in(self, command: str, argument: str) -> str:
        """Run a slash command that is no skill, and return what it has to say."""
        return await slash_commands.run(self.send, self.host.catalog, command, argument)

    async def _run_command(self, text: str) -> PromptReceipt | None:
        text = checked_prompt(text, self.limits.max_prompt_chars).strip()
        command = await slash_commands.parse(text, await self.config())
        if (expansion := command.expansion) is None:
            said = await self.run_built_in(command.name, command.argument)
            await self.send(requests.Say(text=said))
            return None
        prompt = requests.SendPrompt(text=text)
        return await (await self.submit(prompt, source="command", expansion=expansion))

    async def _replay(self, after: int, until: int, live: Feed) -> AsyncGenerator[Event]:
        async with aclosing(events_of(self.host.store, self.id, after, until)) as logged:
            async for event in logged:
                yield event
        async for event in live:
            yield event
