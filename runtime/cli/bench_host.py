"""The host that `bench` starts. It reads its setup, prints a greeting, and ends with its input."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import threading
import time
from pathlib import Path
from typing import BinaryIO

import msgspec

from callboard import CallboardError
from callboard.api.harness import host_of
from callboard.cli.apps import load_app
from callboard.cli.serving import owns_process, raise_descriptor_limit
from callboard.loadtest.hosting import HostSetup, built_in, hosted
from callboard.loadtest.plan import MAX_SESSIONS
from callboard.loadtest.processes import EXIT_TIMEOUT, Greeting
from callboard.loadtest.targets import several_at_once

DESCRIPTORS = 262_144  # a session takes one for its log, its model's stream and its client


@owns_process
async def _serve(orders: BinaryIO, answers: BinaryIO) -> None:
    try:
        from callboard.server import ServerLimits, start_server
    except ModuleNotFoundError as error:
        raise CallboardError("server.extra_missing", str(error)) from None

    setup = msgspec.json.decode(orders.readline(), type=HostSetup)
    threading.Thread(target=_end_if_orphaned, args=[os.dup(orders.fileno())], daemon=True).start()
    app = await load_app(setup.app) if setup.app else built_in(setup)
    async with hosted(app, setup) as harness:
        if host_of(harness).recovery_mode == "off":  # then these go on, and no others
            await harness.start()
            resuming = (harness.resume_session(id, continue_turn=True) for id in setup.resume)
            await several_at_once(resuming, lambda error: logging.warning("%s", error.message))
        server = await start_server(
            harness,
            port=setup.port,
            token=setup.token,
            lock_path=Path(setup.folder, "server.lock"),
            work_roots=[setup.work_dir],
            limits=ServerLimits(max_connections=4 * MAX_SESSIONS),
        )
        async with server:
            port = int(server.address.rpartition(":")[2])
            agents = [*host_of(harness).agents.by_name]
            _greet(answers, Greeting(port=port, agents=agents))
            ended = asyncio.Event()  # and not a thread, which the app's tools may need
            asyncio.get_running_loop().add_reader(orders, ended.set)
            await ended.wait()
            asyncio.get_running_loop().remove_reader(orders)


def _end_if_orphaned(orders: int) -> None:
    """The app may block the loop for ever, and the parent may not be there to kill it."""
    os.read(orders, 1)
    time.sleep(EXIT_TIMEOUT)
    os.killpg(os.getpid(), signal.SIGKILL)


def _greet(answers: BinaryIO, greeting: Greeting) -> None:
    answers.write(msgspec.json.encode(greeting) + b"\n")
    answers.flush()


def _main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    raise_descriptor_limit(DESCRIPTORS)
    with open(os.dup(0), "rb") as orders, open(os.dup(1), "wb") as answers:
        with open(os.devnull) as nothing:  # the app may read and print as it likes
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        try:
            _serve(orders, answers)
        except CallboardError as error:
            _greet(answers, Greeting(error=(error.code, error.message)))


if __name__ == "__main__":
    _main()
