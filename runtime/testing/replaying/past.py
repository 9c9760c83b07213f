"""The start of a log, as a session is loaded from it to take one step.

It has the conversation, the settings and what was spent. It has nothing that would set other work
going: no queue, schedule, task, subagent or wait.
"""

from __future__ import annotations

from collections.abc import Mapping

from attrs import evolve, frozen

from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.messages import events
from callboard.messages.events import Event, Payload

_KEPT = (
    *("turn.started", "turn.ended", "task.completed", "user.interrupted", "limit.reached"),
    *("message.", "command.", "model.", "output.", "compaction."),
    *("tool.requested", "tool.screened", "tool.started", "tool.completed", "tool.cancelled"),
    *("session.name", "session.forked"),
)


@frozen
class Point:
    """A place in the log, with all that the events before it do not say."""

    length: int
    settings: events.SessionCreated
    granted: tuple[str, ...]
    spent: Mapping[int, Event]  # by background subagents, each in the turn that it is charged to


class Past:
    def __init__(self, created: Event) -> None:
        self.session, self.turn = SessionState(created.session_id), TurnState()
        self._events = [created]
        self._places: dict[str, int] = {}  # of each background subagent's latest assignment
        self._spent: Mapping[int, Event] = {}

    def add(self, event: Event) -> None:
        payload = event.payload
        if isinstance(payload, events.MessageAppended | events.CommandInvoked):
            is_retry = getattr(payload, "source", None) == "retry"
            for text in () if is_retry else self.turn.untold:
                self._keep(event, events.SubagentUnheard(text=text))
        match payload:
            case events.SubagentAssigned(session_id=child):
                self._places[child] = len(self._events)
                self._keep(event, events.SubagentSpent(session_id=child))
            case events.SubagentSpent(session_id=child) if child in self._places:
                self._charge(self._places[child], payload)
            case events.SessionRewound():
                self._keep(event, evolve(payload, files=False, notes=()))
            case _ if event.type.startswith((*_KEPT, "subagent.spent")):
                self._keep(event, payload)
        self.session.apply(event)
        self.turn.replay(event)

    def _keep(self, event: Event, payload: Payload) -> None:
        self._events.append(evolve(event, seq=len(self._events) + 1, payload=payload))

    def _charge(self, place: int, more: events.SubagentSpent) -> None:
        event = self._spent.get(place, self._events[place])
        was = event.payload
        steps, usage, cost = was.steps + more.steps, was.usage + more.usage, was.cost + more.cost
        total = evolve(event, payload=evolve(was, steps=steps, usage=usage, cost=cost))
        self._spent = {**self._spent, place: total}

    def point(self) -> Point:
        return Point(len(self._events), self.session.settings, self.turn.granted, self._spent)

    def log_at(self, point: Point, settings: events.SessionCreated) -> list[Event]:
        """It ends with the turn paused, so that a load counts no death and repairs nothing."""
        log = [evolve(self._events[0], payload=settings), *self._events[1 : point.length]]
        for place, event in point.spent.items():
            log[place] = event
        last = next(event for event in reversed(log) if event.turn_id)
        for payload in (events.RulesGranted(rules=point.granted), events.TurnPaused()):
            log.append(evolve(last, seq=len(log) + 1, payload=payload))
        return log
