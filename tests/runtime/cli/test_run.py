import json
import os
import shutil
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from tests.support import ROOT, gone, log_of, missing, until
from tests.support.model_server import Fail, Say, runs
from tests.support.terminal import COMMAND, callboard, execute, on_terminal, without_a_pause


async def test_run_streams_the_answer_and_its_session_can_be_listed_and_shown(server, work):
    server.script(runs("echo from the shell"), "All [bold]done[/bold].")
    done = await callboard("run", "Do it", "--permission=allow", "--session=s", "--work-dir", work)
    assert (done.code, done.out) == (0, "All [bold]done[/bold].\n")
    assert "● exec_command echo from the shell\n  │ from the shell\n  ✓" in done.err
    row = (await callboard("sessions")).out.splitlines()[1]
    assert row.startswith("s ")
    assert row.endswith(f"{work}  Do it")
    shown = (await callboard("show", "s")).out
    assert shown.index("> Do it") < shown.index("● exec_command") < shown.index("All [bold]done")


async def test_json_prints_one_event_a_line_and_the_prompt_may_come_from_stdin(server, home):
    done = await callboard("run", "-", "--json", "--session=s", stdin="\ufeffa\r\né".encode())
    events = [json.loads(line) for line in done.out.splitlines()]
    logged = [json.loads(line) for line in log_of(home).read_text().splitlines()]
    assert [event for event in events if event["seq"]] == logged[1:]
    assert server.requests[0]["messages"][-1]["content"] == "a\r\né"
    assert (await callboard("show", "s", "--json")).out == log_of(home).read_text()


@pytest.mark.slow
async def test_models_after_a_comma_are_fallbacks(server):
    server.script(Fail(503), "From the second.")
    done = await callboard("run", "go", "--model", "chat/m, messages/m")
    assert (done.code, done.out) == (0, "From the second.\n")
    assert "· chat/m,messages/m" in done.err


@pytest.mark.slow
async def test_run_sends_a_file_and_a_bad_one_leaves_no_session(server, home, work):
    (work / "notes.txt").write_text("Buy lamps.")
    (work / "blob").write_bytes(b"\0\xff")
    refused = await callboard("run", "Read", "--file", "blob", "--session=s", cwd=work)
    assert (refused.code, "blob" in refused.err, log_of(home).exists()) == (1, True, False)
    sent = await callboard("run", "Read", "--file", "notes.txt", "--json", cwd=work)
    [entered] = [line for line in sent.out.splitlines() if "message.append" in line]
    assert "notes.txt" in entered


async def test_run_sends_each_image_with_the_prompt(server, home, work):
    (home / "models.json").write_text(json.dumps(server.models_json(input=["text", "image"])))
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(work / f"{colour}.png")
    await callboard("run", "--image", "red.png", "--image", "blue.png", "Compare", cwd=work)
    parts = server.requests[0]["messages"][-1]["content"]
    assert [part["type"] for part in parts].count("image_url") == 2


def append_to_log(home, *records):
    with log_of(home).open("r+") as log:
        for seq, (kind, payload) in enumerate(records, len(log.readlines()) + 1):
            event = {"seq": seq, "ts": 0.0, "turn_id": None, "type": kind, "payload": payload}
            log.write(json.dumps(event, separators=(",", ":")) + "\n")


async def test_show_tells_notices_and_commands_from_what_was_typed(server, home):
    await callboard("run", "go", "--session=s")
    more = [
        ("command.invoked", {"prompt_id": "a", "text": "/skill:review", "expansion": "Long."}),
        ("message.append", {"prompt_id": "b", "text": "Task 1 ended.\ntail", "source": "task"}),
        ("compaction.started", {"reason": "manual"}),
        ("compaction.ended", {"outcome": "done", "tokens_before": 9000}),
    ]
    append_to_log(home, *more)
    assert (await callboard("show", "s")).out.splitlines()[-4:] == [
        "> /skill:review",
        "◆ Task 1 ended.",
        "◆ Compacting the history…",
        "◆ Compacted 9,000 tokens.",
    ]


