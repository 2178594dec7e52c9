"""Taking the archives that `--send` uploads, and dropping those that nobody needs any more.

An upload arrives in pieces, as `ID.part`. Its first job seals it: it becomes `ID.tar.gz`, which
nobody can change, and gets a record in the store. The masters copy what has a record. Small uploads
are also put in the store itself, which covers a master that had no standby when it was lost.
"""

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
    """The uploads in one master's directory, and their records."""

    def __init__(
        self, directory: Path, state: Callable[[], QueueState], records: Mapping[str, bytes]
    ) -> None:
        self._directory, self._state = directory, state
        self._records = upload_records.records_in(records)
        self._parts = {
            upload_id: UploadRecord(status.st_mtime, size=status.st_size)
            for upload_id, status in upload_records.files_in(directory, _PART).items()
        }
        self._in_store: dict[str, int] = {}
        self._sealing: dict[str, asyncio.Task[None]] = {}
        for key in filter(lambda key: key.startswith(CONTENT_PREFIX), records):
            self._take_from_store(key.removeprefix(CONTENT_PREFIX), records[key])
        self._record_the_unrecorded()

    async def begin(self, user: str) -> str:
        """Begin an upload for a user, making room if need be, and return its id."""
        upload_id = secrets.token_hex(16)
        with self._refusing_disk_errors():
            await self._drop_the_unneeded(user)
            self._require_room(user, MAX_UPLOAD_BYTES, 1)
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            self._part(upload_id).touch(0o600)
        self._parts[upload_id] = UploadRecord(time.time(), user, 0)
        return upload_id

    async def write(self, upload_id: str, offset: int, piece: bytes) -> Upload:
        """Write a piece at an offset. A piece may be sent again, but must leave no gap."""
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
        with self._refusing_disk_errors():
            await asyncio.to_thread(_write, self._part(upload_id), offset, piece)
        if part := self._parts.get(upload_id):
            self._parts[upload_id] = UploadRecord(time.time(), part.user, max(size, part.size or 0))
        return Upload(id=upload_id, size=size)

    async def seal(self, upload_id: str) -> None:
        """Make an upload durable and record it, ahead of the job that needs it."""
        with self._refusing_disk_errors():
            if part := self._parts.pop(upload_id, None):
                self._sealing[upload_id] = asyncio.create_task(self._finish(upload_id, part))
            if sealing := self._sealing.get(upload_id):  # A repeated submit waits for the first.
                await asyncio.shield(sealing)
            if not (upload_id in self._records and self._whole(upload_id).exists()):
                raise BadOption(
                    "send", "send: the master does not have what was sent; send it again"
                )
            self._record(upload_id, replace(self._records[upload_id], used_at=time.time()))
            size = self._whole(upload_id).stat().st_size
            room = min(MAX_STORED_BYTES, MAX_STORED_BYTES_IN_ALL - sum(self._in_store.values()))
            if size <= room and upload_id not in self._in_store:
                data, self._in_store[upload_id] = self._whole(upload_id).read_bytes(), size
                self._state().journal.put(CONTENT_PREFIX + upload_id, lambda: data)
        await self._until_stored()

    async def _finish(self, upload_id: str, part: UploadRecord) -> None:
        """Checksum a part, rename it to its final name, and record it."""

        def finish(draft: Path, whole: Path) -> UploadRecord:
            digest, size = upload_records.digest_of(draft), draft.stat().st_size
            upload_records.put_in_place(draft, whole)
            return UploadRecord(time.time(), part.user, size, digest)

        paths = self._part(upload_id), self._whole(upload_id)
        try:
            with contextlib.suppress(FileNotFoundError):
                self._record(upload_id, await asyncio.to_thread(finish, *paths))
        except OSError:
            self._parts[upload_id] = part
            raise
        finally:
            del self._sealing[upload_id]

    # Records

    def _record(self, upload_id: str, record: UploadRecord) -> None:
        self._records[upload_id] = record
        self._state().journal.put(RECORD_PREFIX + upload_id, lambda: record)

    async def _until_stored(self) -> None:
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._state().journal.answer(
            lambda failure: None if outcome.done() else outcome.set_result(failure)
        )
        if failure := await outcome:
            raise Refusal(
                f"the upload was not taken, because the store failed: {failure}",
                ErrorCode.STORAGE_FAILED,
            )

    def _take_from_store(self, upload_id: str, stored: bytes) -> None:
        """Note an upload that the store holds, and write its file if this master lacks it."""
        data = msgspec.msgpack.decode(stored)
        self._in_store[upload_id] = len(data)
        if not self._whole(upload_id).exists():  # Another master took it.
            with contextlib.suppress(OSError):  # Then its tasks fail, and say so.
                self._directory.mkdir(0o700, parents=True, exist_ok=True)
                self._part(upload_id).write_bytes(data)
                upload_records.put_in_place(self._part(upload_id), self._whole(upload_id))

    def _record_the_unrecorded(self) -> None:
        """Give a record to each upload of the first release, which may be on another master."""
        found = {upload_id: UploadRecord(time.time()) for upload_id in self._needed()}
        for upload_id, status in upload_records.files_in(self._directory).items():
            found[upload_id] = UploadRecord(status.st_mtime, size=status.st_size)
        for upload_id in found.keys() - self._records.keys():
            self._record(upload_id, found[upload_id])

    def _needed(self) -> set[str]:
        """Return the uploads of unfinished jobs."""
        return {job.spec.send for job in self._state().unfinished.values() if job.spec.send}

    # Room

    async def _drop_the_unneeded(self, user: str) -> None:
        """Drop those past their time, and if room is short the oldest of users over their share."""
        self._note_ends()
        needed, now, journal = self._needed(), time.time(), self._state().journal
        for upload_id in self._in_store.keys() - needed:
            record = self._records.get(upload_id)
            if record is None or now - record.used_at > _SUBMITTING_SECONDS:
                del self._in_store[upload_id]
                journal.delete(CONTENT_PREFIX + upload_id)
        usage, files = self._disk_usage(), []
        everything = sorted((self._records | self._parts).items(), key=lambda item: item[1].used_at)
        for upload_id, record in everything:
            if now - record.used_at <= _UPLOADING_SECONDS:
                break
            more = (MAX_UPLOAD_BYTES, 1) if record.user == user else (0, 0)
            in_the_way = not (
                usage.has_room(MAX_UPLOAD_BYTES, 1) or usage.is_within_share(record.user, *more)
            )
            if self._parts.pop(upload_id, None):
                files.append(self._part(upload_id))
            elif upload_id not in needed and (in_the_way or now - record.used_at > KEPT_SECONDS):
                del self._records[upload_id]
                journal.delete(RECORD_PREFIX + upload_id)
                files.append(self._whole(upload_id))
            else:
                continue
            usage.count(record, -1)
        if files:
            await self._until_stored()  # Or else the masters would fetch them again.
            await asyncio.to_thread(_unlink_all, files)

    def _note_ends(self) -> None:
        """Count an upload as used until the end of any job of it that can be retried."""
        for job in self._state().ended.values():
            if (upload_id := job.spec.send) and (record := self._records.get(upload_id)):
                ended_at = job.progress.ended_at or 0
                if ended_at > record.used_at and job.state != "succeeded":
                    self._record(upload_id, replace(record, used_at=ended_at))

    def _require_room(self, user: str, size: int, files: int) -> None:
        """Refuse so many more bytes and files, unless they fit or are within the user's share."""
        usage = self._disk_usage()
        if not (usage.has_room(size, files) or usage.is_within_share(user, size, files)):
            raise Refusal(
                f"the master has no room for more uploads, and already holds {usage.files[user]}"
                f" of yours, of {usage.bytes[user] >> 20} MiB; try later",
                ErrorCode.STORAGE_FAILED,  # Clients would wait out TOO_MANY, and room takes hours.
            )

    def _disk_usage(self) -> "_DiskUsage":
        usage = _DiskUsage()
        for record in (*self._records.values(), *self._parts.values()):
            usage.count(record, 1)
        return usage

    def _part(self, upload_id: str) -> Path:
        return self._directory / f"{upload_id}{_PART}"

    def _whole(self, upload_id: str) -> Path:
        return upload_records.file_of(self._directory, upload_id)

    @contextlib.contextmanager
    def _refusing_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"the master cannot keep uploads in {self._directory}: {error.strerror}"
            raise Refusal(problem, ErrorCode.STORAGE_FAILED) from None


class _DiskUsage:
    """What each user's uploads take up."""

    def __init__(self) -> None:
        self.bytes, self.files = Counter[str](), Counter[str]()

    def count(self, record: UploadRecord, sign: int) -> None:
        self.bytes[record.user] += sign * (record.size or 0)
        self.files[record.user] += sign

    def has_room(self, size: int, files: int) -> bool:
        return (
            self.bytes.total() + size <= MAX_DIRECTORY_BYTES
            and self.files.total() + files <= MAX_FILES
        )

    def is_within_share(self, user: str, size: int, files: int) -> bool:
        """Return whether the user would still be within their share with so much more."""
        return self.bytes[user] + size <= SHARE_BYTES and self.files[user] + files <= SHARE_FILES


def _write(path: Path, offset: int, piece: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(piece)


def _unlink_all(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
