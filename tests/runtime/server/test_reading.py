"""What a page reads over the WebSocket: turns from the end, live output, attachments and diffs."""

import asyncio
import base64

import jsonschema

from callboard import ToolContext, coding_tools, tool
from callboard.messages.conversation import ModelInfo
from callboard.server import streams, stretches
from callboard.testing import Reply, ScriptedModel, call
from tests.runtime.server.test_view_items import items_until
from tests.support import cut_log_after, echo, log_of, never, picture, until
from tests.support.long_logs import repeat_turn


def of_type(frames, kind):
    return [item for frame in frames for item in frame.get("items", ()) if item["type"] == kind]


async def test_pages_of_turns_read_little_load_nothing_and_add_up_to_the_log(
    serve, scripted, home, monkeypatch
):
    session, _ = await scripted("Answer NUMBER.")
    await session.run("Question NUMBER.")
    await session.close()
    repeat_turn(log_of(home), 1_000)
    api = await serve()
    host, counts = api.server.services.host, []

    async def counted(page, read=host.store.read):
        counts.append(len(found := await read(page)))
        return found

    monkeypatch.setattr(host.store, "read", counted)
    async with api.socket() as ws:
        last = (await ws.ask("turns", session_id="s"))["data"]
        assert sum(counts) < 500
        assert await host.find("s") is None
        assert last["until"] == len(log_of(home).read_bytes().splitlines())
        before = (await ws.ask("turns", session_id="s", until=last["after"]))["data"]
        said = [item["text"] for item in of_type(before["frames"] + last["frames"], "block")]
        assert said == [f"Answer {n}." for n in range(977, 1001)]
        assert (await ws.ask("turns", session_id="s", until=30))["data"]["after"] == 0
        assert (await ws.ask("turns", session_id="s", until=10**15))["data"]["until"] == last[
            "until"
        ]
        assert (await ws.ask("turns", session_id="none"))["error"] == "session.not_found"


async def test_a_huge_turn_comes_in_pieces_that_cut_no_call(serve, scripted, monkeypatch):
    steps = [Reply(calls=[call("echo", text=f"{n}{x}") for x in "ab"]) for n in range(9)]
    session, _ = await scripted("One.", *steps, "Two.", tools=[echo])
    await session.run("a")
    huge = (await session.run("b")).turn_id
    await session.close()
    async with (await serve()).socket() as ws:
        whole = (await ws.ask("turns", session_id="s"))["data"]["frames"]
        monkeypatch.setattr(stretches, "TOO_MANY", 20)
        pages = [(await ws.ask("turns", session_id="s"))["data"]]
        while until := pages[0]["after"]:
            pages.insert(0, (await ws.ask("turns", session_id="s", until=until))["data"])
    assert [page["joins"] for page in pages] == [None, huge, huge, None]
    frames = [frame for page in pages for frame in page["frames"]]
    for kind in ("user", "call", "block", "turn_start", "turn_end"):
        assert of_type(frames, kind) == of_type(whole, kind)
    spans = of_type(pages[-1]["frames"], "span")
    assert spans[-1]["kind"] == "turn"
    assert all(span in of_type(whole, "span") for span in spans)


async def test_pages_and_pictures_do_not_wait_for_the_session_to_load(serve, scripted):
    async def configure(*_):
        is_loading.set()
        await may_load.wait()

    session, _ = await scripted("One.")
    await session.run("a", images=[picture()])
    await session.close()
    is_loading, may_load = asyncio.Event(), asyncio.Event()
    async with (await serve(configure=configure)).socket() as ws:
        subscribe = {"type": "subscribe", "id": "slow", "session_id": "s", "display": True}
        await ws.connection.send_json(subscribe)
        await is_loading.wait()
        frames = (await ws.ask("turns", session_id="s"))["data"]["frames"]
        said = next(frame for frame in frames if of_type([frame], "user"))
        wanted = {"seq": said["seq"], "attachment_id": said["items"][0]["images"][0]["id"]}
        assert (await ws.ask("attachment", session_id="s", **wanted))["data"]
        assert "slow" not in [frame.get("id") for frame in ws.frames]
        may_load.set()
        assert (await ws.next())["id"] == "slow"


