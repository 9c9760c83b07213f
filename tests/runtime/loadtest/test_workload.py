from pathlib import Path

import pytest

from callboard import CallboardError, events
from callboard.api.harness import host_of
from callboard.cli.bench_flags import BenchFlags
from callboard.loadtest.workload import Reply, Turn, prompts_in, recordings_in
from callboard.messages.json_safe import to_json
from callboard.testing import ScriptedModel, call
from callboard.testing.recordings import exported
from tests.support import echo


@pytest.mark.parametrize(
    ("name", "form"),
    [("p.txt", "%s"), ("p.jsonl", '{"prompt": "%s"}'), ("p.jsonl.txt", '{ "prompt":"%s"}')],
)
def test_a_prompts_file_as_users_save_it_reads_as_a_clean_one(tmp_path, name, form):
    first, second = form % "Café #7?", form % "Two"
    (path := tmp_path / name).write_bytes(f"\ufeff# note\r\n{first} \r\n\r\n \r\n{second}".encode())
    [conversation] = BenchFlags(prompts=path).experiment().conversations
    assert conversation.turns == [Turn("Café #7?"), Turn("Two")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("# only this", "no prompt"), ('\n{"prompt": "a", "call": []}', "line 2: .*`call`")],
)
def test_a_bad_prompts_file_is_named(text, cause):
    with pytest.raises(CallboardError, match=cause):
        prompts_in(text, Path("p.jsonl"))


def test_a_recording_gives_its_lengths_calls_and_pace(tmp_path):
    log = [
        (0, "session.created", {"format": 2, "work_dir": "/", "metadata": {"t": 1}, "agent": "a"}),
        (1, "turn.started", {"prompt_id": "p"}),
        (1, "message.append", {"prompt_id": "p", "text": "First"}),
        (2, "model.text", {"text": "discarded"}),
        (2, "model.request-failed", {"kind": "server", "message": "x", "retry_in": 0}),
        (3, "prompt.queued", {"prompt_id": "q", "kind": "follow_up", "text": "Second"}),
        (4, "tool.requested", {"tool_use_id": "c", "tool_name": "find", "input": {"n": 1}}),
        (4, "model.request-completed", {"stop_reason": "tool_use"}),
        (5, "tool.started", {"tool_use_id": "c"}),
        (8, "tool.completed", {"tool_use_id": "c", "output": "found", "stop_reason": "completed"}),
        (9, "model.text", {"text": "x" * 50}),
        (9, "model.request-completed", {}),
        (9, events.TurnEnded.type, {"outcome": "done"}),
        (16, "turn.started", {"prompt_id": "q"}),
        (16, "message.append", {"prompt_id": "q", "text": "Second"}),
        (17, "model.request-completed", {}),
    ]
    lines = (
        to_json({"seq": seq, "ts": ts, "turn_id": None, "type": type, "payload": payload}) + b"\n"
        for seq, (ts, type, payload) in enumerate(log, 1)
    )
    (path := tmp_path / "log.jsonl").write_bytes(b"".join(lines))
    [real], [timed] = (recordings_in([path], has_tools=has) for has in (True, False))
    assert (real.agent, real.metadata, timed.agent) == ("a", {"t": 1}, None)
    assert real.turns == [
        Turn("First", [Reply(0, 2, [("find", '{"n":1}')]), Reply(10, 1, [])]),
        Turn("Second", [Reply(1, 1, [])], 7),
    ]
    [(name, arguments)] = timed.turns[0].replies[0].calls
    assert (name, arguments.endswith('"seconds":3.0,"size":5}')) == ("recorded_call", True)


async def test_a_home_gives_its_used_sessions_and_an_app_gets_no_masked_call(host, home, tmp_path):
    harness = await host(ScriptedModel(call("echo", text="a"), "Done."), tools=[echo])
    await harness.create_session(id="unused")
    await (await harness.create_session(id="s")).run("Echo.")
    [played] = recordings_in([home], has_tools=True)
    assert [turn.text for turn in played.turns] == ["Echo."]
    lines = [line async for line in exported(host_of(harness).store, "s", redact=True)]
    (path := tmp_path / "masked.jsonl").write_bytes(b"".join(lines))
    assert recordings_in([path], has_tools=False)[0].turns[0].text == "xxxxx"
    with pytest.raises(CallboardError, match="is redacted"):
        recordings_in([path], has_tools=True)
