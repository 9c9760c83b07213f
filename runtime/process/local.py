"""Runs commands on this machine, and watches them with no thread and no SIGCHLD handler."""

from __future__ import annotations

import asyncio
import codecs
import fcntl
import os
import signal
import subprocess
import termios
import tty
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
from attrs import evolve

from callboard.actors.process.process_session import KILL_GRACE, InputUse
from callboard.actors.state.screen import is_plain
from callboard.messages.commands import Command
from callboard.messages.errors import CallboardError, out_of_descriptors
from callboard.process import stdin_readers
from callboard.process.launchers import CARRIER, Confinement, SandboxedWorktree, outer_environment
from callboard.process.reaper import signal_sessions
from callboard.process.spool import Spool
from callboard.process.watchdog import Watchdog, exit_descriptor, out_of_reach, shell
from callboard.threads.pools import Threads

DRAIN = 0.1  # seconds to wait after the exit for output from what the command left behind
TERMINAL_SIZE = (40, 160)
READ_SIZE = 65_536
DRAWN_READ_SIZE = 4_096  # after output with control codes, which takes the loop longer
CTRL_D = "\x04"
MAX_UNSENT_BYTES = 2**20
LEFT_RUNNING = "\n[the command runs as another user, so it could not be stopped and may go on]\n"


class LocalProcesses:
    def __init__(
        self, output_dir: Path, threads: Threads, watchdog: Watchdog, confinement: Confinement
    ) -> None:
        self._confinement = confinement
        self._watchdog = watchdog
        self._output_dir = output_dir
        self._threads = threads

    def launch(self, process_id: str, command: Command) -> LocalProcess:
        try:
            spool = Spool(self._output_dir, process_id)
            argv = [shell(), "-c", command.line]
            if wrapped := self._confinement.wrap(argv, command):
                argv = wrapped
                command = evolve(command, env=outer_environment(command.env))
            worktree = self._confinement.worktree
            return LocalProcess(argv, command, spool, self._threads, self._watchdog, worktree)
        except (OSError, ValueError) as error:
            why = out_of_descriptors(error) or error
            raise CallboardError("process.not_started", f"cannot start: {why}") from error


