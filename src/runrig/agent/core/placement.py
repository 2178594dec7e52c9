"""The persistent volumes that a task or an executor asks to have in its sandbox."""

from runrig.resources import Kind, from_wire
from runrig.resources.conversions import mount_problem
from runrig.wire import mesos


def volumes_in(resources: tuple[mesos.Resource, ...]) -> tuple[Kind, ...]:
    return tuple(
        kind
        for resource in resources
        if resource.disk and resource.disk.persistence
        for kind in from_wire((resource,))
    )


def placement_problem(volumes: tuple[Kind, ...]) -> str | None:
    """Volumes are linked and not mounted, which rules out some requests."""
    for volume in volumes:
        if problem := mount_problem(volume):
            return problem
        assert volume.disk and volume.disk.volume
        place = volume.disk.volume
        if place.mode == "RO":
            return f"Volume {volume.volume_id!r} asks for mode RO, which is not supported; use RW"
        if place.container_path.startswith("/"):
            return (
                f"Volume {volume.volume_id!r} has the absolute container_path "
                f"{place.container_path!r}, which is not supported; give a path in the sandbox"
            )
    return None
