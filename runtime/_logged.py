"""Which of a session's settings its log holds, and the events that put them there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import evolve, fields_dict

from callboard._settings import Settings
from callboard.messages import codec, events
from callboard.messages.events import Payload

_WHOLLY = ("work_dir", "instructions", "permission", "turn_budget", "session_budget")
NAMED = {*_WHOLLY, "model", "tools", "api_keys"}  # the log has at least their names


def rest_of(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a load cannot get back from the log."""
    logged = (*_WHOLLY, "model") if isinstance(overrides.get("model"), str) else _WHOLLY
    return {name: value for name, value in overrides.items() if name not in logged}


def creation(settings: Settings, overrides: Mapping[str, Any]) -> events.SessionCreated:
    """The Harness's budgets are left out, so that raising them raises every session's."""
    budgets = {name: overrides.get(name) for name in ("turn_budget", "session_budget")}
    fields: dict[str, Any] = {**_fields(settings), **budgets}
    return events.SessionCreated(format=codec.FORMAT, model=settings.model_name, **fields)


def changes(
    logged: events.SessionCreated, settings: Settings, overrides: Mapping[str, Any]
) -> list[Payload]:
    """Overrides last, so they are logged. What `configure` narrows lasts for one load."""
    names = fields_dict(events.SessionConfigured)
    before = events.SessionConfigured(**{name: getattr(logged, name) for name in names})
    lasting = {*overrides, "own_keys", "guards"}
    after = evolve(before, **{k: v for k, v in _fields(settings).items() if k in lasting})
    found: list[Payload] = [after] if after != before else []
    if (model := settings.model_name) and model != logged.model:
        found.append(events.SessionModel(model=model))
    return found


def _fields(settings: Settings) -> dict[str, Any]:
    named = {name: getattr(settings, name) for name in fields_dict(events.SessionConfigured)}
    return named | {"work_dir": str(settings.work_dir), "tools": tuple(settings.tools)}
