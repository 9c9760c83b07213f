"""A model behind HTTP. Each message is encoded once, so a turn costs the same at any length."""

from __future__ import annotations

from typing import Any

from attrs import Factory, define, evolve
from yarl import URL

from callboard.actors.state.transcript import size_of
from callboard.messages.conversation import ModelInfo, ModelReply, ModelRequest
from callboard.messages.errors import ModelError
from callboard.messages.values import Document, Image, ModelSettings, Usage
from callboard.providers.config.credentials import Credentials, redact
from callboard.providers.config.endpoints import Endpoint
from callboard.providers.http.transport import HttpPool, ReplyStream
from callboard.providers.protocols import endings, failures
from callboard.providers.protocols.anthropic import Anthropic
from callboard.providers.protocols.anthropic_reader import MessagesReader
from callboard.providers.protocols.corrections import Corrections, Memory, Sent
from callboard.providers.protocols.offered import Offer
from callboard.providers.protocols.omissions import Omissions
from callboard.providers.protocols.openai_chat import OpenAIChat
from callboard.providers.protocols.openai_chat_reader import ChatReader
from callboard.providers.protocols.openai_responses import OpenAIResponses, ResponsesReader
from callboard.providers.protocols.protocol import Reader, WireProtocol, bearer
from callboard.providers.protocols.remedies import Attempt

_PROTOCOLS: dict[str, tuple[type[WireProtocol], type[Reader]]] = {
    "openai-completions": (OpenAIChat, ChatReader),
    "openai-responses": (OpenAIResponses, ResponsesReader),
    "anthropic-messages": (Anthropic, MessagesReader),
}
_LEAST_REPLY_TOKENS = 1_024
_TEMPLATE_TOKENS = 128


@define
class _Encoded:
    """One conversation's history, ready to send."""

    endpoint: Endpoint
    settings: ModelSettings
    omissions: Omissions
    corrections: Corrections
    wire: WireProtocol
    data: bytearray = Factory(bytearray)
    count: int = 0
    files: frozenset[type[Image | Document]] = frozenset()
    tokens: int = 0  # as the server last counted the conversation
    chars: int = 0  # added since
    preamble: object = None
    offer: Offer = Offer(None, ())
    head: bytes = b""
    room: int = 0  # that the latest request gave its reply
    has_emitted: bool = False  # in the latest request

    def attempt(self) -> Attempt:
        sent = Sent(fields=self.wire.fields, max_tokens=self.room, tools=len(self.offer.tools))
        return Attempt(
            omissions=self.omissions,
            corrections=self.corrections,
            offer=self.offer,
            sent=sent,
            messages=self.count,
            files=self.files,
        )


