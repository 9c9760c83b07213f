"""What a model is sent and what it sends back, in no provider's format."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol

from attrs import define, field, frozen
from attrs.validators import in_, instance_of

from callboard.messages.events import TextDelta, ThinkingDelta
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import Document, Image, ModelSettings, Usage


@frozen(kw_only=True)
class Price:
    """The cost of a million tokens. Cached ones cost as much as input, unless they have a price."""

    input: float = 0.0
    output: float = 0.0
    cache_read: float | None = None
    cache_write: float | None = None
    tiers: tuple[PriceTier, ...] = ()

    @property
    def is_zero(self) -> bool:
        """Whether it has no price at all."""
        return not (self.input or self.output or self.cache_read or self.cache_write or self.tiers)

    def of(self, usage: Usage) -> float:
        """The cost of one request."""
        sent = usage.total_tokens - usage.output_tokens
        if passed := [tier for tier in self.tiers if sent > tier.above]:
            return max(passed, key=lambda tier: tier.above).price.of(usage)
        read, write = (self.input if p is None else p for p in (self.cache_read, self.cache_write))
        return (
            self.input * usage.input_tokens
            + self.output * usage.output_tokens
            + read * usage.cache_read_tokens
            + write * usage.cache_write_tokens
        ) / 1e6


@frozen(kw_only=True)
class PriceTier:
    """The price of a whole request that sends more tokens than `above`."""

    above: int
    price: Price


@frozen(kw_only=True)
class ModelInfo:
    """A model's name, window and price. As a string it is "provider/id"."""

    provider: str
    id: str
    name: str | None = None
    reasoning: bool = False
    input: tuple[str, ...] = ("text",)  # and "image", if it can see
    context_window: int = 128_000
    max_tokens: int = 16_384
    cost: Price = Price()
    free: bool = False  # its cost of 0 is known, and does not stand for a missing price

    def __str__(self) -> str:
        return f"{self.provider}/{self.id}"


@frozen(kw_only=True)
class ToolSpec:
    """A tool as a model is offered it."""

    name: str
    description: str
    parameters: JsonObject  # a JSON Schema


@frozen(kw_only=True)
class Text:
    """A block of text in a model's reply."""

    text: str


@frozen(kw_only=True)
class Thinking:
    """`opaque` is provider state, such as a signature, to return only to the model `origin`."""

    text: str
    opaque: str | None = None
    origin: str | None = None


@frozen(kw_only=True)
class ToolCall:
    """`arguments` is JSON text. A model may emit anything; in a history it is a valid object."""

    name: str
    arguments: str
    id: str = ""
    opaque: str | None = None
    origin: str | None = None


@frozen(kw_only=True)
class CallResult:
    """What the model is told of the call `call_id`."""

    call_id: str
    text: str
    is_error: bool
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()


@frozen(kw_only=True)
class UserMessage:
    """A prompt. Every kind of message has `text` and `results`, so code can read any."""

    results: ClassVar[tuple[CallResult, ...]] = ()
    text: str
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()


@frozen(kw_only=True)
class AssistantMessage:
    """A model's reply. It holds at least one call or one text that is not blank."""

    results: ClassVar[tuple[CallResult, ...]] = ()
    blocks: tuple[Text | Thinking | ToolCall, ...]

    @property
    def text(self) -> str:
        """Its text, without the thinking and the calls."""
        return "".join(block.text for block in self.blocks if isinstance(block, Text))


@frozen(kw_only=True)
class ToolMessage:
    """One result for each call of the message before it, in call order."""

    text: ClassVar[str] = ""
    results: tuple[CallResult, ...]


@frozen(kw_only=True)
class ThinkingEnd:
    """Closes the thinking streamed so far, with the state that its provider wants back."""

    opaque: str | None = None


Message = UserMessage | AssistantMessage | ToolMessage
Purpose = Literal["turn", "summary", "name"]
Part = str | TextDelta | ThinkingDelta | ThinkingEnd | ToolCall  # a string is a TextDelta


@define(kw_only=True)
class Meter:
    """What one request has used so far, which counts if it is interrupted or fails.

    A model sets `usage` as soon as its provider takes the request on, with whatever counts it has.
    Callboard estimates those that are 0, unless the model sets `is_final`.
    """

    usage: Usage | None = None
    is_final: bool = False
    price: Price | None = None  # if it is not that of the model's `info`
    is_sent: bool = field(default=False, init=False)
    pieces: int = field(default=0, init=False)
    chars: int = field(default=0, init=False)


async def _lost(stored: Image | Document) -> None:
    return None


@frozen(kw_only=True)
class ModelRequest:
    """One model call.

    `emit` takes parts as they arrive; with an empty list it only reports progress. `cache` is
    the model's own scratch space. It is the same dict for as long as `messages` only grows.
    `read_image` gives the bytes of an image or a document, or None if they are lost.
    """

    system: str | None
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    emit: Callable[[Sequence[Part]], None]
    read_image: Callable[[Image | Document], Awaitable[bytes | None]] = field(
        default=_lost, repr=False
    )
    purpose: Purpose = "turn"
    max_tokens: int | None = None  # a limit below the model's own
    settings: ModelSettings = ModelSettings()  # its `max_tokens` is in the field above
    cache: dict[Any, Any] = field(factory=dict, repr=False)
    meter: Meter = field(factory=Meter, repr=False)


@frozen(kw_only=True)
class SummaryRequest:
    """The messages that a summary will replace. The first may be an earlier summary."""

    session_id: str
    messages: Sequence[Message]
    instructions: str | None
    max_tokens: int  # how long it should be at most


@frozen(kw_only=True)
class ModelReply:
    """What `Model.respond` returns once it has emitted all its parts."""

    stop_reason: Literal["end", "tool_use", "length"] = field(
        default="end", validator=in_(("end", "tool_use", "length"))
    )
    usage: Usage = field(default=Usage(), validator=instance_of(Usage))
    last_usage: Usage | None = None  # if it took several requests: the last shows the context


class Model(Protocol):
    """What a Harness needs of a model. Any object with these two members will do."""

    @property
    def info(self) -> ModelInfo:
        """Its name, window and price."""

    async def respond(self, request: ModelRequest, /) -> ModelReply:
        """Stream one reply through `request.emit`. Raise `ModelError` if the request fails."""
