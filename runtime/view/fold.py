"""The one place that decides what events mean to a person who watches a session.

A log and the live events that it came from give the same items with the same ids. Live events add
only what is never logged: deltas, a call's live output, statuses and the output of commands.

A View remembers nothing from one turn to the next. So to go on from the middle of a log, give a
new View the events from the last start or end of a turn.
"""

from __future__ import annotations

import re
from typing import Any

from attrs import asdict, evolve

from callboard.actors.session.live_output import OutputSeen
from callboard.actors.state.waits import id_of
from callboard.messages import events
from callboard.messages.events import Event
from callboard.messages.values import PendingApproval, PendingQuestion
from callboard.view import items
from callboard.view.items import Item
from callboard.view.standalone import about_hosting, standalone

# How `exec_command` ends its result when the command goes on. No event has both ids.
_GOES_ON = re.compile(r"^process running with process_id (proc-\w+)(\n\[.*\])?\Z", re.MULTILINE)


def begins_afresh(event: Event) -> bool:
    """Whether a new View that starts with this event gives all that an older one would."""
    is_imported_prompt = event.type == "message.imported" and event.payload.role == "user"
    return is_imported_prompt or event.type == "turn.started"


class View:
    """Folds one session's events, in their order, into items. They begin after `seq`."""

    def __init__(self, seq: int = 0) -> None:
        self.seq = seq  # of the last logged event, which is where to subscribe again
        self._block_after = 0  # the `seq` that the next block follows, which makes its id
        self._deltas: list[str] = []
        self._streamed = 0  # the characters in `_deltas`
        self._reply: list[str] = []  # the ids of the blocks and calls that a failure would void
        self._calls: dict[str, items.ToolCall] = {}
        self._waits: dict[str, items.Approval | items.Question] = {}
        self._outlasting: set[str] = set()  # the waits of background subagents
        self._needs: dict[str, items.CallState] = {}  # what each open wait makes of its call
        self._output = OutputSeen()

    @property
    def is_in_reply(self) -> bool:
        """Whether some blocks or calls may yet be voided."""
        return bool(self._reply)

    def apply(self, event: Event) -> list[Item]:
        """Return what this event adds or changes. Many events give nothing."""
        self.seq = event.seq or self.seq
        self._output.settle(event.payload)
        match payload := event.payload:
            case events.TextDelta():
                return self._delta("text", payload)
            case events.ThinkingDelta():
                return self._delta("thinking", payload)
            case events.ModelText():
                return [self._block("text", payload.text)]
            case events.ModelThinking():
                return [self._block("thinking", payload.text)]
            case events.RequestCompleted():
                return [evolve(self._end_reply(void=False), is_whole=True)]
            case events.RequestFailed():
                ending = self._end_reply(void=payload.kind != "cancelled")
                if payload.retry_in is None:
                    return [ending]
                return [ending, items.Retry(message=payload.message, delay=payload.retry_in)]
            case events.TurnStarted():
                return [*self._forget_turn(), items.TurnStart(id=event.turn_id)]
            case events.TurnEnded():
                return [*self._forget_turn(), *_turn_end(event.turn_id, payload)]
            case events.MessageImported():
                return self._imported(payload)
            case events.SessionRewound():
                return _rewound(payload)
            case events.SubagentStarted(tool_use_id=key, session_id=child) if key in self._calls:
                self._change(key, subagent=child)
            case events.SubagentAssigned(tool_use_id=key, session_id=child) if key in self._calls:
                self._change(key, subagent=child, task_id=child)
        if item := standalone(payload) or about_hosting(payload):
            return [item]
        if event.turn_id is None and isinstance(payload, events.Asked):
            self._outlasting.add(id_of(payload))
        return self._about_call(payload)

    def _imported(self, message: events.MessageImported) -> list[Item]:
        text, call_id = message.text, message.call_id
        attached: dict[str, Any] = {"images": message.images, "documents": message.documents}
        if message.role == "tool":
            return self._end(call_id, state="completed", output=text, **attached)
        if message.role != "assistant":
            key = f"imported:{self.seq}"
            self._next_block()
            return [items.UserMessage(id=key, state="delivered", text=text, **attached)]
        shown: list[Item] = [self._block("text", text)] if text.strip() else []
        for call in message.calls:
            self._reply.append(call.id)
            shown += self._change(call.id, name=call.name, input=call.input)
        return [*shown, self._end_reply(void=False)]

    # The model's reply

    def _delta(
        self, kind: items.BlockKind, delta: events.TextDelta | events.ThinkingDelta
    ) -> list[Item]:
        text = delta.text
        if delta.snapshot:
            self._check_deltas(text)
            text = text[self._streamed :]
        if not text:
            return []
        item = items.Delta(id=self._block_id(kind), kind=kind, text=text, offset=self._streamed)
        self._deltas.append(text)
        self._streamed += len(text)
        return [item]

    def _block(self, kind: items.BlockKind, text: str) -> items.Block:
        self._check_deltas(text)
        block = items.Block(id=self._block_id(kind), kind=kind, text=text, streamed=self._streamed)
        self._reply.append(block.id)
        self._next_block()
        return block

    def _check_deltas(self, whole: str) -> None:
        """Start the block again if its deltas had a gap."""
        if not whole.startswith("".join(self._deltas)):
            self._deltas, self._streamed = [], 0

    def _block_id(self, kind: items.BlockKind) -> str:
        return f"{kind}:{self._block_after}"  # no call's id has a colon

    def _next_block(self) -> None:
        self._block_after = self.seq
        self._deltas, self._streamed = [], 0

    def _end_reply(self, *, void: bool) -> items.ReplyEnd:
        ending = items.ReplyEnd(ids=tuple(self._reply), void=void)
        self._reply.clear()
        self._next_block()
        return ending

    def _forget_turn(self) -> list[Item]:
        self._reply.clear()
        self._calls.clear()
        self._needs.clear()
        self._next_block()
        self._outlasting &= self._waits.keys()
        ended = [key for key in self._waits if key not in self._outlasting]
        return [item for key in ended for item in self._withdraw(key)]

    # Calls, and what they ask of the user

    def _about_call(self, payload: object) -> list[Item]:
        match payload:
            case events.ToolRequested(tool_use_id=key):
                self._reply.append(key)
                return self._change(
                    key, name=payload.tool_name, input=payload.input, raw_input=payload.raw_input
                )
            case events.ToolScreened(tool_use_id=key) if payload.input is not None:
                return self._change(key, state="rewritten", input=payload.input)
            case events.ToolStarted(tool_use_id=key):
                return [*self._withdraw(key), *self._change(key, state="running")]
            case events.ToolSuspended(tool_use_id=key):
                return self._change(key, state=self._need_of(key) or "suspended")
            case events.ToolResumed(tool_use_id=key):
                return self._change(key, state=self._need_of(key) or "running")
            case events.ToolDeferred(tool_use_id=key):
                text = f"Waiting for the result of {payload.tool_name} (call {key})."
                notice = items.Notice(kind="external", text=text, detail=key)
                return [*self._withdraw(key), *self._need(key, "needs_result"), notice]
            case events.ToolSubmitted(tool_use_id=key):
                return self._go_on(key)
            case events.ToolDelta(tool_use_id=key):
                if (news := self._output.news_in(payload)) is None:
                    return []
                return [items.ToolOutput(id=key, text=news.text, snapshot=news.snapshot)]
            case events.ToolCompleted(tool_use_id=key, stop_reason=state):
                is_command = key in self._calls and self._calls[key].name == "exec_command"
                if is_command and (found := _GOES_ON.search(payload.output[-500:])):
                    self._change(key, task_id=found[1])
                return self._end(
                    key,
                    state=state,
                    output=payload.output,
                    images=payload.images,
                    documents=payload.documents,
                )
            case events.ToolCancelled(tool_use_id=key, reason=reason):
                return self._end(key, state="cancelled", output=payload.model_text, reason=reason)
            case events.ApprovalRequested(tool_use_id=key):
                approval = PendingApproval(**asdict(payload, recurse=False))
                return self._ask(items.Approval(id=key, request=approval), "needs_approval")
            case events.QuestionAsked(id=key):
                question = PendingQuestion(**asdict(payload, recurse=False))
                return self._ask(items.Question(id=key, request=question), "needs_answer")
            case events.ApprovalResolved(tool_use_id=key):
                refused = "withdrawn" if payload.unanswered else "denied"
                state_now = "approved" if payload.approved else refused
                return self._answer(key, state=state_now, by=payload.by)
            case events.QuestionAnswered(id=key, answer=answer):
                return self._answer(key, state="answered" if answer else "withdrawn", answer=answer)
        return []

    def _change(self, call_id: str, **changes: Any) -> list[Item]:
        call = self._calls.get(call_id) or items.ToolCall(id=call_id)
        self._calls[call_id] = evolve(call, **changes)
        return [self._calls[call_id]]

    def _end(self, call_id: str, **changes: Any) -> list[Item]:
        changed = [*self._withdraw(call_id), *self._change(call_id, **changes)]
        del self._calls[call_id]
        return changed

    def _ask(self, wait: items.Approval | items.Question, state: items.CallState) -> list[Item]:
        self._waits[wait.id] = wait
        return [*self._need(wait.id, state), wait]

    def _need(self, key: str, state: items.CallState) -> list[Item]:
        self._needs[key] = state
        return self._change(asker_of(key), state=state) if asker_of(key) in self._calls else []

    def _need_of(self, call_id: str) -> items.CallState | None:
        return next((need for key, need in self._needs.items() if asker_of(key) == call_id), None)

    def _go_on(self, key: str) -> list[Item]:
        """A wait has ended, and no event will start its call again."""
        self._needs.pop(key, None)
        if (asker := asker_of(key)) not in self._calls:
            return []
        return self._change(asker, state=self._need_of(asker) or "running")

    def _answer(self, key: str, **changes: Any) -> list[Item]:
        if (wait := self._waits.pop(key, None)) is None:
            return []
        self._needs.pop(key, None)
        return [evolve(wait, **changes), *(self._go_on(key) if asker_of(key) != key else ())]

    def _withdraw(self, key: str) -> list[Item]:
        self._needs.pop(key, None)
        wait = self._waits.pop(key, None)
        return [evolve(wait, state="withdrawn")] if wait else []


def asker_of(key: str) -> str:
    """The call that waits. A subagent or a hook asks under that call's id, a dot, and more."""
    return key.partition(".")[0]


def _turn_end(turn_id: str | None, ended: events.TurnEnded) -> list[Item]:
    ending = items.TurnEnd(
        id=turn_id,
        outcome=ended.outcome,
        prompt_ids=ended.prompt_ids,
        usage=ended.usage,
        cost=ended.cost,
    )
    if ended.error and ended.outcome == "limit":
        notice = items.Notice(kind="limit", level="warning", text=ended.error.message)
        return [notice, evolve(ending, limit=ended.error.code)]
    return [evolve(ending, error=ended.error)]


def _rewound(rewound: events.SessionRewound) -> list[Item]:
    key, removed, returned = rewound.rewind_id, rewound.removed_turns, rewound.returned_turns
    text = f"Rewound. Turns taken back: {len(removed)}."
    text += f" Turns brought back: {len(returned)}." if returned else ""
    return [
        items.Notice(kind="rewound", text=text, detail=key),
        items.Rewound(id=key, removed=removed, returned=returned, files=rewound.files),
    ]
