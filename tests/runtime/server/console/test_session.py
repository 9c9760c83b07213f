import asyncio
import json
from urllib.parse import urlsplit

import pytest
from attrs import evolve
from playwright.async_api import expect

from callboard import Agent, ToolError, Usage, ask_user, coding_tools, external_tool, tool
from callboard.messages.conversation import Price
from callboard.model import ModelError, TextDelta
from callboard.testing import Reply, call
from tests.support import echo, fleet, never, prompts, results
from tests.support.console import (
    PHONE,
    audit,
    button,
    open_session,
    photograph,
    send,
    start_session,
    transcript,
)

pytestmark = pytest.mark.slow
SMALL = {"width": 360, "height": 740}


async def add_neighbours(harness):
    """Other sessions in the list, for the README's picture."""
    for number, (name, text, agent) in enumerate(
        [
            ("Summarise last week's tickets", "Hello.", "support"),
            ("Which plan suits a team of 40?", "Hello.", "billing"),
            ("Reconcile March's invoices", "Break it", "billing"),
            ("Compare three carriers", "Delegate Post & Rail & Road", "support"),
            ("Change the address of order 977", "Ask Is it the office?", "support"),
            ("Refund order 1042", "Refund 1042", "billing"),
        ]
    ):
        await (await fleet.begin(harness, f"other-{number}", text, agent)).set_name(name)
    await harness.close()


async def test_prompt_approve_reload_in_mid_stream_and_interrupt(console, browse, host, work):
    """With SCREENSHOTS set, its console-light.png is docs/console.png."""
    await add_neighbours(await host(**fleet.options()))
    (work / "total.py").write_text("def total(prices):\n    return sum(prices[1:])\n")
    reloaded = asyncio.Event()

    async def explain(request):
        request.emit([TextDelta(text="The slice **skipped the first price**. ")])
        await reloaded.wait()
        return Reply(
            "`total` now sums them all:\n\n"
            "```python\ndef total(prices):\n    return sum(prices)  # 3 + 4 is 7, and was 4\n```",
            usage=Usage(input_tokens=5200, output_tokens=90),
        )

    fix = call("edit", file_path="total.py", old_string="sum(prices[1:])", new_string="sum(prices)")
    api = await console(
        Reply(calls=[call("read", file_path="total.py")], usage=Usage(input_tokens=4100)),
        Reply(calls=[fix], usage=Usage(input_tokens=4700, output_tokens=60)),
        explain,
        Reply("I will look for other slices like it.", hold=never()),
        "Added.",
        tools=coding_tools(),
        permission="ask",
    )
    api.model.info = evolve(api.model.info, cost=Price(input=3, output=15))
    page = await browse(api, viewport={"width": 1280, "height": 1000})
    await start_session(page, "The basket's total is too low. Find out why, and fix it.")
    assert api.token not in page.url

    await expect(page.get_by_label("Approval")).to_contain_text("sum(prices)")
    await audit(page, "approval")
    await expect(button(page, "Approve")).to_be_enabled()
    await button(page, "Approve").press("Enter")
    await expect(page.get_by_label("Prompt", exact=True)).to_be_focused()
    await expect(transcript(page).locator("strong")).to_have_text("skipped the first price")
    assert "sum(prices)" in (work / "total.py").read_text()

    await page.reload()
    await expect(transcript(page).locator("strong")).to_have_text("skipped the first price")
    reloaded.set()
    await expect(transcript(page).locator(".code .keyword")).to_have_text(["def", "return"])
    await page.locator(".timeline summary").click()
    steps = ["scripted/model", "read", "scripted/model", "Wait: Approval", "edit", "scripted/model"]
    await expect(page.get_by_role("rowheader")).to_have_text(steps)
    await expect(transcript(page).locator(".markdown p")).to_have_text(
        "The slice skipped the first price. total now sums them all:"
    )

    await send(page, "Is the same mistake anywhere else?")
    await expect(transcript(page)).to_contain_text("other slices")
    await send(page, "Then add a test for it.", "Follow up")
    await expect(page.get_by_label("Queue")).to_contain_text("Then add a test")
    await audit(page, "console")
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await button(page, "Copy").click()
    await expect(button(page, "Copied")).to_be_visible()
    assert (await page.evaluate("navigator.clipboard.readText()")).startswith(
        "def total(prices):\n  "
    )
    await button(page, "Interrupt").click()
    await expect(transcript(page)).to_contain_text("Interrupted")
    await expect(transcript(page)).to_contain_text("Added.")
    await expect(page.locator(".activity")).to_have_count(0)

    shown = await page.locator(".steps").all_text_contents()
    shown = [text.replace("Copied", "Copy") for text in shown]
    await page.reload()
    await expect(page.locator(".steps")).to_have_text(shown)
    assert len(prompts(api.model.requests[-1])) == 3


