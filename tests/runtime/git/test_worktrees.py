"""Sessions in worktrees of temporary repositories, with real git and the real sandbox."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from callboard import coding_tools, subagent
from callboard.cli.opening import latest_session
from callboard.git.command import run_git
from callboard.testing import ScriptedModel
from tests.support import fails, sandbox
from tests.support.model_server import Say
from tests.support.repositories import (
    COMMIT,
    OK,
    branches,
    git,
    obey,
    sh,
    start_repository,
    tree_of,
)
from tests.support.terminal import callboard


@pytest.fixture
def repo(work, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # no identity, and none of the user's settings
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return start_repository(work)


@pytest.fixture
def coder(host):
    async def start(**options):
        tools = [*coding_tools(), subagent()]
        return await host(ScriptedModel(default=obey), tools=tools, **options)

    return start


@pytest.mark.slow
async def test_twenty_sandboxed_sessions_each_commit_their_own_change(coder, repo):
    harness = await coder(launcher=sandbox())

    async def one(n):
        session = await harness.create_session(id=f"s{n}", work_dir=repo, worktree=True)
        assert await sh(session, f"echo {n} > {n}.txt && git add . && git commit -qm {n}") == OK
        return (await tree_of(session)).branch

    made = await asyncio.gather(*map(one, range(20)))
    for n, branch in enumerate(made):
        assert git(repo, "diff", "--name-only", "main", branch) == f"{n}.txt"
    assert git(repo, "status", "--porcelain") == ""
    git(repo, "merge", "-q", "--no-edit", *made)
    for n in range(20):
        await harness.delete_session(f"s{n}")
    assert (branches(repo), len(list(repo.glob("*.txt")))) == (["main"], 20)
    assert list((harness.home_dir / "worktrees").iterdir()) == []
    git(repo, "fsck", "--no-dangling")


async def test_the_sandbox_leaves_the_rest_of_the_repository_as_it_was(coder, repo):
    harness = await coder(launcher=sandbox())
    await harness.create_session(id="other", work_dir=repo, worktree=True)
    session = await harness.create_session(id="s", work_dir=repo, worktree=True)

    def files():
        return {p: p.read_bytes() for p in repo.rglob("*") if p.is_file() and "s" not in p.parts}

    before = files()
    refused = [
        "git branch -f callboard/other/work $(git commit-tree -m x HEAD^{tree})",
        "git update-ref -d refs/heads/main",
        "git config core.fsmonitor x",
        "git pack-refs --all",
        *(f"touch {repo}/.git/{name}" for name in ("hooks/pre-commit", "shared-objects/x", "HEAD")),
        *(f"rm {repo}/.git/worktrees/s/{n}" for n in ("commondir", "gitdir", "config.worktree")),
        "rm .git",
        "echo x > .git",
    ]
    script = "".join(f"({line}) 2>/dev/null && echo 'ran {line}'\n" for line in refused)
    script += f"ln -s {repo}/src/a.txt {repo}/.git/worktrees/s/ORIG_HEAD.link\n"
    assert await sh(session, f"{script}rm -rf {repo}/.git/objects/* 2>/dev/null; true") == OK
    assert "read-only" in await sh(session, "write .git")
    assert files() == before
    assert not (repo / ".git/worktrees/s/ORIG_HEAD.link").exists()


async def test_an_object_under_a_false_name_does_not_reach_the_repository(coder, repo):
    session = await (await coder(launcher=sandbox())).create_session(work_dir=repo, worktree=True)
    (repo / "later.txt").write_text("the user's\n")
    name = git(repo, "hash-object", "later.txt")
    await sh(
        session,
        f"o=$(echo false | git hash-object -w --stdin); cd {repo}/.git/objects; "
        f"mkdir -p {name[:2]}; mv ${{o:0:2}}/${{o:2}} {name[:2]}/{name[2:]}",
    )
    git(repo, "add", "later.txt")
    assert git(repo, "cat-file", "-p", name) == "the user's"
    assert await sh(session, COMMIT) == OK


async def test_commits_pass_both_ways_across_a_gc_a_restart_and_a_subagent(coder, repo):
    first = await coder(launcher=sandbox())
    session = await first.create_session(id="s", work_dir=repo / "src", worktree=True)
    tree = await tree_of(session)
    assert await sh(session, f"{COMMIT} && git repack -dqln") == OK
    await first.close()
    git(tree.folder, "commit", "--allow-empty", "-qm", "by hand")
    git(repo, "commit", "--allow-empty", "-qm", "second")
    git(repo, "gc", "-q", "--prune=now")
    second = await coder(launcher=sandbox())
    for _ in range(2):  # when it is stored, and when it is open
        session = await second.create_session(
            id="s", work_dir=repo / "src", worktree=True, exist_ok=True
        )
    assert await sh(session, f"delegate git rebase -q main && {COMMIT}") == OK
    log = git(repo, "log", "--format=%an: %s", tree.branch).splitlines()
    assert log == [
        "Callboard: new",
        "User: by hand",
        "Callboard: new",
        "User: second",
        "User: first",
    ]
    assert git(repo, "diff", "--name-only", "main", tree.branch) == "src/new.txt"
    assert git(tree.folder, "status", "--porcelain") == ""


@pytest.mark.parametrize(
    ("command", "keeps_folder", "keeps_branch"),
    [
        ("true", False, False),
        (COMMIT, False, True),
        ("echo b > src/a.txt", True, True),
        ("git config status.showUntrackedFiles no; touch new.txt", True, True),
        (f"git checkout -q --detach && {COMMIT}", True, True),
        ("git update-index --assume-unchanged src/a.txt; echo b > src/a.txt", True, True),
    ],
)
async def test_deletion_keeps_what_is_not_merged(coder, repo, command, keeps_folder, keeps_branch):
    git(repo, "config", "user.name", "User")
    git(repo, "config", "user.email", "user@example.com")
    harness = await coder()
    session = await harness.create_session(id="s", work_dir=repo, worktree=True)
    tree = await tree_of(session)
    assert await sh(session, command) == OK
    await harness.delete_session("s")
    kept = Path(tree.folder).exists(), tree.branch in branches(repo)
    assert kept == (keeps_folder, keeps_branch)
    again = await tree_of(await harness.create_session(id="s", work_dir=repo, worktree=True))
    assert (again.branch != tree.branch) == keeps_branch


async def test_a_fork_keeps_the_worktree_until_it_goes_too(coder, repo):
    harness = await coder()
    source = await harness.create_session(id="s", work_dir=repo, worktree=True)
    fork = await source.fork()
    await harness.delete_session("s")
    assert "callboard/s/work" in await sh(fork, "git branch --show-current")
    await harness.delete_session(fork.id)
    assert branches(repo) == ["main"]


async def test_our_git_runs_no_program_of_the_repository(coder, repo, tmp_path, monkeypatch):
    (program := tmp_path / "program").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    program.chmod(0o755)
    for hook in ("post-checkout", "reference-transaction", "post-index-change"):
        shutil.copy(program, repo / ".git/hooks" / hook)
    (repo / ".git/info/attributes").write_text("* filter=a=b\n")
    for key in ("core.fsmonitor", "filter.a=b.smudge", "filter.a=b.clean", "filter.a=b.process"):
        git(repo, "config", key, str(program))
    git(repo, "config", "filter.a=b.required", "true")
    monkeypatch.setenv("GIT_CONFIG_PARAMETERS", f"'core.fsmonitor={program}'")
    harness = await coder()
    tree = await tree_of(await harness.create_session(id="s", work_dir=repo, worktree=True))
    Path(tree.folder, "src/a.txt").write_text("a\n")
    await harness.delete_session("s")
    assert (branches(repo), (tmp_path / "ran").exists()) == (["main"], False)
    with fails("git.failed", "git nonsense failed"):
        run_git(["nonsense"], repo)


async def test_a_refused_creation_leaves_nothing(coder, repo, tmp_path):
    harness = await coder()
    (empty := tmp_path / "empty").mkdir()
    with fails("worktree.unavailable", "needs a git repository"):
        await harness.create_session(work_dir=empty, worktree=True)
    git(empty, "init", "-q")
    with fails("worktree.unavailable", "no commit"):
        await harness.create_session(work_dir=empty, worktree=True)
    with fails("argument.invalid", "worktree"):
        await harness.create_session(work_dir=repo, worktree="yes")
    await (await harness.create_session(id="plain", work_dir=repo)).close()
    with fails("session.exists"):
        await harness.create_session(id="plain", work_dir=repo, worktree=True)
    with fails("session.conflict", "no worktree"):
        await harness.create_session(id="plain", work_dir=repo, worktree=True, exist_ok=True)
    with fails("argument.invalid", "configure"):
        await (await coder(configure=lambda *_: 1)).create_session(work_dir=repo, worktree=True)
    assert (branches(repo), list((harness.home_dir / "worktrees").iterdir())) == (["main"], [])


async def test_a_bare_repository_and_a_linked_worktree_serve_as_the_origin(coder, repo, tmp_path):
    git(repo, "clone", "-q", "--bare", ".", tmp_path / "bare")
    git(repo, "worktree", "add", "-q", tmp_path / "linked")
    harness = await coder(launcher=sandbox())
    for name in ("bare", "linked"):
        session = await harness.create_session(id=name, work_dir=tmp_path / name, worktree=True)
        assert await sh(session, COMMIT) == OK
        assert git(tmp_path / name, "log", "-1", "--format=%s", f"callboard/{name}/work") == "new"


@pytest.mark.slow
async def test_run_names_the_worktree_that_continue_then_finds(server, host, repo):
    sandbox()
    server.script(Say(calls=[("exec_command", {"cmd": COMMIT, "yield_time_ms": 300_000})]), "Done.")
    flags = "--worktree", "--sandbox", "--permission=allow", "--session=s", "--work-dir", repo
    done = await callboard("run", "Commit.", *flags)
    assert (done.code, "callboard/s/work" in done.err) == (0, True)
    assert git(repo, "log", "-1", "--format=%s", "callboard/s/work") == "new"
    assert await latest_session(await host(), repo) == "s"


async def test_a_worktree_lasts_on_postgresql_and_through_another_replica(coder, repo, url):
    owner, other = [await coder(store=url, launcher=sandbox()) for _ in range(2)]
    made = await owner.create_session(id="s", work_dir=repo, worktree=True)
    session = await other.create_session(id="s", work_dir=repo, worktree=True, exist_ok=True)
    assert await sh(session, COMMIT) == OK
    tree = await tree_of(made)
    await other.delete_session("s")
    assert (Path(tree.folder).exists(), branches(repo)) == (False, [tree.branch, "main"])


async def test_no_commit_is_lost_if_the_branch_moves_while_a_command_runs(coder, repo):
    session = await (await coder(launcher=sandbox())).create_session(work_dir=repo, worktree=True)
    tree = await tree_of(session)
    os.mkfifo(pipe := Path(tree.folder, "pipe"))
    running = asyncio.ensure_future(sh(session, f"cat pipe; {COMMIT}"))
    with await asyncio.to_thread(pipe.open, "w"):
        git(tree.folder, "commit", "--allow-empty", "-qm", "by hand")
    assert await running == OK
    tips = git(repo, "branch", "--format=%(subject)", "--list", f"{tree.branch}*")
    assert tips.splitlines() == ["by hand", "new"]


@pytest.mark.slow
@pytest.mark.parametrize("point", ["worktree", "config", "the log"])
async def test_the_next_creation_clears_up_after_a_killed_one(coder, repo, home, point):
    script = f"""
import os, pathlib
from callboard.git import checkout, claims, worktrees
run_git = worktrees.run_git
def dying(arguments, *more, **options):
    return os._exit(0) if arguments[0] == {point!r} else run_git(arguments, *more, **options)
worktrees.run_git = checkout.run_git = dying
worktrees.add(pathlib.Path({str(repo)!r}), pathlib.Path({str(home)!r}), "lost", claims.Claim())
"""
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", script], check=True)
    assert branches(repo) == ["callboard/lost/work", "main"]
    await (await coder()).create_session(id="s", work_dir=repo, worktree=True)
    assert branches(repo) == ["callboard/s/work", "main"]
    assert sorted(os.listdir(home / "worktrees")) == ["s", "s.notes"]
    assert os.listdir(repo / ".git/worktrees") == ["s"]