class LocalProcess:
    def __init__(
        self,
        argv: list[str],
        command: Command,
        spool: Spool,
        threads: Threads,
        watchdog: Watchdog,
        worktree: SandboxedWorktree | None = None,
    ) -> None:
        self._worktree = worktree
        self._spool = spool
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unsent = bytearray()
        self._ends_input = False  # once `_unsent` is empty
        self._read_size = DRAWN_READ_SIZE
        self._drain = DRAIN
        self._tty = command.tty
        self._over = asyncio.Event()  # it has exited, or cannot be made to
        self._closed = False
        with ExitStack() as ours, ExitStack() as theirs:
            if command.tty:
                stdin, self._stdin = _terminal(theirs, ours)
                stdout, self._stdout = stdin, self._stdin
            else:
                stdin, self._stdin = pipe(theirs, ours)
                self._stdout, stdout = pipe(ours, theirs)
            self._their_stdin = os.fstat(stdin)
            os.set_blocking(self._stdin, False)
            os.set_blocking(self._stdout, False)
            self._child = _start(argv, command, stdin, stdout, watchdog)
            ours.callback(watchdog.reap, self._child)
            self._exit = exit_descriptor(self._child.pid, ours)
            ours.callback(self._unwatch)
            self._resources = ours.pop_all()

    async def run(self, on_output: Callable[[str], None]) -> int:
        at_end = anyio.Event()

        async def pump() -> None:
            while not at_end.is_set():
                await self._readable(self._stdout, asyncio.Event())
                with anyio.CancelScope(shield=True):
                    if not await self._forward(on_output):
                        at_end.set()

        try:
            async with anyio.create_task_group() as group:
                group.start_soon(pump)
                await self._readable(self._exit, self._over)
                with anyio.move_on_after(self._drain):
                    await at_end.wait()
                self.signal(signal.SIGKILL)
                group.cancel_scope.cancel()
            for _ in range(256):  # what the pipe still holds; a process that escaped may add more
                if not await self._forward(on_output):
                    break
        finally:
            self.close()
        if rest := self._decoder.decode(b"", final=True):
            on_output(rest)
        if self._worktree:
            try:
                await self._threads.run(self._worktree.sync)
            except CallboardError as error:
                on_output(f"\n[new commits have not reached the repository: {error.message}]\n")
        if self._child.returncode is None:
            on_output(LEFT_RUNNING)
            return 1
        return self._child.returncode

    def write(self, text: str) -> None:
        is_last = text.endswith(CTRL_D) and not self._tty  # a terminal sees to that itself
        data = (text.removesuffix(CTRL_D) if is_last else text).encode()
        if len(self._unsent) + len(data) > MAX_UNSENT_BYTES:
            message = f"more than {MAX_UNSENT_BYTES:,} bytes would be waiting; nothing was written"
            raise CallboardError("process.input_full", message)
        if not self._closed:
            self._unsent += data
            self._ends_input |= is_last
            self._send()

    async def input_use(self) -> InputUse:
        if self._unsent:
            return None
        return await self._threads.run(stdin_readers.input_use, self._child.pid, self._their_stdin)

    def interrupt(self) -> None:
        if self._tty:  # the terminal knows which group is in the foreground
            self._unsent.clear()
            self.write("\x03")
        else:
            self.signal(signal.SIGINT)

    def signal(self, signal: signal.Signals) -> None:
        if signal is signal.SIGTERM:  # the shell dies at once, but its children get their grace
            self._drain = KILL_GRACE
        # The leader is reaped only in `close`, so until then its id cannot be another group's.
        if not self._closed:
            signal_sessions([self._child.pid], signal)
            if signal is signal.SIGKILL and out_of_reach(self._child.pid):
                self._over.set()

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    async def _forward(self, on_output: Callable[[str], None]) -> bool:
        """Pass on one read, and return whether it held anything."""
        try:
            data = os.read(self._stdout, self._read_size)
        except OSError:
            return False
        if text := self._decoder.decode(data):
            self._read_size = READ_SIZE if is_plain(text) else DRAWN_READ_SIZE
            if self._spool.is_open:
                await self._threads.run(self._spool.append, text)
            else:
                await asyncio.sleep(0.001)  # a flood must not take the whole loop
            on_output(text)
        return bool(data)

    async def _readable(self, fd: int, ready: asyncio.Event) -> None:
        self._loop.add_reader(fd, ready.set)
        try:
            await ready.wait()
        finally:
            if not self._closed:  # else `close` came first, and `fd` is not ours
                self._loop.remove_reader(fd)

    def _send(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it closed its stdin
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._stdin, self._send)
            return
        self._loop.remove_writer(self._stdin)
        if self._ends_input:  # this closes the pipe, and leaves the descriptor for `close`
            with suppress(OSError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stdin, inheritable=False)

    def _unwatch(self) -> None:
        self._loop.remove_writer(self._stdin)
        self._loop.remove_reader(self._stdout)
        self._loop.remove_reader(self._exit)


def pipe(reader_owner: ExitStack, writer_owner: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    reader_owner.callback(os.close, reader)
    writer_owner.callback(os.close, writer)
    return reader, writer


def _terminal(theirs: ExitStack, ours: ExitStack) -> tuple[int, int]:
    master, slave = os.openpty()
    theirs.callback(os.close, slave)
    ours.callback(os.close, master)
    termios.tcsetwinsize(slave, TERMINAL_SIZE)
    modes = termios.tcgetattr(slave)
    modes[tty.OFLAG] &= ~termios.ONLCR  # lines end as they do on a pipe
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return slave, master


def _start(
    argv: list[str], command: Command, stdin: int, stdout: int, watchdog: Watchdog
) -> subprocess.Popen[bytes]:
    # A host that was started in the background ignores SIGINT, and its children would too.
    # Undoing that, or taking a terminal, needs a slower fork, so it is done only then.
    ignores_sigint = signal.getsignal(signal.SIGINT) is signal.SIG_IGN

    def prepare() -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if command.tty:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    return watchdog.start(
        argv,
        confined=CARRIER in command.env,
        cwd=command.cwd,
        env=command.env,
        stdin=stdin,
        stdout=stdout,
        preexec_fn=prepare if ignores_sigint or command.tty else None,
    )
