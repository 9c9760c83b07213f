"""Puts the approvals of `run` to the user, and reads an answer for `run` and `chat` alike."""

from __future__ import annotations

import asyncio
import os
import termios
import tty
from contextlib import suppress

from callboard import CallboardError, PendingApproval, PendingQuestion, Session
from callboard.api.session import opened
from callboard.cli.arguments import exact_text
from callboard.cli.screen import Screen
from callboard.messages.commands import CloseWait

TYPING_PAUSE = 0.6  # seconds without a key, before which no question takes an answer
_STDIN, _STDERR = 0, 2
_NO_TERMINAL = "There is no terminal to ask on."


class Approver:
    """Asks about one call at a time, while the others go on."""

    def __init__(
        self, session: Session, screen: Screen, *, is_app: bool = False, is_shared: bool = False
    ) -> None:
        self.pending: asyncio.Queue[PendingApproval | PendingQuestion] = asyncio.Queue()
        self.refused_unasked = False
        self.deciding: str | None = None  # the call that the user is being asked about
        self.settled: set[str] = set()  # calls that need no answer any more
        self._session = session
        self._screen = screen
        how = "change the app's permission" if is_app else "pass --permission allow"
        how = "prompt the session in the console" if is_shared else how
        self._why_refused = f"{_NO_TERMINAL} To allow such calls, {how}."

    async def serve(self) -> None:
        while True:
            call = await self.pending.get()
            if isinstance(call, PendingQuestion):
                await self._reply_to(call)
                continue
            if call.tool_use_id in self.settled:
                continue
            self.deciding = call.tool_use_id
            approved, feedback, always = await self._decide(call)
            self.deciding = None
            with suppress(CallboardError):  # the turn was interrupted meanwhile
                await self._session.resolve_approval(
                    call.tool_use_id, approved, feedback=feedback, always=always
                )

    async def _reply_to(self, asked: PendingQuestion) -> None:
        """The screen has shown the question. With no answer, its asker goes on without one."""
        answer = ""
        if os.isatty(_STDIN) and os.isatty(_STDERR):
            with self._screen.asking(None), suppress(OSError, termios.error):
                answer = (await self._answer("Answer: ")).strip()
        else:
            self._screen.note(_NO_TERMINAL)
        with suppress(CallboardError):  # its call has ended meanwhile
            if answer:
                await self._session.answer_question(asked.id, answer)
            else:
                await opened(self._session).address.ask(CloseWait, asked.id)

    async def _decide(self, call: PendingApproval) -> tuple[bool, str | None, bool]:
        if os.isatty(_STDIN) and os.isatty(_STDERR):
            with self._screen.asking(call), suppress(OSError, termios.error):  # it has hung up
                always = "[a]lways, " if call.suggested_rules else ""
                prompt = f"Allow? [y]es, {always}[N]o, or say what to do: "
                return read_answer(await self._answer(prompt), call)
        why = f"{_NO_TERMINAL} {call.reason}" if call.rule else self._why_refused
        self._screen.note(f"Refused {call.tool_name}. {why}")
        self.refused_unasked = True
        return False, why, False

    async def _answer(self, prompt: str) -> str:
        while True:
            await _discard_typing()
            self._screen.ask(prompt)
            try:
                return exact_text(await _read(), "The answer")
            except CallboardError as error:
                self._screen.error(error)


def read_answer(answer: str, call: PendingApproval) -> tuple[bool, str | None, bool]:
    """Whether the answer approves, the feedback in it, and whether it is for always."""
    word = answer.strip().lower()
    if word in ("y", "yes", "a", "always"):
        return True, None, word.startswith("a") and bool(call.suggested_rules)
    return False, None if word in ("", "n", "no") else answer.strip(), False


async def _discard_typing() -> None:
    """Drop keys until typing pauses. Those typed ahead or held down are not for this call."""
    mode = termios.tcgetattr(_STDIN)
    tty.setcbreak(_STDIN)  # so that each key is seen, and not only whole lines
    try:
        with suppress(TimeoutError):
            while await asyncio.wait_for(_read(), TYPING_PAUSE):
                pass
    finally:
        with suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, mode)


async def _read() -> bytes:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(_STDIN, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(_STDIN)
    return os.read(_STDIN, 4096)
