"""The lines around the input: what the session is doing, its queue, its gauge, and a hint."""

from __future__ import annotations

import time

from rich.text import Text

from callboard import Status
from callboard.cli.chat.conversation import Conversation
from callboard.cli.chat.editor import Editor
from callboard.cli.phrases import one_line

QUEUE_LINES = 4
GAUGE_CELLS = 8
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def above(chat: Conversation, editor: Editor) -> list[Text]:
    lines = [Text()]
    if chat.status.blocked:
        lines.append(Text(one_line(chat.status.blocked, 400), "red"))
    elif chat.is_busy and not editor.approval:
        elapsed = time.monotonic() - chat.busy_since
        doing = _doing(chat)
        frame = _SPINNER[int(elapsed * 10) % len(_SPINNER)]
        lines.append(Text.assemble((f"{frame} {doing}", "cyan"), (f" {elapsed:.0f} s", "dim")))
    queue = chat.status.queued_messages
    for message in queue[:QUEUE_LINES]:
        kind = message.kind.replace("_", "-")
        lines.append(Text(f"  ↳ {kind}: {one_line(message.text[:400], 200)}", "dim"))
    if (more := chat.status.pending_message_count - QUEUE_LINES) > 0:
        lines.append(Text(f"  ↳ and {more:,} more", "dim"))
    if chat.images:
        names = ", ".join(path.name for path in chat.images)
        lines.append(Text(f"  + image: {one_line(names, 200)}", "dim"))
    return lines


def below(chat: Conversation, editor: Editor, width: int) -> list[Text]:
    """Each line lists its parts by importance, and keeps as many as fit."""
    hints = [Text(hint, "dim") for hint in _hints(chat, editor)]
    return [_fitted(_facts(chat.status), width), _fitted(hints, width)]


def _doing(chat: Conversation) -> str:
    if chat.approval:
        return "Waiting to ask for approval"
    if chat.status.pending_questions:
        return "Waiting for your answer"
    if calls := chat.status.pending_calls:
        return f"Waiting for {one_line(calls[0].tool_name, 60)}, whose result cannot be given here"
    return "Compacting" if chat.status.is_compacting else "Working"


def _hints(chat: Conversation, editor: Editor) -> list[str]:
    if editor.is_about_to_quit:
        return ["Ctrl-C again to quit"]
    if editor.is_answering:
        return ["Enter answers", "Esc interrupts", "Tab goes to your draft"]
    if editor.approval:
        return ["Tab to answer the approval", "your draft is kept", "Esc interrupts"]
    if chat.on_answer:
        return ["Enter answers", "n leaves all as it is"]
    if chat.status.pending_questions:
        return ["Enter answers", "Esc interrupts"]
    if chat.is_busy:
        last = "/clear-queue" if chat.status.queued_messages else "/help"
        return ["Esc interrupts", "Enter steers", "Alt+Enter queues a follow-up", last]
    return ["/help", "Enter sends", "Ctrl-J for a new line", "Ctrl-D quits"]


def _facts(status: Status) -> list[Text]:
    cost = f"${status.cost:.4f}" if status.cost else None
    facts = [status.agent, status.model, cost, status.name]
    texts = [Text(one_line(fact, 60), "dim") for fact in facts if fact]
    if not (context := status.context_usage):
        return [Text(f"{'░' * GAUGE_CELLS} 0%", "dim"), *texts]
    share = context.tokens / max(context.window, 1)
    bar = ("█" * round(min(share, 1) * GAUGE_CELLS)).ljust(GAUGE_CELLS, "░")
    colour = "red" if share >= 0.9 else "yellow" if share >= 0.7 else "dim"
    return [Text(f"{bar} {share:.0%} of {context.window / 1000:,.0f}k", colour), *texts]


def _fitted(parts: list[Text], width: int) -> Text:
    line = Text.assemble("  ", parts[0])
    for part in parts[1:]:
        if line.cell_len + 3 + part.cell_len >= width:
            break
        line = Text.assemble(line, (" · ", "dim"), part)
    return line
