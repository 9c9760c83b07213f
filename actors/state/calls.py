"""One open tool call, as a pure fold over its events."""

from __future__ import annotations

from attrs import define, evolve

from callboard.actors.ports import Earlier
from callboard.actors.state.transcript import MAY_HAVE_RUN
from callboard.actors.state.waits import Kind, id_of, kind_of
from callboard.messages import events
from callboard.messages.events import CANCELLED_RESULT_CONTENT, Answered, Asked, Payload
from callboard.messages.json_safe import JsonObject, plain


@define
class Call:
    request: events.ToolRequested
    screened: events.ToolScreened | None = None
    shown: JsonObject | None = None  # the input in its approval, which it must keep
    is_running: bool = False
    is_idempotent: bool = False
    is_kept: bool = False  # the log has all that a later load needs to go on with it
    runs: int = 0  # that may have had effects
    earlier: Earlier = Earlier()
    answers: dict[tuple[str, Kind], Answered] | None = None  # to its subagent's waits
    has_news: bool = False  # one of those has come since it last began to run

    @property
    def id(self) -> str:
        return self.request.tool_use_id

    @property
    def has_child(self) -> bool:
        return bool(self.earlier.child and self.earlier.child.prompt_id)

    @property
    def can_repeat(self) -> bool:
        return self.is_idempotent or self.has_child or self.earlier.submitted is not None

    def apply(self, payload: Payload) -> None:
        match payload:
            case events.ToolStarted() | events.ToolResumed():
                self.is_idempotent |= getattr(payload, "idempotent", False)
                self.is_running, self.has_news = True, False
                self.runs += 1
            case events.ToolSuspended():
                self.is_running, self.is_kept = False, True
                self.runs -= 0 if payload.ran else 1
                self.has_news |= not payload.ran
            case events.ToolScreened():
                self.screened = payload
                if payload.input is not None:
                    self.request = evolve(
                        self.request, input=plain(payload.input), exact_input=None
                    )
            case events.SubagentStarted():
                self.earlier = evolve(self.earlier, child=payload)
            case events.SubagentSpent():
                self.earlier = evolve(self.earlier, child_seq=payload.child_seq)
            case _ if isinstance(payload, Answered) and id_of(payload) != self.id:
                self.answers = self.answers or {}
                self.answers[id_of(payload), kind_of(payload)] = payload
                self.has_news = True
            case events.ApprovalRequested() if payload.tool_use_id == self.id:
                self.shown = plain(payload.input)
            case events.ApprovalResolved():
                self.is_kept = payload.approved
            case events.ToolDeferred() if payload.tool_use_id == self.id:
                self.runs += 1
            case events.ToolSubmitted():
                self.earlier, self.is_kept = evolve(self.earlier, submitted=payload), True

    def answer_to(self, asked: Asked) -> Answered | None:
        return (self.answers or {}).get((id_of(asked), kind_of(asked)))

    def cancelled(self, reason: str, model_text: str | None = None) -> events.ToolCancelled:
        """The model is told `model_text` only if the call is known to have had no effect."""
        text = MAY_HAVE_RUN if self.runs else model_text or CANCELLED_RESULT_CONTENT
        return events.ToolCancelled(tool_use_id=self.id, reason=reason, model_text=text)
