"""The logs and results that a job keeps on its user's own file system.

All of this is done with that user's rights, and in a process that only its own task waits for.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import stat
import time
from contextlib import suppress

from runrig._internal.jobs import job_layout
from runrig._internal.supervisor.linux.privileges import StartFailure, doing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from runrig._internal.supervisor.messages import JobTaskSettings

_LONGEST_RECORD = 2**16
_COUNTING_SECONDS = 2.0


def prepare(job: JobTaskSettings) -> None:
    """Make the user's logs and results directory, and record where they are in the sandbox.

    The sandbox is the working directory.
    """
    places: dict[str, object] = {}
    if results := job.results:  # First, since a log may lie in it.
        with doing(f"put its results in {results[-300:]!r}"):
            _claim(results, job.key)
        places["results"] = results
    for stream, path in job.logs.items():
        if path:
            with doing(f"write its log to {path[-300:]!r}"), open(open_log(path), "ab", 0) as log:
                places[stream] = {"path": path, "start": os.fstat(log.fileno()).st_size}
    if places:
        with doing("record where its output is"):
            _record(job_layout.PLACES, places)


def open_log(path: str) -> int:
    """Open a user's log to append to, creating it and its directory. A pipe is refused."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
    with suppress(FileNotFoundError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            raise OSError(errno.EINVAL, "It is a pipe, and a log must be a file")
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, flags, 0o666)


def record_ends(
    sandbox: str, ends: dict[str, dict[str, Any] | None], is_taken_over: bool, has_ended: bool
) -> None:
    """Record in the sandbox where the task's output ends in the user's logs.

    `ends` has, by path, the `end` and `check` of what this relay wrote, if it wrote a byte. A
    reader that finds no end reads to the end of the file, so a failure here loses nothing.
    """
    path = f"{sandbox}/{job_layout.PLACES}"
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            places = json.loads(file.read(_LONGEST_RECORD))
        for place in filter(None, map(places.get, job_layout.LOGS)):
            if (end := ends[place["path"]]) is not None:
                place.update(end)
            elif "end" not in place:
                place["end"] = os.stat(place["path"]).st_size if is_taken_over else place["start"]
        if has_ended and "results" in places:
            places["result_files"] = _count_entries(places["results"])
        _record(path, places)


def _count_entries(top: str) -> int:
    """Count a tree's entries for a short while. Readers take the result for a lower bound."""
    count, waiting, deadline = 0, [top], time.monotonic() + _COUNTING_SECONDS
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as scan:
            for entry in scan:
                if time.monotonic() > deadline:
                    return count
                count += not entry.name.startswith(".nfs")  # NFS's name for a file about to go.
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return count


def _record(path: str, places: dict[str, object]) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{path}.new")
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
        file.write(json.dumps(places).encode())
    os.rename(f"{path}.new", path)


def _claim(directory: str, key: str) -> None:
    """Make a results directory and mark it as this job's, or refuse if it is another's.

    The marker `DIR/.runrig/INDEX` says whose `DIR/INDEX` is, for as long as that exists.
    """
    outer = os.path.realpath(os.path.dirname(directory))
    while outer != "/":
        if os.path.basename(outer).isdecimal() and os.path.isdir(outer):
            with suppress(OSError), open(_marker_of(outer), "rb") as file:
                _refuse_if_anothers(outer, file.read(64), key)
        outer = os.path.dirname(outer)
    os.makedirs(os.path.dirname(_marker_of(directory)), exist_ok=True)
    with open(os.open(_marker_of(directory), os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0) as marker:
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.lockf(marker, fcntl.LOCK_EX)
        holder = marker.read(64)
        if holder.strip() != key.encode():
            if os.path.lexists(directory):
                _refuse_if_anothers(directory, holder, key)
                if os.listdir(directory):
                    raise StartFailure(
                        f"Cannot put its results in {directory[-300:]!r}: it holds files that are "
                        "not this job's; move it away, or choose another --results"
                    )
            marker.seek(0)
            marker.write(f"{key}\n".encode())
            marker.truncate()
        os.makedirs(directory, exist_ok=True)


def _marker_of(directory: str) -> str:
    outer, index = os.path.split(directory)
    return os.path.join(outer, job_layout.METADATA, index)


def _refuse_if_anothers(directory: str, holder: bytes, key: str) -> None:
    if (other := holder.decode(errors="replace").strip()) and other != key:
        raise StartFailure(
            f"Cannot put its results in {directory[-300:]!r}: that belongs to another job "
            f"({other.partition('-')[0]}); move it away, or choose another --results"
        )
