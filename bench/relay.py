"""The floor of workload D: it passes a model's text on to clients, and does nothing else.

It has no log, auth, history or recovery. Its argument is the model's URL, and it prints its own.
"""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable

import aiohttp
import orjson
from aiohttp import web

clients: dict[str, list[Callable[[bytes], Awaitable[None]]]] = defaultdict(list)


async def run_turn(model: aiohttp.ClientSession, name: str) -> None:
    for role in ("user", "tool"):
        async with model.post("chat/completions", json={"messages": [{"role": role}]}) as response:
            unread = b""
            async for data in response.content.iter_any():
                *lines, unread = (unread + data).split(b"\n\n")
                for line in lines:
                    choices = line != b"data: [DONE]" and orjson.loads(line[6:])["choices"]
                    if choices and (text := choices[0]["delta"].get("content")):
                        event = orjson.dumps({"type": "text.delta", "payload": {"text": text}})
                        for send in clients[name]:
                            await send(event)
    for send in clients[name]:
        await send(b'{"type":"turn.ended"}')


async def main(model_url: str) -> None:
    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        match request.path.split("/")[3:]:
            case ["sessions", name, "prompts"]:
                turns.create_task(run_turn(model, name))
            case ["sessions", name, "events"]:
                stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await stream.prepare(request)
                clients[name].append(lambda event: stream.write(b"data: %b\n\n" % event))
                await asyncio.Event().wait()
            case ["ws"]:
                await (socket := web.WebSocketResponse()).prepare(request)
                name = (await socket.receive_json())["session_id"]
                clients[name].append(lambda event: socket.send_frame(event, web.WSMsgType.TEXT))
                await socket.send_json({"type": "ack"})
                await asyncio.Event().wait()
        return web.json_response({})

    model = aiohttp.ClientSession(f"{model_url}/", connector=aiohttp.TCPConnector(limit=0))
    async with model, asyncio.TaskGroup() as turns:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(web.Server(answer), "127.0.0.1", 0, backlog=2_048)
        print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
