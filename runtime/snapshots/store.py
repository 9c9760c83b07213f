"""One session's snapshots: a bare git repository of contents, and a journal. All of it blocks.

Git sees only this repository, with none of the user's configuration, and is handed contents as
bytes. So it runs no hook or filter, and converts no line ending.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import marshal
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

SYSTEM_PATH = "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin:/run/current-system/sw/bin"
MAX_STORE_BYTES = 2 * 2**30
_BATCH_BYTES = 32 * 2**20
# With an unpackLimit of 0 all content goes into packs, which every version of git syncs.
_IMPORT = ("-c", "fastimport.unpackLimit=0", "-c", "pack.compression=1", "fast-import", "--depth=0")


class SnapshotError(Exception):
    """Its message says why, as a clause for the user."""


def find_git(work: str) -> str | None:
    """The system's comes first, since the host's PATH may lead to where commands can write."""
    others = (each for each in os.get_exec_path() if os.path.isabs(each))
    outside = (each for each in others if not f"{os.path.realpath(each)}/".startswith(f"{work}/"))
    programs = (f"{each}/git" for each in itertools.chain(SYSTEM_PATH.split(":"), outside))
    return next((k for k in programs if os.path.isfile(k) and os.access(k, os.X_OK)), None)


class Store:
    def __init__(self, path: str, work: str) -> None:
        self.path, self._work = path, work
        self.packs, self.journal = f"{path}/git/objects/pack", f"{path}/journal.jsonl"

    @cached_property
    def program(self) -> str | None:
        return find_git(self._work)

    def create(self) -> None:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.makedirs(self.path, 0o700, exist_ok=True)

    @contextmanager
    def locked(self, *, create: bool = True) -> Iterator[None]:
        """Whoever looks at the folder for the journal holds this, so that its order is true."""
        if create:
            self.create()
        fd = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield
        finally:
            os.close(fd)

    def prepare(self) -> None:
        if not os.path.isdir(self.packs):
            self.git("init", "--quiet", "--bare", "--template=")

    def require_room(self) -> None:
        self.prepare()
        with os.scandir(self.packs) as packs:
            if sum(pack.stat().st_size for pack in packs) > MAX_STORE_BYTES:
                raise SnapshotError(f"the session's snapshots fill {MAX_STORE_BYTES // 2**30} GiB")

    def git(
        self, *arguments: str, given: bytes = b"", cwd: str = "/", index: str | None = None
    ) -> bytes:
        """`index` is that of another repository, for a command that only reads it."""
        if not self.program:
            raise SnapshotError("git is not installed, or is not on the PATH")
        env = {
            "PATH": SYSTEM_PATH,
            "GIT_DIR": f"{self.path}/git",
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_DEFAULT_HASH": "sha1",
            "MALLOC_TOP_PAD_": str(4 * 2**20),  # or glibc grows and trims the heap for each file
        }
        done = subprocess.run(
            [self.program, "-C", cwd, *arguments],
            input=given,
            capture_output=True,
            cwd="/",
            env=env | ({"GIT_INDEX_FILE": index} if index else {}),
            check=False,
            start_new_session=True,  # Ctrl-C is for the host to handle
        )
        if done.returncode and not (done.returncode == 1 and "diff" in arguments):
            raise SnapshotError(f"git failed: {done.stderr.decode(errors='replace').strip()[:300]}")
        return done.stdout

    @contextmanager
    def adding(self) -> Iterator[Callable[[bytes], None]]:
        """Gives a function that takes contents. They are on disk when the block ends."""
        batch = bytearray()

        def flush() -> None:
            if batch:
                self.git(*_IMPORT, given=bytes(batch))
                batch.clear()

        def add(data: bytes) -> None:
            batch.extend(b"blob\ndata %d\n%b\n" % (len(data), data))
            if len(batch) > _BATCH_BYTES:
                flush()

        yield add
        flush()

    def sizes(self, ids: Sequence[str]) -> list[int]:
        found = self.git("cat-file", "--batch-check=%(objectsize)", given=_lines(ids))
        if b"missing" in found:
            raise SnapshotError("contents are missing from the snapshots")
        return [int(size) for size in found.split()]

    def contents(self, ids: Sequence[str]) -> Iterator[bytes]:
        """In order, and with only a batch of them in memory at a time."""
        sizes, start, total = self.sizes(ids), 0, 0
        for end, size in enumerate(sizes, 1):
            total += size
            if total > _BATCH_BYTES or end == len(ids):
                found, place = self.git("cat-file", "--batch", given=_lines(ids[start:end])), 0
                for length in sizes[start:end]:
                    place = found.index(b"\n", place + 1) + 1 + length
                    yield found[place - length : place]
                start, total = end, 0

    def recall(self, name: str) -> Any:
        """What was remembered to save work, or None."""
        with suppress(OSError, EOFError, ValueError), open(f"{self.path}/{name}", "rb") as file:
            return marshal.loads(file.read())
        return None

    def remember(self, name: str, value: Any) -> None:
        with open(f"{self.path}/{name}.new", "wb") as file:
            file.write(marshal.dumps(value))
        os.replace(file.name, f"{self.path}/{name}")

    def append(self, *, sync: bool = False, **record: object) -> None:
        """A line begins with its newline, so that one which a crash has cut spoils no other."""
        with open(self.journal, "a", encoding="ascii") as file:
            file.write("\n" + json.dumps(record))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if sync:
            for inner in ("git/objects/pack", "git/objects", "git", ".", "..", "../.."):
                fd = os.open(f"{self.path}/{inner}", os.O_RDONLY)
                with suppress(OSError):  # not every file system can
                    os.fsync(fd)
                os.close(fd)

    def begin(self, step: str, folder: str, mark: str | None = None) -> str:
        """Returns the mark that the record of the step's end is to have."""
        mark = mark or new_mark()
        self.append(mark=mark, step=step, folder=folder)
        return mark


def new_mark() -> str:
    return os.urandom(8).hex()


def why(error: Exception) -> str:
    return str(error) or type(error).__name__


def _lines(ids: Sequence[str]) -> bytes:
    return "".join(f"{each}\n" for each in ids).encode()
