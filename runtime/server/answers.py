"""The path that a client's answer takes. A host replaces these to audit or to veto answers."""

from __future__ import annotations

from logging import Logger

from attrs import frozen

from callboard.api.session import Session
from callboard.messages import requests


@frozen
class Approvals:
    _log: Logger

    async def resolve(
        self, session: Session, tool_use_id: str, answer: requests.ResolveApproval
    ) -> None:
        await session.resolve_approval(
            tool_use_id,
            answer.approved,
            feedback=answer.feedback,
            by=answer.by,
            always=answer.always,
        )
        verdict = "approved" if answer.approved else "refused"
        self._log.info("A client %s call %s of session %s", verdict, tool_use_id, session.id)


@frozen
class Questions:
    _log: Logger

    async def answer(
        self, session: Session, question_id: str, answer: requests.AnswerQuestion
    ) -> None:
        await session.answer_question(question_id, answer.answer)
        self._log.info("A client answered question %s of session %s", question_id, session.id)
