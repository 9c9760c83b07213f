"""`bench`: says what it is about to do, runs the load test, and prints the report."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from pathlib import Path

from callboard import CallboardError
from callboard.cli import bench_output as output
from callboard.cli.bench_flags import BenchFlags
from callboard.cli.bench_host import DESCRIPTORS
from callboard.cli.flags import Json
from callboard.cli.opening import STOP_SIGNALS
from callboard.cli.screen import Screen
from callboard.cli.serving import TOKEN_VARIABLE, owns_process, raise_descriptor_limit
from callboard.loadtest.experiment import Experiment
from callboard.loadtest.figures import Report
from callboard.messages.errors import invalid_argument
from callboard.messages.json_safe import to_json

_NO_FLAGS = BenchFlags()


@owns_process
async def bench(
    *, flags: BenchFlags = _NO_FLAGS, html: Path | None = None, json: Json = False
) -> int:
    """Put a host under load, and report its latency, CPU and memory.

    Args:
        html: Also write the report, with plots, to this file.
    """
    experiment = flags.experiment()
    if html and not output.is_writable(html):
        raise invalid_argument(f"--html must name a file that can be written, not {html}.")
    screen = Screen()
    for warning in _warnings(experiment):
        screen.note(warning, "yellow")
    try:
        report = await _measure(experiment)
    except CallboardError as error:
        if error.code == "bench.stopped":
            screen.note(error.message)
            return 130
        if error.code != "auth.required":
            raise
        text = (
            f"The server wants its token. Give the right one by --token-file or ${TOKEN_VARIABLE}."
        )
        raise CallboardError(error.code, text) from None
    try:
        if json:
            screen.print_json(to_json(report) + b"\n")
        else:
            output.show(report, screen)
    finally:  # neither form is lost because the other could not be written
        if html:
            output.save(report, experiment.baseline, html)
    return 130 if report.stopped else int(report.failed)


def _warnings(experiment: Experiment) -> Iterator[str]:
    plan, setup = experiment.plan, experiment.setup
    if setup.app or experiment.servers:
        whose = setup.app or "the server"
        yield f"The real tools of {whose} will run, with real effects. {experiment.policy}"
    if experiment.delay is None:
        count = "Prompts, with no set limit,"
        if plan.rate and not experiment.finds_max:
            count = f"About {max(1, plan.rate * (plan.end - plan.ramp / 2)):,.0f} prompts"
        model = setup.model or ("the app's models" if setup.app else "the server's model")
        yield f"{count} will go to {model}. If it is a paid one, this costs money. Ctrl-C stops."


async def _measure(experiment: Experiment) -> Report:
    raise_descriptor_limit(DESCRIPTORS)
    stop = asyncio.Event()  # not a cancellation, so a second Ctrl-C cannot cut the cleaning short
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        return await experiment.run(stop, output.Progress().follow)
    finally:
        output.status("")
