import asyncio
import base64
import re

import pytest

from callboard.mcp import listing
from tests.support import payloads, picture, results, until

EVERY_WIRE = ["stdio", "old-stdio", "http", "old-http", "json", "sse"]


@pytest.mark.parametrize("wire", EVERY_WIRE)
async def test_a_servers_tools_are_offered_and_called(wire, shop, connect, model):
    session = await connect(shop(wire))
    done = await model.use(session, "add", a=2, b=3)
    assert (done.output, done.stop_reason) == ("5", "completed")
    [spec] = [spec for spec in model.requests[0].tools if spec.name == "mcp__shop__add"]
    assert (spec.description, spec.parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert (await model.use(session, "add", a="two")).stop_reason == "failed"
    assert (await model.use(session, "big", size=132_000)).output.endswith("xend")


async def test_names_are_valid_unique_and_reach_their_own_tool(shop, host, model):
    entry = shop("http")
    names = ["s", "s__a", "my shop", "é" * 80]
    session = await (await host(model, mcp_servers=dict.fromkeys(names, entry))).create_session()
    offered = await model.offered(session)
    assert all(re.fullmatch(r"mcp__[A-Za-z0-9_-]{1,59}", name) for name in offered)
    plain = [name for name in offered if re.match("mcp__s__(?!a__)", name)]
    assert len(set(offered)) == len(names) * len(plain)
    odd = [name for name in plain if re.match("mcp__s__(a_b|xxx)", name)]
    reached = {(await model.use(session, name)).output for name in odd}
    assert reached == {"a.b", "a_b", "a/b", "x" * 70 + "1", "x" * 70 + "2"}


async def test_every_kind_of_content_reaches_the_model(shop, connect, model):
    session = await connect(shop())

    async def shown(*content, **rest):
        return await model.use(session, "reply", result={"content": list(content), **rest})

    def text(text):
        return {"type": "text", "text": text}

    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    data = {"city": "Zürich"}
    assert (await shown(structuredContent=data)).output == '{"city": "Zürich"}'
    assert (await shown(text("One."), structuredContent=data)).output == 'One.\n{"city": "Zürich"}'
    assert (await shown(text('{"n":1}'), structuredContent={"n": 1})).output == '{"n":1}'
    assert (await shown(text("a\nb"), structuredContent={"content": "a\nb"})).output == "a\nb"
    page = {"page": "x" * 300, "status": 200}
    once = "x" * 300 + '\n{"page": "[as above]", "status": 200}'
    assert (await shown(text("x" * 300), structuredContent=page)).output == once
    failed = await shown(text("No stock."), isError=True)
    assert (failed.output, failed.stop_reason) == ("No stock.", "failed")
    mixed = await shown(
        resource(text="alpha"),
        resource(blob="AAAA", mimeType="application/pdf"),
        resource(blob=base64.b64encode(picture()).decode(), mimeType="image/png"),
        {"type": "resource_link", "uri": "file:///b", "name": "b"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    )
    assert mixed.output.splitlines() == [
        "[resource file:///a]",
        "alpha",
        "[resource file:///a: application/pdf, left out]",
        "[resource file:///b] b",
        "[audio, left out]",
    ]
    assert len(mixed.images) == 1


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"includeTools": ["add", "r*"], "excludeTools": ["reply", "typo"]}, {"add", "release"}),
        ({"tools": ["add", "who", "typo"], "disabledTools": ["who"]}, {"add"}),
        ({"includeTools": [], "excludeTools": ["typo"]}, set()),
    ],
)
async def test_a_filter_chooses_the_tools(entry, names, shop, connect, model, caplog, monkeypatch):
    monkeypatch.setattr(listing, "MAX_TOOLS", 2)
    session = await connect(shop(**entry))
    assert {name.removeprefix("mcp__shop__") for name in await model.offered(session)} == names
    assert "There is no tool" in (await model.use(session, "die")).output
    assert "no tool that matches typo." in caplog.text


@pytest.mark.parametrize("wire", ["stdio", "old-stdio", "http", "old-http", "sse"])
async def test_a_changed_list_of_tools_reaches_every_session(wire, shop, host, model):
    harness = await host(model, mcp_servers={"shop": shop(wire)})
    teacher, other = await harness.create_session(), await harness.create_session()
    await model.use(teacher, "learn")
    # On these, the announcement is sure to precede the result.
    if wire in ("old-stdio", "old-http", "sse"):
        assert "mcp__shop__learnt" in [spec.name for spec in model.requests[-1].tools]
    while "mcp__shop__learnt" not in (offered := await model.offered(other)):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    assert "mcp__shop__big" not in offered
    assert (await model.use(other, "learnt")).output == "new"


async def test_a_bad_image_never_enters_the_history(shop, connect, model, work):
    session = await connect(shop())
    (work / "fake.png").write_text("<html>")
    (work / "real.png").write_bytes(picture())
    fake = await model.use(session, "photo", path=str(work / "fake.png"))
    assert (fake.stop_reason, fake.images) == ("completed", ())
    assert "not a PNG" in fake.output
    await model.use(session, "photo", path=str(work / "real.png"))
    [[], [image]] = [result.images for result in results(model.requests[-1])]
    assert await model.requests[-1].read_image(image) == picture()


@pytest.mark.parametrize("wire", ["stdio", "http", "old-http"])
async def test_progress_is_streamed_and_an_interrupt_cancels_the_call(wire, shop, connect, model):
    session = await connect(shop(wire))
    before = await model.who(session)
    async with session.stream(model.prompt("wait")) as events:
        assert (await until(events, "tool.delta"))[-1].payload.text == "1/2\n"
        await session.interrupt()
        assert payloads(await until(events, "turn.ended"), "tool.cancelled")
    await shop.noted("cancelled")
    assert (await model.who(session))["pid"] == before["pid"]


async def test_permission_gates_them_and_an_approval_outlasts_a_close(shop, host, model):
    harness = await host(model, mcp_servers={"shop": shop(perSession=True)}, permission="ask")
    session = await harness.create_session()
    async with session.stream(model.prompt("add", a=1, b=1)) as events:
        asked = (await until(events, "approval.requested"))[-1].payload
    await session.close()
    session = await harness.resume_session(session.id)
    async with session.subscribe() as events:
        await session.resolve_approval(asked.tool_use_id, True)
        assert (await until(events, "tool.completed"))[-1].payload.output == "2"
        await until(events, "turn.ended")
    reader = await harness.create_session(permission="read_only")
    assert await model.offered(reader) == []
    await reader.run(model.prompt("die"))
    assert shop.journal == []
