"""The persistent volumes that a task or an executor asks to have in its sandbox."""

from runrig._internal.resources import ResourceKind, from_wire
from runrig._internal.resources.conversions import mount_problem
from runrig.wire import mesos


def volumes_in(resources: tuple[mesos.Resource, ...]) -> tuple[ResourceKind, ...]:
    """Return the persistent volumes among these resources."""
    return tuple(
        kind
        for resource in resources
        if resource.disk and resource.disk.persistence
        for kind in from_wire((resource,))
    )


def placement_problem(volumes: tuple[ResourceKind, ...]) -> str | None:
    """Return why one of these volumes cannot be put in a sandbox, if any cannot."""
    return next(filter(None, map(mount_problem, volumes)), None)


def late_placement_problem(volumes: tuple[ResourceKind, ...]) -> str | None:
    """Return why one of these volumes cannot join a container that already runs, if any cannot.

    There a volume can only be linked, and not mounted.
    """
    for volume in volumes:
        place = mount_of(volume)
        if place.mode == "RO" or place.container_path.startswith("/"):
            return (
                f"Volume {volume.volume_id!r} is RO or has an absolute container_path, so it "
                "cannot join an executor that already runs; put it in the executor's resources"
            )
    return None


def mount_of(volume: ResourceKind) -> mesos.Volume:
    """Return where, and in which mode, a persistent volume is to appear in its container."""
    assert volume.disk and volume.disk.volume
    return volume.disk.volume
