"""The processes that a load test starts. Each ends when its input does, so none outlives it."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
from attrs import Factory, evolve, frozen

from callboard import CallboardError
from callboard.loadtest.gauges import Gauge, Reading
from callboard.loadtest.hosting import HostSetup
from callboard.loadtest.workload import Reply

EXIT_TIMEOUT = 15.0


@frozen(kw_only=True)
class Greeting:
    """The one line that a host prints: where it listens, or why it could not start."""

    port: int = 0
    agents: list[str] = Factory(list)
    error: tuple[str, str] | None = None


class _Child:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self.process, self._input, self._output = process, process.stdin, process.stdout

    @classmethod
    async def start(cls, *arguments: str | Path) -> _Child:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for this process to handle
            limit=2**24,
        )
        return cls(process)

    async def ask(self, value: object) -> bytes:
        """Its answer, which is empty if it has ended."""
        if self.process.returncode is not None or self._input.is_closing():
            return b""
        self._input.write(msgspec.json.encode(value) + b"\n")
        return await self._output.readline()

    async def kill(self) -> None:
        """With its group, where anything is that the app's tools have started."""
        with suppress(ProcessLookupError, PermissionError):  # the second is macOS's, for a zombie
            os.killpg(self.process.pid, signal.SIGKILL)
        self._input.close()
        await self.process.wait()

    async def close(self) -> None:
        self._input.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), EXIT_TIMEOUT)
        await self.kill()


@asynccontextmanager
async def model_server(
    delay: float, scripts: Sequence[Sequence[Reply]]
) -> AsyncIterator[tuple[str, Gauge]]:
    """Its URL, and a gauge of its CPU."""

    async def read() -> Reading:
        async with one_at_a_time:
            return Reading(float(line) if (line := await child.ask(None)) else None)

    one_at_a_time = asyncio.Lock()
    child = await _Child.start(Path(__file__).with_name("model_server.py"), str(delay))
    try:
        if not (url := await child.ask(scripts)):
            raise CallboardError("bench.no_model_server", "The loopback model did not start.")
        # A read that is cancelled must still take its line, or the next would get a stale one.
        yield url.decode().strip(), lambda: asyncio.shield(read())
    finally:
        await child.close()


class HostProcess:
    """A host that `module` runs. It is the only thing that a load test ever kills."""

    greeting: Greeting

    def __init__(self, module: str, setup: HostSetup) -> None:
        self._module, self._setup = module, setup
        self._child: _Child | None = None

    async def start(self, stop: asyncio.Event) -> None:
        """An app may take any time to load, so `stop` kills it."""

        async def kill_on_stop() -> None:
            await stop.wait()
            await child.kill()

        self._child = child = await _Child.start("-m", self._module)
        killing = asyncio.create_task(kill_on_stop())
        try:
            line = await child.ask(self._setup)
        finally:
            killing.cancel()
        if stop.is_set():
            raise CallboardError("bench.stopped", "It was stopped before the host had started.")
        if not line:
            raise CallboardError("bench.no_host", "The host ended before it could be loaded.")
        self.greeting = greeting = msgspec.json.decode(line, type=Greeting)
        if greeting.error:
            raise CallboardError(*greeting.error)
        if self._setup.port not in (0, greeting.port):
            raise CallboardError("bench.no_host", "Something took the host's port as it restarted.")
        self._setup = evolve(self._setup, port=greeting.port)

    async def kill_and_restart(self, session_ids: Collection[str]) -> None:
        assert self._child
        await self._child.kill()
        self._setup = evolve(self._setup, resume=tuple(session_ids))
        await self.start(asyncio.Event())  # even a run that is stopped needs it, to clean up

    async def close(self) -> None:
        if self._child:
            await self._child.close()
