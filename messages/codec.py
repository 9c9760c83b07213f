"""Events to and from the JSON lines of the log."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

import cattrs
import msgspec

from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, Payload
from callboard.messages.json_safe import from_json, to_json

FORMAT = 2
MAX_SEQ = 2**53
PAYLOADS: dict[str, type[Payload]] = {
    kind.type: kind
    for kind in vars(events).values()
    if isinstance(kind, type) and issubclass(kind, Payload) and kind is not Payload
}


class _Record(msgspec.Struct, gc=False):
    seq: Annotated[int, msgspec.Meta(le=MAX_SEQ)]
    ts: float
    type: str
    turn_id: str | None = None
    payload: msgspec.Raw = msgspec.Raw(b"null")


_converter = cattrs.Converter(detailed_validation=False)
_MISSHAPEN = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(RecursionError, cattrs.errors.CattrsError),
)
_envelope = msgspec.json.Decoder(_Record).decode


@cache
def _decoder(event_type: str) -> Callable[[msgspec.Raw], Payload]:
    """It builds the class straight from the bytes, which makes a long log quick to resume."""
    return msgspec.json.Decoder(PAYLOADS[event_type]).decode


def encode(event: Event) -> bytes:
    payload = event.payload
    record = {
        "seq": event.seq,
        "ts": event.ts,
        "turn_id": event.turn_id,
        "type": payload.type,
        # msgspec alone is quicker, but it sorts the fields, and people read the log.
        "payload": _converter.unstructure(payload) if payload.durable else payload,
    }
    return to_json(record) + b"\n"


def line_of(event: Event) -> bytes:
    """As `encode`, for the log.

    A reader of format 1 skips types that it does not know, and checks the format only in a
    `session.created`. So an upgrade is stored under that type, which makes such a reader refuse.
    """
    line = encode(event)
    if type(event.payload) is events.LogUpgraded:
        return line.replace(b'"log.upgraded"', b'"session.created"')
    return line


def decode(session_id: str, line: bytes) -> tuple[int, Event | None]:
    """Return a line's `seq` and its event, which is None if its type is unknown.

    Raises ValueError if the line is not a record.
    """
    try:
        if not line.isascii():
            line.decode()  # msgspec would pass over bad bytes in a field's name
        record = _envelope(line)
        if payload := _exact(record):
            seq, ts, turn_id = record.seq, record.ts, record.turn_id
            return seq, Event(
                session_id=session_id, seq=seq, ts=ts, turn_id=turn_id, payload=payload
            )
        return record.seq, event_of(session_id, from_json(line))
    except _MISSHAPEN as error:
        raise ValueError(f"not a log record: {error!r}") from error


def _exact(record: _Record) -> Payload | None:
    """None for an unknown type, for values that need converting, and where a format is named."""
    try:
        return None if record.type == "session.created" else _decoder(record.type)(record.payload)
    except (KeyError, msgspec.ValidationError):
        return None


def event_of(session_id: str, record: Mapping[str, Any]) -> Event | None:
    if (kind := PAYLOADS.get(record["type"])) is None:
        return None
    if kind is events.SessionCreated and (found := record["payload"]["format"]) > FORMAT:
        raise CallboardError(
            "log.newer_format",
            f"The log of session {session_id} has format {found}, and this release reads "
            f"up to {FORMAT}. Upgrade callboard to open it.",
        )
    if kind is events.SessionCreated and "upgraded_from" in record["payload"]:
        kind = events.LogUpgraded
    return Event(
        session_id=session_id,
        seq=None if record["seq"] is None else int(record["seq"]),
        ts=float(record["ts"]),
        turn_id=record.get("turn_id"),
        payload=_converter.structure(record["payload"], kind),
    )
