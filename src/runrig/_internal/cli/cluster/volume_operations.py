"""Choosing disk for a volume, and changing the volume together with its reservation.

A volume lies on reserved disk, so each change takes two calls to the master. The reservation is
labelled with the volume's name. Wherever a change is cut short, running its command again therefore
finds what was left and finishes it. Sizes are in MB.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from runrig._internal.cli.amounts import amount_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.operator import Agent, agents_named, id_of
from runrig._internal.jobs.agent_api import VOLUME_PATH, VolumeAccess, VolumeQuery
from runrig._internal.resources import ResourceKind, Resources, from_wire, to_wire
from runrig._internal.resources.conversions import is_reserved_for_volume, labels_for_volume
from runrig._internal.resources.names import is_within
from runrig.client import ClientError, Operator, Refused, Unreachable
from runrig.client._operator import post_to_agent
from runrig.wire import mesos
from runrig.wire.master import Call

_QUERY_TIMEOUT = 5.0


@dataclass(frozen=True)
class Disk:
    """Some disk of one kind on one agent, which may be a volume."""

    agent: Agent
    kind: ResourceKind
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
            self.agent,
            ResourceKind.of("disk", "SCALAR", self.kind.reservations, info, size),
            self.size,
        )


def size_text(size: float) -> str:
    return amount_text("disk", size, exact=True)


def own_reservation(
    name: str, role: str | None, principal: str | None = None
) -> mesos.Resource.ReservationInfo:
    """Return a reservation that is labelled as being for the volume `name`."""
    labels = labels_for_volume(name)
    return mesos.Resource.ReservationInfo("DYNAMIC", role, principal=principal, labels=labels)


def volumes_on(agents: Iterable[Agent]) -> Iterator[Disk]:
    for agent in agents:
        for kind in from_wire(agent.total_resources):
            if kind.volume_id:
                yield Disk(agent, kind, kind.size / 1000)


def unallocated_disks(agents: Iterable[Agent]) -> Iterator[Disk]:
    """Yield the disk that no volume or task has. It may be offered: the master rescinds offers."""
    for agent in agents:
        left = from_wire(agent.total_resources).without(from_wire(agent.allocated_resources))
        for kind, amount in left.items():
            if kind.name == "disk" and not (kind.volume_id or kind.revocable):
                yield Disk(agent, kind, amount / 1000)


def free_size(agent: Agent, kind: ResourceKind) -> float:
    """Return how much unallocated disk of this kind the agent has."""
    return sum(disk.size for disk in unallocated_disks([agent]) if disk.kind is kind)


def choose_disk(agents: Iterable[Agent], role: str, size: float) -> Disk:
    """Return `size` of the disk with most room; failing that, all of the smallest MOUNT disk."""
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


def _is_open_to(kind: ResourceKind, role: str) -> bool:
    """Return whether `role` may use the disk. Whoever labelled a reservation has plans for it."""
    return kind.role is None or (is_within(role, kind.role) and not kind.reservations[-1].labels)


def read_agents(operator: Operator, host: str | None) -> list[Agent]:
    agents = operator.agents().agents
    return agents_named(agents, host) if host else list(agents)


def create(
    operator: Operator,
    name: str,
    role: str,
    size: float,
    host: str | None,
    principal: str | None,
    ownership: mesos.VolumeOwnership,
) -> Disk:
    """Reserve disk if need be, make a volume of it, and return that."""
    for volume in volumes_on(read_agents(operator, None)):
        if (volume.kind.role, volume.kind.volume_id) == (role, name):
            raise CommandError(f"role {role!r} already has the volume {name!r}, on {volume.host!r}")
    unreserve_spare(operator, name, role, host)
    agents = [a for a in read_agents(operator, host) if host or (a.active and not a.deactivated)]
    disk = choose_disk(agents, role, size)
    if ownership.user:
        _check_owner(operator, disk, VolumeQuery(role, name, ownership.user))
    with contextlib.ExitStack() as reservation:
        if disk.kind.role != role:
            stack = (*disk.kind.reservations, own_reservation(name, role, principal))
            disk = Disk(disk.agent, disk.kind.with_reservations(stack), disk.size)
            reservation.enter_context(_reserved_unless_refused(operator, disk))
        volume = disk.as_volume(name, principal)
        body = Call.CreateVolumes(id_of(volume.agent), (volume.resource(),), ownership)
        operator.call(Call("CREATE_VOLUMES", create_volumes=body))
    return volume


def _check_owner(operator: Operator, disk: Disk, question: VolumeQuery) -> None:
    """Refuse an owner whom the agent would refuse, before anything is reserved."""
    try:
        refusal = query_volume(operator, id_of(disk.agent).value, question).refusal
    except Refused:  # It does not answer this caller, and will check when it creates.
        return
    if refusal:
        raise CommandError(f"--owner: on {disk.host!r}: {refusal}")


def grow(operator: Operator, volume: Disk, size: float) -> None:
    _check_resizable(volume)
    if size < volume.size:
        raise CommandError(f"{_present_size(volume)}; give the new size, or use `volume shrink`")
    if size == volume.size:
        return
    underlying = volume.kind.underlying_disk()
    missing = round(size - volume.size - free_size(volume.agent, underlying), 3)
    with contextlib.ExitStack() as reservation:
        if missing > 0:
            _check_reservable(volume, missing, size)
            addition = Disk(volume.agent, underlying, missing)
            reservation.enter_context(_reserved_unless_refused(operator, addition))
        operator.grow_volume(id_of(volume.agent), volume.resource(), to=size)


def shrink(operator: Operator, volume: Disk, size: float) -> None:
    _check_resizable(volume)
    if size > volume.size:
        raise CommandError(f"{_present_size(volume)}; give the new size, or use `volume grow`")
    if size < volume.size:
        operator.shrink_volume(id_of(volume.agent), volume.resource(), to=size)
    _unreserve_beneath(operator, volume)


def destroy(operator: Operator, volume: Disk) -> None:
    operator.destroy_volumes(id_of(volume.agent), [volume.resource()])
    _unreserve_beneath(operator, volume)


def unreserve_spare(operator: Operator, name: str, role: str | None, host: str | None) -> float:
    """Unreserve disk that was reserved for this volume and is no part of it. Return how much."""
    spare = [
        disk
        for disk in unallocated_disks(read_agents(operator, host))
        if is_reserved_for_volume(disk.kind, name) and role in (None, disk.kind.role)
    ]
    for disk in spare:
        operator.unreserve(id_of(disk.agent), [disk.resource()])
    return sum(disk.size for disk in spare)


def _unreserve_beneath(operator: Operator, volume: Disk) -> None:
    name = volume.kind.volume_id or ""
    try:
        unreserve_spare(operator, name, volume.kind.role, id_of(volume.agent).value)
    except ClientError as error:
        error.add_note("the volume has changed, but its disk is still reserved: run this again")
        raise


@contextlib.contextmanager
def _reserved_unless_refused(operator: Operator, disk: Disk) -> Iterator[None]:
    """Reserve the disk, and unreserve it if the master refuses the call in the block."""
    operator.reserve(id_of(disk.agent), [disk.resource()])
    left_behind = f"{size_text(disk.size)} may still be reserved on {disk.host}: run this again"
    try:
        yield
    except Refused as error:
        try:
            operator.unreserve(id_of(disk.agent), [disk.resource()])
        except ClientError:
            error.add_note(left_behind)
        raise
    except Unreachable as error:
        error.add_note(left_behind)
        raise


def _check_resizable(volume: Disk) -> None:
    if volume.type == "MOUNT":
        raise CommandError(f"{volume.kind.volume_id!r} fills a MOUNT disk, so it cannot be resized")


def _check_reservable(volume: Disk, missing: float, size: float) -> None:
    """Refuse to grow the volume if `missing` more cannot be reserved beneath it.

    A volume grows only by disk with the very same reservation, and none can become STATIC.
    """
    disk = volume.kind.underlying_disk()
    room = 0.0
    if dynamic := disk.reservations[-1].type == "DYNAMIC":
        room = free_size(volume.agent, disk.with_reservations(disk.reservations[:-1]))
    if room < missing:
        bound = "free disk" if dynamic else "static reservation"
        most = size_text(round(size - missing + room, 3))
        raise CommandError(
            f"{_present_size(volume)}, and the {bound} on {volume.host!r} allows at most {most}"
        )


def _present_size(volume: Disk) -> str:
    return f"{volume.kind.volume_id!r} has {size_text(volume.size)}"


def query_volume(operator: Operator, agent_id: str, query: VolumeQuery) -> VolumeAccess:
    """Ask an agent who may use a volume. This blocks.

    Raises ClientError. An agent of a release that keeps no owners answers with 404.
    """
    question = msgspec.json.encode(query)
    body = post_to_agent(operator, agent_id, VOLUME_PATH, question, _QUERY_TIMEOUT)
    try:
        return msgspec.json.decode(body, type=VolumeAccess)
    except ValueError as error:
        raise Unreachable(f"the agent's answer about a volume is malformed: {error}") from None
