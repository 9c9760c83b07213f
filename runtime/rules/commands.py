"""Matches one command with a rule: strictly to allow it, and loosely to deny it or ask about it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from posixpath import normpath

from callboard.rules import programs, weighty
from callboard.rules.programs import Words
from callboard.rules.rule import COMMAND, Rule

_SHORT_OPTIONS = re.compile(r"-[a-zA-Z]+")
_SUBCOMMAND = re.compile(r"[a-z][a-z-]*\*?")


def allows(rule: Rule, words: Sequence[str]) -> bool:
    return _allows(rule.words, words)


def _allows(pattern: Sequence[str], words: Sequence[str]) -> bool:
    if not _spells(pattern, words):
        return False
    if any(word not in pattern for word in weighty.words_of(words)):
        return False
    if "*" not in "".join(pattern):
        return True
    if any("/" in word for word in pattern):  # so that `rm build/*` stays in build
        if any(".." in word.split("/") and word not in pattern for word in words):
            return False
        more = words[len(pattern) - 1 :] if pattern[1:] and "/" in pattern[-1] else ()
        if "*" not in pattern and not all(_fits(pattern[-1], w) or _is_flag(w) for w in more):
            return False
    for inner in programs.wrapped_by(words):  # which the end of the pattern must allow
        if inner[0] not in pattern[1:] or not _allows(pattern[pattern.index(inner[0], 1) :], inner):
            return False
    return True


def _is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"-[\w-]+", word))


def catches(rule: Rule, words: Words, *, perhaps: bool) -> bool:
    """With `perhaps`, a word that is not known counts as whatever the rule looks for."""
    program, *wanted = rule.words
    rest, (name, *known) = words[1:], (word or "" for word in words)
    if _reads_as(rule.words, [name, *known]):
        return True
    if "/" in program and "*" in programs.name_of(program):  # the programs of a folder
        program, name = f"*/{normpath(program).lstrip('/')}".lower(), f"/{normpath(name)}".lower()
    else:
        program, name = programs.name_of(program), programs.name_of(name)
    if _reads_as((program, *wanted), [name, *known]):
        return True
    if not _fits(program, name):
        return False
    if wanted and _SUBCOMMAND.fullmatch(wanted[0]):
        places = _first_operands(rest)
        if not any(perhaps if word is None else _fits(wanted[0], word) for word in places):
            return False
    return (perhaps and None in rest) or all(_has(w, rest, name) for w in wanted if w != "*")


def narrow_rule(words: Sequence[str]) -> str | None:
    """The rule that "always" offers: this very command, unless any arguments are harmless."""
    stem = programs.stem_for_any_arguments(words)
    if stem and not weighty.words_of(words):
        return f"{COMMAND}({stem} *)"
    return None if "*" in "".join(words) else f"{COMMAND}({shlex.join(words)})"


def _spells(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """The words are joined with what none can hold, so a quoted space never parts two."""
    whole, line = "\0".join(pattern), "\0".join(words)
    return _fits(whole, line) or _fits(whole.removesuffix("\0*"), line)


def _reads_as(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """Here any space parts two words, so `*DROP TABLE*` is found inside a quoted one."""
    return _spells(" ".join(pattern).split(), " ".join(words).split())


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


def _has(want: str, rest: Words, program: str) -> bool:
    known = [word for word in rest if word]
    if _SHORT_OPTIONS.fullmatch(want) and program != "find":  # in any order, together or apart
        return {*want} <= {*"".join(filter(_SHORT_OPTIONS.fullmatch, known))}
    return any(_fits(want, word) or _fits(f"{want}=*", word) for word in known)
