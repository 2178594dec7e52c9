"""The ways in which a call can fail."""


class ClientError(Exception):
    """A call failed.

    `message` is the server's own, if it gave one. `status` is None without an HTTP status.
    """

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.status = status


class Refused(ClientError):
    """The server said no, with a 4xx status or an ERROR event. Repeating the call will not help."""


class Unreachable(ClientError):
    """There is no server to ask, or it could not answer.

    With `outcome_unknown` the call may have taken effect. Without it, it has not.
    """

    def __init__(
        self, message: str, *, status: int | None = None, outcome_unknown: bool = False
    ) -> None:
        super().__init__(message, status=status)
        self.outcome_unknown = outcome_unknown
