"""Who may do what: the question put to the host, and its answer."""

from __future__ import annotations

import hmac
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from attrs import field, frozen
from attrs.validators import instance_of, not_

from callboard.messages.checks import StrPath
from callboard.messages.errors import CallboardError
from callboard.messages.json_safe import JsonObject
from callboard.messages.requests import Action


@frozen(kw_only=True)
class Access:
    """One request, subscription or WebSocket command.

    `metadata` is the session's, or for `create` what the client asks for. It is empty if there is
    no such session. `headers` has lower-case names, and `scope` is the ASGI scope.
    """

    action: Action
    session_id: str | None = None
    metadata: JsonObject = field(factory=dict)
    headers: Mapping[str, str] = field(repr=False)
    scope: Mapping[str, Any] = field(repr=False)


@frozen(kw_only=True)
class Grant:
    """A yes, within bounds. Only sessions with all of `metadata` exist, and new ones get it.

    `agents` names those that the client may choose. By default that is none if there is
    `metadata`, and all if there is not.
    """

    metadata: JsonObject = field(factory=dict)
    work_roots: Sequence[StrPath] | None = None
    agents: Collection[str] | None = field(default=None, validator=not_(instance_of(str)))

    def covers(self, metadata: JsonObject) -> bool:
        """Whether a session with this metadata is within the grant."""
        return self.metadata.items() <= metadata.items()


Authorize = Callable[[Access], Awaitable[Grant | bool | None]]

_EVERYTHING = Grant()


class TokenAuth:
    """Whoever has the token may do everything."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def __call__(self, access: Access) -> bool:
        scheme, _, given = access.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token):
            return True
        text = "The token is missing or wrong. Send it as: Authorization: Bearer <token>"
        raise CallboardError("auth.required", text)


async def decide(authorize: Authorize, access: Access) -> Grant:
    answer = await authorize(access)
    grant = _EVERYTHING if answer is True else answer
    if isinstance(grant, Grant) and not (access.action == "admin" and grant.metadata):
        return grant
    raise CallboardError("auth.forbidden", f"You are not allowed the action {access.action!r}.")
