"""The Protocol through which a host confines or redirects commands."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from attrs import frozen

from callboard.messages.commands import Command
from callboard.messages.errors import CallboardError, describe


@frozen(kw_only=True)
class Launch:
    """One command that is about to start."""

    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    tty: bool
    work_dir: Path
    home_dir: Path | None  # Callboard's own, which holds keys and every session's log


class Launcher(Protocol):
    def wrap(self, launch: Launch, /) -> Sequence[str]:
        """Return the program to start in its place, or raise to refuse. This must not block."""


class Missing:
    """Stands for the launcher that a session had, and was not given again."""

    def wrap(self, launch: Launch, /) -> Sequence[str]:
        text = "This session ran its commands through a launcher. Pass it `launcher` again."
        raise CallboardError("sandbox.unavailable", text)


@frozen
class Confinement:
    """A launcher, with the folders of one session."""

    launcher: Launcher
    work_dir: Path
    home_dir: Path | None

    def wrap(self, argv: Sequence[str], command: Command) -> list[str]:
        launch = Launch(
            argv=tuple(argv),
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
