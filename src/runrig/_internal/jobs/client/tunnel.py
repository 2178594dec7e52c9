"""Reaching a running task: finding its attempt, and connecting to its agent through the master."""

import time
from typing import NamedTuple

from runrig._internal.jobs.client.queue import Document, QueueClient, reference
from runrig._internal.jobs.client.transport import RETRY_SECONDS, Transport
from runrig._internal.jobs.constants import UNFINISHED
from runrig._internal.net.duplex.blocking import Duplex
from runrig._internal.net.errors import Refused
from runrig._internal.net.http_client.blocking import HttpConnection
from runrig._internal.net.http_client.protocol import quoted

_ANSWER_SECONDS = 20.0
_POLL_SECONDS = 0.05
_SWITCHED, _NO_SUCH_ROUTE = 101, 404


class RunningTask(NamedTuple):
    """A task whose command runs, with the documents of its job and its present attempt."""

    job: Document
    number: int  # Its index.
    attempt: Document

    @property
    def name(self) -> str:
        """What to call it in a message."""
        job_id = self.job["id"]
        return f"job {job_id}" if self.job["tasks"] == 1 else f"task {job_id}.{self.number}"


def running_task(queue: QueueClient, job: str) -> RunningTask:
    """Return the running task that JOB or JOB.INDEX means, or raise Refused.

    A whole job means its only running task, and a gang its rank 0. A task that has been launched
    is given some time to start.
    """
    deadline = time.monotonic() + RETRY_SECONDS
    while True:
        found = queue.read("/tasks", job=job, state="running", limit=2)
        task, job = _only_running(queue, found), reference(found)
        running = RunningTask(found["job"], task["index"], task["attempts"][-1])
        if running.attempt["started_at"] is not None and running.attempt["container_id"]:
            return running
        if time.monotonic() > deadline:
            raise Refused(f"{running.name} is still starting on {running.attempt['host']}")
        time.sleep(_POLL_SECONDS)


def _only_running(queue: QueueClient, found: Document) -> Document:
    """Return the task that is meant, of a page of running tasks."""
    job, name = found["job"], reference(found)
    if job.get("outline"):
        raise Refused(
            f"job {job['id']} belongs to {job['user']!r}; only they or an operator can get into it",
            status=403,
        )
    tasks: list[Document] = [task for task in found["tasks"] if task["state"] == "running"]
    if not tasks:
        what = f"job {name}" if found["index"] is None else f"task {name}"
        state = queue.read("/wait", job=name)["state"]
        if state in UNFINISHED:
            raise Refused(f"{what} is not running yet; `runrig why {name}` says what it waits for")
        raise Refused(f"{what} is not running: it has ended ({state})")
    first = tasks[0]["index"]
    if len(tasks) > 1 and not (job["kind"] == "gang" and first == 0):
        raise Refused(f"job {name} has {found['total']} running tasks; name one, as {name}.{first}")
    return tasks[0]


def to_agent(transport: Transport, attempt: Document) -> HttpConnection:
    """Return a connection to the HTTP server of an attempt's agent. The caller owns it."""
    return transport.upgraded(f"/agents/{quoted(attempt['agent_id'])}", "runrig-tunnel")


def connect(
    transport: Transport, task: RunningTask, path: str, protocol: str, most_streams: int
) -> Duplex:
    """Open a duplex connection to the agent's route for a task. Raises ClientError."""
    agent = to_agent(transport, task.attempt)
    try:
        target = f"{path}?container={quoted(task.attempt['container_id'])}"
        agent.send("GET", target, {"Connection": "upgrade", "Upgrade": protocol}, _ANSWER_SECONDS)
        status = agent.read_head().status
        if status == _NO_SUCH_ROUTE:
            host = task.attempt["host"]
            raise Refused(f"the agent on {host} is of an earlier release; upgrade it first")
        if status != _SWITCHED:
            raise transport.error_for(agent, agent.read_message())
    except BaseException:
        agent.close()
        raise
    return Duplex(*agent.hand_over(), most_streams)
