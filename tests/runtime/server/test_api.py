import asyncio
import base64

import pytest
from prometheus_client.parser import text_string_to_metric_families

from callboard import Limits, Usage, ask_user, coding_tools
from callboard.testing import Reply, call
from tests.support import never, picture, results


async def test_a_session_is_created_prompted_read_and_deleted(serve, work):
    api = await serve("Hello there.")
    status = await api.ok("POST", "sessions")
    path = f"sessions/{status['session_id']}"
    receipt = await api.ok("POST", f"{path}/prompts", text="Hi", prompt_id="a/b c")
    assert receipt == {"id": "a/b c", "duplicate": False, "seq": 2, "stuck": None}
    outcome = await api.ok("GET", f"{path}/outcome?prompt_id=a/b+c&wait=30")
    assert (outcome["kind"], outcome["text"]) == ("done", "Hello there.")
    assert await api.ok("GET", f"{path}/outcome?prompt_id=a/b+c") == outcome
    assert (await api.ok("POST", f"{path}/prompts", text="Hi", prompt_id="a/b c"))["duplicate"]
    page = await api.ok("GET", f"{path}/events?after=1&limit=2")
    assert [(e["seq"], e["type"]) for e in page] == [(2, "prompt.queued"), (3, "turn.started")]
    [info] = await api.ok("GET", "sessions")
    assert (info["work_dir"], info["preview"]) == (str(work), "Hi")
    await api.ok("DELETE", path)
    assert await api.error("GET", path) == (404, "session.not_found")


async def test_a_stored_session_is_loaded_on_first_use_and_not_by_a_read_or_a_bad_prompt(serve):
    api = await serve()
    await api.ok("POST", "sessions", id="s")
    await api.ok("POST", "sessions/s/close")
    await api.ok("POST", "sessions/s/close")
    await api.ok("GET", "sessions/s/events")
    for body in ({}, {"text": " "}, {"text": 7}):
        reply = await api.reply("POST", "sessions/s/prompts", json=body)
        assert (reply["code"], reply["msg"]) == (400, "Prompt text is required")
    for route in ("", "/tasks", "/commands", "/schedules"):
        await api.ok("GET", f"sessions/s{route}")
    assert (await api.ok("GET", "stats"))["open_sessions"] == 0
    await api.ok("PUT", "sessions/s/name", name="Used")
    assert (await api.ok("GET", "stats"))["open_sessions"] == 1


async def test_the_queue_is_shown_bounded_and_cleared(serve):
    api = await serve(Reply(hold=never()), limits=Limits(max_queued_prompts=2))
    await api.ok("POST", "sessions", id="s")
    for text, mode in (("run", "follow_up"), ("later", "follow_up"), ("now", "steer")):
        receipt = await api.ok("POST", "sessions/s/prompts", text=text, mode=mode)
    assert await api.ok("GET", f"sessions/s/outcome?prompt_id={receipt['id']}") is None
    full = await api.error("POST", "sessions/s/prompts", json={"text": "more"})
    assert full == (429, "prompt.queue_full")
    queued = (await api.ok("GET", "sessions/s"))["queued_messages"]
    assert [message["text"] for message in queued] == ["now", "later"]
    assert (await api.ok("DELETE", "sessions/s/queue"))["pending_message_count"] == 0
    assert await api.ok("POST", "sessions/s/interrupt") == {"interrupted": True}
    assert await api.ok("POST", "sessions/s/abort") == {"interrupted": False}


async def test_an_image_is_base64_and_never_a_path(serve, work):
    api = await serve("Red.")
    await api.ok("POST", "sessions", id="s")
    (work / "a.png").write_bytes(picture())
    body = {"text": "Look", "images": [str(work / "a.png")]}
    assert (await api.error("POST", "sessions/s/prompts", json=body))[0] == 400
    await api.ok(
        "POST", "sessions/s/prompts", text="Look", images=[base64.b64encode(picture()).decode()]
    )
    assert (await api.model.asked()).messages[0].images[0].media_type == "image/png"


async def test_a_model_is_checked_before_anything_is_stored(serve, server):
    api = await serve()
    assert "chat" in [model["provider"] for model in await api.ok("GET", "models")]
    assert await api.error("POST", "sessions", json={"model": "no/such"}) == (
        400,
        "model.not_found",
    )
    assert await api.ok("GET", "sessions") == []
    assert (await api.ok("POST", "sessions", id="s", model="chat/m"))["model"] == "chat/m"
    assert (await api.ok("PUT", "sessions/s/model", model="scripted/model"))[
        "model"
    ] == "scripted/model"
    for method, path, body in (
        ("POST", "sessions", {"model": "embedded/x"}),
        ("PUT", "sessions/s/model", {"model": "embedded/x"}),
        ("POST", "sessions/s/commands", {"text": " /model\n embedded/x"}),
    ):
        assert await api.error(method, path, json=body) == (403, "auth.forbidden")


