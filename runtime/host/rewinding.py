"""Works out from a session's log what a rewind takes back, and what it cannot."""

from __future__ import annotations

from attrs import frozen

from callboard.actors.ports import LogStore, events_of
from callboard.actors.session.messages import RewindPlan
from callboard.actors.state import notices
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.host.config import SessionConfig
from callboard.host.effects import Effects
from callboard.host.file_rewinds import FileRewinds
from callboard.messages import events
from callboard.messages.codec import MAX_SEQ
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.messages.requests import RewindSession
from callboard.messages.values import Rewind


@frozen
class Rewinder:
    _config: SessionConfig

    async def plan(self, request: RewindSession) -> RewindPlan | Rewind:
        assert request.rewind_id
        past = await _Past.read(self._config.host.store, self._config.session_id, request.turn_id)
        if logged := past.rewinds.get(request.rewind_id):
            return logged
        files = FileRewinds(self._config)
        if request.files:
            not_undone = await files.prepare(request.rewind_id, past.since)
        else:
            not_undone = files.lasting(past.since)
        status, then, now = past.state.status(), past.turns_then, past.turns_now
        rewound = events.SessionRewound(
            rewind_id=request.rewind_id,
            before=request.turn_id,
            files=request.files,
            removed_turns=tuple(turn for turn in now if turn not in then),
            returned_turns=tuple(turn for turn in then if turn not in now),
            not_undone=not_undone,
            notes=past.notes(),
            message_count=status.message_count,
            context_usage=status.context_usage,
        )
        return RewindPlan(rewound, past.turn_state.transcript.messages)

    async def preview(self, turn_id: str) -> Rewind:
        past = await _Past.read(self._config.host.store, self._config.session_id, turn_id)
        return await FileRewinds(self._config).preview(past.since)

    async def restore(self, rewound: events.SessionRewound) -> events.FilesRestored:
        return await FileRewinds(self._config).restore(rewound.rewind_id)


class _Past:
    """The session just before a turn or a rewind, and what it has done since."""

    def __init__(self, session_id: str, point: str) -> None:
        self._point, self._is_found = point, False
        self.state, self.turn_state = SessionState(session_id), TurnState()
        self.turns_then: dict[str, None] = {}  # those in the conversation, in order
        self.turns_now: dict[str, None] = {}
        self.rewinds: dict[str, Rewind] = {}  # all of the log's, by id
        self.since = Effects()
        self._rewound: events.SessionRewound | None = None
        self._reports: list[events.SubagentReported] = []  # since

    @classmethod
    async def read(cls, store: LogStore, session_id: str, point: str) -> _Past:
        past = cls(session_id, point)
        async for event in events_of(store, session_id, 0, MAX_SEQ):
            past._apply(event)
        if not past._is_found:
            text = f"Session {session_id} has no turn or rewind with the id {point[:80]!r}."
            raise CallboardError("turn.not_found", text)
        return past

    def notes(self) -> tuple[str, ...]:
        """The model would else wait for ever for the subagents that it knows to be at work."""
        state, at_work = self.state, self.state.subagents.at_work.values()
        awaited = {call_id for child in at_work for call_id in child.prompts}
        later = (report for report in self._reports if awaited.intersection(report.tool_use_ids))
        reports = (
            *filter(notices.is_report, state.queued.values()),
            *state.owed_reports(),
            *(notices.of_subagent(report, None) for report in later),
        )
        return (*self.turn_state.untold, *(report.text for report in reports))

    def _apply(self, event: Event) -> None:
        payload = event.payload
        began = payload.rewind_id if event.type == "session.rewound" else event.turn_id
        if began == self._point and not self._is_found:
            self._is_found, self.turns_then = True, dict(self.turns_now)
        if self._is_found:
            self.since.apply(payload)
        else:
            self.state.apply(event)
            self.turn_state.apply(event.turn_id, payload)
        match payload:
            case events.TurnStarted() if event.turn_id:
                self.turns_now[event.turn_id] = None
            case events.SessionRewound():
                self._rewound, self.rewinds[payload.rewind_id] = payload, payload.result()
                for turn in payload.removed_turns:
                    self.turns_now.pop(turn, None)
                self.turns_now |= dict.fromkeys(payload.returned_turns)
            case events.SubagentReported() if self._is_found:
                self._reports.append(payload)
            case events.FilesRestored() if self._rewound:
                self.rewinds[payload.rewind_id] = self._rewound.result(payload)
