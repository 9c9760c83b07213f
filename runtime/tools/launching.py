"""The Protocol through which a host confines or redirects commands."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from attrs import field, frozen

from callboard.messages.commands import Command
from callboard.messages.errors import CallboardError, describe

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# A variable such as LD_PRELOAD would act on the programs that run before the confinement does. So
# a command's variables travel inside one other, which unlike an argument `ps` does not show.
CARRIER = "CALLBOARD_ENV"
_UNPACK = f'eval "${CARRIER}" && unset {CARRIER} && exec "$@"'
_EXPORTABLE = re.compile(r"(?!(E?UID|PPID|SHELLOPTS|BASH\w+)$)[A-Za-z_]\w*", re.ASCII)


@frozen(kw_only=True)
class Launch:
    """One command that is about to start."""

    argv: Sequence[str]  # it sets `env` itself, wherever it inherits the environment
    cwd: Path
    env: Mapping[str, str] = field(repr=False)
    tty: bool
    work_dir: Path
    home_dir: Path  # Callboard's own, which holds keys and every session's log


class Launcher(Protocol):
    def wrap(self, launch: Launch, /) -> Sequence[str]:
        """Return the program to start in its place, or raise to refuse. This must not block."""


class Missing:
    """Stands for the launcher that a session had, and was not given again."""

    def wrap(self, launch: Launch, /) -> Sequence[str]:
        raise unavailable(
            "This session ran its commands through a launcher, and was loaded without one. "
            "Pass it `launcher` again, or supply that in `configure`."
        )


@frozen
class Confinement:
    """A launcher, with the folders of one session."""

    launcher: Launcher
    work_dir: Path
    home_dir: Path

    @property
    def hidden(self) -> list[Path]:
        """What the file tools must keep out of. This blocks."""
        more = getattr(self.launcher, "hide", ())
        return [Path(path).resolve() for path in (*private_paths(self.home_dir), *more)]

    def wrap(self, argv: Sequence[str], command: Command) -> list[str]:
        launch = Launch(
            argv=("/bin/sh", "-c", _UNPACK, "sh", *argv),
            cwd=command.cwd,
            env=dict(command.env),
            tty=command.tty,
            work_dir=self.work_dir,
            home_dir=self.home_dir,
        )
        try:
            wrapped = self.launcher.wrap(launch)
            if isinstance(wrapped, str) or not wrapped:
                raise TypeError("wrap must return a program and its arguments, as a list")
            return [os.fspath(word) for word in wrapped]
        except CallboardError:
            raise
        except Exception as error:
            text = f"cannot start: the launcher raised {describe(error)}"
            raise CallboardError("process.not_started", text) from error


def outer_environment(env: Mapping[str, str]) -> dict[str, str]:
    """What a launcher's program starts with, for a command that is to get `env`."""
    steps = []
    for name, value in env.items():
        if not name or "=" in name:
            raise ValueError("illegal environment variable name")
        word = shlex.quote(f"{name}={value}")
        odd = not _EXPORTABLE.fullmatch(name)
        steps.append(f'set -- /usr/bin/env -- {word} "$@"' if odd else f"export {word}")
    return {"PATH": SYSTEM_PATH, "HOME": os.path.expanduser("~"), CARRIER: "\n".join(steps)}


def private_paths(home: Path) -> list[Path]:
    """The home, and those of its entries that are links to somewhere else. Skills are no secret."""
    entries = home.iterdir() if home.is_dir() else ()
    return [home, *(path for path in entries if path.is_symlink() and path.name != "skills")]


def unavailable(message: str) -> CallboardError:
    return CallboardError("sandbox.unavailable", message)
