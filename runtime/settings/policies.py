"""Gathers the rules of a session's levels: the home, the Harness, agents, `configure`, itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from callboard.messages.json_safe import JsonObject
from callboard.rules.policy import Bound, Policy
from callboard.rules.rule import Rules
from callboard.settings.settings import NO_RULES, Settings

READ_ONLY_ALLOW = "read_only_allow"  # in `chosen`: the allow rules that came with `read_only`


def policy_of(
    settings: Settings,
    *,
    home: Rules,
    harness: Settings,
    agents: Sequence[Mapping[str, Any]],
    supplied: Mapping[str, Any],
    chosen: JsonObject,
) -> Policy:
    """`agents` has the settings of those that handed the session on, and last of its own."""
    from_configure: Rules = supplied.get("rules", NO_RULES)
    own = Rules(**chosen["rules"]) if "rules" in chosen else NO_RULES
    common = home + harness.rules + from_configure + own
    theirs: list[Rules] = [agent.get("rules", NO_RULES) for agent in agents]
    rules = sum(theirs, common)
    if inherited := settings.inherited:
        rules = evolve(inherited.rules + rules, allow=inherited.rules.allow)
        return evolve(inherited, rules=rules).under(settings.permission)
    if not rules:
        return Policy().under(settings.permission)
    allow = (common + theirs[-1]).allow
    bounds = []
    if "permission" in chosen:
        bounds.append(Bound.of(chosen["permission"], chosen.get(READ_ONLY_ALLOW, ()), allow))
    if "permission" in supplied:
        bounds.append(Bound.of(supplied["permission"], from_configure.allow, allow))
    if not bounds or len(agents) > 1:
        for agent, its in zip(agents, theirs, strict=True):
            together = its if "permission" in agent else harness.rules
            permission = agent.get("permission", harness.permission)
            bounds.append(Bound.of(permission, together.allow, (common + its).allow))
    return Policy(evolve(rules, allow=allow), tuple(bounds)).under(settings.permission)
