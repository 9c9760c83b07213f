"""Decides what a host does with a log that it has locked: what it closes, logs and goes on with."""

from __future__ import annotations

import logging
import time

from attrs import evolve, frozen

from callboard.actors.ports import Lease
from callboard.actors.session.messages import Purpose
from callboard.actors.state.session_state import TENANT
from callboard.host import fitness
from callboard.host.config import SessionConfig
from callboard.host.stored import StoredSession
from callboard.host.wiring import Wiring
from callboard.mcp.hub import Attachment
from callboard.messages import events
from callboard.messages.errors import CallboardError, session_closed
from callboard.messages.events import Payload

Records = list[tuple[str | None, Payload]]  # each with its turn's id

logger = logging.getLogger("callboard")


@frozen
class Reopened:
    wiring: Wiring
    step_wiring: Wiring | None
    repairs: Records
    is_orphan: bool


async def reopen(
    stored: StoredSession, lease: Lease | None, mcp: Attachment, failure: CallboardError | None
) -> Reopened:
    """`failure` is why the last Session in this process stopped, if it failed."""
    state, turn_state = stored.state, stored.turn_state
    _require_loadable(stored)
    is_first_load, new_agent = stored.config.created_at is None, _new_agent(stored)
    in_log = state.settings.following(new_agent) if new_agent else state.settings
    config = await stored.restored(in_log)
    await stored.settle(config.overridden(config.overrides))

    is_orphan = state.serves_parent and not (stored.config.parent or stored.config.parents_call)
    goes_on = _goes_on(stored, lease, failure)
    closing = turn_state.recovery(continue_turn=goes_on, abandon=is_orphan, failure=failure)
    stays = turn_state.turn is not None and all(p.type != "turn.ended" for _, p in closing)
    of_calls = await stored.config_of_open_calls() if stays else None
    await stored.judge(in_log, of_calls)
    wiring, step_wiring = await _wired(stored, of_calls, lease, mcp)
    if stored.config.refusal and stored.purpose is Purpose.DUE:
        raise stored.config.refusal

    changes = [*filter(None, [new_agent]), *_changes(stored, in_log, is_first_load)]
    repairs: Records = [(None, ended) for ended in state.lost_tasks()]
    if not stored.config.refusal or is_orphan or not (stays or stored.config.is_carried):
        repairs += await _with_any_quarantine(stored, closing)
    elif stored.purpose is Purpose.CONTINUE and (turn := turn_state.turn) and not turn.is_paused:
        paused = events.TurnPaused(seconds=turn.seconds, cut=turn_state.work_under_way())
        repairs.append((turn.id, paused))  # for a fit load
    repairs += ((None, change) for change in changes)
    for turn_id, payload in repairs:
        turn_state.apply(turn_id, payload)
    step_wiring = None if stored.config.refusal else step_wiring
    return Reopened(evolve(wiring, config=stored.config), step_wiring, repairs, is_orphan)


def _require_loadable(stored: StoredSession) -> None:
    state = stored.state
    if state.settings.work_dir == "." and "work_dir" not in stored.config.overrides:
        text = f"Damage took the settings of session {stored.id}. Give its work_dir."
        raise CallboardError("session.invalid_work_dir", text)
    is_unasked = stored.purpose is Purpose.DUE and stored.host.recovery_mode != "off"
    has_firing = state.next_firing is not None and state.next_firing <= time.time()
    if is_unasked and state.settings.parked and not has_firing:  # since the index was asked
        raise session_closed(stored.id)


def _new_agent(stored: StoredSession) -> events.SessionAgent | None:
    wanted, before = stored.config.agent, stored.state.settings.passed_on()
    if wanted is None or wanted == before.agent or (stored.config.keeps_agent and before.agent):
        return None
    host = stored.host
    now = host.agents.defaults(host.defaults, before)
    return host.agents.passed_on(before, now, wanted, by_model=False)


def _goes_on(stored: StoredSession, lease: Lease | None, failure: CallboardError | None) -> bool:
    """Whether a turn that was cut is carried on."""
    if stored.purpose is Purpose.CONTINUE:
        return True
    if lease:
        return lease.inherits_work
    return stored.config.is_carried and not (stored.state.settings.parked or failure)


async def _wired(
    stored: StoredSession, of_calls: SessionConfig | None, lease: Lease | None, mcp: Attachment
) -> tuple[Wiring, Wiring | None]:
    """The second is for open calls that an earlier agent made. Only now are MCP tools known."""
    wiring, step_wiring = await Wiring.of(stored.config, lease, mcp), None
    if of_calls and not (stored.config.refusal or stored.config.parent):
        if of_calls.settings is not stored.config.settings:
            step_wiring = await Wiring.of(of_calls, lease, mcp)
        served = (step_wiring or wiring).tools()
        stored.refuse(await fitness.of_calls(of_calls, stored.turn_state, (), served))
    return wiring, step_wiring


def _changes(
    stored: StoredSession, in_log: events.SessionCreated, is_first_load: bool
) -> list[Payload]:
    """A host that cannot run the session logs only what its caller asks for."""
    config, mode = stored.config, stored.host.recovery_mode
    changes: list[Payload] = []
    if not config.refusal:
        changes += config.changes_to(in_log)
        lost = ", ".join(sorted({*in_log.tools} - {*config.settings.tools}))
        if lost and not (config.settings.agent or "tools" in config.overrides):
            logger.warning("Session %s resumes without its tools %s", stored.id, lost)
    elif is_first_load and config.overrides.keys() - {"for_tenant"}:
        if stored.host.agents.missing(in_log.passed_on()):
            raise config.refusal
        changes += config.changes_to(in_log)
    elif config.settings.for_tenant and TENANT not in in_log.guards:
        changes.append(events.SessionRestricted())
    parked = in_log.parked if config.refusal else mode == "off"
    served = in_log.served or (mode == "all" and not config.refusal)
    if (parked, served) != (in_log.parked, in_log.served) and not config.parent:
        changes.append(events.SessionRecovery(parked=parked, served=served))
    return changes


async def _with_any_quarantine(stored: StoredSession, closing: Records) -> Records:
    """A subagent's deaths count against the call that it serves.

    The verdict comes first. If a torn write kept only the pause, the next load would see no death.
    """
    for turn_id, resumed in closing:
        if isinstance(resumed, events.TurnResumed) and resumed.cut and not stored.config.parent:
            verdict = await fitness.verdict_on_deaths(
                stored.host.store, stored.state, stored.turn_state
            )
            if verdict:
                stored.refuse(fitness.quarantined(stored.id, verdict.reason))
                rest = (record for record in closing if record[1] is not resumed)
                paused = events.TurnPaused(seconds=resumed.seconds)
                return [(None, verdict), *rest, (turn_id, paused)]
    return closing
