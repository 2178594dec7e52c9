"""Attaching to a container: its input and output as streams of `ProcessIO`.

Output is read from the sandbox's stdout and stderr, so a slow reader holds up no container.
"""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.containerizer.launches import window_of
from runrig._internal.agent.core.container import Container
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import HttpRequest, Streaming
from runrig._internal.net.http_server.streams import Stream
from runrig._internal.server.api.calls import answer_type, event_chunk, read_call
from runrig._internal.supervisor.messages import ResizeTerminal
from runrig.wire import mesos, recordio
from runrig.wire.agent import Call, ProcessIO, ProcessIODataType
from runrig.wire.codec import MediaType, WireError

RECORDIO = "application/recordio"
REPLAYED_BYTES = 2**20
MAX_RECORD_BYTES = 2**20
_SLICE_BYTES = 2**16
_POLL_SECONDS = 0.015
_HEARTBEAT_SECONDS = 30
_HEARTBEAT = ProcessIO(
    "CONTROL",
    control=ProcessIO.Control(
        "HEARTBEAT",
        heartbeat=ProcessIO.Control.Heartbeat(mesos.DurationInfo(_HEARTBEAT_SECONDS * 10**9)),
    ),
)
_FILES: dict[ProcessIODataType, str] = {"STDOUT": "stdout", "STDERR": "stderr"}
_followers: set[asyncio.Task[None]] = set()


class OutputFormat(NamedTuple):
    """How the caller wants the records of the output encoded."""

    records: MediaType
    is_named: bool  # As RecordIO. Older clients ask for the records' type, and get the same bytes.


async def until(container: Container, condition: Callable[[], bool]) -> None:
    """Wait until `condition` holds. It is tested again each time that the container changes."""
    changed = asyncio.Event()
    container.watchers.append(changed.set)
    try:
        while not condition():
            await changed.wait()
            changed.clear()
    finally:
        container.watchers.remove(changed.set)


def output_format(request: HttpRequest) -> OutputFormat:
    """Return the format that the request's Accept and Message-Accept headers ask for."""
    if RECORDIO.encode() not in request.headers.get(b"accept", b"").lower():
        return OutputFormat(answer_type(request), is_named=False)
    inner = {b"accept": request.headers.get(b"message-accept", b"*/*")}
    return OutputFormat(answer_type(replace(request, headers=inner)), is_named=True)


def output_of(
    container: Container,
    sandboxes: Sandboxes,
    wanted: OutputFormat,
    on_close: Callable[[], None] | None = None,
) -> Streaming:
    """Return a reply that streams the container's output until it exits.

    A session's own caller, who gives `on_close`, gets all of it. Others start at the last MiB.
    """

    def on_open(stream: Stream) -> None:
        replayed = None if on_close else REPLAYED_BYTES
        follower = asyncio.create_task(_follow(container, sandboxes, stream, wanted, replayed))
        _followers.add(follower)
        follower.add_done_callback(_followers.discard)

        def close() -> None:
            follower.cancel()
            if on_close:
                on_close()

        stream.on_close = close

    if wanted.is_named:
        return Streaming(on_open, RECORDIO, {"Message-Content-Type": wanted.records})
    return Streaming(on_open, wanted.records)


async def _follow(
    container: Container,
    sandboxes: Sandboxes,
    stream: Stream,
    wanted: OutputFormat,
    replayed: int | None,
) -> None:
    """Open the container's logs once it has started, and stream them."""
    await until(container, lambda: container.started_at is not None or container.exited)
    with contextlib.ExitStack() as stack:
        stack.callback(stream.end)
        logs = []
        for kind, name in _FILES.items():
            with contextlib.suppress(OSError), sandboxes.opened(container.sandbox.directory) as at:
                file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=at)
                stack.callback(os.close, file)
                if stat.S_ISREG((status := os.fstat(file)).st_mode) and status.st_nlink == 1:
                    start = max(status.st_size - replayed, 0) if replayed else 0
                    logs.append(_LogReader(kind, file, start))
        await _send_until_end(container, logs, stream, wanted.records)


