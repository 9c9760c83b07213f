"""What the listener accepts as HTTP, on bare sockets."""

import asyncio
import re
from contextlib import asynccontextmanager

from yarl import URL

from callboard.server.limits import MAX_HEAD_BYTES

HEALTH = "GET /api/v1/healthz HTTP/1.1\r\n"
HOST, LAST = "Host: localhost\r\n", "Connection: close\r\n\r\n"
CREATE = f"POST /api/v1/sessions HTTP/1.1\r\n{HOST}Content-Type: application/json\r\n"
CHUNKED = "Transfer-Encoding: chunked\r\n"


@asynccontextmanager
async def connected(api, sent):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(api.address).port)
    try:
        writer.write(sent.replace("TOKEN", f"Authorization: Bearer {api.token}\r\n").encode())
        yield reader, writer
    finally:
        writer.close()
        await writer.wait_closed()


async def statuses(api, sent):
    """Of all replies, until the server closes the connection."""
    async with connected(api, sent) as (reader, _):
        return [int(code) for code in re.findall(rb"HTTP/1.1 (\d+) ", await reader.read())]


async def test_a_request_must_be_valid_with_one_host_and_a_bounded_head(serve):
    api, too_long = await serve(), "x" * MAX_HEAD_BYTES
    cases = {
        "a large head": (f"{HEALTH}{HOST}Cookie: {too_long[200:]}\r\n{LAST}", 200),
        "a head past the limit": (f"{HEALTH}{HOST}Cookie: {too_long}\r\n{LAST}", 400),
        "an endless header": (f"{HEALTH}Cookie: {too_long}"[: MAX_HEAD_BYTES + 1], 400),
        "an endless path": (f"GET /{too_long}"[: MAX_HEAD_BYTES + 1], 400),
        "no host": (HEALTH + LAST, 400),
        "two hosts": (f"{HEALTH}Host: example.com\r\n{HOST}{LAST}", 400),
        "two lengths": (f"{CREATE}Content-Length: 2\r\n{CHUNKED}{LAST}", 400),
        "not HTTP": ("Hello.\r\n\r\n", 400),
        "a tunnel": (f"CONNECT localhost:1 HTTP/1.1\r\n{HOST}\r\n", 400),
        "chunks": (f"{CREATE}TOKEN{CHUNKED}{LAST}2\r\n{{}}\r\n0\r\n\r\n", 200),
        "a token in a trailer": (f"{CREATE}{CHUNKED}{LAST}2\r\n{{}}\r\n0\r\nTOKEN\r\n", 401),
    }
    found = {name: await statuses(api, sent) for name, (sent, _) in cases.items()}
    assert found == {name: [status] for name, (_, status) in cases.items()}


async def test_a_client_of_http_1_0_gets_a_stream_without_chunks(serve):
    api = await serve()
    await api.ok("POST", "sessions", id="s")
    assert await statuses(api, f"{HEALTH.replace('1.1', '1.0')}{HOST}\r\n") == [200]
    sent = f"GET /api/v1/sessions/s/events HTTP/1.0\r\n{HOST}TOKENAccept: text/event-stream\r\n\r\n"
    async with connected(api, sent) as (reader, _):
        assert b"chunked" not in await reader.readuntil(b"\r\n\r\n")
        await api.server.services.harness.close()
        body = await reader.read()
    assert re.fullmatch(rb": heartbeat\n\nid: 1\n(data: .*\n\n)+event: end\ndata: .*\n\n", body)


async def test_an_offer_of_http_2_is_ignored_and_the_connection_goes_on(serve):
    api = await serve()
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    sent = f'{CREATE}TOKEN{offer}Content-Length: 10\r\n\r\n{{"id":"s"}}'
    async with connected(api, sent) as (reader, writer):
        await reader.readuntil(b'"msg":"ok"')
        writer.write(f"{HEALTH}{HOST}{LAST}".encode())
        assert b"HTTP/1.1 200 OK" in await reader.read()
    assert [info.id for info in await api.server.services.harness.list_sessions()] == ["s"]


async def test_pipelined_requests_are_not_queued_and_hide_no_hang_up(serve):
    api, request = await serve(), f"{HEALTH}{HOST}\r\n"
    assert await statuses(api, request * 100) == [200]
    watch = f"GET /api/v1/events HTTP/1.1\r\n{HOST}TOKENAccept: text/event-stream\r\n\r\n"
    async with connected(api, watch + request) as (reader, _):
        assert b"connection: close" in await reader.readuntil(b": heartbeat")
    while api.server.services.connections.count:
        await api.ok("GET", "healthz")
