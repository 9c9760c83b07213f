"""The list, the inbox and the usage page, on a host with many sessions."""

import asyncio
import re
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.async_api import expect

from callboard.server import CONSOLE_DIR, Grant, create_app, start_server
from tests.support import fleet
from tests.support.console import PHONE, audit, button, look_again, transcript

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>"


def rows(page):
    return page.get_by_role("navigation").get_by_role("listitem")


def card(page, text):
    return page.get_by_role("article").filter(has_text=text)


async def test_the_inbox_has_every_wait_after_a_restart_and_answers_it(host, browse):
    before = await host(**fleet.options())
    texts = ("Delegate Refund 7", f"Ask {HOSTILE}", "Weigh 8", "Break it")
    for name, text in zip(("refund", "ask", "weigh", "broken"), texts, strict=True):
        await fleet.begin(before, name, text, tenant=HOSTILE)
    await fleet.quarantine(before, await fleet.begin(before, "deadly", "Export it all"))
    await before.close()

    harness = await host(**fleet.options(), recovery="off")  # so only the console could load one
    async with await start_server(harness, web_assets_dir=CONSOLE_DIR) as server:
        page = await browse(server)
        await page.get_by_role("link", name="Inbox 2 stopped 3 waiting").click()
        await expect(page.get_by_role("article")).to_have_count(3)
        await expect(card(page, "Ask").get_by_role("heading")).to_have_text(HOSTILE)
        await expect(page.locator(".tiles")).to_contain_text("Waiting3Failed1Quarantined1")
        await expect(page.get_by_role("region", name="Failed")).to_contain_text("refused it.")
        assert (await harness.stats()).open_sessions == 0
        await audit(page, "inbox")

        await page.get_by_label("Result", exact=True).fill("2 kg")
        await button(page, "Approve").press("Enter")
        await expect(page.locator("article a:focus")).to_have_text(re.compile("Ask|Weigh"))
        await button(page, "Yes").click()
        await expect(page.get_by_role("article")).to_have_count(1)
        await button(page, "Send result").click()
        await expect(page.get_by_text("Nothing waits for you")).to_be_visible()
        await button(page, "Release").click()
        await button(page, "Retry").click()
        await expect(page.locator(".tiles")).to_contain_text("Waiting0Failed1Quarantined0")
        [child] = await harness.list_sessions(parent="refund")
        for name, output in ((child.id, "Refunded."), ("ask", "Yes"), ("weigh", "2 kg")):
            logged = await harness.read_history(name)
            assert [e.payload.output for e in logged if e.type == "tool.completed"] == [output]
        async with (await harness.resume_session("broken")).subscribe(after=0) as events:
            await anext(e async for e in events if getattr(e.payload, "source", "") == "retry")

        await fleet.begin(await host(**fleet.options()), "late", "Refund 9")  # on another host
        await look_again(page)
        await expect(card(page, "Refund 9")).to_contain_text("Allow refund?")


