"""The agent's flags."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from runrig._internal.agent.isolators.config import DiskConfig, IsolationConfig
from runrig._internal.flags import Parser, flag, parsers, required_flag
from runrig._internal.flags.discovery import MASTERS, SessionConfig
from runrig._internal.flags.resources import ATTRIBUTES, RESOURCES, ROLE
from runrig._internal.net.address import Address, ZooKeeperUrl, parse_masters
from runrig._internal.resources.text import DeclaredResources
from runrig._internal.server.security import AgentSecurity
from runrig.wire import mesos


def _parse_variables(text: str) -> dict[str, str]:
    document = parsers.json_document(text)
    try:
        variables = msgspec.json.decode(document, type=dict[str, str])
    except ValueError:
        raise ValueError('write a JSON object of strings, such as {"LANG": "C.UTF-8"}') from None
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r} is empty, has an '=', or has a NUL in it or in its value")
    return variables


@dataclass(frozen=True, kw_only=True)
class AgentConfig(DiskConfig, IsolationConfig, SessionConfig, AgentSecurity):
    """All of the agent's flags. Those of the isolators are in `isolators.config`."""

    master: str = required_flag(MASTERS, "The master to join, all masters, or their ZooKeeper.")
    port: int = flag(5051, parsers.PORT, "The port to listen on; 0 takes a free one.")
    resources: DeclaredResources = flag(
        DeclaredResources(),
        RESOURCES,
        "What tasks may use. Of cpus, mem, disk and ports, those left out are detected.",
    )
    attributes: tuple[mesos.Attribute, ...] = flag(
        (), ATTRIBUTES, "Facts about the machine, which offers carry."
    )
    default_role: str = flag("*", ROLE, "The role for which resources that name none are reserved.")
    reconfiguration_policy: str = flag(
        "additive",
        parsers.choice("equal", "additive", "any"),
        "What may differ from the last run: nothing; more resources and other attributes; or "
        "fewer resources too, by joining as a new agent.",
    )
    switch_user: bool = flag(
        True, parsers.BOOLEAN, "Run each task as its user; otherwise all as the agent's user."
    )
    executor_environment_variables: dict[str, str] | None = flag(
        None, Parser("JSON", _parse_variables, json.dumps), "Variables for every task and executor."
    )
    executor_registration_timeout: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How long an executor may go without a subscription."
    )
    executor_shutdown_grace_period: float = flag(
        5.0,
        parsers.DURATION,
        "How long an executor has to exit, by default, and any task has when the agent stops.",
    )
    max_completed_executors_per_framework: int = flag(
        150, parsers.integer(0, 2**31), "How many ended tasks and executors to list."
    )
    recover: str = flag(
        "reconnect",
        parsers.choice("reconnect", "cleanup"),
        "Take up the tasks that have outlived the last agent, or end them and exit.",
    )
    recovery_timeout: float = flag(
        900.0, parsers.DURATION, "How long checkpointed tasks run on without an agent."
    )
    executor_reregistration_timeout: float = flag(
        2.0,
        parsers.DURATION,
        "How long an executor has to subscribe after the agent's restart, beyond its back-off.",
    )
    strict: bool = flag(
        True, parsers.BOOLEAN, "Refuse to start if a task's record is damaged; otherwise end it."
    )
    systemd_enable_support: bool = flag(
        True, parsers.BOOLEAN, "In a systemd unit, warn if restarting it would kill the tasks."
    )
    health_check_command: str | None = flag(
        None, parsers.TEXT, "A shell command. While it fails, no new task starts on this agent."
    )
    health_check_interval: float = flag(
        15.0, parsers.POSITIVE_DURATION, "The time between two runs of the health check."
    )
    health_check_timeout: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How long the health check may take before it has failed."
    )
    runtime_dir: Path | None = flag(
        None, parsers.PATH, "For the supervisor's socket and journal. Default: WORK_DIR/meta"
    )

    @property
    def peers(self) -> tuple[Address, ...]:
        """The addresses that the agent dials: its masters, or their ZooKeeper servers."""
        masters = parse_masters(self.master)
        return masters.servers if isinstance(masters, ZooKeeperUrl) else masters

    def supervisor_directory(self, work_dir: Path) -> Path:
        """Return the usual directory of the supervisor's socket and journal.

        Several agents may share a --runtime_dir. `identity.supervisor_directory` settles a clash.
        """
        if self.runtime_dir is None:
            return work_dir / "meta" / "supervisor"
        return self.runtime_dir.resolve() / f"supervisor-{zlib.crc32(os.fsencode(work_dir)):08x}"
