"""What the offer operations that reserve, create and resize do to resources.

The master and the agent both follow this, so their totals cannot come to differ.
"""

from typing import NamedTuple

from runrig._internal.resources.amounts import ResourceError, scalar_text, to_thousandths
from runrig._internal.resources.arithmetic import Resources
from runrig._internal.resources.kind import ResourceKind
from runrig._internal.resources.names import id_problem
from runrig._internal.resources.wire_format import Messages, from_wire
from runrig.wire import mesos

Operation = mesos.Offer.Operation
RESIZES = ("GROW_VOLUME", "SHRINK_VOLUME")


class Conversion(NamedTuple):
    """The effect of an operation: `before` is replaced by `after`."""

    before: Resources
    after: Resources

    def applied_to(self, resources: Resources) -> Resources:
        """Return the result. Raise `ResourceError` unless all of `before` is there."""
        return resources - self.before + self.after


def conversion_of(operation: Operation, total: Resources) -> Conversion:
    """Return what an operation does on an agent that has `total`, or raise `ResourceError`.

    This checks the operation's form. Whether the agent has what it needs shows when it is applied.
    """
    match operation:
        case Operation(type="RESERVE", reserve=Operation.Reserve() as reserve):
            before, after = _reserve(reserve)
        case Operation(type="UNRESERVE", unreserve=Operation.Unreserve(resources=resources)):
            before = _some(resources, "resources")
            after = _without_last_reservation(before)
        case Operation(type="CREATE", create=Operation.Create(volumes=volumes) as create):
            _check_ownership(create.ownership)
            after = _volumes(volumes, "volumes")
            _check_new_volumes(after, len(volumes), total)
            before = _underlying(after)
        case Operation(type="DESTROY", destroy=Operation.Destroy(volumes=volumes)):
            before = _volumes(volumes, "volumes").as_in(total)
            after = _underlying(before)
        case Operation(type="GROW_VOLUME", grow_volume=Operation.GrowVolume() as grow):
            before, after = _grow(grow, total)
        case Operation(type="SHRINK_VOLUME", shrink_volume=Operation.ShrinkVolume() as shrink):
            before, after = _shrink(shrink, total)
        case Operation(type="CREATE_DISK" | "DESTROY_DISK"):
            raise ResourceError(f"{operation.type} is not supported")
        case Operation(type=None | "UNKNOWN"):
            raise ResourceError("the operation has no known type")
        case _:
            raise ResourceError(f"{operation.type} needs the field {str(operation.type).lower()!r}")
    if operation.type != "CREATE":  # A new volume is described as it is given.
        after = after.as_in(total)
    return Conversion(before.as_in(total), after)


def _some(messages: Messages, field: str) -> Resources:
    """Return the resources in these messages, which must not be empty."""
    if not (resources := from_wire(messages)):
        raise ResourceError(f"{field} is empty")
    return resources


def _reserve(reserve: Operation.Reserve) -> Conversion:
    """Return the conversion that adds one reservation, or with a `source` replaces dynamic ones."""
    after = _some(reserve.resources, "resources")
    if not reserve.source:
        return Conversion(_without_last_reservation(after), after)
    before = from_wire(reserve.source)
    if _with_static_reservations_only(before) != _with_static_reservations_only(after):
        raise ResourceError("source and resources may differ only in their dynamic reservations")
    if any(kind.volume_id for kind in (*before, *after)):
        raise ResourceError("the reservation of a persistent volume cannot be changed")
    return Conversion(before, after)


def _with_static_reservations_only(resources: Resources) -> Resources:
    return Resources.sum(
        Resources(
            {
                kind.with_reservations(
                    tuple(r for r in kind.reservations if r.type == "STATIC")
                ): amount
            }
        )
        for kind, amount in resources.items()
    )


def _without_last_reservation(resources: Resources) -> Resources:
    for kind in resources:
        if not kind.reservations or kind.reservations[-1].type != "DYNAMIC":
            raise ResourceError(f"{kind} has no dynamic reservation")
        if kind.volume_id:
            raise ResourceError(f"{kind} is a persistent volume, whose reservation cannot change")
    return Resources.sum(
        Resources({kind.with_reservations(kind.reservations[:-1]): amount})
        for kind, amount in resources.items()
    )


def _volumes(messages: Messages, field: str) -> Resources:
    """Return the resources in these messages, which must all be persistent volumes."""
    volumes = _some(messages, field)
    for kind in volumes:
        if not kind.volume_id:
            raise ResourceError(f"{field}: {kind} is not a persistent volume")
    return volumes


