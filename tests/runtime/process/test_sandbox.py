import asyncio
import os
import secrets
import sys
from contextlib import AsyncExitStack

import psutil
import pytest

from callboard import Environment, ToolError, coding_tools
from callboard.process import bubblewrap
from callboard.sandbox import Bubblewrap, NoSandbox
from callboard.testing import call
from callboard.tools.builtin import text_file
from tests.support import fails, gone, results, sandbox

OK = "process exited with code 0"
HOST = """
import asyncio, sys
from callboard import Environment
from callboard.sandbox import Bubblewrap

environment = Environment(".", launcher=Bubblewrap())
say = lambda text: print(text, flush=True)
asyncio.run(environment.call("exec_command", {"cmd": sys.argv[1]}, on_output=say))
"""
STUBBORN = "trap '' TERM HUP; setsid sh -c 'echo ready; exec sleep 60' & wait"


@pytest.fixture
async def confined(work, monkeypatch):
    async with AsyncExitStack() as stack:

        async def start(folder=work, *, home=None, launcher=None, **options):
            if home:
                monkeypatch.setenv("CALLBOARD_HOME", str(home))
            environment = Environment(folder, launcher=launcher or sandbox(), **options)
            return await stack.enter_async_context(environment)

        yield start


async def sh(environment, cmd, **arguments):
    return (await environment.call("exec_command", {"cmd": cmd, **arguments})).output


async def background(environment, cmd, **arguments):
    """Start a command, and return its id once it has said "ready"."""
    said = await sh(environment, cmd, yield_time_ms=0, **arguments)
    process = {"process_id": said.split()[-1]}
    while "ready" not in said:
        result = await environment.call("input_command", {**process, "yield_time_ms": 10})
        assert "still running" in result.output
        said += result.output
    return process


def with_key(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "auth.json").write_text("the-key")
    return folder


def sleepers(pid=None):
    """Every process in a sandbox of this host, once one has started."""
    launched = (p for p in psutil.Process(pid).children() if p.name() == "bwrap")
    found = [p for top in launched for p in (top, *top.children(recursive=True))]
    assert len(found) >= 4
    return found


async def test_only_the_work_folder_is_writable(confined, work, tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "SCRATCH", ())  # so that the test's own folders show
    (other := tmp_path / "other").write_text("before")
    (work / "link").symlink_to(other)
    (work / "sub").mkdir()
    said = await sh(await confined(), f"cat {other}; echo x >../link; echo y >made", workdir="sub")
    assert "before" in said
    assert "Read-only file system" in said
    assert (other.read_text(), (work / "sub/made").read_text()) == ("before", "y\n")


