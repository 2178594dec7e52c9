"""Gives a container a network namespace, joins it to CNI networks, and writes its files in /etc.

The namespace is pinned in the container's workspace, beside a record of each call to a plugin. The
record is written before the calls, so a restarted agent can undo whatever they did. A nested
container that names no network shares that of its nearest ancestor with a record.
"""

import asyncio
import fcntl
import hashlib
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runrig._internal.agent.host.namespaces import in_network, pin_namespace
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.agent.isolators.network import cni, etc_files
from runrig._internal.agent.isolators.workspaces import Workspaces, write_atomically
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.supervisor.linux import kernel
from runrig._internal.supervisor.messages import Bind
from runrig.wire import codec, mesos

_RECORD = "networks"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_COUNTERS = {  # By their columns in /proc/net/dev.
    f"net_{way}_{name}": first + column
    for way, first in (("rx", 0), ("tx", 8))
    for column, name in enumerate(("bytes", "packets", "errors", "dropped"))
}
_log = Logger(__name__)


class _Attachment(msgspec.Struct):
    """The stored record of a container's link to one network."""

    info: mesos.NetworkInfo
    variables: dict[str, str]
    requests: list[cni.Document]
    result: cni.Document = {}


class NetworkIsolator(Isolator):
    """Sets up and tears down containers' networks, and reports their traffic."""

    def __init__(self, config: IsolationConfig, features: Features, workspaces: Workspaces) -> None:
        self._config = config
        self._features = features
        self._workspaces = workspaces

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        for workspace in self._workspaces.abandoned(running):
            if (workspace / _RECORD).exists():
                await self._detach(workspace / _RECORD)
        for launch in running.values():
            if record := self._nearest_record(launch):
                _set_addresses(launch, record)

    def prepare(self, launch: Launch) -> Waiting:
        if (wanted := _requested_networks(launch)) is not None:
            self._features.require(launch, "network/cni", "a container a network of its own")
            return self._provide(
                launch, [self._attachment(launch, *one) for one in enumerate(wanted)]
            )
        if launch.parent and (record := self._nearest_record(launch)):
            _set_addresses(launch, record)
            self._enter(launch, record.parent)
        elif _hostname(launch) or launch.has_image:
            self._write_etc_files(launch, None)
            self._enter(launch, self._workspaces.of(launch))
        return None

    def usage(self, launch: Launch) -> dict[str, Any]:
        record = self._workspaces.find(launch, _RECORD)
        return _traffic(record.with_name("net")) if record else {}

    def destroy(self, launch: Launch) -> Waiting:
        record = self._workspaces.find(launch, _RECORD)
        return self._detach(record) if record else None

    def _nearest_record(self, launch: Launch | None) -> Path | None:
        while launch and not (record := self._workspaces.find(launch, _RECORD)):
            launch = launch.parent
        return record if launch else None

    def _attachment(self, launch: Launch, index: int, info: mesos.NetworkInfo) -> _Attachment:
        """Return the calls that will join a container to a network, as its interface `index`."""
        _check_ports(launch, info)
        network = cni.find_network(self._config.network_cni_config_dir, info.name or "")
        if network is None and not (launch.docker and info.name == _BRIDGE):
            raise LaunchError(f"The agent's --network_cni_config_dir has no network {info.name!r}")
        workspace, capabilities = self._workspaces.of(launch), _cni_capabilities(info)
        variables = {
            "CNI_CONTAINERID": hashlib.sha256(os.fsencode(workspace)).hexdigest()[:32],
            "CNI_NETNS": str(workspace / "net"),
            "CNI_IFNAME": f"eth{index}",
        }
        if fixed := [one.ip_address for one in info.ip_addresses if one.ip_address]:
            variables["CNI_ARGS"] = f"IgnoreUnknown=1;IP={fixed[0]}"
        plain_info = msgspec.json.decode(codec.encode(info))
        requests = cni.requests(network or cni.DOCKER_BRIDGE, plain_info, capabilities)
        return _Attachment(info, variables, requests)

    async def _provide(self, launch: Launch, attachments: list[_Attachment]) -> None:
        workspace = self._workspaces.of(launch)
        pin_namespace(workspace / "net", kernel.NEW_NETWORK, _bring_up_loopback)
        write_atomically(workspace / _RECORD, msgspec.json.encode(attachments))
        for attachment in attachments:
            for request in attachment.requests:
                attachment.result = await self._call("ADD", attachment, request)
        write_atomically(workspace / _RECORD, msgspec.json.encode(attachments))
        _set_addresses(launch, workspace / _RECORD)
        self._write_etc_files(launch, attachments)
        self._enter(launch, workspace)

    async def _detach(self, record: Path) -> None:
        for attachment in reversed(_read(record)):
            if not os.path.ismount(attachment.variables["CNI_NETNS"]):  # After a reboot.
                attachment.variables["CNI_NETNS"] = ""
            for request in reversed(attachment.requests):
                try:
                    await self._call("DEL", attachment, request)
                except LaunchError as error:
                    _log.error(
                        "Cannot disconnect container {container_id}: {}",
                        error,
                        container_id=record.parent.name,
                    )

    async def _call(
        self, verb: str, attachment: _Attachment, request: cni.Document
    ) -> cni.Document:
        earlier = {"prevResult": attachment.result} if attachment.result else {}
        variables = attachment.variables | {"CNI_COMMAND": verb}
        plugins = self._config.network_cni_plugins_dir
        call = asyncio.ensure_future(cni.call(request | earlier, variables, plugins))
        try:
            return await asyncio.shield(call)
        finally:  # One that is killed halfway may leave what DEL does not remove.
            await asyncio.gather(call, return_exceptions=True)

    def _write_etc_files(self, launch: Launch, attachments: list[_Attachment] | None) -> None:
        """Write hostname, hosts and resolv.conf. With no list of attachments it is on the host."""
        own, runc = attachments is not None, launch.require_runc()
        hostname = _hostname(launch) or (launch.id[-12:] if own else socket.gethostname())
        addresses = [a for one in attachments or () for a in cni.addresses(one.result)]
        entries = [(address, hostname) for address in addresses]
        if not entries and hostname != socket.gethostname():
            entries = [("127.0.1.1", hostname)]
        resolver = self._resolver(launch, attachments or []) or etc_files.machines_resolver(own)
        texts = {
            "hostname": f"{hostname}\n",
            "hosts": etc_files.hosts([*entries, *runc.extra_hosts], with_host_entries=not own),
            "resolv.conf": etc_files.resolv_conf(resolver | runc.dns),
        }
        for name, text in texts.items():
            (path := self._workspaces.of(launch) / name).write_text(text)
            path.chmod(0o644)

    def _resolver(
        self, launch: Launch, attachments: list[_Attachment]
    ) -> etc_files.Resolver | None:
        """Return the first name servers that a plugin, or else `--default_container_dns`, gives."""
        defaults = self._config.default_container_dns
        entries = defaults.docker if launch.docker else defaults.mesos
        mode = launch.docker.network if launch.docker else "CNI"
        choices = [one.result.get("dns", {}) for one in attachments] + [
            msgspec.json.decode(msgspec.json.encode(entry.dns))
            for one in attachments
            for name in (one.info.name, None)
            for entry in entries
            if (entry.network_mode, entry.network_name) == (mode, name)
        ]
        return next((etc_files.resolver_of(dns) for dns in choices if dns.get("nameservers")), None)

    def _enter(self, launch: Launch, etc_directory: Path) -> None:
        """Have runc join the container's network, and mount the files in `etc_directory`."""
        runc = launch.require_runc()
        runc.hostname = _hostname(launch) or read_kernel_text(etc_directory / "hostname").strip()
        runc.namespaces["uts"] = None
        if launch.network_namespace:
            runc.namespaces["network"] = launch.network_namespace
        addresses = [address for info in launch.networks for address in info.ip_addresses]
        if addresses and addresses[0].ip_address:
            launch.environment["LIBPROCESS_IP"] = "0.0.0.0"
            launch.environment["MESOS_CONTAINER_IP"] = addresses[0].ip_address
        files = [name for name in etc_files.FILES if runc.layers or os.path.exists(f"/etc/{name}")]
        runc.binds[:0] = [Bind(f"{etc_directory}/{name}", f"/etc/{name}") for name in files]


