"""Finds out, from Linux's /proc, whether a command waits for its standard input. It blocks."""

from __future__ import annotations

import os
import platform
import re
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from callboard.actors.process.process_session import InputUse

MAX_THREADS = 256  # a command with more is taken to be at work
_MAX_POLLED = 1_024
# The numbers of read, readv and splice; of select and pselect; of the polls; of the epoll waits.
_CALLS = {
    "x86_64": ((0, 19, 275), (23, 270), (7, 271), (232, 281, 441)),
    "aarch64": ((63, 65, 76), (72,), (73,), (22, 441)),
}
_READS, _SELECTS, _POLLS, _EPOLLS = _CALLS.get(platform.machine(), ((), (), (), ()))
_OWN_TERMINAL = os.makedev(5, 0)  # /dev/tty


def input_use(leader: int, stdin: os.stat_result) -> InputUse:
    """What the process and its descendants do with `stdin`. It is None where /proc will not say."""
    uses: set[InputUse] = set()
    for count, thread in enumerate(_threads(leader)):
        # The thread may have gone, or be another user's.
        with suppress(OSError, ValueError, IndexError, struct.error):
            state = (thread / "stat").read_bytes().rpartition(b")")[2].split()[0]
            if state in (b"R", b"D") or count >= MAX_THREADS:
                return None
            uses.add(_use(thread, stdin))
    if "reads" in uses:
        return "reads"
    return "listens" if "listens" in uses else None


def _threads(leader: int) -> Iterator[Path]:
    pending = [leader]
    while pending:
        with suppress(OSError):
            for thread in Path(f"/proc/{pending.pop()}/task").iterdir():
                yield thread
                pending += map(int, (thread / "children").read_text().split())


def _use(thread: Path, stdin: os.stat_result) -> InputUse:
    def is_stdin(fd: int | str) -> bool:
        status = (thread / f"fd/{fd}").stat()
        return os.path.samestat(status, stdin) or status.st_rdev == _OWN_TERMINAL

    words = (thread / "syscall").read_text().split()
    call, first, second = int(words[0]), int(words[1], 16), int(words[2], 16)
    if call in _READS:
        is_waiting = is_stdin(first)
    elif call in _SELECTS:
        is_waiting = bool(first and second and _memory(thread, second, 1)[0] & 1) and is_stdin(0)
        if is_waiting and first > 1:  # it may watch other descriptors too
            return "listens"
    elif call in _POLLS:
        polled = struct.iter_unpack("ihh", _memory(thread, first, 8 * min(second, _MAX_POLLED)))
        fds = (fd for fd, events, _ in polled if fd >= 0 and events & select.POLLIN)
        return "listens" if any(map(is_stdin, fds)) else None
    else:
        watched = (thread / f"fdinfo/{first}").read_text() if call in _EPOLLS else ""
        inodes = re.findall(r"^tfd:.* ino:([0-9a-f]+)", watched, re.MULTILINE)
        return "listens" if f"{stdin.st_ino:x}" in inodes else None
    if not is_waiting:
        return None
    is_main = thread.name == thread.parent.parent.name
    return "reads" if is_main else "listens"


def _memory(thread: Path, address: int, size: int) -> bytes:
    """The descriptors that select and poll watch are listed only in the caller's memory."""
    with (thread / "mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
