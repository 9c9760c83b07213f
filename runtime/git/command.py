"""Runs git so that it starts no program that a config file or the host's environment names."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from callboard.messages.errors import CallboardError, describe
from callboard.snapshots.store import SYSTEM_PATH, find_git

_VARIABLES = {
    "PATH": SYSTEM_PATH,
    "LC_ALL": "C",
    "GIT_ALLOW_PROTOCOL": "",  # no transport, so no ssh, remote helper or credential helper
    "GIT_EDITOR": ":",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_TERMINAL_PROMPT": "0",
}
# Git before 2.31 would ignore the settings below. It refuses the second option instead.
_OPTIONS = "--no-pager", "--config-env=core.editor=GIT_EDITOR"
_SWITCHED_OFF = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "",
    "core.alternateRefsCommand": "true",
    "commit.gpgSign": "false",
    "tag.gpgSign": "false",
    "log.showSignature": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "submodule.recurse": "false",
    "diff.ignoreSubmodules": "dirty",  # a look inside one would follow that one's config
}
# Settings with a name of the user's choosing in the middle. Only a listing finds them.
_DRIVERS = (
    r"^(filter\..*\.(clean|smudge|process|required)|diff\.(external|.*\.(command|textconv))"
    r"|merge\..*\.driver|hook\..*\.(command|event))$"
)


def run_git(
    arguments: Sequence[str | Path],
    folder: Path,
    *,
    env: Mapping[str, str] | None = None,
    stdin: bytes = b"",
    timeout: float = 60.0,
    ok: Container[int] = (0,),
) -> bytes:
    """Run git in `folder` and return its output. This blocks.

    `ok` holds the exit codes that are no failure. Give `diff` the options
    `--no-ext-diff --no-textconv`, or it fails where the config names such a program.

    Raises `git.unavailable` without git, and `git.failed` if it fails or takes too long.
    """
    if not (program := find_git(str(folder).removesuffix("/.git"))):
        raise CallboardError("git.unavailable", "git is not installed, or is not on the PATH.")
    variables = {
        name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ
    }
    variables |= {**_VARIABLES, **(env or {})}
    settings = dict(_SWITCHED_OFF)

    def run(words: Sequence[str | Path], data: bytes, codes: Container[int]) -> bytes:
        for n, (key, value) in enumerate(settings.items()):
            variables.update({f"GIT_CONFIG_KEY_{n}": key, f"GIT_CONFIG_VALUE_{n}": value})
        try:
            done = subprocess.run(
                [program, *_OPTIONS, *words],
                cwd=folder,
                env={**variables, "GIT_CONFIG_COUNT": str(len(settings))},
                input=data,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            why = f"it took more than {timeout:g} seconds"
        except OSError as error:
            why = describe(error)
        else:
            if done.returncode in codes:
                return done.stdout
            said = " ".join(done.stderr.decode(errors="replace").split())[:500]
            why = said or f"exit code {done.returncode}"
        raise CallboardError("git.failed", f"git {arguments[0]} failed in {folder}: {why}")

    named = run(["config", "-z", "--name-only", "--get-regexp", _DRIVERS], b"", (0, 1))
    settings |= dict.fromkeys(os.fsdecode(named).split("\0")[:-1], "")
    return run(arguments, stdin, ok)
