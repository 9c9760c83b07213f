"""What is known of common programs: which run others, and which change the shell."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from posixpath import basename

Words = tuple[str | None, ...]  # None stands for words that are known only when the command runs
UNKNOWN: Words = (None,)

_MAX_WORDS = 200  # that are searched for a command within a command
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish", "su"}
# Each runs its first operand. The letters are its options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "coproc", "nohup", "setsid"), ""),
    "sudo": "CDghpRrTtUu",
    "doas": "Cu",
    "env": "aCu",
    "exec": "a",
    "time": "fo",
    "nice": "n",
    "ionice": "cn",
    "stdbuf": "eio",
    "timeout": "ks",
    "xargs": "adEILnPs",
    "watch": "n",
    "flock": "Ew",
    "chroot": "",
    "taskset": "",
    "chrt": "",
    "strace": "eops",
}
_AFTER_AN_OPERAND = {"timeout", "flock", "chroot", "taskset", "chrt"}
_KEYWORDS = {"!", "{", "if", "then", "elif", "else", "while", "until", "do"}
_FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
# These start a program or a script of the project. Only deny and ask rules look through them.
_RUNNERS = re.compile(
    r"(uv|poetry|pipenv|pdm|hatch|pipx) run|(bundle|npm|pnpm|yarn) exec"
    r"|npx|bunx|uvx|python[\d.]*|node|ruby|perl|source|\.|(ba|da|z|k|a|fi)?sh"
)
_RUNNER_VALUES = re.compile(r"-[WXp]|--(with|from|python|project|directory|group|extra|package)")
_SHELL_STATE = """. alias bind builtin command compgen complete coproc declare enable eval exec
export fc getopts hash history jobs let local mapfile read readarray readonly set shopt source time
trap typeset unalias unset wait case do done elif else esac fi for function if in select then until
while"""
_CHANGES_THE_SHELL = frozenset(_SHELL_STATE.split())
_ANY_ARGUMENTS = re.compile(  # no operand makes these run or destroy something else
    r"(git (status|diff|log|show|blame|add|rev-parse|ls-files)"
    r"|ls|cat|head|tail|wc|grep|rg|pwd|echo|which|stat|du|df)(?= |$)"
)


def name_of(word: str) -> str:
    """Without its folder, and in one case, as some file systems take it."""
    return basename(word).lower()


def changes_the_shell(words: Sequence[str]) -> bool:
    """Whether it can set a variable or evaluate text, and so change what later words mean."""
    if words[0] in ("printf", "test"):
        return any(word.startswith("-v") or "%n" in word for word in words)
    return words[0] in _CHANGES_THE_SHELL or words[0].startswith("%")


def run_by(words: Words) -> Iterator[Words | str]:
    """The commands that this one runs in turn. A string is a script."""
    name, rest = name_of(words[0] or ""), words[1:]
    if len(rest) > _MAX_WORDS and (name in _WRAPPERS or name == "find"):
        rest = rest[:_MAX_WORDS]
        yield UNKNOWN
    if name in _SHELLS:
        yield from _run_by_shell(rest)
    elif name in ("eval", "trap", "alias"):
        script = " ".join(re.sub(r"^[\w-]+=", "", word or "") for word in rest if word != "--")
        yield UNKNOWN if None in rest else script
    elif name in ("source", ".") and (None in rest or "/dev/stdin" in rest):
        yield UNKNOWN
    elif name in _KEYWORDS:  # after `time`, the grammar takes these for words
        yield rest
    elif name == "find":
        for at in (at for at, word in enumerate(rest, 1) if word in _FIND_RUNS):
            end = next((n for n in range(at, len(rest)) if rest[n] in (";", "+")), None)
            yield tuple(None if word == "{}" else word for word in rest[at:end])
    elif name in _WRAPPERS and not (name == "command" and rest[:1] in (("-v",), ("-V",))):
        for inner in _operands(name, rest):
            if name == "watch" and None not in inner:
                yield " ".join(filter(None, inner))
            elif inner and (inner[0] or "").startswith("-"):  # as in `flock file -c script`
                yield from _run_by_shell(inner)
            else:
                yield inner + UNKNOWN if name == "xargs" and inner else inner


def _run_by_shell(rest: Words) -> Iterator[Words | str]:
    if any(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*|--command", word or "") for word in rest):
        yield from (UNKNOWN if w is None else w for w in rest if not (w or "").startswith("-"))
        return
    script = next((word for word in rest if not re.fullmatch(r"-[enuvx]+", word or "")), None)
    if not (script and re.match(r"(?![-+]|/dev/|/proc/)|--version", script)):
        yield UNKNOWN  # it may read its commands from its input


def _operands(name: str, rest: Words) -> Iterator[Words]:
    """The rest of a wrapper's words, from each place at which its command may begin."""
    at, skipped = 0, int(name in _AFTER_AN_OPERAND)
    while at < len(rest) and (word := rest[at]) is not None:
        if name == "env" and re.match(r"-[iv0]*S|--s", word):
            yield UNKNOWN
        if not (word.startswith("-") or re.match(r"\w+=", word)):
            break
        is_short = re.fullmatch(r"-[a-zA-Z0-9]+", word)
        valued = [n for n, letter in enumerate(word) if letter in _WRAPPERS[name]]
        at += 2 if is_short and valued[:1] == [len(word) - 1] else 1
        following = rest[at] if at < len(rest) else None
        if re.fullmatch(r"--[\w-]+", word) and following and not following.startswith("-"):
            yield rest[at + skipped :]  # that word may or may not be the option's value
            at += 1
    if name in ("sudo", "doas") and at >= len(rest):
        yield UNKNOWN  # it may start a shell
    yield rest[at + skipped :]


def wrapped_by(words: Sequence[str]) -> list[tuple[str, ...]]:
    """The known words of the command that a wrapper such as `timeout` runs."""
    inner = run_by((*words,)) if name_of(words[0]) in _WRAPPERS else ()
    whole = (each for each in inner if isinstance(each, tuple) and each and each[0])
    return [tuple(word for word in each if word is not None) for each in whole]


def started_by(words: Words) -> Words:
    """What a runner or an interpreter starts, as in `uv run pytest` or `bash deploy.sh`."""
    name = name_of(words[0] or "")
    at = 1 if _RUNNERS.fullmatch(name) else 2
    if at == 2 and not (words[1:] and _RUNNERS.fullmatch(f"{name} {words[1]}")):
        return ()
    while at < len(words) and (word := words[at] or "").startswith("-"):
        if word == "-c":  # code follows
            return ()
        at += 2 if _RUNNER_VALUES.fullmatch(word) else 1
    return words[at:] if any(words[at : at + 1]) else ()


def stem_for_any_arguments(words: Sequence[str]) -> str | None:
    """The start of a command, such as `git status`, if it is safe to allow whatever follows."""
    found = _ANY_ARGUMENTS.match(" ".join(words))
    return found[0] if found and found[0].split() == [*words[: found[0].count(" ") + 1]] else None
