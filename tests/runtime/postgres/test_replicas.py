import asyncio
import base64
from itertools import pairwise

import aiohttp
import pytest

from callboard import Limits, ToolContext, ask_user, coding_tools, tool
from callboard.cluster.owner_link import OwnerLink
from callboard.messages.letters import Ended
from callboard.postgres.mail import Mail
from callboard.server import start_server
from callboard.testing import Reply, ScriptedModel, call
from tests.support import echo, fails, never, payloads, picture, prompts, results, types, until
from tests.support.api import Api
from tests.support.postgres import query


@pytest.fixture
def pair(replica, work):
    """The session "s" on its owner and on another replica, whose own model has no steps."""

    async def start(*steps, default=None, **options):
        model = ScriptedModel(*steps, default=default)
        owned = await (await replica(model, **options)).create_session(id="s", work_dir=work)
        other = await replica(ScriptedModel(), **options)
        return owned, await other.resume_session("s"), model

    return start


async def test_another_replica_gets_the_same_events_and_deltas(pair):
    long = "x" * 20_000  # far past what NOTIFY can carry
    owned, remote, model = await pair(
        Reply("a b", calls=[call("echo", text=long)]), "c d", tools=[echo]
    )
    async with owned.subscribe() as here, remote.subscribe() as there:
        outcome = await remote.run("go", images=[picture()])
        ours, theirs = await until(here, "turn.ended"), await until(there, "turn.ended")
    assert ("status.update", "status.update") not in pairwise(types(theirs))
    assert [e for e in theirs if e.type != "status.update"] == [
        e for e in ours if e.type != "status.update"
    ]
    assert [p.text for p in payloads(theirs, "text.delta")] == ["a ", "b", "c ", "d"]
    assert payloads(theirs, "status.update")[-1].status.is_streaming
    assert (outcome.text, await remote.status()) == ("c d", await owned.status())
    assert await model.requests[0].read_image(model.requests[0].messages[0].images[0])


async def test_a_subscriber_who_joins_late_gets_the_text_so_far(replica):
    session = await (await replica(ScriptedModel(Reply("So far", hold=never())))).create_session(
        id="s"
    )
    async with session.stream("go") as turn:
        await until(turn, "text.delta")
    async with (await (await replica()).resume_session("s")).subscribe(after=0) as events:
        delta = (await until(events, "text.delta"))[-1].payload
    assert (delta.text, delta.snapshot) == ("So far", True)


async def test_a_subscriber_who_joins_late_gets_a_calls_output_so_far(pair):
    async def build(context: ToolContext) -> str:
        """Build it."""
        context.progress("So far")
        await never().wait()

    owned, other, _ = await pair(call("build"), tools=[build])
    async with owned.stream("go") as turn:
        await until(turn, "tool.delta")
    for _ in range(2):  # the first is sent by the owner, and the second by the replica itself
        async with other.subscribe() as events:
            delta = (await until(events, "tool.delta"))[-1].payload
        assert (delta.text, delta.snapshot) == ("So far", True)


async def test_a_replica_with_nobody_listening_is_sent_no_events(pair, monkeypatch):
    def counted(mail, address, letter):
        sent.append(type(letter).__name__)
        send(mail, address, letter)

    send, sent = Mail.send, []
    monkeypatch.setattr(Mail, "send", counted)
    owned, remote, _ = await pair("ok")
    await remote.set_name("Named")
    await owned.run("go")
    assert ((await remote.status()).message_count, set(sent)) == (2, {"Forward", "Answer"})


