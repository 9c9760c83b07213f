"""Compares two folds all the way down, with no help from the way that a bookmark stores them."""

import attrs

from callboard.model import AssistantMessage, ToolMessage, UserMessage

NOT_FROM_THE_LOG = ("skipped", "bookmarked")
MESSAGES = (UserMessage, AssistantMessage, ToolMessage)  # a failed turn finds them by identity


def difference(one, other):
    """The path to the first thing that differs in type, value, order or sharing; or None."""
    partners = {}, {}

    def compare(a, b):
        kind = type(a)
        if kind is not type(b):
            return " has another type"
        is_frozen = attrs.has(kind) and kind.__hash__ is not None and kind not in MESSAGES
        if is_frozen or isinstance(a, str | int | float | None):
            return None if a == b else f" is {a!r}, not {b!r}"
        if not isinstance(a, tuple):
            if id(a) in partners[0] or id(b) in partners[1]:
                return None if partners[0].get(id(a)) is b else " is shared otherwise"
            partners[0][id(a)], partners[1][id(b)] = b, a
        ours, theirs = _parts(a), _parts(b)
        if list(ours) != list(theirs) or not (ours or a == b):
            return " has other parts"
        for key, part in ours.items():
            if key not in NOT_FROM_THE_LOG and (where := compare(part, theirs[key])):
                return f".{key}{where}"
        return None

    return compare(one, other)


def _parts(value):
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    parts = dict(sorted(getattr(value, "__dict__", {}).items()))
    parts |= {name: getattr(value, name) for name in getattr(value, "__slots__", ())}
    if isinstance(value, dict | list | tuple):
        parts.update(value if isinstance(value, dict) else enumerate(value))
    return parts
