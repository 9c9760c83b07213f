"""What a stretch of a session's log has done in the world, which a rewind undoes or lists."""

from __future__ import annotations

from attrs import Factory, define

from callboard.actors.ports import LogStore, events_of
from callboard.messages import events
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import suppress_codes


@define
class Effects:
    calls: dict[str, str] = Factory(dict)  # the tool of each call that has started
    completed: set[str] = Factory(set)  # those that did not fail
    rewinds: list[str] = Factory(list)  # of files
    delegating: set[str] = Factory(set)  # the calls that gave work to a subagent
    first_prompts: dict[str, str | None] = Factory(dict)  # that each subagent got from those
    subagents: dict[str, Effects] = Factory(dict)  # since that prompt, once they have been read
    tasks: dict[str, bool] = Factory(dict)  # whether each background task still runs
    _requested: dict[str, str] = Factory(dict)
    _ended: set[str] = Factory(set)
    _inputs: dict[str, str] = Factory(dict)  # the task that each call writes to

    @classmethod
    async def of_session(
        cls, store: LogStore, session_id: str, since: str | None = None
    ) -> Effects:
        """From the prompt with that id, or else from the start."""
        found = cls()
        async for event in events_of(store, session_id, 0, MAX_SEQ):
            if event.type == "prompt.queued" and event.payload.prompt_id == since:
                since = None
            if since is None:
                found.apply(event.payload)
        return found

    async def read_subagents(self, store: LogStore) -> None:
        for child, prompt_id in self.first_prompts.items():
            with suppress_codes("session.not_found"):  # a fork's go with its source
                self.subagents[child] = await self.of_session(store, child, prompt_id)
                await self.subagents[child].read_subagents(store)

    def apply(self, payload: events.Payload) -> None:
        match payload:
            case events.ToolRequested():
                self._requested[payload.tool_use_id] = payload.tool_name
                if payload.tool_name == "input_command" and payload.input.get("chars"):
                    self._inputs[payload.tool_use_id] = str(payload.input.get("process_id"))
            case events.ToolStarted(tool_use_id=key) | events.ToolDeferred(tool_use_id=key) if (
                key in self._requested
            ):
                self.calls[key] = self._requested.pop(key)
            case events.ToolCompleted(stop_reason="completed"):
                self.completed.add(payload.tool_use_id)
                if task := self._inputs.get(payload.tool_use_id):  # it may be an earlier turn's
                    self.tasks.setdefault(task, task not in self._ended)
            case events.SubagentStarted():
                self.delegating.add(payload.tool_use_id)
                self.first_prompts.setdefault(payload.session_id, payload.prompt_id)
            case events.SubagentAssigned():
                self.delegating.add(payload.tool_use_id)
                self.first_prompts.setdefault(payload.session_id, payload.tool_use_id)
            case events.SessionRewound(files=True):
                self.rewinds.append(payload.rewind_id)
            case events.BackgroundStarted(task_id=key):
                self.tasks[key] = True
            case events.BackgroundEnded(task_id=key):
                self._ended.add(key)
                if key in self.tasks:
                    self.tasks[key] = False

    def has_step(self, name: str) -> bool:
        """Whether the step of this name, in the session's snapshots, is one of these."""
        child, _, rest = name.partition("/")
        if child in self.subagents:
            return self.subagents[child].has_step(rest)
        return name in self.calls or name in self.rewinds or child in self.first_prompts
