"""What a session's folder holds beside its log, and whole copies of it. All of it blocks."""

from __future__ import annotations

import errno
import itertools
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from callboard.actors.ports import Copy
from callboard.messages.errors import CallboardError, already_exists
from callboard.storage import jsonl, scan
from callboard.storage.index import Claimed, Index
from callboard.storage.rows import UNFOLDED

_IMAGE_ID = re.compile(r"[0-9a-f]{64}")


def put_image(folder: Path, image_id: str, data: bytes, *, fsync: bool) -> None:
    images = folder / "images"
    images.mkdir(0o700, exist_ok=True)
    scratch = images / f".{secrets.token_hex(6)}.tmp"
    try:
        if not (images / image_id).exists():
            jsonl.write_new(scratch, [data], fsync=fsync)
            scratch.replace(images / image_id)
    finally:
        scratch.unlink(missing_ok=True)
    jsonl.sync_folders(images, folder, fsync=fsync)


def get_image(folder: Path, image_id: str) -> bytes | None:
    with suppress(FileNotFoundError):
        if _IMAGE_ID.fullmatch(image_id):
            return (folder / "images" / image_id).read_bytes()
    return None


def begin(file: jsonl.JsonlFile, data: bytes, images: Mapping[str, bytes], *, fsync: bool) -> None:
    """The first events make the session, so its images go before them."""
    file.require_new()
    _clear_if_unborn(file)
    try:
        for image_id, image in images.items():
            put_image(file.folder, image_id, image, fsync=fsync)
        file.begin(data)
    except OSError:
        _clear_if_unborn(file)
        raise


def clear_unborn(root: Path) -> None:
    """Remove what a host had stored for a session when it died, before that had any event."""
    for log in root.glob(f"*/{jsonl.NAME}"):
        with suppress(FileNotFoundError, CallboardError):  # it has gone, or is being made
            if not log.stat().st_size and any(map(Path.exists, _early_files(log.parent))):
                with closing(jsonl.JsonlFile(log.parent, fsync=False)) as file:
                    _clear_if_unborn(file)


def _early_files(folder: Path) -> tuple[Path, Path]:
    return folder / "images", folder / jsonl.DRAFT


def _clear_if_unborn(file: jsonl.JsonlFile) -> None:
    if not file.size:
        images, draft = _early_files(file.folder)
        with suppress(FileNotFoundError):
            shutil.rmtree(images)
        draft.unlink(missing_ok=True)
        scan.discard(file.folder)


def copy(root: Path, copy: Copy, index: Index, *, fsync: bool) -> None:
    """The rename makes the session, so a crash cannot leave half of one."""
    source = root / copy.source
    index.presence.show()
    draft = _scratch(root, index, owner=index.presence.address)
    draft.mkdir(0o700)
    try:
        # As they are stored, since a newer release may know more of them.
        with closing(jsonl.records_in(source)) as records:
            kept = itertools.takewhile(lambda record: record.seq <= copy.until, records)
            middle = (record.line for record in kept if record.seq > 1)
            whole = itertools.chain(copy.first.lines, middle, copy.rest.lines)
            jsonl.write_new(draft / jsonl.NAME, whole, fsync=fsync)
        for image_id in copy.images:
            if data := get_image(source, image_id):
                put_image(draft, image_id, data, fsync=fsync)
        for path in (source / "output").glob("*.log"):
            if path.stem in copy.tasks:
                (draft / "output").mkdir(0o700, exist_ok=True)
                shutil.copy(path, draft / "output")
        jsonl.sync_folders(draft, fsync=fsync)
        index.change_folder(lambda: draft.rename(root / copy.target), copy.target)
    except Exception as error:
        shutil.rmtree(draft)
        if isinstance(error, OSError) and error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            raise already_exists(copy.target) from None
        raise
    jsonl.sync_folders(root, fsync=fsync)
    with suppress(OSError):  # the next listing would fold it
        index.refold([Claimed(copy.target, 0, UNFOLDED)])


def delete(folder: Path, index: Index, *, fsync: bool) -> None:
    """The rename is the deletion, so a crash cannot leave half a session."""
    trash = _scratch(folder.parent, index, owner="")
    index.change_folder(lambda: folder.rename(trash), folder.name)
    jsonl.sync_folders(folder.parent, fsync=fsync)
    clear_scratch(folder.parent, index)
    with suppress(FileNotFoundError):
        shutil.rmtree(trash)  # if any of it is left, this says why


def clear_scratch(root: Path, index: Index) -> None:
    """Remove deleted sessions, and the drafts of hosts that died, from the disk and the index."""
    for path in (root / ".scratch").glob("*"):
        if not index.presence.is_alive(path.name.rpartition(".")[0]):
            shutil.rmtree(path, ignore_errors=True)
    index.wipe_deleted()


def _scratch(root: Path, index: Index, *, owner: str) -> Path:
    """A name on the same file system, whose coming and going does not outdate the index.

    It begins with the address of its owner, and anybody may remove it once that host is dead.
    """
    if not (root / ".scratch").is_dir():
        index.change_folder(lambda: (root / ".scratch").mkdir(0o700, exist_ok=True))
    return root / ".scratch" / f"{owner}.{secrets.token_hex(6)}"
