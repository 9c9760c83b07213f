"""The hosts that can be put under load. Each removes what it made when its block is left."""

from __future__ import annotations

import asyncio
import os
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from attrs import define, field
from yarl import URL

from callboard import CallboardError, Event, Harness, Limits, Session, Tool, coding_tools, events
from callboard.client import Client, RemoteSession
from callboard.loadtest import gauges
from callboard.messages.json_safe import to_json

T = TypeVar("T")

_AT_ONCE = 16  # sessions being opened, or deleted
_TIMEOUT = 15.0  # seconds for a server to open or delete one
_IN_PROCESS = "CPU and memory include the load generator, but not the model or any command."
_REMOTE = (
    "Loop lag, CPU and memory come from the server's metrics, and cover all its work. "
    "Lags are upper bounds."
)


@define
class Target:
    name: str
    open_session: Callable[[], Awaitable[Session | RemoteSession]]
    gauge: gauges.Gauge
    notes: list[str] = field(factory=list)


async def async_echo(text: str) -> str:
    """Return the text."""
    return text


def sync_echo(text: str) -> str:
    """Return the text."""
    return text


@asynccontextmanager
async def loopback(delay: float) -> AsyncIterator[Target]:
    """A Harness on the scripted model server, which alone is trusted with the shell."""
    shell = [tool for tool in coding_tools() if tool.name == "exec_command"]
    with tempfile.TemporaryDirectory(prefix="callboard-bench-") as home:
        async with _model_server(delay) as url:
            provider = {"api": "openai-completions", "baseUrl": url, "models": [{"id": "words"}]}
            models = to_json({"providers": {"loopback": provider}})
            await asyncio.to_thread(Path(home, "models.json").write_bytes, models)
            name = f"the loopback model, {delay * 1000:g} ms a delta"
            async with _in_process(name, Path(home), "loopback/words", shell) as target:
                yield target


@asynccontextmanager
async def configured(model: str, user_home: Path) -> AsyncIterator[Target]:
    """A Harness on one of the user's models. Its files are linked, so that no key is copied."""
    with tempfile.TemporaryDirectory(prefix="callboard-bench-") as home:
        for name in ("models.json", "auth.json"):
            if (user_home / name).exists():
                os.symlink(user_home / name, Path(home, name))
        try:
            async with _in_process(model, Path(home), model, []) as target:
                yield target
        except CallboardError as error:
            raise CallboardError(error.code, error.message.replace(home, str(user_home))) from None


@asynccontextmanager
async def remote(address: str, token: str | None, model: str | None) -> AsyncIterator[Target]:
    prefix = f"bench-{secrets.token_hex(4)}-"
    made: dict[str, asyncio.Task[RemoteSession]] = {}

    async def open_session() -> RemoteSession:
        id = f"{prefix}{len(made)}"
        made[id] = asyncio.create_task(_in_time(client.create_session(id=id, model=model)))
        session = await asyncio.shield(made[id])  # or a cancelled one could outrun its deletion
        match await _in_time(client.read_history(id, limit=1)):
            case [Event(payload=events.SessionCreated(permission="allow", tools=tools))]:
                if "exec_command" in tools:
                    raise CallboardError(
                        "bench.unattended_shell",
                        "That server lets its model run commands without approval. "
                        "To load it, start it with --permission ask or read_only.",
                    )
        return session

    client = Client(address, token=token, reconnect_timeout=0)  # a retry would hide a refusal
    base = URL(address).with_query(None).with_fragment(None)
    name = f"{model} on " if model else ""
    try:
        await _in_time(client.start())
        async with gauges.metrics_at(str(base / "metrics"), token) as gauge:
            target = Target(f"{name}{base.with_user(None)}", open_session, gauge, [_REMOTE])
            try:
                yield target
            finally:
                await asyncio.gather(*made.values(), return_exceptions=True)
                errors: list[CallboardError] = []
                deletions = (_in_time(client.delete_session(id)) for id in made)
                await several_at_once(deletions, errors.append)
                if why := [error.message for error in errors if error.code != "session.not_found"]:
                    target.notes.append(f"Sessions named {prefix}* may be left there. {why[-1]}")
    finally:
        await client.close()


async def several_at_once(
    calls: Iterator[Awaitable[object]], on_error: Callable[[CallboardError], None]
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


async def _in_time(call: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(call, _TIMEOUT)
    except TimeoutError:
        text = f"The server gave no answer in {_TIMEOUT:g} s."
        raise CallboardError("client.unreachable", text, retryable=True) from None


@asynccontextmanager
async def _in_process(name: str, home: Path, model: str, more: list[Tool]) -> AsyncIterator[Target]:
    harness = Harness(
        home_dir=home,
        recovery="off",
        tools=[async_echo, sync_echo, *more],
        instructions="Do as you are asked, briefly.",
        permission="allow",
        agents_md=False,
        snapshots=False,
        skills=False,
        limits=Limits(max_steps=4),  # bounds the bill for a model that keeps calling
    )

    async def open_session() -> Session:
        session = await harness.create_session(work_dir=home)
        await session.set_model(model)  # a wrong name or a missing key fails now, not each turn
        return session

    async with harness, gauges.this_process() as gauge:
        yield Target(name, open_session, gauge, [_IN_PROCESS])


@asynccontextmanager
async def _model_server(delay: float) -> AsyncIterator[str]:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", Path(__file__).with_name("model_server.py"), str(delay)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for this process to handle
    )
    assert child.stdin
    assert child.stdout
    try:
        if not (port := await child.stdout.readline()):
            raise CallboardError("bench.no_model_server", "The loopback model did not start.")
        yield f"http://127.0.0.1:{int(port)}/v1"
    finally:
        child.stdin.close()
        await child.wait()
