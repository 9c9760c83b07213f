"""python -m tests.torture.cluster [LEASE]: three real servers on one database, under load.

One is killed, one is frozen past its lease, all lose their connections, all are restarted in turn,
and the database crashes. Clients pick a server at random for each request. Then what they were told
is checked against what was stored, and against the commands that really ran. Last comes a rolling
deploy, from `deploy`.
"""

import asyncio
import json
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from callboard import CallboardError
from callboard.client import Client
from tests.simulation.book import Book
from tests.support import postgres
from tests.support.model_server import ModelServer, Say
from tests.support.terminal import COMMAND, PIPE
from tests.torture.deploy import Deploy

SESSIONS = 9
TOKEN = secrets.token_hex(16)
CONNECTIONS = "FROM pg_stat_activity WHERE application_name = 'callboard'"
OWNERS = "FROM callboard_sessions s LEFT JOIN callboard_hosts h ON h.id = owner"


def reply(body):
    if "tools" not in body or body["messages"][-1]["role"] == "tool":
        return Say("It is done.")
    command = f"echo {secrets.token_hex(8)} >> ran; sleep {random.choice((0.1, 1))}"
    return Say("Working.", calls=(("exec_command", {"cmd": command}),))


class Cluster:
    def __init__(self, root, database, lease):
        self.root, self.database, self.lease = root, database, lease
        self.servers = {}  # each process, with its URL and its address in the database
        self.accepted, self.told = [], {}
        self.streams = defaultdict(list)
        self.progress = asyncio.Event()
        self.stopping = False

    async def query(self, sql, *values):
        return await asyncio.to_thread(postgres.query, self.database.url, sql, *values)

    async def add_server(self, *command):
        flags = ["--port", "0", "--permission", "allow", "--model", "chat/m"]
        flags += ["--store", self.database.url, "--lease", str(self.lease)]
        command = command or (*COMMAND, "serve", *flags)
        env = {**os.environ, "CALLBOARD_HOME": str(self.root), "CALLBOARD_TOKEN": TOKEN}
        with open(self.root / "servers.log", "a") as log:
            process = await asyncio.create_subprocess_exec(
                *command, cwd=self.root, env=env, stdout=PIPE, stderr=log
            )
        self.servers[process] = None
        url = (await process.stdout.readline()).decode().split()[1].partition("/#")[0]
        async with Client(url, token=TOKEN) as client:
            probe = await client.create_session()
        [(address,)] = await self.query(f"SELECT address {OWNERS} WHERE s.id = %s", probe.id)
        self.servers[process] = url, address
        return process

    async def remove(self, process):
        await process.communicate()
        del self.servers[process]

    # Clients

    async def anywhere(self, use, patience):
        """As behind a load balancer: any server, and another after an error or a silence."""
        while True:
            url, _ = random.choice(list(filter(None, self.servers.values())))
            try:
                async with (
                    asyncio.timeout(patience),
                    Client(url, token=TOKEN, reconnect_timeout=0) as client,
                ):
                    return await use(client)
            except TimeoutError:
                pass
            except CallboardError as error:
                if not (error.retryable or error.code == "harness.closed"):
                    raise
                await asyncio.sleep(0.05)

    async def talk(self, session_id):
        async def send(client):
            session = await client.create_session(id=session_id, exist_ok=True)
            await session.prompt(prompt_id, prompt_id=prompt_id)

        async def wait(client):
            return await (await client.resume_session(session_id)).outcome(prompt_id)

        while not self.stopping:
            prompt_id = f"prompt-{secrets.token_hex(8)}"
            await self.anywhere(send, 2)
            self.accepted.append((session_id, prompt_id))
            self.told[prompt_id] = (await self.anywhere(wait, 2)).kind
            self.progress.set()

    async def follow(self, session_id):
        async def read(client):
            session = await client.create_session(id=session_id, exist_ok=True)
            async with session.subscribe(after=seen[-1].seq if seen else 0) as events:
                async for event in events:
                    seen.extend([event] * bool(event.seq))
                    self.progress.set()

        seen = self.streams[session_id]
        while True:
            await self.anywhere(read, 2 * self.lease)

    async def until(self, condition):
        async with asyncio.timeout(30 + 3 * self.lease):
            while not condition():
                self.progress.clear()
                await self.progress.wait()

    async def all_go_on(self):
        before = len(self.accepted)
        await self.until(
            lambda: len({s for s, p in self.accepted[before:] if p in self.told}) == SESSIONS
        )

    # Faults

    async def strike(self, number, process=None):
        """Signal a server. Return it, and the seconds until all its work had gone on elsewhere."""
        for victim in [process] if process else self.servers:
            _, address = self.servers[victim]
            owned = await self.query(f"SELECT s.id {OWNERS} WHERE address = %s AND busy", address)
            if owned:
                break
        victim.send_signal(number)
        began, ids = time.monotonic(), [session_id for (session_id,) in owned]
        stuck = (
            f"SELECT s.id {OWNERS} WHERE s.id = ANY (%s) AND busy AND coalesce(address = %s, true)"
        )
        assert ids or process, "no server had any work"
        async with asyncio.timeout(30 + self.lease):
            while await self.query(stuck, ids, address):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return victim, round(time.monotonic() - began, 1)

    async def storm(self):
        figures = {}
        await self.all_go_on()
        victim, figures["seconds to take over from SIGKILL"] = await self.strike(signal.SIGKILL)
        await self.remove(victim)
        await asyncio.gather(self.add_server(), self.all_go_on())
        victim, figures["seconds to take over from SIGSTOP"] = await self.strike(signal.SIGSTOP)
        victim.send_signal(signal.SIGCONT)
        await self.query(f"SELECT pg_terminate_backend(pid) {CONNECTIONS}")
        await self.all_go_on()
        handovers = []
        for process in list(self.servers):
            handovers.append((await self.strike(signal.SIGTERM, process))[1])
            await self.remove(process)
            assert process.returncode == 0
            await self.add_server()
        figures["seconds to take over from SIGTERM"] = max(handovers)
        await self.database.restart()
        await self.all_go_on()
        return figures

    # The check

    async def stored(self, session_id):
        sql = (
            "SELECT line FROM callboard_events, callboard_sessions WHERE session = key AND id = %s"
        )
        return [line for (line,) in await self.query(f"{sql} ORDER BY seq", session_id)]

    async def check(self):
        ran, started, counts = (self.root / "ran").read_text().split(), set(), Counter()
        for session_id, stream in self.streams.items():
            lines, book = await self.stored(session_id), Book({})
            assert book.read("".join(f"{line}\n" for line in lines).encode()) == []  # nothing twice
            assert book.unended() == []
            assert list(book.records) == list(range(1, len(lines) + 1))
            await self.until(lambda stream=stream, lines=lines: len(stream) >= len(lines))
            stored = [(r["seq"], r["ts"], r["type"]) for r in book.records.values()]
            assert [(event.seq, event.ts, event.type) for event in stream][: len(stored)] == stored
            for prompt_id in (p for s, p in self.accepted if s == session_id):
                ending = book.facts["outcome", prompt_id]["payload"]
                assert ending["outcome"] == self.told[prompt_id] == "done", ending
            for command, call in book.calls.items():
                if ("tool.started", call["tool_use_id"]) in book.facts:
                    started.add(command.split()[1])
            counts.update(record["type"] for record in book.records.values())
        assert len(set(ran)) == len(ran), "a command ran twice"
        assert set(ran) <= started, "a command ran with no start in the log"
        return {
            "prompts": len(self.accepted),
            "commands": len(ran),
            "calls that were cut": counts["tool.cancelled"],
            "events": counts.total(),
        }


