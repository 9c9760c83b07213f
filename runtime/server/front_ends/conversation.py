"""A session's log as a chat client counts it: prompts, each with its reply. It is a pure fold.

A prompt's id holds the client's id for that message and a digest of its content. So the log alone
tells a message that is sent again from one that was edited, on any host.
"""

from __future__ import annotations

import re
from itertools import takewhile

from attrs import Factory, define

from callboard.actors.state.session_state import SessionState
from callboard.actors.state.waits import HOOK, Wait, id_of
from callboard.messages import events
from callboard.messages.events import Event
from callboard.server.front_ends.inputs import ChatInput, Said, digest_of

_PROMPT_ID = re.compile(r"chat:\d+:(?P<digest>\w+):(?P<key>.*)", re.DOTALL)


@define(eq=False)
class Exchange:
    """A prompt, with its turn and any retries of that turn."""

    prompt_id: str
    queued: Event
    key: str  # the id by which a client knows the prompt
    digest: str | None  # None if no chat client sent it
    running_id: str  # the prompt's id, or that of its latest retry
    turns: list[str] = Factory(list)
    ending: Event | None = None
    removed_by: str | None = None  # a rewind

    @property
    def seq(self) -> int:
        return self.queued.seq or 0

    @property
    def reply_id(self) -> str:
        return f"reply-{digest_of(self.prompt_id, str(self.seq))}"

    @property
    def has_failed(self) -> bool:
        return getattr(self.ending and self.ending.payload, "outcome", None) == "failed"


class Conversation:
    def __init__(self, session_id: str) -> None:
        self.seq = 0
        self.first: Event | None = None
        self.state = SessionState(session_id)
        self.calls: dict[str, str] = {}  # the open ones, with their tools' names
        self.asked: dict[str, Event] = {}  # every wait that there has been
        self._all: list[Exchange] = []
        self._by_prompt: dict[str, Exchange] = {}
        self._by_turn: dict[str, Exchange] = {}
        self._latest: Exchange | None = None  # to have had a turn
        self.removals = 0  # rewinds, and prompts that were dropped

    @property
    def exchanges(self) -> list[Exchange]:
        """Those that the model knows of, or will."""
        return [each for each in self._all if not each.removed_by]

    @property
    def running(self) -> Exchange | None:
        return self.of_turn(self.state.turn_id)

    @property
    def waits(self) -> list[Wait]:
        return list(self.state.waits.values())

    @property
    def is_waiting(self) -> bool:
        """Whether the open turn can do no more until it gets an answer."""
        owners = {wait.owner for wait in self.state.waits.values()}
        return HOOK in owners or (bool(self.calls) and self.calls.keys() <= owners)

    def by_key(self) -> dict[str, Exchange]:
        return {each.key: each for each in self.exchanges}

    def removed(self) -> dict[tuple[str, str | None], Exchange]:
        return {(each.key, each.digest): each for each in self._all if each.removed_by}

    def of_prompt(self, prompt_id: str) -> Exchange:
        return self._by_prompt[prompt_id]

    def of_turn(self, turn_id: str | None) -> Exchange | None:
        return self._by_turn.get(turn_id or "")

    def of_reply(self, reply_id: str | None) -> Exchange | None:
        found = (each for each in reversed(self._all) if each.reply_id == reply_id)
        return next(found, None) if reply_id else None

    def branch_of(self, chat: ChatInput) -> str | None:
        """The rewind to undo, if the user has gone back to messages that an edit replaced."""
        known, removed = self.by_key(), self.removed()
        if not all(chat.has_dropped(each.key) for each in self._lacked(chat)):
            return None
        for said in reversed(chat.said[:-1]):
            if said.key in known:
                break
            if exchange := removed.get((said.key, said.digest)):
                return exchange.removed_by
        return None

    def first_dropped(self, chat: ChatInput) -> Exchange | None:
        """The first message that this history replaces.

        One that shares none with the log may be from a client that sends only its last message.
        """
        if not chat.is_whole and self.by_key().keys().isdisjoint(said.key for said in chat.said):
            return None
        return next((each for each in self._lacked(chat) if chat.has_dropped(each.key)), None)

    def _lacked(self, chat: ChatInput) -> list[Exchange]:
        """What clients have sent since the last message that this history shares with the log."""
        keys = {said.key for said in chat.said}
        later = takewhile(lambda each: each.key not in keys, reversed(self.exchanges))
        return [each for each in later if each.digest][::-1]

    def since(self, first: Exchange | None) -> list[Exchange]:
        return [each for each in self.exchanges if first and each.seq >= first.seq]

    def prompt_id_for(self, said: Said) -> str:
        """The same for each try of one request, and new once the message has been taken back."""
        return f"chat:{self.removals}:{said.digest}:{said.key}"

    def apply(self, event: Event) -> None:
        """It passes over an event that it has had."""
        if not event.seq or event.seq <= self.seq:
            return
        self.seq, self.first = event.seq, self.first or event
        self.state.apply(event)
        match payload := event.payload:
            case events.PromptQueued(source="retry") if self._latest:
                self._latest.ending, self._latest.running_id = None, payload.prompt_id
                self._by_prompt[payload.prompt_id] = self._latest
            case events.PromptQueued(prompt_id=prompt_id):
                ours = _PROMPT_ID.fullmatch(prompt_id)
                key, digest = (
                    (ours["key"], ours["digest"]) if ours else (f"prompt-{self.seq}", None)
                )
                self._by_prompt[prompt_id] = Exchange(prompt_id, event, key, digest, prompt_id)
                self._all.append(self._by_prompt[prompt_id])
            case events.TurnStarted(prompt_id=str(began)) if began in self._by_prompt:
                assert event.turn_id
                self._latest = self._by_turn[event.turn_id] = self._by_prompt[began]
                self._latest.turns.append(event.turn_id)
            case events.TurnEnded():
                self.calls.clear()
                self._end(payload.prompt_ids, event)
            case events.PromptDropped():
                self.removals += 1
                self._end((payload.prompt_id,), event)
            case events.SessionRewound():
                self._rewound(payload)
            case events.ToolRequested():
                self.calls[payload.tool_use_id] = payload.tool_name
            case events.ToolCompleted() | events.ToolCancelled():
                self.calls.pop(payload.tool_use_id, None)
            case _ if isinstance(payload, events.Asked):
                self.asked[id_of(payload)] = event

    def _end(self, prompt_ids: tuple[str, ...], ending: Event) -> None:
        for exchange in filter(None, map(self._by_prompt.get, prompt_ids)):
            exchange.ending = ending
            if not exchange.turns and exchange in self._all:  # it was dropped, or was a steer
                self._all.remove(exchange)

    def _rewound(self, rewound: events.SessionRewound) -> None:
        self.removals += 1
        for turns, by in (
            (rewound.removed_turns, rewound.rewind_id),
            (rewound.returned_turns, None),
        ):
            for turn in turns:
                if (exchange := self._by_turn.get(turn)) and exchange.turns[0] == turn:
                    exchange.removed_by = by
