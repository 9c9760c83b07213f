"""Draws a chat inline. Finished lines go to the scrollback; the rest is redrawn beneath them."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from prompt_toolkit import ANSI, Application
from prompt_toolkit.filters import Condition
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    CompletionsMenu,
    ConditionalContainer,
    Dimension,
    FormattedTextControl,
    HSplit,
    Layout,
    Window,
)
from prompt_toolkit.layout.processors import BeforeInput
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from prompt_toolkit.widgets import SearchToolbar
from rich.console import Console
from rich.text import Text

from callboard.cli.chat import footer
from callboard.cli.chat.conversation import Conversation
from callboard.cli.chat.editor import Editor
from callboard.cli.phrases import one_line
from callboard.cli.screen import discard_stdout

DRAFT_LINES = 8
MENU_LINES = 8
_BEGIN_UPDATE, _END_UPDATE = "\x1b[?2026h", "\x1b[?2026l"
_STYLE = {
    "prompt": "bold ansicyan",
    "question": "bold ansiyellow",
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "completion-menu.meta.completion": "bg:default ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default fg:default",
}


class _Output(Vt100_Output):
    """Writes a frame at once, so that it does not flicker, and outlives a terminal that hung up."""

    mid_frame = False

    def flush(self) -> None:
        if not self.mid_frame:
            try:
                super().flush()
            except OSError:
                discard_stdout()

    @property
    def responds_to_cpr(self) -> bool:
        return False  # a late report would be typed into the shell


class Display:
    def __init__(self, conversation: Conversation, editor: Editor, console: Console) -> None:
        self._chat = conversation
        self._editor = editor
        self._console = console
        self._above, self._below = FormattedTextControl(), FormattedTextControl()
        output = _Output.from_pty(sys.stdout, enable_bell=False)
        assert isinstance(output, _Output)
        self._output = output
        self._input = self._input_rows()
        rows = HSplit([Window(self._above, dont_extend_height=True), self._input])
        self.app: Application[None] = Application(
            layout=Layout(rows, focused_element=editor.draft),
            key_bindings=editor.bindings(),
            style=Style.from_dict(_STYLE),
            output=output,
            erase_when_done=True,
            min_redraw_interval=0.03,
            before_render=self._begin_frame,
            after_render=self._end_frame,
        )
        # How long Esc waits to see whether it begins a sequence, and then Alt+Enter.
        self.app.ttimeoutlen = self.app.timeoutlen = 0.05

    def print(self, lines: Iterable[Text]) -> None:
        """Write at the cursor, where no frame may be showing."""
        self._output.write_raw(self._ansi(lines).replace("\n", "\r\n") + "\r\n")
        self._output.flush()

    def _input_rows(self) -> HSplit:
        editor = self._editor
        search = SearchToolbar()
        draft = Window(
            BufferControl(editor.draft, search_buffer_control=search.control, preview_search=True),
            get_line_prefix=lambda line, wraps: [("class:prompt", "  " if line or wraps else "> ")],
            height=Dimension(min=1, max=DRAFT_LINES),
            wrap_lines=True,
            dont_extend_height=True,
        )
        answer = Window(
            BufferControl(editor.answer, [BeforeInput(self._question, "class:question")]),
            wrap_lines=True,
            dont_extend_height=True,
        )
        rows: list[AnyContainer] = [
            ConditionalContainer(answer, Condition(lambda: editor.approval is not None)),
            ConditionalContainer(
                draft, Condition(lambda: bool(editor.draft.text) or not editor.is_answering)
            ),
            search,
            CompletionsMenu(max_height=MENU_LINES),
            Window(self._below, dont_extend_height=True),
        ]
        return HSplit(rows)

    def _question(self) -> str:
        call = self._editor.approval
        name = one_line(call.tool_name, 40) if call else ""
        always = "[a]lways, " if call and call.suggested_rules else ""
        return f"Allow {name}? [y]es, {always}[n]o, or say what to do: "

    def _begin_frame(self, app: Application[None]) -> None:
        chat, editor = self._chat, self._editor
        rows, width = self._output.get_size()
        self._console.size = width, rows
        self._output.mid_frame = True
        self._output.write_raw(_BEGIN_UPDATE)
        editor.offer_approval()
        if finished := chat.transcript.take_finished():
            app.renderer.erase()
            self.print(finished)
        self._below.text = ANSI(self._ansi(footer.below(chat, editor, width)))
        # A frame that reached the top row would be copied to the scrollback when it is erased.
        room = rows - 1 - self._input.preferred_height(width, rows).preferred
        unfinished = [] if editor.approval else chat.transcript.unfinished()
        lines = [*unfinished, *footer.above(chat, editor)][-max(room, 1) :]
        for line in lines:
            line.expand_tabs()
            line.truncate(width, overflow="ellipsis")
        self._above.text = ANSI(self._ansi(lines))

    def _end_frame(self, app: Application[None]) -> None:
        self._output.write_raw(_END_UPDATE)
        self._output.mid_frame = False
        self._output.flush()

    def _ansi(self, lines: Iterable[Text]) -> str:
        with self._console.capture() as captured:
            for line in lines:
                line.rstrip()
                self._console.print(line)
        return captured.get().removesuffix("\n")
