"""All that the kernel knows, as a pure fold: the transcript, the open turn and the open calls.

The kernel applies each event that it records, and resume applies each one in the log, so both
reach the same state.
"""

from __future__ import annotations

from callboard.actors.ports import Earlier
from callboard.actors.state import compaction, notices
from callboard.actors.state.calls import Call
from callboard.actors.state.deaths import MODEL
from callboard.actors.state.failed_turn import FailedTurn
from callboard.actors.state.id_index import IdIndex
from callboard.actors.state.seen_files import Seen
from callboard.actors.state.subagents import Subagent, Subagents
from callboard.actors.state.transcript import Transcript
from callboard.actors.state.turn import Spent, Turn
from callboard.actors.state.waits import Wait, Waits, id_of, owner_of
from callboard.messages import events
from callboard.messages.conversation import AssistantMessage, ModelInfo
from callboard.messages.errors import CallboardError, ErrorInfo
from callboard.messages.events import CompactionReason, Payload
from callboard.messages.json_safe import from_json, plain, to_json
from callboard.messages.values import Usage

_RECOVERY = "resume-recovery"
_OF_A_CALL = (
    *(events.ToolStarted, events.ToolScreened, events.SubagentStarted),
    *(events.ToolSuspended, events.ToolResumed),
)
_OF_A_TURN = {
    *(events.ModelText, events.RequestCompleted, events.MessageAppended),
    *(events.TaskCompleted, events.TurnEnded),
}


