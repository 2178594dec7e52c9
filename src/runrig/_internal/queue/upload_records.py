"""How uploads are kept: a file on each master, and a record in the queue's store that lists it."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from runrig._internal.base import syncing
from runrig._internal.base.errors import StartupError
from runrig._internal.jobs.ids import UPLOAD_ID

DIRECTORY_NAME = "snapshots"  # In a master's work directory.
RECORD_PREFIX = "upload/"
CONTENT_PREFIX = "snapshot/"  # Of the records that hold small uploads themselves.
KEPT_SECONDS = 7 * 86400  # From its last use, for a retry, unless the room is needed.
SUFFIX = ".tar.gz"


class UploadRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """A sealed upload. One that the first release took has only what could be found out."""

    used_at: float
    user: str = ""
    size: int | None = None
    sha256: str | None = None


def records_in(records: Mapping[str, bytes]) -> dict[str, UploadRecord]:
    """Return the uploads among the queue's stored records, by id."""
    uploads = {}
    for key, value in records.items():
        upload_id = key.removeprefix(RECORD_PREFIX)
        if key.startswith(RECORD_PREFIX) and UPLOAD_ID.fullmatch(upload_id):
            try:
                uploads[upload_id] = msgspec.msgpack.decode(value, type=UploadRecord)
            except ValueError as error:
                raise StartupError(f"the job queue's record {key!r} is damaged: {error}") from None
    return uploads


def file_of(directory: Path, upload_id: str) -> Path:
    return directory / f"{upload_id}{SUFFIX}"


def files_in(directory: Path, suffix: str = SUFFIX) -> dict[str, os.stat_result]:
    """Return the status of each upload's file, by id. This blocks."""
    found = {}
    for path in directory.glob(f"*{suffix}"):
        try:
            if UPLOAD_ID.fullmatch(upload_id := path.name.removesuffix(suffix)):
                found[upload_id] = path.stat()
        except FileNotFoundError:
            continue
    return found


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def put_in_place(draft: Path, path: Path) -> None:
    """Rename a file so that after a crash `path` is whole or absent, and once done it lasts."""
    syncing.sync(draft)
    draft.replace(path)
    syncing.sync(path.parent)
