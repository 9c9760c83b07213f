"""The requests that an editor can make. The `acp` package routes to these methods by name."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import acp
from acp import schema

from callboard import CallboardError, Harness, Session, SessionInfo
from callboard.acp.content import Block
from callboard.acp.session import MODEL_OPTION, EditorSession
from callboard.actors.mailbox import logger
from callboard.api.harness import host_of
from callboard.api.session import opened
from callboard.mcp.config import from_mapping
from callboard.messages.errors import invalid_argument
from callboard.settings.models import members

PAGE = 100
_RPC_CODES = {
    "session.not_found": -32002,
    **dict.fromkeys(("argument.invalid", "image.invalid", "model.not_found"), -32602),
    **dict.fromkeys(("prompt.text_required", "prompt.too_large"), -32602),
    **dict.fromkeys(("session.invalid_id", "session.invalid_work_dir"), -32602),
}


class Agent:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self._sessions: dict[str, EditorSession] = {}
        self._has_forms = False
        self._loading = asyncio.Lock()  # two loads of one session must not both follow it

    def on_connect(self, editor: acp.Client) -> None:
        self._editor = editor

    async def close(self) -> None:
        await asyncio.gather(*(held.detach() for held in self._sessions.values()))
        await self._harness.close()

    async def initialize(
        self, client_capabilities: schema.ClientCapabilities | None = None, **_: object
    ) -> schema.InitializeResponse:
        forms = client_capabilities and client_capabilities.elicitation
        self._has_forms = forms is not None and forms.form is not None
        has_mcp = find_spec("mcp") is not None
        return schema.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_info=schema.Implementation(
                name="callboard", title="Callboard", version=version("callboard")
            ),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(image=True, embedded_context=True),
                mcp_capabilities=schema.McpCapabilities(http=has_mcp, sse=has_mcp),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(), close=schema.SessionCloseCapabilities()
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[object], **_: object
    ) -> schema.NewSessionResponse:
        with _as_rpc_errors():
            settings = _settings(cwd, mcp_servers)
            host = host_of(self._harness)
            model = host.defaults.model
            if model is None or isinstance(model, str):  # so that a mistake leaves no session
                names = [*map(str, members(model))] if model else [None]
                model = ",".join([str((await host.catalog.resolve(name)).info) for name in names])
            session = await self._harness.create_session(model=model, **settings)
            option = await self._attach(session)
            return schema.NewSessionResponse(session_id=session.id, config_options=[option])

    async def load_session(
        self, session_id: str, cwd: str, mcp_servers: Sequence[object], **_: object
    ) -> schema.LoadSessionResponse:
        with _as_rpc_errors():
            settings = _settings(cwd, mcp_servers)
            async with self._loading:
                if session_id in self._sessions:
                    await self.close_session(session_id)
                session = await self._harness.resume_session(session_id, **settings)
                option = await self._attach(session)
            return schema.LoadSessionResponse(config_options=[option])

    async def list_sessions(
        self, cwd: str | None, cursor: str | None, **_: object
    ) -> schema.ListSessionsResponse:
        folder = cwd and await asyncio.to_thread(os.path.realpath, cwd)
        with _as_rpc_errors():
            while True:
                page = await self._harness.list_sessions(limit=PAGE, before=cursor, children=False)
                cursor = page[-1].id if len(page) == PAGE else None
                used = (info for info in page if info.preview)
                found = [_listed(info) for info in used if folder in (None, info.work_dir)]
                if found or not cursor:
                    return schema.ListSessionsResponse(sessions=found, next_cursor=cursor)

    async def close_session(self, session_id: str, **_: object) -> None:
        with _as_rpc_errors():
            held = self._session(session_id)
            del self._sessions[session_id]
            await held.close()

    async def set_config_option(
        self, session_id: str, config_id: str, value: str | bool, **_: object
    ) -> schema.SetSessionConfigOptionResponse:
        with _as_rpc_errors():
            held = self._session(session_id)
            if config_id != MODEL_OPTION or not isinstance(value, str):
                raise invalid_argument(f"The one option is {MODEL_OPTION!r}, as provider/id.")
            await held.session.set_model(value)
            option = await held.model_option()
            return schema.SetSessionConfigOptionResponse(config_options=[option])

    async def prompt(
        self, session_id: str, prompt: Sequence[Block], **_: object
    ) -> schema.PromptResponse:
        with _as_rpc_errors():
            return schema.PromptResponse(stop_reason=await self._session(session_id).prompt(prompt))

    async def cancel(self, session_id: str, **_: object) -> None:
        if held := self._sessions.get(session_id):
            await held.cancel()

    def _session(self, session_id: str) -> EditorSession:
        if held := self._sessions.get(session_id):
            return held
        text = f"No session {session_id[:140]!r} is open here. Start one, or load it first."
        raise CallboardError("session.not_found", text)

    async def _attach(self, session: Session) -> schema.SessionConfigOptionSelect:
        """Return the model option too, so that the response need wait for nothing more."""
        try:
            await opened(session).require_ours()
            work_dir = (await opened(session).config()).settings.work_dir
            held = EditorSession(
                session, self._editor, host_of(self._harness), work_dir, self._has_forms
            )
            option = await held.model_option()
            await held.attach()
        except BaseException:
            await opened(session).close_here()
            raise
        self._sessions[session.id] = held
        return option


@contextmanager
def _as_rpc_errors() -> Iterator[None]:
    try:
        yield
    except CallboardError as error:
        details = {"code": error.code, "retryable": error.retryable}
        raise acp.RequestError(_RPC_CODES.get(error.code, -32603), error.message, details) from None
    except ConnectionError as error:  # the editor has gone
        raise acp.RequestError(-32603, str(error)) from None


def _settings(cwd: str, mcp_servers: Sequence[object]) -> dict[str, Any]:
    if not os.path.isabs(cwd):
        raise invalid_argument(f"cwd must be an absolute path, not {cwd[:200]!r}.")
    servers: dict[str, object] = {}
    for server in mcp_servers:
        try:
            name, entry = _mcp_server(server)
            from_mapping({name: entry})
            servers[name] = entry
        except CallboardError as error:
            logger.warning("One of the editor's MCP servers is left out. %s", error)
    return {"work_dir": cwd, **({"mcp_servers": servers} if servers else {})}


def _mcp_server(server: object) -> tuple[str, dict[str, object]]:
    match server:
        case schema.McpServerStdio():
            env = {variable.name: variable.value for variable in server.env}
            return server.name, {"command": server.command, "args": server.args, "env": env}
        case schema.HttpMcpServer() | schema.SseMcpServer():
            headers = {header.name: header.value for header in server.headers}
            return server.name, {"type": server.type, "url": server.url, "headers": headers}
    raise invalid_argument("An MCP server must use stdio, streamable HTTP or SSE.")


def _listed(info: SessionInfo) -> schema.SessionInfo:
    return schema.SessionInfo(
        session_id=info.id,
        cwd=info.work_dir,
        title=info.name or info.preview.strip().partition("\n")[0],
        updated_at=datetime.fromtimestamp(info.updated_at, UTC).isoformat(),
    )