async def torture(root, database, lease):
    cluster = Cluster(root, database, lease)
    async with ModelServer() as model:
        model.default = reply
        (root / "models.json").write_text(json.dumps(model.models_json()))
        try:
            await asyncio.gather(*(cluster.add_server() for _ in range(3)))
            async with asyncio.TaskGroup() as clients:
                names = [f"s{number}" for number in range(SESSIONS)]
                talkers = [clients.create_task(cluster.talk(name)) for name in names]
                followers = [clients.create_task(cluster.follow(name)) for name in names]
                figures = await cluster.storm()
                cluster.stopping = True
                await asyncio.wait_for(asyncio.gather(*talkers), 30)
                figures |= await cluster.check()
                for follower in followers:
                    follower.cancel()
            deploy = Deploy(cluster, TOKEN)
            await asyncio.gather(*map(deploy.stop, list(cluster.servers)))
            figures |= await asyncio.wait_for(deploy.roll(), 120)
        finally:
            for process in cluster.servers:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()
    assert model.refused == []
    assert "Traceback" not in (log := (root / "servers.log").read_text()), log
    return figures


def main(lease):
    with tempfile.TemporaryDirectory() as root, postgres.running() as database:
        return asyncio.run(torture(Path(root), database, lease))


if __name__ == "__main__":
    for name, figure in main(float(sys.argv[1]) if sys.argv[1:] else 10).items():
        print(f"{name}: {figure:,}")
