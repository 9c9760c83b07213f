"""Messages to and from the form in which a rewind logs them.

A rewind logs all that it brings back, so that a resume still reads the log only once and keeps no
message that the model has lost.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from attrs import asdict, evolve, fields_dict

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
from callboard.messages.events import SessionRewound
from callboard.messages.values import MessagePart, RestoredMessage


def going_back(
    rewound: SessionRewound, present: Sequence[Message], wanted: Sequence[Message]
) -> SessionRewound:
    """The event with the least that turns the `present` messages into those `wanted`."""
    pairs = zip(present, wanted, strict=False)
    kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return evolve(rewound, kept_messages=kept, restored=tuple(map(_logged, wanted[kept:])))


def after(rewound: SessionRewound, present: Sequence[Message]) -> list[Message]:
    kept, restored = present[: rewound.kept_messages], rewound.restored
    messages = [*kept, *map(_message, restored)]
    # Only if damage to the log has moved the cut can it part calls from their results.
    return [each for place, each in enumerate(messages) if _is_paired(messages, place)]


def _is_paired(messages: Sequence[Message], place: int) -> bool:
    if results := _results(messages[place]):
        return place > 0 and _calls(messages[place - 1]) == results
    if calls := _calls(messages[place]):
        return place + 1 < len(messages) and _results(messages[place + 1]) == calls
    return True


def _calls(message: Message) -> list[str]:
    return [block.id for block in getattr(message, "blocks", ()) if isinstance(block, ToolCall)]


def _results(message: Message) -> list[str]:
    return [result.call_id for result in message.results]


def _logged(message: Message) -> RestoredMessage:
    match message:
        case UserMessage(text=text, images=images, documents=documents):
            part = MessagePart(text=text, images=images, documents=documents)
            return RestoredMessage(role="user", parts=(part,))
        case AssistantMessage(blocks=blocks):
            return RestoredMessage(role="assistant", parts=tuple(map(_part, blocks)))
        case ToolMessage(results=results):
            return RestoredMessage(role="tool", parts=tuple(map(_part, results)))


def _part(piece: Text | Thinking | ToolCall | CallResult) -> MessagePart:
    match piece:
        case Text():
            return MessagePart(text=piece.text)
        case Thinking(text=text, opaque=opaque, origin=origin):
            return MessagePart(kind="thinking", text=text, opaque=opaque, origin=origin)
        case ToolCall(id=key, name=name, arguments=text, opaque=opaque, origin=origin):
            return MessagePart(
                kind="call", call_id=key, name=name, text=text, opaque=opaque, origin=origin
            )
        case CallResult():
            return MessagePart(kind="result", **asdict(piece, recurse=False))


def _message(logged: RestoredMessage) -> Message:
    if logged.role == "assistant":
        return AssistantMessage(blocks=tuple(map(_block, logged.parts)))
    if logged.role == "tool":
        return ToolMessage(results=tuple(map(_result, logged.parts)))
    [part] = logged.parts
    return UserMessage(text=part.text, images=part.images, documents=part.documents)


def _block(part: MessagePart) -> Text | Thinking | ToolCall:
    text, opaque, origin = part.text, part.opaque, part.origin
    if part.kind == "call":
        return ToolCall(
            id=part.call_id, name=part.name, arguments=text, opaque=opaque, origin=origin
        )
    if part.kind == "thinking":
        return Thinking(text=text, opaque=opaque, origin=origin)
    return Text(text=text)


def _result(part: MessagePart) -> CallResult:
    return CallResult(**{name: getattr(part, name) for name in fields_dict(CallResult)})