async def test_every_control_reaches_the_owner(pair):
    tools = [tool(echo, needs_approval=True), ask_user]
    asking = Reply(calls=[call("echo", text="ran"), call("ask_user", question="Which?")])
    owned, remote, model = await pair(
        asking, Reply("", hold=never()), "Summary.", "7", tools=tools, permission="ask"
    )
    async with remote.stream("first " * 99, prompt_id="p") as turn:
        await until(turn, "question.asked")
    status = await remote.status()
    await remote.resolve_approval(call_id := status.pending_approvals[0].tool_use_id, True)
    with fails("approval.not_pending"):
        await remote.resolve_approval(call_id, True)
    await remote.answer_question(status.pending_questions[0].id, "That.")
    assert [result.text for result in results(await model.asked(2))] == ["ran", "That."]
    cancelled, cleared = await remote.prompt("two"), await remote.prompt("three")
    assert (await remote.prompt("three")).id == cleared.id
    assert await remote.cancel_prompt(cancelled.id)
    assert (await remote.clear_queue()).pending_message_count == 0
    assert await remote.interrupt()
    assert not await remote.abort()
    kinds = [(await ending).kind for ending in (remote.outcome("p"), cleared.outcome())]
    assert kinds == ["interrupted", "dropped"]
    assert (await remote.compact()).summary == "Summary."
    await remote.set_name("Named")
    await remote.set_model(ScriptedModel())
    assert (await remote.run("Count.", output_type=int)).output == 7
    assert (await owned.status()).name == "Named"
    assert (await (await remote.fork()).status()).name == "Named"


async def test_a_tasks_output_comes_from_the_host_that_runs_it(pair):
    start = call("exec_command", cmd="echo up; sleep 60", yield_time_ms=0)
    _, remote, _ = await pair(start, "ok", tools=coding_tools())
    await remote.run("go")
    [task] = await remote.list_background_tasks(active_only=True)
    while not (output := await remote.get_background_task_output(task.id)):
        pass
    await remote.stop_background_task(task.id)
    assert (output, await remote.list_background_tasks(active_only=True)) == ("up\n", [])


@pytest.mark.parametrize("closer", [0, 1])
async def test_a_close_on_either_closes_it_for_both_and_nobody_adopts_it(pair, replica, closer):
    *sessions, model = await pair(Reply("", hold=never()), lease=1)
    await sessions[1].prompt("one")
    await sessions[1].prompt("two")
    async with sessions[1 - closer].subscribe() as events:
        await sessions[closer].close()
        assert payloads([e async for e in events], "turn.ended")[0].outcome == "interrupted"
    third = await replica(fresh := ScriptedModel(default="ok"), lease=1)
    assert await third._host.store._run("SELECT FROM callboard_sessions WHERE busy") == []
    await third.resume_session("s")
    assert (prompts(await fresh.asked()), len(model.requests)) == (["one", "two"], 1)


async def test_any_replica_can_delete_a_session_but_not_change_an_open_one(replica):
    owned = await (await replica()).create_session(id="s")
    with fails("session.conflict"):
        await (other := await replica()).resume_session("s", permission="read_only")
    await other.delete_session("s")
    with fails("session.closed"):
        await owned.status()
    assert await other.list_sessions() == []


async def test_replicas_that_race_to_make_one_session_share_it(replica):
    model = ScriptedModel(default="ok")
    harnesses = [await replica(model) for _ in range(3)]

    async def use(number):
        session = await harnesses[number % 3].create_session(id="s", exist_ok=True)
        return await session.run("go", prompt_id=f"p{number % 4}")

    assert {outcome.kind for outcome in await asyncio.gather(*map(use, range(12)))} == {"done"}
    assert len(model.requests) == 4


async def test_an_idle_session_is_free_for_whoever_asks_next(replica):
    first = await replica(ScriptedModel(default="first"), idle_timeout=0.05)
    session = await first.create_session(id="s")
    while (await first.stats()).open_sessions:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    other = await (await replica(ScriptedModel(default="second"))).resume_session("s")
    assert [(await each.run("go")).text for each in (other, session)] == ["second", "second"]


async def test_nothing_rests_on_notify_or_on_any_one_letter(pair, monkeypatch):
    async def deaf(mail, on_departure):
        await never().wait()

    def lossy(mail, address, letter):
        if (kind := type(letter).__name__) != "News" and kind in lost:
            send(mail, address, letter)
        lost.add(kind)

    send, lost = Mail.send, set()
    monkeypatch.setattr("callboard.actors.session.proxy.GRACE", 0)
    monkeypatch.setattr(Mail, "listen", deaf)
    monkeypatch.setattr(Mail, "send", lossy)
    owned, remote, model = await pair("ok", lease=1, limits=Limits())
    async with remote.subscribe(after=0) as events:
        receipt = await remote.prompt("go")
        seen = await until(events, "turn.ended")
    assert lost == {"Follow", "Forward", "Answer", "News"}
    assert (receipt.duplicate, len(model.requests)) == (False, 1)
    assert [event for event in seen if event.seq] == await owned.history()
    assert "text.delta" not in types(seen)


