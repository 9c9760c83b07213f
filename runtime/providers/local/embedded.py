"""Models that run on this machine, each in a llama.cpp server that is a child process.

In a child, a download or a load can be stopped at once, and a fault in native code cannot take
the host's sessions with it.
"""

from __future__ import annotations

import asyncio
import importlib.util
import json
import sys
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from callboard.messages.conversation import ModelInfo
from callboard.messages.errors import CallboardError, how_to_install
from callboard.providers.config.endpoints import Endpoint

PROVIDER = "embedded"
DEFAULT = "unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf"


@frozen
class _Server:
    process: asyncio.subprocess.Process
    endpoint: Endpoint


class EmbeddedServers:
    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}
        self._starting = asyncio.Lock()

    async def serve(self, model_id: str) -> Endpoint:
        async with self._starting:
            server = self._servers.get(model_id)
            if server is None or server.process.returncode is not None:
                server = self._servers[model_id] = await _start(model_id)
        return server.endpoint

    async def close(self) -> None:
        for server in self._servers.values():
            await _stop(server.process)


async def _start(model_id: str) -> _Server:
    if not all(map(importlib.util.find_spec, ("xllamacpp", "huggingface_hub"))):
        text = f"The embedded model needs the `local` extra. {how_to_install('local')}"
        raise CallboardError("model.extra_missing", text)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", Path(__file__).with_name("llama_server.py")),
        DEFAULT if model_id == "default" else model_id,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the host to handle
    )
    try:
        assert process.stdout
        line = await process.stdout.readline()
        if not line:
            raise CallboardError("model.load_failed", f"llama.cpp died loading {model_id}.")
        report = json.loads(line)  # a path in it may hold lone surrogates
        if "error" in report:
            raise CallboardError(report["code"], report["error"])
    except BaseException:
        await _stop(process)
        raise
    window = report["context_window"]
    info = ModelInfo(
        provider=PROVIDER, id=model_id, context_window=window, max_tokens=window // 4, free=True
    )
    url, key = report["url"], report["key"]
    endpoint = Endpoint(info=info, api="openai-completions", base_url=url, api_key=key)
    return _Server(process, endpoint)


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    assert process.stdin
    process.stdin.close()  # uvloop refuses even an empty write once the process has died
    await process.communicate()