async def test_the_list_searches_all_follows_another_replica_and_works_by_keyboard(
    host, url, browse
):
    async def shorten(route):
        """As a page that has reached its size does. Only an empty one is the end."""
        reply = await (await route.fetch()).json()
        await route.fulfill(json=reply | {"data": reply["data"][:60]})

    other = await host(**fleet.options(), store=url)
    old = await fleet.begin(other, "old", "Find the needle", "billing")
    await asyncio.gather(*(other.create_session(metadata={"bulk": 1}) for _ in range(105)))
    source = await fleet.begin(other, "source", "Delegate Look & Delegate Dig")
    harness = await host(**fleet.options(), store=url)
    async with await start_server(harness, web_assets_dir=CONSOLE_DIR) as server:
        page = await browse(server)
        await page.route("**/sessions?children=false&limit=101", shorten)
        await page.get_by_label("Search sessions").fill("need")
        await expect(rows(page)).to_contain_text(["Find the needle"])
        await page.get_by_label("Search sessions").fill("")
        await expect(rows(page)).to_have_count(100)
        await page.unroute_all(behavior="ignoreErrors")

        await page.get_by_role("link", name="Skip to content").press("Enter")
        await expect(page.locator("main")).to_be_focused()
        await page.get_by_label("Filter by agent").press("Tab")
        await page.keyboard.press("ArrowRight")
        await expect(rows(page)).to_have_count(102)
        await (
            rows(page).filter(has_text="Delegate Dig").last.get_by_role("link").press("ArrowRight")
        )
        await expect(page.locator('li[aria-level="3"]')).to_contain_text("Dig")
        for key in ("ArrowDown", "ArrowLeft", "Home", "ArrowLeft"):
            await page.keyboard.press(key)
        await expect(rows(page)).to_have_count(100)
        for _ in range(3):  # past Show more and the theme
            await page.keyboard.press("Tab")
        await expect(button(page, "Sign out")).to_be_focused()

        await button(page, "Show more").click()
        await expect(rows(page)).to_have_count(107)
        await expect(button(page, "Show more")).to_have_count(0)
        await source.fork()
        await old.set_name("Renamed")
        await old.prompt("Refund 9")
        await expect(rows(page).first).to_contain_text("Fork")  # found by polling
        await expect(rows(page).nth(107)).to_have_text("RenamednowWaitingbilling")
        await other.delete_sessions(metadata={"bulk": 1})
        await look_again(page)
        await expect(rows(page)).to_have_count(3)
        await page.get_by_label("Filter by agent").select_option("support")
        await expect(rows(page)).to_have_count(2)
        await page.get_by_label("Filter by state").select_option(label="Waiting (1)")
        await expect(page.get_by_role("navigation")).to_contain_text("No session matches.")


async def test_a_tenant_on_a_phone_under_a_prefix_sees_only_its_own(host, browse):
    async def authorize(access):
        tenant = access.headers.get("authorization", "").removeprefix("Bearer ")
        return bool(tenant) and Grant(metadata={"tenant": tenant}, agents=["billing"])

    harness = await host(**fleet.options())
    await fleet.begin(harness, "ours", "Delegate Refund 1", tenant="north", team=HOSTILE)
    await fleet.begin(harness, "theirs", "Refund 2", tenant="south", secret=1)
    service = FastAPI()
    service.mount("/agents", create_app(harness, authorize=authorize, web_assets_dir=CONSOLE_DIR))
    listening = socket.create_server(("127.0.0.1", 0))
    address = f"http://127.0.0.1:{listening.getsockname()[1]}/agents"
    server = uvicorn.Server(uvicorn.Config(service, log_config=None, ws="websockets-sansio"))
    serving = asyncio.create_task(server.serve([listening]))
    try:
        small = PHONE | {"viewport": {"width": 360, "height": 640}}
        page = await browse(SimpleNamespace(address=address, token="north"), **small)
        await button(page, "Subagents").click()
        await expect(rows(page)).to_contain_text(["Delegate Refund 1", "Refund 1"])
        await expect(page.get_by_role("link", name="Host")).to_have_count(0)
        await audit(page, "phone-list")

        await page.get_by_role("link", name="Inbox 1 waiting").click()
        await expect(page.get_by_role("article")).to_contain_text("Delegate Refund 1")
        await audit(page, "phone-inbox")

        await page.goto(f"{address}/usage")
        await expect(page.get_by_role("table", name="By tenant")).to_contain_text("north2K200$0.50")
        await expect(page.get_by_label("Group by").locator("option")).to_have_text(
            ["team", "tenant"]
        )
        await page.get_by_label("Group by").select_option("team")
        await expect(page.get_by_role("table", name="By team")).to_contain_text(HOSTILE)
        await audit(page, "phone-usage")

        await page.goto(f"{address}/#/new")
        agent = page.locator("main").get_by_label("Agent")
        await expect(agent.locator("option")).to_have_text(["Default", "billing"])
        await agent.select_option("billing")
        await page.get_by_label("First prompt").fill("Hello.")
        await button(page, "Start session").click()
        await expect(transcript(page)).to_contain_text("Done.")
        [started] = await harness.list_sessions(agent="billing")
        await page.goto(f"{address}/sessions/{started.id}")
        await expect(transcript(page)).to_contain_text("Done.")
        await page.close()
    finally:
        server.should_exit = True
        await serving
