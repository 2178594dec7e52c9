"""Asking a registry, or a directory of archives, for an image's digest and its blobs.

In a registry the digest is that of what the tag names, so for several architectures their index.
An archive has no manifest to speak of, so there it is that of the configuration: Docker's image id.
"""

import asyncio
import contextlib
import hashlib
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.images.reference import ImageReference
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.base.cancellation import cancel_and_wait

PULL_RETRY_DELAYS: Sequence[float] = (1, 2, 4, 8, 15)  # Between the tries.
TRANSFER_TIMEOUT = 3600
_INSPECT_TIMEOUT = 60
# skopeo itself would wait for good. Syncing a large blob to the disk looks like silence too.
_STALL_TIMEOUT = 300.0
_TRANSIENT_ERRORS = re.compile(
    r"dial tcp|connection re|broken pipe|i/o timeout|handshake timeout|deadline exceeded"
    r"|: EOF|unexpected EOF|stream error|GOAWAY|server closed"
    r"|(status|registry|status ?code):? (5\d\d|429|408)\b|too many requests|toomanyrequests:"
    r"|pinging container registry|service unavailable|bad gateway|gateway timeout"
    r"|unknown error|digest did not match",
    re.IGNORECASE,
)
_DISK_ERRORS = re.compile(r"no space left|quota exceeded|read-only file system|input/output error")
_Result = TypeVar("_Result")
# By path, its version and its digest. To find that, a compressed archive must be read whole.
_archives: dict[str, tuple[object, str]] = {}


class ImageTooLarge(Exception):
    """The image would take more disk than it may."""


class RegistryUnreachable(LaunchError):
    """The registry did not answer, or said to come back later."""


class PullRefused(LaunchError):
    """The source lacks the image, or will not give it."""


class _Descriptor(msgspec.Struct):
    """OCI's reference to a blob."""

    digest: str


class _Manifest(msgspec.Struct):
    """The parts of any kind of manifest that decide how its digest is found."""

    config: _Descriptor | None = None
    signatures: object = None


async def retried(action: Callable[[], Awaitable[_Result]], delays: Sequence[float]) -> _Result:
    """Run `action`, and again after each delay for as long as the registry is unreachable."""
    for delay in delays:
        with contextlib.suppress(RegistryUnreachable):
            return await action()
        await asyncio.sleep(delay)
    return await action()


async def digest_of(reference: ImageReference, logins: bytes | None, scratch: Path) -> str:
    """Return the digest that a reference's tag stands for now."""
    if not (reference := reference.at(None)).is_archive:
        return await _inspect(reference, logins, scratch)
    status = os.stat(path := _archive_of(reference))
    version = status.st_ino, status.st_size, status.st_ctime_ns
    if path not in _archives or _archives[path][0] != version:
        _archives[path] = version, await _inspect(reference, None, scratch)
    return _archives[path][1]


async def _inspect(reference: ImageReference, logins: bytes | None, scratch: Path) -> str:
    """Fetch a reference's manifest, and return its digest."""
    command = ["skopeo", "inspect", "--raw", *_options(reference, logins, scratch, "--")]
    timeout = TRANSFER_TIMEOUT if reference.is_archive else _INSPECT_TIMEOUT
    source = _source(reference, scratch)
    result = await programs.run([*command, source], timeout=timeout, directory=scratch)
    _raise_for_failure(reference, result)
    try:
        manifest = msgspec.json.decode(result.stdout, type=_Manifest)
    except ValueError as error:
        raise PullRefused(f"{reference} is not an image that can be run: {error}") from None
    if reference.is_archive and manifest.config:
        return manifest.config.digest
    if not manifest.signatures:
        return f"sha256:{hashlib.sha256(result.stdout).hexdigest()}"
    (scratch / "manifest").write_bytes(result.stdout)  # Docker's oldest form digests only a part.
    command = ["skopeo", "manifest-digest", "manifest"]
    _raise_for_failure(
        reference, result := await programs.run(command, timeout=timeout, directory=scratch)
    )
    return result.stdout.decode().strip()


