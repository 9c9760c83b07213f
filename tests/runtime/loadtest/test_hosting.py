"""What a load test starts is kept from others, and others' work from it."""

import math
from types import SimpleNamespace

import aiohttp
import pytest

from callboard import Agent, Harness
from callboard.api.harness import host_of
from callboard.host.recovery import DueSessions
from callboard.loadtest.hosting import HostSetup, hosted
from callboard.loadtest.processes import model_server
from callboard.testing import ScriptedModel
from tests.support import fails


async def test_no_other_host_fires_its_schedules_and_it_reserves_no_session_of_theirs(
    home, tmp_path, monkeypatch
):
    def app():
        return Harness(agents=[Agent("support", model=ScriptedModel(default="Done."))])

    async with app() as real:
        await real.create_session(id="real", agent="support")
    setup = HostSetup(folder=str(tmp_path), app="shop:app", home=str(home))
    async with hosted(app(), setup) as bench:
        await bench.start()
        await (await bench.resume_session("real")).run("As a tool of the app may.")
        await (await bench.create_session(id="bench", agent="support")).close()
        session = await bench.resume_session("bench")
        await session.run("It is fit for its own.")
        await session.schedule("Later.", after=600)
    monkeypatch.setattr("callboard.host.reopening.time", SimpleNamespace(time=lambda: math.inf))
    async with app() as real:
        with fails("session.blocked"):
            await DueSessions(host_of(real)).wake("bench")
        assert (await (await real.resume_session("real")).run("Hello.")).text == "Done."


async def test_the_loopback_model_answers_only_at_its_secret_address():
    body = {"model": "words", "messages": []}
    async with model_server(0, []) as (url, _), aiohttp.ClientSession() as http:
        async with http.post(f"{url}/chat/completions", json=body) as response:
            assert "word" in await response.text()
        with pytest.raises(aiohttp.ClientConnectionError):
            await http.post(f"{url.rsplit('/', 2)[0]}/v1/chat/completions", json=body)
