"""Takes the text out of events, and keeps their shapes, sizes and times.

Every string is masked unless its field is named here or is a Literal, so a new field is safe.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

import attrs

from callboard.messages import events
from callboard.messages.events import Event

# These hold words of the host's code or configuration, and none of a user's, model's or tool's.
_KEPT = {
    "SessionCreated": {"model", "tools", "agent", "earlier_agents", "bound_by", "own"},
    "SessionConfigured": {"tools", "own"},
    "SessionAgent": {"agent", "earlier_agents", "bound_by"},
    "SessionModel": {"model"},
    "RequestCompleted": {"model", "stop_reason"},
    "RequestFailed": {"kind"},
    "ToolCancelled": {"reason"},
    "ErrorInfo": {"code"},
    "Image": {"media_type"},
}
_IDS = re.compile(r"(.+_)?ids?|parent|forked_from|source|before|.+_turns")
_TOOLS = ("tool_name", "name")


class Redactor:
    """For one export. An id or a key has the same stand-in wherever it is."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._tools: set[str] = set()  # a model may make up any other name

    def event(self, event: Event) -> Event:
        if isinstance(event.payload, events.SessionCreated | events.SessionConfigured):
            self._tools.update(event.payload.tools)
        return attrs.evolve(
            event,
            session_id=self._id(event.session_id),
            turn_id=event.turn_id and self._id(event.turn_id),
            payload=self._record(event.payload),
        )

    def _record(self, record: Any) -> Any:
        changes = {
            name: self._json(getattr(record, name))
            if is_json
            else self._field(name, getattr(record, name))
            for name, is_json in _masked_fields(record.__class__).items()
        }
        return attrs.evolve(record, **changes)

    def _field(self, name: str, value: Any) -> Any:
        match value:
            case None | int() | float():
                return value
            case tuple():
                return tuple(self._field(name, each) for each in value)
            case str() if name in _TOOLS and value in self._tools:
                return value
            case str() if name == "tool_name" or _IDS.fullmatch(name):
                return self._id(value)
        return self._record(value) if attrs.has(type(value)) else self._json(value)

    def _json(self, value: Any) -> Any:
        """Here a number may be a card's or a salary, and a key an address."""
        match value:
            case None:
                return None
            case bool():
                return False
            case int():
                return int("1" * len(str(value)))
            case float():
                return float("1." + "1" * (len(str(value)) - 2))
            case Mapping():
                return {self._name(key): self._json(each) for key, each in value.items()}
            case list() | tuple():
                return [self._json(each) for each in value]
        return "x" * len(value)

    def _id(self, text: str) -> str:
        """A wait's id begins with that of its call."""
        return ".".join(part if part == "hook" else self._name(part) for part in text.split("."))

    def _name(self, text: str) -> str:
        return text and self._names.setdefault(text, str(len(self._names)).rjust(len(text), "x"))


@cache
def _masked_fields(kind: type) -> dict[str, bool]:
    """Each with whether it can hold any JSON."""
    hints, kept = get_type_hints(kind), _KEPT.get(kind.__name__, ())
    types = {each.name: hints[each.name] for each in attrs.fields(kind) if each.name not in kept}
    return {
        name: hint is Any
        for name, hint in types.items()
        if not any(get_origin(each) is Literal for each in (hint, *get_args(hint)))
    }
