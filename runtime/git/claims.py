"""A locked file beside each worktree that no log names yet. An unlocked one tells of a kill."""

from __future__ import annotations

import fcntl
import json
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from callboard.git.checkout import locked

SUFFIX = ".making"


class Claim:
    """Take one only under the lock of the folder that it is in. All of it blocks."""

    def __init__(self) -> None:
        self._file: IO[str] | None = None
        self.facts: dict[str, Any] = {}

    def take(self, path: Path, mode: str) -> None:
        self._file = path.open(mode, encoding="ascii")
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not path.exists():  # its maker has just settled it
            raise FileNotFoundError(path)
        for line in self._file:
            with suppress(ValueError):  # a crash has cut it
                self.facts |= json.loads(line)

    def note(self, **facts: object) -> None:
        assert self._file
        print(json.dumps(facts), file=self._file, flush=True)

    def settle(self) -> None:
        """The worktree has a session, or is gone."""
        if self._file:
            Path(self._file.name).unlink(missing_ok=True)

    def close(self) -> None:
        if self._file:
            self._file.close()


def abandoned(parent: Path) -> list[Claim]:
    found = []
    for path in parent.glob(f"*{SUFFIX}"):
        claim = Claim()
        try:
            with locked(parent):
                claim.take(path, "r")
        except OSError:
            claim.close()
        else:
            found.append(claim)
    return found
