"""Connections through a SOCKS proxy. It is imported only when a request needs one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp_socks import (
    ProxyConnectionError,
    ProxyConnector,
    ProxyError,
    ProxyTimeoutError,
    ProxyType,
)
from yarl import URL

from callboard.messages.errors import ModelError


def connector(proxy: URL) -> ProxyConnector:
    """As in curl, the proxy looks up names only with `socks4a` and `socks5h`."""
    assert proxy.host
    assert proxy.port
    return ProxyConnector(
        host=proxy.host,
        port=proxy.port,
        proxy_type=ProxyType.SOCKS4 if proxy.scheme.startswith("socks4") else ProxyType.SOCKS5,
        username=proxy.user,
        password=proxy.password,
        rdns=proxy.scheme in ("socks4a", "socks5h"),
        limit=0,
    )


@contextmanager
def translating_errors(proxy: URL, url: URL) -> Iterator[None]:
    try:
        yield
    except (ProxyConnectionError, ProxyTimeoutError, ProxyError) as error:
        text = f"Cannot reach {url.origin()} through the proxy {proxy.origin()} ({error})."
        raise ModelError("network", text) from error
