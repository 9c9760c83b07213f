"""--allow, --ask and --deny."""

from __future__ import annotations

from attrs import asdict, evolve, frozen
from cyclopts import Parameter

from callboard import Rules
from callboard.messages.events import SessionCreated


@Parameter(name="*")
@frozen(kw_only=True)
class RuleFlags:
    """Each takes one rule, and may be repeated.

    Args:
        allow: Run such calls without asking, as in 'exec_command(git status *)'.
        ask: Ask about such calls, under any permission.
        deny: Never run such calls, as in 'read(.env)'.
    """

    allow: list[str] | None = None
    ask: list[str] | None = None
    deny: list[str] | None = None

    def rules(self) -> Rules | None:
        return Rules(**{kind: given or () for kind, given in asdict(self).items()}) or None


NO_FLAGS = RuleFlags()


def for_stored(given: Rules, logged: SessionCreated) -> Rules:
    """The flags replace a session's allow rules, but drop none that restrict it."""
    return evolve(Rules(**logged.chosen.get("rules", {})), allow=()) + given
