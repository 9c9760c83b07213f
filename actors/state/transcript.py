"""The conversation that a model sees, as a pure fold over events.

It is valid by construction. A reply and the results of its calls enter together, once every call
has its result, so no sequence of events can part a call from its result.
"""

from __future__ import annotations

import re
from itertools import islice, takewhile
from typing import Any

from callboard.actors.state import restoring, typed_output
from callboard.messages import events
from callboard.messages.conversation import (
    AssistantMessage,
    CallResult,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from callboard.messages.events import Payload
from callboard.messages.json_safe import JsonObject, to_json
from callboard.messages.values import Document, Image

NO_OUTPUT = "(no output)"
MAY_HAVE_RUN = (
    "The call was interrupted after it started. It may have had effects: check before repeating it."
)
CHARS_PER_TOKEN = 4
IMAGE_CHARS = 1_600 * CHARS_PER_TOKEN
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_FRAME_CHARS = 16  # the role markers around a message


class Transcript:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.weight = 0
        self.images = 0
        self.attached = 0  # the part of the weight that is a guess at images and documents
        self._counted: tuple[int, int] | None = None  # a count of tokens, and the weight then
        self.cache: dict[Any, Any] = {}  # lent to the model; replaced when `messages` is rewritten
        self._blocks: list[Text | Thinking | ToolCall] = []
        self._results: dict[str, CallResult | None] = {}
        self._draft_size = 0
        self._streaming = False
        self._schema: JsonObject = {}  # of the latest typed output

    @property
    def has_draft(self) -> bool:
        """Whether a model request has settled blocks and has not ended."""
        return self._streaming

    @property
    def weight_with_draft(self) -> int:
        return self.weight + self._draft_size + _FRAME_CHARS

    def tokens(self, preamble_chars: int) -> int:
        """The latest count of a whole request, plus an estimate for what has been added since."""
        tokens, weight = self._counted or (preamble_chars // CHARS_PER_TOKEN, 0)
        return tokens + (self.weight - weight) // CHARS_PER_TOKEN

    def unanswered(self, prompts: int) -> int:
        """How many of the last so many prompts have no reply, not even one that was cut short."""
        last = islice(reversed(self.messages), prompts)
        return len([*takewhile(lambda message: isinstance(message, UserMessage), last)])

    def apply(self, payload: Payload) -> None:
        match payload:  # the commonest come first: a resume tries them in turn
            case events.ModelText():
                if payload.text.strip():
                    self._draft(Text(text=payload.text))
            case events.RequestCompleted():
                if payload.context_usage:
                    self._counted = payload.context_usage.tokens, self.weight_with_draft
                self._end_request()
            case events.TurnEnded():
                self._seal()
            case events.ToolStarted():
                self._end_request()
            case events.ToolRequested():
                self._draft(_call(payload))
                self._results[payload.tool_use_id] = None
            case events.ToolCompleted():
                call_id, is_error = payload.tool_use_id, payload.stop_reason != "completed"
                self._answer(call_id, payload.output, is_error, payload.images, payload.documents)
            case events.MessageAppended():
                self._seal()
                text, schema = payload.text, payload.output_schema
                if schema is not None:
                    text, self._schema = typed_output.asking(text, schema), schema
                self._add(
                    UserMessage(text=text, images=payload.images, documents=payload.documents)
                )
            case events.CommandInvoked(expansion=text) | events.ModelCorrected(text=text):
                self._seal()
                self._add(UserMessage(text=text))
            case events.ModelThinking(text=text, opaque=opaque, origin=origin):
                self._draft(Thinking(text=text, opaque=opaque, origin=origin))
            case events.RequestFailed(kind="cancelled"):
                self._end_request()
            case events.RequestFailed() if self._streaming:
                self._drop_draft()
            case events.ToolCancelled(tool_use_id=call_id, model_text=text):
                self._answer(call_id, text, True)
            case events.CompactionEnded(outcome="done"):
                self._compact(payload)
            case events.OutputRejected(reason=reason):
                self._seal()
                self._add(UserMessage(text=typed_output.asking_again(reason, self._schema)))
            case events.MessageImported():
                self._import(payload)
            case events.SessionRewound():
                self._seal()
                self.replace(restoring.after(payload, self.messages))
                if payload.context_usage:
                    self._counted = payload.context_usage.tokens, self.weight

    def note(self, text: str) -> None:
        """Tell the model something that no event of the transcript says."""
        self._seal()
        self._add(UserMessage(text=text))

    def replace(self, messages: list[Message]) -> None:
        self.messages, self.weight, self.images, self.attached = [], 0, 0, 0
        for message in messages:
            self._add(message)
        self.cache, self._counted = {}, None

    def _import(self, message: events.MessageImported) -> None:
        text, images, documents = message.text, message.images, message.documents
        if message.role == "tool":
            self._answer(message.call_id, text, False, images, documents)
        elif message.role == "assistant":
            self._import_reply(message)
        else:
            self._seal()
            text = f"[An earlier system message]\n{text}" if message.role == "system" else text
            self._add(UserMessage(text=text, images=images, documents=documents))

    def _import_reply(self, message: events.MessageImported) -> None:
        """Some providers insist that the user speaks first, and between any two replies."""
        self._seal()
        if not self.messages or isinstance(self.messages[-1], AssistantMessage):
            self._add(UserMessage(text="(no message)"))
        self.apply(events.ModelText(text=message.text))
        for call in message.calls:
            self.apply(
                events.ToolRequested(tool_use_id=call.id, tool_name=call.name, input=call.input)
            )
        self._end_request()

    def _compact(self, ended: events.CompactionEnded) -> None:
        kept = self.messages[max(0, len(self.messages) - ended.kept_messages) :]
        if kept and isinstance(kept[0], ToolMessage):  # only if damage to the log moved the cut
            del kept[0]
        self.replace([summary_message(ended.summary), *kept])
        if ended.context_usage:
            self._counted = ended.context_usage.tokens, self.weight

    def _draft(self, block: Text | Thinking | ToolCall) -> None:
        if not self._streaming:
            self._seal()
            self._streaming = True
        self._blocks.append(block)
        self._draft_size += _block_size(block)

    def _answer(
        self,
        call_id: str,
        text: str,
        is_error: bool,
        images: tuple[Image, ...] = (),
        documents: tuple[Document, ...] = (),
    ) -> None:
        if call_id in self._results:
            text = text if text.strip() else NO_OUTPUT
            self._results[call_id] = CallResult(
                call_id=call_id, text=text, is_error=is_error, images=images, documents=documents
            )
            if not self._streaming:
                self._seal_if_answered()

    def _end_request(self) -> None:
        self._streaming = False
        self._seal_if_answered()

    def _seal_if_answered(self) -> None:
        if all(self._results.values()):
            self._seal()

    def _seal(self) -> None:
        if not self._blocks:
            return
        if self._draft_size:  # else it only thought
            self.messages.append(AssistantMessage(blocks=tuple(self._blocks)))
            self.weight = self.weight_with_draft
        if self._results:
            # A result is missing here only if damage to the log took its line.
            results = [
                result or CallResult(call_id=call_id, text=MAY_HAVE_RUN, is_error=True)
                for call_id, result in self._results.items()
            ]
            self._add(ToolMessage(results=tuple(results)))
        self._drop_draft()

    def _drop_draft(self) -> None:
        self._blocks, self._results, self._draft_size, self._streaming = [], {}, 0, False

    def _add(self, message: Message) -> None:
        self.messages.append(message)
        self.weight += size_of(message) + _FRAME_CHARS
        for holder in _holders(message):
            if holder.images or holder.documents:
                self.images += len(holder.images)
                self.attached += (attached := _attached(holder))
                self.weight += attached


def summary_message(summary: str) -> UserMessage:
    return UserMessage(text=f"[Your note on the conversation up to here]\n{summary}")


def weight_of(message: Message) -> int:
    """About how much of a window a message takes, in characters of English."""
    return size_of(message) + _FRAME_CHARS + sum(map(_attached, _holders(message)))


def size_of(message: Message) -> int:
    """Count a message's bytes of text, less its thinking, which providers often leave out."""
    match message:
        case UserMessage():
            return _bytes(message.text)
        case ToolMessage():
            return sum(_bytes(result.text) for result in message.results)
        case AssistantMessage():
            return sum(map(_block_size, message.blocks))


def _block_size(block: Text | Thinking | ToolCall) -> int:
    if isinstance(block, ToolCall):
        return len(block.name) + _bytes(block.arguments)
    return 0 if isinstance(block, Thinking) else _bytes(block.text)


def _bytes(text: str) -> int:
    """Bytes follow tokens far better than characters do, in other scripts."""
    return len(text if text.isascii() else text.encode())


def _holders(message: Message) -> tuple[UserMessage | CallResult, ...]:
    """The parts of a message that can have images and documents."""
    return (message,) if isinstance(message, UserMessage) else message.results


def _attached(holder: UserMessage | CallResult) -> int:
    tokens = sum(document.tokens for document in holder.documents)
    return IMAGE_CHARS * len(holder.images) + CHARS_PER_TOKEN * tokens


def _call(requested: events.ToolRequested) -> ToolCall:
    return ToolCall(
        id=requested.tool_use_id,
        # A model can invent a name that providers refuse to take back.
        name=_NOT_IN_A_NAME.sub("_", requested.tool_name[:64]) or "unnamed",
        arguments=requested.exact_input or to_json(requested.input).decode(),
        opaque=requested.opaque,
        origin=requested.origin,
    )
