"""The store's URL. A slip can put the password in any part of it, so no error repeats any part."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from callboard.messages.errors import CallboardError

NAME_BYTES = 63  # PostgreSQL cuts a longer name short, and then quotes what is left

_DEFAULTS = {
    "application_name": "callboard",
    "keepalives_interval": "2",
    "keepalives_count": "5",
}
# Stricter than libpq, which would send a misplaced password to a name server or the server's log.
_FORM = re.compile(
    r"""
    postgres(ql)?://
    ( [^:@/?;&=,\s]* (:[^@/]*)? @ )?  # user and password
    [^@/?;&=\s]*                      # hosts and ports
    ( / [^:@?;&=\s]* )?               # database
    ( \? [^@]* )?                     # parameters
    """,
    re.VERBOSE,
)
_PASSWORD = re.compile(r"(password|passwd|pwd)\s*[=:]", re.IGNORECASE)
_SETTING = re.compile(r"\s*(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)\s*")


class HostEntry(NamedTuple):
    host: str
    hostaddr: str
    port: str


class Url:
    """Raises `store.invalid_url`. What the URL leaves out comes from libpq's variables."""

    def __init__(self, url: object) -> None:
        with suppress(psycopg.Error, ValueError):  # their messages quote it
            given = _parameters(url)
            self.parameters = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
            self.hosts = self._hosts()
            self.connect_timeout = max(0, int(self.get("connect_timeout") or 0))
            cut = [value.encode()[:NAME_BYTES].decode(errors="ignore") for value in given.values()]
            self._words = _words(" ".join([*given.values(), *cut]))
            return
        raise CallboardError(
            "store.invalid_url",
            "The store's URL is not valid. Write it as "
            "postgresql://user:password@host:5432/database?name=value&name=value, with only "
            "libpq's parameters, and percent-encode any punctuation in a name or the password.",
        )

    def get(self, name: str) -> str:
        return self.parameters.get(name, os.environ.get(f"PG{name.upper()}", ""))

    def settings(self) -> dict[str, str]:
        """What `options` sets, for a pooler that does not pass it on."""
        if _SETTING.sub("", options := self.get("options")).strip():
            text = "Through a pooler, the URL's `options` can hold only -c name=value."
            raise CallboardError("store.unsupported", text)
        return {
            name.replace("-", "_"): re.sub(r"\\(.)", r"\1", value)
            for name, value in _SETTING.findall(options)
        }

    def hidden_in(self, text: str) -> str:
        """Hide what is quoted, and each of the URL's words: not every server uses quotes."""
        text = re.sub(r'"(?!callboard_\w+")\S[^"]*"(?!\w)', "***", text)
        return " ".join("***" if _words(each) & self._words else each for each in text.split())

    def _hosts(self) -> list[HostEntry]:
        names, addresses, ports = (self.get(name).split(",") for name in HostEntry._fields)
        if not all(re.fullmatch(r"\d{0,5}", port) for port in ports):
            raise ValueError
        count = max(len(names), len(addresses))
        lists = [each * count if len(each) == 1 else each for each in (names, addresses, ports)]
        return [HostEntry(*parts) for parts in zip(*lists, strict=True)]


def _parameters(url: object) -> dict[str, str]:
    if not (isinstance(url, str) and _FORM.fullmatch(url.strip())):
        raise ValueError
    given = {name: str(value) for name, value in conninfo_to_dict(url.strip()).items()}
    if any(_PASSWORD.search(value) for name, value in given.items() if "password" not in name):
        raise ValueError
    return given


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