@pytest.mark.parametrize(
    ("step", "asked", "route", "body", "result"),
    [
        (call("exec_command", cmd="echo ran"), "approval", "approvals", {"approved": True}, "ran"),
        (call("ask_user", question="Which?"), "question", "questions", {"answer": "This"}, "This"),
    ],
)
async def test_any_client_answers_once_even_after_a_restart(
    serve, step, asked, route, body, result
):
    options = {"tools": [*coding_tools(), ask_user], "permission": "ask"}
    api = await serve(step, **options)
    await api.ok("POST", "sessions", id="s")
    await api.ok("POST", "sessions/s/prompts", text="Go", prompt_id="p")
    async with api.stream("sessions/s/events") as stream:
        call_id = (await stream.until("tool.requested"))[-1]["data"]["payload"]["tool_use_id"]
        await stream.until({"approval": "approval.requested", "question": "question.asked"}[asked])
    await api.server.close()
    api = await serve("Done.", **options)
    assert len((await api.ok("GET", "sessions/s"))[f"pending_{route}"]) == 1
    answers = (api.error("POST", f"sessions/s/{route}/{call_id}", json=body) for _ in range(3))
    assert sorted(await asyncio.gather(*answers)) == [
        (0, None),
        *[(409, f"{asked}.not_pending")] * 2,
    ]
    assert await api.error("POST", f"sessions/s/{route}/x", json=body) == (
        404,
        f"{asked}.not_found",
    )
    assert result in results(await api.model.asked())[0].text


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("prompts", '{"text": "a"', "Expecting ',' delimiter"),
        ("prompts", "[]", "one JSON object"),
        ("prompts", b'{"text": "\xff"}', "can't decode"),
        ("prompts", '{"text": "a", "mode": "now"}', "$.mode"),
        ("prompts", '{"text": "a", "mod": "steer"}', "no field 'mod'"),
        ("approvals/x", '{"approved": "false"}', "Expected `bool`, got `str` - at `$.approved`"),
        ("approvals/x", "", "missing required field `approved`"),
        ("fork", '{"at": 1e400}', "1e400 is not a finite number"),
        ("prompts", '{"text": NaN}', "NaN is not a finite number"),
        ("prompts", f'{{"text": {2**64}}}', "within 64 bits"),
        ("prompts", '{"text": ' + "9" * 5_000 + "}", "within 64 bits"),
        ("compact", '{"instructions": ' + "[" * 100 + "]" * 100 + "}", "nested more than 64"),
        ("compact", "[" * 1_000_000, "nested more than 64"),
    ],
    ids=range(13),
)
async def test_a_bad_body_gets_its_cause(serve, path, body, cause):
    api = await serve()
    await api.ok("POST", "sessions", id="s")
    headers = {"Content-Type": "application/json"}
    reply = await api.reply("POST", f"sessions/s/{path}", data=body, headers=headers)
    assert reply["code"] == 400
    assert cause in reply["msg"]


async def test_a_body_may_have_a_bom_and_a_lone_surrogate(serve):
    api = await serve("Fine.")
    await api.ok("POST", "sessions", id="s")
    body, headers = (
        b'\xef\xbb\xbf{"text": "a\\ud99c"}\r\n',
        {"Content-Type": "Application/JSON; charset=utf-8"},
    )
    assert await api.error("POST", "sessions/s/prompts", data=body, headers=headers) == (0, None)
    assert (await api.model.asked()).messages[0].text == "a\ufffd"


async def test_unknown_routes_and_bad_queries_fail_in_the_envelope(serve):
    api = await serve()
    assert await api.error("GET", "/documentation") == (404, "request.not_found")
    assert await api.error("PATCH", "sessions") == (405, "request.method_not_allowed")
    assert await api.error("GET", "sessions/a.b") == (400, "session.invalid_id")
    for query in ("limit=x", "limit=-1", "limit=10001"):
        assert await api.error("GET", f"sessions?{query}") == (400, "argument.invalid")


async def test_the_metrics_count_turns_and_tokens(serve):
    api = await serve(Reply("Hi.", usage=Usage(input_tokens=5, output_tokens=2)))
    async with api.client() as client:
        await (await client.create_session()).run("Hello")
    async with api.request("GET", "/metrics") as response:
        assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        families = text_string_to_metric_families(await response.text())
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["callboard_turns_total", "done"] == 1
    assert values["callboard_tokens_total", "input"] == 5
    assert values["callboard_open_sessions",] == 1
    assert ("callboard_loop_lag_seconds_count",) in values
