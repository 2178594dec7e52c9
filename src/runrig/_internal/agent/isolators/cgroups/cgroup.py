"""What the two versions of cgroups have in common."""

import abc
import contextlib
import errno
import mmap
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from runrig._internal.agent.isolators.devices import DeviceRule
from runrig._internal.supervisor.linux.processes import is_protected, send_signal

PERIOD_MICROSECONDS = 100_000
CONTAINER_PREFIX = "container-"
HUGE_PAGE_BYTES = mmap.PAGESIZE**2 // 8  # What one page of 8-byte table entries maps.


class MemoryStat(NamedTuple):
    """What a cgroup is charged for, in bytes."""

    held: int  # Anonymous and shared memory, with files in a tmpfs.
    other: int  # The page cache, and the kernel's own.
    mapped: int  # The part of the page cache that processes have mapped.
    faulted: int  # The most that page faults can have brought in, since some fixed time.


class Cgroup(abc.ABC):
    """A handle on one cgroup, which under v1 is a directory for each controller.

    It may not exist.
    """

    def __init__(self, paths: Mapping[str, str]) -> None:
        self.paths = paths  # By controller.
        self.directories = list(dict.fromkeys(paths.values()))

    def child(self, name: str) -> Self:
        return type(self)({controller: f"{path}/{name}" for controller, path in self.paths.items()})

    def containers(self) -> set[str]:
        """Return the names of the containers' cgroups directly beneath."""
        names = {name for path in self.directories for name in subdirectories(path)}
        return {name for name in names if name.startswith(CONTAINER_PREFIX)}

    def exists(self) -> bool:
        return all(map(os.path.isdir, self.directories))

    def create(self) -> None:
        for path in self.directories:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o755)

    def remove(self) -> bool:
        """Remove it, with all beneath it. Return False if a process is still inside."""
        return all([_remove(path) for path in self.directories])  # noqa: C419 (try each)

    def processes(self) -> set[int]:
        """Return the pids in it and beneath it.

        Under v2, those of other pid namespaces are all 0.
        """
        return {int(pid) for text in read_all(self.tracker, "cgroup.procs") for pid in text.split()}

    def holds_protected(self) -> bool:
        """Whether we, an ancestor or process 1 are inside, as when a task starts an agent."""
        return any(pid and is_protected(pid) for pid in self.processes())

    def kill(self) -> None:
        """SIGKILL all inside that may be signalled, if possible in a way that no fork escapes."""
        if self.holds_protected() or not self._kill_or_hold():
            for pid in self.processes():
                send_signal(pid, signal.SIGKILL)

    def threads(self) -> int | None:
        return number(self.tracker, "pids.current")

    def limit_processes(self, limit: int) -> None:
        write(self.paths["pids"], "pids.max", limit)

    @property
    def tracker(self) -> str:
        """The directory that is there whichever controllers are in use."""
        return self.paths.get("pids") or self.directories[0]

    @abc.abstractmethod
    def delegate(self) -> None:
        """Let the cgroups beneath have limits."""

    @abc.abstractmethod
    def join_paths(self) -> list[str]:
        """Return the files to which a process writes "0" in order to join."""

    @abc.abstractmethod
    def path_for_runc(self, name: str) -> str:
        """Return where runc, started by a process that has joined, is to make its own cgroup."""

    @abc.abstractmethod
    def limit_cpu(self, share: float, cap: float | None) -> None:
        """Set its weight and its hard cap, both in CPUs."""

    @abc.abstractmethod
    def limit_memory(self, soft: int, hard: int | None, swap_too: bool) -> None:
        """Set its limits in bytes. With `swap_too`, swapping does not get round the hard one."""

    @abc.abstractmethod
    def counts_swap(self) -> bool:
        """Whether the kernel accounts for its swap."""

    @abc.abstractmethod
    def memory_limit(self) -> int | None: ...

    @abc.abstractmethod
    def peak_memory(self) -> int | None:
        """Return the most that it has been charged for, page cache included."""

    @abc.abstractmethod
    def memory(self) -> MemoryStat | None:
        """Return what it is charged for now, or None if it has gone."""

    @abc.abstractmethod
    def cpu_seconds(self) -> float | None:
        """Return the CPU time of all that has run in it, or None if that is not counted."""

    @abc.abstractmethod
    def oom_kills(self) -> int:
        """Return how many of its processes the OOM killer has ended, not nested containers'."""

    @abc.abstractmethod
    def oom_eventfd(self) -> int | None:
        """Return a descriptor that is readable at an OOM.

        None if the kernel then ends all inside.
        """

    @abc.abstractmethod
    def restrict_devices(self, rules: Sequence[DeviceRule], allow_others: bool) -> None:
        """Apply device rules. `allow_others` decides for the devices that none matches."""

    @abc.abstractmethod
    def statistics(self) -> dict[str, Any]:
        """Return fields of `ResourceStatistics`."""

    @abc.abstractmethod
    def _kill_or_hold(self) -> bool:
        """Have the kernel kill all inside, and return True.

        Failing that, keep them from forking.
        """


def write(directory: str, name: str, value: object) -> None:
    """Write a value to one of a cgroup's files."""
    path = f"{directory}/{name}"
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def read(directory: str, name: str) -> str:
    """Return the text of a cgroup's file: empty if the kernel lacks it, or the cgroup has gone."""
    try:
        descriptor = os.open(f"{directory}/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 4096), b"")).decode()
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def number(directory: str, name: str) -> int | None:
    """Return the number in a cgroup's file, or None if it has anything else, such as "max"."""
    text = read(directory, name).strip()
    return int(text) if text.isdecimal() else None


def table(text: str) -> dict[str, int]:
    """Parse lines of a name and a number."""
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def subdirectories(path: str) -> list[str]:
    try:
        if os.stat(path).st_nlink == 2:  # Much quicker than listing some forty files.
            return []
        return [entry.name for entry in os.scandir(path) if entry.is_dir()]
    except OSError:
        return []


def read_all(path: str, name: str, *, nested: bool = True) -> Iterator[str]:
    """Yield a file's text from a cgroup and those beneath, with other containers' if `nested`."""
    yield read(path, name)
    for child in subdirectories(path):
        if nested or not child.startswith(CONTAINER_PREFIX):
            yield from read_all(f"{path}/{child}", name, nested=nested)


def _remove(path: str) -> bool:
    for child in subdirectories(path):
        _remove(f"{path}/{child}")
    try:
        os.rmdir(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return True
