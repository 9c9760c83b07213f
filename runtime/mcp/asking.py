"""How a server's tool, which sessions share, reaches the user of the session that called it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from attrs import Factory, define, frozen

from callboard.tools.context import Workspace

DECLINE = "(decline)"  # the last option of each question from a server

# These take a question and the answers to offer, and return None if nobody answers.
Ask = Callable[[str, Sequence[str]], Awaitable[str | None]]
AskForCall = Callable[[str, str, Sequence[str]], Awaitable[str | None]]  # first, the call's id


@define(kw_only=True, slots=False)
class AskingWorkspace(Workspace):
    session_id: str
    created_at: float | None
    ask: AskForCall


@frozen
class Caller:
    """On whose behalf a request is sent."""

    session: str
    created_at: float | None  # tells the session from a later one with the same id
    ask: Ask | None = None  # None outside a turn


@define
class Users:
    """Who has used a connection, and so who may have caused a question that names no call.

    A server can ask at any time after a call, so no user is ever forgotten.
    """

    asks_blindly: bool = False  # the server is known to ask such questions
    refusals: int = 0
    _first_two: set[tuple[str, float | None]] = Factory(set)

    @property
    def are_several(self) -> bool:
        return len(self._first_two) > 1

    def admit(self, caller: Caller) -> bool:
        """Count the caller in. Return False instead, if it needs a connection of its own."""
        user = caller.session, caller.created_at
        if self.asks_blindly and self._first_two - {user}:
            return False
        if not self.are_several:
            self._first_two.add(user)
        return True
