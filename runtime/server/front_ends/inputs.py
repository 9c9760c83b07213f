"""What a chat client asks for, in no protocol's form."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

import msgspec
from attrs import frozen

from callboard.messages import documents, requests
from callboard.messages.checks import checked_prompt
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import JsonObject, to_json
from callboard.server.limits import MAX_CLIENT_TOOLS, MAX_CLIENT_TOOLS_BYTES
from callboard.tools import images
from callboard.tools.function import require_name

T = TypeVar("T")
_MAX_KEY_CHARS = 200  # so that a prompt's id can hold it


@frozen
class Attachment:
    url: str
    media_type: str
    name: str = ""

    def data(self) -> bytes:
        head, comma, rest = self.url.partition(",")
        if not (comma and head.lower().startswith("data:")):
            text = "An attachment must be inline, as data or a data: URL. No other URL is fetched."
            raise invalid_argument(text)
        data = unquote_to_bytes(rest)
        if not head.lower().endswith(";base64"):
            return data
        try:
            return base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError:
            raise invalid_argument("An attachment's data is not valid base64.") from None


@frozen
class File:
    """A picture or a document in a tool's result."""

    media_type: str
    base64: str
    name: str | None  # a picture has none


@frozen
class Said:
    """One of the user's messages."""

    id: str
    text: str
    attachments: Sequence[Attachment] = ()

    @property
    def key(self) -> str:
        return self.id if len(self.id) <= _MAX_KEY_CHARS else digest_of(self.id)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.text, *(each.url for each in self.attachments))


@frozen(kw_only=True)
class Answer:
    """What a client says of a wait. It counts only if a wait of that kind is open."""

    id: str
    approved: bool | None = None  # for an approval
    text: str | None = None  # for a question or a call, or why an approval is refused
    failed: bool = False
    is_cancelled: bool = False
    is_explicit: bool = False  # and so an error if it fits no wait. Others are only history.


@frozen(kw_only=True)
class ChatInput:
    thread_id: str
    history: Sequence[Said | None] = ()  # None stands for the model's messages, which are not read
    answers: Sequence[Answer] = ()
    tools: Sequence[JsonObject] = ()
    context: str = ""  # what the page tells the model, with a new message
    reply_id: str | None = None  # of the reply that the client goes on with
    seen_turn: str | None = None  # the last whose end the client has seen, if it says
    held: frozenset[str] | None = None  # the keys of all messages that it has ever had, if it says
    is_whole: bool = False  # the history is known to be all that the client shows
    edits_keep_ids: bool = False  # so it lacks a message only because another tab sent that
    has_originals: bool = False  # it got none of the user's messages from us

    def has_seen(self, key: str) -> bool:
        """One that does not say is taken at its word."""
        return self.held is None or key in self.held

    def has_dropped(self, key: str) -> bool:
        """Whether the user removed this message, given that the history lacks it."""
        return not self.edits_keep_ids and self.has_seen(key)

    @property
    def said(self) -> list[Said]:
        return [each for each in self.history if each]

    @property
    def ends_with_user(self) -> bool:
        return bool(self.history and self.history[-1])

    @property
    def resumes(self) -> bool:
        return any(answer.is_explicit for answer in self.answers)

    @property
    def last_said(self) -> list[Said]:
        """The last of the user's messages, and those straight before it that got no reply."""
        found: list[Said] = []
        for each in reversed(self.history):
            if each:
                found.append(each)
            elif found:
                break
        return found[::-1]


def digest_of(*texts: str) -> str:
    return hashlib.sha256(to_json(texts)).hexdigest()[:16]


def shaped(value: object, kind: type[T], where: str = "$") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        raise invalid_argument(f"{problem[:300]}, at `{where}{place or '`'}.") from None


def text_of(output: object) -> str:
    return output if isinstance(output, str) else to_json(output).decode()


def tool_spec(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    schema = {"type": "object", "properties": {}, **(parameters or {})}
    return {"name": name, "description": description or "", "parameters": schema}


def checked_tools(tools: Sequence[JsonObject]) -> list[JsonObject]:
    """An MCP server may be down, so its names are left out here. The host's win where they meet."""
    if len(tools) > MAX_CLIENT_TOOLS or len(to_json(tools)) > MAX_CLIENT_TOOLS_BYTES:
        limit = f"{MAX_CLIENT_TOOLS} tools, of {MAX_CLIENT_TOOLS_BYTES:,} bytes in all"
        raise invalid_argument(f"A client may have at most {limit}.")
    for tool in tools:
        require_name(tool["name"])
        if tool["parameters"]["type"] != "object":
            raise invalid_argument(f"The parameters of the tool {tool['name']} must be an object.")
    return list({t["name"]: t for t in tools if not t["name"].startswith("mcp__")}.values())


def prompt_of(messages: Sequence[Said], context: str, most_chars: int) -> requests.SendPrompt:
    """One prompt for them all, checked now, so that a bad edit rewinds nothing. This blocks.

    A client keeps a message that was refused, and sends it again before each later one. So only
    the last message can fail the request.
    """
    *earlier, last = messages
    own = [("context.txt", context.encode())] if context else []
    prompt = _checked([last], own, most_chars)
    usable = [each for each in earlier if _is_usable(each, most_chars)]
    try:
        return _checked([*usable, last], own, most_chars) if usable else prompt
    except CallboardError:  # they are too much together
        return prompt


def _is_usable(message: Said, most_chars: int) -> bool:
    try:
        _checked([message], [], most_chars)
    except CallboardError:
        return False
    return True


def _checked(
    messages: Sequence[Said], more: Iterable[tuple[str, bytes]], most_chars: int
) -> requests.SendPrompt:
    attached = [each for message in messages for each in message.attachments]
    text = "\n\n".join(message.text for message in messages if message.text.strip())
    text = checked_prompt(text or ("(See the attachment.)" if attached else ""), most_chars)
    pictures: list[bytes] = []
    files: list[tuple[str, Any]] = []
    for number, each in enumerate(attached, 1):
        if each.media_type.lower().startswith("image"):
            pictures.append(each.data())
        else:
            files.append((each.name or f"attachment {number}", each.data()))
    files += more
    images.require_few(len(pictures))
    documents.require_few(len(files))
    for number, picture in enumerate(pictures, 1):
        images.checked(picture, f"image {number}")
    for name, data in files:
        documents.checked(data, name)
    return requests.SendPrompt(
        text=text,
        images=tuple(pictures),
        files=tuple(data for _, data in files),
        file_names=tuple(name for name, _ in files),
    )
