"""Taking the archives that `--send` uploads, and dropping those that nobody needs any more."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.api import Upload
from runrig._internal.jobs.constants import MAX_PIECE_BYTES, MAX_UPLOAD_BYTES
from runrig._internal.queue import upload_records
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.queue.upload_records import (
    CONTENT_PREFIX,
    KEPT_SECONDS,
    RECORD_PREFIX,
    UploadRecord,
)

MAX_DIRECTORY_BYTES = 8 * 2**30
MAX_FILES = 20_000
# Each user has this much, however much the others have taken.
SHARE_BYTES = 2**30
SHARE_FILES = 1000
MAX_STORED_BYTES = 2 * 2**20
MAX_STORED_BYTES_IN_ALL = 32 * 2**20
_UPLOADING_SECONDS = 3600
_SUBMITTING_SECONDS = 120  # An upload that was used this recently may be about to get its job.
_PART = ".part"


class Uploads:
    """`ID.part` grows. Its first job makes it `ID.tar.gz`, which nobody can change, and lists it.

    The masters copy what the store lists. Small uploads are also put in the store itself, which
    covers a master that had no standby when it was lost.
    """

    def __init__(
        self, directory: Path, enter: Callable[[], QueueState], records: Mapping[str, bytes]
    ) -> None:
        self._directory, self._enter = directory, enter
        self._listed = upload_records.records_in(records)
        self._parts = {
            upload_id: UploadRecord(status.st_mtime, size=status.st_size)
            for upload_id, status in upload_records.files_in(directory, _PART).items()
        }
        self._in_store: dict[str, int] = {}
        self._sealing: dict[str, asyncio.Task[None]] = {}
        for key in filter(lambda key: key.startswith(CONTENT_PREFIX), records):
            self._take_from_store(key.removeprefix(CONTENT_PREFIX), records[key])
        self._list_the_unlisted()

    async def begin(self, user: str) -> str:
        upload_id = secrets.token_hex(16)
        with self._disk():
            await self._drop_the_unneeded(user)
            self._require_room(user, MAX_UPLOAD_BYTES, 1)
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            self._part(upload_id).touch(0o600)
        self._parts[upload_id] = UploadRecord(time.time(), user, 0)
        return upload_id

    async def write(self, upload_id: str, offset: int, piece: bytes) -> Upload:
        if len(piece) > MAX_PIECE_BYTES:
            raise Refusal(
                f"a piece may have at most {MAX_PIECE_BYTES >> 20} MiB", ErrorCode.TOO_LARGE
            )
        if offset + len(piece) > MAX_UPLOAD_BYTES:
            raise Refusal(
                f"what is sent is over the limit of {MAX_UPLOAD_BYTES >> 20} MiB",
                ErrorCode.TOO_LARGE,
            )
        if (part := self._parts.get(upload_id)) is None or not self._part(upload_id).exists():
            raise Refusal(
                f"no upload {upload_id[:40]!r} is under way; send it again", ErrorCode.NOT_FOUND
            )
        if offset > (before := part.size or 0):
            raise Refusal(
                f"offset {offset} would leave a gap after the {before} bytes so far",
                ErrorCode.CONFLICT,
            )
        size = max(before, offset + len(piece))
        self._require_room(part.user, size - before, 0)
        with self._disk():
            await asyncio.to_thread(_write, self._part(upload_id), offset, piece)
        if part := self._parts.get(upload_id):
            self._parts[upload_id] = UploadRecord(time.time(), part.user, max(size, part.size or 0))
        return Upload(id=upload_id, size=size)

    async def seal(self, upload_id: str) -> None:
        """Make it durable and list it, ahead of the job that needs it."""
        with self._disk():
            if part := self._parts.pop(upload_id, None):
                self._sealing[upload_id] = asyncio.create_task(self._finish(upload_id, part))
            if sealing := self._sealing.get(upload_id):  # A repeated submit waits for the first.
                await asyncio.shield(sealing)
            if not (upload_id in self._listed and self._whole(upload_id).exists()):
                raise BadOption(
                    "send", "send: the master does not have what was sent; send it again"
                )
            self._list(upload_id, replace(self._listed[upload_id], used_at=time.time()))
            size = self._whole(upload_id).stat().st_size
            room = min(MAX_STORED_BYTES, MAX_STORED_BYTES_IN_ALL - sum(self._in_store.values()))
            if size <= room and upload_id not in self._in_store:
                data, self._in_store[upload_id] = self._whole(upload_id).read_bytes(), size
                self._enter().journal.put(CONTENT_PREFIX + upload_id, lambda: data)
        await self._stored()

    async def _finish(self, upload_id: str, part: UploadRecord) -> None:
        def finish(draft: Path, whole: Path) -> UploadRecord:
            digest, size = upload_records.digest_of(draft), draft.stat().st_size
            upload_records.put_in_place(draft, whole)
            return UploadRecord(time.time(), part.user, size, digest)

        paths = self._part(upload_id), self._whole(upload_id)
        try:
            with contextlib.suppress(FileNotFoundError):
                self._list(upload_id, await asyncio.to_thread(finish, *paths))
        except OSError:
            self._parts[upload_id] = part
            raise
        finally:
            del self._sealing[upload_id]

    # The list

    def _list(self, upload_id: str, entry: UploadRecord) -> None:
        self._listed[upload_id] = entry
        self._enter().journal.put(RECORD_PREFIX + upload_id, lambda: entry)

    async def _stored(self) -> None:
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._enter().journal.answer(
            lambda failure: None if outcome.done() else outcome.set_result(failure)
        )
        if failure := await outcome:
            raise Refusal(
                f"the upload was not taken, because the store failed: {failure}",
                ErrorCode.STORAGE_FAILED,
            )

    def _take_from_store(self, upload_id: str, record: bytes) -> None:
        data = msgspec.msgpack.decode(record)
        self._in_store[upload_id] = len(data)
        if not self._whole(upload_id).exists():  # Another master took it.
            with contextlib.suppress(OSError):  # Then its tasks fail, and say so.
                self._directory.mkdir(0o700, parents=True, exist_ok=True)
                self._part(upload_id).write_bytes(data)
                upload_records.put_in_place(self._part(upload_id), self._whole(upload_id))

    def _list_the_unlisted(self) -> None:
        """The first release kept no list, and what it took may be on another master."""
        found = {upload_id: UploadRecord(time.time()) for upload_id in self._needed()}
        for upload_id, status in upload_records.files_in(self._directory).items():
            found[upload_id] = UploadRecord(status.st_mtime, size=status.st_size)
        for upload_id in found.keys() - self._listed.keys():
            self._list(upload_id, found[upload_id])

    def _needed(self) -> set[str]:
        return {job.spec.send for job in self._enter().unfinished.values() if job.spec.send}

    # Room

    async def _drop_the_unneeded(self, user: str) -> None:
        """Those past their time, and if room is short the oldest of users over their share."""
        self._note_ends()
        needed, now, journal = self._needed(), time.time(), self._enter().journal
        for upload_id in self._in_store.keys() - needed:
            entry = self._listed.get(upload_id)
            if entry is None or now - entry.used_at > _SUBMITTING_SECONDS:
                del self._in_store[upload_id]
                journal.delete(CONTENT_PREFIX + upload_id)
        room, files = self._room(), []
        everything = sorted((self._listed | self._parts).items(), key=lambda item: item[1].used_at)
        for upload_id, entry in everything:
            if now - entry.used_at <= _UPLOADING_SECONDS:
                break
            more = (MAX_UPLOAD_BYTES, 1) if entry.user == user else (0, 0)
            in_the_way = not (room.is_left(MAX_UPLOAD_BYTES, 1) or room.is_due(entry.user, *more))
            if self._parts.pop(upload_id, None):
                files.append(self._part(upload_id))
            elif upload_id not in needed and (in_the_way or now - entry.used_at > KEPT_SECONDS):
                del self._listed[upload_id]
                journal.delete(RECORD_PREFIX + upload_id)
                files.append(self._whole(upload_id))
            else:
                continue
            room.count(entry, -1)
        if files:
            await self._stored()  # Or else the masters would fetch them again.
            await asyncio.to_thread(_unlink_all, files)

    def _note_ends(self) -> None:
        """A job that can be retried has used its upload until its end, however long it took."""
        for job in self._enter().ended.values():
            if (upload_id := job.spec.send) and (entry := self._listed.get(upload_id)):
                ended_at = job.progress.ended_at or 0
                if ended_at > entry.used_at and job.state != "succeeded":
                    self._list(upload_id, replace(entry, used_at=ended_at))

    def _require_room(self, user: str, size: int, files: int) -> None:
        room = self._room()
        if not (room.is_left(size, files) or room.is_due(user, size, files)):
            raise Refusal(
                f"the master has no room for more uploads, and already holds {room.files[user]}"
                f" of yours, of {room.bytes[user] >> 20} MiB; try later",
                ErrorCode.TOO_MANY,
            )

    def _room(self) -> "_Room":
        room = _Room()
        for entry in (*self._listed.values(), *self._parts.values()):
            room.count(entry, 1)
        return room

    def _part(self, upload_id: str) -> Path:
        return self._directory / f"{upload_id}{_PART}"

    def _whole(self, upload_id: str) -> Path:
        return upload_records.file_of(self._directory, upload_id)

    @contextlib.contextmanager
    def _disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"the master cannot keep uploads in {self._directory}: {error.strerror}"
            raise Refusal(problem, ErrorCode.STORAGE_FAILED) from None


class _Room:
    """What each user's uploads take up."""

    def __init__(self) -> None:
        self.bytes, self.files = Counter[str](), Counter[str]()

    def count(self, entry: UploadRecord, sign: int) -> None:
        self.bytes[entry.user] += sign * (entry.size or 0)
        self.files[entry.user] += sign

    def is_left(self, size: int, files: int) -> bool:
        return (
            self.bytes.total() + size <= MAX_DIRECTORY_BYTES
            and self.files.total() + files <= MAX_FILES
        )

    def is_due(self, user: str, size: int, files: int) -> bool:
        """Whether the user would still be within their share."""
        return self.bytes[user] + size <= SHARE_BYTES and self.files[user] + files <= SHARE_FILES


def _write(path: Path, offset: int, piece: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(piece)


def _unlink_all(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
