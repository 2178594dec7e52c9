"""Synchronous clients of the scheduler, executor and operator APIs.

Messages are the structs of `runrig.wire`. Every client is a context manager, and may be called
from any thread while one thread reads its `events()`.
"""

from runrig._internal.auth.login import Credential
from runrig._internal.net.errors import ClientError, Refused, Unreachable
from runrig.client._builders import command_task, scalars, totals
from runrig.client._executor import Executor
from runrig.client._operator import Operator
from runrig.client._scheduler import Scheduler

__all__ = [
    "ClientError",
    "Credential",
    "Executor",
    "Operator",
    "Refused",
    "Scheduler",
    "Unreachable",
    "command_task",
    "scalars",
    "totals",
]
