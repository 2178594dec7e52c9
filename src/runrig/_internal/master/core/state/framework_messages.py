"""Offers, resources and statuses, in the form that a framework's capabilities call for."""

from typing import TypeVar

from msgspec.structs import replace

from runrig._internal.master.core.state.records import Agent, Framework
from runrig._internal.resources import Format, Resources, to_wire
from runrig._internal.resources.wire_format import Messages
from runrig._internal.scheduling.model import Offer
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event

_Stamp = TypeVar("_Stamp", str, mesos.Resource.AllocationInfo)

# Frameworks that are not PARTITION_AWARE know all of these as TASK_LOST.
_NEWER_STATES = frozenset(
    {"TASK_DROPPED", "TASK_UNREACHABLE", "TASK_GONE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN"}
)


def state_for(framework: Framework, state: mesos.TaskState) -> mesos.TaskState:
    """Return a task's state under the name by which the framework knows it."""
    aware = "PARTITION_AWARE" in framework.capabilities
    return state if aware or state not in _NEWER_STATES else "TASK_LOST"


def master_status(
    now: float,
    task: mesos.Task | mesos.TaskInfo | Call.Reconcile.Task,
    state: mesos.TaskState,
    reason: mesos.TaskStatusReason,
    message: str,
) -> mesos.TaskStatus:
    """Return a status of the master's own. It has no uuid, so it is not acknowledged."""
    return mesos.TaskStatus(
        task.task_id,
        state,
        message=message,
        source="SOURCE_MASTER",
        reason=reason,
        agent_id=task.agent_id,
        timestamp=now,
    )


def latest_status(
    now: float, task: mesos.Task, reason: mesos.TaskStatusReason, text: str
) -> mesos.TaskStatus:
    """Return a status of the master's that sums up a task.

    The state is that of the update under way, so that a framework never sees one too early.
    """
    status = master_status(now, task, task.status_update_state or task.state, reason, text)
    status = replace(status, executor_id=task.executor_id)
    if not task.statuses:
        return status
    last = task.statuses[-1]
    return replace(
        status,
        healthy=last.healthy,
        check_status=last.check_status,
        labels=last.labels,
        container_status=last.container_status,
    )


def repeated_status(
    status: mesos.TaskStatus, reason: mesos.TaskStatusReason | None
) -> mesos.TaskStatus:
    """Return an agent's status as the master repeats it: with no uuid to acknowledge.

    A reason of its own is kept, since it says why the task ended.
    """
    return replace(status, uuid=None, reason=status.reason or reason)


def status_event(framework: Framework, status: mesos.TaskStatus) -> Event:
    """Return the UPDATE event for a status."""
    if status.limitation:
        resources = [
            replace(resource, allocation_info=_visible(framework, resource.allocation_info))
            for resource in status.limitation.resources
        ]
        status = replace(status, limitation=mesos.TaskResourceLimitation(tuple(resources)))
    return Event("UPDATE", update=Event.Update(status))


def offer_message(framework: Framework, agent: Agent, offer: Offer) -> mesos.Offer:
    """Return an offer as the wire has it."""
    role = offer.framework_role.role.name
    executors = agent.executors.values()
    is_queues_claim = offer.claimed and not framework.owner
    assert framework.info.id and agent.info.id
    return mesos.Offer(
        mesos.OfferID(offer.id),
        framework.info.id,
        agent.info.id,
        agent.info.hostname,
        url=agent.url,
        domain=agent.info.domain,
        resources=resources_for(framework, offer.resources, role),
        attributes=agent.info.attributes,
        executor_ids=tuple([e.info.executor_id for e in executors if e.framework is framework]),
        unavailability=agent.unavailability,
        allocation_info=_visible(framework, mesos.Resource.AllocationInfo(role)),
        user=offer.displacer if is_queues_claim else None,
        claimed=is_queues_claim or None,
    )


def resources_for(framework: Framework, resources: Resources, role: str | None) -> Messages:
    """Return resources in the framework's format, marked as allocated to `role` if one is given."""
    form = Format.REFINED if "RESERVATION_REFINEMENT" in framework.capabilities else Format.LEGACY
    return to_wire(resources, form, _visible(framework, role))


def _visible(framework: Framework, stamp: _Stamp | None) -> _Stamp | None:
    """Return `stamp`, an `allocation_info` or its role, or None for a framework without MULTI_ROLE.

    Libraries compare `allocation_info`, so nothing would match for one that never sets it.
    """
    return stamp if "MULTI_ROLE" in framework.capabilities else None
