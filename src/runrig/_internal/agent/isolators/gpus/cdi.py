"""The Container Device Interface: what a vendor says that an image needs in order to use a GPU.

A specification is a snapshot, which a reboot, a new driver or a new card can make wrong.
"""

import os
import re
from collections.abc import Iterator, Sequence
from os.path import exists
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from runrig._internal.agent.isolators.devices import rule_for
from runrig._internal.agent.isolators.gpus import device_files
from runrig._internal.agent.isolators.gpus.inventory import Gpu
from runrig._internal.agent.isolators.interface import Launch, LaunchError
from runrig._internal.base.logs import Logger
from runrig._internal.supervisor.messages import Bind

_DIRECTORIES = (Path("/var/run/cdi"), Path("/etc/cdi"))  # The first outranks the second.
_USUAL_FILE = Path("/etc/cdi/nvidia.yaml")
_KIND = "nvidia.com/gpu"
_DRIVER_LIBRARY = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.([0-9]{3,}\.[0-9.]+)$")
_PCI_ADDRESS = re.compile(r"([0-9a-f]+):([0-9a-f]+):([0-9a-f]+)\.[0-7]")
_log = Logger(__name__)


class _DeviceNode(msgspec.Struct, rename="camel"):
    """A device file to be made in the container."""

    path: str
    host_path: str | None = None
    permissions: str = ""

    @property
    def source(self) -> str:
        return self.host_path or self.path


class _Mount(msgspec.Struct, rename="camel"):
    """A file of the driver to be mounted in the container."""

    host_path: str
    container_path: str
    options: list[str] = []


class _Edits(msgspec.Struct, rename="camel"):
    """What a specification adds to a container."""

    env: list[str] = []
    device_nodes: list[_DeviceNode] = []
    mounts: list[_Mount] = []
    hooks: list[dict[str, Any]] = []
    additional_gids: list[int] = []


class _Device(msgspec.Struct, rename="camel"):
    """One GPU in a specification."""

    name: str | int
    container_edits: _Edits


class _Specification(msgspec.Struct, rename="camel"):
    """A CDI file."""

    kind: str
    devices: list[_Device]
    container_edits: _Edits | None = None


class _CatalogueEntry(NamedTuple):
    """One device of one specification, with the edits that all its devices have in common."""

    file: Path
    common: _Edits
    name: str
    edits: _Edits


class _Catalogue:
    """The devices of the files that CDI reads: `*.json` and `*.yaml`, and none in a folder."""

    def __init__(self) -> None:
        self._entries: list[_CatalogueEntry] = []
        self._files: list[Path] = []
        self._unreadable: list[str] = []
        for path in (path for place in _DIRECTORIES for path in sorted(place.glob("*"))):
            if path.suffix in (".json", ".yaml") and path.is_file():
                self._read(path)

    @property
    def is_empty(self) -> bool:
        return not self._files

    def entry_of(self, gpu: Gpu, driver: str | None) -> _CatalogueEntry:
        """Return a GPU's entry.

        Raises LaunchError unless it has one that is true of this machine.
        """
        for place in _DIRECTORIES:
            for name in (gpu.name, str(gpu.number), f"gpu{gpu.number}"):
                found = [e for e in self._entries if (e.file.parent, e.name) == (place, name)]
                if len(found) > 1:
                    raise LaunchError(
                        f"The agent's CDI specifications {found[0].file} and {found[1].file} both "
                        f"have the device {name}; on the agent, remove one",
                        machine_fault=True,
                    )
                if found and (mismatch := next(_mismatches(found[0], gpu, driver), None)):
                    raise _stale_error(found[0].file, mismatch)
                if found:
                    return found[0]
        if self._files:
            raise _stale_error(self._files[0], f"it lacks GPU {gpu.number} ({gpu.name})")
        cause = f" ({self._unreadable[0]})" if self._unreadable else ""
        raise LaunchError(
            f"The agent has no CDI specification of its GPUs, which an image needs{cause}; "
            + _remedy(_USUAL_FILE),
            machine_fault=True,
        )

    def _read(self, path: Path) -> None:
        decode = msgspec.json.decode if path.suffix == ".json" else msgspec.yaml.decode
        try:
            specification = decode(path.read_bytes(), type=_Specification)
        except (OSError, ValueError) as error:
            _log.warning("{} is not a CDI specification: {}", path, error)
            self._unreadable.append(f"{path} cannot be read as one")
            return
        if specification.kind == _KIND:
            common = specification.container_edits or _Edits()
            self._files.append(path)
            self._entries += (
                _CatalogueEntry(path, common, str(device.name), device.container_edits)
                for device in specification.devices
            )


