"""Offers a plan's load to a target.

At a rate, the loop is open: a prompt goes out when it is due, however many are unanswered. With
users it is closed: a prompt is due once its user has had the last reply, and has paused. Either
way its times count from then, so whatever keeps it from going out is counted too.
"""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import anyio
from attrs import define, evolve, field

from callboard import CallboardError
from callboard.loadtest.answers import Policy
from callboard.loadtest.plan import PROMPTS, Arrival, LoadPlan
from callboard.loadtest.record import Ending, RunRecord, TurnTiming
from callboard.loadtest.targets import Target, several_at_once
from callboard.loadtest.watcher import Watcher
from callboard.loadtest.workload import Conversation

GRACE = 60.0  # seconds that turns get to end, after the duration
_BURST = 256  # overdue prompts that go out before the loop gets a turn
_BACK_OFF = 0.25  # seconds that a user waits at least, after a prompt that failed
_BUILT_IN, _DENY = (Conversation(),), Policy()


@define
class _Slot:
    """One of the plan's sessions. When its recording is over, a new session takes its place."""

    conversation: Conversation
    watcher: Watcher
    watching: anyio.CancelScope
    sent: int = 0
    lock: asyncio.Lock = field(factory=asyncio.Lock)

    @property
    def is_over(self) -> bool:
        return self.conversation.is_recorded and self.sent == len(self.conversation.turns)


