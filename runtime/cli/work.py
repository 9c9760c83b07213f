"""What one `run` waits for: its prompt, and the notices that the model asks for on the way."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence

from callboard import Event, PendingApproval, PendingQuestion
from callboard.actors.state import notices
from callboard.actors.state.waits import id_of
from callboard.cli.phrases import one_line
from callboard.cli.screen import Screen
from callboard.messages import events
from callboard.view import Item, Stalls, View, items
from callboard.view.fold import asker_of
from callboard.view.stalls import is_for_running_call

Asked = PendingApproval | PendingQuestion


def is_over_budget(ending: items.TurnEnd | None) -> bool:
    return bool(ending and (ending.limit or "").startswith(("limit.turn_", "limit.session_")))


class Work:
    """In a session that `is_shared` with another process, it leaves the turns of others alone."""

    def __init__(
        self,
        screen: Screen,
        ask: Callable[[Asked], None],
        on_settled: Callable[[str], None],
        *,
        is_shared: bool,
    ) -> None:
        self.awaited: list[str] = []  # prompts
        self.commands: dict[str, str] = {}  # the commands and subagents that are waited for, by id
        self.last_turn: items.TurnEnd | None = None
        self.output: object = None  # of the last turn
        self.stalls = Stalls()
        self._screen, self._ask, self._on_settled = screen, ask, on_settled
        self._is_shared = is_shared
        self._prompt_id = ""
        self._view = View()
        self._turn_id: str | None = None  # of our turn, while it runs
        self._tasks: set[str] = set()
        self._has_spent_budget = False
        self._assigned: dict[str, set[str]] = {}  # the calls that each subagent has yet to answer
        self._watched: set[str] = set()  # the tasks whose first match is waited for

    def expect(self, prompt_id: str) -> None:
        self.awaited.append(prompt_id)
        self.last_turn = None
        self._prompt_id = prompt_id

    @property
    def is_woken(self) -> bool:
        """Whether a notice began a turn after that of the prompt."""
        return self.last_turn is not None and self._prompt_id not in self.last_turn.prompt_ids

    async def follow(self, feed: AsyncIterator[Event]) -> bool:
        """Show events until nothing is left to wait for. False if the feed ended first."""
        async for event in feed:
            is_ours = self._is_ours(event)
            for item in self._screen.show(event) if is_ours else self._view.apply(event):
                self.stalls.take(item)
                if is_ours:
                    self._take(item)
            if is_ours:
                self._note(event.payload)
                if not (self.awaited or self._watched or self._assigned) or self._has_spent_budget:
                    return True
        return False

    def _is_ours(self, event: Event) -> bool:
        payload = event.payload
        if not self._is_shared:
            return True
        if isinstance(payload, events.BackgroundStarted | events.SubagentAssigned):
            return self._turn_id is not None
        if isinstance(payload, events.BackgroundEnded):
            return payload.task_id in self._tasks
        if isinstance(payload, events.SubagentReported | events.SubagentStopped):
            return payload.session_id in self._assigned
        if isinstance(payload, events.Asked | events.Answered) and event.turn_id is None:
            return asker_of(id_of(payload)) in self._assigned
        key = getattr(payload, "prompt_id", "")
        if key in self.awaited or notices.task_of(key) in self._tasks:
            self._turn_id = event.turn_id or self._turn_id
            return True
        if isinstance(payload, events.TurnEnded) and {*payload.prompt_ids} & {*self.awaited}:
            return True
        return event.turn_id is not None and event.turn_id == self._turn_id

    def _note(self, payload: events.Payload) -> None:
        match payload:
            case events.BackgroundStarted(task_id=key):
                self._tasks.add(key)
                if payload.notify or payload.watch:
                    self.commands[key] = payload.command
                if payload.notify:
                    self.awaited.append(notices.prompt_id(key))
                if payload.watch:
                    self._watched.add(key)
            case events.BackgroundEnded(task_id=key):
                self.commands.pop(key, None)
                self._watched.discard(key)
            case events.SubagentAssigned(session_id=key):
                self._assigned.setdefault(key, set()).add(payload.tool_use_id)
                self.commands.setdefault(key, payload.text)
            case events.SubagentReported(session_id=key) if key in self._assigned:
                self.awaited.append(notices.id_of_report(payload))
                self._assigned[key] -= {*payload.tool_use_ids}
                if not self._assigned[key]:
                    del self._assigned[key], self.commands[key]
            case events.SubagentStopped(session_id=key) if key in self._assigned:
                del self._assigned[key], self.commands[key]
            case events.PromptQueued(prompt_id=key) if notices.task_of(key) in self._tasks:
                task_id = notices.task_of(key)
                self._watched.discard(task_id)
                self.awaited += [] if key in self.awaited else [key]
                if notices.prompt_id(task_id) not in self.awaited:
                    self.commands.pop(task_id, None)
            case events.TurnEnded():
                self.output, self._turn_id = payload.output, None

    def _take(self, item: Item) -> None:
        match item:
            case items.Approval(state="pending"):
                self._ask(item.request)
            case items.Approval():
                self._on_settled(item.id)
            case items.Question(state="pending") if is_for_running_call(item.request):
                self._ask(item.request)
            case items.UserMessage(state="dropped"):
                self._ended([item.id])
            case items.TurnEnd():
                self.last_turn = item
                self._has_spent_budget = is_over_budget(item) and any(
                    key in self.awaited for key in item.prompt_ids
                )
                self._ended(item.prompt_ids)
                if item.outcome != "interrupted" and not is_over_budget(item):
                    for command in self.commands.values():
                        self._screen.note(f"Waiting for: {one_line(command, 200)}")

    def _ended(self, prompt_ids: Sequence[str]) -> None:
        self.awaited = [each for each in self.awaited if each not in prompt_ids]
