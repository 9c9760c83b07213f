"""The files that a command names, in the forms that deny and ask rules match. It blocks."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from callboard.rules import paths
from callboard.rules.shell import Reach

_MAX_FOLDERS = 8  # that `cd` leads to
_MAX_GLOBS = 20
_MAX_MATCHES = 1_000  # of one glob


def read_by(reach: Reach, start: Path) -> Iterator[str]:
    names = {word for words in reach.commands for word in words[1:] if word}
    names |= {name.partition("=")[2] for name in names if "=" in name[:-1]} | {*reach.read}
    for folder in _folders(reach, start):
        matches = (
            name
            for pattern in reach.globs[:_MAX_GLOBS]
            for name in islice(
                glob.iglob(os.path.expanduser(pattern), root_dir=folder), _MAX_MATCHES
            )
        )
        for name in {*names, *matches}:
            yield from paths.forms(folder, name)


def written_by(reach: Reach, start: Path) -> Iterator[str]:
    for folder in _folders(reach, start):
        for name in {*reach.written}:
            yield from paths.forms(folder, name)


def _folders(reach: Reach, start: Path) -> list[Path]:
    """Each that the command may be in."""
    folders = [start]
    for program, *rest in reach.commands:
        if program in ("cd", "pushd") and rest and rest[-1] and len(folders) <= _MAX_FOLDERS:
            folders.append(Path(paths.forms(folders[-1], rest[-1])[0]))
    return folders
