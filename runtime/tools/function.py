"""Makes a tool of a typed Python function. pydantic is imported when the first one is made."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import CallboardError, describe
from callboard.messages.plain import JsonObject, clean
from callboard.messages.values import ToolResult
from callboard.tools.context import ToolContext

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    """A function as a model sees it. Make one with `tool`."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        needs_approval: bool = False,
        exempt: Callable[[JsonObject], bool] | None = None,
    ) -> None:
        self.function = function
        self.needs_approval = needs_approval
        self._exempt = exempt
        inner = function.func if isinstance(function, partial) else function
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        if not _NAME.fullmatch(self.name):
            raise _invalid(self.name, "give it a name of 1 to 64 letters, digits, _ or -")
        try:
            self._signature = inspect.signature(function, eval_str=True)
            self._validate, schema = _arguments(self._signature, getattr(function, "keywords", ()))
        except Exception as error:
            raise _invalid(self.name, describe(error).partition("\n")[0]) from error
        self._context_names = [
            p.name for p in self._signature.parameters.values() if _is_context(p)
        ]
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(inner).__call__)))
        description = description or inspect.getdoc(inner) or ""
        self.spec = ToolSpec(name=self.name, description=description, parameters=schema)
        self._spec_chars = len(self.name) + len(description) + len(str(schema))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _is_gated(self, arguments: JsonObject) -> bool:
        return self.needs_approval and not (self._exempt and self._exempt(arguments))

    async def _run(self, arguments: JsonObject, context: ToolContext) -> ToolResult:
        from pydantic import ValidationError
        from pydantic_core import to_json

        try:
            values = self._validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return ToolResult(f"Invalid arguments for {self.name}. {'; '.join(faults)}", "failed")
        values.update(dict.fromkeys(self._context_names, context))
        bound = inspect.BoundArguments(self._signature, values)
        call = partial(self.function, *bound.args, **bound.kwargs)
        value = call() if self._is_async else await context._workspace.in_thread(call)
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, ToolResult):
            return value
        if value is None or isinstance(value, str):
            return ToolResult(value or "")
        return ToolResult(to_json(_cleaned(value), fallback=str).decode())


ToolLike = Tool | Callable[..., Any]


@typing.overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool = False,
) -> Tool: ...


@typing.overload
def tool(
    *, name: str | None = None, description: str | None = None, needs_approval: bool = False
) -> Callable[[Callable[..., Any]], Tool]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool = False,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Give a function another name or description, or put it under the session's permission."""
    make = partial(Tool, name=name, description=description, needs_approval=needs_approval)
    return make if function is None else make(function)


def by_name(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for item in tools:
        if not callable(item):
            raise _invalid(repr(item)[:80], "it is not a function (unpack a list of tools with *)")
        made = item if isinstance(item, Tool) else Tool(item)
        if named.setdefault(made.name, made) is not made:
            raise _invalid(made.name, "another tool has that name")
    return named


def _arguments(
    signature: inspect.Signature, fixed: Iterable[str]
) -> tuple[Callable[[JsonObject], dict[str, Any]], JsonObject]:
    """Return a validator and a schema for the parameters that the model may set.

    Those that the host fixed with `functools.partial` are not the model's to change.
    """
    from pydantic import TypeAdapter, ValidationError
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    def keywords(**values: Any) -> dict[str, Any]:
        return values

    parameters = [
        p.replace(kind=p.KEYWORD_ONLY)
        for p in signature.parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and not _is_context(p)
        and p.name not in fixed
    ]
    keywords.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    keywords.__annotations__ = {
        p.name: p.annotation for p in parameters if p.annotation is not p.empty
    }
    adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(keywords)  # type: ignore[arg-type]
    optional = {p.name for p in parameters if p.default is not p.empty}

    def validate(arguments: JsonObject) -> dict[str, Any]:
        try:
            return adapter.validate_python(arguments)
        except ValidationError as error:  # models send null for an argument that they leave out
            nulls = optional & {e["loc"][0] for e in error.errors() if e["input"] is None}
            rest = {k: v for k, v in arguments.items() if k not in nulls or v is not None}
            return adapter.validate_python(rest)

    return validate, adapter.json_schema(schema_generator=Untitled)


def _is_context(parameter: inspect.Parameter) -> bool:
    return (typing.get_origin(parameter.annotation) or parameter.annotation) is ToolContext


def _cleaned(value: object) -> object:
    """File names can hold lone surrogates, which the JSON encoder refuses."""
    if isinstance(value, dict):
        return {_cleaned(k) if isinstance(k, str) else k: _cleaned(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    return clean(value) if isinstance(value, str) else value


def _invalid(name: str, why: str) -> CallboardError:
    return CallboardError("tool.invalid", f"Cannot use {name} as a tool: {why}.")
