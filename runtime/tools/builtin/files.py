"""read, write, edit, glob and grep. Their docstrings are written for the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from callboard.messages import documents
from callboard.messages.errors import ToolError
from callboard.messages.values import SeenLines, ToolResult
from callboard.tools import images
from callboard.tools.builtin import near_names, search, text_file
from callboard.tools.builtin.bounds import Bounds
from callboard.tools.builtin.walk import Walk
from callboard.tools.context import CallContext
from callboard.tools.overwriting import lines_of

R = TypeVar("R")

MAX_READ_LINES = 2_000
MAX_READ_CHARS = 50_000
MAX_LINE_CHARS = 2_000
_NOT_UTF8 = "[the file is not UTF-8: each \ufffd stands for bytes that cannot be shown or copied]"


class FileTools:
    def __init__(self, allow_paths: Sequence[Path]) -> None:
        self._allowed = allow_paths

    async def read(
        self, context: CallContext, file_path: str, offset: int = 1, limit: int = MAX_READ_LINES
    ) -> ToolResult:
        """Read a text file, a PDF or an image. Each line of text comes after its number and a tab.

        `offset` is the first line to read, from 1, and `limit` the number of lines.
        """

        def run(path: Path) -> tuple[ToolResult, SeenLines | None]:
            data = text_file.load(path)
            if documents.is_pdf(data):
                _, pdf = documents.checked(data, file_path)
                said = f"The document {file_path} follows."
                return ToolResult(said, documents=[(path.name, pdf)]), None
            if path.suffix.lower() in images.SUFFIXES:
                _, picture = images.checked(data, file_path)
                return ToolResult(f"The image {file_path} follows.", images=[picture]), None
            text, stop = _numbered(text_file.view(path, data), offset, limit)
            if not text_file.is_utf8(data):
                return ToolResult(f"{text}\n{_NOT_UTF8}"), None
            return ToolResult(text), lines_of(path, data, max(offset - 1, 0), stop)

        return await self._in_order(context, file_path, run, reading=True)

    async def write(self, context: CallContext, file_path: str, content: str) -> str:
        """Create a file, and its folders, or replace all of one that you have read."""

        def run(path: Path) -> tuple[str, SeenLines]:
            with _changing(context, path, create=True):
                data = text_file.in_style_of(_replaceable(context, path, content), content)
                text_file.save(path, data)
            return f"Wrote {len(data):,} bytes to {file_path}.", lines_of(path, data)

        return await self._in_order(context, file_path, run)

    async def replaced_by_write(
        self, context: CallContext, file_path: str, content: str
    ) -> str | None:
        """Refuse before anyone is asked, or return the text that the approval is to show."""

        def run(path: Path) -> str | None:
            return text_file.view(path, _replaceable(context, path, content)) or None

        return await self._run_on_path(context, file_path, run)

    async def edit(
        self,
        context: CallContext,
        file_path: str,
        old_string: str,
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace exact text in a file. `old_string` must be there once, unless `replace_all`."""
        if not old_string:
            raise ToolError("old_string is empty; to create a file, use write")
        if old_string == new_string:
            raise ToolError("old_string and new_string are the same")

        def run(path: Path) -> tuple[str, SeenLines | None]:
            with _changing(context, path):
                before = text_file.load(path)
                data, count = text_file.splice(
                    path, before, old_string, new_string, every=replace_all
                )
                text_file.save(path, data)
            said = f"Replaced {count} occurrence{'s' if count > 1 else ''} in {file_path}."
            known = context.workspace.known
            return said, lines_of(path, data) if known and known.has_all_of(path, before) else None

        return await self._in_order(context, file_path, run)

    async def glob(self, context: CallContext, pattern: str, path: str | None = None) -> str:
        """List the files under `path` that match a pattern, such as `*` or `src/**/*.{py,md}`.

        What .gitignore names is left out.
        """
        return await self._search(context, search.glob, pattern, path or ".")

    async def grep(self, context: CallContext, pattern: str, path: str | None = None) -> str:
        """Find the lines that match a regular expression, in a file or under a folder.

        Start the pattern with (?i) to ignore case. It leaves out .git and what .gitignore names.
        """
        return await self._search(context, search.grep, pattern, path or ".")

    async def _search(
        self, context: CallContext, find: Callable[[Walk, Path, str], str], pattern: str, name: str
    ) -> str:
        def run(top: Path) -> str:
            hidden = Bounds(context.workspace, self._allowed, reading=True).hidden
            judge = context.workspace.judge
            is_denied = judge.hidden_from(find.__name__, top) if judge else None
            return find(Walk(context.workspace.work_dir, hidden, is_denied), top, pattern)

        return await self._run_on_path(context, name, run, reading=True)

    async def _in_order(
        self,
        context: CallContext,
        name: str,
        run: Callable[[Path], tuple[R, SeenLines | None]],
        *,
        reading: bool = False,
    ) -> R:
        """Run it after the calls before it, and note the lines that the model then knows."""
        async with context.workspace.file_order:
            result, context.seen = await self._run_on_path(context, name, run, reading=reading)
            if context.seen and context.workspace.known and not reading:
                context.workspace.known.written.add(context.seen)
        return result

    async def _run_on_path(
        self, context: CallContext, name: str, run: Callable[[Path], R], *, reading: bool = False
    ) -> R:
        """Resolve `name`, check that it is in bounds, and call `run` with it, off the loop."""

        def confined() -> R:
            try:
                bounds = Bounds(context.workspace, self._allowed, reading=reading)
                path = bounds.resolve(name)
                try:
                    return run(path)
                except FileNotFoundError as error:
                    near = near_names.advice(path, context.workspace.work_dir, bounds)
                    raise ToolError(f"{name}: {error.strerror}{near}") from error
            except OSError as error:
                raise ToolError(f"{name}: {error.strerror}") from error

        return await context.workspace.in_thread(confined, is_disk_work=True)


