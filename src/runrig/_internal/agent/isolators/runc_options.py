"""What sets a container apart from a plain process. Isolators add to it, and runc applies it."""

from dataclasses import dataclass, field
from typing import Any

from runrig._internal.agent.host.users import Account
from runrig._internal.supervisor.messages import Bind


@dataclass(slots=True, kw_only=True)
class RuncOptions:
    """A container's image, mounts, namespaces and privileges. A launch with none skips runc."""

    layers: tuple[str, ...] = ()  # Its image's directories, topmost first; none for the host's.
    read_only_root: bool = False
    binds: list[Bind] = field(default_factory=list)
    working_directory: str | None = None
    user: Account | None = None  # The image's, in place of root.
    owns_directory: bool = False  # Its user is given the working directory, if that is the image's.
    user_tables: dict[str, bytes] = field(default_factory=dict)  # To replace the image's, in /etc.
    extra_groups: list[int] = field(default_factory=list)

    # By kind, the one to join, or None for a new one.
    namespaces: dict[str, str | None] = field(default_factory=dict)
    needs_init: bool = False  # Its command is not to be process 1 of its new pid namespace.
    shm_bytes: int | None = None  # The size of a /dev/shm of its own.
    hostname: str | None = None
    extra_hosts: list[tuple[str, str]] = field(default_factory=list)  # Addresses with their names.
    dns: dict[str, list[str]] = field(default_factory=dict)  # Lines of resolv.conf, by keyword.
    max_processes: int | None = None
    sysctls: dict[str, str] = field(default_factory=dict)

    privileged: bool = False
    capabilities: frozenset[str] | None = None  # What it starts with, if not its user's usual ones.
    bounding_capabilities: frozenset[str] | None = None
    unconfined: bool = False
    seccomp: dict[str, Any] | None = None
    device_nodes: dict[str, str] = field(default_factory=dict)  # The host's, by their path inside.
    hooks: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