async def copy(
    reference: ImageReference, logins: bytes | None, blobs: Path, scratch: Path, max_file_bytes: int
) -> None:
    """Copy an image to the OCI layout `scratch`/layout.

    Blobs that are in `blobs` are not fetched.
    """
    is_by_tag = reference.is_archive and not os.path.isfile(f"{reference}.tar")
    command = ["skopeo", "copy", "--quiet", "--remove-signatures"]
    command += [*_options(reference, logins, scratch, "--src-"), f"--dest-shared-blob-dir={blobs}"]
    command += [_source(reference.at(None) if is_by_tag else reference, scratch)]
    if is_by_tag:
        await _check_archive(reference, scratch)
    running = asyncio.ensure_future(
        programs.run(
            [*command, "oci:layout:image"],
            timeout=TRANSFER_TIMEOUT,
            directory=scratch,  # skopeo cannot be given a path that has a colon.
            max_file_bytes=max_file_bytes,
        )
    )
    try:
        received: dict[str, int] = {}
        while not (await asyncio.wait([running], timeout=_STALL_TIMEOUT))[0]:
            received, before = _received(scratch / "layout"), received
            if received == before and not reference.is_archive:
                _raise_for_failure(
                    reference,
                    programs.timed_out("the registry has sent nothing more"),
                )
        _raise_for_failure(reference, running.result())
    finally:
        await cancel_and_wait(running)
    if is_by_tag:  # It may have been replaced meanwhile.
        await _check_archive(reference, scratch)


async def _check_archive(reference: ImageReference, scratch: Path) -> None:
    """Raise LaunchError unless the tag's archive holds the image with the reference's digest."""
    if (found := await digest_of(reference, None, scratch)) != reference.digest:
        raise LaunchError(
            f"The archive of {reference.at(None)} holds the image {found}, not {reference.digest}",
            machine_fault=True,
        )


def _received(layout: Path) -> dict[str, int]:
    """Return the sizes of the blobs that skopeo is still receiving into the layout."""
    sizes = {}
    for path in layout.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[path.name] = path.stat().st_size
    return sizes


def _options(
    reference: ImageReference, logins: bytes | None, scratch: Path, prefix: str
) -> list[str]:
    (scratch / "logins.json").write_bytes(logins or b"{}")
    options = [f"{prefix}authfile={scratch}/logins.json"]
    return [*options, f"{prefix}tls-verify=false"] if reference.is_insecure else options


def _source(reference: ImageReference, scratch: Path) -> str:
    if not reference.is_archive:
        return f"docker://{reference}"
    (scratch / "archive").unlink(missing_ok=True)
    (scratch / "archive").symlink_to(_archive_of(reference))
    return "docker-archive:archive"


def _archive_of(reference: ImageReference) -> str:
    for name in (str(reference), str(reference).removesuffix(":latest")):
        if os.path.isfile(f"{name}.tar"):
            return f"{name}.tar"
    raise LaunchError(f"Cannot find the image's archive, {reference}.tar", machine_fault=True)


def _raise_for_failure(reference: ImageReference, result: programs.CompletedProgram) -> None:
    """Turn a failure of skopeo into a typed error.

    Its exit status does not tell the cause, so this is the one place that reads its messages.
    """
    if not result.status:
        return
    if "file too large" in result.cause:
        raise ImageTooLarge
    cause = result.cause.rpartition('msg="')[2].removesuffix('"').replace('\\"', '"')
    cause = re.sub(r'\AError parsing image name "[^"]*": ', "", cause)  # It says so of any failure.
    message = f"Cannot pull the image {reference}: {cause}"
    if _DISK_ERRORS.search(cause):
        raise LaunchError(message, machine_fault=True)
    if (result.timed_out or _TRANSIENT_ERRORS.search(cause)) and not reference.is_archive:
        raise RegistryUnreachable(message, machine_fault=True)
    raise PullRefused(message)
