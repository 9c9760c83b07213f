"""Prints a session. The answer goes to stdout and all else to stderr, always as plain text."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.status import Status
from rich.text import Text

from callboard import CallboardError, Event, PendingApproval
from callboard.cli import phrases
from callboard.cli.phrases import CONTROLS, one_line, preview, styled, summary
from callboard.messages import codec
from callboard.messages.errors import ErrorInfo
from callboard.view import Item, View, items

OUTPUT_LINES = 12
_NOT_ASCII = re.compile("[^\n -~]")


def discard_stdout() -> None:
    """For when its reader has gone: the flush at exit would fail as well."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Screen:
    def __init__(
        self, *, as_json: bool = False, replaying: bool = False, is_typed: bool = False
    ) -> None:
        self.as_json = as_json
        self._replaying = replaying
        self.out = Console(soft_wrap=True, highlight=False)
        self._err = Console(stderr=True, soft_wrap=True, highlight=False)
        self._notes = self.out if replaying else self._err
        self._words = self._err if is_typed else self.out  # a typed answer has stdout to itself
        self._view = View()
        self._mid_line: Console | None = None
        self._spinner: Status | None = None
        self._lines: Counter[str] = Counter()  # printed of each call's live output
        self._held: list[Item] | None = None

    def show(self, event: Event) -> list[Item]:
        """Print an event, and return its items."""
        shown = self._view.apply(event)
        if self.as_json:
            self.print_json(codec.encode(event))
        elif self._held is not None:
            self._held += shown
        else:
            for item in shown:
                self._draw(item)
        return shown

    def print_json(self, line: bytes) -> None:
        """Escape what could drive a terminal, and what the output's encoding may lack."""
        is_utf8 = codecs.lookup(sys.stdout.encoding).name == "utf-8"
        escaped = CONTROLS if is_utf8 else _NOT_ASCII
        sys.stdout.write(escaped.sub(lambda found: json.dumps(found[0])[1:-1], line.decode()))
        sys.stdout.flush()

    def note(self, text: str, style: str = "dim") -> None:
        self._say(styled(text, style))

    def error(self, error: CallboardError | ErrorInfo) -> None:
        text = error.message
        if error.code == "log.write_failed":  # its last sentence is for a host that stays up
            text = text.rsplit(". ", 1)[0].removesuffix(".") + "."
        elif error.code == "log.unavailable" and text.endswith("disk I/O error."):  # SQLite's
            text += " The disk may be full, or the size of files limited."
        self.note(f"error: {text}", "red")

    def end_line(self) -> None:
        self._stop_spinner()
        if self._mid_line:
            self._mid_line.print()
            self._mid_line = None

    @contextmanager
    def asking(self, call: PendingApproval | None) -> Iterator[None]:
        """Show the call, and hold other output back until it is answered."""
        self.end_line()
        if call:
            self._err.print(preview(call))
        self._held = []
        try:
            yield
        finally:
            held, self._held = self._held, None
            for item in held:
                self._draw(item)

    def ask(self, question: str) -> None:
        self._err.print(Text(question, "yellow"), end="")

    def _say(self, text: Text) -> None:
        self.end_line()
        self._notes.print(text)

    def _draw(self, item: Item) -> None:
        match item:
            case items.Delta(kind="text"):
                self._stream(self._words, item.text)
            case items.Delta():
                self._stream(self._notes, item.text, "dim italic")
            case items.Block(kind="text") if rest := item.text[item.streamed :]:
                self._stream(self._words, rest)
            case items.UserMessage(state="delivered"):
                if self._replaying or item.source in ("command", "schedule"):  # else just typed
                    self.note(f"\n> {phrases.typed(item)}", "bold")
            case items.TurnStart() | items.ToolCall(state="running"):
                self._spin()
            case items.ToolCall(state="requested"):
                self.note(f"● {summary(item.name, item.input)}", "cyan")
            case items.ToolCall(has_ended=True):
                shown = self._lines.pop(item.id, 0) > 0
                self._say(phrases.result_line(item, output_shown=shown))
                if item.state != "cancelled":
                    self._spin()
            case items.ToolOutput():
                self._tool_output(item.id, item.text)
            case items.TurnEnd():
                if item.error:
                    self.error(item.error)
                cost = f" · ${item.cost:.4f}" if item.cost else ""
                self.note(f"{item.outcome} · {item.usage.total_tokens:,} tokens{cost}")
            case _ if notice := phrases.notice(item):
                self._say(notice)

    def _stream(self, console: Console, text: str, style: str = "") -> None:
        self._stop_spinner()
        if self._mid_line is not console:
            self.end_line()
        console.print(styled(text, style), end="")
        self._mid_line = None if text.endswith("\n") else console

    def _tool_output(self, call_id: str, text: str) -> None:
        for line in text.splitlines()[: max(0, OUTPUT_LINES - self._lines[call_id])]:
            self._lines[call_id] += 1
            self.note(f"  │ {line[:200]}")
        self._spin(one_line(text[-400:].rstrip().rpartition("\n")[2], 60))

    def _spin(self, text: str = "") -> None:
        if self._err.is_terminal and not self._replaying:
            self.end_line()
            self._spinner = self._err.status(Text(text or "working", "dim"))
            self._spinner.start()

    def _stop_spinner(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None
