"""Checks of callers' arguments. Each returns the value to use, or raises an error that names it."""

from __future__ import annotations

import os
import re
import secrets
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, get_args

from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import JsonObject, clean, plain, to_json

StrPath = str | os.PathLike[str]

SESSION_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")  # what every provider takes back
_AGENT = re.compile(r"[A-Za-z0-9_-]{1,48}")  # so that its handoff tool has a valid name
MAX_METADATA_BYTES = 2 * 2**20
MAX_PROMPT_ID_CHARS = 256
MAX_NAME_CHARS = 200
MAX_ANSWER_CHARS = 100_000  # it becomes a tool's result
# By the argument's name.
MAX_CHARS = {
    "instructions": 1_000_000,
    "feedback": MAX_ANSWER_CHARS,
    "reason": 10_000,
    "model": 10_000,
    "by": 1_000,
    "output": 1_000_000,
    "query": 1_000,
    "cron": 1_000,
    "tz": 100,
}


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid_argument(f"{name} must be a string, not {type(value).__name__}.")
    if (most := MAX_CHARS.get(name)) and len(value) > most:
        raise invalid_argument(f"{name} has {len(value):,} characters, and the limit is {most:,}.")
    return clean(value)


def checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid_argument(f"{name} must be True or False.")
    return value


def checked_count(name: str, value: int | None) -> int | None:
    return None if value is None else required_count(name, value)


def required_count(name: str, value: int) -> int:
    if not (type(value) is int and 0 <= value < 2**63):
        raise invalid_argument(f"{name} must be a whole number from 0, not {value!r}.")
    return value


def checked_seconds(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and value >= 0):
        raise invalid_argument(f"{name} must be a number of seconds, not {value!r}.")
    return value


def checked_prompt(text: object, most: int | None = None) -> str:
    if not isinstance(text, str) or not text or text.isspace():
        raise CallboardError("prompt.text_required", "Prompt text is required")
    if most and len(text) > most:
        raise CallboardError(
            "prompt.too_large",
            f"The prompt has {len(text):,} characters, and the limit is {most:,}. "
            "Put the text in a file, and name the file.",
        )
    return clean(text)


def checked_mode(name: str, value: str) -> str:
    if value not in ("follow_up", "steer"):
        raise invalid_argument(f'{name} must be "follow_up" or "steer", not {value!r}.')
    return value


def checked_prompt_id(name: str, value: object) -> str:
    if not 0 < len(text := checked_text(name, value)) <= MAX_PROMPT_ID_CHARS:
        raise invalid_argument(f"{name} must have 1 to {MAX_PROMPT_ID_CHARS} characters.")
    return text


def checked_name(name: str, value: object) -> str:
    text = checked_text(name, value)
    if len(text) > MAX_NAME_CHARS or not text.strip():
        raise invalid_argument(f"A name must have 1 to {MAX_NAME_CHARS} characters.")
    return " ".join(text.split())


def checked_answer(name: str, value: object) -> str:
    if not 0 < len(text := checked_text(name, value).strip()) <= MAX_ANSWER_CHARS:
        raise invalid_argument(f"An answer must have 1 to {MAX_ANSWER_CHARS:,} characters.")
    return text


def checked_task_id(name: str, value: object) -> str:
    if not (text := checked_text(name, value)).strip():
        raise CallboardError(
            "task.task_id_empty", "The task id is empty. List the tasks to find it."
        )
    return text


def checked_agent(name: str, value: object) -> str:
    if not (isinstance(value, str) and _AGENT.fullmatch(value)):
        raise invalid_argument(f"{name} must be 1 to 48 letters, digits, _ or -.")
    return value


def checked_time(name: str, value: object) -> datetime:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        text = f"{name} must be a datetime with a time zone, such as datetime.now(UTC)."
        raise invalid_argument(text)
    return value


def checked_moment(name: str, value: object) -> float:
    """Return a Unix time, from one or from a datetime."""
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**53:
        return float(value)
    return checked_time(name, value).timestamp()


def checked_age(name: str, value: object) -> float | datetime:
    """Return seconds, from those or from a timedelta; or the datetime at which they began."""
    if isinstance(value, datetime):
        return checked_time(name, value)
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 <= seconds < 2**53):
        text = f"{name} must be seconds from 0, a timedelta or a datetime, not {repr(value)[:80]}."
        raise invalid_argument(text)
    return float(seconds)


def one_of(kind: Any) -> Callable[[str, Any], Any]:
    """A check for the values of a Literal."""

    def check(name: str, value: object) -> object:
        if not (isinstance(value, str) and value in get_args(kind)):
            known = ", ".join(f'"{each}"' for each in get_args(kind))
            raise invalid_argument(f"{name} must be one of {known}, not {repr(value)[:80]}.")
        return value

    return check


def checked_metadata(metadata: JsonObject | None) -> JsonObject:
    try:
        copy: JsonObject = plain({} if metadata is None else metadata)
        if not isinstance(copy, dict) or copy != (metadata or {}):
            raise ValueError("it needs string keys, valid text and numbers within 64 bits")
    except ValueError as error:
        raise invalid_argument(f"metadata must be a JSON object, but {error}.") from None
    if (size := len(to_json(copy))) > MAX_METADATA_BYTES:
        raise invalid_argument(
            f"metadata has {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}."
        )
    return copy


def valid_id(session_id: object) -> str:
    if isinstance(session_id, str) and SESSION_ID.fullmatch(session_id):
        return session_id
    raise CallboardError(
        "session.invalid_id",
        f"{repr(session_id)[:140]} is not a session id. Use 1 to 128 letters, digits, _ or -.",
    )


def random_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def new_id() -> str:
    return f"{time.strftime('%Y%m%d')}-{secrets.token_hex(6)}"


def model_name(model: Any) -> str:
    """A list of fallbacks has one name, with commas."""
    is_list = isinstance(model, list | tuple) and all(isinstance(each, str) for each in model)
    return checked_text("model", ",".join(model) if is_list else model)
