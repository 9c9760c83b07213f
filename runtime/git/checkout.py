"""Where a worktree's parts are, and git run on them. All that reads or writes blocks.

Beside each worktree's folder is one of notes, which no sandboxed command can reach as a whole.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import frozen

from callboard.git.command import run_git
from callboard.messages.errors import CallboardError
from callboard.messages.values import Worktree

TIMEOUT = 600.0  # for what reads or writes a whole tree


@frozen
class Checkout:
    worktree: Worktree

    @property
    def folder(self) -> Path:
        return Path(self.worktree.folder)

    @property
    def notes(self) -> Path:
        return notes_of(self.folder)

    @property
    def git_dir(self) -> Path:
        return Path(self.worktree.git_dir)

    @property
    def common_dir(self) -> Path:
        return self.git_dir.parent.parent

    @property
    def ref(self) -> str:
        return f"refs/heads/{self.worktree.branch}"

    def in_repository(self, *arguments: str | Path, stdin: bytes = b"") -> str:
        env = {"GIT_DIR": str(self.common_dir)}
        said = run_git(arguments, self.common_dir, env=env, stdin=stdin, timeout=TIMEOUT)
        return os.fsdecode(said).strip()

    def in_folder(self, *arguments: str) -> str:
        """It trusts no file of the worktree to say where the repository is."""
        env = {
            "GIT_DIR": str(self.git_dir),
            "GIT_COMMON_DIR": str(self.common_dir),
            "GIT_WORK_TREE": str(self.folder),
        }
        return os.fsdecode(run_git(arguments, self.folder, env=env, timeout=TIMEOUT))

    def tip(self) -> str:
        """The branch's commit, or "" if there is no such branch."""
        return self.in_repository("for-each-ref", "--format=%(objectname)", self.ref)

    def require_sound(self) -> None:
        if not self.git_dir.is_dir() or self.git_dir.resolve() != self.git_dir:
            raise unusable(f"{self.git_dir} is gone, or has been replaced with a link.")


def notes_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.notes")  # no session's id has a dot


def odd_files(top: Path) -> Iterator[tuple[str, int]]:
    """The links, pipes and the like: each one's name, and a descriptor of its folder."""
    for _, _, _, folder in os.fwalk(top):
        with os.scandir(folder) as entries:
            odd = [e.name for e in entries if e.is_symlink() or not (e.is_file() or e.is_dir())]
        yield from ((name, folder) for name in odd)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Against other threads and other processes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unusable(f"The worktree cannot be used: {error}") from error


def unusable(message: str) -> CallboardError:
    return CallboardError("worktree.unavailable", message)
