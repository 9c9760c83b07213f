"""The console, in a real Chromium. Set SCREENSHOTS to a folder to keep a picture of each page."""

import asyncio
import os
import shutil
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from callboard import Usage, ask_user, coding_tools, tool
from callboard.model import TextDelta
from callboard.server import CONSOLE_DIR
from callboard.testing import Reply, call
from tests.support import missing, never, prompts, results

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


@pytest.fixture
async def browse():
    """Opens a page. A script error, or a request to another server, fails the test."""
    program = shutil.which("chromium") or missing("Chromium")
    problems = []
    async with async_playwright() as playwright, AsyncExitStack() as stack:
        browser = await playwright.chromium.launch(executable_path=program)
        stack.push_async_callback(browser.close)

        async def open_page(api, fragment=None, **options):
            page = await browser.new_page(**{"viewport": {"width": 1280, "height": 860}, **options})
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on("request", lambda r: r.url.startswith(api.address) or problems.append(r.url))
            await page.goto(f"{api.address}/#{fragment or f'token={api.token}'}")
            return page

        yield open_page
    assert problems == []


@pytest.fixture
def console(serve):
    return lambda *steps, port=0, **options: serve(
        *steps, server={"web_assets_dir": CONSOLE_DIR, "port": port}, **options
    )


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def transcript(page):
    return page.get_by_role("log")


async def start_session(page, text):
    await page.get_by_role("link", name="New session").click()
    await expect(page.locator(".at-list")).to_have_count(0)  # the page has been drawn afresh
    await page.get_by_label("First prompt").fill(text)
    await button(page, "Start session").click()
    await expect(transcript(page)).to_contain_text(text)


async def send(page, text, how="Send"):
    await page.get_by_label("Prompt", exact=True).fill(text)
    await button(page, how).click()


async def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=f"{folder}/{name}.png")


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


HOSTILE = (
    '<img src="/x" onerror="alert(1)"><script>alert(2)</script> [a](javascript:alert(3)) '
    "![b](http://127.0.0.1:9/pixel.png) <iframe></iframe>"
)


async def test_text_from_users_models_and_tools_stays_text(console, browse):
    @tool(needs_approval=True)
    async def fetch(page: str) -> str:
        """Fetch a page."""
        raise ValueError(page)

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


async def test_signing_in_the_model_picker_and_the_host_page(server, console, browse):
    server.script("From the other model.")
    api = await console("Hello.")
    page = await browse(api, "token=wrong")
    await expect(page.locator("form")).to_contain_text("The server refused that token.")
    await page.get_by_label("Token").fill(api.token)
    await button(page, "Sign in").click()
    await start_session(page, "Hi.")
    await expect(page.get_by_role("navigation")).to_contain_text("Idle")

    await page.get_by_label("Model").select_option("messages/m")
    await expect(transcript(page)).to_contain_text("Model: messages/m")
    await send(page, "Who is there?")
    await expect(transcript(page)).to_contain_text("From the other model.")

    await button(page, "Session actions").click()
    await button(page, "Fork").click()
    await expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(2)

    await page.get_by_role("link", name="Host").click()
    await expect(page.locator(".totals")).to_contain_text("Turns ended2")
    await expect(page.locator(".charts svg")).to_have_count(4)
    await photograph(page, "host")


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
