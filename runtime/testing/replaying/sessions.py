"""Replays one session's steps, and judges what differed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from attrs import asdict, evolve, frozen

from callboard.host.config import SessionConfig
from callboard.host.port import HostPort
from callboard.messages import events
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.settings.settings import narrowest
from callboard.testing.replaying import facts, live
from callboard.testing.replaying.facts import HEAD, Fact
from callboard.testing.replaying.moves import Move
from callboard.testing.replaying.past import Point
from callboard.testing.replaying.report import Divergence, ReplayReport
from callboard.testing.replaying.stage import Played, Stage
from callboard.testing.replaying.stand_ins import AbsentTool, ReplayConfig
from callboard.testing.replaying.steps import Script, Step, parts_of
from callboard.tools.builtin.skill import skill_tool

_NOT_IN_A_LOG = ("own:", "override:", "hook", "supplied_hooks")  # guards that would block a load
_WITHHELD = "The call ran. The tool result was denied."


@frozen
class Child:
    """What a subagent gets from its parent today."""

    parent: str
    overrides: Mapping[str, Any]
    lacks: frozenset[str]  # its own log calls all its own, so only its parent's can tell


@frozen(kw_only=True)
class SessionReplay:
    host: HostPort
    stage: Stage
    report: ReplayReport
    path: Path
    agent: str | None
    live_tools: bool
    move: Move | None

    async def run(self, log: Sequence[Event], child: Child | None) -> dict[str, Child]:
        """Return its subagents, by id."""
        script, report = Script(log), self.report
        blank = await self.host.config(log[0].session_id, {})
        load = partial(self._load, script, blank, child, list(_absent_tools(script, child)))
        children: dict[str, Child] = {}
        turns, left = set(), len(script.steps)
        try:
            for step in script.steps:
                for point in step.starts:
                    played = await self.stage.play(step, self.host, partial(load, point))
                    if played.differing or step.cut:
                        await self.stage.close()
                    if not played.differing:
                        break
                turns.add(step.turn_id)
                left -= 1
                lacks = _lacks(point.settings, child)
                self._judge(played, lacks)
                for key, each in self._children(played, lacks):
                    children.setdefault(key, each)
        except CallboardError as error:
            if error.code not in ("session.blocked", "agent.not_found"):
                raise
            self._diverged(step.facts[HEAD][0], Fact("session.blocked", wording=error.message))
            report.unchecked["steps of sessions that this app cannot run"] += left
        finally:
            await self.stage.close()
        report.sessions += 1
        report.turns += len(turns)
        report.unchecked += script.unchecked
        return children

    def _load(
        self,
        script: Script,
        blank: SessionConfig,
        child: Child | None,
        absent: Sequence[AbsentTool],
        point: Point,
    ) -> SessionConfig:
        created, then = script.created.payload, point.settings
        settings = evolve(
            self._with_agent(then, created.agent) if self.agent and not child else then,
            work_dir=str(self.move.folder if self.move else Path(then.work_dir).absolute()),
            worktree=None,
            model=None,
            own_model=False,
            own_keys=(),
            guards=tuple(guard for guard in then.guards if not guard.startswith(_NOT_IN_A_LOG)),
        )
        self.stage.store.events = script.past.log_at(point, settings)
        given = {**asdict(blank, recurse=False), "parent": child and child.parent}
        if child:
            given["overrides"] = overrides = dict(child.overrides)
            if then.permission != created.permission:  # its parent's has narrowed since
                overrides["permission"] = narrowest(overrides["permission"], then.permission)
        return ReplayConfig(
            **given,
            logged_model=self.stage.model,
            first_hook=self.stage.hook,
            absent=absent,
            move=self.move,
            live_tools=self.live_tools,
            is_format_1=created.format == 1,
        )

    def _with_agent(self, then: events.SessionCreated, first: str | None) -> events.SessionCreated:
        def renamed(name: str | None) -> str:
            return (self.agent if (name or None) == first else name) or ""

        return evolve(
            then,
            agent=renamed(then.agent),
            earlier_agents=tuple(map(renamed, then.earlier_agents)),
            bound_by=tuple(map(renamed, then.bound_by)),
            own=then.own if first else (),
        )

    def _children(self, played: Played, lacks: frozenset[str]) -> Iterator[tuple[str, Child]]:
        config, step = self.stage.config, played.step
        for child, (key, granted) in step.children.items():
            if self.live_tools and key in step.calls and not played.has_run(key):
                continue  # today it would not have started, so its tools must not run
            if key in step.calls and (tool := config.settings.tools.get(step.calls[key].tool_name)):
                own = self.host.agents.of_subagent(tool)
                if tool.is_built_in:
                    given = config.for_subagent(own, granted)
                    inherited = lacks - {"tools"} if "tools" in own else lacks
                    yield child, Child(config.session_id, given, inherited)

    def _judge(self, played: Played, lacks: frozenset[str]) -> None:
        step, report = played.step, self.report
        report.replies += step.reply is not None
        if played.live_calls and played.live_calls != (was := live.calls_in(parts_of(step.blocks))):
            self._diverged(evolve(was, event=step.facts[HEAD][-1].event), played.live_calls)
        earlier = len(report.divergences)
        for key in step.facts:
            call, today = step.calls.get(key), played.differing.get(key)
            report.calls += bool(call and (today or played.matched.get(key)))
            if today and (why := self._excuse(played, key, lacks)):
                report.unchecked[why] += 1
            elif today:
                self._diverged(played.expected(key), today, call)
            elif call and played.is_open(key):
                report.unchecked["calls of a reply that diverged"] += 1
            elif key in step.cut:
                report.unchecked["the ends of calls that were cut short or still wait"] += 1
            elif call and (why := self._gap(step, call)):
                report.unchecked[why] += 1
        report.divergences[earlier:] = sorted(report.divergences[earlier:], key=lambda d: d.seq)

    def _gap(self, step: Step, call: events.ToolRequested) -> str | None:
        """What a call that agrees with the log has not shown."""
        result = step.result(call.tool_use_id)
        if isinstance(self.stage.config.settings.tools.get(call.tool_name), AbsentTool):
            return "the schemas of calls to MCP servers, skills or a session's own tools"
        if result and result.output.startswith(_WITHHELD) and not self.live_tools:
            return "results that a hook withheld, which no log keeps"
        return None

    def _excuse(self, played: Played, key: str, lacks: frozenset[str]) -> str | None:
        """Why the log cannot tell whether this difference is one."""
        step, logged, today = played.step, played.expected(key), played.differing[key]
        if logged.type == "output.rejected" and today.type == "task.completed":
            return "replies that fit their schema, and that a validator of the caller's rejected"
        if "hooks" in lacks and _may_be_a_hooks(step.facts[key], today):
            return "decisions of hooks that only this session had"
        if call := step.calls.get(key):
            tool, result = self.stage.config.settings.tools.get(call.tool_name), step.result(key)
            if result and not step.has(key, "tool.started", "tool.deferred", "question.asked"):
                if logged.kind == today.kind == "tool.completed as failed":
                    return "the wording of errors in arguments"
                is_write = call.tool_name == "write" and tool and tool.is_built_in
                if is_write and today.type != "tool.cancelled" and not self.live_tools:
                    return "calls that were refused for what a file held"
            if not step.has(key, "tool.started") or (self.live_tools and live.can_run(tool)):
                return None  # today's hooks have seen any result as the tool gave it
            if result and result.output.startswith(_WITHHELD) and played.has_run(key):
                return "results that a hook withheld, which no log keeps"
        if logged.kind == today.kind and facts.is_wrapped_again(logged.text, today.text):
            return "texts to which a hook adds what they already have"
        return None

    def _diverged(
        self, logged: Fact, today: Fact, call: events.ToolRequested | None = None
    ) -> None:
        assert logged.event
        self.report.divergences.append(
            Divergence(
                path=self.path,
                session_id=logged.event.session_id,
                seq=logged.event.seq or 0,
                type=logged.event.type,
                tool_name=call.tool_name if call else None,
                input=facts.as_text(call.input) if call else "",
                logged=str(logged),
                today=str(today),
            )
        )


def _lacks(then: events.SessionCreated, child: Child | None) -> frozenset[str]:
    """Which of "tools" and "hooks" its caller gave it. What `configure` gave is today's to give."""
    if child:
        return child.lacks
    has_tools = "own:tools" in then.guards and ("tools" in then.own or then.format == 1)
    return frozenset({"tools"} if has_tools else ()) | ({"hooks"} & {*then.guards})


def _absent_tools(script: Script, child: Child | None) -> Iterator[AbsentTool]:
    """A stand-in for each tool that took a call. It needs approval unless one ran without."""
    free, own, names = {skill_tool().name}, set[str](), set[str]()
    for step in script.steps:
        then = step.starts[0].settings
        for key, call in step.calls.items():
            name, first = call.tool_name, step.facts[key][:1]
            if first and first[0].event and first[0].type != "tool.completed":
                names.add(name)
                began = first[0].event.payload
                if type(began) is events.ToolStarted and not began.rule:
                    free.update([name] if then.permission != "allow" else ())
                if name in then.tools and "tools" in _lacks(then, child):
                    own.add(name)
    return (AbsentTool(n, needs_approval=n not in free, is_own=n in own) for n in sorted(names))


def _may_be_a_hooks(logged: Sequence[Fact], today: Fact) -> bool:
    """A hook that is missing cannot be why a call is now denied or invalid, or a turn ends."""
    is_invalid = today.kind.endswith("as failed") and logged[0].type != "tool.completed"
    return not (is_invalid or today.type in ("tool.cancelled", "turn.ended"))
