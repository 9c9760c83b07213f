"""A PostgreSQL and a PgBouncer of the tests' own, on loopback ports, in temporary folders."""

import asyncio
import glob
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "s3cret-word"
PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def programs():
    """The folder that has initdb, or None. Debian keeps it off the PATH."""
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1]]
    return next((Path(path).resolve().parent for path in found if path), None)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def unprivileged(folder):
    """Options for a process that works in this folder, and refuses to run as root."""
    if os.getuid() != 0:
        return {"cwd": folder}
    shutil.chown(folder, "nobody")
    return {"cwd": folder, "user": "nobody"}


def launch(command, folder, ready):
    """Start a server, and wait for these words in its log."""
    with open(log := folder / "log", "w") as output:
        process = subprocess.Popen(command, stderr=output, **unprivileged(folder))
    while process.poll() is None and ready not in log.read_text():
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.02)
    assert process.poll() is None, log.read_text()
    return process


class Postgres:
    def __init__(self, folder, settings, primary=None):
        self._folder, self._settings, self._numbers = folder, settings, itertools.count()
        (folder / "password").write_text(PASSWORD)
        if primary:
            program, options = "pg_basebackup", ["-d", primary.url, "-R", "--checkpoint=fast"]
        else:
            program, options = "initdb", ["-U", "tester", "-A", "password", "--pwfile=password"]
            options += ["-E", "UTF8", "--locale=C"]
        command = [programs() / program, "-D", "data", "--no-sync", *options]
        subprocess.run(command, check=True, capture_output=True, **unprivileged(folder))
        self.port = free_port()
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.socket = folder / f".s.PGSQL.{self.port}"
        self.process = None

    def start(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self._folder,
            **self._settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = [programs() / "postgres", "-D", "data", "-p", str(self.port), *options]
        self.process = launch(command, self._folder, "ready to accept")

    def stop(self):
        """As in a crash: it must recover from its write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    async def restart(self):
        await asyncio.to_thread(self.stop)
        await asyncio.to_thread(self.start)

    def fresh(self):
        """The URL of an empty schema."""
        query(self.url, f"CREATE SCHEMA {(name := f'test{next(self._numbers)}')}")
        return f"{self.url}?options=-csearch_path%3D{name}"


def query(url, sql, *values):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def running(parent=None, primary=None, **settings):
    """With a `primary`, it is that one's standby."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        (server := Postgres(Path(folder), settings, primary)).start()
        try:
            yield server
        finally:
            server.stop()


def at_ports(url, *ports):
    """The same URL, with these for its hosts."""
    return re.sub(r"@[^/]*", "@" + ",".join(f"127.0.0.1:{port}" for port in ports), url)


@contextmanager
def pgbouncer(server_port, **settings):
    """Yields its port. It hands out its few server connections in turn, so that clients mix."""
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": (port := free_port()),
        "unix_socket_dir": "",
        "auth_type": "plain",
        "auth_file": "users",
        "pool_mode": "transaction",
        "default_pool_size": 3,
        "server_round_robin": 1,
        **settings,
    }
    lines = ["[databases]", f"postgres = host=127.0.0.1 port={server_port}", "[pgbouncer]"]
    lines += [f"{name} = {value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("users").write_text(f'"tester" "{PASSWORD}"\n')
        (folder / "pgbouncer.ini").write_text("\n".join(lines))
        with launch([PGBOUNCER, "pgbouncer.ini"], folder, "process up") as process:
            try:
                yield port
            finally:
                process.kill()


class Cable:
    """A way to the database that can go silent, as in a partition, or lead somewhere new."""

    def __init__(self, far_port):
        self.far_port, self.plugged, self._tasks = far_port, asyncio.Event(), set()
        self.plugged.set()

    @property
    def connections(self):
        return len(self._tasks)

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        await self.cut()
        await self._listener.wait_closed()

    async def cut(self):
        """Close every connection, and take no more."""
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _connect(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with suppress(OSError, asyncio.CancelledError):
            await self.plugged.wait()
            far_reader, far_writer = await self._open_far_end()
            await asyncio.gather(self._carry(reader, far_writer), self._carry(far_reader, writer))
        writer.close()

    def _open_far_end(self):
        return asyncio.open_connection("127.0.0.1", self.far_port)

    async def _carry(self, reader, writer):
        try:
            while data := await reader.read(2**16):
                await self.plugged.wait()
                writer.write(data)
        finally:
            writer.close()


class UnixCable(Cable):
    """It has a Unix socket at each end, as a cloud's database proxy may."""

    def __init__(self, server):
        super().__init__(None)
        self._far_socket, self.port = server.socket, free_port()

    async def __aenter__(self):
        path = self._far_socket.with_name(f".s.PGSQL.{self.port}")
        self._listener = await asyncio.start_unix_server(self._connect, path)
        return self

    def leading(self, url):
        return f"{url}&host={self._far_socket.parent}&port={self.port}"

    def _open_far_end(self):
        return asyncio.open_unix_connection(self._far_socket)
