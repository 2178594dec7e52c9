"""The cache of images, whose layers all containers share.

`images/KEY` is an image's record, `layers/NAME/files` an unpacked layer, and `blobs/` what was
downloaded, so that pulling again fetches only what has changed. Each appears by a rename.

An image has a record under its digest. A tag has up to two more: the image that frameworks' tasks
get while `cached` is true, and the one that it last stood for when a job looked.

What a layer unpacks to depends on those beneath it, so its name is a hash of them all. Format 1
named it for its blob, and unpacked it alone. Such layers are made again before they are used.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runrig._internal.agent.isolators.images import pull, skopeo
from runrig._internal.agent.isolators.images.reference import ImageReference
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.agent.isolators.workspaces import write_atomically
from runrig._internal.agent.storage import trees
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.base.text_files import read_kernel_text

FORMAT = b"runrig images 2\n"
_FORMAT_1 = b"runrig images 1\n"
# The names of all of an image's directories must fit in overlayfs's options. The topmost
# directory holds all further layers.
MAX_DIRECTORIES = 127
_NAME_LENGTH = 20
_CONFIRM_TAG_TIMEOUT = 5
_log = Logger(__name__)


class Image(msgspec.Struct, frozen=True):
    """The stored record of an image that has been pulled."""

    name: str
    blobs: tuple[str, ...]  # Of its layers, topmost first.
    size: int
    runtime: pull.ImageConfig
    # Format 1 has none of these.
    directories: tuple[str, ...] = ()  # In `layers/`, topmost first.
    digest: str | None = None
    seen_at: float = 0  # When its name was last known to stand for it.

    @property
    def identity(self) -> str:
        """Its digest, or else a hash on which all agents with the same copy agree."""
        content = msgspec.json.encode((self.blobs, self.runtime))
        return self.digest or f"sha256:{hashlib.sha256(content).hexdigest()}"

    @property
    def directory_names(self) -> tuple[str, ...]:
        return self.directories or tuple(blob[:_NAME_LENGTH] for blob in self.blobs)


class _PullLock(asyncio.Lock):
    """Held while one image is pulled. Those who wait share a failure, and do not each try again."""

    failure: skopeo.RegistryUnreachable | None = None


class ImageStore:
    """One agent's directory of images. `in_use` returns those that must not be removed."""

    def __init__(self, root: Path, in_use: Callable[[], Collection[Image]]) -> None:
        self.root = root
        self._in_use = in_use
        self._directory_lock: int | None = None
        self._pull_locks = weakref.WeakValueDictionary[str, _PullLock]()
        self._pulls = 0
        self._is_sweep_due = False

    async def open(self) -> None:
        """Take over an existing store. A new one is not made until an image is needed."""
        if (self.root / "format").exists():
            self._claim()
            await self._empty_scratch()

    def close(self) -> None:
        if self._directory_lock is not None:
            os.close(self._directory_lock)

    def layers(self, image: Image) -> tuple[str, ...]:
        """Return the directories of an image's unpacked layers, topmost first."""
        return tuple(f"{self.root}/layers/{name}/files" for name in image.directory_names)

    def last_known(self, reference: ImageReference, logins: bytes | None) -> Image | None:
        """Return the stored image that the reference's tag stood for most recently."""
        images = filter(None, map(_read, self._record_paths(reference.at(None), logins)))
        return max(images, key=lambda image: image.seen_at, default=None)

    async def look_up(self, reference: ImageReference, logins: bytes | None) -> str:
        """Ask the registry for the digest that the reference's tag stands for now."""
        self._claim_for_launch()
        async with self._scratch() as scratch:
            digest = await skopeo.digest_of(reference, logins, scratch)
        if image := self._find(reference.at(digest), logins):
            image = replace(image, name=str(reference.at(None)), seen_at=time.time())
            _write(self._record_paths(reference.at(None), logins)[-1], image)
        return digest

    async def obtain(
        self, reference: ImageReference, logins: bytes | None, max_bytes: int, force_pull: bool
    ) -> Image:
        """Return an image, pulling it if need be. Raises ImageTooLarge past `max_bytes`, unless 0.

        An image that one task's login pulled is not there for a task without it.
        """
        self._claim_for_launch()
        record = self._record_paths(reference, logins)[0]
        if not force_pull and (image := _read(record)) and image.directories:
            os.utime(record)
            return image
        lock = self._pull_locks.setdefault(record.name, _PullLock())
        earlier_failure = lock.failure
        async with lock:
            if lock.failure and lock.failure is not earlier_failure:
                raise lock.failure
            async with self._pulling() as scratch:
                free_bytes = shutil.disk_usage(self.root).free * 9 // 10
                try:
                    image = await self._get(
                        reference,
                        logins,
                        scratch,
                        min(max_bytes or free_bytes, free_bytes),
                        force_pull,
                    )
                except skopeo.RegistryUnreachable as error:
                    lock.failure = error
                    raise
                except skopeo.ImageTooLarge:
                    if 0 < max_bytes <= free_bytes:
                        raise
                    raise LaunchError(
                        f"The image {reference} unpacks to more than the agent's free space; "
                        "use a smaller image",
                        machine_fault=True,
                    ) from None
                lock.failure = None
                _write(record, image := replace(image, name=str(reference)))
        return image

    async def prune(self, keep: Collection[str], until: Callable[[], bool]) -> None:
        """Remove the images that are neither in use nor in `keep`, least recently used first."""
        if self._directory_lock is None:
            return
        await self._sweep()
        records: dict[object, list[Path]] = {}  # Of each image. Its last use is the latest of them.
        for record in sorted((self.root / "images").iterdir(), key=os.path.getmtime):
            key = image.blobs if (image := _read(record)) else record
            records[key] = [*records.pop(key, ()), record]
        for group in records.values():
            if until():
                break
            used = {image.blobs for image in self._in_use()}
            images = filter(None, map(_read, group))
            is_wanted = any(image.name in keep or image.blobs in used for image in images)
            is_awaited = any(record.name in self._pull_locks for record in group)
            if not (is_wanted or is_awaited):
                for record in group:
                    record.unlink(missing_ok=True)
                await self._sweep()

    def _claim_for_launch(self) -> None:
        try:
            self._claim()
        except StartupError as error:
            message = f"This agent cannot keep images: {error}"
            raise LaunchError(message, machine_fault=True) from None

    def _claim(self) -> None:
        """Make and lock the store, or upgrade its format's marker. Raises StartupError."""
        if self._directory_lock is not None:
            return
        marker = self.root / "format"
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            if self.root.stat().st_uid != os.geteuid():
                raise StartupError(f"{self.root} is another user's; change --docker_store_dir")
            if not set(os.listdir(self.root)) - {"lost+found", "format.new"}:
                write_atomically(marker, FORMAT)
            if not marker.exists() or marker.read_bytes() not in (FORMAT, _FORMAT_1):
                raise StartupError(
                    f"{self.root} is not a store of images in this release's format; "
                    "remove it, or change --docker_store_dir"
                )
            self._directory_lock = _locked(marker)
            if marker.read_bytes() != FORMAT:
                with marker.open("r+b") as file:  # In place, since it bears the lock.
                    file.write(FORMAT)
            self.root.chmod(0o700)  # Images have programs that are setuid root.
            for name in ("images", "layers", "blobs/sha256", "scratch"):
                (self.root / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot use {self.root} ({error.strerror})") from None

    @contextlib.asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        scratch = Path(tempfile.mkdtemp(dir=self.root / "scratch"))
        try:
            yield scratch
        finally:
            await asyncio.to_thread(trees.remove, scratch)

    @contextlib.asynccontextmanager
    async def _pulling(self) -> AsyncIterator[Path]:
        """Give a pull a scratch directory, and put off sweeping while it runs."""
        self._pulls += 1
        try:
            async with self._scratch() as scratch:
                yield scratch
        except BaseException:
            self._is_sweep_due = True
            raise
        finally:
            self._pulls -= 1
            if self._is_sweep_due:
                await self._sweep()

    def _find(self, reference: ImageReference, logins: bytes | None) -> Image | None:
        if image := _read(self._record_paths(reference, logins)[0]):
            return image
        images = filter(None, map(_read, self._record_paths(reference.at(None), logins)))
        return next((image for image in images if reference.digest in (None, image.identity)), None)

    async def _get(
        self,
        reference: ImageReference,
        logins: bytes | None,
        scratch: Path,
        max_bytes: int,
        force_pull: bool,
    ) -> Image:
        """Return a stored image, unpacked again if it is in format 1, or else pull it."""
        if force_pull or not (image := self._find(reference, logins)):
            return await self._pull(reference, logins, scratch, max_bytes)
        if image.directories:
            return image
        if all((self.root / "blobs/sha256" / blob).exists() for blob in image.blobs):
            directories, size = await self._unpack(reference, image.blobs[::-1], scratch, max_bytes)
            image = replace(image, directories=directories, size=size)
            for record in self._record_paths(reference.at(None), logins):
                if (old := _read(record)) and old.identity == image.identity:
                    _write(record, replace(image, name=old.name))
            return image
        try:
            return await self._pull(reference, logins, scratch, max_bytes)
        except LaunchError as error:
            if len(image.blobs) > 1:
                raise
            # With no layer beneath it, it lacks only its extended attributes.
            _log.warning("Using {} as an earlier release unpacked it. {}", reference, error)
            return image

    async def _pull(
        self, reference: ImageReference, logins: bytes | None, scratch: Path, max_bytes: int
    ) -> Image:
        digest = reference.digest or await skopeo.retried(
            lambda: skopeo.digest_of(reference, logins, scratch), skopeo.PULL_RETRY_DELAYS
        )
        exact = reference.at(digest)
        blobs, runtime = await pull.download(exact, logins, self.root / "blobs", scratch, max_bytes)
        directories, size = await self._unpack(reference, blobs, scratch, max_bytes)
        image = Image(
            str(exact), (*reversed(blobs),), size, runtime, directories, digest, time.time()
        )
        _write(self._record_paths(exact, logins)[0], image)
        if reference.digest:  # Anyone may name a tag beside it, so only the registry can tell.
            with contextlib.suppress(LaunchError, TimeoutError):
                async with asyncio.timeout(_CONFIRM_TAG_TIMEOUT):
                    await self.look_up(reference, logins)
        return image

    async def _unpack(
        self, reference: ImageReference, blobs: Sequence[str], scratch: Path, max_bytes: int
    ) -> tuple[tuple[str, ...], int]:
        """Unpack blobs, lowest first.

        Return the directories' names, topmost first, and their size.
        """
        last = min(max(len(blobs), 1), MAX_DIRECTORIES) - 1
        names: tuple[str, ...] = ()
        size = 0
        for group in (*([blob] for blob in blobs[:last]), blobs[last:]):
            chain = " ".join(("on", *names[:1], "lie", *group))
            name = hashlib.sha256(chain.encode()).hexdigest()[:_NAME_LENGTH]
            if not (layer := self.root / "layers" / name).exists():
                (files := scratch / name / "files").mkdir(parents=True)
                lower, written = [f"{self.root}/layers/{each}/files" for each in names], 0
                for blob in group:
                    source, free_bytes = (
                        self.root / "blobs/sha256" / blob,
                        max_bytes - size - written,
                    )
                    written += await pull.unpack(str(reference), source, files, free_bytes, lower)
                files.with_name("size").write_text(str(written))
                # A power cut must leave no half.
                await asyncio.to_thread(trees.sync_file_system, files)
                if not layer.exists():  # Another image may have it too.
                    files.parent.rename(layer)
            names, size = (name, *names), size + int(read_kernel_text(layer / "size") or 0)
        return names, size

    async def _sweep(self) -> None:
        """Remove the layers of no image. During a pull that is not known, so this is put off."""
        self._is_sweep_due = self._pulls > 0
        if self._is_sweep_due:
            return
        images = [*map(_read, (self.root / "images").iterdir()), *self._in_use()]
        wanted = {name for each in images if each for name in (*each.blobs, *each.directory_names)}
        garbage = Path(tempfile.mkdtemp(dir=self.root / "scratch"))
        for path in (*(self.root / "layers").iterdir(), *(self.root / "blobs/sha256").iterdir()):
            if path.name not in wanted:
                path.rename(garbage / path.name)
        await asyncio.to_thread(trees.remove, garbage)

    async def _empty_scratch(self) -> None:
        for path in (self.root / "scratch").iterdir():
            await asyncio.to_thread(trees.remove, path)

    def _record_paths(self, reference: ImageReference, logins: bytes | None) -> list[Path]:
        """Return the path of a digest's record, or those of a tag's two."""
        names = [str(reference)] if reference.digest else [str(reference), f"{reference} for jobs"]
        keys = (hashlib.sha256(f"{name}\0".encode() + (logins or b"")) for name in names)
        return [self.root / "images" / key.hexdigest() for key in keys]


def _locked(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise StartupError(f"another agent uses {path.parent}; change --docker_store_dir") from None
    return descriptor


def _write(record: Path, image: Image) -> None:
    write_atomically(record, msgspec.json.encode(image))


def _read(record: Path) -> Image | None:
    """Return the image in a record. A damaged one counts as missing."""
    try:
        return msgspec.json.decode(record.read_bytes(), type=Image)
    except (OSError, ValueError):
        return None
