"""A task's token: the proof that a caller is one attempt of a job's task.

The queue signs one for each launch, and the master checks it, with a key in the queue's `Meta`.
It has no lifetime of its own: it counts while the master has that attempt running. It is no JSON
web token, which would cost each launch ten times as much.
"""

import hmac
import urllib.parse
from typing import NamedTuple

from runrig._internal.auth.task_variables import SEPARATOR

KEY_BYTES = 32


class TaskClaims(NamedTuple):
    """Which attempt a token is for, and whose that is."""

    task_id: str
    framework_id: str
    agent_id: str
    owner: str


def issue(key: bytes, claims: TaskClaims) -> str:
    text = SEPARATOR.join((*claims[:-1], urllib.parse.quote(claims.owner)))
    return f"{text}{SEPARATOR}{_signature(key, text)}"


def verified(key: bytes, token: bytes) -> TaskClaims | None:
    """Return what a token says, or None if this key did not sign it."""
    text, _, signature = token.decode("latin-1").rpartition(SEPARATOR)
    if not hmac.compare_digest(signature.encode(), _signature(key, text).encode()):
        return None
    task_id, framework_id, agent_id, owner = text.split(SEPARATOR, 3)
    return TaskClaims(task_id, framework_id, agent_id, urllib.parse.unquote(owner))


def _signature(key: bytes, text: str) -> str:
    return hmac.digest(key, text.encode(), "sha256").hex()
