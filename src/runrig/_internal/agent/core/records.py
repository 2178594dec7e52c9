"""What an agent remembers across a restart, and how that meets its new flags."""

from dataclasses import dataclass, field, replace

import msgspec

from runrig._internal.agent.core import saved
from runrig._internal.base.errors import StartupError
from runrig._internal.resources import NOTHING, ResourceKind, Resources, from_wire, to_wire
from runrig._internal.store.interface import Writes
from runrig.wire import mesos

FORMAT_VERSION = 1
ID_KEY = "id"
TOTAL_KEY = "total"
LEASE_KEY = "lease"
_DECLARED_KEY = "declared"
_OPERATION_PREFIX = "operation/"
_DESTROYED_PREFIX = "destroyed/"


class LeaseTerms(msgspec.Struct, frozen=True):
    """What the last `Heard` said."""

    seconds: float
    masters: tuple[str, ...]


@dataclass(frozen=True)
class Memory:
    agent_id: str | None = None
    declared: mesos.AgentInfo | None = None  # What the flags said, and what was detected.
    total: Resources = NOTHING
    operations: tuple[mesos.Operation, ...] = ()
    destroyed: dict[str, ResourceKind] = field(default_factory=dict)  # Volumes still to be erased.
    checkpointed: saved.Saved = field(default_factory=saved.Saved)
    checkpoint_keys: tuple[str, ...] = ()
    lease: LeaseTerms | None = None


def operation_key(uuid: bytes) -> str:
    return _OPERATION_PREFIX + uuid.hex()


def destroyed_key(volume: ResourceKind) -> str:
    """The same for all volumes that could have the same directory."""
    if volume.source and volume.source.mount:
        return f"{_DESTROYED_PREFIX}mount/{volume.source.mount.root}"
    return f"{_DESTROYED_PREFIX}role/{volume.role}/{volume.volume_id}"


def encode_resources(resources: Resources) -> bytes:
    return msgspec.json.encode(to_wire(resources))


def _decode_resources(record: bytes) -> Resources:
    return from_wire(msgspec.json.decode(record, type=tuple[mesos.Resource, ...]))


def recall(records: dict[str, bytes], strict: bool = True) -> Memory:
    """Raises ValueError if a record is damaged, unless it is a task's and this is not `strict`."""
    checkpointed = saved.read(records)
    if strict and checkpointed.unusable:
        key, cause = next(iter(checkpointed.unusable.items()))
        raise ValueError(f"{key}: {cause}; --no-strict gives up the tasks that need it")
    declared, lease = records.get(_DECLARED_KEY), records.get(LEASE_KEY)
    return Memory(
        records.get(ID_KEY, b"").decode() or None,
        msgspec.json.decode(declared, type=mesos.AgentInfo) if declared else None,
        _decode_resources(records.get(TOTAL_KEY, b"[]")),
        tuple(
            msgspec.json.decode(record, type=mesos.Operation)
            for key, record in records.items()
            if key.startswith(_OPERATION_PREFIX)
        ),
        {
            key: volume
            for key, record in records.items()
            if key.startswith(_DESTROYED_PREFIX)
            for volume in _decode_resources(record)
        },
        checkpointed,
        tuple(key for key in records if key.startswith(saved.PREFIXES)),
        msgspec.msgpack.decode(lease, type=LeaseTerms) if lease else None,
    )


def reconfigure(memory: Memory, info: mesos.AgentInfo, policy: str) -> tuple[Memory, Writes]:
    """Reservations and volumes are kept in every case, or the agent does not start.

    Tasks are kept only with the id. The writes must be durable before a core is made.
    """
    memory, writes = _redeclare(memory, info, policy)
    if memory.agent_id:
        return memory, {**writes, **dict.fromkeys(memory.checkpointed.unusable)}
    writes = {**writes, **dict.fromkeys(memory.checkpoint_keys)}
    return replace(memory, checkpointed=saved.Saved()), writes


def without_id(memory: Memory) -> tuple[Memory, Writes]:
    """For an agent that is to join as a new one. `reconfigure` then drops its tasks."""
    keys = [ID_KEY, *(operation_key(operation.uuid.value) for operation in memory.operations)]
    return replace(memory, agent_id=None, operations=()), dict.fromkeys(keys)


def _redeclare(memory: Memory, info: mesos.AgentInfo, policy: str) -> tuple[Memory, Writes]:
    if memory.declared == info:
        return memory, {}
    before = from_wire(memory.declared.resources) if memory.declared else NOTHING
    after = from_wire(info.resources)
    removed = before.without(after)
    if held := removed.without(memory.total):
        raise StartupError(
            f"this agent now lacks {held}, which its reservations or volumes hold; "
            f"start it with {before} as before, and release them first"
        )
    memory = replace(memory, total=memory.total - removed + after.without(before))
    writes: dict[str, bytes | None] = {
        _DECLARED_KEY: msgspec.json.encode(info),
        TOTAL_KEY: encode_resources(memory.total),
    }
    if memory.agent_id and (change := _forbidden_change(memory, info, removed, policy)):
        if policy != "any":
            raise StartupError(
                f"{change}; undo that, or add --reconfiguration_policy=any to join as a new agent "
                "that keeps its volumes and reservations, but not its tasks"
            )
        memory, given_up = without_id(memory)
        writes |= given_up
    return replace(memory, declared=info), writes


def _forbidden_change(
    memory: Memory, info: mesos.AgentInfo, removed: Resources, policy: str
) -> str | None:
    if removed:
        return f"this agent has fewer resources than when it last ran: it lacks {removed}"
    if policy == "equal" and memory.declared and _traits(memory.declared) != _traits(info):
        return "this agent's resources, attributes or domain differ from when it last ran"
    return None


def _traits(info: mesos.AgentInfo) -> tuple[object, ...]:
    return from_wire(info.resources), frozenset(info.attributes), info.domain
