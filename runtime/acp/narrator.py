"""Tells a session's events to an editor, as session updates."""

from __future__ import annotations

import base64
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from acp import schema

from callboard import Event, Session, Status, events
from callboard.acp.cards import Card, verbatim
from callboard.actors.ports import ImageKey
from callboard.messages.values import Image

LIVE_OUTPUT_CHARS = 4_000  # each update replaces the last, so it repeats all that is to be seen
_FENCE = re.compile(r"^ *(```+)", re.MULTILINE)

Chunk = type[schema.AgentMessageChunk | schema.AgentThoughtChunk]


class Narrator:
    def __init__(self, session: Session, send: Callable[[Any], Awaitable[None]]) -> None:
        self._session = session
        self._send = send
        self._is_live = False
        self._own: set[str] = set()  # open prompts that the editor sent, and so already shows
        self._cards: dict[str, Card] = {}
        self._block: list[str] = []  # what has been sent of the block that is streaming
        self._message_id = _new_id()
        self._has_spoken = False  # in this request
        self._usage: schema.UsageUpdate | None = None

    async def replay(self, logged: AsyncIterator[Event]) -> None:
        """Tell the history, less the replies that failed."""
        held: list[object] = []
        async for event in logged:
            match payload := event.payload:
                case events.ModelText() | events.ModelThinking() | events.ToolRequested():
                    held.append(payload)
                case events.RequestFailed() if payload.kind != "cancelled":
                    held.clear()
                case events.ToolCancelled(reason="request-failed"):
                    pass
                case events.RequestCompleted() | events.ToolCancelled() | events.TurnEnded():
                    for settled in (*held, payload):
                        await self.tell(settled)
                    held.clear()
                case _:
                    await self.tell(payload)
        for unsettled in held:
            await self.tell(unsettled)
        self._is_live = True

    async def tell(self, payload: object) -> None:
        match payload:
            case events.TextDelta():
                await self._stream(schema.AgentMessageChunk, payload.text, payload.snapshot)
            case events.ThinkingDelta():
                await self._stream(schema.AgentThoughtChunk, payload.text, payload.snapshot)
            case events.ModelText():
                await self._settle(schema.AgentMessageChunk, payload.text)
            case events.ModelThinking():
                await self._settle(schema.AgentThoughtChunk, payload.text)
            case events.RequestCompleted():
                self._has_spoken = False
            case events.RequestFailed():
                await self._disown(payload)
            case events.PromptQueued() if self._is_live and payload.source != "task":
                self._own.add(payload.prompt_id)
            case events.PromptDropped():
                self._own.discard(payload.prompt_id)
            case events.MessageAppended(source="task"):
                await self.note(payload.text.strip().partition("\n")[0])
            case events.MessageAppended() | events.CommandInvoked():
                if payload.prompt_id not in self._own:
                    await self._echo(payload.text, getattr(payload, "images", ()))
            case events.TurnEnded():
                await self._end_turn(payload)
            case events.CompactionStarted():
                await self.note("Compacting the history…")
            case events.CompactionEnded(outcome="done"):
                await self.note(f"Compacted {payload.tokens_before:,} tokens.")
            case events.CompactionEnded():
                await self.note(f"The compaction ended as {payload.outcome}.")
            case events.CommandOutput():
                await self.note(payload.message)
            case events.SessionName():
                await self._send(schema.SessionInfoUpdate(title=payload.name))
            case events.StatusUpdate():
                await self.gauge(payload.status)
            case events.ToolRequested():
                await self._announce(payload)
            case events.ApprovalRequested() if payload.tool_use_id not in self._cards:
                await self._announce(payload)  # a hook's or a subagent's, with no call in this log
            case _ if card := self._cards.get(getattr(payload, "tool_use_id", "")):
                await self._progress(card, payload)

    async def note(self, text: str) -> None:
        """Say something that is not the model's, as a message of its own."""
        block = schema.TextContentBlock(text="\n\n> " + text.replace("\n", "  \n> ") + "\n\n")
        await self._send(schema.AgentMessageChunk(content=block, message_id=_new_id()))

    async def gauge(self, status: Status) -> None:
        if context := status.context_usage:
            cost = schema.Cost(amount=status.cost, currency="USD") if status.cost else None
            usage = schema.UsageUpdate(used=context.tokens, size=context.window, cost=cost)
            if usage != self._usage:
                self._usage = usage
                await self._send(usage)

    def card(self, call: events.ToolRequested | events.ApprovalRequested) -> Card:
        work_dir = self._session._loader.settings.work_dir
        card = Card(call.tool_use_id, call.tool_name, call.input, work_dir)
        return self._cards.setdefault(card.id, card)

    # Messages

    async def _stream(self, kind: Chunk, text: str, is_all_so_far: bool) -> None:
        if text := text[sum(map(len, self._block)) :] if is_all_so_far else text:
            self._block.append(text)
            self._has_spoken = True
            block = schema.TextContentBlock(text=text)
            await self._send(kind(content=block, message_id=self._message_id))

    async def _settle(self, kind: Chunk, text: str) -> None:
        await self._stream(kind, text, True)
        self._block, self._message_id = [], _new_id()

    async def _disown(self, failure: events.RequestFailed) -> None:
        """A chunk cannot be taken back, so the broken reply is closed off and marked."""
        said = "".join(self._block)
        if len(fences := _FENCE.findall(said)) % 2:
            await self._stream(schema.AgentMessageChunk, f"\n{fences[-1]}", False)
        if self._has_spoken and failure.kind != "cancelled":
            await self.note("The unfinished reply above was discarded.")
        if failure.retry_in is not None:
            await self.note(f"{failure.message} Trying again in {failure.retry_in:.1f} s.")
        self._block, self._message_id, self._has_spoken = [], _new_id(), False

    async def _echo(self, text: str, images: Sequence[Image]) -> None:
        message_id = _new_id()
        for block in (schema.TextContentBlock(text=text), *await self._pictures(images)):
            await self._send(schema.UserMessageChunk(content=block, message_id=message_id))

    async def _pictures(self, images: Sequence[Image]) -> list[Any]:
        store, session_id = self._session._host.store, self._session.id
        return [
            schema.ImageContentBlock(data=base64.b64encode(data).decode(), mime_type=i.media_type)
            for i in images
            if (data := await store.get_image(ImageKey(session_id=session_id, image_id=i.id)))
        ]

    async def _end_turn(self, ending: events.TurnEnded) -> None:
        for card in list(self._cards.values()):
            await self._finish(card, "failed", None)
        is_answered_with_it = ending.outcome == "failed" and self._own & set(ending.prompt_ids)
        if ending.error and not is_answered_with_it:
            await self.note(ending.error.message)
        self._own -= set(ending.prompt_ids)
        self._block, self._message_id, self._has_spoken = [], _new_id(), False

    # Calls

    async def _announce(self, call: events.ToolRequested | events.ApprovalRequested) -> None:
        card = self.card(call)
        await self._send(schema.ToolCallStart(**card.heading, status="pending", content=card.diff))

    async def _progress(self, card: Card, payload: object) -> None:
        match payload:
            case events.ToolScreened(input=dict(rewritten)):
                card.input = rewritten
                await self._send(schema.ToolCallProgress(**card.heading, content=card.diff))
            case events.ToolStarted():
                await self._update(card, "in_progress", card.diff)
            case events.ToolDelta():
                card.output = (card.output + payload.text)[-LIVE_OUTPUT_CHARS:]
                await self._update(card, "in_progress", verbatim(card.output))
            case events.ToolCompleted(stop_reason="completed"):
                pictures = await self._pictures(payload.images)
                shown = [schema.ContentToolCallContent(content=block) for block in pictures]
                await self._finish(card, "completed", card.diff or verbatim(payload.output) + shown)
            case events.ToolCompleted(output=text) | events.ToolCancelled(model_text=text):
                await self._finish(card, "failed", verbatim(text))
            case events.ApprovalResolved() if "." in card.id:
                await self._finish(card, "completed" if payload.approved else "failed", None)

    async def _finish(
        self, card: Card, status: schema.ToolCallStatus, content: list[Any] | None
    ) -> None:
        del self._cards[card.id]
        await self._update(card, status, content)

    async def _update(
        self, card: Card, status: schema.ToolCallStatus, content: list[Any] | None
    ) -> None:
        update = schema.ToolCallProgress(tool_call_id=card.id, status=status, content=content)
        await self._send(update)


def _new_id() -> str:
    return str(uuid.uuid4())
