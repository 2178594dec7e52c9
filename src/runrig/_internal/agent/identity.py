"""Which agent a work directory belongs to, and what to do if it is a copy of another's.

A work directory gets copied by a machine image, a backup or `cp -a`. The copy holds its original's
agent id and the records of its running tasks, and must use neither. Those are two decisions, on
different evidence, so each has its own check at the agent's start:

1. May it touch the recorded processes? (`disown_copied_tasks`) That matters only on the original's
machine, and within one boot. A path proves nothing, since two mount namespaces can have different
directories at one path. So an agent is known by the device and inode of its work directory, which
its store's lock keeps any other agent from sharing, and it leaves that mark in a claim file.

2. May it keep the agent id? (`is_copy`) That matters across machines and boots, where inodes mean
nothing. So the store records where it was last opened. A copy joins as a new agent, with the
volumes and the output but none of the tasks.

The master has the last word: it does not admit two running agents with one id.
"""

import contextlib
import fcntl
import hashlib
import os
import socket
import stat
from collections.abc import Mapping
from pathlib import Path

import msgspec

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.isolators.marking import mark_of
from runrig._internal.agent.isolators.workspaces import Workspaces, file_name, write_atomically
from runrig._internal.base import syncing
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text
from runrig._internal.supervisor import journal
from runrig._internal.supervisor.journal import this_boot
from runrig._internal.supervisor.linux.processes import all_processes, is_same_file, read_proc, sees
from runrig._internal.supervisor.protocol import COMMAND_LINE_MARK, SOCKET

LOCATION_KEY = "origin"
COPIED_KEY = "copied"  # It stays for good, since the ids from before are another agent's.
# The first that can be read. Images are often cloned with their machine-id.
_MACHINE_IDS = (Path("/sys/class/dmi/id/product_uuid"), Path("/etc/machine-id"))
_log = Logger(__name__)


class WorkDirLocation(msgspec.Struct, frozen=True):
    """Where a work directory is: its machine, its path, and its inode in this boot."""

    machine: str
    hostname: str
    path: str
    boot: str
    device: int
    inode: int

    @classmethod
    def of(cls, config: AgentConfig, work_dir: Path) -> "WorkDirLocation":
        # A name from DNS could differ at the next start, and so could a laptop's own.
        is_fixed = config.hostname or config.effective_hostname == "localhost"
        hostname = config.effective_hostname if is_fixed else socket.gethostname()
        status = work_dir.stat()
        return cls(
            _machine_id(), hostname, str(work_dir), this_boot(), status.st_dev, status.st_ino
        )

    @property
    def instance(self) -> str:
        """A name for the directory that no other has while both exist."""
        return f"{self.boot}/{self.device}/{self.inode}"

    def is_copy_of(self, earlier: "WorkDirLocation") -> bool:
        """Return whether this directory is a copy of the one that was at `earlier`.

        A directory that was moved, or restored to its own place, is not.
        """
        if self.instance == earlier.instance:
            return False
        if (self.machine, self.hostname) != (earlier.machine, earlier.hostname):
            return True
        if self.path == earlier.path:
            return False
        original = Path(earlier.path, "meta")
        return os.path.exists(original) and not original.samefile(Path(self.path, "meta"))


def is_copy(here: WorkDirLocation, records: Mapping[str, bytes]) -> bool:
    """Whether the store is a copy of one that was opened elsewhere.

    Raises ValueError if the record of that is damaged.
    """
    earlier = (
        msgspec.json.decode(records[LOCATION_KEY], type=WorkDirLocation)
        if LOCATION_KEY in records
        else here
    )
    if found := here.is_copy_of(earlier):
        _log.warning(
            "The work directory is a copy of {} on {}, so this agent joins as a new one",
            earlier.path,
            earlier.hostname,
        )
    return found


def _machine_id() -> str:
    for path in _MACHINE_IDS:
        with contextlib.suppress(OSError):
            return hashlib.sha256(path.read_bytes()).hexdigest()  # Both are confidential.
    return ""


# Holds the machine's boot and the mark of the agent that last used its directory.
_CLAIM_FILE = "claim"
_MAX_JOURNAL_BYTES = 2**26


def supervisor_directory(config: AgentConfig, work_dir: Path) -> Path:
    """Return the directory of this agent's supervisor, and claim it.

    In a shared --runtime_dir, an agent with the same path may have taken the usual name. Then the
    name ends with this agent's mark.
    """
    usual = config.supervisor_directory(work_dir)
    if config.runtime_dir is None:
        return usual
    if (own := usual.with_name(f"{usual.name}-{mark_of(work_dir)}")).exists():
        return own
    try:
        usual.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(usual, os.O_RDONLY | os.O_NOFOLLOW))
            if os.fstat(lock).st_uid != os.geteuid():
                raise PermissionError("it belongs to another user")
            fcntl.flock(lock, fcntl.LOCK_EX)
            if present := [pid for pid in _supervisors() if _runs_in(pid, [usual])]:
                is_taken = not sees(present[0], str(work_dir))
            else:
                is_taken = _is_claimed_by_another(usual, work_dir)
            if is_taken:
                return own
            _write_claim(usual, work_dir)
            return usual
    except OSError as error:
        raise StartupError(
            f"cannot run a supervisor in {usual}: {error}; check --runtime_dir"
        ) from None