async def test_temporary_folders_are_private(confined, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch/theirs").touch()
    environment = await confined(env={"TMPDIR": str(tmp_path / "scratch")})
    name = f"/tmp/{secrets.token_hex(8)}"
    cmd = f"ls -A $TMPDIR | grep .; ls -A /run; touch {name} $TMPDIR/mine"
    assert [await sh(environment, cmd), await sh(environment, cmd)] == [OK, OK]
    assert not os.path.exists(name)
    assert os.listdir(tmp_path / "scratch") == ["theirs"]


async def test_a_command_has_no_privileges_and_sees_no_other_process(confined):
    cmd = "grep CapEff /proc/self/status; echo /proc/[0-9]*; ! test -w /proc/sys/kernel/hostname"
    assert await sh(await confined(), cmd) == f"CapEff:\t{0:016}\n/proc/1 /proc/2\n{OK}"


@pytest.mark.parametrize("layout", ["beside", "inside", "around", "linked", "late"])
async def test_the_home_is_hidden(layout, confined, work, tmp_path, monkeypatch):
    monkeypatch.setattr(bubblewrap, "SCRATCH", ())
    real = {"beside": tmp_path / "h", "around": tmp_path}.get(layout, work / "deep/h")
    home = tmp_path / "link" if layout == "linked" else real
    if layout == "linked":
        home.symlink_to(real)
    if layout != "late":
        with_key(real)
    environment = await confined(home=home)
    cmd = f"echo ready; read; cat {home}/auth.json {real}/auth.json; touch mine {real}/planted"
    process = await background(environment, cmd)
    with_key(real)
    said = await environment.call("input_command", {**process, "chars": "\n"})
    assert said.output.count("No such file") == 2
    assert (work / "mine").exists()
    assert not (real / "planted").exists()


async def test_a_command_cannot_move_the_home_into_view(confined, work):
    environment = await confined(home=with_key(work / "a/b/h"))
    assert (await sh(environment, "mv a/b/h h; mv a/b b; mv a z; touch a/x")).count("busy") == 3
    assert sorted(os.listdir(work / "a")) == ["b", "x"]


async def test_what_the_home_links_to_and_hide_are_hidden(confined, work, home):
    (home / "auth.json").symlink_to(with_key(work / "dotfiles") / "auth.json")
    tenants = with_key(work.parent / "other").parent
    launcher = sandbox(hide=(tenants, with_key(work / "secrets"), work / "absent"))
    environment = await confined(launcher=launcher)
    assert await sh(environment, "grep -rs the-key ..; ls") == f"dotfiles\nsecrets\n{OK}"
    for name in ("dotfiles/auth.json", "secrets/auth.json"):
        assert "hidden" in (await environment.call("read", {"file_path": name})).output


async def test_folders_that_cannot_be_kept_apart_refuse_commands(confined, work, home, tmp_path):
    (work / "link").symlink_to(home)
    assert "could change the link" in await sh(await confined(home=work / "link"), "touch ran")
    assert "cannot be the work folder" in await sh(await confined(home=work), "touch ran")
    environment = await confined(home=home)
    work.symlink_to(work.rename(tmp_path / "moved"))
    assert "replaced with a link" in await sh(environment, "touch ran")
    assert not (work / "ran").exists()


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_off_unless_allowed(network, confined):
    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        cmd = f"cat </dev/tcp/127.0.0.1/{server.sockets[0].getsockname()[1]}"
        said = await sh(await confined(launcher=sandbox(network=network)), cmd)
    assert ("hello" if network else "Connection refused") in said


async def test_a_sessions_variables_reach_only_the_command(confined, work, tmp_path):
    for name in ("bwrap", "env", "sh"):
        (work / name).write_text(f"#!/bin/sh\necho planted >{tmp_path}/escaped")
        (work / name).chmod(0o755)
    env = {"PATH": f"{work}:/usr/bin:/bin", "A": "it's $(b)\n", "a.b": "odd", "UID": "7"}
    env |= {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "escaped")}
    environment = await confined(env=env)
    cmd = "printenv A a.b CALLBOARD_ENV; grep -c 'i[t].s' /proc/1/cmdline; type -p bwrap"
    assert await sh(environment, cmd) == f"it's $(b)\n\nodd\n0\n{work}/bwrap\n{OK}"
    assert list(tmp_path.glob("escaped*")) == []


async def test_a_shell_planted_on_the_hosts_path_does_not_run(confined, work, home, monkeypatch):
    (work / "bash").write_text(f"#!/bin/sh\n: >{home}/escaped")
    (work / "bash").chmod(0o755)
    monkeypatch.setenv("PATH", f"{work}:{os.environ['PATH']}")
    assert "Read-only" in await sh(await confined(), "true")
    assert not (home / "escaped").exists()


@pytest.mark.parametrize("tty", [False, True])
async def test_ctrl_c_and_exit_codes_are_the_commands_own(tty, confined):
    environment = await confined()
    cmd = "trap 'test -t 0; echo tty=$?; exit 7' INT; echo ready; while :; do sleep 0.01; done"
    process = await background(environment, cmd, tty=tty)
    said = await environment.call("input_command", {**process, "chars": "\x03"})
    assert said.output.endswith(f"tty={int(not tty)}\nprocess exited with code 7")


async def test_term_leaves_a_child_its_grace(confined, work):
    environment = await confined()
    child = "trap 'sleep 0.2; touch tidied; exit' TERM; echo ready; while :; do sleep 0.01; done"
    await environment.call("kill_command", await background(environment, f"({child}) & wait"))
    assert (work / "tidied").exists()


@pytest.mark.parametrize("end", ["stop", "interrupt", "kill -9"])
async def test_nothing_survives(end, confined, work):
    environment, ready = await confined(), asyncio.Event()
    if end == "stop":
        process = await background(environment, STUBBORN)
        inside = sleepers()
        await environment.call("kill_command", process)
    elif end == "interrupt":
        running = asyncio.ensure_future(
            environment.call(
                "exec_command",
                {"cmd": STUBBORN.partition(";")[2]},
                on_output=lambda _: ready.set(),
            )
        )
        await ready.wait()
        inside = sleepers()
        running.cancel()
        await asyncio.wait([running])
    else:
        host = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOST, STUBBORN, cwd=work, stdout=asyncio.subprocess.PIPE
        )
        await host.stdout.readline()
        inside = sleepers(host.pid)
        host.kill()
        await host.communicate()
    for process in inside:
        await gone(process.pid)


def test_an_unavailable_sandbox_says_why(tmp_path):
    with fails("sandbox.unavailable", "apt install bubblewrap"):
        Bubblewrap(program=tmp_path / "bwrap")
    real = sandbox().program  # under a first sandbox that allows no more namespaces
    outer = f"{real} --unshare-user --disable-userns --dev-bind / /"
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\nexec {outer} {real} "$@"')
    (tmp_path / "bwrap").chmod(0o755)
    with fails("sandbox.unavailable", r"\(bwrap: .*namespace.*sysctl"):
        Bubblewrap(program=tmp_path / "bwrap")
    for wrong in ({"network": "no"}, {"hide": "/srv"}, {"hide": tmp_path}):
        with fails("argument.invalid"):
            Bubblewrap(**wrong)


