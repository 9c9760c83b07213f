import asyncio
from contextvars import ContextVar

from attrs import evolve

from callboard.messages import codec
from callboard.server import Grant, create_app, streams
from callboard.testing import ScriptedModel


async def test_clients_share_an_encoding_but_never_a_redaction(serve, monkeypatch):
    reader, encoded = ContextVar("reader"), []

    async def authorize(access):
        reader.set(name := access.headers["authorization"].split()[1])
        return name != "tenant" or Grant(metadata={"tenant": "north"})

    class ForEachReader(streams.Events):
        def encode(self, event):
            return super().encode(event).replace(b"NAME", reader.get().encode())

    def counting(event, encode=codec.encode):
        encoded.append(event.type)
        return encode(event)

    services = {"auth": authorize, "events": ForEachReader()}
    api = await serve("NAME", instructions="RULES", server={"services": services})
    monkeypatch.setattr(codec, "encode", counting)
    path = "events?types=session.created&types=text.delta"
    async with (
        evolve(api, token="ann").stream(path) as ann,
        evolve(api, token="tenant").stream(path) as tenant,
        evolve(api, token="bob").stream(path) as bob,
    ):
        session = await api.server.services.harness.create_session(metadata={"tenant": "north"})
        await session.run("Go")
        seen = [await stream.until("text.delta") for stream in (ann, tenant, bob)]
    assert [events[0]["data"]["payload"]["instructions"] for events in seen] == [
        "RULES",
        None,
        "RULES",
    ]
    assert [events[-1]["data"]["payload"]["text"] for events in seen] == ["ann", "tenant", "bob"]
    assert encoded.count("text.delta") == 1


async def test_events_that_are_ready_go_in_one_write(host, work):
    harness = await host(ScriptedModel("One.", "Two and more."))
    session, writes = await harness.create_session(id="s"), asyncio.Queue()
    await session.run("Go")
    app = create_app(harness, token="t" * 32, work_roots=[work])
    headers = [(b"accept", b"text/event-stream"), (b"authorization", b"Bearer " + b"t" * 32)]
    scope = {"type": "http", "method": "GET", "path": "/api/v1/sessions/s/events"}
    scope |= {"headers": headers, "query_string": b""}
    serving = asyncio.create_task(app(scope, asyncio.Future, writes.put))

    async def write_with(kind):
        while kind not in (body := (await writes.get()).get("body", b"")):
            pass
        return body

    assert b'"session.created"' in await write_with(b'"turn.ended"')
    await session.run("More")
    assert b'"task.completed"' in await write_with(b'"turn.ended"')
    await harness.close()
    await serving
