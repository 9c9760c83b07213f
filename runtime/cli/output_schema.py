"""Reads the file that `run --output-schema` names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from callboard.cli.arguments import text_of_file
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.json_safe import JsonObject
from callboard.providers.config import json_file

MAX_MIB = 1


def read_schema(path: Path) -> JsonObject:
    """It may be a pipe, as from `<(…)`, and may have comments, as models.json may."""
    import jsonschema
    from referencing.exceptions import Unresolvable

    what = f"--output-schema {path}"
    text = text_of_file("--output-schema", path, MAX_MIB)
    try:
        schema: JsonObject = json_file.parse(text, path, dict[str, Any])
        if not schema:
            raise invalid_argument(f"{what} is empty. It must hold a JSON Schema.")
        jsonschema.Draft202012Validator.check_schema(schema)
        _follow_references(schema)
    except CallboardError as error:
        raise invalid_argument(error.message) from None
    except jsonschema.SchemaError as error:
        fault = f"{error.json_path}: {error.message[-300:]}"
        raise invalid_argument(f"{what} is not a JSON Schema (2020-12). {fault}") from None
    except Unresolvable as error:
        raise invalid_argument(f"{what} refers to {error.ref}, which is not in it.") from None
    except RecursionError:
        raise invalid_argument(f"{what} is nested too deeply.") from None
    return schema


def _follow_references(schema: JsonObject) -> None:
    """Raises Unresolvable for one that leads out of the schema, so that none is ever fetched."""
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012

    def follow(resource: Any, resolver: Any) -> None:
        for key in ("$ref", "$dynamicRef"):
            if isinstance(resource.contents, dict) and key in resource.contents:
                resolver.lookup(resource.contents[key])
        for part in resource.subresources():
            follow(part, resolver.in_subresource(part))

    root = DRAFT202012.create_resource(schema)
    follow(root, Registry().resolver_with_root(root))
