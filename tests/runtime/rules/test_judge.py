import pytest

from callboard import Rules
from callboard.rules.judge import Judge
from callboard.rules.policy import Policy
from callboard.rules.rule import SUBJECTS
from tests.support import fails


def ruling(work, permission, rules, tool, subject, **more):
    judge = Judge(Policy(rules).under(permission), work)
    found = judge.study(tool, {SUBJECTS.get(tool, "chars"): subject, **more})
    return judge.ruling(tool, tool not in ("read", "grep", "glob"), found, ())


def commands(*patterns):
    return [f"exec_command({pattern})" for pattern in patterns]


def verdicts(work, permission, rules, table, tool="exec_command"):
    wanted = {subject: verdict for verdict, subjects in table.items() for subject in subjects}
    return {s: ruling(work, permission, rules, tool, s).verdict for s in wanted}, wanted


def test_a_command_is_allowed_only_if_every_part_is_plain_and_allowed(work):
    patterns = "git status *", "git log *", "ls", "cd *", "find *", "timeout *", "printf *"
    rules = Rules(allow=commands(*patterns, "./check", "cat src/*", "npm run test*"))
    table = {
        "run": [
            *("git status", "git  status -s", "'git' \"status\"", "ls && git status | ls; ls\nls"),
            *("git log HEAD~2 --format='%h $(x)'", "git status 2>&1", "ls >/dev/null 2>&1 || ls"),
            *('git log --grep "a\\|b" é', "find . -name '*.py'", "cd src && ls", "./check"),
            *("cat src/a", "npm run test:unit", "ls;", "ls &&\nls", "git status 2>/dev/null | ls"),
        ],
        "ask": [
            *("", "git statusx", "'git status'", "ls -l", "ls; rm x", "ls & ls", "./git status"),
            *("git status > f", "git status >>f", "git status &>/dev/null", "git status <f"),
            *("git status $(ls)", "git status `ls`", 'git status "$x"', "git status <(ls)"),
            *("git status *", "git status {a,b}", "git status ~", "A=b git status", "A=b; ls"),
            *("git status <<E\nx\nE", "(ls)", "ls() { ls; }", "git status 'x", "ls\rls"),
            *("git status\n\\rm x", "git log --output=f", "find . -delete", "timeout 1 rm x"),
            *("find . -exec rm x ';'", "printf -v PATH .", "cd src; ./check", "cat src/../x"),
            *("ls >/dev/null -l", "git status " + "x" * 100_000),
        ],
    }
    got, wanted = verdicts(work, "ask", rules, table)
    assert got == wanted


@pytest.mark.parametrize(
    ("pattern", "allowed", "asked"),
    [
        ("timeout * git log *", ["5 git log -p"], ["5 git log --output=f", "5 git push git log"]),
        ("env nice find *", ["nice find . -name a"], ["nice find . -delete"]),
        ("find . * -exec wc *", [". -ls -exec wc ';'"], [". -exec rm a ';' -exec wc ';'"]),
        (
            "sed *",
            ["-n 1,5p new", "-n '/^def/,$p;9q' f", "-E -e 's|[a-z]/w|e|g' f"],
            [
                "'1e ls' f",
                "'w f'",
                "s/a/b/e",
                "-e p -e 'w f'",
                "-f a",
                "-ni p",
                "'s/[/]/;s/w f/x/'",
            ],
        ),
        (
            "awk *",
            ["-F'|' '$1 > 2 || $3 {print $2}' f"],
            ["'{system(1)}'", """'{print > "f"}'""", """'{print | "sh"}'""", "-f a"],
        ),
        ("uniq *", ["-c", "-c a"], ["a b", "- b", "-- a -b"]),
        ("fd *", ["-e py a"], ["-x rm", "-HX rm"]),
        (
            "git *",
            ["checkout --ours f", "clean -nx", "log -SFOO", "diff --exit-code"],
            ["grep -nOls a", "rebase -x ls", "fetch --upl=ls", "bisect run ls", "-c a=b log"],
        ),
        ("rm -r build/*", ["-r build/a build/b -f"], ["-r build/a src", "-r build/a /"]),
        ("python bin/* *", ["bin/a.py src"], ["bin/../a.py"]),
    ],
)
def test_no_wildcard_allows_another_program_or_another_file(work, pattern, allowed, asked):
    program = pattern.split()[0]
    table = {"run": allowed, "ask": asked}
    table = {verdict: [f"{program} {rest}" for rest in each] for verdict, each in table.items()}
    got, wanted = verdicts(work, "ask", Rules(allow=commands(pattern)), table)
    assert got == wanted


