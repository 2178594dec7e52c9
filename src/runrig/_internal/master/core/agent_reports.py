"""Taking what a registering agent reports as the truth about it."""

from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.master.core import frameworks, operations, registry, tasks
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.reconciliation import latest_status
from runrig._internal.master.core.records import (
    Agent,
    Executor,
    Framework,
    Operation,
    Task,
    is_queue,
    roles_of,
)
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, ResourceError, Resources, from_wire
from runrig._internal.resources.conversions import Conversion
from runrig._internal.resources.names import role_problem
from runrig.wire import mesos
from runrig.wire.states import TERMINAL_TASK_STATES


class Holding(NamedTuple):
    message: mesos.Task | mesos.ExecutorInfo
    role: str | None
    resources: Resources


class Report(NamedTuple):
    total: Resources
    frameworks: dict[str, mesos.FrameworkInfo]
    tasks: dict[tuple[str, str], Holding]
    executors: dict[tuple[str, str], Holding]
    operations: dict[bytes, mesos.Operation]
    standings: dict[tuple[str, str], messages.TaskPriority]


def read(register: messages.Register) -> Report:
    """Raises ResourceError if the report does not add up."""
    total = from_wire(register.total)
    infos = {info.id.value: info for info in register.frameworks if info.id}

    def holding(message: mesos.Task | mesos.ExecutorInfo) -> Holding:
        ended = isinstance(message, mesos.Task) and message.state in TERMINAL_TASK_STATES
        role = next((r.allocation_info.role for r in message.resources if r.allocation_info), None)
        return Holding(
            message, role, NOTHING if ended else from_wire(message.resources).as_in(total)
        )

    report = Report(
        total,
        infos,
        {(t.framework_id.value, t.task_id.value): holding(t) for t in register.tasks},
        {
            (e.framework_id.value, e.executor_id.value): holding(e)
            for e in register.executors
            if e.framework_id
        },
        {operation.uuid.value: operation for operation in register.operations},
        {(s.framework_id, s.task_id): s for s in register.standings},
    )
    left = total
    for (framework_id, name), (_, role, resources) in (
        *report.tasks.items(),
        *report.executors.items(),
    ):
        if framework_id not in infos or (resources and (not role or role_problem(role))):
            raise ResourceError(f"{name!r} is reported without its framework or a valid role")
        left = left - resources + resources.where(lambda kind: kind.shared)
    for info in infos.values():
        if problem := next(filter(None, map(role_problem, roles_of(info))), None):
            raise ResourceError(problem)
    return report


def unknown_frameworks(cluster: Cluster, report: Report) -> dict[str, registry.StoredFramework]:
    """Those that are to be adopted."""
    working = dict.fromkeys(key[0] for key in (*report.tasks, *report.executors))
    return {
        name: registry.StoredFramework(report.frameworks[name], cluster.now)
        for name in working
        if name not in cluster.frameworks and name not in cluster.removed_frameworks
    }


def adopt(cluster: Cluster, agent: Agent, report: Report) -> None:
    """The agent must have no offers. Afterwards it is sent again what it may have missed."""
    for stored in unknown_frameworks(cluster, report).values():
        frameworks.recover(cluster, stored)
    _drop_what_is_missing(cluster, agent, report)
    # With everything freed, the total can be replaced whatever the difference is.
    for task in agent.tasks.values():
        tasks.free(cluster, task)
    earlier_roles = {key: executor.role for key, executor in agent.executors.items()}
    for executor in list(agent.executors.values()):
        tasks.forget_executor(cluster, executor)
    cluster.allocator.convert(agent.ledger, Conversion(agent.ledger.total, report.total))
    agent.failed_gpus_held = NOTHING

    leaving: dict[str, Resources] = {}
    for (framework_id, _), holding in (*report.executors.items(), *report.tasks.items()):
        if (framework := cluster.frameworks.get(framework_id)) is None:
            leaving[framework_id] = leaving.get(framework_id, NOTHING) + holding.resources
        elif isinstance(holding.message, mesos.Task):
            _adopt_task(cluster, agent, framework, holding.message, holding, report)
        else:  # An executor without resources has no stamp, but its tasks do.
            info = holding.message
            role = holding.role or earlier_roles.get((framework_id, info.executor_id.value))
            role = role or next(iter(roles_of(framework.info)), "*")
            tasks.add_executor(cluster, Executor(info, framework, agent, role, holding.resources))
    for framework_id, resources in leaving.items():
        frameworks.shut_down_on(cluster, agent, framework_id, resources)
    for message in report.operations.values():
        framework = (
            cluster.frameworks.get(message.framework_id.value) if message.framework_id else None
        )
        operations.add(Operation(message, framework, agent))
    for framework_id, known_there in report.frameworks.items():
        if (framework := cluster.frameworks.get(framework_id)) and framework.info != known_there:
            cluster.outbox.order(agent, messages.UpdateFramework(framework.info))


