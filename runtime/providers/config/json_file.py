"""Reads a JSON file that people edit by hand into attrs classes, naming the place of any fault."""

from __future__ import annotations

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_structure_fn, override

from callboard.messages.errors import CallboardError, out_of_descriptors
from callboard.messages.json_safe import plain

T = TypeVar("T")

MAX_BYTES = 4 * 2**20
_STRING = r'"(?:\\.|[^"\\\n])*+"?'  # an open one too, or each \" in it would start a new search
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_MISTAKES = {  # by the character at which the parser stops
    **dict.fromkeys("`~", "a Markdown code fence is not JSON. Remove the lines around the JSON"),
    **dict.fromkeys("\u201c\u201d\u201e", 'a curly quote is not JSON. Use a straight one (")'),
    **dict.fromkeys("'\u2018\u2019", 'a single quote is not JSON. Use a double one (")'),
    **dict.fromkeys("\xa0\u202f", "a no-break space is not JSON. Use a plain space"),
    **dict.fromkeys("\u200b\ufeff", "an invisible character is not JSON. Delete it"),
    "#": "a comment starts with //, not with #",
}
_CONTAINERS: tuple[object, ...] = (list, dict)


def load(path: Path, shape: type[T]) -> T:
    """A missing or blank file reads as `{}`. Keys are camelCase, and unknown ones are ignored."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        text = path.read_text("utf-8-sig")
        if "\0" in text:  # as in UTF-16 with no BOM
            raise UnicodeError
    except FileNotFoundError:
        text = ""
    except (OSError, ValueError) as error:
        if shortage := out_of_descriptors(error):
            raise shortage from None
        why = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        raise invalid(path, f"cannot be read: {why}") from None
    return parse(text, path, shape)


def parse(text: str, path: Path, shape: type[T]) -> T:
    """Comments and trailing commas are allowed. `path` is only for errors."""
    for ignored in (_COMMENT, _TRAILING_COMMA):  # blanked, not cut, so that places stay true
        text = ignored.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)
    try:  # `json` gives the line and column of a fault, and msgspec does not
        return structure(json.loads(text if text.strip() else "{}"), shape)
    except json.JSONDecodeError as error:
        why = _MISTAKES.get(text[error.pos : error.pos + 1], error.msg)
        raise invalid(path, f"line {error.lineno}, column {error.colno}: {why}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(path, str(error)) from None


def structure(data: object, shape: type[T]) -> T:
    """Raises a ValueError that names the places of the first faults."""
    try:
        return _converter().structure(plain(data), shape)
    except (cattrs.BaseValidationError, ValueError, RecursionError) as error:
        faults = cattrs.transform_error(error, format_exception=_explain)
        places = (re.sub(r"^(.*) @ \$\.?(.*)$", r"\2: \1", fault) for fault in faults[:5])
        raise ValueError("; ".join(_camel(place).removeprefix(": ") for place in places)) from None


def invalid(path: Path, why: str) -> CallboardError:
    return CallboardError("config.invalid", f"{path}: {why}")


def _camel(name: str) -> str:
    """Rename fields, but not the quoted keys of a place."""
    return re.sub(r"('[^']*')|_([a-z])", lambda match: match[1] or match[2].upper(), name)


def _explain(error: BaseException, _: object) -> str:
    return "is required" if isinstance(error, KeyError) else str(error)


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter()

    def scalar(value: Any, kind: type) -> Any:
        number = kind in (int, float) and type(value) in (int, float)
        if type(value) is not kind and not (number and kind(value) == value):
            raise ValueError(f"must be {_NAMES[kind]}")
        if number and value < 0:
            raise ValueError("must not be negative")
        return kind(value)

    def checked(expected: type, name: str, hook: Any) -> Any:
        def structure(value: Any, kind: type) -> Any:
            if not isinstance(value, expected):
                raise ValueError(f"must be {name}")
            if isinstance(value, dict) and Any not in get_args(kind):  # null means left out
                value = {key: item for key, item in value.items() if item is not None}
            return hook(value, kind)

        return structure

    def record(kind: type) -> Any:
        names: Any = {f.name: override(rename=_camel(f.name)) for f in attrs.fields(kind)}
        return checked(dict, "an object", make_dict_structure_fn(kind, converter, **names))

    def container(kind: Any) -> Any:
        if get_origin(kind) is list:
            return checked(list, "a list", cattrs.cols.list_structure_factory(kind, converter))
        return checked(dict, "an object", cattrs.cols.mapping_structure_factory(kind, converter))

    for kind in _NAMES:
        converter.register_structure_hook(kind, scalar)
    converter.register_structure_hook_factory(attrs.has, record)
    converter.register_structure_hook_factory(lambda k: get_origin(k) in _CONTAINERS, container)
    return converter
