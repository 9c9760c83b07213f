"""What keeps a tenant, which is whoever has a Grant with metadata, from the host and the others."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from attrs import evolve

from callboard.messages import events
from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject


def without_instructions(event: Event) -> Event:
    if isinstance(event.payload, events.SessionCreated | events.SessionConfigured):
        return evolve(event, payload=evolve(event.payload, instructions=None))
    return event


def own_folder(parent: Path, metadata: JsonObject) -> Path:
    """Where a tenant works if its Grant names no roots."""
    name = hashlib.sha256(msgspec.json.encode(dict(metadata), order="sorted")).hexdigest()
    return parent / f"tenant-{name[:32]}"


def session_of_thread(metadata: JsonObject, thread_id: str) -> str:
    """The id of the session behind a chat client's thread, which differs for each tenant."""
    both = msgspec.json.encode([dict(metadata), thread_id], order="sorted")
    return f"thread-{hashlib.sha256(both).hexdigest()[:40]}"


def require_no_thread(session_id: str | None) -> None:
    """A tenant that chose such an id could lie in wait for somebody else's thread."""
    if re.fullmatch("thread-[0-9a-f]{40}", session_id or "", re.IGNORECASE):
        raise CallboardError("auth.forbidden", "Ids of this form are kept for chat threads.")


def make(folder: Path) -> None:
    """This blocks. If it fails, the check of the work folder says why."""
    with suppress(OSError):
        folder.parent.parent.mkdir(0o700, parents=True, exist_ok=True)  # it may be the home
        folder.mkdir(0o700, parents=True, exist_ok=True)


def require_unshared(folder: Path, own: Sequence[StrPath], shared: Sequence[Path]) -> None:
    """Refuse a session that works in a folder where other tenants do too. This blocks."""
    roots = [Path(root).expanduser().resolve() for root in own]
    is_shared = any(map(folder.is_relative_to, shared)) or any(
        root.is_relative_to(folder) for root in roots
    )
    if is_shared and not any(map(folder.is_relative_to, roots)):
        text = "This session works in a folder that tenants share. The host must give it another."
        raise CallboardError("session.outside_roots", text)
