"""What a front end asks before it opens a session: what it may choose, and what needs a person."""

from __future__ import annotations

from callboard.actors.ports import Listing
from callboard.host.port import HostPort
from callboard.messages import http
from callboard.messages.errors import CallboardError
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
    host = (await call.host.config(None, {})).host
    return [name for name in host.agents.by_name if _may_choose(creating, name)]


def _may_choose(call: Admitted, name: str) -> bool:
    try:
        call.require_agent(name)
    except CallboardError:
        return False
    return True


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

    async def count(state: State) -> int:
        children = state == "waiting"
        found = await host.sessions(
            Listing(
                limit=MAX_COUNTED, before=None, metadata=metadata, state=state, children=children
            )
        )
        if len(found) == MAX_COUNTED:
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
