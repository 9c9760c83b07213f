"""What the sessions say, and what the loopback model replies: from prompts, or from recordings."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from attrs import Factory, evolve, frozen

from callboard import Event, events
from callboard.messages.errors import invalid_argument
from callboard.messages.json_safe import JsonObject, to_json
from callboard.testing.recordings import Recording, log_files, read_recording

_WORD = len("word ")  # what the loopback model sends in one delta
_JSON = re.compile(r'\{\s*"(prompt|calls)"')


@frozen
class Reply:
    words: int
    seconds: float | None = None  # or else `--delay` for each word
    calls: Sequence[tuple[str, str]] = ()  # a tool's name, and its arguments as JSON


@frozen
class Turn:
    text: str
    replies: Sequence[Reply] = ()
    pause: float = 0  # seconds since the turn before it


@frozen
class Conversation:
    """What one session is sent. With no turns, that is the built-in prompts."""

    turns: Sequence[Turn] = ()
    agent: str | None = None
    metadata: JsonObject = Factory(dict)
    is_recorded: bool = False  # it is played once to a session, and not round and round


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] = {}


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    prompt: str
    calls: list[_Call] = []


def prompts_in(text: str, path: Path) -> Conversation:
    """One a line. A line of JSON may name the calls that the model is to make, in order."""
    turns, all_json = [], path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    for number, raw in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not (line := raw.strip()) or line.startswith("#"):
            continue
        try:
            is_json = all_json or _JSON.match(line)
            read = msgspec.json.decode(line, type=_Line) if is_json else _Line(line)
        except msgspec.DecodeError as error:
            raise invalid_argument(f"--prompts {path}, line {number}: {error}.") from None
        if not read.prompt.strip():
            raise invalid_argument(f"--prompts {path}, line {number}: the prompt is empty.")
        calls = [Reply(20, calls=[(c.name, to_json(c.arguments).decode())]) for c in read.calls]
        turns.append(Turn(read.prompt, [*calls, Reply(50)] if calls else ()))
    if not turns:
        raise invalid_argument(f"--prompts {path} has no prompt.")
    return Conversation(turns)


def recordings_in(paths: Sequence[Path], *, has_tools: bool) -> list[Conversation]:
    """A folder may also hold subagents, and sessions that were never used. This blocks."""
    found: list[Conversation] = []
    for path in paths:
        read = map(read_recording, log_files(path))
        roots = (r for r in read if r.path == path or not getattr(r.events[0].payload, "parent", 0))
        if not (played := [each for r in roots if (each := _played(r, has_tools)).turns]):
            raise invalid_argument(f"--replay {path} has no turn in which the model replied.")
        found += played
    return found


def _played(recording: Recording, has_tools: bool) -> Conversation:
    """Unless the host `has_tools`, each call goes to one that only takes the time."""
    log, path = recording.events, recording.path
    is_masked = has_tools and recording.is_redacted
    if is_masked and any(isinstance(event.payload, events.ToolRequested) for event in log):
        raise invalid_argument(
            f"--replay {path} is redacted, so the arguments of its calls fit no tool of an app. "
            "Leave out --app, and a stand-in takes each call's recorded time."
        )
    turns = list(_turns(log, None if has_tools else _stand_ins(log)))
    if not (has_tools and isinstance(created := log[0].payload, events.SessionCreated)):
        return Conversation(turns, is_recorded=True)
    return Conversation(turns, created.agent, {} if is_masked else created.metadata, True)


def digest(conversations: Sequence[Conversation]) -> str:
    """It is the same for the same turns, whatever their files are called."""
    turns = msgspec.json.encode([each.turns for each in conversations])
    return hashlib.sha256(turns).hexdigest()[:12]


def _turns(log: Sequence[Event], stand_ins: dict[int, str] | None) -> Iterator[Turn]:
    """A request took from the event before its blocks until it was completed."""
    text, pause, ended, asked, chars = "", 0.0, math.inf, 0.0, 0
    replies: list[Reply] = []
    calls: list[tuple[str, str]] = []
    for place, event in enumerate(log):
        match payload := event.payload:
            case events.TurnStarted():
                text, replies, pause = "", [], max(0, event.ts - ended)
            case events.MessageAppended():
                text = text or payload.text
            case events.CommandInvoked():
                text = text or payload.expansion
            case events.ModelText() | events.ModelThinking():
                chars += len(payload.text)
                continue
            case events.ToolRequested() if stand_ins is None:
                calls.append((payload.tool_name, to_json(payload.input).decode()))
                continue
            case events.ToolRequested() if stand_ins:
                calls.append(("recorded_call", stand_ins[place]))
                continue
            case events.RequestCompleted():
                words = max(math.ceil(chars / _WORD), 0 if calls else 1)
                replies.append(Reply(words, max(0, event.ts - asked), calls))
            case events.TurnEnded():
                ended = event.ts
                if replies:
                    yield Turn(text.strip() or "Go on.", replies, pause)
                replies = []
            case events.ToolCompleted() | events.ToolCancelled() | events.RequestFailed():
                pass
            case events.CompactionEnded() | events.TurnResumed():
                pass
            case _:  # such as a prompt that was queued while the model replied
                continue
        asked, chars, calls = event.ts, 0, []
    if replies:  # the log ends in the middle of a turn
        yield Turn(text.strip() or "Go on.", replies, pause)


def _stand_ins(log: Sequence[Event]) -> dict[int, str]:
    """The arguments of `recorded_call`, by the place in the log of the call that it stands for."""
    found: dict[int, dict[str, object]] = {}
    by_id: dict[str, dict[str, object]] = {}
    started: dict[str, float] = {}
    for place, event in enumerate(log):
        match payload := event.payload:
            case events.ToolRequested():
                call = f"{place} {payload.tool_name} {to_json(payload.input).decode()}"
                found[place] = by_id[payload.tool_use_id] = {"call": call}
            case events.ToolStarted():
                started[payload.tool_use_id] = event.ts
            case events.ToolCompleted() if payload.tool_use_id in by_id:
                seconds = max(0, event.ts - started.pop(payload.tool_use_id, event.ts))
                by_id[payload.tool_use_id] |= {"seconds": seconds, "size": len(payload.output)}
    return {place: to_json(arguments).decode() for place, arguments in found.items()}


def scripted(
    conversations: Sequence[Conversation],
) -> tuple[list[Conversation], list[Sequence[Reply]]]:
    """Mark each prompt that has replies, so that the loopback model finds its script."""
    scripts: list[Sequence[Reply]] = []

    def marked(turn: Turn) -> Turn:
        if not turn.replies:
            return turn
        scripts.append(turn.replies)
        return evolve(turn, text=f"{turn.text} [load test {len(scripts) - 1}]")

    return [evolve(c, turns=[*map(marked, c.turns)]) for c in conversations], scripts
