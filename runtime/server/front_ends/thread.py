"""A client's thread: the session behind it, and what a request changes there.

Every change is an ordinary request, authorised and carried out as it is for the REST API. Each is
safe to repeat, so a request that is sent twice, or is cut by a crash, does its work once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from itertools import takewhile
from typing import Any, Self

from attrs import evolve

from callboard.actors.ports import Page, events_of
from callboard.host.open_session import OpenSession
from callboard.messages import requests
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import JsonObject
from callboard.server import envelope, tenants
from callboard.server.call import Admitted
from callboard.server.front_ends.answers import requests_for
from callboard.server.front_ends.conversation import Conversation, Exchange
from callboard.server.front_ends.inputs import (
    ChatInput,
    Said,
    checked_tools,
    digest_of,
    prompt_of,
)
from callboard.server.front_ends.recent import Folds
from callboard.server.handlers import carry_out
from callboard.server.limits import MAX_THREAD_ID_CHARS


class Thread:
    def __init__(self, reader: Admitted, session: OpenSession, log: Conversation) -> None:
        self.reader, self.session, self.log = reader, session, log

    @classmethod
    async def find(cls, anyone: Admitted, thread_id: str, folds: Folds) -> Self | None:
        """`anyone` was admitted with no session, which says whose thread this is."""
        session_id = _session_id(anyone, thread_id)
        try:
            first = await anyone.host.read(Page(session_id=session_id, limit=1))
        except CallboardError as error:
            if error.code != "session.not_found":
                raise
            return None
        return await cls._open(anyone, folds.take(session_id, first))

    @classmethod
    async def create(cls, anyone: Admitted, chat: ChatInput, agent: str | None) -> Self:
        """A request that would be refused leaves no session."""
        if not chat.said:
            text = f"There is no thread {chat.thread_id[:80]!r}, and no user message to start one."
            raise CallboardError("session.not_found", text)
        _wanted_tools(anyone, chat)
        most = anyone.host.defaults.limits.max_prompt_chars
        await anyone.host.threads.run(prompt_of, chat.last_said, chat.context, most)
        session_id, metadata = _session_id(anyone, chat.thread_id), {"thread_id": chat.thread_id}
        creator = await anyone.caller.admit("create", session_id, metadata)
        metadata |= creator.grant.metadata
        creation = requests.CreateSession(id=session_id, agent=agent, metadata=metadata)
        await carry_out(creator, evolve(creation, exist_ok=True))
        return await cls._open(anyone, Conversation(session_id))

    @classmethod
    async def _open(cls, anyone: Admitted, log: Conversation) -> Self:
        reader = await anyone.caller.admit("read", log.state.session_id)
        thread = cls(reader, await reader.session(), log)
        await thread.refresh()
        return thread

    async def refresh(self) -> None:
        store, last = self.reader.host.store, await self.session.last_seq()
        if last < self.log.seq:  # a backup was put back
            self.log = Conversation(self.session.id)
        async with aclosing(events_of(store, self.session.id, self.log.seq, last)) as logged:
            async for event in logged:
                self.log.apply(event)

    async def do(self, request: requests.SessionRequest[Any], action: requests.Action) -> Any:
        call = await self.reader.caller.admit(action, self.session.id)
        result = await carry_out(call, request)
        await self.refresh()
        return result

    async def carry_on(self) -> None:
        """Take up the work that a restart cut, which no host does unasked without an agent."""
        if any(not each.ending for each in self.log.exchanges) and (driver := await self.driver()):
            self.session = await driver.session(continue_turn=True)
            await self.refresh()

    async def driver(self) -> Admitted | None:
        """None for a client that may only watch or answer."""
        with _unless_refused():
            return await self.reader.caller.admit("drive", self.session.id)
        return None

    async def take(
        self, chat: ChatInput, wants_again: Callable[[Exchange], bool]
    ) -> Exchange | None:
        """Do what is new in the request. Return the exchange that it is about, if it names one."""
        tools, known = _wanted_tools(self.reader, chat), self.log.by_key()
        last = chat.said[-1] if chat.said else None
        exchange = known.get(last.key) if last else None
        if last and (exchange is None or self._is_edited(chat, last, exchange)):
            is_gone = (last.key, last.digest) in self.log.removed()
            if is_gone and (chat.resumes or not chat.ends_with_user):  # it must not run again
                raise _out_of_date("This message has been replaced")
            return await self._say(chat, tools)
        if exchange and wants_again(exchange):
            if exchange.has_failed and exchange is self.log.exchanges[-1]:
                await self._retry(tools)
                return exchange
            if chat.ends_with_user and not chat.resumes:
                return await self._say(chat, tools)
        if answers := requests_for(self.log, chat.answers):
            await self._offer(tools)
            await self._answer(answers)
        return self.log.of_reply(chat.reply_id) or exchange

    async def stop_waiting(self) -> None:
        """End a turn that waits for a user who has gone on to something else."""
        if self.log.is_waiting and (running := self.log.running):
            await self.do(requests.Interrupt(prompt_id=running.running_id), "drive")

    async def _retry(self, tools: list[JsonObject]) -> None:
        """Unlike a rewind, this repeats no call that has run."""
        retry = requests.Retry(prompt_id=f"retry:{self.log.seq}")
        await self._offer(tools)
        with _unless_done("retry.not_failed"):
            await self.do(retry, "drive")
        await self.refresh()

    def _is_edited(self, chat: ChatInput, said: Said, exchange: Exchange) -> bool:
        """A client that got the message from us has it redacted, and with no attachments."""
        if not chat.ends_with_user or exchange.digest in (None, said.digest):
            return False
        if chat.has_originals or said.attachments:
            return True
        return said.text != getattr(self.reader.as_sent(exchange.queued).payload, "text", "")

    async def _say(self, chat: ChatInput, tools: list[JsonObject]) -> Exchange:
        await self.reader.caller.admit("drive", self.session.id)
        known, last = self.log.by_key(), chat.said[-1]
        replaced = known.get(last.key)
        before = reversed(chat.last_said[:-1])
        unsent = [*takewhile(lambda said: said.key not in known, before)][::-1]
        most = self.session.limits.max_prompt_chars
        prompt = await self.reader.host.threads.run(prompt_of, [*unsent, last], chat.context, most)
        answers = requests_for(self.log, [each for each in chat.answers if not each.is_cancelled])

        if branch := (None if replaced else self.log.branch_of(chat)):
            await self._go_back(self.log.exchanges, branch)
        if left := self.log.since(replaced or self.log.first_dropped(chat)):
            if not (branch or all(chat.has_seen(each.key) for each in left if each.digest)):
                raise _out_of_date("This would remove messages that were sent from elsewhere")
            await self._go_back(left, None)
        if not (branch or left):
            with _unless_refused():  # else an answer that stays in the history would bar the thread
                await self._answer(answers)
        twin = self.log.by_key().get(last.key)
        if twin and twin is not replaced and twin.digest == last.digest:  # the same request's
            return twin
        prompt_id = self.log.prompt_id_for(last)
        await self.stop_waiting()
        await self._offer(tools)
        receipt = await self.do(evolve(prompt, prompt_id=prompt_id), "drive")
        if receipt.stuck:
            raise receipt.stuck.exception()
        return self.log.of_prompt(prompt_id)

    async def _go_back(self, left: list[Exchange], rewind_id: str | None) -> None:
        """Stop these, and go back to before the first of them, or to before that rewind."""
        for exchange in reversed(left):
            if not exchange.ending:
                await self.do(requests.Interrupt(prompt_id=exchange.running_id), "drive")
        point = rewind_id or next((each.turns[0] for each in left if each.turns), None)
        if point is None:
            return
        key = f"chat:{digest_of(point, str(self.log.removals))}"
        try:
            if rewind_id or not left[0].removed_by:
                await self.do(requests.RewindSession(turn_id=point, rewind_id=key), "drive")
        except CallboardError as error:
            await self.refresh()
            if not (error.code == "session.busy" and left and left[-1].removed_by):
                raise

    async def _offer(self, tools: list[JsonObject]) -> None:
        """A tool stays for as long as a call to it is open."""
        before = self.log.state.client_tools
        in_use = {*self.log.calls.values()} - {tool["name"] for tool in tools}
        tools = [*tools, *(tool for tool in before or () if tool["name"] in in_use)]
        if tools != before and (driver := await self.driver()):
            await carry_out(driver, requests.SetClientTools(tools=tuple(tools)))

    async def _answer(self, answers: Sequence[requests.Answer]) -> None:
        for answer in answers:
            is_own = isinstance(answer, requests.SubmitResult) and await self._is_clients(answer)
            with _unless_done("approval.not_pending", "question.not_pending", "result.not_pending"):
                await self.do(answer, "drive" if is_own else "answer")
        await self.refresh()

    async def _is_clients(self, result: requests.SubmitResult) -> bool:
        """To run its own tools, a client need not be one that may approve the host's."""
        name, state = self.log.calls.get(result.tool_use_id), self.log.state
        hosts = {*state.settings.tools, *(await self.session.config()).settings.tools}
        return name not in hosts and any(name == tool["name"] for tool in state.client_tools or ())


@contextmanager
def _unless_done(*codes: str) -> Iterator[None]:
    """These errors mean that another request was first."""
    try:
        yield
    except CallboardError as error:
        if error.code not in codes:
            raise


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `authorize` may raise any framework's
        if envelope.failure(error).code >= 500:
            raise


def _out_of_date(why: str) -> CallboardError:
    return CallboardError("session.conflict", f"{why}. Load the thread again.")


def _session_id(anyone: Admitted, thread_id: str) -> str:
    if not 0 < len(thread_id) <= MAX_THREAD_ID_CHARS:
        raise invalid_argument(f"A thread's id must have 1 to {MAX_THREAD_ID_CHARS:,} characters.")
    return tenants.session_of_thread(anyone.grant.metadata, thread_id)


def _wanted_tools(call: Admitted, chat: ChatInput) -> list[JsonObject]:
    return checked_tools(chat.tools) if call.services.client_tools else []