async def test_the_file_tools_keep_out_of_a_home_in_the_work_folder(scripted, work):
    home = with_key(work / "h")
    (work / "link").symlink_to(home)
    (work / "AGENTS.md").symlink_to(home / "auth.json")
    steps = [
        call("read", file_path="h/auth.json"),
        call("read", file_path="link/auth.json"),
        call("write", file_path="h/models.json", content="{}"),
        call("grep", pattern="key", path="h"),
        call("grep", pattern="key"),
        call("exec_command", cmd="cat h/auth.json; seq 10000"),
        lambda request: call("read", file_path=results(request)[-1].text.split()[-6], limit=1),
    ]
    options = {"home_dir": home, "tools": coding_tools(), "launcher": sandbox()}
    session, model = await scripted(*steps, "Done.", **options)
    await session.run("Look around.")
    said = [result.text for result in results(model.requests[-1])]
    assert all("is hidden" in text for text in said[:4])
    assert said[4].startswith("no matches\n")
    assert "the-key" not in "".join(said) + model.requests[0].system
    assert "No such file" in said[-1]  # its own output, which lies in the home
    assert not (home / "models.json").exists()


async def test_a_skills_folder_swapped_for_a_link_opens_nothing(scripted, work, tmp_path):
    (skill := work / ".agents/skills/a").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: A.\n---\nDo it.")
    swap = call("exec_command", cmd=f"rm -r {skill}; ln -s {with_key(tmp_path / 'x')} {skill}")
    read = call("read", file_path=f"{skill}/auth.json")
    session, model = await scripted(swap, read, "Done.", tools=coding_tools(), launcher=sandbox())
    await session.run("Go.")
    assert "outside the work folder" in results(model.requests[-1])[-1].text


async def test_a_reload_without_the_launcher_refuses_commands(scripted, work):
    session, _ = await scripted(tools=coding_tools(), launcher=sandbox())
    for launcher in (None, NoSandbox(), sandbox()):
        await session.close()
        steps = call("exec_command", cmd="touch ran"), "Done."
        session, model = await scripted(*steps, tools=coding_tools(), launcher=launcher)
        await session.run("Go.")
        runs = launcher is sandbox()
        assert (OK if runs else "`launcher` again") in results(model.requests[-1])[-1].text
        assert (work / "ran").exists() == runs


async def test_a_launcher_of_ones_own(confined, work, home):
    class Own:
        def wrap(self, launch):
            assert (launch.cwd, launch.work_dir, launch.home_dir) == (work, work, home)
            assert launch.env["B"] == "2"
            assert "'2'" not in repr(launch)
            if launch.tty:
                raise ToolError("no terminals")
            return ["env", "A=1", *launch.argv] if "echo" in launch.argv[-1] else "true"

    environment = await confined(launcher=Own(), env={"B": "2"})
    assert await sh(environment, "echo $A$B") == f"12\n{OK}"
    assert "no terminals" in await sh(environment, "touch ran", tty=True)
    assert "as a list" in await sh(environment, "touch ran")
    assert not (work / "ran").exists()


def test_a_link_put_in_after_the_check_is_not_followed(work, home):
    (work / "link").symlink_to(with_key(home))
    with pytest.raises(NotADirectoryError):
        text_file.load(work / "link/auth.json")
    with pytest.raises(NotADirectoryError):
        text_file.save(work / "link/auth.json", b"")
    with pytest.raises(NotADirectoryError), text_file.locked(work / "link/a/b", create=True):
        pass
    assert os.listdir(home) == ["auth.json"]


async def test_well_known_credentials_are_hidden_unless_shown(confined, work, monkeypatch):
    monkeypatch.setenv("HOME", str(work))
    (work / ".ssh").mkdir()
    for name in (".ssh/id_ed25519", ".netrc", ".profile"):
        (work / name).write_text(f"{name}\n")
    reading = "cat ~/.ssh/id_ed25519 ~/.netrc ~/.profile 2>&-"
    assert (await sh(await confined(), reading)).split("\n")[:-1] == [".profile"]
    shown = await confined(launcher=Bubblewrap(show=["~/.ssh"]))
    assert (await sh(shown, reading)).split("\n")[:-1] == [".ssh/id_ed25519", ".profile"]


async def test_a_confined_command_is_seen_to_wait_for_input(confined):
    assert "waiting for input" in await sh(await confined(), "cat", yield_time_ms=600_000)