async def test_a_socket_that_breaks_in_a_reply_repeats_nothing_and_loses_nothing(console, browse):
    gates, sockets = [asyncio.Event() for _ in range(3)], []

    async def fail(request):
        request.emit(["Void."])
        await gates[0].wait()
        raise ModelError("network", "Cut.")

    async def go_on(request):
        request.emit(["One 🎭"])
        await gates[1].wait()
        request.emit([" two"])
        await gates[2].wait()
        return Reply(" three.", calls=[call("echo", text="a")])

    def relay(client):
        client.connect_to_server()
        sockets.append(client)

    api = await console(fail, go_on, "Finished.", tools=[echo])
    page, _ = await open_session(api, browse, "Go.")
    await page.route_web_socket("**/ws", relay)
    await page.reload()
    for gate, text in zip(gates, ("Void.", "One 🎭", "One 🎭 two"), strict=True):
        await expect(transcript(page).locator(".markdown")).to_have_text([text])
        await sockets[-1].close()
        gate.set()
    await expect(transcript(page).locator(".markdown")).to_have_text(
        ["One 🎭 two three.", "Finished."]
    )
    await expect(transcript(page).locator(".state")).to_have_text(["Done"])
    await expect(page.locator(".activity")).to_have_count(0)
    shown = await transcript(page).text_content()
    await page.reload()
    await expect(transcript(page)).to_have_text(shown)


HOSTILE = (
    '<img src="/x" onerror="alert(1)"><script>alert(2)</script> [a](javascript:alert(3)) '
    "![b](http://127.0.0.1:9/pixel.png) <iframe></iframe>"
)


async def test_text_from_users_models_and_tools_stays_text(console, browse):
    @tool(needs_approval=True)
    async def fetch(page: str) -> str:
        """Fetch a page."""
        raise ToolError(page)

    api = await console(
        Reply(HOSTILE, thinking=HOSTILE, calls=[call("fetch", page=HOSTILE)]),
        "Finished.",
        tools=[fetch],
        permission="ask",
    )
    page = await browse(api)
    await start_session(page, HOSTILE)
    await expect(page.get_by_label("Approval")).to_contain_text(HOSTILE)
    await button(page, "Approve").click()
    await expect(transcript(page)).to_contain_text("Finished.")
    await expect(transcript(page).locator("pre.output")).to_contain_text(HOSTILE)
    await expect(page.get_by_role("navigation")).to_contain_text("<img src=")
    made = "#app :is(script, iframe, [onerror], img:not(.brand img), [href^=javascript])"
    await expect(page.locator(made)).to_have_count(0)


async def test_a_question_a_steer_and_a_background_task_on_a_dark_phone(console, browse):
    steered = asyncio.Event()
    api = await console(
        call("ask_user", question="Which port?", options=["8000", "9000"]),
        Reply("Starting it.", hold=steered),
        call("exec_command", cmd="echo listening on $((9 * 1000)); sleep 60", yield_time_ms=50),
        default="It runs.",
        tools=[*coding_tools(), ask_user],
    )
    page = await browse(api, color_scheme="dark", **PHONE | {"viewport": SMALL})
    await start_session(page, "Start the server.")
    await button(page, "9000").click()
    await expect(transcript(page)).to_contain_text("Starting it.")
    assert "9000" in results(api.model.requests[-1])[0].text
    await send(page, "In the background.", "Steer")
    await expect(page.get_by_label("Queue")).to_contain_text("Steer")
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    state, cost = [await page.locator(part).bounding_box() for part in (".facts .state", ".usage")]
    assert state["x"] + state["width"] <= cost["x"]
    await audit(page, "phone")
    steered.set()

    await page.get_by_role("button", name="Tasks").first.click()
    tasks = page.get_by_role("region", name="Background tasks")
    await expect(tasks).to_contain_text("listening on 9000")
    await photograph(page, "tasks")
    await button(tasks, "Stop").click()
    await expect(tasks.locator(".state")).to_have_text("Stopped")


async def test_a_command_is_completed_and_leaves_the_composer_free(console, browse):
    summarised = asyncio.Event()
    api = await console(
        "Hello.",
        ModelError("auth", "No key for that."),
        Reply("A greeting.", hold=summarised),
        "Still here.",
        Reply(hold=never()),
    )
    page = await browse(api)
    await start_session(page, "Hi.")
    await expect(transcript(page)).to_contain_text("Hello.")

    await send(page, "/compact")
    await expect(transcript(page).locator(".error")).to_contain_text("No key for that.")
    await expect(page.get_by_label("Prompt", exact=True)).to_have_value("/compact")
    await page.get_by_label("Prompt", exact=True).fill("/co")
    await page.get_by_role("button", name="/compact").click()
    await expect(page.get_by_label("Prompt", exact=True)).to_have_value("/compact ")
    await page.keyboard.press("Enter")
    await send(page, "And now?", "Follow up")
    await expect(page.get_by_label("Queue")).to_contain_text("And now?")
    summarised.set()
    await expect(transcript(page)).to_contain_text("Compacted from")
    await expect(transcript(page)).to_contain_text("Still here.")

    await send(page, "/nope")
    await expect(page.get_by_role("alert")).to_contain_text("Unknown command")
    await expect(page.get_by_label("Prompt", exact=True)).to_have_value("/nope")

    await send(page, "/tmp is full")
    await expect(page.locator(".prompt").last).to_have_text("/tmp is full")
    for count in (1, 2):
        await send(page, "Again.", "Follow up")
        await expect(page.locator(".queue li")).to_have_count(count)


