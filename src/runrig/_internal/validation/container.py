"""What a ContainerInfo must be like on any agent.

Each check raises a `Refusal` that names the bad field, starting from the `field` it is given.
"""

import re
from pathlib import PurePosixPath

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.validation.command import MAX_PORT, checked_secret
from runrig.wire import mesos

MOST_VOLUMES = 256
MOST_NETWORKS = 16
_HOSTNAME = re.compile(r"[A-Za-z0-9_][\w.-]{0,63}", re.ASCII)

_PortMapping = mesos.NetworkInfo.PortMapping | mesos.ContainerInfo.DockerInfo.PortMapping


def names_image(container: mesos.ContainerInfo | None) -> bool:
    """Return whether the container has an image of its own."""
    return bool(container and (container.docker or (container.mesos and container.mesos.image)))


def check_container(container: mesos.ContainerInfo, field: str) -> None:
    """Check its image, hostname, volumes, networks, Linux settings and rlimits."""
    if len(container.volumes) > MOST_VOLUMES or len(container.network_infos) > MOST_NETWORKS:
        raise Refusal(
            f"{field} may have at most {MOST_VOLUMES} volumes and {MOST_NETWORKS} networks"
        )
    if container.type == "DOCKER":
        _check_docker(container, field)
    elif container.mesos and container.mesos.image:
        _check_image(container.mesos.image, f"{field}.mesos.image")
    elif container.docker:
        raise Refusal(f"{field}.docker needs the type DOCKER; a MESOS container has mesos.image")
    if container.hostname and not _HOSTNAME.fullmatch(container.hostname):
        raise Refusal(f"{field}.hostname must be at most 64 letters, digits, dots and dashes")
    for volume in container.volumes:
        _check_volume(volume, f"{field}.volumes: {volume.container_path[:200]!r}")
    _check_networks(container.network_infos, f"{field}.network_infos")
    if container.linux_info:
        _check_linux(container.linux_info, f"{field}.linux_info")
    for limit in container.rlimit_info.rlimits if container.rlimit_info else ():
        _check_rlimit(limit, f"{field}.rlimit_info")


def _check_docker(container: mesos.ContainerInfo, field: str) -> None:
    if not (docker := container.docker) or not docker.image.strip():
        raise Refusal(f"{field}.docker.image is needed for the type DOCKER")
    if any(parameter.key == "name" for parameter in docker.parameters):
        raise Refusal(f"{field}.docker.parameters must not have 'name'")
    if any("\0" in parameter.value for parameter in docker.parameters):
        raise Refusal(f"{field}.docker.parameters contains a NUL character")
    named = [network for network in container.network_infos if network.name]
    if docker.network == "USER" and len(named) != 1:
        raise Refusal(f"{field}.network_infos must name one network, as docker.network is USER")
    if docker.port_mappings and docker.network not in ("BRIDGE", "USER"):
        raise Refusal(f"{field}.docker.port_mappings needs the network BRIDGE or USER")
    for mapping in docker.port_mappings:
        _check_mapping(mapping, f"{field}.docker.port_mappings")


def _check_image(image: mesos.Image, field: str) -> None:
    if image.type == "APPC":
        raise Refusal(
            f"{field}: APPC images are not supported; give a DOCKER image", ErrorCode.UNSUPPORTED
        )
    if not (image.docker and image.docker.name.strip()):
        raise Refusal(f"{field}.docker.name is missing")
    if image.docker.credential:
        raise Refusal(
            f"{field}.docker.credential is not supported; give docker.config", ErrorCode.UNSUPPORTED
        )
    if image.docker.config:
        checked_secret(image.docker.config, f"{field}.docker.config")


