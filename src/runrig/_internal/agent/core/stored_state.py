"""All that an agent keeps in its store, how it is read back, and how it meets new flags.

    id, declared, total, lease      one record each, of the agent itself
    operation/UUID, destroyed/...   unacknowledged operations, and volumes still to be erased
    framework/ID, container/ID      checkpoints, for frameworks that ask for them
    task/KEY, progress/KEY          a task's launch, and what changes of it
    status/KEY/NUMBER               each of its statuses

The names of these records' fields are on disk, so one that is renamed keeps its spelling there
through `msgspec.field`. Times are Unix times.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from runrig._internal.agent.container_types import Limitation
from runrig._internal.agent.core.statuses import KillCause
from runrig._internal.base.errors import StartupError
from runrig._internal.resources import NOTHING, ResourceKind, Resources, from_wire, gpus, to_wire
from runrig._internal.store.interface import Writes
from runrig.wire import agent, mesos

FORMAT_VERSION = 1
ID_KEY = "id"
TOTAL_KEY = "total"
LEASE_KEY = "lease"
_DECLARED_KEY = "declared"
_OPERATION_PREFIX = "operation/"
_DESTROYED_PREFIX = "destroyed/"
# The prefixes of checkpoints.
FRAMEWORK, CONTAINER = "framework/", "container/"
TASK, PROGRESS, STATUS = "task/", "progress/", "status/"
PREFIXES = (FRAMEWORK, CONTAINER, TASK, PROGRESS, STATUS)


class _Record(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The base of the checkpoints' records, which are stored as MessagePack."""


class Termination(_Record, frozen=True):
    """How a container ended. With no `reason`, its process ran and exited."""

    wait_status: int | None = None
    reason: mesos.TaskStatusReason | None = None
    cause: str | None = None
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    # The rest is of a job's task.
    exited_at: float | None = None
    is_done: bool = False
    was_terminated: bool = False
    noticed_at: float | None = None
    job_end: mesos.JobTaskEnd | None = None


class JobNotice(_Record, frozen=True):
    """A warning to a job's task. An exit while it stands counts as its `kill_cause`."""

    kill_cause: KillCause = msgspec.field(name="ending")
    since: float
    until: float | None = None  # None is for good.
    stage: Literal["wanted", "due", "sent"] = "wanted"

    def stands_at(self, time: float) -> bool:
        return self.until is None or time <= self.until


class SavedJob(_Record, frozen=True):
    """What a job's task has been told, and how long it has been paused."""

    notices: tuple[JobNotice, ...] = ()
    killed_at: float | None = None
    drain: tuple[KillCause, float, float] | None = None  # A kill to come, with its time and grace.
    paused_at: float | None = None
    resumed_at: float = 0.0
    paused_seconds: float = 0.0


class ContainerRequest(_Record, frozen=True):
    """An operator's request for a container."""

    call: agent.Call.LaunchContainer
    directory: str
    user: str
    owner: str | None = None  # The user of the executor that it is nested in.
    is_session: bool = False


class SavedDeadlines(_Record, frozen=True):
    """When a custom executor's tasks, and then the executor itself, reach their time limits."""

    by_task: dict[str, float]
    last: float | None = None


class SavedContainer(_Record, frozen=True):
    """The checkpoint of a container of any kind."""

    user: str
    framework_id: str | None = None
    executor: mesos.ExecutorInfo | None = None  # Unless the agent plays a command's executor.
    request: ContainerRequest | None = None
    networks: tuple[mesos.NetworkInfo, ...] = ()
    has_subscribed: bool = False
    started_at: float | None = None
    asked_at: float | None = None  # When it was told to stop.
    destroy_at: float | None = None
    limitation: Limitation | None = None
    termination: Termination | None = msgspec.field(name="outcome", default=None)
    job: SavedJob | None = None
    deadlines: SavedDeadlines | None = None


class SavedTask(_Record, frozen=True):
    """The part of a task's checkpoint that is written at its launch, and if it is amended."""

    framework_id: str
    info: mesos.TaskInfo
    container_id: str | None = None
    group: str | None = None


class SavedProgress(_Record, frozen=True):
    """The part of a task's checkpoint that changes."""

    acknowledged: int = 0  # How many of its statuses.
    queued: bool = False
    kill_cause: KillCause | None = msgspec.field(name="ending", default=None)
    notice_asked: bool = False
    notice_sent: bool = False
    use: mesos.TaskUse | None = None  # Its totals, up to a minute old.


