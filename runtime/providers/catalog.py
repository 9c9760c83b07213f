"""Turns model names into models, for one Harness."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Container, Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from attrs import evolve

from callboard.actors.ports import Model
from callboard.messages.conversation import ModelInfo, Price
from callboard.messages.errors import CallboardError
from callboard.providers.config import prices
from callboard.providers.config.credentials import Credentials, has_key_header
from callboard.providers.config.endpoints import Config, Endpoint
from callboard.providers.config.entries import ModelFields
from callboard.providers.config.known import BUILT_IN
from callboard.providers.local.embedded import PROVIDER, EmbeddedServers
from callboard.providers.protocols.corrections import Memory
from callboard.providers.pydantic_ai import names
from callboard.providers.pydantic_ai.pool import ModelPool
from callboard.threads.pools import Threads
from callboard.threads.shared_reads import SharedReads

if TYPE_CHECKING:
    from callboard.providers.http.model import HttpModel
    from callboard.providers.http.transport import HttpPool

_MAX_MEMORIES = 1_024

logger = logging.getLogger("callboard")


class Catalog:
    def __init__(self, home: Path, threads: Threads, reads: SharedReads) -> None:
        self._path = home / "models.json"
        self._credentials = Credentials(threads)
        self._transport: HttpPool | None = None
        self._embedded = EmbeddedServers()
        self._reads = reads
        self._pydantic_ai = ModelPool(self._reads)
        self._warned: set[str] = set()
        self._latest: Config | None = None
        self._shared: HttpModel | None = None  # the latest on the host's keys: most want the same
        self._memories: dict[object, Memory] = {}  # oldest use first

    async def available(self) -> list[ModelInfo]:
        """The models that have a protocol we speak and a key, in the file's order."""
        return [(await self._priced(e)).info for e in self._usable(await self.config())]

    async def resolve(
        self,
        name: str | None,
        *,
        api_keys: Mapping[str, str] | None = None,
        headers: Mapping[str, Mapping[str, str]] | None = None,
        only_own_keys: bool = False,
    ) -> Model:
        """With no name, the first available model.

        `api_keys` and `headers` are a session's own, by provider. They are taken literally, and win
        over the files. An empty key stands for one that the session had and was not given again.
        With `only_own_keys`, a provider that would get the host's key is refused.
        """
        config = await self.config()
        api_keys, headers = api_keys or {}, headers or {}
        name = name or self._default_name(config, api_keys, only_own_keys)
        if name is None:
            raise CallboardError(
                "model.not_configured",
                "No model is configured. Set ANTHROPIC_API_KEY or OPENAI_API_KEY, add a provider "
                f"to {self._path}, or give the host the model {PROVIDER}/default.",
            )
        if endpoint := config.find(name):
            provider = endpoint.info.provider
            unknown = api_keys.keys() - config.providers
            if unknown and provider not in api_keys:
                text = f"api_keys names {min(unknown)[:40]!r}, which is no provider"
                raise CallboardError("model.no_credentials", f"{text}, so {name} has no key.")
            key, own_headers = api_keys.get(provider), dict(headers.get(provider, {}))
            endpoint = evolve(endpoint, session_key=key, session_headers=own_headers)
            if only_own_keys and _uses_hosts_key(endpoint):
                text = f"This session has keys of its own, and none for {provider}."
                raise CallboardError("model.no_credentials", text)
            endpoint = await self._priced(endpoint)
        elif name.startswith(f"{PROVIDER}/"):
            endpoint = await self._embedded.serve(name.removeprefix(f"{PROVIDER}/"))
        elif name.startswith(names.PREFIX):
            return await self._pydantic_ai.resolve(name, api_keys, headers)
        else:
            raise self._unknown(name, config)
        await self._credentials.of(endpoint)  # raises now if there is no key
        if self._transport is None:  # importing aiohttp would hold up the loop
            await self._reads.run(import_module, "callboard.providers.http.model")
        from callboard.providers.http.model import HttpModel
        from callboard.providers.http.transport import HttpPool

        self._transport = self._transport or HttpPool(self._reads)
        memory = self._memory(endpoint)
        if api_keys or headers:
            return HttpModel(endpoint, self._credentials, self._transport, memory)
        if not (self._shared and self._shared.is_for(endpoint)):
            self._shared = HttpModel(endpoint, self._credentials, self._transport, memory)
        return self._shared

    def _memory(self, endpoint: Endpoint) -> Memory:
        """Limits can differ between accounts. New limits in models.json start afresh."""
        account = hash((endpoint.session_key, *sorted(endpoint.session_headers.items())))
        slot = (endpoint.base_url, endpoint.api, endpoint.info, account)
        memory = self._memories[slot] = self._memories.pop(slot, Memory())
        if len(self._memories) > _MAX_MEMORIES:
            del self._memories[next(iter(self._memories))]
        return memory

    async def require_known(self, name: str) -> None:
        """For a name from a client, which must not reach whatever keys the host's SDKs find."""
        if (config := await self.config()).find(name):
            return
        if name.startswith(names.PREFIX):
            raise CallboardError("auth.forbidden", "Only the host can choose a pydantic-ai model.")
        raise self._unknown(name, config)

    async def config(self) -> Config:
        """The configuration as it is on disk now."""
        return await self._reads.run(self._read)

    def _read(self) -> Config:
        self._latest = config = Config(self._path, self._latest)
        for why in config.skipped:
            if why not in self._warned:
                self._warned.add(why)
                logger.warning("%s", why)
        return config

    def refresh(self) -> None:
        """Run each `!command` again when it is next needed."""
        self._credentials.forget()
        self._pydantic_ai.forget()

    async def close(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._embedded.close)
            stack.push_async_callback(self._pydantic_ai.close)
            if self._transport:
                await self._transport.close()

    async def _priced(self, endpoint: Endpoint) -> Endpoint:
        info = endpoint.info
        written = endpoint.written
        known = ModelFields()
        if info.provider in BUILT_IN or endpoint.base_url.startswith("https:"):  # else it is local
            known = await self._reads.run(prices.listed, info.id, info.provider, endpoint.base_url)
        price = prices.price(written.cost, known.cost)
        window = written.context_window or known.context_window or info.context_window
        free = price is not None and price.is_zero
        info = evolve(info, context_window=window, cost=price or Price(), free=free)
        return evolve(endpoint, info=info)

    def _usable(self, config: Config, own_keys: Container[str] = ()) -> list[Endpoint]:
        return [
            e
            for e in config.endpoints.values()
            if e.info.provider in own_keys or self._credentials.present(e)
        ]

    def _default_name(self, config: Config, keys: Container[str], only_own: bool) -> str | None:
        usable = [str(endpoint.info) for endpoint in self._usable(config, keys)]
        if only_own:
            usable.sort(key=lambda name: name.partition("/")[0] not in keys)
        # If none is usable, choosing the file's first model tells the caller what is wrong with it.
        return next(iter(usable or config.written), None)

    def _unknown(self, name: str, config: Config) -> CallboardError:
        usable = [str(endpoint.info) for endpoint in self._usable(config)]
        near = difflib.get_close_matches(name, usable, n=5, cutoff=0)
        hint = f" Available: {', '.join(near)}." if near else ""
        return CallboardError(
            "model.not_found",
            f"Unknown model {name!r}. Name it as provider/id, from {self._path}.{hint}",
        )


def _uses_hosts_key(endpoint: Endpoint) -> bool:
    """Any header in the host's file may be a key."""
    has_own = endpoint.session_key is not None or has_key_header(endpoint.session_headers)
    return not has_own and bool(endpoint.api_key or endpoint.headers)
