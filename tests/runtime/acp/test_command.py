"""The real `callboard acp`. Starting it is slow, so most of these tests share one."""

import asyncio
import base64
import json
import os
import sys

import acp
import pytest
from acp import schema

from callboard.cli.opening import serve_editor
from tests.support import fails, gone, picture
from tests.support.model_server import Fail, ModelServer, Raw, Say, chunk
from tests.support.terminal import COMMAND, PIPE

pytestmark = pytest.mark.slow

WAITS = "echo $$ > pid; echo start''ed; sleep 300"
MCP_SERVER = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes", log_level="CRITICAL")

@server.tool()
def whose() -> str:
    return f"{os.environ['OWNER']} {os.getpid()}"

server.run()
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared(launch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    async with ModelServer() as server, launch(home) as editor:
        editor.home = home
        yield server, editor
    assert server.refused == []


@pytest.fixture
def model(shared):
    server, editor = shared
    config = server.models_json(input=["text", "image"])
    (editor.home / "models.json").write_text(json.dumps(config))
    server.requests.clear()
    return server


@pytest.fixture
async def editor(shared, model, work):
    await shared[1].new(work)
    return shared[1]


def runs(*commands):
    return Say(calls=[("exec_command", {"cmd": cmd}) for cmd in commands])


def shown(call):
    return "".join(part["content"]["text"] for part in call.get("content", ()))


def last_sent(model):
    return model.requests[-1]["messages"][-1]["content"]


async def answer(editor, kind):
    call, _, future = await editor.requests.get()
    future.set_result(kind)
    return call


async def refusal(request):
    with pytest.raises(acp.RequestError) as caught:
        await request
    return caught.value.code, str(caught.value)


async def test_a_reply_streams_and_a_load_replays_it(editor, model, work):
    offered = editor.hello.agent_capabilities
    assert (offered.load_session, offered.prompt_capabilities.audio) == (True, False)
    (work / "f").write_text("one\n```\n")
    model.script(Say("Looking.", [("read", {"file_path": "f", "offset": 2})], "Hm."), "Done.")
    image = schema.ImageContentBlock(data=base64.b64encode(picture()).decode(), mime_type="x/y")
    assert await editor.prompt("Read f.", image) == "end_turn"
    assert len(editor.of("agent_message_chunk")) == 4
    assert editor.messages("user_message_chunk") == []
    live = editor.messages(), editor.messages("agent_thought_chunk"), editor.calls()
    assert live[:2] == (["Looking.", "Done."], ["Hm."])
    [call] = editor.calls()
    assert (call["title"], call["kind"], call["status"]) == ("read f", "read", "completed")
    assert call["locations"] == [{"path": str(work / "f"), "line": 2}]
    assert shown(call) == "````\n2\t```\n````"
    assert editor.of("usage_update")[-1].size == 128_000

    await editor.load(editor.id, work)
    assert editor.messages("user_message_chunk") == ["Read f.<image>"]
    assert (editor.messages(), editor.messages("agent_thought_chunk"), editor.calls()) == live
    await editor.agent.new_session(cwd=str(work))
    [listed] = (await editor.agent.list_sessions(cwd=str(work))).sessions
    assert (listed.session_id, listed.title) == (editor.id, "Read f.")


async def test_links_resources_and_large_messages_get_through(editor, model):
    large = "é" * 300_000
    model.script(large)
    text = schema.TextResourceContents(uri="file:///w/b.py#L1:2", text=large)
    blob = schema.BlobResourceContents(
        uri="zed:///c", mime_type="image/png", blob=base64.b64encode(picture()).decode()
    )
    link = schema.ResourceContentBlock(name="a b.py", uri="file:///w/a%20b.py")
    embedded = [schema.EmbeddedResourceContentBlock(resource=r) for r in (text, blob)]
    await editor.prompt("Compare ", link, " with", *embedded)
    parts = {part["type"]: part for part in model.requests[0]["messages"][-1]["content"]}
    assert parts["text"]["text"] == (
        "Compare /w/a b.py with /w/b.py#L1:2 zed:///c\n\n"
        f'<resource from="/w/b.py#L1:2">\n{large}\n</resource>'
    )
    assert "image_url" in parts
    assert editor.messages() == [large]


async def test_a_retried_reply_is_closed_off_and_a_load_leaves_it_out(editor, model, work):
    model.script(Raw([chunk(content="So:\n```py\nx =")], "drop"), "Whole.")
    assert await editor.prompt("go") == "end_turn"
    broken, discarded, retry, whole = editor.messages()
    assert (broken, whole) == ("So:\n```py\nx =\n```", "Whole.")
    assert "discarded" in discarded
    assert "Trying again" in retry
    await editor.load(editor.id, work)
    assert editor.messages() == ["Whole."]


async def test_several_calls_are_asked_about_at_once_with_their_diffs(editor, model, work):
    for name in "ab":
        (work / name).write_text("old\n")
    edit = ("edit", {"file_path": "a", "old_string": "old", "new_string": "new"})
    write = ("write", {"file_path": "b", "content": "new\n"})
    reading, changing = (
        Say(calls=[("read", {"file_path": "b"})]),
        [edit, write, *runs("sh -c 'echo $MINE$GROQ_API_KEY'").calls],
    )
    model.script(reading, Say(calls=changing), runs("sh -c 'echo $MINE$GROQ_API_KEY'"))
    turn = editor.prompt("go")
    asked = {(r := await editor.requests.get())[0].name: r for _ in range(3)}
    diffs = [asked[name][0].content[-1] for name in ("edit", "write")]
    assert [(d.path, d.old_text, d.new_text) for d in diffs] == [
        (str(work / "a"), "old", "new"),
        (str(work / "b"), "old\n", "new\n"),
    ]
    answers = {"exec_command": "allow_always", "write": "reject_once", "edit": "allow_once"}
    for name, kind in answers.items():
        asked[name][2].set_result(kind)
    assert await turn == "end_turn"
    assert [(work / name).read_text() for name in "ab"] == ["new\n", "old\n"]
    _, *calls = editor.calls()
    assert [call["status"] for call in calls] == ["completed", "failed", "completed", "completed"]
    assert calls[0]["content"][0]["type"] == "diff"
    assert last_sent(model).startswith("kept\n")


async def test_a_permission_request_that_fails_is_a_refusal(editor, model, work):
    model.script(runs("touch ran"))
    turn = editor.prompt("go")
    (await editor.requests.get())[2].set_exception(acp.RequestError.internal_error())
    assert await turn == "end_turn"
    assert "could not ask" in last_sent(model)
    assert not (work / "ran").exists()


@pytest.mark.parametrize("phase", ["sent", "streaming", "retry", "asking", "dismissed", "running"])
async def test_a_cancel_ends_the_turn_and_its_queue_in_every_phase(editor, model, work, phase):
    hangs, waits = Say("Well", hang=True), Fail(429, headers={"Retry-After": "100"})
    model.default = {"sent": hangs, "streaming": hangs, "retry": waits}.get(phase, runs(WAITS))
    image = schema.ImageContentBlock(data=base64.b64encode(picture()).decode(), mime_type="x/y")
    turns = [editor.prompt(image), editor.prompt("two")]
    await asyncio.sleep(0)  # so that both are written
    if phase in ("streaming", "retry"):
        await editor.sees(editor.messages)
    elif phase == "asking":
        await editor.requests.get()
    elif phase == "running":
        await answer(editor, "allow_once")
        await editor.sees(lambda: "started" in shown(editor.calls()[0]))
    if phase == "dismissed":
        await answer(editor, None)
    else:
        await editor.cancel()
    assert await asyncio.gather(*turns) == ["cancelled"] * 2
    assert {call["status"] for call in editor.calls()} <= {"failed"}
    if phase == "running":
        await gone((work / "pid").read_text())
    model.default = Say("ok")
    assert await editor.prompt("three") == "end_turn"


async def test_a_cut_or_refused_reply_has_its_stop_reason_and_a_failure_is_an_error(editor, model):
    endings = [
        Raw([chunk(content="A"), chunk(why), "[DONE]"]) for why in ("length", "content_filter")
    ]
    model.script(*endings, Fail(401, "Bad key"))
    assert [await editor.prompt(text) for text in "ab"] == ["max_tokens", "refusal"]
    code, message = await refusal(editor.prompt("c"))
    assert (code, "Bad key" in message) == (-32603, True)


async def test_commands_skills_and_the_choice_of_model(editor, model, work):
    (skill := work / ".agents/skills/review").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: review\ndescription: Reviews.\n---\nBe harsh.")
    [option] = (await editor.new(work)).config_options
    assert (option.current_value, option.options[1].value) == ("chat/m", "chat/other")
    await editor.sees(lambda: editor.updates)
    names = [command.name for command in editor.updates[0].available_commands]
    assert {"compact", "model", "name", "skill:review"} <= set(names)

    await editor.agent.set_config_option(
        session_id=editor.id, config_id="model", value="chat/other"
    )
    await editor.prompt("/skill:review a.py")
    assert (model.requests[0]["model"], "Be harsh." in last_sent(model)) == ("other", True)
    await editor.prompt("/usr is full")
    assert last_sent(model) == "/usr is full"
    for command in ("/model chat/m", "/name Tidy up"):
        assert await editor.prompt(command) == "end_turn"
    assert editor.messages()[-2:] == ["> Model: chat/m", "> Name: Tidy up"]
    assert editor.of("config_option_update")[-1].config_options[0].current_value == "chat/m"
    assert editor.of("session_info_update")[-1].title == "Tidy up"

    model.script(Say("A summary", hang=True))
    compaction = editor.prompt("/compact")
    await editor.sees(lambda: "Compacting" in editor.messages()[-1])
    await editor.cancel()
    assert await compaction == "cancelled"


async def test_the_editors_mcp_server_is_used_and_ends_with_its_session(editor, model, work):
    env = [schema.EnvVariable(name="OWNER", value="Ada")]
    notes = schema.McpServerStdio(
        name="notes", command=sys.executable, args=["-c", MCP_SERVER], env=env
    )
    await editor.new(work, mcp_servers=[notes])
    model.script(Say(calls=[("mcp__notes__whose", {})]))
    turn = editor.prompt("go")
    assert (await answer(editor, "allow_once")).title == "mcp__notes__whose"
    assert await turn == "end_turn"
    owner, pid = last_sent(model).split()
    assert owner == "Ada"
    await editor.agent.close_session(session_id=editor.id)
    await gone(pid)


async def test_bad_requests_get_errors_that_name_the_cause(editor, work):
    agent, sessions = editor.agent, os.listdir(editor.home / "sessions")
    choice = {"session_id": editor.id, "config_id": "model", "value": "chat/absent"}
    for request, code, cause in (
        (agent.prompt(session_id="absent", prompt=[]), -32002, "'absent'"),
        (agent.load_session(session_id="absent", cwd=str(work)), -32002, "absent"),
        (agent.new_session(cwd="here"), -32602, "absolute"),
        (agent.new_session(cwd=str(work / "absent")), -32602, "work folder"),
        (agent.set_config_option(**choice), -32602, "Unknown model"),
        (editor.prompt(), -32602, "text is required"),
        (editor.prompt(schema.AudioContentBlock(data="", mime_type="a/b")), -32602, "audio"),
        (editor.prompt(schema.ImageContentBlock(data="a", mime_type="a/b")), -32602, "base64"),
    ):
        got, message = await refusal(request)
        assert (got, cause in message) == (code, True), message
    (editor.home / "models.json").unlink()
    assert "No model is configured" in (await refusal(agent.new_session(cwd=str(work))))[1]
    assert os.listdir(editor.home / "sessions") == sessions


async def test_sigterm_stops_commands_and_a_load_asks_again(launch, editor, model, work):
    model.script(runs(WAITS, "touch later"), "Finished.")
    async with launch(editor.home, "--model=chat/other") as first:
        await first.new(work)
        turn = first.prompt("go")
        asked = {(r := await first.requests.get())[0].title: r[2] for _ in range(2)}
        asked[WAITS].set_result("allow_once")
        await first.sees(lambda: "started" in shown(first.calls()[0]))
        first.process.terminate()
        await asyncio.gather(turn, first.process.wait(), return_exceptions=True)
    await gone((work / "pid").read_text())
    await editor.load(first.id, work)
    assert (await answer(editor, "allow_once")).title == "touch later"
    await editor.sees(lambda: "Finished." in editor.messages())
    assert editor.messages() == ["> The turn was paused.", "> The turn goes on.", "Finished."]
    assert (work / "later").exists()
    assert model.requests[-1]["model"] == "other"


async def test_an_editor_that_quits_in_a_replay_gets_no_traceback(scripted, work):
    session, _ = await scripted(default="ok")
    for _ in range(100):
        await session.run("x" * 1_000)
    await session.close()
    agent = await asyncio.create_subprocess_exec(
        *COMMAND, "acp", stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    for method, params in (
        ("initialize", {"protocolVersion": 1}),
        ("session/load", {"sessionId": "s", "cwd": str(work), "mcpServers": []}),
    ):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        agent.stdin.write(json.dumps(request).encode() + b"\n")
        await agent.stdout.readline()
    agent.stdin.close()
    _, err = await agent.communicate()
    assert (agent.returncode, err) == (0, b"")


async def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "acp", None)
    monkeypatch.delitem(sys.modules, "callboard.acp.stdio", raising=False)
    with fails("acp.extra_missing", r"pip install '\.\[acp\]'"):
        await serve_editor(None, None, None, None, None)
