"""exec_command, input_command and kill_command. Their docstrings are written for the model."""

import asyncio
import os
import re
import signal
from contextlib import suppress

from callboard.actors.mailbox import Address, to_completion
from callboard.actors.process.process_session import LastCollected, ProcessMessage
from callboard.actors.process.process_table import GetProcess, Spawn
from callboard.messages.commands import (
    Collect,
    Command,
    Detach,
    Discard,
    SendInterrupt,
    StopProcess,
    TaskCollected,
    Write,
)
from callboard.messages.errors import CallboardError, ToolError
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import ToolResult
from callboard.process.environment import (
    command_environment,
)
from callboard.process.spool import Spool
from callboard.tools.builtin.watched_lines import search_for
from callboard.tools.context import CallContext

MAX_WINDOW_MS = 600_000
CTRL_C = "\x03"
WAITING = (
    "[it is waiting for input on stdin: answer with input_command, end its input with "
    '"\\u0004", or stop it. rg and grep read stdin unless they are given a path]'
)
LISTENING = (
    "[it watches stdin and is silent: it may be at work, or waiting for input from input_command]"
)
ENDS_WITH_SUBAGENT = "[it is stopped when you give your answer, so wait for it with input_command]"
_ID = re.compile(r"proc-[0-9a-f]{8}")


async def exec_command(
    context: CallContext,
    cmd: str,
    workdir: str | None = None,
    yield_time_ms: int = 10_000,
    notify_on_exit: bool = False,
    tty: bool = False,
    notify_on_output: str | None = None,
) -> ToolResult:
    """Run a shell command in the work folder, or in `workdir`, and return its output.

    If it waits for input, or still runs after `yield_time_ms`, it goes on in the background and
    you get a process_id for input_command and kill_command. Its stdin is open, so give rg a path.
    Do not put servers in the background with `&`: what a command leaves behind is killed when it
    exits. With `notify_on_exit` you are told when it ends, so you can end your turn rather than
    poll. With `notify_on_output`, a regular expression, you are told of each later line that
    matches it. `tty` gives it a terminal.
    """
    workspace = context.workspace
    table = workspace.processes
    cwd = workspace.work_dir / (workdir or "")
    if not await workspace.threads.run(os.path.isdir, cwd):
        raise ToolError(f"workdir {cwd} is not a folder")
    search = await search_for(notify_on_output, workspace) if notify_on_output else None
    if workspace.session is None:  # there is none to wake
        search = None
    command = Command(cmd, cwd, command_environment(workspace.env), tty)
    if worktree := workspace.confinement.worktree:
        await workspace.threads.run(worktree.before_command)
    spawned = table.ask(Spawn, command, search)
    try:
        process_id, process = await spawned
        last = await _follow(context, process, yield_time_ms)
        result = await _result(context, process_id, last, "running")
    except BaseException:
        if spawned.done() and not spawned.cancelled() and not spawned.exception():
            with suppress(CallboardError):
                await to_completion(table.ask(Discard, spawned.result()[0]))
        raise
    if last.exit is None:
        table.tell(Detach(process_id, notify_on_exit, watch=search is not None))
        if (notify_on_exit or search) and workspace.config and workspace.config.is_subagent:
            return ToolResult(f"{result.output}\n{ENDS_WITH_SUBAGENT}")
    else:
        with suppress(CallboardError):
            await table.ask(Discard, process_id)
        if not (last.shown.skipped or last.has_lost_text):
            await workspace.threads.run(Spool(workspace.output_dir, process_id).remove)
    return result


async def input_command(
    context: CallContext,
    process_id: str,
    chars: str | None = None,
    yield_time_ms: int | None = None,
) -> ToolResult:
    """Write `chars` to a running command's stdin, and return its new output.

    With no `chars`, only wait: until it exits, or for `yield_time_ms`. End a line of input with
    a newline. "\\u0003" alone is Ctrl-C, and a last "\\u0004" ends the input.
    """
    process = await _find(context, process_id)
    if yield_time_ms is None:
        yield_time_ms = 1_000 if chars else 10_000
    if chars == CTRL_C:
        process.tell(SendInterrupt())
        yield_time_ms = min(yield_time_ms, 1_000)
    elif chars and CTRL_C in chars:
        raise ToolError('nothing was sent: to interrupt the process, send "\\u0003" alone')
    elif chars:
        await process.ask(Write, chars)
    return await _check_on(context, process_id, process, yield_time_ms)


async def kill_command(context: CallContext, process_id: str) -> ToolResult:
    """Stop a running command and everything that it started."""
    table = context.workspace.processes
    process = await table.ask(GetProcess, process_id)
    await table.ask(StopProcess, process_id, "kill_command")
    return ToolResult((await _check_on(context, process_id, process, 0)).output)


def only_polls(arguments: JsonObject) -> bool:
    return not arguments.get("chars")


async def _find(context: CallContext, process_id: str) -> Address[ProcessMessage]:
    workspace = context.workspace
    try:
        return await workspace.processes.ask(GetProcess, process_id)
    except CallboardError as error:
        spool = Spool(workspace.output_dir, process_id)
        if not _ID.fullmatch(process_id) or not await workspace.threads.run(spool.path.exists):
            raise
        where = await workspace.threads.run(spool.describe_location)
        raise ToolError(f"{error}; it has ended, and {where}") from None


async def _check_on(
    context: CallContext, process_id: str, process: Address[ProcessMessage], window_ms: int
) -> ToolResult:
    last = await _follow(context, process, window_ms)
    if last.exit:
        context.workspace.processes.tell(TaskCollected(process_id))
    return await _result(context, process_id, last, "still running")


async def _follow(
    context: CallContext, process: Address[ProcessMessage], window_ms: int
) -> LastCollected:
    """Stream the output until the process exits or waits for input, or the window ends."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + min(max(window_ms, 0), MAX_WINDOW_MS) / 1000
    while True:
        collected = await process.ask(Collect, max(0.0, deadline - clock()))
        if collected.text:
            context.report(collected.text)
        if isinstance(collected, LastCollected):
            return collected


async def _result(
    context: CallContext, process_id: str, last: LastCollected, running: str
) -> ToolResult:
    text, exit = str(last.shown), last.exit
    lines = [text.removesuffix("\n")] if text else []
    if last.shown.skipped or last.has_lost_text:
        spool = Spool(context.workspace.output_dir, process_id)
        where = await context.workspace.threads.run(spool.describe_location)
        lines.append(where if last.shown.skipped else f"some text was drawn over; {where}")
    if last.input_use:
        lines.append(WAITING if last.input_use == "reads" else LISTENING)
    if exit is None:
        lines.append(f"process {running} with process_id {process_id}")
    elif exit.code < 0:
        lines.append(f"process killed by signal {-exit.code} ({signal.strsignal(-exit.code)})")
    else:
        lines.append(f"process exited with code {exit.code}")
    if exit and exit.reason:
        return ToolResult("\n".join(lines) + f"; stopped by: {exit.reason}", "aborted")
    return ToolResult("\n".join(lines), "failed" if exit and exit.code else "completed")
