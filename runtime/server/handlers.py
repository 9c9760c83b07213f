"""Carries out an authorised request. One that has no case here goes straight to its session."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from attrs import asdict, evolve

from callboard.actors.ports import IndexedStore, Listing, Page, UsageQuery
from callboard.api.session import handle
from callboard.host.stored import require_metadata
from callboard.host.worktrees import require_one
from callboard.messages import http, requests
from callboard.messages.checks import checked_metadata
from callboard.messages.errors import CallboardError, already_exists, invalid_argument, not_found
from callboard.messages.json_safe import JsonObject
from callboard.messages.values import SessionInfo, Status
from callboard.server import envelope, overview
from callboard.server.call import Admitted
from callboard.server.limits import MAX_PAGE, MAX_PAGE_BYTES, MAX_WAIT
from callboard.settings.settings import checked


async def carry_out(call: Admitted, request: requests.Request[Any]) -> Any:
    """Return the reply's `data`."""
    is_for_session = isinstance(request, requests.SessionRequest)
    result = await (_for_session if is_for_session else _for_host)(call, request)
    return http.Done() if request.result() is type(None) else result


async def _for_host(call: Admitted, request: Any) -> object:
    match request:
        case requests.Health():
            call.host.require_healthy()
        case requests.ListModels():
            return await call.harness.available_models()
        case requests.ListAgents():
            return await overview.agents(call)
        case requests.GetDefaultModel():
            return await overview.default_model(call, request.agent)
        case requests.GetStats():
            monitor = call.services.monitor
            return http.HostStats(
                **asdict(await call.harness.stats()),
                turns_total=monitor.turns_total,
                turns_failed=monitor.turns_failed,
                model_requests_failed=monitor.model_requests_failed,
                tool_calls_failed=monitor.tool_calls_failed,
                connections=call.services.connections.count,
                loop_lag=monitor.loop_lag,
            )
        case requests.RefreshAuth():
            await call.harness.refresh_auth()
        case requests.ShutDown():
            pass  # the gateway does that, once the reply is sent
        case requests.Watch():
            text = "This route only streams. Send the header Accept: text/event-stream"
            raise invalid_argument(text)
        case requests.ListSessions():
            return await _list_sessions(call, request)
        case requests.CountSessions():
            return await overview.counts(call.host, _scope(call, request.metadata))
        case requests.CreateSession():
            return await _create_session(call, request)
        case requests.DeleteSessions():
            metadata = checked_metadata(call.within_scope(request.metadata))
            return await call.host.delete_matching(metadata, request.cutoff(), call.may_delete)
        case requests.GetUsage():
            return await call.host.usage(UsageQuery.of(request, _scope(call, request.metadata)))
        case requests.GetDailyUsage():
            query = UsageQuery.of(request, _scope(call, request.metadata))
            return await call.host.daily_usage(query, request.key)
        case _:
            raise NotImplementedError(type(request).__name__)
    return None


async def _for_session(call: Admitted, request: Any) -> object:
    session_id, services = call.session_id, call.services
    assert session_id is not None
    match request:
        case requests.DeleteSession():
            await call.harness.delete_session(session_id)
        case requests.CloseSession():
            if not await call.host.find(session_id):
                await call.host.read(Page(session_id=session_id, limit=0))  # for the 404
            await call.host.close_session(session_id)
        case requests.ReadEvents(after=after):
            limit = _page(request.limit)
            page = Page(session_id=session_id, after=after, limit=limit, max_bytes=MAX_PAGE_BYTES)
            return [msgspec.Raw(call.encoded(event)) for event in await call.host.read(page)]
        case requests.ResumeSession(continue_turn=continue_turn, agent=agent):
            await call.require_change_of_agent(agent)
            session = await call.session(continue_turn=continue_turn, agent=agent)
            return await session.send(requests.GetStatus())
        case requests.GetOutcome():
            return await _outcome(call, request)
        case requests.ResolveApproval(tool_use_id=key):
            await services.approvals.resolve(handle(await call.session()), key, request)
        case requests.AnswerQuestion(question_id=key):
            await services.questions.answer(handle(await call.session()), key, request)
        case _:
            await _require_allowed(call, request)
            return await (await call.session()).send(request)
    return None


