"""An attempt's output, read from its agent through the master."""

import binascii
import json
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runrig._discovery.errors import Refused
from runrig.jobs._client.connection import quoted
from runrig.jobs._client.queue import Document, document
from runrig.jobs._client.transport import Transport

STREAMS = ("stdout", "stderr")
AGENT_PATIENCE_SECONDS = 5.0  # For one that restarts, or looks for a new leader.

_MAX_DEPTH = 100


class OutFile(NamedTuple):
    path: str  # Beneath $RUNRIG_OUT.
    size: int
    mode: str  # As `ls -l` shows it.
    modified_at: float


class Sandbox:
    """Refused with the status 404 means that it is not there: not yet, or no longer."""

    def __init__(
        self, transport: Transport, attempt: Document, patience: float = AGENT_PATIENCE_SECONDS
    ) -> None:
        self.patience = patience
        self._transport = transport
        self._agent = f"/agents/{quoted(attempt['agent_id'])}"
        self._root = attempt["sandbox"]

    def log(self, stream: str, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """What the log holds now, in slices with their offsets. Its cap may have dropped some."""
        end = None
        while end is None or offset < end:
            size, data = self._read(stream, offset)
            end = size if end is None else end
            if data.startswith(b"\0") and (start := self._first_kept(stream)) > offset:
                offset, end = start, max(end, start + 1)
            elif data:
                yield offset, data
                offset += len(data)
            else:
                return

    def text(self, stream: str) -> str:
        return b"".join(data for _, data in self.log(stream)).decode(errors="replace")

    def out_files(self, directory: str = "") -> Iterator[OutFile]:
        """A directory comes before what it holds."""
        if directory.count("/") > _MAX_DEPTH:
            raise Refused(f"$RUNRIG_OUT has directories more than {_MAX_DEPTH} deep")
        for entry in document(self._get("browse", f"out/{directory}")):
            name = os.path.basename(entry["path"])
            if name in ("", ".", ".."):
                continue
            yield OutFile(directory + name, entry["size"], entry["mode"], entry["mtime"])
            if entry["mode"].startswith("d"):
                yield from self.out_files(f"{directory}{name}/")

    def download(self, file: OutFile, reader: Callable[[Iterator[bytes]], None]) -> None:
        target = self._target("download", f"out/{file.path}")
        self._transport.consume(target, reader, patience=self.patience)

    def _read(self, stream: str, offset: int) -> tuple[int, bytes]:
        """Unlike /files/read, this call keeps bytes that are not UTF-8."""
        call = {
            "type": "READ_FILE",
            "read_file": {"path": f"{self._root}/{stream}", "offset": offset},
        }
        answer = self._transport.request(
            f"{self._agent}/api/v1", json.dumps(call).encode(), patience=self.patience
        )
        found = document(answer)["read_file"]
        return found["size"], binascii.a2b_base64(found["data"])

    def _first_kept(self, stream: str) -> int:
        return int(document(self._get("read", stream)).get("start", 0))

    def _get(self, action: str, path: str) -> bytes:
        return self._transport.request(self._target(action, path), patience=self.patience)

    def _target(self, action: str, path: str) -> str:
        return f"{self._agent}/files/{action}?path={quoted(f'{self._root}/{path}')}"
