"""The WebSocket commands with which a page reads a session. Each docstring is its summary."""

from __future__ import annotations

import time
from typing import Any

from attrs import frozen

from callboard.actors.ports import ImageKey, Page
from callboard.messages import events, requests
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.requests import Count, SessionRequest, Text
from callboard.server.call import Admitted
from callboard.server.display import Display, diff_of
from callboard.server.rendering import diffs
from callboard.server.rest import Kind
from callboard.server.stretches import stretch_until
from callboard.view.fold import begins_afresh

PAGE_TURNS = 12
_NEAR = 256  # events from the log's end, from where it is read and not searched


@frozen(kw_only=True)
class Frame:
    seq: int | None
    items: list[Any]  # as in an `items` frame


@frozen(kw_only=True)
class Turns:
    frames: list[Frame]
    after: int  # the `until` of the page before, or 0 if there is none
    until: int  # the `after` from which to subscribe
    now: float  # by the server's clock
    joins: str | None  # a long turn that a later page has begun, whose earlier steps these are


@frozen(kw_only=True)
class Origin:
    parent: str | None
    work_dir: str
    preview: str  # the start of the first prompt


@frozen(kw_only=True)
class ReadTurns(SessionRequest[Turns]):
    """The last turns of a log, or those up to `until`, as items. It does not load the session."""

    until: Count | None = None


@frozen
class ReadOrigin(SessionRequest[Origin]):
    """What a page that opens at the end of a log would not see."""


@frozen(kw_only=True)
class ReadAttachment(SessionRequest[bytes]):
    """A picture or a document that the event `seq` names."""

    seq: Count
    attachment_id: Text


@frozen(kw_only=True)
class ReadDiff(SessionRequest[list[Any]]):
    """The change that a pending approval would make to a file, as nodes."""

    tool_use_id: Text


Command = ReadTurns | ReadOrigin | ReadAttachment | ReadDiff
COMMANDS: dict[str, Kind] = {
    "turns": ReadTurns,
    "origin": ReadOrigin,
    "attachment": ReadAttachment,
    "diff": ReadDiff,
}


async def carry_out(call: Admitted, command: Command) -> object:
    match command:
        case ReadTurns():
            return await _turns(call, command.until)
        case ReadOrigin():
            return await _origin(call)
        case ReadAttachment():
            return await _attachment(call, command)
        case ReadDiff():
            return await _diff(call, command.tool_use_id)


async def _turns(call: Admitted, until: int | None) -> Turns:
    assert call.session_id
    following = [] if until is None else await _read(call, until, 1)
    if until is None or not following:
        last = await _last_seq(call)
        until = last if until is None else min(until, last)
    joins = next((event.turn_id for event in following if not begins_afresh(event)), None)
    turns = 1 if joins else PAGE_TURNS
    after, logged = await stretch_until(call.host.store, call.session_id, until, turns=turns)
    display, frames = Display(call, after), []
    for event in logged:
        items = await display.apply(event)
        if joins:
            items = [item for item in items if item.type not in ("turn_start", "span")]
        if items and event.seq != after:
            frames.append(Frame(seq=event.seq, items=items))
    return Turns(frames=frames, after=after, until=until, now=time.time(), joins=joins)


async def _last_seq(call: Admitted) -> int:
    """A store finds any `seq` quickly, so a few probes find the last."""
    low, high = 0, _NEAR
    while await _read(call, high, 1):
        low, high = high, high * 16
    while high - low > _NEAR:
        middle = (low + high) // 2
        low, high = (middle, high) if await _read(call, middle, 1) else (low, middle)
    while page := await _read(call, low, _NEAR):
        low = page[-1].seq or high
    return low


async def _origin(call: Admitted) -> Origin:
    first = [call.as_sent(event).payload for event in await _read(call, 0, 20)]
    prompts = (
        each.text
        for each in first
        if isinstance(each, events.PromptQueued) or getattr(each, "role", None) == "user"
    )
    settings = (await (await call.session()).config()).settings
    now = events.SessionConfigured(
        work_dir=str(settings.work_dir), instructions=None, permission=settings.permission, tools=()
    )
    return Origin(
        parent=getattr(first[0], "parent", None),
        work_dir=getattr(_as_sent(call, now), "work_dir", ""),
        preview=next(prompts, "")[:200],
    )


async def _attachment(call: Admitted, wanted: ReadAttachment) -> bytes:
    """The event must name it as the client sees it, since the host may keep attachments back."""
    assert call.session_id
    for event in await _read(call, max(wanted.seq - 1, 0), 1):
        if wanted.attachment_id in events.attachment_ids(call.as_sent(event).payload):
            key = ImageKey(session_id=call.session_id, image_id=wanted.attachment_id)
            if (data := await call.host.store.get_image(key)) is not None:
                return data
    raise CallboardError("request.not_found", f"Event {wanted.seq} has no such attachment.")


async def _diff(call: Admitted, key: str) -> object:
    status = await (await call.session()).send(requests.GetStatus())
    sent = getattr(_as_sent(call, events.StatusUpdate(status=status)), "status", None)
    for asked in sent.pending_approvals if sent else ():
        if asked.tool_use_id == key:
            texts = diffs.texts_of(asked.tool_name, asked.input, asked.replaces)
            return rendered.nodes if (rendered := await diff_of(call, key, texts)) else ()
    raise CallboardError("approval.not_pending", f"No approval is pending for {key[:80]!r}.")


def _as_sent(call: Admitted, payload: events.Payload) -> object:
    """What the host's redaction leaves of a fact that is not read from the log."""
    assert call.session_id
    event = Event(
        session_id=call.session_id, seq=None, ts=time.time(), turn_id=None, payload=payload
    )
    return call.as_sent(event).payload


async def _read(call: Admitted, after: int, limit: int) -> list[Event]:
    assert call.session_id
    page = Page(session_id=call.session_id, after=after, limit=limit, max_bytes=2**20)
    return await call.host.read(page)
