"""The agent's flags for the fetcher, sandboxes and volumes."""

import os
from dataclasses import dataclass
from pathlib import Path

from runrig._internal.flags import Parser, flag, parsers

# Mesos's default for these is the empty string.
_DIRECTORY = Parser("PATH", lambda text: text and os.fspath(parsers.PATH.parse(text)))
_FRACTION = parsers.number(0, 1)


@dataclass(frozen=True, kw_only=True)
class DiskConfig:
    fetcher_cache_dir: Path | None = flag(
        None, parsers.PATH, "Where the fetcher keeps its cache; by default in --work_dir."
    )
    fetcher_cache_size: int = flag(
        2 * 2**30, parsers.BYTES, "The most that the fetcher's cache holds; 0B turns it off."
    )
    fetcher_stall_timeout: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How long a download may bring nothing before it fails."
    )
    frameworks_home: str = flag("", _DIRECTORY, "Where URIs that are relative paths begin.")
    hadoop_home: str = flag(
        "", _DIRECTORY, "Where bin/hadoop is, if not in HADOOP_HOME or as hadoop on the PATH."
    )
    gc_delay: float = flag(
        7 * 86400.0,
        parsers.DURATION,
        "The longest that an ended task's sandbox is kept. Of a job's, only the scratch goes.",
    )
    gc_disk_headroom: float = flag(
        0.1,
        _FRACTION,
        "The part of the disk to keep free, by removing sandboxes and jobs' scratch sooner.",
    )
    gc_non_executor_container_sandboxes: bool = flag(
        False, parsers.BOOLEAN, "Remove nested containers' sandboxes while their parent runs, too."
    )
    disk_watch_interval: float = flag(
        60.0, parsers.POSITIVE_DURATION, "How often to see how full the work directory's disk is."
    )
    container_disk_watch_interval: float = flag(
        15.0, parsers.POSITIVE_DURATION, "How often to measure each running sandbox and volume."
    )
    enforce_container_disk_quota: bool = flag(
        False, parsers.BOOLEAN, "Kill a task whose sandbox or volume holds more than its disk."
    )
    max_log_size: int | None = flag(
        None,
        parsers.BYTES,
        "How much of the end of each stdout and stderr of a service or a framework's task is "
        "kept; 0B keeps all. By default 256MB, or a twentieth of the work directory's disk if "
        "that is less.",
    )
    enforce_volume_size: bool = flag(
        False, parsers.BOOLEAN, "Give each new persistent volume a file system of its own size."
    )
