"""How a load test answers a turn that waits for somebody."""

from __future__ import annotations

from collections.abc import Awaitable

from attrs import frozen

from callboard import Session, events
from callboard.client import RemoteSession

Wait = events.ApprovalRequested | events.QuestionAsked | events.ToolDeferred
_SHELL = ("exec_command", "write_stdin")


@frozen(kw_only=True)
class Policy:
    approves: bool = False
    is_model_real: bool = True  # then it is never allowed a command
    answer: str = "Just reply."
    result: str | None = None  # of an external call, which else fails

    def __str__(self) -> str:
        allowed = "allowed, but for commands" if self.is_model_real else "allowed"
        calls = "fail" if self.result is None else f"return {self.result!r}"
        return (
            f"Approvals are {allowed if self.approves else 'denied'}, questions get "
            f"{self.answer!r}, and external calls {calls}."
        )

    def respond(self, session: Session | RemoteSession, wait: Wait) -> Awaitable[None]:
        match wait:
            case events.ApprovalRequested():
                approved = self.approves and not (self.is_model_real and wait.tool_name in _SHELL)
                return session.resolve_approval(wait.tool_use_id, approved, by="callboard bench")
            case events.QuestionAsked():
                return session.answer_question(wait.id, self.answer)
            case events.ToolDeferred() if self.result is not None:
                return session.submit_result(wait.tool_use_id, self.result)
        return session.submit_result(wait.tool_use_id, "A load test runs nothing.", failed=True)
