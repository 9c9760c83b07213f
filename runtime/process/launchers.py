"""The Protocol through which a host confines or redirects commands."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from attrs import field, frozen

from callboard.actors.faults import reported
from callboard.messages.commands import Command
from callboard.messages.errors import CallboardError, ToolError

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
# A variable such as LD_PRELOAD would act on the programs that run before the confinement does. So
# a command's variables travel inside one other, which unlike an argument `ps` does not show.
CARRIER = "CALLBOARD_ENV"
_UNPACK = f'eval "${CARRIER}" && unset {CARRIER} && exec "$@"'
_EXPORTABLE = re.compile(r"(?!(E?UID|PPID|SHELLOPTS|BASH\w+)$)[A-Za-z_]\w*", re.ASCII)


@frozen
class Mount:
    """What a command is to find at `path`: the host's `source`, or with None an empty folder."""

    path: Path
    source: Path | None
    is_writable: bool = field(kw_only=True)


class SandboxedWorktree(Protocol):
    """A git worktree, as a sandbox needs it."""

    @property
    def folder(self) -> Path: ...

    def mounts(self) -> Sequence[Mount]: ...

    def before_command(self) -> None:
        """This blocks."""

    def sync(self) -> None:
        """Bring a command's commits to the repository. This blocks."""


@frozen(kw_only=True)
class Launch:
    """One command that is about to start."""

    argv: Sequence[str]  # it sets `env` itself, wherever it inherits the environment
    cwd: Path
    env: Mapping[str, str] = field(repr=False)
    tty: bool
    work_dir: Path
    home_dir: Path  # Callboard's own, which holds keys and every session's log
    for_tenant: bool = False  # then it must not see other tenants' work folders
    mounts: Sequence[Mount] = ()  # what it needs to commit in its worktree, if it has one


class Launcher(Protocol):
    """Decides how each command starts: in a sandbox, in a container, or not at all."""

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
class NoSandbox:
    """Runs commands with all the host's rights, also those of a server's tenants.

    Any tenant can then read the host's keys and every other tenant's logs and files.
    """

    def wrap(self, launch: Launch, /) -> Sequence[str]:
        """Return the command as it is."""
        return launch.argv


@frozen
class Confinement:
    """One session's folders, and its launcher if it has one."""

    launcher: Launcher | None
    work_dir: Path
    home_dir: Path
    for_tenant: bool = False
    worktree: SandboxedWorktree | None = None

    def wrap(self, argv: Sequence[str], command: Command) -> list[str] | None:
        """None if the command is to start as it is."""
        if self.launcher is None and self.for_tenant:
            raise unavailable(
                "A tenant's commands run only in a sandbox, and the host has set up none. "
                "It can pass launcher=Bubblewrap(), or NoSandbox() to do without."
            )
        if self.launcher is None:
            return None
        launch = Launch(
            argv=("/bin/sh", "-c", _UNPACK, "sh", *argv),
            cwd=command.cwd,
            env=dict(command.env),
            tty=command.tty,
            work_dir=self.work_dir,
            home_dir=self.home_dir,
            for_tenant=self.for_tenant,
            mounts=self.worktree.mounts() if self.worktree else (),
        )
        try:
            wrapped = self.launcher.wrap(launch)
            if isinstance(wrapped, str) or not wrapped:
                raise unavailable(
                    "The launcher must return a program and its arguments, as a list."
                )
            return [os.fspath(word) for word in wrapped]
        except CallboardError:
            raise
        except ToolError as refusal:
            raise CallboardError("process.not_started", str(refusal)) from None
        except Exception as error:
            text = reported("The command did not start: its launcher", error)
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


def unavailable(message: str) -> CallboardError:
    return CallboardError("sandbox.unavailable", message)


def confines(launcher: Launcher | None) -> bool:
    return not isinstance(launcher, NoSandbox | None)