async def test_all_that_a_page_reads_is_redacted_and_documented(serve, work):
    class Redacting(streams.Events):
        def encode(self, event):
            line = super().encode(event).replace(b"hunter2", b"hidden")
            return line.replace(b'"images"', b'"gone"') if event.type == "prompt.queued" else line

    write = call("write", file_path="a", content="hunter2")
    api = await serve(
        Reply("**hunter2**", calls=[write]),
        tools=coding_tools(),
        permission="ask",
        server={"services": {"events": Redacting()}},
    )
    await api.ok("POST", "sessions", id="s")
    encoded = base64.b64encode(picture()).decode()
    async with api.socket() as ws, api.socket() as plain:
        await ws.ask("subscribe", session_id="s", after=0, display=True)
        await plain.ask("subscribe", session_id="s", after=0, view=True)
        await ws.ask("prompt", session_id="s", text="hunter2", images=[encoded])
        (asked,) = (
            item for item in await items_until(ws, "approval") if item["type"] == "approval"
        )
        assert not {"span", "rendered"} & {i["type"] for i in await items_until(plain, "approval")}
        assert "+ hidden" in str(await ws.ask("diff", session_id="s", tool_use_id=asked["id"]))
        assert (await ws.ask("origin", session_id="s"))["data"]["preview"] == "hidden"
        frames = (await ws.ask("turns", session_id="s"))["data"]["frames"]
        queued, delivered = (frame for frame in frames if of_type([frame], "user"))
        wanted = {"session_id": "s", "attachment_id": delivered["items"][0]["images"][0]["id"]}
        assert (await ws.ask("attachment", seq=delivered["seq"], **wanted))["data"] == encoded
        assert (await ws.ask("attachment", seq=queued["seq"], **wanted))["code"] == 404
    assert ["strong", {}, "hidden"] in of_type(frames, "rendered")[0]["nodes"][0]
    assert "hunter2" not in str(ws.frames)

    async with api.request("GET", "/asyncapi.json") as response:
        found = await response.json()
    messages = found["channels"]["ws"]["messages"]
    assert {"turns", "origin", "attachment", "diff"} <= messages.keys()
    for frame in ws.frames:
        schema = messages[frame["type"]]["payload"] | {"components": found["components"]}
        jsonschema.Draft202012Validator(schema).validate(frame)


async def test_a_late_subscriber_gets_the_end_of_a_calls_output_until_the_call_ends(serve):
    done = asyncio.Event()

    @tool
    async def build(context: ToolContext) -> str:
        """Build it."""
        for piece in ("a" * 40_000, "end"):
            context.progress(piece)
        await done.wait()
        return "Built."

    api = await serve(call("build"), Reply("So far", hold=never()), tools=[build])
    await api.ok("POST", "sessions", id="s")
    async with api.socket() as early, api.socket() as late, api.socket() as last:
        await early.ask("subscribe", session_id="s", view=True)
        await early.ask("prompt", session_id="s", text="Go")
        await items_until(early, "output", 2)
        await late.ask("subscribe", session_id="s")
        delta = (await late.until("tool.delta"))["payload"]
        assert (delta["text"], delta["offset"]) == ("a" * 31_997 + "end", 8_003)
        done.set()
        await items_until(early, "delta")
        await last.ask("subscribe", session_id="s")
        await last.ask("interrupt", session_id="s")
        await last.until("turn.ended")
    assert "tool.delta" not in [event["type"] for event in last.events("s")]


async def test_the_gauge_has_the_window_of_the_present_model(scripted):
    session, _ = await scripted("One.", "Two.")
    await session.run("a")
    second = await session.run("b")
    tokens = (await session.status()).context_usage.tokens
    small = ModelInfo(provider="other", id="small", context_window=8_000)
    await session.set_model(ScriptedModel(info=small))
    context = (await session.status()).context_usage
    assert (context.tokens, context.window) == (tokens, 8_000)
    await session.rewind(second.turn_id)
    assert (await session.status()).context_usage.window == 8_000


async def test_a_command_whose_host_died_is_listed_as_lost(serve, scripted, home):
    started = call("exec_command", cmd="sleep 60", yield_time_ms=1)
    session, _ = await scripted(started, "It runs.", tools=coding_tools())
    async with session.subscribe() as feed:
        await session.prompt("Go")
        await until(feed, "background.started")
    await session.close()
    cut_log_after(log_of(home), "background.started")
    api = await serve(tools=coding_tools())
    assert [task["status"] for task in await api.ok("GET", "sessions/s/tasks")] == ["lost"]
