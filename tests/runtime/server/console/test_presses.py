"""One press does one press's worth."""

from datetime import datetime, timedelta

import pytest
from playwright.async_api import expect

from callboard import ask_user, tool
from callboard.testing import Reply, call
from tests.support import echo, never
from tests.support.console import PHONE, button, open_session

pytestmark = pytest.mark.slow


async def middle_of(control):
    box = await control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def stop_the_clock(page):
    """However slow this machine is, the page sees no time pass between two presses."""
    await page.clock.pause_at(datetime.now() + timedelta(hours=1))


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
    device = PHONE if hand == "finger" else {}
    page, changes = await open_session(api, browse, *"abc", guarded=True, clock=True, **device)
    rows = page.locator("section.ask" if calls else ".queue li")
    await expect(rows).to_have_count(2)
    await stop_the_clock(page)
    await expect(button(page, name).first).to_be_enabled()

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

    await page.clock.run_for(900)
    await page.clock.resume()
    await button(page, name).click()
    await expect(rows).to_have_count(0)


async def test_a_double_tap_on_a_menu_does_not_press_what_is_under_it(console, browse):
    api = await console("Hello.")
    page, changes = await open_session(api, browse, "Hi.", clock=True, **PHONE)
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
