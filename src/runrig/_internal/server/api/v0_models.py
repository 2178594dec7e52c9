"""A task as the v0 endpoints of both servers show it."""

from runrig._internal.resources import from_wire
from runrig._internal.resources.summary import summarise
from runrig._internal.server.api.documents import Document
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets

_TASK_DETAILS = ("user", "discovery", "container", "health_check")


def task(task: mesos.Task) -> Document:
    stamp = task.resources[0].allocation_info if task.resources else None
    document: Document = {
        "id": task.task_id.value,
        "name": task.name,
        "framework_id": task.framework_id.value,
        "executor_id": task.executor_id.value if task.executor_id else "",
        "slave_id": task.agent_id.value,
        "state": task.state,
        "resources": summarise(from_wire(task.resources)),
        "role": stamp.role if stamp else "*",
        "statuses": list(map(_status, task.statuses)),
    }
    if task.labels:
        document["labels"] = task.labels.labels
    if task.limits:
        document["limits"] = {name: _limit(limit.value) for name, limit in task.limits.items()}
    if task.user or task.discovery or task.container or task.health_check:
        task = without_secrets(task)
        document |= {name: value for name in _TASK_DETAILS if (value := getattr(task, name))}
    return document


def _limit(value: float) -> float | str:
    return "Infinity" if value == float("inf") else value


def _status(status: mesos.TaskStatus) -> Document:
    document: Document = {"state": status.state, "timestamp": status.timestamp or 0.0}
    if status.container_status:
        document["container_status"] = status.container_status
    if status.labels:
        document["labels"] = status.labels.labels
    if status.healthy is not None:
        document["healthy"] = status.healthy
    return document
