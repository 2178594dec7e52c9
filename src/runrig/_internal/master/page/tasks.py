"""The tasks of a framework or an agent, and one task in full."""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page.query import ROWS, PageQuery, filter_in_batches, truncated
from runrig._internal.resources import from_wire, quantities
from runrig._internal.server.api.documents import Document
from runrig.wire import mesos

_WITHOUT_FAULT = ("TASK_FINISHED", "TASK_KILLED")


async def of_framework(query: PageQuery) -> Document:
    """Return a framework's live tasks, newest first; or with `ended` the others, failures first."""
    framework, search, cluster = query.framework(), query.search, query.cluster
    info = framework.info

    def is_wanted(task: mesos.Task) -> bool:
        found = search in task.name.lower() or search in task.task_id.value.lower()
        return found and query.view.shows_task(info, task)

    if query.parameters.get("ended"):
        ended = await filter_in_batches(_ended(framework), is_wanted)
        ended.sort(key=lambda task: task.state in _WITHOUT_FAULT)
        return query.paginate(ended, lambda task: row(cluster, info, task))
    held = list(reversed(framework.tasks.values()))
    if search or not query.view.all_tasks:
        held = await filter_in_batches(held, lambda task: is_wanted(task.message))
    return query.paginate(held, lambda task: row(cluster, info, task.message))


async def of_agent(query: PageQuery) -> Document:
    """Return the tasks on an agent, newest first."""
    agent = query.cluster.agents.get(query.parameters.get("agent", ""))
    held = list(reversed(agent.tasks.values())) if agent else []
    shown = await filter_in_batches(
        held, lambda task: query.view.shows_task(task.framework.info, task.message)
    )
    return query.paginate(shown, lambda task: row(query.cluster, task.framework.info, task.message))


async def one(query: PageQuery) -> Document:
    """Return one task in full."""
    framework, wanted = query.framework(), query.parameters.get("task", "")
    if held := framework.tasks.get(wanted):
        found = [held.message]
    else:
        found = await filter_in_batches(
            _ended(framework), lambda task: task.task_id.value == wanted
        )
    if not found or not query.view.shows_task(framework.info, task := found[0]):
        raise Refusal(
            f"The master remembers no task {wanted[:200]!r} of this framework", ErrorCode.NOT_FOUND
        )
    labels = task.labels.labels[:ROWS] if task.labels else ()
    return row(query.cluster, framework.info, task) | {
        "user": truncated(task.user or framework.info.user),
        "sandbox": _sandbox(task),
        "labels": [
            {"key": truncated(label.key), "value": truncated(label.value)} for label in labels
        ],
        "statuses": [
            {
                "at": s.timestamp,
                "state": s.state,
                "reason": s.reason,
                "message": truncated(s.message),
            }
            for s in task.statuses
        ],
    }


def row(cluster: ClusterView, framework: mesos.FrameworkInfo, task: mesos.Task) -> Document:
    """Return a task as the lists show it."""
    agent = cluster.agents.get(task.agent_id.value)
    latest = task.statuses[-1] if task.statuses else None
    return {
        "id": task.task_id.value,
        "name": truncated(task.name),
        "framework_id": task.framework_id.value,
        "framework_name": truncated(framework.name),
        "agent_id": task.agent_id.value,
        "host": truncated(agent.info.hostname) if agent else None,
        "state": task.state,
        "held": quantities.to_numbers(from_wire(task.resources).scalars),
        "changed_at": latest.timestamp if latest else None,
        "message": truncated(latest.message) if latest else "",
    }


def _ended(framework: Framework) -> list[mesos.Task]:
    return [*framework.unreachable_tasks.values(), *reversed(framework.completed_tasks)]


def _sandbox(task: mesos.Task) -> str:
    """Return the path of a task's sandbox, as its agent's /files knows it."""
    executor = (task.executor_id or task.task_id).value
    path = f"/frameworks/{task.framework_id.value}/executors/{executor}/runs/latest"
    containers = (s.container_status.container_id for s in task.statuses if s.container_status)
    is_in_a_group = any(container and container.parent for container in containers)
    return f"{path}/tasks/{task.task_id.value}" if is_in_a_group else path
