"""Cuts a log into steps. A step is one decision of the kernel on how a turn goes on.

Most are to ask the model, and have its reply and its calls. The rest end the turn, or correct a
reply. A step's facts stop where something from outside cut it short.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from attrs import Factory, define

from callboard.messages import events, exact_json
from callboard.messages.conversation import Part, ThinkingEnd, ToolCall
from callboard.messages.events import Answered, Event
from callboard.testing.replaying import facts
from callboard.testing.replaying.facts import HEAD, Fact, WaitKey
from callboard.testing.replaying.past import Past, Point

# After one of these the kernel decides again, unless calls are open.
_LEADS_TO_A_STEP = (
    *("message.append", "command.invoked", "tool.completed", "tool.cancelled", "turn.resumed"),
    *("model.request-", "model.corrected", "output.rejected", "compaction.ended"),
)
_OF_NO_CONSEQUENCE = ("prompt.", "schedule.", "background.", "turn.started")
_SETTINGS = ("session.agent", "session.configured", "session.restricted")
_BLOCKS = events.ModelText, events.ModelThinking, events.ToolRequested


@define
class Step:
    starts: list[Point]  # several if the settings changed just then, so that it had any of them
    follows: bool  # a session that has played the step before it is in the right state
    prompt: events.MessageAppended | None  # once it has been sent this
    facts: dict[str, list[Fact]] = Factory(lambda: {HEAD: []})
    answers: dict[WaitKey, Event] = Factory(dict)
    blocks: list[events.Payload] = Factory(list)
    reply: events.RequestCompleted | None = None
    calls: dict[str, events.ToolRequested] = Factory(dict)
    cut: set[str] = Factory(set)  # the calls whose facts stop before their end
    children: dict[str, tuple[str, tuple[str, ...]]] = Factory(dict)  # the call, and the grants
    turn_id: str | None = None

    def has(self, key: str, *types: str) -> bool:
        return any(fact.type in types for fact in self.facts[key])

    def forget_asks_about_result(self, key: str) -> None:
        self.facts[key] = [f for f in self.facts[key] if not f.kind.endswith("tool result")]

    def result(self, call_id: str) -> events.ToolCompleted | None:
        last = self.facts[call_id][-1:]
        payload = last[0].event.payload if last and last[0].event else None
        return payload if isinstance(payload, events.ToolCompleted) else None


def parts_of(blocks: Sequence[events.Payload]) -> Iterator[Part]:
    """What a model would have emitted for these to be logged."""
    for block in blocks:
        match block:
            case events.ModelText():
                yield block.text
            case events.ModelThinking():
                yield from (events.ThinkingDelta(text=block.text), ThinkingEnd(opaque=block.opaque))
            case events.ToolRequested():
                text = block.exact_input or exact_json.dumps(block.input)
                arguments = text if block.raw_input is None else block.raw_input
                yield ToolCall(name=block.tool_name, arguments=arguments, id=block.tool_use_id)


def said_in(blocks: Sequence[events.Payload]) -> str:
    return "".join(block.text for block in blocks if isinstance(block, events.ModelText))


class Script:
    """One session's steps, and a count of what its log gives no way to check."""

    def __init__(self, log: Sequence[Event]) -> None:
        self.created, self.past = log[0], Past(log[0])
        self.steps: list[Step] = []
        self.unchecked = Counter[str]()
        self._next: Step | None = None  # whose head is yet to come
        self._calling: Step | None = None  # whose calls are open
        self._follows = False
        self._prompt: events.MessageAppended | None = None
        self._last = log[0]
        is_whole = True
        for event in log:
            if event.seq != (self._last.seq or 0) + 1:  # what damage took may have been anything
                self._cut_calls()
                self._next, is_whole = None, is_whole and event is log[0]
            if is_whole and self._is_misplaced(event):
                raise ValueError(f"the {event.type} at #{event.seq} is out of place")
            has_place = self._take(event)
            self.past.add(event)
            self._follows &= has_place or event.type.startswith(_OF_NO_CONSEQUENCE)
            self._look_ahead(event)
            self._last = event
        self._cut_calls()
        for step in self.steps:
            for key in step.cut & step.calls.keys():  # a hook cannot be shown a result that is lost
                if step.has(key, "tool.started") and not step.result(key):
                    step.forget_asks_about_result(key)

    def _is_misplaced(self, event: Event) -> bool:
        """A session that was loaded from such a log might wait for ever."""
        match event.payload:
            case events.ToolStarted(tool_use_id=key) | events.ToolCompleted(tool_use_id=key):
                return key not in self.past.turn.calls
            case events.RequestCompleted():
                return bool(self._calling or not self.past.turn.turn)
            case events.MessageAppended() | events.TurnEnded():
                return event.turn_id != self.past.session.turn_id
        return False

    def _take(self, event: Event) -> bool:
        """Return whether a session that plays the steps would log this by itself."""
        payload, step = event.payload, self._next
        found = facts.fact_in(event, said_in(step.blocks) if step else "")
        if isinstance(payload, Answered):
            if waiting := self._calling or step:
                waiting.answers[facts.wait_of(payload)] = event
            return True
        if self._calling:
            return self._take_of_calls(self._calling, event, found)
        if step and found and found[0] == HEAD:
            return self._take_head(step, event, found[1])
        match payload:
            case _ if step and isinstance(payload, _BLOCKS):
                step.blocks.append(payload)
                return True
            case events.MessageAppended(source="user" | "schedule") if not self._prompt:
                self._prompt = payload
                return bool(self.past.turn.turn and not self.past.turn.turn.prompt_ids)
            case events.TurnEnded(outcome="done"):
                return self._last.type == "task.completed"
            case events.TurnEnded(outcome="limit"):
                self.unchecked["turns that a limit of time, repeats or a subagent ended"] += 1
            case events.RequestFailed():
                self.unchecked["model requests that failed or were cut short"] += 1
            case events.CompactionEnded():
                self.unchecked["compactions, which are taken from the log"] += 1
        return False

    def _take_head(self, step: Step, event: Event, fact: Fact) -> bool:
        payload = event.payload
        step.facts[HEAD].append(fact)
        if facts.is_wait(payload):
            return True
        self._next, self._prompt, step.turn_id = None, None, event.turn_id
        if isinstance(payload, events.RequestCompleted):
            step.reply = payload
            step.calls = {b.tool_use_id: b for b in step.blocks if type(b) is events.ToolRequested}
            step.facts |= {key: [] for key in step.calls}
            self._calling = step if step.calls else None
            before = next((each.reply for each in reversed(self.steps) if each.reply), payload)
            step.follows &= before.model == payload.model
        elif not isinstance(payload, events.RequestFailed):  # it was decided at this very point
            step.starts, step.follows = [self.past.point()], step.follows and self._follows
        elif payload.usage:
            self.unchecked["replies that a hook denied, which no log keeps"] += 1
            self._follows = False
            return False
        self.steps.append(step)
        return not isinstance(payload, events.RequestFailed)

    def _take_of_calls(self, step: Step, event: Event, found: tuple[str, Fact] | None) -> bool:
        payload = event.payload
        match payload:
            case events.SubagentStarted() | events.SubagentAssigned():
                granted = self.past.turn.granted
                step.children.setdefault(payload.session_id, (payload.tool_use_id, granted))
            case events.UserInterrupted() | events.LimitReached() | events.TurnEnded():
                self._cut_calls()
            case events.SessionConfigured() if self._last.type != "session.agent":
                step.cut |= {key for key, call in self.past.turn.calls.items() if not call.runs}
            case events.ToolCancelled(tool_use_id=key) if not found:
                step.cut.add(key)
            case events.ToolResumed(tool_use_id=key) if key in step.calls:
                step.forget_asks_about_result(key)
            case events.ToolScreened() if not found:
                return True
        if not found or found[0] not in step.calls or found[0] in step.cut:
            return False
        key, fact = found
        earlier = step.facts[key][-1:]
        if earlier and (wait := facts.wait_in(earlier[0])) and wait not in step.answers:
            step.cut.add(key)  # something other than an answer ended that wait
            return False
        step.facts[key].append(fact)
        return not events.attachment_ids(payload)

    def _cut_calls(self) -> None:
        if self._calling:
            self._calling.cut |= self.past.turn.calls.keys()
        self._calling, self._follows = None, False

    def _look_ahead(self, event: Event) -> None:
        state, turn = self.past.turn, self.past.turn.turn
        if not state.calls:
            self._calling = None
        if not (turn and turn.prompt_ids) or turn.outcome or state.compacting:
            self._next = None
        elif event.type.startswith(_LEADS_TO_A_STEP) and not state.calls:
            if state.transcript.has_draft:
                self._next = None
            else:
                follows = self._follows and (self._next is None or self._next.follows)
                self._next = Step([self.past.point()], follows, self._prompt)
                self._follows = True  # from its start, that is
        elif self._next and not self._next.blocks and event.type in _SETTINGS:
            if self._last.type == "session.agent":  # this is the rest of that change
                self._next.starts[1:] = self._next.starts[1:-1]
            self._next.starts.append(self.past.point())
