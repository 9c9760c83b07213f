"""All the rules that bind one session, added up.

Deny and ask rules are simply joined. An allow rule counts only within a *bound*: a permission, with
the allow rules that go with it. A session has a bound for each party that may restrict it, such as
its parent or an agent that handed it on, and a call gets the narrowest of their answers.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import get_args

from attrs import evolve, frozen

from callboard.messages.values import Permission
from callboard.rules.rule import COMMAND, Rules, parsed

_WIDTH = get_args(Permission).index
_FOLLOW_A_COMMAND = ("input_command", "kill_command")


@frozen
class Bound:
    permission: Permission
    allow: tuple[str, ...] = ()

    @classmethod
    def of(cls, permission: Permission, together: Iterable[str], every: Iterable[str]) -> Bound:
        """Under `read_only`, only the rules that were given together with it count."""
        return cls(permission, tuple(together if permission == "read_only" else every))

    def names(self, tool: str) -> bool:
        wanted = (tool, COMMAND) if tool in _FOLLOW_A_COMMAND else (tool,)
        return any(parsed(rule).names(name) for rule in self.allow for name in wanted)


@frozen
class Policy:
    rules: Rules = Rules()
    bounds: tuple[Bound, ...] = ()
    granted: tuple[str, ...] = ()  # by "always" in an ancestor

    def under(self, permission: Permission) -> Policy:
        """With bounds whose narrowest is the permission that the session in fact has."""
        bounds = [
            evolve(bound, permission=max(bound.permission, permission, key=_WIDTH))
            for bound in self.bounds
        ]
        if all(bound.permission != permission for bound in bounds):
            bounds.append(Bound.of(permission, (), self.rules.allow))
        return evolve(self, bounds=tuple(bounds))

    def for_subagent(
        self, permission: Permission, own: Rules, granted: Iterable[str]
    ) -> Policy | None:
        """The child's own allow rules count only within the parent's bounds."""
        rules, granted = self.rules + own, (*self.granted, *granted)
        bounds = (*self.bounds, Bound.of(permission, own.allow, rules.allow))
        return Policy(rules, bounds, granted) if rules or granted else None

    def opens(self, tool: str) -> bool:
        """Whether some call to it could run, though the session is read-only."""
        return all(bound.names(tool) for bound in self.bounds if bound.permission == "read_only")

    @property
    def exceptions(self) -> list[str]:
        """The allow rules that hold though the session is read-only."""
        locks = [bound for bound in self.bounds if bound.permission == "read_only"]
        return [rule for rule in locks[-1].allow if self.opens(parsed(rule).tool)] if locks else []
