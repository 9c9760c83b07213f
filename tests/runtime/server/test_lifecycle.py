import asyncio
import errno
import json
import logging
import os
import signal
import socket
import threading

import pytest

from callboard import Harness
from callboard.server import (
    ServerLockedError,
    create_server_logger,
    listen_with_port_retry,
    start_server,
)
from callboard.testing import Reply
from tests.support import fails, never


async def test_the_lock_file_says_where_the_server_is_until_it_closes(serve, home):
    api = await serve()
    lock = json.loads((home / "server.lock").read_text())
    assert lock == {"pid": os.getpid(), "host": "127.0.0.1", "port": 0, "address": api.address}
    assert int(api.address.removeprefix("http://127.0.0.1:")) > 0
    await api.server.close()
    assert not (home / "server.lock").exists()


async def test_a_second_server_on_the_lock_is_refused_and_harms_nothing(serve, host, home):
    api, second = await serve(), await host()
    with pytest.raises(ServerLockedError, match=api.address):
        await start_server(second)
    assert json.loads((home / "server.lock").read_text())["address"] == api.address
    assert await second.list_sessions() == []


async def test_a_lock_file_left_by_a_crash_blocks_nothing_though_its_pid_lives(serve, home):
    stale = {"pid": os.getpid(), "host": "h", "port": 1, "address": "http://" + "x" * 200}
    (home / "server.lock").write_text(json.dumps(stale))
    api = await serve()
    assert json.loads((home / "server.lock").read_text())["address"] == api.address


async def test_close_is_idempotent_and_leaves_nothing(home):
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    handler = signal.getsignal(signal.SIGTERM)
    server = await start_server(Harness(), port=0)
    harness = server.services.harness
    await harness.create_session()
    assert signal.getsignal(signal.SIGTERM) is handler
    await asyncio.gather(server.close(), server.close())
    await server.close()
    with fails("harness.closed", "disposed"):
        await harness.list_sessions()
    assert asyncio.all_tasks() <= tasks
    assert set(threading.enumerate()) <= threads


async def test_a_websocket_that_leaves_at_any_step_of_the_close_does_not_fail_it(serve):
    for steps in range(8, 18):
        api = await serve()
        async with api.socket() as ws:
            await ws.ask("ping")
            closing = asyncio.create_task(api.server.close())
            for _ in range(steps):
                await asyncio.sleep(0)
        await closing
        assert api.server.services.connections.count == 0


async def test_a_taken_port_is_passed_over_and_the_lock_has_the_bound_one(serve, home):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        api = await serve(server={"port": port})
    lock = json.loads((home / "server.lock").read_text())
    assert lock["port"] > port
    assert api.address == f"http://127.0.0.1:{lock['port']}"
    assert await api.ok("GET", "healthz") == {"ok": True}


@pytest.mark.parametrize(
    ("port", "number", "free_from", "tried"),
    [
        (100, errno.EADDRINUSE, 100, [100]),
        (100, errno.EADDRINUSE, 102, [100, 101, 102]),
        (100, errno.EADDRINUSE, 200, [100, 101, 102, 103]),
        (100, errno.EACCES, 200, [100]),
        (0, errno.EADDRINUSE, 200, [0]),
        (65_535, errno.EADDRINUSE, 70_000, [65_535]),
    ],
)
async def test_only_a_port_in_use_is_retried(port, number, free_from, tried):
    seen, error = [], OSError(number, "no")

    async def listen(host, port):
        seen.append(port)
        if port < free_from:
            raise error
        return port

    work = listen_with_port_retry(listen, host="127.0.0.1", port=port, max_retries=3)
    [result] = await asyncio.gather(work, return_exceptions=True)
    assert seen == tried
    assert result == (free_from if free_from in tried else error)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"port": 70_000}, "argument.invalid"),
        ({"services": {"nonesuch": 1}}, "argument.invalid"),
        ({"work_roots": ["missing"]}, "session.invalid_work_dir"),
        ({"token": "two words"}, "server.invalid_token"),
    ],
)
async def test_a_failed_start_names_its_cause_and_frees_the_lock(host, home, options, code):
    with fails(code):
        await start_server(await host(), **options)
    assert not (home / "server.lock").exists()


def test_the_logger_has_a_level_and_two_forms_and_no_thread(capsys):
    threads = threading.active_count()
    quiet = create_server_logger(level="warning", pretty=False)
    quiet.info("hidden")
    quiet.warning("two\nlines")
    line = json.loads(capsys.readouterr().err)
    assert (line["level"], line["msg"]) == ("warning", "two\nlines")
    create_server_logger(level=logging.DEBUG, pretty=True).debug("shown")
    assert capsys.readouterr().err.endswith(" DEBUG   shown\n")
    assert threading.active_count() == threads
    with fails("argument.invalid"):
        create_server_logger(level="loud")


async def test_the_shutdown_route_answers_and_then_calls_the_service(serve):
    reasons, release = asyncio.Queue(), asyncio.Event()

    class Recorder:
        async def request_shutdown(self, reason):
            await release.wait()  # the reply must not wait for this
            reasons.put_nowait(reason)

    api = await serve(server={"services": {"shutdown": (recorder := Recorder())}})
    assert api.server.services.shutdown is recorder
    assert await api.reply("POST", "shutdown") == {"code": 0, "msg": "ok", "data": {"ok": True}}
    release.set()
    assert await reasons.get() == "api"


async def test_a_shutdown_ends_the_turn_tells_the_clients_and_keeps_the_queue(serve):
    api = await serve(Reply("working", hold=never()))
    await api.ok("POST", "sessions", id="s")
    await api.ok("POST", "sessions/s/prompts", text="first")
    await api.ok("POST", "sessions/s/prompts", text="second", prompt_id="kept")
    async with api.stream("sessions/s/events") as stream:
        await api.ok("POST", "shutdown")
        *_, ended, _, end = await stream.until("end")
    assert ended["data"]["payload"]["outcome"] == "interrupted"
    assert (end["data"]["error"], end["data"]["cursor"]) == ("harness.closed", int(ended["id"]))
    await api.server.wait_closed()
    api = await serve("later")
    assert (await api.ok("GET", "sessions/s/outcome?prompt_id=kept&wait=30"))["text"] == "later"


async def test_every_service_can_be_replaced_and_is_used(serve):
    used = set()

    class Spy:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, attribute):
            used.add(self.name)
            return getattr(getattr(first.server.services, self.name), attribute)

    async def auth(access):
        used.add("auth")
        return True

    first = await serve()
    names = (
        "harness log rest websocket connections subscribers events broadcaster approvals questions"
    )
    spies = {name: Spy(name) for name in names.split()}
    lock = first.server.services.harness.home_dir / "second.lock"
    api = await serve(server={"lock_path": lock, "services": {**spies, "auth": auth}})
    await api.ok("POST", "sessions", id="s")
    async with api.socket() as ws:
        await ws.ask("subscribe", session_id="s", after=0)
        await ws.ask("watch")
        await ws.ask("approve", session_id="s", tool_use_id="x", approved=True)
        await ws.ask("answer", session_id="s", question_id="x", answer="yes")
    assert used == {"auth", *spies}
