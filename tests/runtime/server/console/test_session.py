import asyncio
import json
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from callboard import Agent, ToolError, Usage, ask_user, coding_tools, external_tool, tool
from callboard.model import ModelError, TextDelta
from callboard.testing import Reply, call
from tests.support import cut_log_after, echo, log_of, never, prompts, results
from tests.support.console import (
    PHONE,
    button,
    open_session,
    photograph,
    send,
    start_session,
    transcript,
)

pytestmark = pytest.mark.slow


async def test_prompt_approve_reload_in_mid_stream_and_interrupt(console, browse, work):
    (work / "total.py").write_text("def total(prices):\n    return sum(prices[1:])\n")
    reloaded = asyncio.Event()

    async def explain(request):
        request.emit([TextDelta(text="The slice **skipped the first price**. ")])
        await reloaded.wait()
        return Reply(
            "`total` now sums them all:\n\n| Prices | Before | After |\n|---|--:|--:|\n"
            "| 3, 4 | 4 | 7 |\n| 5 | 0 | 5 |",
            usage=Usage(input_tokens=5200, output_tokens=90),
        )

    fix = call("edit", file_path="total.py", old_string="sum(prices[1:])", new_string="sum(prices)")
    api = await console(
        call("read", file_path="total.py"),
        fix,
        explain,
        Reply("I will look for other slices like it.", hold=never()),
        "Added.",
        tools=coding_tools(),
        permission="ask",
    )
    page = await browse(api)
    await start_session(page, "The basket's total is too low. Find out why, and fix it.")
    assert api.token not in page.url

    await expect(page.get_by_label("Approval")).to_contain_text("sum(prices)")
    await photograph(page, "approval")
    await button(page, "Approve").click()
    await expect(transcript(page).locator("strong")).to_have_text("skipped the first price")
    assert "sum(prices)" in (work / "total.py").read_text()

    await page.reload()
    await expect(transcript(page).locator("strong")).to_have_text("skipped the first price")
    reloaded.set()
    await expect(transcript(page).get_by_role("cell")).to_have_count(6)
    await expect(transcript(page).locator(".markdown p")).to_have_text(
        "The slice skipped the first price. total now sums them all:"
    )

    await send(page, "Is the same mistake anywhere else?")
    await expect(transcript(page)).to_contain_text("other slices")
    await send(page, "Then add a test for it.", "Follow up")
    await expect(page.get_by_label("Queue")).to_contain_text("Then add a test")
    await photograph(page, "console")
    await button(page, "Interrupt").click()
    await expect(transcript(page)).to_contain_text("Interrupted")
    await expect(transcript(page)).to_contain_text("Added.")

    shown = await transcript(page).text_content()
    await page.reload()
    await expect(transcript(page)).to_have_text(shown)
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
    page = await browse(api, color_scheme="dark", **PHONE)
    await start_session(page, "Start the server.")
    await button(page, "9000").click()
    await expect(transcript(page)).to_contain_text("Starting it.")
    assert "9000" in results(api.model.requests[-1])[0].text
    await send(page, "In the background.", "Steer")
    await expect(page.get_by_label("Queue")).to_contain_text("Steer")
    await photograph(page, "phone")
    assert await page.evaluate("document.documentElement.scrollWidth") == 390
    steered.set()

    await page.get_by_role("button", name="Tasks").first.click()
    tasks = page.get_by_role("region", name="Background tasks")
    await expect(tasks).to_contain_text("listening on 9000")
    await photograph(page, "tasks")
    await button(tasks, "Stop").click()
    await expect(tasks.locator(".state")).not_to_have_text("running")


async def test_a_command_is_completed_and_leaves_the_composer_free(console, browse):
    summarised = asyncio.Event()
    api = await console("Hello.", Reply("A greeting.", hold=summarised), "Still here.")
    page = await browse(api)
    await start_session(page, "Hi.")
    await expect(transcript(page)).to_contain_text("Hello.")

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


async def middle_of(control):
    box = await control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def stop_the_clock(page):
    """However slow this machine is, the page sees no time pass between two presses."""
    await page.clock.install(time=0)
    await page.clock.pause_at(3600)


