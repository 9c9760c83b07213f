import os
import shutil
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from callboard.server import CONSOLE_DIR
from tests.support import missing

expect.set_options(timeout=30_000)

# Chromium would load two pages for the address bar of each window. This list of features
# replaces Playwright's, so it repeats those that bear on input and navigation.
UNWANTED = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PaintHolding,RenderDocument,HttpsUpgrades"
FLAGS = ["--disable-gpu", f"--disable-features={UNWANTED},MediaRouter,OptimizationHints,Translate"]
DESKTOP = {"viewport": {"width": 1280, "height": 860}, "reduced_motion": "reduce"}
# A toast and the word "Copied" stay, so that a busy machine cannot miss them.
LASTING_NOTES = """{
  const later = setTimeout;
  window.setTimeout = (run, ms) => /note.remove|"Copy"/.test(run) ? 0 : later(run, ms);
}"""
# Buttons that have just moved drop a press, which a test cannot foresee. See test_presses.py.
NO_PRESS_GUARD = """{
  const set = Element.prototype.setAttribute;
  Element.prototype.setAttribute = function (name, value) {
    if (name !== "aria-disabled") set.call(this, name, value);
  };
}"""


@pytest.fixture(scope="module", autouse=True)
def anyio_backend():
    return "asyncio", {"use_uvloop": bool(os.environ.get("UVLOOP"))}


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    program = shutil.which("chromium") or missing("Chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=FLAGS) as launched,
    ):
        yield launched


@pytest.fixture
async def browse(browser):
    """Opens a page, with storage of its own. With `clock`, the test can make its time jump.

    A script error, or a request to another server, fails the test.
    """
    problems = []
    async with AsyncExitStack() as stack:

        async def open_page(api, fragment=None, *, guarded=False, clock=False, **options):
            options = DESKTOP | options
            context = await stack.enter_async_context(await browser.new_context(**options))
            await context.add_init_script(LASTING_NOTES + ("" if guarded else NO_PRESS_GUARD))
            if clock:
                await context.clock.install()
            page = await context.new_page()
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