@pytest.mark.parametrize(
    ("pattern", "denied", "free"),
    [
        ("./ops/*", ["ops/a x", "/w/ops/a", "sh ./ops/a"], ["ls", "ls ops/a", "stops/a"]),
        ("*/etc/*", ["cat /etc/a"], ["ls"]),
        ("*DROP TABLE*", ["psql -c 'a; DROP TABLE b'"], ["psql -c 'DROP INDEX b'"]),
        ("./ship.sh *", ["bash -eux ship.sh", ". ./ship.sh"], ["bash -n a.sh", "cat ship.sh"]),
        (
            "pip install *",
            ["python3 -m pip install a", "uv run --with b python -m pip install a"],
            ["python -m pip list", "python $a", "uv run echo pip install", "uv", "python"],
        ),
        ("find * -delete", ["find -delete -print"], ["find . -maxdepth 1 -ls"]),
    ],
)
def test_a_deny_rule_catches_what_it_names_and_no_more(work, pattern, denied, free):
    table = {"deny": denied, "run": free}
    got, wanted = verdicts(work, "allow", Rules(deny=commands(pattern)), table)
    assert got == wanted


def test_a_command_that_names_a_denied_file_in_an_everyday_way_is_asked_about(work):
    (work / "a").mkdir()
    (work / "a/key").touch()
    table = {
        "ask": ["cd a && cat key", "x --f=a/key", "cat a/k*", "ls | tee ci/x", "cd ci; ls > x"],
        "run": ["cat key", "cat a/*.py", "cd b && cat key", "cat ci/x | tee x", "cd", "x a="],
    }
    got, wanted = verdicts(work, "allow", Rules(deny=["read(a/key)", "edit(ci/)"]), table)
    assert got == wanted


def test_a_workdir_cannot_change_what_an_allowed_command_means(work):
    rules = Rules(allow=commands("ls", "./check"))
    (work / "out").symlink_to(work.parent)
    cases = ("ls", "src"), ("./check", "."), ("./check", "src"), ("ls", ".."), ("ls", "out")
    got = [ruling(work, "ask", rules, "exec_command", c, workdir=w).verdict for c, w in cases]
    assert got == ["run", "run", "ask", "ask", "ask"]


