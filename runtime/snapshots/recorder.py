"""Records the calls of one session. A failure to record never fails a call: a rewind reports it."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

from attrs import frozen

from callboard.actors.mailbox import to_completion
from callboard.snapshots import folder
from callboard.snapshots.folder import State
from callboard.snapshots.store import SnapshotError, Store, new_mark, why
from callboard.threads.pools import Threads

# A bare package stands in for `callboard`, whose import would take longer than most looks do.
_START = """\
import sys
package = sys.modules["callboard"] = type(sys)("callboard")
package.__path__ = [sys.argv[1]]
from callboard.snapshots.watcher import main
main()"""

logger = logging.getLogger("callboard")


@frozen
class Recorder:
    _store: Store
    _work_dir: Path  # not resolved again, since a command may have put a link in its place
    _prefix: str  # of the names of its steps, if it is a subagent
    _threads: Threads

    @contextmanager
    def edit(self, call_id: str, path: Path, new_folders: Sequence[Path]) -> Iterator[None]:
        """Record a change to one file, whose folder the caller has locked. This blocks."""
        store, top = self._store, str(self._work_dir)
        before: dict[str, State] = {}
        mark, failure, is_done = None, None, False
        with ExitStack() as stack:
            try:
                stack.enter_context(store.locked())
                mark = store.begin(self._prefix + call_id, top)
                before = self._kept(path, new_folders)
            except (OSError, SnapshotError) as error:
                failure = why(error)
            try:
                yield
                is_done = True
            finally:
                with suppress(OSError):  # the step is then one that was cut short
                    changes = {k: (v, folder.read(top, k)[0]) for k, v in before.items()}
                    if not is_done:  # it may have made folders, but the file is as it was
                        store.append(mark=mark, changes=changes)
                    elif before or failure:
                        store.append(mark=mark, changes=changes, error=failure)
                    else:
                        store.append(mark=mark, notes=[f"{path} (outside the work folder)"])

    def _kept(self, path: Path, new_folders: Sequence[Path]) -> dict[str, State]:
        top = self._work_dir
        if not path.is_relative_to(top):
            return {}
        self._store.require_room()
        name = str(path.relative_to(top))
        state, data = folder.read(str(top), name)
        if state:
            with self._store.adding() as add:
                add(data)
        return {name: state} | {k: None for k in folder.parents(name) if top / k in new_folders}

    @asynccontextmanager
    async def command(
        self, call_id: str, hidden: Callable[[], Collection[Path]]
    ) -> AsyncIterator[None]:
        """Record whatever changes in the folder meanwhile, but for the `hidden` paths."""
        watcher, step, mark = _Watcher(), self._prefix + call_id, new_mark()
        finish: Callable[[], None] = partial(self._call_off, watcher, step, mark)
        try:
            start = partial(self._start, watcher, step, mark, hidden)
            await to_completion(self._in_thread(start), watcher.abandon)
            finish = watcher.finish
            yield
        finally:
            await to_completion(self._in_thread(finish))

    def _start(
        self, watcher: _Watcher, step: str, mark: str, hidden: Callable[[], Collection[Path]]
    ) -> None:
        store, top = self._store, self._work_dir
        try:
            self._store.create()
            inside = [str(path.relative_to(top)) for path in hidden() if path.is_relative_to(top)]
            where = {"store": store.path, "git": store.program, "folder": str(top)}
            watcher.start(**where, step=step, mark=mark, hidden=inside)
        except OSError as error:
            logger.warning("No snapshot was taken of %s: %s", top, error)

    def _call_off(self, watcher: _Watcher, step: str, mark: str) -> None:
        """The command never ran. A step without changes may stand anywhere, so it takes no lock."""
        watcher.abandon()
        watcher.finish()
        with suppress(OSError):
            self._store.create()
            self._store.append(mark=self._store.begin(step, str(self._work_dir), mark))

    def _in_thread(self, function: Callable[[], None]) -> asyncio.Future[None]:
        return asyncio.wrap_future(self._threads.submit(function, is_disk_work=True))


class _Watcher:
    """Our end of the process in `watcher.py`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_abandoned = False

    def start(self, **orders: object) -> None:
        """Blocks until it has had its first look."""
        package = os.path.dirname(os.path.dirname(__file__))
        self._process = process = subprocess.Popen(
            [sys.executable, "-I", "-S", f"-Xutf8={sys.flags.utf8_mode}", "-c", _START, package],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the host to handle
        )
        assert process.stdin
        assert process.stdout
        if self._is_abandoned:
            process.kill()
            return
        os.write(process.stdin.fileno(), json.dumps(orders).encode() + b"\n")
        process.stdout.readline()

    def abandon(self) -> None:
        """The command will not run, so the first look need not end."""
        self._is_abandoned = True
        if self._process:
            self._process.kill()

    def finish(self) -> None:
        """Blocks until the journal is written."""
        if self._process:
            self._process.communicate(b"\n")
