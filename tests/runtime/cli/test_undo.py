import pytest
from rich.console import Console

from callboard import coding_tools
from callboard.cli.chat.commands import Commands
from callboard.cli.chat.conversation import Conversation
from callboard.cli.chat.transcript import ChatTranscript
from callboard.testing import call
from tests.support import fails, payloads
from tests.support.folders import Puppet


@pytest.fixture
def start(host, work):
    """A session that has changed `f` in two turns, and a function that types a line."""

    async def start(**options):
        (work / "f").write_text("zero\n")
        harness = await host(model := Puppet(), tools=coding_tools(), **options)
        session = await harness.create_session(work_dir=work)
        for old, new in (("zero", "one"), ("one", "two")):
            await model.turn(session, call("edit", file_path="f", old_string=old, new_string=new))
        chat = Conversation(session, await session.status(), ChatTranscript(Console(width=200)))

        async def enter(line):
            name, _, argument = line.partition(" ")
            if name.startswith("/"):
                await Commands(harness, chat).run(name, argument)
            else:
                await chat.prompt(line, "steer")
            return [row.plain.strip() for row in chat.transcript.take_finished() if row.plain]

        return session, enter

    return start


async def test_undo_shows_the_diff_and_asks_and_redo_takes_it_back(start, work):
    session, enter = await start()
    assert await enter("/diff") == ["> /diff", "f", "@@ -1 +1 @@", "-zero", "+two"]
    assert (await enter("/diff 1"))[-2:] == ["-one", "+two"]
    assert (await enter("/undo"))[3:5] == ["-two", "+one"]
    assert await enter("n") == ["Nothing was undone."]
    for line, content in [("/undo", "one"), ("/undo", "zero"), ("/redo", "one"), ("/redo", "two")]:
        await enter(line)
        await enter("y")
        assert (work / "f").read_text() == f"{content}\n"
    for line in ("/redo", "/undo 3", "/undo x", "/diff 0"):
        with fails("argument.invalid"):
            await enter(line)
    await enter("/undo 2")
    await enter("c")
    assert ((await session.status()).message_count, (work / "f").read_text()) == (0, "two\n")


async def test_a_yes_is_only_for_what_was_shown(start, work):
    session, enter = await start()
    await enter("/undo")
    (work / "f").write_text("mine\n")
    assert "Changed by somebody else, so left alone:" in await enter("y")
    await session.run("More.")
    assert "gone on meanwhile" in (await enter("y"))[0]
    assert not payloads(await session.history(), "session.rewound")


async def test_without_snapshots_it_offers_the_conversation_alone(start, work):
    session, enter = await start(snapshots=False)
    assert "leave the files as they are" in (await enter("/undo"))[-1]
    await enter("y")
    assert [each.files for each in payloads(await session.history(), "session.rewound")] == [False]
