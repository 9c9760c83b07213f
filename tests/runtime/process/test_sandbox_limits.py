import os
import shutil
import subprocess
import sys

import pytest

from callboard import Environment
from callboard.sandbox import Bubblewrap
from tests.support import fails, missing

COUNT = """
import os, subprocess
from pathlib import Path
from callboard.sandbox import Bubblewrap, Launch

if os.getuid() == 0:
    os.setgid(65534)
    os.setuid(65534)
forks = "for n in 1 2 3 4 5 6 7; do sleep 60 & started=$started' '$!; echo $n; done"
argv = ["/bin/sh", "-c", f"trap 'kill $started' EXIT; {forks}"]
work = Path("/usr/share")
launch = Launch(argv=argv, cwd=work, env={}, tty=False, work_dir=work, home_dir=Path("/var/tmp"))
subprocess.run(Bubblewrap(max_processes=4).wrap(launch))
"""


@pytest.fixture(autouse=True)
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("bubblewrap")


async def sh(environment, cmd):
    return (await environment.call("exec_command", {"cmd": cmd, "yield_time_ms": 300_000})).output


async def test_commands_and_file_tools_can_write_to_the_extra_paths(work, tmp_path):
    (keys := tmp_path / "cache/deep/keys").mkdir(parents=True)
    (keys / "key").touch()
    cache = tmp_path / "cache"
    async with Environment(work, launcher=Bubblewrap(write=[cache], hide=[keys])) as environment:
        await sh(environment, f"cd {cache}; ls {keys} > a; touch ../outside; mv deep moved")
        await environment.call("write", {"file_path": str(cache / "b"), "content": "b"})
    assert sorted(os.listdir(cache)) == ["a", "b", "deep"]
    assert ((cache / "a").read_text(), (tmp_path / "outside").exists()) == ("", False)


async def test_a_process_cannot_allocate_more_than_max_memory(work):
    async with Environment(work, launcher=Bubblewrap(max_memory=2**25)) as environment:
        read = "dd if=/dev/zero of=/dev/null count=1 bs="
        assert "code 0" in await sh(environment, f"{read}1M")
        assert "memory exhausted" in await sh(environment, f"ulimit -d unlimited; {read}64M")
        for folder in ("/tmp", "/dev/shm"):
            assert "No space" in await sh(environment, f"fallocate -l 64M {folder}/big")


def test_a_command_cannot_have_more_than_max_processes():
    done = subprocess.run(
        [sys.executable, "-c", COUNT],
        capture_output=True,
        text=True,
        env={**os.environ, "HOME": "/var/empty"},
    )
    assert done.stdout.split() == ["1", "2", "3"], done.stderr
    if os.getuid() == 0:
        with fails("sandbox.unavailable", "root"):
            Bubblewrap(max_processes=4)


@pytest.mark.parametrize(
    "options",
    [
        {"max_memory": "1G"},
        {"max_memory": 512},
        {"max_processes": True},
        {"write": ["/"]},
        {"write": "/tmp"},
        {"write": ["/no/such"]},
    ],
)
def test_a_bad_option_is_named(options):
    with fails("argument.invalid", next(iter(options))):
        Bubblewrap(**options)
