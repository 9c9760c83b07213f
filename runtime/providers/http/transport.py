"""The connection pool of one Harness, and the reading of a streamed response."""

from __future__ import annotations

import asyncio
import io
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module

import aiohttp
from yarl import URL

from callboard.actors.turn.model_call import SILENCE_AHEAD
from callboard.messages.conversation import ModelReply, ModelRequest, Part, ToolCall
from callboard.messages.errors import ModelError, describe, harness_closed, out_of_descriptors
from callboard.messages.values import Usage
from callboard.providers.http.proxy import SOCKS, proxy_for
from callboard.providers.http.pump import Pump
from callboard.providers.protocols import failures, sse
from callboard.providers.protocols.protocol import Reader
from callboard.threads.shared_reads import SharedReads

CONNECT_TIMEOUT = 15.0
MAX_REPLY_BYTES = 128 * 2**20
_ERROR_BYTES = 65_536
_LINGER = 0.25  # seconds to wait for the end of a finished stream, to keep its connection


class ReplyStream:
    """Turns the bytes of one response into parts, and emits them."""

    def __init__(self, reader: Reader, request: ModelRequest, url: URL, spent: Usage) -> None:
        """`spent` is what the same reply used before it was paused."""
        self.has_emitted = False
        self._reader = reader
        self._emit = request.emit
        self._meter = request.meter
        self._spent = spent if spent.total_tokens else None
        self._decoder = sse.SseDecoder()
        self._size = 0
        self._saw_done = False
        # Ollama sends nothing at all while its model writes a call. A local server is taken to do
        # the same, until it sends a keep-alive or a call.
        self._has_tools = bool(request.tools)
        self._may_hold_calls = self._has_tools and url.scheme == "http"
        self._is_ollama = False
        self._has_begun = False

    async def read(self, response: aiohttp.ClientResponse, pump: Pump) -> ModelReply:
        self._update_meter()
        parts: list[Part] = []
        try:
            await pump.run(response, self._take)
            if not (self._saw_done or self._reader.done):
                self._take(b"\n\n")  # the last event may lack its blank line
            reply = self._reader.finish(parts, saw_done=self._saw_done)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ModelError("protocol", f"The stream is malformed ({describe(error)}).") from error
        if parts:
            self.has_emitted = True
            self._emit(parts)
        if not (response.closed or response.content.is_eof()):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER):
                    await pump.run(response, lambda _: True)
        return reply

    def _take(self, chunk: bytes) -> bool:
        """Return whether the reply is complete."""
        if not self._size:
            self._is_ollama = self._has_tools and b'"fp_ollama"' in chunk
        self._size += len(chunk)
        if self._size > MAX_REPLY_BYTES:
            raise ModelError("invalid_request", f"The reply passed {MAX_REPLY_BYTES:,} bytes.")
        parts: list[Part] = []
        progressed = False
        try:
            for data in self._decoder.feed(chunk):
                if data == b"[DONE]":
                    self._saw_done = True
                elif data:
                    progressed |= self._reader.read_json(data, parts)
        finally:
            self._update_meter()
        if parts:
            self.has_emitted = True
        if self._may_hold_calls and (sse.has_keep_alive(chunk) or ToolCall in map(type, parts)):
            self._may_hold_calls = False
            progressed = self._has_begun or progressed  # which takes back the longer wait
        if progressed:  # even with no parts, which tells the caller that the model has not stalled
            self._has_begun = True
            self._emit(parts)
        may_pause = self._may_hold_calls or self._is_ollama or self._reader.expects_silence
        if may_pause and self._has_begun:
            self._emit(SILENCE_AHEAD)
        return self._saw_done or self._reader.done

    def _update_meter(self) -> None:
        usage = self._reader.usage
        self._meter.usage = self._spent + usage if self._spent else usage


