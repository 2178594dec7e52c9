"""The agent's state as the v1 API, `/state` and the metrics show it."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from runrig.agent.core.agent import Agent
from runrig.agent.core.container import Container
from runrig.agent.core.executor import Executor
from runrig.agent.core.framework import Framework
from runrig.agent.core.task import Task
from runrig.link.messages import AGENT_CAPABILITIES
from runrig.resources import Format, Resources, from_wire, to_wire
from runrig.resources.summary import by_reservation, summarise, summarise_attributes, unreserved
from runrig.server import v0_models
from runrig.server.documents import Document, Rows
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES


def allocated_to(container: Container) -> Resources:
    parts = (container.info.resources, *(task.info.resources for task in container.live_tasks))
    return Resources.sum(map(from_wire, parts))


def _allocated(agent: Agent) -> Resources:
    return Resources.sum(map(allocated_to, agent.running.values()))


def _all_frameworks(agent: Agent) -> list[Framework]:
    return [*agent.frameworks.values(), *agent.completed_frameworks.values()]


def _is_queued(task: Task) -> bool:
    return isinstance(task.container, Executor) and task.id in task.container.queued


# v1


def get_frameworks(agent: Agent) -> Document:
    def listed(frameworks: dict[str, Framework]) -> list[Document]:
        return [{"framework_info": framework.info} for framework in frameworks.values()]

    return {
        "frameworks": listed(agent.frameworks),
        "completed_frameworks": listed(agent.completed_frameworks),
    }


def get_executors(agent: Agent) -> Document:
    def listed(containers: Iterable[Container]) -> Rows:
        return Rows([_shown_info(item) for item in containers], lambda i: {"executor_info": i})

    frameworks = _all_frameworks(agent)
    return {
        "executors": listed(c for f in frameworks for c in f.containers.values()),
        "completed_executors": listed(c for f in frameworks for c in f.completed_containers),
    }


def _shown_info(container: Container) -> mesos.ExecutorInfo:
    """A command task's environment may hold secrets, and Mesos does not show it either."""
    info = container.info
    return info if isinstance(container, Executor) else replace(info, command=None)


def get_tasks(agent: Agent) -> Document:
    frameworks = _all_frameworks(agent)
    tasks = [task for framework in frameworks for task in framework.tasks.values()]
    containers = [c for f in frameworks for c in (*f.completed_containers, *f.containers.values())]
    return {
        "queued_tasks": Rows([task.record() for task in tasks if _is_queued(task)]),
        "launched_tasks": Rows([t.record() for t in tasks if not (t.ended or _is_queued(t))]),
        "terminated_tasks": Rows([task.record() for task in tasks if task.ended]),
        "completed_tasks": Rows([task for c in containers for task in c.completed_tasks]),
    }


def get_state(agent: Agent) -> Document:
    return {
        "get_tasks": get_tasks(agent),
        "get_executors": get_executors(agent),
        "get_frameworks": get_frameworks(agent),
    }


def get_operations(agent: Agent) -> Document:
    return {"operations": Rows(list(agent.operations.feedback.unacknowledged.values()))}


def get_agent(agent: Agent) -> Document:
    if not agent.drain:
        return {"agent_info": agent.info}
    config, since = agent.drain
    started = mesos.TimeInfo(int(since * 1e9))
    return {"agent_info": agent.info, "drain_config": config, "estimated_drain_start_time": started}


# v0


def v0_state(agent: Agent) -> Document:
    info, total, allocated = agent.info, agent.operations.total, _allocated(agent)
    reserved = by_reservation(total)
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
            role: summarise(part) for role, part in by_reservation(allocated).items()
        },
        "unreserved_resources_allocated": summarise(unreserved(allocated)),
        "resource_providers": [],
        "attributes": summarise_attributes(info.attributes),
        **_present(domain=info.domain, master_hostname=agent.master and agent.master.hostname),
        **_present(drain_config=agent.drain and agent.drain[0]),
        "frameworks": _v0_frameworks(agent.frameworks),
        "completed_frameworks": _v0_frameworks(agent.completed_frameworks),
    }


def _present(**fields: object) -> Document:
    return {name: value for name, value in fields.items() if value is not None}


def _v0_frameworks(frameworks: dict[str, Framework]) -> Rows:
    return Rows([_v0_framework(framework) for framework in frameworks.values()], nested=True)


def _v0_framework(framework: Framework) -> Document:
    info = framework.info
    return {
        "id": framework.id,
        "name": info.name,
        "user": info.user,
        "failover_timeout": info.failover_timeout or 0.0,
        "checkpoint": bool(info.checkpoint),
        "hostname": info.hostname or "",
        **_present(principal=info.principal),
        **({"roles": info.roles} if info.roles else {"role": info.role or "*"}),
        "executors": Rows(list(map(_v0_executor, framework.containers.values())), nested=True),
        "completed_executors": Rows(list(framework.completed_containers), _v0_executor, True),
    }


def _v0_executor(container: Container) -> Document:
    info = container.info
    tasks = [task.record() for task in container.tasks.values()]
    queued = container.queued if isinstance(container, Executor) else {}
    running = {task.id for task in container.live_tasks} - queued.keys()
    ended = [task for task in tasks if task.state in TERMINAL_TASK_STATES]
    everything = [*container.completed_tasks, *tasks]
    return {
        "id": info.executor_id.value,
        "name": info.name or "",
        "source": info.source or "",
        "container": container.id,
        "directory": container.sandbox.directory,
        "resources": summarise(allocated_to(container)),
        **_present(role=_role(info.resources or (everything[0].resources if everything else ()))),
        **_present(labels=info.labels and info.labels.labels),
        "tasks": Rows([task for task in tasks if task.task_id.value in running], v0_models.task),
        "queued_tasks": Rows(
            [task for task in tasks if task.task_id.value in queued], v0_models.task
        ),
        "completed_tasks": Rows([*container.completed_tasks, *ended], v0_models.task),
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


def _phase(container: Container) -> str:
    if container.terminating:
        return "terminating"
    waiting = isinstance(container, Executor) and not container.has_subscribed
    return "registering" if waiting else "running"
