"""`callboard run`: one prompt, followed to its end, with approvals and Ctrl-C."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import termios
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from attrs import asdict

from callboard import CallboardError, Limits, PendingApproval, Session, events
from callboard._session import checked_prompt
from callboard.cli.host import cancel_on_signals
from callboard.cli.screen import Screen
from callboard.tools.images import checked, require_few

_NO_TERMINAL = "There is no terminal to ask on. To allow such calls, pass --permission allow."


async def run_task(
    prompt: str,
    open_session: Callable[[], Awaitable[Session]],
    screen: Screen,
    images: Sequence[Path] = (),
    after: int | None = None,
) -> int:
    """Show events from `after`, since opening starts what was queued. Return the exit code."""
    prompt = checked_prompt(prompt, Limits().max_prompt_chars)
    require_few(len(images))
    for path in images:  # before there is a session to leave empty
        await asyncio.to_thread(checked, path, str(path))
    cancel_on_signals()
    logging.getLogger("callboard").addFilter(_is_not_raised_too)
    session = await open_session()
    resume = f'Go on with: callboard run --session {session.id} "…"'
    async with AsyncExitStack() as stack:
        stack.callback(screen.end_line)
        feed = await stack.enter_async_context(session.subscribe(after=after))
        approver = Approver(session, screen)
        for pending in (await session.status()).pending_approvals:
            approver.questions.put_nowait(pending)
        stack.callback(asyncio.create_task(approver.serve()).cancel)
        receipt = await session.prompt(prompt, images=images)

        async def follow() -> None:
            async for event in feed:
                screen.show(event)
                match event.payload:
                    case events.ApprovalRequested():
                        pending = PendingApproval(**asdict(event.payload, recurse=False))
                        approver.questions.put_nowait(pending)
                    case events.TurnEnded(prompt_ids=ids) if receipt.id in ids:
                        return
                    case events.PromptDropped(prompt_id=receipt.id):
                        return

        try:  # a log that cannot be written makes no event, but the outcome raises
            _, outcome = await asyncio.gather(follow(), receipt.outcome())
        except asyncio.CancelledError:
            await session.cancel_prompt(receipt.id)  # prompts queued before ours stay
            await asyncio.gather(follow(), receipt.outcome())
            screen.note(resume)
            return 130
    is_spent = outcome.error and outcome.error.code.startswith("limit.session_")
    if outcome.kind != "done" and not is_spent:
        screen.note(resume)
    return 0 if outcome.kind == "done" else 1


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    """A failed write ends the run with an error, so its warning would say the same again."""
    return all(getattr(arg, "code", None) != "log.write_failed" for arg in record.args or ())


class Approver:
    """Asks about one call at a time, while the others go on."""

    def __init__(self, session: Session, screen: Screen) -> None:
        self.questions: asyncio.Queue[PendingApproval] = asyncio.Queue()
        self._session = session
        self._screen = screen
        self._always: set[str] = set()

    async def serve(self) -> None:
        while True:
            call = await self.questions.get()
            approved, feedback = await self._decide(call)
            with suppress(CallboardError):  # the turn was interrupted meanwhile
                await self._session.resolve_approval(call.tool_use_id, approved, feedback=feedback)

    async def _decide(self, call: PendingApproval) -> tuple[bool, str | None]:
        if call.tool_name in self._always:
            return True, None
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            self._screen.note(f"Refused {call.tool_name}. {_NO_TERMINAL}")
            return False, _NO_TERMINAL
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before is no answer
        with self._screen.asking(call):
            return verdict(await _read_line(), call, self._always)


def verdict(answer: str, call: PendingApproval, always: set[str]) -> tuple[bool, str | None]:
    """Whether the answer approves, and the feedback in it. It may add the tool to `always`."""
    word = answer.strip().lower()
    if word in ("a", "always"):
        always.add(call.tool_name)
    if word in ("y", "yes", "a", "always"):
        return True, None
    return False, None if word in ("", "n", "no") else answer.strip()


async def _read_line() -> str:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return os.read(sys.stdin.fileno(), 4096).decode(errors="replace")
