"""One session's tools under its permission, as the kernel calls them."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from attrs import evolve

from callboard.actors.clip import clipped
from callboard.actors.ports import Report, Verdict
from callboard.messages.conversation import ToolSpec
from callboard.messages.errors import CallboardError, describe
from callboard.messages.events import ToolCompleted, ToolRequested
from callboard.messages.plain import JsonObject, clean
from callboard.messages.values import Image, Permission, ToolResult
from callboard.tools.context import ToolContext, ToolFailure, Workspace
from callboard.tools.function import Tool
from callboard.tools.question import ask_user, question_in

MAX_RESULT_CHARS = 100_000

RunTool = Callable[[], Awaitable[ToolResult]]
Around = Callable[[ToolRequested, RunTool], Awaitable[ToolResult]]

logger = logging.getLogger("callboard")


class Toolbox:
    def __init__(
        self,
        tools: Mapping[str, Tool],
        permission: Permission,
        workspace: Workspace,
        keep_images: Callable[[Sequence[bytes]], Awaitable[tuple[Image, ...]]] | None = None,
        around: Around | None = None,
    ) -> None:
        self._tools = tools
        self._permission = permission
        self._workspace = workspace
        self._keep = keep_images
        self._around = around
        self._specs: tuple[ToolSpec, ...] | None = None

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        if self._specs is None or type(self._tools) is not dict:  # a view, whose tools come and go
            self._specs = tuple(tool.spec for tool in offered(self._tools, self._permission))
        return self._specs

    def verdict(self, call: ToolRequested) -> Verdict:
        tool = self._tools.get(call.tool_name)
        if tool is None:
            return "unknown"
        if tool.function is ask_user:
            return question_in(call, tool) or "run"
        if self._permission == "allow" or not tool._is_gated(call.input):
            return "run"
        return "ask" if self._permission == "ask" else "refuse"

    async def call(self, call: ToolRequested, report: Report) -> ToolCompleted:
        run = partial(self.run, call.tool_name, call.input, call.tool_use_id, report)
        result = await (self._around(call, run) if self._around else run())
        stored: tuple[Image, ...] = ()
        try:
            if result.images and self._keep:
                stored = await self._keep(result.images)
        except CallboardError as error:
            result = ToolResult(f"{result.output}\n{error}".strip(), "failed")
        return ToolCompleted(
            tool_use_id=call.tool_use_id,
            output=result.output,
            stop_reason=result.stop_reason,
            images=stored,
        )

    async def run(
        self, name: str, arguments: JsonObject, call_id: str, report: Report
    ) -> ToolResult:
        try:
            if name not in self._tools:
                known = ", ".join(spec.name for spec in self.specs) or "none"
                raise ToolFailure(f"There is no tool named {name!r}. The tools are: {known}.")
            self._workspace.require_owner()
            context = ToolContext(self._workspace, call_id, report)
            result = await self._tools[name]._run(arguments, context)
        except (ToolFailure, CallboardError) as error:
            result = ToolResult(str(error), "failed")
        except (Exception, SystemExit) as error:
            logger.info("Tool %s raised", name, exc_info=True)
            result = ToolResult(describe(error), "failed")
        return bounded(result)


def bounded(result: ToolResult) -> ToolResult:
    output = clean(clipped(str(result.output), MAX_RESULT_CHARS))
    return result if output is result.output else evolve(result, output=output)


def offered(tools: Mapping[str, Tool], permission: Permission) -> list[Tool]:
    return [t for t in tools.values() if not (t.needs_approval and permission == "read_only")]