class _LogReader:
    """A position in a log that is still being written."""

    def __init__(self, kind: ProcessIODataType, file: int, offset: int) -> None:
        self._kind, self._file, self._offset = kind, file, offset

    def read(self) -> ProcessIO | None:
        """Return the next piece of the log, or None if there is nothing new."""
        if (size := os.fstat(self._file).st_size) < self._offset:  # Its task has emptied it.
            self._offset = 0
        if size == self._offset:
            return None
        with contextlib.suppress(OSError):  # Past what the cap on logs has freed.
            self._offset = os.lseek(self._file, self._offset, os.SEEK_DATA)
        data = os.pread(self._file, _SLICE_BYTES, self._offset)
        self._offset += len(data)
        return ProcessIO("DATA", ProcessIO.Data(self._kind, data)) if data else None


async def _send_until_end(
    container: Container, logs: list[_LogReader], stream: Stream, media_type: MediaType
) -> None:
    """Send what the logs gain, a piece at a time as the caller reads, until the container exits."""

    def then_set(data: bytes, taken: asyncio.Event) -> Iterator[bytes]:
        yield data
        taken.set()

    quiet_since = time.monotonic()
    while True:
        had_exited = container.exited
        records = [record for log in logs if (record := log.read())]
        if not records and time.monotonic() > quiet_since + _HEARTBEAT_SECONDS:
            records = [_HEARTBEAT]
        if records:
            data = b"".join(event_chunk(record, media_type) for record in records)
            stream.send_lazily(then_set(data, taken := asyncio.Event()))
            await taken.wait()
            quiet_since = time.monotonic()
        elif had_exited:
            return
        else:
            await asyncio.sleep(_POLL_SECONDS)


async def calls_in(request: HttpRequest) -> AsyncIterator[Call]:
    """Yield the calls of a streamed RecordIO request."""
    assert request.incoming
    if (media_type := request.headers.get(b"message-content-type")) is None:
        raise Refusal(f"Message-Content-Type is missing, and {RECORDIO} needs it")
    reader, headers = recordio.Reader(MAX_RECORD_BYTES), {b"content-type": media_type}
    async for data in request.incoming:
        try:
            records = reader.feed(data)
        except WireError as error:
            raise Refusal(f"The stream is malformed: {error}") from None
        for record in records:
            yield read_call(replace(request, headers=headers, body=record), Call)


async def pass_input(
    container: Container, calls: AsyncIterator[Call], containerizer: Containerizer
) -> None:
    """Forward the caller's input to the container, until the stream or the container ends."""

    async def forward_all() -> None:
        await until(container, lambda: container.started_at is not None)
        async for call in calls:
            await _forward(container.id, call, containerizer)

    forwarding = asyncio.create_task(forward_all())
    ending = asyncio.create_task(until(container, lambda: container.exited))
    try:
        await asyncio.wait([forwarding, ending], return_when=asyncio.FIRST_COMPLETED)
        if forwarding.done():
            forwarding.result()
    finally:
        forwarding.cancel()
        ending.cancel()


async def _forward(container_id: str, call: Call, containerizer: Containerizer) -> None:
    match call.attach_container_input and call.attach_container_input.process_io:
        case ProcessIO(type="DATA", data=ProcessIO.Data(type="STDIN", data=data)):
            await containerizer.write_input(container_id, data or b"")
        case ProcessIO(type="CONTROL", control=ProcessIO.Control(type="HEARTBEAT")):
            pass
        case ProcessIO(control=ProcessIO.Control(tty_info=mesos.TTYInfo(size))) if size:
            window = window_of(size.rows, size.columns)
            containerizer.supervisor.send(ResizeTerminal(container_id, window))
        case _:
            raise Refusal(
                "Each later record needs a process_io: DATA of the type STDIN, or CONTROL with a "
                "HEARTBEAT or a window_size"
            )
