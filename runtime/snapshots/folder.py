"""Reads a work folder without following links, which a command may put anywhere at any time."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

MAX_FILE_BYTES = 32 * 2**20
GONE = errno.ENOENT, errno.ENOTDIR, errno.ELOOP  # or a folder on the way is one no more
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PASSING_FLAGS = FOLDER_FLAGS | getattr(os, "O_PATH", 0)  # needs no right to list the folder

# A path's mode and the id of its content, which is "" for a folder. None if nothing is there.
State = tuple[int, str] | None
Stamp = tuple[int, int, int, int]  # the inode, size, mtime and ctime


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp_at(path: str) -> Stamp | None:
    with suppress(OSError, ValueError):
        return stamp_of(os.lstat(path))
    return None


def is_folder(state: State) -> bool:
    return state is not None and stat.S_ISDIR(state[0])


def parents(path: str) -> Iterator[str]:
    """Those of a relative path, innermost first."""
    while path := path.rpartition("/")[0]:
        yield path


@contextmanager
def reached(path: str, *, create: bool = False) -> Iterator[int]:
    """A descriptor for use as `dir_fd`. `path` was real, and a link put in it since is refused."""
    fd = os.open("/", _PASSING_FLAGS)
    try:
        for name in filter(None, path.split("/")):
            if create and not os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            above, fd = fd, os.open(name, _PASSING_FLAGS, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


@contextmanager
def opened(top: str, inner: str = "", *, create: bool = False) -> Iterator[int]:
    """The descriptor of a folder under `top`, with which it can be listed, locked or synced."""
    with reached(f"{top}/{inner}", create=create) as place:
        fd = os.open(".", FOLDER_FLAGS, dir_fd=place)
    try:
        yield fd
    finally:
        os.close(fd)


def can_be_kept(status: os.stat_result) -> bool:
    is_file = stat.S_ISREG(status.st_mode)
    return status.st_size <= MAX_FILE_BYTES if is_file else stat.S_ISLNK(status.st_mode)


def read(top: str, path: str) -> tuple[State, bytes]:
    """Raises OSError for what cannot be read, or is of a size or a kind that is not kept."""
    inner, _, name = path.rpartition("/")
    try:
        with opened(top, inner) as folder:
            return read_in(folder, name)
    except OSError as error:
        if error.errno not in GONE:
            raise
    return None, b""


def read_in(folder: int, name: str) -> tuple[State, bytes]:
    try:
        status = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None, b""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode, ""), b""
    if not can_be_kept(status):
        raise OSError(errno.EFBIG, "it is too large, or is not a regular file")
    if stat.S_ISLNK(status.st_mode):
        data = os.fsencode(os.readlink(name, dir_fd=folder))
    else:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, dir_fd=folder), "rb") as file:
            data = file.read(status.st_size) or b""
    # A file that we restore may have another owner, whose rights it must not give away.
    return (status.st_mode & ~(stat.S_ISUID | stat.S_ISGID), id_of(data)), data


def id_of(data: bytes) -> str:
    """The id that git gives to this content."""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
