"""The endpoints and operator calls that the master and the agent both have."""

import asyncio
import logging
import os
import stat
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.base.units import parse_duration
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import (
    OK,
    Handler,
    HttpRequest,
    HttpResponse,
    Reply,
    Sliced,
)
from runrig._internal.net.http_server.routes import Router
from runrig._internal.server.api.documents import Document, Rows, v0_reply, v1_reply
from runrig._internal.server.api.files import Files, Locate
from runrig._internal.server.api.loop_lag import LoopLagMeter
from runrig._internal.server.api.prometheus import Exporter
from runrig.wire import MESOS_VERSION, mesos
from runrig.wire._schema import WireMessage
from runrig.wire.codec import MediaType

CALLS = frozenset(
    {
        "GET_HEALTH",
        "GET_FLAGS",
        "GET_VERSION",
        "GET_METRICS",
        "GET_LOGGING_LEVEL",
        "SET_LOGGING_LEVEL",
        "LIST_FILES",
        "READ_FILE",
    }
)


class CommonEndpoints:
    """Serves health, version, flags, metrics, the logging level and files.

    `response` is the server's v1 Response class. `problem` returns a sentence while the server is
    not healthy. Make this on the running loop, and close it.
    """

    def __init__(
        self,
        response: type[WireMessage],
        flags: dict[str, str],
        metrics: Callable[[], dict[str, float]],
        locate: Locate = lambda _: None,
        problem: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._problem = problem
        self._response = response
        self._flags = flags
        self._own_metrics = metrics
        self._locate = locate
        self._verbosity = _Verbosity()
        self._pauses = LoopLagMeter()
        self.exporter = Exporter(self._pauses)

    def close(self) -> None:
        self._verbosity.restore()
        self._pauses.close()

    def add_routes(self, router: Router) -> None:
        router.add("/health", self._health, access=Access.PUBLIC)
        router.add(
            "/version",
            lambda request: v0_reply(request, {"version": MESOS_VERSION}),
            access=Access.PUBLIC,
        )
        router.add("/logging/toggle", self._toggle_logging, access=Access.WRITE)
        readers: dict[str, Handler] = {
            "/flags": self._show_flags,
            "/metrics/snapshot": lambda request: v0_reply(request, self._metrics()),
            "/metrics": self.exporter,
            "/files/browse": self._browse,
            "/files/read": self._read,
            "/files/download": self._download,
        }
        for path, handler in readers.items():
            router.add(path, handler, access=Access.READ)

    def answer(self, caller: Caller, call: Any, media_type: MediaType) -> Reply | Awaitable[Reply]:
        """Answer a master's or an agent's Call, whose type is one of `CALLS`."""
        if call.type == "GET_FLAGS":
            caller.require("view_flags")
        if call.type == "SET_LOGGING_LEVEL":
            caller.require("set_log_level")
            wanted = required(call.set_logging_level, "set_logging_level")
            self._verbosity.set(wanted.level, wanted.duration.nanoseconds / 1e9)
            return OK
        if call.type in ("LIST_FILES", "READ_FILE"):
            return self._answer_from_disk(Files(self._locate, caller), call, media_type)
        return self._reply(call.type, self._body(call.type), media_type)

    def _body(self, kind: str) -> Document:
        match kind:
            case "GET_HEALTH":
                return {"healthy": self._problem() is None}
            case "GET_FLAGS":
                return {"flags": [mesos.Flag(*flag) for flag in self._flags.items()]}
            case "GET_VERSION":
                return {"version_info": mesos.VersionInfo(MESOS_VERSION)}
            case "GET_METRICS":
                metrics = list(self._metrics().items())
                return {"metrics": Rows(metrics, lambda metric: mesos.Metric(*metric))}
        assert kind == "GET_LOGGING_LEVEL"
        return {"level": self._verbosity.level}

    async def _answer_from_disk(self, files: Files, call: Any, media_type: MediaType) -> Reply:
        if call.type == "LIST_FILES":
            path = required(call.list_files, "list_files").path
            infos = await asyncio.to_thread(files.browse, path)
            return self._reply(call.type, {"file_infos": Rows(infos)}, media_type)
        part = required(call.read_file, "read_file")
        found = await asyncio.to_thread(files.read, part.path, part.offset, part.length)
        return self._reply(call.type, {"size": found.size, "data": found.data}, media_type)

    def _reply(self, kind: str, body: Document, media_type: MediaType) -> Reply:
        return v1_reply(self._response, {"type": kind, kind.lower(): body}, media_type)

    def _metrics(self) -> dict[str, float]:
        page = os.sysconf("SC_PAGE_SIZE")
        loads = zip((1, 5, 15), os.getloadavg(), strict=True)
        return {
            **self._own_metrics(),
            **{f"system/load_{minutes}min": load for minutes, load in loads},
            "system/cpus_total": float(os.sysconf("SC_NPROCESSORS_ONLN")),
            "system/mem_free_bytes": float(page * os.sysconf("SC_AVPHYS_PAGES")),
            "system/mem_total_bytes": float(page * os.sysconf("SC_PHYS_PAGES")),
            "event_loop/worst_pause_secs": self._pauses.worst,
        }

    def _health(self, _: HttpRequest) -> Reply:
        problem = self._problem()
        return HttpResponse.text(503, problem) if problem else OK

    def _show_flags(self, request: HttpRequest) -> Reply:
        request.caller.require("view_flags")
        return v0_reply(request, {"flags": self._flags})

    def _files_for(self, request: HttpRequest) -> Files:
        return Files(self._locate, request.caller)

    def _toggle_logging(self, request: HttpRequest) -> Reply:
        query = request.query
        if query.keys() & {"level", "duration"}:
            request.caller.require("set_log_level")
            try:
                seconds = parse_duration(_parameter(query, "duration"))
            except ValueError as error:
                raise Refusal(f"duration: {error}") from None
            self._verbosity.set(_integer("level", _parameter(query, "level"), 0), seconds)
        return HttpResponse.text(200, str(self._verbosity.level))

    async def _browse(self, request: HttpRequest) -> Reply:
        infos = await asyncio.to_thread(
            self._files_for(request).browse, _parameter(request.query, "path")
        )
        return v0_reply(request, Rows(infos, _v0_file))

    async def _read(self, request: HttpRequest) -> Reply:
        """Answer /files/read.

        An offset of -1 asks for the size, and a length of -1 for as much as may be read. With
        `missing=empty` the page follows a job's log, which goes if the task writes nothing.
        """
        query = request.query
        path = _parameter(query, "path")
        offset, length = (_integer(key, query.get(key, "-1"), -1) for key in ("offset", "length"))
        part = (0, 0) if offset < 0 else (offset, None if length < 0 else length)
        try:
            data, size, start = await asyncio.to_thread(self._files_for(request).read, path, *part)
        except Refusal as refusal:
            if refusal.code is not ErrorCode.NOT_FOUND or query.get("missing") != "empty":
                raise
            data, size, start = b"", 0, 0
        offset = size if offset < 0 else min(offset, size)
        answer = {"data": data.decode(errors="replace"), "offset": offset}
        return v0_reply(request, answer | ({"start": start} if start else {}))

    async def _download(self, request: HttpRequest) -> Reply:
        path = _parameter(request.query, "path")
        slices = await asyncio.to_thread(self._files_for(request).download, path)
        name = urllib.parse.quote(os.path.basename(path), safe="")
        disposition = f"attachment; filename*=UTF-8''{name}"
        return Sliced(slices, "application/octet-stream", {"Content-Disposition": disposition})


def _parameter(query: dict[str, str], name: str) -> str:
    if not query.get(name):
        raise Refusal(f"The query needs {name}=VALUE")
    return query[name]


def _integer(name: str, text: str, lowest: int) -> int:
    try:
        if (number := int(text)) >= lowest:
            return number
    except ValueError:
        pass
    raise Refusal(f"{name} must be a whole number from {lowest} up, not {text[:40]!r}")


def _v0_file(info: mesos.FileInfo) -> Document:
    assert info.mtime and info.mode is not None
    return {
        "path": info.path,
        "nlink": info.nlink,
        "size": info.size,
        "mtime": float(info.mtime.nanoseconds // 10**9),
        "mode": stat.filemode(info.mode),
        "uid": info.uid,
        "gid": info.gid,
    }


class _Verbosity:
    """Mesos's logging level. Any above 0 turns on debug messages, for a time."""

    def __init__(self) -> None:
        self.level = 0
        self._logger = logging.getLogger("runrig")
        self._usual = self._logger.level
        self._expiry: asyncio.TimerHandle | None = None

    def set(self, level: int, seconds: float) -> None:
        if level >= 2**32:
            raise Refusal(f"level must be below {2**32}")
        self.restore()
        if level:
            self.level = level
            self._logger.setLevel(logging.DEBUG)
            self._expiry = asyncio.get_running_loop().call_later(seconds, self.restore)

    def restore(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._logger.setLevel(self._usual)
        self.level, self._expiry = 0, None