def _check_volume(volume: mesos.Volume, where: str) -> None:
    _check_path(volume.container_path, f"{where}: container_path")
    if not PurePosixPath(volume.container_path).name:
        raise Refusal(f"{where}: container_path cannot be the root or the sandbox itself")
    if sum(part is not None for part in (volume.host_path, volume.image, volume.source)) != 1:
        raise Refusal(f"{where} needs one of host_path, image and source, and only one")
    if volume.host_path is not None:
        _check_path(volume.host_path, f"{where}: host_path")
    elif volume.image:
        _check_image(volume.image, f"{where}: image")
    elif volume.source:
        _check_source(volume.source, f"{where}: source")


def _check_source(source: mesos.Volume.Source, field: str) -> None:
    if source.type == "CSI_VOLUME":
        raise Refusal(f"{field}: CSI_VOLUME is not supported", ErrorCode.UNSUPPORTED)
    parts = ("docker_volume", "host_path", "sandbox_path", "secret", "csi_volume")
    if [part.upper() for part in parts if getattr(source, part) is not None] != [source.type]:
        raise Refusal(f"{field} needs a type, and the field of that name alone")
    if source.secret:
        checked_secret(source.secret, field)
    elif source.host_path:
        _check_path(source.host_path.path, f"{field}.host_path.path")
        if not source.host_path.path.startswith("/"):
            raise Refusal(f"{field}.host_path.path must be absolute")
    elif source.sandbox_path:
        _check_path(source.sandbox_path.path, f"{field}.sandbox_path.path")
        if source.sandbox_path.path.startswith("/"):
            raise Refusal(f"{field}.sandbox_path.path must be relative")


def _check_path(path: str, field: str) -> None:
    if not path or "\0" in path or ".." in path.split("/") or path.startswith("//"):
        raise Refusal(f"{field} must not be empty, begin with '//', or have '..' or a NUL in it")


def _check_networks(networks: tuple[mesos.NetworkInfo, ...], field: str) -> None:
    names = [network.name for network in networks if network.name]
    if len(set(names)) < len(names):
        raise Refusal(f"{field} names a network twice")
    for network in networks:
        for mapping in network.port_mappings:
            _check_mapping(mapping, f"{field}.port_mappings")
        for address in filter(None, (one.ip_address for one in network.ip_addresses)):
            if not re.fullmatch(r"[0-9A-Fa-f.:]{2,45}", address):
                raise Refusal(f"{field}: {address[:100]!r} is not an IP address")


def _check_mapping(mapping: _PortMapping, field: str) -> None:
    if not (0 < mapping.host_port <= MAX_PORT and 0 < mapping.container_port <= MAX_PORT):
        raise Refusal(f"{field}: ports must be from 1 to {MAX_PORT}")
    if (mapping.protocol or "tcp").lower() not in ("tcp", "udp", "sctp"):
        raise Refusal(f"{field}: protocol must be tcp, udp or sctp")


def _check_linux(linux: mesos.LinuxInfo, field: str) -> None:
    if linux.capability_info and linux.effective_capabilities:
        raise Refusal(f"{field} may have capability_info or effective_capabilities, and not both")
    effective = linux.effective_capabilities or linux.capability_info
    bounding = linux.bounding_capabilities
    if effective and bounding and not {*effective.capabilities} <= {*bounding.capabilities}:
        raise Refusal(f"{field}.effective_capabilities must be within bounding_capabilities")
    if linux.shm_size is not None and linux.ipc_mode != "PRIVATE":
        raise Refusal(f"{field}.shm_size needs ipc_mode to be PRIVATE")
    if linux.seccomp and linux.seccomp.unconfined and linux.seccomp.profile_name:
        raise Refusal(f"{field}.seccomp may have profile_name or unconfined, and not both")


def _check_rlimit(limit: mesos.RLimitInfo.RLimit, field: str) -> None:
    if limit.type in (None, "UNKNOWN"):
        raise Refusal(f"{field}: each limit needs a type")
    if (limit.soft is None) != (limit.hard is None) or (limit.soft or 0) > (limit.hard or 0):
        raise Refusal(f"{field}: {limit.type} needs soft at most hard, or neither for no limit")
