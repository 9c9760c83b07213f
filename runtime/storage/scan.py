"""One pass over a log file, from its bookmark if that fits. All of it blocks.

The bookmark's file begins with the size and the checksum of the part of the log that it stands
for. To check those reads that part, which is far quicker than to fold it. Even that is spared while
the bookmark has a *stamp*: a time of modification that follows from the log's time of change.
Whoever has made the check stamps it, and so does a holder that alone has written since. Any other
write to the log, or a copy of it, gives the log another time of change.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from callboard.actors.state.fold import Fold
from callboard.messages.codec import MAX_SEQ
from callboard.messages.events import Event, LogRepaired
from callboard.storage import bookmarks
from callboard.storage.records import CHUNK, holds_settings, lines, pieces

NAME = "bookmark"
DRAFT = f".{NAME}.tmp"
_PLACE = struct.Struct("<QQQI")  # the bookmark's size; and the log's `seq`, size and checksum
_HEAD_BYTES = _PLACE.size + 4  # with its own checksum


class Checked(NamedTuple):
    """The bookmark that begins so was found to fit the log with this inode."""

    inode: int
    head: bytes

    def stamp(self, folder: Path, log: os.stat_result) -> None:
        with suppress(OSError), open(folder / NAME, "rb") as file:
            if self == (log.st_ino, file.read(len(self.head))):
                os.utime(file.fileno(), ns=(log.st_ctime_ns, _stamp_for(log)))


class Scan:
    def __init__(self, folder: Path, log: BinaryIO, until: int = MAX_SEQ) -> None:
        self._folder, self._log, self._until = folder, log, until
        self.status = os.fstat(log.fileno())  # before anything is read, as a stamp must be
        self._size = self._checksum = 0  # of the log so far
        self._is_whole = True  # it has been read up to the end of a line, and no further
        self._is_stampable = True
        self._has_later = False  # its bookmark is past `until`
        self.checked: Checked | None = None
        self.last_seq = self.damaged = self.missing = 0
        self.ends_in_settings = False

    def restore(self, fold: Fold, held: Checked | None = None) -> None:
        """Begin at the bookmark, if there is one that fits. `held` is from the log's holder."""
        with suppress(OSError), open(self._folder / NAME, "rb") as file:
            head, status = file.read(_HEAD_BYTES + bookmarks.HEAD_BYTES), os.fstat(file.fileno())
            place = head[: _PLACE.size]
            if not head.startswith(_sealed(place) + bookmarks.VERSION):
                return
            length, seq, size, checksum = _PLACE.unpack(place)
            if length != status.st_size or size > self.status.st_size:
                return
            if seq > self._until:
                self._has_later = True
                return
            checked = Checked(self.status.st_ino, head)
            if status.st_mtime_ns == _stamp_for(self.status):
                pass
            elif checked == held:
                self._is_stampable = False
            elif self._checksum_of(size) == checksum:
                checked.stamp(self._folder, self.status)
            else:
                return
            file.seek(_HEAD_BYTES)
            if bookmarks.restore(fold, file.read()):
                self.checked, self.last_seq = checked, seq
                self._size, self._checksum = size, checksum

    def events(self) -> Iterator[Event]:
        """Those that follow. It counts the bytes that are damaged and the records that are lost."""
        if self.last_seq == self._until:
            return
        for piece in pieces(self._lines(), self._folder.name, after=self.last_seq):
            if not piece.seq:
                self.damaged += len(piece.data)
                self.ends_in_settings |= holds_settings(piece.data)
                continue
            if piece.seq > self._until:
                self._is_whole = False
                return
            is_after_gap = piece.seq > self.last_seq + 1  # so the next record has been read too
            self.ends_in_settings = False
            self.missing += piece.seq - self.last_seq - 1
            self.last_seq = piece.seq
            if event := piece.event:
                yield event
                if isinstance(event.payload, LogRepaired):
                    self.missing -= event.payload.lost_events
            if piece.seq == self._until:
                self._is_whole &= piece.data.endswith(b"\n") and not is_after_gap
                return

    def should_save(self, fold: Fold) -> bool:
        """A bookmark must not hide damage from the load that is to repair it."""
        is_sound = self._is_whole and not (self.damaged or self.missing)
        return is_sound and not self._has_later and bookmarks.is_due(fold)

    def save(self, fold: Fold) -> None:
        """What was read must be durable by now. The bookmark need not be, so it is not synced."""
        if (data := bookmarks.pack(fold)) is None:
            return
        draft = self._folder / DRAFT
        place = _PLACE.pack(_HEAD_BYTES + len(data), self.last_seq, self._size, self._checksum)
        head, mode = _sealed(place), self.status.st_mode & 0o666
        with suppress(OSError):
            if not os.fstat(self._log.fileno()).st_nlink:  # its session has been deleted
                return
            draft.unlink(missing_ok=True)
            try:
                with open(draft, "xb", opener=lambda at, flags: os.open(at, flags, mode)) as file:
                    file.writelines((head, data))
                draft.replace(self._folder / NAME)
            finally:
                draft.unlink(missing_ok=True)
            self.checked = Checked(self.status.st_ino, head + data[: bookmarks.HEAD_BYTES])
            if self._is_stampable:
                self.checked.stamp(self._folder, self.status)

    def _lines(self) -> Iterator[bytes]:
        self._log.seek(self._size)
        for line in lines(self._log):
            self._size += len(line)
            self._checksum = zlib.crc32(line, self._checksum)
            self._is_whole = line.endswith(b"\n")
            yield line

    def _checksum_of(self, size: int) -> int:
        checksum = self._log.seek(0)
        while chunk := self._log.read(min(size, CHUNK)):
            checksum, size = zlib.crc32(chunk, checksum), size - len(chunk)
        return checksum


def discard(folder: Path) -> None:
    """A bookmark that does not fit may have text that was taken out of the log."""
    for name in (NAME, DRAFT):
        with suppress(OSError):
            os.unlink(folder / name)


def _stamp_for(log: os.stat_result) -> int:
    """Files that change together get the very same time, so this is earlier, by the log's inode."""
    return log.st_ctime_ns - (1 + log.st_ino % 86_400) * 10**9


def _sealed(place: bytes) -> bytes:
    return place + zlib.crc32(place).to_bytes(4)
