"""What the commands refuse before they do anything: misplaced passwords, and damaged prompts."""

import io
import os
import sys

import pytest

from callboard import Limits
from callboard.cli import main
from callboard.cli.arguments import read_prompt

URL = "postgresql://ann:hunter2@127.0.0.1:1/db"
MOST = Limits().max_prompt_chars


@pytest.fixture
def refused(capsys, monkeypatch, home, work, untuned):
    """Returns the exit code and all that was printed. Nothing may be left on the disk."""
    monkeypatch.chdir(work)
    monkeypatch.setenv("COLUMNS", "500")

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(arguments)
        assert (os.listdir(home), os.listdir(work)) == ([], [])
        return ending.value.code, "".join(capsys.readouterr())

    return run


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize(
    "line",
    [
        *("URL", "--store URL sessions", "sessions URL", "serve URL", "status URL", "chat URL"),
        *("show URL", "show s URL", "sessions --home URL", "status --home=URL", "kill --home URL"),
        *("sessions --stor URL", "sessions --stor=URL", "sessions -sURL", "sessions --store:URL"),
        *("sessions --store URL --store URL", "sessions --limit URL", "sessions --json=URL"),
        *("serve --model URL", "serve --host URL", "serve --work-root URL", "serve --port URL"),
        *("run URL", "run --store=URL", "run --store URL"),
        *("run go --session URL", "run go --work-dir URL", "run go --permission URL"),
        *("migrate a b URL", "migrate a b --session URL", "migrate URL", "acp --model URL"),
        *("show -- URL --help", "sessions --store URL --limit many"),
        *("bench --html URL", "bench --tools URL", "bench --model URL", "bench --server URL"),
    ],
)
def test_a_database_url_in_the_wrong_place_is_refused_without_its_password(refused, line):
    code, said = refused(*line.replace("URL", URL).split())
    assert (code, "hunter2" in said) == (2, False)


@pytest.mark.parametrize(
    "url",
    [
        "postgres://ann:hunter2@h",
        "POSTGRESQL+psycopg://ann:a/b@hunter2@h/db",
        "jdbc:postgresql://h/db?password=hunter2",
        "postgresql:/ann:hunter2@h/db",
        "postgresql//ann:hunter2@h/db",
        "postgresql://ann;hunter2@h/db",
        "potsgres://ann:hunter2@h/db",
        "ann:hunter2@h/db",
        "host=h password = hunter2",
    ],
)
def test_so_is_a_url_that_is_written_otherwise(refused, url):
    for command in ("show", "sessions"):
        code, said = refused(command, url)
        assert (code, "hunter2" in said) == (2, False)


@pytest.mark.parametrize("name", ["CALLBOARD_HOME", "CALLBOARD_MODEL"])
def test_so_is_a_url_in_the_wrong_variable(refused, monkeypatch, name):
    monkeypatch.setenv(name, URL)
    code, said = refused("run", "go")
    assert (code, "hunter2" in said, name in said) == (2, False, True)


def test_a_url_still_reaches_the_places_that_take_one(refused):
    code, said = refused("sessions", "--store", URL)
    assert (code, "hunter2" in said, "Connection refused" in said) == (1, False, True)
    code, said = refused("run", f"Why is {URL} slow?", "--model=absent/a:b@c")
    assert (code, "absent" in said) == (1, True)
    assert refused("sessions", "--store", URL, "--help")[0] == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"fine\ncaf\xe9", "line 2 has the byte 0xE9"),
        ("é".encode()[:1], "line 1 has the byte 0xC3"),
        ("hello".encode("utf-16"), "UTF-16"),
        ("hello".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_a_prompt_that_is_not_utf_8_is_refused_with_the_cause(refused, monkeypatch, data, cause):
    pipe(monkeypatch, data)
    for prompt in ("-", os.fsdecode(data)):
        code, said = refused("run", prompt, "--model=absent/model")
        assert (code, "not UTF-8" in said, cause in said) == (2, True, True)


def test_standard_input_is_taken_whole_or_not_at_all(refused, monkeypatch):
    pipe(monkeypatch, f"\ufeff{'😀' * MOST}".encode())
    assert read_prompt("-") == "😀" * MOST
    pipe(monkeypatch, "€".encode() * 2 * MOST)
    code, said = refused("run", "-")
    assert (code, "more than 1,000,000 characters" in said) == (1, True)
    monkeypatch.setattr(sys, "stdin", None)
    assert refused("run", "-") == (2, "error: Prompt text is required\n")
