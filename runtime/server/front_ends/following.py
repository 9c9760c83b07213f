"""Follows some exchanges, from the log and then live, and tells a protocol's Writer what to show.

A run ends with its last turn, or as soon as that turn can do no more without the client.
"""

from __future__ import annotations

from base64 import b64encode
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from attrs import frozen

from callboard.actors.ports import ImageKey
from callboard.host.fitness import quarantined
from callboard.messages import events, http
from callboard.messages.errors import ErrorInfo
from callboard.messages.events import Asked, Event
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import OutcomeKind
from callboard.server.front_ends.conversation import Exchange
from callboard.server.front_ends.inputs import File
from callboard.server.front_ends.thread import Thread
from callboard.server.streams import Subscription
from callboard.view import Item, Replay, View, items

_SHOWN = ("running", "suspended", "completed", "failed", "aborted", "cancelled")


@frozen(kw_only=True)
class Ending:
    outcome: OutcomeKind | None  # None if the turn waits
    error: ErrorInfo | None = None
    asked: Sequence[Asked] = ()  # what waits for an answer, in background subagents too
    open_calls: Sequence[items.ToolCall] = ()

    @property
    def problem(self) -> tuple[str, str] | None:
        """The code and the message, if the turn failed or met a limit."""
        if self.outcome not in ("failed", "limit"):
            return None
        return (
            (self.error.code, self.error.message) if self.error else ("turn.failed", "It failed.")
        )


class Writer(Protocol):
    """It appends its protocol's events to `out`. A step is one reply of the model."""

    out: list[JsonObject]

    def start(self, exchanges: Sequence[Exchange]) -> None: ...

    def prompt(self, key: str, text: str) -> None: ...

    def step(self) -> None:
        """A step begins."""

    def text(self, block_id: str, kind: items.BlockKind, text: str, *, is_end: bool) -> None:
        """More of a block. A block that the log already has comes in one piece."""

    def take_back(self) -> None:
        """Remove the blocks of this step, which then goes on as if it had just begun."""

    def call(self, call: items.ToolCall, files: Sequence[File]) -> None:
        """A call that runs or has ended. One that waits for the client comes in the Ending."""

    def caught_up(self) -> None:
        """All that the log held has been shown."""

    def end(self, ending: Ending) -> None: ...

    def fail(self, failure: http.Failure) -> None:
        """The stream ends, though the run may go on."""


