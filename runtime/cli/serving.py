"""`serve`, and the commands that talk to it."""

from __future__ import annotations

import asyncio
import json
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from urllib.parse import quote

from attrs import asdict

from callboard import CallboardError, Event, Harness, tune_process
from callboard.api.harness import host_of
from callboard.cli.listings import how_to_configure
from callboard.cli.opening import STOP_SIGNALS
from callboard.messages.requests import GetStats, Request, ShutDown
from callboard.storage.server_files import (
    LOCK_NAME,
    TOKEN_NAME,
    LockHolder,
    ServerLockedError,
    checked_token,
    holder,
    token_in,
)

P = ParamSpec("P")
R = TypeVar("R")

TOKEN_VARIABLE = "CALLBOARD_TOKEN"
_ANSWER_TIMEOUT = 3.0
_EXIT_TIMEOUT = 60.0
_DESCRIPTORS = 65_536  # each open session and each client takes one


def owns_process(command: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, R]:
    """Make a command tune the process, and run on a loop of its own."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with asyncio.Runner(loop_factory=tune_process()) as runner:
            return runner.run(command(*args, **kwargs))

    return run


def raise_descriptor_limit(wanted: int) -> None:
    """As far as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        most = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


async def serve(harness: Harness, *, log_level: str, show_link: bool, **options: Any) -> None:
    try:
        from callboard.server import CONSOLE_DIR, create_server_logger, start_server
    except ModuleNotFoundError as error:
        raise CallboardError("server.extra_missing", str(error)) from None

    raise_descriptor_limit(_DESCRIPTORS)
    log = create_server_logger(level=log_level, pretty=sys.stderr.isatty())
    signals = asyncio.Queue[signal.Signals]()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    async def stop_on_signal() -> None:
        await server.request_shutdown((await signals.get()).name)
        await signals.get()
        await harness.close()  # a second signal cuts the drain short

    # Recovery begins at the start, which `start_server` makes only once it has its lock.
    async with AsyncExitStack() as stack:
        stack.push_async_callback(harness.close)
        host = host_of(harness)
        if host.recovery_mode != "off":
            host.recovery_mode = "all"
        if isinstance(model := host.defaults.model, str):
            await host.catalog.resolve(model)
        elif not (model or options["default_agent"] or await host.catalog.available()):
            log.warning("No model is configured yet. %s", how_to_configure(harness.home_dir))
        token = os.environ.get(TOKEN_VARIABLE) or None
        start = partial(start_server, harness, token=token, logger=log, web_assets_dir=CONSOLE_DIR)
        try:
            server = await start(**options)
        except ServerLockedError:
            if not host.is_shared:  # replicas may share a home, but not its lock
                raise
            server = await start(
                **options, lock_path=harness.home_dir / f"server-{os.getpid()}.lock"
            )
        async with server:
            if show_link:
                source = f"${TOKEN_VARIABLE}" if token else harness.home_dir / TOKEN_NAME
                _print_link(server.address, server.token, source)
            listening = asyncio.create_task(stop_on_signal())
            await server.wait_closed()
            listening.cancel()


def _print_link(address: str, token: str, source: str | Path) -> None:
    """A pipe or a file is often kept as a log, which more people read than should sign in."""
    if os.isatty(1):
        print(f"Open {address}/#token={quote(token, safe='')}", flush=True)
    else:
        print(f"Open {address}\nThe token is in {source}.", flush=True)


async def status(home: Path, *, as_json: bool) -> int:
    found = holder(home / LOCK_NAME)
    answer = found and await _ask(home, found, GetStats())
    stats = asdict(answer) if answer else None
    if as_json:
        print(
            json.dumps({"running": bool(found), **(asdict(found) if found else {}), "stats": stats})
        )
    elif not found:
        print(f"No server is running for {home}.")
    else:
        print(f"Running at {found.address}, as pid {found.pid}.")
        counts = (
            "{open_sessions} open sessions, {running_turns} running turns, {connections} clients."
        )
        print(counts.format(**stats) if stats else "It does not answer, or it has another token.")
    return 0 if found else 1


async def kill(home: Path, *, force: bool) -> None:
    """Ask first, and signal only if that fails. The pid counts only while its lock is held."""
    path = home / LOCK_NAME
    found = _running(home)
    if (force or not await _ask(home, found, ShutDown())) and holder(path) == found:
        with suppress(ProcessLookupError):
            os.kill(found.pid, signal.SIGKILL if force else signal.SIGTERM)
    try:
        async with asyncio.timeout(_EXIT_TIMEOUT):
            while holder(path) == found:  # noqa: ASYNC110 (a lock's release makes no event)
                await asyncio.sleep(0.05)
    except TimeoutError:
        text = f"The server is still running after {_EXIT_TIMEOUT:g} s. Try: callboard kill --force"
        raise CallboardError("server.still_running", text) from None
    print(f"Stopped the server at {found.address}.")


@asynccontextmanager
async def changes(home: Path) -> AsyncIterator[AsyncIterator[Event]]:
    """The sessions that the server creates, closes and deletes."""
    from callboard.client import Client

    async with (
        Client(_running(home).address, token=_token(home)) as client,
        client.subscribe(types=["session.created", "session.closed", "session.deleted"]) as events,
    ):
        yield events


def _running(home: Path) -> LockHolder:
    if found := holder(home / LOCK_NAME):
        return found
    raise CallboardError("server.not_running", f"No server is running for {home}.")


def _token(home: Path) -> str:
    return checked_token(os.environ.get(TOKEN_VARIABLE) or token_in(home / TOKEN_NAME))


async def _ask(home: Path, found: LockHolder, request: Request[Any]) -> Any:
    """The server's answer, or None if it gives none in time."""
    # aiohttp would slow the start of every other command.
    from callboard.client.transport import Transport

    with suppress(CallboardError, TimeoutError, OSError):
        headers = {"Authorization": f"Bearer {_token(home)}"}
        transport = Transport(found.address, headers, timeout=0)
        try:
            return await asyncio.wait_for(transport.send_once(request), _ANSWER_TIMEOUT)
        finally:
            await transport.close()
    return None
