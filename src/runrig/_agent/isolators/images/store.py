"""The cache of images, whose layers all containers share.

`images/KEY` is an image's record, `layers/NAME/files` an unpacked layer, and `blobs/` what was
downloaded, so that pulling again fetches only what has changed. Each appears by a rename.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path

import msgspec

from runrig._agent.disk import trees
from runrig._agent.isolators.images import pull
from runrig._agent.isolators.images.reference import Reference
from runrig._agent.isolators.interface import LaunchError
from runrig._agent.isolators.workspaces import write_whole
from runrig._errors import StartupError

FORMAT = b"runrig images 1\n"
_NAME_LENGTH = 20  # Of a layer's directory. The names of 127 must fit in overlayfs's options.


class Image(msgspec.Struct, frozen=True):
    name: str
    blobs: tuple[str, ...]  # Of its layers, topmost first.
    size: int
    runtime: pull.Runtime


class ImageStore:
    def __init__(self, root: Path, in_use: Callable[[], Collection[Image]]) -> None:
        self.root = root
        self._in_use = in_use
        self._lock: int | None = None
        self._turns = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._pulls = 0
        self._is_sweep_due = False

    async def open(self) -> None:
        """Nothing is made until an image is needed."""
        if (self.root / "format").exists():
            self._claim()
            await self._empty_scratch()

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def layers(self, image: Image) -> tuple[str, ...]:
        return tuple(f"{self._layer(blob)}/files" for blob in image.blobs)

    def cached(self, reference: Reference, logins: bytes | None) -> Image | None:
        """An image that one task's login pulled is not there for a task without it."""
        record = self._record(reference, logins)
        if image := _read(record):
            os.utime(record)
        return image

    async def pull(
        self, reference: Reference, logins: bytes | None, most: int, afresh: bool
    ) -> Image:
        """Raises `pull.TooLarge` past `most` bytes, unless that is 0, or if the disk would fill."""
        try:
            self._claim()
        except StartupError as error:
            raise LaunchError(f"This agent cannot keep images: {error}") from None
        record = self._record(reference, logins)
        async with self._turns.setdefault(record.name, asyncio.Lock()):
            if not afresh and (image := _read(record)):
                return image
            async with self._pulling() as scratch:
                room = shutil.disk_usage(self.root).free * 9 // 10
                image = await self._pull(reference, logins, scratch, min(most or room, room))
                write_whole(record, msgspec.json.encode(image))
        return image

    async def prune(self, keep: Collection[str], until: Callable[[], bool]) -> None:
        """Remove the images that are neither in use nor in `keep`, least recently used first."""
        if self._lock is None:
            return
        await self._sweep()
        for record in sorted((self.root / "images").iterdir(), key=os.path.getmtime):
            if until():
                break
            image = _read(record)
            is_wanted = image and (image.name in keep or image in self._in_use())
            if not (is_wanted or record.name in self._turns):  # Or a task is waiting for it.
                record.unlink(missing_ok=True)
                await self._sweep()

    def _claim(self) -> None:
        if self._lock is not None:
            return
        marker = self.root / "format"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if self.root.stat().st_uid != os.geteuid():
                raise StartupError(f"{self.root} is another user's; change --docker_store_dir")
            if not set(os.listdir(self.root)) - {"lost+found", "format.new"}:
                write_whole(marker, FORMAT)
            if not marker.exists() or marker.read_bytes() != FORMAT:
                raise StartupError(
                    f"{self.root} is not a store of images in this release's format; "
                    "remove it, or change --docker_store_dir"
                )
            self._lock = _locked(marker)
            self.root.chmod(0o700)  # Images have programs that are setuid root.
            for name in ("images", "layers", "blobs/sha256", "scratch"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot use {self.root} ({error.strerror})") from None

    @contextlib.asynccontextmanager
    async def _pulling(self) -> AsyncIterator[Path]:
        scratch = Path(tempfile.mkdtemp(dir=self.root / "scratch"))
        self._pulls += 1
        try:
            yield scratch
        except BaseException:
            self._is_sweep_due = True
            raise
        finally:
            try:
                await asyncio.to_thread(trees.remove, scratch)
            finally:
                self._pulls -= 1
            if self._is_sweep_due:
                await self._sweep()

    async def _pull(
        self, reference: Reference, logins: bytes | None, scratch: Path, most: int
    ) -> Image:
        blobs, runtime = await pull.download(reference, logins, self.root / "blobs", scratch, most)
        topmost_first, size = tuple(dict.fromkeys(reversed(blobs))), 0
        for blob in topmost_first:
            if not (layer := self._layer(blob)).exists():
                (draft := scratch / blob).mkdir()
                (draft / "files").mkdir()
                source = self.root / "blobs/sha256" / blob
                written = await pull.unpack(reference, source, draft / "files", most - size)
                (draft / "size").write_text(str(written))
                if not layer.exists():  # Another image may have it too.
                    draft.rename(layer)
            size += int((layer / "size").read_text() or 0)
        return Image(str(reference), topmost_first, size, runtime)

    async def _sweep(self) -> None:
        """Remove the layers of no image. During a pull that is not known, so this is put off."""
        self._is_sweep_due = self._pulls > 0
        if self._is_sweep_due:
            return
        images = [*map(_read, (self.root / "images").iterdir()), *self._in_use()]
        wanted = {blob[:_NAME_LENGTH] for image in images if image for blob in image.blobs}
        bin_ = Path(tempfile.mkdtemp(dir=self.root / "scratch"))
        for path in (*(self.root / "layers").iterdir(), *(self.root / "blobs/sha256").iterdir()):
            if path.name[:_NAME_LENGTH] not in wanted:
                path.rename(bin_ / path.name)
        await asyncio.to_thread(trees.remove, bin_)

    async def _empty_scratch(self) -> None:
        for path in (self.root / "scratch").iterdir():
            await asyncio.to_thread(trees.remove, path)

    def _record(self, reference: Reference, logins: bytes | None) -> Path:
        key = hashlib.sha256(f"{reference}\0".encode() + (logins or b"")).hexdigest()
        return self.root / "images" / key

    def _layer(self, blob: str) -> Path:
        return self.root / "layers" / blob[:_NAME_LENGTH]


def _locked(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise StartupError(f"another agent uses {path.parent}; change --docker_store_dir") from None
    return descriptor


def _read(record: Path) -> Image | None:
    """A damaged record is only a miss."""
    try:
        return msgspec.json.decode(record.read_bytes(), type=Image)
    except (OSError, ValueError):
        return None
