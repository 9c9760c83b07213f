"""Folds events into what a chat shows: finished lines, printed once, and those that may change."""

from __future__ import annotations

from attrs import define
from rich.console import Console
from rich.text import Text

from callboard import events
from callboard.cli import phrases
from callboard.cli.chat.markdown import hang
from callboard.cli.chat.stream import MarkdownStream
from callboard.cli.phrases import one_line, styled

OUTPUT_LINES = 5
THINKING_LINES = 3
DIFF_LINES = 20
PROMPT_LINES = 20
_KEPT_CHARS = 2_000  # of thinking and of a call's output, whose last lines alone are shown


@define
class _Call:
    request: events.ToolRequested
    output: str = ""
    previewed: bool = False


class Transcript:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._finished: list[Text] = []
        self._reply = MarkdownStream(console)
        self._streamed: list[str] = []
        self._reply_begun = False  # part of it is among the finished lines
        self._attempt_shown = False
        self._thinking = ""
        self._calls: dict[str, _Call] = {}

    def say(self, *parts: Text) -> None:
        """Add a paragraph."""
        self._finished += [Text(), *(line for part in parts for line in self._wrap(part))]

    def error(self, message: str) -> None:
        self.say(styled(f"error: {message}", "red"))

    def previewed(self, call_id: str) -> None:
        """This call has been shown in full, so its result need not repeat the diff."""
        if call := self._calls.get(call_id):
            call.previewed = True

    def take_finished(self) -> list[Text]:
        self._add_to_reply(self._reply.take_settled())
        finished, self._finished = self._finished, []
        return finished

    def unfinished(self) -> list[Text]:
        lines = self._reply.unsettled()
        if lines and not self._reply_begun:
            lines.insert(0, Text())
        if thinking := self._thinking.strip():
            lines += [Text(), *self._wrap(styled(thinking, "dim italic"))[-THINKING_LINES:]]
        for call in self._calls.values():
            lines += [Text(), _heading(call), *_output(call.output.splitlines())]
        return lines

    def show(self, payload: object) -> None:
        match payload:
            case events.TextDelta(text=text):
                self._streamed.append(text)
                self._reply.add(text)
            case events.ModelText(text=text):
                self._end_reply(text)
            case events.ThinkingDelta(text=text):
                self._thinking = (self._thinking + text)[-_KEPT_CHARS:]
            case events.ModelThinking(text=text):
                self._thinking = ""
                if text.strip():
                    self.say(Text(one_line(f"✻ {text}", self._console.width), "dim italic"))
            case events.RequestCompleted():
                self._attempt_shown = False
            case events.RequestFailed():
                self._request_failed(payload)
            case events.ToolRequested():
                self._calls[payload.tool_use_id] = _Call(payload)
            case events.ToolDelta() if call := self._calls.get(payload.tool_use_id):
                call.output = (call.output + payload.text)[-_KEPT_CHARS:]
            case events.ToolCompleted() | events.ToolCancelled():
                self._end_call(payload)
            case events.TurnEnded():
                self._end_turn(payload)
            case _ if notice := phrases.notice(payload):
                self.say(notice)
            case events.MessageAppended() | events.CommandInvoked():
                self.echo(phrases.typed(payload))

    def echo(self, typed: str) -> None:
        lines = _first([styled(line, "bold") for line in typed.split("\n")], PROMPT_LINES)
        wrapped = (part for line in lines for part in self._wrap(line, indent=2))
        self.say(*hang(Text("> ", "bold cyan"), Text("  "), wrapped))

    def _add_to_reply(self, lines: list[Text]) -> None:
        if lines:
            self._finished += lines if self._reply_begun else [Text(), *lines]
            self._reply_begun = self._attempt_shown = True

    def _end_reply(self, text: str) -> None:
        """The deltas may be missing, as in a replay, or have gaps, as after a lag."""
        streamed = "".join(self._streamed)
        if not text.startswith(streamed):
            streamed = ""
            self._forget_reply()
        self._reply.add(text[len(streamed) :])
        self._add_to_reply([*self._reply.take_settled(), *self._reply.unsettled()])
        self._forget_reply()

    def _forget_reply(self) -> None:
        self._reply = MarkdownStream(self._console)
        self._streamed, self._reply_begun, self._thinking = [], False, ""

    def _request_failed(self, failure: events.RequestFailed) -> None:
        self._forget_reply()
        if self._attempt_shown and failure.kind != "cancelled":
            self.say(Text("(The unfinished reply above was discarded.)", "yellow"))
        self._attempt_shown = False
        if notice := phrases.notice(failure):
            self.say(notice)

    def _end_call(self, ending: events.ToolCompleted | events.ToolCancelled) -> None:
        if not (call := self._calls.pop(ending.tool_use_id, None)):
            return
        name = call.request.tool_name
        if isinstance(ending, events.ToolCancelled):
            body, last = _output(call.output.splitlines()), phrases.notice(ending) or Text()
        elif name.endswith("_command"):
            body = _output(ending.output.splitlines()[:-1])
            last = phrases.result_line(ending, output_shown=True)
        else:
            is_news = ending.stop_reason == "completed" and not call.previewed
            diff = phrases.take_diff(name, dict(call.request.input)) if is_news else []
            body, last = _first(diff, DIFF_LINES), phrases.result_line(ending, output_shown=False)
        for line in body:
            line.expand_tabs()
            line.truncate(self._console.width, overflow="ellipsis")
        self.say(_heading(call), *body, last)

    def _end_turn(self, ending: events.TurnEnded) -> None:
        self._forget_reply()
        self._calls.clear()
        if ending.error and ending.outcome == "limit":
            self.say(styled(ending.error.message, "yellow"))
        elif ending.error:
            self.error(ending.error.message)
        elif ending.outcome != "done":
            self.say(styled(f"{ending.outcome.capitalize()}.", "yellow"))

    def _wrap(self, text: Text, indent: int = 0) -> list[Text]:
        return list(text.wrap(self._console, max(self._console.width - indent, 2)))


def _heading(call: _Call) -> Text:
    return Text(f"● {phrases.summary(call.request.tool_name, call.request.input)}", "cyan")


def _output(lines: list[str]) -> list[Text]:
    more = ["…"] if len(lines) > OUTPUT_LINES else []
    return [styled(f"  │ {line[:400]}", "dim") for line in (*more, *lines[-OUTPUT_LINES:])]


def _first(lines: list[Text], most: int) -> list[Text]:
    left = len(lines) - most
    return lines if left <= 1 else [*lines[:most], Text(f"  … {left:,} more lines", "dim")]
