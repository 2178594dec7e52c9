"""The master's flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from runrig._internal.base.errors import StartupError
from runrig._internal.flags import flag
from runrig._internal.flags.discovery import ZOOKEEPER, SessionConfig
from runrig._internal.flags.parsers import (
    BOOLEAN,
    DURATION_OR_ZERO,
    NAMES,
    PATH,
    PORT,
    POSITIVE_DURATION,
    TEXT,
    Parser,
    choice,
    integer,
    number,
)
from runrig._internal.flags.resources import QUANTITY_OPTIONS, ROLES, WEIGHTS
from runrig._internal.master.core.settings import MasterSettings, Rate
from runrig._internal.master.notification_flags import NotificationConfig
from runrig._internal.master.preemption_flags import PreemptionConfig
from runrig._internal.net.address import ZooKeeperUrl
from runrig._internal.resources import Quantities
from runrig._internal.scheduling.usage.meter import DEFAULT_HALF_LIFE
from runrig._internal.server.security import MasterSecurity

_NOWHERE = Path(os.devnull)


def _rate(text: str) -> Rate:
    events, slash, period = text.partition("/")
    if not slash:
        raise ValueError("write a count and a time, such as 1/10mins")
    return Rate(integer(1).parse(events.strip()), POSITIVE_DURATION.parse(period.strip()))


def _show_rate(rate: Rate) -> str:
    return f"{rate.events}/{POSITIVE_DURATION.show(rate.seconds)}"


def _percentage(text: str) -> float:
    if not text.endswith("%"):
        raise ValueError("write a percentage, such as 20%")
    return number(0, 100).parse(text[:-1]) / 100


@dataclass(frozen=True, kw_only=True)
class ElectionConfig(SessionConfig):
    """The flags of a master that has standbys."""

    zk: ZooKeeperUrl | None = flag(
        None, ZOOKEEPER, "Elect the leader there, and keep the registry and the job queue there."
    )


@dataclass(frozen=True, kw_only=True)
class MasterConfig(MasterSecurity, ElectionConfig, PreemptionConfig, NotificationConfig):
    """Every flag of `runrig master`."""

    work_dir: Path = flag(
        _NOWHERE,
        PATH,
        "For the registry, uploads and history. Required, unless --registry=in_memory.",
    )
    queue_in_process: bool = False  # Not a flag: `run --local` saves an interpreter's start.
    port: int = flag(5050, PORT, "The port to listen on; 0 takes a free one.")
    cluster: str | None = flag(None, TEXT, "The cluster's name, for people.")
    registry: str = flag(
        "replicated_log",
        choice("replicated_log", "in_memory"),
        "Keep the registry on disk (in SQLite), or forget it on exit.",
    )
    registry_max_agent_count: int = flag(
        102400, integer(), "How many unreachable or gone agents to remember."
    )
    registry_max_agent_age: float = flag(
        14 * 86400.0, POSITIVE_DURATION, "How long to remember an unreachable or gone agent."
    )
    registry_gc_interval: float = flag(
        900.0, POSITIVE_DURATION, "How often to forget the agents that are past that age."
    )

    allocation_interval: float = flag(
        1.0, POSITIVE_DURATION, "How often an agent's free resources may go to an idle framework."
    )
    offer_timeout: float | None = flag(
        None, POSITIVE_DURATION, "Rescind any offer that is unanswered for this long."
    )
    offer_hold: float = flag(
        30.0,
        POSITIVE_DURATION,
        "Rescind an offer that is unanswered for this long, once another framework could use it.",
    )
    usage_half_life: float = flag(
        DEFAULT_HALF_LIFE,
        DURATION_OR_ZERO,
        "How long past usage takes to count half as much in fair share. 0 ignores the past.",
    )
    min_allocatable_resources: tuple[Quantities, ...] = flag(
        ({"cpus": 10}, {"mem": 32_000}),
        QUANTITY_OPTIONS,
        "Make no offer that falls short of every one of these alternatives.",
    )
    filter_gpu_resources: bool = flag(
        True, BOOLEAN, "Offer agents that have GPUs only to frameworks with GPU_RESOURCES."
    )
    fair_sharing_excluded_resource_names: frozenset[str] = flag(
        frozenset(), NAMES, "Resources that do not count towards a dominant share."
    )
    roles: frozenset[str] | None = flag(None, ROLES, "Allow only these roles, besides '*'.")
    weights: Mapping[str, float] = flag({}, WEIGHTS, "The weights that a new cluster starts with.")
    root_submissions: bool = flag(True, BOOLEAN, "Accept frameworks whose user is root.")

    agent_ping_timeout: float = flag(
        15.0, POSITIVE_DURATION, "How long an agent has to answer a ping."
    )
    max_agent_ping_timeouts: int = flag(
        5, integer(1), "How many pings in a row an agent may miss before it is unreachable."
    )
    agent_reregister_timeout: float = flag(
        600.0, POSITIVE_DURATION, "How long agents have to return after the master restarts."
    )
    agent_removal_rate_limit: Rate | None = flag(
        None, Parser("N/TIME", _rate, _show_rate), "Mark agents unreachable no faster than this."
    )
    recovery_agent_removal_limit: float = flag(
        1.0,
        Parser("PERCENT", _percentage, lambda share: f"{share * 100:g}%"),
        "Exit, and remove none, if more of the agents than this fail to return after a restart.",
    )
    whitelist: Path | None = flag(
        None,
        PATH,
        "A file of host names, one a line: only their agents are offered. It is watched.",
    )
    require_agent_domain: bool = flag(False, BOOLEAN, "Admit only agents that have a --domain.")
    max_executors_per_agent: int | None = flag(
        None, integer(1), "Offer nothing on an agent that runs this many executors."
    )

    publish_per_framework_metrics: bool = flag(
        True, BOOLEAN, "List each framework's own counters in /metrics/snapshot."
    )
    max_completed_frameworks: int = flag(50, integer(), "How many ended frameworks to remember.")
    max_completed_tasks_per_framework: int = flag(
        1000, integer(), "How many ended tasks to remember for each framework."
    )
    max_unreachable_tasks_per_framework: int = flag(
        1000, integer(), "How many unreachable tasks to remember for each framework."
    )
    max_operator_event_stream_subscribers: int = flag(
        1000, integer(), "How many may follow the operator events; one more ends the oldest."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.work_dir == _NOWHERE and self.registry != "in_memory":
            raise StartupError(
                "--work_dir is required: name a directory for the registry,"
                " as in --work_dir=/var/lib/runrig"
            )
        if self.roles is not None and (unlisted := self.weights.keys() - self.roles - {"*"}):
            raise StartupError(f"--weights names the role {min(unlisted)!r}; add it to --roles")
        if self._open_zookeeper and len(self.open_realms) < len(self._REALMS):
            raise StartupError(
                f"{self._open_zookeeper}, which `runrig init DIR --renew` writes to an existing"
                " DIR/master/zk"
            )

    def core_settings(self) -> MasterSettings:
        """Return the values that the core decides by."""
        names = {field.name for field in fields(MasterSettings)} - {
            "stores_usage",
            "uses_tls",
            "preemption",
        }
        values = {name: getattr(self, name) for name in names}
        return MasterSettings(
            uses_tls=bool(self.tls_cert), preemption=self.preemption_settings, **values
        )

    def security_warnings(self) -> list[str]:
        problem = self._open_zookeeper if self.tells_users_apart else None
        return super().security_warnings() + ([problem] if problem else [])

    @property
    def _open_zookeeper(self) -> str | None:
        """The warning about a ZooKeeper without a password, if one is due."""
        if self.zk is None or self.zk.credentials:
            return None
        return (
            f"--zk has no password, so whoever reaches {self.zk} can read the jobs' secrets and"
            " pose as a master; give every master the same zk://USER:PASSWORD@..."
        )

    @property
    def keeps_files(self) -> bool:
        """Whether the history is on disk, and the masters copy it and the uploads."""
        return self.registry != "in_memory"

    @property
    def lease_seconds(self) -> float:
        """The longest that a job's task runs on after its agent last heard from this master."""
        return self.agent_ping_timeout * self.max_agent_ping_timeouts + 2
