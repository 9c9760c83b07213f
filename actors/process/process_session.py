"""ProcessSession: owns one process group and the output that nobody has collected yet.

`Collect` is a standing demand. Output and demands meet in this one mailbox, and every message
ends with the same check, so a wakeup cannot be lost. A demand that ends a call's wait gets a
`LastCollected`: at the exit, at its timeout, or when the command is found to wait for input.
With a `search`, an OutputWatch is another such demand, and its last notice precedes the exit.
"""

from __future__ import annotations

import asyncio
import re
from functools import partial
from signal import SIGKILL, SIGTERM
from typing import Literal, Protocol, assert_never, runtime_checkable

from attrs import frozen

from callboard.actors.mailbox import Actor, Dispatcher, Nobody
from callboard.actors.ports import Process
from callboard.actors.process import output_watch as watch
from callboard.actors.state.clip import Clip
from callboard.actors.state.screen import Screen, drawn
from callboard.messages.commands import (
    Collect,
    Collected,
    Crashed,
    Exit,
    Exited,
    Recipient,
    Reply,
    SendInterrupt,
    TaskCollected,
    TaskMatched,
    Terminate,
    Write,
)
from callboard.messages.errors import CallboardError, harness_closed

KILL_GRACE = 1.0  # seconds between TERM and KILL
MAX_UNREAD_CHARS = 256_000
MAX_SHOWN_CHARS = 16_000
TAIL_CHARS = 2_000
FIRST_PROBE = 0.3  # seconds of silence before asking whether it waits for input; then doubled
MAX_PROBE_GAP = 2.0

# A program that "reads" can do nothing else. One that "listens" may be at work, as a server is.
InputUse = Literal["reads", "listens"] | None
# The end of output that asks for something: an open line with a question, or a choice of yes or no.
_ASKS = re.compile(
    r"(?:(?:\?(?: .*[^.…\n]| )?|^>+ )|[(\[]y(?:es)?/no?[)\]][ :?]*\n?)\Z", re.I | re.M
)


@runtime_checkable
class ShowsInputUse(Protocol):
    """A Process that can tell."""

    async def input_use(self) -> InputUse: ...


@frozen
class LastCollected(Collected):
    shown: Clip  # all the output since the previous one, as a terminal would leave it
    has_lost_text: bool  # some was drawn over
    input_use: InputUse  # as of now; "reads" also if it listens and has asked for something


@frozen
class _Output:
    text: str


@frozen
class _Ended:
    code: int | BaseException


@frozen
class _Expire:
    reply: Reply[Collected]


@frozen
class _Probe:
    pass


@frozen
class _Probed:
    activity: int
    expired: Reply[Collected] | None  # the demand that waits only for this
    use: InputUse | BaseException


@frozen
class _Escalate:
    pass


@frozen
class Forget:
    """Nobody will ask about this process again."""


_Own = _Output | _Ended | _Expire | _Probe | _Probed | _Escalate | watch.Finished | Crashed
ProcessMessage = Collect | Write | SendInterrupt | Terminate | Forget | _Own


