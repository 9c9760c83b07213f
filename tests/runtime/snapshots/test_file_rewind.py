import asyncio
import os
import stat
from contextlib import suppress
from functools import partial

import psutil
import pytest

from callboard import coding_tools, subagent
from callboard.api.session import opened
from callboard.messages.requests import RewindSession
from callboard.postgres import PostgresStore
from callboard.snapshots.scan import Scan
from callboard.snapshots.store import SnapshotError, Store
from callboard.testing import ScriptedModel, call
from tests.support import appears, cut_log_after, echo, fails, log_of, logged, payloads, sandbox
from tests.support.folders import Puppet, last_turn, run, shell, tree
from tests.support.repositories import start_repository

GIT = "git -c user.name=t -c user.email=t@example.com"


def write(path, content="new\n"):
    return call("write", file_path=path, content=content)


def edit(path, old, new):
    return call("edit", file_path=path, old_string=old, new_string=new)


@pytest.fixture
def model():
    return Puppet()


@pytest.fixture
def start(host, work, model):
    async def start(work_dir=work, **options):
        options = {"tools": [*coding_tools(), echo, subagent()], "durability": "os", **options}
        harness = await host(model, **options)
        session = await harness.create_session(id="s", work_dir=work_dir, exist_ok=True)
        return session, partial(model.turn, session)

    return start


async def test_every_kind_of_change_is_undone_exactly_and_can_be_redone(start, work):
    shell(
        work,
        r"""mkdir -p gone/deep empty was_dir locked; echo a > gone/deep/a; echo b > was_dir/b
        printf 'a\r\nb\n' > crlf; printf '\0\377' > binary; echo key > .env; chmod 600 .env
        echo '* text=auto eol=lf ident filter=lfs' > .gitattributes; echo '$Id: x $' > ident
        echo f > was_file; ln -s crlf link; echo 1 > same; echo x > tool; : > nothing
        echo n > "$(printf 'new\nline \377')"; echo d > ./-dash; echo s > ':(top)*'
        echo r > locked/r; chmod 555 locked""",
    )
    before = tree(work)
    session, turn = await start()
    first = await turn(
        run(
            """rm -r gone was_dir was_file .env new* ./-dash :* ident nothing; echo f > was_dir
            mkdir -p was_file/in made/empty; echo x > was_file/in/x; echo x > empty/x
            ln -sf binary link; chmod 755 tool locked; rm -r locked; echo more >> binary
            cp -p same copy; echo 2 > same; touch -r copy same; mv copy moved"""
        ),
        [edit("crlf", "a", "c"), write("a/b/c.txt")],
    )
    after = tree(work)
    preview = await session.preview_rewind(first)
    assert "--- a/same\n+++ b/same\n@@ -1 +1 @@\n-2\n+1\n" in preview.diff
    assert tree(work) == after
    rewind = await session.rewind(first, files=True)
    assert tree(work) == before
    assert (rewind.restored, rewind.conflicts, rewind.not_undone) == (preview.restored, (), ())
    assert {"a/b/c.txt", "gone/deep/a", "was_dir"} <= set(rewind.restored)
    await session.rewind(rewind.id, files=True)
    assert tree(work) == after
    await session.rewind(first, files=True)
    assert tree(work) == before


async def test_what_somebody_else_changed_is_left_alone(start, work, tmp_path):
    shell(
        work, "mkdir sub ../outside; for f in since between before ours sub/f; do echo 0 > $f; done"
    )
    session, turn = await start()
    await turn(edit("before", "0", "1"))
    shell(work, "echo user >> before")
    point = await turn(
        run("mkdir new; for f in since between before ours new/a; do echo 2 >> $f; done; rm sub/f")
    )
    shell(work, "echo user >> between; echo user > untouched; echo user > new/b")
    await turn(edit("between", "0", "3"))
    shell(work, "echo user >> since; rmdir sub; ln -s ../outside sub")
    expected = tree(work)
    del expected["new/a"]
    expected |= {
        "before": (expected["before"][0], b"1\nuser\n"),
        "ours": (expected["ours"][0], b"0\n"),
    }
    rewind = await session.rewind(point, files=True)
    assert rewind.conflicts == ("between", "since", "sub/f")
    assert rewind.restored == ("before", "new/a", "ours")
    assert (tree(work), tree(tmp_path / "outside")) == (expected, {})


async def test_a_link_in_place_of_the_work_folder_is_not_followed(start, work, tmp_path):
    session, turn = await start()
    shell(tmp_path, "mkdir other; rmdir work; ln -s other work")
    with fails("rewind.files_unavailable"):
        await session.rewind(await turn(run("echo 1 > f")), files=True)
    assert (tmp_path / "other/f").exists()


