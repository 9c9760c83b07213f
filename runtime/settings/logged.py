"""What a session's log holds of its settings: how they are written there, and read back.

A setting that the log can hold comes back from it. Of one that it cannot, it holds a guard. A load
that is not given that setting again lacks it, and the session does no work until it is.

A session that has an agent takes from the log only what it chose for itself. The log also shows
what it had from its agent, so that a change can be seen. Below, `host` is that agent's settings.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any

from attrs import asdict, evolve, fields_dict

from callboard.actors.state.session_state import DAMAGED, TENANT
from callboard.mcp import grants
from callboard.messages import codec, events
from callboard.messages.errors import CallboardError
from callboard.messages.events import Payload
from callboard.messages.json_safe import JsonObject, plain
from callboard.messages.values import Limits, ModelSettings, Permission
from callboard.process.launchers import Missing, confines
from callboard.providers.config.credentials import KEY_HEADERS
from callboard.rules.rule import Rules
from callboard.settings.policies import READ_ONLY_ALLOW
from callboard.settings.settings import Logged, Settings, logged_as, narrowest, same

_CHOICES, _GUARDED = logged_as(Logged.CHOICE), logged_as(Logged.GUARD)
_WHOLLY = ("work_dir", "worktree", "for_tenant", *logged_as(Logged.FIELD), *_CHOICES)
# A session takes these from its agent, unless they are its own.
_FOLLOWED = ("instructions", "tools", "model", "mcp_servers")
_HOOKS = ("supplied_hooks", "hooks")
_RESTRICTING = ("tools", "mcp_servers", "permission")  # `configure` may narrow an agent with these
NAMED = {*_WHOLLY, "model", "tools", "api_keys"}  # the log has at least their names


def unlogged(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides that a load cannot get back from the log."""
    logged = (*_WHOLLY, "model") if isinstance(overrides.get("model"), str) else _WHOLLY
    return {name: value for name, value in overrides.items() if name not in logged}


def is_own(name: str, settings: Settings, host: Settings) -> bool:
    """Whether the session has this setting from somewhere other than the Harness."""
    mine, hosts = getattr(settings, name), getattr(host, name)
    if name in settings.lacks:
        return True
    if name == "tools":
        return not mine.items() <= hosts.items()
    if name == "headers":  # `own_keys` stands for those that hold a key
        return mine != hosts and any({*map(str.lower, h)} - KEY_HEADERS for h in mine.values())
    if name == "model" and isinstance(mine, str | None):
        return False
    return not (same(mine, hosts) or isinstance(mine, Missing))


def creation(settings: Settings, host: Settings, given: Mapping[str, Any]) -> events.SessionCreated:
    """The Harness's budgets are left out, so that raising them raises every session's."""
    budgets = {name: given.get(name) for name in ("turn_budget", "session_budget")}
    return events.SessionCreated(
        format=codec.FORMAT,
        model=settings.model_name,
        own_model=is_own("model", settings, host),
        agent=settings.agent,
        worktree=settings.worktree,
        **{**_fields(settings, host, chosen_after({}, given), given), **budgets},
    )


def configured(
    logged: events.SessionCreated, settings: Settings, host: Settings, given: Mapping[str, Any]
) -> list[Payload]:
    """The event that logs these overrides, if any. What the Harness narrows is not logged."""
    before = logged.configured()
    now = _fields(settings, host, chosen_after(logged.chosen, given), {*logged.own, *given})
    lasting = {*given, "own_keys", "guards", "chosen"}
    if settings.agent:
        lasting |= {"own"} | {"instructions", "tools", "permission"} - {*logged.own, *logged.chosen}
    after = evolve(before, **{k: v for k, v in now.items() if k in lasting})
    if {*after.guards} == {*before.guards}:
        after = evolve(after, guards=before.guards)
    return [evolve(after, own=now["own"])] if after != before else []


def switched(logged: events.SessionCreated, settings: Settings, host: Settings) -> list[Payload]:
    """The event that logs the model, if it is not the one in the log."""
    model, own_model = settings.model_name, is_own("model", settings, host)
    if model and (model, own_model) != (logged.model, logged.own_model):
        return [events.SessionModel(model=model, own_model=own_model)]
    return []


