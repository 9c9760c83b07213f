"""A session's log, folded, and the settings that it would have on this host."""

from __future__ import annotations

import math
from typing import Any

from attrs import evolve

from callboard.actors.ports import Reopen, events_of
from callboard.actors.session.messages import Purpose
from callboard.actors.session.subscribers import Backlog
from callboard.actors.state.fold import Fold
from callboard.actors.state.session_state import SessionState
from callboard.actors.state.turn_state import TurnState
from callboard.host import fitness
from callboard.host.config import SessionConfig
from callboard.messages import events
from callboard.messages.errors import CallboardError, not_found
from callboard.messages.events import Event
from callboard.messages.json_safe import JsonObject, plain
from callboard.settings.settings import name_of
from callboard.storage.bookmarks import KeepsBookmarks, Refold
from callboard.storage.folds import fold_of, turn_state_of


class StoredSession:
    def __init__(
        self,
        config: SessionConfig,
        purpose: Purpose,
        published: float = math.inf,
        metadata: JsonObject | None = None,
    ) -> None:
        """`published` is the last `seq` that its subscribers were sent. It must have `metadata`."""
        is_in_use = config.is_in_use or purpose >= Purpose.USE
        self.config = evolve(config, is_in_use=is_in_use, refusal=None)
        self.host, self.id, self.purpose = config.host, config.session_id, purpose
        self.fold = Fold(self.id)
        self.missed = Backlog(config.settings.limits.subscriber_buffer_bytes)
        self._published, self._required = published, metadata
        self._created_at = config.created_at

    @property
    def state(self) -> SessionState:
        return self.fold.state

    @property
    def turn_state(self) -> TurnState:
        return self.fold.turn_state

    def visit(self, event: Event) -> None:
        if event.seq == 1:
            self._identify(event)
        self.fold.apply(event)
        if event.seq and (event.seq > self._published or (event.seq == 1 and self.config.is_fork)):
            self.missed.add(event)

    def reopening(self) -> Reopen:
        """Call `finish` once the store has opened the log with this."""
        if isinstance(self.host.store, KeepsBookmarks):
            return Refold(session_id=self.id, visit=self.visit, fold=self.fold)
        return Reopen(session_id=self.id, visit=self.visit)

    async def read(self, until: int) -> None:
        """Fold the log with no lock."""
        self.fold = await fold_of(self.host.store, self.id, until)
        await self.finish(unvisited=self.fold.last_seq)

    async def finish(self, unvisited: int) -> None:
        """Do what `visit` would have for the events up to that one, which the fold already has."""
        if (first := self.fold.first) and first.seq == 1:
            self._identify(first)
        if self._published < unvisited:
            self.missed = Backlog(self.config.settings.limits.subscriber_buffer_bytes)
            if first and self.config.is_fork:
                self.missed.add(first)
            after, until = int(self._published), self.fold.last_seq
            async for event in events_of(self.host.store, self.id, after, until):
                self.missed.add(event)
        if self.config.parent:
            self.state.waits.drop_deadlines()
            self.turn_state.waits.drop_deadlines()

    def _identify(self, first: Event) -> None:
        if self._created_at not in (None, first.ts):  # it was deleted, and its id used again
            raise not_found(self.id)
        self._created_at = first.ts
        require_metadata(self.id, getattr(first.payload, "metadata", {}), self._required)

    async def restored(self, in_log: events.SessionCreated) -> SessionConfig:
        """Its settings from the log, the host and `configure`, without the caller's overrides."""
        config = self.config
        model = name_of(config.overrides.get("model"))
        if config.created_at and self.host.has_replicas and model not in (None, in_log.model):
            rest = {name: value for name, value in config.overrides.items() if name != "model"}
            config = evolve(config, overrides=rest)  # another host has switched it since
        supplied = await config.ask_configure(in_log.metadata)
        config = await evolve(config, supplied=supplied).restored(in_log)
        return evolve(config, overrides=config.overrides_for(config.settings))

    async def settle(self, config: SessionConfig) -> None:
        """Take these settings, and add what the log says of the session's identity."""
        in_log = self.state.settings
        self.config = evolve(
            config,
            agent=None,
            is_fork=False,
            metadata=plain(in_log.metadata),
            depth=in_log.depth,
            created_at=self._created_at,
            is_carried=self.host.recovery.is_carried(self.state),
            parents_call=await self._parents_call(),
        )

    async def config_of_open_calls(self) -> SessionConfig | None:
        """They belong to the agent that made them, even if the session has been passed on since."""
        config, then = self.config, self.fold.at_last_call
        if not self.turn_state.calls:
            return None
        if then.agent == config.settings.agent or config.parent:
            return config
        earlier = await config.as_of(then, self.state.settings)
        names = {call.request.tool_name for call in self.turn_state.calls.values()}
        is_gone = self.host.agents.missing(then.passed_on()) or names - {*earlier.settings.tools}
        has_moved = is_gone and names <= {*config.settings.tools}  # as when an agent is retired
        return config if has_moved else earlier

    async def judge(self, in_log: events.SessionCreated, of_calls: SessionConfig | None) -> None:
        """Find whether this host can run it. `of_calls` is for open calls that are to go on."""
        config, refusal = self.config, None
        if config.parents_call:
            text = f"Session {self.id} is a subagent, which runs only when its parent does."
            refusal = CallboardError(fitness.BLOCKED, text)
        elif not config.parent:  # else its parent's load has judged it
            refusal = fitness.of_definition(config, self.state, in_log)
            if not refusal and self.purpose is Purpose.DUE:
                refusal = fitness.to_adopt(config, in_log)
            if not refusal and of_calls:
                had = self.fold.at_last_call.tools
                refusal = await fitness.of_calls(of_calls, self.turn_state, had, None)
            refusal = refusal or await fitness.of_subagents(config, self.state)
            refusal = refusal or await fitness.of_model(config, in_log)
            if refusal and self.purpose is Purpose.DUE and not in_log.agent:
                refusal = CallboardError(fitness.BLOCKED, refusal.message)  # maybe another app's
        self.refuse(refusal)

    def refuse(self, refusal: CallboardError | None) -> None:
        self.config = evolve(self.config, refusal=refusal)
        self.state.blocked = refusal.message if refusal else None

    def found(self, last_seq: int) -> dict[str, Any]:
        """The fields of a Found, but for `reload`."""
        config, refusal = self.config, self.config.refusal
        is_for_others = refusal and refusal.code == fitness.BLOCKED and config.is_carried
        return {
            "store": self.host.store,
            "state": self.state,
            "config": config,
            "last_seq": last_seq,
            "recovery": self.host.recovery,
            "stuck": None if is_for_others else refusal,
            "is_shared": self.host.peers is not None,
            "missed": self.missed,
        }

    async def _parents_call(self) -> tuple[str, str] | None:
        """For an unfinished subagent that is opened by itself: the call that will go on with it."""
        state, parent = self.state, self.state.settings.parent
        is_unfinished = state.serves_parent and (state.turn_id or state.queued)
        if parent and is_unfinished and not self.config.parent:
            theirs = await turn_state_of(self.host.store, parent)
            if (assigned := theirs.subagents.at_work.get(self.id)) and not assigned.stopped_by:
                return parent, self.id
            for call in theirs.calls.values():
                child = call.earlier.child
                if child and call.has_child and child.session_id == self.id:
                    return parent, call.id
        return None


def require_metadata(session_id: str, has: JsonObject, wanted: JsonObject | None) -> None:
    """Get-or-create must not hand one customer's session to another."""
    if wanted and not wanted.items() <= has.items():
        text = f"Session {session_id} already exists, with other metadata. Use another id."
        raise CallboardError("session.conflict", text)
