import pytest

from callboard import subagent
from callboard.actors.ports import Listing
from callboard.api.harness import host_of
from callboard.storage.describing import scanned
from callboard.testing import ScriptedModel, call


@pytest.mark.parametrize("where", ["files", "postgres"])
async def test_pages_without_children_are_full_and_in_order(host, work, request, where):
    model = ScriptedModel(*[call("subagent", prompt="Look."), "Seen.", "ok"] * 3)
    store = request.getfixturevalue("url") if where == "postgres" else None
    harness = await host(model, store=store, tools=[subagent()])
    for key in "abc":
        session = await harness.create_session(id=key, work_dir=work)
        await session.run("Look around.")
        await session.close()
    await (await (await harness.resume_session("c")).fork(id="d")).close()
    assert len(await harness.list_sessions()) == 7
    for options in ({}, {"query": "look"}, {"state": "idle"}):
        for before, wanted in ((None, "dc"), ("c", "ba"), ("a", "")):
            asked = {"limit": 2, "before": before, "children": False, **options}
            by_scan = await scanned(host_of(harness).store, Listing(metadata={}, **asked))
            for page in (by_scan, await harness.list_sessions(**asked)):
                assert "".join(info.id for info in page) == wanted
