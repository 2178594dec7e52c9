"""Tasks, executors and their statuses."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Default, Enum, Int32, Int64, UInt32, UInt64, WireMessage
from runrig.wire.mesos._common import (
    AgentID,
    DurationInfo,
    ExecutorID,
    FrameworkID,
    Labels,
    TaskID,
    TimeInfo,
    Value,
)
from runrig.wire.mesos._containers import (
    CommandInfo,
    ContainerInfo,
    ContainerStatus,
    NetworkProtocol,
)
from runrig.wire.mesos._resources import Resource

DriverStatus = Annotated[
    Literal["DRIVER_NOT_STARTED", "DRIVER_RUNNING", "DRIVER_ABORTED", "DRIVER_STOPPED"],
    Enum("Status", DRIVER_NOT_STARTED=1),
]
TaskState = Annotated[
    Literal[
        "TASK_STARTING",
        "TASK_RUNNING",
        "TASK_FINISHED",
        "TASK_FAILED",
        "TASK_KILLED",
        "TASK_LOST",
        "TASK_STAGING",
        "TASK_ERROR",
        "TASK_KILLING",
        "TASK_DROPPED",
        "TASK_UNREACHABLE",
        "TASK_GONE",
        "TASK_GONE_BY_OPERATOR",
        "TASK_UNKNOWN",
    ],
    Enum("TaskState"),
]
CheckType = Annotated[Literal["UNKNOWN", "COMMAND", "HTTP", "TCP"], Enum("CheckInfo.Type")]
HealthCheckType = Annotated[Literal["UNKNOWN", "COMMAND", "HTTP", "TCP"], Enum("HealthCheck.Type")]
ExecutorType = Annotated[Literal["UNKNOWN", "DEFAULT", "CUSTOM"], Enum("ExecutorInfo.Type")]
TaskStatusSource = Annotated[
    Literal["SOURCE_MASTER", "SOURCE_AGENT", "SOURCE_EXECUTOR"], Enum("TaskStatus.Source")
]
TaskStatusReason = Annotated[
    Literal[
        "REASON_COMMAND_EXECUTOR_FAILED",
        "REASON_EXECUTOR_TERMINATED",
        "REASON_EXECUTOR_UNREGISTERED",
        "REASON_FRAMEWORK_REMOVED",
        "REASON_GC_ERROR",
        "REASON_INVALID_FRAMEWORKID",
        "REASON_INVALID_OFFERS",
        "REASON_MASTER_DISCONNECTED",
        "REASON_CONTAINER_LIMITATION_MEMORY",
        "REASON_RECONCILIATION",
        "REASON_AGENT_DISCONNECTED",
        "REASON_AGENT_REMOVED",
        "REASON_AGENT_RESTARTED",
        "REASON_AGENT_UNKNOWN",
        "REASON_TASK_INVALID",
        "REASON_TASK_UNAUTHORIZED",
        "REASON_TASK_UNKNOWN",
        "REASON_CONTAINER_PREEMPTED",
        "REASON_RESOURCES_UNKNOWN",
        "REASON_CONTAINER_LIMITATION",
        "REASON_CONTAINER_LIMITATION_DISK",
        "REASON_CONTAINER_LAUNCH_FAILED",
        "REASON_CONTAINER_UPDATE_FAILED",
        "REASON_EXECUTOR_REGISTRATION_TIMEOUT",
        "REASON_EXECUTOR_REREGISTRATION_TIMEOUT",
        "REASON_TASK_GROUP_INVALID",
        "REASON_TASK_GROUP_UNAUTHORIZED",
        "REASON_IO_SWITCHBOARD_EXITED",
        "REASON_TASK_CHECK_STATUS_UPDATED",
        "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED",
        "REASON_TASK_KILLED_DURING_LAUNCH",
        "REASON_AGENT_REMOVED_BY_OPERATOR",
        "REASON_AGENT_REREGISTERED",
        "REASON_MAX_COMPLETION_TIME_REACHED",
        "REASON_AGENT_DRAINING",
    ],
    Enum("TaskStatus.Reason"),
]
DiscoveryVisibility = Annotated[
    Literal["FRAMEWORK", "CLUSTER", "EXTERNAL"], Enum("DiscoveryInfo.Visibility")
]


class CheckInfo(WireMessage, frozen=True):
    class Command(WireMessage, frozen=True):
        command: Annotated[CommandInfo, 1]

    class Http(WireMessage, frozen=True):
        port: Annotated[UInt32, 1]
        path: Annotated[str | None, 2] = None

    class Tcp(WireMessage, frozen=True):
        port: Annotated[UInt32, 1]

    type: Annotated[CheckType | None, 1] = None
    command: Annotated[CheckInfo.Command | None, 2] = None
    http: Annotated[CheckInfo.Http | None, 3] = None
    tcp: Annotated[CheckInfo.Tcp | None, 7] = None
    delay_seconds: Annotated[float | None, 4, Default(15.0)] = None
    interval_seconds: Annotated[float | None, 5, Default(10.0)] = None
    timeout_seconds: Annotated[float | None, 6, Default(20.0)] = None


class HealthCheck(WireMessage, frozen=True):
    class HTTPCheckInfo(WireMessage, frozen=True):
        port: Annotated[UInt32, 1]
        protocol: Annotated[NetworkProtocol | None, 5, Default("IPv4")] = None
        scheme: Annotated[str | None, 3] = None
        path: Annotated[str | None, 2] = None
        statuses: Annotated[tuple[UInt32, ...], 4] = ()

    class TCPCheckInfo(WireMessage, frozen=True):
        port: Annotated[UInt32, 1]
        protocol: Annotated[NetworkProtocol | None, 2, Default("IPv4")] = None

    delay_seconds: Annotated[float | None, 2, Default(15.0)] = None
    interval_seconds: Annotated[float | None, 3, Default(10.0)] = None
    timeout_seconds: Annotated[float | None, 4, Default(20.0)] = None
    consecutive_failures: Annotated[UInt32 | None, 5, Default(3)] = None
    grace_period_seconds: Annotated[float | None, 6, Default(10.0)] = None
    type: Annotated[HealthCheckType | None, 8] = None
    command: Annotated[CommandInfo | None, 7] = None
    http: Annotated[HealthCheck.HTTPCheckInfo | None, 1] = None
    tcp: Annotated[HealthCheck.TCPCheckInfo | None, 9] = None


class KillPolicy(WireMessage, frozen=True):
    grace_period: Annotated[DurationInfo | None, 1] = None


class ExecutorInfo(WireMessage, frozen=True):
    executor_id: Annotated[ExecutorID, 1]
    type: Annotated[ExecutorType | None, 15] = None
    framework_id: Annotated[FrameworkID | None, 8] = None
    command: Annotated[CommandInfo | None, 7] = None
    container: Annotated[ContainerInfo | None, 11] = None
    resources: Annotated[tuple[Resource, ...], 5] = ()
    name: Annotated[str | None, 9] = None
    source: Annotated[str | None, 10] = None
    data: Annotated[bytes | None, 4] = None
    discovery: Annotated[DiscoveryInfo | None, 12] = None
    shutdown_grace_period: Annotated[DurationInfo | None, 13] = None
    labels: Annotated[Labels | None, 14] = None


class JobInput(WireMessage, frozen=True):
    """Results of another job, which the agent copies to `$RUNRIG_IN` before a task starts."""

    tasks: Annotated[str, 1]  # `JOB` for all of a job's, or `JOB.INDEX`.
    directory: Annotated[str | None, 2] = None  # The name of theirs, if they go in one.
    by_index: Annotated[bool | None, 3] = None  # Each task's go in a directory `INDEX` there.


class JobInfo(WireMessage, frozen=True):
    """What makes a task a job's, for which the rules of jobs hold. Only the queue may set it."""

    key: Annotated[str, 1]  # `ID-HEX`. Unlike the id, no job of any other cluster has it.
    is_service: Annotated[bool | None, 2] = None  # Its logs are capped.
    pausable: Annotated[bool | None, 3] = None  # The queue may replace it if its agent is lost.
    notice_lead: Annotated[DurationInfo | None, 4] = None  # Before `max_completion_time`.
    script: Annotated[bytes | None, 5] = None  # To run in place of the command's program.
    stdin: Annotated[bool | None, 6] = None  # It reads what ATTACH_CONTAINER_INPUT sends.
    umask: Annotated[UInt32 | None, 7] = None
    stack_limit: Annotated[Int64 | None, 8] = None  # In bytes; -1 is unlimited.
    # Absolute paths on the user's own file system, in place of those in the sandbox.
    stdout_path: Annotated[str | None, 9] = None
    stderr_path: Annotated[str | None, 10] = None  # It may be the same as `stdout_path`.
    results_path: Annotated[str | None, 11] = None
    upload: Annotated[str | None, 12] = None  # The id of the upload to unpack in the sandbox.
    priority_by_operator: Annotated[bool | None, 1000] = None  # It ranks across the role.
    inputs: Annotated[tuple[JobInput, ...], 1001] = ()
    rendezvous_port: Annotated[UInt32 | None, 1002] = None  # A gang's MASTER_PORT, on rank 0.


