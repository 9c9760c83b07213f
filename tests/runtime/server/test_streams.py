import asyncio
import json
import socket
from contextlib import suppress

import aiohttp
import pytest
from yarl import URL

from callboard import Limits, ask_user
from callboard.server import ServerLimits
from callboard.testing import Reply, call
from tests.support import log_of, never

BIG = "x" * 500_000  # so that a few dozen replies fill the sockets' buffers


async def test_sse_replays_the_log_and_only_logged_events_have_ids(serve, home):
    api = await serve("one two")
    await api.ok("POST", "sessions", id="s")
    async with api.stream("sessions/s/events") as stream:
        await api.ok("POST", "sessions/s/prompts", text="Go")
        blocks = await stream.until("turn.ended")
    logged = [json.loads(line) for line in log_of(home).read_text().splitlines()]
    assert [(int(b["id"]), b["data"]) for b in blocks if "id" in b] == [
        (e["seq"], e) for e in logged
    ]
    assert {b["data"]["type"] for b in blocks if "id" not in b} == {"text.delta", "status.update"}


async def test_a_client_that_left_after_a_heartbeat_misses_and_repeats_nothing(serve):
    api = await serve(server={"limits": ServerLimits(heartbeat_interval=0.01)})
    await api.ok("POST", "sessions", id="s")
    async with api.stream("sessions/s/events") as stream:
        [created] = await stream.until("session.created")
        assert await stream.next() == {"": "heartbeat"}
    for name in "abc":
        await api.ok("PUT", "sessions/s/name", name=name)
    async with api.stream("sessions/s/events?after=0", {"Last-Event-ID": created["id"]}) as stream:
        await api.ok("PUT", "sessions/s/name", name="live")
        await api.ok("POST", "sessions/s/close")
        *blocks, end = await stream.until("end")
    assert [b["data"]["payload"]["name"] for b in blocks if "id" in b] == ["a", "b", "c", "live"]
    assert (end["data"]["error"], end["data"]["cursor"]) == ("session.closed", 5)


async def test_no_heartbeat_follows_the_end_of_a_stream(serve, caplog):
    api = await serve(server={"limits": ServerLimits(heartbeat_interval=1e-9)})  # always due
    for name in "abcde":
        await api.ok("POST", "sessions", id=name)
        async with api.stream(f"sessions/{name}/events") as stream:
            await api.ok("POST", f"sessions/{name}/close")
            await stream.until("end")
    while api.server.services.connections.count:
        await api.ok("GET", "healthz")
    assert "A request failed" not in caplog.messages


@pytest.mark.parametrize("transport", ["sse", "websocket"])
async def test_a_client_that_vanishes_in_a_replay_is_not_written_to(serve, caplog, transport):
    def vanish_and_encode(event):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        vanished.set()
        return encode(event)

    api, vanished = await serve(default="ok"), asyncio.Event()
    services = api.server.services
    for name in "abc":
        session = await services.harness.create_session(id=name)
        for _ in range(5):
            await session.run("More")
    encode, services.events.encode = services.events.encode, vanish_and_encode
    if transport == "sse":
        with socket.create_connection(("127.0.0.1", URL(api.address).port)) as end:
            head = "Host: localhost\r\nAccept: text/event-stream\r\n"
            head += f"Authorization: Bearer {api.token}"
            end.sendall(f"GET /api/v1/sessions/a/events HTTP/1.1\r\n{head}\r\n\r\n".encode())
            await vanished.wait()
    else:
        async with api.socket() as ws:
            with ws.connection.get_extra_info("socket").dup() as end:
                for name in "abc":
                    frame = {"type": "subscribe", "session_id": name, "after": 0}
                    await ws.connection.send_json(frame)
                await vanished.wait()
    while services.connections.count:
        await api.ok("GET", "healthz")
    assert "socket.send() raised exception." not in caplog.messages


async def test_whoever_joins_in_mid_reply_gets_the_text_so_far(serve):
    api = await serve(Reply("so far so good", thinking="hmm", hold=never()))
    await api.ok("POST", "sessions", id="s")
    await api.ok("POST", "sessions/s/prompts", text="Go")
    await api.model.asked()
    await api.ok("POST", "sessions/s/prompts", text="An event in mid-block")
    async with api.stream("sessions/s/events") as stream, api.socket() as ws:
        *_, queued, delta = await stream.until("text.delta")
        await ws.ask("subscribe", session_id="s", after=int(queued["id"]))
        assert await ws.until("text.delta") == delta["data"]
    assert delta["data"]["payload"] == {"text": "so far so good", "snapshot": True}


@pytest.mark.parametrize("header", ["x", "-1", "99"])
async def test_a_bad_cursor_is_refused(serve, header):
    api = await serve()
    await api.ok("POST", "sessions", id="s")
    headers = {"Accept": "text/event-stream", "Last-Event-ID": header}
    assert await api.error("GET", "sessions/s/events", headers=headers) == (400, "argument.invalid")


async def flood(api):
    session = await api.server.services.harness.resume_session("s")
    for _ in range(20):
        await session.run("More")
    return (await session.history())[-1].seq


@pytest.fixture
async def stalling(serve):
    async def summarizer(request):
        return "A summary."

    async def start(buffer=4_000_000, **limits):
        small = Limits(subscriber_buffer_bytes=buffer)
        server = {"limits": ServerLimits(**limits)}
        api = await serve(default=BIG, limits=small, summarizer=summarizer, server=server)
        await api.ok("POST", "sessions", id="s")
        return api

    return start


