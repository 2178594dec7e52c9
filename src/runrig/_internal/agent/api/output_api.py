"""`POST /internal/output`: the logs and results of many of a job's tasks, in one answer.

`jobs.output.frames` has the answer's format. Sandboxes are read in threads, a slice at a
time, so a client that reads slowly holds no thread.
"""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Annotated, Literal, NamedTuple

import msgspec

from runrig._internal.agent.api.user_files import UserFiles, UserFilesError
from runrig._internal.agent.isolators.job_output.tmpdir_links import link_path_for
from runrig._internal.agent.storage.sandboxes import sandbox_owner
from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import job_layout
from runrig._internal.jobs.output import frames, sources
from runrig._internal.jobs.output.frames import Frame
from runrig._internal.jobs.output.links import LinkResolver
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import Awaited, HttpRequest, HttpResponse, Reply
from runrig._internal.net.http_server.routes import POST, Router
from runrig._internal.server.api.files import Locate

_BINARY = "application/octet-stream"
_MAX_THREADS = 32
_MAX_REQUEST_BYTES = 2**20
_MISSING = (Frame(frames.MISSING), Frame(frames.END))
_Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _RequestedPart(msgspec.Struct, frozen=True):
    """One task's stdout, stderr or results, as the client asks for it."""

    sandbox: str
    name: Literal["stdout", "stderr", "results"]
    offset: _Offset = 0
    is_capped: bool = False  # A hole at the log's start is what the cap dropped.
    is_elsewhere: bool = False  # It is in the user's own file.


class _OutputRequest(msgspec.Struct, frozen=True):
    """The request's body. `key` is the job's."""

    key: str
    parts: Annotated[list[_RequestedPart], msgspec.Meta(max_length=frames.MAX_PARTS)]


class _LogLocation(msgspec.Struct, frozen=True):
    """The span of a user's own file that holds a task's log."""

    path: str
    start: _Offset = 0
    end: _Offset | None = None
    check: tuple[_Offset, int] | None = None


class _ExternalLocations(msgspec.Struct, frozen=True):
    """The file `job_layout.PLACES`, which says what output is outside the sandbox."""

    stdout: _LogLocation | None = None
    stderr: _LogLocation | None = None
    results: str | None = None
    result_files: _Offset = 0


class _OpenSandbox(NamedTuple):
    """A sandbox that exists, and that the caller may read."""

    path: str
    uid: int  # The directory's owner, whom no task can change.
    sandbox: sources.SandboxReader


