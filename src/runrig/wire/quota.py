"""Guarantees, limits and the other settings of a role."""

from __future__ import annotations

from typing import Annotated

from runrig.wire import mesos
from runrig.wire._schema import Default, WireMessage


class QuotaInfo(WireMessage, frozen=True):
    role: Annotated[str | None, 1] = None
    principal: Annotated[str | None, 2] = None
    guarantee: Annotated[tuple[mesos.Resource, ...], 3] = ()


class QuotaRequest(WireMessage, frozen=True):
    force: Annotated[bool | None, 1] = None
    role: Annotated[str | None, 2] = None
    guarantee: Annotated[tuple[mesos.Resource, ...], 3] = ()


class RolePolicy(WireMessage, frozen=True):
    """Who may use a role, and for how long and how much. Budgets are amounts times seconds."""

    members: Annotated[tuple[str, ...], 1] = ()
    user_limits: Annotated[dict[str, mesos.Value.Scalar] | None, 2] = None
    max_seconds: Annotated[float | None, 3] = None
    default_seconds: Annotated[float | None, 4] = None
    budget: Annotated[dict[str, mesos.Value.Scalar] | None, 5] = None
    user_budget: Annotated[dict[str, mesos.Value.Scalar] | None, 6] = None
    budget_period_seconds: Annotated[float | None, 7] = None
    budget_start: Annotated[float | None, 8] = None  # Only the master sets it.
    idle_gpu_seconds: Annotated[float | None, 9] = None


class QuotaConfig(WireMessage, frozen=True):
    role: Annotated[str, 1]
    guarantees: Annotated[dict[str, mesos.Value.Scalar] | None, 2] = None
    limits: Annotated[dict[str, mesos.Value.Scalar] | None, 3] = None
    preemptible: Annotated[bool | None, 1000, Default(True)] = None
    grace_seconds: Annotated[float | None, 1001] = None
    min_run_seconds: Annotated[float | None, 1002] = None
    keep_seconds: Annotated[float | None, 1003] = None
    policy: Annotated[RolePolicy | None, 1004] = None  # An update without one keeps the role's.


class QuotaStatus(WireMessage, frozen=True):
    infos: Annotated[tuple[QuotaInfo, ...], 1] = ()
    configs: Annotated[tuple[QuotaConfig, ...], 2] = ()
