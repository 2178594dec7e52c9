"""A peer's mistakes, as opposed to ours."""


class Refusal(Exception):
    """A request that changed nothing. The text tells its sender why, with this HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class StartupError(Exception):
    """Why a command cannot start, in one line that says what to change."""
