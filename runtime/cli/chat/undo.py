"""/undo, /redo and /diff. A rewind is shown first, and is made only once the user agrees."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from rich.text import Text

from callboard import CallboardError, Session
from callboard.cli.chat.conversation import Conversation
from callboard.cli.phrases import one_line, styled
from callboard.messages.errors import busy, invalid_argument
from callboard.messages.values import Rewind

LISTED_PATHS = 40
_HUNK = re.compile(r"@@ -(\S+) \+(\S+) @@")
_OPPOSITES = {"new file": "deleted file", "old mode": "new mode"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


async def undo(chat: Conversation, argument: str) -> None:
    turns, _ = await _points(chat.session)
    count = _count(argument or "1", turns, "undo")
    await _offer(chat, turns[-count], f"Undo the last {f'{count} turns' if count > 1 else 'turn'}")


async def redo(chat: Conversation) -> None:
    _, rewinds = await _points(chat.session)
    if not rewinds:
        raise invalid_argument("There is no /undo to take back.")
    rewind_id, had_files = rewinds[-1]
    await _offer(chat, rewind_id, "Go back to just before the last /undo", files=had_files)


async def show_changes(chat: Conversation, argument: str) -> None:
    turns, _ = await _points(chat.session)
    count = _count(argument or str(len(turns)), turns, "show")
    preview = await chat.session.preview_rewind(turns[-count])
    chat.transcript.say(
        *(_coloured(preview.diff, reverse=True) or [styled("No changes to show.", "dim")]),
        *_listed("Changed by somebody else too, so not shown", preview.conflicts),
        *_listed("Not shown", preview.not_undone),
    )


async def _points(session: Session) -> tuple[list[str], list[tuple[str, bool]]]:
    """The turns of the conversation, and the rewinds that stand, with whether each had files."""
    turns: list[str] = []
    rewinds: dict[str, bool] = {}
    for event in await session.history():
        if event.type == "turn.started" and event.turn_id:
            turns.append(event.turn_id)
        elif event.type == "session.rewound":
            rewound = event.payload
            turns = [turn for turn in turns if turn not in rewound.removed_turns]
            turns += rewound.returned_turns
            if rewinds.pop(rewound.before, None) is None:
                rewinds[rewound.rewind_id] = rewound.files
    return turns, list(rewinds.items())


def _count(written: str, turns: Sequence[str], verb: str) -> int:
    if not turns:
        raise invalid_argument(f"There is no turn to {verb}.")
    if not re.fullmatch("[0-9]{1,9}", written) or not 1 <= int(written) <= len(turns):
        raise invalid_argument(f"Give a number of turns from 1 to {len(turns)}, or none.")
    return int(written)


async def _offer(chat: Conversation, point: str, question: str, *, files: bool = True) -> None:
    if chat.is_busy:
        raise busy("it is at work")
    session, say, preview = chat.session, chat.transcript.say, None
    points = await _points(session)
    try:
        preview = await session.preview_rewind(point) if files else None
    except CallboardError as error:
        if error.code != "rewind.files_unavailable":
            raise
        chat.transcript.note(error.message, "yellow")
    if preview is None:
        choices = ", and leave the files as they are? [y]es or [n]o"
    else:
        say(
            *(_coloured(preview.diff) or [styled("No file would change.", "dim")]),
            *_listed("To be restored", preview.restored),
            *_left(preview),
        )
        choices = "? [y]es, [c]onversation only, or [n]o"
    say(styled(f"? {question}{choices}", "bold yellow"))

    async def on_answer(text: str) -> bool:
        answer = text.strip().lower()
        if answer not in ("y", "yes", "c", "conversation"):
            chat.transcript.note("Nothing was undone.")
            return answer in ("n", "no")
        with_files = preview is not None and answer.startswith("y")
        if points != await _points(session):
            chat.transcript.note("The session has gone on meanwhile, so nothing was undone.")
        elif with_files and preview != await session.preview_rewind(point):
            chat.transcript.note("The files have changed meanwhile.", "yellow")
            await _offer(chat, point, question)
        elif left := _left(await session.rewind(point, files=with_files), besides=preview):
            say(*left)
        return True

    chat.on_answer = on_answer


def _left(rewind: Rewind, besides: Rewind | None = None) -> list[Text]:
    told = {*besides.conflicts, *besides.not_undone} if besides else set()
    conflicts = [path for path in rewind.conflicts if path not in told]
    return [
        *_listed("Changed by somebody else, so left alone", conflicts),
        *_listed("Not undone", [note for note in rewind.not_undone if note not in told]),
    ]


def _listed(title: str, rows: Sequence[str]) -> list[Text]:
    if not rows:
        return []
    shown = [one_line(row, 200) for row in rows[:LISTED_PATHS]]
    if len(rows) > LISTED_PATHS:
        shown.append(f"… {len(rows) - LISTED_PATHS:,} more")
    return [styled(f"{title}:", "yellow"), *(styled(f"  {row}") for row in shown)]


def _coloured(diff: str, *, reverse: bool = False) -> list[Text]:
    lines = []
    for kind, line in _reversed(diff) if reverse else _rows(diff):
        if kind == "header" and line.startswith("diff --git "):
            both = line.removeprefix("diff --git ")  # the same name twice
            lines.append(styled(re.sub("[ab]/", "", both[: len(both) // 2], count=1), "bold"))
        elif kind == "header" and line.startswith("Binary files "):
            lines.append(styled("  binary content differs", "dim"))
        elif kind != "header" or not line.startswith(("index ", "--- ", "+++ ")):
            lines.append(styled(f"  {line[:400]}", {"+": "green", "-": "red"}.get(kind, "dim")))
    return lines


def _rows(diff: str) -> Iterator[tuple[str, str]]:
    """Each line after its kind: "header", or else its first character."""
    is_header = True
    for line in filter(None, diff.replace("\r\n", "\n").split("\n")):
        is_header = line.startswith("diff --git ") or (is_header and line[0] != "@")
        if line[0] != "\\":  # which says that the last line has no newline
            yield "header" if is_header else line[0], line


def _reversed(diff: str) -> Iterator[tuple[str, str]]:
    """What the session did is the opposite of what a rewind would do."""
    added: list[tuple[str, str]] = []
    for kind, line in _rows(diff):
        if kind == "-":
            added.append(("+", f"+{line[1:]}"))
        elif kind == "+":
            yield "-", f"-{line[1:]}"
        else:
            yield from added
            added.clear()
            if kind == "@":
                line = _HUNK.sub(r"@@ -\2 +\1 @@", line, count=1)
            elif kind == "header":
                line = re.sub(f"^({'|'.join(_OPPOSITES)})", lambda m: _OPPOSITES[m[0]], line)
            yield kind, line
    yield from added
