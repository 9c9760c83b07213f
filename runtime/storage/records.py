"""Finds the records in a log's bytes, whatever a crash or an editor has left between them."""

from __future__ import annotations

import codecs
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from attrs import define

from callboard.messages import codec
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event

# A tool's input could hold such an object too, but there it would not end its line.
RECORD_START = re.compile(rb'\{"seq":\d+,')
_OPENING = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"')
_HEAD_BYTES = 32  # enough for RECORD_START
CHUNK = 2**20
MAX_STARTS = 8  # tried in one damaged line, from its end


@define(weakref_slot=False)
class Piece:
    """A record, or with `seq` 0, bytes that are none. `event` is None for a type we do not know."""

    data: bytes
    seq: int = 0
    event: Event | None = None

    @property
    def line(self) -> bytes:
        return self.data.rstrip() + b"\n"


def lines(file: BinaryIO) -> Iterator[bytes]:
    """A file's lines. Damage can be of any length, so a long stretch of it comes in parts."""
    while chunk := file.readline(CHUNK):
        parts = [chunk]
        while chunk and not chunk.endswith(b"\n"):
            if len(chunk) == CHUNK and (b"\0" in chunk or not _OPENING.match(parts[0])):
                held = b"".join(parts)
                cut = _end_of_damage(held)
                yield held[:cut]
                parts = [held[cut:]]
            parts.append(chunk := file.readline(CHUNK))
        yield b"".join(parts)


def _end_of_damage(held: bytes) -> int:
    """A whole record may follow it on the same line."""
    zeros_end = held.rfind(b"\0") + 1
    start = RECORD_START.search(held, max(zeros_end, 1))
    return start.start() if start else max(zeros_end, len(held) - _HEAD_BYTES)


def pieces(lines: Iterable[bytes], session_id: str, after: int = 0) -> Iterator[Piece]:
    """All but the blank lines. A record whose number is out of order counts as damage."""
    last = after
    after_gap: Piece | None = None  # held until the next record tells a gap from a wrong number
    for line in lines:
        whole = _piece(line, session_id)
        for piece in (whole,) if whole.seq else _salvaged(line, session_id):
            if after_gap and piece.seq:
                if last < piece.seq < after_gap.seq:
                    yield Piece(after_gap.data)
                else:
                    last = after_gap.seq
                    yield after_gap
                after_gap = None
            if last and piece.seq > last + 1:
                after_gap = piece
            elif piece.seq > last:
                last = piece.seq
                yield piece
            elif piece.data.strip():
                yield Piece(piece.data)
    if after_gap:
        yield after_gap


def records(lines: Iterable[bytes], session_id: str) -> Iterator[Piece]:
    return (piece for piece in pieces(lines, session_id) if piece.seq)


def _piece(data: bytes, session_id: str) -> Piece:
    try:
        piece = Piece(data, *codec.decode(session_id, data))
    except ValueError:
        return Piece(data)
    has_lost_its_type = piece.event is None and holds_settings(data)
    return Piece(data) if has_lost_its_type else piece


def holds_settings(data: bytes) -> bool:
    """Whether it looks like a `session.configured`, even with a few of its bytes damaged."""
    return any(
        sign in data for sign in (b'"session.configured"', b'"own_keys":[', b'"session_budget":')
    )


def _salvaged(line: bytes, session_id: str) -> tuple[Piece, ...]:
    """Zeros or a torn record may share a line with a whole record at either end of it."""
    line = line.removeprefix(codecs.BOM_UTF8)
    starts = (match.start() for match in RECORD_START.finditer(line) if line.endswith(b"\n"))
    endings = (_piece(line[start:], session_id) for start in deque(starts, MAX_STARTS))
    last = next((piece for piece in endings if piece.seq), Piece(b""))
    head, zero, rest = line.removesuffix(last.data).partition(b"\0")
    first = _piece(head, session_id)
    return (first, Piece(zero + rest), last) if first.seq else (Piece(head + zero + rest), last)


def creation(session_id: str, first_line: bytes) -> Event:
    _, event = codec.decode(session_id, first_line)
    if not (event and event.type == "session.created"):
        raise CallboardError("log.damaged", f"Session {session_id} has lost its first event.")
    return event


def events_in(session_id: str, lines: Iterable[bytes]) -> list[Event]:
    """Decode lines that were stored whole. Types that this release does not know are left out."""
    try:
        return [event for line in lines if (event := codec.decode(session_id, line)[1])]
    except ValueError as error:
        text = f"A line of session {session_id} was changed in its store: {error}"
        raise CallboardError("log.damaged", text[:500]) from error
