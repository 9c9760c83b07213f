import pytest

from tests.simulation.replays import replayed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_logs_of_simulated_runs_replay_with_no_divergence():
    reports = {seed: replayed(seed) for seed in range(40)}
    assert {seed: str(report) for seed, report in reports.items() if report.divergences} == {}
    assert sum(report.calls for report in reports.values()) > 50
