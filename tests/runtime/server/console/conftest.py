import shutil
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from callboard.server import CONSOLE_DIR
from tests.support import missing

expect.set_options(timeout=20_000)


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
