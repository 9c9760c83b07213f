"""One simulated run: a storm of calls and faults, then a calm in which all must come to an end."""

import asyncio
import gc
import itertools
import logging
import math
import os
import random
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from callboard import Budget
from tests.simulation import fakes
from tests.simulation.bookmarks import Bookmarks
from tests.simulation.calm import Calm
from tests.simulation.disk import Disk
from tests.simulation.life import Deaf, Life
from tests.simulation.referee import Referee
from tests.simulation.saboteur import Sabotage, Saboteur
from tests.simulation.scheduler import EPOCH, Pool, Shuffler, VirtualLoop, Witness, Writer, latency

SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
STEPS = 30
FAVOURED = 40
CALLS = {
    Life.prompt: 8,
    Life.steer: 4,
    Life.answer: 6,
    Life.interrupt: 3,
    Life.compact: 2,
    Life.follow: 2,
    Life.close_session: 2,
    Life.clear: 2,
    Life.run_and_give_up: 1,
    Life.cancel: 1,
    Life.stop_task: 1,
    Life.fork: 1,
    Life.stats: 0.5,
    Life.rival: 0.5,
    Life.read: 0.5,
    Life.schedule: 1.5,
    Life.unschedule: 0.5,
    Life.set_agent: 0.5,
    Life.release: 0.5,
    Life.retry: 1.5,
    Life.rewind: 2.5,
}
# Those that stop work would hide a host that fails to carry it on, so some runs have none.
STOPS = (Life.interrupt, Life.close_session, Life.clear, Life.run_and_give_up, Life.cancel)
BACK_OFFICE = (
    *(Life.prompt, Life.steer, Life.answer, Life.schedule, Life.unschedule, Life.follow),
    *(Life.interrupt, Life.cancel, Life.close_session, Life.release, Life.read, Life.rewind),
)
APPETITES = (
    "retry",
    "fetch",
    "fetch_soon",
    "handoff_to_front",
    "handoff_to_guarded",
    "handoff_to_wide",
)
FAULTS = {"crash": 4, "break_disk": 1.5, "die": 2, "restart": 1, "cancel_caller": 1, "collect": 0.3}


def simulate(seed, *, verbose=False, favours=(), afterwards=None):
    """Return the run's Referee, which has its problems and what it covered.

    `favours` names tools and callers' steps that are to come far more often than they would.
    `afterwards` is given the World at its end. Every host then has any hook, which decides by
    the call and not by chance.
    """
    gc.disable()  # a collection makes a host forget sessions, so the seed must say when
    gc.freeze()
    try:
        return _simulate(seed, verbose, favours, afterwards)
    finally:
        gc.collect()
        gc.unfreeze()
        gc.enable()


def attempt(seed):
    """What a worker process sends back."""
    try:
        referee = simulate(seed)
    except Exception:
        return seed, [traceback.format_exc()], Counter()
    return seed, referee.problems, referee.counts


def _simulate(seed, verbose, favours, afterwards):
    with tempfile.TemporaryDirectory(dir=SCRATCH) as root, ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner(loop_factory=VirtualLoop)).get_loop()
        world = World(seed, Path(root), loop, verbose, favours, bool(afterwards))
        for target, fake in world.replacements().items():
            stack.enter_context(patch(target, fake))
        stack.callback(fakes.lives.clear)
        loop.set_exception_handler(lambda _, context: world.referee.require(False, str(context)))
        loop.run_until_complete(world.run())
        if afterwards:
            afterwards(world)
    world.referee.retire()
    return world.referee


