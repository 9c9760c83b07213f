"""The routes of both protocols: from an HTTP request to a thread, and back as an SSE stream."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol
from urllib.parse import unquote

from attrs import frozen
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Scope, Send

from callboard.host.fitness import BLOCKED
from callboard.messages import http, requests
from callboard.messages.checks import checked_agent
from callboard.messages.errors import CallboardError
from callboard.messages.json_safe import JsonObject, to_json
from callboard.messages.values import Interrupted
from callboard.server import envelope
from callboard.server.call import Admitted, Caller
from callboard.server.front_ends.ag_ui import AgUiRun
from callboard.server.front_ends.ag_ui_input import RunAgentInput
from callboard.server.front_ends.ai_sdk import AiSdkRun
from callboard.server.front_ends.ai_sdk_input import UiChatRequest
from callboard.server.front_ends.conversation import Conversation, Exchange
from callboard.server.front_ends.following import Ending, Follower, Writer
from callboard.server.front_ends.inputs import ChatInput
from callboard.server.front_ends.recent import Deliveries, Folds
from callboard.server.front_ends.thread import Thread
from callboard.server.limits import MAX_CHAT_VALUES
from callboard.server.rest import AnyRequest, hung_up, json_body
from callboard.server.streams import first_of

SESSION_HEADER, _VERSION_HEADER = "callboard-session", "x-vercel-ai-ui-message-stream"
EXPOSED_HEADERS = (SESSION_HEADER, _VERSION_HEADER)
_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no"}


class Run(Writer, Protocol):
    """One request in one protocol."""

    chat: ChatInput

    @property
    def run_id(self) -> str | None: ...

    def wants_again(self, log: Conversation, exchange: Exchange, sent: Deliveries) -> bool:
        """Whether a history that ends with this exchange's prompt asks for another reply."""

    def followed(self, log: Conversation, about: Exchange | None) -> list[Exchange]: ...


@frozen(kw_only=True)
class FrontEnd:
    title: str
    id_name: str
    body: type
    read: Callable[[JsonObject], Run]
    resume: Callable[[str], Run] | None = None  # for a GET
    headers: Mapping[str, str] = {}
    last_bytes: bytes = b""


PROTOCOLS = {
    "ag-ui": FrontEnd(title="AG-UI 1.0", id_name="thread_id", body=RunAgentInput, read=AgUiRun),
    "ai-sdk": FrontEnd(
        title="the AI SDK's UI message stream",
        id_name="chat_id",
        body=UiChatRequest,
        read=AiSdkRun,
        resume=lambda chat_id: AiSdkRun({"id": chat_id}),
        headers={_VERSION_HEADER: "v1"},
        last_bytes=b"data: [DONE]\n\n",
    ),
}
# It reads the path as it was sent, since a thread's id may hold an encoded slash.
_PATH = re.compile(
    rf"{http.API}/({'|'.join(PROTOCOLS)})(?:/([^/]+))??(?:/([^/]+)/stream)?/?\Z", re.ASCII
)


