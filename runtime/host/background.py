"""One run of a background subagent: a delegation, and the report that comes of it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from callboard.actors.ports import Suspend, events_of
from callboard.actors.session.messages import Assignment, FromSubagent
from callboard.host import fitness
from callboard.host.config import SessionConfig
from callboard.host.delegation import Delegation, spending_in
from callboard.host.open_session import OpenSession
from callboard.messages import events
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import CallboardError
from callboard.messages.values import StopReason, TaskStatus, ToolResult
from callboard.tools.results import bounded

_STATUS: dict[StopReason, TaskStatus] = {
    "completed": "completed",
    "failed": "failed",
    "aborted": "killed",
}


class BackgroundRun:
    def __init__(
        self,
        parent: OpenSession,
        config: SessionConfig,
        assignment: Assignment,
        tell: Callable[[FromSubagent], None],
    ) -> None:
        self._parent, self._config, self._host = parent, config, config.host
        self._assignment, self._id, self._tell = assignment, assignment.session_id, tell
        self._spent_seq = assignment.spent_seq
        self._delegation = Delegation(
            open_child=self._open_child,
            prefix=self._id,
            tell=tell,
            report=self._note,
            idle_timeout=self._host.idle_timeout,
            prompts=dict(assignment.prompts),
            read_until=assignment.reported_seq,
            spent_seq=assignment.spent_seq,
        )
        self.add, self.stop = self._delegation.add, self._delegation.stop

    async def report(self) -> events.SubagentReported | None:
        try:
            result = await self._result()
        except Suspend:
            return None
        except CallboardError as error:
            if error.code == "harness.closed":  # as it was being loaded
                return None
            result = ToolResult(error.message, "failed")
        if result.stop_reason != "completed":
            await self._read_last_spending()
        return events.SubagentReported(
            session_id=self._id,
            tool_use_ids=tuple(self._delegation.prompts),
            status=_STATUS[result.stop_reason],
            text=bounded(result).output,
            child_seq=self._delegation.read_until,
        )

    async def _result(self) -> ToolResult:
        if self._assignment.is_stopped:  # so it must not be loaded in a way that carries it on
            await self._host.end_subagent(self._id)
            return ToolResult("", "aborted")
        if verdict := await fitness.verdict_on(self._host.store, self._id):
            return ToolResult(verdict.reason, "failed")
        return await self._delegation.run()

    async def _open_child(self) -> OpenSession:
        given, name = self._assignment, self._assignment.tool_name
        maker = await fitness.maker_of(self._config, name, given.began_under, given.in_log)
        if not (tool := maker.settings.tools.get(name)):
            raise CallboardError("tool.invalid", f"This session no longer has the tool {name}.")
        overrides = maker.for_subagent(self._host.agents.of_subagent(tool), given.granted)
        child = SessionConfig(
            host=self._host, session_id=self._id, overrides=overrides, in_background=True
        )
        is_new = not (given.reported_seq or given.spent_seq)
        return await self._parent.opener.open_child(
            self._parent, child, may_create=is_new, is_wanted=self._delegation.is_wanted
        )

    def _note(self, news: str | events.SubagentSpent) -> None:
        if isinstance(news, events.SubagentSpent):
            self._spent_seq = news.child_seq
            self._tell(news)

    async def _read_last_spending(self) -> None:
        with suppress(CallboardError):  # it may never have been made
            async for event in events_of(self._host.store, self._id, self._spent_seq, MAX_SEQ):
                if spent := spending_in(event, 0):
                    self._tell(spent)