async def test_a_call_that_a_crash_cut_off_is_told_in_plain_words(server, home):
    await callboard("run", "go", "--session=s")
    cut = {"tool_use_id": "a", "reason": "resume-recovery", "model_text": "Lost."}
    append_to_log(home, ("tool.cancelled", cut), ("tool.cancelled", cut | {"reason": "newer"}))
    assert (await callboard("show", "s")).out.splitlines()[-2:] == [
        "  ✗ cut off before it gave a result, so it may or may not have run",
        "  ✗ newer",
    ]


@pytest.mark.parametrize("when", ["at the prompt", "in the turn"])
async def test_a_full_disk_is_reported_once_and_ends_the_run(server, when):
    server.script(large := "x" * 450_000)
    prompt = large if when == "at the prompt" else "go"
    limited = "sh", "-c", 'ulimit -f 400; exec "$@"', "sh"  # which has room for the index
    done = await execute(*limited, *COMMAND, "run", "-", stdin=prompt.encode())
    assert (done.code, done.err.count("Cannot write the log")) == (1, 1)
    assert done.err.endswith("File too large).\n")


async def test_a_disk_with_no_room_for_the_index_is_one_clear_error(server):
    done = await execute("sh", "-c", 'ulimit -f 20; exec "$@"', "sh", *COMMAND, "run", "go")
    assert (done.code, done.err.count("\n"), "The disk may be full" in done.err) == (1, 1, True)


async def test_run_shows_a_skill_that_was_left_in_the_queue(server, home):
    await callboard("run", "go", "--session=s")
    queued = {"prompt_id": "a", "kind": "follow_up", "text": "/skill:review", "expansion": "Long."}
    append_to_log(home, ("prompt.queued", queued | {"source": "command"}))
    assert "> /skill:review" in (await callboard("run", "more", "--session=s")).err


async def test_models_lists_what_is_configured(server):
    listed = [line.split()[0] for line in (await callboard("models")).out.splitlines()]
    assert listed == [
        "MODEL",
        *(f"{p}/{m}" for p in ("chat", "messages", "responses") for m in ("m", "other")),
    ]


async def test_with_no_terminal_a_gated_call_is_refused_naming_the_flag(server, work):
    server.script(runs("touch ran"))
    done = await callboard("run", "go", cwd=work)
    assert (done.code, "--permission allow" in done.err) == (1, True)
    assert not (work / "ran").exists()


async def test_rules_come_from_flags_and_a_later_flag_drops_no_deny_rule(server, work):
    server.script(runs("touch a"), "Done.", runs("touch b c"), runs("touch d"))
    flags = "--allow", "exec_command(touch *)", "--session=s"
    deny = "--deny", "exec_command(touch b *)", "--deny", "read(.env)"
    assert (await callboard("run", "go", *flags, *deny, cwd=work)).code == 0
    assert (await callboard("run", "go", *flags, cwd=work)).code == 0
    assert sorted(os.listdir(work)) == ["a", "d"]


async def test_on_a_terminal_each_gated_call_is_put_to_the_user(server, work):
    (work / "f").write_text("old\n")
    change = ("edit", {"file_path": "f", "old_string": "old", "new_string": "new"})
    server.script(Say(calls=[change]), runs("touch no"), runs("touch a"), runs("touch a"))
    async with on_terminal("run", "go", cwd=work) as terminal:
        for shown, answer in (("+new", "y"), ("touch no", "use another name"), ("touch a", "a")):
            await terminal.expect(shown)
            await terminal.expect("Allow?")
            terminal.type(f"{answer}\n")
        assert await terminal.child.wait() == 0
    assert sorted(os.listdir(work)) == ["a", "f"]
    assert (work / "f").read_text() == "new\n"
    assert "use another name" in server.requests[2]["messages"][-1]["content"]


