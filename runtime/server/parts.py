"""The parts of a server that its requests use, in a plain container."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from attrs import frozen

from callboard.api.harness import Harness, host_of
from callboard.host.port import HostPort
from callboard.messages import http
from callboard.messages.errors import CallboardError, harness_closed
from callboard.server import envelope
from callboard.server.access import Authorize
from callboard.server.answers import Approvals, Questions
from callboard.server.limits import ServerLimits
from callboard.server.monitor import Monitor
from callboard.server.streams import Broadcaster, Connections, Events, SessionStreams


class Shutdown(Protocol):
    async def request_shutdown(self, reason: str, /) -> None:
        """Begin to stop. It must not wait for the end, since a request may be its caller."""


@frozen(kw_only=True)
class Parts:
    """The services that a request can use. `Services` adds the gateways that call it."""

    harness: Harness
    log: logging.Logger
    auth: Authorize
    connections: Connections
    subscribers: SessionStreams
    events: Events
    broadcaster: Broadcaster
    approvals: Approvals
    questions: Questions
    shutdown: Shutdown | None  # None in a bare app
    monitor: Monitor
    limits: ServerLimits
    work_roots: Sequence[Path]
    tenants_dir: Path | None  # it has a folder for each Grant with metadata and no roots
    default_agent: str | None  # for a new session whose client names none
    client_tools: bool  # whether a chat client may add tools that it runs itself

    @property
    def host(self) -> HostPort:
        """The way to the Harness's sessions."""
        return host_of(self.harness)

    def failure(self, error: Exception) -> http.Failure:
        """What to tell a client of this error. An unexpected one is logged."""
        if getattr(error, "code", None) == "session.closed" and self.host.is_closed:
            error = harness_closed()  # so that the client comes back after the restart
        if getattr(error, "code", None) == "agent.not_found":  # its text names all the others
            text = "This host has no such agent. GET agents lists those that you may choose."
            error = CallboardError("agent.not_found", text)
        failure = envelope.failure(error)
        if failure.code == 500 and not isinstance(error, CallboardError):
            self.log.error("A request failed", exc_info=error)
        return failure
