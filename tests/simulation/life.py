"""One run of a host, from its start to its close or its death, and the callers that use it."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import UTC, datetime

from callboard import CallboardError, Harness, HostLimits, Limits
from callboard.actors.session.messages import Purpose
from callboard.api.session import handle
from tests.simulation import fakes
from tests.simulation.book import WAITS

PROMPTLY = 120  # seconds of virtual time, for a call that waits on no model or user
EXPECTED = {
    *("actor.crashed", "session.crash_loop", "log.write_failed", "log.unavailable"),
    *("harness.closed", "session.closed", "session.locked", "session.not_found"),
    *("approval.not_pending", "question.not_pending", "prompt.not_found"),
    *("model.auth", "model.context_overflow", "model.server", "model.stalled"),
    *("compaction.no_room", "compaction.failed", "hook.denied", "approval.not_found"),
    *("limit.session_tokens", "host.out_of_descriptors"),
    *("result.not_pending", "session.quarantined", "retry.not_failed", "model.refused"),
    "session.busy",
}


class Deaf:
    """A dead host winds down in its old folder, where nothing that it does counts."""

    def __getattr__(self, name):
        return lambda *args: None


class Life:
    def __init__(self, world, home, lacks=None):
        """It `lacks` the "agent", the "hook", a "tool" or nothing."""
        self.lacks = lacks
        self.world, self.rng, self.home = world, world.rng, home
        self.referee = world.referee
        self.began = time.time()
        self.processes = []
        self.sessions = {}
        self.callers = {}
        self._handles = []  # or else the garbage collector would decide which are forgotten
        self.harness = self._harness()
        next(self.harness.start().__await__(), None)  # it never waits

    def _harness(self, recovery=None):
        lacked = fakes.DEPLOYED_LATER if self.lacks == "tool" else ()
        tools = [each for each in fakes.TOOLS if each.name not in lacked]
        has_agents = self.world.has_agents and self.lacks != "agent"
        harness = Harness(
            home_dir=self.home,
            model=[fakes.Model(self, number) for number in range(1 + self.world.fallbacks)],
            agents=fakes.agents(self, tools) if has_agents else [],
            recovery=recovery or self.world.recovery,
            tools=[] if self.world.has_agents else tools,
            permission=self.world.permission,
            instructions="Work.",
            agents_md=False,
            snapshots=False,
            skills=False,
            auto_name=self.world.auto_name,
            idle_timeout=self.world.idle_timeout,
            host_limits=HostLimits(max_model_calls=self.world.model_calls),
            hooks=[fakes.hook(self)] * (self.world.hooked and self.lacks != "hook"),
            **self.world.budgets,
            limits=Limits(
                max_steps=6,
                approval_timeout=self.world.patience,
                first_token_timeout=5,
                min_schedule_interval=1,
            ),
        )
        fakes.lives[harness._host.threads] = self
        self.world.stores[harness._host.store] = "reader" if recovery == "off" else self.lacks
        return harness

    def start(self, action, session_id, *args):
        async def call():
            self.referee.note("CALL", action.__name__, session_id, self.lacks)
            try:
                await action(self, session_id, *args)
            except CallboardError as error:
                self.referee.note("FAILED", action.__name__, error.code)
                is_unfit = error.code in ("session.blocked", "agent.not_found") and self.lacks
                self.referee.require(
                    error.code in EXPECTED or is_unfit, f"{action.__name__}: {error!r}"
                )
                self.referee.failed(session_id, action is not Life.fork and error.code)
                if error.code in ("session.closed", "session.crash_loop", "actor.crashed"):
                    self.sessions.pop(session_id, None)
            except Exception as error:
                self.referee.require(False, f"{action.__name__} raised {error!r}")

        task = asyncio.create_task(call(), name=f"{action.__name__} {session_id}")
        self.callers[task] = action
        task.add_done_callback(self.callers.pop)
        return task

    async def promptly(self, call):
        try:
            async with asyncio.timeout(PROMPTLY):
                return await call
        except TimeoutError:
            raise AssertionError(f"{call.__qualname__} hung") from None

    async def session(self, session_id):
        if session_id not in self.sessions:
            try:
                mends = not self.world.has_agents or self.world.referee.book(session_id).is_damaged
                opening = self.harness.resume_session(
                    session_id,
                    continue_turn=self.rng.random() < 0.3,
                    permission=self.rng.choice((None, self.world.permission)) if mends else None,
                )
                session = await self.promptly(opening)
            except CallboardError as error:
                if (
                    error.code == "session.conflict"
                    and self.world.referee.book(session_id).is_damaged
                ):
                    # Only the host that has it can mend it.
                    raise CallboardError("session.locked", error.message) from error
                if error.code != "session.not_found":
                    raise
                self.referee.require(session_id not in self.world.made, f"{session_id} was lost")
                session = await self.promptly(
                    self.harness.create_session(
                        id=session_id,
                        work_dir=self.world.root,
                        exist_ok=True,
                        agent="front" if self.world.has_agents else None,
                    )
                )
            self.opened(session)
        return self.sessions[session_id]

    async def resume_when_free(self, session_id):
        """The back office may still be ending a subagent."""
        while True:
            try:
                return await self.harness.resume_session(session_id)
            except CallboardError as error:
                if error.code != "session.locked":
                    raise
            await asyncio.sleep(0.5)

    def opened(self, session):
        self.sessions[session.id] = session
        self._handles.append(session)
        if self in self.world.hosts:
            self.world.made.add(session.id)

    async def close(self, drain=0):
        await self.harness.close(drain=drain)
        self.referee.require(not any(p.running for p in self.processes), "a process outlived close")
        if self.callers:
            _, hung = await asyncio.wait(self.callers, timeout=PROMPTLY)
            self.referee.require(not hung, f"outlived close: {sorted(t.get_name() for t in hung)}")

    # What callers do

    async def prompt(self, session_id, mode="follow_up"):
        """One that got no answer is sent again, as a careful client would."""
        session, unsure = await self.session(session_id), self.world.unsure[session_id]
        prompt_id = (
            unsure.pop() if unsure and self.rng.random() < 0.5 else self.world.name("prompt")
        )
        self.world.sent[session_id].append(prompt_id)
        unsure.append(prompt_id)
        if self.world.office and self.world.clearing[session_id]:
            self.world.referee.droppable.add(prompt_id)
        text = f"{prompt_id} {'and so on ' * 20}"
        asked_at = time.time()
        receipt = await self.promptly(session.prompt(text, mode=mode, prompt_id=prompt_id))
        if self.world.parked.get(session_id, math.inf) < asked_at and self in self.world.hosts:
            del self.world.parked[session_id]
        self.referee.accepted(session_id, prompt_id)
        outcome = await receipt.outcome()
        self.referee.ended(session_id, prompt_id, outcome)
        with suppress(ValueError):
            unsure.remove(prompt_id)

    async def steer(self, session_id):
        await self.prompt(session_id, "steer")

    async def retry(self, session_id):
        await (await self.session(session_id)).retry()

    async def run_and_give_up(self, session_id):
        session, prompt_id = await self.session(session_id), self.world.name("prompt")
        self.world.referee.droppable.add(prompt_id)
        self.world.referee.stopped.add(session_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(self.rng.random() ** 3):
                outcome = await session.run(prompt_id, prompt_id=prompt_id)
                self.referee.ended(session_id, prompt_id, outcome)

    async def interrupt(self, session_id):
        session = await self.session(session_id)
        self.world.referee.stopped.add(session_id)
        turns = [f[1] for f in self.world.referee.book(session_id).unended() if "turn" in f[0]]
        started = [p for p in self.processes if p.session_id == session_id]
        assigned = {*self.world.referee.book(session_id).assigned.open}
        if await self.promptly(session.interrupt()):
            left = self.world.referee.book(session_id).assigned
            going = assigned & left.open.keys() - left.stopped
            self.referee.require(not going, f"{going} went on after an interrupt")
            self.world.require_no_orphans(self, started)
            for turn_id in turns:
                self.referee.synced(session_id, ("turn.ended", turn_id))

    async def clear(self, session_id, how=None):
        session = await self.session(session_id)
        self.world.referee.stopped.add(session_id)
        self.world.referee.droppable.update(self.world.sent[session_id])
        self.world.clearing[session_id] += 1  # another host's later prompt may overtake it
        started = [p for p in self.processes if p.session_id == session_id]
        how = how or self.rng.choice((session.clear_queue, session.abort))
        if await self.promptly(how()) is True:  # an abort that stopped something
            self.world.require_no_orphans(self, started)
        self.world.clearing[session_id] -= 1

    async def cancel(self, session_id):
        session = await self.session(session_id)
        prompt_id = self.rng.choice(self.world.sent[session_id][-3:] or ["none"])
        self.world.referee.droppable.add(prompt_id)
        self.world.referee.stopped.add(session_id)
        await self.promptly(session.cancel_prompt(prompt_id))

    async def compact(self, session_id):
        session = await self.session(session_id)
        self.world.compacting[session_id] += 1  # one that was forwarded outlasts a cancelled caller
        await session.compact()
        self.world.compacting[session_id] -= 1

    async def answer(self, session_id):
        session = await self.session(session_id)
        status = await self.promptly(session.status())
        if not (status.blocked or self.world.office):
            self.referee.shown(session_id, status, self.began)
        for approval in status.pending_approvals[:1]:
            await self._reply(session, "approval.requested", approval.tool_use_id)
        for question in status.pending_questions[:1]:
            await self._reply(session, "question.asked", question.id)
        for call in status.pending_calls[:1]:
            await self._reply(session, "tool.deferred", call.tool_use_id)

    async def reply(self, session_id, wait):
        key = wait["payload"].get("tool_use_id") or wait["payload"]["id"]
        await self._reply(await self.session(session_id), wait["type"], key)

    async def _reply(self, session, kind, key):
        text, approved = self.world.name("answer"), self.rng.random() < 0.7
        if kind == "approval.requested":
            await self.promptly(session.resolve_approval(key, approved, by=text))
        elif kind == "question.asked":
            await self.promptly(session.answer_question(key, text))
        else:
            await self.promptly(session.submit_result(key, text))
        if logged := self.referee.synced(session.id, (WAITS[kind], key)):
            self.referee.require(text in logged.values(), f"{key} took two answers")

    async def ask(self, session_id):
        """Load it, and no more."""
        self.sessions.pop(session_id, None)
        status = await self.promptly((await self.session(session_id)).status())
        if not (status.blocked or self.world.office):
            self.referee.shown(session_id, status, self.began)

    async def release(self, session_id):
        await self.promptly((await self.session(session_id)).release())

    async def set_agent(self, session_id):
        if self.world.has_agents:
            await self.promptly((await self.session(session_id)).set_agent(fakes.RESET))

    async def schedule(self, session_id):
        """Now and then it is sent twice, which must add nothing."""
        session, key, now = await self.session(session_id), self.world.name("timer"), time.time()
        delay = self.rng.choice((0, 0.1, 1, 4))
        at = datetime.fromtimestamp(now + delay, UTC)
        when = self.rng.choice(({"after": delay}, {"at": at}, {"cron": fakes.CRON}))
        for _ in range(self.rng.choice((1, 1, 2))):
            await self.promptly(session.schedule(key, schedule_id=key, **when))
        if logged := self.referee.synced(session_id, ("schedule.created", key)):
            is_right = now + delay - 1e-3 <= logged["next_at"] <= time.time() + delay + 1e-3
            self.referee.require(is_right or "cron" in when, f"{key} is set for the wrong time")

    async def unschedule(self, session_id, key=None):
        session = await self.session(session_id)
        key = key or self.rng.choice([*self.world.referee.book(session_id).timers] or ["none"])
        if await self.promptly(session.cancel_schedule(key)):
            self.referee.synced(session_id, ("schedule.cancelled", key))

    async def read(self, session_id):
        """As a server does for a GET. The world complains if this Harness locks a log."""
        if session_id in self.world.made:
            async with self._harness(recovery="off") as reader:
                config = await reader._registry.config(session_id, {})
                session = handle(await self.promptly(reader._registry.resume(config, Purpose.READ)))
                for read in (session.status, session.list_schedules, reader.list_sessions):
                    await self.promptly(read())
                for event in (await self.promptly(session.history()))[-1:]:
                    self.referee.saw(event, event.seq - 1)

    async def stats(self, session_id):
        await self.promptly(self.harness.stats())

    async def stop_task(self, session_id):
        session = await self.session(session_id)
        for task in (await self.promptly(session.list_background_tasks(active_only=True)))[:1]:
            await self.promptly(session.stop_background_task(task.id))
            if task.kind == "command":
                self.referee.synced(session_id, ("background.ended", task.id))

    async def rewind(self, session_id):
        """A session is seldom idle in a storm, so it is made so first, now and then."""
        session, book = await self.session(session_id), self.world.referee.book(session_id)
        if self.world.has_stops and self.rng.random() < 0.7:
            await self.clear(session_id, session.abort)
        if book.conversation.points:
            point = self.rng.choice([*book.conversation.points])
            rewind = await self.promptly(session.rewind(point))
            points = self.world.referee.book(session_id).conversation.points
            self.referee.require(rewind.id in points, "a rewind was answered before it was synced")

    async def fork(self, session_id):
        session, name = await self.session(session_id), self.world.name("fork")
        at = self.rng.choice([None, *self.world.referee.book(session_id).records][:40])
        self.opened(await self.promptly(session.fork(at=at, id=name)))
        if self in self.world.hosts:
            self.world.names.append(name)

    async def follow(self, session_id):
        session, cursor = await self.session(session_id), 0
        async with session.subscribe(after=0) as events:
            async for event in events:
                if event.seq:
                    self.referee.saw(event, cursor)
                    cursor = event.seq

    async def close_session(self, session_id):
        session = await self.session(session_id)
        started = [p for p in self.processes if p.session_id == session_id and p.running]
        self.world.referee.stopped.add(session_id)
        with self.world.parking(session_id):
            await self.promptly(session.close())
        self.sessions.pop(session_id, None)
        self.referee.require(not any(p.running for p in started), "a process outlived its session")

    async def rival(self, session_id):
        """Another Harness gets the session only if it is free. Two writers would spoil the log."""
        async with self._harness() as other:
            session = await self.promptly(other.resume_session(session_id))
            await asyncio.sleep(self.rng.random())
            await self.promptly(session.status())