@contextmanager
def _changing(context: CallContext, path: Path, *, create: bool = False) -> Iterator[None]:
    """Lock a file, and record what becomes of it, for a rewind."""
    recorder = context.workspace.recorder
    new_folders = list(takewhile(lambda folder: not folder.exists(), path.parents))
    recording = recorder.edit(context.call_id, path, new_folders) if recorder else nullcontext()
    with text_file.locked(path, create=create), recording:
        yield


def _replaceable(context: CallContext, path: Path, content: str) -> bytes:
    """The file's present bytes. Raises unless it is safe to put `content` in their place."""
    before = text_file.load(path) if path.exists() else b""
    if not text_file.is_utf8(before):
        raise text_file.not_utf8(path, "so replacing it would damage its text")
    known = context.workspace.known
    if known and before != text_file.in_style_of(before, content):
        known.require(path, before)
    return before


def _numbered(text: str, offset: int, limit: int) -> tuple[str, int | None]:
    """Also returns how many of the file's lines come before the first that is cut or not shown."""
    if limit < 1 or offset < 0:
        raise ToolError("offset and limit must be at least 1")
    if not text:
        return "(the file is empty)", None
    lines = text.removesuffix("\n").split("\n")
    first = max(offset, 1)
    if first > len(lines):
        raise ToolError(f"offset {offset} is past the end: the file has {len(lines):,} lines")
    shown: list[str] = []
    stops: list[int] = []
    room = MAX_READ_CHARS
    for number, line in enumerate(lines[first - 1 :][: min(limit, MAX_READ_LINES)], first):
        row = f"{number}\t{line[:MAX_LINE_CHARS]}"
        if len(line) > MAX_LINE_CHARS:
            row += " [… the rest of this line is omitted; grep searches all of it]"
            stops.append(number - 1)
        room -= len(row) + 1
        if room < 0:
            break
        shown.append(row)
    if (following := first + len(shown)) <= len(lines):
        shown.append(f"[the file has {len(lines):,} lines; read on with offset={following}]")
        stops.append(following - 1)
    return "\n".join(shown), min(stops, default=None)
