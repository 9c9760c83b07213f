"""read, write, edit, glob and grep. Their docstrings are written for the model."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from callboard.messages.values import ToolResult
from callboard.tools import images, search, text_file
from callboard.tools.context import ToolContext, ToolFailure

R = TypeVar("R")

MAX_READ_LINES = 2_000
MAX_READ_CHARS = 50_000
MAX_LINE_CHARS = 2_000


class FileTools:
    def __init__(self, allow_paths: Sequence[Path]) -> None:
        self._allowed = allow_paths

    async def read(
        self, context: ToolContext, file_path: str, offset: int = 1, limit: int = MAX_READ_LINES
    ) -> ToolResult:
        """Read a text file, or look at an image. Each line comes after its number and a tab.

        `offset` is the first line to read, from 1, and `limit` the number of lines.
        """

        def run(path: Path) -> ToolResult:
            if path.suffix.lower() in images.SUFFIXES:
                _, data = images.checked(text_file.load(path), file_path)
                return ToolResult(f"The image {file_path} follows.", images=[data])
            return ToolResult(_numbered(text_file.view(path, text_file.load(path)), offset, limit))

        async with context._workspace.file_order:
            return await self._at(context, file_path, run, reading=True)

    async def write(self, context: ToolContext, file_path: str, content: str) -> str:
        """Create a file, and its folders, or replace all of its content."""

        def run(path: Path) -> str:
            with text_file.locked(path, create=True):
                before = text_file.load(path) if path.exists() else b""
                text_file.save(path, data := text_file.in_style_of(before, content))
            return f"Wrote {len(data):,} bytes to {file_path}."

        async with context._workspace.file_order:
            return await self._at(context, file_path, run)

    async def edit(
        self,
        context: ToolContext,
        file_path: str,
        old_string: str,
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace exact text in a file. `old_string` must be there once, unless `replace_all`."""
        if not old_string:
            raise ToolFailure("old_string is empty; to create a file, use write")
        if old_string == new_string:
            raise ToolFailure("old_string and new_string are the same")

        def run(path: Path) -> str:
            with text_file.locked(path):
                data, count = text_file.splice(
                    path, text_file.load(path), old_string, new_string, every=replace_all
                )
                text_file.save(path, data)
            return f"Replaced {count} occurrence{'s' * (count > 1)} in {file_path}."

        async with context._workspace.file_order:
            return await self._at(context, file_path, run)

    async def glob(self, context: ToolContext, pattern: str, path: str | None = None) -> str:
        """List the files under `path` that match a pattern, such as `*` or `src/**/*.{py,md}`.

        What .gitignore names is left out.
        """
        return await self._search(context, search.glob, pattern, path or ".")

    async def grep(self, context: ToolContext, pattern: str, path: str | None = None) -> str:
        """Find the lines that match a regular expression, in a file or under a folder.

        Start the pattern with (?i) to ignore case. What .gitignore names is left out.
        """
        return await self._search(context, search.grep, pattern, path or ".")

    async def _search(
        self, context: ToolContext, find: Callable[..., str], pattern: str, name: str
    ) -> str:
        work_dir, confinement = context._workspace.work_dir, context._workspace.confinement

        def run(top: Path) -> str:
            return find(work_dir, top, pattern, confinement.hidden if confinement else ())

        return await self._at(context, name, run, reading=True)

    async def _at(
        self, context: ToolContext, name: str, run: Callable[[Path], R], *, reading: bool = False
    ) -> R:
        """Resolve `name`, check that it is in bounds, and call `run` with it, off the loop."""
        workspace = context._workspace
        confinement = workspace.confinement

        def confined() -> R:
            # Those that were real paths at the load are not resolved again: a command may have
            # put a link in their place.
            roots = [workspace.work_dir, *(path.resolve() for path in self._allowed)]
            if not confinement:
                roots.append(workspace.work_dir.resolve())
            if reading:
                skills = workspace.guidance.skills.values()
                roots += (workspace.output_dir.resolve(), *(skill.path.parent for skill in skills))
            path = (workspace.work_dir / os.path.expanduser(name)).resolve()
            if reading and path.match("sessions/*/output/proc-*.log"):
                # A fork's history names the output files of its source.
                path = workspace.output_dir.resolve() / path.name
            hidden = confinement.hidden if confinement else []
            if not any(map(path.is_relative_to, roots)):
                raise ToolFailure(f"{name} is outside the work folder, {workspace.work_dir}")
            if hidden and max(filter(path.is_relative_to, (*roots, *hidden))) in hidden:
                raise ToolFailure(f"{name} is hidden by the sandbox")
            try:
                return run(path)
            except OSError as error:
                raise ToolFailure(f"{name}: {error.strerror}") from error

        return await workspace.in_thread(confined)


def _numbered(text: str, offset: int, limit: int) -> str:
    if limit < 1 or offset < 0:
        raise ToolFailure("offset and limit must be at least 1")
    if not text:
        return "(the file is empty)"
    lines = text.removesuffix("\n").split("\n")
    first = max(offset, 1)
    if first > len(lines):
        raise ToolFailure(f"offset {offset} is past the end: the file has {len(lines):,} lines")
    shown: list[str] = []
    room = MAX_READ_CHARS
    for number, line in enumerate(lines[first - 1 :][: min(limit, MAX_READ_LINES)], first):
        cut = " [… the rest of this line is omitted]" if len(line) > MAX_LINE_CHARS else ""
        row = f"{number}\t{line[:MAX_LINE_CHARS]}{cut}"
        if (room := room - len(row) - 1) < 0:
            break
        shown.append(row)
    if (following := first + len(shown)) <= len(lines):
        shown.append(f"[the file has {len(lines):,} lines; read on with offset={following}]")
    return "\n".join(shown)
