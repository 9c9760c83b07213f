"""Makes a session's worktree and branch, and removes what of them holds no work. It blocks."""

from __future__ import annotations

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

from attrs import asdict

from callboard.git import claims
from callboard.git.checkout import (
    Checkout,
    locked,
    notes_of,
    plain_errors,
    unusable,
)
from callboard.git.command import run_git
from callboard.git.quarantine import Quarantine
from callboard.messages.errors import CallboardError
from callboard.messages.values import Worktree

PREFIX = "callboard"
_IDENTITY = {"name": "Callboard", "email": "callboard@localhost"}


def add(origin: Path, home: Path, session_id: str, claim: claims.Claim) -> tuple[Worktree, Path]:
    """Branch from the HEAD of `origin`. Also returns the folder that matches `origin` there."""
    with plain_errors():

        def git(*arguments: str | Path, ok: tuple[int, ...] = (0,)) -> str:
            return os.fsdecode(run_git(arguments, origin, ok=ok)).removesuffix("\n")

        try:
            inner = git("rev-parse", "--show-prefix")
        except CallboardError as error:
            if error.code != "git.failed":
                raise
            raise unusable(f"A worktree needs a git repository. {error.message}") from None
        if not (start := git("rev-parse", "-q", "--verify", "HEAD^{commit}", ok=(0, 1))):
            raise unusable(f"The repository at {origin} has no commit to start a worktree from.")
        home.mkdir(0o700, parents=True, exist_ok=True)
        (parent := (home / "worktrees").resolve()).mkdir(0o700, exist_ok=True)
        with locked(parent):  # git fails on another worktree that is half made
            listed = git("for-each-ref", "--format=%(refname:lstrip=3)", f"refs/heads/{PREFIX}")
            folder = _unused(parent, session_id, {ref.split("/")[0] for ref in listed.split()})
            branch = f"{PREFIX}/{folder.name}/work"  # a folder of refs to itself, for its lock
            claim.take(folder.with_suffix(claims.SUFFIX), "x+")
            claim.note(origin=str(origin), folder=str(folder), branch=branch, start=start)
            git("branch", "--no-track", branch, start)
            try:
                git("worktree", "add", "--no-checkout", folder, branch)
            except CallboardError:
                git("update-ref", "-d", f"refs/heads/{branch}", start)
                raise
        pointer = os.fsdecode((folder / ".git").read_bytes()).removeprefix("gitdir: ")
        git_dir = (folder / pointer.removesuffix("\n")).resolve()
        made = Worktree(folder=str(folder), branch=branch, origin=str(origin), git_dir=str(git_dir))
        checkout = Quarantine(made)
        try:
            checkout.prepare(_missing_identity(checkout))
            (checkout.notes / "users").mkdir()
            join(made, session_id)
            checkout.in_folder("reset", "-q", "--hard")
            if (work_dir := folder / inner).resolve() != work_dir:
                raise unusable(f"{inner} is a link in the commit that the worktree starts from.")
            work_dir.mkdir(parents=True, exist_ok=True)  # git may track nothing in it
        except BaseException:
            with suppress(CallboardError, OSError):
                _remove_folder(checkout)
                checkout.in_repository("update-ref", "-d", checkout.ref, start)
            raise
        claim.note(session_id=session_id, made=asdict(made))
        return made, work_dir


def remove_half_made(origin: str, folder: str, branch: str, start: str) -> None:
    """No session has worked there. The branch stays if somebody has moved it."""
    with plain_errors(), locked(Path(folder).parent):
        with suppress(CallboardError):  # git may not know of it yet
            run_git(["worktree", "remove", "--force", "--force", folder], Path(origin))
        for path in (folder, notes_of(Path(folder))):
            shutil.rmtree(path, ignore_errors=True)
        with suppress(CallboardError):
            run_git(["update-ref", "-d", f"refs/heads/{branch}", start], Path(origin))


def join(worktree: Worktree, session_id: str) -> bool:
    """Keep the worktree until this session leaves it too. False if that changes nothing."""
    with plain_errors(), suppress(FileExistsError, FileNotFoundError):
        (Checkout(worktree).notes / "users" / session_id).touch(exist_ok=False)
        return True
    return False


def leave(worktree: Worktree, session_id: str) -> str | None:
    """The last session to leave removes what holds no work. Returns what is kept, and why."""
    checkout = Quarantine(worktree)
    users = checkout.notes / "users"
    with plain_errors():
        if not (users / session_id).exists():
            return None
        with locked(checkout.notes):
            (users / session_id).unlink()
            if any(users.iterdir()):
                return None
        checkout.require_sound()
        if (checkout.notes / "config").exists():  # it has been in a sandbox
            checkout.sync()
        if why := _work_in_folder(checkout):
            return f"the worktree {checkout.folder} and the branch {worktree.branch}: {why}"
        _remove_folder(checkout)
        if not (tip := checkout.tip()):
            return None
        if _is_unmerged(checkout, tip):
            return f"the branch {worktree.branch}: it is not merged"
        checkout.in_repository("branch", "-D", worktree.branch)  # unless it is checked out
        return None


def _unused(parent: Path, session_id: str, branches: set[str]) -> Path:
    """An earlier session with this id may have left work."""
    names = itertools.chain([session_id], (f"{session_id}-{n}" for n in itertools.count(2)))
    folders = (parent / name for name in names if name not in branches)
    return next(
        path
        for path in folders
        if not any(map(Path.exists, (path, notes_of(path), path.with_suffix(claims.SUFFIX))))
    )


def _missing_identity(checkout: Checkout) -> str:
    known = checkout.in_folder("config", "--name-only", "--list").split("\n")
    return "".join(
        f"[user]\n{key} = {value}\n"
        for key, value in _IDENTITY.items()
        if f"user.{key}" not in known
    )


def _work_in_folder(checkout: Quarantine) -> str | None:
    if checkout.holds_other_branches():
        return "it has other branches, made in the sandbox"
    head = f"worktrees/{checkout.git_dir.name}/HEAD"
    if checkout.in_repository("rev-list", "-1", head, "--not", "--branches", "--"):
        return "its HEAD has commits that are on no branch"
    if not checkout.folder.exists():
        return None
    if checkout.in_folder("status", "-z", "--untracked-files=normal", "--ignore-submodules=dirty"):
        return "it has changes that are not committed"
    for entry in checkout.in_folder("ls-files", "-z", "-v", "--stage").split("\0")[:-1]:
        facts, _, name = entry.partition("\t")
        if facts.startswith("H 160000"):
            if any((checkout.folder / name).glob("*")):
                return f"{name} is a repository of its own"
        elif not facts.startswith("H") and os.path.lexists(checkout.folder / name):
            return f"git was told to overlook changes to {name}"
    if any(
        (checkout.git_dir / name).exists() for name in ("rebase-merge", "rebase-apply", "modules")
    ):
        return "it has a rebase under way, or submodules"
    return None


def _is_unmerged(checkout: Checkout, tip: str) -> bool:
    """Another session's branch does not count, as that may be deleted in the same moment."""
    others = f"--exclude={PREFIX}/*", "--branches"
    return bool(checkout.in_repository("rev-list", "-1", tip, "--not", *others, "--"))


def _remove_folder(checkout: Checkout) -> None:
    with locked(checkout.folder.parent):
        checkout.in_repository("worktree", "remove", "--force", checkout.folder)
    shutil.rmtree(checkout.notes)
