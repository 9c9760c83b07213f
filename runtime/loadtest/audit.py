"""Checks the prompts that a host accepted against what its logs say after the kills."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from callboard import CallboardError, Event, events
from callboard.loadtest.figures import Audit


async def audit(
    accepted: Mapping[str, Collection[str]],
    read_history: Callable[[str], Awaitable[Sequence[Event]]],
    kills: int,
) -> Audit:
    """Each must have been queued once, given to the model once, and have ended one turn."""
    found = Audit(
        kills=kills, accepted=sum(map(len, accepted.values())), lost=[], repeated=[], unfinished=[]
    )
    for session_id, prompt_ids in accepted.items():
        try:
            log = await read_history(session_id)
        except CallboardError as error:
            if error.code != "session.not_found":
                raise
            log = []
        queued, said, ended, dropped = Counter[object](), Counter[object](), Counter[str](), set()
        for event in log:
            match payload := event.payload:
                case events.PromptQueued():
                    queued[payload.prompt_id] += 1
                case events.MessageAppended() | events.CommandInvoked():
                    said[payload.prompt_id] += 1
                case events.TurnEnded():
                    ended.update(payload.prompt_ids)
                case events.PromptDropped():
                    dropped.add(payload.prompt_id)
        for id in prompt_ids:
            if max(queued[id], said[id], ended[id]) > 1:
                found.repeated.append(f"{session_id}/{id}")
            elif not queued[id] or id in dropped:
                found.lost.append(f"{session_id}/{id}")
            elif not ended[id]:
                found.unfinished.append(f"{session_id}/{id}")
    return found
