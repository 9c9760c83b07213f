"""The bounds of a server."""

from attrs import asdict, frozen

from callboard.messages.errors import invalid_argument

MAX_HEAD_BYTES = 64 * 2**10  # of a request's line and headers
MAX_VALUES = 10_000  # in one JSON text, which is parsed on the loop
MAX_CHAT_VALUES = 500_000  # in a chat client's request, which has its whole history
MAX_THREAD_ID_CHARS = 4_096
MAX_CLIENT_TOOLS = 128
MAX_CLIENT_TOOLS_BYTES = 256 * 2**10  # of them all, as JSON
MAX_PATH_CHARS = 4_096  # resolving a path takes quadratic time
MAX_PAGE = 10_000  # events or sessions in one reply
MAX_PAGE_BYTES = 4 * 2**20  # a page that reaches this ends
MAX_WAIT = 60  # seconds that one request waits for an outcome
MAX_COMMANDS = 64  # in progress on one WebSocket; the next frame waits unread


@frozen(kw_only=True)
class ServerLimits:
    """Times are in seconds."""

    max_body_bytes: int = 8 * 2**20
    max_connections: int = 4_096
    max_subscriptions: int = 1_024
    heartbeat_interval: float = 15
    stall_timeout: float = 60

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, int | float) and value > 0):
                raise invalid_argument(f"ServerLimits.{name} must be positive, not {value!r}.")

    @property
    def max_chat_bytes(self) -> int:
        """A chat client sends each old attachment again with every message."""
        return 16 * self.max_body_bytes