class JobOutput(WireMessage, frozen=True):
    """What an ended task of a job has left on its agent."""

    has_sandbox: Annotated[bool, 1]  # False if it wrote nothing, so that nothing is kept.
    kept_bytes: Annotated[UInt64 | None, 2] = None  # Of logs and results in the sandbox.
    log_bytes: Annotated[UInt64 | None, 3] = None  # Unset if a log is in the user's own file.
    result_files: Annotated[UInt64 | None, 4] = None  # Of any kind; likewise.


class JobTaskEnd(WireMessage, frozen=True):
    """How a task of a job ended, in the final status that its agent gives."""

    wait_status: Annotated[Int32 | None, 1] = None  # Unset if it never ran, or if that is lost.
    start_failure: Annotated[UInt32 | None, 2] = None  # As a shell's exit code: 126 or 127.
    killed_processes: Annotated[UInt32 | None, 3] = None  # Those that outlived the command.
    output: Annotated[JobOutput | None, 4] = None
    machine_fault: Annotated[bool | None, 5] = None  # Its agent knows that it is to blame itself.
    errno: Annotated[UInt32 | None, 6] = None  # Linux's, if a system call failed its launch.


class TaskInfo(WireMessage, frozen=True):
    name: Annotated[str, 1]
    task_id: Annotated[TaskID, 2]
    agent_id: Annotated[AgentID, 3]
    resources: Annotated[tuple[Resource, ...], 4] = ()
    executor: Annotated[ExecutorInfo | None, 5] = None
    command: Annotated[CommandInfo | None, 7] = None
    container: Annotated[ContainerInfo | None, 9] = None
    health_check: Annotated[HealthCheck | None, 8] = None
    check: Annotated[CheckInfo | None, 13] = None
    kill_policy: Annotated[KillPolicy | None, 12] = None
    data: Annotated[bytes | None, 6] = None
    labels: Annotated[Labels | None, 10] = None
    discovery: Annotated[DiscoveryInfo | None, 11] = None
    max_completion_time: Annotated[DurationInfo | None, 14] = None
    limits: Annotated[dict[str, Value.Scalar] | None, 15] = None
    priority: Annotated[Int32 | None, 1000] = None
    notice_signal: Annotated[UInt32 | None, 1001] = None
    gang_id: Annotated[str | None, 1002] = None
    report_peak_memory: Annotated[bool | None, 1003] = None
    quiet_start: Annotated[bool | None, 1004] = None
    job: Annotated[JobInfo | None, 1005] = None
    # The agent holds even a custom executor to `max_completion_time`.
    enforce_completion_time: Annotated[bool | None, 1006] = None


