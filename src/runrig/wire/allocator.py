"""Answers to inverse offers."""

from __future__ import annotations

from typing import Annotated, Literal

from runrig.wire import mesos
from runrig.wire._schema import Enum, WireMessage

InverseOfferAnswer = Annotated[
    Literal["UNKNOWN", "ACCEPT", "DECLINE"], Enum("InverseOfferStatus.Status", UNKNOWN=1)
]


class InverseOfferStatus(WireMessage, frozen=True):
    status: Annotated[InverseOfferAnswer, 1]
    framework_id: Annotated[mesos.FrameworkID, 2]
    timestamp: Annotated[mesos.TimeInfo, 3]
