"""The job queue's Python client."""

from typing import TYPE_CHECKING

from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig.jobs._client import Client, ExecResult, Job, Task

if TYPE_CHECKING:
    from runrig._internal.jobs.client.forward import Forward

__all__ = [
    "Client",
    "ClientError",
    "ExecResult",
    "Forward",
    "Job",
    "Refused",
    "Task",
    "Unreachable",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `Forward` only when it is wanted, since that takes as long as all the rest."""
        if name != "Forward":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from runrig._internal.jobs.client.forward import Forward

        return Forward
