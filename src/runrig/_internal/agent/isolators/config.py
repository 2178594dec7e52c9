"""The agent's flags for isolation, containers, the fetcher, sandboxes and volumes."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from runrig._internal.agent.isolators.features import parse_isolation
from runrig._internal.base.text_files import USER_ENCODING, read_value
from runrig._internal.flags import Parser, flag, parsers
from runrig.wire import mesos

_Struct = TypeVar("_Struct")


class ImageGc(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--image_gc_config`."""

    image_disk_headroom: float = 0.1
    image_disk_watch_interval: mesos.DurationInfo = mesos.DurationInfo(300 * 10**9)
    excluded_images: tuple[mesos.Image, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.image_disk_headroom <= 1:
            raise ValueError("image_disk_headroom must be from 0 to 1")
        if self.image_disk_watch_interval.nanoseconds <= 0:
            raise ValueError("image_disk_watch_interval must be above zero")


class Dns(msgspec.Struct, frozen=True):
    """The contents of a resolv.conf."""

    nameservers: tuple[str, ...] = ()
    domain: str | None = None
    search: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


class NetworkDns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The name servers of one network, or of all that have this mode."""

    network_mode: Literal["CNI", "BRIDGE", "USER"]
    dns: Dns
    network_name: str | None = None


class DefaultDns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--default_container_dns`, by type of container."""

    mesos: tuple[NetworkDns, ...] = ()
    docker: tuple[NetworkDns, ...] = ()


class _Login(msgspec.Struct):
    """The credentials for one registry."""

    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(msgspec.Struct, rename="camel"):
    """The parts of Docker's config.json that concern logins."""

    auths: dict[str, _Login] | None = None
    creds_store: str = ""
    cred_helpers: dict[str, str] = {}


def registry_logins(document: bytes) -> bytes:
    """Convert Docker's config.json, or the older .dockercfg, for skopeo. Raises ValueError."""
    try:
        text = document.decode(USER_ENCODING)
        config = msgspec.json.decode(text, type=_DockerConfig)
        logins = config.auths or {}
        if config == _DockerConfig():
            logins = msgspec.json.decode(text, type=dict[str, _Login])
    except ValueError:  # Its text could quote a password.
        raise ValueError('write JSON such as {"auths": {"HOST": {"auth": "BASE64"}}}') from None
    for login in logins.values():
        if login.username and not login.auth:
            login.auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    has_logins = any(login.auth or login.identitytoken for login in logins.values())
    if (config.creds_store or config.cred_helpers) and not has_logins:
        raise ValueError('credential helpers are not supported; give the logins under "auths"')
    return msgspec.json.encode({"auths": logins})


def _docker_config(text: str) -> bytes:
    """Parse `--docker_config`, which as in Mesos is a path or the JSON itself."""
    is_json = "{" in text
    return registry_logins((text if is_json else read_value(parsers.PATH.parse(text))).encode())


def _json(struct: type[_Struct]) -> Parser[_Struct]:
    return Parser(
        "JSON",
        lambda text: msgspec.json.decode(parsers.json_document(text), type=struct, strict=False),
        lambda value: msgspec.json.encode(value).decode(),
    )


def _names(*known: str) -> Parser[frozenset[str]]:
    def parse(text: str) -> frozenset[str]:
        names = frozenset(parsers.split_list(text.lower()))
        if unknown := names - set(known):
            raise ValueError(f"{min(unknown)!r} is not supported; write {' or '.join(known)}")
        return names

    return Parser("NAME,...", parse, parsers.NAMES.show)


def _gpu_indexes(text: str) -> tuple[int, ...]:
    indexes = tuple(map(parsers.integer(0, 1023).parse, parsers.split_list(text)))
    if len(set(indexes)) < len(indexes):
        raise ValueError("name each GPU once")
    return indexes


def _registry(text: str) -> str:
    if "://" in text and not text.startswith(("http://", "https://")):
        raise ValueError("only http://, https:// and a directory of archives are supported")
    if "@" in text:
        raise ValueError("give the password in --docker_config")
    return parsers.TEXT.parse(text)


def _absolute_path(text: str) -> str:
    if not text.startswith("/") or os.path.normpath(text) == "/":
        raise ValueError("write an absolute path other than /")
    return os.path.normpath(parsers.TEXT.parse(text))


_DIRECTORIES = Parser(
    "PATH:...",
    lambda text: tuple(map(parsers.PATH.parse, parsers.split_list(text, ":"))),
    lambda paths: ":".join(map(str, paths)),
)
_CAPABILITIES = parsers.json_message(mesos.CapabilityInfo)


@dataclass(frozen=True, kw_only=True)
class IsolationConfig:
    """The flags for cgroups, images, GPUs, networks and privileges."""

    isolation: frozenset[str] | None = flag(
        None,
        Parser("NAME,...", parse_isolation, parsers.NAMES.show),
        "The isolators to use. By default, the best that the agent is allowed.",
    )
    launcher: str | None = flag(
        None,
        parsers.choice("linux", "posix"),
        "Whether every container has a cgroup, which no process escapes, or none has.",
    )
    containerizers: frozenset[str] = flag(
        frozenset({"docker", "mesos"}),
        _names("docker", "mesos"),
        "Without docker, containers of the type DOCKER are refused.",
    )
    default_container_info: mesos.ContainerInfo | None = flag(
        None,
        parsers.json_message(mesos.ContainerInfo),
        "The ContainerInfo of each task and executor that has none.",
    )

    cgroups_hierarchy: Path = flag(
        Path("/sys/fs/cgroup"), parsers.PATH, "Where the cgroup file systems are mounted."
    )
    cgroups_parent: str | None = flag(
        None,
        parsers.TEXT,
        "The cgroup, as in /proc/PID/cgroup, to keep containers in. Default: the agent's own.",
    )
    cgroups_root: str = flag(
        "runrig", parsers.TEXT, "How the name begins of the cgroup that holds the containers'."
    )
    cgroups_enable_cfs: bool = flag(
        False, parsers.BOOLEAN, "Cap a task that has no limit for cpus at what it asked for."
    )
    cgroups_limit_swap: bool = flag(
        False, parsers.BOOLEAN, "Keep every task, and not only a job's, from swapping past its mem."
    )
    cgroups_pids_limit: int | None = flag(
        None,
        parsers.integer(16, 2**22),
        "The most processes and threads of one container. By default, a quarter of the machine's.",
    )
    allowed_devices: mesos.DeviceWhitelist | None = flag(
        None,
        parsers.json_message(mesos.DeviceWhitelist),
        "Devices that containers may use beside the usual ones.",
    )
    nvidia_gpu_devices: tuple[int, ...] | None = flag(
        None,
        Parser("N,...", _gpu_indexes, lambda indexes: ",".join(map(str, indexes))),
        "The GPUs that tasks may use, as nvidia-smi numbers them.",
    )

    image_providers: frozenset[str] | None = flag(
        None, _names("docker", "appc"), "With docker, MESOS containers may have Docker images."
    )
    image_gc_config: ImageGc = flag(
        ImageGc(), _json(ImageGc), "When images that no container uses are removed."
    )
    docker_registry: str = flag(
        "https://registry-1.docker.io",
        Parser("URL|PATH", _registry),
        "The registry of images that name none, or a directory of archives from `docker save`.",
    )
    docker_config: bytes | None = flag(
        None,
        Parser("FILE", _docker_config, lambda _: "(hidden)", secret_file=True),
        "Logins to registries, in the form of Docker's config.json.",
    )
    docker_store_dir: Path | None = flag(
        None, parsers.PATH, "Where images are kept, if not in the work directory."
    )
    docker_ignore_runtime: bool = flag(
        False, parsers.BOOLEAN, "Take only the files of a MESOS container's image."
    )
    docker_volume_chown: bool = flag(
        False, parsers.BOOLEAN, "Give a Docker volume's top directory to the task's user."
    )
    sandbox_directory: str = flag(
        "/mnt/mesos/sandbox",
        Parser("PATH", _absolute_path),
        "Where the sandbox is inside an image.",
    )
    host_path_volume_force_creation: tuple[Path, ...] = flag(
        (), _DIRECTORIES, "Directories in which a volume's missing host path is created."
    )

    effective_capabilities: mesos.CapabilityInfo | None = flag(
        None, _CAPABILITIES, "The capabilities of each container that names none."
    )
    bounding_capabilities: mesos.CapabilityInfo | None = flag(
        None, _CAPABILITIES, "The only capabilities that a container may have."
    )
    seccomp_config_dir: Path | None = flag(
        None, parsers.PATH, "The directory of seccomp profiles, in Docker's format."
    )
    seccomp_profile_name: str | None = flag(
        None, parsers.TEXT, "The seccomp profile of each container that names none."
    )
    disallow_sharing_agent_pid_namespace: bool = flag(
        False, parsers.BOOLEAN, "Refuse a container that asks to see the machine's processes."
    )
    disallow_sharing_agent_ipc_namespace: bool = flag(
        False, parsers.BOOLEAN, "Refuse a container that asks for the machine's IPC and /dev/shm."
    )
    default_container_shm_size: int | None = flag(
        None, parsers.BYTES, "The size of a container's own /dev/shm, if it names none."
    )

    network_cni_config_dir: Path | None = flag(
        None, parsers.PATH, "The directory with a file for each CNI network."
    )
    network_cni_plugins_dir: tuple[Path, ...] = flag(
        (Path("/opt/cni/bin"), Path("/usr/lib/cni"), Path("/usr/libexec/cni")),
        _DIRECTORIES,
        "Where the CNI plugins are.",
    )
    default_container_dns: DefaultDns = flag(
        DefaultDns(), _json(DefaultDns), "Name servers for networks whose plugins name none."
    )


# Mesos's default for these is the empty string.
_DIRECTORY = Parser("PATH", lambda text: text and os.fspath(parsers.PATH.parse(text)))
_FRACTION = parsers.number(0, 1)


@dataclass(frozen=True, kw_only=True)
class DiskConfig:
    """The flags for the fetcher, and for the disk that sandboxes, logs and volumes take."""

    fetcher_cache_dir: Path | None = flag(
        None, parsers.PATH, "Where the fetcher keeps its cache; by default in --work_dir."
    )
    fetcher_cache_size: int = flag(
        2 * 2**30, parsers.BYTES, "The most that the fetcher's cache holds; 0B turns it off."
    )
    fetcher_stall_timeout: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How long a download may bring nothing before it fails."
    )
    frameworks_home: str = flag("", _DIRECTORY, "Where URIs that are relative paths begin.")
    hadoop_home: str = flag(
        "", _DIRECTORY, "Where bin/hadoop is, if not in HADOOP_HOME or as hadoop on the PATH."
    )
    gc_delay: float = flag(
        7 * 86400.0,
        parsers.DURATION,
        "The longest that an ended task's sandbox is kept. Of a job's, only the scratch goes.",
    )
    gc_disk_headroom: float = flag(
        0.1,
        _FRACTION,
        "The part of the disk to keep free, by removing sandboxes and jobs' scratch sooner.",
    )
    gc_non_executor_container_sandboxes: bool = flag(
        False, parsers.BOOLEAN, "Remove nested containers' sandboxes while their parent runs, too."
    )
    disk_watch_interval: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How often to see how full the work directory's disk is."
    )
    container_disk_watch_interval: float = flag(
        15.0, parsers.POSITIVE_DURATION, "How often to measure each running sandbox and volume."
    )
    enforce_container_disk_quota: bool = flag(
        False, parsers.BOOLEAN, "Kill a task whose sandbox or volume holds more than its disk."
    )
    max_log_size: int | None = flag(
        None,
        parsers.BYTES,
        "How much of the end of each stdout and stderr of a service or a framework's task is "
        "kept; 0B keeps all. By default 256MB, or a twentieth of the work directory's disk if "
        "that is less.",
    )
    enforce_volume_size: bool = flag(
        False, parsers.BOOLEAN, "Give each new persistent volume a file system of its own size."
    )