class FrontEndGateway:
    def __init__(self) -> None:
        self._sent, self._folds = Deliveries(), Folds()

    async def handle(self, caller: Caller, received: AnyRequest) -> ASGIApp:
        anyone = await caller.admit("read")  # its Grant says whose threads these are
        path, method = _PATH.search(caller.scope["raw_path"].decode("latin-1")), received.method
        if path and (method == "POST") == (path[3] is None):
            protocol, thread_id = PROTOCOLS[path[1]], unquote(path[3] or "")
            agent = path[2] and checked_agent("The agent", unquote(path[2]))
            if method == "POST":
                body = await json_body(caller, received, caller.services.limits.max_chat_bytes)
                return await self._post(anyone, protocol, agent, body)
            if method == "DELETE":
                return await _stop(await Thread.find(anyone, thread_id, self._folds))
            if protocol.resume:
                return await self._get(anyone, protocol, protocol.resume(thread_id))
        raise CallboardError("request.not_found", f"There is no such route for {method}.")

    async def _post(
        self, anyone: Admitted, protocol: FrontEnd, agent: str | None, body: bytes
    ) -> ASGIApp:
        def read() -> Run:
            return protocol.read(envelope.parse(body, "The body", MAX_CHAT_VALUES))

        run = await anyone.host.threads.run(read)
        with anyone.services.connections.hold():  # so that a full server refuses before it acts
            if thread := await Thread.find(anyone, run.chat.thread_id, self._folds):
                await thread.carry_on()
            elif run.chat.history or run.chat.answers or protocol.resume:
                thread = await Thread.create(anyone, run.chat, agent)
            else:
                return _empty(run)
            about = await thread.take(
                run.chat, lambda e: run.wants_again(thread.log, e, self._sent)
            )
        return await self._follow(protocol, thread, run, run.followed(thread.log, about))

    async def _get(self, anyone: Admitted, protocol: FrontEnd, run: Run) -> ASGIApp:
        """A reply that was written may not have arrived. A client that has it replaces its copy."""
        thread = await Thread.find(anyone, run.chat.thread_id, self._folds)
        if thread:
            await thread.carry_on()
        if not (thread and (exchanges := thread.log.exchanges)):
            return ASGIResponse(status_code=204)
        theirs = [each for each in exchanges if each.digest][-1:]
        due = next((each for each in theirs if not self._sent.has(each)), exchanges[-1])
        return await self._follow(protocol, thread, run, [due])

    async def _follow(
        self, protocol: FrontEnd, thread: Thread, run: Run, exchanges: Sequence[Exchange]
    ) -> ASGIApp:
        config = await thread.session.config()
        is_for_others = config.refusal and config.refusal.code == BLOCKED and config.is_carried
        is_due = not (thread.log.is_waiting or all(each.ending for each in exchanges))
        if (
            is_due
            and config.refusal
            and not is_for_others
            and not await thread.session.is_elsewhere()
        ):
            raise config.refusal
        return partial(self._stream, protocol, thread, run, exchanges)

    async def _stream(
        self,
        protocol: FrontEnd,
        thread: Thread,
        run: Run,
        exchanges: Sequence[Exchange],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def flush() -> None:
            if run.out:
                await write(_drained(run))

        async def relay() -> bool:
            try:
                await follower.run(subscription, flush)
            except Exception as error:
                run.fail(services.failure(error))
                return False
            return True

        services, session = thread.reader.services, thread.session
        follower = Follower(thread, exchanges, run)
        named = {**_HEADERS, **protocol.headers, SESSION_HEADER: session.id}
        headers = [(name.encode(), value.encode()) for name, value in named.items()]
        with services.connections.hold():
            async with services.subscribers.subscribe(session, follower.after) as subscription:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                relaying = asyncio.create_task(relay())
                beats = services.connections.keep_alive(partial(write, b": heartbeat\n\n"))
                await first_of(relaying, hung_up(receive), beats)
                self._folds.keep(thread.log)
                if relaying.cancelled():
                    return
                for exchange in exchanges if relaying.result() else ():
                    self._sent.add(exchange, run.run_id)
                end = _drained(run) + protocol.last_bytes
                await services.connections.deliver(write(end, more=False))


async def _stop(thread: Thread | None) -> ASGIApp:
    result = Interrupted(interrupted=False)
    if thread:
        result = await thread.do(requests.Abort(), "drive")
    return ASGIResponse(body=envelope.success(result), media_type="application/json")


def _empty(run: Run) -> ASGIApp:
    """For a page that asks for the history of a thread that has none yet."""
    run.start(())
    run.end(Ending(outcome="done"))
    return ASGIResponse(body=_drained(run), media_type="text/event-stream")


def _drained(run: Run) -> bytes:
    data = b"".join(b"data: %b\n\n" % to_json(event) for event in run.out)
    run.out.clear()
    return data
