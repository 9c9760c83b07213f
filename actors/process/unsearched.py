"""The output that a watch has yet to search, in whole lines and within a bound."""

from __future__ import annotations

from collections import deque

from attrs import define

MAX_CHARS = 4_000_000
BATCH_CHARS = 64_000  # also the length at which a line with no end is cut
_OVERLAP = 200  # of the two sides of such a cut, so that a match across it is found


@define
class Batch:
    text: str
    shown: str = ""  # what the model has seen of it


class Unsearched:
    """A carriage return ends a line too, so each state of a progress bar is one."""

    def __init__(self) -> None:
        self.skipped = 0  # characters that did not fit
        self._batches: deque[Batch] = deque()
        self._size = 0
        self._open = ""  # the line that has not ended
        self._is_open_known = False  # it has been searched or shown, just as it is

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def has_open_line(self) -> bool:
        return bool(self._open) and not self._is_open_known

    def add(self, text: str) -> None:
        text = text.replace("\r", "\n")
        if self._is_open_known and text.startswith("\n"):
            self._open = ""
        self._is_open_known = False
        lines, ending, self._open = (self._open + text).rpartition("\n")
        self._keep(lines + ending)
        if len(self._open) > BATCH_CHARS:
            self._keep(self._open + "\n")
            self._open = self._open[-_OVERLAP:]

    def add_open_line(self) -> None:
        """Search it as it stands. If it grows, it is searched again."""
        if self.has_open_line:
            self._keep(self._open + "\n")
            self._is_open_known = True

    def take(self) -> Batch:
        self._size -= len(self._batches[0].text)
        return self._batches.popleft()

    def put_back(self, batch: Batch) -> None:
        self._size += len(batch.text)
        self._batches.appendleft(batch)

    def mark_shown(self, shown: str) -> None:
        """The model has seen this part of all the output so far."""
        self.add_open_line()
        for batch in self._batches:
            batch.shown = batch.shown or shown

    def clear(self) -> None:
        self._batches.clear()
        self._size = self.skipped = 0
        self._is_open_known = True

    def _keep(self, lines: str) -> None:
        if self._size + len(lines) > MAX_CHARS:
            self.skipped += len(lines)
        elif lines:
            self._size += len(lines)
            last = self._batches[-1] if self._batches else None
            if last and not last.shown and len(last.text) < BATCH_CHARS:
                last.text += lines
            else:
                self._batches.append(Batch(lines))
