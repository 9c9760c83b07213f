"""JSON in and out: what a client sent as a checked attrs value, and replies in their envelope."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import attrs
import msgspec

from callboard.messages import http
from callboard.messages.checks import checked_prompt
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import MAX_DEPTH, clean, narrow, plain
from callboard.server.limits import MAX_VALUES

P = TypeVar("P")

_STATUSES = {
    401: ["auth.required"],
    403: [
        "auth.forbidden",
        "request.foreign_host",
        "request.foreign_origin",
        "session.outside_roots",
    ],
    404: [
        "request.not_found",
        "session.not_found",
        "prompt.not_found",
        "turn.not_found",
        "approval.not_found",
        "question.not_found",
        "result.not_found",
    ],
    408: ["request.timeout"],
    409: [
        *("session.exists", "session.locked", "session.closed", "session.conflict"),
        *("approval.not_pending", "question.not_pending", "log.newer_format", "config.invalid"),
        *("compaction.no_room", "session.incomplete", "session.blocked", "session.quarantined"),
        *("result.not_pending", "schedule.limit", "agent.not_allowed", "retry.not_failed"),
        *("session.busy", "rewind.files_unavailable"),
    ],
    413: ["request.too_large", "prompt.too_large"],
    415: ["request.not_json"],
    429: ["prompt.queue_full", "subscription.limit", "subscription.lagged"],
    500: ["actor.crashed", "log.damaged", "server.error"],
    502: [
        *("model.auth", "model.quota", "model.invalid_request", "model.context_overflow"),
        *("model.network", "model.rate_limit", "model.server", "model.stalled", "model.protocol"),
        *("model.refused", "model.error", "compaction.failed", "compaction.blank_summary"),
    ],
    503: [
        "harness.closed",
        "harness.not_started",
        "host.overloaded",
        "host.stalled",
        "host.out_of_descriptors",
        "server.busy",
        "session.crash_loop",
        "session.load_failed",
        "log.unavailable",
        "log.write_failed",
        "session.moved",
        "store.unavailable",
    ],
}
_STATUS_OF = {code: status for status, codes in _STATUSES.items() for code in codes}


def parse(text: str | bytes, what: str, most: int = MAX_VALUES) -> dict[str, Any]:
    """Return the JSON object in `text`, with lone surrogates replaced."""
    try:
        decoded = text if isinstance(text, str) else text.decode("utf-8-sig")
        value = plain(_DECODER.decode(narrow(decoded, most)))
    except RecursionError:
        problem = f"it is nested more than {MAX_DEPTH} deep"
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(value, dict):
            return value
        problem = "it is another kind of value"
    raise CallboardError("request.malformed", f"{what} must be one JSON object: {problem}.")


def _number(text: str) -> int | float:
    """Refuse what `plain` would turn into a string, which a string field would then take."""
    if not text.lstrip("-").isdigit():
        if math.isfinite(real := float(text)):
            return real
    elif len(text) <= 20 and -(2**63) <= (whole := int(text)) < 2**64:
        return whole
    raise ValueError(f"{text[:40]} is not a finite number within 64 bits")


_DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=_number)


def from_fields(
    fields: Mapping[str, Any], kind: type[P], in_path: Mapping[str, str], *, strict: bool = True
) -> P:
    known = [name for name in attrs.fields_dict(kind) if name not in in_path]  # type: ignore[arg-type]
    if unknown := fields.keys() - known:
        names = ", ".join(known) or "none"
        raise invalid_argument(f"There is no field {min(unknown)[:80]!r}. The fields are: {names}.")
    if "text" in known:
        checked_prompt(fields.get("text"))
    try:
        return msgspec.convert({**fields, **in_path}, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise invalid_argument(f"{str(error)[:300]}.") from None


def from_query(pairs: Iterable[tuple[str, str]], kind: type[P], in_path: Mapping[str, str]) -> P:
    """Unknown names are ignored, since proxies and caches add their own."""
    known = attrs.fields_dict(kind)  # type: ignore[arg-type]
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in known and name not in in_path:
            repeats = isinstance(known[name].default, tuple)
            fields[name] = [*fields.get(name, ()), value] if repeats else value
    return from_fields(fields, kind, in_path, strict=False)


def success(data: object) -> bytes:
    return msgspec.json.encode({"code": 0, "msg": "ok", "data": data})


def failure(error: Exception) -> http.Failure:
    """An HTTP exception of any framework keeps its status, so `authorize` may raise one."""
    if isinstance(error, CallboardError):
        status = _STATUS_OF.get(error.code, 400)
        retryable = error.retryable or status == 503
        return http.Failure(
            code=status, msg=_brief(error.message), error=error.code, retryable=retryable
        )
    status = getattr(error, "status_code", 500)
    if status not in _CLIENT_ERRORS:
        return failure(CallboardError("server.error", "The server failed. Its log has the cause."))
    code = (
        _STATUSES[status][0]
        if status in (401, 403)
        else f"request.{HTTPStatus(status).name.lower()}"
    )
    message = str(getattr(error, "detail", HTTPStatus(status).phrase))
    return http.Failure(code=status, msg=clean(message), error=code, retryable=status == 429)


def _brief(message: str) -> str:
    """A message may quote an argument of any length, and its advice comes last."""
    return clean(message if len(message) <= 2_000 else f"{message[:1_000]}…{message[-999:]}")


_CLIENT_ERRORS = {status.value for status in HTTPStatus if 400 <= status < 500}
