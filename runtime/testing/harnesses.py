"""What the `callboard_harness` fixture gives a test."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from callboard.api.harness import Harness, arguments_of, host_of
from callboard.messages.errors import invalid_argument
from callboard.testing.scratch import moved
from callboard.testing.scripted import ScriptedModel


class Harnesses:
    """Starts Harnesses on one temporary home, so a second one finds the first one's sessions."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._models: dict[ScriptedModel, None] = {}

    @asynccontextmanager
    async def __call__(
        self, app: Harness | None = None, /, **options: Any
    ) -> AsyncIterator[Harness]:
        """A running Harness with these options. With `app`, they replace some of its own.

        Then `model` also stands in for each real model that an agent or a session names.
        """
        if not isinstance(app, Harness | None):
            raise invalid_argument("Give a Harness that has not started, or options by name.")
        with moved(app or Harness(), self.home, **{"durability": "os", **options}) as harness:
            given = arguments_of(harness)
            for settings in (given, *(agent.settings for agent in given["agents"])):
                self._note(settings.get("model"))
            if app and options.get("model"):
                host_of(harness).replace_models(partial(_stand_in, _listed(options["model"])))
            async with harness:
                yield harness

    @contextmanager
    def checking_scripts(self) -> Iterator[None]:
        """At the end, check each strict model that a Harness was given, or that was asked."""
        respond = ScriptedModel.respond

        async def responding(model: ScriptedModel, request: Any) -> Any:
            self._note(model)
            return await respond(model, request)

        with patch.object(ScriptedModel, "respond", responding):
            yield
        for model in self._models:
            model.check()

    def _note(self, choice: object) -> None:
        for model in _listed(choice):
            if isinstance(model, ScriptedModel) and model.strict:
                self._models[model] = None


def _listed(choice: object) -> Sequence[Any]:
    return choice if isinstance(choice, list | tuple) else [choice]


async def _stand_in(given: Sequence[Any], choice: object) -> Any:
    return choice if isinstance(choice, ScriptedModel) or choice in given else given[0]