class HttpPool:
    def __init__(self, reads: SharedReads) -> None:
        self._reads = reads
        self._clients: dict[URL | None, aiohttp.ClientSession] = {}  # by SOCKS proxy
        self._pump = Pump()
        self._closed = False
        self._proxy = lru_cache(maxsize=256)(proxy_for)

    async def post(
        self, url: URL, headers: Mapping[str, str], body: bytes, stream: ReplyStream
    ) -> ModelReply:
        proxy = self._proxy(url)
        if not (proxy and proxy.scheme in SOCKS):
            client = self._client(None, _direct)
            return await self._post(client, proxy, url, headers, body, stream)
        if proxy not in self._clients:
            await self._reads.run(import_module, "callboard.providers.http.socks")
        from callboard.providers.http import socks

        client = self._client(proxy, partial(socks.connector, proxy))
        with socks.translating_errors(proxy, url):
            return await self._post(client, None, url, headers, body, stream)

    async def _post(
        self,
        client: aiohttp.ClientSession,
        proxy: URL | None,
        url: URL,
        headers: Mapping[str, str],
        body: bytes,
        stream: ReplyStream,
    ) -> ModelReply:
        try:
            async with client.post(
                url,
                data=body if len(body) < 2**20 else io.BytesIO(body),  # sent in pieces
                headers=headers,
                proxy=proxy,
                allow_redirects=False,  # a redirect would carry the key to another host
            ) as response:
                if proxy and response.status == 407:
                    raise _proxy_refusal(proxy, url, 407)
                if response.status != 200 or response.content_type.endswith(("/json", "/html")):
                    raise await _refusal(response)
                return await stream.read(response, self._pump)
        except aiohttp.ClientHttpProxyError as error:  # whose text holds the proxy's password
            assert proxy
            raise _proxy_refusal(proxy, url, error.status) from None
        except aiohttp.ClientConnectorCertificateError as error:
            raise _untrusted(url, error.certificate_error) from error
        except aiohttp.ClientConnectorError as error:
            if shortage := out_of_descriptors(error):
                raise ModelError("network", shortage.message) from error
            what = f"the proxy {proxy.origin()}" if proxy else url.origin()
            text = f"Cannot reach {what} ({error.strerror or error}). Is the server running?"
            raise ModelError("network", text) from error
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error.__cause__, ssl.SSLCertVerificationError):  # through SOCKS
                raise _untrusted(url, error.__cause__) from error
            # Not the error's own text, which can hold the whole URL.
            text = f"The connection to {url.origin()} failed ({type(error).__name__})."
            raise ModelError("network", text) from error

    async def close(self) -> None:
        self._closed = True
        for client in self._clients.values():
            await client.close()

    def _client(
        self, socks_proxy: URL | None, connector: Callable[[], aiohttp.BaseConnector]
    ) -> aiohttp.ClientSession:
        if self._closed:
            raise harness_closed()
        if socks_proxy not in self._clients:
            self._clients[socks_proxy] = aiohttp.ClientSession(
                connector=connector(),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._clients[socks_proxy]


def _direct() -> aiohttp.BaseConnector:
    return aiohttp.TCPConnector(limit=0)


async def _refusal(response: aiohttp.ClientResponse) -> ModelError:
    try:
        body = await response.content.readexactly(_ERROR_BYTES)
    except asyncio.IncompleteReadError as short:
        body = short.partial
    if response.status == 200:
        with suppress(ValueError, LookupError, TypeError):
            return failures.from_stream(sse.parse(body)["error"])
        text = f"The server sent {response.content_type}, not an event stream. Check baseUrl."
        return ModelError("invalid_request", text)
    return failures.from_response(response.status, response.headers, body)


def _untrusted(url: URL, why: Exception) -> ModelError:
    text = (
        f"The certificate of {url.origin()} is not trusted ({why}). "
        "If a proxy or your own authority signed it, set SSL_CERT_FILE."
    )
    return ModelError("network", text)


def _proxy_refusal(proxy: URL, url: URL, status: int) -> ModelError:
    text = f"The proxy {proxy.origin()} answered HTTP {status} for {url.origin()}."
    if status == 407:
        text += " Check the user and password in its address."
    return ModelError("network", text, retryable=status >= 500 or status in (408, 429))
