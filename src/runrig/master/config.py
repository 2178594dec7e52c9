"""The master's flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from runrig.errors import StartupError
from runrig.flags import flag
from runrig.flags.parsers import (
    BOOLEAN,
    NAMES,
    PATH,
    PORT,
    POSITIVE_DURATION,
    TEXT,
    choice,
    integer,
)
from runrig.flags.resources import QUANTITY_OPTIONS, ROLES, WEIGHTS
from runrig.preemption.config import PreemptionConfig
from runrig.resources import Quantities
from runrig.server.config import ServerConfig

_NOWHERE = Path(os.devnull)


@dataclass(frozen=True, kw_only=True)
class MasterConfig(ServerConfig, PreemptionConfig):
    work_dir: Path = flag(
        _NOWHERE, PATH, "Where the registry is kept. Required, unless --registry=in_memory."
    )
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
    require_agent_domain: bool = flag(False, BOOLEAN, "Admit only agents that have a --domain.")
    max_executors_per_agent: int | None = flag(
        None, integer(1), "Offer nothing on an agent that runs this many executors."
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
