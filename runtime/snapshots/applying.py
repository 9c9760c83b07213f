"""Carries out a plan that was kept. It blocks, and can be run again after a kill at any point."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from attrs import define

from callboard.snapshots import folder, journal
from callboard.snapshots.folder import State, is_folder
from callboard.snapshots.planning import Plan, has_file, ids_of
from callboard.snapshots.store import SnapshotError, Store


def apply(store: Store, rewind_id: str, must_stop: Callable[[], bool]) -> Plan:
    """Carry out a plan that was kept. Returns what came of it, with notes of what failed."""
    kept = [step for step in journal.steps_in(store) if step.name == rewind_id]
    if not kept:
        raise SnapshotError("the rewind began on another host, which has its snapshots")
    done = Plan(kept[-1].folder, kept[-1].changes, set(kept[-1].conflicts))
    scratch = f".callboard-{folder.id_of(rewind_id.encode())[:12]}.tmp"

    def attempt(action: Callable[[int, str], bool], path: str, *, create: bool = False) -> None:
        if must_stop():
            raise SnapshotError("the session has left this host")
        inner, _, name = path.rpartition("/")
        try:
            with folder.opened(done.top, inner, create=create) as fd:
                fcntl.flock(fd, fcntl.LOCK_EX)  # as `write` and `edit` do
                if not action(fd, name):
                    done.leave(path)
        except OSError as error:
            if error.errno in folder.GONE and not create:
                return  # it has gone with its folder
            if error.errno in (errno.ENOTEMPTY, errno.ENOTDIR, errno.ELOOP, errno.EFBIG):
                done.leave(path)
            else:
                del done.changes[path]
                done.notes.append(f"{path} ({error.strerror})")

    def each(test: Callable[[State, State], object]) -> list[tuple[str, _Change]]:
        chosen = (item for item in sorted(done.changes.items()) if test(*item[1]))
        return [(path, _Change(*states, scratch)) for path, states in chosen]

    for path, change in each(lambda present, _: is_folder(present)):
        attempt(change.make_writable, path)
    for path, change in reversed(each(_is_removed_first)):
        attempt(change.remove, path)
    for path, change in each(lambda _, wanted: is_folder(wanted)):
        attempt(change.make_folder, path, create=True)
    writes = each(lambda _, wanted: has_file(wanted))
    contents = store.contents(ids_of([change.wanted for _, change in writes]))
    for path, change in writes:
        change.data = next(contents)
        attempt(change.write, path, create=True)
        change.data = b""
    for path, change in reversed(each(lambda _, wanted: is_folder(wanted))):
        attempt(change.set_folder_mode, path)
    for inner in {path.rpartition("/")[0] for path in done.changes}:
        with suppress(OSError), folder.opened(done.top, inner) as fd:
            os.fsync(fd)
    return done


@define
class _Change:
    """Each method acts on a name in an open folder, or returns False if somebody has changed it."""

    expected: State
    wanted: State
    scratch: str  # the same after a kill, so that what that left is removed
    data: bytes = b""

    def remove(self, fd: int, name: str) -> bool:
        present, _ = folder.read_in(fd, name)
        if present is None or (self.wanted and is_folder(present) == is_folder(self.wanted)):
            return True  # an earlier attempt got further
        if is_folder(present) and is_folder(self.expected):
            os.rmdir(name, dir_fd=fd)
        elif present == self.expected:
            os.unlink(name, dir_fd=fd)
        else:
            return False
        return True

    def make_writable(self, fd: int, name: str) -> bool:
        """A folder that is to go, or to get another mode, may forbid changes in it."""
        mode = os.lstat(name, dir_fd=fd).st_mode
        if stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
            _set_mode(fd, name, mode | stat.S_IWUSR)
        return True

    def make_folder(self, fd: int, name: str) -> bool:
        """Its own mode comes last, since that may forbid writing in it."""
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=fd)
        return stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)

    def set_folder_mode(self, fd: int, name: str) -> bool:
        assert self.wanted
        _set_mode(fd, name, self.wanted[0])
        return True

    def write(self, fd: int, name: str) -> bool:
        self._remove_scratch(fd)
        try:
            self._write_scratch(fd, name)
            present, _ = folder.read_in(fd, name)
            if present != (None if is_folder(self.expected) else self.expected):
                return present == self.wanted
            os.replace(self.scratch, name, src_dir_fd=fd, dst_dir_fd=fd)
            return True
        finally:
            self._remove_scratch(fd)

    def _write_scratch(self, fd: int, name: str) -> None:
        assert self.wanted
        if stat.S_ISLNK(self.wanted[0]):
            os.symlink(self.data, self.scratch, dir_fd=fd)
            return
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(self.scratch, flags, 0o600, dir_fd=fd), "wb") as file:
            with suppress(PermissionError, FileNotFoundError):
                replaced = os.lstat(name, dir_fd=fd)
                os.fchown(file.fileno(), replaced.st_uid, replaced.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(self.wanted[0]))
            file.write(self.data)
            file.flush()
            os.fsync(file.fileno())

    def _remove_scratch(self, fd: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.scratch, dir_fd=fd)


def _set_mode(fd: int, name: str, mode: int) -> None:
    inner = os.open(name, folder.FOLDER_FLAGS, dir_fd=fd)
    try:
        os.fchmod(inner, stat.S_IMODE(mode))
    finally:
        os.close(inner)


def _is_removed_first(present: State, wanted: State) -> bool:
    return present is not None and (wanted is None or is_folder(present) != is_folder(wanted))
