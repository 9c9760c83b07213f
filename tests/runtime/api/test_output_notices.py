import asyncio
import os
import re

import pytest

from callboard import coding_tools
from callboard.actors.process import output_watch, unsearched
from callboard.hooks import Hook
from callboard.testing import Reply, ScriptedModel, call
from callboard.tools.builtin import watched_lines
from tests.support import logged, prompts, results, until

DATA = "not the user's words:\n"
WAIT = "read x < gate"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in ("GATHER", "FIRST_GAP", "MAX_GAP"):
        monkeypatch.setattr(output_watch, name, 0.01)


@pytest.fixture
def go_on(work):
    os.mkfifo(work / "gate")
    return lambda: asyncio.to_thread((work / "gate").write_text, "\n")


def watching(cmd, pattern="^ERR", **more):
    options = {"yield_time_ms": 0, "notify_on_output": pattern, **more}
    return call("exec_command", cmd=f"{WAIT}; {cmd}", **options)


def notices(model):
    return [text for text in prompts(model.requests[-1]) if text.startswith("Background task")]


async def until_told(events, words):
    while words not in (await until(events, "message.append"))[-1].payload.text:
        pass
    await until(events, "turn.ended")


@pytest.mark.parametrize(
    ("cmd", "tty", "lines"),
    [
        (r"printf 'ok\nER'; sleep 0.05; printf 'R 1\nERR 2'", False, ["ERR 1", "ERR 2"]),
        (r"printf '\033[31mERR\033[0m red\n10%%\rERR over\rfine\n'", True, ["ERR red", "ERR over"]),
        (r"echo fine", False, []),
    ],
)
async def test_matches_come_once_and_before_the_exit(scripted, go_on, monkeypatch, cmd, tty, lines):
    monkeypatch.setattr(output_watch, "OPEN_LINE_WAIT", 600)
    step = watching(cmd, tty=tty, notify_on_exit=True)
    session, model = await scripted(step, default="ok", tools=coding_tools())
    await session.run("go")
    async with session.subscribe() as events:
        await go_on()
        await until_told(events, "exited with code 0")
    *found, _ = notices(model)
    assert [line for text in found for line in text.partition(DATA)[2].split("\n")] == lines


@pytest.mark.parametrize(
    ("cmd", "pattern", "said"),
    [
        ("printf 'ERR open'", "^ERR", f"{DATA}ERR open"),
        ("head -c 300000 /dev/zero | tr '\\0' x; echo ERR", "ERR", "xxERR"),
        ("yes ERR", "ERR", "it has sent 2 notices"),
        ("printf 'a%.0s' $(seq 60); echo b", "^(a|aa)+$", "its pattern is too slow"),
    ],
)
async def test_a_command_that_still_runs_wakes_the_session(
    scripted, go_on, monkeypatch, cmd, pattern, said
):
    monkeypatch.setattr(output_watch, "OPEN_LINE_WAIT", 0.01)
    monkeypatch.setattr(output_watch, "MAX_NOTICES", 2)
    if "slow" in said:
        monkeypatch.setattr(watched_lines, "TIME_LIMIT", 0.05)
    step = watching(f"{cmd}; sleep 600", pattern)
    session, model = await scripted(step, default="ok", tools=coding_tools())
    await session.run("go")
    async with session.subscribe() as events:
        await go_on()
        await until_told(events, said)
    assert max(map(len, notices(model))) < 2_000
    assert len(await session.list_background_tasks(active_only=True)) == 1


@pytest.mark.parametrize("pattern", ["(", "(((a{99}){99}){99}){99}"])
async def test_a_bad_pattern_starts_nothing(scripted, work, pattern):
    step = call("exec_command", cmd="touch ran", notify_on_output=pattern)
    session, model = await scripted(step, "ok", tools=coding_tools())
    await session.run("go")
    assert "not started" in results(model.requests[1])[0].text
    assert not (work / "ran").exists()


async def test_a_line_that_a_call_showed_is_not_told_again(scripted, go_on):
    async def collect(request):
        await go_on()
        await until(events, "prompt.queued")
        key = re.search(r"proc-\w+", results(request)[0].text)[0]
        return call("input_command", process_id=key, yield_time_ms=0)

    step = watching("echo ERR 1; read x < later; echo ERR 2; sleep 600")
    session, model = await scripted(step, collect, default="ok", tools=coding_tools())
    os.mkfifo(later := os.path.join((await session.history())[0].payload.work_dir, "later"))
    async with session.subscribe() as events:
        running = await session.prompt("go")
        await until(events, "prompt.queued")
        await running.outcome()
        await asyncio.to_thread(lambda: os.close(os.open(later, os.O_WRONLY)))
        await until_told(events, "ERR 2")
    assert [text.partition(DATA)[2] for text in notices(model)] == ["ERR 2"]


async def test_a_flood_keeps_one_notice_in_a_queue_that_is_held_up(scripted, go_on):
    hold = asyncio.Event()
    step = watching("for i in $(seq 30); do echo ERR $i; sleep 0.01; done")
    session, model = await scripted(step, Reply("a", hold=hold), default="ok", tools=coding_tools())
    async with session.subscribe() as events:
        receipt = await session.prompt("go")
        await model.asked(2)
        await go_on()
        await until(events, "background.ended")
    assert len((await session.status()).queued_messages) <= 2  # with the last one
    hold.set()
    await receipt.outcome()
    assert sum(int(re.search(r"printed (\d+)", text)[1]) for text in notices(model)) == 30


async def test_a_match_that_was_queued_outlives_a_restart(host, work, go_on):
    model = ScriptedModel(watching("echo ERR 1; sleep 600"), Reply("a", hold=asyncio.Event()))
    harness = await host(model, tools=coding_tools())
    await (await harness.create_session(id="s", work_dir=work)).prompt("go")
    await model.asked(2)
    await go_on()
    await logged(harness, "s", "prompt.queued", 2)
    await harness.close()
    harness = await host(model := ScriptedModel(default="ok"), tools=coding_tools())
    await (await harness.resume_session("s")).run("next")
    assert [text.partition(DATA)[2] for text in notices(model)] == ["ERR 1"]


async def test_no_line_goes_past_a_hook_that_may_mask_it(scripted, go_on):
    async def mask(*_):
        return None

    step = watching("echo ERR $((6*7))00")
    hooks = [Hook(after_tool=mask)]
    session, model = await scripted(step, default="ok", tools=coding_tools(), hooks=hooks)
    await session.run("go")
    async with session.subscribe() as events:
        await go_on()
        await until_told(events, "1 not shown")
    assert "ERR 4200" not in notices(model)[0]


def test_output_far_ahead_of_the_search_is_counted_and_not_kept():
    waiting = unsearched.Unsearched()
    for _ in range(5):
        waiting.add("x" * 999_999 + "\n")
    assert waiting.skipped == 1_000_000
