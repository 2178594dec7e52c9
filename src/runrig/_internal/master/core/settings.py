"""The settings that the core decides by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runrig._internal.auth.acls import Acls
from runrig._internal.resources import Quantities
from runrig._internal.scheduling.settings import PreemptionSettings


class Rate(NamedTuple):
    """At most so many events in so many seconds."""

    events: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class MasterSettings:
    """Plain values, each named after the flag in `MasterConfig` that sets and describes it."""

    cluster: str | None
    acls: Acls
    uses_tls: bool  # As in Mesos, the agents are taken to do as the master does.
    roles: frozenset[str] | None
    weights: Mapping[str, float]
    root_submissions: bool

    preemption: PreemptionSettings
    allocation_interval: float
    offer_timeout: float | None
    offer_hold: float
    min_allocatable_resources: tuple[Quantities, ...]
    filter_gpu_resources: bool
    fair_sharing_excluded_resource_names: frozenset[str]
    usage_half_life: float
    max_executors_per_agent: int | None

    agent_ping_timeout: float
    max_agent_ping_timeouts: int
    lease_seconds: float
    agent_reregister_timeout: float
    agent_removal_rate_limit: Rate | None
    recovery_agent_removal_limit: float
    require_agent_domain: bool

    registry_max_agent_count: int
    registry_max_agent_age: float
    registry_gc_interval: float
    max_completed_frameworks: int
    max_completed_tasks_per_framework: int
    max_unreachable_tasks_per_framework: int
    max_operator_event_stream_subscribers: int
    publish_per_framework_metrics: bool
    stores_usage: bool = True  # It has no flag. The replay, which stores nothing, turns it off.