def inject(launch: Launch, gpus: Sequence[Gpu], driver: str | None) -> None:
    """Add to a container with an image the devices, libraries and hooks that its GPUs need."""
    catalogue = _Catalogue()
    if catalogue.is_empty and not any(gpu.uuid for gpu in gpus):
        return
    entries = [catalogue.entry_of(gpu, driver) for gpu in gpus]
    # A specification that was made before these files lacks them.
    _apply(
        launch,
        _Edits(device_nodes=[_DeviceNode(path) for path in device_files.UVM if exists(path)]),
    )
    for edits in {entry.file: entry.common for entry in entries}.values():
        _apply(launch, edits)
    for entry in entries:
        _apply(launch, entry.edits)


def problem_with(gpus: Sequence[Gpu], driver: str | None) -> str | None:
    """Return what is wrong with the specification, if the machine has one."""
    catalogue = _Catalogue()
    if catalogue.is_empty:
        return None
    try:
        for gpu in gpus:
            catalogue.entry_of(gpu, driver)
    except LaunchError as error:
        return str(error)
    return None


def _mismatches(entry: _CatalogueEntry, gpu: Gpu, driver: str | None) -> Iterator[str]:
    """Yield a phrase for each way in which an entry differs from NVML's facts, or the disk's."""
    both = (entry.common, entry.edits)
    sources = [node.source for edits in both for node in edits.device_nodes]
    given = sorted(set(filter(device_files.is_gpu_file, sources)))
    if gpu.path and given != [gpu.path]:
        listed = ", ".join(given) or "no device file"
        yield f"it gives {listed} for GPU {gpu.number} ({gpu.name}), which is {gpu.path}"
    for source in (node.source for node in entry.edits.device_nodes):
        if (
            gpu.address
            and source.startswith("/dev/dri/")
            and _belongs_to_another_card(source, gpu.address)
        ):
            yield f"it gives {source} for GPU {gpu.number} ({gpu.name}), which is another card's"
    mounted = [mount.host_path for edits in both for mount in edits.mounts]
    for path in mounted:
        if driver and (match := _DRIVER_LIBRARY.search(path)) and match[1] != driver:
            yield f"it is for the driver {match[1]}, and the machine has {driver}"
    hooks = [str(hook.get("path")) for edits in both for hook in edits.hooks]
    for path in (*sources, *mounted, *hooks):
        if path not in (*device_files.UVM, device_files.MODESET) and not exists(path):
            yield f"it lists {path}, which does not exist"


def _belongs_to_another_card(path: str, address: tuple[int, int, int]) -> bool:
    try:
        rule = rule_for(path)
        device = os.readlink(f"/sys/dev/char/{rule.major}:{rule.minor}/device")
    except OSError:
        return False
    match = _PCI_ADDRESS.fullmatch(os.path.basename(device))
    return bool(match and tuple(int(part, 16) for part in match.groups()) != address)


def _stale_error(file: Path, mismatch: str) -> LaunchError:
    text = f"The agent's CDI specification {file} is stale: {mismatch}; {_remedy(file)}"
    return LaunchError(text, machine_fault=True)


def _remedy(file: Path) -> str:
    return f"on the agent, run: nvidia-ctk cdi generate --output={file}"


def _apply(launch: Launch, edits: _Edits) -> None:
    """Add a specification's variables, groups, devices, mounts and hooks to a launch."""
    runc = launch.require_runc()
    launch.environment |= dict(entry.partition("=")[::2] for entry in edits.env)
    runc.extra_groups += filter(None, edits.additional_gids)  # CDI never adds root's group.
    for node in edits.device_nodes:
        if exists(node.source):
            runc.device_nodes[node.path] = node.source
            launch.devices += (rule_for(node.source, node.permissions or "rwm"),)
        elif (
            node.source == device_files.UVM[0]
        ):  # CUDA does without the others that may be missing.
            raise LaunchError(
                f"The agent lacks {node.source}, and cannot make it; on the agent, run: "
                "nvidia-modprobe -u -c=0",
                machine_fault=True,
            )
    for mount in edits.mounts:
        runc.binds.append(Bind(mount.host_path, mount.container_path, "ro" in mount.options))
    for hook in edits.hooks:
        call = {name: value for name, value in hook.items() if name != "hookName"}
        runc.hooks.setdefault(hook["hookName"], []).append(call)
