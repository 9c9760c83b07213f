"""Writes the files of `callboard export`, and reads those and the logs in a home folder.

An export is the session's log, and then the log of each of its subagents, one event a line. A log's
first line also has its `session_id`, and `redacted` if it is. The first line that names an image or
a document also has its bytes, in `attachments`.
"""

from __future__ import annotations

import base64
import codecs
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import Factory, define, evolve, frozen

from callboard.actors.ports import ImageKey, LogStore, events_of
from callboard.messages import codec, events
from callboard.messages.checks import SESSION_ID, StrPath, valid_id
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import Event
from callboard.messages.json_safe import from_json, to_json
from callboard.storage import folder
from callboard.testing.redaction import Redactor

_IN_A_HOME = "log.jsonl"


@frozen
class Recording:
    path: Path
    events: Sequence[Event]  # of the session itself, without those of its subagents
    subagents: Mapping[str, Sequence[Event]] = Factory(dict)  # at any depth, by id
    attachments: Mapping[str, bytes] = Factory(dict)
    is_redacted: bool = False
    torn_ends: int = 0  # of logs that a host was writing, or died in writing; they are left out

    def attachment(self, key: ImageKey) -> bytes | None:
        """This blocks."""
        if key.image_id in self.attachments or self.path.name != _IN_A_HOME:
            return self.attachments.get(key.image_id)
        return folder.get_image(self.path.absolute().parent.parent / key.session_id, key.image_id)


async def exported(
    store: LogStore, session_id: str, *, redact: bool = False
) -> AsyncIterator[bytes]:
    """The lines of a session's export. It takes no lock."""
    redactor, attached = Redactor() if redact else None, set[str]()
    ids = [valid_id(session_id)]
    for each in ids:
        try:
            async for event in events_of(store, each, 0, codec.MAX_SEQ):
                ids += (child for child in _children([event]) if child not in ids)
                shown = redactor.event(event) if redactor else event
                more: dict[str, Any] = {}
                if event.seq == 1:
                    more = {"session_id": shown.session_id, "redacted": redact}
                for key in () if redact else events.attachment_ids(event.payload):
                    image = ImageKey(session_id=each, image_id=key)
                    if key not in attached and (data := await store.get_image(image)):
                        attached.add(key)
                        more.setdefault("attachments", {})[key] = base64.b64encode(data).decode()
                line = codec.encode(shown)
                yield line[:-2] + b"," + to_json(more)[1:] + b"\n" if more else line
        except CallboardError as error:
            if each == session_id or error.code != "session.not_found":
                raise  # a subagent may have been deleted, or never have started


def log_files(logs: StrPath | Iterable[StrPath]) -> list[Path]:
    """These files, and in each folder the logs of a home, or else every `.jsonl` at any depth."""
    found: list[Path] = []
    for path in map(Path, [logs] if isinstance(logs, str | os.PathLike) else logs):
        inside = [path]
        if path.is_dir():
            in_a_home = [*path.glob(f"sessions/[!.]*/{_IN_A_HOME}")]
            begun = [log for log in in_a_home if log.stat().st_size]
            inside = sorted(begun if in_a_home else path.rglob("*.jsonl"))
        if not inside:
            raise invalid_argument(f"There is no .jsonl file in {path}.")
        found += inside
    if not found:
        raise invalid_argument("Give at least one log.")
    return list(dict.fromkeys(found))


def read_recording(path: StrPath) -> Recording:
    """Raises unless every line is sound, but for the torn end of a host's own log. This blocks."""
    path = Path(path)
    found = _read(path)
    root, *_ = found.logs
    logs, torn = [*found.logs.values()], int(bool(found.torn))
    for log in logs if path.name == _IN_A_HOME else ():
        for child in _children(log):
            theirs = path.absolute().parent.parent / child / _IN_A_HOME
            if child not in found.logs and theirs.is_file():
                own = _read(theirs)
                found.logs[child] = next(iter(own.logs.values()))
                logs.append(found.logs[child])
                torn += bool(own.torn)
    first = found.logs.pop(root)
    return Recording(path, first, found.logs, found.attachments, found.is_redacted, torn)


