"""`Rules`, and the form of one rule."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from attrs import frozen

from callboard.messages.checks import checked_text
from callboard.messages.errors import invalid_argument

MAX_RULE_CHARS = 1_000
COMMAND = "exec_command"
# The tools whose rules may have a pattern, and the argument that it is for.
SUBJECTS = {
    COMMAND: "cmd",
    **dict.fromkeys(("read", "write", "edit"), "file_path"),
    **dict.fromkeys(("glob", "grep"), "path"),
}
_FORM = re.compile(r"([\w*-]+)(?:\((.*)\))?", re.ASCII | re.DOTALL)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")


@frozen(init=False)
class Rules:
    """Which calls run without asking, which are always asked about, and which never run.

    A rule is a tool's name, with `*` as a wildcard, and maybe a pattern for its command or path:
    `exec_command(git status *)`, `edit(src/**)`, `mcp__crm__*`. Deny outranks ask, which outranks
    allow. What no rule matches is left to `permission`.
    """

    allow: tuple[str, ...]
    ask: tuple[str, ...]
    deny: tuple[str, ...]

    def __init__(
        self, allow: Sequence[str] = (), ask: Sequence[str] = (), deny: Sequence[str] = ()
    ) -> None:
        for kind, rules in (("allow", allow), ("ask", ask), ("deny", deny)):
            if not (isinstance(rules, list | tuple) and all(isinstance(r, str) for r in rules)):
                raise invalid_argument(f'{kind} must be a list of rules, such as ["edit(src/**)"].')
            object.__setattr__(self, kind, tuple(dict.fromkeys(parsed(r).text for r in rules)))

    def __add__(self, more: Rules) -> Rules:
        if not (self and more):
            return self or more
        return Rules(self.allow + more.allow, self.ask + more.ask, self.deny + more.deny)

    def __bool__(self) -> bool:
        return bool(self.allow or self.ask or self.deny)


@frozen
class Rule:
    text: str
    tool: str
    pattern: str | None = None
    words: tuple[str, ...] = ()  # of a command's pattern

    def names(self, tool: str) -> bool:
        return fnmatchcase(tool, self.tool)


@lru_cache(maxsize=4096)
def parsed(text: str) -> Rule:
    try:
        return _parsed(checked_text("A rule", text).strip())
    except ValueError as error:
        raise invalid_argument(f"Cannot use {text[:80]!r} as a rule: {error}.") from None


def _parsed(text: str) -> Rule:
    if len(text) > MAX_RULE_CHARS:
        raise ValueError(f"it has over {MAX_RULE_CHARS:,} characters")
    if not (form := _FORM.fullmatch(text)):
        raise ValueError("write a tool's name, and maybe a pattern, as in exec_command(git log *)")
    if form[2] is None:
        return Rule(text, text)
    tool, pattern = form[1], form[2].strip()
    if tool not in SUBJECTS:
        raise ValueError(f"only these tools take a pattern: {', '.join(SUBJECTS)}")
    if not pattern:
        raise ValueError("its pattern is empty")
    if tool != COMMAND:
        if "{" in pattern or "\n" in pattern:
            raise ValueError("give each path a rule of its own")
        return Rule(text, tool, pattern)
    if re.search(r"[;&|<>()`$\n]", _QUOTED.sub("", pattern)):
        raise ValueError("a pattern is one program and its words, with no operator or variable")
    if re.search(r"[^\S \t]", _QUOTED.sub("", pattern)):
        raise ValueError("it has a no-break space or the like. Use a plain space")
    words = shlex.split(pattern)
    if re.match(r"\w+=", words[0]):
        raise ValueError("a pattern begins with a program, not with a variable")
    if words[-1].endswith(":*") and len(words) <= 2:
        raise ValueError("put a space before the *, not a colon")
    return Rule(text, tool, pattern, tuple(words))
