"""Input far past each limit, in a process with little memory and CPU time to spare."""

import asyncio
import resource
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import psutil
import pytest

from callboard import Environment, Harness, coding_tools
from callboard.model import ToolCall
from callboard.testing import Reply, ScriptedModel, call
from tests.support import ROOT, echo, fails, never, picture, results

SPARE_BYTES = 200 * 2**20
SPARE_CPU_SECONDS = 30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_each_limit_refuses_under_a_memory_cap(work):
    command = [sys.executable, "-m", "tests.torture.test_limits", work]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=45)
    assert (done.returncode, done.stdout) == (0, "all refused\n"), done.stderr


def huge(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.write(b"text\n" * 4_000)
        file.truncate(2**36)
    return path


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


def bomb():
    """A PNG of a few bytes that claims a hundred thousand pixels a side."""
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + picture()[24:29]
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


async def what_callers_send(work):
    model = ScriptedModel(Reply(hold=never()))
    async with Harness(model=model, durability="os") as harness:
        session = await harness.create_session(work_dir=work)
        with fails("prompt.too_large"):
            await session.prompt("x" * 50_000_000)
        with fails("argument.invalid"):
            await session.prompt("x", prompt_id="x" * 50_000_000)
        with fails("argument.invalid"):
            await session.set_name("x " * 25_000_000)
        with fails("argument.invalid"):
            await harness.create_session(metadata=nested(100_000))
        for images in ([huge(work / "huge.png")], [bomb()], [picture()] * 100_000):
            with fails("image.invalid"):
                await session.prompt("x", images=images)
        with fails("prompt.queue_full"):
            for number in range(1_002):
                await session.prompt(str(number))


async def what_models_send(work):
    async def flood() -> str:
        """Say too much."""
        return "x" * 50_000_000

    deep = ToolCall(name="echo", arguments='{"text":' + "[" * 1_000_000 + "]" * 1_000_000 + "}")
    model = ScriptedModel(Reply(calls=[deep, call("flood")]), default="ok")
    async with Harness(model=model, tools=[echo, flood]) as harness:
        await (await harness.create_session(work_dir=work)).run("go")
    unread, clipped = results(model.requests[-1])
    assert "did not run" in unread.text
    assert len(clipped.text) < 101_000


async def what_files_hold(work):
    huge(work / "huge.txt")
    async with Environment(work) as environment:
        for name, arguments in {
            "read": {"file_path": "huge.txt"},
            "edit": {"file_path": "huge.txt", "old_string": "text", "new_string": "b"},
        }.items():
            assert "32 MiB" in (await environment.call(name, arguments)).output
        assert "huge.txt:" not in (await environment.call("grep", {"pattern": "text"})).output
        written = await environment.call("write", {"file_path": "huge.txt", "content": "small"})
        assert "MemoryError" not in written.output
        flood = {"cmd": "head -c 250000000 /dev/zero", "yield_time_ms": 30_000}
        assert len((await environment.call("exec_command", flood)).output) < 17_000

    huge(work / "AGENTS.md")
    huge((home := work / "home") / "skills/big/SKILL.md")
    huge(home / "models.json")
    async with Harness(home_dir=home, model=ScriptedModel("ok"), tools=coding_tools()) as harness:
        assert (await (await harness.create_session(work_dir=work)).run("go")).text == "ok"
        with fails("config.invalid", "4 MiB"):
            await harness.available_models()


if __name__ == "__main__":
    memory = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (SPARE_CPU_SECONDS, SPARE_CPU_SECONDS))
    for part in (what_callers_send, what_models_send, what_files_hold):
        asyncio.run(part(Path(sys.argv[1])))
    print("all refused")