class Follower:
    def __init__(self, thread: Thread, exchanges: Sequence[Exchange], writer: Writer) -> None:
        self._thread, self._log, self._writer = thread, thread.log, writer
        self._exchanges = exchanges
        self._by_prompt = {each.prompt_id: each for each in exchanges}
        self._followed = set(exchanges)
        self.after = exchanges[0].seq - 1 if exchanges else self._log.seq
        self._view = View(self.after)
        self._replay: Replay | None = Replay(self._view)
        self._calls: dict[str, items.ToolCall] = {}  # the open ones
        self._files: dict[str, list[File]] = {}  # of results that are about to be shown
        self._blocks: list[items.Block] = []  # the whole ones of this step
        self._partial: str | None = None  # the id of the block that is being written
        self._is_in_step = self._is_shown = False

    async def run(self, subscription: Subscription, flush: Callable[[], Awaitable[None]]) -> None:
        """Return once the Writer has its Ending."""
        self._writer.start(self._exchanges)
        ready: deque[Event] = deque()
        while not await self._has_ended():
            if not ready:
                await flush()
                ready.extend(await subscription.take())
            await self._take(ready.popleft())
        self._writer.end(self._ending())

    async def _take(self, event: Event) -> None:
        self._log.apply(event)
        self.after = event.seq or self.after
        if event.type == "turn.started":
            self._is_shown = self._log.of_turn(event.turn_id) in self._followed
        if event.type != "status.update":
            sent = self._thread.reader.as_sent(event)
            if self._is_shown and isinstance(sent.payload, events.ToolCompleted):
                await self._fetch(sent.payload)
            self._show((self._replay or self._view).apply(sent))

    async def _fetch(self, result: events.ToolCompleted) -> None:
        named = [(each.id, each.media_type, None) for each in result.images]
        store, session_id = self._thread.reader.host.store, self._thread.session.id
        for key, kind, name in (*named, *((d.id, d.media_type, d.name) for d in result.documents)):
            if data := await store.get_image(ImageKey(session_id=session_id, image_id=key)):
                file = File(kind, b64encode(data).decode(), name)
                self._files.setdefault(result.tool_use_id, []).append(file)

    async def _has_ended(self) -> bool:
        if self.after < self._log.seq:
            return False
        if self._replay:
            self._show(self._replay.finish())
            self._replay = None
            self._writer.caught_up()
        if all(each.ending for each in self._exchanges):
            return True
        if reason := self._log.state.quarantine:
            raise quarantined(self._thread.session.id, reason)
        if not self._log.is_waiting:
            return False
        if self._log.running in self._followed or not self._exchanges[0].digest:
            return True
        if await self._thread.driver():  # its message is queued behind a wait that it cannot see
            await self._thread.stop_waiting()
        return False

    def _show(self, found: Sequence[Item]) -> None:
        for item in found if self._is_shown else ():
            match item:
                case items.UserMessage(state="delivered") if item.id in self._by_prompt:
                    self._writer.prompt(self._by_prompt[item.id].key, item.text)
                case items.Delta():
                    self._text(item, item.text, is_first=not item.offset)
                case items.Block():
                    self._text(item, item.text[item.streamed :], is_first=not item.streamed)
                case items.ToolCall():
                    self._call(item)
                case items.ReplyEnd() | items.TurnEnd() | items.Notice(kind="resumed"):
                    self._end_step(item)

    def _text(self, block: items.Delta | items.Block, text: str, *, is_first: bool) -> None:
        self._begin_step()
        if is_first:
            self._drop_partial()
        is_end = isinstance(block, items.Block)
        self._writer.text(block.id, block.kind, text, is_end=is_end)
        self._partial = None if is_end else block.id
        if isinstance(block, items.Block):
            self._blocks.append(block)

    def _drop_partial(self) -> None:
        """Its deltas had a gap, or it will never be logged."""
        if self._partial:
            self._partial = None
            self._writer.take_back()
            for block in self._blocks:
                self._writer.text(block.id, block.kind, block.text, is_end=True)

    def _call(self, call: items.ToolCall) -> None:
        if call.state == "requested":
            self._begin_step()
        elif call.id not in self._calls:  # its reply was void
            return
        self._calls[call.id] = call
        if call.state in _SHOWN:
            self._writer.call(call, self._files.pop(call.id, ()) if call.has_ended else ())
        if call.has_ended:
            del self._calls[call.id]

    def _begin_step(self) -> None:
        if not self._is_in_step:
            self._is_in_step = True
            self._writer.step()

    def _end_step(self, item: Item) -> None:
        if isinstance(item, items.ReplyEnd) and item.void:
            self._calls = {k: call for k, call in self._calls.items() if k not in item.ids}
            if self._partial or self._blocks:
                self._writer.take_back()
            self._partial = None
        else:
            self._drop_partial()
            self._is_in_step &= not (self._blocks or self._calls)  # an empty step is used again
        self._blocks = []

    def _ending(self) -> Ending:
        as_sent, last = self._thread.reader.as_sent, self._exchanges[-1:]
        shown = (as_sent(self._log.asked[wait.id]).payload for wait in self._log.waits)
        asked = [payload for payload in shown if isinstance(payload, Asked)]
        if last and not last[0].ending:
            return Ending(outcome=None, asked=asked, open_calls=list(self._calls.values()))
        if not (last and last[0].ending):
            return Ending(outcome="done", asked=asked)
        ended = last[0].ending
        if not isinstance(ended.payload, events.TurnEnded):
            return Ending(outcome="dropped")
        error = getattr(as_sent(ended).payload, "error", None)
        return Ending(outcome=ended.payload.outcome, error=error, asked=asked)
