"""Commands, and the containers that they run in."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire._schema import Default, Enum, OneOf, UInt32, UInt64, WireMessage
from runrig.wire.mesos._common import ContainerID, Credential, Labels, Parameter, Parameters, Secret

VariableType = Annotated[Literal["UNKNOWN", "VALUE", "SECRET"], Enum("Environment.Variable.Type")]
ImageType = Annotated[Literal["APPC", "DOCKER"], Enum("Image.Type", APPC=1)]
MountPropagationMode = Annotated[
    Literal["UNKNOWN", "HOST_TO_CONTAINER", "BIDIRECTIONAL"], Enum("MountPropagation.Mode")
]
VolumeMode = Annotated[Literal["RW", "RO"], Enum("Volume.Mode", RW=1)]
VolumeSourceType = Annotated[
    Literal["UNKNOWN", "DOCKER_VOLUME", "SANDBOX_PATH", "SECRET", "HOST_PATH", "CSI_VOLUME"],
    Enum("Volume.Source.Type"),
]
SandboxPathType = Annotated[
    Literal["UNKNOWN", "SELF", "PARENT"], Enum("Volume.Source.SandboxPath.Type")
]
CSIAccessMode = Annotated[
    Literal[
        "UNKNOWN",
        "SINGLE_NODE_WRITER",
        "SINGLE_NODE_READER_ONLY",
        "MULTI_NODE_READER_ONLY",
        "MULTI_NODE_SINGLE_WRITER",
        "MULTI_NODE_MULTI_WRITER",
    ],
    Enum("Volume.Source.CSIVolume.VolumeCapability.AccessMode.Mode"),
]
NetworkProtocol = Annotated[Literal["IPv4", "IPv6"], Enum("NetworkInfo.Protocol", IPv4=1)]
LinuxCapability = Annotated[
    Literal[
        "UNKNOWN",
        "CHOWN",
        "DAC_OVERRIDE",
        "DAC_READ_SEARCH",
        "FOWNER",
        "FSETID",
        "KILL",
        "SETGID",
        "SETUID",
        "SETPCAP",
        "LINUX_IMMUTABLE",
        "NET_BIND_SERVICE",
        "NET_BROADCAST",
        "NET_ADMIN",
        "NET_RAW",
        "IPC_LOCK",
        "IPC_OWNER",
        "SYS_MODULE",
        "SYS_RAWIO",
        "SYS_CHROOT",
        "SYS_PTRACE",
        "SYS_PACCT",
        "SYS_ADMIN",
        "SYS_BOOT",
        "SYS_NICE",
        "SYS_RESOURCE",
        "SYS_TIME",
        "SYS_TTY_CONFIG",
        "MKNOD",
        "LEASE",
        "AUDIT_WRITE",
        "AUDIT_CONTROL",
        "SETFCAP",
        "MAC_OVERRIDE",
        "MAC_ADMIN",
        "SYSLOG",
        "WAKE_ALARM",
        "BLOCK_SUSPEND",
        "AUDIT_READ",
        "PERFMON",
        "BPF",
        "CHECKPOINT_RESTORE",
    ],
    Enum("CapabilityInfo.Capability", CHOWN=1000),
]
IpcMode = Annotated[Literal["UNKNOWN", "PRIVATE", "SHARE_PARENT"], Enum("LinuxInfo.IpcMode")]
RLimitType = Annotated[
    Literal[
        "UNKNOWN",
        "RLMT_AS",
        "RLMT_CORE",
        "RLMT_CPU",
        "RLMT_DATA",
        "RLMT_FSIZE",
        "RLMT_LOCKS",
        "RLMT_MEMLOCK",
        "RLMT_MSGQUEUE",
        "RLMT_NICE",
        "RLMT_NOFILE",
        "RLMT_NPROC",
        "RLMT_RSS",
        "RLMT_RTPRIO",
        "RLMT_RTTIME",
        "RLMT_SIGPENDING",
        "RLMT_STACK",
    ],
    Enum("RLimitInfo.RLimit.Type"),
]
ContainerType = Annotated[Literal["DOCKER", "MESOS"], Enum("ContainerInfo.Type", DOCKER=1)]
DockerNetwork = Annotated[
    Literal["HOST", "BRIDGE", "NONE", "USER"], Enum("ContainerInfo.DockerInfo.Network", HOST=1)
]
BlkioOperation = Annotated[
    Literal["UNKNOWN", "TOTAL", "READ", "WRITE", "SYNC", "ASYNC", "DISCARD"],
    Enum("CgroupInfo.Blkio.Operation"),
]


class CommandInfo(WireMessage, frozen=True):
    class URI(WireMessage, frozen=True):
        value: Annotated[str, 1]
        executable: Annotated[bool | None, 2] = None
        extract: Annotated[bool | None, 3, Default(True)] = None
        cache: Annotated[bool | None, 4] = None
        output_file: Annotated[str | None, 5] = None

    uris: Annotated[tuple[CommandInfo.URI, ...], 1] = ()
    environment: Annotated[Environment | None, 2] = None
    shell: Annotated[bool | None, 6, Default(True)] = None
    value: Annotated[str | None, 3] = None
    arguments: Annotated[tuple[str, ...], 7] = ()
    user: Annotated[str | None, 5] = None
    working_directory: Annotated[str | None, 1000] = None


class Environment(WireMessage, frozen=True):
    class Variable(WireMessage, frozen=True):
        name: Annotated[str, 1]
        type: Annotated[VariableType | None, 3, Default("VALUE")] = None
        value: Annotated[str | None, 2] = None
        secret: Annotated[Secret | None, 4] = None
        sandbox_directory: Annotated[bool | None, 1000] = None

    variables: Annotated[tuple[Environment.Variable, ...], 1] = ()


class Image(WireMessage, frozen=True):
    class Appc(WireMessage, frozen=True):
        name: Annotated[str, 1]
        id: Annotated[str | None, 2] = None
        labels: Annotated[Labels | None, 3] = None

    class Docker(WireMessage, frozen=True):
        name: Annotated[str, 1]
        credential: Annotated[Credential | None, 2] = None
        config: Annotated[Secret | None, 3] = None

    type: Annotated[ImageType, 1]
    appc: Annotated[Image.Appc | None, 2] = None
    docker: Annotated[Image.Docker | None, 3] = None
    cached: Annotated[bool | None, 4, Default(True)] = None


class MountPropagation(WireMessage, frozen=True):
    mode: Annotated[MountPropagationMode | None, 1] = None


class Volume(WireMessage, frozen=True):
    class Source(WireMessage, frozen=True):
        class DockerVolume(WireMessage, frozen=True):
            name: Annotated[str, 2]
            driver: Annotated[str | None, 1] = None
            driver_options: Annotated[Parameters | None, 3] = None

        class HostPath(WireMessage, frozen=True):
            path: Annotated[str, 1]
            mount_propagation: Annotated[MountPropagation | None, 2] = None

        class SandboxPath(WireMessage, frozen=True):
            path: Annotated[str, 2]
            type: Annotated[SandboxPathType | None, 1] = None

        class CSIVolume(WireMessage, frozen=True):
            class VolumeCapability(WireMessage, frozen=True):
                class BlockVolume(WireMessage, frozen=True):
                    pass

                class MountVolume(WireMessage, frozen=True):
                    fs_type: Annotated[str | None, 1] = None
                    mount_flags: Annotated[tuple[str, ...], 2] = ()

                class AccessMode(WireMessage, frozen=True):
                    mode: Annotated[CSIAccessMode, 1]

                access_mode: Annotated[Volume.Source.CSIVolume.VolumeCapability.AccessMode, 3]
                block: Annotated[
                    Volume.Source.CSIVolume.VolumeCapability.BlockVolume | None,
                    1,
                    OneOf("access_type"),
                ] = None
                mount: Annotated[
                    Volume.Source.CSIVolume.VolumeCapability.MountVolume | None,
                    2,
                    OneOf("access_type"),
                ] = None

            class StaticProvisioning(WireMessage, frozen=True):
                volume_id: Annotated[str, 1]
                volume_capability: Annotated[Volume.Source.CSIVolume.VolumeCapability, 2]
                node_stage_secrets: Annotated[dict[str, Secret] | None, 3] = None
                node_publish_secrets: Annotated[dict[str, Secret] | None, 4] = None
                volume_context: Annotated[dict[str, str] | None, 5] = None

            plugin_name: Annotated[str, 1]
            static_provisioning: Annotated[Volume.Source.CSIVolume.StaticProvisioning | None, 2] = (
                None
            )

        type: Annotated[VolumeSourceType | None, 1] = None
        docker_volume: Annotated[Volume.Source.DockerVolume | None, 2] = None
        host_path: Annotated[Volume.Source.HostPath | None, 5] = None
        sandbox_path: Annotated[Volume.Source.SandboxPath | None, 3] = None
        secret: Annotated[Secret | None, 4] = None
        csi_volume: Annotated[Volume.Source.CSIVolume | None, 6] = None

    mode: Annotated[VolumeMode, 3]
    container_path: Annotated[str, 1]
    host_path: Annotated[str | None, 2] = None
    image: Annotated[Image | None, 4] = None
    source: Annotated[Volume.Source | None, 5] = None


class NetworkInfo(WireMessage, frozen=True):
    class IPAddress(WireMessage, frozen=True):
        protocol: Annotated[NetworkProtocol | None, 1, Default("IPv4")] = None
        ip_address: Annotated[str | None, 2] = None

    class PortMapping(WireMessage, frozen=True):
        host_port: Annotated[UInt32, 1]
        container_port: Annotated[UInt32, 2]
        protocol: Annotated[str | None, 3] = None

    ip_addresses: Annotated[tuple[NetworkInfo.IPAddress, ...], 5] = ()
    name: Annotated[str | None, 6] = None
    groups: Annotated[tuple[str, ...], 3] = ()
    labels: Annotated[Labels | None, 4] = None
    port_mappings: Annotated[tuple[NetworkInfo.PortMapping, ...], 7] = ()


class CapabilityInfo(WireMessage, frozen=True):
    capabilities: Annotated[tuple[LinuxCapability, ...], 1] = ()


class SeccompInfo(WireMessage, frozen=True):
    profile_name: Annotated[str | None, 1] = None
    unconfined: Annotated[bool | None, 2] = None


class LinuxInfo(WireMessage, frozen=True):
    capability_info: Annotated[CapabilityInfo | None, 1] = None
    bounding_capabilities: Annotated[CapabilityInfo | None, 2] = None
    effective_capabilities: Annotated[CapabilityInfo | None, 3] = None
    share_pid_namespace: Annotated[bool | None, 4] = None
    seccomp: Annotated[SeccompInfo | None, 5] = None
    ipc_mode: Annotated[IpcMode | None, 6] = None
    shm_size: Annotated[UInt32 | None, 7] = None
    share_cgroups: Annotated[bool | None, 8, Default(True)] = None


class RLimitInfo(WireMessage, frozen=True):
    class RLimit(WireMessage, frozen=True):
        type: Annotated[RLimitType | None, 1] = None
        hard: Annotated[UInt64 | None, 2] = None
        soft: Annotated[UInt64 | None, 3] = None

    rlimits: Annotated[tuple[RLimitInfo.RLimit, ...], 1] = ()


class TTYInfo(WireMessage, frozen=True):
    class WindowSize(WireMessage, frozen=True):
        rows: Annotated[UInt32, 1]
        columns: Annotated[UInt32, 2]

    window_size: Annotated[TTYInfo.WindowSize | None, 1] = None


class ContainerInfo(WireMessage, frozen=True):
    class DockerInfo(WireMessage, frozen=True):
        class PortMapping(WireMessage, frozen=True):
            host_port: Annotated[UInt32, 1]
            container_port: Annotated[UInt32, 2]
            protocol: Annotated[str | None, 3] = None

        image: Annotated[str, 1]
        network: Annotated[DockerNetwork | None, 2, Default("HOST")] = None
        port_mappings: Annotated[tuple[ContainerInfo.DockerInfo.PortMapping, ...], 3] = ()
        privileged: Annotated[bool | None, 4, Default(False)] = None
        parameters: Annotated[tuple[Parameter, ...], 5] = ()
        force_pull_image: Annotated[bool | None, 6] = None
        volume_driver: Annotated[str | None, 7] = None

    class MesosInfo(WireMessage, frozen=True):
        image: Annotated[Image | None, 1] = None

    type: Annotated[ContainerType, 1]
    volumes: Annotated[tuple[Volume, ...], 2] = ()
    hostname: Annotated[str | None, 4] = None
    docker: Annotated[ContainerInfo.DockerInfo | None, 3] = None
    mesos: Annotated[ContainerInfo.MesosInfo | None, 5] = None
    network_infos: Annotated[tuple[NetworkInfo, ...], 7] = ()
    linux_info: Annotated[LinuxInfo | None, 8] = None
    rlimit_info: Annotated[RLimitInfo | None, 9] = None
    tty_info: Annotated[TTYInfo | None, 10] = None


class ContainerStatus(WireMessage, frozen=True):
    container_id: Annotated[ContainerID | None, 4] = None
    network_infos: Annotated[tuple[NetworkInfo, ...], 1] = ()
    cgroup_info: Annotated[CgroupInfo | None, 2] = None
    executor_pid: Annotated[UInt32 | None, 3] = None


class CgroupInfo(WireMessage, frozen=True):
    class Blkio(WireMessage, frozen=True):
        class Value(WireMessage, frozen=True):
            op: Annotated[BlkioOperation | None, 1] = None
            value: Annotated[UInt64 | None, 2] = None

        class CFQ(WireMessage, frozen=True):
            class Statistics(WireMessage, frozen=True):
                device: Annotated[Device.Number | None, 1] = None
                sectors: Annotated[UInt64 | None, 2] = None
                time: Annotated[UInt64 | None, 3] = None
                io_serviced: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 4] = ()
                io_service_bytes: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 5] = ()
                io_service_time: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 6] = ()
                io_wait_time: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 7] = ()
                io_merged: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 8] = ()
                io_queued: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 9] = ()

        class Throttling(WireMessage, frozen=True):
            class Statistics(WireMessage, frozen=True):
                device: Annotated[Device.Number | None, 1] = None
                io_serviced: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 2] = ()
                io_service_bytes: Annotated[tuple[CgroupInfo.Blkio.Value, ...], 3] = ()

        class Statistics(WireMessage, frozen=True):
            cfq: Annotated[tuple[CgroupInfo.Blkio.CFQ.Statistics, ...], 1] = ()
            cfq_recursive: Annotated[tuple[CgroupInfo.Blkio.CFQ.Statistics, ...], 2] = ()
            throttling: Annotated[tuple[CgroupInfo.Blkio.Throttling.Statistics, ...], 3] = ()

    class NetCls(WireMessage, frozen=True):
        classid: Annotated[UInt32 | None, 1] = None

    net_cls: Annotated[CgroupInfo.NetCls | None, 1] = None


class Device(WireMessage, frozen=True):
    class Number(WireMessage, frozen=True):
        major_number: Annotated[UInt64, 1]
        minor_number: Annotated[UInt64, 2]

    path: Annotated[str | None, 1] = None
    number: Annotated[Device.Number | None, 2] = None


class DeviceAccess(WireMessage, frozen=True):
    class Access(WireMessage, frozen=True):
        read: Annotated[bool | None, 1] = None
        write: Annotated[bool | None, 2] = None
        mknod: Annotated[bool | None, 3] = None

    device: Annotated[Device, 1]
    access: Annotated[DeviceAccess.Access, 2]


class DeviceWhitelist(WireMessage, frozen=True):
    allowed_devices: Annotated[tuple[DeviceAccess, ...], 1] = ()
