"""What the master keeps on disk: only what agents cannot tell it again.

A record's key is `TABLE/NAME`, and its value is JSON.
"""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from runrig._internal.master.core.records import Hold
from runrig._internal.store.interface import StoreError
from runrig.wire import maintenance, mesos

FORMAT_VERSION = 1

_Value = TypeVar("_Value")
Records = dict[str, bytes | None]


@dataclass(frozen=True)
class Table(Generic[_Value]):
    name: str
    type: type[_Value]

    def put(self, name: str, value: _Value) -> Records:
        return {f"{self.name}/{name}": msgspec.json.encode(value)}

    def delete(self, name: str) -> Records:
        return {f"{self.name}/{name}": None}

    def read(self, records: Mapping[str, bytes]) -> dict[str, _Value]:
        prefix, found = f"{self.name}/", {}
        for key, value in records.items():
            if key.startswith(prefix):
                try:
                    found[key.removeprefix(prefix)] = msgspec.json.decode(value, type=self.type)
                except ValueError as error:
                    raise StoreError(f"the registry's record {key!r} is damaged: {error}") from None
        return found


class History(Table[float]):
    """Ids, each with the time at which something befell it. Only the latest so many are kept."""

    def read_in_order(self, records: Mapping[str, bytes]) -> OrderedDict[str, float]:
        return OrderedDict(sorted(self.read(records).items(), key=lambda entry: entry[1]))

    def make_room(self, kept: OrderedDict[str, float], most: int) -> Records:
        """Forget the oldest of `kept`, so that one more fits."""
        writes: Records = {}
        for name in list(itertools.islice(kept, max(0, len(kept) + 1 - most))):
            del kept[name]
            writes |= self.delete(name)
        return writes


class StoredFramework(msgspec.Struct, frozen=True):
    info: mesos.FrameworkInfo
    registered_at: float
    has_requested: bool = False
    local_user: str | None = None


class StoredQuota(msgspec.Struct, frozen=True):
    """In thousandths."""

    guarantees: dict[str, int]
    limits: dict[str, int]
    preemptible: bool | None = None
    grace_seconds: float | None = None
    min_run_seconds: float | None = None
    keep_seconds: float | None = None


class StoredMaintenance(msgspec.Struct, frozen=True):
    schedule: maintenance.Schedule
    down: tuple[mesos.MachineID, ...]


FRAMEWORKS = Table("frameworks", StoredFramework)
REMOVED_FRAMEWORKS = History("removed-frameworks", float)
AGENTS = Table("agents", mesos.AgentInfo)
UNREACHABLE_AGENTS = History("unreachable-agents", float)
UNREACHABLE_INFOS = Table("unreachable-infos", mesos.AgentInfo)
GONE_AGENTS = History("gone-agents", float)
HOLDS = Table("holds", Hold)
WEIGHTS = Table("weights", float)
QUOTAS = Table("quotas", StoredQuota)
MAINTENANCE = Table("maintenance", StoredMaintenance)  # One record, named "".


def without_unreachable(agent_id: str) -> Records:
    return UNREACHABLE_AGENTS.delete(agent_id) | UNREACHABLE_INFOS.delete(agent_id)