@dataclass
class SavedWork:
    """All checkpoints. Tasks, their progress and their statuses are by each launch's key."""

    frameworks: dict[str, mesos.FrameworkInfo] = field(default_factory=dict)
    containers: dict[str, SavedContainer] = field(default_factory=dict)
    tasks: dict[str, SavedTask] = field(default_factory=dict)
    progress: dict[str, SavedProgress] = field(default_factory=dict)
    statuses: dict[str, dict[int, mesos.TaskStatus]] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)  # The store's keys, with the cause.


def parent_of(container_id: str) -> str:
    """Return the id of a container's parent, or "". A nested container's id is PARENT.CHILD."""
    return container_id.rpartition(".")[0]


def read_work(records: dict[str, bytes]) -> SavedWork:
    """Decode the checkpoints. What is damaged, or depends on something that is, is left out."""
    saved = SavedWork(statuses=defaultdict(dict))
    for key, record in records.items():
        try:
            _read_one(saved, key, record)
        except ValueError as error:
            saved.unusable[key] = str(error)
    while _drop_containers(saved) | _drop_tasks(saved):
        pass
    for key in records:
        if key.startswith((PROGRESS, STATUS)) and key.split("/")[1] not in saved.tasks:
            saved.unusable.setdefault(key, "its task is missing")
    return saved


def _read_one(saved: SavedWork, key: str, record: bytes) -> None:
    def decoded(kind: type) -> Any:
        return msgspec.msgpack.decode(record, type=kind)

    name = key.partition("/")[2]
    if key.startswith(FRAMEWORK):
        info = decoded(mesos.FrameworkInfo)
        if info.id != mesos.FrameworkID(name):
            raise ValueError("it is another framework's")
        saved.frameworks[name] = info
    elif key.startswith(CONTAINER):
        saved.containers[name] = decoded(SavedContainer)
    elif key.startswith(TASK):
        saved.tasks[name] = decoded(SavedTask)
    elif key.startswith(PROGRESS):
        saved.progress[name] = decoded(SavedProgress)
    elif key.startswith(STATUS):
        task, _, number = name.partition("/")
        saved.statuses[task][int(number)] = decoded(mesos.TaskStatus)


def _drop_containers(saved: SavedWork) -> bool:
    """Leave out the containers that lack what they depend on. Return whether there were any."""
    with_task = {task.container_id for task in saved.tasks.values()}

    def is_whole(name: str, container: SavedContainer) -> bool:
        has_parent = "." not in name or parent_of(name) in saved.containers
        if container.request:
            return has_parent or container.termination is not None
        has_work = bool(container.executor) or name in with_task
        return has_parent and has_work and container.framework_id in saved.frameworks

    broken = [name for name, item in saved.containers.items() if not is_whole(name, item)]
    for name in broken:
        del saved.containers[name]
        saved.unusable[CONTAINER + name] = "its framework, parent or task is missing"
    return bool(broken)


def _drop_tasks(saved: SavedWork) -> bool:
    """Leave out the tasks that lack what they depend on. Return whether there were any."""
    with_damaged_status = {key.split("/")[1] for key in saved.unusable if key.startswith(STATUS)}
    broken = [
        key
        for key, task in saved.tasks.items()
        if task.framework_id not in saved.frameworks
        or (task.container_id and task.container_id not in saved.containers)
        or key not in saved.progress
        or key in with_damaged_status
    ]
    for key in broken:
        del saved.tasks[key]
        saved.unusable[TASK + key] = "its framework, container, progress or a status is missing"
    return bool(broken)


class LeaseTerms(msgspec.Struct, frozen=True):
    """The length of the lease and the masters, as the leader last gave them."""

    seconds: float
    masters: tuple[str, ...]


@dataclass(frozen=True)
class StoredState:
    """The store's content, decoded."""

    agent_id: str | None = None
    declared: mesos.AgentInfo | None = None  # What the flags said, and what was detected.
    total: Resources = NOTHING
    operations: tuple[mesos.Operation, ...] = ()
    destroyed: dict[str, ResourceKind] = field(default_factory=dict)  # Volumes still to be erased.
    checkpointed: SavedWork = field(default_factory=SavedWork)
    checkpoint_keys: tuple[str, ...] = ()
    lease: LeaseTerms | None = None


def operation_key(uuid: bytes) -> str:
    return _OPERATION_PREFIX + uuid.hex()


