"""Which of a client's answers count: those that fit a wait which the log has open."""

from __future__ import annotations

from collections.abc import Sequence

from callboard.actors.state.clip import clipped
from callboard.actors.state.waits import Wait
from callboard.messages import requests
from callboard.messages.checks import MAX_ANSWER_CHARS, MAX_CHARS
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.server.front_ends.conversation import Conversation
from callboard.server.front_ends.inputs import Answer

_NO_ANSWER = "The user gave no answer."


def requests_for(log: Conversation, answers: Sequence[Answer]) -> list[requests.Answer]:
    found: dict[str, requests.Answer] = {}
    for answer in answers:
        if answer.is_explicit and answer.id not in log.asked:
            text = f"This thread has had no interrupt {answer.id[:80]!r}."
            raise CallboardError("approval.not_found", text)
        if (wait := log.state.waits.get(answer.id)) and (request := _request(wait, answer)):
            found[answer.id] = request
    return list(found.values())


def _request(wait: Wait, answer: Answer) -> requests.Answer | None:
    """A long text is cut, since a client would send a refused one again with every request."""
    most = MAX_CHARS["output"] if wait.kind == "result" else MAX_ANSWER_CHARS
    approved, text = answer.approved, answer.text and clipped(answer.text, most // 2)
    if wait.kind == "approval" and (approved is not None or answer.is_cancelled):
        return requests.ResolveApproval(tool_use_id=wait.id, approved=bool(approved), feedback=text)
    if wait.kind != "approval" and approved is None and (text is not None or answer.is_cancelled):
        if wait.kind == "result":
            failed = answer.failed or answer.is_cancelled
            return requests.SubmitResult(tool_use_id=wait.id, output=text or "", failed=failed)
        given = "" if answer.failed else (text or "").strip()
        return requests.AnswerQuestion(question_id=wait.id, answer=given or _NO_ANSWER)
    if answer.is_explicit and wait.kind != "result":  # else it has had its approval
        form = '{"approved": true or false}' if wait.kind == "approval" else '{"answer": text}'
        raise invalid_argument(f"The payload for the interrupt {wait.id!r} must be {form}.")
    return None
