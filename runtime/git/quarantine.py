"""Lets a sandboxed command commit, though it can write neither the objects nor the refs.

In the sandbox, folders of the session's own stand where git writes objects, the branch and reflogs.
Between commands `sync` has git copy the new objects, naming each by its content, and then moves the
real branch. So a command can add to the repository, but cannot change or remove what is there.
"""

from __future__ import annotations

import codecs
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from callboard.git.checkout import TIMEOUT, Checkout, locked, odd_files, plain_errors, unusable
from callboard.git.command import run_git
from callboard.messages.errors import CallboardError
from callboard.process.launchers import Mount

_SHARED = "shared-objects"
_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]+\.(pack|idx|rev)")
_COMMIT = re.compile(rb"[0-9a-f]{40,64}")


@frozen
class Quarantine(Checkout):
    def prepare(self, identity: str) -> None:
        """`identity` is config text, which the repository's own config outranks."""
        for name in ("objects/info", "info", "refs", "logs", "head-logs"):
            (self.notes / name).mkdir(parents=True)
        (self.notes / "info/alternates").write_text(f"../{_SHARED}\n")
        (self.notes / "identity").write_text(identity)
        for name in ("empty", "agreed"):
            (self.notes / name).touch()
        (self.git_dir / "config.worktree").touch()  # only what is there can be made read-only
        (self.git_dir / "logs").mkdir(exist_ok=True)

    def mounts(self) -> list[Mount]:
        """The .git folder itself is scratch, since git locks packed-refs to end a rebase."""
        common, own, notes = self.common_dir, self.git_dir, self.notes
        with os.scandir(common) as entries:
            there = [Path(entry) for entry in entries if _is_lasting(entry)]
        pointers = self.folder / ".git", own / "commondir", own / "gitdir", own / "config.worktree"
        read_only = {
            common / "packed-refs": notes / "empty",
            **{path: path for path in (*there, *pointers)},
            common / "config": notes / "config",
            common / _SHARED: common / "objects",
            common / "objects/info": notes / "info",
        }
        writable = {
            self.folder: self.folder,
            own: own,
            own / "logs": notes / "head-logs",
            common / "objects": notes / "objects",
            common / "logs": notes / "logs",
            (common / self.ref).parent: notes / "refs",
        }
        return [
            Mount(common, None, is_writable=True),
            *(
                Mount(path, source, is_writable=path in writable)
                for path, source in (read_only | writable).items()
            ),
        ]

    def before_command(self) -> None:
        with plain_errors(), locked(self.notes):
            self.require_sound()
            if (self.common_dir / "reftable").exists():
                raise unusable("In the sandbox, a worktree needs refs in files, not in reftable.")
            (self.common_dir / self.ref).parent.mkdir(parents=True, exist_ok=True)  # gc prunes it
            config = _regular_bytes(self.common_dir / "config").removeprefix(codecs.BOM_UTF8)
            self._note("config", (self.notes / "identity").read_bytes() + config)
        with suppress(CallboardError):  # it is reported after the command, which may mend it
            self.sync()

    def sync(self) -> None:
        """Bring the sandbox's commits to the branch, and those made outside to the sandbox."""
        with plain_errors(), locked(self.notes):
            self.require_sound()
            # The user's git would write through a link.
            for name, folder in odd_files(self.git_dir):
                os.unlink(name, dir_fd=folder)
            inside = self._inside()  # first, so that all of its objects are among those taken
            self._take_objects()
            self._agree(inside)

    def holds_other_branches(self) -> bool:
        return any(path != self._own_ref for path in (self.notes / "refs").iterdir())

    @property
    def _own_ref(self) -> Path:
        return self.notes / "refs" / Path(self.ref).name

    def _inside(self) -> str:
        """The branch's commit as the sandbox has it, or ""."""
        with suppress(OSError):
            if _COMMIT.fullmatch(commit := _regular_bytes(self._own_ref, 100).strip()):
                return commit.decode()
        return ""

    def _agree(self, inside: str) -> None:
        agreed, outside = (self.notes / "agreed").read_text(), self.tip()
        if inside and inside not in (agreed, outside):
            known = ("--not", outside) if outside else ()
            self.in_repository("rev-list", "--objects", "--quiet", inside, *known, "--")
            if outside in (agreed, ""):
                self.in_repository("update-ref", "--no-deref", self.ref, inside, outside)
                outside = inside
            else:  # both moved, and neither may be lost
                self.in_repository("update-ref", "--no-deref", f"{self.ref}-{inside[:12]}", inside)
        if outside and outside != inside:
            lock = self._own_ref.with_suffix(".lock")  # as git does, which may be running there
            try:
                with lock.open("x") as file:
                    file.write(f"{outside}\n")
            except FileExistsError:
                return
            if self._inside() != inside:
                lock.unlink()
                return
            lock.replace(self._own_ref)
        if outside and outside != agreed:
            self._note("agreed", outside.encode())

    def _take_objects(self) -> None:
        """Git reads them from a folder that no command can put a link in."""
        with tempfile.TemporaryDirectory(dir=self.notes) as temporary:
            stage = Path(temporary)
            (stage / "pack").mkdir()
            for path, folder in self._object_files():
                (stage / path.parent).mkdir(exist_ok=True)
                os.link(path.name, stage / path, src_dir_fd=folder, follow_symlinks=False)
                if not stat.S_ISREG((stage / path).lstat().st_mode):
                    (stage / path).unlink()
            if not any(stage.glob("*/*")):
                return
            env = {"GIT_DIR": str(self.common_dir), "GIT_OBJECT_DIRECTORY": temporary}
            listing = "cat-file", "--batch-all-objects", "--batch-check=%(objectname)"
            names = run_git(listing, stage, env=env, timeout=TIMEOUT)
            packing = "pack-objects", "-q", "--window=0", "--max-pack-size=64m", str(stage / "new")
            run_git(packing, stage, env=env, stdin=names, timeout=TIMEOUT)
            for pack in stage.glob("new-*.pack"):
                self.in_repository("unpack-objects", "-q", stdin=pack.read_bytes())
            for path, folder in self._object_files():
                is_half = path.suffix and not all(
                    (stage / path).with_suffix(suffix).exists() for suffix in (".pack", ".idx")
                )
                if (stage / path).exists() and not is_half:
                    os.unlink(path.name, dir_fd=folder)

    def _object_files(self) -> Iterator[tuple[Path, int]]:
        top = self.notes / "objects"
        for where, _, names, folder in os.fwalk(top):
            for name in names:
                if _OBJECT_FILE.fullmatch(str(path := Path(where, name).relative_to(top))):
                    yield path, folder

    def _note(self, name: str, content: bytes) -> None:
        draft = self.notes / "draft"
        draft.write_bytes(content)
        draft.replace(self.notes / name)


def _is_lasting(entry: os.DirEntry[str]) -> bool:
    """A lock or the like may be gone when the sandbox starts, and a link could lead anywhere."""
    is_known = entry.name in ("HEAD", "packed-refs", "shallow")
    return not entry.is_symlink() and (is_known or (entry.is_dir() and "rebase" not in entry.name))


def _regular_bytes(path: Path, limit: int = 2**24) -> bytes:
    """It follows no link, and waits for no pipe."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
        return file.read(limit) or b""
