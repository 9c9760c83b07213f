"""Shows a plan as a unified diff, from the present files to those that would come back."""

from __future__ import annotations

import stat
import tempfile
from pathlib import Path

from callboard.snapshots import folder
from callboard.snapshots.folder import State
from callboard.snapshots.planning import Plan
from callboard.snapshots.store import Store

MAX_DIFF_FILES = 200
MAX_DIFF_CHARS = 200_000
_MAX_FILE_BYTES = 2**20
_DIFF = ("-c", "core.quotePath=false", "diff", "--no-index", "--no-prefix", "--no-renames")


def of(store: Store, plan: Plan) -> str:
    """This blocks. Its last line says so if it is not whole."""
    if not (paths := plan.files[:MAX_DIFF_FILES]):
        return ""
    ids = {path: state[1] for path in paths if (state := plan.changes[path][1]) and state[1]}
    contents, left_out = store.contents(list(ids.values())), len(plan.files) - len(paths)
    with tempfile.TemporaryDirectory(dir=store.path) as scratch:
        present, wanted = Path(scratch, "a"), Path(scratch, "b")
        present.mkdir()
        wanted.mkdir()
        for path in paths:
            state, now = folder.read(plan.top, path)
            then = next(contents) if path in ids else b""
            if max(len(now), len(then)) > _MAX_FILE_BYTES:
                left_out += 1
            else:
                _put(present / path, state, now)
                _put(wanted / path, plan.changes[path][1], then)
        text = store.git(*_DIFF, "a", "b", cwd=scratch).decode(errors="replace")
    if len(text) > MAX_DIFF_CHARS:
        return text[: text.rfind("\n", 0, MAX_DIFF_CHARS) + 1] + "[the rest is not shown]\n"
    return text + (f"[files that are not shown: {left_out:,}]\n" if left_out else "")


def _put(path: Path, state: State, data: bytes) -> None:
    """A link is shown as a file that holds its target."""
    if state and not folder.is_folder(state):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        path.chmod(0o700 if stat.S_ISREG(state[0]) and state[0] & stat.S_IXUSR else 0o600)
