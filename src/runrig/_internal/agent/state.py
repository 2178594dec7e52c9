"""The agent's state as the v1 API, `/state` and the metrics show it."""

import functools
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.executors.custom import CustomExecutor
from runrig._internal.agent.core.framework import Executor, Framework, Task
from runrig._internal.auth.authorized_view import AuthorizedView
from runrig._internal.net.link.messages import AGENT_CAPABILITIES
from runrig._internal.resources import Format, Resources, from_wire, to_wire, unreserved
from runrig._internal.resources.summary import by_reservation, summarise, summarise_attributes
from runrig._internal.server.api import v0_models
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire._redaction import without_secrets
from runrig.wire.states import TERMINAL_TASK_STATES


def _allocated_to(container: Executor) -> Resources:
    parts = (container.info.resources, *(task.info.resources for task in container.live_tasks))
    return Resources.sum(map(from_wire, parts))


def _allocated(agent: Agent) -> Resources:
    return Resources.sum(map(_allocated_to, agent.running.values()))


def _frameworks(view: AuthorizedView, *groups: dict[str, Framework]) -> list[Framework]:
    """Return the frameworks that the caller may see.

    A caller who sees only their own work finds it in any framework, such as the job queue.
    """
    return [
        framework
        for group in groups
        for framework in group.values()
        if view.framework(framework.info)
        or (view.caller.own_only and _visible(view, _all_executors(framework)))
    ]


def _all_frameworks(agent: Agent, view: AuthorizedView) -> list[Framework]:
    return _frameworks(view, agent.frameworks, agent.completed_frameworks)


def _all_executors(framework: Framework) -> list[Executor]:
    return [*framework.completed_executors, *framework.executors.values()]


def _visible(view: AuthorizedView, executors: Iterable[Executor]) -> list[Executor]:
    """Return those of these executors that the caller may see."""
    return [c for c in executors if view.executor(c.framework.info, c.info)]


def _is_queued(task: Task) -> bool:
    return isinstance(task.executor, CustomExecutor) and task.id in task.executor.queued


def listed_sandbox(agent: Agent, framework_id: str, executor_id: str) -> str | None:
    """Return the sandbox of an executor's newest container that is listed. Safe in a thread."""
    framework = agent.frameworks.get(framework_id) or agent.completed_frameworks.get(framework_id)
    for container in reversed(_all_executors(framework) if framework else []):
        if container.info.executor_id.value == executor_id:
            return container.sandbox.directory
    return None


# v1


def get_frameworks(agent: Agent, view: AuthorizedView) -> Document:
    def listed(frameworks: dict[str, Framework]) -> list[Document]:
        return [{"framework_info": framework.info} for framework in _frameworks(view, frameworks)]

    return {
        "frameworks": listed(agent.frameworks),
        "completed_frameworks": listed(agent.completed_frameworks),
    }


def get_executors(agent: Agent, view: AuthorizedView) -> Document:
    def listed(executors: Iterable[Executor]) -> Rows:
        infos = list(map(_shown_info, _visible(view, executors)))
        return Rows(infos, lambda info: {"executor_info": without_secrets(info)})

    frameworks = _all_frameworks(agent, view)
    return {
        "executors": listed(c for f in frameworks for c in f.executors.values()),
        "completed_executors": listed(c for f in frameworks for c in f.completed_executors),
    }


def _shown_info(container: Executor) -> mesos.ExecutorInfo:
    """Return an executor's info.

    As in Mesos, a command task's command, with its secrets, is hidden.
    """
    info = container.info
    return info if isinstance(container, CustomExecutor) else replace(info, command=None)


def get_tasks(agent: Agent, view: AuthorizedView) -> Document:
    lists: dict[str, list[mesos.Task]] = {
        f"{name}_tasks": [] for name in ("queued", "launched", "terminated", "completed")
    }
    for framework in _all_frameworks(agent, view):
        for task in framework.tasks.values():
            name = "terminated" if task.ended else "queued" if _is_queued(task) else "launched"
            lists[f"{name}_tasks"] += view.tasks(framework.info, [task.record()])
        for container in _all_executors(framework):
            lists["completed_tasks"] += view.tasks(framework.info, container.completed_tasks)
    return {name: Rows(tasks, without_secrets) for name, tasks in lists.items()}


def get_state(agent: Agent, view: AuthorizedView) -> Document:
    return {
        "get_tasks": get_tasks(agent, view),
        "get_executors": get_executors(agent, view),
        "get_frameworks": get_frameworks(agent, view),
    }


def get_operations(agent: Agent, view: AuthorizedView) -> Document:
    operations = agent.operations.updates.unacknowledged.values()
    return {"operations": Rows(list(filter(view.operation, operations)))}


def get_agent(agent: Agent, view: AuthorizedView) -> Document:
    document: Document = {"agent_info": view.agent_info(agent.info)}
    if agent.drain:
        config, since = agent.drain
        started = mesos.TimeInfo(int(since * 1e9))
        document |= {"drain_config": config, "estimated_drain_start_time": started}
    return document


# v0


