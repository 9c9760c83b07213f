"""One session's tools under its permission and rules, as the kernel calls them.

A call's arguments are validated once. Hooks, the approval and the tool all get those same values.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from attrs import define, evolve

from callboard.actors.faults import reported
from callboard.actors.ports import Earlier, Report, Ruling, Unusable, Verdict
from callboard.actors.state.clip import clipped
from callboard.actors.state.seen_files import SeenFiles
from callboard.actors.state.waits import deadline
from callboard.messages import exact_json
from callboard.messages.conversation import ToolSpec
from callboard.messages.documents import MAX_DOCUMENTS
from callboard.messages.errors import CallboardError, ToolError
from callboard.messages.events import (
    ApprovalRequested,
    ToolCompleted,
    ToolDeferred,
    ToolRequested,
    ToolScreened,
    ToolStarted,
)
from callboard.messages.json_safe import JsonObject, clean, plain
from callboard.messages.values import Document, Image, Permission, ToolResult
from callboard.tools.arguments import Arguments
from callboard.tools.attachments import Keep, kept
from callboard.tools.builtin.question import ask_user, question_in
from callboard.tools.context import CallContext, Judge, Workspace
from callboard.tools.external import ExternalTool
from callboard.tools.function import Tool
from callboard.tools.images import MAX_IMAGES
from callboard.tools.overwriting import Known
from callboard.tools.results import MAX_RESULT_CHARS, bounded

RunTool = Callable[[], Awaitable[ToolResult]]
Trace = Callable[[ToolRequested, RunTool], Awaitable[ToolResult]]
_RUN = Ruling("run")


@define
class ValidCall:
    id: str
    tool: Tool
    arguments: Arguments
    is_screened: bool = False  # by this load's hooks
    replaces: str | None = None


class ToolHooks(Protocol):
    def has(self, point: str) -> bool: ...

    async def before_tool(self, call: ValidCall) -> tuple[ToolScreened, Arguments]: ...

    async def after_tool(self, call: ValidCall, result: ToolResult) -> ToolResult:
        """Returns the same object unless a hook changed it."""


class Toolbox:
    def __init__(
        self,
        tools: Mapping[str, Tool],
        permission: Permission,
        workspace: Workspace,
        keep_images: Keep[Image] | None = None,
        hooks: ToolHooks | None = None,
        trace: Trace | None = None,
        keep_documents: Keep[Document] | None = None,
    ) -> None:
        self._tools = tools
        self._permission = permission
        self._workspace = workspace
        self._keep_images, self._keep_documents = keep_images, keep_documents
        self._hooks = hooks
        self._trace = trace
        self._specs: tuple[ToolSpec, ...] | None = None
        self._calls: dict[str, ValidCall | Unusable] = {}  # of the latest reply
        self._findings: dict[str, object] = {}  # what the judge found out about those

    @property
    def specs(self) -> tuple[ToolSpec, ...]:
        if self._specs is None or type(self._tools) is not dict:  # a view, whose tools come and go
            tools = offered(self._tools, self._permission, self._workspace.judge)
            self._specs = tuple(tool.spec for tool in tools)
        return self._specs

    def screen(
        self, requests: Sequence[ToolRequested], seen: SeenFiles
    ) -> Awaitable[list[ToolScreened]] | None:
        self._workspace.known = Known(seen)
        self._calls = {r.tool_use_id: self._validated(r) for r in requests if r.raw_input is None}
        self._findings = {}
        valid = [call for call in self._calls.values() if isinstance(call, ValidCall)]
        hooks = self._hooks if self._hooks and self._hooks.has("before_tool") else None
        if any(hooks or call.tool.replaces or self._must_study(call) for call in valid):
            return self._screen(valid, hooks)
        return None

    def screen_again(
        self, requests: Sequence[ToolRequested]
    ) -> Awaitable[list[ToolScreened]] | None:
        """Only external calls meet this load's hooks here. Any other does so when it runs."""
        hooks = self._hooks if self._hooks and self._hooks.has("before_tool") else None
        judge, tools = self._workspace.judge, self._tools
        external = [
            r for r in requests if hooks and isinstance(tools.get(r.tool_name), ExternalTool)
        ]
        studied = [r for r in requests if judge and judge.must_study(r.tool_name, True)]
        return self._screen_again(external, studied) if external or studied else None

    async def _screen_again(
        self, external: list[ToolRequested], studied: list[ToolRequested]
    ) -> list[ToolScreened]:
        for call in map(self._validated, studied):
            if isinstance(call, ValidCall):
                await self._study(call)
        valid = [call for call in map(self._validated, external) if isinstance(call, ValidCall)]
        rulings = [(await self._hooks.before_tool(call))[0] for call in valid if self._hooks]
        return [evolve(each, input=None) for each in rulings if each.ruling == "deny"]

    def _must_study(self, call: ValidCall) -> bool:
        judge = self._workspace.judge
        return bool(judge and judge.must_study(call.tool.name, call.tool.is_gated(call.arguments)))

    async def _study(self, call: ValidCall) -> None:
        if (judge := self._workspace.judge) and self._must_study(call):
            run = self._workspace.threads.run
            self._findings[call.id] = await run(judge.study, call.tool.name, call.arguments.shown)

    def verdict(
        self, request: ToolRequested, approving: JsonObject | None, granted: Sequence[str]
    ) -> Verdict:
        call = self._calls.get(request.tool_use_id) or self._validated(request, approving)
        if request.tool_name in self._tools:  # else its server may yet come up
            self._calls[request.tool_use_id] = call
        if isinstance(call, Unusable):
            return call
        self._workspace.granted, ruling = granted, _RUN
        if judge := self._workspace.judge:
            is_gated, found = call.tool.is_gated(call.arguments), self._findings.get(call.id)
            ruling = judge.ruling(call.tool.name, is_gated, found, granted)
        if call.tool.function is ask_user and ruling.verdict != "deny":
            return question_in(call.id, call.arguments) or _RUN
        return ruling

    def approval(self, call_id: str) -> ApprovalRequested:
        call = self._calls[call_id]
        assert isinstance(call, ValidCall)
        return ApprovalRequested(
            tool_use_id=call_id,
            tool_name=call.tool.name,
            input=exact_json.rounded(plain(call.arguments.shown)),
            replaces=call.replaces,
        )

    def start(self, call_id: str) -> ToolStarted | ToolDeferred:
        call = self._calls[call_id]
        assert isinstance(call, ValidCall)
        if not isinstance(call.tool, ExternalTool):
            return ToolStarted(tool_use_id=call_id, idempotent=call.tool.idempotent)
        shown, until = self.approval(call_id).input, deadline(call.tool.timeout)
        return ToolDeferred(
            tool_use_id=call_id, tool_name=call.tool.name, input=shown, deadline=until
        )

    async def call(self, request: ToolRequested, report: Report, earlier: Earlier) -> ToolCompleted:
        call = self._calls.pop(request.tool_use_id, None) or self._validated(request)
        if earlier.submitted:  # it has run, so it is too late to refuse it or its arguments
            given = Arguments(request.input, {}, {})
            arguments = call.arguments if isinstance(call, ValidCall) else given
            call = ValidCall(request.tool_use_id, self._tools[request.tool_name], arguments, True)
        context = CallContext(self._workspace, request.tool_use_id, report, earlier)
        result = await self._through_hooks(request, call, context)
        images: tuple[Image, ...] = ()
        documents: tuple[Document, ...] = ()
        notes: list[str] = []
        if result.images:
            images = await kept(self._keep_images, result.images, "image", MAX_IMAGES, notes)
        if result.documents:
            keep = self._keep_documents
            documents = await kept(keep, result.documents, "document", MAX_DOCUMENTS, notes)
        if notes:
            result = bounded(evolve(result, output="\n".join([result.output, *notes]).strip()))
        return ToolCompleted(
            tool_use_id=request.tool_use_id,
            output=result.output,
            stop_reason=result.stop_reason,
            images=images,
            documents=documents,
            seen=context.seen,
        )

    async def run(self, request: ToolRequested, report: Report) -> ToolResult:
        """With no permission, hooks or log."""
        context = CallContext(self._workspace, request.tool_use_id, report)
        return await self._through_hooks(request, self._validated(request), context)

    def _validated(
        self, request: ToolRequested, approving: JsonObject | None = None
    ) -> ValidCall | Unusable:
        if (tool := self._tools.get(request.tool_name)) is None:
            known = ", ".join(spec.name for spec in self.specs) or "none"
            return _unusable(
                f"There is no tool named {request.tool_name!r}. The tools are: {known}."
            )
        try:
            digits = tool.has_decimals and request.exact_input
            arguments = tool.check(exact_json.loads(digits) if digits else request.input)
            if approving:  # a default may have changed since an earlier load asked the user
                asked = {k: v for k, v in approving.items() if k in arguments.shown}
                arguments = arguments.revised({**arguments.shown, **asked}, tool.check)
        except (Exception, SystemExit) as error:
            return _unusable(_explained(tool, error))
        return ValidCall(request.tool_use_id, tool, arguments)

    async def _screen(self, calls: list[ValidCall], hooks: ToolHooks | None) -> list[ToolScreened]:
        rulings = []
        for call in calls:
            if hooks:
                screened, call.arguments = await hooks.before_tool(call)
                call.is_screened = True
                if screened.ruling or screened.input is not None:
                    rulings.append(screened)
            await self._study(call)
            if call.tool.replaces and self._may_run(call):
                context = CallContext(self._workspace, call.id, lambda _: None)
                try:
                    call.replaces = await call.tool.replaces(context, **call.arguments.values)
                except Exception as error:
                    self._calls[call.id] = _unusable(_explained(call.tool, error))
        return rulings

    def _may_run(self, call: ValidCall) -> bool:
        judge, found = self._workspace.judge, self._findings.get(call.id)
        return not judge or judge.ruling(call.tool.name, True, found, ()).verdict in ("run", "ask")

    async def _through_hooks(
        self, request: ToolRequested, call: ValidCall | Unusable, context: CallContext
    ) -> ToolResult:
        if isinstance(call, Unusable):
            return ToolResult(call.reason, "failed")
        if self._hooks and not call.is_screened:  # it has waited since an earlier load
            screened, _ = await self._hooks.before_tool(call)
            if screened.ruling == "deny":
                return ToolResult(f"The call did not run: {screened.reason}", "failed")
        run = partial(self._run, call, context)
        result = await (self._trace(request, run) if self._trace else run())
        shown = await self._hooks.after_tool(call, result) if self._hooks else result
        if shown is not result:
            context.seen = None  # writing back a masked file would ruin it
        return shown

    async def _run(self, call: ValidCall, context: CallContext) -> ToolResult:
        try:
            if submitted := context.earlier.submitted:
                return bounded(
                    ToolResult(submitted.output, "failed" if submitted.failed else "completed")
                )
            self._workspace.require_owner()
            result = await call.tool.run(call.arguments, context)
        except (Exception, SystemExit) as error:
            result = ToolResult(_explained(call.tool, error), "failed")
        return bounded(result)


def offered(tools: Mapping[str, Tool], permission: Permission, judge: Judge | None) -> list[Tool]:
    if permission != "read_only":
        return list(tools.values())
    return [t for t in tools.values() if not t.needs_approval or (judge and judge.opens(t.name))]


def _explained(tool: Tool, error: BaseException) -> str:
    if isinstance(error, ExceptionGroup) and error.split(ToolError)[1] is None:  # of a TaskGroup
        return "\n".join(_explained(tool, each) for each in error.exceptions)
    if isinstance(error, ToolError) or (tool.is_built_in and isinstance(error, CallboardError)):
        return str(error)
    return reported(f"The tool {tool.name}", error)


def _unusable(reason: str) -> Unusable:
    return Unusable(clean(clipped(reason, MAX_RESULT_CHARS)))
