"""The OpenAPI and AsyncAPI documents, made from the attrs classes that are really exchanged."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from importlib.metadata import version
from typing import Any, get_args

import msgspec

from callboard.messages import http, requests
from callboard.messages.codec import PAYLOADS
from callboard.messages.events import Event
from callboard.messages.values import Interrupted
from callboard.server.front_ends.gateway import PROTOCOLS, FrontEnd
from callboard.server.rest import Kind
from callboard.server.websocket import COMMANDS, ids_of
from callboard.view import Item

Json = dict[str, Any]

_REF = "#/components/schemas/"
_TEXT = {"type": "string"}
_FRAME_ID = {"type": ["string", "integer", "null"]}
_SECURITY = {"token": {"type": "http", "scheme": "bearer"}}


class _Schemas:
    """Collects the named schemas that a document refers to."""

    def __init__(self) -> None:
        self.named: Json = {}
        events = {
            f"{kind.__name__}Event": _object(
                seq={"type": "integer" if kind.durable else "null"},
                ts={"type": "number"},
                turn_id={"type": ["string", "null"]},
                type={"const": name},
                payload=self.of(kind),
            )
            for name, kind in PAYLOADS.items()
        }
        self.named |= {**events, "Event": {"oneOf": [{"$ref": _REF + name} for name in events]}}

    def of(self, kind: Any) -> Json:
        if kind == list[Event]:
            return {"type": "array", "items": {"$ref": _REF + "Event"}}
        [schema], named = msgspec.json.schema_components([kind], ref_template=_REF + "{name}")
        self.named |= named
        return schema

    def item(self, kind: type) -> Json:
        """A view's item. Its `type` has a default, but is always sent."""
        return {"allOf": [self.of(kind), {"required": ["type"]}]}

    def fields(self, kind: type, without: Collection[str] = (), **more: Json) -> Json:
        """A request's own fields and `more`. Any other is refused."""
        self.of(kind)
        own = self.named[kind.__name__]
        properties = {k: v for k, v in (more | own["properties"]).items() if k not in without}
        required = [name for name in properties if name in (*more, *own["required"])]
        if "id" in more:
            required.remove("id")
        return _object(**properties) | {"required": required, "additionalProperties": False}

    def result(self, kind: Kind) -> Json:
        return self.of(http.Done if kind.result() is type(None) else kind.result())


def openapi(kinds: Iterable[Kind], prefix: str) -> Json:
    schemas = _Schemas()
    paths: Json = {}
    for kind in kinds:
        paths.setdefault(kind.path(), {})[kind.route.method.lower()] = _path(kind, schemas)
    for name, protocol in PROTOCOLS.items():
        paths |= _front_end(name, protocol, schemas)
    text = {"description": "The metrics", "content": {"text/plain": {"schema": _TEXT}}}
    responses = {"200": text, "default": _json("A failure", schemas.of(http.Failure))}
    summary = "Metrics in Prometheus form."
    paths["/metrics"] = {
        "get": {"operationId": "metrics", "summary": summary, "responses": responses}
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Callboard Server API", "version": version("callboard")},
        "servers": [{"url": prefix or "/"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas.named, "securitySchemes": _SECURITY},
    }


def _path(kind: Kind, schemas: _Schemas) -> Json:
    params = schemas.fields(kind, without=kind.path_names())
    reply = _object(code={"const": 0}, msg=_TEXT, data=schemas.result(kind))
    described: Json = {
        "operationId": re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower(),
        "summary": kind.__doc__,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": _TEXT}
            for name in kind.path_names()
        ],
        "responses": {
            "200": _json("Success", reply),
            "default": _json("A failure, with its status as `code`", schemas.of(http.Failure)),
        },
    }
    if kind.route.action is None:
        described["security"] = []
    if kind in (requests.ReadEvents, requests.Watch):
        described["responses"]["200"]["content"]["text/event-stream"] = {"schema": _TEXT}
    if kind.route.has_body:
        described["requestBody"] = _json("", params) | {"required": bool(params["required"])}
    else:
        described["parameters"] += [
            {
                "name": name,
                "in": "query",
                "required": name in params["required"],
                "schema": _never_null(schema),
            }
            for name, schema in params["properties"].items()
        ]
    return described


