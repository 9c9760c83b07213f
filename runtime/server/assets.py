"""Static files at the root, with `index.html` for any path that names none.

The console keeps its place in the fragment, and names its files relative to its root. So for it,
such a path is a redirect to that root.
"""

from __future__ import annotations

import mimetypes
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Receive, Send

from callboard.messages.errors import CallboardError
from callboard.threads.pools import Threads

CONSOLE_DIR = Path(__file__).resolve().with_name("console")
_RESERVED = ("api", "metrics", "openapi.json", "asyncapi.json")


def beside(api: ASGIApp, folder: Path, threads: Threads) -> ASGIApp:
    async def app(scope: Any, receive: Receive, send: Send) -> None:
        prefix = scope.get("root_path", "")
        path = scope.get("path", "").removeprefix(prefix).lstrip("/")
        if scope.get("method") in ("GET", "HEAD") and path.partition("/")[0] not in _RESERVED:
            await (await threads.run(_answer, folder, prefix, path))(scope, receive, send)
        else:
            await api(scope, receive, send)

    return app


def _answer(folder: Path, prefix: str, path: str) -> ASGIResponse:
    """This blocks."""
    if found := _file(folder, path):
        return found
    if path and folder == CONSOLE_DIR:
        place = f"{quote(prefix.rstrip('/'))}/#/{quote(path)}"
        return ASGIResponse(status_code=302, headers={"Location": place})
    if found := _file(folder, "index.html"):
        return found
    raise CallboardError("request.not_found", "There is no such file, and no index.html.")


def _file(folder: Path, name: str) -> ASGIResponse | None:
    """No `..` or link leads out."""
    with suppress(OSError, ValueError, RuntimeError):
        if (file := (folder / name).resolve()).is_relative_to(folder) and file.is_file():
            media_type = mimetypes.guess_type(file)[0] or "application/octet-stream"
            return ASGIResponse(body=file.read_bytes(), media_type=media_type)
    return None