class OutputApi:
    """Streams the output of jobs' tasks.

    `image_sandbox` is the path at which a task with an image sees its sandbox.
    """

    def __init__(self, locate: Locate, image_sandbox: str) -> None:
        self._locate, self._image_sandbox = locate, image_sandbox
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "output")
        self._user_files = UserFiles()

    def add_routes(self, router: Router) -> None:
        router.add(frames.ROUTE, self._answer, POST, access=Access.READ)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._user_files.close()

    async def _answer(self, request: HttpRequest) -> Reply:
        if len(request.body) > _MAX_REQUEST_BYTES:
            raise Refusal(
                f"The body is over the limit of {_MAX_REQUEST_BYTES >> 20} MiB", ErrorCode.TOO_LARGE
            )
        try:
            wanted = msgspec.json.decode(request.body, type=_OutputRequest)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"This is no request for output: {error}") from None
        reader = _SliceReader(self._frames(request.caller, wanted), self._threads)
        data = await reader.next_slice()  # It raises any Refusal.
        if reader.is_done:
            return HttpResponse(200, data, _BINARY)
        return Awaited(self._slices(reader, data), _BINARY)

    async def _slices(self, reader: "_SliceReader", data: bytes) -> AsyncGenerator[bytes, None]:
        """Yield the rest of an answer. A worker reads each part that is in the user's own files."""
        failure = None  # After one, the request's other files would each be waited for in vain.
        with contextlib.closing(reader):
            yield data
            while not reader.is_done:
                if reader.external and not failure:
                    try:
                        slices = self._user_files.read(*reader.external)
                        async with contextlib.aclosing(slices):
                            async for data in slices:
                                yield data
                    except UserFilesError as error:
                        failure = frames.problem(str(error), may_pass=True)
                if reader.external and failure:
                    yield frames.packed(failure) + frames.packed(Frame(frames.END))
                yield await reader.next_slice()

    # These run in a thread.

    def _frames(self, caller: Caller, wanted: _OutputRequest) -> "_Source":
        paths = dict.fromkeys(part.sandbox for part in wanted.parts)
        sandboxes = {path: self._find(caller, path) for path in paths}
        for part in wanted.parts:
            if (found := sandboxes[part.sandbox]) is None:
                yield from _MISSING
            elif part.is_elsewhere:
                yield from _external_part(found, part, wanted.key)
            elif part.name == frames.RESULTS:
                yield from found.sandbox.results(job_layout.RESULTS)
            else:
                yield from found.sandbox.log(part.name, part.offset, is_capped=part.is_capped)

    def _find(self, caller: Caller, path: str) -> _OpenSandbox | None:
        """Return the sandbox at this path, or None if it is gone. Refuse a caller with no right."""
        if "\0" in path or ".." in path.split("/"):
            raise Refusal("sandbox must not contain '..' or a null character")
        try:
            if (place := self._locate(path)) is None:
                return None
            user, uid = sandbox_owner(place.roots[0]), place.roots[0].stat().st_uid
        except OSError:
            return None
        caller.require("access_sandboxes", user)
        if place.path != place.roots[0]:
            raise Refusal(f"{path[:200]!r} is in a sandbox, and not one itself")
        roots = {str(root): os.path.realpath(root) for root in place.roots}
        real = roots[str(place.path)]
        aliases = dict.fromkeys((self._image_sandbox, link_path_for(real)), real)
        links = LinkResolver(list(roots.values()), roots | aliases)
        return _OpenSandbox(
            real, uid, sources.SandboxReader(real, links, None if uid == os.geteuid() else uid)
        )


class _ExternalPart(NamedTuple):
    """A part that is in the user's own files, and so must be read as that user."""

    uid: int
    place: sources.ExternalOutput


_Source = Generator[Frame | _ExternalPart, None, None]


def _external_part(
    found: _OpenSandbox, part: _RequestedPart, key: str
) -> Iterator[Frame | _ExternalPart]:
    """Yield where a part is outside the sandbox, or MISSING if the task recorded no such place."""
    try:
        with found.sandbox.open(job_layout.PLACES) as file:
            # msgspec would refuse the escapes in a path that is not UTF-8.
            places = msgspec.convert(
                json.loads(os.read(file, sources.MAX_RECORD_BYTES)), _ExternalLocations
            )
    except (OSError, ValueError, RecursionError):
        places = _ExternalLocations()
    where: _LogLocation | str | None = getattr(places, part.name)
    where = _LogLocation(where) if isinstance(where, str) else where
    if where is None or "\0" in where.path or not where.path.startswith("/"):
        yield from _MISSING
        return
    place = (part.name, where.path, part.offset, where.start, where.end, key, found.path)
    record = f"{found.path}/{job_layout.PLACES}"
    yield _ExternalPart(
        found.uid, sources.ExternalOutput(*place, where.check, places.result_files, record)
    )


class _SliceReader:
    """Packs a source's frames into slices, in a thread.

    A slice stops short at a part that is outside the sandbox, which is left in `external`.
    """

    def __init__(self, source: _Source, threads: ThreadPoolExecutor) -> None:
        self.is_done = False
        self.external: _ExternalPart | None = None
        self._source, self._threads = source, threads
        self._work: Future[bytes] | None = None

    async def next_slice(self) -> bytes:
        self._work = self._threads.submit(self._read)
        return await asyncio.wrap_future(self._work)

    def close(self) -> None:
        if self._work:
            self._work.add_done_callback(lambda _: self._source.close())

    def _read(self) -> bytes:
        self.external = None
        data, has_stopped = frames.next_slice(self._frames())
        self.is_done = has_stopped and self.external is None
        return data

    def _frames(self) -> Iterator[Frame]:
        for each in self._source:
            if isinstance(each, _ExternalPart):
                self.external = each
                return
            yield each
