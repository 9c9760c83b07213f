"""Looks at a whole work folder, stores what is new in it, and compares two such looks.

Git says what is ignored. The walk is our own, since git's index knows no permissions and no empty
folders, and can miss a change within one second.
"""

from __future__ import annotations

import hashlib
import itertools
import marshal
import os
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from callboard.snapshots import folder
from callboard.snapshots.folder import State
from callboard.snapshots.store import SnapshotError, Store

MAX_FILES = 100_000
MAX_FOLDER_BYTES = 512 * 2**20
MAX_WATCHED = 500  # entries of one folder that is not kept
_MAX_NAMED = 5  # changes in such a folder
_GIT_STATE = ("HEAD", "logs/HEAD", "packed-refs", "refs/heads", "refs/tags", "refs/stash", "config")
_STATUS = ("status", "--porcelain", "-z", "--ignored=matching", "--untracked-files=normal")

Stamp = tuple[int, int, int, int]  # the inode, size, mtime and ctime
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
        started = time.time_ns()
        store.require_room()
        self._walk(earlier.kept if earlier else (), earlier.skipped if earlier else {})
        self._read(earlier.cache if earlier else self._load_cache(), started)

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
        gone = (sign for path, (sign, _) in earlier.watched.items() if path not in self.watched)
        moved = {sign[:3] for sign in gone if isinstance(sign, tuple)}
        changes = {}
        differing = [path for path, state in self.kept.items() if earlier.kept.get(path) != state]
        for path in (*differing, *(earlier.kept.keys() - self.kept.keys())):
            if path not in earlier.kept and self._stamps.get(path, ())[:3] in moved:
                notes[path] = "moved from a path that is not kept"  # so it is the only copy
            elif not any(each in skipped for each in (path, *folder.parents(path))):
                changes[path] = earlier.kept.get(path), self.kept.get(path)
        return changes, [f"{path} ({reason})" for path, reason in sorted(notes.items())]

    @cached_property
    def _ignored(self) -> set[str]:
        """The rules of a repository around the folder count, unless they ignore all of it."""
        root = self._top
        while root != "/" and not os.path.lexists(f"{root}/.git"):
            root = os.path.dirname(root)
        if root not in ("/", self._top):
            inner = os.path.relpath(self._top, root) + "/"
            found = self._ignored_in(root, inner)
            if not any(inner.startswith(f"{path}/") for path in found):
                return {path.removeprefix(inner) for path in found}
        return set(self._ignored_in(self._top, "."))

    def _ignored_in(self, root: str, inner: str) -> list[str]:
        exclude = f"{root}/.git/info/exclude"
        is_there = os.path.isfile(exclude) and os.path.realpath(exclude) == exclude
        options = ["-c", f"core.excludesFile={exclude}"] if is_there else []
        found = self._store.git(*options, "--work-tree=.", *_STATUS, "--", inner, cwd=root)
        return [row[3:].rstrip("/") for row in os.fsdecode(found).split("\0") if row[:2] == "!!"]

    def _walk(self, were_kept: Collection[str], were_skipped: dict[str, str]) -> None:
        if "." in self._hidden:
            raise SnapshotError("the work folder is one that is hidden from tools")
        waiting, total = [""], 0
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
            for name, status in entries.items():
                if (path := prefix + name) in self._hidden:
                    continue
                if name == ".git":
                    self._skip(path, "git's own commits, branches and settings")
                elif path in were_skipped:
                    self._skip(path, were_skipped[path])
                elif path not in were_kept and path in self._ignored:
                    self._skip(path, "ignored by git")
                elif stat.S_ISDIR(status.st_mode):
                    self.kept[path] = status.st_mode, ""
                    waiting.append(path)
                elif folder.can_be_kept(status):
                    self._stamps[path] = _stamp(status)
                    total += status.st_size
                else:
                    self._skip(path, "too large, or not a regular file")
            if len(self._stamps) + len(self.kept) > MAX_FILES or total > MAX_FOLDER_BYTES:
                raise SnapshotError(
                    f"the work folder has more than {MAX_FILES:,} files, or "
                    f"{MAX_FOLDER_BYTES // 2**20} MiB, that no .gitignore names"
                )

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
                    signs[each] = _git_state(f"{self._top}/{each}")
                elif not stat.S_ISDIR(status.st_mode):
                    signs[each] = _stamp(status)
                elif len(waiting) > MAX_WATCHED:
                    signs[each] = status.st_mtime_ns
                else:
                    inside = (f"{each}/{name}" for name in self._entries(each, MAX_WATCHED))
                    waiting += sorted(name for name in inside if name not in self._hidden)
        if len(waiting) > MAX_WATCHED:
            signs = {f"{path}/": hashlib.sha256(ascii((waiting, signs)).encode()).digest()}
        self.watched.update((each, (sign, path)) for each, sign in signs.items())

    def _read(self, known: Cache, started: int) -> None:
        unknown = []
        for path, stamp in self._stamps.items():
            if (entry := known.get(path)) and entry[0] == stamp:
                self.cache[path], self.kept[path] = entry, entry[1]
            else:
                unknown.append(path)
        with self._store.adding() as add:
            for path in unknown:
                try:
                    state, data = folder.read(self._top, path)
                except OSError as error:
                    self._skip(path, str(error.strerror))
                    continue
                if state:
                    self.kept[path] = state
                    add(data)
                    if _has_settled(self._stamps[path], started):
                        self.cache[path] = self._stamps[path], state
        if unknown:
            self._save_cache()

    def _load_cache(self) -> Cache:
        with (
            suppress(OSError, EOFError, ValueError),
            open(f"{self._store.path}/seen", "rb") as file,
        ):
            cache: Cache = marshal.loads(file.read())
            return cache
        return {}

    def _save_cache(self) -> None:
        with open(f"{self._store.path}/seen.new", "wb") as file:
            file.write(marshal.dumps(self.cache))
        os.replace(file.name, f"{self._store.path}/seen")


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _has_settled(stamp: Stamp, now: int) -> bool:
    """Within one tick of the file system's clock, a second write would leave the same stamp."""
    changed = stamp[3]
    return now - changed > (20_000_000 if changed % 10**9 else 2 * 10**9)


def _git_state(path: str) -> str:
    """It leaves out the index, which `git status` rewrites. A linked worktree has a file here."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            named = os.fsdecode(file.readline(4096)).removeprefix("gitdir:").strip()
        path = os.path.join(os.path.dirname(path), named)
    stamps = []
    for name in _GIT_STATE:
        with suppress(OSError, ValueError):
            stamps.append(_stamp(os.lstat(f"{path}/{name}")))
    return str(stamps)
