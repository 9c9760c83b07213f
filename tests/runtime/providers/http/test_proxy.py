import asyncio
import base64
import os
import socket

import pytest
from yarl import URL

from callboard.providers.http.proxy import proxy_for
from tests.support import fails
from tests.support.socks import socks_to


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def test_the_variables_are_read_as_curl_reads_them(monkeypatch):
    proxy = "http://p.test:3128"
    for url, variables, expected in [
        ("https://a.test", {"ALL_PROXY": proxy}, proxy),
        ("https://a.test", {"ALL_PROXY": "socks5://q.test", "https_proxy": proxy}, proxy),
        ("https://a.test", {"HTTPS_PROXY": "p.test:3128"}, proxy),
        ("https://a.test", {"HTTPS_PROXY": "p.test"}, "http://p.test:1080"),
        ("https://a.test", {"ALL_PROXY": "SOCKS5H://p.test"}, "socks5h://p.test:1080"),
        ("http://127.0.0.1:9", {"ALL_PROXY": "socks5://p.test"}, None),
        ("https://a.test", {"HTTP_PROXY": proxy}, None),
        ("http://localhost:9", {"ALL_PROXY": proxy}, None),
        *(
            (url, {"ALL_PROXY": proxy, "NO_PROXY": exempt}, None if is_direct else proxy)
            for url, exempt, is_direct in [
                ("https://x.a.test", "b.test .A.test", True),
                ("https://a.test.", "b.test, .a.test", True),
                ("https://aa.test", "a.test", False),
                ("https://a.test:81", "a.test:81", True),
                ("https://a.test", "a.test:81", False),
                ("https://a.test", "*", True),
                ("http://192.0.2.9", "192.0.2.0/24", True),
                ("http://192.0.2.9", "2.9,192.0.2.0/29", False),
                ("http://[2001:db8::1]", "2001:db8::/32", True),
                ("http://[2001:db8::80]", "2001:db8::80", True),
            ]
        ),
    ]:
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            assert proxy_for(URL(url)) == (expected and URL(expected)), (url, variables)


def test_a_proxy_that_cannot_be_used_is_never_skipped(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "ftp://me:hunter2@p.test")
    with fails("model.network", "ALL_PROXY must be") as caught:
        proxy_for(URL("https://a.test"))
    assert ("hunter2" in caught.value.message, caught.value.retryable) == (False, False)


async def test_a_request_goes_through_the_proxy_with_its_password(
    ask, declare, server, monkeypatch
):
    monkeypatch.setenv("ALL_PROXY", server.url.replace("http://", "me:p%40ss@"))
    declare({"baseUrl": "http://model.test/v1"})
    await ask("chat/m")
    assert server.headers[0]["Host"] == "model.test"
    assert (
        server.headers[0]["Proxy-Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    )


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_refuses_is_named(ask, declare, monkeypatch, scheme):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        await reader.read()
        writer.close()
        closed.set()

    closed = asyncio.Event()
    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        monkeypatch.setenv("ALL_PROXY", f"http://me:hunter2@{address}")
        declare({"baseUrl": f"{scheme}://model.test/v1"})
        with fails("model.network", f"proxy http://{address} answered HTTP 407") as caught:
            await ask("chat/m")
        await closed.wait()
    assert not caught.value.retryable


@pytest.fixture
async def socks(server, declare, monkeypatch):
    if not isinstance(asyncio.get_running_loop(), asyncio.BaseEventLoop):
        pytest.skip("uvloop has its own resolver, which would be asked for the made-up name.")
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("127.0.0.1", *rest))
    declare({"baseUrl": "http://model.test/v1"})
    async with socks_to(URL(server.url).port) as proxy:
        yield proxy


@pytest.mark.parametrize("scheme", ["socks4", "socks4a", "socks5", "socks5h"])
async def test_requests_share_a_connection_through_a_socks_proxy(socks, ask, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:p%40ss@{socks.address}")
    for _ in range(2):
        assert (await ask("chat/m"))["model"] == "m"
    assert socks.asked == ["model.test" if scheme[-1] in "ah" else "127.0.0.1"]


async def test_a_socks_proxy_that_refuses_is_named_without_its_password(socks, ask, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5h://me:hunter2@{socks.address}")
    with fails("model.network", f"proxy socks5h://{socks.address} .*authentication") as caught:
        await ask("chat/m")
    assert "hunter2" not in caught.value.message
