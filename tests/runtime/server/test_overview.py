"""What a front end asks across sessions: filters, counts, agents and usage by day."""

import time
from datetime import UTC, datetime

import pytest
from attrs import evolve

from callboard import Agent
from callboard.api.harness import host_of
from callboard.server import Grant
from callboard.storage.accounts import Account, Charge, tags_of
from callboard.testing import ScriptedModel
from tests.runtime.host.test_deleting import plain_store  # noqa: F401
from tests.support import fleet

NORTH = {"Authorization": "north"}


async def authorize(access):
    match access.headers.get("authorization"), access.action:
        case "north", "describe":
            return True
        case "north", _:
            return Grant(metadata={"tenant": "north"}, agents=["billing", "retired"])
        case "reader", action:
            return action != "create"
    return True


@pytest.fixture(params=["files", "postgres", "plain"])
def store(request):
    """Name it before `host` and `serve`, so that its threads outlast them."""
    if request.param == "plain":
        return request.getfixturevalue("plain_store")
    url = request.getfixturevalue("url") if request.param == "postgres" else None
    return lambda: url


async def test_a_new_host_filters_counts_and_adds_up_with_no_session_loaded(store, host, serve):
    began, first = time.time(), await host(**fleet.options(), store=store())
    parent = await fleet.begin(first, "parent", "Delegate Look", tenant="north", plan=1)
    await parent.fork(id="fork")
    await fleet.begin(first, "asking", "Delegate Delegate Refund 7", tenant="south", plan=1.0)
    await fleet.begin(first, "broken", "Break it", "billing", tenant="north")
    await fleet.quarantine(first, await fleet.begin(first, "deadly", "Hi", "billing"))
    for name, tenant in (("gone", "north"), ("last", "west")):
        await fleet.begin(first, name, "Hi", tenant=tenant)
        await first.delete_session(name)
    await first.close()
    api = await serve(store=store(), server={"services": {"auth": authorize}})
    harness = api.server.services.harness

    async def get(path, headers=None):
        return (await api.reply("GET", path, headers=headers))["data"]

    async with api.client() as client:
        tops = await client.list_sessions(children=False)
        assert [info.id for info in tops if info.has_subagents] == ["asking", "parent"]
        [child] = await client.list_sessions(parent="asking")
        [grandchild] = await harness.list_sessions(parent=child.id, state="waiting")
        assert (child.has_subagents, grandchild.has_subagents) == (True, False)
        assert grandchild.preview == "Refund 7"
        for nothing in ({"parent": "fork"}, {"parent": "\0 '"}, {"agent": "bill"}):
            assert await client.list_sessions(**nothing) == []
        billing = await client.list_sessions(agent="billing")
        assert [info.id for info in billing] == ["deadly", "broken"]
        assert (
            await client.list_sessions(agent="billing", state="failed", query="br") == billing[1:]
        )
    assert await get("sessions?parent=asking", NORTH) == []

    none = {"running": 0, "unfinished": 0, "limit": 500}
    assert await get("session-counts") == {"waiting": 1, "failed": 1, "quarantined": 1, **none}
    own = {"waiting": 0, "failed": 1, "quarantined": 0, **none}
    assert await get("session-counts", NORTH) == own

    async def requests_by_value(query="", headers=None):
        report, found = await get(f"usage/daily?{query}", headers), {}
        days = {str(datetime.fromtimestamp(at, UTC).date()) for at in (began, time.time())}
        for row in report["rows"]:
            assert (row["day"] in days, row["cost"]) == (True, row["usage"]["input_tokens"] / 4_000)
            found[row["value"]] = found.get(row["value"], 0) + row["cost"] * 4
        return found

    assert await requests_by_value() == {"north": 4, "south": 3, None: 2}
    assert await requests_by_value("key=plan") == {1: 6, None: 3}
    assert await requests_by_value("key=plan", NORTH) == {1: 3, None: 1}
    assert await requests_by_value("", NORTH) == {"north": 4}
    assert await requests_by_value(f"until={began}") == {}
    assert (await get("usage/daily"))["keys"] == ["tenant", "plan"]
    for path in ("usage/daily", "session-counts"):
        others = f'{path}?metadata={{"tenant":"south"}}'
        assert await api.error("GET", others, headers=NORTH) == (403, "auth.forbidden")
    assert (await harness.stats()).open_sessions == 0


@pytest.mark.parametrize("store", ["files", "postgres"], indirect=True)
async def test_a_day_of_usage_ends_at_midnight_in_utc(store, serve):
    api, midnight = await serve(store=store()), datetime(2026, 3, 1, tzinfo=UTC).timestamp()
    times = (midnight - 0.01, midnight, midnight + 86_399)
    charges = [Charge(seq, at, 1, 0, 0, 0, 0, False) for seq, at in enumerate(times)]
    account = Account("old", tags_of({"tenant": "north"}), charges)
    await host_of(api.server.services.harness).store.add_accounts([account])
    rows = (await api.ok("GET", 'usage/daily?metadata={"tenant":"north"}'))["rows"]
    found = [(row["day"], row["value"], row["cost"]) for row in rows]
    assert found == [("2026-02-28", "north", 1), ("2026-03-01", "north", 2)]


async def test_a_client_learns_only_of_the_agents_that_it_may_choose(serve):
    agents = [
        Agent("support"),
        Agent("billing", model=ScriptedModel(info=evolve(fleet.INFO, id="billing"))),
    ]
    api = await serve(agents=agents, server={"services": {"auth": authorize}})
    for key, names in (("host", ["support", "billing"]), ("north", ["billing"]), ("reader", [])):
        assert (await api.reply("GET", "agents", headers={"Authorization": key}))["data"] == names
    assert await api.error("GET", "default-model?agent=support", headers=NORTH) == (
        403,
        "auth.forbidden",
    )
    for gone in (
        await api.reply("GET", "default-model?agent=retired", headers=NORTH),
        await api.reply("POST", "sessions", json={"agent": "retired"}, headers=NORTH),
    ):
        assert (gone["error"], "support" in gone["msg"]) == ("agent.not_found", False)
    found = await api.reply("GET", "default-model?agent=billing", headers=NORTH)
    assert found["data"] == {"name": "scripted/billing", "is_missing": False}