def _check_ownership(ownership: mesos.VolumeOwnership | None) -> None:
    if ownership is None or ownership.user is None:
        return
    if ownership.for_role:
        raise ResourceError("ownership may have a user or for_role, not both")
    if problem := id_problem(ownership.user, "ownership.user"):
        raise ResourceError(problem)


def _check_new_volumes(volumes: Resources, count: int, total: Resources) -> None:
    """Check that the `count` volumes of a CREATE are distinct, writable and not there yet."""
    if len(volumes.items()) < count:
        raise ResourceError("volumes has an empty volume, or one volume twice")
    taken = {(kind.role, kind.volume_id) for kind in total}
    for kind in volumes:
        if problem := mount_problem(kind):
            raise ResourceError(problem)
        if kind.disk and kind.disk.volume and kind.disk.volume.mode == "RO":
            raise ResourceError(f"{kind} cannot be created read-only")
        if (kind.role, kind.volume_id) in taken:
            raise ResourceError(
                f"role {kind.role!r} already has the volume {kind.volume_id!r} on this agent"
            )
        taken.add((kind.role, kind.volume_id))


def mount_problem(volume: ResourceKind) -> str | None:
    """Return why a volume cannot be placed in a sandbox as it asks, or None if it can."""
    place = volume.disk.volume if volume.disk else None
    if place is None or place.host_path is not None:
        return f"{volume} needs disk.volume, without a host_path"
    parts = place.container_path.split("/")
    if ".." in parts or "\0" in place.container_path or set(parts) <= {"", "."}:
        return (
            f"disk.volume.container_path {place.container_path!r} must name a place in the sandbox"
        )
    return None


def _underlying(volumes: Resources) -> Resources:
    """Return the disk that these volumes are made of."""
    return Resources.sum(
        Resources({kind.underlying_disk(): size}) for kind, size in volumes.items()
    )


def _resizable(message: mesos.Resource, total: Resources) -> tuple[ResourceKind, int]:
    """Return the volume and its size, if it is one that can be resized."""
    ((volume, size),) = _volumes((message,), "volume").as_in(total).items()
    if volume.shared:
        raise ResourceError(f"{volume} is shared, so it cannot be resized")
    if volume.source and volume.source.type == "MOUNT":
        raise ResourceError(f"{volume} fills a MOUNT disk, so it cannot be resized")
    return volume, size


def _target_size(volume: ResourceKind, target: mesos.Resource) -> int:
    """Return the size of `target`, which must be `volume` in all else."""
    ((kind, size),) = _volumes((target,), "target").items()
    if kind.identity() != volume.with_size(size).identity():
        raise ResourceError(f"target must be {volume} with only its size changed, not {kind}")
    return int(size)


def _grow(grow: Operation.GrowVolume, total: Resources) -> Conversion:
    volume, size = _resizable(grow.volume, total)
    disk = volume.underlying_disk()
    if grow.target and not grow.addition:
        new_size = _target_size(volume, grow.target)
    elif grow.addition and not grow.target:
        ((kind, addition),) = _some((grow.addition,), "addition").items()
        if kind.identity() != disk.identity():
            raise ResourceError(
                f"addition must be {disk} with the volume's reservations, not {kind}"
            )
        new_size = size + addition
    else:
        raise ResourceError("give exactly one of addition and target")
    if new_size <= size:
        raise ResourceError(f"target must be larger than the present {scalar_text(size)} MB")
    before = Resources({volume: size, disk: new_size - size})
    return Conversion(before, Resources({volume.with_size(new_size): new_size}))


def _shrink(shrink: Operation.ShrinkVolume, total: Resources) -> Conversion:
    volume, size = _resizable(shrink.volume, total)
    if shrink.target and not shrink.subtract:
        new_size = _target_size(volume, shrink.target)
    elif shrink.subtract and not shrink.target:
        new_size = size - to_thousandths(shrink.subtract.value, "subtract.value")
    else:
        raise ResourceError("give exactly one of subtract and target")
    if not 0 < new_size < size:
        raise ResourceError(
            f"the new size must be above 0 and below the present {scalar_text(size)} MB"
        )
    after = {volume.with_size(new_size): new_size, volume.underlying_disk(): size - new_size}
    return Conversion(Resources({volume: size}), Resources(after))


def labels_for_volume(name: str) -> mesos.Labels:
    """Return the labels that `runrig volume` puts on a reservation that it makes for a volume."""
    return mesos.Labels((mesos.Label("runrig.volume", name),))


def is_reserved_for_volume(kind: ResourceKind, name: str) -> bool:
    """Return whether `runrig volume` made this reservation for it, and so may give it back."""
    return bool(kind.role) and kind.reservations[-1].labels == labels_for_volume(name)
