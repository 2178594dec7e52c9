"""What the supervisor knows of each container, kept in a file for the next supervisor.

The file has a line of JSON for its format and the machine's boot, and then one for each change to a
container's entry. Earlier releases wrote the same format, so these keys keep their spelling:

    pid, birth, durable   It has started; `birth` is the process's start time. Begins a new entry.
    job, logs             Its `JobTaskSettings`, and the pipes and the relay of its output.
    paused, input_ended   For a job's task: since when it is paused; that its input is complete.
    exit                  Its `ContainerEnded` so far, while other processes or the logs finish.
    wait_status, ...      The fields of `ContainerEnded`. With `wait_status`, it has ended.
    forgotten             Drops the entry.

Lines are appended, and not synced while an agent is there to store the ends. When the file has
grown long, or a write has failed, it is written anew from memory.
"""

from __future__ import annotations

import json
import os
import signal
from contextlib import suppress

from runrig._internal.supervisor.messages import ContainerEnded

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    Entry = dict[str, Any]

FORMAT = 1
FILE = "journal"
_SPARE_LINES = 3000
_SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
_SHELL_OFFSET = 128
# A shell whose child is signalled first can exit with 0 before it is signalled itself.
_TOGETHER_SECONDS = 1.0


class JournalError(Exception):
    """The file cannot be used. The text is to follow the file's path."""


class Journal:
    """The entries in memory, by container, and the file that mirrors them."""

    def __init__(self, strict: bool) -> None:
        self._boot = this_boot()
        self.entries: dict[str, Entry] = {}
        self._file: int | None = None  # None while the file is behind, as on a full disk.
        self._lines = 0
        with suppress(FileNotFoundError), open(FILE, "rb") as journal:
            self._load(journal.read().split(b"\n")[:-1], strict)
        self.rewrite()

    @property
    def is_behind(self) -> bool:
        """Whether the file lacks changes, because it could not be written."""
        return self._file is None

    def running(self) -> list[Entry]:
        """Return the entries of the containers that have not ended."""
        return [entry for entry in self.entries.values() if not _has_ended(entry)]

    def ended(self) -> list[ContainerEnded]:
        """Return the ends that the agent has not yet told the supervisor to forget."""
        return list(map(ContainerEnded.from_dict, filter(_has_ended, self.entries.values())))

    def note(self, container_id: str, change: Entry) -> None:
        """Apply a change to a container's entry, and append it to the file."""
        self._apply(change := {"id": container_id, **change})
        if self._file is None:
            return
        line, self._lines = _line(change), self._lines + 1
        with suppress(OSError):
            is_short = self._lines < _SPARE_LINES + 4 * len(self.entries)
            if os.write(self._file, line) == len(line) and is_short:
                return
        os.close(self._file)
        self._file = None
        self.rewrite()

    def sync(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.fsync(self._file)

    def rewrite(self) -> None:
        """Replace the file with one line for each entry. After a failure it stays behind."""
        lines = [{"format": FORMAT, "boot": self._boot}, *self.entries.values()]
        with suppress(OSError):
            with open(f"{FILE}.new", "wb") as file:
                file.writelines(map(_line, lines))
                file.flush()
                if self.entries:
                    os.fsync(file)
            os.rename(file.name, FILE)
            self._file, self._lines = os.open(FILE, os.O_WRONLY | os.O_APPEND), len(lines)

    def _apply(self, change: Entry) -> None:
        if change.get("forgotten"):
            self.entries.pop(change["id"], None)
        elif "pid" in change:
            self.entries[change["id"]] = change
        else:
            self.entries.setdefault(change["id"], {}).update(change)

    def _load(self, lines: list[bytes], strict: bool) -> None:
        """Replay the file's lines, and drop the containers that cannot be running any more.

        A loss of power can garble any line, so after a reboot what is legible will do.
        """
        has_rebooted = False
        for number, line in enumerate(lines, 1):
            try:
                change = json.loads(line)
                if number > 1:
                    self._apply(change)
                elif change["format"] > FORMAT:
                    raise JournalError(f"has format {change['format']}, from a newer release")
                else:
                    has_rebooted = change["boot"] != self._boot
            except (ValueError, KeyError, TypeError, AttributeError):
                if strict and not has_rebooted:
                    raise JournalError(
                        f"is damaged at line {number}; --no-strict gives up the tasks that need it"
                    ) from None
        for container_id, entry in list(self.entries.items()):
            can_adopt = not has_rebooted and {"pid", "birth"} <= entry.keys()
            if not (_has_ended(entry) or can_adopt):
                del self.entries[container_id]
        if has_rebooted:
            for container_id in ended_by_shutdown(self.entries):
                del self.entries[container_id]


def this_boot() -> str:
    """Return the id that the kernel has given this boot of the machine."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def running_in(journal: bytes) -> set[str]:
    """Return the ids of the containers that a journal's content has as running.

    It may be any supervisor's, and in the middle of a write, so what is illegible is passed over.
    """
    ids: set[str] = set()
    for line in journal.splitlines():
        with suppress(ValueError, LookupError, TypeError):
            if _has_ended(change := json.loads(line)):
                ids.discard(str(change["id"]))
            elif "pid" in change:
                ids.add(str(change["id"]))
    return ids


def as_of_another_boot(journal: bytes) -> bytes:
    """Return a journal's content, changed so that none of its processes is taken to be running."""
    return journal.replace(this_boot().encode(), b"elsewhere", 1)


def ended_by_shutdown(entries: Mapping[str, Entry]) -> list[str]:
    """Return the containers, from before a reboot, whose exits the shutdown may have caused.

    A shutdown sends SIGTERM to every process, and a task may answer by exiting with 0. So an exit
    that no agent saw, and that came together with one which SIGTERM could explain, is not to be
    believed. The task then counts as lost with its machine.
    """
    unseen = {container_id: entry for container_id, entry in entries.items() if _is_in_doubt(entry)}
    signs = [entry["unattended_at"] for entry in unseen.values() if _fits_sigterm(entry)]
    return [
        container_id
        for container_id, entry in unseen.items()
        if any(abs(entry["unattended_at"] - sign) < _TOGETHER_SECONDS for sign in signs)
    ]


def _is_in_doubt(entry: Entry) -> bool:
    has_finished = entry.get("is_done") and entry.get("wait_status") == 0
    has_own_cause = any(entry.get(key) for key in ("was_terminated", "expired", "failure", "fault"))
    return entry.get("unattended_at") is not None and not (has_finished or has_own_cause)


def _fits_sigterm(entry: Entry) -> bool:
    if entry.get("catches_sigterm") or (status := entry.get("wait_status")) is None:
        return True
    if os.WIFSIGNALED(status):
        return os.WTERMSIG(status) in _SHUTDOWN_SIGNALS
    return os.WEXITSTATUS(status) - _SHELL_OFFSET in _SHUTDOWN_SIGNALS


def _has_ended(entry: Entry) -> bool:
    return "wait_status" in entry  # Even if that is None.


def _line(change: Entry) -> bytes:
    return json.dumps(change).encode() + b"\n"
