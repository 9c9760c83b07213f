"""What a replay found, and how that reads."""

from __future__ import annotations

import difflib
from collections import Counter
from pathlib import Path

from attrs import Factory, define, frozen

_DIFF_LINES, _LINE_CHARS = 40, 200


@frozen(kw_only=True)
class Divergence:
    """A logged event, in place of which today's code does something else.

    `seq` and `type` are that event's. `tool_name` and `input` are those of its call, if it has one.
    """

    path: Path
    session_id: str
    seq: int
    type: str
    tool_name: str | None = None
    input: str = ""
    logged: str
    today: str

    def place(self) -> str:
        """Its file, session, event and call, on one line."""
        call = f", {self.tool_name} {self.input}" if self.tool_name else ""
        return f"{shown(str(self.path), 0, 1_000)}: {shown(f'{self.session_id} #{self.seq}{call}')}"

    def __str__(self) -> str:
        old, new = self.logged.split("\n"), self.today.split("\n")
        pairs = (pair for pair in zip(old, new, strict=False) if pair[0] != pair[1])
        first = next(pairs, ("", ""))
        column = next((n for n, (a, b) in enumerate(zip(*first, strict=False)) if a != b), None)
        start = max((min(map(len, first)) if column is None else column) - _LINE_CHARS // 2, 0)
        diff = [x for x in difflib.unified_diff(old, new, n=2, lineterm="") if x[0] != "@"][2:]
        lines = [f"{x[0]} {shown(x[1:], start if x[1:] in first else 0)}" for x in diff]
        if len(lines) > _DIFF_LINES:
            half = _DIFF_LINES // 2
            lines[half:-half] = [f"  ({len(lines) - _DIFF_LINES:,} more lines)"]
        return "\n".join([self.place(), "--- logged", "+++ today", *lines])


@define(kw_only=True)
class ReplayReport:
    """`divergences` is empty if today's code agrees with the logs. `str` gives it all as text.

    The counts say what was compared, and `unchecked` counts what could not be, by the reason.
    """

    divergences: list[Divergence] = Factory(list)
    sessions: int = 0
    turns: int = 0
    replies: int = 0
    calls: int = 0
    unchecked: Counter[str] = Factory(Counter)

    def __str__(self) -> str:
        lines = []
        if found := self.divergences:
            lines += [str(found[0]), ""]
        if len(found) > 1:
            groups: dict[str, list[Divergence]] = {}
            for each in found:
                groups.setdefault(each.today.partition("\n")[0], []).append(each)
            for today, group in groups.items():
                lines.append(f"{_count(len(group), 'time')}, today has {shown(today)}")
                lines += (f"  {each.place()}" for each in group)
            lines.append("")
        lines.append(
            f"{_count(len(found), 'divergence') if found else 'No divergence'} in "
            f"{_count(self.sessions, 'session')}: {_count(self.turns, 'turn')}, "
            f"{_count(self.replies, 'model request')} and {_count(self.calls, 'call')} checked."
        )
        if self.unchecked:
            lines.append("Not compared:")
            lines += (f"  {why}: {count:,}" for why, count in self.unchecked.most_common())
        return "\n".join(lines)


def _count(number: int, what: str) -> str:
    return f"{number:,} {what}{'' if number == 1 else 's'}"


def shown(text: str, start: int = 0, width: int = _LINE_CHARS) -> str:
    """Part of a text, with nothing that a terminal would act on."""
    part = f"{'…' if start else ''}{text[start : start + width]}"
    part += "…" if len(text) > start + width else ""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in part)
