"""The protocols' own packages from npm, against a server that is killed, and in a browser."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from callboard import Harness
from callboard.testing import Reply, ScriptedModel, call
from examples.use_chat.server import SUPPORT, build
from tests.support import ROOT, missing
from tests.support.terminal import execute

pytestmark = pytest.mark.slow
HERE, PACKAGES = Path(__file__).parent, ROOT / ".venv/npm/node_modules"
THANKS = ["user: Thanks", "assistant: You said: Refund 7 / Thanks"]
PIPE = subprocess.PIPE


@pytest.fixture
def node(work):
    """Node 22 or later. What runs in the work folder finds the packages."""
    program = shutil.which("node", path=f"{ROOT}/.venv/node/bin{os.pathsep}{os.environ['PATH']}")
    if not program or int(subprocess.check_output([program, "-v"])[1:].split(b".")[0]) < 22:
        missing("Node 22, or micromamba to install it")
    if not (PACKAGES / "ai").exists():
        missing("the npm packages that `make test-slow` installs")
    (work / "node_modules").symlink_to(PACKAGES)
    return program


@pytest.fixture
async def converse(node, work, home):
    """Runs a client's script, and kills and restarts the server when it says so."""

    async def end(process):
        if process.returncode is None:
            process.kill()
        await process.communicate()

    async def start(*command, **options):
        process = await asyncio.create_subprocess_exec(*command, cwd=work, stdout=PIPE, **options)
        stack.push_async_callback(end, process)
        return process

    async def serve(port):
        flags = "--app", "shop:harness", "--client-tools", "--port", port
        env = os.environ | {"CALLBOARD_TOKEN": "secret"}
        server = await start(sys.executable, "-m", "callboard.cli", "serve", *flags, env=env)
        assert await server.stdout.readline()
        return server, json.loads((home / "server.lock").read_text())["address"]

    async def run(script):
        for name in ("shop.py", script):
            shutil.copy(HERE / name, work)
        server, address = await serve("0")
        client = await start(node, script, address, "secret", stdin=PIPE)
        assert await client.stdout.readline() == b'"restart"\n'
        await end(server)
        assert (await serve(address.rpartition(":")[2]))[1] == address
        out, _ = await client.communicate(b"go\n")
        assert client.returncode == 0
        assert (work / "ran.txt").read_text().split() == ["lookup", "refund", *["chat"] * 3]
        return [*map(json.loads, out.splitlines())]

    async with AsyncExitStack() as stack:
        yield run


async def test_the_ag_ui_client_completes_a_turn_through_a_kill(converse):
    turn, edited, reloaded = await converse("ag_ui.mjs")
    assert turn == [
        *("user: Refund 7", "reasoning: Hm.", "assistant: Looking.", "call: lookup"),
        *('tool: {"state":"lost"}', "assistant: Asking.", "call: refund", "tool: paid"),
        *("call: locate", "tool: Oslo", "assistant: Done: Oslo, paid."),
    ]
    assert edited == [*turn, *THANKS]
    assert sorted(reloaded) == sorted(edited)


async def test_the_ai_sdk_chat_completes_a_turn_through_a_kill(converse):
    turn, edited, ran = await converse("ai_sdk.mjs")
    assert turn[:4] == [
        *("user: Refund 7", "reasoning: Hm.", "assistant: Looking.", 'lookup: {"state":"lost"}')
    ]
    assert sorted(turn[4:-1]) == ["assistant: Asking.", 'locate: "Oslo"', 'refund: "paid"']
    assert turn[-1] == "assistant: Done: Oslo, paid."
    assert (edited, ran) == ([*turn, *THANKS], ["locate"])


async def test_the_example_page_approves_reloads_edits_and_stops(node, work, home):
    chromium = shutil.which("chromium") or missing("Chromium")
    shutil.copytree(
        ROOT / "examples/use_chat", work, dirs_exist_ok=True, ignore=lambda *_: ["node_modules"]
    )
    _, *flags = json.loads((work / "package.json").read_text())["scripts"]["build"].split()
    built = await execute(PACKAGES / ".bin/esbuild", *flags, cwd=work)
    assert built.code == 0, built.err
    held = asyncio.Event()
    model = ScriptedModel(
        Reply(calls=[call("find_order", order_id="7"), call("time_zone")]),
        call("refund", order_id="7", euros=5),
        Reply("It is <b>paid</b> back.", hold=held),
        Reply("Let me see", hold=asyncio.Event()),
    )
    app = build(Harness(model=model, agents=[SUPPORT]), work / "public")
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    async with AsyncExitStack() as stack:
        listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listening]))
        stack.push_async_callback(asyncio.wait_for, serving, 60)
        stack.callback(setattr, server, "should_exit", True)
        playwright = await stack.enter_async_context(async_playwright())
        browser = await playwright.chromium.launch(executable_path=chromium)
        stack.push_async_callback(browser.close)
        page, problems = await browser.new_page(timezone_id="Europe/Oslo"), []
        page.on("pageerror", problems.append)
        await page.goto(f"{address}/#{(home / 'server.token').read_text().strip()}")
        reply, box = page.locator("article.assistant"), page.get_by_label("Message")
        patient = {"timeout": 30_000}

        await box.fill("Refund order 7")
        await page.get_by_role("button", name="Send").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(reply).to_contain_text("It is <b>paid</b> back.", **patient)
        await page.reload()
        await expect(page.get_by_role("button", name="Stop")).to_be_enabled(**patient)
        held.set()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled(**patient)
        shown = await reply.inner_text()
        parts = "at customs", "Europe/Oslo", "Refunded 5 euros", "paid"
        assert [shown.count(part) for part in parts] == [1, 1, 1, 1]

        await page.get_by_role("button", name="Edit").click()
        await box.fill("Where is order 8?")
        await page.get_by_role("button", name="Send").click()
        await expect(reply).to_have_text("Let me see", **patient)
        await page.get_by_role("button", name="Stop").click()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled(**patient)
        assert [message.text for message in model.requests[-1].messages] == ["Where is order 8?"]
        assert (problems, await page.get_by_role("alert").count()) == ([], 0)