class Driver:
    def __init__(
        self,
        plan: LoadPlan,
        target: Target,
        conversations: Sequence[Conversation] = _BUILT_IN,
        policy: Policy = _DENY,
        kill_every: float | None = None,
    ) -> None:
        self.plan, self.policy, self.kill_every = plan, policy, kill_every
        self.record = RunRecord()
        self.kills = 0
        self._target = target
        self._conversations = itertools.cycle(conversations)
        self._arrivals = plan.arrivals()
        self._next = next(self._arrivals, None)
        self._slots: list[_Slot] = []
        self._idle = asyncio.Event()
        self._idle.set()
        self._start: float | None = None

    def now(self) -> float:
        return 0 if self._start is None else time.monotonic() - self._start

    def spawn(self, work: Callable[..., Coroutine[Any, Any, object]], *arguments: object) -> None:
        self._tasks.start_soon(work, *arguments)

    def end(self, turn: TurnTiming, ending: Ending) -> None:
        turn.ended, turn.ending = self.now(), ending
        self.record.endings[ending] += 1
        if not self.record.in_flight:
            self._idle.set()

    async def run(self, stop: asyncio.Event) -> None:
        """Return when the plan is done, or `stop` is set. Then `record` is final."""
        try:
            async with anyio.create_task_group() as self._tasks:
                self.spawn(self._end_after, self._offer_load)
                self.spawn(self._end_after, stop.wait)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if self._start is not None:
            while self.plan.rate and self._next and self._next.due <= self.record.elapsed:
                self._take(self._next)  # never sent, and still part of the backlog
            await self._read_gauges(self.record.elapsed)
            self.record.turns.sort(key=lambda turn: turn.due)

    async def _end_after(self, work: Callable[[], Awaitable[object]]) -> None:
        await work()
        self.record.elapsed = self.now()
        self._tasks.cancel_scope.cancel()

    async def _offer_load(self) -> None:
        await self._open_sessions()
        await self._read_gauges(0)
        self._start = time.monotonic()
        self.spawn(self._sample)
        if self.plan.rate:
            self.spawn(self._send_at_rate, sent := asyncio.Event())
        else:
            for number, slot in enumerate(self._slots):
                self.spawn(self._act_as_user, number, slot)
        while self.kill_every and (not self.kills or self.now() + self.kill_every < self.plan.end):
            await asyncio.sleep(self.kill_every)
            with anyio.move_on_after(GRACE):  # to kill a host that has no prompt shows nothing
                while self.record.in_flight and not self.record.accepted:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            self.kills += 1
            with anyio.CancelScope(shield=True):  # the host must be there to be cleaned
                await self._target.kill_and_restart()
        await asyncio.sleep(self.plan.end - self.now())
        if self.plan.rate:
            await sent.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                while self.record.in_flight:
                    await self._idle.wait()

    async def _send_at_rate(self, sent: asyncio.Event) -> None:
        while arrival := self._next:
            early = arrival.due - self.now()
            if early > 0 or arrival.number % _BURST == _BURST - 1:
                await asyncio.sleep(early)
            slot = self._slots[arrival.number % len(self._slots)]
            self.spawn(self._send, slot, arrival, self._take(arrival))
        sent.set()

    async def _act_as_user(self, number: int, slot: _Slot) -> None:
        plan, rng = self.plan, random.Random(f"{self.plan.seed} {number}")
        due = plan.ramp * number / len(self._slots) + rng.random() * (plan.think or 0)
        while due < plan.end:
            await asyncio.sleep(due - self.now())
            if not self._next:
                return
            turn = self._take(arrival := evolve(self._next, due=due))
            await self._send(slot, arrival, turn)
            await slot.watcher.idle()
            pause = (plan.think or 0) * rng.uniform(0.5, 1.5)
            if plan.think is None and slot.conversation.is_recorded and not slot.is_over:
                pause = slot.conversation.turns[slot.sent].pause
            due = self.now() + max(pause, _BACK_OFF if turn.ending in ("refused", "failed") else 0)

    def _take(self, arrival: Arrival) -> TurnTiming:
        turn = TurnTiming(arrival.due, arrival.interrupt)
        self.record.turns.append(turn)
        self._next = next(self._arrivals, None)
        self._idle.clear()
        return turn

    async def _send(self, slot: _Slot, arrival: Arrival, turn: TurnTiming) -> None:
        async with slot.lock:
            if slot.is_over:
                try:
                    await self._renew(slot)
                except CallboardError as error:
                    self.end(turn, self.record.count_error(error))
                    return
            turns = slot.conversation.turns
            place = slot.sent if slot.conversation.is_recorded else arrival.number
            text = turns[place % len(turns)].text if turns else PROMPTS[arrival.tool]
            slot.sent += 1
        await slot.watcher.send(f"p{arrival.number}", text, turn)

    async def _renew(self, slot: _Slot) -> None:
        async def retire(watcher: Watcher, watching: anyio.CancelScope) -> None:
            await watcher.idle()
            watching.cancel()

        new = await self._open()
        self.spawn(retire, slot.watcher, slot.watching)
        slot.conversation, slot.watcher, slot.watching = new.conversation, new.watcher, new.watching
        slot.sent = 0

    async def _sample(self) -> None:
        """One reading falls at the end of the warm-up."""
        period = max(1, self.plan.end / 200)
        while True:
            left = self.plan.warmup - self.now()
            await asyncio.sleep(left if 0.01 < left < 1.5 * period else period)
            await self._read_gauges()

    async def _read_gauges(self, at: float | None = None) -> None:
        for name, gauge in self._target.generator.items():
            reading = await gauge()
            when = self.now() if at is None else at
            self.record.generator.setdefault(name, []).append((when, reading))
        reading = await self._target.gauge()
        self.record.readings.append((self.now() if at is None else at, reading))

    async def _open_sessions(self) -> None:
        """A first session that fails means a wrong setup. Later failures are findings."""

        async def add() -> None:
            self._slots.append(await self._open())

        await add()
        rest = (add() for _ in range(self.plan.sessions - 1))
        await several_at_once(rest, self.record.count_error)

    async def _open(self) -> _Slot:
        async def watch() -> None:
            with slot.watching:
                await watcher.watch()

        conversation = next(self._conversations)
        session = await self._target.open_session(conversation)
        watcher = Watcher(self, session, is_recorded=conversation.is_recorded)
        slot = _Slot(conversation, watcher, anyio.CancelScope())
        self.spawn(watch)
        await watcher.ready.wait()
        if watcher.lost:
            raise watcher.lost
        self.record.sessions += 1
        return slot
