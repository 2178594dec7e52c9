"""The fetcher's step in a launch."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.config import DiskConfig
from runrig._internal.agent.isolators.disk.quota import sandbox_quota
from runrig._internal.agent.isolators.fetcher.cache import CacheSlot, FetcherCache
from runrig._internal.agent.isolators.fetcher.messages import FetchError, FetchRequest, FetchResult
from runrig._internal.agent.isolators.fetcher.uploads import UploadDownloader, UploadUnavailable
from runrig._internal.agent.isolators.interface import (
    Isolator,
    Launch,
    LaunchError,
    OnLimitation,
    Waiting,
)
from runrig._internal.base.logs import Logger
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig.wire import mesos

_MAX_NAME_BYTES = 255
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?[^\s']+")

_log = Logger(__name__)


class Fetcher(Isolator):
    """Fetches a launch's upload and then its URIs, one at a time, before the task starts."""

    def __init__(
        self,
        config: DiskConfig,
        work_dir: Path,
        cluster_certificates: str = "",
        leader: LeaderWatcher | None = None,
    ) -> None:
        self._config = config
        self._cluster_certificates = cluster_certificates
        cache_dir = config.fetcher_cache_dir or work_dir / "fetch"
        self.cache = FetcherCache(cache_dir, work_dir, config.fetcher_cache_size)
        self._uploads = UploadDownloader(leader, self.cache, work_dir)
        home = config.hadoop_home or os.environ.get("HADOOP_HOME")
        self._hadoop = os.path.join(home, "bin/hadoop") if home else "hadoop"

    async def recover(self, running: Mapping[str, Launch], report: OnLimitation) -> None:
        await asyncio.to_thread(self.cache.clear)

    def prepare(self, launch: Launch) -> Waiting:
        upload_id = launch.job.upload if launch.job else None
        wanted = (upload_id or launch.command.uris) and launch.kind != "inside"
        return self._fetch_all(launch, upload_id) if wanted else None

    async def _fetch_all(self, launch: Launch, upload_id: str | None) -> None:
        unpacked = await self._unpack_upload(launch, upload_id) if upload_id else 0
        for uri in launch.command.uris:
            try:
                unpacked += await self._fetch(launch, uri, unpacked)
            except FetchError as error:
                shown = _without_secrets(uri.value)[:300]
                message = f"Failed to fetch {shown!r}: {_without_secrets(str(error))}"
                _log.warning("Container {container_id}: {}", message, container_id=launch.id)
                raise LaunchError(message) from None

    async def _unpack_upload(self, launch: Launch, upload_id: str) -> int:
        try:
            async with self._uploads.opened(upload_id) as descriptor:
                request = self._request(
                    launch, mesos.CommandInfo.URI("upload.tar.gz"), 0, CacheSlot(None)
                )
                result = await _run_worker(dataclasses.replace(request, upload_file=descriptor))
            if result.failure:
                raise FetchError(result.failure)
        except (FetchError, UploadUnavailable) as error:
            message = f"Failed to fetch what was sent with --send: {error}"
            _log.warning("Container {container_id}: {}", message, container_id=launch.id)
            if isinstance(error, UploadUnavailable):
                raise LaunchError(message, "REASON_AGENT_DISCONNECTED") from None
            raise LaunchError(message) from None
        return result.unpacked

    async def _fetch(self, launch: Launch, uri: mesos.CommandInfo.URI, unpacked: int) -> int:
        """Fetch one URI, and return the bytes that it unpacked to. Earlier ones took `unpacked`."""
        async with contextlib.AsyncExitStack() as stack:
            slot = CacheSlot(None)
            if uri.cache and self.cache.capacity:
                key = (launch.account.uid if launch.account else None, uri.value)
                slot = await stack.enter_async_context(self.cache.slot(key))
            result = await _run_worker(self._request(launch, uri, unpacked, slot))
            if result.failure:
                raise FetchError(result.failure)
            slot.mode = result.cached_mode
            return result.unpacked

    def _request(
        self, launch: Launch, uri: mesos.CommandInfo.URI, unpacked: int, slot: CacheSlot
    ) -> FetchRequest:
        config, disk = self._config, _disk_of(launch)
        free = shutil.disk_usage(launch.sandbox).free
        enforced = disk and config.enforce_container_disk_quota
        return FetchRequest(
            uri=uri.value.strip(),
            name=_file_name(uri),
            executable=bool(uri.executable),
            extract=uri.extract is not False,
            sandbox=launch.sandbox,
            container_id=launch.id,
            volumes={os.path.normpath(each.target): each.source for each in launch.volumes},
            account=launch.account,
            stall_seconds=config.fetcher_stall_timeout,
            cluster_certificates=self._cluster_certificates,
            frameworks_home=config.frameworks_home or None,
            hadoop=self._hadoop,
            download_limit=min(disk, free) if enforced else free,
            disk=disk,
            unpacked=unpacked,
            cache_file=slot.descriptor,
            cache_limit=self.cache.capacity,
            cached_mode=slot.mode,
        )


def _disk_of(launch: Launch) -> int:
    """Return a container's quota in bytes, or its parent's if it has none."""
    own = sandbox_quota(launch.resources)
    return _disk_of(launch.parent) if launch.parent and not own else own


def _file_name(uri: mesos.CommandInfo.URI) -> str:
    """Return where in the sandbox a URI's file goes. Raises FetchError."""
    value = uri.value.strip()
    if any(character < " " for character in value + (uri.output_file or "")):
        raise FetchError("the URI or its output_file has a control character")
    if uri.output_file is not None:
        parts = uri.output_file.split("/")
        if uri.output_file.startswith("/") or ".." in parts or parts[-1] in ("", "."):
            raise FetchError(f"output_file {uri.output_file[:200]!r} is not a file in the sandbox")
        return uri.output_file
    _, separator, rest = value.partition("://")
    name = (rest.partition("/")[2] if separator else value).rpartition("/")[2]
    if name in ("", ".", "..") or len(name.encode()) > _MAX_NAME_BYTES:
        raise FetchError("the URI does not end in a name that a file can have; give output_file")
    return name


def _without_secrets(text: str) -> str:
    """Hide the passwords and query strings of the URIs in a text."""
    return _QUERY.sub("?...", _CREDENTIALS.sub("...@", text))


async def _run_worker(request: FetchRequest) -> FetchResult:
    """Run a worker for one request, and kill its process group when it has answered."""
    worker = await programs.start_worker(
        "runrig._internal.agent.isolators.fetcher.worker",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        pass_fds=[file for file in (request.cache_file, request.upload_file) if file is not None],
    )
    assert worker.stdin and worker.stdout
    try:
        worker.stdin.write(json.dumps(dataclasses.asdict(request)).encode() + b"\n")
        answer = await worker.stdout.readline()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.stdin.close()
        await worker.wait()
    if not answer:
        raise FetchError("the fetcher was killed, or failed; the agent's log may say why")
    return FetchResult(**json.loads(answer))
