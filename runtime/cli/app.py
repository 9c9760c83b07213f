"""The entry point, and the commands that run an agent here. Their docstrings are the help text."""

from __future__ import annotations

import asyncio
import io
import logging
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

from attrs import asdict
from cyclopts import App, CycloptsError, Parameter
from cyclopts.types import ExistingFile

from callboard import CallboardError
from callboard.cli import server_commands, store_commands
from callboard.cli.apps import check_flags
from callboard.cli.arguments import exact_text, read_prompt, without_misplaced_secrets
from callboard.cli.budgets import BudgetFlags
from callboard.cli.flags import (
    AgentName,
    AppName,
    ConfiguredModel,
    Home,
    Json,
    Model,
    PermissionFlag,
    Sandbox,
    SandboxNetwork,
    SessionId,
    WorkDir,
    WorktreeFlag,
)
from callboard.cli.opening import (
    Wanted,
    cancel_on_signals,
    last_seq,
    latest_session,
    launcher_for,
    open_harness,
    open_session,
    serve_editor,
    store_of_run,
)
from callboard.cli.output_schema import read_schema
from callboard.cli.rule_flags import NO_FLAGS, RuleFlags
from callboard.cli.run import run_task
from callboard.cli.screen import Screen, discard_stdout
from callboard.messages.errors import invalid_argument

_NO_BUDGETS = BudgetFlags()
_BAD_USAGE = ("argument.invalid", "prompt.text_required", "store.invalid_url")

app = App(
    name="callboard",
    help="Run LLM agent sessions that can be interrupted and resumed.",
    version=lambda: version("callboard"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


@app.command
def chat(
    *,
    model: Model = None,
    work_dir: WorkDir = None,
    worktree: WorktreeFlag = False,
    session: SessionId = None,
    continue_: Annotated[bool, Parameter(name=("--continue", "-c"))] = False,
    permission: PermissionFlag = None,
    rules: RuleFlags = NO_FLAGS,
    sandbox: Sandbox = False,
    sandbox_network: SandboxNetwork = False,
    home: Home = None,
    app: AppName = None,
    agent: AgentName = None,
) -> None:
    """Talk with an agent that has the coding tools, or with your own.

    Args:
        continue_: Go on with the session that was last used in the work folder.
    """
    check_flags(
        app,
        agent,
        **asdict(rules),
        permission=permission,
        sandbox=sandbox,
        sandbox_network=sandbox_network,
        home=home,
    )
    if session and continue_:
        raise invalid_argument("Give either --session or --continue, not both.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise invalid_argument(
            "callboard chat needs a terminal that can move its cursor. "
            'Without one, use: callboard run "…"'
        )
    from callboard.cli.chat import run_chat  # only this command pays for the import

    async def main() -> None:
        cancel_on_signals()
        launcher = launcher_for(sandbox, sandbox_network)
        async with await open_harness(app, home, launcher, auto_name=True) as harness:
            chosen = await latest_session(harness, work_dir) if continue_ else session
            wanted = Wanted(
                id=chosen,
                model=model,
                work_dir=work_dir,
                worktree=worktree,
                permission=permission,
                rules=rules.rules(),
                app=app,
                agent=agent,
            )
            opened = await open_session(harness, Screen(), wanted)
            await run_chat(harness, opened, keep_unused=chosen is not None, app=app)

    asyncio.run(main())


@app.command
def run(
    prompt: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    model: Model = None,
    work_dir: WorkDir = None,
    worktree: WorktreeFlag = False,
    session: SessionId = None,
    permission: PermissionFlag = None,
    rules: RuleFlags = NO_FLAGS,
    sandbox: Sandbox = False,
    sandbox_network: SandboxNetwork = False,
    image: list[ExistingFile] | None = None,
    file: list[ExistingFile] | None = None,
    output_schema: Path | None = None,
    instructions: str | None = None,
    budgets: BudgetFlags = _NO_BUDGETS,
    json: Json = False,
    store: Annotated[str | None, Parameter(help="A postgresql:// URL, in place of files.")] = None,
    home: Home = None,
    app: AppName = None,
    agent: AgentName = None,
) -> int:
    """Run one task with the coding tools or your own agent, and stream the answer.

    Args:
        prompt: The task, or - to read it from standard input.
        image: A picture to send with the prompt. Repeat the flag for more.
        file: A PDF or a text file to send with the prompt. Repeat the flag for more.
        output_schema: A file with a JSON Schema. Only the answer, as JSON, goes to standard output.
        instructions: The session's system prompt, in place of the one that it has.
    """
    budgets.check()
    check_flags(
        app,
        agent,
        store=store,
        **asdict(rules),
        permission=permission,
        sandbox=sandbox,
        sandbox_network=sandbox_network,
        home=home,
    )
    wanted = Wanted(
        id=session,
        model=model,
        work_dir=work_dir,
        worktree=worktree,
        permission=permission,
        rules=rules.rules(),
        app=app,
        agent=agent,
        instructions=instructions and exact_text(instructions, "--instructions"),
        budgets=budgets,
        may_share=True,
    )
    prompt = read_prompt(prompt)
    schema = read_schema(output_schema) if output_schema else None
    screen = Screen(as_json=json, is_typed=schema is not None)

    async def main() -> int:
        launcher = launcher_for(sandbox, sandbox_network)
        database = None if app else await store_of_run(store, home, session)
        async with await open_harness(app, home, launcher, store=database) as harness:
            opening = partial(open_session, harness, screen, wanted)
            after = await last_seq(harness, session)
            return await run_task(
                prompt, opening, screen, image or (), after, app, file or (), schema
            )

    return asyncio.run(main())  # only now: a loop would put off Ctrl-C during the read above


@app.command
def acp(
    *,
    model: ConfiguredModel = None,
    permission: PermissionFlag = None,
    rules: RuleFlags = NO_FLAGS,
    sandbox: Sandbox = False,
    sandbox_network: SandboxNetwork = False,
    home: Home = None,
) -> None:
    """Be an editor's agent, by the Agent Client Protocol on standard input and output."""
    asyncio.run(
        serve_editor(home, launcher_for(sandbox, sandbox_network), model, permission, rules.rules())
    )


app.command(server_commands.serve)
app.command(server_commands.status)
app.command(server_commands.kill)
app.command(store_commands.sessions)
app.command(store_commands.release)
app.command(store_commands.show)
app.command(store_commands.export)
app.command(store_commands.migrate)
app.command(store_commands.models)
app.command(
    "callboard.cli.mcp:command", name="mcp", help="List the MCP servers, and sign in to them."
)

# By name, so that only these commands pay for their imports.
app.command(
    "callboard.cli.replay:replay",
    name="replay",
    help="Run stored logs against today's code, and report where it decides otherwise.",
)
app.command(
    "callboard.cli.bench:bench",
    name="bench",
    help="Put a host under load, and report its latency, CPU and memory.",
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in any locale
    try:
        arguments = without_misplaced_secrets(app, sys.argv[1:] if arguments is None else arguments)
        sys.exit(app(arguments, exit_on_error=False) or 0)
    except CycloptsError:
        sys.exit(2)
    except CallboardError as error:
        Screen().error(error)
        sys.exit(2 if error.code in _BAD_USAGE else 1)
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)
    except BrokenPipeError:
        discard_stdout()
        sys.exit(1)