def _children(log: Iterable[Event]) -> Iterator[str]:
    kinds = events.SubagentStarted, events.SubagentAssigned
    return (event.payload.session_id for event in log if isinstance(event.payload, kinds))


@define
class _File:
    path: Path
    logs: dict[str, list[Event]] = Factory(dict)
    attachments: dict[str, bytes] = Factory(dict)
    is_redacted: bool = False
    torn: str | None = None  # what is wrong with the lines since the last event
    _is_export: bool = False  # which no crash tears, so one that ends badly was cut short
    _log: list[Event] = Factory(list)
    _awaited: set[str] = Factory(set)  # the subagents, whose logs may follow
    _gap: str | None = None  # in the latest log, if no `log.repaired` has owned up to it

    def add(self, line: bytes, number: int) -> None:
        session_id = self._log[0].session_id if self._log else "recorded"
        try:
            seq, event = codec.decode(session_id, line)
            more = from_json(line) if seq == 1 or b'"attachments"' in line else {}
            for key, text in more.get("attachments", {}).items():
                self.attachments[key] = base64.b64decode(text, validate=True)
        except CallboardError:
            raise self._newer(f"line {number} names a later format") from None
        except (ValueError, TypeError, AttributeError):
            self.torn = self.torn or f"line {number} is not a whole event"
            if self._log and not self._is_export:
                return
        if self.torn:
            raise self.damaged(self.torn)
        if event and event.type == "session.created" and seq == 1:
            self._begin(event, more, number)
        elif not self._log:
            raise self.damaged("it does not begin with a session.created")
        elif event is None:
            raise self._newer(f"line {number} has an unknown type of event")
        elif seq <= (last := self._log[-1].seq or 0):
            raise self.damaged(f"line {number} is out of order")
        else:
            if seq > last + 1:
                self._gap = self._gap or f"events are missing before line {number}"
            if event.type == "log.repaired" and event.payload.lost_events:
                self._gap = None
            self._log.append(event)
            for child in _children([event]):
                if not SESSION_ID.fullmatch(child):  # it may be taken as a folder's name
                    raise self.damaged(f"line {number} names a subagent by what is not an id")
                self._awaited.add(child)

    def _begin(self, created: Event, more: Mapping[str, Any], number: int) -> None:
        self.end_log()
        named = self.path.absolute().parent.name if self.path.name == _IN_A_HOME else "recorded"
        try:
            session_id = valid_id(more.get("session_id", named))
        except CallboardError:
            session_id = "recorded"
        if self.logs and (session_id in self.logs or session_id not in self._awaited):
            raise self.damaged(f"another session begins on line {number}, and needs its own file")
        self._log = self.logs[session_id] = [evolve(created, session_id=session_id)]
        self._is_export |= "session_id" in more
        self.is_redacted |= bool(more.get("redacted"))

    def end_log(self) -> None:
        if self._gap:
            raise self.damaged(self._gap)

    def damaged(self, why: str) -> CallboardError:
        if self.logs:
            return CallboardError("log.damaged", f"{self.path} is damaged: {why}.")
        text = f"{self.path} is not a Callboard log: {why}. Make one with `callboard export`."
        return CallboardError("log.foreign", text)

    def _newer(self, why: str) -> CallboardError:
        text = f"{self.path} is from a newer release: {why}. Upgrade callboard to read it."
        return CallboardError("log.newer_format", text)


def _read(path: Path) -> _File:
    found = _File(path)
    try:
        with path.open("rb") as file:
            lines: Iterable[bytes] = file
            if file.peek(2).startswith(codecs.BOM_UTF16_LE):  # as PowerShell's `>` writes
                lines = file.read().decode("utf-16").encode().split(b"\n")
            for number, line in enumerate(lines, 1):
                record = line.removeprefix(codecs.BOM_UTF8).strip()
                if record and not record.startswith((b"#", b"//")):
                    found.add(record, number)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", error)
        raise CallboardError("log.unreadable", f"Cannot read {path}: {why}.") from None
    if not found.logs:
        raise found.damaged("it is empty")
    found.end_log()
    return found