def agree(
    logged: events.SessionCreated, settings: Settings, host: Settings, given: Mapping[str, Any]
) -> bool:
    """Whether the log already says what these overrides do, as far as it can hold them."""
    said = {"model": logged.model, **asdict(logged.configured(), recurse=False)}
    wanted = {"model": settings.model_name, **_fields(settings, host, {}, ())}
    chosen = chosen_after(logged.chosen, given)
    return (
        all(wanted[name] == said[name] for name in wanted.keys() & given.keys())
        and wanted["own_keys"] == logged.own_keys
        and {**chosen, "permission": None} == {**logged.chosen, "permission": None}
    )


def restored(
    logged: events.SessionCreated,
    host: Settings,
    supplied: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> Settings:
    """The settings of a load, but for its overrides. `supplied` is what `configure` gave."""
    base = evolve(host, **{**supplied, **_restored_choices(logged.chosen)})
    awaited = [n for n in _GUARDED if f"override:{n}" in logged.guards and n not in overrides]
    absent = (n for n in _GUARDED if n not in {*supplied, *overrides, *awaited})
    lacks = [*awaited, *(name for name in absent if f"own:{name}" in logged.guards)]
    lacks += (n for n in _HOOKS if n in logged.guards and n not in {*supplied, *overrides})
    launcher = base.launcher
    if "launcher" in logged.guards and "launcher" not in supplied and not confines(launcher):
        launcher = Missing()
    was_supplied = supplied_names(logged.guards, supplied)
    unsupplied = {*was_supplied} - {*supplied}
    followed = {*_FOLLOWED} - {*logged.own, *unsupplied} if logged.agent else set()
    has_model = "model" in followed or logged.model in (None, base.model_name)
    is_supplied = "model" in supplied and has_model
    if logged.own_model and not ("model" in overrides or is_supplied):
        lacks.append("model")
    from_log: dict[str, Any] = {
        "instructions": logged.instructions,
        "tools": {name: base.tools[name] for name in logged.tools if name in base.tools},
        "mcp_servers": grants.reloaded(logged.guards, base.mcp_servers),
    }
    settings = evolve(
        base,
        **{name: value for name, value in from_log.items() if name not in followed},
        work_dir=Path(logged.work_dir),
        worktree=logged.worktree,
        model=base.model if has_model and "model" not in lacks else logged.model,
        launcher=launcher,
        turn_budget=logged.turn_budget or base.turn_budget,
        session_budget=logged.session_budget or base.session_budget,
        api_keys={  # "" bars the host's
            **({} if logged.own_keys or "api_keys" in supplied else host.api_keys),
            **dict.fromkeys(logged.own_keys, ""),
            **supplied.get("api_keys", {}),
        },
        permission=_permission(logged, host, supplied),
        was_supplied=was_supplied,
        for_tenant=TENANT in logged.guards,
        client_tools=logged.chosen.get("client_tools", ()),
        lacks=tuple(lacks),
        overriding=(*awaited, *overriding(supplied, overrides)),
    )
    if "mcp_servers" in followed:
        servers = grants.followed(logged.guards, host.mcp_servers, supplied.get("mcp_servers", {}))
        settings = evolve(settings, mcp_servers=servers)
    if DAMAGED in logged.guards and "permission" not in overrides:
        return evolve(settings, permission="read_only", is_damaged=True)
    return settings


def _permission(
    logged: events.SessionCreated, host: Settings, supplied: Mapping[str, Any]
) -> Permission:
    """Only an agent's session can become wider by a load, when its definition does."""
    is_chosen = "permission" in logged.chosen
    widest: Permission = supplied.get("permission", "allow" if is_chosen else host.permission)
    is_unsupplied = "supplied:permission" in logged.guards and "permission" not in supplied
    if logged.agent and not (is_chosen or is_unsupplied):
        return narrowest(widest, logged.max_permission)
    return narrowest(
        logged.permission, widest, logged.max_permission if logged.bound_by else "allow"
    )


def supplied_names(guards: Container[str], supplied: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(n for n in _RESTRICTING if n in supplied or f"supplied:{n}" in guards)


def overriding(supplied: Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[str, ...]:
    """The overrides that `configure` cannot give back, since it gives something else."""
    both = (name for name in _GUARDED if name in supplied and name in overrides)
    return tuple(name for name in both if not same(supplied[name], overrides[name]))


def incomplete(session_id: str, settings: Settings) -> CallboardError | None:
    if not settings.lacks:
        return None
    shown = {"model": f"model ({settings.model_name})", "supplied_hooks": "hooks"}
    names = dict.fromkeys(shown.get(name, name) for name in settings.lacks)
    advice = "Pass that to resume_session again"
    if "supplied_hooks" in settings.lacks:
        advice = "Supply that from `configure` again"
    elif not (settings.overriding or "hooks" in settings.lacks):
        advice += ", or supply it from `configure`"
    return CallboardError(
        "session.incomplete",
        f"Session {session_id} was given its own {' and '.join(names)}, which a log cannot hold. "
        f"{advice}.",
    )


def _fields(
    settings: Settings, host: Settings, chosen: JsonObject, own: Collection[str]
) -> dict[str, Any]:
    def keys(each: Settings, provider: str) -> object:
        return each.api_keys.get(provider), each.headers.get(provider)

    return {
        "work_dir": str(settings.work_dir),
        "instructions": settings.instructions,
        "permission": settings.permission,
        "tools": tuple(settings.tools),
        "own_keys": tuple(p for p in settings.own_keys if keys(settings, p) != keys(host, p)),
        "own": tuple(name for name in _FOLLOWED if name in own),
        "guards": _guards(
            settings, host, follows_servers="mcp_servers" not in (*own, *settings.was_supplied)
        ),
        "chosen": chosen,
        "turn_budget": settings.turn_budget,
        "session_budget": settings.session_budget,
    }


def _guards(settings: Settings, host: Settings, *, follows_servers: bool) -> tuple[str, ...]:
    applies = {
        **{name: bool(getattr(settings, name)) or name in settings.lacks for name in _HOOKS},
        **{f"supplied:{name}": bool(settings.agent) for name in settings.was_supplied},
        "launcher": confines(settings.launcher),
        **{f"own:{name}": is_own(name, settings, host) for name in _GUARDED},
        **{f"override:{name}": True for name in settings.overriding},
        TENANT: settings.for_tenant,
        DAMAGED: settings.is_damaged,
    }
    agents = host.mcp_servers if settings.agent and follows_servers else {}
    servers = {name: s for name, s in settings.mcp_servers.items() if s != agents.get(name)}
    return (
        *(guard for guard, holds in applies.items() if holds),
        *grants.guards(servers),
        *settings.hook_guards,
    )


def chosen_after(before: JsonObject, given: Mapping[str, Any]) -> JsonObject:
    """What the log holds of a session's choices, once it has been given these overrides."""
    chosen = {name: given[name] for name in _CHOICES if given.get(name) is not None}
    if limits := chosen.get("limits"):
        chosen["limits"] = plain(dict(sorted(asdict(limits).items() - asdict(Limits()).items())))
    if given_settings := chosen.get("model_settings"):
        chosen["model_settings"] = asdict(given_settings)
    before = dict(before)
    if chosen.keys() & {"rules", "permission"}:
        before.pop(READ_ONLY_ALLOW, None)
    if (rules := chosen.pop("rules", None)) is not None:
        before.pop("rules", None)
    if rules:
        chosen["rules"] = {kind: list(each) for kind, each in asdict(rules).items()}
        if rules.allow and chosen.get("permission") == "read_only":
            chosen[READ_ONLY_ALLOW] = list(rules.allow)
    return {**before, **chosen}


def _restored_choices(chosen: JsonObject) -> dict[str, Any]:
    found = {name: chosen[name] for name in _CHOICES if name in chosen}
    if "rules" in found:
        found["rules"] = Rules(**found["rules"])
    if "limits" in found:  # an infinite one is logged as text
        known = (item for item in found["limits"].items() if item[0] in fields_dict(Limits))
        limits: dict[str, Any] = {k: float(v) if isinstance(v, str) else v for k, v in known}
        found["limits"] = Limits(**limits)
    if logged := found.get("model_settings"):
        names = logged.keys() & fields_dict(ModelSettings)
        found["model_settings"] = ModelSettings(**{name: logged[name] for name in names})
    return found
