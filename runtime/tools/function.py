"""Makes a tool of a typed Python function. pydantic is imported when the first one is made."""

from __future__ import annotations

import copy
import inspect
import re
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from types import MappingProxyType, MethodType
from typing import Any, Self

from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import CallboardError, describe
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import ToolResult
from callboard.tools.arguments import Arguments, Parameters
from callboard.tools.context import CallContext
from callboard.tools.results import result_of, result_of_async
from callboard.tools.signatures import Signature, UnusableFunction, name_of

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    """A function that a model can call. Make one with `tool`, and list it in `tools=`.

    `spec` has the name, description and JSON Schema that the model is given. Calling a Tool calls
    its `function` directly, with no validation or approval, which is of use in tests.
    """

    is_built_in = False  # the message of a CallboardError from it is meant for the model
    idempotent = False
    lacks_self = False  # it is a method, taken from its class and not from an instance
    agent: str | None = None  # one that it passes work to, which the Harness must define
    child_settings: Mapping[str, Any] = MappingProxyType({})  # if it runs a subagent
    companions: Sequence[Tool] = ()  # offered wherever it is, but to a subagent
    has_decimals = False  # if so, it is given numbers with all their digits
    exempt: Callable[[JsonObject], bool] | None = None  # the calls that need no approval
    # Runs before anyone is asked. It returns the text that the call would destroy, or refuses.
    replaces: Callable[..., Awaitable[str | None]] | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        needs_approval: bool = False,
        idempotent: bool = False,
    ) -> None:
        self.function = function
        self.needs_approval, self.idempotent = needs_approval, idempotent
        self.name: str = name or name_of(function)
        require_name(self.name)
        try:
            self._signature = Signature(function)
            self._parameters = Parameters(self.name, self._signature)
        except UnusableFunction as error:
            raise invalid_tool(self.name, str(error)) from error
        except Exception as error:
            raise invalid_tool(self.name, describe(error).partition("\n")[0]) from error
        self.lacks_self = self._signature.lacks_self
        description = description or self._signature.doc
        schema = self._parameters.schema
        self.has_decimals = self._parameters.has_decimals
        self.spec = ToolSpec(name=self.name, description=description, parameters=schema)
        self.spec_chars = len(self.name) + len(description) + len(str(schema))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Lets `@tool` decorate a method."""
        if instance is None or not self.lacks_self:
            return self
        bound = copy.copy(self)
        bound.function, bound.lacks_self = MethodType(self.function, instance), False
        return bound

    def __eq__(self, other: object) -> bool:
        """By value, since each list of tools wraps its functions in new Tools."""
        fields = attrgetter("function", "spec", "needs_approval", "idempotent")
        return isinstance(other, Tool) and fields(self) == fields(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def check(self, given: JsonObject) -> Arguments:
        """Validate a call's arguments, and add the defaults. Raises ToolError if they are wrong."""
        return self._parameters.check(given)

    def is_gated(self, arguments: Arguments) -> bool:
        """Whether the session's permission decides if this call may run."""
        return self.needs_approval and not (self.exempt and self.exempt(arguments.values))

    async def run(self, arguments: Arguments, context: CallContext) -> ToolResult:
        """Run a call for a session, on a thread if it is sync. To try one, use `Environment`."""
        signature = self._signature
        args, keywords = signature.bind(arguments.values, context)

        def call() -> object:
            value = self.function(*args, **keywords)
            if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
                return value
            return result_of(value, is_body=signature.is_generator)

        value = call() if signature.is_async else await context.workspace.in_thread(call)
        if inspect.isawaitable(value):
            value = await value
        while inspect.iscoroutine(value):
            value = await value
        if isinstance(value, AsyncIterator):
            return await result_of_async(value, is_body=signature.is_async_generator)
        return result_of(value, is_body=signature.is_generator)


class BuiltInTool(Tool):
    is_built_in = True


ToolLike = Tool | Callable[..., Any]


@typing.overload
def tool(
    function: Callable[..., Any],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool = False,
    idempotent: bool = False,
) -> Tool: ...


@typing.overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool = False,
    idempotent: bool = False,
) -> Callable[[Callable[..., Any]], Tool]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    needs_approval: bool = False,
    idempotent: bool = False,
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a Tool of a typed function, sync or async. Write `@tool`, `@tool(...)` or `tool(f)`.

    `name` and `description` default to the function's name and docstring. With `needs_approval`,
    the session's permission decides whether a call runs. With `idempotent`, a call that a crash or
    a deploy cut is run again, with the same `idempotency_key`. A function that needs none of these
    can go in `tools=` as it is. Raises `tool.invalid` if the name or a parameter cannot be used.
    """
    make = partial(
        Tool,
        name=name,
        description=description,
        needs_approval=needs_approval,
        idempotent=idempotent,
    )
    return make if function is None else make(function)


def require_name(name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise invalid_tool(str(name)[:80], "give it a name of 1 to 64 letters, digits, _ or -")


def by_name(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for item in tools:
        if not callable(item):
            raise invalid_tool(
                repr(item)[:80], "it is not a function (unpack a list of tools with *)"
            )
        made = item if isinstance(item, Tool) else Tool(item)
        if made.lacks_self:
            raise invalid_tool(made.name, "it is a method, so take it from an instance")
        for each in (made, *made.companions):
            if named.setdefault(each.name, each) is not each:
                raise invalid_tool(each.name, "another tool has that name")
    return named


def invalid_tool(name: str, why: str) -> CallboardError:
    return CallboardError("tool.invalid", f"Cannot use {name} as a tool: {why}.")