def v0_state(agent: Agent, view: AuthorizedView) -> Document:
    """Return the document of the endpoint `/state`."""
    info, total, allocated = agent.info, agent.operations.total, _allocated(agent)
    reserved = by_reservation(view.resources(total))
    return {
        "id": agent.context.agent_id,
        "pid": f"slave(1)@{agent.context.settings.ip}:{info.port}",
        "hostname": info.hostname,
        "capabilities": AGENT_CAPABILITIES,
        "resources": summarise(total),
        "reserved_resources": {role: summarise(part) for role, part in reserved.items()},
        "unreserved_resources": summarise(unreserved(total)),
        "reserved_resources_full": {
            role: to_wire(part, Format.ENDPOINT) for role, part in reserved.items()
        },
        "unreserved_resources_full": to_wire(unreserved(total), Format.ENDPOINT),
        "reserved_resources_allocated": {
            role: summarise(part)
            for role, part in by_reservation(view.resources(allocated)).items()
        },
        "unreserved_resources_allocated": summarise(unreserved(allocated)),
        "resource_providers": [],
        "attributes": summarise_attributes(info.attributes),
        **_present(domain=info.domain, master_hostname=agent.master and agent.master.hostname),
        **_present(drain_config=agent.drain and agent.drain[0]),
        "frameworks": _v0_frameworks(view, agent.frameworks),
        "completed_frameworks": _v0_frameworks(view, agent.completed_frameworks),
    }


def _present(**fields: object) -> Document:
    """Return the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def _v0_frameworks(view: AuthorizedView, frameworks: dict[str, Framework]) -> Rows:
    return Rows([_v0_framework(view, f) for f in _frameworks(view, frameworks)], nested=True)


def _v0_framework(view: AuthorizedView, framework: Framework) -> Document:
    info, executor = framework.info, functools.partial(_v0_executor, view)
    running = _visible(view, framework.executors.values())
    return {
        "id": framework.id,
        "name": info.name,
        "user": info.user,
        "failover_timeout": info.failover_timeout or 0.0,
        "checkpoint": bool(info.checkpoint),
        "hostname": info.hostname or "",
        **_present(principal=info.principal),
        **({"roles": info.roles} if info.roles else {"role": info.role or "*"}),
        "executors": Rows(list(map(executor, running)), nested=True),
        "completed_executors": Rows(
            _visible(view, framework.completed_executors), executor, nested=True
        ),
    }


def _v0_executor(view: AuthorizedView, container: Executor) -> Document:
    info, framework = container.info, container.framework.info
    tasks = view.tasks(framework, [task.record() for task in container.tasks.values()])
    completed = view.tasks(framework, container.completed_tasks)
    queued = container.queued if isinstance(container, CustomExecutor) else {}
    running = {task.id for task in container.live_tasks} - queued.keys()
    ended = [task for task in tasks if task.state in TERMINAL_TASK_STATES]
    everything = [*completed, *tasks]
    return {
        "id": info.executor_id.value,
        "name": info.name or "",
        "source": info.source or "",
        "container": container.id,
        "directory": container.sandbox.directory,
        "resources": summarise(_allocated_to(container)),
        **_present(role=_role(info.resources or (everything[0].resources if everything else ()))),
        **_present(labels=info.labels and info.labels.labels),
        "tasks": Rows([task for task in tasks if task.task_id.value in running], v0_models.task),
        "queued_tasks": Rows(
            [task for task in tasks if task.task_id.value in queued], v0_models.task
        ),
        "completed_tasks": Rows([*completed, *ended], v0_models.task),
    }


def _role(resources: tuple[mesos.Resource, ...]) -> str | None:
    allocation = resources[0].allocation_info if resources else None
    return allocation.role if allocation else None


# Metrics


def metrics(agent: Agent) -> dict[str, float]:
    """Return the agent's metrics, under Mesos's names."""
    counts = agent.context.counts
    live = Counter(task.state for f in agent.frameworks.values() for task in f.tasks.values())
    phases = Counter(map(_phase, agent.running.values()))
    values: dict[str, float] = {
        "registered": agent.context.registered,
        "frameworks_active": len(agent.frameworks),
        "container_launch_errors": counts["launch_errors"],
        "executors_terminated": counts["executors_terminated"],
    }
    for phase in ("registering", "running", "terminating"):
        values[f"executors_{phase}"] = phases[phase]
    for state in ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"):
        values[state.lower().replace("task", "tasks")] = live[state]
    for outcome in ("finished", "failed", "killed", "lost", "gone"):
        values[f"tasks_{outcome}"] = counts[f"TASK_{outcome.upper()}"]
    total, allocated = agent.operations.total.scalars, _allocated(agent).scalars
    for name in ("cpus", "gpus", "mem", "disk"):
        whole, used = total.get(name, 0) / 1000, allocated.get(name, 0) / 1000
        values |= {f"{name}_total": whole, f"{name}_used": used}
        values[f"{name}_percent"] = used / whole if whole else 0
    values |= agent.use.total().metrics
    return {f"slave/{name}": float(value) for name, value in values.items()}


def _phase(container: Executor) -> str:
    if container.terminating:
        return "terminating"
    waiting = isinstance(container, CustomExecutor) and not container.has_subscribed
    return "registering" if waiting else "running"
