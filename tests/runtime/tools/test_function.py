import datetime
import functools
import itertools
import sys
import threading
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from callboard import Environment, Harness, ToolResult, coding_tools, tool
from tests.support import echo, fails


class Address(BaseModel):
    city: str


def ship(
    to: Address,
    /,
    day: datetime.date,
    json: Annotated[int, Field(description="Boxes.", gt=0)] = 1,
    *,
    speed: Literal["slow", "fast"] = "slow",
):
    """Ship an order."""
    return {"to": to, "weekday": day.weekday(), "boxes": json, "speed": speed}


@pytest.fixture
def use(work):
    async def run(function, **arguments):
        async with Environment(work, tools=[tool(function, name="it")]) as environment:
            return await environment.call("it", arguments)

    return run


def test_the_schema_comes_from_the_signature_and_the_docstring():
    spec = tool(ship).spec
    assert (spec.name, spec.description) == ("ship", "Ship an order.")
    assert spec.parameters["required"] == ["to", "day"]
    assert spec.parameters["properties"]["json"]["description"] == "Boxes."


def test_the_built_in_tools_keep_their_argument_names():
    assert {t.name: " ".join(t.spec.parameters["properties"]) for t in coding_tools()} == {
        "exec_command": "cmd workdir yield_time_ms notify_on_exit tty notify_on_output",
        "input_command": "process_id chars yield_time_ms",
        "kill_command": "process_id",
        "read": "file_path offset limit",
        "write": "file_path content",
        "edit": "file_path old_string new_string replace_all",
        "glob": "pattern path",
        "grep": "pattern path",
    }


async def test_arguments_arrive_as_their_types_and_the_result_as_json(use):
    result = await use(ship, to={"city": "Oslo"}, day="2026-01-05")
    assert result == ToolResult('{"to":{"city":"Oslo"},"weekday":0,"boxes":1,"speed":"slow"}')


async def test_arguments_that_fail_the_schema_are_each_named(use):
    result = await use(ship, to={}, json=0, colour="red")
    assert result.stop_reason == "failed"
    for place in ("to.city: Field required", "day: Missing", "json: Input should be", "colour"):
        assert place in result.output


async def test_a_sync_function_runs_off_the_loop(use):
    assert (await use(lambda: threading.current_thread().name)).output.startswith("callboard")


async def test_methods_callables_and_partials_are_tools(use):
    class Shop:
        async def __call__(self, item: str):
            return f"called {item}"

        def find(self, item: str, tenant: str):
            return f"{tenant} {item}"

    assert (await use(Shop(), item="a")).output == "called a"
    bound = functools.partial(Shop().find, tenant="mine")
    assert (await use(bound, item="a")).output == "mine a"
    assert (await use(bound, item="a", tenant="theirs")).stop_reason == "failed"


@pytest.mark.parametrize(
    ("function", "told"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: next(iter(())), "RuntimeError"),
    ],
)
async def test_an_exception_is_a_failed_result(use, function, told):
    result = await use(function)
    assert result.stop_reason == "failed"
    assert f"raised {told} (reference " in result.output


async def test_a_result_is_bounded_and_valid_text(use):
    assert len((await use(lambda: "x" * 10**6)).output) <= 100_000
    assert (await use(lambda: ["\udce9"])).output == '["\ufffd"]'


async def test_an_integer_past_64_bits_arrives_exactly(use):
    async def double(n: int):
        return str(n * 2)

    assert (await use(double, n=10**30 + 1)).output == str(2 * 10**30 + 2)


def opaque(lock: threading.Thread):
    pass


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([lambda: 1], "give it a name"),
        ([echo, tool(ship, name="echo")], "another tool has that name"),
        ([coding_tools()], "unpack a list"),
        ([opaque], "Thread"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_refused_at_once(tools, cause):
    with fails("tool.invalid", cause):
        Harness(tools=tools)


async def test_null_stands_for_an_optional_argument_that_is_left_out(work):
    def page(name: str, size: int = 10, after: str | None = "start") -> list:
        return [size, after]

    async with Environment(work, tools=[page]) as environment:
        result = await environment.call("page", {"name": "a", "size": None, "after": None})
        assert result.output == "[10,null]"
        assert (await environment.call("page", {"name": None})).stop_reason == "failed"


async def test_a_result_with_an_unknown_stop_reason_is_a_failure(work):
    async with Environment(work, tools=[tool(lambda: ToolResult("x", "ok"), name="t")]) as running:
        assert (await running.call("t", {})).stop_reason == "failed"


async def test_a_large_result_is_encoded_off_the_loop_and_no_further_than_the_limit(use):
    threads = []

    def rows():
        for number in itertools.count():
            threads.append(threading.current_thread())
            yield {"number": number, "name": "x" * 1_000}

    output = (await use(lambda: {"rows": rows()})).output
    assert output.startswith('{"rows":[{"number":0,')
    assert (len(output), len(threads), "the rest is omitted" in output) == (100_000, 98, True)
    assert threading.current_thread() not in threads


async def test_the_rows_of_a_large_model_are_encoded_no_further_than_the_limit(use):
    encoded = []

    class Row(pydantic.BaseModel):
        name: Annotated[str, pydantic.PlainSerializer(lambda name: encoded.append(name) or name)]

    class Page(pydantic.BaseModel):
        rows: list[Row]

    output = (await use(lambda: Page(rows=[Row(name="x" * 100)] * 50_000))).output
    assert (output[:18], len(output), len(encoded) < 5_000) == ('{"rows":[{"name":"', 100_000, True)
