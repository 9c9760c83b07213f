import os
import sys
import tomllib

import pytest

from callboard.testing import call
from tests.support import ROOT
from tests.support.docs import FENCED
from tests.support.terminal import execute

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["callboard"]

SHOP = """
from callboard import Harness
from callboard.hooks import Deny, Hook

def lookup(order_id: str) -> str:
    return "at customs"

def app():
    return Harness(tools=[lookup])

def changed():
    return Harness(tools=[lookup], hooks=[Hook(before_tool=lambda call: Deny("Not today."))])
"""

TESTS = """
import pytest
from callboard import Agent, Harness
from callboard.testing import ScriptedModel

pytestmark = pytest.mark.anyio
APP = Harness(home_dir="real", agents=[Agent("a", model="nowhere/real")])

async def test_days_pass_between_two_hosts(callboard_harness, callboard_clock):
    model = ScriptedModel("Done.", strict=True)
    async with callboard_harness(APP, model=model) as harness:
        session = await harness.create_session(agent="a")
        await session.schedule("Go.", after=3 * 86_400)
    async with callboard_harness(APP, model=model):
        await callboard_clock.advance(days=2)
        assert not model.requests
        await callboard_clock.advance(days=1)
        assert len(model.requests) == 1

async def test_never_asked(callboard_harness):
    async with callboard_harness(agents=[Agent("a", model=ScriptedModel("x", strict=True))]):
        pass

async def test_step_left(callboard_harness):
    async with callboard_harness() as harness:
        session = await harness.create_session(model=ScriptedModel("x", "y", strict=True))
        await session.run("Go.")

async def test_not_strict(callboard_harness):
    async with callboard_harness(model=ScriptedModel("x")):
        pass
"""

KILLED = """
import asyncio, os, subprocess
from callboard import Harness
from callboard.testing import crash_test

async def scenario(harness):
    subprocess.run(f"echo started; kill -9 {os.getppid()}; sleep 20; echo left", shell=True)

asyncio.run(crash_test(Harness(), scenario, bool, reset=None))
"""


async def test_a_host_and_its_programs_end_with_a_test_that_is_killed(work):
    done = await execute(sys.executable, "-c", KILLED, env=os.environ | {"TMPDIR": str(work)})
    assert done.out == "started\n"


async def run_pytest(work, *arguments):
    command = "-m", "pytest", "--disable-plugin-autoload", "-p", PLUGIN, "-Werror", "-q"
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return await execute(sys.executable, *command, *arguments, cwd=work, env=env)


async def test_a_project_that_does_not_use_it_imports_nothing_and_gets_no_fixture(work):
    (work / "conftest.py").write_text(  # as pytest does for an installed package with a plugin
        "import pytest\npytest.register_assert_rewrite('callboard')\n"
    )
    (work / "test_it.py").write_text(
        "import sys\n"
        "def test_it(request):\n"
        "    assert not {'callboard', 'pytest_callboard.logs'} & set(sys.modules)\n"
        "    assert request.fixturenames == ['request']\n"
        "    import callboard\n"
        "    assert '@pytest_ar' in globals()\n"
        "    assert '@pytest_ar' not in vars(callboard) | vars(callboard.events)\n"
    )
    done = await run_pytest(work)
    assert "1 passed" in done.out, done.out


async def test_the_fixtures_use_a_temporary_home_and_check_strict_models(work, home):
    (work / "test_it.py").write_text(TESTS)
    page = (ROOT / "docs/how-to/testing.md").read_text()
    shown = [block["text"] for block in FENCED.finditer(page) if block["language"] == "py"]
    (work / "test_page.py").write_text("\n".join(shown))
    done = await run_pytest(work, "-p", "anyio")
    assert "6 passed, 2 errors" in done.out, done.out
    assert "teardown of test_never_asked" in done.out
    assert "teardown of test_step_left" in done.out
    assert not (work / "real").exists()
    assert list(home.iterdir()) == []


async def test_each_log_in_the_folder_is_a_test(work, home, scripted):
    def lookup(order_id: str) -> str:
        return "at customs"

    session, _ = await scripted(call("lookup", order_id="7"), "At customs.", tools=[lookup])
    await session.run("Where is order 7?")
    for folder in ("logs", "tests"):
        (work / folder).mkdir()
    (work / "logs/good.jsonl").write_bytes((home / "sessions/s/log.jsonl").read_bytes())
    (work / "logs/foreign.jsonl").write_text("{}\n")
    (work / "tests/data.jsonl").write_text("{}\n")
    (work / "shop.py").write_text(SHOP)
    (work / "pytest.ini").write_text("[pytest]\ntestpaths = tests\ncallboard_logs = logs\n")

    done = await run_pytest(work, "-o", "callboard_app=shop:app")
    assert "1 failed, 1 passed" in done.out, done.out
    assert "FAILED logs/foreign.jsonl::replay" in done.out
    done = await run_pytest(work, "-o", "callboard_app=shop:changed", "logs/good.jsonl")
    assert "1 failed" in done.out, done.out
    assert "Not today." in done.out
    assert "needs callboard_app" in (await run_pytest(work)).err
    done = await run_pytest(work, "-o", "callboard_app=shop:app", "-o", "callboard_logs=typo")
    assert "no .jsonl file" in done.err
