"""Guarantees and limits."""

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


class QuotaConfig(WireMessage, frozen=True):
    role: Annotated[str, 1]
    guarantees: Annotated[dict[str, mesos.Value.Scalar] | None, 2] = None
    limits: Annotated[dict[str, mesos.Value.Scalar] | None, 3] = None
    preemptible: Annotated[bool | None, 1000, Default(True)] = None
    grace_seconds: Annotated[float | None, 1001] = None
    min_run_seconds: Annotated[float | None, 1002] = None
    keep_seconds: Annotated[float | None, 1003] = None


class QuotaStatus(WireMessage, frozen=True):
    infos: Annotated[tuple[QuotaInfo, ...], 1] = ()
    configs: Annotated[tuple[QuotaConfig, ...], 2] = ()
