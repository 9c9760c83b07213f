import asyncio
import inspect
from contextlib import suppress

import pytest
from yarl import URL

from callboard import Harness, Limits, Session, ask_user, coding_tools
from callboard.client import Client, RemoteSession
from callboard.model import ModelError, ModelReply, TextDelta
from callboard.testing import Reply, call
from tests.support import fails, never, payloads, picture, prompts, until


class Relay:
    """A loopback proxy that can break its connections, or swallow one reply and then break."""

    def __init__(self, port):
        self.port, self.swallow, self.writers, self.tasks = port, False, [], []
        self.is_up = asyncio.Event()
        self.is_up.set()

    async def connect(self, reader, writer):
        async def pump(source, target, is_reply):
            with suppress(ConnectionError):
                while (data := await source.read(65_536)) and not (is_reply and self.swallow):
                    target.write(data)
            self.swallow &= not is_reply
            target.close()

        self.tasks.append(asyncio.current_task())
        await self.is_up.wait()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers += [writer, far_writer]
        await asyncio.gather(pump(reader, far_writer, False), pump(far_reader, writer, True))

    def cut(self):
        while self.writers:
            self.writers.pop().transport.abort()


@pytest.fixture
async def relayed(serve):
    api = await serve(default="ok")
    relay = Relay(URL(api.address).port)
    async with await asyncio.start_server(relay.connect, "127.0.0.1", 0) as listener:
        address = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        async with Client(address, token=api.token) as client:
            yield api, relay, await client.create_session(id="s")
        relay.cut()
        await asyncio.gather(*relay.tasks)


@pytest.mark.parametrize(("local", "remote"), [(Harness, Client), (Session, RemoteSession)])
def test_the_client_has_every_method_with_the_same_arguments(local, remote):
    def arguments(method):
        return {p.name: p.default for p in inspect.signature(method).parameters.values()}

    for name, method in vars(local).items():
        if name[0] != "_":
            own, theirs = arguments(method), arguments(getattr(remote, name))
            differences = {key for key, _ in own.items() ^ theirs.items()}
            assert differences <= {"overrides", "model", "work_dir", "drain", "output_type"}, name


async def test_a_remote_session_gives_the_same_values_as_the_local_one(serve, work):
    steps = (
        call("exec_command", cmd="echo hi; cat", yield_time_ms=300),
        call("ask_user", question="?"),
    )
    api = await serve(*steps, default="ok", tools=[*coding_tools(), ask_user], permission="ask")
    harness = api.server.services.harness
    (work / "a.png").write_bytes(picture())
    async with api.client() as client:
        remote = await client.create_session(metadata={"team": [7]})
        local = await harness.resume_session(remote.id)
        async with remote.stream("Go. " * 99, prompt_id="p", images=[work / "a.png"]) as events:
            approval = (await until(events, "approval.requested"))[-1].payload
            assert await remote.status() == await local.status()
            await remote.resolve_approval(approval.tool_use_id, True)
            question = (await until(events, "question.asked"))[-1].payload
            await remote.answer_question(question.id, "yes")
            await until(events, "turn.ended")
        assert await remote.outcome("p") == await local.outcome("p")
        [task] = await remote.list_background_tasks(active_only=True)
        assert await remote.get_background_task_output(task.id, offset=1) == "i\n"
        await remote.stop_background_task(task.id)
        assert await remote.list_background_tasks() == await local.list_background_tasks()
        assert (await remote.compact("briefly")).summary == "ok"
        assert await remote.run_command("/name Ours") is None
        assert await remote.list_commands() == await local.list_commands()
        fork = await remote.fork(id="copy")
        assert (await fork.status()).name == "Ours"
        assert await remote.history() == await local.history()
        assert await client.list_sessions(metadata={"team": [7]}) == await harness.list_sessions()
        assert await client.stats() == await harness.stats()
        await client.delete_session("copy")
        with fails("session.not_found"):
            await client.resume_session("copy")


async def test_errors_keep_their_codes(serve):
    api = await serve(ModelError("auth", "bad key"))
    async with api.client() as client:
        session = await client.create_session(id="s")
        for code, attempt in (
            ("model.auth", lambda: session.run("Go")),
            ("session.exists", lambda: client.create_session(id="s")),
            ("session.invalid_id", lambda: client.resume_session("../x")),
            ("prompt.text_required", lambda: session.prompt(None)),
            ("prompt.not_found", lambda: session.outcome("a/b?c")),
            ("task.task_id_empty", lambda: session.stop_background_task("")),
            ("image.invalid", lambda: session.prompt("x", images=["absent.png"])),
            ("argument.invalid", lambda: session.subscribe(after=99).__aenter__()),
        ):
            with fails(code):
                await attempt()
    async with Client(api.address, token="wrong") as client:
        with fails("auth.required"):
            await client.list_sessions()
    await api.server.close()
    with fails("client.unreachable"):
        await api.client().start()


async def test_a_bad_argument_fails_as_it_does_locally(serve):
    api, cycle = await serve(), {}
    cycle["self"] = cycle
    async with api.client() as client:
        await client.create_session(id="s")
        for host in (api.server.services.harness, client):
            session = await host.resume_session("s")
            for code, attempt in (
                ("prompt.text_required", session.prompt(b"bytes")),
                ("argument.invalid", session.prompt("x", images="a.png")),
                ("image.invalid", session.prompt("x", images=[3])),
                ("argument.invalid", session.set_name(b"bytes")),
                ("argument.invalid", session.resolve_approval(None, True)),
                ("question.not_found", session.answer_question("\ud800", "yes")),
                ("argument.invalid", host.create_session(metadata={1: 2**70})),
                ("argument.invalid", host.create_session(metadata=cycle)),
                ("argument.invalid", host.list_sessions(metadata={"a": b"bytes"})),
            ):
                with fails(code):
                    await attempt
    with fails("argument.invalid"):
        Client(api.address.replace("//", "//user:secret@"), token=api.token)


