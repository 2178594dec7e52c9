"""The program that fetches one URI, as the task's user.

It reads a `FetchRequest` from standard input and writes a `FetchResult`. It leads a process group,
which it kills when standard input closes, so nothing outlives a cancelled fetch or a killed agent.
"""

import bz2  # noqa: F401 (the task's user may be unable to read Python's library later)
import codecs
import dataclasses
import json
import os
import resource
import shutil
import signal
import stat
import sys
import threading
from typing import BinaryIO

from runrig._internal.agent.host.users import Account, become
from runrig._internal.agent.isolators.fetcher import archives, sources
from runrig._internal.agent.isolators.fetcher.messages import FetchError, FetchRequest, FetchResult
from runrig._internal.supervisor.linux.privileges import open_sandbox

_UNPACKING_MEMORY_BYTES = 2**30


def _fetch(request: FetchRequest) -> FetchResult:
    if request.upload_file is not None:
        with open(request.upload_file, "rb") as upload:
            upload.seek(0)
            return FetchResult(unpacked=_unpack(request, upload))
    _make_parents(request)
    sources.download(request)
    if os.path.isdir(request.name):  # Hadoop copies directories too.
        return FetchResult()
    with open(request.name, "rb") as file:
        cached_mode = _fill_cache(request, file)
        if request.executable:
            os.chmod(request.name, 0o755)
        elif request.extract and archives.is_archive(request.name):
            return FetchResult(unpacked=_unpack(request, file), cached_mode=cached_mode)
    return FetchResult(cached_mode=cached_mode)


def _make_parents(request: FetchRequest) -> None:
    """Make the directory of the file to fetch, which must be in the sandbox or in a volume.

    An earlier archive may have left a link to anywhere.
    """
    directory = os.path.normpath(os.path.dirname(request.name))
    is_in_a_volume = any(
        f"{directory}/".startswith(f"{place}/")
        and os.path.islink(place)
        and os.readlink(place) == source
        for place, source in request.volumes.items()
    )
    if not (is_in_a_volume or archives.stays_inside(directory)):
        raise FetchError(f"output_file {request.name[:200]!r} leads outside the sandbox, by a link")
    os.makedirs(directory, exist_ok=True)


def _fill_cache(request: FetchRequest, file: BinaryIO) -> int | None:
    """Copy a new download into the cache, and return its mode. None if it was not cached."""
    status = os.fstat(file.fileno())
    if request.cache_file is None or request.cached_mode is not None:
        return None
    if status.st_size > request.cache_limit:
        return None
    try:
        with open(request.cache_file, "wb") as cache:
            cache.writelines(sources.slices_of(file.fileno()))
    except OSError:  # A full cache must not fail the task.
        return None
    return stat.S_IMODE(status.st_mode)


def _unpack(request: FetchRequest, archive: BinaryIO) -> int:
    if request.cache_file is not None:  # As in Mesos, only what a cached archive holds is left.
        os.unlink(request.name)
    # Headers and dictionaries can claim any size, and the libraries believe them.
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > _UNPACKING_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_UNPACKING_MEMORY_BYTES, ceiling))
    max_bytes = shutil.disk_usage(".").free // 2
    too_large = "the archive unpacks to more than half of the agent's free disk"
    if request.disk:
        max_bytes = request.disk - request.unpacked
        too_large = (
            f"the archive unpacks to more than the task's disk of {request.disk / 2**20:g} MB; "
            "ask for more disk"
        )
    return archives.unpack(archive, request.name, max_bytes, too_large)


def _run(request: FetchRequest) -> FetchResult:
    """Enter the sandbox, become the user and fetch. A failure is part of the result."""
    try:
        os.umask(0o022)
        os.fchdir(open_sandbox(request.sandbox, request.container_id))
        if request.account:
            become(Account(*request.account))
        return _fetch(request)
    except FetchError as error:
        return FetchResult(failure=str(error))
    except OSError as error:
        where = f": {str(error.filename)[:200]!r}" if error.filename else ""
        return FetchResult(failure=f"{error.strerror or error}{where}")


def _exit_with_agent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    request = FetchRequest(**json.loads(sys.stdin.buffer.readline()))
    codecs.lookup("cp437")  # Of names in zip files; loaded while it can be.
    watcher = threading.Thread(target=_exit_with_agent, daemon=True)
    watcher.start()
    print(json.dumps(dataclasses.asdict(_run(request))), flush=True)
    watcher.join()


if __name__ == "__main__":
    _main()
