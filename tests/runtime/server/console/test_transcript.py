"""What a transcript says of commands, waits, attachments, rewinds and long logs."""

import asyncio
import base64
import json

import pytest
from playwright.async_api import expect

from callboard import Agent, coding_tools, subagent, tool
from callboard.model import ModelError
from callboard.server import stretches
from callboard.testing import Reply, call
from tests.support import cut_log_after, echo, log_of, never, picture, prompts
from tests.support.console import audit, button, open_session, photograph, send, transcript
from tests.support.long_logs import repeat_turn

pytestmark = pytest.mark.slow

GIVE_FILE = """(target, [kind, name, type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


async def test_a_command_is_followed_through_a_reload_and_into_the_background(
    console, browse, work
):
    def waits(name):
        return f"until [ -e {name} ]; do sleep 0.05; done"

    build = f"echo $((6 * 7)); {waits('a')}; echo $((7 * 7)); {waits('b')}"
    api = await console(
        call("exec_command", cmd=build, yield_time_ms=600_000),
        call("exec_command", cmd=f"{waits('c')}; exit 3", yield_time_ms=1),
        Reply(hold=(answered := asyncio.Event())),
        ModelError("auth", "The key is wrong."),
        "Back again.",
        tools=coding_tools(),
    )
    page, _ = await open_session(api, browse, "Build it.", clock=True)
    output, states = page.locator(".steps .output").first, page.locator(".steps .state")
    await expect(output).to_have_text("42")
    await page.reload()
    await expect(output).to_have_text("42")
    (work / "a").touch()
    await expect(output).to_have_text("42 49")
    await expect(page.locator(".activity")).to_contain_text("Running exec_command")
    await photograph(page, "running")
    (work / "b").touch()
    await expect(states).to_have_text(["Done", "In the background"])
    await expect(page.locator(".activity .state")).to_have_text("Waiting for the model")
    await page.clock.fast_forward("10:00")
    await expect(page.locator(".activity .elapsed")).to_contain_text("10 min")
    answered.set()
    await expect(transcript(page)).to_contain_text("The model's reply was empty.")
    (work / "c").touch()
    await expect(states).to_have_text(["Done", "Failed, exit 3"])

    await send(page, "And now?")
    await expect(transcript(page)).to_contain_text("The key is wrong.")
    await page.reload()
    await expect(states).to_have_text(["Done", "Failed, exit 3"])
    await photograph(page, "failed")
    await button(page, "Retry").click()
    await expect(transcript(page)).to_contain_text("Back again.")


async def test_a_turn_that_a_crash_cut_says_so_and_is_only_read_until_it_is_continued(
    console, browse, scripted, home
):
    session, _ = await scripted(call("echo", text="a"), "Lost.", tools=[echo])
    await session.run("Go.")
    await session.close()
    cut_log_after(log_of(home), "tool.started")
    before = log_of(home).read_bytes()
    page = await browse(await console("Found.", tools=[echo]))
    await page.get_by_role("link", name="Go.").click()
    await expect(page.locator(".steps .state")).to_have_text("Cut off")
    await expect(page.locator(".facts .state")).to_have_text("Unfinished")
    assert log_of(home).read_bytes() == before
    await button(page, "Continue").click()
    await expect(transcript(page)).to_contain_text("Found.")
    await expect(page.locator(".steps .state")).to_have_text("Cut by a crash")
    await expect(page.get_by_label("Halted")).to_have_count(0)


async def test_attachments_by_button_paste_and_drop(console, browse):
    api = await console("Two red squares, and a note.")
    page, _ = await open_session(api, browse, color_scheme="dark")
    async with page.expect_file_chooser() as choosing:
        await button(page, "Attach pictures or documents").click()
    broken = {"name": "bad.png", "mimeType": "image/png", "buffer": b"no picture"}
    chosen = {"name": "a.png", "mimeType": "image/png", "buffer": picture((30, 20))}
    await (await choosing.value).set_files([chosen, broken])
    for kind, name, media_type, data in (
        ("paste", "b.png", "image/png", picture((40, 20))),
        ("drop", "note.txt", "text/plain", b"Mind the gap."),
    ):
        given = [kind, name, media_type, base64.b64encode(data).decode()]
        await page.get_by_label("Prompt", exact=True).evaluate(GIVE_FILE, given)
    await send(page, "What are these?")
    await expect(page.locator("#toasts")).to_contain_text("image 2")
    await expect(page.locator(".tray li")).to_have_count(4)  # a refusal loses nothing
    await photograph(page, "tray")
    await button(page, "Remove bad.png").click()
    await button(page, "Send").click()
    await expect(transcript(page)).to_contain_text("Two red squares")

    await page.reload()
    for image, width in (("Picture 1", 30), ("Picture 2", 40)):
        await expect(page.get_by_alt_text(image)).to_have_js_property("naturalWidth", width)
    async with page.expect_download() as saving:
        await button(page, "note.txt").click()
    assert (await (await saving.value).path()).read_bytes() == b"Mind the gap."
    await photograph(page, "attachments")


async def test_a_rewind_is_previewed_shown_and_undone(console, browse, work):
    steps = "One.", call("write", file_path="a.txt", content="new\n"), "Written.", "Three."
    api = await console(*steps, tools=coding_tools())
    page, _ = await open_session(api, browse, "first", "second", "third")
    await expect(button(page, "Rewind")).to_have_count(3)
    await button(page, "Rewind").nth(1).click()
    dialog = page.get_by_role("dialog")
    await expect(dialog.locator(".removed")).to_have_text("-new")
    await photograph(page, "rewind")
    await button(dialog, "Rewind").click()
    await expect(transcript(page)).to_contain_text("Files restored: 1")
    assert not (work / "a.txt").exists()
    await page.reload()
    await expect(page.locator(".taken-back .prompt")).to_have_text(["second", "third"])
    await audit(page, "rewound")

    await button(page, "Undo").click()
    await button(dialog, "Undo").click()
    await expect(dialog).to_have_count(0)
    await expect(page.locator(".taken-back")).to_have_count(0)
    assert (work / "a.txt").read_text() == "new\n"


async def test_agents_subagents_and_schedules(console, browse):
    def answer(request):
        is_child = prompts(request)[0] == "Look into it."
        return Reply("Looking.", hold=never()) if is_child else "It is at work."

    agents = [Agent("support"), Agent("billing")]
    first = call("subagent", prompt="Look into it.")
    api = await console(first, default=answer, tools=[subagent(background=True)], agents=agents)
    page, changes = await open_session(api, browse, "Go.")
    await expect(page.locator(".steps .state")).to_have_text("In the background")
    await expect(page.locator(".activity")).to_have_count(0)
    await page.get_by_role("button", name="Tasks").click()
    await button(page, "Add a schedule").click()
    await page.get_by_label("Prompt to send").fill("Check the inbox.")
    await page.get_by_label("cron line").fill("nonsense")
    await button(page, "Add").click()
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("nonsense")
    await page.get_by_label("cron line").fill("0 9 1 6 *")
    await photograph(page, "schedule")
    await button(page, "Add").click()
    schedules = page.get_by_role("region", name="Schedules").get_by_role("listitem")
    await expect(schedules).to_contain_text("Check the inbox.")
    await audit(page, "panel")
    await button(page, "Cancel the schedule").click()
    await expect(schedules).to_have_count(0)

    await page.get_by_role("region", name="Subagents").get_by_role("link").click()
    await expect(transcript(page)).to_contain_text("Looking.")
    await page.get_by_role("link", name="Parent session").click()
    await expect(transcript(page)).to_contain_text("It is at work.")
    await page.get_by_role("button", name="Tasks").click()
    await button(page, "Stop").click()
    await expect(page.locator(".steps .state")).to_have_text("Stopped")

    changes.clear()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        await page.get_by_label("Agent", exact=True).press(key)
    await expect(transcript(page)).to_contain_text("The agent is now billing.")
    assert changes == ["agent"]


async def test_a_long_session_opens_at_its_end_and_a_frozen_server_shows(
    console, browse, scripted, home
):
    options = {"tools": [tool(echo, needs_approval=True)], "permission": "ask"}
    session, _ = await scripted("Answer NUMBER.", **options)
    await session.run("Question NUMBER.")
    await session.close()
    repeat_turn(log_of(home), 500)
    api = await console(call("echo", text="a"), **options)
    frames, is_frozen = [], False

    def relay(client):
        def pass_on(message):
            frames.append(json.loads(message))
            if not is_frozen:
                client.send(message)

        client.connect_to_server().on_message(pass_on)

    page = await browse(api, clock=True)
    await page.route_web_socket("**/ws", relay)
    await page.get_by_role("link", name="Question 1.").click()
    await page.reload()
    await expect(page.get_by_text("Answer 500.")).to_be_in_viewport()
    await expect(page.locator("main h1")).to_have_text("Question 1.")
    assert await page.locator(".prompt").count() <= 24
    assert json.dumps(frames).count('"turn_start"') <= 48

    top = page.get_by_text(await page.locator(".prompt").first.text_content(), exact=True)
    shown = await page.locator(".prompt").count()
    await page.get_by_role("region", name="Conversation").evaluate("e => { e.scrollTop = 0 }")
    await expect(page.locator(".prompt")).to_have_count(shown + 12)
    await expect(top).to_be_in_viewport()  # the reader's place is kept
    expected = [f"Question {n}." for n in range(501 - shown - 12, 501)]
    assert await page.locator(".prompt").all_text_contents() == expected

    await api.ok("POST", "sessions/s/prompts", text="Run it.")
    await expect(button(page, "Needs approval")).to_be_visible()
    await photograph(page, "jump")
    await button(page, "Needs approval").click()
    await expect(page.get_by_label("Approval")).to_be_focused()
    await expect(button(page, "Approve")).to_be_in_viewport()

    is_frozen, held = True, asyncio.Queue()
    await page.route("**/prompts", lambda route: held.put_nowait(route))
    await page.clock.run_for(5000)
    await expect(page.get_by_role("status")).to_have_text("Reconnecting")
    await send(page, "Are you there?", "Follow up")
    await expect(page.locator(".unsent")).to_have_text("Sending: Are you there?")
    is_frozen = False
    await (await held.get()).continue_()
    await expect(page.get_by_role("status")).to_have_text("Connected")
    await expect(page.get_by_label("Queue")).to_contain_text("Are you there?")
    await expect(page.locator(".unsent")).to_be_empty()


async def test_the_pieces_of_a_long_turn_are_joined(console, browse, scripted, monkeypatch):
    steps = [Reply(f"Step {n}.", calls=[call("echo", text=str(n))]) for n in range(9)]
    session, _ = await scripted(*steps, "Step 9.", tools=[echo])
    await session.run("Count.")
    await session.close()
    monkeypatch.setattr(stretches, "TOO_MANY", 20)
    page = await browse(await console())
    await page.get_by_role("link", name="Count.").click()
    await expect(page.get_by_text("Step 9.")).to_be_visible()
    await page.get_by_role("region", name="Conversation").evaluate("e => { e.scrollTop = 0 }")
    await expect(page.locator(".steps .markdown")).to_have_text([f"Step {n}." for n in range(10)])
    await expect(page.locator(".steps:has(.markdown)")).to_have_count(1)
