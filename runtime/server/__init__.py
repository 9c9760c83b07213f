"""A Harness behind HTTP, SSE and a WebSocket. It needs the `server` extra."""

from importlib.util import find_spec

from callboard.messages.errors import how_to_install

if not all(map(find_spec, ("litestar", "uvicorn", "httptools", "websockets", "prometheus_client"))):
    raise ModuleNotFoundError(f"callboard.server needs an extra. {how_to_install('server')}")

from callboard.server.access import Access, Grant
from callboard.server.app import create_app
from callboard.server.assets import CONSOLE_DIR
from callboard.server.lifecycle import Server, start_server
from callboard.server.limits import ServerLimits
from callboard.server.listener import listen_with_port_retry
from callboard.server.log import create_server_logger
from callboard.server.services import Services
from callboard.storage.server_files import ServerLockedError

__all__ = [
    "CONSOLE_DIR",
    "Access",
    "Grant",
    "Server",
    "ServerLimits",
    "ServerLockedError",
    "Services",
    "create_app",
    "create_server_logger",
    "listen_with_port_retry",
    "start_server",
]