async def _require_allowed(call: Admitted, request: object) -> None:
    """What the host's own code may ask of a session, but a client may not."""
    match request:
        case requests.SetModel(model=name):
            await call.check_model(name)
        case requests.SetAgent(agent=name):
            await call.require_change_of_agent(name)
        case requests.RunCommand(text=text) if text.split(maxsplit=1)[0] == "/model":
            await call.check_model(text.strip().removeprefix("/model").strip() or None)
        case requests.ReadOutput() | requests.PreviewRewind() if call.is_tenant:
            config = await (await call.session()).config()
            # Its hooks are unknown if it is refused for anything but its model.
            is_unknown = config.refusal and not config.refusal.code.startswith("model.")
            if is_unknown or any(hook.after_tool for hook in config.hooks):
                text = "The host's hooks screen this session's output."
                raise CallboardError("auth.forbidden", text)


async def _list_sessions(call: Admitted, request: requests.ListSessions) -> list[SessionInfo]:
    metadata = _scope(call, request.metadata)
    _page(request.limit)
    if request.before is not None and not await call.may_see(request.before):
        raise not_found(request.before)
    return await call.host.sessions(evolve(Listing.of(request, metadata), max_bytes=MAX_PAGE_BYTES))


async def _create_session(call: Admitted, request: requests.CreateSession) -> Status:
    metadata, folder = call.within_scope(request.metadata), await call.folder(request.work_dir)
    call.require_agent(request.agent)
    await call.check_model(request.model)
    agent, defaults = request.agent or call.services.default_agent, call.host.defaults
    is_implied = request.model == defaults.model_name and not (
        agent and request.model == defaults.model
    )
    model = None if is_implied else request.model  # an agent may have another than the host's
    overrides = {**checked({"model": model}), "work_dir": folder}
    if call.is_tenant:
        overrides["for_tenant"] = True
    try:
        must_exist = folder if request.work_dir else None  # the default need not, until it is used
        config = await call.host.config(request.id, overrides, must_exist, agent)
        if request.worktree:
            await call.require_repository(folder)
            config = evolve(config, wants_worktree=True)
        session = await call.host.create(
            config, checked_metadata(metadata), exist_ok=False, history=request.history
        )
    except CallboardError as error:
        if not (request.id and error.code in ("session.exists", "session.locked")):
            raise
        if not request.exist_ok:
            raise already_exists(request.id) from None
        existing = await call.caller.admit("read", request.id)
        require_metadata(request.id, existing.metadata, metadata)
        session = await existing.session()
        if request.worktree:
            require_one(session.id, (await session.config()).settings.worktree)
    return await session.send(requests.GetStatus())


async def _outcome(call: Admitted, request: requests.GetOutcome) -> http.PromptOutcome | None:
    if not 0 <= request.wait <= MAX_WAIT:
        raise invalid_argument(f"wait must be from 0 to {MAX_WAIT} seconds.")
    session = await call.session()
    wait = None if await session.has_ended(request.prompt_id) else request.wait
    config = await session.config()
    is_found = config.is_carried and isinstance(call.host.store, IndexedStore)
    if wait and not (is_found or config.is_in_use):
        # No host takes this one up by itself, so to wait for its work is to ask for it.
        await call.host.resume(await call.host.config(session.id, {}), metadata=call.metadata)
    with call.services.connections.hold(), suppress(TimeoutError):
        async with asyncio.timeout(wait):
            return http.PromptOutcome.of(await session.outcome(request.prompt_id))
    return None


def _scope(call: Admitted, metadata: str) -> JsonObject:
    return call.within_scope(envelope.parse(metadata, "metadata"))


def _page(limit: int) -> int:
    if limit > MAX_PAGE:
        raise invalid_argument(f"limit must be at most {MAX_PAGE:,}. Ask for more pages.")
    return limit
