"""One session's log file: locking, appending, repair and reading. All of it blocks."""

from __future__ import annotations

import bisect
import errno
import fcntl
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from callboard.actors.ports import Page
from callboard.actors.state.fold import Fold
from callboard.messages import codec
from callboard.messages.errors import already_exists, locked, not_found
from callboard.messages.events import Event, LogRepaired
from callboard.storage.records import Piece, lines, pieces, records
from callboard.storage.scan import Checked, Scan, discard

NAME = "log.jsonl"
DRAFT = f".{NAME}.tmp"
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)  # as on an SMB mount

logger = logging.getLogger("callboard")


class JsonlFile:
    """A log that is open for appending. The kernel drops its lock when the holder dies."""

    def __init__(self, folder: Path, *, fsync: bool, create: bool = False) -> None:
        self.folder = folder
        self._fsync = fsync
        self._unsynced = 0
        self.checked: Checked | None = None  # its bookmark
        self._changed_at: int | None = None  # while only we have written since that was checked
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0)
        self._fd = os.open(folder / NAME, flags, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(self._fd)
            if not os.path.samestat(status, os.stat(folder / NAME)):
                raise BlockingIOError  # deleted and made again while we were opening it
        except BlockingIOError:
            self.close()
            raise locked(folder.name) from None
        except BaseException:
            self.close()
            raise
        self.size = status.st_size

    def append(self, data: bytes) -> None:
        self.write(data)
        self.commit()

    def write(self, data: bytes) -> None:
        self._unsynced = len(data)
        rest, is_untouched = memoryview(data), self._is_untouched()
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            self._changed_at = os.fstat(self._fd).st_ctime_ns if is_untouched else None
        except OSError:
            self._roll_back()
            raise

    def _is_untouched(self) -> bool:
        return self._changed_at is not None and self._changed_at == os.fstat(self._fd).st_ctime_ns

    def commit(self) -> None:
        try:
            if self._fsync:
                sync(self._fd)
        except OSError:
            self._roll_back()
            raise
        self.size += self._unsynced

    def _roll_back(self) -> None:
        with suppress(OSError):  # if this fails too, the next resume repairs the tail
            os.ftruncate(self._fd, self.size)

    def require_new(self) -> None:
        """A crash may have left a log that has no events: take it over."""
        if self.size:
            if next(records(self._lines(), self.folder.name), None):
                raise already_exists(self.folder.name)
            self._save(self._lines())
            sync_folders(self.folder, fsync=self._fsync)
            os.ftruncate(self._fd, 0)
            self.size = 0

    def begin(self, data: bytes) -> None:
        """Write the first events, after `require_new`."""
        if data.count(b"\n") > 1:  # a crash must not leave a session with half of its history
            self._swap_in([data])
        else:
            self.append(data)
        self._sync_path()

    def replay(
        self, visit: Callable[[Event], None], fold: Fold | None = None
    ) -> tuple[int, Event | None]:
        """Visit each event. Return the last `seq`, and the report of a repair if one was needed.

        With the `fold` that `visit` adds to, it visits only those that follow the bookmark.
        """
        with open(self._fd, "rb", closefd=False) as file:
            scan = Scan(self.folder, file)
            if fold:
                scan.restore(fold)
                if not scan.checked:
                    discard(self.folder)
            for event in scan.events():
                visit(event)
            if report := self._mend(scan):
                visit(report)
                return report.seq or 0, report
            if fold and scan.should_save(fold):
                scan.save(fold)
        if scan.checked:
            self.checked, self._changed_at = scan.checked, scan.status.st_ctime_ns
        return scan.last_seq, None

    def close(self) -> None:
        fd, self._fd = self._fd, -1  # its number may soon be another log's
        try:
            if self.checked:
                status = os.fstat(fd)
                if (status.st_size, status.st_ctime_ns) == (self.size, self._changed_at):
                    self.checked.stamp(self.folder, status)
        finally:
            os.close(fd)

    def _mend(self, scan: Scan) -> Event | None:
        """Leave the log whole and durable. Return the report of a repair, if it needed one."""
        last_seq, damaged, missing = scan.last_seq, scan.damaged, max(scan.missing, 0)
        if not last_seq:
            raise not_found(self.folder.name)
        if scan.ends_in_settings:  # no later record shows the gap, so the report leaves one
            last_seq += 1
            missing += 1
        if damaged or missing:
            return self._repair(last_seq + 1, damaged, missing)
        # This also syncs what a killed writer left unsynced, before anything is built on it.
        self.append(b"" if os.pread(self._fd, 1, self.size - 1) == b"\n" else b"\n")
        self._sync_path()
        return None

    def _lines(self) -> Iterator[bytes]:
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            yield from lines(file)

    def _pieces(self) -> Iterator[Piece]:
        return pieces(self._lines(), self.folder.name)

    def _save(self, damage: Iterable[bytes]) -> Path:
        saved = self.folder / f"damaged-{time.time_ns()}.bin"
        write_new(saved, damage, fsync=self._fsync)
        return saved

    def _repair(self, seq: int, damaged: int, missing: int) -> Event:
        """Swap in a clean copy that ends with the report, so a crash leaves one or the other."""
        saved = self._save(piece.data for piece in self._pieces() if not piece.seq)
        payload = LogRepaired(dropped_bytes=damaged, saved_as=saved.name, lost_events=missing)
        name = self.folder.name
        report = Event(session_id=name, seq=seq, ts=time.time(), turn_id=None, payload=payload)
        kept = (piece.line for piece in self._pieces() if piece.seq)
        with ExitStack() as undo:
            undo.callback(saved.unlink)
            sync_folders(self.folder, fsync=self._fsync)
            self._swap_in(itertools.chain(kept, [codec.encode(report)]))
            undo.pop_all()
        self._sync_path()
        text = "Repaired a log: %d events are missing, and %d unreadable bytes are in %s"
        logger.warning(text, missing, damaged, saved)
        return report

    def _swap_in(self, chunks: Iterable[bytes]) -> None:
        """Replace the whole log in one step, and keep its lock."""
        draft = self.folder / DRAFT
        draft.unlink(missing_ok=True)
        write_new(draft, chunks, fsync=self._fsync)
        with ExitStack() as undo:
            fd = os.open(draft, os.O_RDWR | os.O_APPEND)
            undo.callback(os.close, fd)
            fcntl.flock(fd, fcntl.LOCK_EX)
            draft.replace(self.folder / NAME)
            undo.pop_all()
        self.close()
        self._fd, self.size = fd, os.fstat(fd).st_size

    def _sync_path(self) -> None:
        """The log is safe only once each folder above it lists the next."""
        sync_folders(self.folder, self.folder.parent, fsync=self._fsync)


def write_new(path: Path, chunks: Iterable[bytes], *, fsync: bool) -> None:
    """Write a file that only its owner reads, or leave none."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(fd, "wb") as file:
            file.writelines(chunks)
            file.flush()
            if fsync:
                sync(fd)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def sync(fd: int) -> None:
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # a second sync could pass for a failed write
                raise
    os.fsync(fd)


def sync_folders(*folders: Path, fsync: bool) -> None:
    if not fsync:
        return
    for folder in folders:
        fd = os.open(folder, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def sync_log(folder: Path, *, fsync: bool) -> None:
    """Make durable what a writer, which may have been killed, has put in a log."""
    sync_folders(folder / NAME, fsync=fsync)


def last_seq(folder: Path) -> int:
    """It reads only the end of the log. 0 if that has no record."""
    with open(folder / NAME, "rb") as file:
        start, length, seq = os.fstat(file.fileno()).st_size, 4_096, 0
        while start and not seq:
            start, length = file.seek(max(0, start - length)), length * 4
            whole = itertools.islice(lines(file), 1 if start else 0, None)
            seq = max((record.seq for record in records(whole, folder.name)), default=0)
        return seq


def fold(
    folder: Path, until: int, holder: JsonlFile | None, stop: threading.Event, *, fsync: bool
) -> Fold:
    """Fold a log from its bookmark, with no lock. It is synced before the bookmark is moved."""
    found = Fold(folder.name)
    with open(folder / NAME, "rb") as file:
        scan = Scan(folder, file, until)
        scan.restore(found, holder.checked if holder else None)
        for event in scan.events():
            if stop.is_set():
                return found
            found.apply(event)
        if until and not scan.last_seq:
            raise not_found(folder.name)
        if scan.should_save(found):
            with suppress(OSError):
                sync_log(folder, fsync=fsync)
                scan.save(found)
    if holder and scan.checked:
        holder.checked = scan.checked
    return found


def records_in(folder: Path) -> Generator[Piece]:
    with open(folder / NAME, "rb") as file:
        yield from records(lines(file), folder.name)


def read(folder: Path, page: Page) -> list[Event]:
    """It finds the page's start by a binary search over the file's bytes."""
    with open(folder / NAME, "rb") as file:

        def records_from(offset: int) -> Iterator[Piece]:
            file.seek(offset)
            return records(itertools.islice(lines(file), 1 if offset else 0, None), page.session_id)

        def is_past(offset: int) -> bool:
            record = next(records_from(offset), None)
            return record is None or record.seq > page.after

        if next(records_from(0), None) is None:  # also checks the format
            raise not_found(page.session_id)
        size = os.fstat(file.fileno()).st_size if page.after else 0
        found: list[Event] = []
        taken = 0
        for record in records_from(bisect.bisect_left(range(size), True, key=is_past)):
            is_beyond = page.until is not None and record.seq > page.until
            if is_beyond or page.is_full(len(found), taken):
                break
            if record.event and record.seq > page.after:
                found.append(record.event)
                taken += len(record.data)
        return found
