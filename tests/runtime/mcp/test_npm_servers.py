"""Two servers that the protocol's authors wrote. `make test-slow` installs them."""

from pathlib import Path

import pytest

from tests.support import missing, picture

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parents[3] / ".venv/mcp-servers/node_modules/.bin"


def npm_server(name, *args):
    if not (program := PROGRAMS / f"mcp-server-{name}").exists():
        missing(f"npm, to install server-{name}")
    return {"command": program, "args": args, "waitSeconds": 60}


async def test_the_filesystem_servers_files_and_pictures_arrive_once(connect, model, work):
    session = await connect(npm_server("filesystem", work) | {"excludeTools": ["move_*"]})
    offered = await model.offered(session)
    assert {"mcp__shop__move_file", "mcp__shop__read_resource"}.isdisjoint(offered)
    await model.use(session, "write_file", path=str(work / "a.txt"), content="Grüße\n")
    assert (
        await model.use(session, "read_text_file", path=str(work / "a.txt"))
    ).output == "Grüße\n"
    assert (await model.use(session, "directory_tree", path=str(work))).output.count("a.txt") == 1
    (work / "a.png").write_bytes(picture())
    seen = await model.use(session, "read_media_file", path=str(work / "a.png"))
    assert (seen.output, len(seen.images)) == ("", 1)
    outside = await model.use(session, "list_directory", path=str(work.parent))
    assert outside.stop_reason == "failed"


async def test_the_everything_servers_tools_resources_and_form_work(connect, model):
    session = await connect(npm_server("everything"))
    assert "is 5" in (await model.use(session, "get-sum", a=2, b=3)).output
    weather = await model.use(session, "get-structured-content", location="Chicago")
    assert weather.output.count("temperature") == 1

    listed = (await model.use(session, "list_resources")).output
    assert "demo://resource/dynamic/text/{resourceId} (a template)" in listed
    read = await model.use(session, "read_resource", uri=listed.split()[0])
    assert "# Everything Server" in read.output
    assert (await model.use(session, "read_resource", uri="demo://none")).stop_reason == "failed"

    session = await session.fork()  # which is not the server's first user
    async with session.stream(model.prompt("trigger-elicitation-request")) as events:
        async for event in events:
            if event.type == "question.asked":
                asked = event.payload
                answer = "(skip)" if "(skip)" in asked.options else "Ada"
                await session.answer_question(
                    asked.id, "Trout" if "Trout" in asked.options else answer
                )
            elif event.type == "tool.completed":
                output = event.payload.output
    assert all(part in output for part in ('"name": "Ada"', '"integer": 42', '"fish-3"'))
