"""A caller's output type, as a JSON Schema and a validator."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec
import orjson
from attrs import evolve, frozen

from callboard.messages.errors import CallboardError, describe, invalid_argument
from callboard.messages.plain import JsonObject, plain
from callboard.messages.values import Outcome


@frozen
class OutputType:
    schema: JsonObject
    validate: Callable[[str], object]

    def applied_to(self, outcome: Outcome) -> Outcome:
        if outcome.kind != "done":
            return outcome
        try:
            return evolve(outcome, output=self.validate(orjson.dumps(outcome.output).decode()))
        except Exception as error:  # a duplicate, or a turn that had only the schema to go by
            text = f"The output does not fit its type: {describe(error)}"
            raise CallboardError("output.invalid", text) from error


def output_type_of(kind: Any) -> OutputType:
    try:
        return _made(kind)
    except Exception as error:
        why = describe(error).partition("\n")[0]
        raise invalid_argument(f"Cannot use {kind!r} as an output_type ({why}).") from error


@lru_cache(maxsize=256)
def _made(kind: Any) -> OutputType:
    from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
    except PydanticSchemaGenerationError:  # pydantic does not know attrs classes
        decode = partial(msgspec.json.decode, type=kind, strict=False)
        return OutputType(plain(msgspec.json.schema(kind)), decode)

    def validate(text: str) -> object:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, ['$', *e['loc']]))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(faults)) from None

    return OutputType(plain(adapter.json_schema()), validate)
