"""The agent's state as the v1 API, `/state` and the metrics show it."""

import functools
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.container import Executor
from runrig._internal.agent.core.executors.custom import CustomExecutor
from runrig._internal.agent.core.framework import Framework
from runrig._internal.agent.core.task import Task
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


def _frameworks(sight: AuthorizedView, *groups: dict[str, Framework]) -> list[Framework]:
    """A caller who sees only their own finds it in any framework, such as the job queue."""
    return [
        framework
        for group in groups
        for framework in group.values()
        if sight.framework(framework.info)
        or (sight.caller.own_only and _containers(sight, _all_containers(framework)))
    ]


def _all_frameworks(agent: Agent, sight: AuthorizedView) -> list[Framework]:
    return _frameworks(sight, agent.frameworks, agent.completed_frameworks)


def _all_containers(framework: Framework) -> list[Executor]:
    return [*framework.completed_containers, *framework.containers.values()]


def _containers(sight: AuthorizedView, containers: Iterable[Executor]) -> list[Executor]:
    return [c for c in containers if sight.executor(c.framework.info, c.info)]


def _is_queued(task: Task) -> bool:
    return isinstance(task.container, CustomExecutor) and task.id in task.container.queued


def listed_sandbox(agent: Agent, framework_id: str, executor_id: str) -> str | None:
    """The sandbox of the executor's newest container that is still listed. Safe in a thread."""
    framework = agent.frameworks.get(framework_id) or agent.completed_frameworks.get(framework_id)
    for container in reversed(_all_containers(framework) if framework else []):
        if container.info.executor_id.value == executor_id:
            return container.sandbox.directory
    return None


# v1


def get_frameworks(agent: Agent, sight: AuthorizedView) -> Document:
    def listed(frameworks: dict[str, Framework]) -> list[Document]:
        return [{"framework_info": framework.info} for framework in _frameworks(sight, frameworks)]

    return {
        "frameworks": listed(agent.frameworks),
        "completed_frameworks": listed(agent.completed_frameworks),
    }


def get_executors(agent: Agent, sight: AuthorizedView) -> Document:
    def listed(containers: Iterable[Executor]) -> Rows:
        infos = list(map(_shown_info, _containers(sight, containers)))
        return Rows(infos, lambda info: {"executor_info": without_secrets(info)})

    frameworks = _all_frameworks(agent, sight)
    return {
        "executors": listed(c for f in frameworks for c in f.containers.values()),
        "completed_executors": listed(c for f in frameworks for c in f.completed_containers),
    }


def _shown_info(container: Executor) -> mesos.ExecutorInfo:
    """A command task's environment may hold secrets, and Mesos does not show it either."""
    info = container.info
    return info if isinstance(container, CustomExecutor) else replace(info, command=None)


def get_tasks(agent: Agent, sight: AuthorizedView) -> Document:
    lists: dict[str, list[mesos.Task]] = {
        f"{name}_tasks": [] for name in ("queued", "launched", "terminated", "completed")
    }
    for framework in _all_frameworks(agent, sight):
        for task in framework.tasks.values():
            name = "terminated" if task.ended else "queued" if _is_queued(task) else "launched"
            lists[f"{name}_tasks"] += sight.tasks(framework.info, [task.record()])
        for container in _all_containers(framework):
            lists["completed_tasks"] += sight.tasks(framework.info, container.completed_tasks)
    return {name: Rows(tasks, without_secrets) for name, tasks in lists.items()}


def get_state(agent: Agent, sight: AuthorizedView) -> Document:
    return {
        "get_tasks": get_tasks(agent, sight),
        "get_executors": get_executors(agent, sight),
        "get_frameworks": get_frameworks(agent, sight),
    }


def get_operations(agent: Agent, sight: AuthorizedView) -> Document:
    operations = agent.operations.feedback.unacknowledged.values()
    return {"operations": Rows(list(filter(sight.operation, operations)))}


def get_agent(agent: Agent, sight: AuthorizedView) -> Document:
    document: Document = {"agent_info": sight.agent_info(agent.info)}
    if agent.drain:
        config, since = agent.drain
        started = mesos.TimeInfo(int(since * 1e9))
        document |= {"drain_config": config, "estimated_drain_start_time": started}
    return document


# v0


def v0_state(agent: Agent, sight: AuthorizedView) -> Document:
    info, total, allocated = agent.info, agent.operations.total, _allocated(agent)
    reserved = by_reservation(sight.resources(total))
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
            for role, part in by_reservation(sight.resources(allocated)).items()
        },
        "unreserved_resources_allocated": summarise(unreserved(allocated)),
        "resource_providers": [],
        "attributes": summarise_attributes(info.attributes),
        **_present(domain=info.domain, master_hostname=agent.master and agent.master.hostname),
        **_present(drain_config=agent.drain and agent.drain[0]),
        "frameworks": _v0_frameworks(sight, agent.frameworks),
        "completed_frameworks": _v0_frameworks(sight, agent.completed_frameworks),
    }


def _present(**fields: object) -> Document:
    return {name: value for name, value in fields.items() if value is not None}


def _v0_frameworks(sight: AuthorizedView, frameworks: dict[str, Framework]) -> Rows:
    return Rows([_v0_framework(sight, f) for f in _frameworks(sight, frameworks)], nested=True)


def _v0_framework(sight: AuthorizedView, framework: Framework) -> Document:
    info, executor = framework.info, functools.partial(_v0_executor, sight)
    running = _containers(sight, framework.containers.values())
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
            _containers(sight, framework.completed_containers), executor, nested=True
        ),
    }


def _v0_executor(sight: AuthorizedView, container: Executor) -> Document:
    info, framework = container.info, container.framework.info
    tasks = sight.tasks(framework, [task.record() for task in container.tasks.values()])
    completed = sight.tasks(framework, container.completed_tasks)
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
    stamp = resources[0].allocation_info if resources else None
    return stamp.role if stamp else None


# Metrics


def metrics(agent: Agent) -> dict[str, float]:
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
    for ending in ("finished", "failed", "killed", "lost", "gone"):
        values[f"tasks_{ending}"] = counts[f"TASK_{ending.upper()}"]
    total, allocated = agent.operations.total.scalars, _allocated(agent).scalars
    for name in ("cpus", "gpus", "mem", "disk"):
        whole, used = total.get(name, 0) / 1000, allocated.get(name, 0) / 1000
        values |= {f"{name}_total": whole, f"{name}_used": used}
        values[f"{name}_percent"] = used / whole if whole else 0
    return {f"slave/{name}": float(value) for name, value in values.items()}


def _phase(container: Executor) -> str:
    if container.terminating:
        return "terminating"
    waiting = isinstance(container, CustomExecutor) and not container.has_subscribed
    return "registering" if waiting else "running"
