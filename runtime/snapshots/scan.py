"""Looks at a whole work folder, stores what is new in it, and compares two such looks.

Git says what is ignored. The walk is our own, since git's index knows no permissions and no empty
folders, and can miss a change within one second.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress

from callboard.snapshots import folder, repository
from callboard.snapshots.folder import Stamp, State, stamp_of
from callboard.snapshots.ignoring import Ignoring
from callboard.snapshots.store import SnapshotError, Store

MAX_FILES = 100_000
MAX_FOLDER_BYTES = 512 * 2**20
MAX_WATCHED = 500  # entries of one folder that is not kept
_TICK = 20_000_000  # nanoseconds that a file system's clock may be behind
_MAX_NAMED = 5  # changes in such a folder

Cache = dict[str, tuple[Stamp, State]]


class Scan:
    """`kept` has the state of each path that can be restored, and `skipped` why others cannot."""

    def __init__(
        self, store: Store, top: str, hidden: Collection[str], earlier: Scan | None = None
    ) -> None:
        """A path is kept or skipped as it was `earlier`, even if a .gitignore has changed."""
        self._store, self._top, self._hidden = store, top, hidden
        self.kept: dict[str, State] = {}
        self.skipped: dict[str, str] = {}
        self.watched: dict[str, tuple[object, str]] = {}  # a sign of change, and what was skipped
        self.cache: Cache = {}
        self._stamps: dict[str, Stamp] = {}
        self._started = time.time_ns()
        store.require_room()
        self._walk(earlier.kept if earlier else (), earlier.skipped if earlier else {})
        self._read(earlier.cache if earlier else store.recall("seen") or {})

    def changes_since(self, earlier: Scan) -> tuple[dict[str, tuple[State, State]], list[str]]:
        """What can be undone, and what cannot, in words."""
        skipped = earlier.skipped | self.skipped
        touched: dict[str, set[str]] = {}
        for path, (_, root) in earlier.watched.items() ^ self.watched.items():
            touched.setdefault(root, set()).add(path)
        notes = {
            path: skipped[root]
            for root, paths in touched.items()
            for path in (paths if len(paths) <= _MAX_NAMED else [f"{root}/"])
        }
        differing = [path for path, state in self.kept.items() if earlier.kept.get(path) != state]
        moved = self._moved_in(differing, earlier, touched)
        changes = {}
        for path in (*differing, *(earlier.kept.keys() - self.kept.keys())):
            if path in moved:
                notes[path] = "moved from a path that is not kept"  # so it is the only copy
            elif not any(each in skipped for each in (path, *folder.parents(path))):
                changes[path] = earlier.kept.get(path), self.kept.get(path)
        return changes, [f"{path} ({reason})" for path, reason in sorted(notes.items())]

    def _moved_in(self, paths: list[str], earlier: Scan, touched: Collection[str]) -> set[str]:
        """Any old file that is new here may come from a large folder that has changed."""
        stamps = {path: self._stamps[path][:3] for path in paths if path in self._stamps}
        gone = earlier.watched.items() - self.watched.items()
        sources = {sign[:3] for _, (sign, _) in gone if isinstance(sign, tuple)}
        if any(f"{root}/" in earlier.watched for root in touched):
            old = {stamp for stamp in stamps.values() if stamp[2] < earlier._started - _TICK}
            sources |= old.difference(stamp[:3] for stamp in earlier._stamps.values())
        return {path for path, stamp in stamps.items() if stamp in sources}

    def _walk(self, were_kept: Collection[str], were_skipped: dict[str, str]) -> None:
        if "." in self._hidden:
            raise SnapshotError("the work folder is one that is hidden from tools")
        waiting, total = [""], 0
        ignoring = Ignoring(self._store, self._top)
        while waiting:
            inner = waiting.pop()
            try:
                entries = self._entries(inner)
            except OSError as error:
                if not inner:
                    raise
                self._skip(inner, str(error.strerror))
                continue
            if inner and ".git" in entries and inner not in were_kept:
                self._skip(inner, "in a nested repository")
                continue
            prefix = f"{inner}/" if inner else ""
            ignored = ignoring.among(inner, entries)
            for name, status in entries.items():
                if (path := prefix + name) in self._hidden:
                    continue
                if name == ".git":
                    self._skip(path, "git's own commits, branches and settings")
                elif path in were_skipped:
                    self._skip(path, were_skipped[path])
                elif name in ignored and path not in were_kept:
                    self._skip(path, "ignored by git")
                elif stat.S_ISDIR(status.st_mode):
                    self.kept[path] = status.st_mode, ""
                    waiting.append(path)
                elif folder.can_be_kept(status):
                    self._stamps[path] = stamp_of(status)
                    total += status.st_size
                else:
                    self._skip(path, "too large, or not a regular file")
            if len(self._stamps) + len(self.kept) > MAX_FILES or total > MAX_FOLDER_BYTES:
                raise SnapshotError(
                    f"the work folder has more than {MAX_FILES:,} files, or "
                    f"{MAX_FOLDER_BYTES // 2**20} MiB, that no .gitignore names"
                )
        ignoring.keep()

    def _entries(self, inner: str, most: int = MAX_FILES + 1) -> dict[str, os.stat_result]:
        found = {}
        with folder.opened(self._top, inner) as fd, os.scandir(fd) as entries:
            for entry in itertools.islice(entries, most):
                try:
                    found[entry.name] = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
        return found

    def _skip(self, path: str, reason: str) -> None:
        """Of a large folder, only the entries nearest to its top are watched, and all as one."""
        self.kept.pop(path, None)
        self.skipped[path] = reason
        signs: dict[str, object] = {}
        waiting = [path]
        for each in itertools.islice(waiting, MAX_WATCHED):  # which grows meanwhile
            with suppress(OSError):
                status = os.lstat(f"{self._top}/{each}")
                if os.path.basename(each) == ".git":
                    signs[each] = repository.state(f"{self._top}/{each}")
                elif not stat.S_ISDIR(status.st_mode):
                    signs[each] = stamp_of(status)
                elif len(waiting) > MAX_WATCHED:
                    signs[each] = status.st_mtime_ns
                else:
                    inside = (f"{each}/{name}" for name in self._entries(each, MAX_WATCHED))
                    waiting += sorted(name for name in inside if name not in self._hidden)
        if len(waiting) > MAX_WATCHED:
            signs = {f"{path}/": hashlib.sha256(ascii((waiting, signs)).encode()).digest()}
        self.watched.update((each, (sign, path)) for each, sign in signs.items())

    def _read(self, known: Cache) -> None:
        unknown = []
        for path, stamp in self._stamps.items():
            if (entry := known.get(path)) and entry[0] == stamp:
                self.cache[path], self.kept[path] = entry, entry[1]
            else:
                unknown.append(path)
        with self._store.adding() as add:
            for inner, paths in itertools.groupby(unknown, lambda path: path.rpartition("/")[0]):
                for path, state, data in self._read_in(inner, list(paths)):
                    self.kept[path] = state
                    add(data)
                    if _has_settled(self._stamps[path], self._started):
                        self.cache[path] = self._stamps[path], state
        effort = sum(1 + self._stamps[path][1] // 2**14 for path in unknown)
        if effort * 100 > len(self._stamps):  # else it is quicker to read those few again
            self._store.remember("seen", self.cache)

    def _read_in(self, inner: str, paths: list[str]) -> Iterator[tuple[str, State, bytes]]:
        with ExitStack() as stack:
            fd = None
            for path in paths:
                try:
                    fd = fd or stack.enter_context(folder.opened(self._top, inner))
                    state, data = folder.read_in(fd, path.rpartition("/")[2])
                except OSError as error:
                    if error.errno not in folder.GONE:
                        self._skip(path, str(error.strerror))
                    continue
                if state:
                    yield path, state, data


def _has_settled(stamp: Stamp, now: int) -> bool:
    """Within one tick of the file system's clock, a second write would leave the same stamp."""
    changed = stamp[3]
    return now - changed > (_TICK if changed % 10**9 else 2 * 10**9)
