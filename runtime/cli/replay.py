"""`callboard replay`. Its docstring is the help text."""

from __future__ import annotations

import sys
from pathlib import Path

from attrs import asdict

from callboard import testing
from callboard.cli.apps import load_app
from callboard.cli.flags import Json
from callboard.cli.screen import Screen
from callboard.messages.json_safe import to_json


async def replay(
    *files: Path,
    app: str,
    agent: str | None = None,
    live_tools: bool = False,
    live_model: bool = False,
    work_dir: Path | None = None,
    json: Json = False,
) -> int:
    """Run stored logs against today's code, and report where it decides otherwise.

    Args:
        files: Files from `callboard export`, or folders of them, or a home folder.
        app: Your Harness, as module:attribute. It gets a temporary home and store.
        agent: One of its agents, in place of the one that each session began with.
        live_tools: Run the tools, with their effects, and compare their results with the log.
        live_model: Ask the app's model at each step, and compare its calls with the log.
        work_dir: The sessions work in a temporary copy of this folder.
    """
    report = await testing.replay(
        files,
        lambda: load_app(app),
        agent=agent,
        live_tools=live_tools,
        live_model=live_model,
        work_dir=work_dir,
    )
    if json:
        screen = Screen(as_json=True)
        records = [{**asdict(each), "path": str(each.path)} for each in report.divergences]
        totals = {**asdict(report, recurse=False), "divergences": len(records)}
        for record in (*records, totals):
            screen.print_json(to_json(record) + b"\n")
    else:
        sys.stdout.write(f"{report}\n")
    return 1 if report.divergences else 0
