"""Which proxy a request goes through, by the variables that curl reads."""

from __future__ import annotations

import ipaddress
import urllib.request
from contextlib import suppress

from yarl import URL

from callboard.messages.errors import ModelError

SOCKS = ("socks4", "socks4a", "socks5", "socks5h")
_DEFAULT_PORT = 1080  # curl's, for SOCKS and for a proxy that is written with no scheme


def proxy_for(url: URL) -> URL | None:
    """aiohttp's own `trust_env` would look this up, in a thread, for every request."""
    host = (url.host or "").rstrip(".")
    if host in ("localhost", "127.0.0.1", "::1"):
        return None
    proxies = urllib.request.getproxies()
    name = url.scheme if url.scheme in proxies else "all"
    exempt = proxies.get("no", "").lower().replace(",", " ").split()
    if name not in proxies or any(_covers(entry, host, url.port) for entry in exempt):
        return None
    if not exempt and urllib.request.proxy_bypass(host):  # by the settings of macOS
        return None
    written = proxies[name].strip()
    with suppress(ValueError):
        proxy = URL(written if "://" in written else f"http://{written}")
        if proxy.scheme in ("http", "https", *SOCKS) and proxy.host:
            has_port = proxy.explicit_port or ("://" in written and proxy.scheme not in SOCKS)
            return proxy if has_port else proxy.with_port(_DEFAULT_PORT)
    # Not its value, which may hold a password.
    text = (
        f"{name.upper()}_PROXY must be an http, https, socks4, socks4a, socks5 or socks5h address. "
        f"Change it, or add {host} to NO_PROXY."
    )
    raise ModelError("network", text, retryable=False)


def _covers(entry: str, host: str, port: int | None) -> bool:
    """An entry is `*`, a domain, an address or a network. The first three may have a port."""
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return entry == "*" or f".{host}".endswith("." + entry.lstrip("*").strip("."))
    with suppress(ValueError):
        return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
    return entry == "*"
