"""Keeping a task's TMPDIR short, by a link to its sandbox, wherever the work directory is.

A Unix socket's path holds 107 bytes, and programs make theirs in TMPDIR: Python's
multiprocessing, and so PyTorch's data loader, adds 32 to it.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Mapping

from runrig._internal.agent.isolators.interface import Isolator, Launch, OnLimitation
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import job_layout

_MAX_TMPDIR_BYTES = 64

_log = Logger(__name__)


def link_path_for(sandbox: str) -> str:
    """Return the path of a sandbox's link. A task may have named files by it, though it is gone."""
    key_and_task = "/".join(sandbox.split("/")[-2:])
    return f"{_directory()}/{hashlib.sha256(os.fsencode(key_and_task)).hexdigest()[:16]}"


class TmpdirLinks(Isolator):
    """Points a long TMPDIR through a short link, for as long as a job's task runs."""

    def __init__(self, jobs_root: str) -> None:
        self._jobs_root = jobs_root
        self._has_warned = False

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        in_use = {launch.sandbox for launch in running.values()}
        for launch in filter(_is_too_long, running.values()):  # `runrig exec` copies the variable.
            link = link_path_for(launch.sandbox)
            if launch.environment.get("TMPDIR") == _tmpdir(launch.sandbox) and os.path.islink(link):
                launch.environment["TMPDIR"] = _tmpdir(link)
        with contextlib.suppress(OSError):
            _check_is_ours(_directory())
            for name in os.listdir(_directory()):
                with contextlib.suppress(OSError):  # Other agents have theirs here too.
                    sandbox = os.readlink(f"{_directory()}/{name}")
                    if sandbox.startswith(f"{self._jobs_root}/") and sandbox not in in_use:
                        _unlink(sandbox)

    def prepare(self, launch: Launch) -> None:
        if not _is_too_long(launch) or launch.environment.get("TMPDIR") != _tmpdir(launch.sandbox):
            return
        link = link_path_for(launch.sandbox)
        if _is_hidden(link, launch):
            return
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(_directory(), 0o711)
                os.chmod(_directory(), 0o711)
            _check_is_ours(_directory())
            os.symlink(launch.sandbox, link)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Tasks' TMPDIR may be too long for a Unix socket: {}", error)
        else:
            launch.environment["TMPDIR"] = _tmpdir(link)

    def destroy(self, launch: Launch) -> None:
        if _is_too_long(launch):
            with contextlib.suppress(OSError):
                _check_is_ours(_directory())
                _unlink(launch.sandbox)


def _directory() -> str:
    uid = os.geteuid()
    return f"{'/var/tmp' if uid else '/run'}/runrig-{uid}"


def _tmpdir(sandbox: str) -> str:
    return f"{sandbox}/{job_layout.TEMPORARY}"


def _is_too_long(launch: Launch) -> bool:
    is_long = len(os.fsencode(_tmpdir(launch.sandbox))) > _MAX_TMPDIR_BYTES
    return is_long and launch.job is not None and launch.parent is None


def _is_hidden(link: str, launch: Launch) -> bool:
    """Whether something that is mounted for the task would cover the link."""
    targets = [each.target for each in launch.volumes]
    if launch.container:
        targets += [each.container_path for each in launch.container.volumes]
    return any(link.startswith(f"{os.path.normpath(target)}/") for target in targets)


def _check_is_ours(directory: str) -> None:
    status = os.lstat(directory)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"{directory} is not a directory of the agent's user alone")


def _unlink(sandbox: str) -> None:
    if os.readlink(link := link_path_for(sandbox)) == sandbox:
        os.unlink(link)
