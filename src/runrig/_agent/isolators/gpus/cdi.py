"""The Container Device Interface: what a vendor says that an image needs in order to use a GPU."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from runrig._agent.isolators.devices import rule_for
from runrig._agent.isolators.enclosure import Bind
from runrig._agent.isolators.gpus.discovery import Gpu
from runrig._agent.isolators.interface import Launch, LaunchError

_DIRECTORIES = (Path("/var/run/cdi"), Path("/etc/cdi"))  # The first outranks the second.
_KIND = "nvidia.com/gpu"
_log = logging.getLogger(__name__)


class _Node(msgspec.Struct, rename="camel"):
    path: str
    host_path: str | None = None
    permissions: str = "rwm"


class _Mount(msgspec.Struct, rename="camel"):
    host_path: str
    container_path: str
    options: list[str] = []


class _Edits(msgspec.Struct, rename="camel"):
    env: list[str] = []
    device_nodes: list[_Node] = []
    mounts: list[_Mount] = []
    hooks: list[dict[str, Any]] = []
    additional_gids: list[int] = []


class _Device(msgspec.Struct, rename="camel"):
    name: str | int
    container_edits: _Edits


class _Specification(msgspec.Struct, rename="camel"):
    kind: str
    devices: list[_Device]
    container_edits: _Edits | None = None


def inject(launch: Launch, gpus: Sequence[Gpu]) -> None:
    for specification in _specifications():
        by_name = {str(device.name): device.container_edits for device in specification.devices}
        found = [by_name.get(gpu.name) or by_name.get(str(gpu.number)) for gpu in gpus]
        if all(found):
            for edits in filter(None, (specification.container_edits, *found)):
                _apply(launch, edits)
            return
    if any(gpu.path for gpu in gpus):
        raise LaunchError(
            "The agent has no CDI specification of its GPUs, which an image needs; on the agent, "
            "run: nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
        )


def _specifications() -> Iterator[_Specification]:
    for path in (path for place in _DIRECTORIES for path in sorted(place.glob("*"))):
        decode = msgspec.json.decode if path.suffix == ".json" else msgspec.yaml.decode
        try:
            specification = decode(path.read_bytes(), type=_Specification)
        except (OSError, ValueError) as error:
            _log.warning("%s is not a CDI specification: %s", path, error)
            continue
        if specification.kind == _KIND:
            yield specification


def _apply(launch: Launch, edits: _Edits) -> None:
    enclosure = launch.enclose()
    launch.environment |= dict(entry.partition("=")[::2] for entry in edits.env)
    enclosure.extra_groups += edits.additional_gids
    for node in edits.device_nodes:
        enclosure.device_nodes[node.path] = node.host_path or node.path
        launch.devices += (rule_for(node.host_path or node.path, node.permissions),)
    for mount in edits.mounts:
        enclosure.binds.append(Bind(mount.host_path, mount.container_path, "ro" in mount.options))
    for hook in edits.hooks:
        call = {name: value for name, value in hook.items() if name != "hookName"}
        enclosure.hooks.setdefault(hook["hookName"], []).append(call)
