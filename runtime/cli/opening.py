"""Opens the Harness and the session that the terminal commands work with."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from pathlib import Path

from attrs import asdict, evolve, frozen

from callboard import CallboardError, Harness, Overrides, Rules, Session, SessionInfo, coding_tools
from callboard.actors.ports import LogStore
from callboard.api.harness import host_of
from callboard.api.session import opened
from callboard.cli.apps import load_app
from callboard.cli.budgets import BudgetFlags
from callboard.cli.listings import how_to_configure
from callboard.cli.migrate import STORE_VARIABLE, store_for
from callboard.cli.rule_flags import for_stored
from callboard.cli.screen import Screen
from callboard.messages.errors import how_to_install, invalid_argument, suppress_codes
from callboard.messages.events import SessionCreated
from callboard.messages.values import Permission
from callboard.process.environment import NON_INTERACTIVE
from callboard.providers.config.credentials import VARIABLE
from callboard.providers.config.endpoints import Config
from callboard.providers.local import embedded
from callboard.sandbox import Bubblewrap, Launcher
from callboard.settings.folders import existing_folder
from callboard.settings.models import members
from callboard.settings.policies import READ_ONLY_ALLOW
from callboard.storage.folds import session_state_of

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PROVIDERS = """ANTHROPIC AZURE_OPENAI CEREBRAS CO DEEPSEEK GEMINI GOOGLE GROQ MISTRAL OPENAI
OPENROUTER PYDANTIC_AI_GATEWAY XAI"""
_TOKENS = (
    *("ANTHROPIC_AUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    *("ANTHROPIC_CUSTOM_HEADERS", "OPENAI_CUSTOM_HEADERS"),
)
_PROVIDER_KEYS = (*_TOKENS, *(f"{name}_API_KEY" for name in _PROVIDERS.split()))


def chosen_model(flag: str | None) -> str | None:
    return flag or os.environ.get("CALLBOARD_MODEL") or None


def launcher_for(sandbox: bool, network: bool) -> Bubblewrap | None:
    return Bubblewrap(network=network) if sandbox or network else None


@frozen(kw_only=True)
class Wanted:
    """The session that the flags of `run` or `chat` ask for."""

    id: str | None = None
    model: str | None = None
    work_dir: Path | None = None
    worktree: bool = False
    permission: Permission | None = None
    rules: Rules | None = None
    app: str | None = None
    agent: str | None = None
    instructions: str | None = None
    budgets: BudgetFlags = BudgetFlags()
    may_share: bool = False  # with another process that has it loaded


async def open_harness(
    app: str | None,
    home: Path | None,
    launcher: Launcher | None,
    *,
    auto_name: bool = False,
    store: LogStore | None = None,
) -> Harness:
    """It takes up no other session, and what it leaves goes on only when somebody asks."""
    if app is None:
        harness = Harness(
            home_dir=home, tools=coding_tools(), launcher=launcher, auto_name=auto_name, store=store
        )
    else:
        harness = await load_app(app)
    host_of(harness).recovery_mode = "off"
    return harness


async def serve_editor(
    home: Path | None,
    launcher: Launcher | None,
    model: str | None,
    permission: Permission | None,
    rules: Rules | None,
) -> None:
    try:
        from callboard.acp.stdio import serve
    except ModuleNotFoundError as error:
        text = f"callboard acp needs {error.name}. {how_to_install('acp')}"
        raise CallboardError("acp.extra_missing", text) from None

    async def configure(session_id: str, metadata: object) -> Overrides:
        await _share_environment(harness)
        return {"permission": permission, "rules": rules}

    harness = Harness(
        home_dir=home,
        model=chosen_model(model),
        tools=coding_tools(),
        launcher=launcher,
        configure=configure,
        recovery="off",
    )
    cancel_on_signals()
    async with harness:
        await serve(harness)


def cancel_on_signals() -> None:
    """Cancel the current task when the process is told to stop, so that it can close."""
    task = asyncio.current_task()
    assert task
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


async def latest_session(harness: Harness, work_dir: Path | None) -> str:
    """The id of the session that the user last worked in, in this folder."""
    folder = str(existing_folder(work_dir or Path()))
    everywhere = await harness.list_sessions(limit=sys.maxsize, children=False)
    here = [info for info in everywhere if await _is_of(harness, info, folder)]
    if not here:
        text = f"There is no session to continue in {folder}. See: callboard sessions"
        raise CallboardError("session.not_found", text)
    # An editor starts a session whenever its panel opens, and may never prompt it.
    return max(here, key=lambda info: (bool(info.preview), info.updated_at)).id


async def _is_of(harness: Harness, info: SessionInfo, folder: str) -> bool:
    """Whether it works in this folder, or in a worktree that was made from it."""
    if info.work_dir == folder or "worktrees" not in Path(info.work_dir).parts:
        return info.work_dir == folder
    first = await harness.read_history(info.id, limit=1)
    made = (event.payload.worktree for event in first if event.type == "session.created")
    return any(worktree and worktree.origin == folder for worktree in made)


async def last_seq(harness: Harness, session_id: str | None) -> int | None:
    """Where the session's log ends, if it has one."""
    seq = None
    if session_id and await _exists(harness, session_id):
        while page := await harness.read_history(session_id, after=seq or 0, limit=5_000):
            seq = page[-1].seq
    return seq


