"""The job queue's Python client. The rest of this package, the queue itself, is private."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runrig._discovery.errors import ClientError, Refused, Unreachable
    from runrig.jobs._client.public import Client, Job, Task

__all__ = ["Client", "ClientError", "Job", "Refused", "Task", "Unreachable"]


def __getattr__(name: str) -> object:
    """Loaded when asked for, since the commands pass through here on their fast path."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from runrig._discovery import errors
    from runrig.jobs._client import public

    return getattr(errors, name, None) or getattr(public, name)
