"""Steps for the console's tests. Set SCREENSHOTS to a folder to keep a picture of each page."""

import os

from playwright.async_api import expect

from tests.support import ROOT, missing

AXE = ROOT / ".venv/npm/node_modules/axe-core/axe.min.js"
PHONE = {"viewport": {"width": 390, "height": 780}, "is_mobile": True, "has_touch": True}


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


async def look_again(page):
    """A tab that comes into view asks the server at once, and need not wait for its next poll."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def photograph(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=f"{folder}/{name}.png")


async def audit(page, name):
    """In both themes, axe-core finds nothing serious, and nothing is wider than the screen."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate(AXE.read_text() if AXE.exists() else missing("axe-core"))
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        await photograph(page, f"{name}-{scheme}")
        only = {"runOnly": ["color-contrast"]} if scheme == "dark" else {}
        options = {"resultTypes": ["violations"], "preload": False, **only}
        found = await page.evaluate("async (o) => (await axe.run(o)).violations", options)
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert [(each["id"], each["nodes"][0]["html"]) for each in serious] == [], scheme
    wide = "(all) => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.className)"
    assert await page.locator("html, .scroll, .sessions").evaluate_all(wide) == []


async def open_session(api, browse, *texts, **options):
    """Shows the session "s". Also returns the list of what the page asks the server to change."""
    await api.ok("POST", "sessions", id="s")
    for text in texts:
        await api.ok("POST", "sessions/s/prompts", text=text)
    page, changes = await browse(api, **options), []
    await expect(page.get_by_role("status", include_hidden=True)).to_have_text("Connected")
    await page.goto(f"{api.address}/#/sessions/s")
    page.on("request", lambda r: r.method != "GET" and changes.append(r.url.partition("/s/")[2]))
    return page, changes
