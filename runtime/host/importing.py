"""Turns messages in OpenAI's chat form into events. All of it blocks.

What it returns is valid for every provider: each call has an id of its own, arguments that are an
object, and one result straight after it.
"""

from __future__ import annotations

import base64
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, frozen

from callboard.messages import documents
from callboard.messages.checks import CALL_ID
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import MessageImported
from callboard.messages.json_safe import JsonObject, clean, parse_object
from callboard.messages.values import Document, Image, ImportedCall
from callboard.tools import images

MAX_MESSAGES = 10_000
MAX_MESSAGE_CHARS = 1_000_000
MAX_CHARS = 32_000_000  # of all its text, and the base64 of its pictures and files
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


@frozen
class History:
    messages: Sequence[MessageImported]
    attached: Mapping[str, bytes]  # what to store beside the log, by id


def checked_history(given: object) -> History:
    """An error names the index of the message that is at fault."""
    if not isinstance(given, list | tuple):
        raise invalid_argument("history must be a list of messages in OpenAI's chat form.")
    if len(given) > MAX_MESSAGES:
        count = f"{len(given):,} messages, and the limit is {MAX_MESSAGES:,}"
        raise invalid_argument(f"history has {count}.")
    reader = _Reader()
    for index, message in enumerate(given):
        try:
            reader.add(index, message)
        except ValueError as error:
            raise invalid_argument(f"history[{index}]: {error}.") from None
        except CallboardError as error:
            raise CallboardError(error.code, f"history[{index}]: {error.message}") from None
    if reader.unanswered:
        raise invalid_argument(f"{reader.missing_result()}.")
    return History(reader.messages, reader.attached)


class _Reader:
    def __init__(self) -> None:
        self.messages: list[MessageImported] = []
        self.attached: dict[str, bytes] = {}
        self.unanswered: dict[str, str] = {}  # the id in the log, by the id that was given
        self._asked_at = 0
        self._used_ids: set[str] = set()
        self._chars = 0

    def missing_result(self) -> str:
        call_id = next(iter(self.unanswered))
        return f"the call {call_id[:80]!r} of history[{self._asked_at}] has no tool message"

    def add(self, index: int, message: object) -> None:
        if not isinstance(message, Mapping):
            raise ValueError(f"a message must be a dict, not {type(message).__name__}")
        role = message.get("role")
        if role not in ("system", "developer", "user", "assistant", "tool"):
            roles = '"system", "developer", "user", "assistant" or "tool"'
            raise ValueError(f"role must be {roles}, not {repr(role)[:80]}")
        if self.unanswered and role != "tool":
            raise ValueError(f"{self.missing_result()} before this one")
        if message.get("function_call") or (message.get("tool_calls") and role != "assistant"):
            raise ValueError("a call must be in the tool_calls of an assistant message")
        read = self._content(role, message.get("content") or message.get("refusal"))
        if role == "assistant":
            self._asked_at = index
            read = evolve(read, calls=self._calls(message.get("tool_calls") or ()))
        if role == "tool":
            read = evolve(read, call_id=self._answered(message.get("tool_call_id")))
        elif not (read.text.strip() or read.calls):
            raise ValueError("it has no content")
        self.messages.append(read)

    def _content(self, role: str, content: object) -> MessageImported:
        if isinstance(content, str | None):
            content = [{"type": "text", "text": content or ""}]
        if not isinstance(content, list | tuple):
            raise ValueError("content must be a string or a list of parts")
        texts, pictures, files = list[str](), list[Image](), list[Document]()
        for part in content:
            match part:
                case {"type": "text", "text": str(text)} | {
                    "type": "refusal",
                    "refusal": str(text),
                }:
                    texts.append(self._counted(text))
                case {"type": "image_url" | "file"} if role not in ("user", "tool"):
                    raise ValueError("only a user or tool message can have a picture or a file")
                case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                    images.require_few(len(pictures) + 1)
                    image, data = images.checked(self._decoded(url), f"image {len(pictures) + 1}")
                    self.attached[image.id] = data
                    pictures.append(image)
                case {"type": "file", "file": {"file_data": str(url), **rest}}:
                    documents.require_few(len(files) + 1)
                    name = str(rest.get("filename") or f"file {len(files) + 1}")
                    document, data = documents.checked(self._decoded(url), name)
                    self.attached[document.id] = data
                    files.append(document)
                case _:
                    kinds = "a text with `text`, an image_url with `url` or a file with `file_data`"
                    raise ValueError(f"each part of its content must be {kinds}")
        text = _within_limit("\n".join(texts), "its text has")
        if (pictures or files) and not text.strip():
            text = "[attached]"  # providers refuse a blank text
        kept_role: Any = "system" if role == "developer" else role
        return MessageImported(
            role=kept_role, text=clean(text), images=tuple(pictures), documents=tuple(files)
        )

    def _calls(self, calls: object) -> tuple[ImportedCall, ...]:
        if not isinstance(calls, list | tuple):
            raise ValueError("tool_calls must be a list")
        return tuple(map(self._call, calls))

    def _call(self, call: object) -> ImportedCall:
        match call:
            case {"id": str(given), "function": {"name": str(name), **rest}} if name:
                if given in self.unanswered:
                    raise ValueError(f"two of its calls have the id {given[:80]!r}")
                is_usable = CALL_ID.fullmatch(given) and given not in self._used_ids
                call_id = given if is_usable else f"call_{secrets.token_hex(12)}"
                self._used_ids.add(call_id)
                self.unanswered[given] = call_id
                arguments = self._arguments(rest.get("arguments") or "{}")
                return ImportedCall(id=call_id, name=clean(name[:64]), input=arguments)
        raise ValueError("each call must have an `id`, and a `function` with a `name`")

    def _arguments(self, given: object) -> JsonObject:
        try:
            text = given if isinstance(given, str) else json.dumps(given)
        except (TypeError, ValueError, RecursionError):
            text = ""
        arguments = parse_object(_within_limit(self._counted(text), "a call's arguments have"))
        if arguments is None:
            raise ValueError("a call's arguments must be one JSON object")
        return arguments

    def _answered(self, given: object) -> str:
        if not (isinstance(given, str) and given in self.unanswered):
            raise ValueError(f"its tool_call_id, {repr(given)[:80]}, is of no call that waits")
        return self.unanswered.pop(given)

    def _decoded(self, url: str) -> bytes:
        """Nothing is fetched or read for a history, since it may come from a client."""
        if not (head := _DATA_URL.match(self._counted(url))):
            raise ValueError("a picture or a file must be a data: URL in base64")
        try:
            return base64.b64decode(url[head.end() :])
        except ValueError:
            raise ValueError("a data: URL is not valid base64") from None

    def _counted(self, text: str) -> str:
        self._chars += len(text)
        if self._chars > MAX_CHARS:
            raise ValueError(f"the history passes its limit of {MAX_CHARS:,} characters here")
        return text


def _within_limit(text: str, subject: str) -> str:
    if len(text) > MAX_MESSAGE_CHARS:
        limit = f"the limit is {MAX_MESSAGE_CHARS:,}"
        raise ValueError(f"{subject} {len(text):,} characters, and {limit}")
    return text
