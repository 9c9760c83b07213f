"""Workload D: the CPU that a server spends to bring one delta from the model to a client.

python -m bench.served [--scale 10] [--rounds 5] [--clients 1] [--by sse]

100 sessions each run three turns, with a delta every 50 ms, after one turn to warm up.
`callboard serve` runs on its defaults. It is compared with bench/relay.py, in alternating runs.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil

from bench.model_server import AFTER, BEFORE, WORD
from callboard.cli.serving import raise_descriptor_limit

HERE = Path(__file__).parent
SESSIONS, TURNS, PAUSE = 100, 3, 0.05
STAGGER = 2  # seconds over which the sessions begin
TOKEN = "a-token-for-the-benchmark-alone"

Messages = AsyncIterator[bytes]


@contextmanager
def running(*arguments: object, **options: object) -> Iterator[tuple[psutil.Process, str]]:
    """A Python process, and the last word of the first line that it prints."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as child:
        try:
            yield psutil.Process(child.pid), child.stdout.readline().split()[-1]
        finally:
            child.kill()


@contextmanager
def callboard(model_url: str) -> Iterator[tuple[psutil.Process, str]]:
    with tempfile.TemporaryDirectory(dir=HERE) as home:  # /tmp may be memory
        provider = {"api": "openai-completions", "baseUrl": model_url, "models": [{"id": "m"}]}
        Path(home, "models.json").write_text(json.dumps({"providers": {"bench": provider}}))
        flags = ["--home", home, "--port", 0, "--model", "bench/m", "--log-level", "warning"]
        with tempfile.TemporaryDirectory() as work:
            options = {"cwd": work, "env": {**os.environ, "CALLBOARD_TOKEN": TOKEN}}
            with running("-m", "callboard.cli", "serve", *flags, **options) as server:
                yield server


def relay(model_url: str):
    return running(HERE / "relay.py", model_url)


async def by_sse(http: aiohttp.ClientSession, name: str, stack: AsyncExitStack) -> Messages:
    request = http.get(f"sessions/{name}/events", headers={"Accept": "text/event-stream"})
    return (await stack.enter_async_context(request)).content


async def by_websocket(http: aiohttp.ClientSession, name: str, stack: AsyncExitStack) -> Messages:
    socket = await stack.enter_async_context(http.ws_connect("ws"))
    await socket.send_json({"type": "subscribe", "session_id": name})
    await socket.receive()
    return (message.data.encode() async for message in socket)


TRANSPORTS = {"sse": by_sse, "websocket": by_websocket}


async def read_turn(messages: Messages) -> None:
    words = 0
    async for message in messages:
        if b'"text.delta"' in message:
            words += message.count(WORD.encode())
        elif b'"turn.ended"' in message:
            break
    assert words == BEFORE + AFTER, f"a client got {words} words"


async def measure(server: psutil.Process, address: str, flags: argparse.Namespace) -> float:
    """Microseconds of the server's CPU, for each delta that a client gets."""

    async def converse(number: int, turns: range) -> None:
        await asyncio.sleep(STAGGER * number / count)
        for turn in turns:
            await post(f"sessions/s{number}/prompts", text=f"Question {turn}")
            await asyncio.gather(*map(read_turn, clients[number]))

    async def post(path: str, **body: str) -> None:
        async with http.post(path, json=body) as response:
            await response.read()

    async def cpu_after(turns: range) -> float:
        await asyncio.gather(*(converse(number, turns) for number in range(count)))
        return sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(True)))

    count, connect, clients = SESSIONS * flags.scale, TRANSPORTS[flags.by], []
    http = aiohttp.ClientSession(
        f"{address}/api/v1/",
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4.5),  # the server's is 5 s
        headers={"Authorization": f"Bearer {TOKEN}"},
        raise_for_status=True,
    )
    async with http, AsyncExitStack() as stack:
        for name in (f"s{number}" for number in range(count)):
            await post("sessions", id=name)
            clients.append([await connect(http, name, stack) for _ in range(flags.clients)])
        warm = await cpu_after(range(1))
        spent = await cpu_after(range(1, 1 + TURNS)) - warm
    return 1e6 * spent / (count * flags.clients * TURNS * (BEFORE + AFTER))


def main(flags: argparse.Namespace) -> None:
    raise_descriptor_limit(65_536)
    costs: dict[object, list[float]] = {callboard: [], relay: []}
    with running(HERE / "model_server.py", PAUSE) as (_, port):
        for number in range(flags.rounds):
            for start in (relay, callboard) if number % 2 else (callboard, relay):
                with start(f"http://127.0.0.1:{port}/v1") as (server, address):
                    costs[start].append(asyncio.run(measure(server, address, flags)))
    ratios = [ours / bare for ours, bare in zip(*costs.values(), strict=True)]
    ours, bare = map(statistics.median, costs.values())
    print("| Sessions | Clients of each | Callboard | The relay | Ratio | Its range |")
    print("|--:|---|--:|--:|--:|--:|")
    print(
        f"| {SESSIONS * flags.scale:,} | {flags.clients}, by {flags.by} | {ours:.0f} µs "
        f"| {bare:.0f} µs | {statistics.median(ratios):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=int, default=1, help="times as many sessions")
    parser.add_argument("--rounds", type=int, default=5, help="pairs of runs")
    parser.add_argument("--clients", type=int, default=1, help="of each session")
    parser.add_argument("--by", choices=TRANSPORTS, default="sse")
    main(parser.parse_args())
