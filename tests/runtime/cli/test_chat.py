"""`callboard chat` on a pseudo-terminal, read through an emulator."""

import json
import os
import signal
from contextlib import asynccontextmanager

import pytest
from PIL import Image

from tests.support import gone, log_of
from tests.support.model_server import Fail, Raw, Say, chunk, runs
from tests.support.terminal import callboard, on_terminal, without_a_pause

pytestmark = pytest.mark.slow

ESC, ALT_ENTER, CTRL_C, CTRL_D, UP = "\x1b", "\x1b\r", "\x03", "\x04", "\x1b[A"
IDLE = "Enter sends"


@pytest.fixture
def chat(server, work):
    """Starts a chat. Only requests with tools play the script: the others name or summarise."""
    steps = []

    def answer(body):
        step = "Small talk" if not body.get("tools") else steps.pop(0) if steps else "ok"
        return Say(step) if isinstance(step, str) else step

    @asynccontextmanager
    async def start(*script, flags=("--session=s",)):
        steps.extend(script)
        server.default = answer
        async with on_terminal("chat", *flags, cwd=work) as terminal:
            await terminal.shows("chat/", "%")
            yield terminal

    return start


def last_said(server):
    return [r for r in server.requests if r.get("tools")][-1]["messages"][-1]["content"]


async def leave(terminal):
    terminal.type(CTRL_D)
    assert await terminal.child.wait() == 0


async def test_a_reply_streams_as_markdown_into_the_scrollback_once(chat):
    lines = [f"line {number}." for number in range(100)]
    reply = Say("# Title\n\n" + "\n".join(f"- **{line}**" for line in lines), input_tokens=64_000)
    async with chat(reply) as terminal:
        terminal.type("hello\r")
        await terminal.shows("• line 99.", "50% of 128k", "Small talk", IDLE)
        await leave(terminal)
        await terminal.shows("callboard chat --session s", without=[IDLE])
    assert [line[2:] for line in terminal.text.splitlines() if line.startswith("• ")] == lines
    assert "Small talk" in (await callboard("sessions")).out


async def test_undo_shows_the_diff_and_asks(chat, work):
    (work / "f").write_text("mine\n")
    flags = "--session=s", "--permission=allow"
    async with chat(runs("echo theirs > f"), "Changed.", flags=flags) as terminal:
        terminal.type("go\r")
        await terminal.shows("Changed.", IDLE)
        terminal.type("/undo\r")
        await terminal.shows("-theirs", "+mine", "Undo the last turn?", "Enter answers")
        terminal.type("y\r")
        await terminal.shows("Files restored: 1.")
        await leave(terminal)
    assert (work / "f").read_text() == "mine\n"


async def test_typing_during_a_turn_steers_or_queues_and_esc_interrupts(chat, server):
    async with chat(Say("Thinking aloud", hang=True), "Followed up.") as terminal:
        terminal.type("go\r")
        await terminal.shows("Thinking aloud", "Working")
        terminal.type(f"later{ALT_ENTER}sooner\r")
        await terminal.shows("↳ steer: sooner\n  ↳ follow-up: later")
        terminal.type("/clear-queue\r")
        await terminal.shows("The queue is empty.", without=["↳"])
        terminal.type(f"next{ALT_ENTER}")
        await terminal.shows("↳ follow-up: next")
        terminal.type(ESC)
        await terminal.shows("Thinking aloud\n\nInterrupted.\n\n> next\n\nFollowed up.", IDLE)
    assert "sooner" not in json.dumps(server.requests)


async def test_newlines_and_pastes_stay_in_one_message_which_history_recalls(chat, server, home):
    async with chat() as terminal:
        terminal.type("/a/b\nc\\\rd \x1b[200~e\rf\x1b[201~\r")
        await terminal.shows("\nok\n", IDLE)
        assert last_said(server) == "/a/b\nc\nd e\nf"
    async with chat(flags=()) as terminal:
        terminal.type(UP)
        await terminal.shows("> /a/b\n  c\n")
        terminal.type(CTRL_C)
        await terminal.shows(without=["/a/b"])
        terminal.type(CTRL_C)
        await terminal.shows("again to quit")
        terminal.type(CTRL_C)
        assert await terminal.child.wait() == 0
    assert (home / "chat_history").stat().st_mode & 0o077 == 0
    assert [path.name for path in home.glob("sessions/[!.]*")] == ["s"]  # the unused one is gone


