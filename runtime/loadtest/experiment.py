"""One whole load test: it starts what is needed, runs a plan or a search, and judges the result."""

from __future__ import annotations

import asyncio
import itertools
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from attrs import evolve, frozen

from callboard import CallboardError
from callboard.loadtest import processes, search, targets
from callboard.loadtest.answers import Policy
from callboard.loadtest.audit import audit
from callboard.loadtest.baseline import Baseline, compare
from callboard.loadtest.driver import Driver
from callboard.loadtest.figures import Report
from callboard.loadtest.hosting import HostSetup
from callboard.loadtest.plan import LoadPlan
from callboard.loadtest.report import summarise
from callboard.loadtest.thresholds import Threshold
from callboard.loadtest.workload import Conversation, scripted

_MOST_SESSIONS = 4_000  # that a search gives itself: a server's default allows 4,096 streams


@frozen(kw_only=True)
class Experiment:
    plan: LoadPlan
    conversations: Sequence[Conversation]
    policy: Policy
    setup: HostSetup
    host_module: str  # it runs a host in a process of its own
    delay: float | None  # of the loopback model, if that is the one
    servers: Sequence[str] = ()
    token: str | None = None
    thresholds: Sequence[Threshold] = ()
    baseline: Baseline | None = None
    tolerance: float = 0.1
    kill_every: float | None = None
    finds_max: bool = False
    adds_sessions: bool = False  # as a search raises the rate

    async def run(self, stop: asyncio.Event, show: Callable[[Driver | None], None]) -> Report:
        """`show` is given each driver as it starts, and None once it has ended."""
        conversations, lengths = self.conversations, list[float]()

        seeds = itertools.count(self.plan.seed)  # so that one unlucky burst is not in each step

        async def measure(plan: LoadPlan) -> Report:
            driver = Driver(plan, target, conversations, self.policy, self.kill_every)
            show(driver)
            try:
                await driver.run(stop)
            finally:
                show(None)
            return await self._judged(driver, target, stopped=stop.is_set())

        async def step(load: float) -> Report:
            plan = self._plan_for(load, min(lengths, default=0))
            report = await measure(evolve(plan, seed=next(seeds) % 2**32))
            await target.delete_sessions()  # and with them any backlog
            if report.turn:
                lengths.append(report.turn.p95 / 1000)
            return report

        async with AsyncExitStack() as stack:
            if self.delay is None:
                target = await self._open(stack, None, stop)
            else:
                conversations, scripts = scripted(conversations)
                model = processes.model_server(self.delay, scripts)
                url, gauge = await stack.enter_async_context(model)
                target = await self._open(stack, url, stop)
                target.generator["model"] = gauge
            self._check_agents(target)
            report = await (
                search.find_max(self.plan, step) if self.finds_max else measure(self.plan)
            )
        notes = [*report.notes, *target.notes]
        if report.answered:
            notes.append(f"Waits answered: {sum(report.answered.values()):,}. {self.policy}")
        return evolve(report, notes=notes, knee=search.knee(search.curve(report)))

    def _check_agents(self, target: targets.Target) -> None:
        wanted, names = {each.agent for each in self.conversations}, ", ".join(target.agents)
        unknown = sorted(name for name in wanted if name and name not in target.agents)
        if unknown and self.setup.app:
            text = f"The app has no agent {unknown[0]!r}. Its agents are: {names or 'none'}."
            raise CallboardError("agent.not_found", text)
        if names and None in wanted:
            target.notes.append(f"Sessions had no agent. --agent picks one of: {names}.")

    def _plan_for(self, load: float, turn_seconds: float) -> LoadPlan:
        if not self.plan.rate:
            return evolve(self.plan, users=int(load), sessions=int(load))
        needed = (
            min(_MOST_SESSIONS, math.ceil(3 * load * turn_seconds)) if self.adds_sessions else 0
        )
        return evolve(self.plan, rate=load, sessions=max(self.plan.sessions, needed), is_exact=True)

    async def _open(
        self, stack: AsyncExitStack, loopback: str | None, stop: asyncio.Event
    ) -> targets.Target:
        if self.servers:
            opening = targets.remote(self.servers, self.token, self.setup.model)
            return await stack.enter_async_context(opening)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="callboard-bench-"))
        setup = evolve(self.setup, folder=folder, loopback=loopback)
        name = setup.model or "its own models"
        if self.delay is not None:
            pace = "at the recorded pace" if setup.replays else f"{self.delay * 1000:g} ms a delta"
            name = f"the loopback model, {pace}"
        if setup.app or self.kill_every or self.finds_max:
            name = f"{setup.app} on {name}" if setup.app else name
            is_killed = bool(self.kill_every)
            opening = targets.in_own_process(
                name, self.host_module, setup, stop, is_killed=is_killed
            )
        else:
            opening = targets.in_process(name, setup)
        return await stack.enter_async_context(opening)

    async def _judged(self, driver: Driver, target: targets.Target, *, stopped: bool) -> Report:
        record, hosts = driver.record, len(target.hosts)
        report = summarise(
            driver.plan, record, target=target.name, notes=(), stopped=stopped, hosts=hosts
        )
        report = evolve(report, thresholds=[each.check(report) for each in self.thresholds])
        if self.baseline:
            report = evolve(report, baseline=compare(self.baseline, report, self.tolerance))
        if self.kill_every:
            found = await audit(record.accepted, target.read_history, driver.kills)
            report = evolve(report, audit=found, cpu_ms_per_turn=None)
        return report
