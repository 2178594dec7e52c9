"""Which volumes there are, and which disk a new one should be made of. Sizes are in MB."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.hosts import Agent
from runrig._internal.resources import Kind, Resources, from_wire, to_wire
from runrig._internal.resources.names import is_within
from runrig._internal.resources.volume_labels import labels_for_volume
from runrig.wire import mesos


@dataclass(frozen=True)
class Disk:
    """Some disk of one kind on one agent, which may be a volume."""

    agent: Agent
    kind: Kind
    size: float

    @property
    def host(self) -> str:
        return self.agent.agent_info.hostname

    @property
    def type(self) -> str:
        return self.kind.source.type if self.kind.source else "root"

    def resource(self) -> mesos.Resource:
        return to_wire(Resources({self.kind: round(self.size * 1000)}))[0]

    def as_volume(self, name: str, principal: str | None) -> "Disk":
        info = mesos.Resource.DiskInfo(
            mesos.Resource.DiskInfo.Persistence(name, principal),
            mesos.Volume(mode="RW", container_path=name),
            self.kind.source,
        )
        size = round(self.size * 1000)
        return Disk(
            self.agent, Kind.of("disk", "SCALAR", self.kind.reservations, info, size), self.size
        )


def size_text(size: float) -> str:
    return amount_text("disk", size, exact=True)


def own_reservation(
    name: str, role: str | None, principal: str | None = None
) -> mesos.Resource.ReservationInfo:
    labels = labels_for_volume(name)
    return mesos.Resource.ReservationInfo("DYNAMIC", role, principal=principal, labels=labels)


def volumes_on(agents: Iterable[Agent]) -> Iterator[Disk]:
    for agent in agents:
        for kind in from_wire(agent.total_resources):
            if kind.volume_id:
                yield Disk(agent, kind, kind.size / 1000)


def unallocated_disks(agents: Iterable[Agent]) -> Iterator[Disk]:
    """Disk that is in no volume. It may be offered, since the master rescinds what it needs."""
    for agent in agents:
        left = from_wire(agent.total_resources).without(from_wire(agent.allocated_resources))
        for kind, amount in left.items():
            if kind.name == "disk" and not (kind.volume_id or kind.revocable):
                yield Disk(agent, kind, amount / 1000)


def room_in(agent: Agent, kind: Kind) -> float:
    return sum(disk.size for disk in unallocated_disks([agent]) if disk.kind is kind)


def choose_disk(agents: Iterable[Agent], role: str, size: float) -> Disk:
    """`size` of the disk with most room; failing that, the whole of the smallest MOUNT disk."""
    usable = [disk for disk in unallocated_disks(agents) if _is_open_to(disk.kind, role)]
    if not (fitting := [disk for disk in usable if disk.size >= size]):
        problem = f"no disk has {size_text(size)} free for role {role!r}"
        if largest := max(usable, key=lambda disk: disk.size, default=None):
            problem += f"; the most is {size_text(largest.size)}, on {largest.host!r}"
        raise CommandError(problem)

    def rank(disk: Disk) -> tuple[bool, bool, float]:
        whole = disk.type == "MOUNT"
        return whole, disk.kind.role != role, disk.size if whole else -disk.size

    best = min(fitting, key=rank)
    return best if best.type == "MOUNT" else Disk(best.agent, best.kind, size)


def _is_open_to(kind: Kind, role: str) -> bool:
    """Whoever labelled a reservation has plans for it."""
    return kind.role is None or (is_within(role, kind.role) and not kind.reservations[-1].labels)
