"""A backup: gzipped lines of JSON, first a header and then one line for each record."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from runrig._store.interface import StoreError, check_format

FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 4096
_MAX_LINE_BYTES = 2**28


class _Versioned(msgspec.Struct, frozen=True):
    runrig_backup: int


class _Header(_Versioned, frozen=True):
    made_at: datetime


class _Record(msgspec.Struct, frozen=True):
    key: str
    value: bytes


def write(path: Path, records: Iterable[tuple[str, bytes]], *, overwrite: bool) -> int:
    """The file appears whole or not at all, and only its owner can read it. Returns the count."""
    if os.path.lexists(path) and not (overwrite and path.is_file()):
        remedy = "another name, or --overwrite" if path.is_file() else "the name of a file"
        raise StoreError(f"{path} exists; give {remedy}")
    count = 0
    try:
        with tempfile.TemporaryDirectory(".part", f".{path.name}.", path.parent) as directory:
            draft = Path(directory, path.name)
            draft.touch(0o600)
            with gzip.open(draft, "wb", compresslevel=3) as file:
                header = _Header(FORMAT_VERSION, datetime.now(UTC).replace(microsecond=0))
                file.write(msgspec.json.encode(header) + b"\n")
                for record in records:
                    file.write(msgspec.json.encode(_Record(*record)) + b"\n")
                    count += 1
            _sync(draft)
            draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return count


def read(path: Path) -> tuple[datetime, dict[str, bytes]]:
    """When it was made, and its records. gzip's checksum vouches for all of them."""
    problem = "is not a Runrig backup"
    try:
        with gzip.open(path) as file:
            first = file.readline(_MAX_HEADER_BYTES)
            found = msgspec.json.decode(first, type=_Versioned).runrig_backup
            check_format(str(path), found, FORMAT_VERSION)
            problem = "is damaged"
            return msgspec.json.decode(first, type=_Header).made_at, dict(_records(file))
    except (EOFError, zlib.error) as error:
        raise StoreError(f"{path} is damaged: {error}") from None
    except (gzip.BadGzipFile, ValueError, RecursionError) as error:
        raise StoreError(f"{path} {problem}: {error}") from None
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None


def _records(file: gzip.GzipFile) -> Iterator[tuple[str, bytes]]:
    while line := file.readline(_MAX_LINE_BYTES):
        record = msgspec.json.decode(line, type=_Record)
        yield record.key, record.value


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
