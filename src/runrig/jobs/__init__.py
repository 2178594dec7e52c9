"""The job queue's Python client."""

from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig.jobs._client import Client, Job, Task

__all__ = ["Client", "ClientError", "Job", "Refused", "Task", "Unreachable"]
