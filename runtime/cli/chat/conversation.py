"""One session as a chat holds it: its events, its status, its approvals and what is sent to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from callboard import (
    CallboardError,
    Event,
    PendingApproval,
    Session,
    Status,
    SubscriberLagged,
)
from callboard.api.session import opened
from callboard.cli.approver import read_answer
from callboard.cli.chat.transcript import ChatTranscript
from callboard.messages.checks import checked_text
from callboard.messages.values import PromptKind
from callboard.view import View, items

REPLAYED_TURNS = 5
REPLAYED_EVENTS = 500


class Conversation:
    def __init__(self, session: Session, status: Status, transcript: ChatTranscript) -> None:
        self.session = session
        self.status = status
        self.transcript = transcript
        self.images: list[Path] = []  # for the next prompt
        self.busy_since = time.monotonic()
        self.changed: Callable[[], None] = lambda: None
        # Gets the next line in place of the model, and says whether that was an answer.
        self.on_answer: Callable[[str], Awaitable[bool]] | None = None
        self._view = View()
        self._fork_point = 0
        self._answered: set[str] = set()  # but still pending in the latest status
        self._jobs: set[asyncio.Task[None]] = set()

    @property
    def is_busy(self) -> bool:
        return self.status.is_streaming or self.status.is_compacting

    @property
    def approval(self) -> PendingApproval | None:
        waiting = (c for c in self.status.pending_approvals if c.tool_use_id not in self._answered)
        return next(waiting, None)

    async def replay(self) -> None:
        """Show the last few turns."""
        after = max(await opened(self.session).last_seq() - REPLAYED_EVENTS, 0)
        recent = await self.session.history(after=after)
        turns = [number for number, event in enumerate(recent) if event.type == "turn.started"]
        start = turns[-REPLAYED_TURNS] if len(turns) > REPLAYED_TURNS else 0
        if after or start:
            self.transcript.note(f"For earlier turns: callboard show {self.session.id}")
        for event in recent[start:]:
            self._take(event)

    async def follow(self) -> None:
        """Show events until the session closes, and go on with a fork that took its place."""
        while True:
            session = self.session
            try:
                async with session.subscribe(after=self._view.seq) as feed:
                    self._update(await session.status())
                    async for event in feed:
                        self._take(event)
            except SubscriberLagged:
                continue
            except CallboardError as error:
                if error.code != "session.closed":
                    raise
            if session is self.session:
                return
            self._view = View(self._fork_point)

    async def fork(self) -> None:
        left = self.session
        fork = await left.fork()
        copied = await fork.history(after=max(self._view.seq - REPLAYED_EVENTS, 0))
        self._fork_point = max(e.payload.at for e in copied if e.type == "session.forked")
        self.session = fork
        await opened(left).close_here()

    def start(self, job: Awaitable[object]) -> None:
        """Run a request beside the keyboard, and show its error."""

        async def run() -> None:
            try:
                await job
            except CallboardError as error:
                if error.code not in ("approval.not_pending", "session.closed"):
                    self.transcript.error(error.message)
            self.changed()

        task = asyncio.create_task(run())
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)

    async def close(self) -> None:
        await opened(self.session).close_here()  # a server may have taken it up while it was idle
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)

    async def prompt(self, text: str, mode: PromptKind) -> None:
        on_answer, self.on_answer = self.on_answer, None
        if on_answer and await on_answer(text):
            return
        if self.status.pending_questions:
            await self.session.answer_question(self.status.pending_questions[0].id, text)
            return
        images, self.images = self.images, []
        mode = mode if self.status.is_streaming else "follow_up"
        receipt = await self.session.prompt(text, mode=mode, images=images)
        if receipt.stuck:
            self.transcript.error(f"{receipt.stuck.message} Your message stays in the queue.")
        elif receipt.duplicate:
            self.transcript.note("That message is already in the queue.")

    def answer(self, call: PendingApproval, text: str) -> None:
        approved, feedback, always = read_answer(text, call)
        try:
            checked_text("feedback", feedback or "")
        except CallboardError as error:  # the approval stays open
            self.transcript.error(error.message)
        else:
            self._resolve(call, approved, feedback, always)
        self._update(self.status)

    def _take(self, event: Event) -> None:
        for item in self._view.apply(event):
            if isinstance(item, items.StatusChange):
                self._update(item.status)
            else:
                self.transcript.show(item)
        self.changed()

    def _update(self, status: Status) -> None:
        if not self.is_busy:
            self.busy_since = time.monotonic()
        self.status = status
        self._answered &= {call.tool_use_id for call in status.pending_approvals}
        self.changed()

    def _resolve(
        self, call: PendingApproval, approved: bool, feedback: str | None, always: bool
    ) -> None:
        self._answered.add(call.tool_use_id)
        self.start(
            self.session.resolve_approval(
                call.tool_use_id, approved, feedback=feedback, always=always
            )
        )
