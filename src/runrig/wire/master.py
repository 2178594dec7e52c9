"""The master's operator API."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import maintenance, mesos, quota, scheduler
from runrig.wire._schema import Default, Enum, UInt32, UInt64, WireMessage
from runrig.wire.google import Duration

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
        "GET_AGENTS",
        "GET_FRAMEWORKS",
        "GET_EXECUTORS",
        "GET_TASKS",
        "GET_ROLES",
        "GET_WEIGHTS",
        "UPDATE_WEIGHTS",
        "GET_MASTER",
        "SUBSCRIBE",
        "RESERVE_RESOURCES",
        "UNRESERVE_RESOURCES",
        "CREATE_VOLUMES",
        "DESTROY_VOLUMES",
        "GET_MAINTENANCE_STATUS",
        "GET_MAINTENANCE_SCHEDULE",
        "UPDATE_MAINTENANCE_SCHEDULE",
        "START_MAINTENANCE",
        "STOP_MAINTENANCE",
        "GET_QUOTA",
        "SET_QUOTA",
        "REMOVE_QUOTA",
        "TEARDOWN",
        "MARK_AGENT_GONE",
        "GET_OPERATIONS",
        "GROW_VOLUME",
        "SHRINK_VOLUME",
        "UPDATE_QUOTA",
        "DRAIN_AGENT",
        "DEACTIVATE_AGENT",
        "REACTIVATE_AGENT",
        "GET_PREEMPTION",
        "EXPLAIN",
        "GET_ACCOUNTS",
        "GET_LOST_AGENTS",
        "GET_USE",
        "GET_SHARES",
        "UPDATE_ROLES",
    ],
    Enum("Call.Type", GET_PREEMPTION=1000),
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
        "GET_AGENTS",
        "GET_FRAMEWORKS",
        "GET_EXECUTORS",
        "GET_TASKS",
        "GET_ROLES",
        "GET_WEIGHTS",
        "GET_MASTER",
        "GET_MAINTENANCE_STATUS",
        "GET_MAINTENANCE_SCHEDULE",
        "GET_QUOTA",
        "GET_OPERATIONS",
        "GET_PREEMPTION",
        "EXPLAIN",
        "GET_ACCOUNTS",
        "GET_LOST_AGENTS",
        "GET_USE",
        "GET_SHARES",
    ],
    Enum("Response.Type", GET_PREEMPTION=1000),
]
EventType = Annotated[
    Literal[
        "UNKNOWN",
        "SUBSCRIBED",
        "TASK_ADDED",
        "TASK_UPDATED",
        "AGENT_ADDED",
        "AGENT_REMOVED",
        "FRAMEWORK_ADDED",
        "FRAMEWORK_UPDATED",
        "FRAMEWORK_REMOVED",
        "HEARTBEAT",
    ],
    Enum("Event.Type"),
]
ReasonType = Annotated[
    Literal[
        "UNKNOWN",
        "DISCONNECTED",
        "SUPPRESSED",
        "AGENT_UNAVAILABLE",
        "CONSTRAINTS",
        "TOO_BIG",
        "TOO_SMALL",
        "RESERVED_ELSEWHERE",
        "AT_LIMIT",
        "HELD_FOR_GUARANTEE",
        "FILTERED",
        "EARMARKED",
        "OFFERED",
        "TAKEN_BY_COVERED_TASKS",
        "WAITING_ITS_TURN",
        "AT_USER_LIMIT",
        "BUDGET_SPENT",
        "USER_BUDGET_SPENT",
        "NOT_A_MEMBER",
    ],
    Enum("Response.Explain.Reason.Type"),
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

    class UpdateWeights(WireMessage, frozen=True):
        weight_infos: Annotated[tuple[mesos.WeightInfo, ...], 1] = ()

    class ReserveResources(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        source: Annotated[tuple[mesos.Resource, ...], 3] = ()
        resources: Annotated[tuple[mesos.Resource, ...], 2] = ()

    class UnreserveResources(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        resources: Annotated[tuple[mesos.Resource, ...], 2] = ()

    class CreateVolumes(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        volumes: Annotated[tuple[mesos.Resource, ...], 2] = ()
        ownership: Annotated[mesos.VolumeOwnership | None, 1000] = None

    class DestroyVolumes(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        volumes: Annotated[tuple[mesos.Resource, ...], 2] = ()

    class GrowVolume(WireMessage, frozen=True):
        volume: Annotated[mesos.Resource, 2]
        agent_id: Annotated[mesos.AgentID | None, 1] = None
        addition: Annotated[mesos.Resource | None, 3] = None
        target: Annotated[mesos.Resource | None, 1000] = None

    class ShrinkVolume(WireMessage, frozen=True):
        volume: Annotated[mesos.Resource, 2]
        agent_id: Annotated[mesos.AgentID | None, 1] = None
        subtract: Annotated[mesos.Value.Scalar | None, 3] = None
        target: Annotated[mesos.Resource | None, 1000] = None

    class UpdateMaintenanceSchedule(WireMessage, frozen=True):
        schedule: Annotated[maintenance.Schedule, 1]

    class StartMaintenance(WireMessage, frozen=True):
        machines: Annotated[tuple[mesos.MachineID, ...], 1] = ()

    class StopMaintenance(WireMessage, frozen=True):
        machines: Annotated[tuple[mesos.MachineID, ...], 1] = ()

    class DrainAgent(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        max_grace_period: Annotated[Duration | None, 2] = None
        mark_gone: Annotated[bool | None, 3, Default(False)] = None
        deadline: Annotated[mesos.DurationInfo | None, 1000] = None
        reason: Annotated[str | None, 1001] = None

    class DeactivateAgent(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        reason: Annotated[str | None, 1000] = None

    class ReactivateAgent(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]

    class UpdateQuota(WireMessage, frozen=True):
        force: Annotated[bool | None, 1] = None
        quota_configs: Annotated[tuple[quota.QuotaConfig, ...], 2] = ()

    class UpdateRoles(WireMessage, frozen=True):
        """UPDATE_QUOTA and UPDATE_WEIGHTS in one change, which is whole or not at all."""

        force: Annotated[bool | None, 1] = None
        quota_configs: Annotated[tuple[quota.QuotaConfig, ...], 2] = ()
        weight_infos: Annotated[tuple[mesos.WeightInfo, ...], 3] = ()
        unweighted: Annotated[tuple[str, ...], 4] = ()  # Roles whose weights are removed.
        expected_configs: Annotated[tuple[quota.QuotaConfig, ...], 5] = ()  # As GET_QUOTA gave.
        check_only: Annotated[bool | None, 6] = None

    class SetQuota(WireMessage, frozen=True):
        quota_request: Annotated[quota.QuotaRequest, 1]

    class RemoveQuota(WireMessage, frozen=True):
        role: Annotated[str, 1]

    class Teardown(WireMessage, frozen=True):
        framework_id: Annotated[mesos.FrameworkID, 1]

    class MarkAgentGone(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]

    class Explain(WireMessage, frozen=True):
        framework_id: Annotated[mesos.FrameworkID, 1]
        request: Annotated[mesos.Request, 2]

    type: Annotated[CallType | None, 1] = None
    get_metrics: Annotated[Call.GetMetrics | None, 2] = None
    set_logging_level: Annotated[Call.SetLoggingLevel | None, 3] = None
    list_files: Annotated[Call.ListFiles | None, 4] = None
    read_file: Annotated[Call.ReadFile | None, 5] = None
    update_weights: Annotated[Call.UpdateWeights | None, 6] = None
    reserve_resources: Annotated[Call.ReserveResources | None, 7] = None
    unreserve_resources: Annotated[Call.UnreserveResources | None, 8] = None
    create_volumes: Annotated[Call.CreateVolumes | None, 9] = None
    destroy_volumes: Annotated[Call.DestroyVolumes | None, 10] = None
    grow_volume: Annotated[Call.GrowVolume | None, 18] = None
    shrink_volume: Annotated[Call.ShrinkVolume | None, 19] = None
    update_maintenance_schedule: Annotated[Call.UpdateMaintenanceSchedule | None, 11] = None
    start_maintenance: Annotated[Call.StartMaintenance | None, 12] = None
    stop_maintenance: Annotated[Call.StopMaintenance | None, 13] = None
    drain_agent: Annotated[Call.DrainAgent | None, 21] = None
    deactivate_agent: Annotated[Call.DeactivateAgent | None, 22] = None
    reactivate_agent: Annotated[Call.ReactivateAgent | None, 23] = None
    update_quota: Annotated[Call.UpdateQuota | None, 20] = None
    teardown: Annotated[Call.Teardown | None, 16] = None
    mark_agent_gone: Annotated[Call.MarkAgentGone | None, 17] = None
    set_quota: Annotated[Call.SetQuota | None, 14] = None
    remove_quota: Annotated[Call.RemoveQuota | None, 15] = None
    explain: Annotated[Call.Explain | None, 1001] = None
    update_roles: Annotated[Call.UpdateRoles | None, 1006] = None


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
        get_agents: Annotated[Response.GetAgents | None, 4] = None

    class GetAgents(WireMessage, frozen=True):
        class Agent(WireMessage, frozen=True):
            class ResourceProvider(WireMessage, frozen=True):
                resource_provider_info: Annotated[mesos.ResourceProviderInfo, 1]
                total_resources: Annotated[tuple[mesos.Resource, ...], 2] = ()

            agent_info: Annotated[mesos.AgentInfo, 1]
            active: Annotated[bool, 2]
            version: Annotated[str, 3]
            deactivated: Annotated[bool | None, 12] = None
            pid: Annotated[str | None, 4] = None
            registered_time: Annotated[mesos.TimeInfo | None, 5] = None
            reregistered_time: Annotated[mesos.TimeInfo | None, 6] = None
            total_resources: Annotated[tuple[mesos.Resource, ...], 7] = ()
            allocated_resources: Annotated[tuple[mesos.Resource, ...], 8] = ()
            offered_resources: Annotated[tuple[mesos.Resource, ...], 9] = ()
            capabilities: Annotated[tuple[mesos.AgentInfo.Capability, ...], 10] = ()
            resource_providers: Annotated[
                tuple[Response.GetAgents.Agent.ResourceProvider, ...], 11
            ] = ()
            drain_info: Annotated[mesos.DrainInfo | None, 13] = None
            estimated_drain_start_time: Annotated[mesos.TimeInfo | None, 14] = None
            problem: Annotated[str | None, 1000] = None  # Why it takes no new task of a job.
            drain_reason: Annotated[str | None, 1001] = None
            failed_gpus: Annotated[tuple[str, ...], 1002] = ()  # They are not in its total.

        agents: Annotated[tuple[Response.GetAgents.Agent, ...], 1] = ()
        recovered_agents: Annotated[tuple[mesos.AgentInfo, ...], 2] = ()

    class GetLostAgents(WireMessage, frozen=True):
        """The agents that are unreachable, or have not returned since the master started."""

        class Agent(WireMessage, frozen=True):
            agent_info: Annotated[mesos.AgentInfo, 1]
            unreachable_time: Annotated[mesos.TimeInfo | None, 2] = None  # Unset while awaited.
            deactivated: Annotated[bool | None, 3] = None
            drain_config: Annotated[mesos.DrainConfig | None, 4] = None
            drain_reason: Annotated[str | None, 5] = None

        agents: Annotated[tuple[Response.GetLostAgents.Agent, ...], 1] = ()

    class GetUse(WireMessage, frozen=True):
        """What frameworks' running tasks really use. The job queue's are under /jobs instead."""

        class Task(WireMessage, frozen=True):
            framework_id: Annotated[mesos.FrameworkID, 1]
            task_id: Annotated[mesos.TaskID, 2]
            agent_id: Annotated[mesos.AgentID, 3]
            framework_name: Annotated[str, 4]
            user: Annotated[str, 5]
            role: Annotated[str, 6]
            use: Annotated[mesos.TaskUse, 7]
            held: Annotated[dict[str, mesos.Value.Scalar] | None, 8] = None
            idle_gpus: Annotated[mesos.IdleGpus | None, 9] = None

        tasks: Annotated[tuple[Response.GetUse.Task, ...], 1] = ()

    class GetFrameworks(WireMessage, frozen=True):
        class Framework(WireMessage, frozen=True):
            framework_info: Annotated[mesos.FrameworkInfo, 1]
            active: Annotated[bool, 2]
            connected: Annotated[bool, 3]
            recovered: Annotated[bool, 11]
            registered_time: Annotated[mesos.TimeInfo | None, 4] = None
            reregistered_time: Annotated[mesos.TimeInfo | None, 5] = None
            unregistered_time: Annotated[mesos.TimeInfo | None, 6] = None
            offers: Annotated[tuple[mesos.Offer, ...], 7] = ()
            inverse_offers: Annotated[tuple[mesos.InverseOffer, ...], 8] = ()
            allocated_resources: Annotated[tuple[mesos.Resource, ...], 9] = ()
            offered_resources: Annotated[tuple[mesos.Resource, ...], 10] = ()
            offer_constraints: Annotated[scheduler.OfferConstraints | None, 12] = None

        frameworks: Annotated[tuple[Response.GetFrameworks.Framework, ...], 1] = ()
        completed_frameworks: Annotated[tuple[Response.GetFrameworks.Framework, ...], 2] = ()
        recovered_frameworks: Annotated[tuple[mesos.FrameworkInfo, ...], 3] = ()

    class GetExecutors(WireMessage, frozen=True):
        class Executor(WireMessage, frozen=True):
            executor_info: Annotated[mesos.ExecutorInfo, 1]
            agent_id: Annotated[mesos.AgentID, 2]

        executors: Annotated[tuple[Response.GetExecutors.Executor, ...], 1] = ()
        orphan_executors: Annotated[tuple[Response.GetExecutors.Executor, ...], 2] = ()

    class GetOperations(WireMessage, frozen=True):
        operations: Annotated[tuple[mesos.Operation, ...], 1] = ()

    class GetTasks(WireMessage, frozen=True):
        pending_tasks: Annotated[tuple[mesos.Task, ...], 1] = ()
        tasks: Annotated[tuple[mesos.Task, ...], 2] = ()
        unreachable_tasks: Annotated[tuple[mesos.Task, ...], 5] = ()
        completed_tasks: Annotated[tuple[mesos.Task, ...], 3] = ()
        orphan_tasks: Annotated[tuple[mesos.Task, ...], 4] = ()

    class GetRoles(WireMessage, frozen=True):
        roles: Annotated[tuple[mesos.Role, ...], 1] = ()

    class GetWeights(WireMessage, frozen=True):
        weight_infos: Annotated[tuple[mesos.WeightInfo, ...], 1] = ()

    class GetMaster(WireMessage, frozen=True):
        master_info: Annotated[mesos.MasterInfo | None, 1] = None
        start_time: Annotated[float | None, 2] = None
        elected_time: Annotated[float | None, 3] = None

    class GetMaintenanceStatus(WireMessage, frozen=True):
        status: Annotated[maintenance.ClusterStatus, 1]

    class GetMaintenanceSchedule(WireMessage, frozen=True):
        schedule: Annotated[maintenance.Schedule, 1]

    class GetQuota(WireMessage, frozen=True):
        status: Annotated[quota.QuotaStatus, 1]

    class GetPreemption(WireMessage, frozen=True):
        class Role(WireMessage, frozen=True):
            name: Annotated[str, 1]
            demand: Annotated[dict[str, mesos.Value.Scalar] | None, 2] = None
            ideal_share: Annotated[dict[str, mesos.Value.Scalar] | None, 3] = None
            debt: Annotated[dict[str, mesos.Value.Scalar] | None, 4] = None

        victims: Annotated[tuple[scheduler.Victim, ...], 1] = ()
        roles: Annotated[tuple[Response.GetPreemption.Role, ...], 2] = ()

    class Explain(WireMessage, frozen=True):
        class Reason(WireMessage, frozen=True):
            type: Annotated[ReasonType | None, 1] = None
            agents: Annotated[UInt32 | None, 2] = None
            message: Annotated[str | None, 3] = None
            roles: Annotated[tuple[str, ...], 4] = ()
            framework_ids: Annotated[tuple[mesos.FrameworkID, ...], 5] = ()
            until: Annotated[mesos.TimeInfo | None, 6] = None
            largest: Annotated[tuple[mesos.Resource, ...], 7] = ()
            lending_is_off: Annotated[bool | None, 8] = None  # With HELD_FOR_GUARANTEE.
            resource: Annotated[str | None, 9] = None  # Of the limit or the budget.

        reasons: Annotated[tuple[Response.Explain.Reason, ...], 1] = ()

    class GetAccounts(WireMessage, frozen=True):
        class Role(WireMessage, frozen=True):
            name: Annotated[str, 1]
            weight: Annotated[float, 2]
            offered: Annotated[dict[str, mesos.Value.Scalar] | None, 3] = None
            allocated: Annotated[dict[str, mesos.Value.Scalar] | None, 4] = None
            reserved: Annotated[dict[str, mesos.Value.Scalar] | None, 5] = None
            consumed: Annotated[dict[str, mesos.Value.Scalar] | None, 6] = None
            guarantees: Annotated[dict[str, mesos.Value.Scalar] | None, 7] = None
            limits: Annotated[dict[str, mesos.Value.Scalar] | None, 8] = None

        roles: Annotated[tuple[Response.GetAccounts.Role, ...], 1] = ()
        lending_is_off: Annotated[bool | None, 2] = None

    class GetShares(WireMessage, frozen=True):
        class User(WireMessage, frozen=True):
            name: Annotated[str, 1]
            rank: Annotated[UInt32, 2]
            share: Annotated[float, 3]
            present_share: Annotated[float, 4]
            past_share: Annotated[float, 5]
            usage: Annotated[dict[str, mesos.Value.Scalar] | None, 6] = None

        class Role(WireMessage, frozen=True):
            name: Annotated[str, 1]
            rank: Annotated[UInt32, 2]
            share: Annotated[float, 3]
            weight: Annotated[float, 4]
            weight_fraction: Annotated[float, 5]
            usage_fraction: Annotated[float, 6]
            effective_weight: Annotated[float, 7]
            usage_counts: Annotated[bool, 8]
            usage: Annotated[dict[str, mesos.Value.Scalar] | None, 9] = None
            users: Annotated[tuple[Response.GetShares.User, ...], 10] = ()

        roles: Annotated[tuple[Response.GetShares.Role, ...], 1] = ()
        half_life_seconds: Annotated[float | None, 2] = None

    type: Annotated[ResponseType | None, 1] = None
    get_health: Annotated[Response.GetHealth | None, 2] = None
    get_flags: Annotated[Response.GetFlags | None, 3] = None
    get_version: Annotated[Response.GetVersion | None, 4] = None
    get_metrics: Annotated[Response.GetMetrics | None, 5] = None
    get_logging_level: Annotated[Response.GetLoggingLevel | None, 6] = None
    list_files: Annotated[Response.ListFiles | None, 7] = None
    read_file: Annotated[Response.ReadFile | None, 8] = None
    get_state: Annotated[Response.GetState | None, 9] = None
    get_agents: Annotated[Response.GetAgents | None, 10] = None
    get_frameworks: Annotated[Response.GetFrameworks | None, 11] = None
    get_executors: Annotated[Response.GetExecutors | None, 12] = None
    get_operations: Annotated[Response.GetOperations | None, 20] = None
    get_tasks: Annotated[Response.GetTasks | None, 13] = None
    get_roles: Annotated[Response.GetRoles | None, 14] = None
    get_weights: Annotated[Response.GetWeights | None, 15] = None
    get_master: Annotated[Response.GetMaster | None, 16] = None
    get_maintenance_status: Annotated[Response.GetMaintenanceStatus | None, 17] = None
    get_maintenance_schedule: Annotated[Response.GetMaintenanceSchedule | None, 18] = None
    get_quota: Annotated[Response.GetQuota | None, 19] = None
    get_preemption: Annotated[Response.GetPreemption | None, 1000] = None
    explain: Annotated[Response.Explain | None, 1001] = None
    get_accounts: Annotated[Response.GetAccounts | None, 1002] = None
    get_lost_agents: Annotated[Response.GetLostAgents | None, 1003] = None
    get_use: Annotated[Response.GetUse | None, 1004] = None
    get_shares: Annotated[Response.GetShares | None, 1005] = None


class Event(WireMessage, frozen=True):
    class Subscribed(WireMessage, frozen=True):
        get_state: Annotated[Response.GetState | None, 1] = None
        heartbeat_interval_seconds: Annotated[float | None, 2] = None

    class TaskAdded(WireMessage, frozen=True):
        task: Annotated[mesos.Task, 1]

    class TaskUpdated(WireMessage, frozen=True):
        framework_id: Annotated[mesos.FrameworkID, 1]
        status: Annotated[mesos.TaskStatus, 2]
        state: Annotated[mesos.TaskState, 3]

    class FrameworkAdded(WireMessage, frozen=True):
        framework: Annotated[Response.GetFrameworks.Framework, 1]

    class FrameworkUpdated(WireMessage, frozen=True):
        framework: Annotated[Response.GetFrameworks.Framework, 1]

    class FrameworkRemoved(WireMessage, frozen=True):
        framework_info: Annotated[mesos.FrameworkInfo, 1]

    class AgentAdded(WireMessage, frozen=True):
        agent: Annotated[Response.GetAgents.Agent, 1]

    class AgentRemoved(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]

    type: Annotated[EventType | None, 1] = None
    subscribed: Annotated[Event.Subscribed | None, 2] = None
    task_added: Annotated[Event.TaskAdded | None, 3] = None
    task_updated: Annotated[Event.TaskUpdated | None, 4] = None
    agent_added: Annotated[Event.AgentAdded | None, 5] = None
    agent_removed: Annotated[Event.AgentRemoved | None, 6] = None
    framework_added: Annotated[Event.FrameworkAdded | None, 7] = None
    framework_updated: Annotated[Event.FrameworkUpdated | None, 8] = None
    framework_removed: Annotated[Event.FrameworkRemoved | None, 9] = None
