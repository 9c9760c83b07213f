"""`callboard run`: one prompt, followed to its end, with the commands that it waits for."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from attrs import evolve

from callboard import CallboardError, Event, Limits, PendingApproval, Receipt, Session, Status
from callboard.api.session import opened
from callboard.cli.approver import Approver
from callboard.cli.opening import cancel_on_signals, go_on_with
from callboard.cli.phrases import one_line
from callboard.cli.screen import Screen
from callboard.cli.work import Asked, Work, is_over_budget
from callboard.interface.files import Files, read_files
from callboard.messages import documents, requests
from callboard.messages.checks import checked_prompt, random_id
from callboard.messages.json_safe import JsonObject, to_json
from callboard.tools.images import checked, require_few
from callboard.view import Stalls

OVER_BUDGET, INVALID_OUTPUT = 3, 4  # exit codes
_AT_A_CLOSE = {"command": "Stopped", "subagent": "Left until the session is next used"}
_ANSWER_AGAIN = "The work that you waited for has reported. Give your final answer now."


async def run_task(
    prompt: str,
    open_session: Callable[[], Awaitable[Session]],
    screen: Screen,
    images: Sequence[Path] = (),
    after: int | None = None,
    app: str | None = None,
    files: Sequence[Path] = (),
    schema: JsonObject | None = None,
) -> int:
    """Show events from `after`, since opening starts what was queued. Return the exit code."""
    prompt = checked_prompt(prompt, Limits().max_prompt_chars)
    require_few(len(images))
    for path in images:  # before there is a session to leave empty
        await asyncio.to_thread(checked, path, str(path))
    named = await asyncio.to_thread(read_files, files) if files else []
    for name, data in named:
        await asyncio.to_thread(documents.checked, data, name)
    cancel_on_signals()
    logging.getLogger("callboard").addFilter(_is_not_raised_too)
    session = await open_session()
    is_shared = await opened(session).is_elsewhere()
    if not is_shared and (refusal := (await opened(session).config()).refusal):
        raise refusal
    async with AsyncExitStack() as stack:
        stack.callback(screen.end_line)
        feed = await stack.enter_async_context(session.subscribe(after=after))
        approver = Approver(session, screen, is_app=app is not None, is_shared=is_shared)
        asking = _Asking(approver)
        stack.callback(asking.cancel)
        status = await session.status()
        if not is_shared:
            for pending in status.pending_approvals:
                asking.ask(pending)
        elif status.is_streaming:
            screen.note("The session is in a turn, so this prompt waits for that to end.")
        work = Work(screen, asking.ask, asking.settled, is_shared=is_shared)
        stall, interrupted = None, False
        try:
            stall = await _see_through(session, work, feed, prompt, schema, images, named)
            is_stale = work.last_turn and work.last_turn.outcome == "done" and work.is_woken
            if schema is not None and is_stale and not stall:
                stall = await _see_through(session, work, feed, _ANSWER_AGAIN, schema)
        except asyncio.CancelledError:
            interrupted = True
        asking.cancel()
        if not stall:
            await _withdraw(session, work, is_shared=is_shared)
        stopped = [] if is_shared else await stopped_by_closing(session)
        await opened(session).close_here()
        while await work.follow(feed):
            pass
    for line in stopped:
        screen.note(line, "yellow")
    if stall:
        screen.error(stall)
    ending = None if stall else work.last_turn
    is_done = not interrupted and ending is not None and ending.outcome == "done"
    is_spent = ending and ending.limit and ending.limit.startswith("limit.session_")
    if not is_done and not is_spent:
        screen.note(go_on_with("run", app, session.id) + ' "…"')
    if is_done and schema is not None and not screen.as_json:
        screen.print_json(to_json(work.output) + b"\n")
    if interrupted:
        return 130
    if is_over_budget(ending):
        return OVER_BUDGET
    if ending and ending.error and ending.error.code == "output.invalid":
        return INVALID_OUTPUT
    return 0 if is_done and not approver.refused_unasked else 1


async def _see_through(
    session: Session,
    work: Work,
    feed: AsyncIterator[Event],
    text: str,
    schema: JsonObject | None,
    images: Sequence[Path] = (),
    files: Files = (),
) -> CallboardError | None:
    """Prompt, and follow the work to its end. Return why it cannot go on, if it cannot."""
    key = random_id("prompt")
    work.expect(key)
    request = requests.SendPrompt(text=text, prompt_id=key)
    sending = opened(session).submit(request, images, files, output_schema=schema)
    receipt = Receipt(await (await sending), lambda: session.outcome(key))
    following = asyncio.create_task(work.follow(feed))
    checking = asyncio.create_task(_stall(session, receipt, work.stalls))
    try:
        await asyncio.wait([following, checking], return_when="FIRST_COMPLETED")
        if following.done():
            following.result()
            return None
        return await _withdrawn(session, receipt, checking.result())
    finally:
        following.cancel()
        checking.cancel()
        await asyncio.gather(following, checking, return_exceptions=True)


async def _withdraw(session: Session, work: Work, *, is_shared: bool) -> None:
    """End what is left of our own work. The prompts of others stay."""
    with suppress(CallboardError):  # the session has closed
        for task in await session.list_background_tasks(active_only=True):
            is_stopped_by_closing = task.kind == "command" and not is_shared
            if task.id in work.commands and not is_stopped_by_closing:
                await session.stop_background_task(task.id, reason="callboard run")
        for prompt_id in work.awaited[::-1]:
            await session.cancel_prompt(prompt_id)


class _Asking:
    """Runs an Approver, and takes back a question that somebody else has answered."""

    def __init__(self, approver: Approver) -> None:
        self._approver = approver
        self._serving = asyncio.create_task(approver.serve())

    def ask(self, asked: Asked) -> None:
        if isinstance(asked, PendingApproval):  # a call may be asked about twice
            self._approver.settled.discard(asked.tool_use_id)
        self._approver.pending.put_nowait(asked)

    def settled(self, call_id: str) -> None:
        self._approver.settled.add(call_id)
        if self._approver.deciding == call_id:
            self._serving.cancel()
            self._serving = asyncio.create_task(self._approver.serve())

    def cancel(self) -> None:
        self._serving.cancel()


async def stopped_by_closing(session: Session) -> list[str]:
    """A line for each background task that still runs. Call it just before the close."""
    with suppress(CallboardError):  # a session that has failed has stopped them already
        tasks = await session.list_background_tasks(active_only=True)
        return [f"{_AT_A_CLOSE[task.kind]}: {one_line(task.command, 200)}" for task in tasks]
    return []


async def _stall(session: Session, receipt: Receipt, stalls: Stalls) -> CallboardError:
    """Return why the work cannot go on here, or raise if the log cannot be written."""
    watching = asyncio.create_task(stalls.first(partial(_status, session)))
    ending = asyncio.create_task(receipt.outcome())  # which learns of a failed write at once
    try:
        await asyncio.wait([watching, ending], return_when="FIRST_COMPLETED")
        if ending.done() and not receipt.stuck:
            ending.result()
        return receipt.stuck or await watching
    finally:
        watching.cancel()
        ending.cancel()
        await asyncio.gather(watching, ending, return_exceptions=True)


async def _status(session: Session) -> Status:
    """What this process lacks does not block a session that another one runs."""
    status = await session.status()
    if status.blocked and await opened(session).is_elsewhere():
        return evolve(status, blocked=None)
    return status


async def _withdrawn(session: Session, receipt: Receipt, why: CallboardError) -> CallboardError:
    """A prompt that is still queued would run later, with nobody to see its answer."""
    if all(queued.id != receipt.id for queued in (await session.status()).queued_messages):
        return why
    await session.cancel_prompt(receipt.id)
    return CallboardError(why.code, f"{why.message} Your prompt was not run.")


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    """A failed write ends the run with an error, so its warning would say the same again."""
    return all(getattr(arg, "code", None) != "log.write_failed" for arg in record.args or ())
