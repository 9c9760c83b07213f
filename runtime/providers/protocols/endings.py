"""Why a reply ended, in any provider's words. One that is not known to be whole has failed."""

from __future__ import annotations

import re
from typing import Literal

from attrs import evolve

from callboard.messages.conversation import ModelReply
from callboard.messages.errors import ModelError
from callboard.messages.values import Usage
from callboard.providers.protocols import failures

Ending = Literal["end", "tool_use", "length"]

MAX_PAUSES = 8  # of one reply
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("stop", "stop_sequence", "end", "end_turn", "eos", "eos_token"), "end"),
    **dict.fromkeys(("complete", "completed", "finished", "normal"), "end"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_use"),
    **dict.fromkeys(("length", "model_length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_context_window_exceeded", "reasoning_deadline_exceeded"), "length"),
}
_REFUSAL = re.compile(
    r"refusal|content_filter|safety|sensitive|recitation|blocklist|prohibited|spii|guardrail"
)
_FAULT = re.compile(r"malformed|unexpected_tool_call|too_many_tool_calls|missing_|error|^other$")


def ending(reason: object, *, upstream: object = None, why: object = None) -> Ending:
    """Raises ModelError for a reply that was refused or given up.

    `upstream` is the reason that a gateway was given, which it may pass on as "stop".
    """
    if _is_bad(str(upstream).lower()):
        reason = upstream
    if found := _ENDINGS.get(word := str(reason or "stop").lower()):
        return found
    if _REFUSAL.search(word):
        raise failures.refused(why or reason)
    raise ModelError("protocol", f"The reply ended with {failures.one_line(str(reason))}.")


def unexplained() -> ModelError:
    """Gateways also close a stream in good form when the reply behind it has broken off."""
    text = (
        "The stream ended with no finish reason, so the reply may be cut short. If this server "
        'never sends one, give it "compat": {"supportsFinishReason": false} in models.json.'
    )
    return ModelError("protocol", text)


def after_pauses(reply: ModelReply, spent: Usage) -> ModelReply:
    """The reply, with what its earlier requests have `spent`."""
    if not spent.total_tokens:
        return reply
    return evolve(reply, usage=spent + reply.usage, last_usage=reply.usage)


def paused_too_often() -> ModelError:
    text = f"The provider paused the reply more than {MAX_PAUSES} times."
    return ModelError("protocol", text, retryable=False)


def _is_bad(word: str) -> bool:
    return word != "none" and bool(_FAULT.search(word) or _REFUSAL.search(word))