class TurnState:
    def __init__(self) -> None:
        self.transcript = Transcript()
        self.turn: Turn | None = None
        self.calls: dict[str, Call] = {}
        self.waits = Waits()
        self.granted: tuple[str, ...] = ()  # the allow rules from answers with `always`
        self.used_call_ids = IdIndex()
        self.seen = Seen()
        self.compacting: CompactionReason | None = None
        self.model: str | None = None
        self.own_model = False
        self.spent = Spent()  # outside the open turn
        self._unended: dict[str | None, Turn] = {}  # damage to the log took their last lines
        self.abandoned: list[str] = []  # subagents whose calls ended while they were not running
        self.subagents = Subagents()  # those in the background
        self.charged_to: dict[str, Turn] = {}  # the turn that last assigned each one at work
        self.untold: list[str] = []  # the ends of those that woke nobody, for the next prompt
        self._at_last_prompt = Spent()  # all that was spent by the last one that is no notice
        self.unprompted_steps = 0  # the session's own, since then
        self._last_ts = 0.0
        self._failed: FailedTurn | None = None  # the last turn, if it failed
        self._proven = 0  # the messages that a model has replied to, and so does not refuse

    def replay(self, event: events.Event) -> None:
        """As `apply`, for an event from the log. Its time shows how long the turn has worked."""
        if event.turn_id:
            if (turn := self.turn) and not (turn.is_paused or self.is_waiting):
                turn.seconds += max(event.ts - self._last_ts, 0)
            self._last_ts = event.ts
        self.apply(event.turn_id, event.payload)

    def apply(self, turn_id: str | None, payload: Payload) -> None:
        if turn_id and not (self.turn and self.turn.id == turn_id):
            if self.turn:
                self._unended[self.turn.id] = self.turn
            self.turn = self._unended.pop(turn_id, None) or Turn(turn_id)
            self.abandoned.clear()
        if isinstance(payload, (events.PromptQueued, events.TurnStarted)):
            return
        if type(payload) is events.MessageAppended and payload.source == "retry":
            self._retry(payload.prompt_id)
            return
        if (self.subagents or self.untold) and self._is_about_a_subagent(payload):
            return
        self._note_seen(payload)
        if not isinstance(payload, events.TaskCompleted):
            self.transcript.apply(payload)
        if type(payload) not in _OF_A_TURN:
            self._apply(payload)
        elif self.turn:
            self._apply_to(self.turn, payload)

    def _is_about_a_subagent(self, payload: Payload) -> bool:
        if self.untold and isinstance(payload, events.MessageAppended | events.CommandInvoked):
            self.transcript.note("\n\n".join(self.untold))
            self.untold.clear()
        child = None if type(payload) is events.SubagentAssigned else self.subagents.about(payload)
        if child:
            self._apply_to_subagent(child, payload)
        return child is not None

    def _apply_to_subagent(self, child: Subagent, payload: Payload) -> None:
        self.subagents.apply(child, payload)
        if isinstance(payload, events.SubagentSpent):
            (turn := self.charged_to[child.id]).delegate(payload)
            if turn is not self.turn:
                self.spent += Spent(payload.steps, payload.usage.total_tokens, payload.cost)
        elif isinstance(payload, events.SubagentReported):
            if child.stopped_by:
                self.untold.append(notices.of_subagent(payload, child.stopped_by).text)
            if child.id not in self.subagents.at_work:
                del self.charged_to[child.id]
            if payload.status == "failed":  # maybe with its turn still open
                self.abandoned.append(child.id)

    def _note_seen(self, payload: Payload) -> None:
        if type(payload) is events.RequestCompleted:
            self.seen.replied()
            self._proven = len(self.transcript.messages)
        elif type(payload) is events.ToolCompleted and payload.seen:
            self.seen.add(payload.seen, len(self.transcript.messages))
        elif type(payload) is events.CompactionEnded and payload.outcome == "done":
            self.seen.compacted(cut := len(self.transcript.messages) - payload.kept_messages)
            self._proven = max(self._proven - cut, 0) + 1

    def _apply(self, payload: Payload) -> None:
        self.waits.apply(payload)
        match payload:  # here and below, the commonest come first: a resume tries them in turn
            case events.ToolRequested():
                self.calls[payload.tool_use_id] = Call(_unshared(payload))
                self.used_call_ids.add(payload.tool_use_id)
            case events.ToolCompleted() | events.ToolCancelled():
                if call := self._call(payload.tool_use_id):
                    del self.calls[call.id]
                    was_cut = getattr(payload, "reason", None) == _RECOVERY
                    if call.earlier.child and (was_cut or not call.is_running):
                        self.abandoned.append(call.earlier.child.session_id)
            case _ if isinstance(payload, _OF_A_CALL):
                if call := self._call(payload.tool_use_id):
                    call.apply(payload)
            case _ if isinstance(payload, events.Asked | events.Answered):
                if call := self._call(owner_of(id_of(payload))):
                    call.apply(payload)
            case events.SessionForked():
                self.spent, self._at_last_prompt, self.abandoned = Spent(), Spent(), []
                self.untold += map(notices.of_forked, self.subagents.at_work)
                self.subagents, self.charged_to = Subagents(), {}
                for call in self.calls.values():
                    call.earlier = Earlier()  # its subagent is the source's
            case events.SessionCreated() | events.SessionModel():
                self.model, self.own_model = payload.model, payload.own_model
            case events.MessageImported(role="tool"):
                self.used_call_ids.add(payload.call_id)
            case events.SessionRewound():
                # The model must read a file again before it replaces it.
                self.seen, self._failed, self.untold = Seen(), None, list(payload.notes)
                count = len(self.transcript.messages)
                self._proven = count if payload.restored else min(self._proven, count)
            case events.RulesGranted():
                self.granted += payload.rules
            case events.SessionAgent():
                self.granted = ()  # they were for another agent's tools
            case events.LogRepaired() if payload.lost_events:
                self.subagents.stop_for_damage()
                if self.turn:  # one may have been a call's start
                    self.turn.outcome = self.turn.outcome or "interrupted"
            case events.SubagentUnheard():
                self.untold.append(payload.text)
            case events.SessionName():
                self.spent += Spent(0, payload.usage.total_tokens, payload.cost)
            case events.CompactionStarted():
                self.compacting = payload.reason
            case events.CompactionEnded():
                self.compacting = None
                if self.turn:
                    self._apply_to(self.turn, payload)
                else:
                    self.spent += Spent(0, payload.usage.total_tokens, payload.cost)
            case _ if self.turn:
                self._apply_to(self.turn, payload)

    def _call(self, call_id: str) -> Call | None:
        if (call := self.calls.get(call_id)) is None:  # damage took its request, but not its id
            self.used_call_ids.add(call_id)
        return call

    def _apply_to(self, turn: Turn, payload: Payload) -> None:
        match payload:
            case events.ModelText():
                turn.said.append(payload.text)
            case events.RequestCompleted():
                turn.steps, turn.unanswered, turn.compactions = turn.steps + 1, 0, 0
                self.unprompted_steps += 1
                turn.usage += payload.usage
                turn.cost += payload.cost
                turn.text, turn.said = "".join(turn.said), []
                turn.final = None if self.calls else payload.stop_reason
                turn.calls_as_text = 0 if self.calls else turn.calls_as_text
            case events.TaskCompleted():
                turn.outcome = "done"
            case events.TurnEnded():
                self.turn = None
                self.waits.clear()
                self.spent += turn.spent(payload.seconds)
                before, self._failed = self._failed, None
                if payload.outcome == "failed" and payload.error:
                    self._fail(turn, payload.error.code, before)
            case events.MessageAppended() | events.CommandInvoked():
                turn.prompt_ids.append(payload.prompt_id)
                turn.first = turn.first or self.transcript.messages[-1]
                turn.unanswered += 1
                if getattr(payload, "source", None) != "task":
                    self._at_last_prompt, self.unprompted_steps = self.spent, 0
                turn.final = None
                if (schema := getattr(payload, "output_schema", None)) is not None:
                    turn.output_schema = plain(schema)
            case events.RequestFailed():
                turn.said = turn.said if payload.kind == "cancelled" else []
                turn.steps += payload.steps
                turn.usage += payload.usage or Usage()
                turn.cost += payload.cost
            case events.CompactionEnded():
                turn.compactions += 1
                turn.compaction_failed |= payload.outcome == "failed"
                turn.usage += payload.usage
                turn.cost += payload.cost
            case events.UserInterrupted():
                turn.outcome = "interrupted"
            case events.OutputRejected():
                turn.rejections += (payload.reason,)
                turn.final = None
            case events.ModelCorrected():
                turn.calls_as_text += payload.reason == "call_as_text"
                turn.final = None
            case events.LimitReached():
                turn.outcome, turn.limit = "limit", payload.error
            case events.SubagentSpent():
                turn.delegate(payload)
                for call in self.calls.values():
                    if call.earlier.child and call.earlier.child.session_id == payload.session_id:
                        call.apply(payload)
            case events.SubagentAssigned():
                self.charged_to[self.subagents.assign(payload).id] = turn
            case events.TurnPaused() | events.TurnResumed():
                turn.seconds, turn.is_paused = payload.seconds, payload.type == "turn.paused"
                turn.cut = payload.cut if turn.is_paused else ()

    def _fail(self, turn: Turn, code: str, before: FailedTurn | None) -> None:
        failed = FailedTurn(
            code=code,
            first=turn.first,
            unanswered=self.transcript.unanswered(turn.unanswered),
            output_schema=turn.output_schema,
        )
        self._failed = failed.taking_out(self.transcript, self._proven, before)
        self._proven = min(self._proven, len(self.transcript.messages))
        if self._failed.note:
            self.seen = Seen()  # the model no longer has what it read in that turn

    def _retry(self, prompt_id: str) -> None:
        if (turn := self.turn) is None:
            return
        turn.prompt_ids.append(prompt_id)
        if failed := self._failed:
            failed.restore(self.transcript)
            turn.first, turn.unanswered = failed.first, failed.unanswered
            turn.output_schema = failed.output_schema
        last = self.transcript.messages[-1:]
        if not last or isinstance(last[0], AssistantMessage):  # it failed after its last reply
            turn.final, turn.text = "end", last[0].text if last else ""

    @property
    def spent_in_all(self) -> Spent:
        """But for the open turn's time."""
        return self.spent + self.turn.spent(0) if self.turn else self.spent

    @property
    def spent_unprompted(self) -> Spent:
        """By the turn of the last prompt, and by those that notices have begun since."""
        return self.spent_in_all - self._at_last_prompt

    @property
    def awaits_user(self) -> bool:
        """Whether some call has a wait that would last through a restart."""
        return any(map(self._keeps, self.waits.values()))

    @property
    def is_waiting(self) -> bool:
        """Whether all the turn's work waits, so that its clock stands still."""
        return bool(self.waits) and self.calls.keys() <= {w.owner for w in self.waits.values()}

    @property
    def is_at_rest(self) -> bool:
        """Whether the turn has nothing to do until an answer comes."""
        owners = self.waits.lasting_owners()
        calls = self.calls.values()
        return bool(calls) and all(
            c.id in owners and not (c.is_running or c.has_news) for c in calls
        )

    def _keeps(self, wait: Wait) -> bool:
        call = self.calls.get(wait.owner)
        return call is not None and wait.lasts and (wait.holds_a_call or call.has_child)

    def work_under_way(self) -> tuple[str, ...]:
        """The kinds of work that were cut, if the log ends where its host died."""
        if self.turn and self.turn.is_paused:
            return self.turn.cut
        if self.turn is None or self.is_at_rest:
            return ()
        owners = self.waits.lasting_owners()
        tools = (c.request.tool_name for c in self.calls.values() if c.id not in owners)
        return (
            tuple(dict.fromkeys(tools))
            if self.calls and not self.transcript.has_draft
            else (MODEL,)
        )

    def gauge(self, model: ModelInfo, preamble_chars: int) -> compaction.Gauge:
        return compaction.Gauge.of(self.transcript, preamble_chars, model.context_window)

    def plan(self, gauge: compaction.Gauge, reason: CompactionReason) -> compaction.Plan | None:
        unanswered = self.transcript.unanswered(self.turn.unanswered if self.turn else 0)
        plan = compaction.plan(self.transcript.messages, unanswered, gauge, reason)
        return plan if reason == "manual" or plan.is_worthwhile else None

    def interruption(self, limit: ErrorInfo | None) -> Payload:
        if limit:
            return events.LimitReached(error=limit)
        return events.UserInterrupted(pending_tool_use_ids=tuple(self.calls))

    def request_failed(self, failed: events.RequestFailed) -> list[Payload]:
        return [failed, *(call.cancelled("request-failed") for call in self.calls.values())]

    def recovery(
        self,
        *,
        continue_turn: bool = False,
        abandon: bool = False,
        failure: CallboardError | None = None,
    ) -> list[tuple[str | None, Payload]]:
        """Return the events that close what a crash left open, each with its turn's id.

        The turn stays open if it awaits the user, was paused, or is to be continued.
        `abandon` ends it regardless. With a `failure` to blame, it ends as failed.
        """
        turn = self.turn
        stays = bool(
            turn
            and turn.prompt_ids
            and not (turn.outcome or abandon or self._unended)
            and (continue_turn or self.awaits_user or turn.is_paused)
        )
        payloads: list[Payload] = []
        if turn and stays and (turn.is_paused or not self.is_at_rest):
            cut = () if failure else self.work_under_way()
            payloads.append(events.TurnResumed(seconds=round(turn.seconds, 3), cut=cut))
        payloads += (
            wait.unanswered()
            for wait in self.waits.values()
            if not (wait.id in self.calls or (stays and self._keeps(wait)))
        )
        if self.compacting:
            payloads.append(events.CompactionEnded(outcome="interrupted"))
        # A request may have streamed deltas, which are void, and yet have logged nothing.
        was_asking = turn and not (self.calls or turn.final or turn.is_paused)
        if stays and (self.transcript.has_draft or was_asking):
            payloads.append(events.RequestFailed(kind="crashed"))
        for call in self.calls.values():
            if stays and call.is_running and call.can_repeat:
                payloads.append(events.ToolSuspended(tool_use_id=call.id))
            elif not stays or call.is_running or not (call.is_kept or call.id in self.waits):
                payloads.append(call.cancelled(_RECOVERY))
        if turn and not stays:
            payloads.append(turn.cut_short(failure))
        return [
            *((turn.id if turn else None, payload) for payload in payloads),
            *((earlier.id, earlier.cut_short(None)) for earlier in self._unended.values()),
        ]


def _unshared(request: events.ToolRequested) -> events.ToolRequested:
    """A subscriber could change the event's own input."""
    return events.ToolRequested(
        tool_use_id=request.tool_use_id,
        tool_name=request.tool_name,
        input=from_json(to_json(request.input)),
        raw_input=request.raw_input,
        exact_input=request.exact_input,
    )