def destroyed_key(volume: ResourceKind) -> str:
    """Return a destroyed volume's key, which is the same for all that could share a directory."""
    if volume.source and volume.source.mount:
        return f"{_DESTROYED_PREFIX}mount/{volume.source.mount.root}"
    return f"{_DESTROYED_PREFIX}role/{volume.role}/{volume.volume_id}"


def encode_resources(resources: Resources) -> bytes:
    return msgspec.json.encode(to_wire(resources))


def _decode_resources(record: bytes) -> Resources:
    return from_wire(msgspec.json.decode(record, type=tuple[mesos.Resource, ...]))


def load(records: dict[str, bytes], strict: bool = True) -> StoredState:
    """Decode the store.

    Raises ValueError if a record is damaged, unless it is a checkpoint and this is not `strict`.
    """
    checkpointed = read_work(records)
    if strict and checkpointed.unusable:
        key, cause = next(iter(checkpointed.unusable.items()))
        raise ValueError(f"{key}: {cause}; --no-strict gives up the tasks that need it")
    declared, lease = records.get(_DECLARED_KEY), records.get(LEASE_KEY)
    return StoredState(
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
        tuple(key for key in records if key.startswith(PREFIXES)),
        msgspec.msgpack.decode(lease, type=LeaseTerms) if lease else None,
    )


def reconfigure(
    stored: StoredState, info: mesos.AgentInfo, policy: str
) -> tuple[StoredState, Writes]:
    """Fit the stored state to the agent's present flags. Return it, and the writes that takes.

    Reservations and volumes are kept in every case, or the agent does not start. Tasks are kept
    only with the id. The writes must be durable before a core is made.
    """
    stored, writes = _redeclare(stored, info, policy)
    if stored.agent_id:
        return stored, {**writes, **dict.fromkeys(stored.checkpointed.unusable)}
    writes = {**writes, **dict.fromkeys(stored.checkpoint_keys)}
    return replace(stored, checkpointed=SavedWork()), writes


def without_id(stored: StoredState) -> tuple[StoredState, Writes]:
    """Drop the id, so that the agent joins as a new one. `reconfigure` then drops its tasks."""
    keys = [ID_KEY, *(operation_key(operation.uuid.value) for operation in stored.operations)]
    return replace(stored, agent_id=None, operations=()), dict.fromkeys(keys)


def _redeclare(
    stored: StoredState, info: mesos.AgentInfo, policy: str
) -> tuple[StoredState, Writes]:
    """Apply a change of the declared resources to the total, or raise StartupError."""
    if stored.declared == info:
        return stored, {}
    before = from_wire(stored.declared.resources) if stored.declared else NOTHING
    after = from_wire(info.resources)
    removed = before.without(after)
    if held := removed.without(stored.total):
        raise StartupError(
            f"this agent now lacks {held}, which its reservations or volumes hold; "
            f"start it with {before} as before, and release them first"
        )
    stored = replace(stored, total=stored.total - removed + after.without(before))
    writes: dict[str, bytes | None] = {
        _DECLARED_KEY: msgspec.json.encode(info),
        TOTAL_KEY: encode_resources(stored.total),
    }
    if stored.agent_id and (change := _forbidden_change(stored, info, removed, policy)):
        if policy != "any":
            raise StartupError(
                f"{change}; undo that, or add --reconfiguration_policy=any to join as a new agent "
                "that keeps its volumes and reservations, but not its tasks"
            )
        stored, given_up = without_id(stored)
        writes |= given_up
    return replace(stored, declared=info), writes


def _forbidden_change(
    stored: StoredState, info: mesos.AgentInfo, removed: Resources, policy: str
) -> str | None:
    """Return what has changed that --reconfiguration_policy does not allow under the same id."""
    if removed:
        return f"this agent has fewer resources than when it last ran: it lacks {removed}"
    if policy == "equal" and stored.declared and _traits(stored.declared) != _traits(info):
        return "this agent's resources, attributes or domain differ from when it last ran"
    return None


def _traits(info: mesos.AgentInfo) -> tuple[object, ...]:
    """Return what `equal` compares. An upgrade, or a new driver, changes what NVML says of GPUs."""
    detected = (gpus.MODEL_ATTRIBUTE, gpus.MEMORY_ATTRIBUTE)
    attributes = frozenset(each for each in info.attributes if each.name not in detected)
    return from_wire(info.resources), attributes, info.domain