class World:
    def __init__(self, seed, root, loop, verbose, favours, has_steady_hook):
        self.has_steady_hook = has_steady_hook
        self.rng = rng = random.Random(seed)
        self.root, self.loop = root, loop
        self.disk = Disk(rng, self._syncing, lambda problem: self.referee.require(False, problem))
        self.referee = Referee(self._durable, loop.time, verbose=verbose)
        self.bookmarks = Bookmarks(seed, self.disk, self.referee)
        self.saboteur = Saboteur(rng, self.referee)
        self.names = ["a", "b"][: rng.randint(1, 2)]
        self.made = set()
        self.sent, self.unsure = defaultdict(list), defaultdict(list)
        self.window = rng.choice((1_500, 100_000))
        self.permission = rng.choice(("ask", "allow"))
        self.patience = rng.choice((None, 1))
        self.auto_name = rng.random() < 0.2
        self.idle_timeout = rng.choice((0.02, 0.2, 0.5, 0.5, 300, 300))
        self.model_calls = rng.choice((1, 100))
        self.fallbacks = rng.choice((0, 0, 1))
        self.hooked = rng.random() < 0.2
        self.budgets = rng.choice(
            (
                *[{}] * 4,
                {"turn_budget": Budget(steps=3)},
                {"turn_budget": Budget(seconds=1)},
                {"session_budget": Budget(tokens=10)},
            )
        )
        self.delegation = rng.choice((0, 8, 8) if self.budgets else (0, 0, 2))
        self.descriptors = rng.choice((3, 1_024, 1_024))
        self.has_agents = rng.random() < 0.65
        self.recovery = "all" if not self.has_agents and rng.random() < 0.2 else "agents"
        self.appetites = {name: rng.choice((0, 1, 3)) for name in APPETITES}
        self.appetites |= {"risk": rng.choice((1, 4)), "poison": int(rng.random() < 0.08)}
        in_background = rng.choice((0, 0, 4, 12))
        self.appetites |= {"aside": in_background, "message_subagent": in_background // 2}
        self.appetites["stop_subagent"] = in_background // 4
        self.appetites |= dict.fromkeys(favours, FAVOURED)
        self._favoured = [step for step in CALLS if step.__name__ in favours]
        self.has_stops = rng.random() >= 0.3
        self.referee.careful = {"guarded", "front"} if self.permission == "ask" else {"guarded"}
        may_lack_hook = self.hooked and not has_steady_hook
        lackable = ["agent", "tool", *["hook"] * 2 * may_lack_hook] if self.has_agents else []
        self._lackable = lackable if rng.random() < 0.5 else []
        self._office_lacks = rng.choice(lackable) if lackable and rng.random() < 0.3 else None
        self.office = None  # a second host on the same home
        self.stores = {}  # what the host of each lacks
        self.parked = {}  # when a caller last closed each session, if none has prompted it since
        self.clearing, self._closing = Counter(), Counter()  # the calls that are under way
        self.compacting = Counter()
        self._downtime = 0.0
        self._dead = []
        self.calm = False
        self._numbers = itertools.count()
        self._doomed = False

    def replacements(self):
        rng, loop = self.rng, self.loop

        @cache
        def writer_of(store):
            lacks = self.stores[store]
            self.referee.require(lacks != "reader", "a read locked a log")
            return Witness(lambda: Writer(rng, loop), partial(self.referee.wrote, lacks))

        return {
            "time.time": lambda: EPOCH + loop.now + self._downtime,
            "time.time_ns": lambda: next(self._numbers),
            "random.uniform": rng.uniform,
            "secrets.randbits": rng.getrandbits,
            "secrets.token_hex": lambda size: rng.randbytes(size).hex(),
            "callboard.api.harness.Dispatcher": lambda: Shuffler(rng, self.saboteur),
            "callboard.threads.pools.ThreadPoolExecutor": lambda *_, **__: Pool(rng),
            "callboard.threads.pools.DaemonPool": lambda _: Pool(rng),
            # With no second host there are no letters, and looking for them would take most time.
            "callboard.storage.membership.LONGEST_POLL": 0.25 if self._office_lacks else 30,
            "callboard.host.descriptors.descriptor_limit": lambda: (
                1_024 if self.calm else self.descriptors
            ),
            "callboard.actors.turn.model_call.respond": fakes.respond_for_session,
            "callboard.host.wiring.LocalProcesses": fakes.Launcher,
            "callboard.storage.file_store.FileStore._writer": lambda store, _: writer_of(store),
            "callboard.storage.index.transaction": self.disk.transaction,
            "callboard.storage.membership.os": self.disk,
            "callboard.storage.jsonl.os": self.disk,
            "callboard.storage.jsonl.sync": self.disk.sync,
            "callboard.actors.mailbox.logger.handle": self._logged,
            **self.bookmarks.replacements(),
        }

    def name(self, kind):
        return f"{kind}-{next(self._numbers)}"

    @property
    def hosts(self):
        return [self.life, self.office] if self.office else [self.life]

    @contextmanager
    def parking(self, session_id):
        self.parked[session_id] = math.inf
        self._closing[session_id] += 1
        yield  # a close that fails or is cancelled may yet take effect, at any time
        self._closing[session_id] -= 1
        if not self._closing[session_id]:
            self.parked[session_id] = time.time()

    async def run(self):
        rng = self.rng
        self._begin_life(self._new_home(), None)
        # Each run leaves out some kinds of step, so that those it has meet more often.
        steps = {step: weight for step, weight in (CALLS | FAULTS).items() if rng.random() < 0.75}
        steps[Life.prompt] = CALLS[Life.prompt]
        steps |= dict.fromkeys(self._favoured, CALLS[Life.prompt])
        if not self.has_stops:
            steps = {step: weight for step, weight in steps.items() if step not in STOPS}
        for step in rng.choices(list(steps), list(steps.values()), k=STEPS):
            await asyncio.sleep(latency(rng) * 2)
            if step in FAULTS:
                await getattr(self, f"_{step}")()
            else:
                host = rng.choice(self.hosts) if step in BACK_OFFICE else self.life
                host.start(step, rng.choice(self.names))
            for name in self.names:
                self.referee.book(name)
        await self._settle()

    # Faults

    async def _crash(self):
        self.saboteur.countdown = self.rng.randrange(30)

    async def _break_disk(self):
        faults = self.rng.choice((["full"], ["sync"], ["full", "truncate"], ["sync", "truncate"]))
        faults = self.rng.choice((faults, faults, [*faults, "index"], ["index"]))
        self.referee.note("DISK", *faults)
        self.referee.counts["disk faults"] += 1
        self.disk.faults.update(faults)
        self.loop.call_later(self.rng.choice((0.05, 0.5, 3)), self.disk.faults.clear)

    async def _die(self):
        """Now, or in the next sync, when there is most to lose."""
        self._doomed = True
        if self.rng.random() < 0.3:
            self._syncing()

    async def _restart(self):
        """The back office stays up, unless the machine then goes down."""
        life = self.life
        await life.close(self.rng.choice((0, 1)))
        if life is self.life and self.office and self.rng.random() < 0.7:
            self.life = Life(self, life.home, self._next_lacks())
        elif life is self.life:
            self.referee.counts["deaths at work"] -= not self.office
            self.die_now()
        self.referee.counts["clean restarts"] += 1

    async def _collect(self):
        gc.collect()

    async def _cancel_caller(self):
        for task in self.rng.sample(list(self.life.callers), min(1, len(self.life.callers))):
            task.cancel()

    def die_now(self):
        self._doomed = True
        self._syncing()

    def _syncing(self):
        if self._doomed:
            self._doomed, power_lost = False, self.rng.random() < 0.7
            self.referee.note(death := "power losses" if power_lost else "kills")
            self.referee.counts[death] += 1
            self.referee.counts["deaths at work"] += 1
            home = self._new_home()
            self.disk.carry_over(self.life.home, home, power_lost=power_lost)
            for dead in self.hosts:
                dead.referee = Deaf()
                self._dead.append(self.loop.create_task(dead.close()))
            self._downtime += self.rng.choice((0, 0, 0, 3, 86_400))
            self._begin_life(home, self._next_lacks())

    def _next_lacks(self):
        is_unfit = self._lackable and not self.calm and self.rng.random() < 0.5
        return self.rng.choice(self._lackable) if is_unfit else None

    def _new_home(self):
        (home := self.root / self.name("home")).mkdir()
        return home

    def _begin_life(self, home, lacks):
        self.referee.note("LIFE lacks", lacks, "and its back office", self._office_lacks)
        self.life = Life(self, home, lacks)
        self.office = self._office_lacks and Life(self, home, self._office_lacks)

    def _durable(self, session_id):
        return self.disk.durable(self.life.home, session_id)

    def _logged(self, record):
        error = record.exc_info and record.exc_info[1]
        if record.levelno >= logging.ERROR and not isinstance(error, Sabotage | fakes.Mishap):
            text = logging.Formatter().format(record)
            self.referee.require("crashes in" in text, text)

    # The end

    async def _settle(self):
        self.calm, self._doomed, self.saboteur.countdown = True, False, None
        self.disk.faults.clear()
        if self.life.lacks or self.rng.random() < 0.3:
            await self.rng.choice((self._restart, self._die))()
            self._syncing()
        life, referee = self.life, self.referee
        await Calm(self).settle()
        self.names = [name for name in self.names if referee.book(name).records]
        self.require_no_orphans(life, life.processes)
        children = [
            info.id for info in await life.harness.list_sessions(limit=10**6) if info.parent
        ]
        await self._check_ended(children)
        for host in self.hosts:
            await host.close()
        if any(referee.book(name).unended() for name in self.names):  # tasks that it handed over
            self._begin_life(life.home, None)
            await Calm(self).settle(with_tasks=True)
            for host in self.hosts:
                await host.close()
        await asyncio.gather(*self._dead)
        await asyncio.sleep(10)  # for the tools that ignore their cancellation
        left = asyncio.all_tasks() - {asyncio.current_task()}
        referee.require(not left, f"tasks outlived close: {left}")
        referee.require(not self.disk.open_files, "a file outlived close")
        referee.require(not life.harness._host.capacity.loaded, "a slot was never given up")
        referee.close_books(self.names + children)
        referee.audit(self.names, **self.budgets)
        if self.has_agents or self.recovery == "all":
            referee.audit_recovery(self.names)

    async def _check_ended(self, children):
        """Their parents are idle, so they soon close, and loading one must set nothing going."""
        life, referee = self.life, self.referee
        for child in children:
            for _ in range(20):
                if not (is_open := await life.harness._registry.find(child, loaded=True)):
                    break
                await asyncio.sleep(0.5)
            referee.require(not is_open, f"{child} outlived its call")
        now = time.time()
        for child in children:
            await life.promptly(life.resume_when_free(child))
        await asyncio.sleep(3 * bool(children))
        for child in children:
            added = [r["type"] for r in referee.book(child).records.values() if r["ts"] >= now]
            referee.require("turn.started" not in added, f"{child} works on, with no parent")

    def require_no_orphans(self, life, processes):
        for process in processes:
            logged = ("background.started", process.id) in self.referee.book(
                process.session_id
            ).facts
            life.referee.require(logged or not process.running, f"{process.id} is an orphan")
