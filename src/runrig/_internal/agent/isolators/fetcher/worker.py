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


def _fetch(order: FetchRequest) -> FetchResult:
    if order.upload_file is not None:
        with open(order.upload_file, "rb") as upload:
            upload.seek(0)
            return FetchResult(unpacked=_unpack(order, upload))
    _make_way(order)
    sources.download(order)
    if os.path.isdir(order.name):  # Hadoop copies directories too.
        return FetchResult()
    with open(order.name, "rb") as file:
        cached_mode = _fill_cache(order, file)
        if order.executable:
            os.chmod(order.name, 0o755)
        elif order.extract and archives.is_archive(order.name):
            return FetchResult(unpacked=_unpack(order, file), cached_mode=cached_mode)
    return FetchResult(cached_mode=cached_mode)


def _make_way(order: FetchRequest) -> None:
    """An earlier archive may have left a link to anywhere. Only a volume's may lead outside."""
    directory = os.path.normpath(os.path.dirname(order.name))
    is_in_a_volume = any(
        f"{directory}/".startswith(f"{place}/")
        and os.path.islink(place)
        and os.readlink(place) == source
        for place, source in order.volumes.items()
    )
    if not (is_in_a_volume or archives.stays_inside(directory)):
        raise FetchError(f"output_file {order.name[:200]!r} leads outside the sandbox, by a link")
    os.makedirs(directory, exist_ok=True)


def _fill_cache(order: FetchRequest, file: BinaryIO) -> int | None:
    status = os.fstat(file.fileno())
    if order.cache_file is None or order.cached_mode is not None:
        return None
    if status.st_size > order.cache_limit:
        return None
    try:
        with open(order.cache_file, "wb") as cache:
            cache.writelines(sources.slices_of(file.fileno()))
    except OSError:  # A full cache must not fail the task.
        return None
    return stat.S_IMODE(status.st_mode)


def _unpack(order: FetchRequest, archive: BinaryIO) -> int:
    if order.cache_file is not None:  # As in Mesos, only what a cached archive holds is left.
        os.unlink(order.name)
    # Headers and dictionaries can claim any size, and the libraries believe them.
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > _UNPACKING_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_UNPACKING_MEMORY_BYTES, ceiling))
    room = shutil.disk_usage(".").free // 2
    too_large = "the archive unpacks to more than half of the agent's free disk"
    if order.disk:
        room = order.disk - order.unpacked
        too_large = (
            f"the archive unpacks to more than the task's disk of {order.disk / 2**20:g} MB; "
            "ask for more disk"
        )
    return archives.unpack(archive, order.name, room, too_large)


def _outcome_of(order: FetchRequest) -> FetchResult:
    try:
        os.umask(0o022)
        os.fchdir(open_sandbox(order.sandbox, order.container_id))
        if order.account:
            become(Account(*order.account))
        return _fetch(order)
    except FetchError as error:
        return FetchResult(failure=str(error))
    except OSError as error:
        where = f": {str(error.filename)[:200]!r}" if error.filename else ""
        return FetchResult(failure=f"{error.strerror or error}{where}")


def _end_with_the_agent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    order = FetchRequest(**json.loads(sys.stdin.buffer.readline()))
    codecs.lookup("cp437")  # Of names in zip files; loaded while it can be.
    watcher = threading.Thread(target=_end_with_the_agent, daemon=True)
    watcher.start()
    print(json.dumps(dataclasses.asdict(_outcome_of(order))), flush=True)
    watcher.join()


if __name__ == "__main__":
    _main()
