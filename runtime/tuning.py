"""Settings for a process whose main work is to host sessions. The library applies none by itself.

A full garbage collection visits every object, which stops the loop for a second or so at 10,000
sessions. Python starts one whenever the heap has grown by a quarter, so most come while sessions
are being opened, and find nothing. Here, growth counts only if new sessions do not explain it.
The heap is counted in blocks, and a closed session's long texts take few, so time counts as well.
Young objects are collected as usual, and nothing is frozen, so `gc.collect()` still finds all.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import time
from collections.abc import Callable

from callboard.actors.capacity import Capacity

_YOUNG = 2_000, 10  # the thresholds of the first two generations, whose pauses grow with them
_NEVER = 2**31 - 1
_GROWTH = 1.5  # times the heap that the last full collection left
_BLOCKS_PER_SESSION = 1_200  # of memory: twice what one takes while it streams, for its clients
_SECONDS_PER_BLOCK = 1e-4  # about a thousand times what a full collection takes


def tune_process() -> Callable[[], asyncio.AbstractEventLoop]:
    """Tune this process's garbage collector for many sessions, as `callboard serve` does.

    Returns a factory of uvloop's event loops, to give as `loop_factory` if you start the loop.
    uvicorn chooses uvloop by itself. Calling this again changes nothing.
    """
    import uvloop

    if not any(isinstance(callback, _FullCollections) for callback in gc.callbacks):
        gc.set_threshold(*_YOUNG)
        gc.callbacks.append(_FullCollections())
    return uvloop.new_event_loop


class _FullCollections:
    """Allows or forbids the next one. The collector calls this, on whichever thread it runs."""

    def __init__(self) -> None:
        self._begin_again()

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 2:
            self._begin_again()
        elif phase == "stop" and info["generation"] == 1:
            _allow_full_collection(self._is_due())

    def _begin_again(self) -> None:
        self._blocks, self._sessions = sys.getallocatedblocks(), Capacity.loaded_in_process
        self._since = time.monotonic()
        _allow_full_collection(False)

    def _is_due(self) -> bool:
        opened = max(0, Capacity.loaded_in_process - self._sessions)
        blocks = sys.getallocatedblocks()  # 0 under PYTHONMALLOC=malloc, so one is always due
        has_grown = blocks > _GROWTH * self._blocks + _BLOCKS_PER_SESSION * opened
        return has_grown or time.monotonic() - self._since >= _SECONDS_PER_BLOCK * blocks


def _allow_full_collection(is_allowed: bool) -> None:
    """Python's own rule still applies. The other thresholds stay, as the program may set them."""
    gc.set_threshold(*gc.get_threshold()[:2], 1 if is_allowed else _NEVER)
