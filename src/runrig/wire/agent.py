"""An agent's operator API."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import mesos
from runrig.wire._schema import Enum, Int32, UInt32, UInt64, WireMessage

CallType = Annotated[
    Literal[
        "UNKNOWN",
        "GET_HEALTH",
        "GET_FLAGS",
        "GET_VERSION",
        "GET_METRICS",
        "GET_LOGGING_LEVEL",
        "SET_LOGGING_LEVEL",
        "LIST_FILES",
        "READ_FILE",
        "GET_STATE",
        "GET_CONTAINERS",
        "GET_FRAMEWORKS",
        "GET_EXECUTORS",
        "GET_TASKS",
        "LAUNCH_NESTED_CONTAINER",
        "WAIT_NESTED_CONTAINER",
        "KILL_NESTED_CONTAINER",
        "LAUNCH_NESTED_CONTAINER_SESSION",
        "ATTACH_CONTAINER_INPUT",
        "ATTACH_CONTAINER_OUTPUT",
        "GET_AGENT",
        "REMOVE_NESTED_CONTAINER",
        "LAUNCH_CONTAINER",
        "WAIT_CONTAINER",
        "KILL_CONTAINER",
        "REMOVE_CONTAINER",
        "GET_RESOURCE_PROVIDERS",
        "ADD_RESOURCE_PROVIDER_CONFIG",
        "UPDATE_RESOURCE_PROVIDER_CONFIG",
        "REMOVE_RESOURCE_PROVIDER_CONFIG",
        "PRUNE_IMAGES",
        "GET_OPERATIONS",
        "MARK_RESOURCE_PROVIDER_GONE",
    ],
    Enum("Call.Type"),
]
AttachInputType = Annotated[
    Literal["UNKNOWN", "CONTAINER_ID", "PROCESS_IO"], Enum("Call.AttachContainerInput.Type")
]
ResponseType = Annotated[
    Literal[
        "UNKNOWN",
        "GET_HEALTH",
        "GET_FLAGS",
        "GET_VERSION",
        "GET_METRICS",
        "GET_LOGGING_LEVEL",
        "LIST_FILES",
        "READ_FILE",
        "GET_STATE",
        "GET_CONTAINERS",
        "GET_FRAMEWORKS",
        "GET_EXECUTORS",
        "GET_TASKS",
        "WAIT_NESTED_CONTAINER",
        "GET_AGENT",
        "WAIT_CONTAINER",
        "GET_RESOURCE_PROVIDERS",
        "GET_OPERATIONS",
    ],
    Enum("Response.Type"),
]
ProcessIOType = Annotated[Literal["UNKNOWN", "DATA", "CONTROL"], Enum("ProcessIO.Type")]
ProcessIODataType = Annotated[
    Literal["UNKNOWN", "STDIN", "STDOUT", "STDERR"], Enum("ProcessIO.Data.Type")
]
ProcessIOControlType = Annotated[
    Literal["UNKNOWN", "TTY_INFO", "HEARTBEAT"], Enum("ProcessIO.Control.Type")
]


class Call(WireMessage, frozen=True):
    class GetMetrics(WireMessage, frozen=True):
        timeout: Annotated[mesos.DurationInfo | None, 1] = None

    class SetLoggingLevel(WireMessage, frozen=True):
        level: Annotated[UInt32, 1]
        duration: Annotated[mesos.DurationInfo, 2]

    class ListFiles(WireMessage, frozen=True):
        path: Annotated[str, 1]

    class ReadFile(WireMessage, frozen=True):
        path: Annotated[str, 1]
        offset: Annotated[UInt64, 2]
        length: Annotated[UInt64 | None, 3] = None

    class GetContainers(WireMessage, frozen=True):
        show_nested: Annotated[bool | None, 1] = None
        show_standalone: Annotated[bool | None, 2] = None

    class LaunchNestedContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]
        command: Annotated[mesos.CommandInfo | None, 2] = None
        container: Annotated[mesos.ContainerInfo | None, 3] = None

    class WaitNestedContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]

    class KillNestedContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]
        signal: Annotated[Int32 | None, 2] = None

    class RemoveNestedContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]

    class LaunchNestedContainerSession(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]
        command: Annotated[mesos.CommandInfo | None, 2] = None
        container: Annotated[mesos.ContainerInfo | None, 3] = None

    class AttachContainerInput(WireMessage, frozen=True):
        type: Annotated[AttachInputType | None, 1] = None
        container_id: Annotated[mesos.ContainerID | None, 2] = None
        process_io: Annotated[ProcessIO | None, 3] = None

    class AttachContainerOutput(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]

    class LaunchContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]
        command: Annotated[mesos.CommandInfo | None, 2] = None
        resources: Annotated[tuple[mesos.Resource, ...], 3] = ()
        container: Annotated[mesos.ContainerInfo | None, 4] = None
        limits: Annotated[dict[str, mesos.Value.Scalar] | None, 5] = None

    class WaitContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]

    class KillContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]
        signal: Annotated[Int32 | None, 2] = None

    class RemoveContainer(WireMessage, frozen=True):
        container_id: Annotated[mesos.ContainerID, 1]

    class AddResourceProviderConfig(WireMessage, frozen=True):
        info: Annotated[mesos.ResourceProviderInfo, 1]

    class UpdateResourceProviderConfig(WireMessage, frozen=True):
        info: Annotated[mesos.ResourceProviderInfo, 1]

    class RemoveResourceProviderConfig(WireMessage, frozen=True):
        type: Annotated[str, 1]
        name: Annotated[str, 2]

    class MarkResourceProviderGone(WireMessage, frozen=True):
        resource_provider_id: Annotated[mesos.ResourceProviderID, 1]

    class PruneImages(WireMessage, frozen=True):
        excluded_images: Annotated[tuple[mesos.Image, ...], 1] = ()

    type: Annotated[CallType | None, 1] = None
    get_metrics: Annotated[Call.GetMetrics | None, 2] = None
    set_logging_level: Annotated[Call.SetLoggingLevel | None, 3] = None
    list_files: Annotated[Call.ListFiles | None, 4] = None
    read_file: Annotated[Call.ReadFile | None, 5] = None
    get_containers: Annotated[Call.GetContainers | None, 20] = None
    launch_nested_container: Annotated[Call.LaunchNestedContainer | None, 6] = None
    wait_nested_container: Annotated[Call.WaitNestedContainer | None, 7] = None
    kill_nested_container: Annotated[Call.KillNestedContainer | None, 8] = None
    remove_nested_container: Annotated[Call.RemoveNestedContainer | None, 12] = None
    launch_nested_container_session: Annotated[Call.LaunchNestedContainerSession | None, 9] = None
    attach_container_input: Annotated[Call.AttachContainerInput | None, 10] = None
    attach_container_output: Annotated[Call.AttachContainerOutput | None, 11] = None
    launch_container: Annotated[Call.LaunchContainer | None, 13] = None
    wait_container: Annotated[Call.WaitContainer | None, 14] = None
    kill_container: Annotated[Call.KillContainer | None, 15] = None
    remove_container: Annotated[Call.RemoveContainer | None, 16] = None
    add_resource_provider_config: Annotated[Call.AddResourceProviderConfig | None, 17] = None
    update_resource_provider_config: Annotated[Call.UpdateResourceProviderConfig | None, 18] = None
    remove_resource_provider_config: Annotated[Call.RemoveResourceProviderConfig | None, 19] = None
    mark_resource_provider_gone: Annotated[Call.MarkResourceProviderGone | None, 22] = None
    prune_images: Annotated[Call.PruneImages | None, 21] = None


class Response(WireMessage, frozen=True):
    class GetHealth(WireMessage, frozen=True):
        healthy: Annotated[bool, 1]

    class GetFlags(WireMessage, frozen=True):
        flags: Annotated[tuple[mesos.Flag, ...], 1] = ()

    class GetVersion(WireMessage, frozen=True):
        version_info: Annotated[mesos.VersionInfo, 1]

    class GetMetrics(WireMessage, frozen=True):
        metrics: Annotated[tuple[mesos.Metric, ...], 1] = ()

    class GetLoggingLevel(WireMessage, frozen=True):
        level: Annotated[UInt32, 1]

    class ListFiles(WireMessage, frozen=True):
        file_infos: Annotated[tuple[mesos.FileInfo, ...], 1] = ()

    class ReadFile(WireMessage, frozen=True):
        size: Annotated[UInt64, 1]
        data: Annotated[bytes, 2]

    class GetState(WireMessage, frozen=True):
        get_tasks: Annotated[Response.GetTasks | None, 1] = None
        get_executors: Annotated[Response.GetExecutors | None, 2] = None
        get_frameworks: Annotated[Response.GetFrameworks | None, 3] = None

    class GetContainers(WireMessage, frozen=True):
        class Container(WireMessage, frozen=True):
            container_id: Annotated[mesos.ContainerID, 4]
            framework_id: Annotated[mesos.FrameworkID | None, 1] = None
            executor_id: Annotated[mesos.ExecutorID | None, 2] = None
            executor_name: Annotated[str | None, 3] = None
            container_status: Annotated[mesos.ContainerStatus | None, 5] = None
            resource_statistics: Annotated[mesos.ResourceStatistics | None, 6] = None

        containers: Annotated[tuple[Response.GetContainers.Container, ...], 1] = ()

    class GetFrameworks(WireMessage, frozen=True):
        class Framework(WireMessage, frozen=True):
            framework_info: Annotated[mesos.FrameworkInfo, 1]

        frameworks: Annotated[tuple[Response.GetFrameworks.Framework, ...], 1] = ()
        completed_frameworks: Annotated[tuple[Response.GetFrameworks.Framework, ...], 2] = ()

    class GetExecutors(WireMessage, frozen=True):
        class Executor(WireMessage, frozen=True):
            executor_info: Annotated[mesos.ExecutorInfo, 1]

        executors: Annotated[tuple[Response.GetExecutors.Executor, ...], 1] = ()
        completed_executors: Annotated[tuple[Response.GetExecutors.Executor, ...], 2] = ()

    class GetOperations(WireMessage, frozen=True):
        operations: Annotated[tuple[mesos.Operation, ...], 1] = ()

    class GetTasks(WireMessage, frozen=True):
        pending_tasks: Annotated[tuple[mesos.Task, ...], 1] = ()
        queued_tasks: Annotated[tuple[mesos.Task, ...], 2] = ()
        launched_tasks: Annotated[tuple[mesos.Task, ...], 3] = ()
        terminated_tasks: Annotated[tuple[mesos.Task, ...], 4] = ()
        completed_tasks: Annotated[tuple[mesos.Task, ...], 5] = ()

    class GetAgent(WireMessage, frozen=True):
        agent_info: Annotated[mesos.AgentInfo | None, 1] = None
        drain_config: Annotated[mesos.DrainConfig | None, 2] = None
        estimated_drain_start_time: Annotated[mesos.TimeInfo | None, 3] = None

    class GetResourceProviders(WireMessage, frozen=True):
        class ResourceProvider(WireMessage, frozen=True):
            resource_provider_info: Annotated[mesos.ResourceProviderInfo, 1]
            total_resources: Annotated[tuple[mesos.Resource, ...], 2] = ()

        resource_providers: Annotated[
            tuple[Response.GetResourceProviders.ResourceProvider, ...], 1
        ] = ()

    class WaitNestedContainer(WireMessage, frozen=True):
        exit_status: Annotated[Int32 | None, 1] = None
        state: Annotated[mesos.TaskState | None, 2] = None
        reason: Annotated[mesos.TaskStatusReason | None, 3] = None
        limitation: Annotated[mesos.TaskResourceLimitation | None, 4] = None
        message: Annotated[str | None, 5] = None

    class WaitContainer(WireMessage, frozen=True):
        exit_status: Annotated[Int32 | None, 1] = None
        state: Annotated[mesos.TaskState | None, 2] = None
        reason: Annotated[mesos.TaskStatusReason | None, 3] = None
        limitation: Annotated[mesos.TaskResourceLimitation | None, 4] = None
        message: Annotated[str | None, 5] = None

    type: Annotated[ResponseType | None, 1] = None
    get_health: Annotated[Response.GetHealth | None, 2] = None
    get_flags: Annotated[Response.GetFlags | None, 3] = None
    get_version: Annotated[Response.GetVersion | None, 4] = None
    get_metrics: Annotated[Response.GetMetrics | None, 5] = None
    get_logging_level: Annotated[Response.GetLoggingLevel | None, 6] = None
    list_files: Annotated[Response.ListFiles | None, 7] = None
    read_file: Annotated[Response.ReadFile | None, 8] = None
    get_state: Annotated[Response.GetState | None, 9] = None
    get_containers: Annotated[Response.GetContainers | None, 10] = None
    get_frameworks: Annotated[Response.GetFrameworks | None, 11] = None
    get_executors: Annotated[Response.GetExecutors | None, 12] = None
    get_operations: Annotated[Response.GetOperations | None, 18] = None
    get_tasks: Annotated[Response.GetTasks | None, 13] = None
    get_agent: Annotated[Response.GetAgent | None, 15] = None
    get_resource_providers: Annotated[Response.GetResourceProviders | None, 17] = None
    wait_nested_container: Annotated[Response.WaitNestedContainer | None, 14] = None
    wait_container: Annotated[Response.WaitContainer | None, 16] = None


class ProcessIO(WireMessage, frozen=True):
    class Data(WireMessage, frozen=True):
        type: Annotated[ProcessIODataType | None, 1] = None
        data: Annotated[bytes | None, 2] = None

    class Control(WireMessage, frozen=True):
        class Heartbeat(WireMessage, frozen=True):
            interval: Annotated[mesos.DurationInfo | None, 1] = None

        type: Annotated[ProcessIOControlType | None, 1] = None
        tty_info: Annotated[mesos.TTYInfo | None, 2] = None
        heartbeat: Annotated[ProcessIO.Control.Heartbeat | None, 3] = None

    type: Annotated[ProcessIOType | None, 1] = None
    data: Annotated[ProcessIO.Data | None, 2] = None
    control: Annotated[ProcessIO.Control | None, 3] = None