def disown_copied_tasks(config: AgentConfig, work_dir: Path) -> None:
    """Drop all that leads to another agent's tasks, if the work directory is a copy of its.

    Call it before recovery, which would end them or undo their networks and mounts.
    """
    usual, meta = supervisor_directory(config, work_dir), work_dir / "meta"
    directories = [usual, *usual.parent.glob(f"{usual.name}.former-*")]
    workspaces = Workspaces(work_dir / "workspaces")
    try:
        if _read_claim(meta)[:1] == [journal.this_boot()]:
            is_copy = _is_claimed_by_another(meta, work_dir)
        else:  # Release 0.1.0 made no claim.
            is_copy = _shares_containers(directories, workspaces)
        if is_copy and not any(_runs_in(pid, directories) for pid in _supervisors()):
            _log.warning("{} is a copy; leaving alone the tasks of its original", work_dir)
            for directory in directories:
                _disown_supervisor(directory)
            workspaces.disown()
    except OSError as error:
        raise StartupError(f"cannot tell whose tasks {work_dir} has records of: {error}") from None
    with contextlib.suppress(OSError):  # A full disk must not keep the agent from its tasks.
        _write_claim(meta, work_dir)


def _own_claim(work_dir: Path) -> list[str]:
    """Return what this agent writes in a claim file: the boot's id, and its own mark."""
    return [journal.this_boot(), mark_of(work_dir)]


def _write_claim(directory: Path, work_dir: Path) -> None:
    if _read_claim(directory) != (claim := _own_claim(work_dir)):
        write_atomically(directory / _CLAIM_FILE, " ".join(claim).encode())


def _read_claim(directory: Path) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return read_kernel_text(directory / _CLAIM_FILE).split()
    return []


def _is_claimed_by_another(directory: Path, work_dir: Path) -> bool:
    """Whether another agent has claimed the directory in this boot.

    A claim ends with its boot, as the processes do, and devices may be numbered anew.
    """
    found, ours = _read_claim(directory), _own_claim(work_dir)
    return found[:1] == ours[:1] and found != ours


def _shares_containers(directories: list[Path], workspaces: Workspaces) -> bool:
    """Whether a supervisor that runs elsewhere is running any of the containers that these name."""
    ours = {path.name for path in workspaces.abandoned({})}
    for directory in directories:
        ours |= _containers_in(directory)
    others = (pid for pid in _supervisors() if not _runs_in(pid, directories))
    return bool(ours) and any(ours & _containers_in(Path(f"/proc/{pid}/cwd")) for pid in others)


def _containers_in(directory: Path) -> set[str]:
    """Return the file names of the containers that a journal has as running, and their parents'."""
    path, content = directory / journal.FILE, b""
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.lstat().st_mode):
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                content = file.read(_MAX_JOURNAL_BYTES)
    names = journal.running_in(content)
    return {file_name(each) for name in names for each in (name, name.partition(".")[0])}


def _supervisors() -> list[int]:
    return [pid for pid in all_processes() if COMMAND_LINE_MARK in read_proc(pid, "cmdline")]


def _runs_in(pid: int, directories: list[Path]) -> bool:
    """Whether one of the directories is the process's current one, as a supervisor's own is."""
    return any(is_same_file(f"/proc/{pid}/cwd", str(directory)) for directory in directories)


def _disown_supervisor(directory: Path) -> None:
    """Make a copied supervisor directory lead to no process.

    The next supervisor keeps the exits that the journal has, and adopts nothing.
    """
    for name in (SOCKET, "lock"):  # They may be hard links to the original's.
        (directory / name).unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):
        path = directory / journal.FILE
        write_atomically(path, journal.as_of_another_boot(path.read_bytes()))


class FormerIds:
    """Every agent id that a work directory has had, so that jobs' output is found under any.

    Each is an empty file in `WORK_DIR/ids`. That is outside `meta`, which operators delete to make
    an agent join as a new one.
    """

    def __init__(self, work_dir: Path, sandboxes_root: Path) -> None:
        self._directory = work_dir / "ids"
        self._sandboxes_root = sandboxes_root

    def recover(self, stored_id: str | None) -> tuple[str, ...]:
        """Return all ids, oldest first, with the stored one and those that only sandboxes show."""
        recorded = _names_by_age(self._directory)
        others = [*_names_by_age(self._sandboxes_root), *filter(None, [stored_id])]
        for agent_id in others:
            self.record(agent_id)
        return tuple(dict.fromkeys([*recorded, *others]))

    def record(self, agent_id: str) -> None:
        """Record an id. This blocks. After a failure the next start tries again, from the store."""
        if (path := self._directory / agent_id).exists():
            return
        try:
            self._directory.mkdir(exist_ok=True)
            path.touch()
            syncing.sync(self._directory)
        except OSError as error:
            _log.warning("Cannot record the agent's id: {}", error)


def _names_by_age(directory: Path) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(directory) as scan:
        entries = sorted(scan, key=lambda entry: entry.stat(follow_symlinks=False).st_mtime)
        return [entry.name for entry in entries if entry.name != "lost+found"]
    return []
