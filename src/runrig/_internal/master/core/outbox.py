"""The core's effects, for its shell to carry out."""

from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import effects
from runrig._internal.master.core.effects import Batch, SchedulerSession
from runrig._internal.master.core.records import Agent, Framework
from runrig._internal.net.link import messages
from runrig._internal.resources import Format, Resources, to_wire
from runrig._internal.resources.wire_format import Messages
from runrig._internal.scheduling.model import Offer
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

_Stamp = TypeVar("_Stamp", str, mesos.Resource.AllocationInfo)


@dataclass(slots=True)
class Outbox(effects.Outbox):
    announced: list[master.Event] = field(default_factory=list)

    def tell(self, framework: Framework, event: Event | Batch) -> None:
        if framework.stream:
            self.events[framework.stream].append(event)
            if isinstance(event, Batch):
                framework.tally.events["UPDATE"] += len(event.items)
            else:
                framework.tally.events[event.type] += 1

    def tell_status(self, framework: Framework, status: mesos.TaskStatus) -> None:
        self.tell(framework, status_event(framework, status))

    def tell_operation_status(self, framework: Framework, status: mesos.OperationStatus) -> None:
        update = Event.UpdateOperationStatus(status)
        self.tell(framework, Event(type="UPDATE_OPERATION_STATUS", update_operation_status=update))

    def reject(self, stream: SchedulerSession, refusal: Refusal) -> None:
        self.events[stream].append(Event(type="ERROR", error=Event.Error(str(refusal))))
        self.closed_sessions.append((stream, refusal))

    def order(self, agent: Agent, message: messages.ToAgent) -> None:
        if agent.link is not None:
            self.orders[agent.link].append(message)


def status_event(framework: Framework, status: mesos.TaskStatus) -> Event:
    if status.limitation:
        resources = [
            replace(resource, allocation_info=_visible(framework, resource.allocation_info))
            for resource in status.limitation.resources
        ]
        status = replace(status, limitation=mesos.TaskResourceLimitation(tuple(resources)))
    return Event("UPDATE", update=Event.Update(status))


def offer_message(framework: Framework, agent: Agent, offer: Offer) -> mesos.Offer:
    role = offer.framework_role.role.name
    executors = agent.executors.values()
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
    )


def resources_for(framework: Framework, resources: Resources, role: str | None) -> Messages:
    form = Format.REFINED if "RESERVATION_REFINEMENT" in framework.capabilities else Format.LEGACY
    return to_wire(resources, form, _visible(framework, role))


def _visible(framework: Framework, stamp: _Stamp | None) -> _Stamp | None:
    """Libraries compare `allocation_info`, so nothing matches for one that never sets it."""
    return stamp if "MULTI_ROLE" in framework.capabilities else None
