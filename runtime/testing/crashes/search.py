"""Finds the points of a scenario, tries a death at each, and says which ones fail the check."""

from __future__ import annotations

import asyncio
import inspect
import textwrap
import warnings
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from callboard.actors.ports import Page
from callboard.api.harness import Harness, host_of
from callboard.messages.checks import checked_count, checked_seconds, checked_text
from callboard.messages.errors import invalid_argument
from callboard.messages.events import Event, TurnEnded
from callboard.storage import jsonl
from callboard.testing.crashes.life import Life, Plan, Scenario, described, live
from callboard.testing.scratch import scratch_home

Check = Callable[[list[Event]], object]

TRIES = 3  # runs in which a point may fail to come

_VACUOUS = (
    "The check passes right after `reset`, so it would not notice work that is never done. Have it"
    " assert what must have happened, in a file, a database or a server, and have `reset` undo"
    " that. If the scenario must have no effect outside its logs, pass `reset=None`."
)
_APART = (
    "The host is another process, so the check sees what a tool puts in a file, a database or a"
    " server, and not what it keeps in memory."
)
_RAN_OUT = "The script ran out of steps. A real model would have gone on, and may have acted again."
_SENT_AGAIN = (
    "A session or a prompt was made twice. The scenario runs again after the death, so give each"
    " session an `id` and `exist_ok=True`, and each prompt a `prompt_id`."
)
_NOT_CONTINUED = (
    "The turn that was cut did not go on. Give its session an agent, or resume it with"
    " `continue_turn=True`."
)


async def crash_test(
    app: Harness,
    scenario: Scenario,
    check: Check,
    *,
    reset: Callable[[], object] | None,
    recover: Scenario | None = None,
    only: str | None = None,
    max_points: int = 500,
    timeout: float = 30,  # noqa: ASYNC109 (it is for each host, not for the call)
) -> list[str]:
    """Kill a host at each point of `scenario`, let another recover, and call `check`.

    Each run calls `reset()`, and then `scenario(app)` in a forked process on a temporary home.
    After the SIGKILL, a new process runs `recover`, or else `scenario` again, as a client would.
    Once that host is at rest, `check` gets the events of all sessions, and must raise if the
    outside world is wrong, as it is right after `reset`. Those two run in this process, and may be
    async.

    Returns the points that it tried, or raises AssertionError with those that failed. `only` tries
    one point, by its name. `timeout` is the seconds that each host may take.
    """
    __tracebackhide__ = True
    if not isinstance(app, Harness) or host_of(app).is_running:
        raise invalid_argument("app must be a Harness that has not started.")
    functions = {"scenario": scenario, "check": check, "reset": reset, "recover": recover}
    for name, function in functions.items():
        if not (callable(function) or (function is None and name in ("reset", "recover"))):
            raise invalid_argument(f"{name} must be a function.")
    if not checked_count("max_points", max_points) or not checked_seconds("timeout", timeout):
        raise invalid_argument("max_points and timeout must be above zero.")
    runs = _Runs(app, scenario, recover or scenario, check, reset, timeout, calm=[])

    calm = await runs.run(None)
    if calm.problem:
        hints = [] if calm.life.problem else [_APART]
        raise AssertionError("\n".join(["It fails with no crash.", calm.problem, *hints]))
    runs = evolve(runs, calm=calm.events)
    known: set[str] = set()
    found = _new_points(calm.life, known)
    if not found:
        raise AssertionError("The scenario logged nothing. It must use the Harness that it gets.")
    waiting = deque(found if only is None else [checked_text("only", only)])
    tried: list[str] = []
    missed: list[str] = []
    failures: dict[str, list[str]] = {}
    while waiting:
        if (count := len(tried) + len(missed) + len(waiting)) > max_points:
            text = f"The scenario has {count} points or more. Shorten it, or raise max_points."
            raise AssertionError(f"{_report(failures, tried)}\n\n{text}" if failures else text)
        point = waiting.popleft()
        for _ in range(TRIES):
            run = await runs.run(point)
            if only is None:
                waiting += _new_points(run.life, known)
            if run.life.was_killed or run.problem:
                break
        if run.life.was_killed:
            tried.append(point)
        elif run.problem:
            raise AssertionError(f"A later run fails with no crash.\n{run.problem}")
        else:
            missed.append(point)
        if run.problem:
            problem = "\n".join([run.problem, *_hints(run.events, calm.events)])
            failures.setdefault(problem, []).append(point)
    if failures:
        raise AssertionError(_report(failures, tried))
    if not tried:
        raise AssertionError(f"No run came to {missed[0]!r}. The points are:\n{_listed(found)}")
    if missed:
        text = f"The scenario varies. These points did not come again, in {TRIES} runs each:"
        warnings.warn(f"{text}\n{_listed(missed)}", stacklevel=2)
    return tried


