"""The work behind glob and grep. Neither says that it found nothing without what it left out."""

from __future__ import annotations

import codecs
import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from callboard.messages.errors import ToolError
from callboard.tools.builtin import text_file, walk as walking
from callboard.tools.builtin.near_text import excerpt, folded
from callboard.tools.builtin.pattern_size import unrolled_size
from callboard.tools.builtin.walk import Walk, compile_glob

if TYPE_CHECKING:
    import regex

MAX_FILES = 500
MAX_MATCHES = 200
MAX_LINE_CHARS = 300
MAX_PATTERN_SIZE = 20_000
MAX_NOTED = 5  # of near matches, and of the paths left out for one reason
_MAX_LOOKED_AT = 10_000  # paths, in a second walk for near matches
_SHORT_PATTERN = 256
# A pattern's escapes, sets and group names; or else, as group 1, a character with its accents.
_PIECE = re.compile(
    r"\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*+\]|\(\?P?[<=]\w+[>)]|(\w[\u0300-\u036f]*)"
)
_BINARY = "binary"
_UTF16 = "UTF-16 text (convert it with iconv)"
_TOO_LARGE = f"larger than {text_file.MAX_BYTES // 2**20} MiB"
_NOT_UTF8 = "not UTF-8, so only its ASCII text could match"
_UNEXPECTED = (_UTF16, _TOO_LARGE, _NOT_UTF8, walking.UNREADABLE)  # told even beside matches


class _Skipped:
    """The paths that a search left out, by the reason."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._counts: Counter[str] = Counter()
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, path: Path, slash: str, why: str) -> None:
        self._counts[why] += 1
        if self._counts[why] <= MAX_NOTED and why != walking.HIDDEN:
            self._names[why].append(self._walk.shown(path) + slash)

    def notes(self, *, every: bool) -> Iterator[str]:
        for why, count in self._counts.items():
            names = ", ".join(self._names[why]) or f"{count:,} of the paths"
            more = (
                f" and {count - MAX_NOTED:,} more" if count > MAX_NOTED and self._names[why] else ""
            )
            if every or why in _UNEXPECTED:
                yield f"[not searched, {why}: {names}{more}]"


def glob(walk: Walk, top: Path, pattern: str) -> str:
    pattern = pattern.removeprefix(f"{top}/").removeprefix("./")
    if pattern.startswith(("/", "../")):
        raise ToolError("the pattern must be relative; name the folder in `path`")
    depth = None if "**" in pattern else pattern.count("/")
    skipped = _Skipped(walk)

    def found() -> Iterator[str]:
        matches, may_hold = _matcher(walk, [pattern]), _matcher(walk, _folders_of(pattern))

        def on_skip(path: Path, slash: str, why: str) -> None:
            name = f"{path.relative_to(top)}{slash}"
            is_wanted = matches(name) or (slash and may_hold(name))
            if is_wanted and (why != walking.GIT or ".git" in pattern):
                skipped.add(path, slash, why)

        for path, slash in walk.under(top, on_skip, depth):
            name = f"{path.relative_to(top)}{slash}"
            if matches(name):
                yield walk.shown(path) + slash
            elif not slash and may_hold(f"{name}/") and os.path.isdir(path):
                skipped.add(path, "/", walking.LINK)

    if lines := _listing(found(), MAX_FILES):
        return "\n".join([*lines, *skipped.notes(every=False)])
    near = _near_paths(walk, top, pattern)
    hint = ["[these match in another folder, or in another case]", *near] if near else []
    return "\n".join(["no files match", *skipped.notes(every=True), *hint])


def _matcher(walk: Walk, patterns: Iterable[str]) -> Callable[[str], bool]:
    """Brackets also stand for themselves, as in app/[id]/page.tsx. Accents match in either form."""
    written = [unicodedata.normalize("NFC", pattern) for pattern in patterns]
    literal = [re.sub(r"(?<!\\)[][]", r"\\\g<0>", each) for each in written if "[" in each]
    choices = [c for p in (*written, *literal) for c in walk.in_time(compile_glob(p, braces=True))]

    def matches(name: str) -> bool:
        name = unicodedata.normalize("NFC", name)
        return any(choice.match(name) for choice in walk.in_time(choices))

    return matches


def _folders_of(pattern: str) -> list[str]:
    """Patterns for the folders that could hold a match."""
    if re.search(r"\{[^{}]*/", pattern) or pattern.count("/") > 32:
        return ["**"]
    steps = pattern.split("/")
    count = steps.index("**") + 1 if "**" in steps else len(steps) - 1
    return ["/".join(steps[: n + 1]) for n in range(count)]


def _near_paths(walk: Walk, top: Path, pattern: str) -> list[str]:
    """Those with the pattern's last part for a name, in any folder and in any case."""
    last = pattern.rstrip("/").rpartition("/")[2]
    loose = last if last.strip("*") and "}" not in last.partition("{")[0] else pattern
    near = []
    with suppress(TimeoutError, ToolError):
        matches = _matcher(walk, [f"**/{folded(loose)}"])
        for path, slash in itertools.islice(walk.under(top), _MAX_LOOKED_AT):
            if matches(folded(f"{path.relative_to(top)}{slash}")):
                near.append(walk.shown(path) + slash)
            if len(near) > MAX_NOTED:
                return [*near[:-1], "[and more]"]
    return near


