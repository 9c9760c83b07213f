import asyncio
import json
import socket
from contextlib import AsyncExitStack

import aiohttp
import pytest
import uvicorn
from attrs import evolve

from callboard import Harness
from callboard.messages.requests import ROUTED
from callboard.server import create_app
from callboard.testing import ScriptedModel
from examples.tenants import build
from tests.support.api import Api

BODIES = {"SendPrompt": {"text": "x"}, "RunCommand": {"text": "/name x"}}


@pytest.fixture
async def mount():
    """Runs an ASGI app on a plain uvicorn, and returns a way to make clients of it."""
    async with AsyncExitStack() as stack:

        async def start(app, prefix=""):
            listening = socket.create_server(("127.0.0.1", 0))
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None))
            serving = asyncio.create_task(server.serve([listening]))
            stack.push_async_callback(asyncio.wait, [serving])
            stack.callback(setattr, server, "should_exit", True)
            http = await stack.enter_async_context(aiohttp.ClientSession())
            address = f"http://127.0.0.1:{listening.getsockname()[1]}{prefix}"
            return lambda token: Api(http, address, token)

        yield start


def approver(south):
    return evolve(south, token="south-approver-key")


@pytest.fixture
async def tenants(mount):
    api = await mount(build(Harness(model=ScriptedModel(default="ok"))), "/agents")
    north, south = api("north-key"), api("south-key")
    await north.ok("POST", "sessions", id="n")
    await south.ok("POST", "sessions", id="s")
    return north, south, api("no-key")


async def test_each_tenant_lists_only_its_own(tenants, home):
    north, south, nobody = tenants
    [info] = await north.ok("GET", "sessions")
    assert (info["id"], info["metadata"]) == ("n", {"tenant": "north"})
    assert info["work_dir"].startswith(str(home.resolve() / "tenants"))
    theirs = {"metadata": json.dumps(info["metadata"])}
    assert await south.error("GET", "sessions", params=theirs) == (403, "auth.forbidden")
    assert await nobody.error("GET", "sessions") == (401, "auth.required")


@pytest.mark.parametrize("state", ["open", "stored"])
async def test_no_route_tells_anothers_session_from_none(tenants, state):
    north, south, _ = tenants
    if state == "stored":
        await north.ok("POST", "sessions/n/close")
    before = await north.ok("GET", "sessions/n/events")
    ids = {"session_id": "n", "task_id": "x", "tool_use_id": "x", "question_id": "x"}
    for op in ROUTED:
        if "{session_id}" in op.path() and op.route.action != "admin":
            for accept in ("application/json", "text/event-stream"):
                options = {"json": BODIES.get(op.__name__), "headers": {"Accept": accept}}
                client = approver(south) if op.route.action == "answer" else south
                found = await client.error(op.route.method, op.path().format(**ids), **options)
                assert found == (404, "session.not_found"), op.__name__
    assert await north.ok("GET", "sessions/n/events") == before


async def test_a_tenant_cannot_take_over_or_plant_a_session_or_see_the_host(tenants):
    _, south, _ = tenants
    for body, refusal in (
        ({"id": "n", "exist_ok": True}, (404, "session.not_found")),
        ({"metadata": {"tenant": "north"}}, (403, "auth.forbidden")),
        ({"work_dir": "../north"}, (403, "session.outside_roots")),
    ):
        assert await south.error("POST", "sessions", json=body) == refusal
    assert await south.error("POST", "sessions/s/fork", json={"id": "n"}) == (409, "session.exists")
    for path in ("stats", "/metrics"):
        assert await south.error("GET", path) == (403, "auth.forbidden")
    assert await south.error("POST", "shutdown") == (404, "request.not_found")


async def test_a_tenants_websocket_and_watch_reach_only_its_own(tenants):
    north, south, _ = tenants
    async with south.socket() as ws, south.stream("events") as stream:
        await ws.ask("watch", types=["status.update", "prompt.queued"])
        for kind, fields in (
            ("subscribe", {}),
            ("turns", {}),
            ("origin", {}),
            ("attachment", {"seq": 1, "attachment_id": "x"}),
            ("diff", {"tool_use_id": "x"}),
            ("prompt", {"text": "x"}),
            ("interrupt", {}),
        ):
            assert (await ws.ask(kind, session_id="n", **fields))["error"] == "session.not_found"
        async with approver(south).socket() as desk:
            for kind, fields in (
                ("approve", {"tool_use_id": "x", "approved": True}),
                ("answer", {"question_id": "x", "answer": "x"}),
            ):
                refusal = await desk.ask(kind, session_id="n", **fields)
                assert refusal["error"] == "session.not_found"
        await north.ok("POST", "sessions/n/prompts", text="secret")
        await ws.ask("prompt", session_id="s", text="mine")
        await ws.ask("ping")
        statuses = [(await stream.until("status.update"))[-1]["data"] for _ in range(2)]
    assert {frame["session_id"] for frame in ws.frames if frame["type"] == "watched"} == {"s"}
    assert [status["session_id"] for status in statuses] == ["s", "s"]


async def test_in_the_example_the_key_that_asks_cannot_approve(tenants):
    _, south, _ = tenants
    approving = ("POST", "sessions/s/approvals/x")
    assert await south.error(*approving, json={"approved": True}) == (403, "auth.forbidden")
    assert await approver(south).error(*approving, json={"approved": True}) == (
        404,
        "approval.not_found",
    )
    asking = await approver(south).error("POST", "sessions/s/prompts", json={"text": "Refund me."})
    assert asking == (403, "auth.forbidden")


async def test_authorize_is_asked_by_action_session_and_metadata(mount, host):
    asked = []

    async def authorize(access):
        asked.append((access.action, access.session_id, access.metadata))
        return access.action != "drive"

    api = (await mount(create_app(await host(), authorize=authorize)))("any")
    await api.ok("POST", "sessions", id="s", metadata={"team": 7})
    await api.ok("GET", "sessions/s")
    assert await api.error("POST", "sessions/s/abort") == (403, "auth.forbidden")
    assert asked == [(action, "s", {"team": 7}) for action in ("create", "read", "drive")]


async def test_a_bare_app_needs_the_home_folders_token(mount, host, home):
    api = await mount(create_app(await host()))
    assert await api("wrong").error("GET", "sessions") == (401, "auth.required")
    assert await api((home / "server.token").read_text().strip()).ok("GET", "sessions") == []
