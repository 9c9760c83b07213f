"""Agents: named settings in the host's code, which their sessions follow from deploy to deploy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from attrs import evolve, fields_dict

from callboard.messages.checks import checked_agent
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import SessionAgent
from callboard.messages.values import Budget
from callboard.process.launchers import confines
from callboard.settings.models import members
from callboard.settings.settings import NO_RULES, Overrides, Settings, checked, narrowest
from callboard.tools.function import Tool


class Agent:
    """A name, and any of a session's settings. What it leaves out comes from the Harness.

    List it in `Harness(agents=...)`, and start a session with `create_session(agent=name)`. That
    session always has the agent's present definition, and goes on by itself after a restart.
    """

    def __init__(self, name: str, **settings: Unpack[Overrides]) -> None:
        self.name = checked_agent("An agent's name", name)
        self.settings = checked(settings)

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"


class Agents:
    """Those of one Harness."""

    def __init__(self, agents: Iterable[Agent], host: Settings) -> None:
        # What a subagent's agent takes from the Harness if it has none, and not from the parent.
        self._own_work = {"instructions": host.instructions, "tools": host.tools}
        self.by_name: dict[str, Agent] = {}
        for agent in agents if isinstance(agents, list | tuple) else [None]:
            if not isinstance(agent, Agent):
                raise invalid_argument("agents must be a list of callboard.Agent.")
            if self.by_name.setdefault(agent.name, agent) is not agent:
                raise invalid_argument(f"Two agents have the name {agent.name!r}.")
        for tools in (host.tools, *(a.settings.get("tools", {}) for a in self.by_name.values())):
            for tool in tools.values():
                if tool.agent:
                    self.require(tool.agent, f", to which the tool {tool.name} passes work")

    def require(self, name: str, why: str = "") -> Agent:
        if name not in self.by_name:
            known = ", ".join(self.by_name) or "none"
            text = f"This host has no agent {name!r}{why}. Its agents are: {known}."
            raise CallboardError("agent.not_found", text)
        return self.by_name[name]

    def of_subagent(self, tool: Tool) -> dict[str, Any]:
        """The settings that this tool gives its child, in place of the parent's."""
        if tool.agent is None:
            return dict(tool.child_settings)
        agent = self.require(tool.agent)
        own = {"agent": agent.name, **self._own_work, **agent.settings, **tool.child_settings}
        levels = tool.child_settings, agent.settings
        rules = sum((level.get("rules", NO_RULES) for level in levels), NO_RULES)
        if own.get("permission") == "read_only":  # only the allow rules given with it count
            together = next(level for level in levels if "permission" in level)
            rules = evolve(rules, allow=together.get("rules", NO_RULES).allow)
        return {**own, "rules": rules}

    def missing(self, passed: SessionAgent) -> list[str]:
        return [
            name for name in (passed.agent, *passed.bound_by) if name and name not in self.by_name
        ]

    def defaults(self, host: Settings, passed: SessionAgent) -> Settings:
        """What stands in for the Harness's settings, in a session that followed these agents."""
        if passed.agent is None:
            return host
        present = self._settings(host, passed.agent)
        binding = [*(self._settings(host, name) for name in passed.bound_by), present]
        earlier = [*(self._settings(host, name) for name in passed.earlier_agents), present]
        hooks = {id(hook): hook for each in binding for hook in each.agent_hooks}
        turn_budgets = [each.turn_budget for each in earlier]
        session_budgets = [each.session_budget for each in earlier]
        if {*passed.earlier_agents} - {"", *self.by_name}:
            turn_budgets.append(passed.last_turn_budget)
            session_budgets.append(passed.last_session_budget)
        max_steps = min(each.limits.max_steps for each in binding)
        return evolve(
            present,
            agent=passed.agent,
            was_handed_on=bool(passed.bound_by),
            agent_hooks=tuple(hooks.values()),
            permission=narrowest(passed.max_permission, *(each.permission for each in binding)),
            launcher=next(filter(confines, (each.launcher for each in binding)), present.launcher),
            turn_budget=_tightest(turn_budgets),
            session_budget=_tightest(session_budgets),
            limits=evolve(present.limits, max_steps=max_steps),
        )

    def passed_on(
        self, before: SessionAgent, now: Settings, name: str, *, by_model: bool
    ) -> SessionAgent:
        """The event that gives a session another agent. A model can shed nothing that binds it."""
        leaving = before.agent or ""
        if not (leaving or by_model):
            return SessionAgent(agent=name)
        passed = SessionAgent(
            agent=name,
            earlier_agents=tuple(dict.fromkeys((*before.earlier_agents, leaving))),
            last_turn_budget=now.turn_budget or before.last_turn_budget,
            last_session_budget=now.session_budget or before.last_session_budget,
        )
        if not by_model:
            return passed
        theirs = self.require(name).settings.get("permission", "allow")
        bound_by = tuple(dict.fromkeys((*before.bound_by, leaving)))
        return evolve(passed, bound_by=bound_by, max_permission=narrowest(now.permission, theirs))

    def may_need_folder(self, host: Settings, settings: Settings) -> bool:
        """Whether a session needs its work folder, or could after a handoff or in a subagent."""
        reached, seen = [settings], set[int]()
        for each in reached:
            for tool in [tool for tool in each.tools.values() if id(tool) not in seen]:
                seen.add(id(tool))
                theirs = self._settings(host, tool.agent) if tool.agent else each
                if tool.agent or tool.child_settings:
                    reached.append(evolve(theirs, **tool.child_settings))
        return any(each.needs_folder for each in reached)

    def has_model(self, model: object) -> bool:
        theirs = (agent.settings.get("model", ()) for agent in self.by_name.values())
        return any(each is model for choice in theirs for each in members(choice))

    def _settings(self, host: Settings, name: str) -> Settings:
        given = self.by_name[name].settings if name in self.by_name else {}
        return evolve(host, **{"agent_hooks" if k == "hooks" else k: v for k, v in given.items()})


def _tightest(budgets: Iterable[Budget | None]) -> Budget | None:
    if not (given := [budget for budget in budgets if budget]):
        return None
    bounds = {name: [getattr(budget, name) for budget in given] for name in fields_dict(Budget)}
    return Budget(**{name: min(filter(None, each), default=None) for name, each in bounds.items()})
