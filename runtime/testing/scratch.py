"""Runs a user's Harness away from its real sessions."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from callboard.api.harness import Harness, arguments_of, host_of
from callboard.messages.errors import invalid_argument

_CONFIGURATION = ("models.json", "auth.json", "rules.json", "mcp.json", "mcp-auth", "skills")


@contextmanager
def scratch_home(real_home: Path) -> Iterator[Path]:
    """A temporary home with the real one's configuration. It is linked, so no key is copied."""
    with tempfile.TemporaryDirectory(prefix="callboard-") as home:
        for name in _CONFIGURATION:
            if (real_home / name).exists():
                Path(home, name).symlink_to(real_home / name)
        yield Path(home)


@contextmanager
def moved(app: Harness, home: Path, **changes: Any) -> Iterator[Harness]:
    """Make the app anew in `home`, on files unless `changes` has a store. Close it in the block.

    It stays the same object, since the user's tools and hooks may refer to it. Afterwards it is as
    it was made, and has not started.
    """
    if host_of(app).is_running:
        raise invalid_argument("Give a Harness that has not started.")
    arguments = arguments_of(app)
    try:
        Harness.__init__(app, **{**arguments, "home_dir": home, "store": None, **changes})
        yield app
    finally:
        Harness.__init__(app, **arguments)
