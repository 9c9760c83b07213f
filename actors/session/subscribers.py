"""Whoever listens to a session: its feeds, and callers that await a prompt's outcome.

One actor has the Subscribers at a time. The Supervisor gives them to each Session or Proxy that it
starts, and gets them back in `Stopped`. So they outlast restarts and moves.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from collections.abc import Sequence
from itertools import filterfalse

from attrs import evolve

from callboard.actors.feed import Deltas, Feed, Weighed
from callboard.actors.mailbox import Dispatcher, Promise
from callboard.actors.ports import Page
from callboard.actors.session.live_output import LiveOutput
from callboard.actors.session.outbox import weighed
from callboard.actors.state.session_state import SessionState
from callboard.messages import events
from callboard.messages.commands import Prompt, Reply
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject, plain
from callboard.messages.values import Outcome

DELTAS = (events.TextDelta, Deltas, events.ThinkingDelta)
ENDINGS = (events.TurnEnded, events.PromptDropped)
SETTLING = (
    events.ModelText,
    events.ModelThinking,
    events.RequestCompleted,
    events.RequestFailed,
    events.TurnEnded,
)


class Backlog:
    """The end of a log that subscribers have missed, or as much as one of them could hold."""

    def __init__(self, capacity: int) -> None:
        self.overflowed = False
        self._room = capacity
        self.events: deque[Weighed] = deque()

    def add(self, event: Event) -> None:
        self.events.append(item := weighed(event))
        self._room -= item[1]
        while self._room < 0:
            self._room += self.events.popleft()[1]
            self.overflowed = True


class Unawaited(Promise[Outcome]):
    """Keeps an outcome for a caller who may never ask. It does not count as a listener."""

    __slots__ = ()


def is_listening(waiter: Reply[Outcome]) -> bool:
    return waiter.wanted and not isinstance(waiter, Unawaited)


class Subscribers:
    def __init__(self, metadata: JsonObject, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.seq = 0  # of the last durable event that was published
        self._published_at = -math.inf  # by the loop's clock
        self._metadata = metadata
        self._feeds: list[Feed] = []
        self._watchers: list[Feed] = []  # Harness-wide feeds, which outlive the session
        self._waiting: dict[str, list[Reply[Outcome]]] = {}
        self._block = bytearray()  # the text published since a block last settled
        self._first_delta: Event | None = None
        self._output = LiveOutput()
        # Those that have not ended. No log holds their context variables or output types.
        self.prompts: dict[str, Prompt] = {}

    @property
    def awaited(self) -> list[str]:
        return list(self._waiting)

    @property
    def quiet_for(self) -> float:
        """Seconds since the last durable event."""
        return self._dispatcher.loop.time() - self._published_at

    @property
    def wants_status(self) -> bool:
        return any(feed.wants_status for feed in self._feeds + self._watchers)

    @property
    def has_listeners(self) -> bool:
        waiters = (waiter for waiting in self._waiting.values() for waiter in waiting)
        return any(feed.is_open for feed in self._feeds) or any(map(is_listening, waiters))

    def subscribe(self, feed: Feed) -> None:
        self._feeds = [*(other for other in self._feeds if other.is_open), feed]
        if first := self._first_delta:
            kind = events.TextDelta if first.type == "text.delta" else events.ThinkingDelta
            so_far = kind(text=self._block.decode(), snapshot=True)
            feed.push([(evolve(first, payload=so_far), len(so_far.text))], self._dispatcher.rounds)
        feed.push([weighed(each) for each in self._output.snapshots()], self._dispatcher.rounds)

    def watch(self, feeds: Sequence[Feed]) -> None:
        self._watchers = [feed for feed in feeds if feed.metadata.items() <= self._metadata.items()]

    def catch_up(self, missed: Backlog, last_seq: int) -> None:
        """Publish what was logged after the last event that these subscribers were sent."""
        if missed.overflowed:
            for feed in self._feeds:
                feed.cut_off()
        self.publish(list(missed.events))
        self.seq = last_seq

    def wait(self, prompt_id: str, reply: Reply[Outcome]) -> None:
        waiting = (waiter for waiter in self._waiting.get(prompt_id, ()) if waiter.wanted)
        self._waiting[prompt_id] = [*waiting, reply]

    def publish(self, batch: Sequence[Weighed]) -> None:
        for feed in self._feeds + self._watchers:
            feed.push(batch, self._dispatcher.rounds)
        for event, _ in batch:
            if isinstance(payload := event.payload, DELTAS):
                if getattr(payload, "snapshot", False):
                    self._block.clear()
                self._block += payload.text.encode()
                self._first_delta = self._first_delta or event
            elif event.seq:
                self.seq, self._published_at = event.seq, self._dispatcher.loop.time()
                if isinstance(payload, SETTLING):
                    self._block, self._first_delta = bytearray(), None
                if isinstance(payload, ENDINGS):
                    self.settle(event)
                self._output.settle(payload)
            elif isinstance(payload, events.ToolDelta):
                self._output.add(event)

    def publish_delta(self, delta: Weighed) -> None:
        """As `publish`, for more of the block that is open."""
        for feed in self._feeds + self._watchers:
            if feed.wants_deltas:
                feed.push((delta,), self._dispatcher.rounds)
        self._block += delta[0].payload.text.encode()

    def ending_to_fetch(self, prompt_id: str, state: SessionState) -> Page | None:
        """Where the prompt ended, if it has. Whoever awaits an unknown one is told so."""
        if (span := state.span(prompt_id)) is None:
            text = f"Session {state.session_id} has no prompt with the id {prompt_id!r}."
            self.fail_waiters(prompt_id, CallboardError("prompt.not_found", text))
        elif span.ended:
            return Page(session_id=state.session_id, after=span.ended - 1, limit=1)
        return None

    def settle_from(self, prompt_id: str, fetched: Sequence[Event] | BaseException) -> None:
        if isinstance(fetched, BaseException):
            self.fail_waiters(prompt_id, fetched)
        else:
            self.settle(fetched[0])

    def settle(self, event: Event) -> None:
        if isinstance(ending := event.payload, events.PromptDropped):
            self.prompts.pop(ending.prompt_id, None)
            for waiter in self._waiting.pop(ending.prompt_id, ()):
                waiter.tell(Outcome(kind="dropped"))
            return
        for prompt_id in ending.prompt_ids:
            self.prompts.pop(prompt_id, None)
            for waiter in self._waiting.pop(prompt_id, ()):
                error = ending.error.exception() if ending.error else None
                outcome = Outcome(
                    kind=ending.outcome,
                    text=ending.text,
                    output=plain(ending.output),
                    usage=ending.usage,
                    cost=ending.cost,
                    error=error,
                    turn_id=event.turn_id,
                )
                waiter.tell(outcome)

    def fail_waiters(self, prompt_id: str, error: BaseException) -> None:
        for waiter in self._waiting.pop(prompt_id, ()):
            waiter.fail(copy.copy(error))

    def fail_unended(self, state: SessionState, stuck: CallboardError | None) -> None:
        """Nobody is kept waiting for a prompt that no host will run."""
        if stuck:
            for prompt_id in filterfalse(state.has_ended, self.awaited):
                self.fail_waiters(prompt_id, stuck)

    def fail_all_waiters(self, error: CallboardError) -> None:
        for prompt_id in self.awaited:
            self.fail_waiters(prompt_id, error)

    def close(self, why: CallboardError, *, failed: bool) -> None:
        for feed in self._feeds:
            feed.end(copy.copy(why) if failed else None)
        self.fail_all_waiters(why)