class HttpModel:
    def __init__(
        self, endpoint: Endpoint, credentials: Credentials, transport: HttpPool, memory: Memory
    ) -> None:
        self.base_url = endpoint.base_url
        self._endpoint = endpoint
        self._memory = memory
        self._credentials = credentials
        self._transport = transport
        self._wire_class, self._reader_class = _PROTOCOLS[endpoint.api]
        base = URL(endpoint.base_url)
        path = self._wire_class.path
        prefix = base.path.rstrip("/").removesuffix(path)
        if path.startswith("/v1/"):
            prefix = prefix.removesuffix("/v1")
        self._url = base.with_path(prefix + path).with_query(base.query)

    @property
    def info(self) -> ModelInfo:
        return self._memory.info(self._endpoint.info)

    def is_for(self, endpoint: Endpoint) -> bool:
        return endpoint is self._endpoint or endpoint == self._endpoint

    async def respond(self, request: ModelRequest) -> ModelReply:
        # One slot for all models, so that a session holds no history for those it has left.
        slot = (HttpModel, request.purpose)
        known = self._memory.recall(request)
        encoded: _Encoded | None = request.cache.get(slot)
        if encoded is None or not self.is_for(encoded.endpoint):
            encoded = self._start(request, Omissions(self.info, self._endpoint.takes_pdfs), known)
        elif (encoded.settings, encoded.corrections) != (request.settings, known):
            encoded = self._start(request, encoded.omissions, known)
        request.cache[slot] = encoded
        has_shortened = False
        while True:
            try:
                reply = await self._post(request, encoded)
            except ModelError as error:
                failure = error  # raised outside the handler, so that no context holds a key
            else:
                request.cache[slot] = encoded
                if encoded.corrections != known:
                    self._memory.keep(self.info, request, encoded.corrections)
                return reply
            attempt = encoded.attempt()
            if encoded.has_emitted:
                raise attempt.explained(failure)
            if remedy := attempt.remedy(failure):
                encoded = self._start(request, *remedy)
            elif self._has_shorter_reply(request, encoded, failure) and not has_shortened:
                has_shortened = True
            else:
                raise attempt.explained(failure)

    def _start(
        self, request: ModelRequest, omissions: Omissions, corrections: Corrections
    ) -> _Encoded:
        wire = self._wire_class(self._endpoint, request, corrections.refused)
        return _Encoded(self._endpoint, request.settings, omissions, corrections, wire)

    def _has_shorter_reply(
        self, request: ModelRequest, encoded: _Encoded, error: ModelError
    ) -> bool:
        """Learn from an overflow, and return whether it was only the reply that did not fit."""
        if error.kind != "context_overflow":
            return False
        if (counted := self._memory.note_window(error, self._endpoint.info)) is None:
            return False
        if counted > self._prompt_tokens(encoded):
            encoded.tokens, encoded.chars = counted, 0
        left = self.info.context_window - self._prompt_tokens(encoded) - _TEMPLATE_TOKENS
        return self._reply_room(request, encoded) <= min(left, encoded.room - 1)

    async def _post(self, request: ModelRequest, encoded: _Encoded) -> ModelReply:
        endpoint = self._endpoint
        key, extra = await self._credentials.of(endpoint)
        is_token = endpoint.key_is_token and endpoint.session_key is None
        auth = encoded.wire.headers(None if is_token else key)
        auth |= bearer(key if is_token or endpoint.auth_header else None)
        layers = ({"content-type": "application/json"}, auth, extra)
        headers = {name.lower(): value for layer in layers for name, value in layer.items()}
        await self._catch_up(request, encoded)
        try:
            return await self._whole_reply(request, encoded, headers)
        except ModelError as error:
            if error.kind == "auth" and not endpoint.session_key:
                self._credentials.forget()
            raise failures.reworded(error, redact(error.message, endpoint, key, extra)) from None

    async def _whole_reply(
        self, request: ModelRequest, encoded: _Encoded, headers: dict[str, str]
    ) -> ModelReply:
        """One request, and one more each time that the provider pauses its reply."""
        wire, spent = encoded.wire, Usage()
        paused: list[dict[str, Any]] = []
        needs_reason = self._endpoint.compat.supports_finish_reason is not False
        encoded.has_emitted = False
        for _ in range(endings.MAX_PAUSES + 1):
            encoded.room = room = self._reply_room(request, encoded)
            with memoryview(encoded.data) as messages:
                if paused:
                    body = wire.continued(encoded.head, messages, room, paused)
                else:
                    body = wire.body(encoded.head, messages, room)
            reader = self._reader_class(needs_reason=needs_reason)
            stream = ReplyStream(reader, request, self._url, spent)
            try:
                reply = await self._transport.post(self._url, headers, body, stream)
            finally:
                encoded.has_emitted |= stream.has_emitted
            if tokens := reply.usage.total_tokens:
                encoded.tokens, encoded.chars = tokens, 0
            if reader.paused is None:
                if reply.stop_reason == "end" and reply.usage.output_tokens == room:
                    # llama.cpp's Responses never say so.
                    reply = evolve(reply, stop_reason="length")
                return endings.after_pauses(reply, spent)
            paused += reader.paused
            spent += reply.usage
        raise endings.paused_too_often()

    async def _catch_up(self, request: ModelRequest, encoded: _Encoded) -> None:
        preamble = (request.system, request.tools)
        if encoded.preamble != preamble:
            loose, most = encoded.omissions.loose_tools, encoded.corrections.max_tools
            encoded.offer = offer = Offer.of(self.info, request, loose, most)
            encoded.head = encoded.wire.head(offer.system, offer.tools)
            encoded.preamble = preamble
        for index in range(encoded.count, len(request.messages)):
            outgoing = await encoded.omissions.load(request, index)
            data = encoded.wire.encode(outgoing)
            encoded.data += b"," + data if index else data
            encoded.count += 1
            encoded.chars += size_of(outgoing.message)
            for file in outgoing.files:
                encoded.files |= {type(file)}
                encoded.chars += 3 * file.tokens if isinstance(file, Document) else 0

    def _prompt_tokens(self, encoded: _Encoded) -> int:
        """It errs on the high side."""
        return (encoded.tokens or len(encoded.head) // 3) + encoded.chars // 3

    def _reply_room(self, request: ModelRequest, encoded: _Encoded) -> int:
        """Some servers refuse a request whose prompt and max_tokens together pass the window."""
        window, most = self.info.context_window, encoded.wire.max_tokens
        room = window - self._prompt_tokens(encoded) - _TEMPLATE_TOKENS
        least = min(_LEAST_REPLY_TOKENS, window // 8 + 1)
        limits = (request.max_tokens or most, encoded.corrections.max_tokens or most)
        return min(most, *limits, max(room, least))
