"""What `bench` shows: a line of progress, and then the report."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rich.table import Table

from callboard import CallboardError
from callboard.cli.phrases import styled
from callboard.cli.screen import Screen
from callboard.loadtest import phrases
from callboard.loadtest.baseline import Baseline
from callboard.loadtest.driver import Driver
from callboard.loadtest.figures import Report
from callboard.loadtest.page import page


class Progress:
    def __init__(self) -> None:
        self._ticking: asyncio.Task[None] | None = None

    def follow(self, driver: Driver | None) -> None:
        if self._ticking:
            self._ticking.cancel()
        if driver:
            self._ticking = asyncio.create_task(_tick(driver))
        else:
            status("Cleaning up")


async def _tick(driver: Driver) -> None:
    plan, record = driver.plan, driver.record
    while sys.stderr.isatty():
        if now := driver.now():
            filled = int(16 * min(1, now / plan.end))
            status(
                f"[{'#' * filled:.<16}] {now:.0f}/{plan.end:g} s  "
                f"{plan.load_at(now):,.4g} {plan.unit}  "
                f"{record.endings['done'] + record.endings['interrupted']:,} turns  "
                f"{record.in_flight:,} in flight  "
                f"{record.endings['refused']:,} refused  {record.endings['failed']:,} failed"
            )
        else:
            status(f"Opening sessions: {record.sessions:,} of {plan.sessions:,}")
        await asyncio.sleep(0.25)


def status(text: str) -> None:
    """One plain line, since what it costs to draw is counted as the host's CPU."""
    with suppress(OSError):  # no terminal, or it has hung up
        width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        print(f"\r{text[:width]:{width}}\r", end="", file=sys.stderr, flush=True)


def show(report: Report, screen: Screen) -> None:
    def table(columns: Sequence[str], rows: Sequence[Sequence[str]], left: Sequence[int]) -> None:
        grid = Table(box=None, pad_edge=False, show_header=any(columns))
        for n, column in enumerate(columns):
            grid.add_column(column, justify="left" if n in left else "right", overflow="fold")
        for row in rows:
            grid.add_row(*map(styled, row))
        if rows:
            screen.out.print(grid, "", soft_wrap=False)

    screen.out.print(styled(f"Load test of {report.target}", "bold"))
    screen.out.print(styled(f"{phrases.load(report)}\n"))
    table(("", "", ""), phrases.headlines(report), left=(0, 1, 2))
    table(phrases.LATENCY_COLUMNS, phrases.latencies(report), left=(0,))
    table(phrases.PROBLEM_COLUMNS, phrases.problems(report), left=(0, 1, 3))
    table(phrases.STEP_COLUMNS, phrases.steps(report), left=(5,))
    table(phrases.BASELINE_COLUMNS, phrases.differences(report), left=(0, 5))
    for is_bad, text in phrases.verdicts(report):
        screen.out.print(styled(text, "bold red" if is_bad else ""))
    for note in report.notes:
        screen.out.print(styled(note, "dim"))


def is_writable(path: Path) -> bool:
    if os.path.exists(path):
        return os.access(path, os.W_OK) and not os.path.isdir(path)
    return os.access(path.parent, os.W_OK) and os.path.isdir(path.parent)


def save(report: Report, baseline: Baseline | None, path: Path) -> None:
    try:
        path.write_text(page(report, baseline), "utf-8", "replace")
    except OSError as error:
        raise CallboardError(
            "bench.write_failed", f"Cannot write {path}: {error.strerror}."
        ) from None