async def open_session(harness: Harness, screen: Screen, wanted: Wanted) -> Session:
    """Check what can be checked first, so that a mistake leaves no empty session behind."""
    host, model = host_of(harness), wanted.model
    config = await host.config(wanted.id, {}, agent=wanted.agent)
    is_new = wanted.id is None or not await _exists(harness, wanted.id)
    if is_new and wanted.work_dir:
        existing_folder(wanted.work_dir)
    if not wanted.app:
        await _share_environment(harness)
    if wanted.id and wanted.rules and not is_new:
        logged = (await session_state_of(host.store, wanted.id)).settings
        wanted = evolve(wanted, rules=for_stored(wanted.rules, logged))
    present = config.settings
    turn_budget, session_budget = present.turn_budget, present.session_budget
    if wanted.id and not is_new and wanted.may_share:
        logged = (await session_state_of(host.store, wanted.id)).settings
        if await config.host.is_elsewhere(wanted.id):
            return await _join(harness, screen, wanted, logged)
        turn_budget = logged.turn_budget or turn_budget
        session_budget = logged.session_budget or session_budget
    budgets = wanted.budgets.changes(turn_budget, session_budget)
    if (steps := wanted.budgets.max_steps or 0) >= present.limits.max_steps:
        budgets["limits"] = evolve(present.limits, max_steps=steps)
    if model or (is_new and not wanted.app):
        try:
            chosen = chosen_model(model)
            names = [*map(str, members(chosen))] if chosen else [None]
            model = ",".join([str((await host.catalog.resolve(name)).info) for name in names])
        except CallboardError as error:
            if error.code != "model.not_configured":
                raise
            model = await _start_embedded(harness, screen)
    session = await harness.create_session(
        id=wanted.id,
        exist_ok=True,
        agent=wanted.agent if is_new else None,  # an old one may be another process's
        work_dir=wanted.work_dir,
        worktree=wanted.worktree,
        model=model,
        permission=wanted.permission,
        rules=wanted.rules,
        instructions=wanted.instructions,
        **budgets,
    )
    await _require_runnable(session)
    if wanted.agent and (await session.status()).agent != wanted.agent:
        await session.set_agent(wanted.agent)
    status = await session.status()
    facts = f"{'new session' if is_new else 'session'} {session.id}", status.agent, status.model
    screen.note(" · ".join(filter(None, facts)))
    if status.worktree:
        screen.note(f"worktree {status.worktree.folder} · branch {status.worktree.branch}")
    return session


