"""A walk of a folder that honours .gitignore, follows no link, and notes what it leaves out."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from callboard.messages.errors import ToolError
from callboard.tools.builtin import text_file

T = TypeVar("T")

MAX_GLOB_CHARS = 4_096
MAX_GITIGNORE_BYTES = 2**20
TIME_LIMIT = 20.0
IGNORED = "named by .gitignore (give one as `path` to search it)"
LINK = "links (give one as `path` to search it)"
GIT = "git's own (give it as `path` to search it)"
HIDDEN = "hidden, as they may hold keys"
UNREADABLE = "not readable"

# Is told the path, "/" if it is a folder, and why.
OnSkip = Callable[[Path, str, str], object]


class Walk:
    """It raises TimeoutError once its time is up."""

    def __init__(
        self,
        work_dir: Path,
        hidden: Collection[Path],
        is_denied: Callable[[Path], bool] | None = None,
    ) -> None:
        self._is_denied = is_denied
        self._work_dir, self._hidden = work_dir, hidden
        self._deadline = time.monotonic() + TIME_LIMIT

    @property
    def time_left(self) -> float:
        return self._deadline - time.monotonic()

    def in_time(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if time.monotonic() > self._deadline:
                raise TimeoutError
            yield item

    def shown(self, path: Path) -> str:
        inside = path.is_relative_to(self._work_dir)
        return str(path.relative_to(self._work_dir) if inside else path)

    def under(
        self, top: Path, on_skip: OnSkip = lambda *_: None, depth: int | None = None
    ) -> Iterator[tuple[Path, str]]:
        """Yield each path under `top` in name order, with "/" if it is a folder."""

        def visit(folder: Path, outer: _RuleFiles, level: int) -> Iterator[tuple[Path, str]]:
            rules = self._rules_in(folder) + outer
            for entry in self.in_time(sorted(os.scandir(folder), key=lambda entry: entry.name)):
                path = Path(entry)
                slash = "/" if entry.is_dir(follow_symlinks=False) else ""
                if why := self._why_skipped(path, slash, rules):
                    on_skip(path, slash, why)
                    continue
                yield path, slash
                if slash and level != depth:
                    try:
                        yield from visit(path, rules, level + 1)
                    except (FileNotFoundError, PermissionError):
                        on_skip(path, slash, UNREADABLE)

        above: _RuleFiles = []
        for folder in reversed((top, *top.parents)):
            if self._ignored(folder, "/", above, "/" if folder == top else ""):
                above = []  # whoever names an ignored folder wants to see inside it
                break
            if folder != top and folder.is_relative_to(self._work_dir):
                above = self._rules_in(folder) + above
        return visit(top, above, 0)

    def _why_skipped(self, path: Path, slash: str, rules: _RuleFiles) -> str | None:
        if path.name == ".git":
            return GIT
        if path in self._hidden or (self._is_denied and self._is_denied(path)):
            return HIDDEN
        return IGNORED if self._ignored(path, slash, rules) else None

    def _rules_in(self, folder: Path) -> _RuleFiles:
        file = folder / ".gitignore"
        try:
            if file.lstat().st_size > MAX_GITIGNORE_BYTES:
                return []
            lines = text_file.view(file, text_file.load(file)).split("\n")
        except (OSError, ToolError):
            return []
        rules: list[_Rule] = []
        for line in self.in_time(reversed(lines)):
            written = (line if line.endswith("\\ ") else line.rstrip()).removeprefix("!")
            path = written.removesuffix("/")
            if path and not line.startswith("#"):
                ignores = not line.startswith("!")
                with suppress(ToolError):
                    for pattern in compile_glob(path.removeprefix("/"), braces=False):
                        rules.append(_Rule(pattern, ignores, "/" in path, written.endswith("/")))
        return [(folder, rules)]

    def _ignored(self, path: Path, slash: str, files: _RuleFiles, end: str = "") -> bool:
        """It looks at no folder above `path`. With "/" for `end`, `a/**` ignores `a` too."""
        for folder, rules in files:
            name, below = path.name, f"{path.relative_to(folder)}{end}"
            for pattern, ignores, anchored, folders_only in self.in_time(rules):
                if (slash or not folders_only) and pattern.match(below if anchored else name):
                    return ignores
        return False


class _Rule(NamedTuple):
    """A line of a .gitignore file."""

    pattern: re.Pattern[str]
    ignores: bool
    anchored: bool  # it is for the path from the file's folder, not for a name at any depth
    folders_only: bool


_RuleFiles = list[tuple[Path, list[_Rule]]]  # with their folders; the first rule to match wins


def compile_glob(pattern: str, *, braces: bool) -> Iterator[re.Pattern[str]]:
    """`re` holds the GIL, so it gets only wcmatch's translations, which never retry a star."""
    from wcmatch import glob as globbing

    if len(pattern) > MAX_GLOB_CHARS:
        raise ToolError(f"the pattern has over {MAX_GLOB_CHARS:,} characters; shorten it")
    flags = globbing.GLOBSTAR | globbing.DOTGLOB | (globbing.BRACE if braces else 0)
    try:
        sources, _ = globbing.translate(pattern, flags=flags)
    except Exception as error:  # the class for too many braces is private
        raise ToolError(f"invalid pattern: {error}") from None
    return map(re.compile, sources)
