"""Which of a session's models a request goes to.

A request goes to the first model that is not known to be down. If it fails there, it goes to the
next at once. Only when every model has failed is it retried, as for a single model. What one
session learns of an outage, all the sessions of its host know.

A fallback that is too small for the request is passed over: a brief outage must not cost a session
its history, as a compaction to that size would.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable

from attrs import frozen

from callboard.messages.conversation import Model
from callboard.messages.errors import CallboardError

PAUSE, LONGEST_PAUSE = 30.0, 600.0  # seconds for which a model that is down is skipped
FULL = 0.75  # of a smaller model's window
_OF_THE_KEY = ("model.auth", "model.quota", "model.rate_limit")
_OF_THE_MODEL = ("model.server", "model.stalled", "model.protocol", "model.error")
_OF_THE_PROVIDER = ("model.network",)
_OF_THE_REQUEST = ("model.invalid_request",)  # another model may take it, and no other is at fault


class Outages:
    """What one host has lately found to be down, and until when it is skipped."""

    def __init__(self) -> None:
        self._until: dict[Hashable, float] = {}

    def began(self, what: Hashable, pause: float) -> None:
        now = asyncio.get_running_loop().time()
        self._until = {key: at for key, at in self._until.items() if at > now - LONGEST_PAUSE}
        self._until[what] = now + pause

    def admits(self, keys: tuple[Hashable, ...]) -> bool:
        """After a pause, one request finds out whether it is back, while the rest keep away."""
        now = asyncio.get_running_loop().time()
        known = [key for key in keys if key in self._until]
        if any(self._until[key] > now for key in known):
            return False
        self._until.update(dict.fromkeys(known, now + PAUSE))
        return True

    def ended(self, keys: tuple[Hashable, ...]) -> None:
        for key in keys:
            self._until.pop(key, None)


@frozen(kw_only=True, eq=False)
class Fallbacks:
    name: str
    models: tuple[Model, ...]
    outages: Outages
    account: str  # "" for the host's keys. One tenant's spent key says nothing of another's.

    def keys(self, model: Model) -> tuple[Hashable, Hashable, Hashable]:
        """How an outage is known: of its provider, of the model, and of the model on this key."""
        provider, model_id = model.info.provider, model.info.id
        return provider, (provider, model_id), (provider, model_id, self.account)


Choice = Model | Fallbacks


class Route:
    """The way of one request at a time through a session's models."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._fallbacks = choice if isinstance(choice, Fallbacks) else None
        self._models = choice.models if isinstance(choice, Fallbacks) else (choice,)
        self.first = self._models[0]
        self.tokens = 0  # about the size of the request
        self.restart()

    def restart(self) -> None:
        self._untried = list(self._models)
        self._model: Model | None = None
        self._passing: CallboardError | None = None

    @property
    def model(self) -> Model:
        """The one to ask. It stays the same until it has answered or failed."""
        if self._model is None:
            self._untried = list(filter(self._fits, self._untried)) or [self._models[0]]
            self._model = self._untried.pop(self._first_that_is_up())
        return self._model

    def _first_that_is_up(self) -> int:
        if not (fallbacks := self._fallbacks):
            return 0
        for place, model in enumerate(self._untried):
            if fallbacks.outages.admits(fallbacks.keys(model)):
                return place
        return -1

    def _is_smaller(self, model: Model) -> bool:
        return model.info.context_window < self._models[0].info.context_window

    def _fits(self, model: Model) -> bool:
        return not self._is_smaller(model) or self.tokens < FULL * model.info.context_window

    def answered(self) -> None:
        if self._fallbacks:
            self._fallbacks.outages.ended(self._fallbacks.keys(self.model))
            self.restart()

    def failed(self, error: CallboardError) -> CallboardError | None:
        """None if another model is to be asked at once. Else, the error to retry or give up on."""
        if self._fallbacks is None:
            return error
        is_too_small = error.code == "model.context_overflow" and self._is_smaller(self.model)
        kinds = _OF_THE_PROVIDER, _OF_THE_MODEL, _OF_THE_KEY
        keys = zip(kinds, self._fallbacks.keys(self.model), strict=True)
        if down := next((key for codes, key in keys if error.code in codes), None):
            asked = getattr(error, "retry_after", None) or 0
            self._fallbacks.outages.began(down, min(max(asked, PAUSE), LONGEST_PAUSE))
        elif error.code not in _OF_THE_REQUEST and not is_too_small:
            return error
        self._model = None
        self._passing = error if error.retryable else self._passing
        if any(map(self._fits, self._untried)):
            return None
        error = self._passing or error
        self.restart()
        return error


def name_of(choice: Choice) -> str:
    return choice.name if isinstance(choice, Fallbacks) else str(choice.info)
