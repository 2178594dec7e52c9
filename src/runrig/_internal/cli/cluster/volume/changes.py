"""Changing a volume together with the reservation beneath it.

Each change takes two calls. Wherever one is cut short, running its command again finishes it.
"""

import contextlib
from collections.abc import Iterator

from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.hosts import Agent, agents_named, id_of
from runrig._internal.cli.cluster.volume.placement import (
    Disk,
    choose_disk,
    own_reservation,
    room_in,
    size_text,
    unallocated_disks,
    volumes_on,
)
from runrig._internal.jobs.volume_api import Question
from runrig._internal.jobs.volume_owners import ask
from runrig._internal.resources.volume_labels import is_reserved_for_volume
from runrig.client import ClientError, Operator, Refused, Unreachable
from runrig.wire import mesos
from runrig.wire.master import Call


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
    for volume in volumes_on(read_agents(operator, None)):
        if (volume.kind.role, volume.kind.volume_id) == (role, name):
            raise CommandError(f"role {role!r} already has the volume {name!r}, on {volume.host!r}")
    give_back(operator, name, role, host)
    agents = [a for a in read_agents(operator, host) if host or (a.active and not a.deactivated)]
    disk = choose_disk(agents, role, size)
    if ownership.user:
        _check_owner(operator, disk, Question(role, name, ownership.user))
    with contextlib.ExitStack() as reservation:
        if disk.kind.role != role:
            stack = (*disk.kind.reservations, own_reservation(name, role, principal))
            disk = Disk(disk.agent, disk.kind.with_reservations(stack), disk.size)
            reservation.enter_context(_reserved_unless_refused(operator, disk))
        volume = disk.as_volume(name, principal)
        body = Call.CreateVolumes(id_of(volume.agent), (volume.resource(),), ownership)
        operator.call(Call("CREATE_VOLUMES", create_volumes=body))
    return volume


def _check_owner(operator: Operator, disk: Disk, question: Question) -> None:
    try:
        refusal = ask(operator, id_of(disk.agent).value, question).refusal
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
    missing = round(size - volume.size - room_in(volume.agent, underlying), 3)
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
    _give_back_beneath(operator, volume)


def destroy(operator: Operator, volume: Disk) -> None:
    operator.destroy_volumes(id_of(volume.agent), [volume.resource()])
    _give_back_beneath(operator, volume)


def give_back(operator: Operator, name: str, role: str | None, host: str | None) -> float:
    """Unreserve the disk that was reserved for this volume and is no part of it; say how much."""
    spare = [
        disk
        for disk in unallocated_disks(read_agents(operator, host))
        if is_reserved_for_volume(disk.kind, name) and role in (None, disk.kind.role)
    ]
    for disk in spare:
        operator.unreserve(id_of(disk.agent), [disk.resource()])
    return sum(disk.size for disk in spare)


def _give_back_beneath(operator: Operator, volume: Disk) -> None:
    name = volume.kind.volume_id or ""
    try:
        give_back(operator, name, volume.kind.role, id_of(volume.agent).value)
    except ClientError as error:
        error.add_note("the volume has changed, but its disk is still reserved: run this again")
        raise


@contextlib.contextmanager
def _reserved_unless_refused(operator: Operator, disk: Disk) -> Iterator[None]:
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
    """A volume grows only by disk with the very same reservation, and none can become STATIC."""
    disk = volume.kind.underlying_disk()
    room = 0.0
    if dynamic := disk.reservations[-1].type == "DYNAMIC":
        room = room_in(volume.agent, disk.with_reservations(disk.reservations[:-1]))
    if room < missing:
        bound = "free disk" if dynamic else "static reservation"
        most = size_text(round(size - missing + room, 3))
        raise CommandError(
            f"{_present_size(volume)}, and the {bound} on {volume.host!r} allows at most {most}"
        )


def _present_size(volume: Disk) -> str:
    return f"{volume.kind.volume_id!r} has {size_text(volume.size)}"