def _front_end(name: str, protocol: FrontEnd, schemas: _Schemas) -> Json:
    events: Json = {"text/event-stream": {}}  # which the protocol itself describes
    stream = {"200": {"description": "The run's events", "content": events}}
    stopped = _object(code={"const": 0}, msg=_TEXT, data=schemas.of(Interrupted))
    body = _json("", schemas.of(protocol.body)) | {"required": True}
    paths: Json = {}

    def add(method: str, path: str, verb: str, summary: str, responses: Json, **more: Json) -> None:
        names = re.findall(r"{(\w+)}", path)
        paths.setdefault(path, {})[method] = {
            "operationId": f"{verb}_{name.replace('-', '_')}{'_agent' if 'agent' in names else ''}",
            "summary": f"{summary} ({protocol.title}).",
            "parameters": [
                {"name": each, "in": "path", "required": True, "schema": _TEXT} for each in names
            ],
            "responses": {**responses, "default": _json("A failure", schemas.of(http.Failure))},
            **more,
        }

    for base in (f"{http.API}/{name}", f"{http.API}/{name}/{{agent}}"):
        run = f"{base}/{{{protocol.id_name}}}/stream"
        add("post", base, "run", "Start or go on with a run", stream, requestBody=body)
        add("delete", run, "stop", "Stop a thread's run", {"200": _json("Success", stopped)})
        if protocol.resume:
            nothing = {"204": {"description": "The chat has no reply"}}
            add("get", run, "resume", "The last reply, from its start", stream | nothing)
    return paths


def asyncapi(prefix: str) -> Json:
    schemas = _Schemas()
    received = {
        name: schemas.fields(
            kind, (), type={"const": name}, id=_FRAME_ID, **dict.fromkeys(ids_of(kind), _TEXT)
        )
        for name, kind in COMMANDS.items()
    }
    results = [schemas.result(kind) for kind in COMMANDS.values()]
    event = {"session_id": _TEXT, "event": {"$ref": _REF + "Event"}}
    fields: dict[str, Json] = {
        "ack": {
            "id": _FRAME_ID,
            "data": {"anyOf": [each for n, each in enumerate(results) if each not in results[:n]]},
        },
        "error": {"id": _FRAME_ID, **schemas.fields(http.Failure)["properties"]},
        "event": event,
        "items": {
            "session_id": _TEXT,
            "seq": {"type": ["integer", "null"]},
            "items": {"type": "array", "items": {"oneOf": [*map(schemas.item, get_args(Item))]}},
        },
        "watched": event,
        "end": {
            "session_id": {"type": ["string", "null"]},
            **schemas.fields(http.StreamEnd)["properties"],
        },
        "heartbeat": {},
    }
    sent = {name: _object(type={"const": name}, **own) for name, own in fields.items()}

    def direction(action: str, frames: Mapping[str, Json]) -> Json:
        messages = [{"$ref": f"#/channels/ws/messages/{name}"} for name in frames]
        return {"action": action, "channel": {"$ref": "#/channels/ws"}, "messages": messages}

    messages = {
        name: {"name": name, "payload": schema} for name, schema in (received | sent).items()
    }
    return {
        "asyncapi": "3.1.0",
        "info": {"title": "Callboard WebSocket API", "version": version("callboard")},
        "defaultContentType": "application/json",
        "channels": {"ws": {"address": f"{prefix}{http.API}/ws", "messages": messages}},
        "operations": {
            "receiveClientMessages": direction("receive", received),
            "sendServerMessages": direction("send", sent),
        },
        "components": {"schemas": schemas.named, "securitySchemes": _SECURITY},
    }


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _never_null(schema: Json) -> Json:
    """A query has no null. It leaves the name out."""
    options: list[Json] = schema.get("anyOf", [schema])
    return next(option for option in options if option.get("type") != "null")
