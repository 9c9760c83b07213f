"""All the parts of a server, and how a host replaces some."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import fields_dict, frozen

from callboard.messages.checks import StrPath
from callboard.messages.errors import invalid_argument
from callboard.server.answers import Approvals, Questions
from callboard.server.front_ends.gateway import FrontEndGateway
from callboard.server.limits import ServerLimits
from callboard.server.monitor import Monitor
from callboard.server.parts import Parts
from callboard.server.rest import RestGateway
from callboard.server.streams import Broadcaster, Connections, Events, SessionStreams
from callboard.server.websocket import WebSocketGateway
from callboard.settings.folders import existing_folder


@frozen(kw_only=True)
class Services(Parts):
    """A server's parts, as `server.services`. `start_server(services=...)` replaces any by name."""

    rest: RestGateway
    websocket: WebSocketGateway
    front_ends: FrontEndGateway


def assemble(
    given: Mapping[str, Any], work_roots: Sequence[StrPath] | None, limits: ServerLimits | None
) -> Services:
    """`given` has the harness, the auth and any replacements. This blocks."""
    if unknown := given.keys() - fields_dict(Services).keys():
        names = ", ".join(fields_dict(Services))
        raise invalid_argument(f"There is no service {min(unknown)!r}. The services are: {names}.")
    if isinstance(work_roots, str):
        raise invalid_argument("work_roots must be a list of paths, not one string.")
    harness, limits = given["harness"], given.get("limits") or limits or ServerLimits()
    log = given.get("log") or logging.getLogger("callboard.server")
    connections = given.get("connections") or Connections(limits)
    roots = tuple(map(existing_folder, ["."] if work_roots is None else work_roots))
    defaults: dict[str, Any] = {
        "rest": RestGateway(),
        "websocket": WebSocketGateway(),
        "front_ends": FrontEndGateway(),
        "connections": connections,
        "subscribers": SessionStreams(harness),
        "events": Events(),
        "broadcaster": Broadcaster(harness),
        "approvals": Approvals(log),
        "questions": Questions(log),
        "shutdown": None,
        "default_agent": None,
        "client_tools": False,
        "monitor": Monitor(harness, connections),
        "limits": limits,
        "work_roots": roots,
        "tenants_dir": harness.home_dir / "tenants"
        if work_roots is None
        else next(iter(roots), None),
    }
    return Services(**{**defaults, **given, "log": log})
