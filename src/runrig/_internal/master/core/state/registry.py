"""The registry: what the master keeps on disk, which is only what agents cannot tell it again.

A record's key is `TABLE/NAME`, and its value is JSON.
"""

import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from runrig._internal.master.core.state.records import Cordon
from runrig._internal.scheduling.policy import NO_POLICY, Policy
from runrig._internal.scheduling.usage.hourly import Hour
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

    def key(self, name: str) -> str:
        return f"{self.name}/{name}"

    def put(self, name: str, value: _Value) -> Changeset:
        return {self.key(name): msgspec.json.encode(value)}

    def delete(self, name: str) -> Changeset:
        return {self.key(name): None}

    def read(self, records: Mapping[str, bytes]) -> dict[str, _Value]:
        """Return this table's values by name, or raise `StoreError` if one is damaged."""
        found = {}
        for name, value in self.read_encoded(records).items():
            try:
                found[name] = msgspec.json.decode(value, type=self.type)
            except ValueError as error:
                raise _damaged(self.key(name), error) from None
        return found

    def read_encoded(self, records: Mapping[str, bytes]) -> dict[str, bytes]:
        prefix = self.key("")
        return {key.removeprefix(prefix): v for key, v in records.items() if key.startswith(prefix)}


def _damaged(key: str, error: ValueError) -> StoreError:
    return StoreError(f"the registry's record {key!r} is damaged: {error}")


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


class StoredAccount(msgspec.Struct, frozen=True):
    """An `Account`, charged up to `at`. It held `held` from then to the checkpoint."""

    at: float
    held: dict[str, int]
    decayed: dict[str, float]
    hour: Hour | None


class StoredSpending(msgspec.Struct, frozen=True):
    """A `Spending`, likewise."""

    at: float
    held: dict[str, int]
    begins_at: float
    spent: dict[str, float]


class LegacyUsage(msgspec.Struct, array_like=True):
    """What one user of one role held within an hour, as earlier releases' job queue stored it."""

    role: str
    user: str
    first: float
    last: float
    allocated: tuple[float, float, float]  # Of cpus, mem and gpus, in thousandths times seconds.
    other: dict[str, float] = {}  # Of any other scalar, by name.


# Their keys' prefix in the queue's namespace. The shell loads them with the registry.
LEGACY_USAGE_PREFIX = "usage/"


def read_legacy_usage(records: Mapping[str, bytes]) -> Iterator[LegacyUsage]:
    for key, value in records.items():
        if key.startswith(LEGACY_USAGE_PREFIX):
            try:
                yield from msgspec.msgpack.decode(value, type=list[LegacyUsage])
            except ValueError as error:
                raise _damaged(key, error) from None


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
USAGE_CHECKPOINT = Table("usage-checkpoint", float)  # Its time, in one record, named "".
USAGE_ACCOUNTS = Table("usage-accounts", StoredAccount)  # By role and user.
USAGE_SPENT = Table("usage-spent", StoredSpending)  # By role and user, or null for the whole role.
USAGE_DAYS = Table("usage-days", list[Hour])  # By day, role and user.
# In shards, by id: up to when each agent is charged that had not returned by the checkpoint.
UNCHARGED_AGENTS = Table("uncharged-agents", dict[str, float])
