"""How long the console takes to open a session of 50 turns, and one of 5,000.

Each figure is the median of five, in milliseconds. "Turns" is until the last turns have come, and
"status" until the session is subscribed to and its status has come too. The server's share is
measured with a bare WebSocket, and the whole in Chromium, from the click to the drawn page.
"""

import asyncio
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from playwright.async_api import Page, async_playwright

from callboard import Harness
from callboard.server import CONSOLE_DIR, start_server
from callboard.testing import ScriptedModel, call
from tests.support import echo
from tests.support.api import Api
from tests.support.long_logs import repeat_turn

SIZES = (50, 5_000)
REPLY = "Answer NUMBER is **here**:\n\n- one\n- two\n\n```python\nprint(NUMBER)\n```"
OPEN = """async (id) => {
  const until = async (selector) => {
    while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
    return performance.now();
  };
  const start = performance.now();
  location.hash = `#/sessions/${id}`;
  return [await until(".prompt") - start, await until(".usage b") - start];
}"""


async def on_the_server(api: Api, key: str) -> list[float]:
    async with api.socket() as ws:
        start = time.perf_counter()
        turns = await ws.ask("turns", session_id=key)
        shown = time.perf_counter()
        await ws.ask("subscribe", session_id=key, after=turns["data"]["until"], display=True)
        await api.ok("GET", f"sessions/{key}")
        return [(shown - start) * 1000, (time.perf_counter() - start) * 1000]


async def in_the_browser(page: Page, key: str) -> list[float]:
    times: list[float] = await page.evaluate(OPEN, key)
    await page.evaluate("location.hash = '#/new'")
    await page.locator(".prompt").first.wait_for(state="detached")
    return times


async def measure(home: Path) -> None:
    model = ScriptedModel(*[call("echo", text="a"), REPLY] * len(SIZES))
    async with Harness(home_dir=home, model=model, tools=[echo], auto_name=False) as harness:
        for size in SIZES:
            session = await harness.create_session(id=f"s{size}")
            await session.run("Question NUMBER.")
            await session.close()
            repeat_turn(home / f"sessions/s{size}/log.jsonl", size)
        async with (
            await start_server(harness, web_assets_dir=CONSOLE_DIR, port=0) as server,
            aiohttp.ClientSession() as http,
            async_playwright() as playwright,
        ):
            api = Api(http, server.address, server.token)
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = await browser.new_page()
            await page.goto(f"{api.address}/#token={api.token}")
            await page.get_by_role("link", name="Question 1.").first.wait_for()
            print("| Turns | Session | Server: turns | status | Browser: turns | status |")
            print("|---|---|---|---|---|---|")
            for size in SIZES:
                for state in ("stored", "loaded"):
                    runs = [await one_run(api, page, f"s{size}", state) for _ in range(5)]
                    medians = (f"{statistics.median(each):.0f}" for each in zip(*runs, strict=True))
                    print(f"| {size:,} | {state} | {' | '.join(medians)} |")
            await browser.close()


async def one_run(api: Api, page: Page, key: str, state: str) -> list[float]:
    path = f"sessions/{key}/{'close' if state == 'stored' else 'resume'}"
    await api.ok("POST", path)
    times = await on_the_server(api, key)
    await api.ok("POST", path)
    return times + await in_the_browser(page, key)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder)))