class TaskGroupInfo(WireMessage, frozen=True):
    tasks: Annotated[tuple[TaskInfo, ...], 1] = ()


class Task(WireMessage, frozen=True):
    name: Annotated[str, 1]
    task_id: Annotated[TaskID, 2]
    framework_id: Annotated[FrameworkID, 3]
    agent_id: Annotated[AgentID, 5]
    state: Annotated[TaskState, 6]
    executor_id: Annotated[ExecutorID | None, 4] = None
    resources: Annotated[tuple[Resource, ...], 7] = ()
    statuses: Annotated[tuple[TaskStatus, ...], 8] = ()
    status_update_state: Annotated[TaskState | None, 9] = None
    status_update_uuid: Annotated[bytes | None, 10] = None
    labels: Annotated[Labels | None, 11] = None
    discovery: Annotated[DiscoveryInfo | None, 12] = None
    container: Annotated[ContainerInfo | None, 13] = None
    health_check: Annotated[HealthCheck | None, 15] = None
    kill_policy: Annotated[KillPolicy | None, 16] = None
    user: Annotated[str | None, 14] = None
    limits: Annotated[dict[str, Value.Scalar] | None, 17] = None


class TaskResourceLimitation(WireMessage, frozen=True):
    resources: Annotated[tuple[Resource, ...], 1] = ()


