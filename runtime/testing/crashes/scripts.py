"""Makes a ScriptedModel outlast its host, as a real model does. It is only for a forked host.

The second host has a fresh copy of each script, which would begin again. So each step that is taken
is noted with its session and conversation. A request that is repeated gets the step that it got
before, and any other gets the first step that neither host has taken.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from callboard.actors.ports import Setup
from callboard.actors.turn import model_call
from callboard.messages.conversation import AssistantMessage, ModelReply, ModelRequest
from callboard.testing.scripted import ScriptedModel, Step

Taken = tuple[str, str, int]  # a script, a conversation, and the index of a step

_session_id = ContextVar("session_id", default="")  # of the request in flight


def carry_on_scripts(earlier: Sequence[Taken], note: Callable[[Taken], None]) -> None:
    make, respond, ask = ScriptedModel.__init__, ScriptedModel.respond, model_call.respond
    repeats = {(script, conversation): index for script, conversation, index in earlier}
    taken = {(script, index) for script, _, index in earlier}
    made_here: dict[ScriptedModel, str] = {}
    scripts: dict[ScriptedModel, list[Step]] = {}

    def making(model: ScriptedModel, *steps: Any, **options: Any) -> None:
        make(model, *steps, **options)
        made_here[model] = f"number {len(made_here)}"

    async def asking(model: Any, request: ModelRequest, setup: Setup) -> ModelReply:
        _session_id.set(setup.session_id)
        return await ask(model, request, setup)

    async def responding(model: ScriptedModel, request: ModelRequest) -> ModelReply:
        script = made_here.get(model, str(id(model)))  # a fork keeps the ids of older objects
        steps = scripts.setdefault(model, list(model._steps))  # noqa: SLF001
        conversation = _digest(request)
        index = repeats.pop((script, conversation), sum(each == script for each, _ in taken))

        class Rest(deque[Step]):
            def popleft(self) -> Step:  # which not every request leads to
                taken.add((script, index))
                note((script, conversation, index))
                return super().popleft()

        model._steps = Rest(steps[index:])  # noqa: SLF001
        return await respond(model, request)

    patch.multiple(ScriptedModel, __init__=making, respond=responding).start()
    patch.object(model_call, "respond", asking).start()


def _digest(request: ModelRequest) -> str:
    """It leaves out results and notices, which a crash may change."""
    replies = [each for each in request.messages if isinstance(each, AssistantMessage)]
    first = [each.text for each in request.messages[:1]]
    facts = _session_id.get(), request.purpose, first, replies
    return hashlib.sha256(repr(facts).encode()).hexdigest()
