"""The errors that are a peer's or an operator's mistake, as opposed to a bug of ours."""

import enum
from typing import TypeVar

_Body = TypeVar("_Body")


class ErrorCode(enum.Enum):
    """Why a request was refused. Each transport has its own way to say it, such as a status."""

    INVALID = enum.auto()  # It is malformed, or could never be granted.
    UNAUTHENTICATED = enum.auto()
    FORBIDDEN = enum.auto()
    NOT_FOUND = enum.auto()
    CONFLICT = enum.auto()  # The present state does not allow it.
    TOO_LARGE = enum.auto()
    TOO_MANY = enum.auto()  # Too many requests or connections are open at once.
    UNSUPPORTED = enum.auto()
    UNAVAILABLE = enum.auto()  # It may succeed later, or at another master.
    STORAGE_FAILED = enum.auto()
    INTERNAL = enum.auto()  # The server is at fault.

    # These concern how a request was sent, so only a transport raises them.
    WRONG_METHOD = enum.auto()
    WRONG_CONTENT_TYPE = enum.auto()
    WRONG_PROTOCOL = enum.auto()
    NOT_ACCEPTABLE = enum.auto()
    HEADERS_TOO_LARGE = enum.auto()
    TOO_SLOW = enum.auto()


class Refusal(Exception):
    """A request was refused, and changed nothing. The text tells its sender why."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INVALID) -> None:
        super().__init__(message)
        self.code = code


class StartupError(Exception):
    """A command cannot start. The text is one line that says what to change."""


def required(body: _Body | None, field: str) -> _Body:
    """Return a field that the schema lets be absent, or refuse the call that lacks it."""
    if body is None:
        raise Refusal(f"The call needs the field {field!r}")
    return body
