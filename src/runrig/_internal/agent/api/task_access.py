"""Who may get into the running task of a job, by `runrig exec` or `runrig forward`."""

from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import HttpRequest


def running_task(core: Agent, request: HttpRequest, protocol: str) -> JobExecutor:
    """Return the task that a request for an upgrade to `protocol` names, or raise `Refusal`.

    The caller must be its owner or an operator. The agent's ACL for sessions applies on top, to
    all but an authenticated operator. No refusal is a 404, by which a client knows an agent that
    lacks the route.
    """
    caller, task = request.caller, core.containers.get(request.query.get("container", ""))
    user = task.sandbox.user if task else None
    if not (caller.is_operator or (user is not None and caller.principal == user)):
        raise Refusal("No such task of yours is running on this agent", ErrorCode.FORBIDDEN)
    if not (caller.is_operator and caller.authenticated):
        caller.require("launch_nested_container_sessions_under_parent_with_user", user)
    if task is None or task.pid is None:
        raise Refusal("The task is not running", ErrorCode.CONFLICT)
    if not isinstance(task, JobExecutor):
        raise Refusal(
            "The task was started by an earlier release, or is no job's; nobody can get into it",
            ErrorCode.CONFLICT,
        )
    if request.headers.get(b"upgrade") != protocol.encode():
        raise Refusal(f"This needs the header Upgrade: {protocol}", ErrorCode.WRONG_PROTOCOL)
    return task
