"""One model request: its slot, its deadlines, and whether to retry it."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Sequence
from typing import get_args

from attrs import evolve

from callboard.actors.backoff import backoff
from callboard.actors.faults import reported
from callboard.actors.ports import Model, Setup
from callboard.actors.state.transcript import CHARS_PER_TOKEN
from callboard.messages.conversation import (
    ModelInfo,
    ModelReply,
    ModelRequest,
    Part,
    ToolCall,
)
from callboard.messages.errors import CallboardError, ModelError
from callboard.messages.values import Limits

MAX_CALLS = 256  # in one reply
_PARTS = frozenset(get_args(Part))
# A model emits this very list when its provider may fall silent and still be at work, as some do
# while they write a tool call. The next part then has as long to come as the first had.
SILENCE_AHEAD: Sequence[Part] = []


async def respond(model: Model, request: ModelRequest, setup: Setup) -> ModelReply:
    """Wait for a slot, and call the model under two deadlines: to its first part, and between."""
    await setup.share.acquire(provider := model.info.provider)
    watch = _Watch(model.info, request, setup.settings.limits)
    request.meter.is_sent = True
    try:
        async with watch.deadline:
            reply = await model.respond(evolve(request, emit=watch.emit))
    except TimeoutError:
        if not watch.deadline.expired():
            raise
        raise ModelError("stalled", f"{model.info} sent nothing for {watch.silence:g} s.") from None
    finally:
        watch.timer.cancel()
        setup.share.release(provider)
    if not isinstance(reply, ModelReply):
        raise CallboardError("model.error", f"{model.info} must return a ModelReply.")
    request.meter.usage = reply.usage
    return reply


class _Watch:
    """Checks what a model emits, and notices when it stops."""

    def __init__(self, model: ModelInfo, request: ModelRequest, limits: Limits) -> None:
        self._model, self._stall = model, limits.stall_timeout
        self._emit, self._meter = request.emit, request.meter
        self._loop = asyncio.get_running_loop()
        self._heard, self._calls = self._loop.time(), 0
        self.silence = self._first = limits.first_token_timeout
        self.deadline = asyncio.Timeout(None)
        self.timer = self._loop.call_later(min(self.silence, self._stall), self._look)

    def emit(self, parts: Sequence[Part]) -> None:
        if parts is SILENCE_AHEAD:
            self.silence = max(self._first, self._stall)
            return
        self.silence, self._heard = self._stall, self._loop.time()
        parts, chars = tuple(parts), 0
        for part in parts:
            chars += len(part) if type(part) is str else self._checked_size(part)
        self._meter.pieces += 1
        self._meter.chars += chars or CHARS_PER_TOKEN  # for a call in the making
        if parts:
            self._emit(parts)

    def _checked_size(self, part: Part) -> int:
        if type(part) not in _PARTS:
            raise TypeError(f"emit takes a list of parts, not of {type(part).__name__}")
        if not isinstance(part, ToolCall):
            return len(getattr(part, "text", ""))
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise ModelError("protocol", f"{self._model} sent more than {MAX_CALLS} tool calls.")
        return len(part.arguments)

    def _look(self) -> None:
        """Looking now and then costs less than moving a timer for each part."""
        if (left := self._heard + self.silence - self._loop.time()) > 0:
            self.timer = self._loop.call_later(min(left, self._stall), self._look)
        else:
            self.deadline.reschedule(0)


def as_model_error(error: BaseException) -> CallboardError:
    if isinstance(error, CallboardError):
        return error
    return CallboardError("model.error", reported("The model", error))


def retry_delay(error: CallboardError, failures: int, limits: Limits) -> float | None:
    """Return how long to wait after `failures` failed tries in a row, or None to give up."""
    asked = (error.retry_after if isinstance(error, ModelError) else None) or 0
    if not error.retryable or failures > limits.max_retries or asked > limits.max_retry_delay:
        return None
    delay = backoff(failures, limits.retry_delay, limits.max_retry_delay)
    return max(asked + random.uniform(0, limits.retry_delay), delay)
