import pytest
from attrs import evolve
from playwright.async_api import expect

from callboard.server import CONSOLE_DIR, start_server
from tests.support import picture
from tests.support.console import (
    audit,
    button,
    look_again,
    open_session,
    send,
    start_session,
    transcript,
)

pytestmark = pytest.mark.slow


async def test_signing_in_the_model_picker_and_the_host_page(server, console, browse):
    server.script("From the other model.")
    api = await console("Hello.")
    api.model.info = evolve(api.model.info, context_window=50_000)
    page = await browse(api, "token=wrong")
    await expect(page.locator("form")).to_contain_text("The server refused that token.")
    await audit(page, "sign-in")
    await page.get_by_label("Token").fill(api.token)
    await button(page, "Sign in").click()
    await start_session(page, "Hi.")
    await expect(page.get_by_role("navigation")).to_contain_text("Idle")

    gauge = page.get_by_role("meter")
    await expect(gauge).to_have_attribute("max", "50000")
    await page.get_by_label("Model").select_option("messages/m")
    await expect(transcript(page)).to_contain_text("Model: messages/m")
    await expect(gauge).to_have_attribute("max", "128000")
    await send(page, "Who is there?")
    await expect(transcript(page)).to_contain_text("From the other model.")

    await api.ok("POST", "sessions", id="failing")
    await api.ok("POST", "sessions/failing/prompts", text="The script has run out.")
    await page.get_by_role("link", name="Host").click()
    await expect(page.locator(".totals")).to_contain_text("Turns ended3")
    await expect(page.locator(".totals")).to_contain_text("Turns failed1Requests failed1")
    await expect(page.locator(".charts svg")).to_have_count(4)
    await audit(page, "host")


async def test_the_start_page_says_what_the_server_lacks_and_keeps_a_draft(
    server, host, home, browse
):
    good = (models := home / "models.json").read_text()
    models.write_text('{"providers": {')
    async with await start_server(await host(), web_assets_dir=CONSOLE_DIR) as running:
        page = await browse(running, clock=True)
        await expect(page.locator("main")).to_contain_text(str(models))
        models.unlink()
        await page.reload()
        await expect(page.locator("main")).to_contain_text("The server has no model yet.")
        await expect(button(page, "Start session")).to_be_disabled()
        await audit(page, "start")
        models.write_text(good)
        await look_again(page)
        await expect(button(page, "Start session")).to_be_enabled()

        await page.get_by_label("First prompt").fill(" ")
        await page.keyboard.press("Enter")
        await page.get_by_label("First prompt").fill("Half a thought")
        await page.get_by_label("Model").select_option("messages/m")
        await page.goto(f"{running.address}/no/such/page")
        await expect(page.locator("main")).to_contain_text("There is no such page")
        await page.go_back()
        await expect(page.get_by_label("First prompt")).to_have_value("Half a thought")
        await expect(page.get_by_label("Model")).to_have_value("messages/m")
        await expect(page.get_by_role("navigation")).to_contain_text("No sessions.")

        await page.goto(f"{running.address}/sessions/abc")
        await expect(page.locator("main")).to_contain_text("There is no such session")

        await page.route("**/sessions?limit=0", lambda route: route.abort())
        await page.goto(f"{running.address}/#token=old")  # which the server cannot yet refuse
        await expect(page.locator("main")).to_contain_text("The server did not answer.")
        await page.unroute_all()
        await page.clock.fast_forward(2000)
        await expect(page.get_by_role("status")).to_have_text("Connected")
    await expect(page.get_by_text("The server is not answering.")).to_be_visible()
    await audit(page, "away")


@pytest.mark.parametrize("failure", ["refused", "unanswered"])
async def test_a_second_start_uses_the_new_folder_and_model_and_leaves_no_empty_session(
    server, console, browse, work, failure
):
    server.script("From the other model.")
    (work / "other").mkdir()
    api = await console("From the first model.")
    page = await browse(api)
    await page.get_by_label("First prompt").fill("Hello.")
    if failure == "refused":
        refusal = {"code": 429, "msg": "The queue is full."}
        await page.route("**/prompts", lambda route: route.fulfill(status=429, json=refusal))
    else:
        await page.route("**/sessions/web_*{,/*}", lambda route: route.abort())
    await button(page, "Start session").click()
    await expect(page.get_by_role("alert")).not_to_be_empty()
    await page.unroute_all()
    if failure == "refused":
        assert await api.ok("GET", "sessions") == []

    await page.get_by_label("First prompt").fill("Hi.")
    await page.get_by_label("Folder").fill("other")
    await page.get_by_label("Model").select_option("chat/m")
    await button(page, "Start session").click()
    await expect(transcript(page)).to_contain_text("From the other model.")
    assert [info["work_dir"] for info in await api.ok("GET", "sessions")] == [str(work / "other")]
    await expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(1)


async def test_a_start_with_only_a_picture_and_a_lost_answer_runs_once(console, browse):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    api = await console("Hello.")
    page = await browse(api)
    await page.route("**/prompts", lose_the_answer, times=1)
    chosen = {"name": "a.png", "mimeType": "image/png", "buffer": picture((30, 20))}
    await page.locator("input[type=file]").set_input_files(chosen)
    await button(page, "Start session").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not answer")
    await button(page, "Start session").click()
    await expect(page.locator(".prompt, .markdown")).to_have_text(["Attached: a.png", "Hello."])
    await expect(page.get_by_alt_text("Picture 1")).to_have_js_property("naturalWidth", 30)
    assert (len(await api.ok("GET", "sessions")), len(api.model.requests)) == (1, 1)


async def test_tabs_sign_out_and_in_together_and_a_wrong_link_signs_none_out(console, browse):
    api = await console("Hello.")
    page, _ = await open_session(api, browse, "Hi.")
    async with page.expect_popup() as opened:
        await page.evaluate("void open(location.href)")
    other = await opened.value
    await expect(transcript(other)).to_contain_text("Hello.")
    async with other.expect_websocket() as connected:
        await other.reload()
    socket = await connected.value
    await expect(transcript(other)).to_contain_text("Hello.")

    async with socket.expect_event("close"):
        await button(page, "Sign out").click()
    await expect(other.get_by_label("Token")).to_be_visible()
    await expect(other).to_have_title("Callboard")

    await page.get_by_label("Token").fill(api.token)
    await button(page, "Sign in").click()
    await expect(transcript(other)).to_contain_text("Hello.")

    await page.goto(f"{api.address}/#token=wrong")
    await expect(page.get_by_role("alert")).to_contain_text("The server refused that token.")
    for tab in (page, other):
        await expect(tab.get_by_role("status")).to_have_text("Connected")
