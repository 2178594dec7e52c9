"""Output on an agent that has yet to be upgraded, and serves it only through /files."""

import binascii
import json
import os
from collections.abc import Generator, Iterator
from typing import Any

from runrig._internal.jobs import job_layout
from runrig._internal.jobs.client.queue import Document, document
from runrig._internal.jobs.client.transport import Transport
from runrig._internal.jobs.output import frames
from runrig._internal.jobs.output.frames import Frame, problem
from runrig._internal.jobs.output.trees import BLOCK_BYTES
from runrig._internal.net.errors import Refused
from runrig._internal.net.http_client.protocol import quoted

_MAX_DEPTH = 100
_ADVICE = "upgrade the agent, whose release cannot serve every file"


class OlderSandbox:
    """A sandbox that is read with Mesos's file calls, and turned into the usual frames."""

    def __init__(self, transport: Transport, agent_route: str, root: str) -> None:
        self._transport, self._agent, self._root = transport, agent_route, root

    def frames(self, part: str, offset: int) -> Iterator[Frame]:
        """Yield the frames of a log from `offset`, or of the results."""
        size = 0
        try:
            size = (
                yield from self._tree(job_layout.RESULTS)
                if part == frames.RESULTS
                else self._log(part, offset)
            )
        except Refused as error:
            yield Frame(frames.MISSING) if error.status == 404 else problem(str(error))
        yield Frame(frames.END, number=size)

    def _log(self, name: str, offset: int) -> Generator[Frame, None, int]:
        """Yield a log's frames, and return its size."""
        size, data = self._read(name, offset)
        while data:
            if data[0] == 0 and (start := self._get("read", name).get("start", 0)) > offset:
                offset = start  # The cap dropped what was before.
            else:
                yield Frame(frames.DATA, data, offset)
                offset += len(data)
                if offset >= size:
                    break
            data = self._read(name, offset)[1]
        return size

    def _tree(self, directory: str) -> Generator[Frame, None, int]:
        """Yield a directory's frames, and return how many entries it has."""
        if directory.count("/") > _MAX_DEPTH:
            raise Refused(f"it is more than {_MAX_DEPTH} directories deep")
        count = 0
        for entry in self._get("browse", directory):
            name, kind = os.path.basename(entry["path"]), entry["mode"][0]
            path, count = f"{directory}/{name}", count + 1
            if kind == "d":
                yield _entry(frames.DIRECTORY, entry, 0)
            try:
                if kind == "d":
                    count += yield from self._tree(path)
                else:
                    yield from self._file(path, entry)
            except Refused as error:
                yield problem(f"{path.removeprefix('out/')} was not copied ({error}); {_ADVICE}")
            if kind == "d":
                yield Frame(frames.LEAVE)
        return count

    def _file(self, path: str, entry: Document) -> Iterator[Frame]:
        size, data = self._read(path, 0)
        yield _entry(frames.FILE, entry, size)
        for offset in range(0, size, BLOCK_BYTES):
            data = (self._read(path, offset)[1] if offset else data)[: size - offset]
            if len(data) < min(BLOCK_BYTES, size - offset):
                raise Refused("it was cut short while it was read")
            yield Frame(frames.DATA, data if data.strip(b"\0") else b"", offset)
        yield Frame(frames.CLOSE)

    def _read(self, path: str, offset: int) -> tuple[int, bytes]:
        """Return a file's size, and one block of it. Unlike /files/read, this keeps any bytes."""
        wanted = {"path": f"{self._root}/{path}", "offset": offset, "length": BLOCK_BYTES}
        call = json.dumps({"type": "READ_FILE", "read_file": wanted}).encode()
        answer = self._transport.request(f"{self._agent}/api/v1", call, timeout=0)
        found = document(answer)["read_file"]
        return found["size"], binascii.a2b_base64(found["data"])

    def _get(self, action: str, path: str) -> Any:
        target = f"{self._agent}/files/{action}?path={quoted(f'{self._root}/{path}')}"
        return document(self._transport.request(target, timeout=0))


def _entry(kind: int, entry: Document, size: int) -> Frame:
    """Return the frame for an entry of /files/browse, whose mode is written as `ls -l` does."""
    bits = "".join("0" if letter in "-ST" else "1" for letter in entry["mode"][1:10])
    mode = 0o644 if entry["mode"].startswith("l") else int(bits, 2)
    name = os.path.basename(entry["path"]).encode()
    return Frame(kind, name, size, mode, int(entry["mtime"]) * 10**9)
