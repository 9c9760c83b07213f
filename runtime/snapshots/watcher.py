"""A process that looks at the work folder before a command and after it, and writes the journal.

As a process, it takes no time from the host's interpreter, and still records a command whose host
is killed. It reads its orders as a line, and prints a line when the command may start. One more
line, or the end of its input, says that the command is over. It never makes the store, so it cannot
bring back that of a session which has been deleted meanwhile.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from callboard.snapshots.scan import Scan
from callboard.snapshots.store import SnapshotError, Store, why

MAX_SECONDS = 120  # for one look
_SLOW_FAILURE = 1.0  # seconds
_REST = 50  # times as long as a slow failure took
_KILLING_TIME = 0.2  # seconds that the watchdog gets, to kill the commands of a dead host


def main() -> None:
    gc.disable()  # it makes no cycles, and the collector would go over each path many times
    orders = json.loads(sys.stdin.readline())
    top, hidden = orders["folder"], set(orders["hidden"])
    store = Store(orders["store"], top)
    store.program = orders["git"]
    with store.locked(create=False):
        mark = store.begin(orders["step"], top, orders["mark"])
        try:
            with _resting_after_slow_failure(store), _time_limit():
                before = Scan(store, top, hidden)
        except Exception as error:
            store.append(mark=mark, error=why(error))
            return
    with suppress(BrokenPipeError):
        os.write(1, b"\n")
    has_host = sys.stdin.readline()
    with store.locked(create=False):
        if not has_host:
            time.sleep(_KILLING_TIME)
        try:
            with _time_limit():
                changes, notes = Scan(store, top, hidden, before).changes_since(before)
            store.append(mark=mark, changes=changes, notes=notes)
        except Exception as error:
            store.append(mark=mark, error=why(error))
    os._exit(0)  # the call waits for this, and would else wait for all the paths to be freed


@contextmanager
def _time_limit() -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise SnapshotError(f"reading the work folder took more than {MAX_SECONDS} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(MAX_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


@contextmanager
def _resting_after_slow_failure(store: Store) -> Iterator[None]:
    """So that a huge folder does not delay every command."""
    path, started = f"{store.path}/resting", time.time()
    with suppress(OSError, ValueError), open(path, encoding="ascii") as file:
        until, reason = json.load(file)
        if started < until:
            raise SnapshotError(reason)
    try:
        yield
    except SnapshotError as error:
        if (taken := time.time() - started) > _SLOW_FAILURE:
            with open(path, "w", encoding="ascii") as file:
                json.dump([time.time() + taken * _REST, why(error)], file)
        raise
