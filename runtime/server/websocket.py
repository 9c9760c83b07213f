"""The WebSocket gateway: many sessions on one connection.

Each command gets one `ack` or `error` with its `id`. The commands for one session run in the order
in which they came, and those for different sessions do not wait for each other. Those that only
read for a page are outside that order, so none waits for a long log to be folded.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from attrs import asdict, frozen
from litestar.types import Receive, Send

from callboard.messages import http, requests
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import Event
from callboard.messages.json_safe import to_json
from callboard.server import envelope, reading
from callboard.server.call import Admitted, Caller
from callboard.server.display import Display
from callboard.server.handlers import carry_out
from callboard.server.limits import MAX_COMMANDS
from callboard.server.rest import Kind, Subscribing, watching
from callboard.server.streams import Subscription, first_of

SUBPROTOCOL = "callboard"
_EVERY_SESSION = "*"  # the key of a watch, which is no session's id


# These commands are about the connection itself, so they are not in the request table.


@frozen(kw_only=True)
class Subscribe(requests.SessionRequest[http.Subscribed]):
    after: int | None = None
    view: bool = False  # send `items` frames in place of `event` frames
    display: bool = False  # as `view`, with `span` and `rendered` items too


@frozen
class Unsubscribe(requests.SessionRequest[None]):
    pass


@frozen
class Ping(requests.Request[None]):
    pass


COMMANDS: dict[str, Kind] = {
    "subscribe": Subscribe,
    "unsubscribe": Unsubscribe,
    "ping": Ping,
    **reading.COMMANDS,
    **{kind.route.frame: kind for kind in requests.ROUTED if kind.route.frame},
}


def ids_of(kind: Kind) -> list[str]:
    """The fields of a frame that a route has in its path."""
    if kind in requests.ROUTED:
        return kind.path_names()
    return ["session_id"] if issubclass(kind, requests.SessionRequest) else []


class WebSocketGateway:
    async def handle(self, caller: Caller, receive: Receive, send: Send) -> None:
        """Raises only before the handshake, which then fails with an HTTP status."""
        await caller.admit("connect")
        with caller.services.connections.hold():
            await receive()
            chosen = SUBPROTOCOL if SUBPROTOCOL in caller.scope.get("subprotocols", ()) else None
            with suppress(OSError):
                await send({"type": "websocket.accept", "subprotocol": chosen, "headers": []})
                await _Connection(caller, send).serve(receive)


class _Connection:
    def __init__(self, caller: Caller, send: Send) -> None:
        self._caller = caller
        self._services = caller.services
        self._send = send
        self._slots = asyncio.Semaphore(MAX_COMMANDS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._latest: dict[str, asyncio.Task[None]] = {}  # the last command for each session
        self._relays: dict[str, asyncio.Task[None]] = {}

    async def serve(self, receive: Receive) -> None:
        beat = partial(self._say, type="heartbeat")
        try:
            await first_of(self._read(receive), self._services.connections.keep_alive(beat))
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

    async def _read(self, receive: Receive) -> None:
        while (message := await receive())["type"] == "websocket.receive":
            await self._slots.acquire()
            frame: dict[str, Any] = {}
            try:
                frame = self._parse(message.get("text"))
                self._schedule(frame)
            except CallboardError as error:
                self._slots.release()
                await self._refuse(frame, error)

    def _parse(self, text: object) -> dict[str, Any]:
        if not isinstance(text, str):
            raise CallboardError("request.malformed", "A frame must be text, not binary.")
        if len(text.encode()) > (most := self._services.limits.max_body_bytes):
            raise CallboardError("request.too_large", f"A frame may have at most {most:,} bytes.")
        return envelope.parse(text, "A frame")

    def _schedule(self, frame: dict[str, Any]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._slots.release()
            if self._latest.get(key) is task:
                del self._latest[key]

        kind = frame.get("type")
        if not (isinstance(kind, str) and kind in COMMANDS):
            raise invalid_argument(f"A frame's type must be one of: {', '.join(COMMANDS)}.")
        if _id_of(frame) is not frame.get("id"):
            raise invalid_argument("A frame's id must be a string or a whole number.")
        for name in ids_of(COMMANDS[kind]):
            if not isinstance(frame.get(name), str):
                raise invalid_argument(f"A {kind} frame needs the string {name}.")
        key = frame["session_id"] if ids_of(COMMANDS[kind]) else _EVERY_SESSION
        if kind in reading.COMMANDS:
            task = self._start(self._carry_out(frame, key, None))
        else:
            before = self._latest.get(key)
            task = self._latest[key] = self._start(self._carry_out(frame, key, before))
        task.add_done_callback(done)

    async def _carry_out(
        self, frame: dict[str, Any], key: str, before: asyncio.Task[None] | None
    ) -> None:
        if before:
            await asyncio.wait([before])
        fields = {k: v for k, v in frame.items() if k not in ("type", "id")}
        ids = {name: fields.pop(name) for name in ids_of(COMMANDS[frame["type"]])}
        session_id = ids.pop("session_id", None)
        try:
            match request := envelope.from_fields(fields, COMMANDS[frame["type"]], ids):
                case Ping():
                    await self._ack(frame, http.Done())
                case Unsubscribe():
                    await self._unsubscribe(key)
                    await self._ack(frame, http.Done())
                case Subscribe(after=after):
                    call = await self._caller.admit("read", session_id)
                    subscribing = self._services.subscribers.subscribe(await call.session(), after)
                    await self._subscribe(call, frame, key, request, subscribing)
                case requests.Watch():
                    call = await self._caller.admit("watch")
                    await self._subscribe(call, frame, key, request, watching(call, request))
                case _ if isinstance(request, reading.Command):
                    call = await self._caller.admit("read", session_id, by_log=True)
                    await self._ack(frame, await reading.carry_out(call, request))
                case _:
                    assert request.route.action
                    call = await self._caller.admit(request.route.action, session_id)
                    await self._ack(frame, await carry_out(call, request))
        except Exception as error:
            await self._refuse(frame, error)

    async def _subscribe(
        self,
        call: Admitted,
        frame: dict[str, Any],
        key: str,
        request: Subscribe | requests.Watch,
        subscribing: Subscribing,
    ) -> None:
        """A second subscription to a session replaces the first."""

        async def relay() -> None:
            try:
                async with AsyncExitStack() as stack:
                    try:
                        subscription = await stack.enter_async_context(subscribing)
                        send = await self._sender(call, request, key, subscription)
                    except Exception as error:
                        await self._refuse(frame, error)
                        return
                    await self._ack(frame, http.Subscribed(cursor=subscription.cursor))
                    begun.set()
                    end = await subscription.relay_each(send)
                await self._say(type="end", session_id=about, **asdict(end))
            finally:
                begun.set()
                del self._relays[key]

        await self._unsubscribe(key)
        if len(self._relays) >= (most := self._services.limits.max_subscriptions):
            text = f"This connection already has {most:,} subscriptions. End one, or open another."
            raise CallboardError("subscription.limit", text)
        begun = asyncio.Event()
        about = None if key == _EVERY_SESSION else key
        self._relays[key] = self._start(relay())
        await begun.wait()

    async def _unsubscribe(self, key: str) -> None:
        if relay := self._relays.get(key):
            relay.cancel()
            await asyncio.wait([relay])

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _sender(
        self,
        call: Admitted,
        request: Subscribe | requests.Watch,
        key: str,
        subscription: Subscription,
    ) -> Callable[[Event], Awaitable[None]]:
        """What sends a subscription's events, in the form that it asked for."""
        if isinstance(request, requests.Watch):
            return partial(self._send_event, call, "watched")
        if request.display:
            display = await Display.at(call, subscription.cursor or 0)
            return partial(self._send_displayed, display)
        if not request.view:
            return partial(self._send_event, call, "event")
        view = await self._services.subscribers.view_at(key, subscription.cursor or 0, call.as_sent)

        async def send_items(event: Event) -> None:
            """One frame for each event, so that a client's cursor never falls inside one."""
            if items := view.apply(call.as_sent(event)):
                await self._say(type="items", session_id=key, seq=event.seq, items=items)

        return send_items

    async def _send_displayed(self, display: Display, event: Event) -> None:
        if items := await display.apply(event):
            await self._say(type="items", session_id=event.session_id, seq=event.seq, items=items)

    async def _send_event(self, call: Admitted, kind: str, event: Event) -> None:
        data = call.encoded(event).decode()
        await self._write(f'{{"type":"{kind}","session_id":"{event.session_id}","event":{data}}}')

    async def _ack(self, frame: dict[str, Any], data: object) -> None:
        await self._say(type="ack", id=_id_of(frame), data=data)

    async def _refuse(self, frame: dict[str, Any], error: Exception) -> None:
        await self._say(type="error", id=_id_of(frame), **asdict(self._services.failure(error)))

    async def _say(self, **fields: object) -> None:
        await self._write(to_json(fields).decode())

    async def _write(self, text: str) -> None:
        with suppress(OSError, RuntimeError):  # it has closed, which the reader is about to learn
            await self._send({"type": "websocket.send", "text": text, "bytes": None})


def _id_of(frame: dict[str, Any]) -> str | int | None:
    found = frame.get("id")
    return found if type(found) in (str, int) else None