@pytest.mark.slow
async def test_a_repeated_or_garbled_answer_does_not_answer_the_next_call(server, work):
    server.script(Say(calls=[*runs("touch a").calls, *runs("touch b").calls]))
    async with on_terminal("run", "go", cwd=work) as terminal:
        await terminal.expect("Allow?")
        with without_a_pause():
            terminal.type("y\n")
            await terminal.expect("cmd: touch b")
            terminal.type("y\n")
        await terminal.expect("Allow?")
        terminal.type(b"caf\xe9\n")
        await terminal.expect("not UTF-8")
        await terminal.expect("Allow?")
        terminal.type("not that one\n")
        assert await terminal.child.wait() == 0
    assert os.listdir(work) == ["a"]
    assert "not that one" in server.requests[1]["messages"][-1]["content"]


@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_ctrl_c_exits_130_and_leaves_the_session_resumable(server, work, permission):
    server.script(runs("echo $$ > pid; echo start''ed; sleep 300"), "resumed")
    arguments = ("run", "go", "--session=s", "--permission", permission)
    async with on_terminal(*arguments, cwd=work) as terminal:
        await terminal.expect("started" if permission == "allow" else "Allow?")
        terminal.type("\x03")
        await terminal.expect("callboard run --session s")
        assert await terminal.child.wait() == 130
    if permission == "allow":
        await gone((work / "pid").read_text())
    assert (await callboard("run", "go on", "--session=s")).out == "resumed\n"
    assert "interrupted" in server.requests[1]["messages"][-2]["content"]


async def test_model_and_tool_text_cannot_drive_the_terminal(server):
    server.script(runs(r"printf '\033]0;title\007' # " + "\x1b[2J"), "\x1b[31m\x9b\rhidden")
    for flags in ([], ["--json"]):
        done = await callboard("run", "go", "--session=s", "--permission=allow", *flags)
        shown = await callboard("show", "s", *flags)
        assert not set("\x1b\x07\x9b\r") & set(done.out + done.err + shown.out)
        assert "hidden" in shown.out


async def test_commands_get_the_users_environment_less_provider_keys(server, home):
    config = server.models_json()
    config["providers"]["chat"]["apiKey"] = "$MY_TOKEN"
    config["providers"]["messages"] |= {
        "headers": {"X-A": "Bearer $OF_PROVIDER"},
        "models": [{"id": "m", "headers": {"X-B": " OF_MODEL "}}],
        "modelOverrides": {"m": {"headers": {"X-C": "${OF_OVERRIDE}"}}},
    }
    (home / "models.json").write_text(json.dumps(config))
    (home / "auth.json").write_text('{"elsewhere": {"type": "api_key", "key": "${LOGIN}"}}')
    keys = ["MY_TOKEN", "LOGIN", "OF_PROVIDER", "OF_MODEL", "OF_OVERRIDE", "OPENAI_API_KEY"]
    keys += ["ANTHROPIC_AUTH_TOKEN", "OPENAI_CUSTOM_HEADERS"]
    server.script(runs(f"echo [$MINE] [${'$'.join(keys)}] [$PAGER]"))
    extra = {"MINE": "kept", "PAGER": "less"} | {name: name for name in keys}
    await callboard("run", "go", "--permission=allow", env=os.environ | extra)
    assert server.requests[1]["messages"][-1]["content"].startswith("[kept] [] [cat]")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["run"], 2, "PROMPT"),
        (["run", "--typo"], 2, "no option --typo"),
        (["run", " "], 2, "Prompt text is required"),
        (["run", "go", "--permission=maybe"], 2, "read_only"),
        (["run", "-"], 1, "the limit is 1,000,000"),
        (["run", "go", "--model=chat/absent"], 1, "Unknown model 'chat/absent'"),
        (["run", "go", "--model=openai/any"], 1, "OPENAI_API_KEY"),
        (["run", "go", "--session=../x"], 1, "is not a session id"),
        (["run", "go", "--work-dir=absent"], 1, "absent as the work folder"),
        (["run", "go", "--image=absent.png"], 2, "absent.png"),
        (["run", "go", f"--image={ROOT / 'Makefile'}"], 1, "not a PNG"),
        (["chat"], 2, "needs a terminal"),
        (["chat", "--continue", "--session=s"], 2, "not both"),
        (["show", "absent"], 1, "no session absent"),
    ],
)
async def test_bad_input_gets_a_clear_error_and_leaves_no_session(
    server, home, arguments, code, cause
):
    done = await callboard(*arguments, stdin=b"x" * 1_000_001 * (arguments[-1] == "-"))
    assert (done.code, done.out) == (code, "")
    assert cause in done.err
    assert "Traceback" not in done.err
    assert not (home / "sessions").exists()


