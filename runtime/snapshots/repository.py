"""Looks at the user's repository without git, which would follow its configuration."""

from __future__ import annotations

import os
from contextlib import suppress

from callboard.snapshots import folder

_STATE = ("HEAD", "logs/HEAD", "packed-refs", "refs/heads", "refs/tags", "refs/stash", "config")


def own_folder(dot_git: str) -> str:
    """A linked worktree has a file there, which names it."""
    named = _first_line(dot_git).removeprefix("gitdir:").strip()
    return os.path.normpath(os.path.join(os.path.dirname(dot_git), named or dot_git))


def state(dot_git: str) -> str:
    """It changes with a commit, a branch or a setting. Not with the index: a status rewrites it."""
    own = own_folder(dot_git)
    common = os.path.join(own, _first_line(f"{own}/commondir"))
    branch = _first_line(f"{own}/HEAD").removeprefix("ref: ")
    paths = [f"{own}/{name}" for name in _STATE]
    paths += [f"{common}/{name}" for name in (*_STATE[2:], *filter(None, [branch]))]
    return str([folder.stamp_at(path) for path in paths])


def _first_line(path: str) -> str:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return os.fsdecode(file.readline(4096)).strip()
    return ""
