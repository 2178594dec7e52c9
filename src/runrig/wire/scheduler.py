"""The scheduler API: calls to the master, and its events."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import mesos
from runrig.wire._constraints import AttributeConstraint as AttributeConstraint
from runrig.wire._schema import Enum, Int32, UInt32, WireMessage

EventType = Annotated[
    Literal[
        "UNKNOWN",
        "SUBSCRIBED",
        "OFFERS",
        "RESCIND",
        "UPDATE",
        "MESSAGE",
        "FAILURE",
        "ERROR",
        "HEARTBEAT",
        "INVERSE_OFFERS",
        "RESCIND_INVERSE_OFFER",
        "UPDATE_OPERATION_STATUS",
        "PREEMPTION",
        "AMENDED",
    ],
    Enum("Event.Type", PREEMPTION=1000),
]
ResponseType = Annotated[Literal["UNKNOWN", "RECONCILE_OPERATIONS"], Enum("Response.Type")]
CallType = Annotated[
    Literal[
        "UNKNOWN",
        "SUBSCRIBE",
        "TEARDOWN",
        "ACCEPT",
        "DECLINE",
        "REVIVE",
        "KILL",
        "SHUTDOWN",
        "ACKNOWLEDGE",
        "RECONCILE",
        "MESSAGE",
        "REQUEST",
        "SUPPRESS",
        "ACCEPT_INVERSE_OFFERS",
        "DECLINE_INVERSE_OFFERS",
        "ACKNOWLEDGE_OPERATION_STATUS",
        "RECONCILE_OPERATIONS",
        "UPDATE_FRAMEWORK",
        "UNSUPPRESS",
        "CLEAR_FILTER",
        "AMEND",
    ],
    Enum("Call.Type", UNSUPPRESS=1000),
]


class TaskAmendment(WireMessage, frozen=True):
    """A new time limit and priority for a running task of the job queue."""

    task_id: Annotated[mesos.TaskID, 1]
    revision: Annotated[Int32, 2]
    max_completion_time: Annotated[mesos.DurationInfo | None, 3] = None
    priority: Annotated[Int32 | None, 4] = None
    priority_by_operator: Annotated[bool | None, 5] = None


class Victim(WireMessage, frozen=True):
    task_id: Annotated[mesos.TaskID, 1]
    agent_id: Annotated[mesos.AgentID, 2]
    role: Annotated[str | None, 3] = None
    resources: Annotated[tuple[mesos.Resource, ...], 4] = ()
    seconds_left: Annotated[float | None, 5] = None
    reason: Annotated[str | None, 6] = None
    framework_id: Annotated[mesos.FrameworkID | None, 7] = None


class Event(WireMessage, frozen=True):
    class Preemption(WireMessage, frozen=True):
        strict: Annotated[tuple[Victim, ...], 1] = ()
        negotiable: Annotated[tuple[Victim, ...], 2] = ()
        needed: Annotated[tuple[mesos.Request, ...], 3] = ()
        valid_seconds: Annotated[float | None, 4] = None

    class Subscribed(WireMessage, frozen=True):
        framework_id: Annotated[mesos.FrameworkID, 1]
        heartbeat_interval_seconds: Annotated[float | None, 2] = None
        master_info: Annotated[mesos.MasterInfo | None, 3] = None

    class Offers(WireMessage, frozen=True):
        offers: Annotated[tuple[mesos.Offer, ...], 1] = ()

    class InverseOffers(WireMessage, frozen=True):
        inverse_offers: Annotated[tuple[mesos.InverseOffer, ...], 1] = ()

    class Rescind(WireMessage, frozen=True):
        offer_id: Annotated[mesos.OfferID, 1]

    class RescindInverseOffer(WireMessage, frozen=True):
        inverse_offer_id: Annotated[mesos.OfferID, 1]

    class Update(WireMessage, frozen=True):
        status: Annotated[mesos.TaskStatus, 1]

    class UpdateOperationStatus(WireMessage, frozen=True):
        status: Annotated[mesos.OperationStatus, 1]

    class Message(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        executor_id: Annotated[mesos.ExecutorID, 2]
        data: Annotated[bytes, 3]

    class Failure(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID | None, 1] = None
        executor_id: Annotated[mesos.ExecutorID | None, 2] = None
        status: Annotated[Int32 | None, 3] = None

    class Error(WireMessage, frozen=True):
        message: Annotated[str, 1]

    type: Annotated[EventType | None, 1] = None
    subscribed: Annotated[Event.Subscribed | None, 2] = None
    offers: Annotated[Event.Offers | None, 3] = None
    inverse_offers: Annotated[Event.InverseOffers | None, 9] = None
    rescind: Annotated[Event.Rescind | None, 4] = None
    rescind_inverse_offer: Annotated[Event.RescindInverseOffer | None, 10] = None
    update: Annotated[Event.Update | None, 5] = None
    update_operation_status: Annotated[Event.UpdateOperationStatus | None, 11] = None
    message: Annotated[Event.Message | None, 6] = None
    failure: Annotated[Event.Failure | None, 7] = None
    error: Annotated[Event.Error | None, 8] = None
    preemption: Annotated[Event.Preemption | None, 1000] = None
    amended: Annotated[TaskAmendment | None, 1001] = None  # What the agent now has.


class Response(WireMessage, frozen=True):
    class ReconcileOperations(WireMessage, frozen=True):
        operation_statuses: Annotated[tuple[mesos.OperationStatus, ...], 1] = ()

    type: Annotated[ResponseType | None, 1] = None
    reconcile_operations: Annotated[Response.ReconcileOperations | None, 2] = None


class OfferConstraints(WireMessage, frozen=True):
    class RoleConstraints(WireMessage, frozen=True):
        class Group(WireMessage, frozen=True):
            attribute_constraints: Annotated[tuple[AttributeConstraint, ...], 1] = ()

        groups: Annotated[tuple[OfferConstraints.RoleConstraints.Group, ...], 1] = ()

    role_constraints: Annotated[dict[str, OfferConstraints.RoleConstraints] | None, 1] = None


class Call(WireMessage, frozen=True):
    class Subscribe(WireMessage, frozen=True):
        framework_info: Annotated[mesos.FrameworkInfo, 1]
        suppressed_roles: Annotated[tuple[str, ...], 2] = ()
        offer_constraints: Annotated[OfferConstraints | None, 3] = None

    class Accept(WireMessage, frozen=True):
        offer_ids: Annotated[tuple[mesos.OfferID, ...], 1] = ()
        operations: Annotated[tuple[mesos.Offer.Operation, ...], 2] = ()
        filters: Annotated[mesos.Filters | None, 3] = None

    class Decline(WireMessage, frozen=True):
        offer_ids: Annotated[tuple[mesos.OfferID, ...], 1] = ()
        filters: Annotated[mesos.Filters | None, 2] = None

    class AcceptInverseOffers(WireMessage, frozen=True):
        inverse_offer_ids: Annotated[tuple[mesos.OfferID, ...], 1] = ()
        filters: Annotated[mesos.Filters | None, 2] = None

    class DeclineInverseOffers(WireMessage, frozen=True):
        inverse_offer_ids: Annotated[tuple[mesos.OfferID, ...], 1] = ()
        filters: Annotated[mesos.Filters | None, 2] = None

    class Revive(WireMessage, frozen=True):
        roles: Annotated[tuple[str, ...], 1] = ()

    class Kill(WireMessage, frozen=True):
        task_id: Annotated[mesos.TaskID, 1]
        agent_id: Annotated[mesos.AgentID | None, 2] = None
        kill_policy: Annotated[mesos.KillPolicy | None, 3] = None

    class Shutdown(WireMessage, frozen=True):
        executor_id: Annotated[mesos.ExecutorID, 1]
        agent_id: Annotated[mesos.AgentID, 2]

    class Acknowledge(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        task_id: Annotated[mesos.TaskID, 2]
        uuid: Annotated[bytes, 3]
        others: Annotated[tuple[Call.Acknowledge, ...], 1000] = ()
        resume: Annotated[bool | None, 1001] = None  # Answers a status that says `paused`.

    class AcknowledgeOperationStatus(WireMessage, frozen=True):
        uuid: Annotated[bytes, 3]
        operation_id: Annotated[mesos.OperationID, 4]
        agent_id: Annotated[mesos.AgentID | None, 1] = None
        resource_provider_id: Annotated[mesos.ResourceProviderID | None, 2] = None

    class Reconcile(WireMessage, frozen=True):
        class Task(WireMessage, frozen=True):
            task_id: Annotated[mesos.TaskID, 1]
            agent_id: Annotated[mesos.AgentID | None, 2] = None

        tasks: Annotated[tuple[Call.Reconcile.Task, ...], 1] = ()

    class ReconcileOperations(WireMessage, frozen=True):
        class Operation(WireMessage, frozen=True):
            operation_id: Annotated[mesos.OperationID, 1]
            agent_id: Annotated[mesos.AgentID | None, 2] = None
            resource_provider_id: Annotated[mesos.ResourceProviderID | None, 3] = None

        operations: Annotated[tuple[Call.ReconcileOperations.Operation, ...], 1] = ()

    class Message(WireMessage, frozen=True):
        agent_id: Annotated[mesos.AgentID, 1]
        executor_id: Annotated[mesos.ExecutorID, 2]
        data: Annotated[bytes, 3]

    class Request(WireMessage, frozen=True):
        requests: Annotated[tuple[mesos.Request, ...], 1] = ()

    class Suppress(WireMessage, frozen=True):
        roles: Annotated[tuple[str, ...], 1] = ()

    class UpdateFramework(WireMessage, frozen=True):
        framework_info: Annotated[mesos.FrameworkInfo, 1]
        suppressed_roles: Annotated[tuple[str, ...], 2] = ()
        offer_constraints: Annotated[OfferConstraints | None, 3] = None

    class Unsuppress(WireMessage, frozen=True):
        roles: Annotated[tuple[str, ...], 1] = ()

    class Amend(WireMessage, frozen=True):
        tasks: Annotated[tuple[TaskAmendment, ...], 1] = ()

    class ClearFilter(WireMessage, frozen=True):
        roles: Annotated[tuple[str, ...], 1] = ()
        agent_ids: Annotated[tuple[mesos.AgentID, ...], 2] = ()

    framework_id: Annotated[mesos.FrameworkID | None, 1] = None
    type: Annotated[CallType | None, 2] = None
    subscribe: Annotated[Call.Subscribe | None, 3] = None
    accept: Annotated[Call.Accept | None, 4] = None
    decline: Annotated[Call.Decline | None, 5] = None
    accept_inverse_offers: Annotated[Call.AcceptInverseOffers | None, 13] = None
    decline_inverse_offers: Annotated[Call.DeclineInverseOffers | None, 14] = None
    revive: Annotated[Call.Revive | None, 15] = None
    kill: Annotated[Call.Kill | None, 6] = None
    shutdown: Annotated[Call.Shutdown | None, 7] = None
    acknowledge: Annotated[Call.Acknowledge | None, 8] = None
    acknowledge_operation_status: Annotated[Call.AcknowledgeOperationStatus | None, 17] = None
    reconcile: Annotated[Call.Reconcile | None, 9] = None
    reconcile_operations: Annotated[Call.ReconcileOperations | None, 18] = None
    message: Annotated[Call.Message | None, 10] = None
    request: Annotated[Call.Request | None, 11] = None
    suppress: Annotated[Call.Suppress | None, 16] = None
    update_framework: Annotated[Call.UpdateFramework | None, 19] = None
    unsuppress: Annotated[Call.Unsuppress | None, 1000] = None
    clear_filter: Annotated[Call.ClearFilter | None, 1001] = None
    amend: Annotated[Call.Amend | None, 1002] = None


class APIResult(WireMessage, frozen=True):
    status_code: Annotated[UInt32, 1]
    response: Annotated[Response | None, 2] = None
    error: Annotated[str | None, 3] = None
