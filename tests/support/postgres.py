"""A PostgreSQL of the tests' own, on a loopback port, in a temporary folder."""

import asyncio
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

PASSWORD = "s3cret-word"


def programs():
    """The folder that has initdb, or None. Debian keeps it off the PATH."""
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1]]
    return next((Path(path).resolve().parent for path in found if path), None)


class Postgres:
    def __init__(self, folder, settings):
        self._folder, self._settings, self._numbers = folder, settings, itertools.count()
        self._as = {"cwd": folder, **({"user": "nobody"} if os.getuid() == 0 else {})}
        (folder / "password").write_text(PASSWORD)
        if "user" in self._as:  # it refuses to run as root
            shutil.chown(folder, "nobody")
        options = [
            "-U",
            "tester",
            "-A",
            "password",
            "--pwfile",
            "password",
            "-E",
            "UTF8",
            "--locale=C",
        ]
        initdb = [programs() / "initdb", "-D", "data", "--no-sync", *options]
        subprocess.run(initdb, check=True, capture_output=True, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.process = None

    def start(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            **self._settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        command = [programs() / "postgres", "-D", "data", "-p", str(self.port), *options]
        log = self._folder / "log"
        with open(log, "w") as output:
            self.process = subprocess.Popen(command, stderr=output, **self._as)
        while self.process.poll() is None and "ready to accept" not in log.read_text():
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.02)
        assert self.process.poll() is None, log.read_text()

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
def running(parent=None, **settings):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        (server := Postgres(Path(folder), settings)).start()
        try:
            yield server
        finally:
            server.stop()