async def test_an_edit_that_fails_is_no_obstacle(start, work):
    shell(work, "mkfifo pipe")
    session, turn = await start()
    rewind = await session.rewind(await turn([edit("pipe", "a", "b"), write("f")]), files=True)
    assert (rewind.restored, rewind.not_undone) == (("f",), ())


async def test_calls_that_overlap_are_no_conflict(start, work):
    shell(work, "echo 0 > f")
    session, turn = await start()
    waits = run("until grep -q 2 f; do sleep 0.01; done; echo 3 >> f")
    point = await turn([waits, edit("f", "0", "1"), edit("f", "1", "2")])
    assert (await session.rewind(point, files=True)).restored == ("f",)
    assert (work / "f").read_text() == "0\n"


async def test_it_lists_what_it_cannot_undo_and_leaves_the_repository_alone(start, work, tmp_path):
    shell(
        work,
        f"""git init -q; git init -q nested; echo 0 > nested/n; echo 0 > f; echo 0 > later
        printf '*.log\\nbuild/\\n' > .gitignore; echo 0 > old.log; echo 0 > moved.log
        git add f; {GIT} commit -qm one; truncate -s 33M huge
        git config core.fsmonitor 'touch {tmp_path}/ran'""",
    )
    session, turn = await start(tools=[*coding_tools(allow_paths=[tmp_path]), echo])
    repository = tree(work / ".git")
    point = await turn(
        run("""mkdir build; echo 1 | tee build/out nested/n f later; mv moved.log only-copy
            printf 'later\\nbuild/\\n' > .gitignore; rm huge"""),
        [call("echo", text="hi"), write("../outside"), write("build/written")],
    )
    rewind = await session.rewind(point, files=True)
    assert rewind.restored == (".gitignore", "build/written", "f", "later")
    assert {note.split()[0] for note in rewind.not_undone} == {
        *("echo", "build/out", "huge", "moved.log", "nested/n", "only-copy"),
        str(work.parent / "outside"),
    }
    assert (work / "old.log").exists()
    assert (tree(work / ".git"), (tmp_path / "ran").exists()) == (repository, False)


async def test_a_folder_in_a_linked_worktree_follows_the_rules_above_it(start, work):
    shell(
        work,
        f"""git init -q main; cd main; mkdir app; echo 0 > app/f; echo '*.o' > .gitignore
        git add .; {GIT} commit -qm one; git worktree add -q ../linked""",
    )
    session, turn = await start(work / "linked/app")
    rewind = await session.rewind(await turn(run("echo 1 | tee f f.o")), files=True)
    assert (rewind.restored, rewind.not_undone) == (("f",), ("f.o (ignored by git)",))


async def test_a_session_is_rewound_in_its_worktree_and_its_sandbox(host, work, home, model):
    harness = await host(model, tools=coding_tools(), launcher=sandbox())
    session = await harness.create_session(work_dir=start_repository(work), worktree=True)
    point = await model.turn(session, write("f"), run(f"rm src/a.txt; ls -R {home}/sessions"))
    assert "snapshots" not in payloads(await session.history(), "tool.completed")[-1].output
    assert (await session.rewind(point, files=True)).restored == ("f", "src/a.txt")


async def test_a_home_in_the_folder_is_not_rewound_and_a_commit_is_listed(start, work):
    shell(work, "git init -q")
    session, turn = await start(home_dir=work / "home")
    point = await turn(run(f"echo 1 > f; echo 1 > home/x; git add f; {GIT} commit -qm one"))
    rewind = await session.rewind(point, files=True)
    assert (rewind.restored, [note.split()[0] for note in rewind.not_undone]) == (("f",), [".git"])


async def test_a_subagents_changes_go_with_its_call_also_in_a_fork(start, work, host, home):
    session, turn = await start()
    point = await turn(call("subagent", prompt="Do."), [write("f"), call("echo", text="a")], "Did.")
    fork = await session.fork()
    [note] = (await session.preview_rewind(point)).not_undone
    assert note.startswith("echo (call")
    assert stat.S_IMODE((home / "sessions/s/snapshots").stat().st_mode) == 0o700
    await session.close()
    await (await host()).delete_session("s")
    assert not (home / "sessions/s").exists()
    assert (await fork.rewind(point, files=True)).restored == ("f",)
    assert tree(work) == {}


async def test_a_background_subagent_is_undone_from_the_message_that_it_got(host, work):
    worker = ScriptedModel(write("a"), "Did.", write("b"), "Did.")
    tools = [*coding_tools(), subagent(model=worker, background=True)]
    harness = await host(model := Puppet(), tools=tools)
    session = await harness.create_session(id="s", work_dir=work)

    async def settled(prompts):
        await logged(harness, "s", "prompt.queued", prompts)
        while (now := await session.status()).state != "idle" or now.queued_messages:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    await model.turn(session, call("subagent", prompt="Do."))
    [report] = payloads(await logged(harness, "s", "subagent.reported"), "subagent.reported")
    await settled(2)
    point = await model.turn(session, call("message_subagent", id=report.session_id, text="More."))
    await settled(4)
    rewind = await session.rewind(point, files=True)
    assert (rewind.restored, rewind.not_undone, list(tree(work))) == (("b",), (), ["a"])


