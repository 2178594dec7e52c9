"""Bringing an image's manifest, configuration and layers to this machine."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

import runrig
from runrig._internal.agent.host import programs
from runrig._internal.agent.isolators.images import skopeo
from runrig._internal.agent.isolators.images.reference import ImageReference
from runrig._internal.agent.isolators.images.unpack import MACHINE_FAULT, TOO_LARGE
from runrig._internal.agent.isolators.interface import LaunchError

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "import runrig._internal.agent.isolators.images.unpack as u; u.main(*sys.argv[2:])"
)
_MAX_DOCUMENT_BYTES = 4 * 2**20
_Document = TypeVar("_Document")


class ImageConfig(msgspec.Struct, frozen=True, rename="pascal"):
    """How the image's maker wants it run: the `config` of an OCI image configuration."""

    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None
    user: str | None = None
    working_dir: str | None = None


class _Descriptor(msgspec.Struct):
    """OCI's reference to a blob."""

    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]

    @property
    def name(self) -> str:
        return self.digest.removeprefix("sha256:")


class _Index(msgspec.Struct):
    """The index.json of an OCI layout."""

    manifests: Annotated[list[_Descriptor], msgspec.Meta(min_length=1)]


class _Manifest(msgspec.Struct):
    """An OCI image manifest."""

    config: _Descriptor
    layers: list[_Descriptor] | None = None


class _Configuration(msgspec.Struct):
    """An OCI image configuration."""

    os: str = "linux"
    config: ImageConfig | None = None


async def download(
    reference: ImageReference, logins: bytes | None, blobs: Path, scratch: Path, max_bytes: int
) -> tuple[list[str], ImageConfig]:
    """Download an image into `blobs`, reusing the blobs that are there.

    Return the names in `blobs`/sha256 of its layers, lowest first, and its configuration.
    """
    await skopeo.retried(
        lambda: skopeo.copy(reference, logins, blobs, scratch, max(max_bytes, _MAX_DOCUMENT_BYTES)),
        skopeo.PULL_RETRY_DELAYS,
    )
    try:
        index = _read(scratch / "layout/index.json", _Index)
        manifest = _read(blobs / "sha256" / index.manifests[0].name, _Manifest)
        configuration = _read(blobs / "sha256" / manifest.config.name, _Configuration)
    except ValueError as error:
        raise LaunchError(f"{reference} is not an image that can be run: {error}") from None
    if configuration.os not in ("linux", ""):
        raise LaunchError(f"The image {reference} is for {configuration.os}, and not for Linux")
    return [layer.name for layer in manifest.layers or ()], configuration.config or ImageConfig()


async def unpack(
    name: str, blob: Path, directory: Path, max_bytes: int, lower: Sequence[str] = ()
) -> int:
    """Unpack one layer, and return its size. A process does it, so that it can be stopped."""
    python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM]
    arguments = [Path(runrig.__file__).parents[1], blob.absolute(), directory, str(max_bytes)]
    result = await programs.run(
        [*python, *map(str, arguments), *map(os.path.abspath, lower)],
        timeout=skopeo.TRANSFER_TIMEOUT,
    )
    if result.status == TOO_LARGE:
        raise skopeo.ImageTooLarge
    if result.status:
        raise LaunchError(
            f"Cannot unpack a layer of the image {name}: {result.cause}",
            machine_fault=result.status == MACHINE_FAULT,
        )
    return int(result.stdout)


def _read(path: Path, kind: type[_Document]) -> _Document:
    if path.stat().st_size > _MAX_DOCUMENT_BYTES:
        raise ValueError("its manifest or configuration is over 4MB")
    return msgspec.json.decode(path.read_bytes(), type=kind)