async def test_an_approval_shows_a_diff_and_a_draft_neither_answers_it_nor_is_lost(
    chat, server, work
):
    (work / "f").write_text("old\n")
    change = Say(calls=[("edit", {"file_path": "f", "old_string": "old", "new_string": "new"})])
    async with chat(change, runs("touch no"), runs("touch a"), runs("touch a"), "End") as terminal:
        terminal.type("go\rquickl")
        await terminal.shows("-old\n  +new", "Tab to answer")
        terminal.type("y\r")
        await terminal.shows("↳ steer: quickly", "Allow edit?")
        assert (work / "f").read_text() == "old\n"
        terminal.type("my draft\ty\r")
        await terminal.shows("cmd: touch no", "Tab to answer")
        terminal.type("\tuse another name\r")
        await terminal.shows("Always allows: exec_command(touch a)", "Tab to answer")
        assert "use another name" in last_said(server)
        terminal.type("\ta\r")
        await terminal.shows("End\n\n> my draft", IDLE)
    assert sorted(path.name for path in work.iterdir()) == ["a", "f"]
    assert (work / "f").read_text() == "new\n"


async def test_a_repeated_answer_neither_answers_the_next_call_nor_is_sent(chat, server, work):
    both = Say(calls=[*runs("touch a").calls, *runs("touch b").calls])
    async with chat(both, "End") as terminal:
        terminal.type("go\r")
        await terminal.shows("cmd: touch a", "Enter answers")
        terminal.type("y\ry\ry\r")
        await terminal.shows("cmd: touch b", "Enter answers", without=["↳"])
        terminal.type("n\r")
        await terminal.shows("End", IDLE, without=["> y"])
        terminal.type("y\r")
        await terminal.shows("> y\n\nok")
    assert os.listdir(work) == ["a"]


async def test_a_repeated_esc_does_not_interrupt_the_next_turn_as_well(chat):
    async with chat(*(Say(f"Turn {n}", hang=True) for n in "123")) as terminal:
        terminal.type(f"go\rnext{ALT_ENTER}last{ALT_ENTER}")
        await terminal.shows("Turn 1", "↳ follow-up: last")
        with without_a_pause():
            terminal.type(ESC)
            await terminal.shows("Turn 2")
            terminal.type(f"{ESC}zz")
            await terminal.shows("> zz")
        terminal.type(f"{CTRL_C}/clear-queue\r")
        await terminal.shows("The queue is empty.", "Working")
        assert terminal.text.count("Interrupted.") == 1


async def test_bytes_that_are_not_utf_8_stay_in_the_draft(chat, server):
    async with chat() as terminal:
        terminal.type(b"caf\xe9!\r")
        await terminal.shows("not UTF-8", "> caf")
        terminal.type("\x7f\x7fé\r")
        await terminal.shows("\nok\n", IDLE)
    assert last_said(server) == "café"


async def test_quitting_names_the_commands_that_it_stops(chat):
    script = runs("sleep 300", yield_time_ms=0), "It runs."
    async with chat(*script, flags=["--permission=allow"]) as terminal:
        terminal.type("go\r")
        await terminal.shows("It runs.", IDLE)
        await leave(terminal)
        await terminal.shows("Stopped: sleep 300")


async def test_continue_replays_the_transcript_and_offers_the_approval_again(chat, work):
    async with chat("First **answer**.", runs("touch ran"), "Done.") as terminal:
        terminal.type(f"one\rtwo{ALT_ENTER}")
        await terminal.shows("Enter answers")
        await leave(terminal)
    await callboard("run", "a later session in another folder", cwd=work.parent)
    async with chat(flags=["--continue"]) as terminal:
        await terminal.shows("> one\n\nFirst answer.\n\n> two", "cmd: touch ran", "Enter answers")
        terminal.type("y\r")
        await terminal.shows("✓", IDLE)
    assert (work / "ran").exists()


async def test_continue_with_no_session_in_the_folder_says_so(server, work):
    async with on_terminal("chat", "--continue", cwd=work) as terminal:
        await terminal.expect(f"no session to continue in {work}")
        assert await terminal.child.wait() == 1


async def test_errors_and_retries_are_shown_and_the_chat_goes_on(chat):
    cut = Raw([chunk(content="Half a rep")], then="drop")
    hostile = "Whole \x1b]0;title\x07 &#13; reply"
    async with chat(Fail(401, "Bad key"), cut, hostile) as terminal:
        terminal.type("one\r")
        await terminal.shows("error: chat/m: HTTP 401: Bad key", IDLE)
        terminal.type("/absent\r/image absent.png\rtwo\r")
        await terminal.shows("reply again", "Whole", "no file absent.png", IDLE, without=["Half"])
        assert terminal.screen.count("error:") == 3
    assert "\x1b]0;" not in terminal.seen


