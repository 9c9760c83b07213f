import os
import subprocess
import sys
from collections import Counter

import pytest
from attrs import evolve

from tests.simulation.bugs import BUGS
from tests.simulation.world import simulate
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# Tried first, to save time. A change to the actors or the simulator may outdate them.
LIKELY_SEEDS = {
    "a_prompt_is_acknowledged_before_the_sync": 0,
    "the_end_of_a_compaction_wakes_nobody": 14,
    "the_next_turn_takes_a_late_result": 715,
    "a_tool_runs_before_its_start_is_durable": 6,
    "a_resume_runs_a_started_call_again": 134,
    "a_cleared_prompt_stays_in_the_queue": 13,
    "an_interrupted_command_is_left_running": 138,
    "a_subagents_steps_are_free": 69,
    "a_resume_builds_on_what_a_killed_host_left_unsynced": 12,
    "a_wait_of_a_hook_or_subagent_stays_open_after_a_restart": 83,
    "recovery_overlooks_a_turn_with_an_empty_queue": 5,
    "an_unfit_host_runs_the_session": 9,
    "an_unloaded_wait_forgets_its_deadline": 0,
    "a_wait_keeps_its_session_loaded": 25,
    "an_external_result_is_lost_on_its_way": 9,
    "a_cron_schedule_makes_up_for_each_missed_time": 35,
    "a_wake_fires_what_is_nearly_due": 25,
    "a_handoff_sheds_what_bound_the_session": 0,
    "a_rewind_leaves_the_model_its_messages": 9,
    "a_rewind_brings_nothing_back": 39,
    "a_background_subagent_is_forgotten_at_a_restart": 5,
    "an_interrupt_spares_background_subagents": 475,
    "a_background_subagent_has_no_budget": 42,
    "a_bookmark_forgets_the_ids_of_calls": 20,
    "a_bookmark_is_saved_before_the_sync": 67,
}


def test_the_guarantees_hold_in_simulation():
    covered = Counter()
    for seed in range(200):
        referee = simulate(seed)
        assert not referee.problems, f"python -m tests.simulation --replay {seed}"
        covered += referee.counts
    for seed in range(60):
        referee = simulate(seed, favours=("aside", "fetch"))
        assert not referee.problems, f"seed {seed}, with background subagents that wait"
        covered += referee.counts
    rare = ("log.repaired", "session.forked", "question.answered", "crash of ToolRunner", "kills")
    rare += ("subagent.spent", "limit.reached", "ended as limit", "tool.screened")
    rare += ("waits of running work", "firings", "tool.submitted", "tool.resumed", "session.agent")
    rare += ("unloaded waits", "turn.resumed", "clean restarts", "power losses")
    rare += ("session.rewound", "subagent.reported", "subagent.stopped", "subagent.suspended")
    rare += ("folds from a bookmark", "bookmarks meddled with")
    assert not [name for name in rare if not covered[name]]


def first_seed_to_catch(bug, monkeypatch):
    errors = bug.plant(monkeypatch)
    for seed in (LIKELY_SEEDS.get(bug.faulty.__name__, 0), *range(1_000)):
        problems = simulate(seed, favours=bug.favours).problems
        assert not errors, "the plant no longer fits the source"
        if any(bug.complaint in problem for problem in problems):
            return seed
    return None


@pytest.mark.parametrize("name", BUGS)
def test_the_simulator_catches_a_planted_bug(name, monkeypatch):
    with monkeypatch.context() as planted:
        seed = first_seed_to_catch(BUGS[name], planted)
    print("Caught by seed", seed)
    assert seed is not None
    assert simulate(seed, favours=BUGS[name].favours).problems == []


def test_a_plant_whose_target_has_gone_fails(monkeypatch):
    bug = BUGS["the_end_of_a_compaction_wakes_nobody"]
    with pytest.raises(AttributeError, match="gone"):
        first_seed_to_catch(evolve(bug, method="gone"), monkeypatch)
    with pytest.raises(AssertionError, match="no longer fits"):
        first_seed_to_catch(evolve(bug, faulty=lambda _, queue, message: queue.gone), monkeypatch)


def test_a_seed_replays_the_same_run_in_another_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--replay", "7"]
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, check=True).stdout

    first = replay("1")
    assert first == replay("2")
    assert simulate(7).digest.hexdigest() in first.decode()
    assert simulate(8).digest.hexdigest() not in first.decode()
