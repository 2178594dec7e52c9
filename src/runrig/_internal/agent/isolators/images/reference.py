"""Parsing an image's name."""

import ipaddress
import re
from typing import NamedTuple

from runrig._internal.agent.isolators.interface import LaunchError

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?P<path>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?"
    r"(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*(?::\d{1,5})?", re.ASCII)
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")


class ImageReference(NamedTuple):
    """An image's full name."""

    registry: str  # A host with an optional port, or the absolute path of a directory of archives.
    path: str
    tag: str
    digest: str | None  # It outranks the tag.
    is_insecure: bool

    def __str__(self) -> str:
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.path}{version}"

    @property
    def is_archive(self) -> bool:
        return self.registry.startswith("/")

    def at(self, digest: str | None) -> "ImageReference":
        """Return the same name with this digest, or with None by its tag alone."""
        return self._replace(digest=digest)


def parse(name: str, default_registry: str) -> ImageReference:
    """Parse a name. Raises LaunchError.

    As in Docker, the first part names a registry if it has a dot or a port, or is localhost.
    """
    text = name.strip().removeprefix("docker://")
    first, slash, rest = text.partition("/")
    has_host = slash and _HOST.fullmatch(first) and (first == "localhost" or {*first} & {*".:"})
    is_short = len(text.partition("@")[0]) <= 512
    if not (is_short and (match := _REFERENCE.fullmatch(rest if has_host else text))):
        raise LaunchError(
            f"{name[:200]!r} is not the name of an image; write [HOST/]NAME[:TAG][@sha256:DIGEST], "
            "with NAME in lower case"
        )
    default = default_registry.split("://")[-1].rstrip("/")
    registry, path = first if has_host else default, match["path"]
    if registry in _DOCKER_HUB:
        registry, path = "docker.io", path if "/" in path else f"library/{path}"
    by_flag = registry == default and default_registry.startswith("http://")
    is_insecure = by_flag or _is_loopback(registry.partition(":")[0])
    return ImageReference(registry, path, match["tag"] or "latest", match["digest"], is_insecure)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
