"""Typed output: what the model is told of it, and whether a reply holds it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import orjson

from callboard.actors.clip import clipped
from callboard.messages.errors import describe
from callboard.messages.plain import JsonObject, clean, plain

_ASKING = """\
Use tools first if you need them. Then make your last reply one JSON value, with no other text, \
that is valid under this JSON Schema:"""
_FENCED = re.compile(r"^```\w*\s*$(.*?)^```\s*$", re.DOTALL | re.MULTILINE)
_OPENING = re.compile(r"\{|\[\s*\{")  # a bare [1] in a sentence is a footnote
_MAX_REASON_CHARS = 4_000


def asking(text: str, schema: JsonObject) -> str:
    return f"{text}\n\n{_ASKING}\n{orjson.dumps(schema).decode()}"


def asking_again(reason: str, schema: JsonObject) -> str:
    """The schema is repeated, since a compaction may have taken it."""
    return asking(f"That reply was not valid: {reason}", schema)


def value_in(reply: str) -> Any:
    """Models wrap JSON in a fence or a sentence. Raises ValueError if there is none."""
    opening, closing = _OPENING.search(reply), max(reply.rfind("}"), reply.rfind("]"))
    bracketed = [reply[opening.start() : closing + 1]] if opening else []
    for text in (reply, *reversed(_FENCED.findall(reply)), *bracketed):
        with suppress(ValueError, RecursionError):
            return plain(json.loads(text, strict=False))
    raise ValueError("it is not one JSON value")


def fault_in(
    reply: str, schema: JsonObject, validate: Callable[[str], object] | None
) -> str | None:
    """With no `validate`, as after a restart, the logged schema stands in for the type."""
    try:
        value = value_in(reply)
        if validate:
            validate(orjson.dumps(value).decode())
            return None
        import jsonschema

        faults = jsonschema.Draft202012Validator(schema).iter_errors(value)
        reason = "; ".join(f"{fault.json_path}: {fault.message}" for fault in faults)
    except (Exception, SystemExit) as error:
        reason = (isinstance(error, ValueError) and str(error)) or describe(error)
    return clean(clipped(reason, _MAX_REASON_CHARS)) or None
