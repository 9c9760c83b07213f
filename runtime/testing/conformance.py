"""What a Harness relies on in a store, as tests. They need no particular test runner."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory
from typing import Any

from attrs import evolve

from callboard.actors.ports import (
    Batch,
    Copy,
    Create,
    DueQuery,
    ImageKey,
    IndexedStore,
    Listing,
    LogStore,
    Page,
    Reopen,
)
from callboard.api.harness import Harness
from callboard.messages import codec, events
from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, Payload
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo, Usage
from callboard.storage.describing import standing_of
from callboard.storage.records import events_in

MakeStore = Callable[[], LogStore]

_AWKWARD = "NUL \0, CRLF \r\n, quotes '\", %s, \\n, \u2028, é and \U0001f3ad"
_IMAGE = "ab" * 32
_SPENDING: list[tuple[type[Payload], dict[str, Any]]] = [
    (events.RequestCompleted, {}),
    (events.RequestFailed, {"kind": "server", "message": _AWKWARD}),
    (events.CompactionEnded, {"outcome": "failed"}),
    (events.SessionName, {"name": _AWKWARD}),
    (events.SubagentSpent, {"session_id": "child"}),  # these two only repeat other events
    (events.TurnEnded, {"outcome": "done"}),
]


class StoreConformance:
    """Async tests that a LogStore must pass.

    Subclass it under a name that your runner collects, and give it a fixture called `make_store`.
    The fixture is a function that returns a new store over the same storage at each call, as two
    processes would have. The storage starts empty for each test.
    """

    async def test_what_was_appended_reads_back_exactly(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (one, other):
            log = (await one.create(_create("s"))).log
            texts = [_AWKWARD, "x" * 2**21, *map(str, range(1_100))]
            await log.append(_batch(1, *(events.ModelText(text=text) for text in texts)))
            found = await other.read(Page(session_id="s", after=1))
            await log.close()
            assert [(e.seq, e.payload.text) for e in found] == list(enumerate(texts, 2))
            seen: list[Event] = []
            reopened = await other.open(Reopen(session_id="s", visit=seen.append))
            await reopened.log.close()
            assert (seen[1:], reopened.last_seq) == (found, len(texts) + 1)

    async def test_a_page_keeps_to_its_bounds(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (store, _):
            await _stored(store, "s", *[events.TaskCompleted()] * 9)
            for after, until, limit, expected in (
                (3, 6, None, [4, 5, 6]),
                (3, None, 2, [4, 5]),
                (0, None, 0, []),
                (10, None, None, []),
                (2**60, None, 2**60, []),
            ):
                page = Page(session_id="s", after=after, until=until, limit=limit)
                assert [event.seq for event in await store.read(page)] == expected, page

    async def test_unknown_types_are_skipped_but_counted(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (store, _):
            log = (await store.create(_create("s"))).log
            line = b'{"seq":2,"ts":1.0,"turn_id":null,"type":"later.kind","payload":{}}\n'
            await log.append(Batch(lines=[line], last_seq=2))
            await log.append(_batch(2, events.TaskCompleted()))
            await log.close()
            [event] = await store.read(Page(session_id="s", after=1, limit=1))
            assert event.seq == 3

    async def test_pages_are_bounded_in_bytes(self, make_store: MakeStore) -> None:
        large = "x" * 400_000
        async with _two_stores(make_store) as (store, _):
            await _stored(store, "s", *[events.ModelText(text=large)] * 8)
            for name in "abcde":
                await _stored(store, name, padding=large)
            for most, count in ((1, 1), (500_000, 2), (None, 5)):
                page = Page(session_id="s", after=1, until=6, max_bytes=most)
                listing = Listing(limit=5, before=None, metadata={}, max_bytes=most)
                assert len(await store.read(page)) == len(await store.sessions(listing)) == count

    async def test_a_session_has_one_writer(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (one, other):
            log = (await one.create(_create("s"))).log
            for store in (one, other):
                assert await _code_of(store.open(_reopen("s"))) == "session.locked"
                assert await _code_of(store.delete("s")) == "session.locked"
            await log.close()
            assert await _code_of(other.create(_create("s"))) == "session.exists"
            rivals = (store.open(_reopen("s")) for store in (one, other) * 4)
            results = await asyncio.gather(*rivals, return_exceptions=True)
            [winner] = [result for result in results if not isinstance(result, BaseException)]
            await winner.log.close()

    async def test_a_cancelled_open_leaves_no_lock(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (one, other):
            await _stored(one, "s")
            await _stored(other, "warm")
            opening = asyncio.ensure_future(other.open(_reopen("s")))
            await asyncio.sleep(0)
            opening.cancel()
            await asyncio.wait([opening])
            if not opening.cancelled():
                await opening.result().log.close()
            await (await one.open(_reopen("s"))).log.close()

    async def test_sessions_append_at_once(self, make_store: MakeStore) -> None:
        async def write(name: str) -> list[str]:
            log = (await store.create(_create(name))).log
            for after in (1, 2, 3):
                await log.append(_batch(after, events.ModelText(text=name)))
            await log.close()
            return [e.payload.text for e in await store.read(Page(session_id=name, after=1))]

        async with _two_stores(make_store) as (store, _):
            names = [f"s{number}" for number in range(30)]
            assert await asyncio.gather(*map(write, names)) == [[name] * 3 for name in names]

    async def test_listings_are_newest_first_and_filtered(self, make_store: MakeStore) -> None:
        async def ids(limit: int = 9, before: str | None = None, **metadata: object) -> str:
            found = await store.sessions(Listing(limit=limit, before=before, metadata=metadata))
            return "".join(info.id for info in found)

        async with _two_stores(make_store) as (writer, store):
            assert await ids() == ""
            prompts = [events.PromptQueued(prompt_id=t, kind="steer", text=t) for t in "12"]
            await _stored(writer, "b", *prompts, events.SessionName(name=_AWKWARD), tenant=_AWKWARD)
            await _stored(writer, "c", tags=[1, 2])
            await _stored(writer, "a", tenant=_AWKWARD, tags=[1])
            assert [await ids(), await ids(2)] == ["acb", "ac"]
            assert [await ids(1, "a"), await ids(0)] == ["c", ""]
            assert [await ids(tenant=_AWKWARD), await ids(1, tags=[1, 2])] == ["ab", "c"]
            assert [await ids(tags=[1]), await ids(tenant="")] == ["a", ""]
            [info] = await store.sessions(Listing(limit=1, before="c", metadata={}))
            assert (info.name, info.preview, info.work_dir) == (_AWKWARD, "1", "/work")

    async def test_a_copy_has_the_events_and_images_asked_for(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (store, other):
            await _stored(store, "s", *(events.ModelText(text=text) for text in "abc"))
            for _ in range(2):
                await store.put_image(ImageKey(session_id="s", image_id=_IMAGE), b"\0\xff")
            first, rest = _create("t").batch, _batch(3, events.ModelText(text="z"))
            copy = Copy(
                source="s", target="t", until=3, first=first, rest=rest, images=[_IMAGE], tasks=[]
            )
            await store.copy(copy)
            assert await _code_of(store.copy(copy)) == "session.exists"
            await store.delete("s")
            found = await other.read(Page(session_id="t", after=1))
            assert [(e.seq, e.payload.text) for e in found] == [(2, "a"), (3, "b"), (4, "z")]
            assert await other.get_image(ImageKey(session_id="t", image_id=_IMAGE)) == b"\0\xff"

    async def test_a_store_that_takes_images_with_a_new_log_gives_them_to_no_other(
        self, make_store: MakeStore
    ) -> None:
        async with _two_stores(make_store) as (store, other):
            await _stored(store, "old")
            images = {_IMAGE: b"\0\xff"}
            taken = evolve(_create("old"), images=images)
            assert await _code_of(store.create(taken)) == "session.exists"
            assert await other.get_image(ImageKey(session_id="old", image_id=_IMAGE)) is None
            opened = await store.create(evolve(_create("new"), images=images))
            await opened.log.close()
            kept = await other.get_image(ImageKey(session_id="new", image_id=_IMAGE))
            assert kept == b"\0\xff" or not opened.has_images

    async def test_a_deleted_session_is_wholly_gone(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (store, other):
            await _stored(store, "s", events.TaskCompleted())
            key = ImageKey(session_id="s", image_id=_IMAGE)
            await store.put_image(key, b"data")
            await store.delete("s")
            assert await _code_of(other.read(Page(session_id="s", limit=0))) == "session.not_found"
            assert await _code_of(other.open(_reopen("s"))) == "session.not_found"
            assert await _code_of(other.delete("s")) == "session.not_found"
            await _stored(other, "s")
            assert len(await store.read(Page(session_id="s"))) == 1
            assert await store.get_image(key) is None

    async def test_usage_counts_each_request_once_and_outlives_it(
        self, make_store: MakeStore
    ) -> None:
        async def tokens(**filters: Any) -> int:
            return (await harness.usage(**filters)).usage.input_tokens

        async with _two_stores(make_store) as (store, _), _harness(make_store) as harness:
            spent = [kind(**fields, **_spent(2**n)) for n, (kind, fields) in enumerate(_SPENDING)]
            await _stored(store, "s", *spent, team=_AWKWARD, size=1)
            first = _create("fork", {"team": "b"}, forked_from="s").batch
            own = events.SessionForked(source="s", at=3), events.RequestCompleted(**_spent(100))
            rest = _batch(3, *own)
            await store.copy(
                Copy(
                    source="s", target="fork", until=3, first=first, rest=rest, images=[], tasks=[]
                )
            )
            at = events_in("fork", rest.lines)[-1].ts
            for session_id in ("s", "fork", None):
                assert (await harness.usage()).cost == 115 / 4
                assert await tokens(metadata={"team": _AWKWARD, "size": 1.0}) == 15
                assert await tokens(metadata={"team": "b", "size": 1}) == 0
                assert [await tokens(since=at), await tokens(until=at)] == [100, 15]
                if session_id:
                    await harness.delete_session(session_id)
            await _stored(store, "s", events.RequestCompleted(**_spent(1_000)))
            await harness.delete_session("s")
            assert await tokens() == 1_115

    async def test_sessions_are_deleted_by_metadata_and_age(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (store, _), _harness(make_store) as harness:
            for name, team in (("a", "x"), ("b", "x"), ("c", "y"), ("d", "y")):
                await _stored(store, name, team=team)
            assert await harness.delete_sessions(metadata={"team": "x"}, older_than=86_400) == 0
            assert await harness.delete_sessions(metadata={"team": "x"}) == 2
            assert await _ids(store) == "dc"
            assert await harness.delete_sessions(older_than=0) == 2
            assert await _ids(store) == ""


class IndexedStoreConformance:
    """More tests, for a store that is also an IndexedStore. Subclass it as StoreConformance."""

    async def test_what_is_due_comes_soonest_first(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            for name, at in (("late", 300.0), ("soon", 100.0), ("next", 200.0)):
                await _indexed(writer, name, _timer(at))
            await _indexed(writer, "busy", _timer(250), _prompt())
            await _indexed(writer, "idle")
            await _indexed(writer, "theirs", _prompt(), agent="other")
            busy, soon, later = ("busy", 0, 3), ("soon", 100, 2), ("next", 200, 2)
            assert await _due(store, until=200) == [busy, soon, later]
            assert [await _due(store), await _due(store, until=200, limit=2)] == [
                [busy],
                [busy, soon],
            ]
            assert await _due(store, carriers=[]) == await _due(store, limit=0) == []
            assert sorted(await _due(store, carriers=["a", "other"])) == [busy, ("theirs", 0, 2)]
            excluding = {"busy": 3, "soon": 1, "gone": 1}
            assert await _due(store, until=200, excluding=excluding, limit=1) == [soon]
            await writer.delete("busy")
            assert await _due(store) == []

    async def test_a_held_session_is_running_and_not_due(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            await _indexed(writer, "s", _prompt())
            before = await _listed(store)
            log = (await writer.open(_reopen("s"))).log
            assert await _due(store) == []
            assert [await _ids(store, state=s) for s in ("running", "unfinished")] == ["s", ""]
            await log.close()
            assert (await _due(store), await _listed(store)) == ([("s", 0, 2)], before)
            assert [await _ids(store, state=s) for s in ("running", "unfinished")] == ["", "s"]

    async def test_the_index_follows_each_append(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            await _indexed(writer, "s", _prompt("first"), events.SessionName(name="old"))
            changes = events.SessionName(name="new"), events.SessionAgent(agent="b")
            await _extended(writer, "s", *changes)
            assert [await _ids(store, query=q) for q in ("old", "new first")] == ["", "s"]
            assert [await _due(store, carriers=[c]) for c in "ab"] == [[], [("s", 0, 5)]]
            await _extended(writer, "s", events.PromptDropped(prompt_id="p", reason="forked"))
            [info] = await _listed(store)
            assert (info.name, info.preview, info.agent, info.state) == (
                "new",
                "first",
                "b",
                "idle",
            )
            assert await _due(store, carriers="ab") == []

    async def test_a_log_with_no_standing_is_refolded(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            agent = events.SessionAgent(agent="a")
            await _stored(writer, "s", agent, _prompt("find me"))
            first = _create("t", forked_from="s").batch
            rest = _batch(2, _timer(100))
            await writer.copy(
                Copy(source="s", target="t", until=2, first=first, rest=rest, images=[], tasks=[])
            )
            async with asyncio.timeout(10):
                while len(due := await _due(store, until=100)) < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            assert due == [("s", 0, 3), ("t", 100, 3)]
            await _stored(writer, "u", agent, _prompt("me too"))
            assert await _ids(store, state="unfinished", query="me") == "us"
            [fork] = await _listed(store, state="idle")
            assert (fork.id, fork.forked_from, fork.agent) == ("t", "s", "a")

    async def test_listings_are_filtered_by_state(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            for name in "abcd":
                await _indexed(writer, name, _prompt(), metadata={"odd": str(name in "ac")})
            await _indexed(writer, "i")
            await _indexed(writer, "q", _prompt(), events.SessionQuarantined(reason="why"))
            log = (await writer.open(_reopen("i"))).log
            states = "unfinished", "idle", "quarantined", "failed"
            assert [await _ids(store, state=state) for state in states] == ["dcba", "i", "q", ""]
            assert await _ids(store, state="unfinished", before="d", limit=2) == "cb"
            assert await _ids(store, state="unfinished", metadata={"odd": "True"}) == "ca"
            await log.close()

    async def test_a_query_is_words_and_never_syntax(self, make_store: MakeStore) -> None:
        long = "x" * 1_500
        async with _two_stores(make_store) as (writer, store):
            await _indexed(writer, "a", _prompt("Refund the Straße order"), _prompt("later", "q"))
            await _indexed(
                writer, "b", _prompt(f"refuse {long}"), events.SessionName(name=_AWKWARD)
            )
            await _indexed(writer, "c", _prompt("語" * 1_500))
            for query, expected in {
                "REF": "ba",
                "order refu": "a",
                "the STRASSE": "a",
                "efund": "",
                "later": "",
                "refund | refuse": "",
                "!refund:* & '\\": "a",
                "nul\0e\u0301 \ud800": "b",
                long: "b",
                long + "y": "",
                "語" * 900: "c",
                "%_*": "cba",
            }.items():
                assert await _ids(store, query=query) == expected, query[:40]

    async def test_listings_page_by_last_update(self, make_store: MakeStore) -> None:
        async with _two_stores(make_store) as (writer, store):
            for name in "abcd":
                await _indexed(writer, name, _prompt())
            for name in "cab":
                await asyncio.sleep(0.02)  # a file's time moves in ticks
                await _extended(writer, name, events.TaskCompleted())
            log = (await writer.open(_reopen("a"))).log
            pages = [await _ids(store, order="updated", before=b, limit=2) for b in (None, *"bacd")]
            assert pages == ["ba", "ac", "cd", "d", ""]
            assert await _ids(store, order="updated", state="unfinished", query="go") == "bcd"
            assert await _code_of(_ids(store, order="updated", before="z")) == "session.not_found"
            await log.close()


@asynccontextmanager
async def _two_stores(make_store: MakeStore) -> AsyncIterator[tuple[LogStore, LogStore]]:
    stores = make_store(), make_store()
    try:
        yield stores
    finally:
        await asyncio.gather(*(store.close() for store in stores))


@asynccontextmanager
async def _harness(make_store: MakeStore) -> AsyncIterator[Harness]:
    with TemporaryDirectory() as home:
        async with Harness(store=make_store(), home_dir=home, recovery="off") as harness:
            yield harness


def _spent(tokens: int) -> dict[str, Any]:
    return {"usage": Usage(input_tokens=tokens), "cost": tokens / 4}


def _batch(after: int, *payloads: Payload) -> Batch:
    lines = [
        codec.encode(Event(session_id="", seq=seq, ts=time.time(), turn_id=None, payload=payload))
        for seq, payload in enumerate(payloads, after + 1)
    ]
    return Batch(lines=lines, last_seq=after + len(lines))


def _create(session_id: str, metadata: JsonObject | None = None, **fields: Any) -> Create:
    created = events.SessionCreated(
        format=codec.FORMAT, work_dir="/work", metadata=metadata or {}, **fields
    )
    return Create(session_id=session_id, batch=_batch(0, created))


def _reopen(session_id: str) -> Reopen:
    return Reopen(session_id=session_id, visit=lambda _: None)


async def _stored(store: LogStore, session_id: str, *payloads: Payload, **metadata: object) -> None:
    log = (await store.create(_create(session_id, metadata))).log
    if payloads:
        await log.append(_batch(1, *payloads))
    await log.close()


async def _indexed(store: LogStore, session_id: str, *payloads: Payload, **fields: Any) -> None:
    """As `_stored`, but each batch has its standing, and the session has the agent "a"."""
    batch = _create(session_id, **{"agent": "a", **fields}).batch
    standing = standing_of(session_id, events_in(session_id, batch.lines))
    create = Create(session_id=session_id, batch=evolve(batch, standing=standing))
    await (await store.create(create)).log.close()
    if payloads:
        await _extended(store, session_id, *payloads)


async def _extended(store: LogStore, session_id: str, *payloads: Payload) -> None:
    seen: list[Event] = []
    opened = await store.open(Reopen(session_id=session_id, visit=seen.append))
    batch = _batch(opened.last_seq, *payloads)
    standing = standing_of(session_id, seen + events_in(session_id, batch.lines))
    await opened.log.append(evolve(batch, standing=standing))
    await opened.log.close()


def _prompt(text: str = "go", prompt_id: str = "p") -> Payload:
    return events.PromptQueued(prompt_id=prompt_id, kind="follow_up", text=text)


def _timer(at: float) -> Payload:
    return events.ScheduleCreated(schedule_id="t", text="wake", next_at=at)


async def _due(store: LogStore, **fields: Any) -> list[tuple[str, float, int]]:
    assert isinstance(store, IndexedStore)
    fields = {"carriers": ["a"], "until": 0, "excluding": {}, "limit": 9, **fields}
    return list(await store.due(DueQuery(**fields)))


async def _listed(store: LogStore, **fields: Any) -> list[SessionInfo]:
    return await store.sessions(Listing(**{"limit": 9, "before": None, "metadata": {}, **fields}))


async def _ids(store: LogStore, **fields: Any) -> str:
    return "".join(info.id for info in await _listed(store, **fields))


async def _code_of(call: Awaitable[object]) -> str | None:
    try:
        await call
    except CallboardError as error:
        return error.code
    return None
