"""Reading a layer's archive as Go does, since that is what makes and checks images.

Go needs no padding after the last file and no blocks of zeros at the end. `tarfile` wants the
padding, and takes a damaged header for the end.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import subprocess
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Self, cast

DAMAGE = (tarfile.TarError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, EOFError, ValueError)

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # Or a frame to skip.
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_MAX_HEADER_BYTES = 2**20  # Of long names and extended attributes, as in Go.
_EXTENSIONS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class LacksZstd(Exception):
    """The layer is compressed with zstd, which is not installed."""


class _Header(tarfile.TarInfo):
    """A tar header that raises an error if it is damaged, or claims an impossible size."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        try:
            entry = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError:
            if any(buf):
                raise tarfile.ReadError("damaged header") from None
            raise
        if entry.size < 0 or (entry.type in _EXTENSIONS and entry.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("impossible size")
        return entry


class _Padded:
    """A stream that goes on with zeros after its end. It seeks only forwards."""

    def __init__(self, stream: io.BufferedIOBase | IO[bytes]) -> None:
        self._stream = stream
        self._position = 0
        self.length = 0  # Of what was really there, so far.

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += size
        self.length += len(data)
        return data.ljust(size, b"\0")

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise tarfile.ReadError("overlapping entries")
        while position > self._position:
            self.read(min(position - self._position, 2**20))


def entries(blob: str) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Yield each entry of a layer, with its content if it is a file.

    Raises `DAMAGE` or LacksZstd.
    """
    with _decompressed(blob) as stream:
        padded = _Padded(stream)
        archive = tarfile.TarFile(fileobj=cast(IO[bytes], padded), tarinfo=_Header)
        while entry := archive.next():
            has_content = not (entry.isdir() or entry.islnk() or entry.issym() or entry.isdev())
            yield entry, archive.extractfile(entry) if has_content else None
            pieces = cast(list[tuple[int, int]] | None, entry.sparse)
            stored = entry.size if pieces is None else sum(size for _, size in pieces)
            padded.seek(end := entry.offset_data + stored * has_content)
            if padded.length < end:
                raise EOFError


@contextlib.contextmanager
def _decompressed(blob: str) -> Iterator[io.BufferedIOBase | IO[bytes]]:
    """Open a blob, whose first bytes tell how it is compressed."""
    with open(blob, "rb") as file:
        start = file.peek(10)
        if start.startswith(b"\x1f\x8b"):
            yield gzip.GzipFile(fileobj=file)
        elif start.startswith(b"\xfd7zXZ\0"):
            yield lzma.LZMAFile(file)  # noqa: SIM115
        elif _BZIP2.match(start):
            yield bz2.BZ2File(file)
        elif not _ZSTD.match(start):
            yield file
        elif not shutil.which("zstd"):
            raise LacksZstd
        else:
            with subprocess.Popen(["zstd", "-dcq", blob], stdout=subprocess.PIPE) as zstd:
                assert zstd.stdout
                yield zstd.stdout
                if not zstd.stdout.read(1) and zstd.wait():
                    raise EOFError
