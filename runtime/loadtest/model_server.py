"""A chat-completions server on loopback, run as a script with the seconds between deltas.

The first line of its input has the scripts. It prints its URL, and then its CPU time for each
further line. It ends when its input does, so it cannot outlive its parent. The URL has a secret,
since the scripts may hold what real sessions said.

A prompt that is marked with a script's number gets that script's replies. One that asks for a
built-in tool gets 20 deltas and that call. Anything else gets 50 deltas.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import re
import secrets
import sys
import time
from contextlib import closing, suppress
from functools import partial

import msgspec

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_MARK = re.compile(r"\[load test (\d{1,9})\]")
_BUILT_IN = re.compile(r"Call (async_echo|sync_echo|exec_command) once")
_SECRET = secrets.token_hex(16)
_OURS = re.compile(rf"(?is)POST /{_SECRET}/.*?content-length: (\d+)".encode())
_calls = itertools.count()


def _event(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _delta(finish: str | None = None, **fields: object) -> bytes:
    choice = {"index": 0, "delta": fields, "finish_reason": finish}
    return _event(msgspec.json.encode({"object": "chat.completion.chunk", "choices": [choice]}))


_WORD = _delta(content="word ")
_DONE = _event(b"[DONE]") + b"0\r\n\r\n"


class _Reply(msgspec.Struct):
    words: int
    seconds: float | None = None
    calls: list[tuple[str, str]] = []


def _reply(body: bytes, scripts: list[list[_Reply]]) -> _Reply:
    request = msgspec.json.decode(body)
    if request["model"] != "words":  # a summary or a title, which may quote a mark
        return _Reply(50)
    step, text = 0, ""
    for message in reversed(request["messages"]):
        step += message["role"] == "assistant"
        if message["role"] == "user":
            text = str(message["content"])
            break
    if (marks := _MARK.findall(text)) and int(marks[-1]) < len(scripts):
        script = scripts[int(marks[-1])]
        return script[step] if step < len(script) else _Reply(1)
    if not step and (asked := _BUILT_IN.match(text)):
        arguments = '{"cmd": "echo word"}' if asked[1] == "exec_command" else '{"text": "word"}'
        return _Reply(20, calls=[(asked[1], arguments)])
    return _Reply(50)


def _ending(reply: _Reply) -> bytes:
    if not reply.calls:
        return _delta("stop") + _DONE
    calls = [
        {
            "index": index,
            "id": f"call_{next(_calls)}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for index, (name, arguments) in enumerate(reply.calls)
    ]
    return _delta(tool_calls=calls) + _delta("tool_calls") + _DONE


async def _serve_client(
    delay: float,
    scripts: list[list[_Reply]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    clock = asyncio.get_running_loop().time
    with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
        while size := _OURS.match(await reader.readuntil(b"\r\n\r\n")):
            reply = _reply(await reader.readexactly(int(size[1])), scripts)
            seconds = delay * reply.words if reply.seconds is None else reply.seconds
            writer.write(_HEAD)
            began = clock()
            for count in range(1, reply.words + 1):  # lateness does not add up
                await asyncio.sleep(began + seconds * count / reply.words - clock())
                writer.write(_WORD)
                await writer.drain()
            if not reply.words:
                await asyncio.sleep(seconds)
            writer.write(_ending(reply))


async def _serve(delay: float) -> None:
    scripts = msgspec.json.decode(sys.stdin.readline(), type=list[list[_Reply]])
    answer = partial(_serve_client, delay, scripts)
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/{_SECRET}/v1", flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(time.process_time(), flush=True)


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(_serve(float(sys.argv[1])))
    os._exit(0)  # without waiting for replies in progress
