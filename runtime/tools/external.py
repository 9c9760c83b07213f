"""Tools that something else runs: the call is logged, and the session waits for its result."""

from __future__ import annotations

import math
from typing import Any

from callboard.messages.checks import checked_text
from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import ToolError, describe
from callboard.messages.json_safe import JsonObject, plain
from callboard.tools.arguments import Arguments
from callboard.tools.function import BuiltInTool, Tool, invalid_tool, require_name
from callboard.tools.validation import Validator


class ExternalTool(BuiltInTool):
    def __init__(
        self, name: str, description: str, parameters: Any, timeout: float | None, gated: bool
    ) -> None:
        self.function, self.name = _not_run_here, name
        self.needs_approval, self.timeout = gated, timeout
        self._validator = None
        try:
            if isinstance(parameters, dict):
                from jsonschema import Draft202012Validator

                Draft202012Validator.check_schema(parameters)
                schema: JsonObject = {"type": "object", "properties": {}, **plain(parameters)}
            else:
                self._validator = Validator(name, parameters)
                schema, self.has_decimals = self._validator.schema, self._validator.has_decimals
        except Exception as error:
            raise invalid_tool(name, describe(error).partition("\n")[0]) from error
        if schema.get("type") != "object":
            raise invalid_tool(name, "its parameters must be an object, such as a dataclass")
        self.spec = ToolSpec(name=name, description=description, parameters=schema)
        self.spec_chars = len(str(self.spec))

    def check(self, given: JsonObject) -> Arguments:
        from callboard.tools.schema_check import checked

        if self._validator is None:
            return checked(self.spec, given, with_patterns=True)
        given, value = self._validator.validate(given)
        values = self._validator.adapter.dump_python(value, mode="json", by_alias=True)
        return Arguments(given, values, {name: name for name in values})

    async def run(self, arguments: Arguments, context: object) -> Any:
        _not_run_here()


class ClientTool(ExternalTool):
    """One that a chat client has declared. The client checks the arguments itself.

    Its schema is a stranger's, whose patterns and references could take any time to apply here.
    """

    def __init__(self, spec: ToolSpec) -> None:
        self.function, self.name = _not_run_here, spec.name
        self.needs_approval, self.timeout = False, None
        self.spec, self.spec_chars = spec, len(str(spec))

    def check(self, given: JsonObject) -> Arguments:
        return Arguments(given, dict(given), {name: name for name in given})


def external_tool(
    name: str,
    description: str,
    parameters: JsonObject | type,
    *,
    timeout: float | None = None,
    needs_approval: bool = False,
) -> Tool:
    """Make a tool that a browser, a webhook or a worker runs.

    `parameters` is a JSON Schema, or a type such as a dataclass. A call shows in the status's
    `pending_calls` until `submit_result` answers it, or `timeout` seconds have passed.
    """
    require_name(name)
    if not (timeout is None or (isinstance(timeout, int | float) and 0 < timeout <= math.inf)):
        raise invalid_tool(name, "its timeout must be a positive number of seconds, or None")
    return ExternalTool(
        name, checked_text("description", description), parameters, timeout, needs_approval
    )


def _not_run_here(**arguments: object) -> None:
    raise ToolError("This tool is run by something else, which needs a session to wait in.")
