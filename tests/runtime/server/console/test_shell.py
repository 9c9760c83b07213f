import pytest
from playwright.async_api import expect

from tests.support.console import button, open_session, photograph, send, start_session, transcript

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("failure", ["refused", "unanswered"])
async def test_a_second_start_uses_the_new_folder_and_model_and_leaves_no_empty_session(
    server, console, browse, work, failure
):
    server.script("From the other model.")
    (work / "other").mkdir()
    api = await console("From the first model.")
    page = await browse(api)
    await page.get_by_label("First prompt").fill("/nope" if failure == "refused" else "Hi.")
    if failure == "unanswered":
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


async def test_a_start_whose_answer_was_lost_keeps_its_session_and_runs_once(console, browse):
    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    api = await console("Hello.")
    page = await browse(api)
    await page.route("**/prompts", lose_the_answer, times=1)
    await page.get_by_label("First prompt").fill("Hi.")
    await button(page, "Start session").click()
    await expect(page.get_by_role("alert")).to_contain_text("did not answer")
    await button(page, "Start session").click()
    await expect(transcript(page)).to_have_text("Hi.Hello.")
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


async def test_only_an_empty_page_ends_the_list_of_sessions(console, browse):
    async def shorten(route):
        reply = await (await route.fetch()).json()
        await route.fulfill(json=reply | {"data": reply["data"][:30]})

    api = await console(durability="os")
    for _ in range(110):
        await api.ok("POST", "sessions")
    page = await browse(api)
    await expect(page.get_by_role("status")).to_have_text("Connected")
    await page.route("**/sessions?*", shorten)
    await page.reload()
    rows = page.get_by_role("navigation").get_by_role("link")
    await expect(rows).to_have_count(100)
    await button(page, "Show more").click()
    await expect(rows).to_have_count(110)
    await expect(button(page, "Show more")).to_have_count(0)