async def test_no_delta_is_lost_to_mail_that_is_slower_than_the_log(pair, monkeypatch):
    def held_back(mail, address, letter):
        if type(letter).__name__ == "News":
            held.append((mail, address, letter))
        else:
            send(mail, address, letter)

    def counted(link, holder):
        make_round(link, holder)
        rounds.put_nowait(holder.last_seq)

    send, make_round, held, rounds = Mail.send, OwnerLink.round, [], asyncio.Queue()
    monkeypatch.setattr(Mail, "send", held_back)
    monkeypatch.setattr(OwnerLink, "round", counted)
    monkeypatch.setattr("callboard.actors.session.proxy.GRACE", 0)
    owned, remote, _ = await pair("a b", lease=3_600)
    async with remote.subscribe() as events:
        await remote.prompt("go", prompt_id="p")
        await owned.outcome("p")
        remote._open.host.peers._departed()
        last_seq = len(await owned.history())
        while await rounds.get() < last_seq:  # earlier rounds may have come by themselves
            pass
        await remote._open.host.store.all_ids()  # time for a read that the round set off
        for each in held:
            send(*each)
        seen = await until(events, "turn.ended")
    assert [p.text for p in payloads(seen, "text.delta")] == ["a ", "b"]


async def test_a_close_that_is_seen_before_its_answer_comes_still_succeeds(pair, monkeypatch, url):
    def unanswered(mail, address, letter):
        if type(letter).__name__ == "Answer":
            remote._open.host.peers._departed()  # which sets off a round
        else:
            send(mail, address, letter)

    owned, remote, model = await pair(Reply("", hold=never()), lease=3_600)
    await owned.prompt("go")
    await owned.prompt("queued")
    await model.asked()
    send = Mail.send
    monkeypatch.setattr(Mail, "send", unanswered)
    await remote.close()
    assert query(url, "SELECT owner, token, busy FROM callboard_sessions") == [(None, None, False)]
    assert query(url, "SELECT count(*) FROM callboard_events WHERE type = 'turn.started'") == [(1,)]


async def test_no_mail_is_kept_for_a_host_that_has_gone(replica, url):
    session = await (await replica()).create_session()
    mail = session._open.host.peers._membership._mail
    mail.send("a host that has gone", Ended(session.id, 0, closed=False))
    await mail._swap()
    assert query(url, "SELECT address FROM callboard_mail") == []


async def test_odd_text_harms_no_later_request(pair):
    class Marked(str):
        pass

    _, remote, model = await pair("ok")
    await remote.stop_background_task("\ud800")
    await remote.run(Marked("marked\0"))
    assert prompts(model.requests[0]) == ["marked\0"]


async def test_overrides_that_cannot_reach_the_owner_are_refused(replica):
    await (await replica()).create_session(id="s", tools=[echo])
    with fails("session.conflict", "deps"):
        await (other := await replica()).resume_session("s", deps="tenant")
    assert await other.create_session(id="s", tools=[echo], exist_ok=True)


async def test_a_page_reads_turns_and_attachments_through_another_replica(replica, work):
    session = await (await replica(ScriptedModel("A square."))).create_session(id="s")
    await session.run("What is it?", images=[picture()])
    async with (
        await start_server(await replica(), work_roots=[work], port=0) as server,
        aiohttp.ClientSession() as http,
        Api(http, server.address, server.token).socket() as ws,
    ):
        frames = (await ws.ask("turns", session_id="s", until=10**15))["data"]["frames"]
        seq, item = next((f["seq"], i) for f in frames for i in f["items"] if i["type"] == "user")
        found = await ws.ask(
            "attachment", session_id="s", seq=seq, attachment_id=item["images"][0]["id"]
        )
    assert base64.b64decode(found["data"]) == picture()
    assert "['p', {}, 'A square.']" in str(frames)
