"""The flags that several commands share, with their help."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from callboard.messages.values import Permission

Home = Annotated[
    Path | None,
    Parameter(help="Where sessions and models.json live. By default, $CALLBOARD_HOME."),
]
Store = Annotated[
    str | None,
    Parameter(help="A postgresql:// URL, in place of files. By default, $CALLBOARD_STORE."),
]
AppName = Annotated[
    str | None,
    Parameter(
        help="Your own Harness, as module:attribute: one that has not started, or a function "
        "that returns one."
    ),
]
AgentName = Annotated[str | None, Parameter(help="One of the app's agents, for the session.")]
Json = Annotated[bool, Parameter(help="Print one JSON object a line.")]
Model = Annotated[
    str | None,
    Parameter(
        help="As provider/id, with any fallbacks after commas. By default $CALLBOARD_MODEL, the "
        "first configured model, or else the embedded one."
    ),
]
WorkDir = Annotated[
    Path | None, Parameter(help="The folder to work in. By default, the current one.")
]
WorktreeFlag = Annotated[
    bool, Parameter(help="Give a new session its own git worktree and branch of the work folder.")
]
SessionId = Annotated[
    str | None, Parameter(help="Go on with this session, or start one with this id.")
]
PermissionFlag = Annotated[
    Permission | None, Parameter(help="For tools that write or execute. By default, ask.")
]
ConfiguredModel = Annotated[
    str | None,
    Parameter(help="As provider/id. By default $CALLBOARD_MODEL, or the first configured."),
]
Sandbox = Annotated[
    bool,
    Parameter(help="Let commands write only to the work folder, with no network. Needs bwrap."),
]
SandboxNetwork = Annotated[bool, Parameter(help="As --sandbox, but with the network.")]
