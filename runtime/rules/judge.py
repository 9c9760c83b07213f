"""Says what a session's rules make of a call."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from callboard.actors.ports import Ruling
from callboard.messages.errors import CallboardError
from callboard.messages.json_safe import JsonObject
from callboard.rules import commands, named_files, paths, shell
from callboard.rules.policy import Bound, Policy
from callboard.rules.rule import COMMAND, SUBJECTS, Rule, parsed

_INPUT = "input_command"
_WRITING = ("edit", "write")
# A deny or ask rule for a path also binds the other tools that do the same to a file.
_BOUND_BY = {
    "grep": ("grep", "read"),
    "glob": ("glob", "read"),
    "edit": (*_WRITING, "read"),  # one that misses shows the text that came near
    "write": _WRITING,
}
_MAX_OFFERED = 5  # rules, by one "always"


@frozen
class Findings:
    """What a call's command or path turned out to be."""

    caught: tuple[str, ...] = ()  # the deny and ask rules that match it
    suspected: tuple[str, ...] = ()  # those that may
    parts: Sequence[tuple[str, ...]] = ()  # of a command that a pattern can allow
    path: str | None = None  # the real one


class Judge:
    def __init__(self, policy: Policy, work_dir: Path) -> None:
        self._policy, self._work_dir = policy, work_dir
        self._restricting = [parsed(rule) for rule in (*policy.rules.deny, *policy.rules.ask)]
        self._has_patterns = any(rule.pattern for rule in self._restricting)

    def opens(self, tool: str) -> bool:
        return self._policy.opens(tool)

    def must_study(self, tool: str, is_gated: bool) -> bool:
        if self._has_patterns:
            return tool in SUBJECTS or tool == _INPUT
        is_bounded = any(bound.permission != "allow" for bound in self._policy.bounds)
        return tool in SUBJECTS and is_gated and is_bounded and self.opens(tool)

    def study(self, tool: str, arguments: JsonObject) -> Findings | None:
        """None if the tool only shares a coding tool's name. This blocks."""
        subject = arguments.get(SUBJECTS.get(tool, "chars"), 0)
        if not isinstance(subject, str | None):
            return None
        if tool == _INPUT:  # which may be typed at a shell, but need not be a command at all
            return Findings(self._commands_caught(shell.reach_of(subject or ""), perhaps=False))
        with suppress(ValueError):  # no path has a null byte
            if tool == COMMAND:
                return self._study_command(subject or "", str(arguments.get("workdir") or ""))
            forms = paths.forms(self._work_dir, subject or ".")
            return Findings(self._paths_caught(_BOUND_BY.get(tool, (tool,)), forms), path=forms[1])
        return None

    def hidden_from(self, tool: str, top: Path) -> Callable[[Path], bool]:
        """What a search leaves out. An ask rule that covers `top` has had its answer. It blocks."""
        catchers = [
            catches
            for rule in self._with_patterns(_BOUND_BY[tool])
            for catches in [paths.catcher(rule, self._work_dir)]
            if rule.text in self._policy.rules.deny or not catches(str(top))
        ]
        return lambda path: any(catches(str(path)) for catches in catchers)

    def ruling(self, tool: str, is_gated: bool, found: object, granted: Collection[str]) -> Ruling:
        if not isinstance(found, Findings):
            found = Findings(suspected=tuple(rule.text for rule in self._with_patterns([tool])))
        caught = [r.text for r in self._restricting if not r.pattern and r.names(tool)]
        caught += found.caught
        if denying := next((rule for rule in caught if rule in self._policy.rules.deny), None):
            return Ruling("deny", denying)
        granted = (*self._policy.granted, *granted)
        ruling = self._within_bounds(tool, found, granted) if is_gated else Ruling("run")
        if ruling.verdict == "refuse":
            return ruling
        if caught:
            return Ruling("ask", caught[0], f"The rule {caught[0]} asks about this call.")
        if found.suspected:
            rule = found.suspected[0]
            return Ruling("ask", rule, f"This call may do what the rule {rule} is for.")
        if ruling.verdict == "ask":
            return Ruling("ask", suggested_rules=self._suggested(tool, found, granted))
        return ruling

    def _within_bounds(self, tool: str, found: Findings, granted: Sequence[str]) -> Ruling:
        used: list[str] = []
        unmet: list[Bound] = []
        for bound in self._policy.bounds:
            if bound.permission == "allow":
                continue
            if bound.permission == "read_only" and tool == "kill_command" and bound.names(tool):
                continue  # what may start a command may stop it
            allow = (*bound.allow, *granted) if bound.permission == "ask" else bound.allow
            if allowing := self._allowing(allow, tool, found):
                used += allowing
            else:
                unmet.append(bound)
        if unmet:
            return Ruling("ask" if all(b.permission == "ask" for b in unmet) else "refuse")
        return Ruling("run", ", ".join(dict.fromkeys(used)) or None)

    def _allowing(self, allow: Iterable[str], tool: str, found: Findings) -> list[str]:
        """The rules that together allow all of the call, or none."""
        rules = [rule for rule in map(parsed, allow) if rule.names(tool)]
        for rule in rules:
            if not rule.pattern or (found.path and paths.allows(rule, found.path, self._work_dir)):
                return [rule.text]
        each = [next((r.text for r in rules if commands.allows(r, p)), "") for p in found.parts]
        return each if all(each) else []

    def _suggested(self, tool: str, found: Findings, granted: Sequence[str]) -> tuple[str, ...]:
        """Narrow rules with which this call would have run, if there are any."""
        if tool not in SUBJECTS:
            return () if tool == _INPUT else (tool,)
        offers = [
            commands.narrow_rule(part)
            for part in found.parts
            if self._within_bounds(tool, Findings(parts=[part]), granted).verdict != "run"
        ]
        if found.path:
            offers.append(paths.narrow_rule(tool, found.path, self._work_dir))
        rules = tuple(dict.fromkeys(filter(None, offers)))
        with suppress(CallboardError):  # as for a command that is too long for a rule
            is_enough = self._within_bounds(tool, found, (*granted, *rules)).verdict == "run"
            if is_enough and len(rules) <= _MAX_OFFERED:
                return rules
        return ()

    def _study_command(self, line: str, workdir: str) -> Findings:
        folder, top = Path(os.path.realpath(self._work_dir / workdir)), self._work_dir.resolve()
        parts = shell.plain_commands(line) or []
        has_moved = folder != top or any(part[0] in ("cd", "pushd", "popd") for part in parts)
        is_relative = any("/" in part[0] and not part[0].startswith("/") for part in parts)
        if not folder.is_relative_to(top) or (has_moved and is_relative):
            parts = []  # the same words mean something else there
        if not self._has_patterns:
            return Findings(parts=parts)
        reach = shell.reach_of(line)
        suspected = self._commands_caught(reach, perhaps=True)
        suspected += self._paths_caught(["read"], named_files.read_by(reach, folder))
        suspected += self._paths_caught(_WRITING, named_files.written_by(reach, folder))
        return Findings(self._commands_caught(reach, perhaps=False), suspected, parts)

    def _commands_caught(self, reach: shell.Reach, *, perhaps: bool) -> tuple[str, ...]:
        return tuple(
            rule.text
            for rule in self._with_patterns([COMMAND])
            if (perhaps and not reach.is_whole)
            or any(commands.catches(rule, words, perhaps=perhaps) for words in reach.commands)
        )

    def _paths_caught(self, tools: Collection[str], forms: Iterable[str]) -> tuple[str, ...]:
        rules = self._with_patterns(tools)
        forms = list(forms) if rules else []
        return tuple(r.text for r in rules if any(map(paths.catcher(r, self._work_dir), forms)))

    def _with_patterns(self, tools: Collection[str]) -> list[Rule]:
        return [rule for rule in self._restricting if rule.pattern and rule.tool in tools]
