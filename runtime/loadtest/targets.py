"""The hosts that can be put under load. Each removes what it made when its block is left."""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TypeVar

from attrs import define, evolve, field
from yarl import URL

from callboard import CallboardError, Event, Harness, Session, events
from callboard.client import Client, RemoteSession
from callboard.loadtest import gauges
from callboard.loadtest.hosting import HostSetup, built_in, hosted
from callboard.loadtest.processes import HostProcess
from callboard.loadtest.workload import Conversation

T = TypeVar("T")

_AT_ONCE = 16  # sessions being opened, or deleted
_TIMEOUT = 15.0  # seconds for a server to open or delete one
_RESTART = 60.0  # seconds for a host that was killed to be back
_IN_PROCESS = "CPU and memory include the load generator, but not the model or any command."
_REMOTE = (
    "Loop lag, CPU and memory come from the server's metrics, and cover all its work. "
    "Lags are upper bounds."
)


@define
class Target:
    """It names each session that it opens, and touches no other."""

    name: str
    hosts: Sequence[Harness | Client]  # which take the sessions in rotation
    gauge: gauges.Gauge
    notes: list[str] = field(factory=list)
    generator: dict[str, gauges.Gauge] = field(factory=dict)  # those of its processes, by name
    model: str | None = None
    work_dir: Path | None = None
    refuses_free_shell: bool = False
    process: HostProcess | None = None  # if it is to be killed
    agents: Sequence[str] = ()  # of an app
    _prefix: str = field(factory=lambda: f"bench-{secrets.token_hex(4)}-")
    _numbers: Iterator[int] = field(factory=itertools.count)
    _made: dict[str, tuple[Harness | Client, asyncio.Task[Session | RemoteSession]]] = field(
        factory=dict
    )

    async def open_session(self, conversation: Conversation) -> Session | RemoteSession:
        number = next(self._numbers)
        id, host = f"{self._prefix}{number}", self.hosts[number % len(self.hosts)]
        creating: Awaitable[Session | RemoteSession] = host.create_session(
            id=id,
            model=self.model,
            work_dir=self.work_dir,
            agent=conversation.agent,
            metadata=conversation.metadata,
            exist_ok=bool(self.process),  # so that it is tried again after a kill
        )
        made = asyncio.create_task(_in_time(creating, _RESTART if self.process else _TIMEOUT))
        self._made[id] = host, made
        session = await asyncio.shield(made)  # or a cancelled one could outrun its deletion
        match await _in_time(host.read_history(id, limit=1)) if self.refuses_free_shell else []:
            case [Event(payload=events.SessionCreated(permission="allow", tools=tools))]:
                if "exec_command" in tools:
                    raise CallboardError(
                        "bench.unattended_shell",
                        "That host lets its model run commands without approval. "
                        "To load it, give it the permission ask or read_only.",
                    )
        return session

    async def kill_and_restart(self) -> None:
        assert self.process
        await self.process.kill_and_restart(self._made)

    async def read_history(self, id: str) -> list[Event]:
        return await self._made[id][0].read_history(id)

    async def delete_sessions(self) -> None:
        made, self._made = self._made, {}
        await asyncio.gather(*(task for _, task in made.values()), return_exceptions=True)
        errors: list[CallboardError] = []
        for host in self.hosts:  # one that is down does not keep the others from being cleaned
            its = (id for id, (maker, _) in made.items() if maker is host)
            await several_at_once(map(_in_time, map(host.delete_session, its)), errors.append)
        if why := [error.message for error in errors if error.code != "session.not_found"]:
            self.notes.append(f"Sessions named {self._prefix}* may be left there. {why[-1]}")


@asynccontextmanager
async def in_process(name: str, setup: HostSetup) -> AsyncIterator[Target]:
    async with hosted(built_in(setup), setup) as harness, gauges.this_process() as gauge:
        await harness.start()
        target = Target(name, [harness], gauge, [_IN_PROCESS], work_dir=setup.work_dir)
        try:
            yield target
        finally:
            if setup.shares_sessions:
                await target.delete_sessions()


@asynccontextmanager
async def in_own_process(
    name: str, module: str, setup: HostSetup, stop: asyncio.Event, *, is_killed: bool
) -> AsyncIterator[Target]:
    process = HostProcess(module, evolve(setup, token=(token := secrets.token_urlsafe())))
    try:
        await process.start(stop)
        address = f"http://127.0.0.1:{process.greeting.port}"
        async with remote([address], token, None, _RESTART if is_killed else 0) as target:
            target.name, target.refuses_free_shell = name, not setup.loopback
            target.process = process if is_killed else None
            target.notes[:] = ["CPU and memory are the host's alone. Lags are upper bounds."]
            target.agents = process.greeting.agents
            yield target
    finally:
        await process.close()


@asynccontextmanager
async def remote(
    addresses: Sequence[str], token: str | None, model: str | None, reconnect: float = 0
) -> AsyncIterator[Target]:
    """By default it does not `reconnect`, since a retry would hide a refusal."""
    clients = [Client(each, token=token, reconnect_timeout=reconnect) for each in addresses]
    bases = [URL(address).with_query(None).with_fragment(None) for address in addresses]
    name = (f"{model} on " if model else "") + ", ".join(str(b.with_user(None)) for b in bases)
    async with AsyncExitStack() as stack:
        for client in clients:
            stack.push_async_callback(client.close)
            await _in_time(client.start())
        meters = (gauges.metrics_at(str(base / "metrics"), token) for base in bases)
        gauge = gauges.together([await stack.enter_async_context(meter) for meter in meters])
        own = {"driver": await stack.enter_async_context(gauges.this_process())}
        target = Target(name, clients, gauge, [_REMOTE], own, model, refuses_free_shell=True)
        stack.push_async_callback(target.delete_sessions)
        yield target


async def several_at_once(
    calls: Iterator[Awaitable[object]], on_error: Callable[[CallboardError], object]
) -> None:
    """Await them, a few at a time. A server that cannot be reached is not tried for each."""

    async def work() -> None:
        for call in calls:
            try:
                await call
            except CallboardError as error:
                on_error(error)
                if error.code == "client.unreachable":
                    return

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def _in_time(call: Awaitable[T], seconds: float = _TIMEOUT) -> T:
    try:
        return await asyncio.wait_for(call, seconds)
    except TimeoutError:
        text = f"The server gave no answer in {seconds:g} s."
        raise CallboardError("client.unreachable", text, retryable=True) from None
