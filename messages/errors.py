"""The one exception type that callers see, and its loggable form."""

from __future__ import annotations

import errno
from typing import Literal

from attrs import frozen

from callboard.messages.json_safe import clean

FailureKind = Literal[
    "auth",
    "context_overflow",
    "invalid_request",
    "network",
    "protocol",
    "quota",
    "rate_limit",
    "refused",
    "server",
    "stalled",
]
_TRANSIENT = {"network", "protocol", "rate_limit", "server", "stalled"}


class CallboardError(Exception):
    """A failure with a stable `code` and a message that says what to do."""

    def __init__(self, code: str, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.retryable = retryable

    def __reduce__(self) -> tuple[object, ...]:
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ModelError(CallboardError):
    """What a model raises when a request fails.

    The kind decides whether it is retried, unless `retryable` is given.
    """

    def __init__(
        self,
        kind: FailureKind,
        message: str,
        *,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        retryable = kind in _TRANSIENT if retryable is None else retryable
        super().__init__(f"model.{kind}", message, retryable=retryable)
        self.kind = kind
        self.retry_after = retry_after


class ToolError(Exception):
    """Raise it in a tool or a hook to tell the model why the call failed.

    The model and the session's clients see its message. Of any other exception they see only the
    type, and a reference to the traceback in the host's log.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


@frozen(kw_only=True)
class ErrorInfo:
    """A `CallboardError` as it stands in an event."""

    code: str
    message: str
    retryable: bool = False

    @classmethod
    def of(cls, error: CallboardError) -> ErrorInfo:
        return cls(code=error.code, message=clean(error.message), retryable=error.retryable)

    def exception(self) -> CallboardError:
        return CallboardError(self.code, self.message, retryable=self.retryable)


class suppress_codes:
    """Like `contextlib.suppress`, for a `CallboardError` that has one of these codes."""

    def __init__(self, *codes: str) -> None:
        self._codes = codes

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return isinstance(error, CallboardError) and error.code in self._codes


def invalid_argument(message: str) -> CallboardError:
    return CallboardError("argument.invalid", message)


def not_found(session_id: str) -> CallboardError:
    return CallboardError(
        "session.not_found", f"There is no session {session_id}. List the sessions to find its id."
    )


def already_exists(session_id: str) -> CallboardError:
    return CallboardError(
        "session.exists", f"Session {session_id} already exists. Resume it, or pass exist_ok=True."
    )


def locked(session_id: str) -> CallboardError:
    text = f"Session {session_id} is open in another Harness or process. Close it there."
    return CallboardError("session.locked", text, retryable=True)


def session_closed(session_id: str) -> CallboardError:
    return CallboardError(
        "session.closed", f"Session {session_id} is closed. Call resume_session to open it again."
    )


def session_moved(session_id: str) -> CallboardError:
    text = f"Session {session_id} is changing hosts. Try again; a prompt with the same prompt_id."
    return CallboardError("session.moved", text, retryable=True)


def harness_closed() -> CallboardError:
    return CallboardError("harness.closed", "The Harness is closed and disposed. Create a new one.")


def how_to_install(extra: str) -> str:
    """Not `callboard[extra]`: on PyPI that name is another project's."""
    return f"In Callboard's checkout, run: pip install '.[{extra}]'"


def describe(error: BaseException) -> str:
    return clean(f"{type(error).__name__}: {error}".removesuffix(": "))


def out_of_descriptors(error: BaseException) -> CallboardError | None:
    if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
        return None
    return no_descriptors()


def no_descriptors() -> CallboardError:
    text = (
        "The host has run out of file descriptors. A loaded session takes one, and a model call "
        "another. Raise the limit with `ulimit -n`, or lower idle_timeout or the HostLimits."
    )
    return CallboardError("host.out_of_descriptors", text, retryable=True)


def busy(why: str) -> CallboardError:
    text = f"The session is busy: {why}. Wait for that, or interrupt it."
    return CallboardError("session.busy", text, retryable=True)
