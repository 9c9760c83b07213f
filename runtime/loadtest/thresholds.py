"""`--fail-if`: a figure of the report, and a bound on it."""

from __future__ import annotations

import operator
import re

from attrs import frozen

from callboard.loadtest.figures import Check, Report
from callboard.messages.errors import invalid_argument

_SPREADS = ("first_token", "turn", "between_deltas", "interrupt", "send_delay", "loop_lag")
_RANKS = ("p50", "p95", "p99", "max")
_NUMBERS = ("turns_per_second", "cost", "cpu_percent", "cpu_ms_per_turn", "memory_peak_mib")
_PROMPTS = ("offered", "done", "interrupted", "refused", "failed", "unfinished")
_PROBLEMS = ("error", "refusal", "retry", "tool")
_PARTS = {**dict.fromkeys(_SPREADS, _RANKS), "prompts": _PROMPTS, "problems": _PROBLEMS}
_OPERATORS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_FORM = re.compile(r"\s*(\w+)(?:\.(\w+))?\s*([<>]=?)\s*(\d+(?:\.\d*)?|\.\d+)\s*(ms|s)?\s*")


@frozen
class Threshold:
    text: str
    name: str
    _part: str | None
    _operator: str
    _bound: float

    @classmethod
    def parse(cls, text: str) -> Threshold:
        if not (found := _FORM.fullmatch(text)):
            raise invalid_argument(
                f"--fail-if takes a figure, > or <, and a number, in quotes, as in "
                f"'turn.p99>1000', not {text!r}."
            )
        name, part, sign, number, unit = found.groups()
        if name not in (*_PARTS, *_NUMBERS):
            known = ", ".join((*_PARTS, *_NUMBERS))
            raise invalid_argument(f"--fail-if has {name!r}, which is not among {known}.")
        if part not in _PARTS.get(name, (None,)):
            forms = ", ".join(f"{name}.{each}" for each in _PARTS.get(name, ())) or name
            raise invalid_argument(f"--fail-if {text!r} must begin with one of: {forms}.")
        if unit and name not in _SPREADS:
            raise invalid_argument(f"--fail-if {text!r}: {name} is not a time.")
        return cls(text.strip(), name, part, sign, float(number) * (1000 if unit == "s" else 1))

    def check(self, report: Report) -> Check:
        """A figure that was not measured fails, since nothing shows that it was kept."""
        value = getattr(report, self.name)
        if self.name == "problems":
            value = sum(problem.count for problem in value if problem.kind == self._part)
        elif self.name == "prompts":
            value = value[self._part]
        elif self._part and value:
            value = getattr(value, self._part)
        failed = value is None or _OPERATORS[self._operator](value, self._bound)
        return Check(self.text, value, failed)
