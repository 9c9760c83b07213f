"""OutputWatch: a ProcessSession's standing demand for the lines that match a pattern.

It is told the output, and what of it a call has shown to the model. It searches off the loop, one
batch at a time, and offers the matches to the Session. What the Session cannot take yet stays
here, where it is bounded, and joins the next offer.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import assert_never

from attrs import frozen

from callboard.actors.mailbox import Actor, Dispatcher, Promise
from callboard.actors.process.unsearched import Batch, Unsearched
from callboard.messages.commands import Crashed, Matches, Recipient, TaskCollected, TaskMatched
from callboard.messages.errors import describe

MAX_LINES = 20  # in one notice
MAX_NOTICES = 50
GATHER = 0.25  # seconds from a match to its notice, in which more may join it
FIRST_GAP = 1.0  # seconds between notices; doubled for as long as matches keep coming
MAX_GAP = 60.0
OPEN_LINE_WAIT = 2.0  # seconds of silence, after which a line with no end is searched
REST = 4  # times as long as a search took, before the next


@frozen
class Found:
    lines: list[str]
    seconds: float  # of CPU


Search = Callable[[Batch], Awaitable[Found]]


@frozen
class Output:
    text: str


@frozen
class Following:
    """A call collects the output for up to this long, and will then show it to the model."""

    seconds: float


@frozen
class Shown:
    text: str
    is_whole: bool


@frozen
class Finish:
    """The command has ended. Offer what is left at once, and then answer."""


@frozen
class Finished:
    pass


@frozen
class Cancel:
    """Search and offer no more. With `for_good`, nothing more will be shown either."""

    for_good: bool = False


@frozen
class _Searched:
    batch: Batch
    found: Found | BaseException


@frozen
class _Offered:
    matches: Matches
    is_taken: bool | BaseException


@frozen
class _Tick:
    pass


WatchMessage = Output | Following | Shown | Finish | Cancel | _Searched | _Offered | _Tick


class OutputWatch(Actor[WatchMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        owner: Recipient[Finished | Crashed],
        table: Recipient[TaskMatched | TaskCollected],
        task_id: str,
        search: Search,
    ) -> None:
        super().__init__(dispatcher, owner)
        self._owner, self._table, self._id, self._search = owner, table, task_id, search
        self._clock = asyncio.get_running_loop().time
        self._unsearched = Unsearched()
        self._searching: Batch | None = None
        self._lines: list[str] = []
        self._more = 0  # matches beyond those lines
        self._ending: str | None = None  # why it searches no more
        self._sent = 0
        self._withdrawable: list[int] = []  # the notices since the model last saw the output
        self._gap = FIRST_GAP
        self._is_offering = self._is_finishing = self._is_over = False
        self._output_at = self._search_at = self._offer_at = self._followed_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0  # uvloop's shortest timers have no `when`

    def receive(self, message: WatchMessage) -> None:
        match message:
            case Output(text):
                if not (self._ending or self._is_over):
                    self._unsearched.add(text)
                    self._output_at = self._clock()
            case Following(seconds):
                self._followed_until = self._clock() + seconds + FIRST_GAP
            case Shown(text, is_whole):
                self._shown(text, is_whole)
            case Finish():
                self._is_finishing = True
                self._unsearched.add_open_line()
            case Cancel(for_good):
                self._is_over = True
                if for_good:
                    self.stop()
                    return
            case _Searched(batch, found):
                if batch is self._searching:
                    self._searched(found)
            case _Offered(matches, is_taken):
                self._offered(matches, is_taken is True)
            case _Tick():
                self._timer = None
            case _:
                assert_never(message)
        if not self._is_over:
            self._search_next()
            self._offer()
        if self._is_finishing and (self._is_over or self._is_idle):
            self._is_finishing, self._is_over = False, True
            self._owner.tell(Finished())

    @property
    def _has_news(self) -> bool:
        return bool(self._lines or self._more or self._unsearched.skipped or self._ending)

    @property
    def _is_idle(self) -> bool:
        return not (self._unsearched or self._searching or self._is_offering or self._has_news)

    def _shown(self, text: str, is_whole: bool) -> None:
        self._followed_until = 0
        if self._searching:
            self._unsearched.put_back(Batch(self._searching.text, self._searching.shown))
            self._searching = None
        if is_whole:
            self._unsearched.clear()
            self._lines, self._more = [], 0
            for number in self._withdrawable:
                self._table.tell(TaskCollected(self._id, number))
        else:
            self._unsearched.mark_shown(text)
            self._lines = [line for line in self._lines if line not in text]
        self._withdrawable = []

    def _search_next(self) -> None:
        if self._searching or self._ending:
            return
        if self._unsearched.has_open_line and self._has_come(self._output_at + OPEN_LINE_WAIT):
            self._unsearched.add_open_line()
        if self._unsearched and self._has_come(self._search_at):
            self._searching = batch = self._unsearched.take()
            self.spawn(self._search(batch), partial(_Searched, batch))

    def _searched(self, found: Found | BaseException) -> None:
        self._searching, now = None, self._clock()
        if isinstance(found, BaseException):
            self._unsearched.clear()
            is_slow = isinstance(found, TimeoutError | MemoryError)
            self._ending = "its pattern is too slow" if is_slow else describe(found)
            return
        self._search_at = now + REST * found.seconds
        if found.lines and not self._has_news:
            if now > self._offer_at:
                self._gap = FIRST_GAP
            self._offer_at = max(self._offer_at, now + GATHER)
        self._add(found.lines)

    def _add(self, lines: list[str]) -> None:
        room = MAX_LINES - len(self._lines)
        self._lines += lines[:room]
        self._more += len(lines[room:])

    def _offer(self) -> None:
        if self._is_offering or not self._has_news:
            return
        if self._is_finishing and (self._unsearched or self._searching):
            return
        if not self._has_come(max(self._offer_at, self._followed_until)):
            return
        number, ending = self._sent + 1, self._ending
        if number == MAX_NOTICES:
            ending = ending or f"it has sent {MAX_NOTICES} notices"
        skipped, self._unsearched.skipped = self._unsearched.skipped, 0
        matches = Matches(self._id, number, tuple(self._lines), self._more, skipped, ending)
        self._lines, self._more, self._is_offering = [], 0, True
        answer: Promise[bool] = Promise()
        self._table.tell(TaskMatched(answer, matches, is_last=self._is_finishing))
        self.spawn(answer.future, partial(_Offered, matches))

    def _offered(self, matches: Matches, is_taken: bool) -> None:
        self._is_offering = False
        if not is_taken:
            newer, self._lines = self._lines, list(matches.lines)
            self._add(newer)
            self._more += matches.more
            self._unsearched.skipped += matches.unsearched
            self._offer_at = self._clock() + FIRST_GAP
        elif matches.ending:
            self._is_over = True
            self._unsearched.clear()
        else:
            self._sent = matches.number
            self._withdrawable.append(matches.number)
            self._offer_at, self._gap = self._clock() + self._gap, min(2 * self._gap, MAX_GAP)

    def _has_come(self, time: float) -> bool:
        """If that time has not come, look again when it has. An ended command waits for none."""
        now = self._clock()
        if self._is_finishing or time <= now:
            return True
        if self._timer:
            if self._timer_at <= time:
                return False
            self._timer.cancel()
        self._timer, self._timer_at = self.after(time - now, _Tick()), time
        return False