async def test_an_interrupted_command_is_undone_and_a_background_one_is_listed(start, work, model):
    session, turn = await start()
    point = await turn(run("sleep 600", yield_time_ms=0))
    model.next.append(run("touch f; sleep 600"))
    await session.prompt("Go.")
    await appears(work / "f")
    await session.interrupt()
    rewind = await session.rewind(point, files=True)
    assert rewind.restored == ("f",)
    assert ["still runs" in note for note in rewind.not_undone] == [True]


async def test_a_load_finishes_a_rewind_and_checks_each_file_again(start, work, home, host):
    session, turn = await start()
    await session.rewind(await turn([write("a"), write("b"), write("c")]), files=True)
    await session.close()
    cut_log_after(log_of(home), "session.rewound")
    shell(work, "echo new > a; echo user > b")
    await start()
    [done] = payloads(await logged(await host(), "s", "files.restored"), "files.restored")
    assert (done.restored, done.conflicts, list(tree(work))) == (("a", "c"), ("b",), ["b"])


async def test_a_rewind_that_is_sent_again_after_a_crash_can_be_undone(start, work, home):
    session, turn = await start()
    request = RewindSession(turn_id=await turn(write("f")), files=True, rewind_id="r")
    await opened(session).send(request)
    await session.close()
    cut_log_after(log_of(home), "turn.ended")
    shell(work, "echo new > f")
    session, _ = await start()
    await opened(session).send(request)
    assert (await session.rewind("r", files=True)).restored == ("f",)


async def test_reading_records_nothing_and_an_edit_only_its_file(start, work, home):
    shell(work, "echo 0 > f; head -c 1000000 /dev/urandom > other")
    _, turn = await start()
    await turn([call("read", file_path="f"), call("glob", pattern="*")])
    assert not (home / "sessions/s/snapshots").exists()
    await turn(edit("f", "0", "1"))
    assert (
        0 < sum(path.stat().st_size for path in home.glob("sessions/s/snapshots/**/*.pack")) < 999
    )


@pytest.mark.parametrize("why", ["git is not installed", "512 MiB", "snapshots=False"])
async def test_without_snapshots_calls_work_and_a_rewind_says_why(start, work, monkeypatch, why):
    if "MiB" in why:
        shell(work, "for n in $(seq 17); do truncate -s 32M $n; done")
    if "git" in why:
        monkeypatch.setenv("PATH", str(work))
        monkeypatch.setattr("callboard.snapshots.store.SYSTEM_PATH", str(work))
    session, turn = await start(snapshots="False" not in why)
    point = await turn(run("echo 1 > f"), write("g"))
    with fails("rewind.files_unavailable", why):
        await session.rewind(point, files=True)
    assert not payloads(await session.history(), "session.rewound")
    await session.rewind(point)
    assert (work / "f").exists()
    assert (work / "g").exists()


async def test_only_the_replica_that_took_the_snapshots_can_use_them(start, work, url, home):
    owner, turn = await start(store=PostgresStore(url, lease=300), home_dir=home / "a")
    other, _ = await start(store=PostgresStore(url, lease=300), home_dir=home / "b")
    assert (await other.rewind(await turn(write("f")), files=True)).restored == ("f",)
    await turn(write("g"))
    await owner.close()
    last, _ = await start(store=PostgresStore(url, lease=300), home_dir=home / "c")
    with fails("rewind.files_unavailable", "this host has no snapshot of write"):
        await last.rewind(await last_turn(last), files=True)


async def test_a_tracked_file_is_undone_though_a_gitignore_matches_it(start, work):
    shell(
        work,
        """git init -q; mkdir -p out/in; echo 0 | tee a.log b.log out/in/kept out/in/made
        printf '*.log\\nout/\\n' > .gitignore; git add -f a.log out/in/kept""",
    )
    session, turn = await start()
    rewind = await session.rewind(await turn(run("echo 1 | tee *.log out/in/*")), files=True)
    assert rewind.restored == ("a.log", "out/in/kept")
    assert rewind.not_undone == ("b.log (ignored by git)", "out/in/made (ignored by git)")


async def test_what_is_ignored_follows_changes_between_commands(start, work):
    shell(work, "git init -q; mkdir in; touch .gitignore a b in/c")
    session, turn = await start()
    for change, kept in [
        ("true", ("a", "b", "in/c")),
        ("echo a > .gitignore", ("b", "in/c")),
        ("echo c > in/.gitignore", ("b",)),
        ("git add -f a", ("a", "b")),
        ("echo b > .git/info/exclude", ("a",)),
    ]:
        shell(work, change)
        point = await turn(run("echo 1 | tee -a a b in/c"))
        assert (await session.preview_rewind(point)).restored == kept


