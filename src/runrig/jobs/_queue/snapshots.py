"""The archives that `--send` uploads: files on the leading master, and small ones in the store."""

import asyncio
import contextlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from runrig._errors import Refusal
from runrig.jobs._api import MAX_PIECE_BYTES, MAX_UPLOAD_BYTES, Upload
from runrig.jobs._queue.core.journal import Journal
from runrig.jobs._queue.core.planning import BadOption

MAX_DIRECTORY_BYTES = 8 * 2**30
MAX_FILES = 20_000
MAX_STORED_BYTES = 2 * 2**20
MAX_STORED_BYTES_IN_ALL = 32 * 2**20
_KEPT_SECONDS = 7 * 86400  # For a retry, unless the room is needed.
_UPLOADING_SECONDS = 3600
_PREFIX = "snapshot/"
_ID = re.compile(r"[0-9a-f]{32}")


class Snapshots:
    """`ID.part` grows. Its first job makes it `ID.tar.gz`, which nobody can change."""

    def __init__(self, directory: Path, journal: Journal, records: Mapping[str, bytes]) -> None:
        self._directory, self._journal = directory, journal
        self._stored: dict[str, int] = {}
        for key in filter(lambda key: key.startswith(_PREFIX), records):
            upload_id, data = key.removeprefix(_PREFIX), msgspec.msgpack.decode(records[key])
            self._stored[upload_id] = len(data)
            if not self._whole(upload_id).exists():  # Another master took it.
                with contextlib.suppress(OSError):  # Then its tasks fail, and say so.
                    directory.mkdir(0o700, parents=True, exist_ok=True)
                    self._part(upload_id).write_bytes(data)
                    self._part(upload_id).rename(self._whole(upload_id))

    async def begin(self, needed: set[str]) -> str:
        for unneeded in self._stored.keys() - needed:
            del self._stored[unneeded]
            self._journal.delete(_PREFIX + unneeded)
        upload_id = secrets.token_hex(16)
        with self._disk():
            await asyncio.to_thread(self._make_room, needed)
            self._part(upload_id).touch(0o600)
        return upload_id

    async def write(self, upload_id: str, offset: int, piece: bytes) -> Upload:
        if len(piece) > MAX_PIECE_BYTES:
            raise Refusal(f"a piece may have at most {MAX_PIECE_BYTES >> 20} MiB", 413)
        if offset + len(piece) > MAX_UPLOAD_BYTES:
            raise Refusal(f"what is sent is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB", 413)
        if not (_ID.fullmatch(upload_id) and self._part(upload_id).exists()):
            raise Refusal(f"no upload {upload_id[:40]!r} is under way; send it again", 404)
        with self._disk():
            size = await asyncio.to_thread(_write, self._part(upload_id), offset, piece)
        return Upload(id=upload_id, size=size)

    async def seal(self, upload_id: str) -> None:
        """Make it durable, ahead of the job that needs it."""
        with self._disk():
            if _ID.fullmatch(upload_id):
                await asyncio.to_thread(_seal, self._part(upload_id), self._whole(upload_id))
            if not (_ID.fullmatch(upload_id) and self._whole(upload_id).exists()):
                raise BadOption(
                    "send", "send: the master does not have what was sent; send it again"
                )
            self._whole(upload_id).touch()
            size = self._whole(upload_id).stat().st_size
            room = min(MAX_STORED_BYTES, MAX_STORED_BYTES_IN_ALL - sum(self._stored.values()))
            if size <= room and upload_id not in self._stored:
                data, self._stored[upload_id] = self._whole(upload_id).read_bytes(), size
                self._journal.put(_PREFIX + upload_id, lambda: data)

    def _make_room(self, needed: set[str]) -> None:
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        files = sorted(
            (e.stat().st_mtime, e.stat().st_size, e.name) for e in os.scandir(self._directory)
        )
        size, count = sum(size for _, size, _ in files), len(files)
        for changed_at, file_size, name in files:
            full = size + MAX_UPLOAD_BYTES > MAX_DIRECTORY_BYTES or count >= MAX_FILES
            kept = _UPLOADING_SECONDS if full or name.endswith(".part") else _KEPT_SECONDS
            if time.time() - changed_at > kept and name.partition(".")[0] not in needed:
                (self._directory / name).unlink(missing_ok=True)
                size, count = size - file_size, count - 1
        if size + MAX_UPLOAD_BYTES > MAX_DIRECTORY_BYTES or count >= MAX_FILES:
            raise Refusal(
                f"the master already holds {count} uploads, of {size >> 20} MiB; try later",
                429,
            )

    def _part(self, upload_id: str) -> Path:
        return self._directory / f"{upload_id}.part"

    def _whole(self, upload_id: str) -> Path:
        return self._directory / f"{upload_id}.tar.gz"

    @contextlib.contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"the master cannot keep uploads in {self._directory}: {error.strerror}"
            raise Refusal(problem, 507) from None


def _write(path: Path, offset: int, piece: bytes) -> int:
    with path.open("r+b") as file:
        if offset > (size := file.seek(0, os.SEEK_END)):
            raise Refusal(f"offset {offset} would leave a gap after the {size} bytes so far", 409)
        file.seek(offset)
        return max(size, offset + file.write(piece))


def _seal(part: Path, whole: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # It is sealed already, or was never there.
        _sync(part)
        part.rename(whole)
        _sync(whole.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
