"""Generates commands, and runs those that the rules allow with programs that only record."""

import random
import shutil
import subprocess

import pytest

from callboard import Rules
from callboard.rules import shell
from callboard.rules.judge import Judge
from callboard.rules.policy import Policy

RULES = Rules(allow=["exec_command(look *)", "exec_command(vcs status *)", "exec_command(bare)"])
STARTS = ["look"] * 4 + ["vcs status", "bare", "'look'", 'vcs "status"', "vcs", "other", "./look"]
WORDS = [
    "a",
    "-x",
    "'a b'",
    '"a;b"',
    "k=v",
    "'$(other)'",
    '"a\\|b"',
    "a~1",
    "é",
    "''",
    "2",
    "other",
]
JOINS = [";", " ; ", " && ", "||", " | ", "\n", " &&\n", " 2>&1 | ", " >/dev/null; "]
ODD = [
    *("$(other)", "`other`", '"$(other)"', '"`other`"', "<(other)", "${x:-$(other)}", "$x", "$"),
    *(">f", ">>f", "2>f", "&>f", ">&f", "<>f", ">|f", ">/dev/null", ">/dev/nullx/../f", "2>&1"),
    *("&>/dev/null", "<<E\n`other`\nE\n", "<<<a", "PATH=. ", "x=1 ", "*", "?", "{a,b}", "~", "[a]"),
    *("\\", "\\\n", "\n\\", "#", " #", "'", '"', "&", "(", ")", "{ ", "; }", "!", "\r", "\t", "\n"),
    *(
        "\v",
        "\xa0",
        "$'\\''",
        '\\"',
        "\\'",
        "other",
        " other ",
        ";",
        "|",
        "|&",
        "=",
        "-",
        " ",
        "==",
    ),
]


def generated(rng):
    pieces = []
    for _ in range(rng.randint(1, 3)):
        pieces.append(rng.choice(STARTS))
        for word in rng.choices(WORDS, k=rng.randint(0, 2)):
            pieces += (" ", word)
        pieces.append(rng.choice(JOINS))
    pieces.pop()
    for odd in rng.choices(ODD, k=rng.choice([0, 1, 1, 1, 2, 2, 3])):
        pieces.insert(rng.randint(0, len(pieces)), rng.choice(["", " "]) + odd)
    return "".join(pieces)


def faults(tmp_path, program, count):
    """Yields each allowed command that ran anything but its allowed parts, or wrote a file."""
    tools, work, record = tmp_path / "bin", tmp_path / "folder", tmp_path / "record"
    for path in (*(tools / name for name in ("look", "vcs", "bare", "other")), work / "look"):
        path.parent.mkdir(exist_ok=True)
        name = path.name if path.parent == tools else "./look"
        words = f'w={name}; for a; do w="$w\x1f$a"; done'
        path.write_text(f'#!/bin/sh\n{words}; printf "%s\\036" "$w" >>"{record}"\n')
        path.chmod(0o755)
    judge, rng, ran = Judge(Policy(RULES).under("ask"), work), random.Random(16), 0
    while ran < count:
        found = judge.study("exec_command", {"cmd": (line := generated(rng))})
        if judge.ruling("exec_command", True, found, ()).verdict != "run":
            continue
        ran += 1
        record.write_text("")
        subprocess.run(
            [shutil.which(program), "-c", line],
            cwd=work,
            env={"PATH": str(tools), "HOME": str(work)},
            input=b"",
            capture_output=True,
        )
        calls = [tuple(c.split("\x1f")) for c in record.read_bytes().decode().split("\x1e")[:-1]]
        are_allowed = (
            c[0] == "look" or c[:2] == ("vcs", "status") or c == ("bare",) for c in calls
        )
        written = [path for path in work.iterdir() if path.name != "look"]
        if written:
            yield "wrote", line
        elif not all(are_allowed):
            yield "ran", line
        elif not {*calls} <= {*found.parts}:
            yield "misread", line
        for path in written:
            path.unlink()


@pytest.mark.parametrize(
    ("program", "count"),
    [("bash", 120), ("sh", 40), pytest.param("bash", 1000, marks=pytest.mark.slow)],
)
def test_an_allowed_command_runs_only_allowed_programs_and_writes_nothing(tmp_path, program, count):
    assert list(faults(tmp_path, program, count)) == []


def test_that_check_catches_a_judge_that_only_splits_words(tmp_path, monkeypatch):
    monkeypatch.setattr(shell, "plain_commands", lambda line: [tuple(line.split())])
    unseen = {"wrote", "ran"}
    for fault, _ in faults(tmp_path, "bash", 250):
        if not (unseen := unseen - {fault}):
            break
    assert not unseen
