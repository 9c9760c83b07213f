"""Reads AG-UI's RunAgentInput. Fields that are not named here are ignored."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from callboard.messages.errors import invalid_argument
from callboard.messages.json_safe import JsonObject
from callboard.server.front_ends.inputs import (
    Answer,
    Attachment,
    ChatInput,
    Said,
    shaped,
    text_of,
    tool_spec,
)

SEEN = "callboard"  # the key in the client's state under which each run notes what it has shown


class AgUiSeen(Struct):
    messages: list[str]  # the user's, by their keys
    turn: str | None = None  # the last that it has seen end


class AgUiSource(Struct, rename="camel"):
    type: Literal["data", "url", "file"]
    value: str
    mime_type: str | None = None


class AgUiPart(Struct, rename="camel"):
    type: str
    text: str = ""
    source: AgUiSource | None = None
    metadata: Any = None
    # Before 1.0, a part of the type "binary" had these in place of a source.
    mime_type: str | None = None
    data: str | None = None
    url: str | None = None
    filename: str | None = None


class AgUiCall(Struct):
    id: str


class AgUiMessage(Struct, rename="camel"):
    id: str
    role: Literal["user", "assistant", "tool", "system", "developer", "reasoning", "activity"]
    content: str | list[AgUiPart] | dict[str, Any] | None = None
    tool_call_id: str | None = None
    tool_calls: list[AgUiCall] | None = None
    error: str | None = None


class AgUiTool(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class AgUiContext(Struct):
    description: str
    value: str


class AgUiResume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunAgentInput(Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[AgUiMessage]
    tools: list[AgUiTool] | None = None
    context: list[AgUiContext] | None = None
    resume: list[AgUiResume] | None = None
    state: Any = None

    def chat(self) -> ChatInput:
        spoken = [m for m in self.messages if m.role in ("user", "assistant", "tool", "reasoning")]
        results = [_result(message) for message in spoken if message.role == "tool"]
        history = [_said(message) if message.role == "user" else None for message in spoken]
        noted = self.state.get(SEEN) if isinstance(self.state, dict) else None
        seen = None if noted is None else shaped(noted, AgUiSeen, f"$.state.{SEEN}")
        return ChatInput(
            thread_id=self.thread_id,
            history=history,
            seen_turn=seen.turn if seen else None,
            held=frozenset((*seen.messages, *(s.key for s in history if s))) if seen else None,
            is_whole=seen is not None,
            answers=[*results, *map(_answer, self.resume or ())],
            tools=[tool_spec(t.name, t.description, t.parameters) for t in self.tools or ()],
            context="\n\n".join(f"{c.description}:\n{c.value}" for c in self.context or ()),
        )


def _parts(message: AgUiMessage) -> list[AgUiPart]:
    if isinstance(message.content, str):
        return [AgUiPart("text", message.content)]
    if not isinstance(message.content, list):
        text = f"The content of the message {message.id[:80]!r} must be text or a list of parts."
        raise invalid_argument(text)
    return message.content


def _text(message: AgUiMessage) -> str:
    return "\n".join(part.text for part in _parts(message) if part.type == "text")


def _said(message: AgUiMessage) -> Said:
    attached = [_attachment(part) for part in _parts(message) if part.type != "text"]
    return Said(message.id, _text(message), attached)


def _attachment(part: AgUiPart) -> Attachment:
    source = part.source or AgUiSource(
        "data" if part.data else "url", part.data or part.url or "", part.mime_type
    )
    url = f"data:;base64,{source.value}" if source.type == "data" else source.value
    about: JsonObject = part.metadata if isinstance(part.metadata, dict) else {}
    name = part.filename or str(about.get("filename") or "")
    return Attachment(url, source.mime_type or part.type, name)


def _result(message: AgUiMessage) -> Answer:
    if message.tool_call_id is None:
        raise invalid_argument(f"The tool message {message.id[:80]!r} has no toolCallId.")
    text = message.error or (_text(message) if message.content else "")
    return Answer(id=message.tool_call_id, text=text, failed=bool(message.error))


def _answer(entry: AgUiResume) -> Answer:
    key, payload = entry.interrupt_id, entry.payload
    if entry.status == "cancelled":
        return Answer(id=key, is_cancelled=True, is_explicit=True)
    if not isinstance(payload, dict):
        payload = {"approved" if isinstance(payload, bool) else "answer": payload}
    if payload.get("editedArgs") is not None:
        raise invalid_argument("An approval cannot have editedArgs. Refuse it with a reason.")
    approved = payload.get("approved")
    text = payload.get("reason" if "approved" in payload else "answer")
    return Answer(
        id=key,
        approved=approved if isinstance(approved, bool) else None,
        text=None if text is None else text_of(text),
        is_explicit=True,
    )
