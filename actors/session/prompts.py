"""How a loaded session takes prompts in: which it accepts, and who waits for their outcomes."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Callable, Sequence, Set
from contextvars import Context
from functools import partial
from typing import Any

from attrs import define

from callboard.actors.feed import Feed
from callboard.actors.mailbox import Actor, Address, logger
from callboard.actors.ports import LogStore, Page
from callboard.actors.session import messages as own, titles
from callboard.actors.session.outbox import Outbox
from callboard.actors.session.prompt_queue import QueueMessage
from callboard.actors.session.settings import LiveSettings
from callboard.actors.session.subscribers import Subscribers
from callboard.actors.state import notices
from callboard.actors.state.session_state import SessionState
from callboard.messages import commands, events, requests
from callboard.messages.commands import Prompt, Recipient, Reply
from callboard.messages.errors import (
    CallboardError,
    ErrorInfo,
)
from callboard.messages.events import Payload
from callboard.messages.values import Interrupted, Outcome, PromptReceipt


@define(kw_only=True)
class Prompts:
    _session: Actor[own.SessionMessage]
    _state: SessionState
    _settings: LiveSettings
    _subscribers: Subscribers
    _outbox: Outbox
    _store: LogStore
    _queue: Address[QueueMessage]
    _stuck: CallboardError | None
    _record: Callable[[Sequence[Payload]], None]
    _answer: Callable[[Recipient[Any], object], None]  # once all that is recorded is durable
    _leaving: Set[str] = frozenset()  # queued in the log, but the queue is told to drop them
    naming: asyncio.Future[events.SessionName] | None = None

    def accept(
        self, reply: Reply[PromptReceipt], request: requests.QueuePrompt, local: own.Local
    ) -> None:
        prompt = Prompt(request.queued, local.context or Context(), local.validate)
        original = self._state.original_of(prompt.queued, self._leaving, by_text=request.by_text)
        if original is None:
            if refusal := self._refusal_of(prompt, local.must_run):
                reply.fail(refusal)
                return
            self.enqueue(prompt)
            self._subscribers.prompts[prompt.id] = prompt
            if local.must_run and self._settings.refusal:
                logger.warning("A prompt waits for another host. %s", self._settings.refusal)
        prompt_id = original or prompt.id
        span = self._state.span(prompt_id)
        assert span
        if original and self._settings.refusal and not span.ended:
            # A close between owners is only in the index, until the next write.
            self._record([self._state.parking(False)])
        stuck = ErrorInfo.of(self._stuck) if self._stuck and not span.ended else None
        self._answer(
            reply,
            PromptReceipt(id=prompt_id, duplicate=bool(original), seq=span.queued, stuck=stuck),
        )
        self.await_outcome(local.watcher, prompt_id)
        is_named = self.naming or self._state.name or original or not prompt.queued.text
        if self._settings.setup.settings.auto_name and not (is_named or self._settings.refusal):
            self._name_after(prompt)

    def _refusal_of(self, prompt: Prompt, must_run: bool) -> CallboardError | None:
        return (
            (copy.copy(self._stuck) if must_run else None)
            or self._state.refusal_of(prompt.queued, self._settings.setup.settings.limits)
            or self._settings.setup.share.refusal()
        )

    def accept_matches(self, offer: commands.TaskMatched) -> None:
        """A watch waits for room in the queue, and for its previous notice to leave it."""
        matches, state, setup = offer.matches, self._state, self._settings.setup
        if not (task := state.tasks.get(matches.task_id)):  # the log failed before its start
            offer.reply.tell(True)
            return
        notice = notices.of_output(task, matches, with_lines=setup.shows_live_output)
        is_behind = notices.prompt_id(task.id, matches.number - 1) in state.queued
        is_taken = offer.is_last or not (
            is_behind or state.refusal_of(notice, setup.settings.limits)
        )
        if is_taken:
            self.enqueue(Prompt(notice))
        offer.reply.tell(is_taken)

    def clear(self, reply: Reply[Any]) -> None:
        self._leaving = set(self._state.queued)
        self._queue.tell(commands.DropQueued(reply))

    def interrupt(self, reply: Reply[Interrupted], prompt_id: str | None) -> None:
        self._leaving = self._state.queued.keys() & {prompt_id, *self._leaving}
        self._queue.tell(commands.StopTurn(reply, prompt_id))

    def enqueue(self, prompt: Prompt) -> None:
        self._record([prompt.queued])
        self._queue.tell(commands.Enqueue(prompt))

    def await_outcome(self, reply: Reply[Outcome], prompt_id: str) -> None:
        self._subscribers.wait(prompt_id, reply)
        self._subscribers.fail_unended(self._state, self._stuck)
        self.look_up(prompt_id)

    def look_up(self, prompt_id: str) -> None:
        if page := self._subscribers.ending_to_fetch(prompt_id, self._state):
            self._outbox.when_durable(partial(self._fetch_outcome, prompt_id), page)

    def _fetch_outcome(self, prompt_id: str, page: Page) -> None:
        self._session.spawn(self._store.read(page), partial(own.Fetched, prompt_id))

    def _name_after(self, prompt: Prompt) -> None:
        feed = Feed(0, titles.FIRST_OUTPUT)
        self._subscribers.subscribe(feed)
        text = prompt.queued.text
        work = titles.suggest(text, feed, self._state.settings.model, self._settings.setup)
        self.naming = self._session.spawn(work, partial(own.Named, text), prompt.context)
