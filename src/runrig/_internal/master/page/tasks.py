"""The tasks of a framework or an agent, and one task in full."""

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.state.records import Framework
from runrig._internal.master.core.views import ClusterView
from runrig._internal.master.page.reading import ROWS, Reading, brief, those
from runrig._internal.resources import from_wire, quantities
from runrig._internal.server.api.documents import Document
from runrig.wire import mesos

_WITHOUT_FAULT = ("TASK_FINISHED", "TASK_KILLED")


async def of_framework(reading: Reading) -> Document:
    """Those that the master holds, newest first; or with `ended`, failures first."""
    framework, search, cluster = reading.framework(), reading.search, reading.cluster
    info = framework.info

    def is_wanted(task: mesos.Task) -> bool:
        found = search in task.name.lower() or search in task.task_id.value.lower()
        return found and reading.shows_task(info, task)

    if reading.query.get("ended"):
        ended = await those(_ended(framework), is_wanted)
        ended.sort(key=lambda task: task.state in _WITHOUT_FAULT)
        return reading.page(ended, lambda task: row(cluster, info, task))
    held = list(reversed(framework.tasks.values()))
    if search or not reading.caller.may_all("view_tasks"):
        held = await those(held, lambda task: is_wanted(task.message))
    return reading.page(held, lambda task: row(cluster, info, task.message))


async def of_agent(reading: Reading) -> Document:
    agent = reading.cluster.agents.get(reading.query.get("agent", ""))
    held = list(reversed(agent.tasks.values())) if agent else []
    shown = await those(held, lambda task: reading.shows_task(task.framework.info, task.message))
    return reading.page(shown, lambda task: row(reading.cluster, task.framework.info, task.message))


async def one(reading: Reading) -> Document:
    framework, wanted = reading.framework(), reading.query.get("task", "")
    if held := framework.tasks.get(wanted):
        found = [held.message]
    else:
        found = await those(_ended(framework), lambda task: task.task_id.value == wanted)
    if not found or not reading.shows_task(framework.info, task := found[0]):
        raise Refusal(
            f"The master remembers no task {wanted[:200]!r} of this framework", ErrorCode.NOT_FOUND
        )
    labels = task.labels.labels[:ROWS] if task.labels else ()
    return row(reading.cluster, framework.info, task) | {
        "user": brief(task.user or framework.info.user),
        "sandbox": _sandbox(task),
        "labels": [{"key": brief(label.key), "value": brief(label.value)} for label in labels],
        "statuses": [
            {"at": s.timestamp, "state": s.state, "reason": s.reason, "message": brief(s.message)}
            for s in task.statuses
        ],
    }


def row(cluster: ClusterView, framework: mesos.FrameworkInfo, task: mesos.Task) -> Document:
    agent = cluster.agents.get(task.agent_id.value)
    latest = task.statuses[-1] if task.statuses else None
    return {
        "id": task.task_id.value,
        "name": brief(task.name),
        "framework_id": task.framework_id.value,
        "framework_name": brief(framework.name),
        "agent_id": task.agent_id.value,
        "host": brief(agent.info.hostname) if agent else None,
        "state": task.state,
        "held": quantities.to_numbers(from_wire(task.resources).scalars),
        "changed_at": latest.timestamp if latest else None,
        "message": brief(latest.message) if latest else "",
    }


def _ended(framework: Framework) -> list[mesos.Task]:
    return [*framework.unreachable_tasks.values(), *reversed(framework.completed_tasks)]


def _sandbox(task: mesos.Task) -> str:
    executor = (task.executor_id or task.task_id).value
    path = f"/frameworks/{task.framework_id.value}/executors/{executor}/runs/latest"
    containers = (s.container_status.container_id for s in task.statuses if s.container_status)
    is_in_a_group = any(container and container.parent for container in containers)
    return f"{path}/tasks/{task.task_id.value}" if is_in_a_group else path
