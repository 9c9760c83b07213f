"""What every request passes first: the Host and Origin checks, the log, and errors as JSON."""

from __future__ import annotations

import base64
import ipaddress
import time
from collections.abc import Awaitable, Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec
from attrs import frozen
from litestar.types import ASGIApp, Message, Receive, Send

from callboard.messages import http
from callboard.messages.errors import CallboardError
from callboard.server.call import Caller
from callboard.server.rest import failed
from callboard.server.services import Services

CALLER = "callboard.caller"  # its key in the scope
TOKEN_SUBPROTOCOL = "callboard.token."  # then the token in base64url: a browser can set no header
_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


@frozen(kw_only=True)
class Hosts:
    """The names by which a server may be reached. A page on any other is rebinding its DNS."""

    names: Collection[str]
    any_address: bool = False  # an IP address cannot be rebound

    def allow(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if "@" in host or name in self.names or "*" in self.names:
                return "@" not in host
            return ipaddress.ip_address(name).is_loopback or self.any_address
        return False


@frozen(kw_only=True)
class Gate:
    app: ASGIApp
    services: Services
    hosts: Hosts | None
    origins: Collection[str]

    async def __call__(self, scope: Any, receive: Any, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        status, began = 0, time.perf_counter()

        def send_noting(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_HEADERS]
            elif message["type"] == "websocket.accept":
                status = 101
            return send(message)

        self.services.monitor.start()
        headers = _headers(scope)
        inner: Any = {**scope, "state": {}, CALLER: Caller(self.services, headers, scope)}
        try:
            self._check(headers)
            if scope["type"] == "http":
                await self.app(inner, receive, send_noting)
            elif scope["path"].removeprefix(scope.get("root_path", "")) == f"{http.API}/ws":
                await self.services.websocket.handle(inner[CALLER], receive, send_noting)
            else:
                raise CallboardError("request.not_found", f"The WebSocket is at {http.API}/ws.")
        except Exception as error:
            failure = self.services.failure(error)
            if not status:
                await _refuse(failure, scope, receive, send_noting)
                status = failure.code
        finally:
            self.services.monitor.replies.labels(status).inc()
            route = inner.get("path_template") or "-"  # a path or a query could hold a token
            method, took = scope.get("method", "WebSocket"), (time.perf_counter() - began) * 1e3
            self.services.log.debug("%s %s %d %.1f ms", method, route, status, took)

    def _check(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self.hosts and not self.hosts.allow(host):
            text = f"The Host {host[:200]!r} is not this server. Add it to the allowed hosts."
            raise CallboardError("request.foreign_host", text)
        own = (f"http://{host}", f"https://{host}")
        if origin is not None and origin.lower() not in (*own, *self.origins):
            text = f"The Origin {origin[:200]!r} is another site. Add it to the allowed origins."
            raise CallboardError("request.foreign_origin", text)


def _headers(scope: Mapping[str, Any]) -> dict[str, str]:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    for offer in scope.get("subprotocols", ()):
        if offer.startswith(TOKEN_SUBPROTOCOL):
            with suppress(ValueError):
                token = base64.urlsafe_b64decode(offer.removeprefix(TOKEN_SUBPROTOCOL) + "==")
                headers["authorization"] = f"Bearer {token.decode('latin-1')}"
    return headers


async def _refuse(failure: http.Failure, scope: Any, receive: Receive, send: Any) -> None:
    if scope["type"] == "http":
        await failed(failure)(scope, receive, send)
    elif "websocket.http.response" in (scope.get("extensions") or {}):
        start = {"status": failure.code, "headers": [(b"content-type", b"application/json")]}
        await send({"type": "websocket.http.response.start", **start})
        await send({"type": "websocket.http.response.body", "body": msgspec.json.encode(failure)})
    else:
        await send({"type": "websocket.close", "code": 1008, "reason": failure.error})