@frozen
class _Run:
    life: Life  # of the first host
    events: list[Event]
    problem: str | None


@frozen
class _Runs:
    app: Harness
    scenario: Scenario
    recover: Scenario
    check: Check
    reset: Callable[[], object] | None
    timeout: float
    calm: list[Event]  # the events of the run with no crash

    async def run(self, fatal: str | None) -> _Run:
        __tracebackhide__ = True
        if self.reset:
            await _awaited(self.reset())
        if not await self._checked(self.calm if self.reset else []):
            raise AssertionError(_VACUOUS)
        with scratch_home(self.app.home_dir) as home:
            plan = Plan(app=self.app, home=home, scenario=self.scenario, timeout=self.timeout)
            first = last = await live(evolve(plan, fatal=fatal, checks_scripts=fatal is None))
            if first.was_killed:
                last = await live(evolve(plan, scenario=self.recover, earlier_steps=first.steps))
            events = _events_in(home)
        problem = last.problem or await self._checked(events)
        if not problem and fatal and _unanswered(events) > _unanswered(self.calm):
            problem = _RAN_OUT
        return _Run(first, events, problem)

    async def _checked(self, events: list[Event]) -> str | None:
        try:
            verdict = await _awaited(self.check(list(events)))
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # `pytest.fail` raises no Exception
            return f"The check failed:\n{described(error)}"
        return "The check returned False." if verdict is False else None


async def _awaited(result: Any) -> object:
    return await result if inspect.isawaitable(result) else result


def _events_in(home: Path) -> list[Event]:
    folders = [log.parent for log in home.glob(f"sessions/*/{jsonl.NAME}")]
    logs = [jsonl.read(folder, Page(session_id=folder.name)) for folder in folders]
    return [event for log in sorted(filter(None, logs), key=lambda log: log[0].ts) for event in log]


def _unanswered(events: list[Event]) -> int:
    errors = (event.payload.error for event in events if isinstance(event.payload, TurnEnded))
    return sum(error.code == "model.script_exhausted" for error in errors if error)


def _new_points(life: Life, known: set[str]) -> list[str]:
    """Those with an event or a line that no earlier run had."""
    new = []
    for names in life.points:
        if unknown := [name for name in names if name not in known]:
            new.append(unknown[0])
            known.update(names)
    return new


def _hints(events: list[Event], calm: list[Event]) -> list[str]:
    def made(log: list[Event]) -> int:
        children = {e.session_id for e in log if getattr(e.payload, "parent", None)}
        kinds = ("session.created", "prompt.queued")
        return sum(e.type in kinds and e.session_id not in children for e in log)

    def interrupted(log: list[Event]) -> int:
        ends = (event.payload for event in log if isinstance(event.payload, TurnEnded))
        return sum(end.outcome == "interrupted" for end in ends)

    counts = {_SENT_AGAIN: made, _NOT_CONTINUED: interrupted}
    return [hint for hint, count in counts.items() if count(events) > count(calm)]


def _report(failures: dict[str, list[str]], tried: list[str]) -> str:
    parts = [f"{sum(map(len, failures.values()))} of {len(tried)} crash points fail."]
    for problem, points in failures.items():
        parts.append(f"If the host dies:\n{_listed(points)}\n{problem}")
    first = next(iter(failures.values()))[0]
    return "\n\n".join([*parts, f"To try one point alone, pass only={first!r}."])


def _listed(points: list[str]) -> str:
    return textwrap.indent("\n".join(points), "  - ")
