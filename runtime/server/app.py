"""The ASGI app: the request table as Litestar routes, the documents, the metrics and the assets."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from logging import Logger
from typing import Any

import msgspec
from litestar import Litestar, Request, Response
from litestar.config.cors import CORSConfig
from litestar.handlers import HTTPRouteHandler
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp

from callboard.api.harness import Harness
from callboard.messages import http
from callboard.messages.checks import StrPath, checked_flag
from callboard.messages.errors import invalid_argument
from callboard.messages.requests import ROUTED, ShutDown
from callboard.server import assets, documents, monitor
from callboard.server.access import Authorize, TokenAuth
from callboard.server.call import Caller
from callboard.server.front_ends.gateway import EXPOSED_HEADERS, PROTOCOLS
from callboard.server.gate import CALLER, Gate, Hosts
from callboard.server.limits import ServerLimits
from callboard.server.rest import AnyRequest, Kind, RestGateway, failed
from callboard.server.services import Services, assemble
from callboard.settings.folders import existing_folder
from callboard.storage.server_files import TOKEN_NAME, checked_token, token_in

Handle = Callable[[Caller, AnyRequest], Awaitable[ASGIApp]]


def create_app(
    harness: Harness,
    *,
    authorize: Authorize | None = None,
    token: str | None = None,
    default_agent: str | None = None,
    client_tools: bool = False,
    work_roots: Sequence[StrPath] | None = None,
    web_assets_dir: StrPath | None = None,
    allowed_hosts: Collection[str] | None = None,
    allowed_origins: Collection[str] = (),
    limits: ServerLimits | None = None,
    logger: Logger | None = None,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """Return the API as an ASGI app. It neither starts nor closes the Harness.

    `authorize` decides each request. Without it, clients need `token`, or else the one in the
    home folder's `server.token`. With `client_tools`, a chat client may add tools that it runs.
    """
    if authorize and token is not None:
        raise invalid_argument("Give either authorize or token, not both.")
    given = {
        "harness": harness,
        "log": logger,
        "default_agent": default_agent,
        "client_tools": checked_flag("client_tools", client_tools),
        "auth": authorize or TokenAuth(token_for(harness, token)),
    }
    hosts = None if allowed_hosts is None else Hosts(names=names_in(allowed_hosts))
    return build(assemble(given, work_roots, limits), web_assets_dir, hosts, allowed_origins)


def token_for(harness: Harness, token: str | None) -> str:
    return token_in(harness.home_dir / TOKEN_NAME) if token is None else checked_token(token)


def names_in(listed: Collection[str]) -> list[str]:
    if isinstance(listed, str):
        raise invalid_argument("Allowed hosts and origins are lists, not one string.")
    return [name.lower().rstrip("/") for name in listed]


def build(
    services: Services, assets_dir: StrPath | None, hosts: Hosts | None, origins: Collection[str]
) -> Gate:
    offered = [kind for kind in ROUTED if services.shutdown or kind is not ShutDown]
    chat = {"request_max_body_size": services.limits.max_chat_bytes}
    routes = [
        *(_api_route(services.rest, kind) for kind in offered),
        *(
            _route(methods, f"{http.API}/{name}{rest}", services.front_ends.handle, **chat)
            for name in PROTOCOLS
            for methods, rest in (("POST", ""), (["POST", "GET", "DELETE"], "/{rest:path}"))
        ),
        _document("/openapi.json", lambda prefix: documents.openapi(offered, prefix)),
        _document("/asyncapi.json", documents.asyncapi),
        _route("GET", "/metrics", _metrics),
    ]

    def explain(request: AnyRequest, error: Exception) -> Response[http.Failure]:
        failure, headers = services.failure(error), getattr(error, "headers", None)
        return Response(failure, status_code=failure.code, headers=headers)

    origins = names_in(origins)
    cors = CORSConfig(allow_origins=origins, expose_headers=[http.CURSOR_HEADER, *EXPOSED_HEADERS])
    app: ASGIApp = Litestar(
        routes,
        exception_handlers={Exception: explain},
        request_max_body_size=services.limits.max_body_bytes,
        cors_config=cors if origins else None,
        logging_config=None,
        openapi_config=None,
        debug=False,
        pdb_on_exception=False,
    )
    if assets_dir is not None:
        app = assets.beside(app, existing_folder(assets_dir), services.host.threads)
    return Gate(app=app, services=services, hosts=hosts, origins=origins)


def _route(method: Any, path: str, handle: Handle, **options: Any) -> HTTPRouteHandler:
    async def handler(request: Request[Any, Any, Any]) -> ASGIApp:
        caller: Caller = request.scope[CALLER]  # type: ignore[literal-required]
        try:
            return await handle(caller, request)
        except Exception as error:  # Litestar would answer a FastAPI exception in its own form
            return failed(caller.services.failure(error))

    typed_path = re.sub(r"{(\w+)}", r"{\1:str}", path)
    return HTTPRouteHandler(typed_path, http_method=method, status_code=200, **options)(handler)


def _api_route(rest: RestGateway, kind: Kind) -> HTTPRouteHandler:
    async def handle(caller: Caller, request: AnyRequest) -> ASGIApp:
        return await rest.handle(caller, kind, request)

    return _route(kind.route.method, kind.path(), handle)


def _document(path: str, make: Callable[[str], object]) -> HTTPRouteHandler:
    async def handle(caller: Caller, request: AnyRequest) -> ASGIApp:
        await caller.admit("describe")
        body = msgspec.json.encode(make(caller.scope.get("root_path", "")))
        return ASGIResponse(body=body, media_type="application/json")

    return _route("GET", path, handle)


async def _metrics(caller: Caller, request: AnyRequest) -> ASGIApp:
    await caller.admit("admin")
    body = await caller.services.monitor.exposition()
    return ASGIResponse(body=body, media_type=monitor.CONTENT_TYPE)
