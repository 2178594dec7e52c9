"""Telling the guard whether a task's token still counts, from what the core knows of the task."""

import secrets

import msgspec

from runrig._internal.auth import task_tokens
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.runtime import Runtime
from runrig._internal.net.http_server.guard import CallingTask
from runrig.wire.states import TERMINAL_TASK_STATES


class _StoredKey(msgspec.Struct):
    """The part of the queue's `Meta` that the master reads."""

    task_key: bytes = b""


class TaskCallers:
    """Checks tasks' tokens for one term.

    The key is the one in the queue's stored `meta`, or else a new one. The queue stores that with
    its first commit, so before any launch.
    """

    def __init__(self, runtime: Runtime, meta: bytes | None) -> None:
        self._runtime = runtime
        self.key = _key_in(meta) or secrets.token_bytes(task_tokens.KEY_BYTES)

    def __call__(self, token: bytes) -> CallingTask | None:
        """Return the task that a token stands for, unless the token is false or has ended."""
        if (claims := task_tokens.verified(self.key, token)) is None:
            return None
        cluster = self._runtime.enter().cluster
        if cluster.agent_state(claims.agent_id) is AgentState.RECOVERED:
            return CallingTask(claims.task_id, claims.owner, is_confirmed=False)
        agent = cluster.agents.get(claims.agent_id)
        task = agent.tasks.get((claims.framework_id, claims.task_id)) if agent else None
        if task is None or task.message.state in TERMINAL_TASK_STATES:
            return None
        return CallingTask(claims.task_id, claims.owner, is_confirmed=True)


def _key_in(meta: bytes | None) -> bytes:
    try:
        return msgspec.msgpack.decode(meta, type=_StoredKey).task_key if meta else b""
    except msgspec.DecodeError:  # The queue reports the damage, and does not start.
        return b""