def test_a_deny_rule_sees_through_wrappers_and_asks_about_what_it_cannot_see(work):
    rules = Rules(deny=[*commands("rm *", "git push *", "chmod -Rf *"), "read(.env)", "edit(ci/)"])
    table = {
        "deny": [
            *("rm", "/bin/rm x", "\\rm x", "r''m x", '"rm" x', "A=b rm x", "ls; (rm x) &"),
            *("env -u A B=c rm x", "sudo -u me rm x", "sudo --user me rm x", "ls | xargs -n 1 rm"),
            *("sh -c 'rm x'", "bash -lc \"sh -c 'rm x'\"", "find . -exec rm {} \\;", "eval rm x"),
            *("timeout -s KILL 5 nice -n 3 rm x", "echo $(rm x)", 'echo "`rm x`"', "time rm x"),
            *("git -C x push", "git -c a=b --no-pager push -f", "git >f push", "command rm x"),
            *("for f in *; do rm $f; done", "chmod -f -R 0 x", "cat <<E\n$(rm x)\nE", "! rm x"),
            *("timeout --foreground 5 rm x", "env -- rm x", "watch 'rm x'", "f() { rm x; }"),
            "env -S 'rm x'",
        ],
        "ask": [
            *("$x y", "r? x", "{rm,x}", "$'\\x72m' x", "git $x", "echo rm | sh", "bash", "ls 'x"),
            *("ls >&f'$(rm x)'", "\\ #ls | rm x", "let 'a[$(rm x)]'"),
            *('sh -c "$x"', "r\\\nm x", "ls\n\\rm x", "cat <<E\n`rm x`\nE"),
            *("echo ${x:-`rm x`}", "echo push | xargs git", "cat .env", "cat <a/.env", "ls >ci/x"),
        ],
        "run": [
            *("echo rm > f", "rmdir x", "git commit -m push", "git stash push", "git add *.py"),
            *("ls | xargs -0 grep rm", "sudo echo rm", "chmod -R 0 x", "echo $HOME", "sh build.sh"),
            *("cat <<'E'\n`rm x`\nE", 'git commit -m "$(cat f)"', "command -v rm", "ls \\\n  -l"),
        ],
    }
    got, wanted = verdicts(work, "allow", rules, table)
    assert got == wanted
    assert ruling(work, "allow", rules, "input_command", "rm x\n").verdict == "deny"
    assert ruling(work, "allow", rules, "input_command", "print('x\n").verdict == "run"


def test_a_path_is_judged_by_where_it_leads(work):
    (work / "src").mkdir()
    (work / "src/out").symlink_to(work / "docs")
    (work / "src/key").symlink_to(work / ".env")
    (work / "vault").symlink_to(work / "real")
    rules = Rules(
        ["edit(src/**)", "edit(*.md)"], ["edit(src/[id].py)"], ["write(.env)", "edit(vault)"]
    )
    table = {
        "run": ["src/a", "./src/b/.c", f"{work}/src/a", "docs/../src/a", "a.md", "src/i.py"],
        "ask": ["src/../a", "src/out/a", "srcs/a", "docs/a.md", "src/.git/config", "src/[id].py"],
        "deny": [".env", "src/../.env", f"{work}/.env", "src/key", "src/.ENV", "real/a"],
    }
    got, wanted = verdicts(work, "ask", rules, table, "edit")
    assert got == wanted


def test_always_offers_only_what_is_narrow(work):
    rules = Rules(allow=commands("ls"), ask=commands("git push *"))
    table = {
        "git status -s": commands("git status *"),
        "ls && git diff | python 'a b.py'": commands("git diff *", "python 'a b.py'"),
        "rm -r build": commands("rm -r build"),
        "bash -c 'make; make'": commands("bash -c 'make; make'"),
        "git diff --output=f": commands("git diff --output=f"),
        "git -C x status": commands("git -C x status"),
        **{line: [] for line in ("rm '*'", "rm *", "ls > f", "git push", "rm " + "x" * 1000)},
    }
    got = {c: [*ruling(work, "ask", rules, "exec_command", c).suggested_rules] for c in table}
    assert got == table
    files = {"a": ("edit(./a)",), "src/a/b": ("edit(src/a/*)",), "../a": (), "*": ()}
    assert {f: ruling(work, "ask", rules, "edit", f).suggested_rules for f in files} == files
    assert ruling(work, "ask", rules, "input_command", "y\n").suggested_rules == ()


@pytest.mark.parametrize(
    ("deny", "why"),
    [
        ("edit", "a list of rules"),
        (["Bash(rm *)"], "only these tools take a pattern"),
        (["rm -rf"], "a tool's name"),
        (["exec_command(rm\xa0*)"], "no-break space"),
        (["edit()"], "empty"),
        (["exec_command(curl * | sh)"], "no operator"),
        (["exec_command(rm 'x)"], "quotation"),
        (["exec_command(git push:*)"], "not a colon"),
        (["x" * 1001], "over 1,000"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(deny, why):
    with fails("argument.invalid", why):
        Rules(deny=deny)
