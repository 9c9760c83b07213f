import asyncio
import json
import os
import random
import re
import subprocess
import sys
import time

import httpx
import pytest

from callboard import Agent, Harness
from callboard.messages.codec import PAYLOADS
from callboard.messages.http import API
from callboard.server import create_app
from callboard.testing import ScriptedModel
from tests.simulation.referee import Referee
from tests.support import ROOT, fails, log_of, payloads, types

SAMPLE = (ROOT / "tests/fixtures/format-1-every-event.jsonl").read_bytes()
SAMPLE += b'{"seq":59,"ts":1798283936.0,"turn_id":null,"type":"session.restricted","payload":{}}\n'
LINES = SAMPLE.splitlines(keepends=True)
TOKEN = "t" * 32
SAMPLE_2 = (ROOT / "tests/fixtures/format-2-every-event.jsonl").read_bytes()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_host_that_is_killed_at_random_loses_nothing_and_leaves_no_orphan():
    command = [sys.executable, "-m", "tests.torture.kills", "20"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for figure in (
        "accepted prompts",
        "commands run",
        "command processes alive",
        "turns carried on",
    ):
        assert re.search(rf"[1-9][\d,]* {figure}", done.stdout)


@pytest.fixture
async def survive(host, home, work):
    """Resumes a log with these bytes, runs a turn and checks the guarantees. Returns its events."""
    referee = Referee(lambda session_id: log_of(home, session_id).read_bytes(), time.time)
    model = ScriptedModel(default=lambda request: referee.requested(request) or "ok")
    agents = [Agent("support"), Agent("billing")]
    harness = await host(  # with recovery, it could take a log up before it is given its folder
        model, agents=agents, durability="os", agents_md=False, skills=False, recovery="off"
    )

    async def resume(data, session_id):
        (log := log_of(home, session_id)).parent.mkdir(parents=True)
        log.write_bytes(data)
        session = await harness.resume_session(session_id, work_dir=work, model=model)
        await session.interrupt()  # it may be waiting for an approval
        assert (await session.run("last")).kind == "done"
        # A subagent whose tool is gone ends beside that turn. This returns once it has.
        await session.interrupt()
        events, status = await session.history(), await session.status()
        assert not any((status.pending_approvals, status.pending_questions, status.is_compacting))
        await session.close()
        referee.droppable = {"no"}
        referee.close_books([session_id])
        assert referee.problems == []
        del referee.books[session_id]
        return events, b"".join(path.read_bytes() for path in log.parent.glob("damaged-*"))

    return resume


async def test_the_sample_log_has_every_kind_of_event(survive):
    events, _ = await survive(SAMPLE_2, "s")
    kinds = types(events[: SAMPLE_2.count(b"\n")])
    assert set(kinds) == {name for name, kind in PAYLOADS.items() if kind.durable}


async def test_a_format_1_log_opens_whole_and_is_upgraded_only_by_a_new_event(host, home, work):
    log_of(home).parent.mkdir(parents=True)
    log_of(home).write_bytes(SAMPLE)
    logged = [json.loads(line)["type"] for line in LINES]
    async with Harness(model=ScriptedModel()) as reader:
        assert types(await reader.read_history("s")) == logged
        assert [each.name for each in await reader.list_sessions(query="sample")] == ["A sample"]
        app = httpx.ASGITransport(create_app(reader, token=TOKEN))
        headers = {"authorization": f"Bearer {TOKEN}"}
        async with httpx.AsyncClient(transport=app, headers=headers) as client:
            for path in ("", "/events", "/schedules"):
                (await client.get(f"http://localhost{API}/sessions/s{path}")).raise_for_status()
    assert log_of(home).read_bytes() == SAMPLE

    harness = await host(model := ScriptedModel(default="ok"))
    for _ in range(2):
        session = await harness.resume_session("s", work_dir=work, model=model)
        assert (await session.run("go")).text == "ok"
        await session.close()
    assert log_of(home).read_bytes().startswith(SAMPLE)
    kinds = types(await harness.read_history("s"))
    assert kinds[: len(LINES) + 1] == [*logged, "log.upgraded"]
    assert kinds.count("log.upgraded") == 1
    # A reader of format 1 looks for the format only in a line of this type.
    upgrade = json.loads(log_of(home).read_bytes().splitlines()[len(LINES)])
    assert (upgrade["type"], upgrade["payload"]["format"]) == ("session.created", 2)


@pytest.mark.timeout(3_600 if os.environ.get("SOAK") else 600)
@pytest.mark.parametrize(
    "sample", [SAMPLE, pytest.param(SAMPLE_2, marks=pytest.mark.slow)], ids=["format 1", "format 2"]
)
async def test_a_log_cut_at_any_byte_keeps_each_whole_record_and_runs_a_turn(survive, sample):
    """`make soak` tries every byte. Otherwise it is those around each line's end, and a sample."""

    async def cut(size):
        events, saved = await survive(sample[:size], f"s{size}")
        whole = sample[: size + 1].count(b"\n")
        assert [event.ts for event in events[:whole]] == times[:whole]
        assert saved == sample[len(b"".join(lines[:whole])) : size]
        added = [kind for kind in types(events)[whole:] if kind != "log.upgraded"]
        assert (added[0] == "log.repaired") == bool(saved)

    lines = sample.splitlines(keepends=True)
    times = [event.ts for event in (await survive(sample, "whole"))[0]]
    sizes = [
        size
        for size in range(len(lines[0]) - 1, len(sample) + 1)
        if os.environ.get("SOAK")
        or size % 41 == 0
        or not sample[size - 2 : size + 1].replace(b"\n", b"\xff").isascii()
    ]
    for first in range(0, len(sizes), 50):
        await asyncio.gather(*map(cut, sizes[first : first + 50]))


async def test_a_log_cut_in_its_first_line_is_no_session(survive):
    with fails("session.not_found"):
        await survive(LINES[0][:-2], "s")


async def test_random_damage_costs_only_the_lines_that_it_touches(survive):
    rng = random.Random(0)
    for number in range(150):
        start = rng.randrange(len(LINES[0]), len(SAMPLE))
        end = min(len(SAMPLE), start + rng.choice((1, 30, 512, 4096)))
        junk = rng.choice((b"\0", b"\xff", b"\0\n", b'\0{"seq":9,')) * (end - start)
        data = SAMPLE[:start] + junk[: end - start] + SAMPLE[end:]
        events, saved = await survive(data, f"s{number}")
        untouched = {seq for seq, line in enumerate(LINES, 1) if line in data}
        assert untouched <= {event.seq for event in events}
        assert payloads(events, "log.repaired")[-1].dropped_bytes == len(saved) > 0


async def test_a_wrong_number_costs_only_its_own_record(survive):
    events, saved = await survive(SAMPLE.replace(b'{"seq":12,', b'{"seq":92,'), "s")
    assert saved == LINES[11].replace(b"12", b"92", 1)
    assert payloads(events, "log.repaired")[-1].lost_events == 1


async def test_a_session_that_lost_its_settings_does_not_work_in_the_hosts_folder(host, home, work):
    log_of(home).parent.mkdir(parents=True)
    log_of(home).write_bytes(b"\0" + b"".join(LINES[:5]).replace(b'"seq":1,', b"", 1))
    harness = await host(ScriptedModel(default="ok"))
    with fails("session.invalid_work_dir", "Give its work_dir"):
        await harness.resume_session("s")
    assert (await (await harness.resume_session("s", work_dir=work)).run("go")).text == "ok"