def _drop_what_is_missing(cluster: Cluster, agent: Agent, report: Report) -> None:
    reason: mesos.TaskStatusReason = "REASON_AGENT_RESTARTED"
    text = "Its agent came back without it"
    for key, task in list(agent.tasks.items()):
        if key not in report.tasks:
            state: mesos.TaskState = "TASK_GONE" if task.message.statuses else "TASK_DROPPED"
            tasks.end(cluster, task, state, reason, text)
    for framework, task_id in list(cluster.unreachable_tasks.get(agent.id, ())):
        if (framework.id, task_id) not in report.tasks:
            status = tasks.end_unreachable(cluster, framework, task_id, "TASK_GONE", reason, text)
            if status.state != "TASK_LOST":  # That was said when the agent fell silent.
                cluster.outbox.tell_status(framework, status)
    for key in [key for key in agent.executors if key not in report.executors]:
        tasks.executor_exited(cluster, agent, messages.ExecutorExited(*key))
    for uuid, operation in list(agent.operations.items()):
        if uuid in report.operations:
            operations.forget(cluster, operation)
        else:
            operations.give_up(
                cluster, operation, "OPERATION_DROPPED", "It did not reach the agent"
            )
    for framework_id in list(agent.leaving):
        frameworks.ended_on(cluster, agent, framework_id)


def _adopt_task(
    cluster: Cluster,
    agent: Agent,
    framework: Framework,
    message: mesos.Task,
    holding: Holding,
    report: Report,
) -> None:
    task_id = message.task_id.value
    if task := agent.tasks.get((framework.id, task_id)):
        _tell_queue_of_end(cluster, task, message)
        if task.message.state in TERMINAL_TASK_STATES:
            return
        cluster.count_task(framework, task.message.state, -1)
        cluster.count_task(framework, message.state)
        task.message, task.resources = replace(task.message, state=message.state), holding.resources
        tasks.allocate(cluster, task)
        if task.kill:
            cluster.outbox.order(agent, task.kill)
        return
    began = message.statuses[0].timestamp if message.statuses else None
    started_at = began if began and 0 < began < cluster.now else cluster.now
    task = Task(message, framework, agent, holding.role or "*", holding.resources, started_at)
    if standing := report.standings.get((framework.id, task_id)):
        task.priority, task.gang_id = standing.priority, standing.gang_id
    tasks.add(cluster, task)
    if task.is_disowned:
        tasks.kill(cluster, task, None)
        return
    if task_id in framework.unreachable_tasks:
        tasks.pop_unreachable(cluster, framework, task_id)
    _tell_queue_of_end(cluster, task, message)
    was_given_up = agent.id not in cluster.expected_agents
    if was_given_up and task.resources:  # If it has ended, its own update is about to follow.
        status = latest_status(
            cluster.now, message, "REASON_AGENT_REREGISTERED", "Its agent has returned"
        )
        cluster.outbox.tell_status(framework, status)


def _tell_queue_of_end(cluster: Cluster, task: Task, reported: mesos.Task) -> None:
    """The agent's own update may wait behind others, while the queue starts a replacement."""
    has_ended = reported.state in TERMINAL_TASK_STATES
    if not has_ended or task.is_disowned or not is_queue(task.framework.info):
        return
    if final := next((each for each in reported.statuses if each.state == reported.state), None):
        task.final_status = final
        cluster.outbox.tell_status(task.framework, tasks.retold(final, "REASON_AGENT_REREGISTERED"))
