"""What a front end asks before it opens a session: what it may choose, and what needs a person."""

from __future__ import annotations

import sys

from attrs import evolve

from callboard.actors.ports import IndexedStore, Listing
from callboard.host.port import HostPort
from callboard.messages import http
from callboard.messages.events import SessionAgent
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import State
from callboard.server.call import Admitted

MAX_COUNTED = 500  # sessions in each state, so that the cost does not grow with the store


async def agents(call: Admitted) -> list[str]:
    """It is the Grant for `create` that says which, and a client with none may choose none."""
    try:
        creating = await call.caller.admit("create")
    except Exception as error:  # `authorize` may refuse with its own framework's exception
        if call.services.failure(error).code not in (401, 403):
            raise
        return []
    return list(filter(creating.may_choose, call.host.agents.by_name))


async def default_model(call: Admitted, agent: str | None) -> http.DefaultModel:
    if agent is not None:
        (await call.caller.admit("create")).require_agent(agent)
    agent = agent or call.services.default_agent
    host = (await call.host.config(None, {}, agent=agent)).host
    name = host.agents.defaults(host.defaults, SessionAgent(agent=agent)).model_name
    name = name or next(map(str, await call.harness.available_models()), None)
    return http.DefaultModel(name=name, is_missing=not (name or host.configure))


async def counts(host: HostPort, metadata: JsonObject) -> http.SessionCounts:
    """A parent stands for its subagents. One that waits while its parent does not is counted."""
    everything = Listing(limit=sys.maxsize, before=None, metadata=metadata)
    # With no index, each listing reads every log. So one serves for all the states.
    scanned = None if isinstance(host.store, IndexedStore) else await host.sessions(everything)

    async def count(state: State) -> int:
        listing = evolve(everything, limit=MAX_COUNTED, state=state, children=state == "waiting")
        listed = await host.sessions(listing) if scanned is None else scanned
        found = list(filter(listing.admits, listed))
        if len(found) >= MAX_COUNTED:
            return MAX_COUNTED
        ids = {info.id for info in found}
        return sum(info.parent not in ids for info in found)

    return http.SessionCounts(
        waiting=await count("waiting"),
        running=await count("running"),
        unfinished=await count("unfinished"),
        failed=await count("failed"),
        quarantined=await count("quarantined"),
        limit=MAX_COUNTED,
    )