async def test_a_tool_call_and_its_output_cannot_drive_the_terminal(chat):
    command = "printf '\\033]0;b\\a\\302\\2350;d\\n' # \x1b]0;c"  # two ways to set a title
    call = Say(thinking="\x1b]0;a", calls=runs(command).calls)
    async with chat(call) as terminal:
        terminal.type("go\r")
        await terminal.shows(r"\x1b]0;a", r"\x1b]0;c", "Enter answers")
        terminal.type("y\r")
        await terminal.shows(r"│ \x9d0;d", IDLE)
    assert "\x1b]0;" not in terminal.seen
    assert "\x9d" not in terminal.seen


async def test_commands_complete_and_reach_the_session(chat, server, work):
    (skill := work / ".agents/skills/review").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: review\ndescription: Find bugs\n---\nLook hard.")
    Image.new("RGB", (8, 8)).save(work / "a b.png")
    async with chat("Reviewed. " * 500, "Seen.") as terminal:
        terminal.type("/help\r")
        await terminal.shows("Ctrl-D", "/compact", "/fork")
        terminal.type("/sk")
        await terminal.shows("Find bugs")
        terminal.type("\t")
        await terminal.shows("> /skill:review")
        terminal.type(" it\r")
        await terminal.shows("Reviewed.", IDLE)
        assert "Look hard." in last_said(server)
        terminal.type("/image 'a b.png'\r")
        await terminal.shows("+ image: a b.png")
        terminal.type("see\r")
        await terminal.shows("> see [image]", "Seen.", IDLE)
        terminal.type("/compact\r")
        await terminal.shows("◆ Compacting", "◆ Compacted", IDLE)
        terminal.type("/model chat/ot")
        await terminal.shows("chat/other")
        terminal.type("\t\r")
        await terminal.shows("· chat/other")
    assert terminal.text.count("Compacted") == 1


async def test_a_mistaken_command_gets_one_answer_that_helps(chat, work):
    (work / "notes.txt").write_text("words")
    async with chat() as terminal:
        terminal.type("/hlep\r/image notes.txt\r/compact\r")
        await terminal.shows("Try /help", "not a PNG", "no history", IDLE, without=["+ image"])
        terminal.type("/model chat/ot")
        await terminal.shows("chat/other")
        terminal.type("\r")
        await terminal.shows("Unknown model 'chat/ot'")
    assert terminal.text.count("no history") == 1


async def test_after_a_fork_messages_go_to_the_copy(chat, home):
    async with chat("First.", "Second.") as terminal:
        terminal.type("one\r")
        await terminal.shows("First.", IDLE)
        terminal.type("/fork\r")
        await terminal.shows("Forked from session s", "now in session")
        terminal.type("two\r")
        await terminal.shows("Second.", IDLE)
    assert terminal.text.count("First.") == 1
    assert "Second." not in log_of(home).read_text()


async def test_a_finished_task_starts_a_turn_by_itself_on_a_narrowed_terminal(chat, work):
    os.mkfifo(work / "gate")
    build = runs("cat gate", yield_time_ms=10, notify_on_exit=True)
    woken = "The build is over and all of it went well."
    async with chat(build, "Waiting.", woken, flags=["--permission=allow"]) as terminal:
        terminal.type("go\r")
        await terminal.shows("Waiting.", IDLE)
        terminal.resize(10, 24)
        (work / "gate").write_text("built\n")
        await terminal.shows("The build is over and\nall of it went well.")
    assert "\n◆ " in terminal.text


@pytest.mark.parametrize("ending", ["SIGTERM", "hang-up"])
async def test_a_signal_closes_the_session_and_stops_its_commands(chat, home, work, ending):
    script = runs("echo $$ > pid; echo start''ed; sleep 300")
    async with chat(script, flags=["--session=s", "--permission=allow"]) as terminal:
        terminal.type("go\r")
        await terminal.shows("│ started")
        terminal.hang_up() if ending == "hang-up" else terminal.child.send_signal(signal.SIGTERM)
        assert await terminal.child.wait() in (0, 130)  # a hang-up is also the end of the input
    await gone((work / "pid").read_text())
    assert json.loads(log_of(home).read_text().splitlines()[-1])["type"] == "turn.ended"