async def test_too_much_text_is_refused_alike_here_and_there_and_is_not_logged(serve):
    api, huge = await serve(), "x" * 9_000_000
    harness = api.server.services.harness
    async with api.client() as client:
        before = await (await client.create_session(id="s")).history()
        for host in (harness, client):
            session = await host.resume_session("s")
            for limit, attempt in (
                ("2,097,152", host.create_session(metadata={"a": huge})),
                ("10,000", host.create_session(model=huge)),
                ("10,000", session.set_model(huge)),
                ("1,000,000", session.compact(huge)),
                ("100,000", session.resolve_approval("a", False, feedback=huge)),
                ("10,000", session.stop_background_task("a", reason=huge)),
            ):
                with fails("argument.invalid", f"the limit is {limit}."):
                    await attempt
            assert await session.history() == before
    with fails("argument.invalid", "instructions has 1,000,001 characters"):
        await harness.create_session(instructions=huge[:1_000_001])
    assert len(await harness.list_sessions()) == 1
    await harness.create_session(instructions=huge[:1_000_000])


async def test_cancelling_a_run_interrupts_it_and_the_same_text_is_a_duplicate(serve):
    api = await serve(Reply(hold=never()), "ok")
    async with api.client() as client:
        session = await client.create_session()
        running = asyncio.create_task(session.run("Go", prompt_id="p"))
        await api.model.asked()
        first, second = await session.prompt("Next"), await session.prompt("Next")
        assert (first.duplicate, second.duplicate, second.id) == (False, True, first.id)
        running.cancel()
        await asyncio.wait([running])
        assert (await session.outcome("p")).kind == "interrupted"


async def test_a_prompt_whose_reply_is_lost_is_queued_once(relayed):
    api, relay, session = relayed
    relay.swallow = True
    receipt = await session.prompt("Once")
    assert (receipt.duplicate, relay.swallow) == (False, False)
    await session.run("Later")
    assert prompts(api.model.requests[-1]) == ["Once", "Later"]
    relay.swallow = True
    with fails("client.unreachable"):
        await session.interrupt()


async def test_a_stream_that_breaks_in_mid_reply_loses_and_repeats_nothing(relayed):
    api, relay, session = relayed
    words, text, seqs = asyncio.Queue(), "", []

    async def respond(request):
        while word := await words.get():
            request.emit([TextDelta(text=word)])
        return ModelReply()

    api.model.respond = respond
    words.put_nowait("0 ")
    async with session.stream("Count") as events:
        async for event in events:
            seqs += [event.seq] if event.seq else []
            if event.type == "text.delta":
                text += event.payload.text
                if (count := len(text.split())) < 5:
                    relay.cut()
                words.put_nowait(f"{count} " if count < 5 else "")
    assert text == "0 1 2 3 4 "
    assert seqs == [event.seq for event in await session.history(after=1)]


async def test_a_subscription_and_a_wait_outlast_a_restart(serve):
    api = await serve(Reply(hold=never()))
    async with api.client() as client:
        session = await client.create_session()
        async with session.subscribe(after=0) as events:
            await session.prompt("First")
            waiting = asyncio.create_task((await session.prompt("Second")).outcome())
            await api.model.asked()
            await api.server.close()
            await serve("After.", server={"port": URL(api.address).port})
            assert (await waiting).text == "After."
            seen = await until(events, "task.completed")
            await session.close()
            seen += [event async for event in events]
        assert [event for event in seen if event.seq] == await client.read_history(session.id)


async def test_a_slow_reader_is_not_cut_off(serve):
    api = await serve(default="x" * 20_000, limits=Limits(subscriber_buffer_bytes=1))
    async with api.client() as client:
        session = await client.create_session()
        async with session.subscribe() as events:
            for _ in range(5):
                await session.run("More")
            seen = [event for _ in range(5) for event in await until(events, "turn.ended")]
    assert len(payloads(seen, "model.text")) == 5


@pytest.mark.parametrize("reading", [True, False])
async def test_closing_the_client_ends_its_subscriptions(serve, reading):
    async def drain(events):
        return [event async for event in events]

    api = await serve()
    async with api.client() as client:
        session = await client.create_session(id="s")
        async with session.subscribe() as events:
            rest = asyncio.create_task(drain(events)) if reading else drain(events)
            await session.status()
            await client.close()
            assert await rest == []


async def test_the_client_gives_up_on_a_server_that_stays_away(serve):
    api = await serve()
    async with api.client(reconnect_timeout=0.05) as client, client.subscribe() as events:
        await api.server.close()
        with fails("client.unreachable"):
            await anext(events)


async def test_always_over_http_gives_the_session_the_suggested_rule(serve):
    steps = (call("exec_command", cmd=f"echo {word}") for word in "ab")
    api = await serve(*steps, "Done.", tools=coding_tools(), permission="ask")
    async with api.client() as client:
        session = await client.create_session()
        async with session.stream("Go.") as feed:
            await until(feed, "approval.requested")
            [asked] = (await session.status()).pending_approvals
            assert asked.suggested_rules == ("exec_command(echo *)",)
            await session.resolve_approval(asked.tool_use_id, True, always=True)
            assert len(payloads(await until(feed, "turn.ended"), "tool.completed")) == 2