async def test_a_denial_after_a_restart_reaches_the_model_and_both_tabs(console, browse):
    options = {"tools": coding_tools(), "permission": "ask"}
    first = await console(call("write", file_path="a.txt", content="a"), **options)
    page = await browse(first)
    await start_session(page, "Write it.")
    async with page.expect_popup() as opened:
        await page.evaluate("void open(location.href)")
    other = await opened.value
    await other.get_by_label("Reason").fill("Call it b.txt.")
    await expect(button(other, "Approve")).to_be_disabled()  # which would drop the reason

    await first.server.close()
    await expect(other.get_by_role("status")).to_have_text("Reconnecting")
    second = await console("As you wish.", port=urlsplit(first.address).port, **options)
    await other.get_by_label("Reason").press("Enter")
    for tab in (page, other):
        await expect(transcript(tab)).to_contain_text("Denied")
        await expect(tab.get_by_label("Approval")).to_have_count(0)
        await expect(tab.locator(".prompt")).to_have_count(1)
    await expect(transcript(other)).to_contain_text("As you wish.")
    assert "Call it b.txt." in results(second.model.requests[-1])[0].text

    await button(other, "Session actions").click()
    await button(other, "Close").click()
    await expect(page.locator(".dock")).to_have_text("This session is closed.Open again")


async def test_the_approval_of_a_write_shows_the_lines_that_the_file_loses(console, browse, work):
    lines = [f"line {number}" for number in range(40)]
    (work / "notes").write_text("\n".join(lines))
    steps = call("read", file_path="notes"), call("write", file_path="notes", content="new")
    page = await browse(await console(*steps, "Finished.", tools=coding_tools(), permission="ask"))
    await start_session(page, "Go.")
    lost = "".join(f"- {line}\n" for line in lines)
    await expect(page.get_by_label("Approval").locator(".removed")).to_have_text(lost)
    await button(page, "Approve").click()
    await expect(transcript(page)).to_contain_text("Finished.")
    await expect(transcript(page).locator(".removed")).to_have_text(lost)


async def test_the_queue_counts_what_a_status_leaves_out(console, browse):
    def cut(message):
        frame = json.loads(message)
        for item in frame.get("items", ()):
            if item["type"] == "status":
                del item["status"]["queued_messages"][16:]
        return json.dumps(frame)

    def relay(client):
        client.connect_to_server().on_message(lambda message: client.send(cut(message)))

    api = await console(default=Reply("Working.", hold=never()))
    page, _ = await open_session(api, browse, "go")
    await page.route_web_socket("**/ws", relay)
    await page.reload()
    await expect(transcript(page)).to_contain_text("Working.")
    for number in range(20):
        await api.ok("POST", "sessions/s/prompts", text=f"later {number}")
    await expect(page.locator(".queue li").last).to_have_text("4 more")
    await expect(button(page, "Withdraw")).to_have_count(16)
    await api.ok("DELETE", "sessions/s/queue")
    await expect(page.locator(".queue li")).to_have_count(0)


async def test_results_schedules_and_deletions_from_elsewhere_are_shown(console, browse):
    locate = external_tool("locate", "Find it.", {"type": "object"})
    api = await console(call("locate"), "In Porto.", tools=[locate], agents=[Agent("support")])
    await api.ok("POST", "sessions", id="s", agent="support")
    page = await browse(api)
    await page.get_by_role("link", name="Untitled session").click()
    await api.ok("POST", "sessions/s/schedules", text="Look again", after=0.01)
    await expect(page.locator(".facts .state")).to_have_text("Awaits a result")
    await expect(page.get_by_label("Agent", exact=True)).to_have_value("support")
    await expect(transcript(page).locator(".prompt .tag")).to_have_text("Scheduled")
    await page.get_by_label("Result", exact=True).fill("Porto")
    await button(page, "Send result").click()
    await expect(transcript(page)).to_contain_text("In Porto.")
    assert results(api.model.requests[-1])[0].text == "Porto"
    await api.ok("DELETE", "sessions/s")
    await expect(page.locator("nav.sessions")).to_have_text("No sessions.")


async def test_always_shows_its_rule_and_asks_no_more(console, browse):
    steps = (call("exec_command", cmd=cmd) for cmd in ("echo a", "echo b", "echo c > f"))
    page = await browse(await console(*steps, "Done.", tools=coding_tools(), permission="ask"))
    await start_session(page, "Go.")
    await expect(page.get_by_label("Approval")).to_contain_text("exec_command(echo *)")
    await button(page, "Always").click()
    await expect(page.get_by_label("Approval")).to_contain_text("echo c > f")
    await expect(button(page, "Always")).to_have_count(0)