def compile_regex(pattern: str) -> regex.Pattern[str]:
    """Unlike `re`, `regex` has a timeout and releases the GIL, so no search can stall the host."""
    import regex

    if len(pattern) > MAX_PATTERN_SIZE or unrolled_size(pattern) > MAX_PATTERN_SIZE:
        raise ToolError(
            f"the pattern has over {MAX_PATTERN_SIZE:,} parts with its repeats written out; "
            "shorten it, or use * in place of large counts"
        )
    try:
        compiled = regex.compile(pattern, regex.MULTILINE, cache_pattern=False)
        if len(pattern) <= _SHORT_PATTERN:
            return compiled
        # For a literal that every match needs, the package builds a table in cubic time with
        # the GIL held. With another branch, even one that always fails, no literal is needed.
        return regex.compile(f"(?!)|{pattern}", regex.MULTILINE, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise ToolError(f"invalid regular expression: {error}") from None


def grep(walk: Walk, top: Path, pattern: str) -> str:
    compiled, loose = compile_regex(_in_either_form(pattern)), _loosened(pattern)
    skipped = _Skipped(walk)
    near: list[str] = []

    def texts() -> Iterator[tuple[Path, str]]:
        if not top.is_dir():
            yield top, decoded(top, text_file.load(top))
            return
        for path, slash in walk.under(top, skip):
            if not slash and (data := _searchable(path, skipped)):
                yield path, decoded(path, data)

    def skip(path: Path, slash: str, why: str) -> None:
        if why != walking.GIT:
            skipped.add(path, slash, why)

    def decoded(path: Path, data: bytes) -> str:
        if not (pattern.isascii() or text_file.is_utf8(data)):
            skipped.add(path, "", _NOT_UTF8)
        return text_file.view(path, data)

    def found() -> Iterator[str]:
        has_matched = False
        for path, text in texts():
            for line in _matching(walk, compiled, path, text):
                has_matched = True
                yield line
            if loose and not has_matched:
                more = _matching(walk, loose, path, text)
                near.extend(itertools.islice(more, MAX_NOTED + 1 - len(near)))

    if lines := _listing(found(), MAX_MATCHES):
        return "\n".join([*lines, *skipped.notes(every=False)])
    near[MAX_NOTED:] = ["[and more]"] if len(near) > MAX_NOTED else []
    hint = ["[these match in another case, or as plain text]", *near] if near else []
    return "\n".join(["no matches", *skipped.notes(every=True), *hint])


def _in_either_form(pattern: str) -> str:
    """An accented letter may be stored as one character, or as a letter and its accent."""

    def either(piece: re.Match[str]) -> str:
        if not (letter := piece[1]):
            return piece[0]
        forms = {letter, unicodedata.normalize("NFC", letter), unicodedata.normalize("NFD", letter)}
        return f"(?:{'|'.join(sorted(forms))})" if len(forms) > 1 else letter

    return _PIECE.sub(either, pattern) if len(pattern) <= _SHORT_PATTERN else pattern


def _loosened(pattern: str) -> regex.Pattern[str] | None:
    """It ignores case, and also finds the pattern as plain text, such as `rows[0]`."""
    if len(pattern) <= _SHORT_PATTERN:
        with suppress(ToolError):
            return compile_regex(f"(?i){pattern}|{re.escape(pattern)}")
    return None


def _searchable(path: Path, skipped: _Skipped) -> bytes | None:
    try:
        if path.is_symlink():
            why = walking.LINK
        elif path.lstat().st_size > text_file.MAX_BYTES:
            why = _TOO_LARGE
        elif text_file.is_text(data := text_file.load(path)):
            return data
        else:
            why = _UTF16 if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else _BINARY
    except ToolError:  # such as a socket
        why = _BINARY
    except (FileNotFoundError, PermissionError):
        why = walking.UNREADABLE
    skipped.add(path, "", why)
    return None


def _matching(walk: Walk, compiled: regex.Pattern[str], path: Path, text: str) -> Iterator[str]:
    number, position = 1, 0
    while position < len(text):
        match = compiled.search(text, position, concurrent=True, timeout=max(walk.time_left, 0.001))
        if match is None:
            return
        start = text.rfind("\n", 0, match.start()) + 1
        end = text.find("\n", match.start())
        if end < 0:
            end = len(text)
        number += text.count("\n", position, start)
        line = excerpt(text[start:end], match.start() - start, MAX_LINE_CHARS)
        yield f"{walk.shown(path)}:{number}:{line}"
        number, position = number + 1, end + 1


def _listing(found: Iterable[str], most: int) -> list[str]:
    lines: list[str] = []
    try:
        lines.extend(itertools.islice(found, most + 1))
    except TimeoutError:
        lines.append(
            f"[stopped after {walking.TIME_LIMIT:g} s; narrow the path or simplify the pattern]"
        )
        raise ToolError("\n".join(lines)) from None
    except MemoryError:  # `regex` raises it at a bound of its own
        raise ToolError("the search needs too much memory; simplify the pattern") from None
    if len(lines) > most:
        lines[-1] = f"[only the first {most} are shown; narrow the path or the pattern]"
    return lines
