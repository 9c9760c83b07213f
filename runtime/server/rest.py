"""The REST gateway: from an HTTP request to its handler, and back as JSON or as an SSE stream."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import msgspec
from litestar import Request
from litestar.background_tasks import BackgroundTask
from litestar.exceptions import HTTPException
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from callboard.messages import http, requests
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import Event
from callboard.server import envelope, tenants
from callboard.server.access import Grant
from callboard.server.call import Admitted, Caller
from callboard.server.handlers import carry_out
from callboard.server.streams import Subscription, first_of

AnyRequest = Request[Any, Any, Any]
Kind = type[requests.Request[Any]]
Subscribing = AbstractAsyncContextManager[Subscription]


class RestGateway:
    async def handle(self, caller: Caller, kind: Kind, received: AnyRequest) -> ASGIApp:
        services = caller.services
        call, request = await self._admit(caller, kind, received)
        if call.is_tenant and isinstance(request, requests.CreateSession | requests.ForkSession):
            tenants.require_no_thread(request.id)
        if "text/event-stream" in caller.headers.get("accept", ""):
            match request:
                case requests.ReadEvents():
                    after = _cursor(request, caller.headers.get("last-event-id"))
                    subscribing = services.subscribers.subscribe(await call.session(), after)
                    return partial(_stream, call, subscribing)
                case requests.Watch():
                    return partial(_stream, call, watching(call, request))
        body = envelope.success(await carry_out(call, request))
        if kind is requests.ShutDown and services.shutdown:
            then = BackgroundTask(_shut_down, caller)
            return ASGIResponse(body=body, media_type="application/json", background=then)
        return partial(_reply, body)

    async def _admit(
        self, caller: Caller, kind: Kind, received: AnyRequest
    ) -> tuple[Admitted, Any]:
        """Authorise first, unless the decision needs the body."""
        action = kind.route.action
        if action is None:
            return Admitted(caller, Grant(), None, {}), kind()
        if action != "create":
            call = await caller.admit(action, received.path_params.get("session_id"))
            return call, await _request(caller, kind, received)
        try:
            request = await _request(caller, kind, received)
        except CallboardError:
            await caller.admit("create")
            raise
        return await caller.admit("create", request.id, request.metadata), request


def watching(call: Admitted, params: requests.Watch) -> Subscribing:
    metadata = call.within_scope(envelope.parse(params.metadata, "metadata"))
    return call.services.broadcaster.watch(params.types, metadata)


def failed(failure: http.Failure) -> ASGIResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(failure.code)
    body, status = msgspec.json.encode(failure), failure.code
    return ASGIResponse(
        body=body, status_code=status, media_type="application/json", headers=headers
    )


async def _request(caller: Caller, kind: Kind, received: AnyRequest) -> Any:
    in_path = {name: value for name, value in received.path_params.items() if name != "session_id"}
    if not kind.route.has_body:
        return envelope.from_query(received.query_params.multi_items(), kind, in_path)
    body = await json_body(caller, received, caller.services.limits.max_body_bytes)
    return envelope.from_fields(envelope.parse(body or "{}", "The body"), kind, in_path)


async def json_body(caller: Caller, received: AnyRequest, most: int) -> bytes:
    limits = caller.services.limits
    try:
        async with asyncio.timeout(limits.stall_timeout):
            body = await received.body()
    except TimeoutError:
        text = f"The body did not arrive within {limits.stall_timeout:g} s."
        raise CallboardError("request.timeout", text, retryable=True) from None
    except HTTPException as error:
        if error.status_code != 413:
            raise CallboardError("request.malformed", "The body was cut short.") from None
        text = f"The body is larger than the limit of {most:,} bytes."
        raise CallboardError("request.too_large", text) from None
    media_type = caller.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and media_type != "application/json":
        raise CallboardError("request.not_json", "Send the body as Content-Type: application/json")
    return body


def _cursor(params: requests.ReadEvents, last_event_id: str | None) -> int | None:
    """A browser that reconnects repeats its first URL, so the header wins."""
    if not last_event_id:
        return None if params.live else params.after
    try:
        return int(last_event_id)
    except ValueError:
        raise invalid_argument("Last-Event-ID must be the seq of an event.") from None


async def _reply(body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    """As an ASGIResponse does, in a fraction of the time."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": False})


async def _stream(
    call: Admitted, subscribing: Subscribing, scope: Scope, receive: Receive, send: Send
) -> None:
    def write(data: bytes, *, more: bool = True) -> Awaitable[None]:
        return send({"type": "http.response.body", "body": data, "more_body": more})

    def frame(event: Event) -> bytes:
        data = call.encoded(event)
        if subscription.cursor is None:
            return b'data: {"session_id":"%b",%b\n\n' % (event.session_id.encode(), data[1:])
        if event.seq:  # only a logged event may move a client's cursor
            return b"id: %d\ndata: %b\n\n" % (event.seq, data)
        return b"data: %b\n\n" % data

    def send_events(batch: Sequence[Event]) -> Awaitable[None]:
        return write(b"".join(map(frame, batch)))

    services = call.services
    with services.connections.hold():
        async with subscribing as subscription:
            headers = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]
            if subscription.cursor is not None:
                headers.append((http.CURSOR_HEADER.lower().encode(), b"%d" % subscription.cursor))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            beat = partial(write, b": heartbeat\n\n")
            await beat()  # some proxies hold the headers back until there is a body
            relay = asyncio.create_task(subscription.relay(send_events))
            await first_of(relay, hung_up(receive), services.connections.keep_alive(beat))
            if not relay.cancelled():  # the heartbeats have stopped, so none can follow the end
                end = b"event: end\ndata: %b\n\n" % msgspec.json.encode(relay.result())
                await services.connections.deliver(write(end, more=False))


async def hung_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _shut_down(caller: Caller) -> None:
    assert caller.services.shutdown
    await caller.services.shutdown.request_shutdown("api")