async def settled(page):
    """A request that follows any which the page has already made."""
    async with page.expect_request("**/healthz"):
        await page.evaluate("void fetch('api/v1/healthz')")


@pytest.mark.parametrize(
    ("name", "hand"),
    [
        *((name, "mouse") for name in ("Approve", "Deny", "Sure", "Withdraw", "Interrupt")),
        ("Approve", "finger"),
        ("Approve", "slow mouse"),
    ],
)
async def test_a_second_press_does_not_reach_what_took_the_place_of_the_first(
    console, browse, name, hand
):
    asking = [call("ask_user", question=f"Step {n}?", options=["Sure"]) for n in "12"]
    gated = [call("echo", text=n) for n in "12"]
    calls = {"Approve": gated, "Deny": gated, "Sure": asking}.get(name)
    api = await console(
        Reply(calls=calls) if calls else Reply("Working.", hold=never()),
        default=Reply("Working on.", hold=never()),
        tools=[tool(echo, needs_approval=True), ask_user],
        permission="ask",
    )
    page, changes = await open_session(api, browse, *"abc", **(PHONE if hand == "finger" else {}))
    rows = page.locator("section.ask" if calls else ".queue li")
    await expect(rows).to_have_count(2)
    await expect(button(page, name).first).to_be_enabled()
    await stop_the_clock(page)

    async def press(count):
        x, y = await middle_of(button(page, name).first)
        if hand == "finger":
            await page.touchscreen.tap(x, y)
        else:
            await page.mouse.move(x, y)
            await page.mouse.down(click_count=count if hand == "slow mouse" else 1)
            await page.mouse.up(click_count=count if hand == "slow mouse" else 1)

    async with page.expect_response(lambda response: response.request.method == "POST"):
        await press(1)
    await expect(rows).to_have_count(1)
    await expect(button(page, name)).not_to_have_attribute("disabled", "")
    if hand == "slow mouse":  # the system's double click may be longer than the page's pause
        await page.clock.run_for(900)
    await press(2)
    await settled(page)
    assert len(changes) == 1

    await page.clock.resume()
    await button(page, name).click()
    await expect(rows).to_have_count(0)


async def test_a_double_tap_on_a_menu_does_not_press_what_is_under_it(console, browse):
    api = await console("Hello.")
    page, changes = await open_session(api, browse, "Hi.", **PHONE)
    await button(page, "Session actions").click()
    x, y = await middle_of(button(page, "Fork"))
    await page.evaluate("() => { window.clicks = 0; document.body.onclick = () => void clicks++ }")
    await stop_the_clock(page)
    await page.touchscreen.tap(x, y)
    await page.wait_for_url(lambda url: not url.endswith("/s"))
    await page.touchscreen.tap(x + 3, y - 3)
    await settled(page)
    assert (changes, await page.evaluate("clicks")) == (["fork"], 1)


async def test_a_held_enter_is_one_press(console, browse):
    api = await console(default=Reply("Working.", hold=never()))
    page, changes = await open_session(api, browse, *"abc")
    await button(page, "Interrupt").focus()
    async with page.expect_response("**/interrupt"):
        await page.keyboard.down("Enter")
    await expect(page.locator(".queue li")).to_have_count(1)
    await expect(button(page, "Interrupt")).to_be_enabled()
    await button(page, "Interrupt").focus()
    await page.keyboard.down("Enter")
    await page.keyboard.up("Enter")

    await page.get_by_label("Prompt", exact=True).fill("/co")
    await page.get_by_role("button", name="/compact").focus()
    for _ in range(3):
        await page.keyboard.down("Enter")
    await settled(page)
    assert changes == ["interrupt"]
    await expect(page.get_by_label("Prompt", exact=True)).to_have_value("/compact ")


