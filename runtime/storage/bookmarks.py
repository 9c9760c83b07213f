"""A bookmark is the Fold of a log up to some event, saved so that a load reads only what follows.

It is only a cache. It is made from the stored lines and never from a live session, so it holds just
what a full read would find. One that is damaged, or that other code made, is passed over. Each
store checks for itself that its log still begins with those lines.
"""

from __future__ import annotations

import hashlib
import logging
import os
import struct
import sys
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

import msgspec
from attrs import frozen

from callboard import actors, messages
from callboard.actors.ports import Reopen
from callboard.actors.state.fold import Extent, Fold
from callboard.storage import pickling

LONG = 2_000  # events. A shorter log gets no bookmark, and a loaded session's moves this often.
FEW = 100  # events, which a load folds sooner than a bookmark is moved past them

_CHECKSUM = struct.Struct("<I")

logger = logging.getLogger("callboard")


def version_of(*folders: Path) -> bytes:
    """A hash of the code in these. Where that is not in files, it is this process's own."""
    digest = hashlib.sha256(f"{sys.version_info[:2]}{sys.byteorder}{msgspec.__version__}".encode())
    for folder in folders:
        sources = sorted(folder.rglob("[!.]*.py"))
        for code in map(Path.read_bytes, sources) if sources else [os.urandom(16)]:
            digest.update(code)
    return digest.digest()[:16]


# A fold can import nothing else. It is taken now, since an upgrade may replace the files later.
VERSION = version_of(*(Path(at).parent for at in (actors.__file__, messages.__file__, __file__)))
HEAD_BYTES = len(VERSION) + _CHECKSUM.size


class KeepsBookmarks(ABC):
    """A built-in store. Its `open` also takes a Refold."""

    @abstractmethod
    async def fold(self, session_id: str, until: int, *, is_durable: bool = False) -> Fold:
        """Fold a log from its bookmark, and move that if it is worth it. It takes no lock.

        `is_durable` says that the log is known to be, as far as `until`.
        """


@frozen(kw_only=True)
class Refold(Reopen):
    """`visit` applies each event to `fold`. So a store may restore that, and visit the rest."""

    fold: Fold


def is_worth_moving(bookmarked: Extent, now: Extent, least: int) -> bool:
    """Whether it would save a load `least` events, beyond the work of saving the messages again.

    A message that a compaction has dropped costs a load about as much as an event does.
    """
    saved = now.seq - bookmarked.seq + max(bookmarked.messages - now.messages, 0)
    return now.seq >= LONG and saved >= least + now.messages // 2


def is_due(fold: Fold) -> bool:
    return is_worth_moving(fold.bookmarked, fold.extent, FEW)


def pack(fold: Fold) -> bytes | None:
    """None if it cannot be saved, as when a log that was edited has values nested too deep."""
    fold.bookmarked = fold.extent
    try:
        body = pickling.dumps(fold)
    except Exception as error:
        logger.debug("Cannot make a bookmark of session %s: %r", fold.session_id, error)
        return None
    return VERSION + _CHECKSUM.pack(zlib.crc32(body)) + body


def restore(fold: Fold, data: bytes) -> bool:
    """Give a new Fold what the bookmark has. If that cannot be used, return False."""
    if data[:HEAD_BYTES] != VERSION + _CHECKSUM.pack(zlib.crc32(memoryview(data)[HEAD_BYTES:])):
        return False
    try:
        saved = pickling.loads(data[HEAD_BYTES:])
    except Exception as error:
        logger.debug("Cannot use the bookmark of session %s: %r", fold.session_id, error)
        return False
    if not isinstance(saved, Fold) or saved.session_id != fold.session_id:
        return False
    vars(fold).update(vars(saved), skipped=saved.last_seq)
    return True
