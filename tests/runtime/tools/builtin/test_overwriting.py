"""A model's `write` and `edit` destroy nothing that it has not seen."""

import asyncio
import random
import re

import pytest

from callboard import coding_tools
from callboard.cli.phrases import preview
from callboard.hooks import Ask, Hook, Rewrite
from callboard.testing import Reply, ScriptedModel, call
from callboard.tools.builtin import text_file
from tests.support import payloads, results, until

READ = call("read", file_path="notes")
WRITE = call("write", file_path="notes", content="new\n")


@pytest.fixture
def notes(work):
    (path := work / "notes").write_text("one\ntwo\nthree\n")
    return path


@pytest.fixture
def play(scripted):
    """Runs a turn, and returns the text of its last result."""

    async def run(*steps, **options):
        session, model = await scripted(*steps, "Done.", tools=coding_tools(), **options)
        await session.run("Go.")
        await session.close()
        return results(model.requests[-1])[-1].text

    return run


def lines(offset, limit):
    return call("read", file_path="notes", offset=offset, limit=limit)


@pytest.mark.parametrize(
    "before",
    [
        [READ],
        [lines(3, 1), lines(1, 2)],
        [READ, call("edit", file_path="notes", old_string="one", new_string="1")],
        [READ, call("write", file_path="./notes", content="between\n")],
        [READ, Reply(calls=[call("write", file_path="notes", content=c) for c in "ab"])],
        [call("exec_command", cmd="rm notes")],
        [call("exec_command", cmd=": > notes")],
    ],
)
async def test_a_write_replaces_what_the_session_has_seen(play, notes, before):
    assert (await play(*before, WRITE)).startswith("Wrote")
    assert notes.read_text() == "new\n"


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        ([WRITE], "have not seen its content"),
        ([Reply(calls=[READ, WRITE])], "have not seen its content"),
        ([call("grep", pattern="."), WRITE], "have not seen its content"),
        ([call("edit", file_path="notes", old_string="one", new_string="1"), WRITE], "not seen"),
        ([lines(1, 2), WRITE], "from line 3"),
        ([lines(1, 1), lines(3, 1), WRITE], "from line 2"),
        ([READ, call("exec_command", cmd="echo four >> notes"), WRITE], "has changed"),
    ],
)
async def test_a_write_over_what_it_has_not_seen_is_refused(play, notes, steps, why):
    assert why in await play(*steps)
    assert "three" in notes.read_text()


async def test_a_line_that_was_cut_has_not_been_seen(play, notes):
    notes.write_text(before := f"one\n{'x' * 5_000}\n")
    assert "from line 2" in await play(READ, WRITE)
    assert notes.read_text() == before


async def test_what_a_hook_masked_has_not_been_seen(play, notes):
    hook = Hook(
        name="mask", after_tool=lambda ran: Rewrite(output=ran.output.replace("two", "***"))
    )
    assert "not seen" in await play(READ, WRITE, hooks=[hook])
    assert "not seen" in await play(WRITE, hooks=[Hook(name="mask")])


async def test_a_read_beside_a_write_does_not_excuse_it(scripted, notes):
    async def after_a_save(asked):
        return Ask("May I?") if len(model.requests) == 2 else None

    steps = READ, Reply(calls=[READ, WRITE]), "Done."
    options = {
        "tools": coding_tools(),
        "permission": "ask",
        "hooks": [Hook(before_tool=after_a_save)],
    }
    session, model = await scripted(*steps, **options)
    async with session.stream("Go.") as turn:
        asked = [(await until(turn, "approval.requested"))[-1].payload for _ in range(2)]
        notes.write_text("mine\n")
        for each in asked:
            await session.resolve_approval(each.tool_use_id, True)
            await until(turn, "tool.completed")
    assert notes.read_text() == "mine\n"


@pytest.mark.parametrize("is_kept", [False, True])
async def test_a_read_counts_until_a_compaction_replaces_it(scripted, notes, is_kept):
    async def summarize(request):
        return "Short."

    session, model = await scripted(tools=coding_tools(), summarizer=summarize)
    turns = [("Look.", [READ, "ok"]), ("Chat. " * 2_000, ["ok"])]
    for prompt, steps in reversed(turns) if is_kept else turns:
        await session.set_model(ScriptedModel(*steps))
        await session.run(prompt)
    await session.compact()
    await session.set_model(model := ScriptedModel(WRITE, "ok"))
    await session.run("Write.")
    assert ("three" in str(model.requests[0].messages)) == is_kept
    assert (notes.read_text() == "new\n") == is_kept


