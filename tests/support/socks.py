"""A SOCKS 4 and 5 server. Whatever it is asked for, it connects to one port on loopback."""

import asyncio
import socket
from contextlib import asynccontextmanager, closing


class Socks:
    def __init__(self, port):
        self.port, self.asked, self.serving = port, [], []

    def serve(self, reader, writer):
        self.serving.append(asyncio.create_task(self.relay(reader, writer)))

    async def relay(self, reader, writer):
        with closing(writer):
            greet = self.version_4 if await reader.readexactly(1) == b"\4" else self.version_5
            if await greet(reader, writer):
                theirs, upstream = await asyncio.open_connection("127.0.0.1", self.port)
                await asyncio.gather(self.pipe(reader, upstream), self.pipe(theirs, writer))

    async def pipe(self, reader, writer):
        try:
            while data := await reader.read(65_536):
                writer.write(data)
        finally:
            writer.close()

    async def version_4(self, reader, writer):
        address = (await reader.readexactly(7))[3:]
        await reader.readuntil(b"\0")
        name = (await reader.readuntil(b"\0"))[:-1] if address.startswith(b"\0\0\0") else None
        self.asked.append(name.decode() if name else socket.inet_ntoa(address))
        writer.write(b"\0\x5a" + bytes(6))
        return True

    async def version_5(self, reader, writer):
        async def counted():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await counted()
        writer.write(b"\5\2")
        await reader.readexactly(1)
        is_known = (await counted(), await counted()) == (b"me", b"p@ss")
        writer.write(b"\1\0" if is_known else b"\1\1")
        if is_known:
            is_name = (await reader.readexactly(4))[3] == 3
            host = await (counted() if is_name else reader.readexactly(4))
            self.asked.append(host.decode() if is_name else socket.inet_ntoa(host))
            await reader.readexactly(2)
            writer.write(b"\5\0\0\1" + bytes(6))
        return is_known


@asynccontextmanager
async def socks_to(port):
    proxy = Socks(port)
    with closing(await asyncio.start_server(proxy.serve, "127.0.0.1")) as listener:
        proxy.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield proxy
    for task in proxy.serving:
        task.cancel()
    await asyncio.gather(*proxy.serving, return_exceptions=True)
