"""A text file as the model sees it (no BOM, LF endings), and edits that keep every other byte."""

from __future__ import annotations

import codecs
import fcntl
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from callboard.messages.errors import ToolError
from callboard.snapshots.folder import opened, reached
from callboard.tools.builtin import near_text

MAX_BYTES = 32 * 2**20
_MAX_NAMED_LINES = 10


def _opener(folder: int) -> Callable[[str, int], int]:
    extra = os.O_NOFOLLOW | os.O_NONBLOCK
    return lambda name, flags: os.open(name, flags | extra, 0o666, dir_fd=folder)


def load(path: Path) -> bytes:
    status = path.lstat()
    if stat.S_ISDIR(status.st_mode):
        raise ToolError(f"{path} is a folder; list it with glob")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is not a regular file")
    if status.st_size > MAX_BYTES:
        raise ToolError(f"{path} is larger than {MAX_BYTES // 2**20} MiB; use a shell command")
    with reached(str(path.parent)) as folder, open(path.name, "rb", opener=_opener(folder)) as file:
        return file.read() or b""


def view(path: Path, data: bytes) -> str:
    _require_text(path, data)
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def is_text(data: bytes) -> bool:
    return b"\0" not in data[:8192]


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def splice(path: Path, data: bytes, old: str, new: str, *, every: bool) -> tuple[bytes, int]:
    """Replace `old` with `new`, whatever the file's line endings; return the result and a count."""
    _require_text(path, data)
    wanted = _with_lf(old.encode())
    new_lines = _with_lf(new.encode()).split(b"\n")
    is_legacy = not is_utf8(data)
    if is_legacy and not (old + new).isascii():
        raise not_utf8(path, "so an edit can match and add only ASCII text")
    if not (count := _with_lf(data).count(wanted)):
        raise ToolError(f"old_string is not in {path}. {near_text.advice(view(path, data), old)}")
    if count > 1 and not every:
        starts = (start for start, _ in islice(_places(data, wanted), _MAX_NAMED_LINES))
        lines = ", ".join(str(data.count(b"\n", 0, start) + 1) for start in starts)
        raise ToolError(
            f"old_string is in {path} {count} times, at lines {lines}"
            f"{', …' if count > _MAX_NAMED_LINES else ''}: "
            "add the lines around it, or set replace_all"
        )
    # At least this large. `save` counts the carriage returns too.
    growth = len(b"\n".join(new_lines)) - len(wanted)
    _require_fit(path, len(_with_lf(data)) + count * growth)
    usual = _usual_ending(data)
    result = bytearray()
    done = 0
    for start, end in _places(data, wanted):
        # In GBK or Shift JIS, such a byte can be the second half of a character.
        if is_legacy and start and data[start - 1] >= 0x80 and data[start] >= ord("0"):
            raise not_utf8(path, "and old_string may begin in the middle of a character")
        endings = re.findall(rb"\r?\n", data[start:end]) or [usual]
        endings += endings[-1:] * len(new_lines)
        result += data[done:start]
        for line, ending in zip(new_lines[:-1], endings, strict=False):
            result += line + ending
        result += new_lines[-1]
        done = end
    return bytes(result + data[done:]), count


def _places(data: bytes, wanted: bytes) -> Iterator[tuple[int, int]]:
    """Where `wanted` is in `data`, with CRLF taken for LF. A regular expression is quadratic."""
    text = _with_lf(data)
    returns = (found.start() for found in re.finditer(b"\r\n", data))
    next_return = next(returns, len(data))
    removed = 0

    def in_data(place: int) -> int:
        nonlocal removed, next_return
        while next_return < place + removed:
            removed += 1
            next_return = next(returns, len(data))
        return place + removed

    end = 0
    while (start := text.find(wanted, end)) >= 0:
        end = start + len(wanted)
        yield in_data(start), in_data(end)


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def not_utf8(path: Path, consequence: str) -> ToolError:
    return ToolError(
        f"Nothing was changed: {path} is not UTF-8, {consequence}. "
        "Use a command that knows its encoding, such as iconv."
    )


def in_style_of(before: bytes, content: str) -> bytes:
    """Encode a file's new content with the BOM and line endings that it had, which `view` hid."""
    data = content.encode()
    if _usual_ending(before) == b"\r\n":
        data = re.sub(rb"\r?\n", b"\r\n", data)
    if before.startswith(codecs.BOM_UTF8):
        data = codecs.BOM_UTF8 + data.removeprefix(codecs.BOM_UTF8)
    return data


@contextmanager
def locked(path: Path, *, create: bool = False) -> Iterator[None]:
    """Exclude other sessions and processes. The lock is on the folder: `save` replaces the file."""
    with opened(str(path.parent), create=create) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def save(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole."""
    _require_fit(path, len(data))
    scratch = f".callboard-{secrets.token_hex(6)}.tmp"
    with reached(str(path.parent)) as folder:
        before = os.lstat(path.name, dir_fd=folder) if path.exists() else None
        if before and not os.access(path, os.W_OK):
            raise ToolError(f"{path} is read-only")
        try:
            with open(scratch, "xb", opener=_opener(folder)) as file:
                if before:
                    with suppress(PermissionError):
                        os.fchown(file.fileno(), before.st_uid, before.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(scratch, dir_fd=folder)


def _usual_ending(data: bytes) -> bytes:
    return b"\r\n" if data.count(b"\r\n") * 2 > data.count(b"\n") else b"\n"


def _require_fit(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ToolError(f"{path} would be larger than {MAX_BYTES // 2**20} MiB; nothing changed")


def _require_text(path: Path, data: bytes) -> None:
    if not is_text(data):
        raise ToolError(
            f"{path} holds NUL bytes: it is binary, or text that is not UTF-8, such as UTF-16. "
            "Use a command that knows its format, such as iconv."
        )
