"""Checks of what the user gave, before any of it is used or quoted."""

from __future__ import annotations

import codecs
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from attrs import asdict
from cyclopts import App

from callboard import CallboardError, Limits
from callboard.messages.errors import invalid_argument

_SECRET = re.compile(
    r"""
      postg[\w+]*(:/|//.*@)  # a PostgreSQL URL, even one that has lost a character
    | ://[^/]*@              # a user and a password under any other scheme
    | ^[^/\s]*:[^/\s]*@      # or under none
    | password\s*=
    """,
    re.IGNORECASE | re.VERBOSE,
)
_FLAG = re.compile(r"(-[\w-]*=?)?")
_HIDDEN = "<a URL or password>"
_MAY_HOLD_ONE = ("store", "source", "target", "server", "prompt", "instructions")
_WHERE = "Give a database's URL to --store, or in $CALLBOARD_STORE."


def without_misplaced_secrets(app: App, arguments: Sequence[str]) -> Sequence[str]:
    """Return the arguments to run with, or raise if a password is in the wrong place.

    Errors quote arguments, and folders are named after them. So a masked copy is parsed first.
    """
    for name in ("CALLBOARD_HOME", "CALLBOARD_MODEL"):
        if _SECRET.search(os.environ.get(name, "")):
            raise invalid_argument(f"${name} cannot be a URL or a password. {_WHERE}")
    masked = [_masked(argument) for argument in arguments]
    if masked == list(arguments) or {"--help", "-h"} & {*masked}:
        return masked
    _, bound, _ = app.parse_args(masked, exit_on_error=False)
    given = dict(bound.arguments)
    if "flags" in given:  # those of `bench`, each of which counts by its own name
        given |= asdict(given.pop("flags"))
    for name, value in given.items():
        if _HIDDEN in str(value) and name not in _MAY_HOLD_ONE:
            what = name.replace("_", " ")
            raise invalid_argument(f"The {what} cannot be a URL or a password. {_WHERE}")
    return arguments


def _masked(argument: str) -> str:
    flag = _FLAG.match(argument)
    assert flag
    return flag[0] + _HIDDEN if _SECRET.search(argument) else argument


def read_prompt(argument: str) -> str:
    """The prompt of `run`: the argument itself, or for `-`, all of standard input."""
    if re.fullmatch(r"--?\w\S*", argument):
        raise invalid_argument(f"There is no option {_masked(argument)}. See: callboard run --help")
    if _SECRET.search(argument) and len(argument.split()) == 1:
        raise invalid_argument("A URL or a password alone is no task. See: callboard run --help")
    if argument != "-":
        return exact_text(argument, "The prompt")
    most = Limits().max_prompt_chars
    most_bytes = len(codecs.BOM_UTF8) + 4 * most
    data = sys.stdin.buffer.read(most_bytes + 1) if sys.stdin else b""
    if len(data) > most_bytes:
        raise CallboardError(
            "prompt.too_large",
            f"The prompt has more than {most:,} characters, which is the limit. "
            "Put the text in a file, and name the file.",
        )
    return exact_text(data, "The prompt")


def text_of_file(flag: str, path: Path, most_mib: int) -> str:
    """The file that a flag names. It may be a pipe, so it is read once."""
    what, most = f"{flag} {path}", most_mib * 2**20
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise invalid_argument(f"{what} cannot be read: {error.strerror}.") from None
    if len(data) > most:
        raise invalid_argument(f"{what} is larger than the limit of {most_mib} MiB.")
    return exact_text(data, what)


def exact_text(given: bytes | str, what: str) -> str:
    """Refuse what is not UTF-8. In a `str`, the bytes that did not decode stand as surrogates."""
    data = given if isinstance(given, bytes) else given.encode(errors="surrogateescape")
    if b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise invalid_argument(f"{what} is not UTF-8 text: it looks like UTF-16, or binary data.")
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        cause = f"line {line} has the byte 0x{data[error.start]:02X}"
        raise invalid_argument(f"{what} is not UTF-8 text: {cause}.") from None
