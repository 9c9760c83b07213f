"""Callboard's pytest plugin: two fixtures, and logs as test cases.

pytest loads it in every project that has Callboard installed. So it is outside that package, and
imports it only for a test that asks. The fixtures are sync, so they suit any async plugin.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from callboard.testing.clock import Clock
    from callboard.testing.harnesses import Harnesses


class _AsItIs:
    """Finds Callboard's modules before pytest does.

    pytest would parse and compile each anew, to rewrite its asserts, because it comes with a
    plugin. That takes seconds, and is of use only for the tests of a user's store.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "callboard" and name != "callboard.testing.conformance"
        return PathFinder.find_spec(name, path) if is_ours else None


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    sys.meta_path.insert(0, finder := _AsItIs())
    early_config.add_cleanup(lambda: sys.meta_path.remove(finder))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("callboard_logs", "Folders of exported logs, each of which is a test", "paths")
    parser.addini("callboard_app", "The Harness that replays them, as module:attribute")


def pytest_configure(config: pytest.Config) -> None:
    if config.getini("callboard_logs"):
        from pytest_callboard.logs import Logs

        config.pluginmanager.register(Logs(config))


@pytest.fixture
def callboard_harness(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Harnesses]:
    """`async with callboard_harness(model=...) as harness` runs one on a temporary home."""
    from callboard.testing.harnesses import Harnesses

    harnesses = Harnesses(tmp_path_factory.mktemp("callboard"))
    with pytest.MonkeyPatch.context() as patch, harnesses.checking_scripts():
        patch.setenv("CALLBOARD_HOME", str(harnesses.home))  # for any other Harness of the test
        yield harnesses


@pytest.fixture
def callboard_clock() -> Iterator[Clock]:
    """`await callboard_clock.advance(days=3)` lets timers, retries and deadlines come at once."""
    from callboard.testing.clock import Clock

    clock = Clock()
    with clock.installed():
        yield clock