async def test_a_failed_turn_exits_1(server):
    server.script(Fail(401, "Bad key"))
    done = await callboard("run", "go")
    assert done.code == 1
    assert "error: chat/m: HTTP 401: Bad key" in done.err


@pytest.fixture
async def refusing_hub(tmp_path):
    async def refuse(request):
        return web.Response(status=403)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", refuse)
    async with TestServer(app, host="127.0.0.1") as hub:
        yield os.environ | {"HF_ENDPOINT": str(hub.make_url("")), "HF_HUB_CACHE": str(tmp_path)}


async def test_run_never_falls_back_to_a_script(refusing_hub):
    done = await callboard("run", "go", env=refusing_hub)
    assert (done.code, done.out) == (1, "")
    assert "Cannot download" in done.err
    assert "models.json" in done.err


async def test_the_demo_falls_back_to_a_script_and_says_so(refusing_hub):
    done = await execute(sys.executable, "-m", "callboard.cli.demo", env=refusing_hub, cwd=ROOT)
    assert done.code == 0
    assert (
        done.err.index("Cannot download")
        < done.err.index("models.json")
        < done.err.index("SCRIPTED")
    )
    assert done.out.startswith("[scripted]")
    assert "pyproject.toml" in done.out


async def test_the_demo_uses_a_configured_model_read_only(server):
    done = await execute(sys.executable, "-m", "callboard.cli.demo", cwd=ROOT)
    assert (done.code, done.out) == (0, "ok\n")
    assert [t["function"]["name"] for t in server.requests[0]["tools"]] == ["read", "glob", "grep"]


async def test_the_default_model_in_the_environment_is_for_new_sessions_only(server):
    for model in ("chat/other", "chat/m"):
        await callboard("run", "go", "--session=s", env=os.environ | {"CALLBOARD_MODEL": model})
    assert [request["model"] for request in server.requests] == ["other", "other"]


async def test_ctrl_c_keeps_prompts_that_were_queued_earlier(wired, server):
    session = await wired("chat/m", Say("first", hang=True), Say("second", hang=True))
    async with session.subscribe() as events:
        for text in "abc":
            await session.prompt(text)
        await until(events, "text.delta")
    await session.close()
    async with on_terminal("run", "d", "--session=s") as terminal:
        await terminal.expect("ond")
        terminal.type("\x03")
        assert await terminal.child.wait() == 130
    await callboard("run", "e", "--session=s")
    asked = [m["content"] for m in server.requests[-1]["messages"] if m["role"] == "user"]
    assert asked == list("abce")


async def test_an_ascii_terminal_gets_escapes(server):
    server.script("café")
    done = await callboard("run", "go", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.code, done.out) == (0, "caf\\xe9\n")


async def test_the_sandbox_keeps_a_command_in_the_work_folder_and_off_the_network(server, work):
    shutil.which("bwrap") or missing("bubblewrap")
    dial = f"bash -c ': > /dev/tcp/127.0.0.1/{server.url.rpartition(':')[2]}' && touch connected"
    for flag, made in ("--sandbox", ["inside"]), ("--sandbox-network", ["connected", "inside"]):
        server.script(runs(f"touch inside ../outside; {dial}"), "Done.")
        await callboard("run", "go", "--permission=allow", flag, cwd=work)
        assert sorted(os.listdir(work)) == made
    assert not (work.parent / "outside").exists()


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8"])
async def test_json_is_valid_in_any_encoding(server, home, encoding):
    name = "Zoë \x9b 🎭"
    (home / "models.json").write_text(json.dumps(server.models_json(name=name)))
    done = await callboard("models", "--json", env=os.environ | {"PYTHONIOENCODING": encoding})
    assert json.loads(done.out.splitlines()[0])["name"] == name
    assert done.out.isascii() == (encoding != "utf-8")
