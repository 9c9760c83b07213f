"""Collects each log under `callboard_logs` as a test, which replays it against `callboard_app`."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from pathlib import Path

import pytest


class Logs:
    def __init__(self, config: pytest.Config) -> None:
        self._folders: list[Path] = [each.resolve() for each in config.getini("callboard_logs")]
        if not config.getini("callboard_app"):
            raise pytest.UsageError("callboard_logs needs callboard_app, as in shop:harness.")
        for folder in self._folders:
            if not any(folder.rglob("*.jsonl")):
                raise pytest.UsageError(f"callboard_logs: there is no .jsonl file in {folder}.")
        if config.args_source is pytest.Config.ArgsSource.TESTPATHS:  # which may leave them out
            roots = [Path(each).resolve() for each in config.args]
            config.args += [str(each) for each in self._folders if not _is_in(each, roots)]

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> LogFile | None:
        if file_path.suffix == ".jsonl" and _is_in(file_path.parent.resolve(), self._folders):
            return LogFile.from_parent(parent, path=file_path)
        return None


class LogFile(pytest.File):
    def collect(self) -> Iterator[Replay]:
        yield Replay.from_parent(self, name="replay")


class Replay(pytest.Item):
    def runtest(self) -> None:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.config.rootpath)
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                problem = runner.run(self._problem())
        if problem:
            pytest.fail(problem, pytrace=False)

    async def _problem(self) -> str | None:
        from callboard import CallboardError
        from callboard.cli.apps import load_app
        from callboard.testing import replay

        try:
            report = await replay([self.path], await load_app(self.config.getini("callboard_app")))
        except CallboardError as error:
            return error.message.replace("--app", "callboard_app")
        return str(report) if report.divergences else None

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"replay of {self.path.name}"


def _is_in(path: Path, folders: list[Path]) -> bool:
    return any(map(path.is_relative_to, folders))