async def test_the_approval_of_a_write_shows_the_lines_that_the_file_loses(console, browse, work):
    lines = [f"line {number}" for number in range(40)]
    (work / "notes").write_text("\n".join(lines))
    steps = call("read", file_path="notes"), call("write", file_path="notes", content="new")
    page = await browse(await console(*steps, "Finished.", tools=coding_tools(), permission="ask"))
    await start_session(page, "Go.")
    await expect(page.get_by_label("Approval").locator(".removed")).to_contain_text(lines)
    await button(page, "Approve").click()
    await expect(transcript(page)).to_contain_text("Finished.")
    await expect(transcript(page).locator(".removed")).to_have_count(40)


SHOW_APPROVAL = """async (approval) => {
  const { element, update } = (await import("./asks.js")).asks();
  update({ pending_approvals: [approval], pending_questions: [] });
  document.getElementById("app").replaceChildren(element);
}"""


async def test_a_write_is_shown_against_the_text_that_it_replaces(console, browse):
    page = await browse(await console())
    await expect(page.get_by_role("status")).to_have_text("Connected")

    async def changes(old, new, end="\n"):
        given = {} if old is None else {"replaces": "".join(line + end for line in old)}
        arguments = {"file_path": "f", "content": "\n".join(new)}
        approval = {"tool_use_id": "a", "tool_name": "write", "input": arguments, **given}
        await page.evaluate(SHOW_APPROVAL, approval)
        lines = [await page.locator(kind).all_text_contents() for kind in (".removed", ".added")]
        return [[line[2:-1] for line in found] for found in lines]

    long = [f"line {n}" for n in range(20_000)]
    assert await changes(None, ["new"]) == [[], ["new"]]
    assert await changes(long[:40], ["new"]) == [long[:40], ["new"]]
    await expect(page.get_by_label("Approval")).to_contain_text("40 removed, 1 added")
    assert await changes(long[:40], []) == [long[:40], []]
    assert await changes(["\ufeffa", "b"], ["a"], end="\r\n") == [["b"], []]
    assert await changes([*"abcde"], [*"xbcyez"]) == [[*"ad"], [*"xyz"]]

    # A few losses in a large file are not buried among the lines that stay.
    kept = [line for n, line in enumerate(long) if n % 5000 != 7]
    assert await changes(long, [*kept, "new"]) == [long[7::5000], ["new"]]
    assert await page.locator(".diff span").count() < 50
    await photograph(page, "diff")

    assert await changes(long[:3000], long[3000:6000]) == [long[:3000], long[3000:6000]]
    for line in (page.locator(".removed").first, page.locator(".removed").last):
        await line.scroll_into_view_if_needed()
        await expect(line).to_be_in_viewport()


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


async def test_an_unfinished_session_is_only_read_until_it_is_continued(
    console, browse, scripted, home
):
    session, _ = await scripted("Lost.")
    await session.run("Where is it?")
    await session.close()
    cut_log_after(log_of(home), "message.append")
    before = log_of(home).read_bytes()
    api = await console("In Porto.")
    page = await browse(api)
    await page.get_by_role("link", name="Where is it?").click()
    await expect(page.locator(".facts .state")).to_have_text("Unfinished")
    assert log_of(home).read_bytes() == before
    await button(page, "Continue").click()
    await expect(transcript(page)).to_contain_text("In Porto.")
    await expect(page.get_by_label("Halted")).to_have_count(0)


async def test_results_schedules_and_deletions_from_elsewhere_are_shown(console, browse):
    locate = external_tool("locate", "Find it.", {"type": "object"})
    api = await console(call("locate"), "In Porto.", tools=[locate], agents=[Agent("support")])
    await api.ok("POST", "sessions", id="s", agent="support")
    page = await browse(api)
    await page.get_by_role("link", name="Untitled session").click()
    await api.ok("POST", "sessions/s/schedules", text="Look again", after=0.01)
    await expect(page.locator(".facts")).to_contain_text("Awaits a resultsupport")
    await expect(transcript(page).locator(".prompt .tag")).to_have_text("Scheduled")
    (pending,) = (await api.ok("GET", "sessions/s"))["pending_calls"]
    await api.ok("POST", f"sessions/s/calls/{pending['tool_use_id']}", output="Porto")
    await expect(transcript(page)).to_contain_text("In Porto.")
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