async def _join(
    harness: Harness, screen: Screen, wanted: Wanted, logged: SessionCreated
) -> Session:
    """The process that has the session runs it, so no flag may differ from what that has."""
    assert wanted.id
    given = asdict(wanted, recurse=False)
    for name in ("id", "app", "budgets", "may_share", "rules"):
        del given[name]
    given["work_dir"] = wanted.work_dir and str(existing_folder(wanted.work_dir))
    if logged.worktree:
        del given["worktree"]
        if given["work_dir"] == logged.worktree.origin:
            del given["work_dir"]
    given["model"] = wanted.model and ",".join(map(str, members(wanted.model)))
    differing = [k for k, value in given.items() if value and value != getattr(logged, k, None)]
    if wanted.rules:
        theirs = logged.chosen.get("rules", {})
        differing += (k for k, v in asdict(wanted.rules).items() if {*v} != {*theirs.get(k, ())})
    if wanted.permission == "read_only" and "permission" not in differing:
        opened_by = {*logged.chosen.get(READ_ONLY_ALLOW, ())}
        if opened_by != {*(wanted.rules or Rules()).allow}:  # alone, it would lock all again
            differing.append("permission")
    for name, value in asdict(wanted.budgets).items():
        if BudgetFlags(**{name: value}).changes(logged.turn_budget, logged.session_budget):
            differing.append(name)
    if not wanted.app and isinstance(host_of(harness).defaults.launcher, Bubblewrap):
        differing.append("sandbox")
    if differing:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in differing)
        raise invalid_argument(
            f"Another process, such as a server, has session {wanted.id} open, and runs it with "
            f"its own settings. Leave out {flags}, or close the session there first."
        )
    session = await harness.resume_session(wanted.id)
    status = await session.status()
    facts = f"session {session.id}", status.agent, status.model, "run by another process"
    screen.note(" · ".join(filter(None, facts)))
    return session


async def store_of_run(
    url: str | None, home: Path | None, session_id: str | None
) -> LogStore | None:
    """$CALLBOARD_STORE counts only for a session that is there, and not in the home folder."""
    if url:
        return store_for(url)
    if not (session_id and os.environ.get(STORE_VARIABLE)):
        return None
    async with Harness(home_dir=home, recovery="off") as files:
        if await _exists(files, session_id):
            return None
    async with Harness(home_dir=home, store=store_for(None), recovery="off") as database:
        return store_for(None) if await _exists(database, session_id) else None


async def _require_runnable(session: Session) -> None:
    await opened(session).require_ours()
    refusal = (await opened(session).config()).refusal
    if refusal and refusal.code == "session.quarantined":
        text = f"{refusal.message}\nTo release it: callboard release {session.id}"
        raise CallboardError(refusal.code, text)
    if refusal and not refusal.code.startswith("model."):  # a chat can choose another model
        raise refusal


def go_on_with(command: str, app: str | None, session_id: str) -> str:
    return f"Go on with: callboard {command} {f'--app {app} ' if app else ''}--session {session_id}"


async def _start_embedded(harness: Harness, screen: Screen) -> str:
    name = f"{embedded.PROVIDER}/default"
    screen.note("No model is configured, so the embedded one will run on this machine.")
    try:
        await host_of(harness).catalog.resolve(name)
    except CallboardError as error:
        advice = f"Or configure a model. {how_to_configure(harness.home_dir)}"
        raise CallboardError(error.code, f"{error.message}\n{advice}") from error
    return name


async def _exists(harness: Harness, session_id: str) -> bool:
    with suppress_codes("session.not_found"):
        return bool(await harness.read_history(session_id, limit=1))
    return False


async def _share_environment(harness: Harness) -> None:
    """It is the Harness's and not the session's own, so that `serve` can go on with the session."""
    host = host_of(harness)
    host.defaults = evolve(host.defaults, env=_user_environment(await host.catalog.config()))


def _user_environment(config: Config) -> dict[str, str]:
    """The user's own, less provider keys and what would make a command wait for a terminal."""
    written = [login.key or "" for login in config.logins.values()]
    for provider in config.providers.values():
        written += [provider.api_key or "", *provider.headers.values()]
        for model in (*provider.models, *provider.model_overrides.values()):
            written += model.headers.values()
    named = {name for text in written for found in VARIABLE.findall(text.strip()) for name in found}
    hidden = {*named, *NON_INTERACTIVE, *_PROVIDER_KEYS, "CALLBOARD_TOKEN", "CALLBOARD_STORE"}
    return {k: v for k, v in os.environ.items() if k not in hidden}
