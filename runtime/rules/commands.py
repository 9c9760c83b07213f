"""Matches one command with a rule: strictly to allow it, and loosely to deny it or ask about it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase

from callboard.rules import programs
from callboard.rules.programs import Words
from callboard.rules.rule import COMMAND, Rule

_SHORT_OPTIONS = re.compile(r"-[a-zA-Z]+")
_SUBCOMMAND = re.compile(r"[a-z][a-z-]*\*?")


def allows(rule: Rule, words: Sequence[str]) -> bool:
    weighty = programs.weighty_words(words)
    if "/" in (rule.pattern or ""):  # so that `cat src/*` stays in src
        weighty += (word for word in words if ".." in word.split("/"))
    return _spells(rule.words, words) and all(word in rule.words for word in weighty)


def catches(rule: Rule, words: Words, *, perhaps: bool) -> bool:
    """With `perhaps`, a word that is not known counts as whatever the rule looks for."""
    program, *wanted = rule.words
    program, name, rest = programs.name_of(program), programs.name_of(words[0] or ""), words[1:]
    if _spells((program, *wanted), [name, *(word or "" for word in rest)]):
        return True
    if not _fits(program, name):
        return False
    if wanted and _SUBCOMMAND.fullmatch(wanted[0]):
        places = _first_operands(rest)
        if not any(perhaps if word is None else _fits(wanted[0], word) for word in places):
            return False
    return (perhaps and None in rest) or all(_has(want, rest) for want in wanted if want != "*")


def narrow_rule(words: Sequence[str]) -> str | None:
    """The rule that "always" offers: this very command, unless any arguments are harmless."""
    stem = programs.stem_for_any_arguments(words)
    if stem and not programs.weighty_words(words):
        return f"{COMMAND}({stem} *)"
    return None if "*" in "".join(words) else f"{COMMAND}({shlex.join(words)})"


def _spells(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """The words are joined with what none can hold, so a quoted space never parts two."""
    whole, line = "\0".join(pattern), "\0".join(words)
    return _fits(whole, line) or _fits(whole.removesuffix("\0*"), line)


def _fits(pattern: str, text: str) -> bool:
    return fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def _first_operands(rest: Words) -> Words:
    """The words that may be the subcommand, since any option before it may take a value."""
    for at, word in enumerate(rest):
        before = rest[at - 1] if at else ""
        may_be_value = before is None or (before.startswith("-") and "=" not in before)
        if word and not word.startswith(("-", "+")) and not may_be_value:
            return rest[: at + 1]
    return rest


def _has(want: str, rest: Words) -> bool:
    known = [word for word in rest if word]
    if _SHORT_OPTIONS.fullmatch(want):  # in any order, together or apart
        return {*want} <= {*"".join(filter(_SHORT_OPTIONS.fullmatch, known))}
    return any(_fits(want, word) or _fits(f"{want}=*", word) for word in known)
