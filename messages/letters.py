"""What hosts send one another. Letters come in order, but a failure may lose some."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from callboard.messages.errors import ErrorInfo


class _Letter(msgspec.Struct, tag=True):
    session_id: str
    token: int  # of the claim that it is about: under any other, it is ignored


class Follow(_Letter):
    """Send me this session's events for a while. It is repeated on every round."""

    sender: str


class Forward(_Letter):
    """A request. It is sent again on every round until it is answered, and carried out once."""

    sender: str
    number: int
    name: str  # of a request in the request table
    fields: Any


class Answer(_Letter):
    number: int
    value: Any = None
    error: ErrorInfo | None = None


class _Item(msgspec.Struct, tag=True, array_like=True, gc=False):
    after: int  # the `seq` that it follows
    size: int  # that it counts for in a subscriber's buffer


class Line(_Item):
    """An event, as the codec writes it."""

    is_durable: bool
    line: bytes


class Pieces(_Item):
    """Deltas of one kind that came together."""

    ts: float
    turn_id: str | None
    is_thinking: bool
    pieces: Sequence[str]


class News(_Letter):
    after: int  # the events up to this one have been sent before, or never will be
    items: list[Line | Pieces]


class Ended(_Letter):
    """The sender no longer has the session."""

    closed: bool


class RemoveOutput(msgspec.Struct, tag=True):
    """These sessions were deleted, so remove their command output from your home."""

    sender: str
    number: int
    session_ids: list[str]


class OutputRemoved(msgspec.Struct, tag=True):
    number: int


Letter = Follow | Forward | Answer | News | Ended | RemoveOutput | OutputRemoved
