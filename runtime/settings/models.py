"""The forms of the setting `model`: a name, an object, or several of those as fallbacks.

Several names are one name with commas, so that they go wherever a name does.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from callboard.messages.checks import model_name
from callboard.messages.conversation import Model, ModelInfo
from callboard.messages.errors import invalid_argument

Models = str | Model | tuple[str | Model, ...]
# Given the model that a session would use, it returns the one to use in its place.
StandIn = Callable[[str | Model | None], Awaitable[str | Model]]
MOST = 16


def is_valid(value: Any) -> bool:
    if _is_list(value):
        return bool(value) and all(map(_is_one, value))
    return _is_one(value)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _is_one(value: Any) -> bool:
    if isinstance(value, str):
        return all(name.strip() for name in value.split(","))
    return isinstance(getattr(value, "info", None), ModelInfo) and hasattr(value, "respond")


def normal(value: Any) -> Models:
    found = members(tuple(value) if _is_list(value) else value)
    if all(isinstance(each, str) for each in found):
        return model_name(found)
    return found if found[1:] else found[0]


def members(choice: Models) -> tuple[str | Model, ...]:
    found: list[str | Model] = []
    for each in choice if isinstance(choice, tuple) else (choice,):
        found += [name.strip() for name in each.split(",")] if isinstance(each, str) else [each]
    if len(found) > MOST:
        raise invalid_argument(f"model can list at most {MOST} models.")
    return tuple(found)


def name_of(choice: Models | None) -> str | None:
    if isinstance(choice, tuple):
        return model_name([name_of(each) for each in choice])
    return choice if choice is None or isinstance(choice, str) else str(choice.info)