async def test_what_a_session_has_seen_outlasts_a_restart(play, notes):
    await play(READ)
    assert (await play(WRITE)).startswith("Wrote")


async def test_twenty_sessions_that_rewrite_one_file_lose_no_line(host, work, notes):
    async def add_own_line(request):
        last = results(request)[-1] if results(request) else None
        if last is None or last.is_error:
            return READ
        if last.text.startswith("Wrote"):
            return "Done."
        kept = re.findall(r"(?m)^\d+\t(.*)$", last.text)
        return call(
            "write", file_path="notes", content="\n".join([*kept, request.messages[0].text])
        )

    harness = await host(ScriptedModel(default=add_own_line), tools=coding_tools())
    names = [f"line {number}" for number in range(20)]
    sessions = [await harness.create_session(work_dir=work) for _ in names]
    await asyncio.gather(*(each.run(name) for each, name in zip(sessions, names, strict=True)))
    assert sorted(notes.read_text().split("\n")) == sorted(["one", "two", "three", *names])


@pytest.mark.parametrize("saved_meanwhile", [False, True])
async def test_an_approval_shows_what_is_lost_and_covers_no_more(scripted, notes, saved_meanwhile):
    options = {"tools": coding_tools(), "permission": "ask"}
    session, _ = await scripted(READ, WRITE, **options)
    async with session.stream("Go.") as turn:
        await until(turn, "approval.requested")
    await session.close()
    session, _ = await scripted("Done.", **options)
    [pending] = (await session.status()).pending_approvals
    assert pending.replaces == "one\ntwo\nthree\n"
    assert "-one -two -three +new" in " ".join(preview(pending).plain.split())
    if saved_meanwhile:
        notes.write_text("mine\n")
    async with session.subscribe() as events:
        await session.resolve_approval(pending.tool_use_id, True)
        await until(events, "turn.ended")
    assert notes.read_text() == ("mine\n" if saved_meanwhile else "new\n")


async def test_nobody_is_asked_about_a_write_that_would_be_refused(scripted, notes):
    session, _ = await scripted(WRITE, "Done.", tools=coding_tools(), permission="ask")
    await session.run("Go.")
    assert payloads(await session.history(), "approval.requested") == []


@pytest.mark.parametrize(
    ("text", "encoding", "name", "arguments"),
    [
        ("café\n", "cp1252", "write", {"content": "caf\ufffd!\n"}),
        ("# 加法\n", "gbk", "write", {"content": "# x\n"}),
        ("text\n", "utf-16", "write", {"content": "x\n"}),
        ("café\ntea\n", "cp1252", "edit", {"old_string": "tea", "new_string": "thé"}),
        ("表\n", "shift_jis", "edit", {"old_string": "\\", "new_string": "/"}),
    ],
)
async def test_text_that_is_not_utf8_is_never_saved_damaged(
    environment, notes, text, encoding, name, arguments
):
    notes.write_bytes(text.encode(encoding))
    assert "not UTF-8" in (await environment.call("read", {"file_path": "notes"})).output
    assert "not UTF-8" in (await environment.call(name, {"file_path": "notes", **arguments})).output
    assert notes.read_bytes() == text.encode(encoding)


def test_an_edit_matches_across_any_mix_of_line_endings(notes):
    rng = random.Random(1)
    for _ in range(2_000):
        data = "".join(rng.choices(["a", "b", "\n", "\r\n"], k=12)).encode()
        old = "".join(rng.choices("ab\n", k=rng.randint(1, 3)))
        expected, count = re.subn(old.replace("\n", "\r?\n").encode(), b"X", data)
        if count:
            assert text_file.splice(notes, data, old, "X", every=True) == (expected, count)


async def test_an_edit_that_nearly_matches_everywhere_takes_linear_time(environment, notes):
    notes.write_text("a\n" * 2_000_000 + "b")
    edit = {"file_path": "notes", "old_string": "a\n" * 200_000 + "b", "new_string": "c"}
    assert (await environment.call("edit", edit)).output.startswith("Replaced 1")