class ProcessSession(Actor[ProcessMessage]):
    def __init__(
        self,
        dispatcher: Dispatcher,
        table: Recipient[Exited | TaskMatched | TaskCollected | Crashed],
        process_id: str,
        process: Process,
        search: watch.Search | None = None,
    ) -> None:
        super().__init__(dispatcher, table)
        self._table = table
        self._id = process_id
        self._process = process
        self._unread = Clip(MAX_UNREAD_CHARS)
        self._screen = Screen(MAX_SHOWN_CHARS)
        self._tail = ""  # of what the screen showed before it was last cleared
        self._since_input = ""  # the end of the output, in which it may have asked for more
        self._activity = 0  # counts output and input
        self._quiet_since = 0  # that count, when the probe's timer was set
        self._probe_gap = FIRST_PROBE
        self._is_probing = False
        self._is_quiet = False  # it has been silent for long enough to be probed
        self._has_told = False  # a caller, in this silence, that it waits for input
        self._demands: dict[Reply[Collected], asyncio.TimerHandle] = {}
        self._reason: str | None = None
        self._exit: Exit | None = None
        self._code: int | None = None  # known before `_exit` is, while the watch finishes
        self._has_shown = False  # a call has returned some of its output
        self._watch: Recipient[watch.WatchMessage] = Nobody()
        if search:
            self._watch = watch.OutputWatch(
                dispatcher, self.address, table, process_id, search
            ).address
        self._is_watched = search is not None
        self.spawn(process.run(lambda text: self.address.tell(_Output(text))), _Ended)

    def receive(self, message: ProcessMessage) -> None:
        match message:
            case _Output(text):
                self._unread.add(text)
                self._screen.write(text)
                self._watch.tell(watch.Output(text))
                self._since_input = (self._since_input + text)[-TAIL_CHARS:]
                self._note_activity()
            case Collect(reply, timeout):
                self._watch.tell(watch.Following(timeout))
                self._demands[reply] = self.after(timeout, _Expire(reply))
                if timeout <= 0 and not self._is_quiet:
                    self._answer(reply, is_last=True)
            case _Expire(reply):
                self._expire(reply)
            case _Probe():
                self._probe()
            case _Probed(activity, expired, use):
                self._probed(activity, expired, use)
            case Write(reply, text):
                self._since_input = ""
                self._note_activity()
                try:
                    self._process.write(text)
                except CallboardError as error:
                    reply.fail(error)
                else:
                    reply.tell(None)
            case SendInterrupt():
                self._note_activity()
                self._process.interrupt()
            case Terminate(reason):
                self._watch.tell(watch.Cancel())
                if self._code is None and not self._reason:
                    self._reason = reason
                    self._process.signal(SIGTERM)
                    self.after(KILL_GRACE, _Escalate())
            case _Escalate():
                self._process.signal(SIGKILL)
            case _Ended(asyncio.CancelledError()):  # the loop is ending
                self.crashed(harness_closed())
            case _Ended(code):
                if isinstance(code, BaseException):
                    raise RuntimeError(f"lost track of {self._id}: {code!r}") from code
                self._code = code
                is_followed = any(reply.wanted for reply in self._demands)
                if self._is_watched and self._has_shown and not is_followed:
                    self._watch.tell(watch.Finish())
                else:  # a call is about to show the rest
                    self._watch.tell(watch.Cancel())
                    self._report_exit()
            case watch.Finished():
                self._report_exit()
            case Crashed(error):
                self.crashed(error)
            case Forget():
                self.stop()
            case _:
                assert_never(message)
        for reply in list(self._demands):
            if self._unread.head or self._exit:
                self._answer(reply, is_last=self._exit is not None)
        if self._demands and not (self._is_probing or self._has_told):
            self._is_probing, self._quiet_since = True, self._activity
            self.after(self._probe_gap, _Probe())

    def _report_exit(self) -> None:
        assert self._code is not None
        self._exit = Exit(self._code, self._reason, self._tail_with(self._screen.readable()[0]))
        self._table.tell(Exited(self._id, self._exit))

    def _answer(self, reply: Reply[Collected], *, is_last: bool, use: InputUse = None) -> None:
        if not (timer := self._demands.pop(reply, None)):
            return
        timer.cancel()
        if not reply.wanted:  # output that was meant for a cancelled call waits for the next
            self._watch.tell(watch.Following(0))
            return
        unread, self._unread = self._unread, Clip(MAX_UNREAD_CHARS)
        output = unread.head + unread.tail, unread.skipped, self._exit
        if is_last:
            shown, has_lost_text = self._screen.readable()
            self._screen.clear()
            self._tail = self._tail_with(shown)
            self._has_shown = True
            self._watch.tell(watch.Shown(str(shown), not (shown.skipped or has_lost_text)))
            reply.tell(LastCollected(*output, shown, has_lost_text, use))
        else:
            self._watch.tell(watch.Following(0))  # unless the call asks again
            reply.tell(Collected(*output))

    def _tail_with(self, shown: Clip) -> str:
        return (self._tail + str(shown))[-TAIL_CHARS:]

    def _note_activity(self) -> None:
        self._activity += 1
        self._probe_gap, self._is_quiet, self._has_told = FIRST_PROBE, False, False

    def _expire(self, reply: Reply[Collected]) -> None:
        if self._is_quiet and isinstance(self._process, ShowsInputUse):
            self.spawn(self._process.input_use(), partial(_Probed, self._activity, reply))
        else:
            self._answer(reply, is_last=True)

    def _probe(self) -> None:
        self._is_quiet = self._activity == self._quiet_since
        if self._is_quiet and self._demands and isinstance(self._process, ShowsInputUse):
            self.spawn(self._process.input_use(), partial(_Probed, self._activity, None))
        else:
            self._is_probing = False

    def _probed(
        self, activity: int, expired: Reply[Collected] | None, use: InputUse | BaseException
    ) -> None:
        """Only the first caller is answered early, so that a later one can wait if it likes."""
        if isinstance(use, BaseException) or activity != self._activity or self._reason:
            use = None
        if use == "listens" and _ASKS.search(drawn(self._since_input)):
            use = "reads"
        if expired:
            self._answer(expired, is_last=True, use=use)
            return
        self._is_probing = False
        if activity == self._activity:
            self._probe_gap = min(2 * self._probe_gap, MAX_PROBE_GAP)
        if self._demands and use == "reads":
            self._has_told = True
            for reply in list(self._demands):
                self._answer(reply, is_last=True, use=use)

    def stop(self, error: CallboardError | None = None) -> None:
        super().stop(error)
        self._watch.tell(watch.Cancel(for_good=True))
        self._process.close()
