"""Stands between a subagent and its parent while the subagent works on this host.

The parent logs what the child spends, so its budgets and totals cover the tree. It also shows what
the child asks, under an id with a prefix, so a client need watch only the root.

A delegation can stop and be made again, as after a restart or while the child waits for days. The
next one reads the child's log again, and the parent gives back the answers that it has kept.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from attrs import define, field, frozen

from callboard.actors.mailbox import Nobody, to_completion
from callboard.actors.ports import LEAVING, Suspend
from callboard.actors.session.messages import Local, Peek, Perform
from callboard.actors.state.waits import id_of, with_id
from callboard.host.open_session import OpenSession
from callboard.messages import commands, events, requests
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.values import PromptKind, ToolResult

_RETRY = 0.5  # seconds
_NOT_STARTED = ToolResult("The subagent was not started.", "aborted")
_SPENDING = (
    events.RequestCompleted,
    events.RequestFailed,
    events.CompactionEnded,
    events.SubagentSpent,
)


@define(kw_only=True)
class Delegation:
    _open_child: Callable[[], Awaitable[OpenSession]]
    _prefix: str  # of its waits' ids in the parent
    _tell: Callable[[commands.OpenWait | commands.CloseWait], None]
    _report: Callable[[str | events.SubagentSpent], object]  # a string is live output
    _idle_timeout: float
    prompts: dict[str, str]  # by id, so that one which is sent again is not repeated
    read_until: int = 0  # in the child's log, as is the next
    _spent_seq: int = 0
    _child: OpenSession | None = field(default=None, init=False)
    _sending: dict[str, asyncio.Future[Any]] = field(factory=dict, init=False)
    _waits: list[str] = field(factory=list, init=False)  # the child's ids of those that are shown
    _is_over: bool = field(default=False, init=False)
    _is_leaving: bool = field(default=False, init=False)  # so the child is left as it is

    async def run(self) -> ToolResult:
        """An interrupt waits for the child to stop, and keeps an answer that it has finished."""
        work = asyncio.ensure_future(self._converse())
        try:
            while not (await asyncio.wait([work], timeout=self._idle_timeout))[0]:
                if await self._child_has_unloaded():
                    self.stop(is_leaving=True)
        except asyncio.CancelledError as cancelled:
            self.stop(is_leaving=cancelled.args == (LEAVING,))
            with suppress(Exception, asyncio.CancelledError):
                await to_completion(work)
            if work.cancelled() or work.exception() or work.result().stop_reason != "completed":
                raise
        if self._is_leaving and (work.exception() or work.result().stop_reason != "completed"):
            raise Suspend
        return work.result()

    def is_wanted(self) -> bool:
        return not self._is_over

    def add(self, prompt_id: str, text: str) -> None:
        if prompt_id not in self.prompts and not self._is_over:
            self.prompts[prompt_id] = text
            if self._child:
                self._sending[prompt_id] = _send(self._child, prompt_id, text, "steer")

    def stop(self, *, is_leaving: bool) -> None:
        self._is_over, self._is_leaving = True, is_leaving
        if self._child and is_leaving:
            self._child.address.tell(commands.Close(Nobody(), handover=True))
        elif self._child:
            _abort(self._child)

    async def _child_has_unloaded(self) -> bool:
        with suppress(CallboardError):
            if self._child and self._waits and not self._is_over:
                has_unloaded = await self._child.address.ask(Peek) is None
                return has_unloaded and bool(self._waits) and not self._is_over
        return False

    async def _converse(self) -> ToolResult:
        try:
            child = await self._open_child()
        except CallboardError:
            if self._is_over:
                return _NOT_STARTED
            raise
        try:
            async with child.subscribe(self.read_until, statuses=False) as (feed, _):
                if self._is_over:
                    return _NOT_STARTED
                self._child = child
                (first, task), *later = self.prompts.items()
                accepted = _send(child, first, task, "follow_up")
                self._sending = {key: _send(child, key, text, "steer") for key, text in later}
                await accepted
                return await self._follow(child, feed)
        finally:
            self._is_over = True
            if not self._is_leaving:
                for wait_id in list(self._waits):
                    self._close_wait(wait_id)
                with suppress(CallboardError):
                    await child.send(requests.Abort())
            await child.close_here(handover=self._is_leaving)

    async def _follow(self, child: OpenSession, feed: AsyncIterator[Event]) -> ToolResult:
        answered, texts = set[str](), list[str]()
        async for event in feed:
            self.read_until = event.seq or self.read_until
            match payload := event.payload:
                case events.TextDelta():
                    self._report(payload.text)
                case _ if spent := spending_in(event, self._spent_seq):
                    self._report(spent)
                case _ if isinstance(payload, events.Asked):
                    self._waits.append(wait_id := id_of(payload))
                    self._tell(
                        commands.OpenWait(_Answers(child, wait_id), self._as_parents(payload))
                    )
                case _ if isinstance(payload, events.Answered):
                    self._close_wait(id_of(payload), self._as_parents(payload))
                case events.ToolCancelled() | events.ToolStarted():
                    self._close_wait(payload.tool_use_id)
                case events.TurnEnded() if self.prompts.keys() & payload.prompt_ids:
                    answered.update(payload.prompt_ids)
                    texts.append(payload.text)
                    await self._forget_unsent(answered)
                    if payload.outcome != "done" or answered >= self.prompts.keys():
                        self._is_over = True
                        return _result(payload, "\n\n".join(texts))
                case events.PromptDropped() if payload.prompt_id in self.prompts:
                    break
        return ToolResult("The subagent was stopped before it had an answer.", "aborted")

    async def _forget_unsent(self, answered: Container[str]) -> None:
        """A message that the child has not accepted is left for the next delegation."""
        while self._sending:
            prompt_id, accepted = self._sending.popitem()
            try:
                await accepted
            except CallboardError:
                if prompt_id not in answered:
                    del self.prompts[prompt_id]

    def _close_wait(self, wait_id: str, answer: events.Answered | None = None) -> None:
        if wait_id in self._waits:
            self._waits.remove(wait_id)
            self._tell(commands.CloseWait(Nobody(), f"{self._prefix}.{wait_id}", answer))

    def _as_parents(self, event: Any) -> Any:
        return with_id(event, f"{self._prefix}.{id_of(event)}")


def spending_in(event: Event, after: int) -> events.SubagentSpent | None:
    """What a parent must log of this event of its child's, if it has logged those up to `after`."""
    payload = event.payload
    if not (isinstance(payload, _SPENDING) and payload.usage and event.seq and event.seq > after):
        return None
    return events.SubagentSpent(
        session_id=event.session_id,
        child_seq=event.seq,
        steps=int(getattr(payload, "steps", event.type.startswith("model."))),
        usage=payload.usage,
        cost=payload.cost,
    )