async def test_a_stalled_stream_slows_nothing_and_ends_with_its_cursor(stalling):
    api = await stalling()
    async with api.stream("sessions/s/events") as stream:
        last = await flood(api)
        *blocks, end = await stream.until("end")
    seen = [int(block["id"]) for block in blocks if "id" in block]
    assert (end["data"]["error"], end["data"]["cursor"]) == ("subscription.lagged", seen[-1])
    async with api.stream(f"sessions/s/events?after={seen[-1]}") as stream:
        while seen[-1] < last:
            seen += [int(block["id"]) for block in await stream.until("turn.ended")]
    assert seen == list(range(1, last + 1))


async def test_a_stalled_websocket_subscription_ends_with_its_cursor(stalling):
    api = await stalling()
    async with api.socket() as ws:
        await ws.ask("subscribe", session_id="s", after=0)
        last = await flood(api)
        while (end := await ws.next())["type"] != "end":
            pass
    seen = [event["seq"] for event in ws.events("s") if event["seq"]]
    assert (end["error"], end["cursor"]) == ("subscription.lagged", len(seen))
    assert seen[-1] == len(seen) < last


async def test_a_client_that_never_reads_is_dropped(stalling, crashes):
    api = await stalling(buffer=2**30, heartbeat_interval=0.01, stall_timeout=0.05)
    services = api.server.services
    async with api.stream("sessions/s/events"):
        await flood(api)
        while services.connections.count:
            await api.ok("GET", "healthz")
        assert (services.connections.stalled, services.subscribers.counts) == (1, {})


async def test_one_websocket_drives_several_sessions(serve):
    api = await serve(
        call("ask_user", question="Which?"), Reply(hold=never()), "Done.", tools=[ask_user]
    )
    async with api.socket() as ws:
        for name in "st":
            await api.ok("POST", "sessions", id=name)
            assert (await ws.ask("subscribe", session_id=name))["data"] == {"cursor": 1}
        assert (await ws.ask("prompt", session_id="s", text="Go", prompt_id="p"))["data"][
            "id"
        ] == "p"
        question = (await ws.until("question.asked"))["payload"]["id"]
        await ws.ask("prompt", session_id="t", text="Hang")
        await api.model.asked(2)
        assert (await ws.ask("interrupt", session_id="t"))["data"] == {"interrupted": True}
        answer = {"session_id": "s", "question_id": question, "answer": "This"}
        assert (await ws.ask("answer", **answer))["type"] == "ack"
        assert (await ws.ask("answer", **answer))["code"] == 409
        assert (await ws.until("turn.ended", "s"))["payload"]["outcome"] == "done"
        assert (await ws.until("turn.ended", "t"))["payload"]["outcome"] == "interrupted"
        await ws.ask("unsubscribe", session_id="s")
        for name in "st":
            await api.ok("PUT", f"sessions/{name}/name", name="Named")
        await ws.until("session.name", "t")
    assert "session.name" not in [event["type"] for event in ws.events("s")]


async def test_commands_sent_without_waiting_keep_their_order(serve):
    api = await serve(Reply(hold=never()))
    await api.ok("POST", "sessions", id="s")
    async with api.socket() as ws:
        for number in range(100):
            frame = {"type": "prompt", "id": number, "session_id": "s", "text": str(number)}
            await ws.connection.send_json(frame)
        assert [(await ws.next())["id"] for _ in range(100)] == list(range(100))
    queued = (await api.ok("GET", "sessions/s"))["queued_messages"]
    assert [int(message["text"]) for message in queued] == list(range(1, 100))


async def test_a_watch_begins_with_the_open_sessions_and_gets_heartbeats(serve):
    api = await serve(server={"limits": ServerLimits(heartbeat_interval=0.01)})
    await api.ok("POST", "sessions", id="s")
    async with api.socket() as ws:
        await ws.ask("watch")
        await api.ok("PUT", "sessions/s/name", name="Named")
        while len(watched := [f for f in ws.frames if f["type"] == "watched"]) < 2:
            await ws.next()
        assert await ws.next() == {"type": "heartbeat"}
    assert [frame["event"]["payload"]["status"]["name"] for frame in watched] == [None, "Named"]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"{}", "not binary"),
        ("{", "one JSON object"),
        ("7", "one JSON object"),
        ("[" * 100_000, "nested more than 64"),
        ('{"type": []}', "type must be one of"),
        ('{"type": "ping", "id": {}}', "id must be"),
        ('{"type": "subscribe"}', "needs the string session_id"),
        ('{"type": "subscribe", "session_id": "s", "after": "1"}', "$.after"),
        ('{"type": "subscribe", "session_id": "s", "after": 9}', "past the last event"),
        ('{"type": "subscribe", "session_id": "t"}', "no session t"),
        ('{"type": "watch", "types": ["x"]}', "no event type 'x'"),
        ('{"type": "prompt", "session_id": "s"}', "Prompt text is required"),
    ],
    ids=range(12),
)
async def test_a_bad_frame_gets_its_cause_and_the_connection_lives(serve, frame, cause):
    api = await serve()
    await api.ok("POST", "sessions", id="s")
    async with api.socket() as ws:
        await (ws.connection.send_bytes if isinstance(frame, bytes) else ws.connection.send_str)(
            frame
        )
        assert cause in (await ws.next())["msg"]
        assert (await ws.ask("ping"))["type"] == "ack"


async def test_a_frame_past_the_limit_closes_the_connection(serve):
    api = await serve(server={"limits": ServerLimits(max_body_bytes=100)})
    async with api.socket() as ws:
        await ws.connection.send_str(" " * 101)
        message = await ws.connection.receive()
    assert (message.type, message.data) == (aiohttp.WSMsgType.CLOSE, 1009)
    assert "exceeds limit" in message.extra
