"""The commands that start, find and stop a server. Their docstrings are the help text."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from attrs import asdict
from cyclopts import Parameter
from cyclopts.types import ExistingDirectory

from callboard import Harness, HostLimits, Limits, ask_user, coding_tools
from callboard.cli import serving
from callboard.cli.apps import check_flags, load_app
from callboard.cli.flags import (
    AppName,
    ConfiguredModel,
    Home,
    Json,
    Sandbox,
    SandboxNetwork,
    Store,
)
from callboard.cli.migrate import store_for
from callboard.cli.opening import (
    chosen_model,
    launcher_for,
)
from callboard.cli.rule_flags import NO_FLAGS, RuleFlags
from callboard.messages.values import Permission


def _given(**flags: object) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


@serving.owns_process
async def serve(
    *,
    host: str = "127.0.0.1",
    port: int = 7420,
    work_root: list[ExistingDirectory] | None = None,
    model: ConfiguredModel = None,
    permission: Permission | None = None,
    rules: RuleFlags = NO_FLAGS,
    sandbox: Sandbox = False,
    sandbox_network: SandboxNetwork = False,
    approval_timeout: float | None = None,
    question_timeout: float | None = None,
    idle_timeout: float | None = None,
    max_sessions: int | None = None,
    max_model_calls: int | None = None,
    allow_host: list[str] | None = None,
    allow_origin: list[str] | None = None,
    client_tools: bool = False,
    drain: float = 0,
    store: Store = None,
    lease: float | None = None,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
    no_link: bool = False,
    home: Home = None,
    app: AppName = None,
    agent: Annotated[
        str | None, Parameter(help="The app's agent for sessions that name none.")
    ] = None,
) -> None:
    """Serve sessions over HTTP, with a web console. After a restart, it carries on their work.

    Args:
        host: The address to listen on.
        port: If it is taken, the next free one serves. With 0, any.
        work_root: A folder that sessions may work in. Repeat it for more. By default, this one.
        permission: For tools that write or execute. It also narrows old sessions that did not
            choose their own. By default, ask.
        approval_timeout: Seconds after which an unanswered approval is refused.
        question_timeout: Seconds after which the agent goes on without an answer.
        idle_timeout: Seconds after which an idle session is unloaded. By default, 300.
        max_sessions: How many sessions may be loaded at once. By default, 100,000.
        max_model_calls: How many calls each provider gets at once. Tenants share them fairly.
            By default, 10,000.
        allow_host: Another name that the server is reached by, such as a proxy's.
        allow_origin: Another site whose pages may call the API.
        client_tools: Let a chat front end add tools that it runs itself.
        drain: Seconds that running turns get to finish at a shutdown.
        lease: With a store, seconds of silence after which other replicas take this one's sessions.
            By default, 10.
        log_level: With debug, each request is logged.
        no_link: Do not print the link. On a terminal, it holds the token.
    """
    check_flags(app, agent, home=home, store=store, lease=lease, model=model, **asdict(rules))
    check_flags(app, agent, permission=permission, sandbox=sandbox, sandbox_network=sandbox_network)
    check_flags(app, agent, approval_timeout=approval_timeout, question_timeout=question_timeout)
    check_flags(
        app,
        agent,
        idle_timeout=idle_timeout,
        max_sessions=max_sessions,
        max_model_calls=max_model_calls,
    )
    if app is None:
        most = _given(max_open_sessions=max_sessions, max_model_calls=max_model_calls)
        harness = Harness(
            home_dir=home,
            model=chosen_model(model),
            tools=[*coding_tools(), ask_user],
            permission=permission,
            rules=rules.rules(),
            launcher=launcher_for(sandbox, sandbox_network),
            store=store_for(store, adopt=True, **_given(lease=lease)),
            auto_name=True,
            host_limits=HostLimits(**most),
            limits=Limits(approval_timeout=approval_timeout, question_timeout=question_timeout),
            **_given(idle_timeout=idle_timeout),
        )
    else:
        harness = await load_app(app)
    await serving.serve(
        harness,
        log_level=log_level,
        show_link=not no_link,
        host=host,
        port=port,
        work_roots=work_root,
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        client_tools=client_tools,
        drain=drain,
        default_agent=agent,
    )


async def status(*, json: Json = False, home: Home = None) -> int:
    """Say whether a server is running, and where. Exits with 1 if none is."""
    return await serving.status(Harness(home_dir=home).home_dir, as_json=json)


async def kill(*, force: bool = False, home: Home = None) -> None:
    """Stop the server, and wait until it has gone. Queued prompts are kept.

    Args:
        force: Send SIGKILL, for a server that does not answer.
    """
    await serving.kill(Harness(home_dir=home).home_dir, force=force)