def _send(child: OpenSession, prompt_id: str, text: str, kind: PromptKind) -> asyncio.Future[Any]:
    queued = events.PromptQueued(prompt_id=prompt_id, kind=kind, text=text, source="parent")
    request = requests.QueuePrompt(queued=queued, by_text=False)
    return child.address.ask(Perform, request, Local(context=copy_context()))


@frozen
class _Answers:
    """Takes the user's answer from the parent to the child."""

    child: OpenSession
    wait_id: str
    wanted = True

    def tell(self, answer: events.Answered | None) -> None:
        """A child that has unloaded may fail to load just now, so that is tried again."""

        def retry_if_failed(told: asyncio.Future[None]) -> None:
            if getattr(told.exception(), "retryable", False) and not address.stopped:
                asyncio.get_running_loop().call_later(_RETRY, self.tell, answer)

        address = self.child.address
        if answer is None:  # its time has run out
            told = address.ask(commands.CloseWait, self.wait_id)
        else:
            told = address.ask(commands.AnswerWait, with_id(answer, self.wait_id))
        told.add_done_callback(retry_if_failed)

    def fail(self, error: BaseException) -> None:
        _abort(self.child)


def _abort(child: OpenSession) -> None:
    """If that fails, close it: it could not end its turn until its log is writable again."""

    def answered(aborted: asyncio.Future[Any]) -> None:
        if aborted.exception():
            child.address.tell(commands.Close(Nobody()))

    child.address.ask(Perform, requests.Abort()).add_done_callback(answered)


def _result(ended: events.TurnEnded, said: str) -> ToolResult:
    if ended.outcome == "done":
        return ToolResult(said)
    why = f": {ended.error.message}" if ended.error else "."
    text = f"{said}\n\nThe subagent's turn ended as {ended.outcome}{why}".lstrip()
    return ToolResult(text, "aborted" if ended.outcome == "interrupted" else "failed")
