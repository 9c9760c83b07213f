"""Notices a model that goes round in circles.

A call is a repeat if the turn has had it before, with the same result. Repeats are counted for each
call, until one comes that is new. So tests that are run again after each edit never add up, and
two calls that take turns do.
"""

from __future__ import annotations

from collections.abc import Sequence

from callboard.messages.conversation import AssistantMessage, Message, ToolCall

POLLING = "input_command"
WAITED = 1.0  # seconds. Calls that take so long wait for something, as `sleep 5; curl` does.


class Repeats:
    def __init__(self) -> None:
        self._known: dict[int, None] = {}
        self._counts: dict[int, int] = {}

    def after(self, messages: Sequence[Message], seconds: float) -> int:
        """Take the step with which `messages` end, and return how often it has been repeated."""
        made = _calls_at_end(messages)
        if not made or not made <= self._known.keys():
            self._known |= dict.fromkeys(made)
            self._counts.clear()
            return 0
        if seconds >= WAITED:
            return 0
        self._counts |= {call: self._counts.get(call, 0) + 1 for call in made}
        return min(self._counts[call] for call in made)


def _calls_at_end(messages: Sequence[Message]) -> set[int]:
    """There are none if somebody has spoken since."""
    if len(messages) < 2 or not isinstance(reply := messages[-2], AssistantMessage):
        return set()
    calls = (block for block in reply.blocks if isinstance(block, ToolCall))
    return {
        # The text of a failure may hold a time or a reference that is never the same.
        hash((call.name, call.arguments, r.is_error or (r.text, r.images, r.documents)))
        for call, r in zip(calls, messages[-1].results, strict=False)
        if call.name != POLLING or r.is_error
    }
