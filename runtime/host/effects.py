"""What a stretch of a session's log has done in the world, which a rewind undoes or lists."""

from __future__ import annotations

from attrs import Factory, define

from callboard.actors.ports import LogStore, events_of
from callboard.messages import events
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import CallboardError


@define
class Effects:
    calls: dict[str, str] = Factory(dict)  # the tool of each call that has started
    completed: set[str] = Factory(set)  # those that did not fail
    rewinds: list[str] = Factory(list)  # of files
    subagents: dict[str, str] = Factory(dict)  # the call that started each
    tasks: dict[str, bool] = Factory(dict)  # whether each background task still runs
    _requested: dict[str, str] = Factory(dict)

    @classmethod
    async def of_session(cls, store: LogStore, session_id: str) -> Effects | None:
        """None if it has been deleted."""
        found = cls()
        try:
            async for event in events_of(store, session_id, 0, MAX_SEQ):
                found.apply(event.payload)
        except CallboardError as error:
            if error.code != "session.not_found":
                raise
            return None
        return found

    def apply(self, payload: events.Payload) -> None:
        match payload:
            case events.ToolRequested():
                self._requested[payload.tool_use_id] = payload.tool_name
            case events.ToolStarted(tool_use_id=key) | events.ToolDeferred(tool_use_id=key) if (
                key in self._requested
            ):
                self.calls[key] = self._requested.pop(key)
            case events.ToolCompleted(stop_reason="completed"):
                self.completed.add(payload.tool_use_id)
            case events.SubagentStarted():
                self.subagents[payload.session_id] = payload.tool_use_id
            case events.SessionRewound(files=True):
                self.rewinds.append(payload.rewind_id)
            case events.BackgroundStarted(task_id=key):
                self.tasks[key] = True
            case events.BackgroundEnded(task_id=key) if key in self.tasks:
                self.tasks[key] = False

    def has_step(self, name: str) -> bool:
        """Whether the step of this name, in the session's snapshots, is one of these."""
        is_own = name in self.calls or name in self.rewinds
        return is_own or name.partition("/")[0] in self.subagents
