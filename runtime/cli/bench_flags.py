"""The flags of `bench`, and the experiment that they describe."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from attrs import evolve, frozen
from cyclopts import Parameter

from callboard.cli import bench_host
from callboard.cli.apps import check_flags
from callboard.cli.arguments import text_of_file
from callboard.cli.flags import AgentName, AppName
from callboard.cli.serving import TOKEN_VARIABLE
from callboard.loadtest.answers import Policy
from callboard.loadtest.baseline import baseline_in
from callboard.loadtest.experiment import Experiment
from callboard.loadtest.hosting import HostSetup
from callboard.loadtest.plan import LoadPlan, require, tool_mix
from callboard.loadtest.thresholds import Threshold
from callboard.loadtest.workload import Conversation, digest, prompts_in, recordings_in
from callboard.messages.errors import invalid_argument

_MOST_MIB = 64  # of a prompts file, or a baseline
_APART = {
    "users": ("rate", "sessions"),
    "server": ("app", "store", "kill_every"),
    "replay": ("prompts", "tools"),
    "prompts": ("tools",),
    "app": ("tools",),
    "live_model": ("model",),
    "find_max": ("ramp", "baseline", "kill_every"),
}
_NEEDS = {"token_file": "server", "live_model": "app", "tolerance": "baseline"}


@Parameter(name="*")
@frozen(kw_only=True)
class BenchFlags:
    """What to load, and how.

    Args:
        sessions: How many sessions share the prompts. By default, 50.
        rate: Prompts a second over all sessions, at random times, answered or not. By default, 10.
        users: In place of a rate: this many sessions, which each wait for a reply before their
            next prompt.
        think: Seconds that a user pauses after a reply, on average. By default 0, or as recorded.
        duration: Seconds to send prompts for, after any warm-up. By default 10, or the ramp.
        ramp: Raise the load from nothing over this many seconds.
        warmup: Seconds of load before the duration, whose latencies do not count. By default 0,
            or with --find-max a fifth of the duration.
        tools: What turns call, with weights, as in none=6,async=2,sync,command. By default
            none,async,sync.
        prompts: A file with one prompt a line. In a .jsonl file, each may name tools to call.
        replay: Logs of sessions, or folders of them, to play with their lengths, calls and pace.
        metadata: KEY=VALUE for each session. It can be repeated.
        interrupts: The share of turns to interrupt, from 0 to 1.
        seed: The same seed gives the same prompts at the same times.
        approvals: The answer to each approval.
        answer: The answer to each question.
        result: The result of each external call. By default, such a call fails.
        delay: Seconds before each delta of the loopback model. By default, 0.02.
        model: Use this provider/id, not the free loopback model. It may cost money.
        live_model: Use the app's own models, not the free loopback model. It may cost money.
        server: Load the Callboard server at this URL, with its model. It may cost money. Repeat
            it for several.
        token_file: A file with that server's token. By default, $CALLBOARD_TOKEN is used.
        home: Where models.json lives. An app runs in it, in place of a temporary home.
        store: A postgresql:// URL for the sessions, in place of temporary files.
        find_max: Search for the highest rate, or the most users, that keeps the thresholds.
        fail_if: A threshold, as in 'turn.p99>1000'. It can be repeated.
        baseline: An earlier run's --json report. Fail if this run is worse, beyond the noise.
        tolerance: The share by which a figure may be worse than the baseline's. By default, 0.1.
        kill_every: Kill and restart the host after each this many seconds, and audit its logs.
    """

    app: AppName = None
    agent: AgentName = None
    sessions: int | None = None
    rate: float | None = None
    users: int | None = None
    think: float | None = None
    duration: float | None = None
    ramp: float | None = None
    warmup: float | None = None
    tools: str | None = None
    prompts: Path | None = None
    replay: Annotated[list[Path] | None, Parameter(consume_multiple=True)] = None
    metadata: list[str] | None = None
    interrupts: float = 0
    seed: int = 0
    approvals: Literal["deny", "allow"] = "deny"
    answer: str = Policy().answer
    result: str | None = None
    delay: float | None = None
    model: str | None = None
    live_model: bool = False
    server: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None
    token_file: Path | None = None
    home: Path | None = None
    store: str | None = None
    find_max: bool = False
    fail_if: list[str] | None = None
    baseline: Path | None = None
    tolerance: float | None = None
    kill_every: float | None = None

    def experiment(self) -> Experiment:
        """It reads the files that the flags name, and starts nothing. This blocks."""
        self._check()
        plan, is_real = self._plan(), bool(self.model or self.server or self.live_model)
        if self.server and plan.tools.keys() != {"none"}:
            text = "With --server, --tools must be none: a client cannot set tools."
            raise invalid_argument(text)
        if self.model and "command" in plan.tools:
            text = "--tools command is for the loopback model: --model gets no shell."
            raise invalid_argument(text)
        if self.delay is not None and (is_real or self.replay):
            raise invalid_argument(
                "--delay paces the loopback model, so not --model, --live-model or --server. "
                "--replay has its own pace."
            )
        require("--delay", delay := 0.02 if self.delay is None else self.delay, 0, 60)
        require(
            "--tolerance", tolerance := 0.1 if self.tolerance is None else self.tolerance, 0, 100
        )
        if self.kill_every is not None and not 0 < self.kill_every < plan.end:
            text = f"--kill-every must be above 0, and below the run's {plan.end:g} s."
            raise invalid_argument(text)
        if self.find_max and plan.users and not self.fail_if:
            raise invalid_argument(
                "Users slow down with the host, so --find-max needs a threshold for them, as in "
                "--fail-if 'turn.p99>1000'."
            )
        thresholds = [Threshold.parse(text) for text in self.fail_if or ()]
        if not is_real and any(each.name == "cost" for each in thresholds):
            raise invalid_argument("--fail-if cost needs a real model: the loopback one is free.")
        conversations = self._conversations()
        conditions = {
            "--prompts or --replay": digest(conversations),
            "--delay": "that of a real model" if is_real else f"{delay:g}",
            "--approvals": self.approvals,
            "--kill-every": f"{self.kill_every or 0:g}",
        }
        plan, baseline = evolve(plan, conditions=conditions), None
        if self.baseline:
            text = text_of_file("--baseline", self.baseline, _MOST_MIB)
            baseline = baseline_in(text, self.baseline, plan)
        return Experiment(
            plan=plan,
            conversations=conversations,
            policy=Policy(
                approves=self.approvals == "allow",
                is_model_real=is_real,
                answer=self.answer,
                result=self.result,
            ),
            setup=HostSetup(
                app=self.app,
                home=str(self.home.expanduser().absolute()) if self.home else None,
                store=self.store,
                model=self.model,
                replays=bool(self.replay),
            ),
            host_module=bench_host.__name__,
            delay=None if is_real else delay,
            servers=self.server or (),
            token=_token(self.token_file) if self.server else None,
            thresholds=thresholds,
            baseline=baseline,
            tolerance=tolerance,
            kill_every=self.kill_every,
            finds_max=self.find_max,
            adds_sessions=self.sessions is None,
        )

    def _check(self) -> None:
        def has(name: str) -> bool:
            return getattr(self, name) is not None and getattr(self, name) is not False

        def flag(name: str) -> str:
            return f"--{name.replace('_', '-')}"

        for name in ("app", "model", "server", "store", "replay", "answer"):
            if (value := getattr(self, name)) in ("", []) or (
                name == "server" and "" in (value or ())
            ):
                raise invalid_argument(f"{flag(name)} is empty.")
        for name, others in _APART.items():
            if has(name) and (other := next(filter(has, others), None)):
                raise invalid_argument(f"{flag(other)} cannot go with {flag(name)}.")
        for name, needed in _NEEDS.items():
            if has(name) and not has(needed):
                raise invalid_argument(f"{flag(name)} needs {flag(needed)}.")
        if not self.server:
            check_flags(self.app, self.agent)

    def _plan(self) -> LoadPlan:
        users, rate = self.users, 10 if self.rate is None else self.rate
        sessions = 50 if self.sessions is None else self.sessions
        if users is None and self.replay and self.rate is None:  # only users can keep its pace
            users = sessions
        if self.think is not None and users is None:
            raise invalid_argument("--think needs --users.")
        files = self.replay or ([self.prompts] if self.prompts else [])
        plain = files or self.server or self.app
        ramp, duration = self.ramp or 0, self.duration
        if duration is None:
            duration = max(10, ramp - (self.warmup or 0))
        warmup = duration / 5 if self.find_max else 0
        return LoadPlan(
            sessions=sessions if users is None else users,
            rate=rate if users is None else None,
            users=users,
            think=self.think,
            duration=duration,
            ramp=ramp,
            warmup=warmup if self.warmup is None else self.warmup,
            tools=tool_mix(
                ("none" if plain else "none,async,sync") if self.tools is None else self.tools
            ),
            workload=_describe(files),
            interrupts=self.interrupts,
            seed=self.seed,
        )

    def _conversations(self) -> list[Conversation]:
        metadata = {}
        for item in self.metadata or ():
            key, equals, metadata[key] = item.partition("=")
            if not (key and equals):
                raise invalid_argument(f"--metadata takes KEY=VALUE, not {item!r}.")
        found = [Conversation()]
        if self.prompts:
            found = [prompts_in(text_of_file("--prompts", self.prompts, _MOST_MIB), self.prompts)]
        elif self.replay:
            found = recordings_in(self.replay, has_tools=bool(self.app))
        return [
            evolve(each, agent=self.agent or each.agent, metadata={**each.metadata, **metadata})
            for each in found
        ]


def _describe(files: Sequence[Path]) -> str | None:
    if len(files) > 1:
        return f"{len(files):,} files or folders"
    return files[0].name if files else None


def _token(file: Path | None) -> str | None:
    if not file:
        return os.environ.get(TOKEN_VARIABLE) or None
    try:
        return file.read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise invalid_argument(f"--token-file {file} cannot be read: {error.strerror}.") from None
