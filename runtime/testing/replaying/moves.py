"""The temporary folder in which a replay works, and how paths to the real one lead there."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attrs import astuple, evolve

from callboard.messages import codec
from callboard.messages.events import Event
from callboard.messages.json_safe import from_json, to_json
from callboard.rules.policy import Policy
from callboard.rules.rule import Rules
from callboard.storage.records import events_in


class Move:
    """From the folders that these logs worked in, and `source`, to `folder`."""

    def __init__(self, logs: Iterable[Sequence[Event]], source: Path | None, folder: Path) -> None:
        self.folder = folder
        olds = {Path(old) for log in logs for event in log for old in _folders_in(event)}
        olds = {old for old in olds if old.is_absolute() and old.name}
        if source and not any(map(source.is_relative_to, olds)):
            olds.add(source)
        names = {name for old in (*olds, folder) for name in _spellings(old)}  # so it moves once
        any_old = "|".join(re.escape(_in_json(n)) for n in sorted(names, key=len, reverse=True))
        self._old = re.compile(rf"(?:(?<![\w.-])|(?<=\\[nrt]))(?:{any_old})(?![\w-]|\.\w)")

    def log(self, log: Sequence[Event]) -> list[Event]:
        return events_in(log[0].session_id, (self._json(codec.encode(event)) for event in log))

    def text(self, text: str) -> str:
        moved: str = from_json(self._json(to_json(text)))
        return moved

    def policy(self, policy: Policy) -> Policy:
        """So a rule that names the real folder binds the calls that did."""
        rules = Rules(*([*map(self.text, kind)] for kind in astuple(policy.rules, recurse=False)))
        bounds = (evolve(b, allow=tuple(map(self.text, b.allow))) for b in policy.bounds)
        return evolve(policy, rules=rules, bounds=tuple(bounds))

    def _json(self, data: bytes) -> bytes:
        return self._old.sub(lambda _: _in_json(str(self.folder)), data.decode()).encode()


def _in_json(text: str) -> str:
    return to_json(text).decode()[1:-1]


def _folders_in(event: Event) -> Iterator[str]:
    if hasattr(event.payload, "work_dir"):
        yield event.payload.work_dir
    if worktree := getattr(event.payload, "worktree", None):
        yield worktree.origin


def _spellings(folder: Path) -> Iterator[str]:
    yield str(folder)
    if (home := Path.home().resolve()) in folder.parents:
        starts = "~", "$HOME", "${HOME}", '"$HOME"', Path.home()
        yield from (f"{start}/{folder.relative_to(home)}" for start in starts)


def copy_folder(source: Path, target: Path) -> None:
    """Nothing in the copy leads back to the source, or to its git repository. This blocks."""
    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    for folder, folders, files in os.walk(target):
        for link in filter(Path.is_symlink, (Path(folder, name) for name in (*folders, *files))):
            leads_to = (source / link.relative_to(target)).resolve()
            link.unlink()
            is_inside = leads_to.is_relative_to(source)
            link.symlink_to(target / leads_to.relative_to(source) if is_inside else leads_to)
        if (pointer := Path(folder, ".git")).is_file():  # as a worktree or a submodule has
            git_dir = os.fsdecode(pointer.read_bytes()).removeprefix("gitdir:").strip()
            if not Path(folder, git_dir).resolve().is_relative_to(target):
                pointer.unlink()
