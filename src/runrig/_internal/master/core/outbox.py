"""The core's effects, for its shell to carry out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig._internal.master.core.records import Agent, Framework
from runrig._internal.net.link import messages
from runrig._internal.resources import Format, Resources, to_wire
from runrig._internal.resources.wire_format import Messages
from runrig._internal.scheduling.model import Offer
from runrig._internal.store.interface import Writes
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

_Stamp = TypeVar("_Stamp", str, mesos.Resource.AllocationInfo)


@dataclass(slots=True)
class Commit:
    """The shell makes `writes` durable, then calls `done` with the cause of a failure, if any.

    Commits end in the order in which they were made.
    """

    writes: Writes
    done: Callable[[str | None], None]


@dataclass(slots=True)
class Batch:
    """Many updates, each made by `render(item)` only when the reader is ready for it."""

    items: Sequence[Any]
    render: Callable[[Any], Event]


@dataclass(slots=True)
class Outbox:
    """Streams and links are closed after their messages have been sent."""

    events: defaultdict[str, list[Event | Batch]] = field(default_factory=lambda: defaultdict(list))
    orders: defaultdict[int, list[messages.ToAgent]] = field(
        default_factory=lambda: defaultdict(list)
    )
    operator_events: list[master.Event] = field(default_factory=list)
    closed_streams: list[str] = field(default_factory=list)
    closed_links: list[int] = field(default_factory=list)
    channel_traffic: list[tuple[int, messages.ChannelTraffic]] = field(default_factory=list)
    commits: list[Commit] = field(default_factory=list)
    fatal: str | None = None  # Why the master must exit.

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

    def reject(self, stream: str, cause: str) -> None:
        self.events[stream].append(Event(type="ERROR", error=Event.Error(cause)))
        self.closed_streams.append(stream)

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
