"""Reads the request of the AI SDK's chat transport. Fields that are not named here are ignored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from callboard.server.front_ends.inputs import (
    Answer,
    Attachment,
    ChatInput,
    Said,
    text_of,
    tool_spec,
)


class UiApproval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class UiPart(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: UiApproval | None = None


class UiMessage(Struct):
    id: str
    role: Literal["user", "assistant", "system"]
    parts: list[UiPart]


class UiTool(Struct):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class UiChatRequest(Struct, rename="camel"):
    id: str
    messages: list[UiMessage] = []
    message: UiMessage | None = None  # from a transport that sends only the last one
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    tools: dict[str, UiTool] | None = None  # as assistant-ui sends them
    metadata: Any = None

    def spoken(self) -> list[UiMessage]:
        messages = self.messages or [*filter(None, [self.message])]
        return [message for message in messages if message.role != "system"]

    def reply(self) -> UiMessage | None:
        """The message that the client will add to, if it does not begin a new one."""
        return next((each for each in self.spoken()[-1:] if each.role == "assistant"), None)

    def chat(self) -> ChatInput:
        messages, reply, tools = self.spoken(), self.reply(), self.tools or {}
        replies = [message for message in messages if message.role == "assistant"]
        # Only assistant-ui sends both. It gives an edit a new id, and keeps the old as a branch.
        branches = bool(self.messages) and None not in (self.tools, self.metadata)
        return ChatInput(
            thread_id=self.id,
            history=[_said(message) if message.role == "user" else None for message in messages],
            answers=[answer for last in replies[-1:] for answer in _answers(last)],
            tools=[tool_spec(name, t.description, t.parameters) for name, t in tools.items()],
            reply_id=reply.id if reply else None,
            is_whole=branches,
            edits_keep_ids=not branches,
            has_originals=True,
        )


def _said(message: UiMessage) -> Said:
    text = "\n".join(part.text for part in message.parts if part.type == "text")
    files = (part for part in message.parts if part.type == "file")
    return Said(
        message.id, text, [Attachment(f.url, f.media_type, f.filename or "") for f in files]
    )


def _answers(reply: UiMessage) -> Iterator[Answer]:
    for part in reply.parts:
        key, approval = part.tool_call_id, part.approval
        if part.state == "approval-responded" and approval and approval.approved is not None:
            yield Answer(id=approval.id, approved=approval.approved, text=approval.reason)
        elif key and part.state == "output-available" and not part.provider_executed:
            yield Answer(id=key, text=text_of(part.output))
        elif key and part.state == "output-error" and not part.provider_executed:
            yield Answer(id=key, text=part.error_text or "", failed=True)
