"""The records of checkpointed frameworks, containers and tasks. Times are Unix times."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from runrig._internal.agent.core.statuses import Ending
from runrig._internal.agent.isolators.interface import Limitation
from runrig.wire import agent, mesos

FRAMEWORK, CONTAINER = "framework/", "container/"
TASK, PROGRESS, STATUS = "task/", "progress/", "status/"
PREFIXES = (FRAMEWORK, CONTAINER, TASK, PROGRESS, STATUS)


class _Record(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    pass


class Outcome(_Record, frozen=True):
    """With no `reason`, the container's process ran and ended."""

    wait_status: int | None = None
    reason: mesos.TaskStatusReason | None = None
    cause: str | None = None
    peak_memory: int | None = None
    # The rest is of a job's task.
    exited_at: float | None = None
    is_done: bool = False
    was_terminated: bool = False
    noticed_at: float | None = None
    job_end: mesos.JobTaskEnd | None = None


class Notice(_Record, frozen=True):
    """A warning to a job's task. An exit while it stands counts as its `ending`."""

    ending: Ending
    since: float
    until: float | None = None  # None is for good.
    stage: Literal["wanted", "due", "sent"] = "wanted"

    def stands_at(self, time: float) -> bool:
        return self.until is None or time <= self.until


class SavedJob(_Record, frozen=True):
    """What a job's task has been told, and how long it has been paused."""

    notices: tuple[Notice, ...] = ()
    killed_at: float | None = None
    drain: tuple[Ending, float, float] | None = None  # A kill to come, with its time and grace.
    paused_at: float | None = None
    resumed_at: float = 0.0
    paused_seconds: float = 0.0


class Request(_Record, frozen=True):
    """For a container, through the operator API."""

    call: agent.Call.LaunchContainer
    directory: str
    user: str
    owner: str | None = None  # The user of the executor that it is nested in.
    is_session: bool = False


class SavedContainer(_Record, frozen=True):
    user: str
    framework_id: str | None = None
    executor: mesos.ExecutorInfo | None = None  # Unless the agent plays a command's executor.
    request: Request | None = None
    networks: tuple[mesos.NetworkInfo, ...] = ()
    has_subscribed: bool = False
    started_at: float | None = None
    asked_at: float | None = None  # To end.
    destroy_at: float | None = None
    limitation: Limitation | None = None
    outcome: Outcome | None = None
    job: SavedJob | None = None


class SavedTask(_Record, frozen=True):
    framework_id: str
    info: mesos.TaskInfo
    container_id: str | None = None
    group: str | None = None


class Progress(_Record, frozen=True):
    acknowledged: int = 0  # How many of its statuses.
    queued: bool = False
    ending: Ending | None = None
    notice_asked: bool = False
    notice_sent: bool = False


@dataclass
class Saved:
    """Tasks, their progress and their numbered statuses are by a key that each launch has."""

    frameworks: dict[str, mesos.FrameworkInfo] = field(default_factory=dict)
    containers: dict[str, SavedContainer] = field(default_factory=dict)
    tasks: dict[str, SavedTask] = field(default_factory=dict)
    progress: dict[str, Progress] = field(default_factory=dict)
    statuses: dict[str, dict[int, mesos.TaskStatus]] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)  # The store's keys, with the cause.


def parent_of(container_id: str) -> str:
    """A nested container's id is PARENT.CHILD."""
    return container_id.rpartition(".")[0]


def read(records: dict[str, bytes]) -> Saved:
    """What is damaged, or depends on something that is, is left out."""
    saved = Saved(statuses=defaultdict(dict))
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


def _read_one(saved: Saved, key: str, record: bytes) -> None:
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
        saved.progress[name] = decoded(Progress)
    elif key.startswith(STATUS):
        task, _, number = name.partition("/")
        saved.statuses[task][int(number)] = decoded(mesos.TaskStatus)


def _drop_containers(saved: Saved) -> bool:
    with_task = {task.container_id for task in saved.tasks.values()}

    def is_whole(name: str, container: SavedContainer) -> bool:
        has_parent = "." not in name or parent_of(name) in saved.containers
        if container.request:
            return has_parent or container.outcome is not None
        has_work = bool(container.executor) or name in with_task
        return has_parent and has_work and container.framework_id in saved.frameworks

    broken = [name for name, item in saved.containers.items() if not is_whole(name, item)]
    for name in broken:
        del saved.containers[name]
        saved.unusable[CONTAINER + name] = "its framework, parent or task is missing"
    return bool(broken)


def _drop_tasks(saved: Saved) -> bool:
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
