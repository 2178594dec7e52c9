"""A backup: gzipped lines of JSON, with a header, the store's records, the parts and an end.

A part is something that is kept beside the store. It comes in pieces, each of which is a line and
then as many bytes as that says.
"""

import contextlib
import gzip
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from runrig._internal.base import syncing
from runrig._internal.store.interface import StoreError, check_format

FORMAT_VERSION = 2
_MAX_HEADER_BYTES = 4096
_MAX_LINE_BYTES = 2**28


class BackupPiece(NamedTuple):
    """Some bytes of a part. The pieces of one part follow each other."""

    part: str
    data: bytes


class BackupGap(NamedTuple):
    """Something that belongs in the backup, and could not be had."""

    what: str


class BackupContents(NamedTuple):
    """What a backup holds, without the bytes of its parts."""

    made_at: datetime
    records: dict[str, bytes]
    parts: set[str]
    gaps: list[str]


class _Versioned(msgspec.Struct, frozen=True):
    runrig_backup: int


class _Header(_Versioned, frozen=True):
    made_at: datetime


class _Line(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A record's two fields, a piece's two, or the end's one."""

    key: str | None = None
    value: bytes | None = None
    part: str | None = None
    size: Annotated[int, msgspec.Meta(ge=0, le=_MAX_LINE_BYTES)] | None = None
    gaps: list[str] | None = None


def write(
    path: Path,
    records: Iterable[tuple[str, bytes]],
    beside: Iterable[BackupPiece | BackupGap] = (),
    *,
    overwrite: bool,
) -> tuple[int, list[str]]:
    """Write a backup, and return the number of records, and the gaps.

    The file appears whole or not at all, and only its owner can read it.
    """
    if os.path.lexists(path) and not (overwrite and path.is_file()):
        remedy = "another name, or --overwrite" if path.is_file() else "the name of a file"
        raise StoreError(f"{path} exists; give {remedy}")
    count, gaps = 0, []
    try:
        with tempfile.TemporaryDirectory(".part", f".{path.name}.", path.parent) as directory:
            draft = Path(directory, path.name)
            draft.touch(0o600)
            with gzip.open(draft, "wb", compresslevel=3) as file:
                header = _Header(FORMAT_VERSION, datetime.now(UTC).replace(microsecond=0))
                file.write(_line(header))
                for record in records:
                    file.write(_line(_Line(*record)))
                    count += 1
                for item in beside:
                    if isinstance(item, BackupGap):
                        gaps.append(item.what)
                    else:
                        file.write(_line(_Line(part=item.part, size=len(item.data))) + item.data)
                file.write(_line(_Line(gaps=gaps)))
            syncing.sync(draft)
            draft.replace(path)
        syncing.sync(path.parent)
    except OSError as error:
        raise StoreError(f"cannot write {path}: {error.strerror}") from None
    return count, gaps


def read(path: Path) -> BackupContents:
    """Read a backup through, and return its contents. gzip's checksum vouches for the parts too."""
    with _opened(path) as (header, file):
        contents, has_end = BackupContents(header.made_at, {}, set(), []), header.runrig_backup == 1
        for line, _ in _lines(file):
            if line.key is not None and line.value is not None:
                contents.records[line.key] = line.value
            elif line.part is not None:
                contents.parts.add(line.part)
            elif line.gaps is not None:
                contents.gaps.extend(line.gaps)
                has_end = True
            else:
                raise ValueError("a line is incomplete")
        if not has_end:
            raise EOFError("it has no end")
    return contents


def parts(path: Path) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each part's name and pieces. Damage may show only at the end, so `read` it first."""
    for name, pieces in itertools.groupby(_pieces(path), lambda piece: piece.part):
        yield name, (piece.data for piece in pieces)


def _pieces(path: Path) -> Iterator[BackupPiece]:
    with _opened(path) as (_, file):
        yield from (
            BackupPiece(line.part, data) for line, data in _lines(file) if line.part is not None
        )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[_Header, gzip.GzipFile]]:
    problem = "is not a Runrig backup"
    try:
        with gzip.open(path) as file:
            first = file.readline(_MAX_HEADER_BYTES)
            found = msgspec.json.decode(first, type=_Versioned).runrig_backup
            check_format(str(path), found, FORMAT_VERSION)
            problem = "is damaged"
            yield msgspec.json.decode(first, type=_Header), file
    except (EOFError, zlib.error) as error:
        raise StoreError(f"{path} is damaged: {error}") from None
    except (gzip.BadGzipFile, ValueError, RecursionError) as error:
        raise StoreError(f"{path} {problem}: {error}") from None
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None


def _line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def _lines(file: gzip.GzipFile) -> Iterator[tuple[_Line, bytes]]:
    while text := file.readline(_MAX_LINE_BYTES):
        line = msgspec.json.decode(text, type=_Line)
        yield line, file.read(line.size or 0)
