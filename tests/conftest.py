import asyncio
import functools
import inspect
import json
import os
from contextlib import AsyncExitStack

import pytest
from hypothesis import settings

from callboard import Environment, Harness
from callboard.testing import ScriptedModel
from tests.support import QUICK, missing, postgres as postgresql
from tests.support.model_server import ModelServer

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio", {"use_uvloop": bool(os.environ.get("UVLOOP"))}


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Cancel a test that hangs. pytest-timeout alone would leave it to block its own teardown."""
    test = pyfuncitem.obj
    seconds = pyfuncitem.config.getoption("timeout") or pyfuncitem.config.getini("timeout")
    marker = pyfuncitem.get_closest_marker("timeout")

    @functools.wraps(test)
    async def bounded(**arguments):
        async with asyncio.timeout(0.8 * float(marker.args[0] if marker else seconds)):
            await test(**arguments)

    moves_time = "callboard_clock" in pyfuncitem.fixturenames  # and would move this deadline too
    if inspect.iscoroutinefunction(test) and not moves_time:
        pyfuncitem.obj = bounded
    return (yield)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end."""
    longest = ("real_model", "run", "simulation", "cluster", "docs", "crashes", "leaks")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_pycollect_makeitem(collector, name, obj):
    if collector.istestfunction(obj, name):
        pytest.mark.anyio(obj)


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch, home):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OPENAI_", "CALLBOARD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CALLBOARD_HOME", str(home))
    monkeypatch.setattr("callboard.tools.guidance.SHARED_SKILLS", str(home.parent / "shared"))


@pytest.fixture(autouse=True)
def no_actor_crashes(caplog, request):
    yield
    if "crashes" not in request.fixturenames:
        errors = (r.getMessage() for r in caplog.get_records("call") if r.levelname == "ERROR")
        assert [text for text in errors if "(reference " not in text] == []  # a test's own code


@pytest.fixture
def untuned(monkeypatch):
    """For a command that is run in this process, which it does not own."""
    monkeypatch.setattr("callboard.cli.serving.tune_process", lambda: asyncio.new_event_loop)


@pytest.fixture
def crashes():
    """Lets a test crash an actor on purpose."""


@pytest.fixture
def home(tmp_path):
    (path := tmp_path / "home").mkdir()
    return path


@pytest.fixture
def work(tmp_path):
    (path := tmp_path / "work").mkdir()
    return path.resolve()


@pytest.fixture
async def host():
    """Starts a Harness on the test's home folder."""
    async with AsyncExitStack() as stack:

        async def start(model=None, **options):
            options = {"permission": "allow", "limits": QUICK, **options}
            return await stack.enter_async_context(Harness(model=model, **options))

        yield start


@pytest.fixture
def scripted(host, work):
    """Opens the session "s" on a script, and returns it with its model."""

    async def start(*steps, default=None, info=None, **options):
        model = ScriptedModel(*steps, default=default, info=info)
        harness = await host(model, **options)
        return await harness.create_session(id="s", work_dir=work, exist_ok=True), model

    return start


@pytest.fixture
async def server(home):
    """A loopback model server, configured as `chat/m` and `messages/m`."""
    async with ModelServer() as running:
        (home / "models.json").write_text(json.dumps(running.models_json()))
        yield running
    assert running.refused == []


@pytest.fixture(params=["chat/m", "messages/m", "responses/m"])
def protocol(request):
    return request.param


@pytest.fixture
def wired(server, host, work):
    """Opens the session "s" on the model server."""

    async def start(model, *steps, **options):
        server.script(*steps)
        harness = await host(model, **options)
        return await harness.create_session(id="s", work_dir=work, exist_ok=True, model=model)

    return start


@pytest.fixture(scope="module")
def postgres():
    if not postgresql.programs():
        missing("PostgreSQL")
    with postgresql.running(fsync="off") as server:  # no test cuts the power
        yield server


@pytest.fixture
def url(postgres):
    return postgres.fresh()


@pytest.fixture
async def environment(work):
    async with Environment(work) as running:
        yield running
