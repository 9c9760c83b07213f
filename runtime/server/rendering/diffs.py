"""Shows a change line by line. No removed or added line is ever left out."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import accumulate

from callboard.messages.json_safe import JsonObject
from callboard.server.rendering.nodes import Node, element, span

CONTEXT = 3  # unchanged lines that are shown on each side of a change
MAX_STEPS = 3_000_000  # of the search for lines that stay; after that, the rest counts as changed


def texts_of(tool: str, input: JsonObject, replaces: str | None = None) -> tuple[str, str] | None:
    """The text before and after a call, if it is one that changes a file."""
    before, after = None, None
    if tool == "edit":
        before, after = input.get("old_string"), input.get("new_string")
    elif tool == "write":
        before, after = replaces or "", input.get("content")
    return (before, after) if isinstance(before, str) and isinstance(after, str) else None


def render(before: str, after: str) -> list[Node]:
    """The totals come last, since a long approval is shown from its end."""
    old, new = _lines(before), _lines(after)
    parts: list[Node] = []
    removed = added = 0
    for tag, i, i_end, j, j_end in _Matcher(old, new).get_opcodes():
        if tag == "equal":
            is_last = (i_end, j_end) == (len(old), len(new))
            parts += _folded(old[i:i_end], CONTEXT if i or j else 0, 0 if is_last else CONTEXT)
        else:
            parts += [*_run("removed", "-", old[i:i_end]), *_run("added", "+", new[j:j_end])]
            removed, added = removed + i_end - i, added + j_end - j
    if before and removed + added != 2:
        parts.append(span("hunk", f"Lines: {removed:,} removed, {added:,} added\n"))
    return [["pre", {"class": "diff"}, element("code", *parts)]]


def _lines(text: str) -> list[str]:
    """The file tools keep a file's byte order mark and line endings, so those are no change."""
    plain = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return plain.removesuffix("\n").split("\n") if plain else []


def _run(kind: str, sign: str, lines: list[str]) -> list[Node]:
    return [span(kind, "".join(f"{sign} {line}\n" for line in lines))] if lines else []


def _folded(lines: list[str], head: int, tail: int) -> Iterator[Node]:
    if (hidden := len(lines) - head - tail) <= CONTEXT:
        yield from _run("same", " ", lines)
        return
    yield from _run("same", " ", lines[:head])
    yield span("hunk", f"{hidden:,} unchanged lines\n")
    yield from _run("same", " ", lines[head + hidden :])


class _Matcher(SequenceMatcher[str]):
    """With a bound on its work, which can otherwise be cubic."""

    b2j: dict[str, list[int]]  # where each line is in the new text, if it is not too common

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        steps = (1 + len(self.b2j.get(line, ())) for line in old)
        self._steps_before = [0, *accumulate(steps)]
        self._steps_left = MAX_STEPS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        steps = self._steps_before[-1 if ahi is None else ahi] - self._steps_before[alo]
        if steps > self._steps_left:
            return Match(alo, blo, 0)
        self._steps_left -= steps
        return super().find_longest_match(alo, ahi, blo, bhi)