class CheckStatusInfo(WireMessage, frozen=True):
    class Command(WireMessage, frozen=True):
        exit_code: Annotated[Int32 | None, 1] = None

    class Http(WireMessage, frozen=True):
        status_code: Annotated[UInt32 | None, 1] = None

    class Tcp(WireMessage, frozen=True):
        succeeded: Annotated[bool | None, 1] = None

    type: Annotated[CheckType | None, 1] = None
    command: Annotated[CheckStatusInfo.Command | None, 2] = None
    http: Annotated[CheckStatusInfo.Http | None, 3] = None
    tcp: Annotated[CheckStatusInfo.Tcp | None, 4] = None


class TaskUse(WireMessage, frozen=True):
    """What a task really uses, as its agent measures it. What it cannot measure is unset."""

    # As of the latest measurement. Memory is in MiB.
    cpus: Annotated[float | None, 1] = None
    mem: Annotated[float | None, 2] = None  # Without the page cache.
    gpu_utilization: Annotated[float | None, 3] = None  # In percent: the mean over its GPUs.
    gpu_mem: Annotated[float | None, 4] = None  # On all its GPUs.
    gpu_idle_seconds: Annotated[float | None, 5] = None  # For how long they have all been unused.
    # Since it started.
    cpu_seconds: Annotated[float | None, 6] = None
    mem_seconds: Annotated[float | None, 7] = None
    gpu_seconds: Annotated[float | None, 8] = None  # In which a GPU was busy.
    gpu_mem_seconds: Annotated[float | None, 9] = None
    measured_gpu_seconds: Annotated[float | None, 10] = None  # Busy or not.
    peak_gpu_mem: Annotated[float | None, 11] = None


class IdleGpus(WireMessage, frozen=True):
    """The flag on a task that has long left its GPUs unused. Times are Unix seconds."""

    since: Annotated[float, 1]
    ends_at: Annotated[float | None, 2] = None  # Under its role's limit, unless it uses them.


class TaskStatus(WireMessage, frozen=True):
    task_id: Annotated[TaskID, 1]
    state: Annotated[TaskState, 2]
    message: Annotated[str | None, 4] = None
    source: Annotated[TaskStatusSource | None, 9] = None
    reason: Annotated[TaskStatusReason | None, 10] = None
    data: Annotated[bytes | None, 3] = None
    agent_id: Annotated[AgentID | None, 5] = None
    executor_id: Annotated[ExecutorID | None, 7] = None
    timestamp: Annotated[float | None, 6] = None
    uuid: Annotated[bytes | None, 11] = None
    healthy: Annotated[bool | None, 8] = None
    check_status: Annotated[CheckStatusInfo | None, 15] = None
    labels: Annotated[Labels | None, 12] = None
    container_status: Annotated[ContainerStatus | None, 13] = None
    unreachable_time: Annotated[TimeInfo | None, 14] = None
    limitation: Annotated[TaskResourceLimitation | None, 16] = None
    peak_memory_bytes: Annotated[UInt64 | None, 1000] = None
    job_end: Annotated[JobTaskEnd | None, 1001] = None
    paused: Annotated[bool | None, 1002] = None  # Until it is acknowledged with `resume`.
    use: Annotated[TaskUse | None, 1003] = None  # In a last status. Only the job queue is sent it.


class Port(WireMessage, frozen=True):
    number: Annotated[UInt32, 1]
    name: Annotated[str | None, 2] = None
    protocol: Annotated[str | None, 3] = None
    visibility: Annotated[DiscoveryVisibility | None, 4] = None
    labels: Annotated[Labels | None, 5] = None


class Ports(WireMessage, frozen=True):
    ports: Annotated[tuple[Port, ...], 1] = ()


class DiscoveryInfo(WireMessage, frozen=True):
    visibility: Annotated[DiscoveryVisibility, 1]
    name: Annotated[str | None, 2] = None
    environment: Annotated[str | None, 3] = None
    location: Annotated[str | None, 4] = None
    version: Annotated[str | None, 5] = None
    ports: Annotated[Ports | None, 6] = None
    labels: Annotated[Labels | None, 7] = None
