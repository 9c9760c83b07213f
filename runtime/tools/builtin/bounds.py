"""Where a session's file tools may go. All of it blocks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from callboard.messages.errors import ToolError
from callboard.process.secret_files import credentials, private_paths
from callboard.tools.context import Workspace


class Bounds:
    """Of the roots and the hidden paths that hold a file, the innermost decides."""

    def __init__(self, workspace: Workspace, allowed: Sequence[Path], *, reading: bool) -> None:
        confinement = workspace.confinement
        self._work_dir = workspace.work_dir
        self._output = workspace.output_dir.resolve() if reading else None
        self._home = confinement.home_dir.resolve()
        self._logs = (confinement.home_dir / "sessions").resolve()
        # Those that were real paths at the load are not resolved again: a sandboxed command may
        # have put a link in their place.
        self._roots = [workspace.work_dir, *(path.resolve() for path in allowed)]
        if confinement.launcher is None:
            self._roots.append(workspace.work_dir.resolve())
        if not confinement.for_tenant:
            self._roots += map(Path, getattr(confinement.launcher, "write", ()))
        self._read_only: list[Path] = []
        if worktree := confinement.worktree:
            self._roots.append(worktree.folder)
            if not reading:  # else the file tools could do what its commands cannot
                self._read_only = [m.path for m in worktree.mounts() if m.path != worktree.folder]
        keys = {path.resolve() for path in credentials()}.difference(self._roots)
        private = (*private_paths(confinement.home_dir), *getattr(confinement.launcher, "hide", ()))
        self.hidden = keys | {Path(path).resolve() for path in private}
        if reading:
            self._roots += (skill.path.parent for skill in workspace.guidance.skills.values())

    def resolve(self, name: str) -> Path:
        """Return the real path of `name`, or raise ToolError if it is out of bounds."""
        try:
            path = (self._work_dir / os.path.expanduser(name)).resolve()
        except (ValueError, RuntimeError) as error:
            raise ToolError(f"{name!r} cannot be a path: {error}") from None
        if self._output and path.match("sessions/*/output/proc-*.log"):
            return self._output / path.name  # a fork's history names the files of its source
        if self._output and path.is_relative_to(self._output):
            return path
        if not any(map(path.is_relative_to, self._roots)):
            raise ToolError(f"{name} is outside the work folder, {self._work_dir}")
        if any(map(path.is_relative_to, self._read_only)):
            raise ToolError(f"{name} belongs to git, and is read-only in the sandbox")
        innermost = max(filter(path.is_relative_to, (*self._roots, *self.hidden)))
        if innermost in self.hidden or path.is_relative_to(self._logs) or self._is_key(path):
            raise ToolError(f"{name} is hidden, as it may hold keys or other sessions' logs")
        return path

    def _is_key(self, path: Path) -> bool:
        """A root may be a folder in the home, but none of the home's own files."""
        return path.parent == self._home and not path.is_dir()