@pytest.mark.parametrize("move", ["mv key f", "mv data shown", "mv data/7 f"])
async def test_the_only_copy_of_an_ignored_file_is_not_removed(start, work, move):
    shell(work, "printf 'key\\ndata\\n' > .gitignore; echo 0 > f; echo key > key; mkdir data")
    shell(work / "data", "for n in $(seq 501); do echo $n > $n; done; touch -t 202001010000 *")
    session, turn = await start()
    point = await turn(run(f"{move}; echo 1 > new"))
    expected = tree(work)
    del expected["new"]
    assert (await session.rewind(point, files=True)).not_undone
    assert tree(work) == expected


async def test_a_commit_in_a_sandboxed_worktree_is_listed(host, work, model):
    harness = await host(model, tools=coding_tools(), launcher=sandbox())
    session = await harness.create_session(work_dir=start_repository(work), worktree=True)
    assert not (await session.preview_rewind(await model.turn(session, run("git log")))).not_undone
    point = await model.turn(session, run("echo 1 > f; git add f; git commit -qm f"))
    assert [note.split()[0] for note in (await session.preview_rewind(point)).not_undone] == [
        ".git"
    ]


def _is_watched():
    with suppress(psutil.Error):
        return any("snapshots.watcher" in str(k.cmdline()) for k in psutil.Process().children())


async def test_a_command_that_never_ran_is_not_listed(start, work, home, model):
    session, turn = await start()
    await turn(write("f"))
    [store] = home.glob("sessions/s/snapshots/*")
    with Store(str(store), str(work)).locked():  # so the first look cannot end
        model.next.append(run("touch never"))
        await session.prompt("Go.")
        while not _is_watched():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await session.interrupt()
    rewind = await session.rewind(await last_turn(session), files=True)
    assert (rewind.not_undone, list(tree(work))) == ((), ["f"])


async def test_a_task_of_an_earlier_turn_is_undone_during_calls_and_listed(start, work):
    session, turn = await start()
    await turn(run("read line; echo $line > f; sleep 600", yield_time_ms=0))
    [task] = payloads(await session.history(), "background.started")
    point = await turn(
        [
            run("touch waiting; until test -s f; do sleep 0.01; done"),
            call("input_command", process_id=task.task_id, chars="go\n", yield_time_ms=0),
        ]
    )
    rewind = await session.rewind(point, files=True)
    assert "waiting" in rewind.restored
    assert rewind.not_undone == (f"the background task {task.task_id}, which still runs",)


@pytest.mark.parametrize("is_in_system", [True, False])
async def test_git_is_found_but_not_in_the_work_folder(
    start, work, tmp_path, monkeypatch, is_in_system
):
    shell(work, f"mkdir bin; printf '#!/bin/sh\\n: > {tmp_path}/ran' > bin/git; chmod +x bin/git")
    monkeypatch.setenv("PATH", f"{work}/bin:{os.environ['PATH']}")
    if not is_in_system:
        monkeypatch.setattr("callboard.snapshots.store.SYSTEM_PATH", str(tmp_path))
    session, turn = await start()
    point = await turn(write("f"), run("echo 1 > g"))
    assert not (tmp_path / "ran").exists()
    assert (await session.rewind(point, files=True)).restored == ("f", "g")


async def test_sessions_on_one_folder_undo_only_their_own_turns(host, work, model):
    harness = await host(model, tools=coding_tools())
    one, two = [await harness.create_session(work_dir=work) for _ in range(2)]
    first = await model.turn(one, run("echo 1 | tee one both"))
    second = await model.turn(two, run("echo 2 | tee two both"))
    assert (await one.rewind(first, files=True)).conflicts == ("both",)
    assert (await two.rewind(second, files=True)).restored == ("both", "two")
    assert {path: data for path, (_, data) in tree(work).items()} == {"both": b"1\n"}


@pytest.mark.parametrize(
    ("bound", "why"),
    [
        ("scan.MAX_FILES", "files"),
        ("scan.MAX_FOLDER_BYTES", "MiB"),
        ("store.MAX_STORE_BYTES", "fill"),
    ],
)
def test_a_look_past_a_bound_is_refused(work, tmp_path, monkeypatch, bound, why):
    shell(work, "for n in 1 2 3; do echo $n > $n; done")
    store = Store(str(tmp_path / "store"), str(work))
    store.create()
    Scan(store, str(work), ())
    monkeypatch.setattr(f"callboard.snapshots.{bound}", 2)
    with pytest.raises(SnapshotError, match=why):
        Scan(store, str(work), ())