def _traffic(namespace: Path) -> dict[str, Any]:
    try:
        table = in_network(str(namespace), lambda: read_kernel_text("/proc/thread-self/net/dev"))
    except OSError:
        return {}
    interfaces = [line.split(":") for line in table.splitlines()[2:]]
    rows = [counts.split() for name, counts in interfaces if name.strip() != "lo"]
    return {name: sum(int(row[column]) for row in rows) for name, column in _COUNTERS.items()}


def _hostname(launch: Launch) -> str | None:
    by_parameter = launch.runc and launch.runc.hostname
    return by_parameter or (launch.container.hostname if launch.container else None)


def _bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _UP))


def _read(record: Path) -> list[_Attachment]:
    return msgspec.json.decode(record.read_bytes() or b"[]", type=list[_Attachment])


def _set_addresses(launch: Launch, record: Path) -> None:
    launch.network_namespace = str(record.with_name("net"))
    launch.networks = tuple(
        replace(one.info, ip_addresses=tuple(map(_address, cni.addresses(one.result))))
        for one in _read(record)
    )


def _address(text: str) -> mesos.NetworkInfo.IPAddress:
    return mesos.NetworkInfo.IPAddress("IPv6" if ":" in text else "IPv4", text)


_BRIDGE = "bridge"


def _requested_networks(launch: Launch) -> list[mesos.NetworkInfo] | None:
    """Return the networks that a container asks for, or None for its parent's or the agent's.

    With an empty list it has only a loopback.
    """
    named = (
        [info for info in launch.container.network_infos if info.name] if launch.container else []
    )
    if not (docker := launch.docker):
        return named or None
    if docker.network in (None, "HOST", "NONE"):
        return [] if docker.network == "NONE" else None
    info = named[0] if docker.network == "USER" else mesos.NetworkInfo(name=_BRIDGE)
    mappings = tuple(
        mesos.NetworkInfo.PortMapping(one.host_port, one.container_port, one.protocol)
        for one in docker.port_mappings
    )
    return [replace(info, port_mappings=(*info.port_mappings, *mappings))]


def _check_ports(launch: Launch, info: mesos.NetworkInfo) -> None:
    """Refuse a task that maps a port that it lacks. An executor may, for tasks yet to come."""
    if launch.kind != "task":
        return
    spans = [
        span
        for kind, amount in launch.resources.items()
        if kind.name == "ports"
        for span in getattr(amount, "spans", ())
    ]
    for mapping in info.port_mappings:
        if not any(begin <= mapping.host_port <= end for begin, end in spans):
            raise LaunchError(f"The host_port {mapping.host_port} is not among the task's ports")


def _cni_capabilities(info: mesos.NetworkInfo) -> dict[str, object]:
    """Return a network's fixed addresses and port mappings, as CNI's conventions name them."""
    return {
        "ips": [address.ip_address for address in info.ip_addresses if address.ip_address],
        "portMappings": [
            {
                "hostPort": mapping.host_port,
                "containerPort": mapping.container_port,
                "protocol": (mapping.protocol or "tcp").lower(),
            }
            for mapping in info.port_mappings
        ],
    }
