"""Bringing an image's manifest, configuration and layers to this machine."""

import os
import sys
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from runrig._agent.isolators import programs
from runrig._agent.isolators.images.reference import Reference
from runrig._agent.isolators.interface import LaunchError

MOST_LAYERS = 127
_TOO_LARGE = 3  # The exit status of `unpack`.
_SECONDS = 3600
_LARGEST_DOCUMENT = 4 * 2**20
_Document = TypeVar("_Document")


class TooLarge(Exception):
    pass


class Runtime(msgspec.Struct, frozen=True, rename="pascal"):
    """How the image's maker wants it run."""

    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    env: tuple[str, ...] | None = None
    user: str | None = None
    working_dir: str | None = None


class _Descriptor(msgspec.Struct):
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]

    @property
    def name(self) -> str:
        return self.digest.removeprefix("sha256:")


class _Index(msgspec.Struct):
    manifests: Annotated[list[_Descriptor], msgspec.Meta(min_length=1)]


class _Manifest(msgspec.Struct):
    config: _Descriptor
    layers: Annotated[list[_Descriptor], msgspec.Meta(min_length=1, max_length=MOST_LAYERS)]


class _Configuration(msgspec.Struct):
    os: str = "linux"
    config: Runtime | None = None


async def download(
    reference: Reference, logins: bytes | None, blobs: Path, scratch: Path, most: int
) -> tuple[list[str], Runtime]:
    """Return the names in `blobs`/sha256 of its layers, lowest first. Those there are reused."""
    (scratch / "logins.json").write_bytes(logins or b"{}")
    command = ["skopeo", "copy", "--quiet", "--remove-signatures"]
    command += [f"--src-authfile={scratch}/logins.json", f"--dest-shared-blob-dir={blobs}"]
    command += ["--src-tls-verify=false"] if reference.is_insecure else []
    outcome = await programs.run(
        [*command, _source(reference, scratch), "oci:layout:image"],
        seconds=_SECONDS,
        directory=scratch,  # skopeo cannot be given a path that has a colon.
        largest_file=max(most, _LARGEST_DOCUMENT),
    )
    if outcome.status:
        if "file too large" in outcome.cause:
            raise TooLarge
        cause = outcome.cause.rpartition('msg="')[2].removesuffix('"').replace('\\"', '"')
        raise LaunchError(f"Cannot pull the image {reference}: {cause}")
    try:
        index = _read(scratch / "layout/index.json", _Index)
        manifest = _read(blobs / "sha256" / index.manifests[0].name, _Manifest)
        configuration = _read(blobs / "sha256" / manifest.config.name, _Configuration)
    except ValueError as error:
        raise LaunchError(f"{reference} is not an image that can be run: {error}") from None
    if configuration.os not in ("linux", ""):
        raise LaunchError(f"The image {reference} is for {configuration.os}, and not for Linux")
    return [layer.name for layer in manifest.layers], configuration.config or Runtime()


async def unpack(reference: Reference, blob: Path, directory: Path, most: int) -> int:
    """Return its size. Another process does this, so that it can be stopped and stalls no one."""
    program = Path(__file__).with_name("unpack.py")
    command = [sys.executable, "-I", "-S", "-X", "utf8", str(program), str(blob), str(directory)]
    outcome = await programs.run([*command, str(most)], seconds=_SECONDS)
    if outcome.status == _TOO_LARGE:
        raise TooLarge
    if outcome.status:
        raise LaunchError(f"Cannot unpack a layer of the image {reference}: {outcome.cause}")
    return int(outcome.output)


def _source(reference: Reference, scratch: Path) -> str:
    if not reference.registry.startswith("/"):
        return f"docker://{reference}"
    names = [str(reference), str(reference).removesuffix(":latest")]
    for archive in (f"{name}.tar" for name in names):
        if os.path.isfile(archive):
            (scratch / "archive").symlink_to(archive)
            return "docker-archive:archive"
    raise LaunchError(f"Cannot find the image's archive, {reference}.tar")


def _read(path: Path, form: type[_Document]) -> _Document:
    if path.stat().st_size > _LARGEST_DOCUMENT:
        raise ValueError("its manifest or configuration is over 4MB")
    return msgspec.json.decode(path.read_bytes(), type=form)
