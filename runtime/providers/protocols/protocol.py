"""What a wire protocol provides. Each is pure: messages to bytes, and stream events to parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import field, frozen

from callboard.messages.conversation import (
    Message,
    ModelReply,
    ModelRequest,
    Part,
    Thinking,
    ToolCall,
    ToolSpec,
)
from callboard.messages.json_safe import from_json, to_json
from callboard.messages.values import Document, Effort, Image, Usage
from callboard.providers.config.endpoints import Endpoint
from callboard.providers.protocols import sse
from callboard.providers.protocols.corrections import SAMPLING
from callboard.providers.protocols.endings import Ending
from callboard.providers.protocols.usage import Counts

Loaded = Mapping[Image | Document, str]  # a message's images and PDFs, in base64

CACHED = {"cache_control": {"type": "ephemeral"}}


@frozen
class Outgoing:
    """A message, and what else it takes to convert it for a model."""

    message: Message
    previous: Message | None
    files: Loaded
    origin: str | None  # the model, unless the message is to go without its reasoning


@frozen(kw_only=True)
class NamedReply(ModelReply):
    """A reply, with the provider's names for it and for the model that wrote it."""

    id: str | None = field(default=None, eq=False)
    model: str | None = field(default=None, eq=False)


class Reader(ABC):
    """Reads one reply."""

    done = False  # its last event has come
    usage = Usage()  # as far as the provider has reported it
    expects_silence = False  # the provider has begun something that it may send only when whole
    paused: list[dict[str, Any]] | None = None  # what to send back, to have the reply go on

    def __init__(self, *, needs_reason: bool = True) -> None:
        self._needs_reason = needs_reason  # else the stream's last event is taken for one
        self._counts = Counts()
        self._names: Mapping[str, Any] = {}  # the object that has the reply's `id` and `model`

    def read_json(self, data: bytes, parts: list[Part]) -> bool:
        return self.read(sse.parse(data), parts)

    @abstractmethod
    def read(self, event: Any, parts: list[Part]) -> bool:
        """Add what the event holds to `parts`, and return whether the reply made progress."""

    @abstractmethod
    def finish(self, parts: list[Part], *, saw_done: bool) -> ModelReply:
        """The stream has ended, perhaps with `[DONE]`. Raise if it was cut short."""

    def _reply(self, ending: Ending) -> ModelReply:
        names: dict[str, Any] = {
            name: str(v)[:200] for name in ("id", "model") if (v := self._names.get(name))
        }
        return NamedReply(stop_reason=ending, usage=self.usage, **names)


class WireProtocol(ABC):
    """Writes the requests of one conversation, in pieces that can be kept for the next request.

    `fields` names what it sends that a server may refuse, and `refused` what it must not send.
    """

    path: str

    def __init__(self, endpoint: Endpoint, request: ModelRequest, refused: frozenset[str]) -> None:
        """A one-off request, such as for a summary, asks for no thinking and no caching."""
        self._model = endpoint.info
        self._compat = endpoint.compat
        self._sampling = endpoint.sampling
        self._settings = request.settings
        self._refused = refused
        self._one_off = request.purpose != "turn"
        self._chosen = None if self._one_off else request.settings.thinking
        self._effort = self._effort_to_ask()
        self.fields: set[str] = set()
        self.max_tokens = request.settings.max_tokens or self._model.max_tokens

    def _effort_to_ask(self) -> Effort | None:
        """None is to say nothing of thinking."""
        if not (self._chosen or self._model.reasoning):
            return None
        if not self._refused.isdisjoint(("thinking", "thinking_for_now")):
            return None
        effort = self._chosen or ("off" if self._one_off else "medium")
        if effort == "off" and "thinking_off" in self._refused:
            return "low" if self._model.reasoning else None
        return effort

    def _uses(self, name: str) -> bool:
        """Whether to send something that is wanted, and that a server may refuse."""
        if name not in self._refused:
            self.fields.add(name)
        return name not in self._refused

    def _tuned(self, thinking: Mapping[str, Any]) -> dict[str, Any]:
        """Thinking and sampling: the file's fields over ours, and the session's over both."""
        if thinking:
            self.fields |= {"thinking", "thinking_off"} if self._effort == "off" else {"thinking"}
        fields = {**self._sampling, **thinking} if self._chosen else {**thinking, **self._sampling}
        own = {"temperature": self._settings.temperature, "top_p": self._settings.top_p}
        fields |= {name: value for name, value in own.items() if value is not None}
        return {k: v for k, v in fields.items() if k not in SAMPLING or self._uses(k)}

    def headers(self, key: str | None) -> dict[str, str]:
        return bearer(key)

    @abstractmethod
    def head(self, system: str | None, tools: Sequence[ToolSpec]) -> bytes:
        """The body up to the first message."""

    @abstractmethod
    def encode(self, outgoing: Outgoing) -> bytes: ...

    @abstractmethod
    def body(self, head: bytes, messages: memoryview, max_tokens: int) -> bytes:
        """`messages` is the encoded history, joined with commas."""

    def continued(
        self, head: bytes, messages: memoryview, max_tokens: int, paused: list[dict[str, Any]]
    ) -> bytes:
        """The body that has a paused reply go on, for a protocol whose replies can pause."""
        raise NotImplementedError

    def _open_body(self, list_name: str, **fields: object) -> bytes:
        """The body's first fields, less the empty ones, and the opening of its list of messages."""
        given = {name: value for name, value in fields.items() if value}
        return to_json({"model": self._model.id, "stream": True, **given, list_name: []})[:-2]


def close_body(
    head: bytes, messages: memoryview, rest: object, *, cache: bool = False, more: bytes = b""
) -> bytes:
    """With `cache`, the messages must end in `}]}`: their last block is reopened and marked."""
    ending = more + (b"]," + to_json(rest)[1:] if rest else b"]}")
    if cache:
        return b"".join((head, messages[:-3], b",", to_json(CACHED)[1:], b"]}", ending))
    return b"".join((head, messages, ending))


def bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def data_url(file: Image | Document, loaded: Loaded) -> str:
    return f"data:{file.media_type};base64,{loaded[file]}"


def pdf_fields(pdf: Document, loaded: Loaded) -> dict[str, str]:
    """As both of OpenAI's protocols have them."""
    name = pdf.name if pdf.name.endswith(".pdf") else f"{pdf.name}.pdf"
    return {"filename": name, "file_data": data_url(pdf, loaded)}


def tool_fields(spec: ToolSpec, schema_name: str = "parameters") -> dict[str, Any]:
    return {"name": spec.name, "description": spec.description, schema_name: spec.parameters}


def state_for(origin: str | None, block: Thinking | ToolCall) -> Any:
    """What a model sent with a block and wants back. No other model is given it."""
    return from_json(block.opaque) if block.opaque and origin and block.origin == origin else {}
