"""Slash commands and their completion: the chat's own, and those it passes to the session."""

from __future__ import annotations

import asyncio
import difflib
import re
import shlex
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit.application import Application, get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from rich.text import Text

from callboard import CallboardError, Harness
from callboard.cli.chat import undo
from callboard.cli.chat.conversation import Conversation
from callboard.cli.chat.markdown import hang
from callboard.cli.phrases import one_line, styled
from callboard.messages.errors import invalid_argument
from callboard.tools import images

COMMAND = re.compile(r"(/[\w:.-]+)(?:\s+(.*))?", re.DOTALL)  # not /usr/bin, which is a prompt
OWN = {
    "/help": "List the keys and commands",
    "/image": "Attach a picture to the next message; with no path, detach",
    "/clear-queue": "Drop the queued messages",
    "/undo": "Take back the last turn, or the last N, and their changes to files",
    "/redo": "Take back the last /undo",
    "/diff": "Show the changes to files of this session, or of its last N turns",
    "/fork": "Go on in a copy of this session",
    "/reload": "Read models.json and auth.json again",
    "/quit": "Close the session and leave",
}
KEYS = {
    "Enter": "Send; while it works, steer the turn",
    "Alt+Enter, Ctrl-Q": "Queue a follow-up for after the turn",
    "Ctrl-J, \\ Enter": "New line",
    "Esc": "Interrupt",
    "Up, Down, Ctrl-R": "Earlier messages",
    "Tab": "Complete; switch between an approval and your draft",
    "Ctrl-C": "Clear the draft, or else interrupt; twice to quit",
    "Ctrl-D": "Quit",
}


class Commands(Completer):
    def __init__(self, harness: Harness, conversation: Conversation) -> None:
        self._harness = harness
        self._chat = conversation
        self._known = dict(OWN)
        self._models: list[str] = []

    async def load(self) -> None:
        offered = await self._chat.session.list_commands()
        self._known = OWN | {command.name: command.description for command in offered}
        self._models = [str(model) for model in await self._harness.available_models()]

    async def run(self, name: str, argument: str) -> None:
        chat = self._chat
        chat.on_answer = None
        text = f"{name} {argument}".strip()
        if not name.startswith(("/skill:", "/mcp__")):  # which is shown when it is delivered
            chat.transcript.echo(text)
        match name:
            case "/help":
                with suppress(CallboardError):  # it may be typed before the first load ends
                    await self.load()
                chat.transcript.say(*_table(KEYS))
                chat.transcript.say(*_table(self._known))
            case "/image" if argument:
                chat.images.append(await asyncio.to_thread(_picture, argument))
            case "/image":
                chat.images.clear()
                chat.transcript.note("No picture is attached. To attach one: /image PATH")
            case "/clear-queue":
                await chat.session.clear_queue()
                chat.transcript.note("The queue is empty.")
            case "/undo":
                await undo.undo(chat, argument)
            case "/redo":
                await undo.redo(chat)
            case "/diff":
                await undo.show_changes(chat, argument)
            case "/fork":
                await self._fork()
            case "/reload":
                await self._harness.refresh_auth()
                await self.load()
                chat.transcript.note(f"Models available: {len(self._models)}.")
            case "/quit" | "/exit":
                leave(get_app())
            case "/compact":
                with suppress(CallboardError):  # its events say how it ended
                    await chat.session.compact(argument or None)
            case _:
                await self._pass_on(name, text)

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for known, description in self._known.items():
                if known.startswith(name):
                    yield Completion(known, -len(name), display_meta=one_line(description, 80))
        elif name == "/model":
            found = (model for model in self._models if argument.lower() in model.lower())
            yield from (Completion(model, -len(argument)) for model in found)
        elif name == "/image":
            paths = PathCompleter(expanduser=True)
            yield from paths.get_completions(Document(argument), complete_event)

    async def _pass_on(self, name: str, text: str) -> None:
        try:
            await self._chat.session.run_command(text)
        except CallboardError as error:
            if error.code != "command.unknown" or name.startswith(("/skill:", "/mcp__")):
                raise
            # The session's own suggestions would leave out the chat's commands.
            near = next(iter(difflib.get_close_matches(name, self._known)), "/help")
            raise invalid_argument(
                f"There is no command {name}. Try {near}, or begin with a space to send it as text."
            ) from error

    async def _fork(self) -> None:
        chat = self._chat
        if chat.is_busy or await chat.session.list_background_tasks(active_only=True):
            raise invalid_argument(
                "Forking closes this session, which still has a turn or a background task "
                "running. Wait for it, or stop it."
            )
        await chat.fork()
        chat.transcript.note(f"You are now in session {chat.session.id}.")


def leave(app: Application[None]) -> None:
    if app.is_running and not app.is_done:
        app.exit()


def _picture(written: str) -> Path:
    """A terminal quotes the path of a file that is dropped on it."""
    spellings = [written]
    with suppress(ValueError):
        spellings.append(" ".join(shlex.split(written)))
    for spelling in spellings:
        with suppress(OSError, RuntimeError):
            if (path := Path(spelling).expanduser().absolute()).is_file():
                images.checked(path, spelling)
                return path
    raise invalid_argument(f"There is no file {written}.")


def _table(rows: dict[str, str]) -> list[Text]:
    width = max(map(len, rows)) + 2
    room = max(get_app().output.get_size().columns - width, 20)
    lines: list[Text] = []
    for name, meaning in rows.items():
        wrapped = map(Text, textwrap.wrap(one_line(meaning, 200), room) or [""])
        lines += hang(styled(name.ljust(width), "cyan"), Text(" " * width), wrapped)
    return lines
