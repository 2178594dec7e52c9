"""The registry: what the master keeps on disk, which is only what agents cannot tell it again.

A record's key is `TABLE/NAME`, and its value is JSON.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from runrig._internal.master.core.state.records import Cordon
from runrig._internal.scheduling.policy import NO_POLICY, Policy
from runrig._internal.store.interface import StoreError
from runrig.wire import maintenance, mesos

FORMAT_VERSION = 1

_Value = TypeVar("_Value")
Changeset = dict[str, bytes | None]  # Records to write together. None deletes one.


@dataclass(frozen=True)
class Table(Generic[_Value]):
    """The records of one type. It only builds and decodes them; `Context.commit` writes."""

    name: str
    type: type[_Value]

    def put(self, name: str, value: _Value) -> Changeset:
        return {f"{self.name}/{name}": msgspec.json.encode(value)}

    def delete(self, name: str) -> Changeset:
        return {f"{self.name}/{name}": None}

    def read(self, records: Mapping[str, bytes]) -> dict[str, _Value]:
        """Return this table's values by name, or raise `StoreError` if one is damaged."""
        prefix, found = f"{self.name}/", {}
        for key, value in records.items():
            if key.startswith(prefix):
                try:
                    found[key.removeprefix(prefix)] = msgspec.json.decode(value, type=self.type)
                except ValueError as error:
                    raise StoreError(f"the registry's record {key!r} is damaged: {error}") from None
        return found


class TimestampTable(Table[float]):
    """Ids, each with the time at which it entered a state. Only the latest so many are kept."""

    def read_oldest_first(self, records: Mapping[str, bytes]) -> OrderedDict[str, float]:
        return OrderedDict(sorted(self.read(records).items(), key=lambda entry: entry[1]))


def to_evict(oldest_first: Collection[str], most: int) -> list[str]:
    """Return the ids that a `TimestampTable` of at most `most` must forget for one more to fit."""
    return list(itertools.islice(oldest_first, max(0, len(oldest_first) + 1 - most)))


class StoredFramework(msgspec.Struct, frozen=True):
    """The lasting fields of a `Framework`. `FrameworkRegistry.stored_form` makes it."""

    info: mesos.FrameworkInfo
    registered_at: float
    has_requested: bool = False
    local_user: str | None = None
    by_operator: bool = False


class StoredQuota(msgspec.Struct, frozen=True):
    """A role's `Quota`, field for field. Amounts are in thousandths."""

    guarantees: dict[str, int]
    limits: dict[str, int]
    preemptible: bool | None = None
    grace_seconds: float | None = None
    min_run_seconds: float | None = None
    keep_seconds: float | None = None
    policy: Policy = NO_POLICY


class StoredMaintenance(msgspec.Struct, frozen=True):
    """The maintenance schedule, and those of its machines that are down."""

    schedule: maintenance.Schedule
    down: tuple[mesos.MachineID, ...]


FRAMEWORKS = Table("frameworks", StoredFramework)
REMOVED_FRAMEWORKS = TimestampTable("removed-frameworks", float)
AGENTS = Table("agents", mesos.AgentInfo)
UNREACHABLE_AGENTS = TimestampTable("unreachable-agents", float)
UNREACHABLE_INFOS = Table("unreachable-infos", mesos.AgentInfo)
GONE_AGENTS = TimestampTable("gone-agents", float)
CORDONS = Table("holds", Cordon)
WEIGHTS = Table("weights", float)
QUOTAS = Table("quotas", StoredQuota)
MAINTENANCE = Table("maintenance", StoredMaintenance)  # One record, named "".
