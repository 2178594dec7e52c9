"""A peer's mistakes, as opposed to ours."""

from typing import TypeVar

_Body = TypeVar("_Body")


class Refusal(Exception):
    """A request that changed nothing. The text tells its sender why, with this HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class StartupError(Exception):
    """Why a command cannot start, in one line that says what to change."""


def required(body: _Body | None, field: str) -> _Body:
    """A field that the schema lets be absent, but that this call needs."""
    if body is None:
        raise Refusal(f"The call needs the field {field!r}")
    return body
