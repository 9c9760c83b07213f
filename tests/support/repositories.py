"""Temporary git repositories, and a model that runs its prompts in them."""

import subprocess

from callboard.testing import call

OK = "process exited with code 0"
COMMIT = "echo $RANDOM$$ > new.txt && git add . && git commit -qm new"


def git(folder, *arguments):
    identity = "-c", "user.name=User", "-c", "user.email=user@example.com"
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def start_repository(folder):
    (folder / "src").mkdir(parents=True)
    (folder / "src/a.txt").write_text("a\n")
    git(folder, "init", "-qb", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    return folder


def branches(repo):
    return git(repo, "branch", "--format=%(refname:short)").split()


def obey(request):
    """Run the prompt as a command, and answer with its output."""
    last = request.messages[-1]
    if last.results:
        return last.results[0].text
    if last.text.startswith("delegate "):
        return call("subagent", prompt=last.text.removeprefix("delegate "))
    if last.text.startswith("write "):
        return call("write", file_path=last.text.removeprefix("write "), content="x")
    return call("exec_command", cmd=last.text, yield_time_ms=300_000)


async def sh(session, command):
    return (await session.run(command)).text


async def tree_of(session):
    return (await session.status()).worktree
