"""Asks git what it ignores in a work folder. Git walks the whole folder, so its answer is kept."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress

from callboard.snapshots import folder, repository
from callboard.snapshots.folder import Stamp
from callboard.snapshots.store import SnapshotError, Store

_STATUS = ("status", "--porcelain", "-z", "--ignored=matching", "--untracked-files=normal")
_TRACKED = ("ls-files", "-z", "--cached", "--ignored", "--exclude-standard")


class Ignoring:
    """An answer holds for each folder that has the same names, while no file of rules changes."""

    def __init__(self, store: Store, top: str) -> None:
        self._store, self._top = store, top
        self._is_fresh = False
        self._names: dict[str, str] = {}  # those in each folder
        self._rules: dict[str, Stamp | None] = {}
        self._ignored: set[str] = set()
        self._tracked: set[str] = set()  # although they match, with their folders
        self._root = top
        while self._root != "/" and not os.path.lexists(f"{self._root}/.git"):
            self._root = os.path.dirname(self._root)
        self._index = f"{repository.own_folder(f'{self._root}/.git')}/index"
        for path in (self._index, f"{self._root}/.git/info/exclude"):
            self._rules[path] = folder.stamp_at(path)
        for above in (*folder.parents(top), ""):
            self._rules[f"{above}/.gitignore"] = folder.stamp_at(f"{above}/.gitignore")
        self._answered: dict[str, str] = {}
        if kept := store.recall("ignored"):
            rules, names, self._ignored, self._tracked = kept
            is_same = all(folder.stamp_at(path) == stamp for path, stamp in rules.items())
            if is_same and self._rules.keys() <= rules.keys():
                self._answered = names

    def among(self, inner: str, names: Collection[str]) -> Collection[str]:
        """Those that are ignored, of all the names in a folder."""
        self._names[inner] = "/".join(names)
        prefix = f"{inner}/" if inner else ""
        if ".gitignore" in names:
            path = f"{self._top}/{prefix}.gitignore"
            self._rules[path] = folder.stamp_at(path)
        if not self._is_fresh and self._answered.get(inner) != self._names[inner]:
            self._ask()
        paths = {prefix + name for name in names}
        if self._ignored.isdisjoint((inner, *folder.parents(inner))):
            paths &= self._ignored
        return {path.removeprefix(prefix) for path in paths - self._tracked}

    def keep(self) -> None:
        if self._is_fresh:
            self._store.remember(
                "ignored", (self._rules, self._names, self._ignored, self._tracked)
            )

    def _ask(self) -> None:
        """The rules of a repository around the folder count, unless they ignore all of it."""
        self._is_fresh = True
        if self._root not in ("/", self._top):
            inner = os.path.relpath(self._top, self._root) + "/"
            self._ask_in(self._root, inner)
            if not any(inner.startswith(f"{path}/") for path in self._ignored):
                self._ignored = {path.removeprefix(inner) for path in self._ignored}
                self._tracked = {k[len(inner) :] for k in self._tracked if k.startswith(inner)}
                return
        self._ask_in(self._top, ".")

    def _ask_in(self, root: str, inner: str) -> None:
        exclude = f"{root}/.git/info/exclude"
        options = ["-c", f"core.excludesFile={exclude}"] if _is_plain_file(exclude) else []

        def rows(*command: str, index: str | None = None) -> list[str]:
            words = *options, "--work-tree=.", *command, "--", inner
            return os.fsdecode(self._store.git(*words, cwd=root, index=index)).split("\0")[:-1]

        self._ignored = {row[3:].rstrip("/") for row in rows(*_STATUS) if row[:2] == "!!"}
        self._tracked = set()
        if self._ignored and root == self._root and _is_plain_file(self._index):
            with suppress(SnapshotError):  # an index that cannot be read without its repository
                for path in rows(*_TRACKED, index=self._index):
                    self._tracked.update((path, *folder.parents(path)))


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path
