import os
import sys

import jsonschema
import pytest

from callboard import ask_user
from callboard.messages.requests import ROUTED
from callboard.testing import call
from tests.support.terminal import execute

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance,negative_data_rejection,ignored_auth"


async def document(api, name):
    async with api.request("GET", f"/{name}.json") as response:
        return await response.json()


async def test_the_openapi_document_has_every_route(serve):
    found = await document(await serve(), "openapi")
    assert found["info"]["title"] == "Callboard Server API"
    routes = {(method.upper(), path) for path, item in found["paths"].items() for method in item}
    chats = {
        (method, f"/api/v1/{name}{agent}{rest}")
        for agent in ("", "/{agent}")
        for method, name, rest in (
            ("POST", "ag-ui", ""),
            ("DELETE", "ag-ui", "/{thread_id}/stream"),
            ("POST", "ai-sdk", ""),
            ("GET", "ai-sdk", "/{chat_id}/stream"),
            ("DELETE", "ai-sdk", "/{chat_id}/stream"),
        )
    }
    assert routes - chats == {("GET", "/metrics"), *((op.route.method, op.path()) for op in ROUTED)}
    assert chats <= routes


async def test_the_asyncapi_document_describes_the_frames_that_really_pass(serve):
    api = await serve(call("ask_user", question="Which?"), "Done.", tools=[ask_user])
    found = await document(api, "asyncapi")
    assert (found["asyncapi"], found["defaultContentType"]) == ("3.1.0", "application/json")
    actions = {name: operation["action"] for name, operation in found["operations"].items()}
    assert actions == {"receiveClientMessages": "receive", "sendServerMessages": "send"}
    [channel] = found["channels"].values()
    assert channel["address"] == "/api/v1/ws"
    await api.ok("POST", "sessions", id="s")
    prompt = {"type": "prompt", "session_id": "s", "text": "Go"}
    async with api.socket() as ws:
        await ws.ask("watch")
        await ws.ask("subscribe", session_id="s", after=0)
        await ws.ask(**prompt)
        question = (await ws.until("question.asked"))["payload"]["id"]
        for _ in range(2):
            await ws.ask("answer", session_id="s", question_id=question, answer="This")
        await ws.until("turn.ended")
        await api.ok("POST", "sessions/s/close")
        while (await ws.next())["type"] != "end":
            pass
    assert {frame["type"] for frame in ws.frames} == {"ack", "error", "event", "watched", "end"}
    for frame in (prompt, *ws.frames):
        schema = {
            **channel["messages"][frame["type"]]["payload"],
            "components": found["components"],
        }
        jsonschema.Draft202012Validator(schema).validate(frame)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_schemathesis_finds_no_server_error_and_no_mismatch(serve, tmp_path):
    """Half the runs are on a session that exists, so that they get past the 404."""
    api = await serve(default="Fine.")
    async with api.client() as client:
        await (await client.create_session(id="s")).run("Hello. " * 50, prompt_id="p")
    fixed = tmp_path / "fixed.toml"
    fixed.write_text('[parameters]\n"path.session_id" = "s"\nprompt_id = "p"\nwait = 0\n')
    examples = os.environ.get("SCHEMATHESIS_EXAMPLES", "8")
    for config, skipped in (
        (["--config-file", fixed], "shut_down|delete_session"),
        ([], "shut_down"),
    ):
        done = await execute(
            *(
                sys.executable,
                "-m",
                "schemathesis.cli",
                *config,
                "run",
                f"{api.address}/openapi.json",
            ),
            *("-H", f"Authorization: Bearer {api.token}", "--checks", CHECKS),
            *("--exclude-operation-id-regex", skipped, "--phases", "fuzzing"),
            *("--max-examples", examples, "--seed", "1", "--generation-database", "none"),
            cwd=tmp_path,
        )
        assert done.code == 0, done.out + done.err
