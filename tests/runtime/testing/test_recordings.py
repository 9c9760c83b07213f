import json
import re

import pytest
from attrs import asdict, frozen

from callboard import CallboardError, Harness, subagent
from callboard.api.harness import host_of
from callboard.messages import codec
from callboard.messages.events import Event
from callboard.testing import ScriptedModel, call, replay
from callboard.testing.recordings import exported, read_recording
from callboard.testing.redaction import Redactor
from tests.support import ROOT
from tests.support.terminal import callboard

SAMPLE = (ROOT / "tests/fixtures/format-1.jsonl").read_bytes()
LINES = SAMPLE.splitlines(keepends=True)
APP = """
from callboard import *
same = Harness(tools=[subagent()])
strict = Harness(tools=[subagent()], rules=Rules(deny=["subagent"]))
"""


async def make_session(**options):
    model = ScriptedModel(call("subagent", prompt="secret task"), "secret \x9b2J", "secret answer")
    async with Harness(model=model, tools=[subagent()], **options) as harness:
        session = await harness.create_session(id="secret", metadata={"secret@key": 41115555})
        await session.run("secret prompt", files=[b"secret file"])
        store = host_of(harness).store
        return [
            b"".join([line async for line in exported(store, "secret", redact=redact)])
            for redact in (False, True)
        ]


async def test_an_export_is_whole_and_a_redacted_one_has_its_shape_but_no_text(work):
    for name, data in zip(("full", "redacted"), await make_session(), strict=True):
        (work / name).write_bytes(data)
    full, redacted = read_recording(work / "full"), read_recording(work / "redacted")
    assert (full.events[0].session_id, len(full.subagents)) == ("secret", 1)
    assert list(full.attachments.values()) == [b"secret file"]
    assert not re.search(rb"secret|41115555|c2VjcmV0", (work / "redacted").read_bytes())

    def shape(log):
        return [(e.seq, e.ts, e.type, len(getattr(e.payload, "text", ""))) for e in log]

    assert shape(redacted.events) == shape(full.events)
    asked, started = (
        e.payload for e in redacted.events if e.type.endswith(("requested", "t.started"))
    )
    assert (asked.tool_name, [*asked.input.values()]) == ("subagent", ["x" * 11])
    assert (started.tool_use_id, [started.session_id]) == (asked.tool_use_id, [*redacted.subagents])
    with pytest.raises(CallboardError, match="is redacted"):
        await replay(work / "redacted", Harness())


@frozen(kw_only=True)
class Later:
    note: str
    more: dict


def test_redaction_spares_only_the_fields_that_it_knows():
    spared = set()

    def look(name, value):
        if isinstance(value, dict):
            for key, each in value.items():
                look(key, each)
        elif isinstance(value, list | tuple):
            for each in value:
                look(name, each)
        elif isinstance(value, str) and not re.fullmatch(r"[x\d.]*(hook\.[x\d]+)?", value):
            spared.add(name)

    redactor = Redactor()
    for line in (ROOT / "tests/fixtures/format-2-every-event.jsonl").read_bytes().splitlines():
        event = redactor.event(codec.decode("s", line)[1])
        assert codec.decode(event.session_id, codec.encode(event))[1] == event
        look("", asdict(event))
    assert spared <= {
        *("agent", "earlier_agents", "bound_by", "model", "tools", "tool_name", "name", "own"),
        *("permission", "max_permission", "kind", "source", "role", "outcome", "status", "ruling"),
        *("reason", "stop_reason", "code", "media_type"),
    }
    later = Later(note="secret", more={"key": [12, True, "ab"]})
    event = Event(session_id="s", seq=1, ts=0, turn_id=None, payload=later)
    assert Redactor().event(event).payload == Later(note="xxxxxx", more={"xx1": [11, False, "xx"]})


def test_a_file_as_an_editor_saves_it_reads_the_same(work):
    (work / "clean").write_bytes(SAMPLE)
    for encoding in ("utf-8-sig", "utf-16"):
        text = f"# A note\n// Another\n{SAMPLE.decode()}".replace("\n", "\r\n\r\n")
        (work / "saved").write_bytes(text.encode(encoding))
        assert read_recording(work / "saved").events == read_recording(work / "clean").events


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (None, "unreadable", "No such file"),
        (b"\n", "foreign", "is empty"),
        (b'{"role": "user"}\n', "foreign", "line 1"),
        (b"".join(LINES[1:]), "foreign", "does not begin"),
        (b'{"session_id":"s",' + SAMPLE[1:-9], "damaged", "line 39"),
        (b"".join([*LINES[:4], b"?\n", *LINES[4:]]), "damaged", "line 5 is not a whole"),
        (b"".join(LINES[:4] + LINES[5:]), "damaged", "missing before line 5"),
        (b"".join(LINES[:4] + LINES[3:]), "damaged", "line 5 is out of order"),
        (SAMPLE * 2, "damaged", "another session begins on line 40"),
        (SAMPLE.replace(b'"format":1', b'"format":99'), "newer_format", "line 1"),
        (SAMPLE.replace(b"turn.started", b"turn.later"), "newer_format", "line 3"),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(data, code, words, work):
    if data:
        (work / "bad").write_bytes(data)
    with pytest.raises(CallboardError, match=f"bad.*{words}") as raised:
        read_recording(work / "bad")
    assert raised.value.code == f"log.{code}"


@pytest.mark.slow
async def test_the_commands_export_from_a_database_and_replay(url, work):
    full, _ = await make_session(store=url)
    (work / "shop.py").write_text(APP)
    done = await callboard("export", "secret", "--store", url)
    assert "\x9b" not in done.out
    assert [*map(json.loads, done.out.splitlines())] == [*map(json.loads, full.splitlines())]
    (work / "a.jsonl").write_text(done.out)
    done = await callboard("replay", ".", "--app", "shop:same", cwd=work)
    assert (done.code, done.err) == (0, "")
    assert done.out.startswith("No divergence in 2 sessions")
    done = await callboard("replay", "a.jsonl", "--app", "shop:strict", "--json", cwd=work)
    found, totals = map(json.loads, done.out.splitlines())
    assert (done.code, found["tool_name"], totals["divergences"]) == (1, "subagent", 1)
